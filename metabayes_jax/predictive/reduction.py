"""The quantiles of large mixtures at many rows.

Normal components are all kept, with a cheaper CDF. Those of another family are put in bins by their
mean and dispersion, and a bin becomes one distribution of the same weight, mean and variance
(mixture reduction). A CDF is then needed for a few dozen components and not a thousand.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.scipy.special import logit
from jaxtyping import Float
from numpyro.distributions import constraints

from ..distributions import continuous, counts, each, first, plain
from .mixture import Mixture
from .search import invert

NORMAL = dist.Normal, dist.LogNormal
LEAST_TAIL = 0.005  # a quantile further out is of the mixture as it is
_LONGEST_STEP = 0.015  # in SDs, from a quantile of the wider bins to that of the narrower
_ROUNDING, _MOST_COUNT = 2e-5, 2**16  # of a count's CDF in float32, and where that holds
_TAIL_ERROR = 0.02  # relative
_REACH = 2.0  # in SDs, beyond which the bins widen quickly
_LOG_ROOT_TAU = math.log(math.tau) / 2
# Of the normal's tail, within 1e-7 (Abramowitz and Stegun, 26.2.17).
_HASTINGS = 0.2316419, (1.330274429, -1.821255978, 1.781477937, -0.356563782, 0.319381530)


def is_normal(mixture: Mixture) -> bool:
    return type(first(mixture.components)) in NORMAL and len(mixture.shape) == 1


def normal_quantiles(mixture: Mixture, levels: Array) -> Float[Array, "level row"]:
    """In float32, on the scale of the heaviest component."""

    def parts(fn: dist.Normal | dist.LogNormal) -> list[Array]:
        return [jnp.broadcast_to(x, mixture.shape) for x in (fn.loc, fn.scale)]

    (loc, scale), weights = each(parts, mixture.components), jnp.exp(mixture.log_weights)
    shift, unit = loc[jnp.argmax(weights)], scale[jnp.argmax(weights)]
    weights, levels = weights.astype(jnp.float32), levels.astype(jnp.float32)[:, None]
    # Stacked, they are transposed as they are computed, and not by a copy.
    standard = jnp.stack([((loc - shift) / unit).T, (unit / scale).T]).astype(jnp.float32)
    mean, precision = jnp.where(weights > 0, standard, 1)

    def evaluate(x: Array) -> tuple[Array, Array]:
        z = (x[..., None] - mean) * precision
        t, density = 1 / (1 + _HASTINGS[0] * jnp.abs(z)), jnp.exp(-(z**2) / 2 - _LOG_ROOT_TAU)
        tail = density * t * jnp.polyval(jnp.array(_HASTINGS[1], jnp.float32), t)
        return jnp.where(z > 0, 1 - tail, tail) @ weights, (density * precision) @ weights

    # The mean SD, which the tails move less than they do the SD of the whole.
    start = mean @ weights, (1 / precision) @ weights
    found = invert(evaluate, levels, *start, constraints.real, jnp.nan * levels * start[0])
    logarithmic = type(first(mixture.components)) is dist.LogNormal
    return jnp.exp(shift + unit * found) if logarithmic else shift + unit * found


class _Family(NamedTuple):
    """How the components of one family are merged.

    Attributes:
        matched: The distribution of a mean, a variance and the number of trials.
        link: Puts the means on a scale on which they are roughly symmetric.
        bins: How many there are of the mean, and of the `dispersion`.
    """

    matched: Callable[[Array, Array, Array], dist.Distribution]
    link: Callable[[Array], Array]
    bins: tuple[int, int]
    dispersion: Callable[[Any], Any] = lambda fn: 1.0


def _matched_gamma(mean: Array, variance: Array, _: Array) -> dist.Distribution:
    return dist.Gamma(mean**2 / variance, mean / variance)


def _matched_beta(mean: Array, variance: Array, _: Array) -> dist.Distribution:
    precision = mean * (1 - mean) / variance - 1
    return dist.Beta(mean * precision, (1 - mean) * precision)


def _negative_binomial(mean: Array, variance: Array, _: Array) -> dist.Distribution:
    rate = 1 / jnp.maximum(variance / mean - 1, jnp.finfo(mean.dtype).eps ** 0.5)
    return dist.GammaPoisson(mean * rate, rate)


def _binomial(mean: Array, variance: Array, trials: Array) -> dist.Distribution:
    """This cannot match the variance, and so has narrow bins."""
    return dist.BinomialProbs((mean / jnp.maximum(trials, 1)).clip(0, 1), jnp.round(trials))


_BINOMIAL = _Family(_binomial, jnp.positive, (128, 1))
_FAMILIES: dict[type, _Family] = {
    continuous.Gamma: _Family(_matched_gamma, jnp.log, (20, 4), lambda fn: fn.concentration),
    continuous.Beta: _Family(
        _matched_beta, logit, (16, 4), lambda fn: fn.concentration0 + fn.concentration1
    ),
    counts.Poisson: _Family(_negative_binomial, jnp.log, (40, 1)),
    counts.NegativeBinomial: _Family(
        _negative_binomial, jnp.log, (20, 4), lambda fn: fn.concentration
    ),
    counts.BinomialLogits: _BINOMIAL,
    counts.BinomialProbs: _BINOMIAL,
}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Bins:
    """Merged components of `y / unit`.

    Attributes:
        sums: Of the weights, and those times the mean, its square and the variance.
        zeros: The chance of an excess zero, if the family has those.
    """

    sums: Float[Array, "row by_mean by_dispersion 4"]
    trials: Float[Array, " row"]
    zeros: Float[Array, " row"] | None
    unit: Float[Array, " row"]
    sd: Float[Array, " row"]
    matched: Callable[[Array, Array, Array], dist.Distribution] = field(metadata={"static": True})

    @classmethod
    def of(cls, mixture: Mixture, family: _Family, gates: Array | None, sd: Array) -> "Bins":
        def parts(fn: Any) -> list[Array]:
            fn = fn if gates is None else plain(fn.base_dist)
            found = fn.mean, fn.variance, family.dispersion(fn), getattr(fn, "total_count", 1)
            return [jnp.broadcast_to(x * 1.0, mixture.shape) for x in found]

        weights, ones = jnp.exp(mixture.log_weights), jnp.ones_like(sd)
        mean, variance, dispersion, trials = (
            jnp.where(weights > 0, x, 0.5) for x in each(parts, mixture.components, out_axes=1)
        )
        trials, zeros = trials @ weights, None
        if gates is not None:
            weights, zeros = weights * (1 - gates), weights @ gates * ones
        # Standardised, so that float32 is enough to find the bins and to invert a CDF.
        unit = mean[:, jnp.argmax(weights)] if family.matched is _matched_gamma else ones
        mean, variance = mean / unit[:, None], variance / unit[:, None] ** 2
        n, m = family.bins
        index = m * _bin_index(weights, family.link(mean.astype(jnp.float32)), n)
        if m > 1:
            index += _bin_index(weights, jnp.log(dispersion[:1].astype(jnp.float32)), m)
        terms = jnp.stack([weights * x for x in (ones[:, None], mean, mean**2, variance)], axis=-1)
        add = partial(jax.ops.segment_sum, num_segments=n * m, mode="promise_in_bounds")
        sums = jax.vmap(add)(terms, index).reshape(-1, n, m, 4)
        return cls(sums, trials, zeros, unit, sd, family.matched)

    def quantiles(self, levels: Array, key: Array) -> tuple[Array, Array]:
        """Led by level; and the rows at which they are in doubt.

        They are found with bins twice as wide. The difference that these bins then make is a
        correction, and a bound on the error that is left.
        """
        rows, n, m, _ = self.sums.shape
        paired = self.sums.reshape(rows, n // 2, 2, max(m // 2, 1), -1, 4).sum(axis=(2, 4))
        wide, narrow = self._mixture(paired), self._mixture(self.sums)
        mean, sd = wide.moments(key)
        found = wide.quantiles(levels := levels.astype(mean.dtype), mean, sd, key)
        (mass, density), levels = narrow.evaluate(found), levels[:, None]
        # A skewed mixture's SD is far wider than its interval, so the tail's mass must agree too.
        near = jnp.abs(mass - levels) < _TAIL_ERROR * jnp.minimum(levels, 1 - levels)
        if (support := first(wide.components).support).is_discrete:
            error = jnp.abs(mass - wide.evaluate(found)[0]) / 2 + _ROUNDING
            sure = (mass - error >= levels) & (mass - density + error < levels)
            # Among large counts, a neighbour is near enough.
            counts_off = 1 + (jnp.abs(mass - levels) + error) / density
            sure |= near & (counts_off < _LONGEST_STEP / 2 * self.sd)
            sure &= found < _MOST_COUNT
        else:
            found += (step := (levels - mass) / density)
            sure = jnp.abs(step) * self.unit < _LONGEST_STEP * self.sd
            sure &= near & support.check(found)
        return self.unit * found, ~sure.all(axis=0)

    def _mixture(self, sums: Array) -> Mixture:
        """An empty bin has no weight, and the moments of the heaviest."""
        sums = sums.reshape(len(sums), -1, 4).T
        heaviest = jnp.take_along_axis(sums, sums[:1].argmax(axis=1, keepdims=True), axis=1)
        mass, *moments = jnp.where(sums[0] > 1e-30, sums, heaviest)
        mean, square, within = (moment / mass for moment in moments)
        found = [sums[0], mean, within + jnp.maximum(square - mean**2, 0), self.trials + 0 * mean]
        if self.zeros is not None:  # as a count whose mean is nearly zero
            nothing: tuple[Array | float, ...] = self.zeros, 1e-12, 1e-12, 1.0
            found = [jnp.vstack([x, value + 0 * x[0]]) for x, value in zip(found, nothing)]
        weights, *given = (x.astype(jnp.float32) for x in found)
        return Mixture(jnp.log(weights), jax.vmap(self.matched)(*given), self.sd.shape)


def binned(mixture: Mixture, sd: Array) -> Bins | None:
    """None if the family has no rule for merging, or the mixture is small already."""
    one, gates = first(mixture.components), None
    if len(mixture.shape) > 1:
        return None
    if isinstance(one, counts.ZeroInflated | counts.ZeroInflatedLogits):
        one, gates = plain(one.base_dist), each(lambda fn: fn.gate, mixture.components)
        if gates[0].size > 1 or not isinstance(one, counts.Poisson | counts.NegativeBinomial):
            return None
        gates = gates.ravel()
    family = _FAMILIES.get(type(one))
    if family is None or np.prod(family.bins) >= len(mixture.log_weights):
        return None
    return Bins.of(mixture, family, gates, sd)


def _bin_index(weights: Array, values: Float[Array, "row component"], n: int) -> Array:
    """Into `n` bins that cover every number, and are narrowest at each row's weighted mean."""
    weights, values = (weights / weights.sum()).astype(values.dtype), values.clip(-1e15, 1e15)
    gaps = values - (values @ weights)[:, None]
    within = gaps * jax.lax.rsqrt(gaps**2 + _REACH**2 * (gaps**2 @ weights)[:, None] + 1e-30)
    return ((within + 1) * (n / 2)).astype(jnp.int32).clip(0, n - 1)
