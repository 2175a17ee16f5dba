"""Poisson, binomial and negative binomial laws at any size of count, each at a fixed cost.

The usual formulas subtract numbers of size `k log k`, which leaves few digits of a large count's
probability. These use the saddle-point form (Loader 2000), in which nothing cancels. A binomial's
`p` comes with `q = 1 - p`, since either may be too near 1 to give the other.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.scipy.special import ndtr, xlogy

from .gamma import digamma_difference, log_gamma

_LARGE = 32  # from here on, the normal approximations have an absolute error under 4e-6
_SHIFT = 10  # and from here Stirling's series holds to 1e-13
_DEPTH = 16  # of the continued fraction
_NORMAL_VARIANCE = 1000.0  # above this, a corrected normal draw has a CDF within 1e-5


def poisson_log_pmf(k: Array, mean: Array) -> Array:
    return _saturated(k) - _half_deviance(k, mean)


def binomial_log_pmf(k: Array, rest: Array, p: Array, q: Array) -> Array:
    """Of `k` successes and `rest` failures, which need not be whole numbers."""
    n = k + rest
    return poisson_log_pmf(k, n * p) + poisson_log_pmf(rest, n * q) - _saturated(n)


def negative_binomial_log_pmf(k: Array, size: Array, p: Array, q: Array) -> Array:
    """Of `k` failures before `size` successes, each of chance `p`."""
    return binomial_log_pmf(size, k, p, q) - jnp.log1p(k / size)


@jax.custom_jvp
def dirichlet_multinomial_log_pmf(k: Array, concentration: Array) -> Array:
    """Over the last axis: independent negative binomial counts, given their sum."""
    k, size = (jnp.append(x, x.sum(axis=-1, keepdims=True), axis=-1) for x in (k, concentration))
    p, q = (x[..., -1:] / (k + size)[..., -1:] for x in (size, k))
    terms = negative_binomial_log_pmf(k, size, p, q)
    return terms[..., :-1].sum(axis=-1) - terms[..., -1]


@partial(dirichlet_multinomial_log_pmf.defjvp, symbolic_zeros=True)
def _dirichlet_multinomial_slope(
    primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[Array, Array]:
    """Derivatives of the form above take ten times as long to compile and to run."""
    k, size = (jnp.append(x, x.sum(axis=-1, keepdims=True), axis=-1) for x in primals)
    value = dirichlet_multinomial_log_pmf(*primals)
    slope = jnp.zeros_like(value)
    for start, step, tangent in zip((k + 1, size), (size - 1, k), tangents):
        if not isinstance(tangent, SymbolicZero):
            terms = digamma_difference(start, step)
            slope += ((terms[..., :-1] - terms[..., -1:]) * tangent).sum(axis=-1)
    return value, slope


@jax.jit  # so that it is traced and differentiated once
def _saturated(k: Array) -> Array:
    """The Poisson log-probability of `k` at a mean of `k`, by Stirling's series.

    A small `k` is first raised by the gamma function's recurrence. XLA's log-gamma is far slower.
    """
    small = jnp.where(k > 0, jnp.minimum(k, _SHIFT), 1)
    raised = jnp.where(k < _SHIFT, k + _SHIFT, k)
    top = small + _SHIFT
    ratio = math.prod((small + j) * (1 / top) for j in range(1, _SHIFT))
    recurrence = small * jnp.log(small / top) + _SHIFT + jnp.log(ratio)
    square = (1 / raised) ** 2
    series = 1 / 1260 - (1 / 1680 - square / 1188) * square
    series = (1 / 12 - (1 / 360 - series * square) * square) / raised
    stirling = -jnp.log(2 * np.pi * raised) / 2 - series
    return jnp.where(k > 0, stirling + jnp.where(k < _SHIFT, recurrence, 0), 0)


@jax.jit
def _half_deviance(k: Array, mean: Array) -> Array:
    """`k log(k / mean) + mean - k`."""
    ratio = jnp.where(k > 0, mean, 1) / jnp.where(k > 0, k, 1)
    excess = jnp.where(jnp.isinf(ratio), jnp.inf, ratio - 1 - jnp.log(ratio))
    return jnp.where(k > 0, k * excess, mean)


def poisson_cdf(k: Array, mean: Array) -> Array:
    """The sum itself for a small count, and otherwise Peizer and Pratt's (1968) approximation."""
    underflow = -math.log(jnp.finfo(mean.dtype).tiny)
    total, capped = jnp.ones_like(k * mean), jnp.minimum(mean, underflow)
    for j in range(_LARGE - 1, 0, -1):
        total = jnp.where(j <= k, 1 + total * (capped / j), 1)
    exact = jnp.where(mean < underflow, total * jnp.exp(-mean), 0)
    return jnp.where(k < _LARGE, exact, ndtr(_poisson_score(k, mean)))


def _poisson_score(k: Array, mean: Array) -> Array:
    """The normal quantile of a Poisson CDF. The bounds keep derivatives finite in the far tails."""
    k, mean = jnp.maximum(k, _LARGE), jnp.clip(mean, 1e-6, jnp.finfo(mean.dtype).max ** 0.5)
    gap = k + 2 / 3 - mean + 0.02 / (k + 1)
    return gap * jnp.sqrt(_relative_deviance((k + 0.5) / mean) / mean)


