"""Effects on a task's coefficients of what is constant in it: its attributes, and its means."""

from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from ....kernels.axes import AnyArray, namespace
from ....model.terms import Estimate, Terms
from ..inputs import Inputs, TrainingSet
from .base import Component, hyperparameter, independent

_CONTRAST_SD = 2.5


class Attributes(Component):
    """The weights are an (attribute, coefficient) matrix: the numbers, then the dense levels.

    Attributes:
        log_number_sd: Of each number's effect on each coefficient.
        log_label_sd, log_slope_sd: Between a label's levels, in the intercept and in each slope.
    """

    log_number_sd: AnyArray = hyperparameter("effect_sd", sd=1.2)
    log_label_sd: AnyArray = hyperparameter("label_sd", sd=1.2, log_sd_of="between tasks")
    log_slope_sd: AnyArray = hyperparameter("label_slope_sd", sd=1.2, log_sd_of="between tasks")
    linear = True

    @classmethod
    def start(cls, data: TrainingSet) -> Self | None:
        terms, slopes = data.terms, data.terms.moderated - 1
        if not terms.attributes + terms.attribute_labels:
            return None
        return cls(
            np.tile([-2.0] + [-3.0] * slopes, (terms.attributes, 1)),
            np.full(terms.attribute_labels, -1.7),
            np.full((len(terms.sloped), slopes), -3.0),
        )

    def log_level_sds(self, terms: Terms, label: int) -> AnyArray:
        """In the intercept, and in the slopes that the label moves."""
        log_sd = self.log_label_sd[label, None]
        if label not in terms.sloped:
            return log_sd
        return namespace([log_sd]).append(log_sd, self.log_slope_sd[terms.sloped.index(label)])

    def shared_design(self, x: Inputs) -> Array:
        products = x.attribute_design()[:, :, None] * x.linear[:, None, : x.terms.moderated]
        return products.reshape(len(products), x.terms.attribute_terms * x.terms.moderated)

    def precision(self, terms: Terms) -> Array:
        contrast = np.isin(np.arange(terms.attributes), terms.contrasts)[:, None]
        of_numbers = jnp.where(contrast, _CONTRAST_SD, jnp.exp(self.log_number_sd))
        of_levels = [
            jnp.tile(jnp.exp(self.log_level_sds(terms, i)), terms.labels[i].levels)
            for i in terms.dense(attribute=True)
        ]
        return independent(of_numbers, *of_levels)

    def coefficient_variance(self, x: Inputs, weights: AnyArray) -> Array:
        effects = weights.reshape(-1, x.terms.moderated)[: x.attribute_variance.shape[1]]
        return x.attribute_variance @ effects**2

    def summary(self, terms: Terms) -> dict[str, Estimate]:
        return {
            "attribute_sd": Estimate(jnp.exp(self.log_label_sd), "target"),
            "attribute_slope_sd": Estimate(jnp.exp(self.log_slope_sd), "target"),
        }

    def effects(self, terms: Terms, weights: AnyArray) -> dict[str, Estimate]:
        return {"effects": Estimate(weights.reshape(-1, terms.moderated), "target")}


class BetweenTasks(Component):
    """How far a feature's effect between tasks exceeds its effect within one (Mundlak 1978)."""

    log_sd: AnyArray = hyperparameter("between_sd", sd=1.2)
    linear = True

    @classmethod
    def start(cls, data: TrainingSet) -> Self | None:
        return cls(np.full(data.terms.means, -2.0)) if data.terms.means else None

    def shared_design(self, x: Inputs) -> Array:
        return x.means * x.intercept[:, None]

    def precision(self, terms: Terms) -> Array:
        return independent(jnp.exp(self.log_sd))

    def coefficient_variance(self, x: Inputs, weights: AnyArray) -> Array:
        in_intercept = x.means_variance @ weights[: x.means_variance.shape[1]] ** 2
        return jnp.pad(in_intercept[:, None], [(0, 0), (0, x.terms.moderated - 1)])

    def effects(self, terms: Terms, weights: AnyArray) -> dict[str, Estimate]:
        return {"means": Estimate(weights, "target")}
