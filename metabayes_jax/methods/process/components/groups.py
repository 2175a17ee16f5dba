"""Random effects that are crossed with tasks."""

from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from ....kernels.axes import AnyArray
from ....model.terms import Estimate, Terms
from ..inputs import Inputs, TrainingSet
from .base import Component, hyperparameter, independent


class Groups(Component):
    """A normal effect for each level. Those of the dense labels are weights, and those of the
    sparse ones are `Levels`.
    """

    log_sd: AnyArray = hyperparameter("label_sd", sd=1.2, log_sd_of="between tasks")

    @classmethod
    def start(cls, data: TrainingSet) -> Self | None:
        n = len(data.terms.labels) - data.terms.attribute_labels
        return cls(np.full(n, -1.7)) if n else None

    def log_level_sds(self, terms: Terms, label: int) -> AnyArray:
        return self.log_sd[label - terms.attribute_labels, None]

    def shared_design(self, x: Inputs) -> Array:
        return jnp.hstack([x.no_columns, *map(x.indicators, x.terms.dense(attribute=False))])

    def precision(self, terms: Terms) -> Array:
        sds = [
            jnp.tile(jnp.exp(self.log_level_sds(terms, i)), terms.labels[i].levels)
            for i in terms.dense(attribute=False)
        ]
        return independent(*sds)

    def summary(self, terms: Terms) -> dict[str, Estimate]:
        return {"group_sd": Estimate(jnp.exp(self.log_sd), "target")}

    def effects(self, terms: Terms, weights: AnyArray) -> dict[str, Estimate]:
        return {"groups": Estimate(weights, "target")}
