"""Each task's means of its features, as further columns (Mundlak 1978).

A feature's effect between tasks may differ from its effect within them. With these it has both.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from ...data.tasks import Ragged, Rows
from ...kernels.axes import AnyArray
from ...model.terms import Terms
from ...runtime.devices import total
from .inputs import Columns


class TaskMeans(NamedTuple):
    """A random intercept for each feature, about a line in time that all tasks share.

    Attributes:
        trend: The line's slope. Features and time are centred, so it has no intercept.
        correlation: Between two rows of a task (the intraclass correlation).
        variance: Of a row about the line.
        rows: The mean number in a training task.
    """

    trend: Float[AnyArray, " feature"]
    correlation: Float[AnyArray, " feature"]
    variance: Float[AnyArray, " feature"]
    rows: AnyArray

    @classmethod
    def of(cls, terms: Terms, tasks: Ragged) -> "TaskMeans":
        """By least squares, and the method of moments."""
        x, time = _split(terms.means, tasks.rows.columns)
        weights = tasks.rows.weights * 1.0
        products, squares = total((weights * time @ x, np.array(weights @ time**2)))
        deviations = x - time[:, None] * (trend := products / max(squares, 1e-12))
        own, n = weights @ deviations**2, np.add.reduceat(weights, tasks.starts)
        sums = np.add.reduceat(weights[:, None] * deviations, tasks.starts)
        across = (sums**2).sum(axis=0) - own
        counts = np.array([n.sum(), n @ (n - 1), len(n)])
        own, across, (rows, pairs, n_tasks) = total((own, across, counts))
        correlation = across / max(pairs, 1) / np.maximum(own / rows, 1e-12)
        return cls(trend, correlation.clip(0, 1), own / rows, np.array(rows / n_tasks))

    def in_training(self, tasks: Ragged) -> Rows:
        weights = tasks.rows.weights * 1.0
        sums = np.add.reduceat(weights[:, None] * self._deviations(tasks.rows), tasks.starts)
        n = np.add.reduceat(weights, tasks.starts)
        return self._added(tasks.rows, sums[tasks.owner], n[tasks.owner])

    def sums(self, rows: Rows, earlier: Array | None) -> Array:
        """The number of rows seen, and the sums of their deviations from the line."""
        sums = jnp.append(rows.weights.sum(), rows.weights @ self._deviations(rows))
        return sums if earlier is None else sums + earlier

    def in_task(self, rows: Rows, earlier: Array | None) -> Rows:
        """From the rows seen, and the `sums` of earlier ones. With none, each row has only its own
        features to go by.

        The spread between tasks already holds the error that the means had in training, so only
        the excess over that is given, as `means_variance`.
        """
        sums = self.sums(rows, earlier)
        sums = jnp.where((n := sums[0]) > 0, sums[1:], self._deviations(rows))
        rows = self._added(rows, sums, n := jnp.full(len(sums), jnp.maximum(n, 1)))
        excess = jnp.maximum(self._error(n[:, None]) - self._error(self.rows), 0.0)
        return rows._replace(columns=rows.columns | {"means_variance": excess})

    def _error(self, n: AnyArray) -> AnyArray:
        """The variance of a mean given `n` rows."""
        rho = self.correlation
        return self.variance * rho * (1 - rho) / (1 + (n - 1) * rho)

    def _deviations(self, rows: Rows) -> AnyArray:
        x, time = _split(len(self.trend), rows.columns)
        return x - time[:, None] * self.trend

    def _added(self, rows: Rows, sums: AnyArray, n: AnyArray) -> Rows:
        """The best linear unbiased predictor of each mean."""
        means = sums * self.correlation / (1 + (n[:, None] - 1) * self.correlation)
        return rows._replace(columns=rows.columns | {"means": means})


def _split(n: int, columns: Columns) -> tuple[AnyArray, AnyArray]:
    """The last `n` features, and the time or zeros."""
    return columns["features"][:, -n:], columns.get("time", 0 * columns["y"])
