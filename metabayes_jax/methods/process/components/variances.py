"""Kinds of task that differ in how much noise, drift, trend and season they have."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from ....kernels.axes import AnyArray
from ..inputs import TrainingSet
from .base import Component, Components


class VarianceKinds(Component):
    """A discrete distribution for factors on the SDs that the other components' `by_kind` name.

    Attributes:
        counts: How many of the training tasks are of each kind.
    """

    log_factors: Float[AnyArray, "kind component"]
    counts: Float[AnyArray, " kind"]

    @classmethod
    def start(cls, data: TrainingSet) -> None:
        """The kinds are learned once the other components have been fitted."""

    def applied(self, components: Components, kind: AnyArray) -> Components:
        """The components of a task of that kind."""
        return _scaled(components, jnp.asarray(self.log_factors)[kind])

    def averaged(self, components: Components) -> Components:
        """With the geometric mean of each SD over the tasks."""
        return _scaled(components, self.counts @ self.log_factors / self.counts.sum())

    def at_quantile(self, share: AnyArray) -> Array:
        """The kind of the task that has this share of the tasks before it."""
        return jnp.searchsorted(jnp.cumsum(self.counts)[:-1], share * self.counts.sum())


def _scaled(components: Components, log_factors: AnyArray) -> Components:
    factors = iter(log_factors)
    return tuple(part.scaled(next(factors)) if part.by_kind else part for part in components)
