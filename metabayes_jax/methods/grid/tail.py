"""The tail of a calibrated grid: a wide Gaussian, for a task unlike those seen."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ...model.likelihood import target_moments
from ...model.program import Program
from ...model.sites import Values
from ...runtime.compilation import jit
from ...runtime.devices import gather
from .points import GridPoints
from .table import LikelihoodTable

_TAIL_SCALES = (3.0, 2.0, 1.5, 1.2)


def grid_tail(grid: GridPoints, weights: np.ndarray, scale: float = _TAIL_SCALES[0]) -> np.ndarray:
    """The log-weights of a wider Gaussian, with each group's mass as the model wrote it."""
    mean = weights @ grid.coordinates
    gaps = grid.coordinates - mean
    covariance = scale**2 * (gaps.T * weights @ gaps + grid.cell_covariance())
    return grid.log_gaussian(mean, covariance) + grid.log_masses(grid.log_written)


def limited_tail(table: LikelihoodTable, weights: np.ndarray, n: int) -> np.ndarray:
    """The widest tail that raises no unbounded positive mean by over a third, or the narrowest."""
    columns = table.tasks.rows.columns
    ends = gather({k: np.stack([v.min(axis=0), v.max(axis=0)]) for k, v in columns.items()})
    extremes = {k: np.stack([v.min(axis=(0, 1)), v.max(axis=(0, 1))]) for k, v in ends.items()}
    means = np.asarray(_unbounded_means(table.program, table.grid.points, table.phi, extremes))
    means = np.nan_to_num(means, posinf=np.finfo(means.dtype).max ** 0.5)
    for scale in _TAIL_SCALES:
        log_tail = grid_tail(table.grid, weights, scale)
        if np.all(np.exp(log_tail) @ means <= (1 + (n + 1) / 3) * weights @ means):
            break
    return log_tail


@jit(0)
def _unbounded_means(
    program: Program, points: Values, phi: Array, columns: dict[str, Array]
) -> Array:
    def at(point: Values) -> Array:
        mean, _, positive, bounded = target_moments(
            program, program.params.constrain(phi) | point, columns
        )
        return jnp.where(positive > bounded, mean, 0.0)

    return jax.vmap(at)(points)
