"""Rare, large changes in a task: one-off shocks to a row, and level shifts that last."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from ....kernels.axes import AnyArray
from ....kernels.kalman import Autoregressions
from ..inputs import Inputs, TrainingSet
from .base import Component


class Shocks(Component):
    """Normal changes at the rows where they were found, whose variances are `Inputs.shocks`.

    Attributes:
        rates: The chance that a row has a one-off shock, and that it has a level shift.
        sizes: Their typical SDs, over that of a forecast one `gap` ahead.
        gap, span: As for `TrainingSet`.
    """

    rates: Float[AnyArray, " 2"]
    sizes: Float[AnyArray, " 2"]
    gap: AnyArray
    span: AnyArray

    @classmethod
    def start(cls, data: TrainingSet) -> None:
        """They are searched for once the other components have been fitted."""

    def white_noise(self, x: Inputs) -> Array:
        return x.shocks[:, :1].sum(axis=1)

    def state_space(self, x: Inputs, gaps: Array) -> Autoregressions:
        """A random walk, over its SD so far."""
        sd = jnp.sqrt(x.shocks[:, 1:])
        before = jnp.vstack([sd[:1], sd[:-1]])
        return Autoregressions(jnp.where(sd > 0, before / jnp.where(sd > 0, sd, 1.0), 1.0), sd)
