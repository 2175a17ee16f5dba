"""The naive forecasts: a task's last value, and the line through its first and last (drift).

Their errors are Student-t. Its scale is a power of the lead time and of the last value, fitted to
the same forecasts of the training tasks.
"""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import optimize, stats
from scipy.stats.distributions import rv_frozen

from ..data.table import Table
from ..errors import DataError
from ..predictive.draws import ROW_DRAWS
from .splits import Split, Times, split_rows

_FITTED_ROWS = 20_000


class History(NamedTuple):
    """A table's target and times, and some of its rows in time order."""

    y: np.ndarray
    times: Times
    split: Split

    @classmethod
    def of(cls, table: Table, target: Hashable, time: Hashable) -> "History":
        y = table.numbers(target).astype(float)
        times = Times.of(table, time, rows := np.flatnonzero(~np.isnan(y) & (table.owner >= 0)))
        return cls(y, times, split_rows(rows, table.owner, times.values, ()))


class Forecast(NamedTuple):
    """`whole` rounds it to a count."""

    distribution: rv_frozen
    whole: bool

    def frame(self, y: np.ndarray, level: float) -> pd.DataFrame:
        """The columns of `predict` that are scored."""
        t, tail = self.distribution, (1 - level) / 2
        found = {"mean": t.median(), "lower": t.ppf(tail), "upper": t.isf(tail)}
        if self.whole:
            found = {name: self._rounded(values) for name, values in found.items()}
        return pd.DataFrame(found | {"log_prob": self.log_prob(y)})

    def log_prob(self, y: np.ndarray) -> np.ndarray:
        t = self.distribution
        if not self.whole:
            return t.logpdf(y)
        low, high = np.where(y > 0, y - 0.5, -np.inf), y + 0.5
        mass = np.where(y > t.median(), t.sf(low) - t.sf(high), t.cdf(high) - t.cdf(low))
        return np.log(np.maximum(mass, np.finfo(float).tiny))

    def sample(self, random: np.random.Generator, rows: slice) -> np.ndarray:
        df, centre, scale = self.distribution.args
        errors = random.standard_t(df, (ROW_DRAWS, len(centre[rows])))
        return self._rounded(centre[rows] + scale[rows] * errors)

    def _rounded(self, values: np.ndarray) -> np.ndarray:
        return np.rint(values).clip(0) if self.whole else values


class Naive(NamedTuple):
    drift: bool
    whole: bool
    training: History

    def forecast(self, history: History, shots: int, rows: np.ndarray) -> Forecast:
        unit, weights = self._fit(shots)
        return self._forecast(*self._points(history, shots, rows), unit, weights)

    def _fit(self, shots: int) -> tuple[float, np.ndarray]:
        """Maximum likelihood, with a weak penalty for tables that leave a weight undetermined."""
        split = self.training.split
        if shots > (longest := split.rank.max()):
            shots = (longest + 1) // 2
        if not shots:
            raise DataError("No training task has more than one row.")
        rows = split.rows[split.rank >= shots]
        rows = rows[:: len(rows) // _FITTED_ROWS + 1]
        y, (centre, logs) = self.training.y[rows], self._points(self.training, shots, rows)
        unit = np.abs(y - centre).mean() or 1.0

        def loss(weights: np.ndarray) -> float:
            return weights @ weights - self._forecast(centre, logs, unit, weights).log_prob(y).sum()

        return unit, optimize.minimize(loss, np.zeros(4), bounds=[(-6, 6)] * 4).x

    def _forecast(
        self, centre: np.ndarray, logs: np.ndarray, unit: float, weights: np.ndarray
    ) -> Forecast:
        scale = unit * np.exp(weights[0] + logs @ weights[1:3])
        return Forecast(stats.t(2 + 3 * np.exp(weights[3]), centre, scale), self.whole)

    def _points(
        self, history: History, shots: int, rows: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The point forecasts, and the logarithms that their errors' scale depends on."""
        y, time = history.y, history.times.values
        first, last = history.split.ranked(0, rows), history.split.ranked(shots - 1, rows)
        lead, span = time[rows] - time[last], time[last] - time[first]
        slope = self.drift * (y[last] - y[first]) / np.where(span > 0, span, np.inf)
        known = self.training.split.rows
        units = np.std(self.training.times.values[known]), np.abs(self.training.y[known]).mean()
        sizes = np.column_stack([lead, np.abs(y[last])]) / [unit or 1.0 for unit in units]
        return y[last] + slope * lead, np.log(sizes + 0.02)
