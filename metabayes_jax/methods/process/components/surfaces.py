"""Nonlinear functions of the features, as Matern 3/2 processes on inducing points."""

from dataclasses import replace
from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from ....kernels.axes import AnyArray
from ....model.terms import Terms
from ..inputs import Inputs, TrainingSet
from .base import BESIDE_MODES, Component, hyperparameter
from .kernels import k_means, matern, matern_gram

_OWN_POINTS = 12


class SharedSurface(Component):
    """A function of all inputs, which all tasks share."""

    log_sd: AnyArray = hyperparameter("surface_sd", sd=1.5)
    log_range: AnyArray = hyperparameter("surface_range", sd=1.2)
    points: Float[AnyArray, "point input"]
    curved = fits_basis = True

    @classmethod
    def start(cls, data: TrainingSet) -> Self | None:
        terms = data.terms
        if not (terms.curves and terms.inputs > terms.time):
            return None
        log_range = np.full(terms.inputs, max(1.0, np.log(terms.inputs) / 2))
        points = k_means(data.covariates, 48 if terms.features + terms.shared > 3 else 32)
        return cls(np.array(-2.0), log_range, points)

    def shared_design(self, x: Inputs) -> Array:
        return jnp.asarray(matern(x.covariates, self.points, self.log_range))

    def precision(self, terms: Terms) -> Array:
        return matern_gram(self.points, self.log_range) * jnp.exp(-2 * self.log_sd)


class OwnSurface(Component):
    """Each task's departure from it, over the features other than time."""

    log_sd: AnyArray = hyperparameter("own_sd", sd=1.5)
    log_range: AnyArray = hyperparameter("own_range", sd=1.2)
    points: Float[AnyArray, "point feature"]

    @classmethod
    def start(cls, data: TrainingSet) -> Self | None:
        terms = data.terms
        if not (terms.curves and terms.features > terms.time):
            return None
        points = k_means(data.covariates[:, int(terms.time) : terms.features], _OWN_POINTS)
        return cls(np.array(-2.0), np.full(points.shape[1], 0.7), points)

    def own_design(self, x: Inputs) -> Array:
        cross = matern(x.features[:, int(x.terms.time) :], self.points, self.log_range)
        root = jnp.linalg.cholesky(matern_gram(self.points, self.log_range))
        return jnp.exp(self.log_sd) * cross @ jnp.linalg.inv(root).T

    def beside_modes(self, spacing: float) -> Self:
        return replace(self, log_sd=self.log_sd + BESIDE_MODES)
