"""Kernel smoothing of a grid's weights, since their maximum likelihood estimate is a few points."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from scipy.special import softmax

from ...kernels.axes import systematic
from ...kernels.grid import smooth
from ...runtime.devices import span, total
from .points import GridPoints
from .table import LikelihoodTable
from .tail import grid_tail

_CENTRES = (16, 32)  # the kernels that stand for the weights, in blocks
_CROSS_VALIDATED = 20  # the fewest tasks that choose their own bandwidth


class GroupMoments(NamedTuple):
    """The weights' mean in each point's group, and their covariance about those means."""

    means: np.ndarray
    covariance: np.ndarray

    @classmethod
    def of(cls, grid: GridPoints, weights: np.ndarray) -> GroupMoments:
        by_group = weights.reshape(grid.groups[-1] + 1, -1) + 1e-300
        coordinates = grid.coordinates.reshape(*by_group.shape, grid.coordinates.shape[1])
        means = np.einsum("gk,gkd->gd", by_group, coordinates) / by_group.sum(axis=1, keepdims=True)
        centred = grid.coordinates - means[grid.groups]
        return cls(means[grid.groups], centred.T * weights @ centred)


class VarianceComponents(NamedTuple):
    """The covariance between tasks, and the sampling covariance of a typical task's estimate."""

    between: np.ndarray
    within: np.ndarray

    @classmethod
    def of(
        cls, table: LikelihoodTable, log_weights: np.ndarray, log_diffuse: np.ndarray
    ) -> VarianceComponents:
        grid, n = table.grid, span(len(table.tasks))[1]
        between = GroupMoments.of(grid, np.exp(log_weights)).covariance
        own = table.moments(log_diffuse, grid.coordinates).covariances + grid.cell_covariance()
        # Information adds up even where no single task identifies every latent.
        information = total(np.linalg.inv(between + own).sum(axis=0)) / n
        return cls(between, np.linalg.inv(information) - between)


def smooth_weights(
    table: LikelihoodTable,
    variances: VarianceComponents,
    refit: Callable[[np.ndarray], np.ndarray],
    seed: int,
    log_weights: np.ndarray,
) -> tuple[np.ndarray, dict[str, float]]:
    """The smoothed weights, and facts for `info`.

    `refit` gives the log-weights that are learned from the tasks in a mask.
    """
    weights, n, d = np.exp(log_weights), span(len(table.tasks))[1], len(variances.between)
    if not d:
        return weights, {}
    between, within = variances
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
    moments, groups = GroupMoments.of(grid, weights), grid.groups
    chosen = systematic(weights[None], int(np.prod(_CENTRES))).reshape(_CENTRES)
    means = moments.means[chosen]
    centres = means + np.sqrt(1 - h**2) * (grid.coordinates[chosen] - means)
    kernel = h**2 * moments.covariance + extra + grid.cell_covariance() / 4
    whiten = np.linalg.inv(np.linalg.cholesky(kernel)).T
    log_volumes = np.where(grid.log_written > -np.inf, grid.log_volumes, -np.inf)
    arrays = grid.coordinates @ whiten, log_volumes, groups, centres @ whiten, groups[chosen]
    found = np.asarray(_smooth(*arrays), float)
    wanted, got = np.bincount(groups, weights)[groups], np.bincount(groups, found)[groups]
    return np.where(got > 0, found * wanted / np.maximum(got, 0.5), weights)


_smooth = jax.jit(smooth)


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
    scores, n = np.zeros(len(bandwidths)), span(len(fold))[1]
    for used in (fold, ~fold):
        weights = np.exp(refit(used), dtype=float)
        floor = np.exp(grid_tail(table.grid, weights)) / n + 1e-300
        for i, h in enumerate(bandwidths):
            scores[i] += table.evidence(np.log(smoothed(weights, h) + floor))[~used].sum()
    shares = softmax(total(scores))
    shares[shares < 0.02] = 0.0
    return shares / shares.sum()
