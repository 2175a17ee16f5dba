"""Coordinates for a model's shared slopes that are the same at any origin and in any units.

A ready model standardises its columns. In a user's own function, the slope on a calendar year is
almost collinear with the intercept, and the slope on seconds is tiny.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .matrices import definite_inverse, floored_inverse, upper_root


class SlopeCoordinates(NamedTuple):
    """Those of `phi`, about the pooled fit.

    Attributes:
        regular: The params in which the log-likelihood is about quadratic. The rest have unit 1.
        origin_slope: How the best `z` moves with `phi`.
        unit: A root of the inverse information that one row has of `phi`, when `z` moves so.
    """

    regular: np.ndarray
    origin_slope: np.ndarray
    unit: np.ndarray


def slope_coordinates(
    log_likelihood: Callable[[np.ndarray], float],
    x: np.ndarray,
    information: np.ndarray,
    rows: float,
    free: np.ndarray,
    real: np.ndarray,
    plausible: np.ndarray,
) -> SlopeCoordinates:
    """At the pooled fit `x` to so many `rows`, where `information` is minus the Hessian.

    `free` are the latents that may move, by about `plausible`; `real` the unconstrained params.
    """
    size, here = len(free), log_likelihood(x)
    # On a plateau, as for degrees of freedom that are large, the information is no guide to units.
    steps = np.diag(np.abs(np.diag(information)).clip(1e-300) ** -0.5)[size:]
    falls = [2 * here - log_likelihood(x + s) - log_likelihood(x - s) for s in steps[real]]
    regular = real.copy()
    regular[real] = (np.array(falls) > 0.5) & (np.array(falls) < 2)
    latents, params = np.flatnonzero(free), size + np.flatnonzero(real)
    # A floor and not a ridge, which would count as information on a slope that is far from zero.
    inverse = floored_inverse(information[np.ix_(latents, latents)], 1 / plausible[free], 1.0)
    origin_slope, unit = np.zeros((size, len(real))), np.eye(len(real))
    origin_slope[np.ix_(free, real)] = -inverse @ information[np.ix_(latents, params)]
    left = information[size:, size:] + information[size:, :size] @ origin_slope
    block = np.ix_(regular, regular)
    unit[block] = upper_root(rows * definite_inverse(left[block]))
    return SlopeCoordinates(regular, origin_slope, unit)
