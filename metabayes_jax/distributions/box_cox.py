"""The Box-Cox transformation, made onto the whole line, and a normal distribution under it."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from jax.scipy.special import log_ndtr, ndtr
from numpyro.distributions import constraints

from ..kernels.axes import AnyArray
from ..kernels.normal_cdf import normal_cdf
from ..kernels.normal_points import normal_nodes

_NODES = 24
_NEAR_LOG = 1e-4


class BoxCox(NamedTuple):
    """`((y / centre)^power - 1) / power` between `low` and `high`, over `unit`.

    Beyond them it goes on as a straight line, so it has no pole and a mean stays finite.
    """

    power: AnyArray
    centre: AnyArray
    unit: AnyArray
    low: AnyArray
    high: AnyArray

    def __call__(self, y: AnyArray) -> tuple[Array, Array]:
        """The transformed value, and the log of its derivative."""
        inside = jnp.clip(y, self.low, self.high)
        log = jnp.log(inside / self.centre)
        log_slope = (self.power - 1) * log - jnp.log(self.centre * self.unit)
        curved = log * _relative(jnp.expm1, self.power * log, 0.5) / self.unit
        return curved + jnp.exp(log_slope) * (y - inside), log_slope

    def inverse(self, z: Array) -> Array:
        (low, low_slope), (high, high_slope) = self(self.low), self(self.high)
        inside = jnp.clip(z, low, high)
        scaled = inside * self.unit
        y = self.centre * jnp.exp(scaled * _relative(jnp.log1p, self.power * scaled, -0.5))
        return y + (z - inside) * jnp.exp(-jnp.where(z < low, low_slope, high_slope))


def _relative(fn: Callable[[Array], Array], x: AnyArray, slope: float) -> Array:
    """`fn(x) / x`, which is 1 at 0, with that slope."""
    small = jnp.abs(x) < _NEAR_LOG
    safe = jnp.where(small, 1.0, x)
    return jnp.where(small, 1 + slope * x, fn(safe) / safe)


class BoxCoxNormal(dist.Distribution):
    """A variable that is normal once transformed."""

    pytree_data_fields = ("loc", "scale", "transformation")
    support = constraints.real

    def __init__(self, loc: Array, scale: Array, transformation: BoxCox) -> None:
        self.loc, self.scale, self.transformation = loc, scale, transformation
        super().__init__(jnp.shape(loc), validate_args=False)

    def log_prob(self, value: AnyArray, intermediates: object = None) -> Array:
        z, log_slope = self.transformation(value)
        return jax.scipy.stats.norm.logpdf(z, self.loc, self.scale) + log_slope

    def cdf(self, value: AnyArray) -> Array:
        return normal_cdf((self.transformation(value)[0] - self.loc) / self.scale)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        standard = jax.random.normal(key, sample_shape + self.batch_shape)
        return self.transformation.inverse(self.loc + self.scale * standard)

    @property
    def mean(self) -> Array:
        return self._at_nodes() @ normal_nodes(_NODES)[1]

    @property
    def median(self) -> Array:
        return self.transformation.inverse(self.loc)

    @property
    def variance(self) -> Array:
        return (self._at_nodes() - self.mean[..., None]) ** 2 @ normal_nodes(_NODES)[1]

    def _at_nodes(self) -> Array:
        def at(node: Array) -> Array:
            return self.transformation.inverse(self.loc + self.scale * node)

        return jax.vmap(at, out_axes=-1)(jnp.asarray(normal_nodes(_NODES)[0]))


class Rectified(dist.Distribution):
    """The greater of zero and a `BoxCoxNormal`, whose transformation is linear below zero.

    Attributes:
        resolution: The mass at zero counts as a density over this width, so that every log-density
            has one unit. If it is zero, nothing is rectified.
    """

    pytree_data_fields = ("base", "resolution")
    support = constraints.real

    def __init__(self, base: BoxCoxNormal, resolution: Array) -> None:
        self.base, self.resolution = base, resolution
        super().__init__(base.batch_shape, validate_args=False)

    def rectify(self, value: Array) -> Array:
        return jnp.where(self.resolution > 0, jnp.maximum(value, 0.0), value)

    def log_prob(self, value: AnyArray, intermediates: object = None) -> Array:
        """A negative value keeps its density, lest one that training never showed be impossible."""
        zero = (value == 0) & (self.resolution > 0)
        of_zero = log_ndtr(self._zero[0]) - jnp.log(jnp.where(zero, self.resolution, 1.0))
        return jnp.where(zero, of_zero, self.base.log_prob(value))

    def cdf(self, value: AnyArray) -> Array:
        return jnp.where((value < 0) & (self.resolution > 0), 0.0, self.base.cdf(value))

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        return self.rectify(self.base.sample(key, sample_shape))

    @property
    def mean(self) -> Array:
        return self.rectify(self.base.mean + self._negative_moments[0])

    @property
    def median(self) -> Array:
        return self.rectify(self.base.median)

    @property
    def variance(self) -> Array:
        first, second = self._negative_moments
        return jnp.maximum(self.base.variance - second - first * (2 * self.base.mean + first), 0.0)

    @property
    def _zero(self) -> tuple[Array, Array]:
        """Its standard score, and the SD in the units of the values below it."""
        z, log_slope = self.base.transformation(jnp.zeros_like(self.base.loc))
        return (z - self.base.loc) / self.base.scale, self.base.scale * jnp.exp(-log_slope)

    @property
    def _negative_moments(self) -> tuple[Array, Array]:
        """The first two, of what rectifying adds to a value."""
        u, sd = self._zero
        mass, density, sd = ndtr(u), jax.scipy.stats.norm.pdf(u), sd * (self.resolution > 0)
        return sd * (u * mass + density), sd**2 * ((u**2 + 1) * mass + u * density)
