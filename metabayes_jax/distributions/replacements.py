"""Putting our formulas in the place of NumPyro's, throughout a distribution."""

import jax.numpy as jnp
import numpyro.distributions as dist
from numpyro.distributions import constraints

from . import continuous, counts
from .operations import is_builtin

# Each replaces its first base. It adds no attributes, so an instance can change its class.
_OURS = (
    *(counts.Poisson, counts.NegativeBinomial, counts.BinomialProbs, counts.BinomialLogits),
    *(counts.BernoulliProbs, counts.BetaBinomial, counts.BetaNegativeBinomial),
    *(counts.ZeroInflated, counts.ZeroInflatedLogits),
    *(counts.Multinomial, counts.MultinomialLogits, counts.DirichletMultinomial),
    *(continuous.Gamma, continuous.Beta, continuous.StudentT),
    *(continuous.MixtureGeneral, continuous.MixtureSameFamily),
)
_SUBCLASSES = {kind.__bases__[0]: kind for kind in _OURS}
_TRUNCATED = (
    dist.LeftTruncatedDistribution,
    dist.RightTruncatedDistribution,
    dist.TwoSidedTruncatedDistribution,
)


def corrected(fn: dist.Distribution) -> dist.Distribution:
    """A copy that describes the same law, and does not validate. A user's class stays as it is."""
    kind = type(fn)
    if not is_builtin(kind):
        return fn
    attributes = {name: _inside(value) for name, value in vars(fn).items()}
    if isinstance(fn, _TRUNCATED) and is_builtin(type(fn.base_dist)):
        return continuous.Truncated(fn, attributes["base_dist"])
    if isinstance(fn, dist.GeometricLogits | dist.GeometricProbs):
        return counts.NegativeBinomial(1.0, jnp.exp(fn.logits), validate_args=False)
    if kind is dist.TransformedDistribution and _has_hidden_bounds(fn):
        kind = continuous.Transformed
    kind = next((_SUBCLASSES[base] for base in kind.__mro__ if base in _SUBCLASSES), kind)
    copy: dist.Distribution = object.__new__(kind)
    vars(copy).update(attributes, _validate_args=False)
    return copy


def _inside(value: object) -> object:
    if isinstance(value, list | tuple) and value and isinstance(value[0], dist.Distribution):
        return [corrected(item) for item in value]
    return corrected(value) if isinstance(value, dist.Distribution) else value


def _has_hidden_bounds(fn: dist.TransformedDistribution) -> bool:
    if fn.event_dim or fn.base_dist.support.is_discrete:
        return False
    ranges = [fn.base_dist.support, *(transform.codomain for transform in fn.transforms[:-1])]
    return any(bounds is not constraints.real for bounds in ranges)
