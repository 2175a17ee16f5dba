"""Pure functions on arrays, for your own `jit`, `vmap` and `grad`. The task axis comes first.

They compute in the precision that JAX is set to, and raise no errors of their own.
"""

from .grid import grid_em_step, grid_gradient, grid_mirror_step, grid_posterior, grid_table
from .grid_newton import grid_optimum
from .linear import gaussian_prior, linear_posterior

__all__ = [
    "gaussian_prior",
    "grid_em_step",
    "grid_gradient",
    "grid_mirror_step",
    "grid_optimum",
    "grid_posterior",
    "grid_table",
    "linear_posterior",
]
