"""Other meta-learners, through the same `fit`, `adapt` and `predict`."""

from .black_box import Attentive, Recurrent
from .context import CAVIA, BiasTransformation
from .first_order import FOMAML, Reptile
from .hypergradient import reverse_hg
from .maml import MAML, with_test_steps
from .rates import AlphaMAML, MAMLPlusPlus, MetaSGD
from .variational import PLATIPUS, Amortised
from .versa import VERSA

__all__ = [
    "CAVIA",
    "FOMAML",
    "MAML",
    "PLATIPUS",
    "VERSA",
    "AlphaMAML",
    "Amortised",
    "Attentive",
    "BiasTransformation",
    "MAMLPlusPlus",
    "MetaSGD",
    "Recurrent",
    "Reptile",
    "reverse_hg",
    "with_test_steps",
]

METHODS = (
    *(MAML, FOMAML, Reptile, MetaSGD, AlphaMAML, MAMLPlusPlus, CAVIA, BiasTransformation),
    *(Amortised, PLATIPUS, VERSA, Recurrent, Attentive),
)
