"""Kinds of task that differ in how much noise, drift, trend and season they have."""

import jax.numpy as jnp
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
        factors = iter(jnp.asarray(self.log_factors)[kind])
        return tuple(part.scaled(next(factors)) if part.by_kind else part for part in components)