def incomplete_gamma(a: Array, x: Array) -> Array:
    """The regularised lower incomplete gamma function: by its series, by Legendre's continued
    fraction, or for a large `a` as a Poisson tail.
    """
    small, low = jnp.minimum(a, _LARGE + 1), x < a + 8
    near, far = jnp.minimum(x, small + 8), jnp.clip(x, small + 8, 1e4)

    def terms(i: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        (series, rest), m = carry, (_DEPTH - i).astype(near.dtype)
        for j in range(4):
            series = 1 + series * near / (small + 4 * m - j)
        return series, m * (small - m) / (far + 2 * m + 1 - small + rest)

    series, rest = jax.lax.fori_loop(0, _DEPTH, terms, (jnp.ones_like(near), 0 * near))
    at = jnp.where(low, near, far)
    factor = jnp.exp(xlogy(small, at) - at - log_gamma(small + 1))
    exact = jnp.where(low, factor * series, 1 - factor * small / (far + 1 - small + rest))
    return jnp.where(a > _LARGE + 1, ndtr(-_poisson_score(a - 1, x)) * (x > 0), exact)


def incomplete_beta(a: Array, b: Array, x: Array, y: Array) -> Array:
    """The regularised incomplete beta function `I_x(a, b)`, where `y = 1 - x`."""
    # The fraction converges quickly below the mean, and I_x(a, b) = 1 - I_y(b, a).
    swap = x * (b + 1) > y * (a + 1)
    a, b, x, y = (jnp.where(swap, *pair) for pair in ((b, a), (a, b), (y, x), (x, y)))
    normal = _peizer_pratt(jnp.maximum(a, _LARGE), jnp.maximum(b, _LARGE), x, y)
    tail = jnp.where(jnp.minimum(a, b) > _LARGE, normal, _fraction(a, b, x, y))
    tail = jnp.where(x > 0, tail, 0)
    return jnp.where(swap, 1 - tail, tail)


def _fraction(a: Array, b: Array, x: Array, y: Array) -> Array:
    """The continued fraction of DiDonato and Morris (1992), summed from its last term."""
    gap = a * y - b * x + 1

    def term(i: Array, rest: Array) -> Array:
        m = (_DEPTH - i).astype(a.dtype)
        inner, step = 1 / (a + 2 * m - 1), m * (b - m) * x
        numerator = (a + m - 1) * inner * ((a + b + m - 1) * x * inner) * step
        denominator = m + step * inner + (a + m) / (a + 2 * m + 1) * (gap + m * (1 + y))
        return numerator / (denominator + rest)

    value = a / (a + 1) * gap + jax.lax.fori_loop(0, _DEPTH, term, jnp.zeros_like(gap))
    return jnp.exp(binomial_log_pmf(a, b, x, y)) * a * (b / (a + b)) / value


def _peizer_pratt(a: Array, b: Array, x: Array, y: Array) -> Array:
    n = a + b - 1
    gap = (b - 1 / 3) * x - (a - 1 / 3) * y + 0.02 * (x / b - y / a + (x - 0.5) / (a + b))
    spread = x * _relative_deviance((b - 0.5) / (n * y))
    spread += y * _relative_deviance((a - 0.5) / (n * x))
    return ndtr(gap * jnp.sqrt(spread / ((n + 1 / 6) * x * y)))


def _relative_deviance(ratio: Array) -> Array:
    """The deviance over Pearson's statistic, at a count of `ratio` times its mean."""
    near = jnp.abs(ratio - 1) < 0.03
    d, far = jnp.where(near, ratio - 1, 0), jnp.where(near, 2, ratio)  # each has finite derivatives
    series = 1 - d * (1 / 3 - d * (1 / 6 - d * (1 / 10 - d / 15)))
    return jnp.where(near, series, 2 * (xlogy(far, far) - (far - 1)) / (far - 1) / (far - 1))


def poisson_draws(key: Array, mean: Array) -> Array:
    """JAX's own sampler works in float32, and has the wrong spread from a mean of a million."""
    large = mean > _NORMAL_VARIANCE
    exact = jax.random.poisson(key, jnp.where(large, 0, mean))
    return jnp.where(large, _skewed_normal(key, mean, mean, 1.0).astype(exact.dtype), exact)


def binomial_draws(key: Array, n: Array, p: Array, q: Array) -> Array:
    """All arguments have the shape of the draws."""
    least, variance = jnp.minimum(p, q), n * p * q
    # With rare events the binomial sampler loses its digits, and the law is Poisson's.
    rare, large = least < jnp.finfo(least.dtype).eps ** 0.45, variance > _NORMAL_VARIANCE
    exact = jax.random.binomial(key, jnp.where(rare | large, 0, n), least)
    exact = jnp.where(rare, poisson_draws(key, jnp.where(rare, n * least, 0)), exact)
    found = jnp.where(large, _skewed_normal(key, n * least, variance, 1 - 2 * least), exact)
    found = jnp.minimum(found, n).astype(int)
    return jnp.where(p <= q, found, n.astype(int) - found)


def _skewed_normal(key: Array, mean: Array, variance: Array, skew: Array | float) -> Array:
    """The Cornish-Fisher expansion, rounded. `skew` is the third cumulant over the variance."""
    z = jax.random.normal(jax.random.fold_in(key, 1), mean.shape, mean.dtype)
    return jnp.round(mean + jnp.sqrt(variance) * z + skew * (z**2 - 1) / 6)
