"""Transformations of a target that is never negative, under which it is nearer to normal."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from ....distributions.box_cox import BoxCox
from ....kernels.axes import AnyArray
from ....model.terms import Estimate, Terms
from ....runtime.devices import epsilon, gather, mean_and_sd
from ..inputs import TrainingSet
from .base import Component, hyperparameter

HEADROOM = 1.5  # times the greatest target seen, beyond which an inverse transform is linear
_BELOW, _MOST_STRETCH = 0.25, 2.0


class LogTransform(Component):
    """The logarithm, centred and scaled by the training targets."""

    logarithm: BoxCox

    @classmethod
    def start(cls, data: TrainingSet) -> Self | None:
        return cls(_logarithm(data, 1e-30, 100.0)) if data.terms.transform == "log" else None

    @property
    def box_cox(self) -> BoxCox:
        return self.logarithm


class PowerTransform(LogTransform):
    """The Box-Cox transformation, with a learned power in place of the logarithm's 0.

    Attributes:
        linear_from: The logit of where it turns linear, between the centre and the upper limit.
        most_stretch: It also turns linear where its slope has fallen by this factor.
        resolution: The least positive target in training, as for `Rectified`.
    """

    power: AnyArray = hyperparameter("power", sd=0.6)
    linear_from: AnyArray = hyperparameter("linear_from", sd=1.5)
    most_stretch: AnyArray
    resolution: AnyArray

    @classmethod
    def start(cls, data: TrainingSet) -> Self | None:
        present = data.terms.transform == "auto" and not data.terms.zeros
        return cls(*_start(data)) if present else None

    @property
    def box_cox(self) -> BoxCox:
        _, centre, unit, least, most = self.logarithm
        high = centre * (most / centre) ** jax.nn.sigmoid(self.linear_from)
        # A power above 1 stretches the lower tail without limit, which would ruin the mean.
        low = centre * self.most_stretch ** (-1 / jnp.maximum(self.power - 1, 0.05))
        return BoxCox(self.power, centre, unit, jnp.maximum(least, low), high)

    def summary(self, terms: Terms) -> dict[str, Estimate]:
        return {"box_cox_power": Estimate(self.power)}


class PowerTransformWithZeros(PowerTransform):
    """The least positive target says little of how far off zero is, so that is learned too.

    Attributes:
        linear_below: The logit of where it turns linear, between that target and the centre.
    """

    linear_below: AnyArray = hyperparameter("linear_below", sd=1.5)

    @classmethod
    def start(cls, data: TrainingSet) -> Self | None:
        return cls(*_start(data), np.array(0.0)) if data.terms.zeros else None

    @property
    def box_cox(self) -> BoxCox:
        found, least = super().box_cox, self.resolution
        low = least * (found.centre / least) ** jax.nn.sigmoid(self.linear_below)
        return found._replace(low=jnp.maximum(found.low, low))


def _start(data: TrainingSet) -> tuple[BoxCox, AnyArray, AnyArray, AnyArray, AnyArray]:
    """The fields of a `PowerTransform`."""
    logarithm, (power, linear_from) = _logarithm(data, _BELOW, HEADROOM), np.array([0.6, 0.5])
    return logarithm, power, linear_from, np.array(_MOST_STRETCH), logarithm.low / _BELOW


def _logarithm(data: TrainingSet, below: float, above: float) -> BoxCox:
    """It is linear beyond these multiples of the least and the greatest positive target."""
    y, weights = data.tasks.rows.columns["y"], data.tasks.rows.frequencies
    y = np.where(y > 0, y, np.nan)
    mean_log, sd_log = mean_and_sd(np.log(y), weights)
    centre = np.exp(mean_log)
    relative = mean_and_sd(y, weights)[1] / centre
    unit = max(min(sd_log, relative), 100 * epsilon()) if relative else 1e-6
    ends = gather(np.array([np.fmin.reduce(y), np.fmax.reduce(y)]))
    return BoxCox(
        *map(np.array, (0.0, centre, unit, below * np.nanmin(ends), above * np.nanmax(ends)))
    )
