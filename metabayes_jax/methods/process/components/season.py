"""Seasons of a fixed period, as Fourier series."""

from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from ....kernels.axes import AnyArray
from ....model.terms import Terms
from ..inputs import Inputs, TrainingSet
from .base import Component, hyperparameter, independent


class Season(Component):
    """For each period, a shape that all tasks share and each task's departure from it.

    The SD of a harmonic falls as the power `decay` of its frequency.
    """

    log_sd: AnyArray = hyperparameter("season_sd", sd=1.5)
    decay: AnyArray = hyperparameter("season_decay", sd=0.7)
    own_log_sd: AnyArray = hyperparameter("own_season_sd", sd=1.5)
    own_decay: AnyArray = hyperparameter("own_season_decay", sd=0.7)

    @classmethod
    def start(cls, data: TrainingSet) -> Self | None:
        ones = np.ones(len(data.terms.harmonics))
        return cls(-1.5 * ones, ones, -2.5 * ones, ones) if len(ones) else None

    def shared_design(self, x: Inputs) -> Array:
        season, order = _harmonics(x.terms)
        angles = x.phases[:, season] * order
        return jnp.hstack([jnp.cos(angles), jnp.sin(angles)])

    def precision(self, terms: Terms) -> Array:
        return independent(_sds(terms, self.log_sd, self.decay))

    def own_design(self, x: Inputs) -> Array:
        return self.shared_design(x) * _sds(x.terms, self.own_log_sd, self.own_decay)


def _harmonics(terms: Terms) -> tuple[np.ndarray, np.ndarray]:
    """The season of each, and its order."""
    season = np.repeat(np.arange(len(terms.harmonics)), terms.harmonics)
    return season, np.concatenate([np.arange(1, n + 1) for n in terms.harmonics])


def _sds(terms: Terms, log_sd: AnyArray, decay: AnyArray) -> Array:
    season, order = _harmonics(terms)
    return jnp.tile(jnp.exp(log_sd[season] - decay[season] * np.log(order)), 2)
