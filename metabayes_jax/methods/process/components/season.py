"""Seasons of a fixed period, as Fourier series."""

from dataclasses import replace
from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from ....kernels.axes import AnyArray
from ....kernels.kalman import Autoregressions
from ....model.terms import Terms
from ..inputs import Inputs, TrainingSet
from .base import BESIDE_MODES, Component, hyperparameter, independent

_DRIFTING = 6  # harmonics of a season, which are all that a year of months has
_RANGE = 8.0  # times the span of a task, at the centre of the hyperprior


class Season(Component):
    """For each period, a shape that all tasks share and each task's departure from it.

    The SD of a harmonic falls as the power `decay` of its frequency.
    """

    log_sd: AnyArray = hyperparameter("season_sd", sd=1.5)
    decay: AnyArray = hyperparameter("season_decay", sd=0.7)
    own_log_sd: AnyArray = hyperparameter("own_season_sd", sd=1.5)
    own_decay: AnyArray = hyperparameter("own_season_decay", sd=0.7)
    of_time, by_kind = True, "own_log_sd"

    @classmethod
    def start(cls, data: TrainingSet) -> Self | None:
        """Only older files have a season that cannot drift."""
        return None

    def shared_design(self, x: Inputs) -> Array:
        return harmonics(x)

    def precision(self, terms: Terms) -> Array:
        return independent(harmonic_sds(terms, self.log_sd, self.decay))

    def own_design(self, x: Inputs) -> Array:
        return self.shared_design(x) * harmonic_sds(x.terms, self.own_log_sd, self.own_decay)

    def of_any_shape(self) -> Self:
        """With a wide prior on every harmonic of the shared shape."""
        return replace(self, log_sd=0 * self.log_sd - 0.5, decay=0 * self.decay)

    def beside_modes(self, spacing: float) -> Self:
        return replace(self, own_log_sd=self.own_log_sd + BESIDE_MODES)


class DriftingSeason(Season):
    """The weights of a task's leading harmonics are Ornstein-Uhlenbeck processes."""

    log_range: AnyArray = hyperparameter("season_range", sd=2.0)

    @classmethod
    def start(cls, data: TrainingSet) -> Self | None:
        ones = np.ones(len(data.terms.harmonics))
        log_range = np.log(_RANGE * data.span) * ones
        return cls(-1.5 * ones, ones, -2.5 * ones, ones, log_range) if len(ones) else None

    def own_design(self, x: Inputs) -> Array:
        return super().own_design(x)[:, ~_drifts(x.terms)]

    def state_space(self, x: Inputs, gaps: Array) -> Autoregressions:
        drifts, season = _drifts(x.terms), np.tile(_orders(x.terms)[0], 2)
        correlation = jnp.exp(-gaps[:, None] / jnp.exp(self.log_range))
        return Autoregressions(correlation[:, season[drifts]], super().own_design(x)[:, drifts])


def _drifts(terms: Terms) -> np.ndarray:
    """For each column of `harmonics`."""
    return np.tile(_orders(terms)[1], 2) <= _DRIFTING


def harmonics(x: Inputs) -> Array:
    """The cosines, and then the sines."""
    season, order = _orders(x.terms)
    angles = x.phases[:, season] * order
    return jnp.hstack([jnp.cos(angles), jnp.sin(angles)])


def _orders(terms: Terms) -> tuple[np.ndarray, np.ndarray]:
    """The season of each harmonic, and its order."""
    season = np.repeat(np.arange(len(terms.harmonics)), terms.harmonics)
    return season, np.array([k + 1 for n in terms.harmonics for k in range(n)])


def harmonic_sds(terms: Terms, log_sd: AnyArray, decay: AnyArray) -> Array:
    season, order = _orders(terms)
    return jnp.tile(jnp.exp(log_sd[season] - decay[season] * np.log(order)), 2)
