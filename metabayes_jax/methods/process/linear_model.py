"""One task as a linear model with correlated errors, and the sufficient statistics of its rows."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from ...data.tasks import Rows
from ...kernels import kalman
from ...model.terms import Label
from .components import Rounding
from .levels import Levels, level_effects
from .observations import Observed, Working, observe
from .prior import SharedWeights
from .process import Process

_RECURRING = 16  # the most levels of a group whose errors are common to a task's rows


class TaskPrior(NamedTuple):
    """The prior of a task, under one draw of the hyperparameters."""

    process: Process
    weights: SharedWeights
    levels: Levels


class SufficientStatistics(NamedTuple):
    """Of a task's rows, for rows that come no earlier. Zeros stand for no rows.

    Their columns are those of `LinearModel`, with the task's means at zero, and a column of ones.

    Attributes:
        root: The R of a QR decomposition of the whitened columns.
        rows, weight: The number of rows, and the sum of their weights.
    """

    filtered: kalman.Filtered
    root: Float[Array, "column column"]
    time: Array
    rows: Array
    weight: Array
    log_constant: Array


class LinearModel(NamedTuple):
    """`columns` are the design, the rounding error, and the response less the offset.

    The coefficients `v` are the task's own, then those of `Process.extrapolation`, those of its
    groups' levels, a further line for a task in conflict, those of its attributes' levels, and the
    shared weights in units of their uncertainty, which the task's rows update too.

    Attributes:
        common: Which coefficients are the same for all tasks.
        further: Which are those for a task in conflict.
        scatter: The root of the whitened squares of rounding errors between copies of a row.
        common_noise: The part of the nugget that all tasks have in common at one time.
    """

    offset: Float[Array, " row"]
    columns: Float[Array, "row column"]
    common: Bool[np.ndarray, " coefficient"]
    further: Bool[np.ndarray, " coefficient"]
    errors: kalman.StateSpace
    observed: Observed
    scatter: Array
    common_noise: Float[Array, " row"]

    def whitened(
        self, seen: Array, columns: Array, start: kalman.Filtered | None
    ) -> tuple[Array, Array, kalman.Filtered]:
        """`kalman.whiten` of columns that begin with its own, and one more row for the scatter."""
        white, log_determinant, end = kalman.whiten(self.errors, seen, columns, start)
        last = self.scatter * (np.arange(columns.shape[1]) == len(self.common))
        return jnp.vstack([white, last]), log_determinant, end


def linear_model(
    prior: TaskPrior, rows: Rows, working: Working | None, earlier: SufficientStatistics | None
) -> LinearModel:
    process, weights, levels = prior
    terms, x = process.terms, process.inputs(rows.columns)
    since, count = (earlier.time, earlier.weight) if earlier else (None, 0.0)
    effects = level_effects(process, weights.mean, levels, x)
    shared, beyond, left_out, shock = process.extrapolation(x)
    of_groups, variances = [x.no_columns], dict(effects.crossed)
    for i in terms.groups:
        recurring, variances[i] = _recurring_levels(terms.labels[i], i, rows, variances[i])
        of_groups.append(recurring)
    shock = jnp.asarray(shock) + sum(
        variances.pop(i) for i, label in enumerate(terms.labels) if label.period
    )
    observed = observe(process, rows, working, sum(variances.values(), left_out + shock))
    moderated = x.linear[:, : terms.moderated]
    offset = shared @ weights.mean + process.offset(x) + (effects.mean * moderated).sum(axis=1)
    parts = [process.own_design(x), beyond, jnp.hstack(of_groups), x.linear]
    parts += [jnp.sqrt(effects.nested) * moderated, levels.error_design(x, shared) @ weights.root]
    part = np.repeat(np.arange(len(parts)), [design.shape[1] for design in parts])
    errors = process.state_space(x, observed.variance / observed.weights, since)
    rounding, scatter = process.get(Rounding).errors(rows.weights, count)
    stacked = jnp.column_stack([*parts, rounding, observed.response - offset])
    scatter = jnp.sqrt((scatter / observed.variance).sum())
    common, further = np.isin(part, [1, 5]), part == 3
    return LinearModel(offset, stacked, common, further, errors, observed, scatter, shock)


def _recurring_levels(label: Label, i: int, rows: Rows, variance: Array) -> tuple[Array, Array]:
    """A column for each level of a group, since its error is the same in all of its rows; and the
    variance of the rows that are left, which counts as white noise.

    In a long task, the levels with the most variance in the rows seen get the columns. A known
    level that is seen only once gets none, lest a training row should count twice towards it.
    """
    codes, n = rows.columns["labels"][:, i], len(variance)
    level = jnp.unique(codes, return_inverse=True, size=n)[1]
    seen = jax.ops.segment_sum(1.0 * rows.weights, level, n)[level]
    named = (codes > label.levels) | (codes < label.levels) & ((seen == 0) | (seen > 1))
    shares = jax.ops.segment_sum(named * variance * (rows.weights + 1e-6 / n), level, n)
    chosen = named[:, None] & (level[:, None] == jax.lax.top_k(shares, min(n, _RECURRING))[1])
    return chosen * jnp.sqrt(variance)[:, None], ~chosen.any(axis=1) * variance


def without_means(process: Process, rows: Rows) -> Rows:
    zeros = jnp.zeros((len(rows.real), process.terms.means))
    return rows._replace(columns=rows.columns | {"means": zeros, "means_variance": zeros})


def latest_time(rows: Rows, earlier: SufficientStatistics | None) -> Array:
    """Of the rows seen. It is minus infinity if there are none."""
    latest = jnp.where(rows.real, rows.columns.get("time", 0.0), -jnp.inf).max()
    if earlier is None:
        return latest
    return jnp.maximum(latest, jnp.where(earlier.rows > 0, earlier.time, -jnp.inf))


def sufficient_statistics(
    prior: TaskPrior, rows: Rows, earlier: SufficientStatistics | None
) -> SufficientStatistics:
    """`earlier` with further rows, which are in time order and have normal noise."""
    model = linear_model(prior, without_means(prior.process, rows), None, earlier)
    columns = jnp.pad(model.columns, [(0, 0), (0, 1)], constant_values=1.0)
    white, log_determinant, end = model.whitened(rows.real, columns, earlier and earlier.filtered)
    root = earlier.root if earlier else jnp.zeros((columns.shape[1],) * 2)
    root = jnp.linalg.qr(jnp.vstack([root, white]), "r")
    added = rows.real.sum(), rows.weights.sum(), model.observed.log_jacobian - log_determinant
    sums = jnp.array(added) + jnp.array(earlier[3:] if earlier else 0.0)
    return SufficientStatistics(end, root, latest_time(rows, earlier), *sums)
