"""Calibrating a grid's weights, whose maximum likelihood estimate is a few points.

They are smoothed by a kernel, and mixed with a tail: a wide Gaussian, for a task unlike those seen.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import softmax

from ...kernels.axes import systematic
from ...kernels.grid import smooth
from ...model.likelihood import target_moments
from ...model.program import Program
from ...model.sites import Values
from ...runtime.compilation import jit
from ...runtime.devices import gather, span, total
from .points import GridPoints
from .prior import GridPrior
from .table import LikelihoodTable

_CENTRES = (16, 32)  # the kernels' centres are resampled from the weights, in 16 blocks of 32
_CROSS_VALIDATED = 20  # the fewest tasks that choose their own bandwidth
_TAIL_SCALES = (3.0, 2.0, 1.5, 1.2)

_smooth = jit(size="whole")(smooth)


def variance_components(
    table: LikelihoodTable, log_weights: np.ndarray, log_diffuse: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The covariance between tasks, and the sampling covariance of a typical task's estimate."""
    grid = table.grid
    _, between = grid.moments(np.exp(log_weights))
    own = table.moments(log_diffuse, grid.coordinates).covariances + grid.cell_covariance()
    # Information adds up even where no single task identifies every latent.
    information = total(np.linalg.inv(between + own).sum(axis=0)) / table.n_tasks
    return between, np.linalg.inv(information) - between


def smooth_weights(
    table: LikelihoodTable,
    log_weights: np.ndarray,
    between: np.ndarray,
    within: np.ndarray,
    refit: Callable[[np.ndarray], np.ndarray],
    seed: int,
) -> tuple[np.ndarray, dict[str, float]]:
    """The smoothed weights, and facts for `info`. `refit` learns log-weights from some tasks."""
    weights, n, d = np.exp(log_weights), table.n_tasks, len(between)
    if not d:
        return weights, {}
    # The sampling variance of the prior's estimated mean and spread.
    extra = 2 / n * between + (1 / n + 0.3 / n**0.5) * within
    extra += rank_deficiency_variance(between, within, n)
    # Bandwidths are multiples of Scott's rule.
    smoothed, scott = partial(_smoothed, table.grid, extra), n ** (-1 / (d + 4))
    bandwidths = np.unique(np.minimum([scott / 4, scott / 2, scott, 2 * scott, 1.0], 1.0))
    shares = (bandwidths == 1.0) * 1.0
    if n >= _CROSS_VALIDATED:
        fold = _folds(table.evidence(log_weights), seed)
        shares = _held_out_shares(table, refit, smoothed, bandwidths, fold)
    weights = shares[shares > 0] @ np.array([smoothed(weights, h) for h in bandwidths[shares > 0]])
    return weights, {"bandwidth": float(shares @ bandwidths)}


def smoothed_counts(grid: GridPoints, counts: np.ndarray, bandwidth: float) -> np.ndarray:
    """A sum of tasks' posteriors, under the kernel that smooths the weights."""
    if not (d := grid.coordinates.shape[1]):
        return counts
    return counts.sum() * _smoothed(grid, np.zeros((d, d)), counts / counts.sum(), bandwidth)


def rank_deficiency_variance(between: np.ndarray, within: np.ndarray, n: int) -> np.ndarray:
    """Spread for the directions that `n` tasks are too few to span.

    It has the shape of one task's sampling covariance, whatever the latents' coding, and falls
    as `1 / n^3`: a rule of thumb, checked by the calibration study.
    """
    d = len(between)
    ratio = np.trace(np.linalg.solve(within, between)) / d
    return min((2 * (d - 1) / n) ** 3, 1.0) * ratio * within


def _smoothed(grid: GridPoints, extra: np.ndarray, weights: np.ndarray, h: float) -> np.ndarray:
    """Smooth with a kernel of `h` SDs that keeps the mean and covariance, and then with `extra`.

    Centres shrink towards the mean (Liu and West, 2001), so `h` = 1 gives a Gaussian.
    """
    (means, covariance), groups = grid.moments(weights), grid.groups
    chosen = systematic(weights[None], int(np.prod(_CENTRES))).reshape(_CENTRES)
    centres = means[chosen] + np.sqrt(1 - h**2) * (grid.coordinates[chosen] - means[chosen])
    kernel = h**2 * covariance + extra + grid.cell_covariance() / 4
    whiten = np.linalg.inv(np.linalg.cholesky(kernel)).T
    arrays = grid.coordinates @ whiten, grid.log_volumes, groups, centres @ whiten, groups[chosen]
    found = np.asarray(_smooth(*arrays), float)
    wanted, got = np.bincount(groups, weights)[groups], np.bincount(groups, found)[groups]
    return np.where(got > 0, found * wanted / np.maximum(got, 0.5), weights)


