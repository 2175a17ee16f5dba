"""Each task's own deviations in time."""

from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from ....kernels.axes import AnyArray, namespace
from ....kernels.kalman import Markov
from ....model.terms import Estimate, Terms
from ..inputs import Inputs, TrainingSet
from .base import Component, hyperparameter
from .kernels import BUMPS, bumps


class Drift(Component):
    """An Ornstein-Uhlenbeck process, which is an AR(1) in continuous time."""

    log_sd: AnyArray = hyperparameter("drift_sd", sd=1.5, log_sd_of="within tasks")
    log_range: AnyArray = hyperparameter("drift_range", sd=1.5)
    by_kind = "log_sd"

    @classmethod
    def start(cls, data: TrainingSet) -> Self | None:
        if not data.terms.time:
            return None
        log_sd = np.array(0.0 if data.terms.only_serial else -2.0)
        return cls(log_sd, np.log(1.4 * (data.gap * data.span) ** 0.5))

    def state_space(self, x: Inputs, gaps: Array) -> Markov:
        return self.over(gaps)

    def over(self, gaps: Array | float) -> Markov:
        decay = jnp.exp(-gaps / jnp.exp(self.log_range))
        return Markov([[decay]], [jnp.exp(self.log_sd)])

    def beside_modes(self, spacing: float) -> Self:
        return type(self)(*_fine_part(self.log_sd, self.log_range, spacing, smoothness=0.5))

    def summary(self, terms: Terms) -> dict[str, Estimate]:
        return {
            "drift_sd": Estimate(jnp.exp(self.log_sd), "target"),
            "drift_range": Estimate(jnp.exp(self.log_range), "time"),
        }


class SmoothDrift(Component):
    """A Matern 3/2 process. Without it, forecasts from a line are too sure if tasks bend."""

    log_sd: AnyArray = hyperparameter("smooth_sd", sd=1.5, log_sd_of="within tasks")
    log_range: AnyArray = hyperparameter("smooth_range", sd=1.2)
    by_kind = "log_sd"

    @classmethod
    def start(cls, data: TrainingSet) -> Self | None:
        if not (data.terms.time and data.penalised) or data.terms.only_serial:
            return None
        return cls(np.array(-2.0), np.log(data.span / 2))

    def state_space(self, x: Inputs, gaps: Array) -> Markov:
        return self.over(gaps)

    def over(self, gaps: Array | float) -> Markov:
        lag = 3**0.5 * gaps / jnp.exp(self.log_range)
        decay = jnp.exp(-lag)
        transition = [[decay * (1 + lag), decay * lag], [-decay * lag, decay * (1 - lag)]]
        return Markov(transition, [jnp.exp(self.log_sd), 0.0])

    def beside_modes(self, spacing: float) -> Self:
        return type(self)(*_fine_part(self.log_sd, self.log_range, spacing, smoothness=1.5))

    def summary(self, terms: Terms) -> dict[str, Estimate]:
        return {
            "smooth_sd": Estimate(jnp.exp(self.log_sd), "target"),
            "smooth_range": Estimate(jnp.exp(self.log_range), "time"),
        }


def unexplained_share(process: Drift | SmoothDrift, lead: Array | float) -> Array:
    """Of the process's variance, given its state this long before."""
    return jnp.maximum(1 - sum(map(jnp.square, process.over(lead).transition[0])), 0.0)


def _fine_part(
    log_sd: AnyArray, log_range: AnyArray, spacing: float, smoothness: float
) -> tuple[AnyArray, AnyArray]:
    """The Matern process with the same spectrum at high frequencies, and a range of one spacing."""
    xp = namespace([log_range])
    shortening = xp.maximum(log_range - xp.log(spacing), 0.0)
    return log_sd - smoothness * shortening, log_range - shortening


class SerialEnvelope(Component):
    """Lets the SD of the deviations change smoothly with time."""

    heights: AnyArray = hyperparameter("drift_bumps", sd=0.2)

    @classmethod
    def start(cls, data: TrainingSet) -> Self | None:
        return cls(np.zeros(BUMPS)) if data.terms.curves and data.terms.time else None

    def serial_log_scale(self, x: Inputs) -> Array:
        return bumps(x.features, self.heights)
