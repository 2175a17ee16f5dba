"""What a component is given: one task's columns, and at the start of a fit the training tasks."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from ...data.tasks import Ragged
from ...kernels.axes import AnyArray
from ...model.terms import Terms
from ...runtime.compilation import jit
from ...runtime.devices import gather, total

Columns = Mapping[str, AnyArray]
_SAMPLED_ROWS, SPACED_ROWS = 2048, 4096


class Inputs(NamedTuple):
    """One task's standardised columns. A kind of column that the model lacks has a width of 0.

    Attributes:
        intercept: A column of ones.
        time: Zeros if the model has no time.
        fold, kind: The task's. They are zero unless the columns give them.
        labels: The code of each of `Terms.labels`.
        phases: The angle of each season.
        attribute_variance: Of an indicator among the `attributes`, at an unseen level.
        means, means_variance: The task's means of its features, from `TaskMeans`.
        shocks: For `Shocks`: the variance of the row's own, and of the level shifts up to it.
    """

    terms: Terms
    intercept: Float[Array, " row"]
    time: Float[Array, " row"]
    fold: Int[Array, " row"]
    kind: Int[Array, " row"]
    features: Float[Array, "row feature"]
    shared: Float[Array, "row shared"]
    attributes: Float[Array, "row attribute"]
    labels: Float[Array, "row label"]
    phases: Float[Array, "row season"]
    attribute_variance: Float[Array, "row attribute"]
    means: Float[Array, "row mean"]
    means_variance: Float[Array, "row mean"]
    shocks: Float[Array, "row 2"]

    @classmethod
    def of(cls, terms: Terms, columns: Columns) -> Self:
        ones = jnp.ones_like(columns["y"])
        absent = np.zeros((len(ones), 0))
        matrices = (jnp.asarray(columns.get(name, absent)) for name in cls._fields[5:])
        codes = (jnp.asarray(columns.get(name, 0 * ones), int) for name in ("fold", "kind"))
        return cls(terms, ones, jnp.asarray(columns.get("time", 0 * ones)), *codes, *matrices)

    @property
    def no_columns(self) -> Float[Array, "row 0"]:
        return self.features[:, :0]

    @property
    def linear(self) -> Float[Array, "row coefficient"]:
        """The design of the task's intercept and slopes."""
        return jnp.column_stack([self.intercept, self.features])

    @property
    def covariates(self) -> Float[Array, "row input"]:
        """All that a shared surface may depend on."""
        return jnp.hstack([self.features, self.shared, self.attribute_design(centred=True)])

    def indicators(self, label: int) -> Float[Array, "row level"]:
        found = self.labels[:, label, None] == np.arange(self.terms.labels[label].levels)
        return found.astype(self.intercept.dtype)

    def without_attributes(self, condition: Array) -> Self:
        """If `condition`, with the numeric attributes at their means and the labels unseen."""
        is_attribute = np.array([label.attribute for label in self.terms.labels], bool)
        unseen = np.array([label.levels for label in self.terms.labels])
        labels = jnp.where(condition & is_attribute, unseen, self.labels)
        return self._replace(labels=labels, attributes=~condition * self.attributes)

    def attribute_uncertainty(self) -> Float[Array, "row attribute"]:
        """The variance of each column of `attribute_design`: zero, but at an unseen level.

        That is a new draw from the levels' distribution, whose mean and variance are estimates.
        """
        missing = self.terms.attributes - self.attribute_variance.shape[1]
        parts = [jnp.pad(self.attribute_variance, [(0, 0), (0, missing)])]
        for indicators in map(self.indicators, self.terms.dense(attribute=True)):
            unseen, levels = 1 - indicators.sum(axis=1, keepdims=True), indicators.shape[1]
            parts.append(unseen * jnp.full(levels, (1 + 1 / levels) / max(levels - 1, 1)))
        return jnp.hstack(parts)

    def attribute_design(self, centred: bool = False) -> Float[Array, "row attribute"]:
        """The numeric attributes, and an indicator for each level of the dense labels."""
        parts = [self.indicators(i) for i in self.terms.dense(attribute=True)]
        parts = [part - centred * part.mean(axis=1, keepdims=True) for part in parts]
        return jnp.hstack([self.attributes, *parts])


@dataclass(frozen=True)
class TrainingSet:
    """The tasks, with rows in time order. What it finds from them covers all JAX processes."""

    terms: Terms
    tasks: Ragged
    calibrate: bool

    @property
    def penalised(self) -> bool:
        """False for plain maximum likelihood, with fixed effects and no hyperprior."""
        return self.calibrate or self.terms.curves

    @property
    def gap(self) -> float:
        """The mean time between a task's rows."""
        return self._gap_and_span[0]

    @property
    def span(self) -> float:
        """The mean time from a task's first row to its last."""
        return self._gap_and_span[1]

    @cached_property
    def covariates(self) -> Float[np.ndarray, "row input"]:
        """Of a systematic sample of rows, which is the same whatever their order."""
        columns = self.tasks.rows.columns
        names = ("features", "shared", "attributes", "labels")
        inputs = [columns[name] for name in names if name in columns]
        order = np.lexsort(np.hstack(inputs).round(6).T[::-1])
        weights = self.tasks.rows.weights[order].astype(float)
        marks = np.linspace(0, weights.sum() - min(weights.min(), 1), _SAMPLED_ROWS)
        chosen = order[np.searchsorted(weights.cumsum()[:-1], marks, "right")]
        found = np.asarray(_covariates(self.terms, self.tasks.rows.at(chosen).columns))
        return np.vstack(gather(found.astype(float).round(6)))

    @cached_property
    def times(self) -> Float[np.ndarray, " time"]:
        """The distinct times among the `covariates`, with the first and the last of all rows."""
        time = self.tasks.rows.columns["time"]
        ends = gather(np.array([time.min(), time.max()]))
        return np.unique(np.append(self.covariates[:, 0], ends.round(6)))

    @cached_property
    def spaced_rows(self) -> Columns:
        """A fixed number of this process's rows, evenly spaced through its tasks."""
        chosen = np.linspace(0, len(self.tasks.owner) - 1, SPACED_ROWS).round().astype(int)
        return self.tasks.rows.at(chosen).columns

    @cached_property
    def _gap_and_span(self) -> tuple[float, float]:
        if not self.terms.time:
            return 1.0, 1.0
        tasks, time = self.tasks, self.tasks.rows.columns["time"]
        gaps = np.diff(time)[np.diff(tasks.owner) == 0]
        spans = time[tasks.starts + tasks.sizes - 1] - time[tasks.starts]
        whole, steps, n = total(np.array([spans.sum(), np.sum(gaps > 0), np.sum(spans > 0)]))
        return (whole / steps, whole / n) if steps else (1.0, 1.0)


@jit(0)
def _covariates(terms: Terms, columns: Columns) -> Array:
    return Inputs.of(terms, columns).covariates
