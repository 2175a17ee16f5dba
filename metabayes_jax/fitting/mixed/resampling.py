"""Draws from the posterior of a prior's own parameters, by adaptive importance sampling."""

from collections.abc import Callable

import numpy as np
from scipy.special import chdtri, logsumexp, ndtri, softmax

from ...kernels.axes import systematic

MAX_DIMENSION = 60  # past this many parameters, importance weights degenerate
_BATCH = 512
_ROUNDS = 8
_PROPOSAL_DF = 6  # of the Student-t proposal


def gaussian_draws(size: int, n: int) -> np.ndarray:
    """Standard normal draws, whose mean is exact and whose covariance is as near as can be."""
    points = _latin_hypercube(np.random.default_rng(0), n, size)
    left, _, right = np.linalg.svd(points, full_matrices=False)
    rank = min(n - 1, size)
    return left[:, :rank] @ right[:rank] * np.sqrt(n * size / rank)


def importance_sample(
    log_density: Callable[[np.ndarray], np.ndarray], size: int, least: float, wanted: float
) -> tuple[np.ndarray, np.ndarray]:
    """Points and weights for a density that is roughly a standard normal's.

    Each round's proposal has the moments of all points so far, and every point is weighted against
    all proposals (adaptive multiple importance sampling). It stops at an effective sample size of
    `wanted`. The weights are flattened if they leave less than `least`.
    """
    random, densities = np.random.default_rng(0), []
    proposals, points = [(np.zeros(size), np.eye(size))], np.zeros((0, size))
    for _ in range(_ROUNDS):
        centre, factor = proposals[-1]
        chi_squared = chdtri(_PROPOSAL_DF, (np.arange(_BATCH // 2) + 0.5) / (_BATCH // 2))
        half = _latin_hypercube(random, _BATCH // 2, size)
        half /= np.sqrt(chi_squared / _PROPOSAL_DF)[:, None]
        fresh = centre + np.vstack([half, -half]) @ factor.T
        points = np.vstack([points, fresh])
        densities.append(np.nan_to_num(log_density(fresh), nan=-np.inf, posinf=-np.inf))
        proposed = logsumexp([_log_student(points, *proposal) for proposal in proposals], axis=0)
        weights = _tempered(np.concatenate(densities) - proposed, least)
        if 1 / (weights @ weights) > wanted:
            break
        shrinkage = 1 / (1 + 2 * size * (weights @ weights))
        spread = np.atleast_2d(np.cov(points.T, aweights=weights, ddof=0))
        spread = shrinkage * spread + (1 - shrinkage) * factor @ factor.T
        proposals.append((weights @ points, np.linalg.cholesky(spread)))
    return points, weights


def resample_few(points: np.ndarray, weights: np.ndarray, n: int) -> np.ndarray:
    """Of many stratified resamples, the one that best keeps the means and variances."""
    centred = points - weights @ points
    standard = centred / np.sqrt(weights @ centred**2)
    features = np.hstack([standard, (standard**2 - 1) / 2])
    order, offsets = tree_order(points, weights, n), np.random.default_rng(0).random((200, n))
    picks = order[np.searchsorted(np.cumsum(weights[order]), (np.arange(n) + offsets) / n)]
    return points[picks[np.argmin((features[picks].mean(axis=1) ** 2).sum(axis=1))]]


def resample_many(points: np.ndarray, weights: np.ndarray, n: int) -> np.ndarray:
    """A systematic resample in `tree_order`, which stratifies it."""
    order = tree_order(points, weights, n)
    return points[order[systematic(weights[order][None], n)[0]]]


def tree_order(points: np.ndarray, weights: np.ndarray, leaves: int) -> np.ndarray:
    """The order of a k-d tree, whose splits halve the weight and take the axes in turn."""
    order, node = np.arange(len(points)), np.zeros(len(points), int)
    for level in range(leaves.bit_length() - 1):
        order = order[np.lexsort((points[order, level % points.shape[1]], node))]
        before = np.cumsum(weights[order]) - weights[order] / 2
        node = (before / weights.sum() * 2 ** (level + 1)).astype(int)
    return order


def _latin_hypercube(random: np.random.Generator, n: int, size: int) -> np.ndarray:
    """Standard normal points that have one in each of `n` equally likely parts of every axis."""
    return random.permuted(np.tile(ndtri((np.arange(n) + 0.5) / n), (size, 1)), axis=1).T


def _log_student(points: np.ndarray, centre: np.ndarray, factor: np.ndarray) -> np.ndarray:
    distance = (np.linalg.solve(factor, (points - centre).T) ** 2).sum(axis=0)
    tail = (_PROPOSAL_DF + len(centre)) / 2 * np.log1p(distance / _PROPOSAL_DF)
    return -tail - np.log(np.diag(factor)).sum()


def _tempered(log_weights: np.ndarray, least: float) -> np.ndarray:
    """Weights flattened just enough to leave an effective sample of `least`."""
    for power in 0.85 ** np.arange(40):
        weights = softmax(power * log_weights)
        if weights @ weights < 1 / least:
            break
    return weights


def projection(draws: np.ndarray) -> np.ndarray:
    """The matrix that gives the slopes of a least-squares regression on the columns that vary."""
    varies = np.ptp(draws, axis=0) > 0
    unit = np.where(varies, draws.std(axis=0), np.inf)
    return np.linalg.pinv((draws - draws.mean(axis=0)) / unit) / unit[:, None]