def _folds(scores: np.ndarray, seed: int) -> np.ndarray:
    """A random half of the tasks, the same whatever their ids, order and process."""
    first, n = span(len(scores))
    everyone = total(np.pad(scores, (first, n - first - len(scores))))
    fold = np.empty(n, bool)
    fold[np.argsort(everyone, kind="stable")] = np.random.default_rng(seed).permutation(n) % 2
    return fold[first : first + len(scores)]


def _held_out_shares(
    table: LikelihoodTable,
    refit: Callable[[np.ndarray], np.ndarray],
    smoothed: Callable[[np.ndarray, float], np.ndarray],
    bandwidths: np.ndarray,
    fold: np.ndarray,
) -> np.ndarray:
    """Weight each bandwidth by how well the prior from half the tasks predicts the other half."""
    scores = np.zeros(len(bandwidths))
    for used in (fold, ~fold):
        weights = np.exp(refit(used), dtype=float)
        floor = np.exp(grid_tail(table.grid, weights)) / table.n_tasks + 1e-300
        for i, h in enumerate(bandwidths):
            scores[i] += table.evidence(np.log(smoothed(weights, h) + floor))[~used].sum()
    shares = softmax(total(scores))
    shares[shares < 0.02] = 0.0
    return shares / shares.sum()


def grid_tail(grid: GridPoints, weights: np.ndarray, scale: float = _TAIL_SCALES[0]) -> np.ndarray:
    """The log-weights of a wider Gaussian, with each group's mass as the model wrote it."""
    gaps = grid.coordinates - weights @ grid.coordinates
    covariance = scale**2 * (gaps.T * weights @ gaps + grid.cell_covariance())
    logits = grid.log_volumes - np.sum(gaps @ np.linalg.inv(covariance) * gaps, axis=1) / 2
    logits -= np.nan_to_num(grid.log_masses(logits), neginf=0.0)
    return logits + grid.log_masses(grid.log_written)


def with_tail(
    prior: GridPrior, table: LikelihoodTable, weights: np.ndarray, tasks: int
) -> GridPrior:
    """With the `weights` of so many `tasks`, mixed with a tail that weighs as much as one more."""
    log_tail = _limited_tail(table, weights, tasks)
    with np.errstate(divide="ignore"):
        log_weights = np.logaddexp(np.log(tasks * weights), log_tail) - np.log(tasks + 1)
    share = np.array(1 / (tasks + 1))
    return prior._replace(log_weights=log_weights, log_tail=log_tail, tail_weight=share)


def _limited_tail(table: LikelihoodTable, weights: np.ndarray, tasks: int) -> np.ndarray:
    """The widest tail that raises no unbounded positive mean by over a third, or the narrowest."""
    columns = table.tasks.rows.columns
    ends = gather({k: np.stack([v.min(axis=0), v.max(axis=0)]) for k, v in columns.items()})
    extremes = {k: np.stack([v.min(axis=(0, 1)), v.max(axis=(0, 1))]) for k, v in ends.items()}
    means = np.asarray(_unbounded_means(table.program, table.grid.points, table.phi, extremes))
    means = np.nan_to_num(means, posinf=np.finfo(means.dtype).max ** 0.5)
    for scale in _TAIL_SCALES:
        log_tail = grid_tail(table.grid, weights, scale)
        if np.all(np.exp(log_tail) @ means <= (1 + (tasks + 1) / 3) * weights @ means):
            break
    return log_tail


@jit(0)
def _unbounded_means(
    program: Program, points: Values, phi: Array, columns: dict[str, Array]
) -> Array:
    def at(point: Values) -> Array:
        values = program.params.constrain(phi) | point
        mean, _, positive, bounded = target_moments(program, values, columns)
        return jnp.where(positive > bounded, mean, 0.0)

    return jax.vmap(at)(points)
