"""Hessians: finding one, inverting it safely, and taking a root of the inverse."""

from collections.abc import Callable

import numpy as np

from ..kernels.axes import ArrayT, namespace


def finite_differences(
    gradient: Callable[[np.ndarray], np.ndarray],
    position: np.ndarray,
    eps: float,
    axes: np.ndarray | slice = slice(None),
) -> np.ndarray:
    """Minus the Hessian's rows for `axes`, from forward differences of the gradient."""
    here, moves = gradient(position), np.diag(eps**0.38 * np.maximum(np.abs(position), 1))[axes]
    return np.array([(here - gradient(position + move)) / move.sum() for move in moves])


def definite_inverse(curvature: ArrayT, damping: float = 0.0) -> ArrayT:
    """The inverse with every eigenvalue made positive, whatever the units of the axes.

    A direction with no curvature at all gets that of a typical one, to keep steps finite.
    """
    xp = namespace([curvature])
    curvature = xp.nan_to_num((curvature + curvature.T) / 2, posinf=0, neginf=0)
    unit = xp.sqrt(xp.abs(xp.diag(curvature)))
    return floored_inverse(curvature, xp.where(unit > 1e-100, unit, 1.0), 1e-11, damping)


def floored_inverse(matrix: ArrayT, unit: ArrayT, least: float, damping: float = 0.0) -> ArrayT:
    """The inverse, where any eigenvalue of `matrix / outer(unit, unit)` under `least` counts as 1.

    The eigenvalues' signs are dropped, and `damping` is added to them.
    """
    xp = namespace([matrix])
    values, vectors = xp.linalg.eigh(xp.nan_to_num(matrix / unit / unit[:, None]))
    values = xp.where(xp.abs(values) > least, xp.abs(values), 1.0) + damping
    return (vectors / values) @ vectors.T / unit / unit[:, None]


def upper_root(covariance: np.ndarray, jitter: float = 1e-14) -> np.ndarray:
    """An upper-triangular root: the first axis moves the intercept alone, wherever x = 0 lies."""
    sd = np.sqrt(np.diag(covariance))
    correlation = (covariance / sd / sd[:, None])[::-1, ::-1]
    return sd[:, None] * np.linalg.cholesky(correlation + jitter * np.eye(len(sd)))[::-1, ::-1]
