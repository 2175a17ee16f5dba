"""The quantiles of a distribution whose CDF and density can be evaluated."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import logit
from numpyro.distributions import constraints

_Carry = tuple[Array, ...]
_SEARCH_STEPS = 200


def invert(
    evaluate: Callable[[Array], tuple[Array, Array]],
    levels: Array,
    mean: Array,
    sd: Array,
    support: constraints.Constraint,
    found: Array,
) -> Array:
    """Fill the NaNs in `found` by Newton's method on the CDF's logit, in a shrinking bracket.

    Steps are taken in the log of a positive value, and in the logit of a share. A quantile too
    large to square is given as infinite.
    """
    limits, discrete = jnp.finfo(mean.dtype), support.is_discrete
    goal, eps, largest = logit(levels), limits.eps, limits.max**0.45
    usable = jnp.abs(mean) < largest
    mean, sd = jnp.where(usable, mean, 0.0), jnp.where(usable & (sd < largest) & (sd > 0), sd, 1.0)
    positive = support is constraints.positive or support is constraints.nonnegative
    share = support is constraints.unit_interval

    def moved_by(x: Array, step: Array) -> Array:
        if share:
            return jax.nn.sigmoid(logit(x) + step / (x * (1 - x)))
        return x * jnp.exp(step / x) if positive else x + step

    z = 4.91 * (levels**0.14 - (1 - levels) ** 0.14)  # Tukey's lambda, nearly a normal quantile
    start = mean + sd * z
    if positive or share:  # a normal of these moments on that scale, exactly so for the log
        slope = mean * (1 - share * mean)
        variance = jnp.log1p((sd / slope) ** 2)
        step = jnp.sqrt(variance) * z - variance / 2 * (1 - 2 * share * mean)
        start = jnp.where(slope > 0, moved_by(mean, slope * step), start)
    start = jnp.round(start) if discrete else start

    def advance(carry: _Carry) -> _Carry:
        i, x, low, high, done = carry
        mass, density = evaluate(x)
        above = mass >= levels - 64 * eps
        low, high = jnp.where(above, low, x), jnp.where(above, x, high)
        gap = goal - logit(mass)
        newton = moved_by(x, gap * mass * (1 - mass) / density)
        middle = _middle(low, high, 1.0 if discrete else 1e-3 * sd)
        expansion = (sd + 1.0 * discrete) * 4.0 ** (i + jnp.maximum(i - 8, 0) ** 2)
        further = x + jnp.where(above, -1, 1) * expansion
        fallback = jnp.where(jnp.isfinite(high - low), middle, further)
        accepted = (newton >= low) & (newton <= high) & ((i < 8) | (i % 2 == 0))
        moved = jnp.clip(jnp.where(accepted, newton, fallback), -largest, largest)
        if discrete:
            closed = high - low <= jnp.maximum(1, 256 * eps * jnp.abs(x))
            converged = closed | (above & (mass - density < levels))
            moved = jnp.where(converged, high, jnp.clip(jnp.ceil(moved), low + 1, high - 1))
        else:
            # The error after a short step is about its square.
            converged = accepted & (jnp.abs(gap) + jnp.abs(newton - x) / sd < 1.5 * eps**0.22)
            converged |= (jnp.abs(mass - levels) < 64 * eps) | (high - low <= 8 * eps * jnp.abs(x))
            moved = jnp.where(converged & ~accepted, x, moved)
        beyond = (low >= largest) | (high <= -largest)
        moved = jnp.where(jnp.isnan(mass), jnp.nan, jnp.where(beyond, x * jnp.inf, moved))
        return i + 1, jnp.where(done, x, moved), low, high, done | converged | ~jnp.isfinite(moved)

    infinite, done = jnp.full_like(start, jnp.inf), ~jnp.isnan(found)
    carry: _Carry = jnp.asarray(0), jnp.where(done, found, start), -infinite, infinite, done
    return jax.lax.while_loop(lambda c: (c[0] < _SEARCH_STEPS) & ~c[4].all(), advance, carry)[1]


def _middle(low: Array, high: Array, unit: Array | float) -> Array:
    """Of a wide bracket on a logarithmic scale, to cross orders of magnitude in a few steps."""
    at = sum(jnp.sign(x) * jnp.log(1 + jnp.abs(x) / unit) for x in (low, high)) / 2
    wide = high - low > unit + jnp.minimum(jnp.abs(low), jnp.abs(high))
    return jnp.where(wide, jnp.sign(at) * unit * (jnp.exp(jnp.abs(at)) - 1), (low + high) / 2)
