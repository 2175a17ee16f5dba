"""Quadrature nodes and quasi-random points that stand for a standard normal distribution."""

from functools import lru_cache

import numpy as np
from jaxtyping import Float
from scipy.special import ndtri

_AXIS_NODES, _SOBOL_POINTS = (15, 7, 5, 4), 256


def normal_nodes(n: int) -> tuple[np.ndarray, np.ndarray]:
    """Gauss-Hermite nodes for the standard normal, and weights that sum to 1."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(n)
    return nodes, weights / weights.sum()


@lru_cache(maxsize=8)
def sobol_normal(n: int, size: int, margin: float = 0.0) -> Float[np.ndarray, "point axis"]:
    """No coordinate lies beyond the quantiles `margin / n` and `1 - margin / n`."""
    from scipy.stats import qmc  # slow to import, and most commands never come here

    return ndtri(qmc.Sobol(size, rng=0).random(n).clip(margin / n, 1 - margin / n))


def whitened(
    points: Float[np.ndarray, "point axis"], weights: Float[np.ndarray, " point"] | None = None
) -> Float[np.ndarray, "point axis"]:
    """Points of mean zero, moved so that their covariance is exactly the identity."""
    covariance = np.atleast_2d(np.cov(points.T, aweights=weights, ddof=0))
    return np.linalg.solve(np.linalg.cholesky(covariance), points.T).T


def normal_rule(size: int) -> tuple[Float[np.ndarray, "point axis"], Float[np.ndarray, " point"]]:
    """Points and weights for so many dimensions: a Gauss-Hermite grid while that is small."""
    if not size:
        return np.zeros((1, 0)), np.ones(1)
    if size > len(_AXIS_NODES):
        half = sobol_normal(_SOBOL_POINTS // 2, size, 0.5)
        return whitened(np.vstack([half, -half])), np.full(_SOBOL_POINTS, 1 / _SOBOL_POINTS)
    nodes, weights = normal_nodes(_AXIS_NODES[size - 1])
    grid = np.indices([len(nodes)] * size).reshape(size, -1).T
    return nodes[grid], weights[grid].prod(axis=1)
