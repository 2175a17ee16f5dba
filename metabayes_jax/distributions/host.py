"""Draws by NumPy, from parameters that compiled code has found.

JAX's samplers of counts and of the gamma family take seconds to compile, and NumPy's take none.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpy.random import Generator
from numpy.typing import ArrayLike

from . import continuous, counts
from .operations import plain

_MOST_COUNT = 1e18  # NumPy's counts are 64-bit integers
_GATE = "gate"

# The name of each family's sampler, and its arguments.
_PARAMETERS: dict[type, Callable[[Any], tuple[str, *tuple[Array, ...]]]] = {
    dist.Normal: lambda fn: ("normal", fn.loc, fn.scale),
    dist.LogNormal: lambda fn: ("lognormal", fn.loc, fn.scale),
    continuous.StudentT: lambda fn: ("student_t", fn.df, fn.loc, fn.scale),
    continuous.Gamma: lambda fn: ("gamma", fn.concentration, 1 / fn.rate),
    continuous.Beta: lambda fn: ("beta", fn.concentration1, fn.concentration0),
    counts.Poisson: lambda fn: ("poisson", fn.rate),
    counts.NegativeBinomial: lambda fn: ("negative_binomial", fn.concentration, 1 / fn.rate),
    counts.BinomialProbs: lambda fn: ("binomial", fn.total_count, fn.probs),
    counts.BinomialLogits: lambda fn: ("binomial", fn.total_count, fn.probs),
    counts.BernoulliProbs: lambda fn: ("binomial", jnp.ones(()), fn.probs),
    dist.BernoulliLogits: lambda fn: ("binomial", jnp.ones(()), fn.probs),
}


def _poisson(random: Generator, mean: np.ndarray) -> np.ndarray:
    return np.where(mean < _MOST_COUNT, random.poisson(np.minimum(mean, _MOST_COUNT)), mean)


_SAMPLERS: dict[str, Callable[..., np.ndarray]] = {
    "normal": Generator.normal,
    "lognormal": Generator.lognormal,
    "student_t": lambda random, df, loc, scale: loc + scale * random.standard_t(df),
    "gamma": Generator.gamma,
    "beta": lambda random, *shapes: random.beta(*np.maximum(shapes, np.finfo(float).tiny)),
    "poisson": _poisson,
    "negative_binomial": lambda random, *gamma: _poisson(random, random.gamma(*gamma)),
    "binomial": lambda random, trials, p: random.binomial(trials.astype(int), p),
}
# The arguments' bounds, for the samplers that do not take every number from 0 up.
_RANGES: dict[str, tuple[ArrayLike, ArrayLike]] = {
    "normal": ([-np.inf, 0], np.inf),
    "lognormal": ([-np.inf, 0], np.inf),
    "student_t": ([np.finfo(float).tiny, -np.inf, 0], np.inf),
    "binomial": (0, [np.inf, 1]),
}


def host_parameters(fn: dist.Distribution, shape: tuple[int, ...]) -> dict[str, list[Array]] | None:
    """What `host_draws` takes, for draws of this shape. None if NumPy lacks the family."""
    found = {}
    if isinstance(fn, counts.ZeroInflated | counts.ZeroInflatedLogits):
        found[_GATE], fn = [fn.gate], plain(fn.base_dist)
    if type(fn) not in _PARAMETERS:
        return None
    name, *arguments = _PARAMETERS[type(fn)](fn)
    found[name] = arguments
    return {k: [jnp.broadcast_to(x * 1.0, shape) for x in arrays] for k, arrays in found.items()}


def host_draws(parameters: dict[str, list[np.ndarray]], random: Generator) -> np.ndarray:
    """One for each entry of the arrays. It is NaN where a parameter is out of its range."""
    (name,) = parameters.keys() - {_GATE}
    arguments = np.array(parameters[name], float)
    lower, upper = _RANGES.get(name, (0, np.inf))
    defined = ((lower <= arguments.T) & (upper >= arguments.T)).T.all(axis=0)
    draws = _SAMPLERS[name](random, *np.where(defined, arguments, 1.0))
    if _GATE in parameters:
        draws = np.where(random.random(draws.shape) < parameters[_GATE][0], 0.0, draws)
    return np.where(defined, draws, np.nan)
