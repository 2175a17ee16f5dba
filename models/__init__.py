"""Plain NumPyro models for one task, made to be copied. None imports metabayes_jax.

`numpyro.sample` marks what differs by task, and `numpyro.param` what all tasks share.
"""

from .autoregression import autoregression
from .conversion import conversion
from .counts import counts
from .dosing import repeated_doses
from .gaussian_process import gaussian_process
from .growth import growth
from .line import line
from .mlp import mlp
from .pharmacokinetics import one_compartment

__all__ = [
    "autoregression",
    "conversion",
    "counts",
    "gaussian_process",
    "growth",
    "line",
    "mlp",
    "one_compartment",
    "repeated_doses",
]
