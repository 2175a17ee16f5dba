"""What the modes cannot know: how a task varies at inputs unlike those in training."""

from dataclasses import replace
from typing import Self

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from ....kernels.axes import AnyArray
from ....kernels.kalman import Markov
from ..inputs import Inputs, TrainingSet
from .base import Component, Extrapolation
from .basis import Basis
from .serial import Drift, SmoothDrift, unexplained_share

_NEAREST, _APART = 1e-6, 1e4  # in ranges


class UnseenInputs(Component):
    """Gives back the stationary variance that the modes took over, away from their points.

    Before the first time and after the last, the stationary processes start again from zero.
    Elsewhere, the variance of the kernel given its points counts as white noise, as far as it
    exceeds that of the training rows.

    Attributes:
        serial_share: Of the stationary processes' variance, which the modes took over.
        whiteners: The inverse roots of the kernel in time, and of that in the features.
        variances: What the modes took over, of each kernel.
        in_training: The greatest share of each that its points leave unexplained in a training row.
    """

    basis: Basis
    serial_share: AnyArray
    whiteners: tuple[Float[AnyArray, "time time"], Float[AnyArray, "point point"]]
    variances: Float[AnyArray, " 2"]
    in_training: Float[AnyArray, " 2"]

    @classmethod
    def start(cls, data: TrainingSet) -> None:
        """It comes with the modes."""

    def unexplained(self, x: Inputs) -> Float[Array, "row 2"]:
        """The share of each kernel's variance."""
        times = self.basis.times
        time = jnp.clip(x.time, times[0], times[-1]) if len(times) else x.time
        columns = self.basis.in_time(time), self.basis.in_features(x.features)
        explained = [((k @ w) ** 2).sum(axis=1) for k, w in zip(columns, self.whiteners)]
        return 1 - jnp.column_stack(explained)

    def extrapolation(self, x: Inputs) -> Extrapolation:
        variance = jnp.maximum(self.unexplained(x) - self.in_training, 0.0) @ self.variances
        return Extrapolation(x.no_columns, x.no_columns, variance)

    def without_effect(self) -> Self:
        return replace(self, serial_share=0 * self.serial_share, variances=0 * self.variances)

    def state_space(self, x: Inputs, gaps: Array) -> Markov | None:
        if not x.terms.time:
            return None
        first, second = jnp.log(jnp.column_stack([self.basis.serial_sd, self.basis.serial_range]))
        rough = self._from_zero(Drift(*first), x, gaps)
        smooth = self._from_zero(SmoothDrift(*second), x, gaps)
        transition = [[*rough.transition[0], 0.0, 0.0], *([0.0, *row] for row in smooth.transition)]
        return Markov(transition, [*rough.loading, *smooth.loading])

    def _from_zero(self, process: Drift | SmoothDrift, x: Inputs, gaps: Array) -> Markov:
        """The process given a state of zero at the nearest time in training.

        That is the stationary process on a changed clock, times its conditional SD. It is exact
        for the drift. For the smooth drift the variance is exact, and the correlation is close.
        """
        times, unit = jnp.stack([x.time - gaps, x.time]), jnp.exp(process.log_range)
        lead = times - jnp.clip(times, self.basis.times[0], self.basis.times[-1])
        ranges = jnp.maximum(jnp.abs(lead) / unit, _NEAREST)
        clock = ranges + jnp.log(-jnp.expm1(-2 * ranges)) / 2
        steps = jnp.where(lead[0] * lead[1] > 0, jnp.abs(clock[1] - clock[0]), _APART)
        transition, loading = process.over(unit * steps)
        sd = jnp.sqrt(self.serial_share * unexplained_share(process, jnp.abs(lead[1])))
        return Markov(transition, [sd * entry for entry in loading])
