"""Errors that are independent from row to row."""

from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from ....data.tasks import Ragged
from ....kernels.axes import AnyArray
from ....model.terms import Estimate, Terms
from ....runtime.devices import epsilon, mean_and_sd, total
from ..inputs import Inputs, TrainingSet
from .base import Component, hyperparameter
from .kernels import BUMPS, FURTHEST_INPUT, bumps

_ROUNDING, _LEAST_ROUNDING = (0.002, 0.02), 1e-4  # of the change from row to row, and of the SD


class Noise(Component):
    """White noise of one SD. Under a link it is in the linear predictor, as overdispersion."""

    log_sd: AnyArray = hyperparameter("noise", sd=1.5, log_sd_of="within tasks")
    by_kind = "log_sd"

    @classmethod
    def start(cls, data: TrainingSet) -> Self | None:
        terms = data.terms
        present = terms.nugget or (data.calibrate and terms.fixed_dispersion)
        return cls(_typical_log_sd(terms)) if present and not _varies(terms) else None

    @property
    def mean_log_sd(self) -> AnyArray:
        return self.log_sd

    def white_noise(self, x: Inputs) -> Array:
        return jnp.exp(2 * self.log_sd)

    def summary(self, terms: Terms) -> dict[str, Estimate]:
        """Other noise is one of the model's own sites."""
        return {} if terms.noise else {"overdispersion": Estimate(jnp.exp(self.log_sd))}


class VaryingNoise(Noise):
    """White noise whose log SD is linear in the inputs, and smooth in the first feature."""

    slopes: AnyArray = hyperparameter("noise_slopes", sd=0.3)
    heights: AnyArray = hyperparameter("noise_bumps", sd=0.4)

    @classmethod
    def start(cls, data: TrainingSet) -> Self | None:
        if not _varies(terms := data.terms):
            return None
        slopes = np.zeros(terms.features + terms.shared)
        return cls(_typical_log_sd(terms), slopes, np.zeros(BUMPS if terms.features else 0))

    @property
    def mean_log_sd(self) -> AnyArray:
        return self.log_sd + bumps(np.linspace(-1.5, 1.5, 16)[:, None], self.heights).mean()

    def white_noise(self, x: Inputs) -> Array:
        inputs = jnp.clip(jnp.hstack([x.features, x.shared]), -FURTHEST_INPUT, FURTHEST_INPUT)
        return jnp.exp(2 * (self.log_sd + inputs @ self.slopes + bumps(x.features, self.heights)))


def _varies(terms: Terms) -> bool:
    return terms.curves and terms.scale_by_task


def _typical_log_sd(terms: Terms) -> np.ndarray:
    return np.array(-1.7 if terms.time else -0.9)


class Rounding(Component):
    """An error that every target is taken to have, so that no variance can reach zero."""

    size: AnyArray

    @classmethod
    def start(cls, data: TrainingSet) -> Self:
        terms, tasks = data.terms, data.tasks
        if not (terms.noise and not terms.known_noise and (data.penalised or _has_copies(tasks))):
            return cls(np.array(0.0))
        y, time = tasks.rows.columns["y"], tasks.rows.columns.get("time", 0 * tasks.owner)
        steps, within = np.abs(np.diff(y)), np.diff(tasks.owner) == 0
        # Rows that repeat the one before are what would drive a variance to zero.
        weights = 1.0 * tasks.rows.weights
        repeats = np.sum(within & (steps == 0)) + np.maximum(weights - 1, 0).sum()
        share = np.clip(np.divide(*total(np.array([repeats, weights.sum()], float))), *_ROUNDING)
        share = max(share, epsilon() ** 0.25)  # single precision cannot follow less noise
        # The copies of a row count once, as a weighted row does.
        steps = steps[within & ((steps > 0) | (np.diff(time) > 0))]
        sd = mean_and_sd(y, tasks.rows.frequencies)[1]
        return cls(np.array(max(share * mean_and_sd(steps)[0] / (sd or 1.0), _LEAST_ROUNDING)))

    def errors(self, weights: AnyArray, earlier: Array | float = 0.0) -> tuple[Array, Array]:
        """Each row's mean error, and the sum of squares of its copies' errors about that.

        The signs alternate from copy to copy, so that no smooth part of the model can fit it.
        Without the second term, rows of weight 2 would prove that there is no noise.
        """
        counts = earlier + jnp.cumsum(weights := 1.0 * weights)
        signs = jnp.abs(counts % 2 - 1) - jnp.abs((counts - weights) % 2 - 1)
        mean = signs / jnp.where(weights > 0, weights, 1.0)
        scatter = jnp.maximum(1 - mean**2, 0.0) * weights
        return mean * self.size, scatter * self.size**2


def _has_copies(tasks: Ragged) -> bool:
    """Whether a row recurs at one time, so that the likelihood has no maximum without rounding."""
    if "time" not in (columns := tasks.rows.columns):
        return False
    same = (np.diff(tasks.owner) == 0) & (np.diff(columns["time"]) == 0)
    copies = (tasks.rows.weights - 1).sum() + (same & (np.diff(columns["y"]) == 0)).sum()
    copies, others = total(np.array([copies, (same & (np.diff(columns["y"]) != 0)).sum()], float))
    return bool(copies > 0 and not others)
