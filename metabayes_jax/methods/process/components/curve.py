"""The curve in time that all tasks share."""

from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import cho_solve, solve_triangular
from jaxtyping import Float

from ....kernels.axes import AnyArray
from ....model.terms import DENSE_LEVELS, Terms
from ..inputs import Inputs, TrainingSet
from .base import Component, Extrapolation, hyperparameter
from .kernels import matern, matern_gram

_KNOTS = 32
_BEYOND = (0.02, 2.0, 6)  # further knots on each side, in widths of the times seen; and how many


class SharedCurve(Component):
    """A Matern 3/2 process plus a shock at each knot. The weights are its values at the knots."""

    log_sd: AnyArray = hyperparameter("curve_sd", sd=1.5)
    log_range: AnyArray = hyperparameter("curve_range", sd=1.2)
    log_shock_sd: AnyArray = hyperparameter("shock_sd", sd=1.5)
    knots: Float[AnyArray, "knot 1"]
    curved = of_time = True

    @classmethod
    def start(cls, data: TrainingSet) -> Self | None:
        if not (data.terms.curves and data.terms.time):
            return None
        knots = _knots(data.times)
        return cls(np.array(-1.5), np.array(0.3), np.array(-4.0), knots[:, None])

    def shared_design(self, x: Inputs) -> Array:
        """Linear interpolation. A basis that changed with the range would bias its estimate."""
        time = x.features[:, :1]
        places = np.arange(len(self.knots), dtype=time.dtype)
        return jnp.maximum(1 - jnp.abs(jnp.interp(time, self.knots[:, 0], places) - places), 0.0)

    def precision(self, terms: Terms) -> Array:
        return cho_solve((self._root(self.knots), True), jnp.eye(len(self.knots)))

    def extrapolation(self, x: Inputs) -> Extrapolation:
        """Beyond the times in training, its conditional distribution given the knots."""
        time, n, first, last = x.features[:, :1], len(self.knots), self.knots[0], self.knots[-1]
        reach = (last - first) * np.geomspace(*_BEYOND)[:, None]
        points = jnp.vstack([self.knots, first - reach, last + reach])
        root, variance = self._root(points), jnp.exp(2 * self.log_sd)
        white = solve_triangular(root, variance * matern(points, time, self.log_range), lower=True)
        regression = solve_triangular(root[:n, :n].T, white[:n]).T
        left = jnp.maximum(variance - (white**2).sum(axis=0), 0.0) + jnp.exp(2 * self.log_shock_sd)
        beyond = (time < first - 1e-5) | (time > last + 1e-5)
        design = jnp.where(beyond, regression, self.shared_design(x))
        return Extrapolation(design, beyond * white[n:].T, common_variance=beyond[:, 0] * left)

    def _root(self, points: AnyArray) -> Array:
        """Of the covariance at points that begin with the knots."""
        shocks = jnp.exp(2 * self.log_shock_sd) * np.diag(np.arange(len(points)) < len(self.knots))
        smooth = jnp.exp(2 * self.log_sd) * matern_gram(points, self.log_range)
        return jnp.linalg.cholesky(smooth + shocks)


def _knots(times: np.ndarray) -> np.ndarray:
    """Quantiles of the distinct times. If those are few, the widest gaps are halved."""
    n = DENSE_LEVELS if _KNOTS < len(times) <= DENSE_LEVELS else _KNOTS
    if len(times) > n:
        return np.quantile(times, np.linspace(0, 1, n))
    times = times if len(times) > 1 else times + np.array([0.0, 1.0])
    while len(times) < n:
        widest = np.diff(times).round(4).argmax()
        times = np.insert(times, widest + 1, times[widest : widest + 2].mean())
    return times
