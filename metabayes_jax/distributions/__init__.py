"""The density, CDF, moments and draws of any NumPyro distribution."""

from .operations import (
    CLASSES,
    cdf,
    draw,
    is_builtin,
    least_value,
    log_density,
    moments,
    parts,
    plain,
)
from .replacements import corrected
from .stacks import COMMON, each, first, stack

__all__ = [
    "CLASSES",
    "COMMON",
    "cdf",
    "corrected",
    "draw",
    "each",
    "first",
    "is_builtin",
    "least_value",
    "log_density",
    "moments",
    "parts",
    "plain",
    "stack",
]
