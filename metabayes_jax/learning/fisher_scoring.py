"""Fisher scoring of one Gaussian prior, for tables so large that a pass over them is dear.

The evidence of many tasks is nearly quadratic in the prior's *moments*: its mean, the entries
of its covariance, and `phi`. That holds up to a singular covariance, where it is far from
quadratic in `theta`. So each leap goes to the top of that quadratic times the hyperprior.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..runtime.loop import Control
from .bfgs import Ascent, Smooth, differences
from .hyperprior import Frame, Layout

_STEP = 1e-4
_STEPS = 50


@dataclass(frozen=True)
class Scoring:
    """A `Leaper` for the evidence times the hyperprior.

    Attributes:
        start: The `theta` at which `measured` was taken.
        measured: The rows of the evidence's curvature for the mean and for `phi`. Those for the
            covariance, which are most, follow from them.
        least_sd: Far enough from zero, which is a saddle, for steps to go either way.
    """

    layout: Layout
    frame: Frame
    hyperprior: Smooth
    tasks: float
    start: np.ndarray
    measured: np.ndarray
    least_sd: float
    tolerance: float

    def leap(self, position: np.ndarray, gradient: np.ndarray) -> tuple[np.ndarray, float]:
        here, information = self._moments(position), self._information(position)
        base, pull = self.hyperprior(position)
        score = np.linalg.pinv(here.slopes) @ (gradient - pull)

        def evaluate(theta: np.ndarray) -> tuple[float, np.ndarray]:
            there, (extra, pull) = self._moments(theta), self.hyperprior(theta)
            move = there.values - here.values
            value = move @ (score - information @ move / 2) + extra - base
            return value, there.slopes @ (score - information @ move) + pull

        def curvature(theta: np.ndarray) -> np.ndarray:
            values, slopes, bends = self._moments(theta)
            # All the curvature that is left where the data press a variance against zero.
            pressed = np.maximum(bends @ (information @ (values - here.values) - score), 0)
            prior = differences(lambda at: self.hyperprior(at)[1], theta, 1e-8)
            return slopes @ information @ slopes.T + np.diag(pressed) + prior

        reach = np.where(np.arange(len(position)) < self.layout.length, 2.0, np.inf)
        ascent = Ascent(evaluate, curvature, reach, self.tolerance / 3, thrifty=True)
        top = ascent.climb(self.retreat(position), _STEPS, Control()).carry
        return top["position"], float(top["value"])

    def retreat(self, position: np.ndarray) -> np.ndarray:
        return self.layout.at_least(position, self.least_sd)

    @cached_property
    def _at_start(self) -> tuple[np.ndarray, np.ndarray]:
        """`measured` with a column for each moment, and one task's precision."""
        n, slopes = self.layout.size, self._moments(self.start).slopes
        rows = self.measured @ np.linalg.pinv(slopes).T
        return rows, rows[:n, :n] / np.diag(slopes)[:n, None] / self.tasks

    def _information(self, theta: np.ndarray) -> np.ndarray:
        """About the moments, as if every task measured its latents equally well."""
        n, length, (i, j) = self.layout.size, self.layout.length, self._entries()
        rows, first = self._at_start
        wider = self._covariance(theta) - self._covariance(self.start)
        p = np.linalg.pinv(np.eye(n) + first @ wider) @ first  # one task's precision, at `theta`
        half, matrix = np.where(i == j, 0.5, 1.0), np.zeros((len(theta), len(theta)))
        pairs = p[np.ix_(i, i)] * p[np.ix_(j, j)] + p[np.ix_(i, j)] * p[np.ix_(j, i)]
        matrix[:n, :n] = self.tasks * p
        matrix[n:length, n:length] = self.tasks * pairs * np.outer(half, half)
        matrix[length:], matrix[:, length:] = rows[n:], rows[n:].T
        return (matrix + matrix.T) / 2

    def _entries(self) -> tuple[np.ndarray, np.ndarray]:
        """The covariance's entries that are free, in the order of `theta`."""
        diagonal, (rows, columns) = np.arange(self.layout.size), self.layout.below
        return np.append(diagonal, rows), np.append(diagonal, columns)

    def _covariance(self, theta: np.ndarray) -> np.ndarray:
        (factor,) = self.layout.unpack(self.frame, theta)[2]
        return factor @ factor.T

    def _moments(self, theta: np.ndarray) -> "_Moments":
        n, slopes = self.layout.length, np.eye(len(theta))
        blocks = theta[:n] + _STEP * np.vstack([np.eye(n), -np.eye(n), np.zeros(n)])
        # Unpacked all at once, as the components of a mixture.
        mixture = self.layout._replace(components=len(blocks))
        _, means, factors, _ = mixture.unpack(self.frame, np.append(np.zeros(2 * n), blocks))
        moments = np.hstack([means, (factors @ factors.mT)[:, *self._entries()]])
        ahead, behind, centre, bends = moments[:n], moments[n:-1], moments[-1], 0 * slopes
        slopes[:n, :n] = (ahead - behind) / (2 * _STEP)
        bends[:n, :n] = (ahead + behind - 2 * centre) / _STEP**2
        return _Moments(np.append(centre, theta[n:]), slopes, bends)


class _Moments(NamedTuple):
    """With a row of first and of second derivatives for each entry of `theta`."""

    values: np.ndarray
    slopes: np.ndarray
    bends: np.ndarray
