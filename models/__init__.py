"""Plain NumPyro models for one task, made to be copied. None imports metabayes_jax.

`numpyro.sample` marks what differs by task, and `numpyro.param` what all tasks share.
"""

from .autoregression import autoregression
from .conversion import conversion
from .counts import counts
from .dosing import repeated_doses
from .gaussian_process import gaussian_process
from .growth import growth
from .hidden_markov import hidden_markov
from .item_response import item_response
from .line import line
from .local_level import local_level
from .mixture import mixture
from .mlp import mlp
from .pharmacokinetics import one_compartment
from .q_learner import q_learner

__all__ = [
    "autoregression",
    "conversion",
    "counts",
    "gaussian_process",
    "growth",
    "hidden_markov",
    "item_response",
    "line",
    "local_level",
    "mixture",
    "mlp",
    "one_compartment",
    "q_learner",
    "repeated_doses",
]
