"""Each task's means of its features, as further columns (Mundlak 1978).

A feature's effect between tasks may differ from its effect within them. With these it has both.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from ..data.tasks import Ragged, Rows
from ..model.terms import Terms
from ..runtime.devices import total


class TaskMeans(NamedTuple):
    """A random intercept for each feature, about a line in time that all tasks share.

    Attributes:
        trend: The line's slope. Features and time are centred, so it has no intercept.
        correlation: Between two rows of a task (the intraclass correlation).
    """

    trend: Float[Any, " feature"]
    correlation: Float[Any, " feature"]

    @classmethod
    def of(cls, terms: Terms, tasks: Ragged) -> "TaskMeans":
        """By least squares, and the method of moments."""
        x, time = _split(terms.means, tasks.rows.columns)
        products, squares = total((time @ x, np.array(time @ time)))
        deviations = x - time[:, None] * (trend := products / max(squares, 1e-12))
        own, n = (deviations**2).sum(axis=0), tasks.sizes
        across = (np.add.reduceat(deviations, tasks.starts) ** 2).sum(axis=0) - own
        own, across, (rows, pairs) = total((own, across, np.array([n.sum(), n @ (n - 1)])))
        correlation = across / max(pairs, 1) / np.maximum(own / rows, 1e-12)
        return cls(trend, correlation.clip(0, 1))

    def in_training(self, tasks: Ragged) -> Rows:
        deviations, owner = self._deviations(tasks.rows), tasks.owner
        sums = np.add.reduceat(deviations, tasks.starts)
        return self._added(tasks.rows, sums[owner], tasks.sizes[owner])

    def in_task(self, rows: Rows) -> Rows:
        """From the rows seen. With none, each row has only its own features to go by."""
        deviations, n = self._deviations(rows), rows.real.sum()
        sums = jnp.where(n > 0, rows.real @ deviations, deviations)
        return self._added(rows, sums, jnp.full(len(sums), jnp.maximum(n, 1)))

    def _deviations(self, rows: Rows) -> Any:
        x, time = _split(len(self.trend), rows.columns)
        return x - time[:, None] * self.trend

    def _added(self, rows: Rows, sums: Any, n: Any) -> Rows:
        """The best linear unbiased predictor of each mean."""
        means = sums * self.correlation / (1 + (n[:, None] - 1) * self.correlation)
        return rows._replace(columns=rows.columns | {"means": means})


def _split(n: int, columns: dict[str, Any]) -> tuple[Any, Any]:
    """The last `n` features, and the time or zeros."""
    return columns["features"][:, -n:], columns.get("time", 0 * columns["y"])
