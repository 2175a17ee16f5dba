"""Each task's level and slopes, and the coefficients that all tasks share."""

from dataclasses import replace
from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from ....kernels.axes import AnyArray, namespace
from ....model.terms import Terms
from ..inputs import Inputs, TrainingSet
from .base import BESIDE_MODES, Component, hyperparameter, independent


class Coefficients(Component):
    """A correlated intercept and slopes. The weights are their means, and then the shared slopes.

    Attributes:
        correlation: Below the unit diagonal of a Cholesky factor, before its rows are normalised.
    """

    log_sd: AnyArray = hyperparameter("coefficient_sd", sd=1.5, log_sd_of="between tasks")
    correlation: AnyArray = hyperparameter("correlation", sd=0.7)
    linear, by_kind = True, "log_sd"

    @classmethod
    def start(cls, data: TrainingSet) -> Self:
        k = data.terms.features
        return cls(np.array([-0.7] + [-2.0] * k), np.zeros(k * (k + 1) // 2))

    @property
    def root(self) -> Float[AnyArray, "coefficient coefficient"]:
        """Of their covariance between tasks."""
        xp, size = namespace([self.log_sd, self.correlation]), len(self.log_sd)
        source = np.eye(size, dtype=int)
        source[np.tril_indices(size, -1)] = 2 + np.arange(len(self.correlation))
        factor = xp.append(np.array([0, 1], self.correlation.dtype), self.correlation)[source]
        return factor * (xp.exp(self.log_sd) / xp.linalg.norm(factor, axis=1))[:, None]

    def shared_design(self, x: Inputs) -> Array:
        return jnp.hstack([x.linear, x.shared])

    def precision(self, terms: Terms) -> Array:
        slopes = np.full(terms.features + terms.shared, 1.0 if terms.curves else 10.0)
        return independent(np.append(10.0, slopes))

    def own_design(self, x: Inputs) -> Array:
        return x.linear @ self.root

    def scaled(self, log_factor: AnyArray) -> Self:
        """Kinds differ in how much they trend. The other coefficients are the same for all."""
        return super().scaled(log_factor * (np.arange(len(self.log_sd)) == 1))

    def beside_modes(self, spacing: float) -> Self:
        return replace(self, log_sd=self.log_sd + BESIDE_MODES)
