"""Moments, quantiles, densities and draws of a mixture of NumPyro distributions."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from jax.scipy.special import logsumexp
from numpyro.distributions import constraints

from ..distributions import (
    cdf,
    censored_log_density,
    draw,
    each,
    first,
    least_value,
    log_density,
    moments,
)
from ..distributions.box_cox import Rectified
from ..kernels.axes import choose, take
from ..methods.predictor import Stack
from .search import invert

_Carry = tuple[Array, ...]

DRAWS = 4096  # for a family that has no CDF or no moments
_COUNTED = (256, 4096)  # the most counts to add up, with a CDF to turn to and without


class Mixture(NamedTuple):
    """`components` is a stack with an entry for each atom; `shape` is the target's, led by rows.

    The weights are those of the atoms, or of each atom at each row.
    """

    log_weights: Array
    components: Stack
    shape: tuple[int, ...]

    def expect(self, fn: Callable[[dist.Distribution], Array]) -> Array:
        """The weighted mean of `fn(component)`, ignoring atoms of zero weight."""

        def term(component: dist.Distribution, log_weight: Array) -> Array:
            weight, value = jnp.exp(log_weight), fn(component)
            return jnp.where(weight > 0, weight * value, 0.0)

        return each(term, self.components, self.log_weights).sum(axis=0)

    def moments(self, key: Array) -> tuple[Array, Array]:
        """The mean and SD."""
        if moments(first(self.components)) is None:
            draws = self.sample(key, DRAWS) * 1.0
            return draws.mean(axis=0), draws.std(axis=0)
        mean = self.expect(lambda fn: jnp.broadcast_to(fn.mean, self.shape))
        variance = self.expect(lambda fn: fn.variance + (fn.mean - mean) ** 2)
        return mean, jnp.where(jnp.isinf(mean), jnp.inf, jnp.sqrt(variance))

    def log_densities(self, value: Array, seen: Array, side: Array | None = None) -> Array:
        """Each atom's log-density of each row, which `side` may censor."""

        def by_row(fn: dist.Distribution) -> Array:
            return censored_log_density(fn, value, seen, side).reshape(len(seen), -1).sum(axis=1)

        return each(by_row, self.components)

    def survival(self, x: Array, key: Array) -> Array:
        """The chance of a value above `x`."""
        if cdf(first(self.components), x) is None:
            return (self.sample(key, DRAWS) > x).mean(axis=0)
        return 1 - self.expect(partial(cdf, x=x))  # type: ignore[arg-type]

    def sample(self, key: Array, n: int) -> Array:
        if self.log_weights.ndim > 1:
            return self._sample_by_row(key, n)
        keys = jax.random.split(key, n + 1)
        chosen = choose(keys[0], self.log_weights, n)
        picked = take(self.components, chosen)
        return each(partial(draw, shape=self.shape), picked, keys[1:])

    def _sample_by_row(self, key: Array, n: int) -> Array:
        """Each component is drawn a few times, and each row resamples those by its own weights."""
        (first, second), atoms = jax.random.split(key), len(self.log_weights)
        index = jnp.arange(-(-n // atoms) * atoms) % atoms
        keys = jax.random.split(first, len(index))
        pool = each(partial(draw, shape=self.shape), take(self.components, index), keys)
        log_weights = jax.nn.log_softmax(self.log_weights[index], axis=0)
        chosen = jax.vmap(lambda x: choose(second, x.ravel(), n), 1, 1)(log_weights)
        return pool[chosen, jnp.arange(self.shape[0])]

    def evaluate(self, x: Array) -> tuple[Array, Array]:
        """The CDF, and the density or mass."""
        density = self.expect(lambda fn: jnp.exp(log_density(fn, x)))
        return self.expect(partial(cdf, x=x)), density  # type: ignore[arg-type]

    def quantiles(self, levels: Array, mean: Array, sd: Array, key: Array) -> Array:
        """The least values at which the CDF reaches `levels`, which lead the result."""
        one, by_level = first(self.components), levels.reshape(-1, *[1] * len(self.shape))
        if isinstance(one, Rectified):  # a search would close in on its mass at zero slowly
            unrectified = self._replace(components=cast(Rectified, self.components).base)
            return one.rectify(unrectified.quantiles(levels, mean, sd, key))
        discrete, invertible = one.support.is_discrete, cdf(one, mean) is not None
        if one.support is constraints.boolean:
            return (1 - mean < by_level - 64 * jnp.finfo(mean.dtype).eps) + 0 * mean
        found = jnp.full((len(levels), *self.shape), jnp.nan, mean.dtype)
        if discrete and not one.event_dim and least_value(one) is not None:
            found = self._count_up(by_level, mean, _COUNTED[not invertible])
        if invertible:
            return invert(self.evaluate, by_level, mean, sd, one.support, found)
        method = "nearest" if discrete else "linear"

        def sampled(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            drawn = jnp.quantile(self.sample(key, DRAWS) * 1.0, levels, axis=0, method=method)
            return jnp.array(True), jnp.where(jnp.isnan(found), drawn, found).astype(found.dtype)

        # A loop of at most one step, since `vmap` would run both branches of a `cond`.
        return jax.lax.while_loop(lambda at: ~at[0], sampled, (~jnp.isnan(found).any(), found))[1]

    def _count_up(self, levels: Array, mean: Array, most: int) -> Array:
        """Quantiles by summing probabilities, which is faster than a CDF for all but large counts.

        Those more than `most` past the least value are NaN.
        """
        one, zeros = first(self.components), jnp.zeros(self.shape, levels.dtype)
        least = each(lambda fn: zeros + least_value(fn), self.components).min(axis=0)
        levels -= 64 * jnp.finfo(levels.dtype).eps
        weights = jnp.exp(self.log_weights)
        weights = weights.reshape(weights.shape + (1,) * (1 + zeros.ndim - weights.ndim))
        # These rise slowly enough that a product which underflows is restarted in time.
        by_ratio = hasattr(one, "ratio")

        def exact(fn: dist.Distribution, k: Array) -> Array:
            return log_density(fn, least + k).astype(zeros.dtype)

        def following(k: Array, fn: Any, now: Array) -> Array:
            if by_ratio:
                return now * fn.ratio(k)
            return now + fn.log_ratio(k) if hasattr(fn, "log_ratio") else exact(fn, k + 1)

        def step(_: Array, carry: _Carry) -> _Carry:
            k, mass, below, now = carry
            mass += jnp.where(weights > 0, weights * (now if by_ratio else jnp.exp(now)), 0).sum(0)
            now = each(partial(following, k), self.components, now)
            return k + 1, mass, below + (mass < levels), now

        def block(carry: _Carry) -> _Carry:
            log_pmf = each(partial(exact, k=carry[0]), self.components)
            start = jnp.exp(log_pmf) if by_ratio else log_pmf
            return jax.lax.fori_loop(0, 32 if by_ratio else 16, step, (*carry, start))[:3]

        def unfinished(carry: _Carry) -> Array:
            return (carry[0] < most) & ((carry[1] < levels) & ~(mean - least > 4 * most)).any()

        start: _Carry = (zeros.ravel()[0], zeros, zeros * levels)
        _, mass, below = jax.lax.while_loop(unfinished, block, start)
        return jnp.where(mass >= levels, least + below, jnp.nan)


def average_density(log_weights: Array, log_densities: Array) -> tuple[Array, Array]:
    """The log of each row's mean density over atoms, and the effective number of atoms in it."""
    log_weights = log_weights.reshape(len(log_weights), -1)
    terms = jnp.where(log_weights > -jnp.inf, log_weights + log_densities, -jnp.inf)
    total = logsumexp(terms, axis=0)
    return total, jnp.where(jnp.isfinite(total), 1 / jnp.exp(2 * (terms - total)).sum(axis=0), 0)
