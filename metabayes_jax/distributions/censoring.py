"""The likelihood of a target that is known only to be at most, or at least, its value."""

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from jax.scipy.special import log_ndtr, logit

from ..kernels.incomplete import log_beta_tails, log_gamma_tails
from .operations import cdf, log_density, plain


def censored_log_density(
    fn: dist.Distribution, value: Array, seen: Array, side: Array | None
) -> Array:
    """`log_density`, but `log P(Y <= value)` where `side` is -1 and `log P(Y >= value)` where 1."""
    if side is None:
        return log_density(fn, value, seen)
    censored = seen & (side != 0)
    limit = value - (side > 0) * fn.support.is_discrete
    # A row that is not censored may lie where a tail has no finite gradient.
    below, above = _log_tails(fn, jnp.where(censored, limit, fn.support.feasible_like(value)))
    exact = log_density(fn, value, seen & ~censored)
    return jnp.where(censored, jnp.where(side < 0, below, above), exact)


def _log_tails(fn: dist.Distribution, x: Array) -> tuple[Array, Array]:
    """`log P(Y <= x)` and `log P(Y > x)`."""
    x = x.astype(float)
    if isinstance(fn, dist.Normal | dist.LogNormal):
        z = ((jnp.log(x) if isinstance(fn, dist.LogNormal) else x) - fn.loc) / fn.scale
        return log_ndtr(z, series_order=6), log_ndtr(-z, series_order=6)
    if isinstance(fn, dist.StudentT):
        return jnp.log(fn.cdf(x)), jnp.log(fn.cdf(2 * fn.loc - x))
    if isinstance(fn, dist.Gamma):
        return log_gamma_tails(fn.concentration, jnp.log(fn.rate * x))
    if isinstance(fn, dist.Beta):
        return log_beta_tails(fn.concentration1, fn.concentration0, logit(x))
    if fn.support.is_discrete and (tails := _of_counts(fn, jnp.maximum(x, 0))) is not None:
        return jnp.where(x < 0, -jnp.inf, tails[0]), jnp.where(x < 0, 0.0, tails[1])
    if (mass := cdf(fn, x)) is None:
        raise NotImplementedError(f"censoring needs a CDF, and {type(fn).__name__} has none")
    return jnp.log(mass), jnp.log1p(-mass)


def _of_counts(fn: dist.Distribution, k: Array) -> tuple[Array, Array] | None:
    if isinstance(fn, dist.Poisson):
        return log_gamma_tails(k + 1, jnp.log(fn.rate))[::-1]
    if isinstance(fn, dist.GammaPoisson):
        return log_beta_tails(fn.concentration, k + 1, jnp.log(fn.rate))
    if isinstance(fn, dist.BinomialLogits):
        rest = fn.total_count - k
        above, below = log_beta_tails(k + 1, jnp.maximum(rest, 1), fn.logits)
        return jnp.where(rest > 0, below, 0.0), jnp.where(rest > 0, above, -jnp.inf)
    if isinstance(fn, dist.discrete.ZeroInflatedProbs):
        below, above = (jnp.log1p(-fn.gate) + x for x in _log_tails(plain(fn.base_dist), k))
        return jnp.logaddexp(jnp.log(fn.gate), below), above
    return None
