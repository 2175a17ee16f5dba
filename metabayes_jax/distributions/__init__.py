"""The density, CDF, moments and draws of any NumPyro distribution."""

from .censoring import censored_log_density
from .host import host_draws, host_parameters
from .operations import (
    CLASSES,
    cdf,
    draw,
    expectation,
    is_builtin,
    least_value,
    log_density,
    moments,
    parts,
    plain,
)
from .replacements import corrected
from .stacks import COMMON, Stack, each, first, stack
