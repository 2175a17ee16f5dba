"""Each task's scale, which multiplies its noise and its deviations in time."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from ....kernels.axes import AnyArray
from ....model.terms import Estimate, Terms
from ..inputs import Inputs, TrainingSet
from .base import Component, hyperparameter
from .kernels import FURTHEST_INPUT

_REVERSION = 0.4  # the most by which a task's log scale loses correlation with its past


class Scale(Component):
    """A log-normal scale, whose mean the attributes move.

    Attributes:
        span: The mean time from a training task's first row to its last.
    """

    log_sd: AnyArray = hyperparameter("scale_sd", sd=0.3, log_sd_of="within tasks")
    slopes: AnyArray = hyperparameter("scale_effects", sd=0.1, heavy_tailed=True)
    span: AnyArray

    @classmethod
    def start(cls, data: TrainingSet) -> Self | None:
        if not data.terms.scale_by_task:
            return None
        return cls(np.log(0.35), np.zeros(data.terms.attribute_terms), np.array(data.span))

    def mean(self, x: Inputs) -> Float[Array, " row"]:
        """Of its logarithm."""
        attributes = x.attribute_design(centred=True)
        return jnp.clip(attributes, -FURTHEST_INPUT, FURTHEST_INPUT) @ self.slopes

    def reverted(
        self,
        nodes: Float[Array, "mixture node"],
        log_weights: Float[Array, "mixture node"],
        lead: Float[Array, " row"],
        in_conflict: Array,
    ) -> Float[Array, "row mixture node"]:
        """Nodes of the log scale's posterior, at these times after the task's last row.

        It reverts part of the way to the prior, as in a stochastic volatility model, so a task
        with little noise so far gets wider forecasts. That of a task in conflict does not revert.
        """
        correlation = 1 + _REVERSION * jnp.expm1(-4 * lead / self.span)[:, None, None]
        weights = jax.nn.softmax(log_weights, axis=1)
        mean = (weights * nodes).sum(axis=1, keepdims=True)
        variance = (weights * (nodes - mean) ** 2).sum(axis=1, keepdims=True)
        # Nodes that missed the posterior put all their weight on one.
        variance = jnp.maximum(variance, jnp.diff(nodes).min(axis=1, keepdims=True) ** 2 / 12)
        innovation = (1 - correlation**2) * jnp.exp(2 * self.log_sd)
        stretch = jnp.sqrt(correlation**2 + innovation / jnp.maximum(variance, 1e-12))
        return jnp.where(in_conflict, 1.0, correlation) * mean + stretch * (nodes - mean)

    def summary(self, terms: Terms) -> dict[str, Estimate]:
        return {"scale_effects": Estimate(self.slopes)}


class ScaleCoupling(Component):
    """Ties a task's coefficients to its scale.

    Attributes:
        power: Their SDs are proportional to this power of the scale.
        loadings: How far one SD of the log scale moves the intercept and the first slope, in SDs.
    """

    power: AnyArray = hyperparameter("scale_power", sd=0.4)
    loadings: AnyArray = hyperparameter("scale_loadings", sd=(0.6, 0.15))

    @classmethod
    def start(cls, data: TrainingSet) -> Self | None:
        coupled = data.terms.curves and data.terms.scale_by_task
        return cls(np.array(0.7), np.zeros(data.terms.moderated)) if coupled else None
