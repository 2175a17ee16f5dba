"""The effects of labels that the shared weights leave out: sparse labels, and unseen levels."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from ...kernels.axes import AnyArray
from ...model.terms import Terms
from .inputs import Inputs
from .process import Process


class Levels(NamedTuple):
    """Gaussian posteriors for the levels of `Terms.sparse_effects`, end to end. They are
    independent given the shared weights.

    Attributes:
        regression: As `periods.integrated_out` gives it, if the times have effects.
    """

    mean: Float[AnyArray, " level"]
    sd: Float[AnyArray, " level"]
    regression: Float[AnyArray, "weight weight"] | None = None

    def error_design(self, x: Inputs, shared: Array) -> Float[Array, "row weight"]:
        """What an error in the shared weights adds to a row, with the effect of its time."""
        if self.regression is None or (i := x.terms.periods) is None:
            return shared
        known = x.labels[:, i, None] < x.terms.labels[i].levels
        return shared - known * (shared @ self.regression)


class LevelEffects(NamedTuple):
    """What they add to each row.

    Attributes:
        mean: In each coefficient that attributes move.
        nested: The variance in the same coefficients, due to the task's attributes and means.
        crossed: That due to the row's level of each group, by its position in `Terms.labels`.
    """

    mean: Float[Array, "row coefficient"]
    nested: Float[Array, "row coefficient"]
    crossed: dict[int, Float[Array, " row"]]


def level_effects(process: Process, weights: AnyArray, levels: Levels, x: Inputs) -> LevelEffects:
    terms, crossed = process.terms, {}
    mean = nested = jnp.zeros((len(x.time), terms.moderated))
    for i, label in enumerate(terms.labels):
        unseen, sds = x.labels[:, i, None] >= label.levels, jnp.exp(process.log_level_sds(i))
        variance = unseen * jnp.pad(sds, (0, terms.moderated - len(sds))) ** 2
        if i in terms.sparse:
            own = np.flatnonzero([k == i for k, _ in terms.sparse_effects])
            at = level_positions(terms, x.labels)[:, own]
            mean = mean.at[:, : len(own)].add(~unseen * levels.mean[at])
            variance = variance.at[:, : len(own)].add(~unseen * levels.sd[at] ** 2)
        if label.attribute:
            nested += variance
        else:
            crossed[i] = variance[:, 0]
    nested += sum(part.coefficient_variance(x, own) for part, own in process.split(weights))
    return LevelEffects(mean, nested, crossed)


def level_positions(terms: Terms, codes: AnyArray) -> Int[AnyArray, "row effect"]:
    """Each row's place in `Levels`, for each of `Terms.sparse_effects`."""
    labels = np.array([i for i, _ in terms.sparse_effects])
    sizes = np.array([terms.labels[i].levels for i in labels])
    return np.cumsum(sizes) - sizes + codes[:, labels].astype(int).clip(max=sizes - 1)


def level_sums(x: Inputs, values: Float[AnyArray, "level column"]) -> Float[Array, "row column"]:
    """What effects of the sparse labels' levels add to the linear predictor."""
    design = x.linear[:, np.array([j for _, j in x.terms.sparse_effects])]
    return (design[:, :, None] * values[level_positions(x.terms, x.labels)]).sum(axis=1)


def effect_of_levels(terms: Terms) -> Int[np.ndarray, " level"]:
    """For each entry of `Levels`, its position in `Terms.sparse_effects`."""
    sizes = [terms.labels[i].levels for i, _ in terms.sparse_effects]
    return np.repeat(np.arange(len(sizes)), sizes)


def level_sds(process: Process) -> Float[Array, " level"]:
    """Under the prior."""
    log_sds = [process.log_level_sds(i)[j] for i, j in process.terms.sparse_effects]
    return jnp.exp(jnp.stack(log_sds))[effect_of_levels(process.terms)]
