"""Draws from the posterior of the prior's own parameters, by adaptive importance sampling."""

from collections.abc import Callable

import numpy as np
from scipy.special import logsumexp, softmax

_BATCH = 512
_ROUNDS = 4
_FREEDOM = 6  # of the Student-t proposal
_WEIGHED = 60  # past this many parameters, importance weights are all noise


def draw_plausible(
    mode: np.ndarray,
    covariance: np.ndarray,
    log_density: Callable[[np.ndarray], np.ndarray] | None,
    n: int,
) -> tuple[np.ndarray, np.ndarray]:
    """`n` draws and their log-weights. Without `log_density`, from the Gaussian at the mode."""
    random, size = np.random.default_rng(0), len(mode)
    sd = np.sqrt(np.diag(covariance))
    root = sd[:, None] * np.linalg.cholesky(covariance / sd / sd[:, None] + 1e-10 * np.eye(size))
    if log_density is None or size > _WEIGHED:
        half = random.normal(size=(n // 2, size))
        left, _, right = np.linalg.svd(half, full_matrices=False)
        half = left @ right * np.sqrt(max(half.shape))
        return mode + np.vstack([half, -half]) @ root.T, np.full(n, -np.log(n))
    # Work where the Gaussian at the mode is standard. Each round's proposal takes the moments
    # of all draws so far, and every draw is weighed against the mixture of all proposals.
    proposals, points, densities = [(np.zeros(size), np.eye(size))], np.zeros((0, size)), []
    for _ in range(_ROUNDS):
        centre, factor = proposals[-1]
        half = random.normal(size=(_BATCH // 2, size))
        half /= np.sqrt(random.chisquare(_FREEDOM, (len(half), 1)) / _FREEDOM)
        fresh = centre + np.vstack([half, -half]) @ factor.T
        points = np.vstack([points, fresh])
        densities.append(
            np.nan_to_num(log_density(mode + fresh @ root.T), nan=-np.inf, posinf=-np.inf)
        )
        proposed = logsumexp([_log_student(points, *proposal) for proposal in proposals], axis=0)
        weights = _tempered(np.concatenate(densities) - proposed, n / 2)
        if 1 / (weights @ weights) > 4 * n:
            break
        trust = 1 / (1 + 2 * size * (weights @ weights))
        spread = np.atleast_2d(np.cov(points.T, aweights=weights, ddof=0))
        spread = trust * spread + (1 - trust) * factor @ factor.T
        proposals.append((weights @ points, np.linalg.cholesky(spread)))
    return mode + _thin(points, weights, n, random) @ root.T, np.full(n, -np.log(n))


def _log_student(points: np.ndarray, centre: np.ndarray, factor: np.ndarray) -> np.ndarray:
    distance = (np.linalg.solve(factor, (points - centre).T) ** 2).sum(axis=0)
    tail = (_FREEDOM + len(centre)) / 2 * np.log1p(distance / _FREEDOM)
    return -tail - np.log(np.diag(factor)).sum()


def _tempered(log_weights: np.ndarray, least: float) -> np.ndarray:
    """Weights flattened just enough to leave an effective sample of `least`."""
    for power in 0.85 ** np.arange(40):
        weights = softmax(power * log_weights)
        if weights @ weights < 1 / least:
            break
    return weights


def _thin(
    points: np.ndarray, weights: np.ndarray, n: int, random: np.random.Generator
) -> np.ndarray:
    """Of many systematic resamples, the one whose means and variances are truest."""
    centred = points - weights @ points
    standard = centred / np.sqrt(weights @ centred**2)
    features = np.hstack([standard, (standard**2 - 1) / 2])
    order = np.argsort(random.random((200, len(points))), axis=1)
    # Each row of the running total spans one unit, so one search serves all resamples.
    marks = (np.arange(n * len(order)) + 0.5) / n
    picks = order.ravel()[np.searchsorted(np.cumsum(weights[order]), marks)].reshape(-1, n)
    return points[picks[np.argmin((features[picks].mean(axis=1) ** 2).sum(axis=1))]]
