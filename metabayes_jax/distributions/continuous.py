"""NumPyro's continuous distributions, where their formulas fail or are missing."""

import math
from collections.abc import Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.scipy.special import log_ndtr
from numpyro.distributions import constraints
from numpyro.distributions.transforms import Transform

from ..kernels.counts import incomplete_beta, incomplete_gamma
from ..kernels.gamma import log_gamma
from . import inversion
from .operations import cdf

_DEPTH = 10
_LARGE_DF = 100.0


class StudentT(dist.StudentT):
    def log_prob(self, value: Array, intermediates: object = None) -> Array:
        """The constant's log-gammas cancel at a large `df`, so Stirling's series takes over."""
        df, t = self.df, (value - self.loc) / self.scale
        half, large = jnp.minimum(df, _LARGE_DF) / 2, jnp.maximum(df, _LARGE_DF) * 1.0
        direct = log_gamma(half + 0.5) - log_gamma(half) - jnp.log(half) / 2
        constant = jnp.where(df < _LARGE_DF, direct, (large**-2 / 24 - 1 / 4) / large)
        kernel = -(df + 1) / 2 * jnp.log1p(t**2 / df)
        return constant + kernel - jnp.log(self.scale) - math.log(2 * np.pi) / 2

    def cdf(self, value: Array) -> Array:
        """The incomplete beta function's continued fraction, on the side where it converges.

        A fixed, unrolled depth makes it many times faster than `betainc`, within 1e-8 of it, and
        differentiable in `df`.
        """
        t = (value - self.loc) / self.scale
        # Beyond this, the fraction's rounding error is larger than its dependence on `df`.
        df = jnp.minimum(self.df, jnp.finfo(jnp.result_type(t)).eps ** -0.5)
        central = t**2 * (df + 2) < 8 * df
        a, b = jnp.where(central, 0.5, df / 2), jnp.where(central, df / 2, 0.5)
        x = jnp.where(central, t**2, df) / (df + t**2)
        top = bottom = jnp.ones_like(x)
        for m in range(_DEPTH, -1, -1):
            odd = -(a + m) * (a + b + m) * x / ((a + 2 * m) * (a + 2 * m + 1))
            top, bottom = top + odd * bottom, top
            if m:
                even = m * (b - m) * x / ((a + 2 * m - 1) * (a + 2 * m))
                top, bottom = top + even * bottom, top
        area = jnp.exp(self.log_prob(value)) * self.scale * t * bottom / (2 * a * top)
        return jnp.where(central, 0.5 + area, (t > 0) - area)


class Gamma(dist.Gamma):
    """This CDF and the next are several times faster than JAX's, and within 4e-6 of them."""

    def cdf(self, value: Array) -> Array:
        x = self.rate * value * 1.0
        return incomplete_gamma(jnp.asarray(self.concentration, jnp.result_type(x)), x)


class Beta(dist.Beta):
    def _arguments(self, value: Array) -> list[Array]:
        given = self.concentration1, self.concentration0, value
        return [jnp.asarray(v, jnp.result_type(*given, 1.0)) for v in given]

    def log_prob(self, value: Array, intermediates: object = None) -> Array:
        """NumPyro's is computed twice, for the ends of the support, and is slow to compile."""
        a, b, x = self._arguments(value)
        inside = (x > 0) & (x < 1)
        near, far = jax.lax.stop_gradient((jnp.where(x > 0, b, a), jnp.where(x > 0, a, b)))
        at_end = jnp.where(near == 1, jnp.log(far), (1 - near) * jnp.inf)
        x = jnp.where(inside, x, 0.5)
        kernel = (a - 1) * jnp.log(x) + (b - 1) * jnp.log1p(-x)
        return jnp.where(inside, kernel - log_gamma(a) - log_gamma(b) + log_gamma(a + b), at_end)

    def cdf(self, value: Array) -> Array:
        a, b, x = self._arguments(value)
        return incomplete_beta(a, b, x, 1 - x)


