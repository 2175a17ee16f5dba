"""The functions of which modes are built: lines, seasons, and kernels at fixed points."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from ....kernels.axes import AnyArray, namespace
from ..inputs import Inputs
from .kernels import matern
from .season import harmonics


class Basis(NamedTuple):
    """A model without time has no `times`, and one with only time has no `points`.

    The kernel in time is that of the stationary process, so that a mode goes on beyond the last
    time as a stationary task would.

    Attributes:
        serial_sd, serial_range: Of the drift and of the smooth drift.
        log_range: Of the Matern 3/2 kernel at `points`, along each feature.
    """

    times: Float[AnyArray, " time"]
    serial_sd: Float[AnyArray, " 2"]
    serial_range: Float[AnyArray, " 2"]
    points: Float[AnyArray, "point feature"]
    log_range: Float[AnyArray, " feature"]

    def design(self, x: Inputs) -> Float[Array, "row function"]:
        return jnp.hstack(
            [x.linear, harmonics(x), self.in_time(x.time), self.in_features(x.features)]
        )

    def in_time(self, time: AnyArray) -> Float[AnyArray, "row time"]:
        """The correlation with each of the `times`."""
        xp, time = namespace([time, self.times]), time[:, None]
        rough = xp.exp(-xp.abs(time - self.times) / self.serial_range[0])
        smooth = matern(time, self.times[:, None], xp.log(self.serial_range[1:]))
        shares = self.serial_sd**2 / (self.serial_sd**2).sum()
        return shares[0] * rough + shares[1] * smooth

    def in_features(self, features: AnyArray) -> Float[AnyArray, "row point"]:
        """The correlation with each of the `points`."""
        return matern(features, self.points, self.log_range)
