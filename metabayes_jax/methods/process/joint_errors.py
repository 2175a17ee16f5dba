"""What independent posteriors for the levels of large labels leave out.

They have the right means, but treat each level as if all else were known. Conjugate gradients on
the mixed-model equations give the errors that the levels and the linear terms have jointly.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from ...data.tasks import Ragged, Rows
from ...kernels.axes import triangular_root
from ...runtime.compilation import jit
from ...runtime.devices import agreed, total
from .evidence import Scales, whitened
from .levels import Levels, level_positions, level_sds
from .objective import Objective
from .observations import Working
from .prior import SharedWeights
from .problem import Problem

_LINEAR = 64  # the most linear terms whose errors are corrected
_STEPS, _TOLERANCE = 40, 0.01


def with_joint_errors(
    objective: Objective, theta: np.ndarray, tasks: Ragged
) -> tuple[SharedWeights, np.ndarray | None, Levels]:
    """The weights and any `mean_root`, with the levels integrated out; and the levels, with SDs
    scaled so that their sum in a row has on average its true variance.
    """
    problem, levels = objective.problem, objective.unpack(theta)[1]
    weights, _, mean_root, _ = jax.device_get(objective.solved)
    root = triangular_root((weights.root if mean_root is None else mean_root).astype(float))
    n, k = len(root), min(problem.terms.linear, _LINEAR)
    of_weights, of_levels = jax.device_get(_prior_precisions(problem, theta))

    def product(x: np.ndarray) -> np.ndarray:
        of_rows = objective.summed(partial(_product, problem, theta, x))
        return of_rows + np.vstack([of_weights @ x[:n], of_levels[:, None] * x[n:]])

    def precondition(x: np.ndarray) -> np.ndarray:
        # For the probes of the levels' variance, the weights are held.
        free = np.arange(x.shape[1]) < k
        return np.vstack([free * (root @ (root.T @ x[:n])), levels.sd[:, None] ** 2 * x[n:]])

    probes = np.pad(problem.probes / levels.sd[:, None], [(n, 0), (0, 0)])
    right = np.hstack([np.eye(len(probes), k), probes])
    solved = _conjugate_gradients(product, precondition, right)
    values, axes = np.linalg.eigh((solved[:k, :k] + solved[:k, :k].T) / 2)
    # The other weights keep their distribution given the linear terms.
    root[:, :k] = root[:, :k] @ np.linalg.solve(root[:k, :k], axes * np.sqrt(values.clip(0)))
    at = level_positions(problem.terms, tasks.rows.columns["labels"])
    independent = (levels.sd[:, None] * problem.probes)[at].sum(axis=1)
    joint = solved[n:, k:][at].sum(axis=1)
    true, taken = total(np.array([np.vdot(joint, independent), np.vdot(independent, independent)]))
    levels = levels._replace(sd=levels.sd * np.sqrt(np.clip(true / taken, 0.25, 16.0)))
    root = root.astype(weights.root.dtype)
    if mean_root is None:
        return weights._replace(root=root), None, levels
    return weights, root, levels


def _conjugate_gradients(
    product: Callable[[np.ndarray], np.ndarray],
    precondition: Callable[[np.ndarray], np.ndarray],
    right: np.ndarray,
) -> np.ndarray:
    """For all columns in one pass over the tasks a step, which SciPy's cannot do."""
    x, residual = np.zeros_like(right), right
    direction = precondition(residual)
    first = size = (residual * direction).sum(axis=0)
    for _ in range(_STEPS):
        image = product(direction)
        length = size / np.maximum((direction * image).sum(axis=0), 1e-300)
        x, residual = x + length * direction, residual - length * image
        before, size = size, (residual * (steepest := precondition(residual))).sum(axis=0)
        if agreed((size < _TOLERANCE**2 * first).all()):
            break
        direction = steepest + size / np.maximum(before, 1e-300) * direction
    return x


@jit()
def _prior_precisions(problem: Problem, theta: Array) -> tuple[Array, Array]:
    process = problem.unpack(theta)[0]
    random = problem.random(len(precision := process.precision()))
    return precision * (random & random[:, None]), level_sds(process) ** -2


@jit()
def _product(
    problem: Problem, theta: Array, x: Array, rows: Rows, working: Working | None, scales: Scales
) -> Array:
    """A chunk's information about the weights and the levels, times the columns of `x`."""
    process, levels, _ = problem.unpack(theta)
    n, unit = len(x) - len(levels.sd), levels._replace(sd=jnp.ones_like(levels.sd))

    def quadratic(x: Array, rows: Rows, working: Working | None, scales: Scales) -> Array:
        found = whitened(process, unit, replace(problem, probes=x[n:]), rows, working)
        own, precision, shrinkage, of_level = stop_gradient(found).rotated(process, scales)
        columns = found.shared[:, :-1] @ x[:n] + found.errors[:, :-1]
        explained = shrinkage.sum(axis=0) @ (own.T @ columns) ** 2 + (
            (of_level @ columns) ** 2
        ).sum(axis=0)
        return (precision.sum() * (columns**2).sum() - explained.sum()) / 2

    return jax.grad(lambda x: jax.vmap(partial(quadratic, x))(rows, working, scales).sum())(x)
