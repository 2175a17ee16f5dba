"""The hyperparameters of all components as one vector, and the prior on it."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from ...kernels.axes import AnyArray
from .components.base import Component, Components, Hyperparameter

FURTHEST = 12.0  # of any hyperparameter from its centre
_DF = 3.0  # of a heavy-tailed hyperprior


class _Field(NamedTuple):
    declared: Hyperparameter
    component: int
    name: str
    value: AnyArray


def _declared(components: Components) -> list[_Field]:
    """In the order of the vector, which is that of their names."""
    found = [
        _Field(declared, i, name, getattr(part, name))
        for i, part in enumerate(components)
        for name, declared in part.hyperparameters().items()
    ]
    return sorted(found, key=lambda field: field.declared.name)


def vector_size(components: Components) -> int:
    return sum(field.value.size for field in _declared(components))


def with_vector(components: Components, vector: Float[AnyArray, " coordinate"]) -> Components:
    """The components, with these values of their hyperparameters."""
    values: list[dict[str, AnyArray]] = [{} for _ in components]
    start = 0
    for _, i, name, old in _declared(components):
        values[i][name] = vector[start : start + old.size].reshape(old.shape)
        start += old.size
    return tuple(replace(part, **own) for part, own in zip(components, values))


class Hyperprior(NamedTuple):
    """Priors about `centre`. `theta` is the hyperparameters less their centres.

    They are as the components declare, unless a `whitener` makes `theta` standard normal.
    """

    centre: Components
    whitener: Float[AnyArray, "coordinate coordinate"] | None = None

    @property
    def coordinates(self) -> list[Hyperparameter]:
        """What each coordinate of `theta` is."""
        return [field.declared for field in _declared(self.centre) for _ in range(field.value.size)]

    @property
    def scales(self) -> np.ndarray:
        each = [np.resize(field.declared.sd, field.value.size) for field in _declared(self.centre)]
        return np.concatenate(each)

    @property
    def origin(self) -> np.ndarray:
        return np.concatenate([np.ravel(field.value) for field in _declared(self.centre)])

    def of_components(self, chosen: Callable[[Component], bool]) -> Bool[np.ndarray, " coordinate"]:
        """Which coordinates belong to the chosen components."""
        fields = _declared(self.centre)
        flags = [chosen(self.centre[field.component]) for field in fields]
        return np.repeat(flags, [field.value.size for field in fields])

    def at(self, theta: AnyArray) -> Components:
        origin = jnp.concatenate([jnp.ravel(field.value) for field in _declared(self.centre)])
        return with_vector(self.centre, origin + theta)

    def log_density(self, theta: Array) -> Array:
        if self.whitener is not None:
            return -((self.whitener @ theta) ** 2).sum() / 2
        squares = (theta / self.scales) ** 2
        heavy = np.array([coordinate.heavy_tailed for coordinate in self.coordinates])
        return -jnp.where(heavy, (_DF + 1) * jnp.log1p(squares / _DF), squares).sum() / 2
