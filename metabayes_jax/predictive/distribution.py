"""A predictive mixture as a NumPyro distribution."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from jax.typing import ArrayLike

from ..distributions import Stack, cdf, first
from .mixture import Mixture, average_density


class Predictive(dist.Distribution):
    """Each row's marginal distribution, in the user's units. The batch axis is the rows.

    Args:
        log_weights, components, full_shape: Those of a `Mixture`, which may cover further rows.
        index: The rows wanted among those.
        units: The shift and scale from the model's target to the user's.
    """

    pytree_data_fields = ("log_weights", "components", "index")
    pytree_aux_fields = ("full_shape", "units")

    def __init__(
        self,
        log_weights: Array,
        components: Stack,
        full_shape: tuple[int, ...],
        index: Array,
        units: tuple[float, float],
    ) -> None:
        self.log_weights, self.components, self.index = log_weights, components, index
        self.full_shape, self.units = full_shape, tuple(map(float, units))
        super().__init__(index.shape, full_shape[1:], validate_args=False)

    @property
    def _mixture(self) -> Mixture:
        return Mixture(self.log_weights, self.components, self.full_shape)

    @property
    def support(self) -> dist.constraints.Constraint:
        plain = self.units == (0.0, 1.0) and not self.event_shape
        real = dist.constraints.independent(dist.constraints.real, len(self.event_shape))
        return first(self.components).support if plain else real

    @property
    def mean(self) -> Array:
        return self._in_units(self._mixture.moments(jax.random.key(0))[0][self.index])

    @property
    def variance(self) -> Array:
        return (self.units[1] * self._mixture.moments(jax.random.key(0))[1][self.index]) ** 2

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        draws = self._mixture.sample(key, math.prod(sample_shape))[:, self.index]
        return self._in_units(draws).reshape(self.shape(sample_shape))

    def log_prob(self, value: ArrayLike, intermediates: object = None) -> Array:
        wanted = jnp.zeros(self.full_shape[0], bool).at[self.index].set(True)

        def density(y: Array) -> Array:
            return average_density(self.log_weights, self._mixture.log_densities(y, wanted))[0]

        return self._map(density, (value - self.units[0]) / self.units[1]) - math.log(self.units[1])

    def cdf(self, value: ArrayLike) -> Array:
        if cdf(first(self.components), jnp.zeros(self.full_shape)) is None:
            raise NotImplementedError("The target's distribution has no CDF.")
        standard = (value - self.units[0]) / self.units[1]
        return self._map(lambda y: self._mixture.expect(lambda fn: cdf(fn, y)), standard)  # type: ignore[arg-type, return-value]

    def icdf(self, q: ArrayLike) -> Array:
        key, levels = jax.random.key(0), jnp.asarray(q, float)
        found = self._mixture.quantiles(levels.ravel(), *self._mixture.moments(key), key)
        shape = jnp.broadcast_shapes(levels.shape, self.shape())
        which = jnp.broadcast_to(jnp.arange(levels.size).reshape(levels.shape), shape)
        found = jnp.take_along_axis(found[:, self.index], which.reshape(-1, *self.shape()), axis=0)
        return self._in_units(found).reshape(shape)

    def _in_units(self, values: Array) -> Array:
        return values if self.units == (0.0, 1.0) else self.units[0] + self.units[1] * values

    def _map(self, function: Callable[[Array], Array], value: ArrayLike) -> Array:
        """`function` of a value for each of the mixture's rows, over any sample axes of `value`."""
        value = jnp.broadcast_to(value, jnp.broadcast_shapes(jnp.shape(value), self.shape()))

        def one(y: Array) -> Array:
            full = jnp.broadcast_to(y[0], self.full_shape).at[self.index].set(y)
            return function(full)[self.index]

        found = jax.vmap(one)(value.reshape(-1, *self.shape()))
        return found.reshape(value.shape[: value.ndim - len(self.event_shape)])