class Truncated(dist.Distribution):
    """A symmetric distribution between `low` and `high`, either of which may be None.

    Masses are taken in logs and in the lower tail, so a bound may lie far from the location.
    """

    pytree_data_fields = ("base_dist", "low", "high", "_support")

    def __init__(self, fn: dist.Distribution, base: dist.Distribution) -> None:
        self.base_dist, self._support = base, fn.support
        self.low, self.high = getattr(fn, "low", None), getattr(fn, "high", None)
        shapes = (jnp.shape(leaf) for leaf in jax.tree.leaves((base, self.low, self.high)))
        super().__init__(jnp.broadcast_shapes(*shapes), validate_args=False)

    @constraints.dependent_property(is_discrete=False, event_dim=0)
    def support(self) -> constraints.Constraint:
        return self._support

    def _log_cdf(self, gap: Array) -> Array:
        """Of the base distribution, at `gap` above its location."""
        base, t = self.base_dist, gap / self.base_dist.scale
        if isinstance(base, dist.Normal):
            return log_ndtr(t, series_order=6)
        if isinstance(base, dist.Logistic):
            return jax.nn.log_sigmoid(t)
        if isinstance(base, dist.Laplace):
            upper = jnp.log1p(-jnp.exp(-jnp.maximum(t, 0)) / 2)
            return jnp.where(t < 0, t - np.log(2), upper)
        return jnp.log(base.cdf(base.loc + gap))

    def _log_mass(self, low: Array | None, high: Array | None) -> Array:
        loc = self.base_dist.loc
        if low is None or high is None:
            return self._log_cdf(high - loc if low is None else loc - low)
        # A bound may be infinite, which would make the gradient NaN.
        far = 1e6 * jax.lax.stop_gradient(self.base_dist.scale)
        low, high = jnp.maximum(low - loc, -far), jnp.minimum(high - loc, far)
        flip = low + high > 0
        outer = self._log_cdf(jnp.where(flip, -high, low))
        inner = self._log_cdf(jnp.where(flip, -low, high))
        return inner + jnp.log(-jnp.expm1(jnp.minimum(outer - inner, 0)))

    def log_prob(self, value: Array, intermediates: object = None) -> Array:
        return self.base_dist.log_prob(value) - self._log_mass(self.low, self.high)

    def cdf(self, value: Array) -> Array:
        if self.high is None:
            return -jnp.expm1(self._log_mass(value, None) - self._log_mass(self.low, None))
        return jnp.exp(self._log_mass(self.low, value) - self._log_mass(self.low, self.high))

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        u = jax.random.uniform(key, self.shape(sample_shape), minval=1e-30)
        low, high = (-np.inf if self.low is None else self.low), self.high

        def inside(x: Array) -> Array:
            return jnp.clip(x, low, high)

        return inside(inversion.from_cdf(lambda x: self.cdf(inside(x)), constraints.real, u))

    def _standard_moments(self) -> tuple[Array, Array]:
        """The mean and mean square, in scales from the location."""
        base, first, second = self.base_dist, jnp.zeros(self.batch_shape), 1.0
        if isinstance(base, dist.Cauchy) and (self.low is None or self.high is None):
            return first * jnp.nan, first * jnp.nan
        if not isinstance(base, dist.Normal):
            raise NotImplementedError
        for sign, bound in ((1, self.low), (-1, self.high)):
            if bound is not None:
                t = jnp.clip((bound - base.loc) / base.scale, -1e6, 1e6)
                hazard = sign * base.scale * jnp.exp(self.log_prob(base.loc + base.scale * t))
                first, second = first + hazard, second + t * hazard
        return first, jnp.asarray(second)

    @property
    def mean(self) -> Array:
        return self.base_dist.loc + self.base_dist.scale * self._standard_moments()[0]

    @property
    def variance(self) -> Array:
        first, second = self._standard_moments()
        return self.base_dist.scale**2 * jnp.maximum(second - first**2, 0)


class Image(constraints.Constraint):
    """The values to which `transforms` take the support `base`."""

    def __init__(self, base: constraints.Constraint, transforms: Sequence[Transform]) -> None:
        self.base, self.transforms = base, transforms

    def __call__(self, x: Array) -> Array:
        inside = True
        for transform in reversed(self.transforms):
            inside, x = inside & transform.codomain.check(x), transform.inv(x)
        return inside & self.base.check(x)

    def feasible_like(self, prototype: Array) -> Array:
        x = self.base.feasible_like(prototype)
        for transform in self.transforms:
            x = transform(x)
        return x

    def tree_flatten(self) -> tuple[tuple, tuple]:
        return (self.base, self.transforms), (("base", "transforms"), {})


class Transformed(dist.TransformedDistribution):
    """NumPyro takes the last transform's range for the support, whatever the base's is."""

    @property
    def support(self) -> constraints.Constraint:
        return Image(self.base_dist.support, self.transforms)


class MixtureGeneral(dist.MixtureGeneral):
    def cdf(self, value: Array) -> Array:
        each = [cast(Array, cdf(part, value)) for part in self.component_distributions]
        stacked = jnp.stack(jnp.broadcast_arrays(*each), axis=-1)
        return jnp.sum(self.mixing_distribution.probs * stacked, axis=-1)


class MixtureSameFamily(dist.MixtureSameFamily):
    def cdf(self, value: Array) -> Array:
        each = cdf(self.component_distribution, jnp.asarray(value)[..., None])
        return jnp.sum(self.mixing_distribution.probs * each, axis=-1)
