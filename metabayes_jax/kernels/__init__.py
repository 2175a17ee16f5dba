"""Pure functions on arrays, for use under your own `jit`, `vmap` and `grad`. Tasks lead."""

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
