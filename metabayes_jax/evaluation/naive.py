"""The naive forecasts: a task's last value, its value a season ago, and the line through its first
and last values (drift).

Their errors are Student-t. Its scale is a power of the lead time and of the value that is carried
forward, fitted to the same forecasts of the training rows.
"""

from collections.abc import Hashable, Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import optimize, stats
from scipy.stats.distributions import rv_frozen

from ..data.seasons import Period, length, resolved_seasons
from ..data.table import Table
from ..errors import DataError
from ..predictive.draws import ROW_DRAWS
from .splits import Cut, Times, split_rows

LAST_VALUE, DRIFT, SEASONAL = NAIVE = ("last value", "drift", "seasonal naive")
_FITTED_ROWS = 20_000


def naive_season(given: Iterable[Period], table: Table, times: Times) -> float | None:
    """The shortest season, in the units of time. The month is the last choice."""
    seasons = resolved_seasons(given, times.encoding, table)
    return length(min(seasons, key=lambda x: (x == "month", length(x)))) if seasons else None


class History(NamedTuple):
    """The target, task and time of each of a table's rows."""

    y: np.ndarray
    owner: np.ndarray
    times: Times

    @classmethod
    def of(cls, table: Table, target: Hashable, time: Hashable) -> "History":
        y = table.numbers(target).astype(float)
        rows = np.flatnonzero(~np.isnan(y) & (table.owner >= 0))
        return cls(y, table.owner, Times.of(table, time, rows))

    @property
    def rows(self) -> np.ndarray:
        """Those that have a task and a target."""
        return np.flatnonzero(~np.isnan(self.y) & (self.owner >= 0))

    def ends(self, given: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each of `rows`, the first and the last of its task's rows among those `given`."""
        given = given[np.lexsort((self.times.values[given], self.owner[given]))]
        starts, stops = (
            np.searchsorted(self.owner[given], self.owner[rows], k) for k in ("left", "right")
        )
        return given[starts], given[stops - 1]

    def found_at(self, given: np.ndarray, rows: np.ndarray, times: np.ndarray) -> np.ndarray:
        """For each of `rows`, its task's row among those `given` that is at this time, or -1."""
        asked = pd.DataFrame({"time": times, "task": self.owner[rows]}).sort_values("time")
        known = pd.DataFrame(
            {"time": self.times.values[given], "task": self.owner[given], "row": given}
        )
        near = {"direction": "nearest", "tolerance": 0.51 * self.times.gap}
        found = pd.merge_asof(asked, known.sort_values("time"), "time", by="task", **near)
        return found["row"].set_axis(asked.index).sort_index().fillna(-1).to_numpy(int)

    def seasonal_errors(self, given: np.ndarray, season: float | None) -> np.ndarray:
        """Each task's mean absolute change over a season, or else a step; NaN if there is none."""
        before = self.found_at(given, given, self.times.values[given] - (season or self.times.gap))
        changes = pd.Series(np.abs(self.y[given] - self.y[before])).where(before >= 0)
        means = changes.groupby(self.owner[given]).mean()
        return means.where(means > 0).reindex(range(self.owner.max() + 1)).to_numpy()

    def cut_like(self, cut: Cut) -> Cut:
        """Of its own rows, with as many shots or as long a horizon as those allow."""
        time, rows = self.times.values, self.rows
        split = split_rows(rows, self.owner, time, ())
        if cut.shots is None:
            assert cut.horizon is not None
            sizes = np.bincount(self.owner[rows])[self.owner[rows]]
            shots = sizes - np.minimum(np.max(cut.horizon), sizes // 2)
        else:
            longest = split.rank.max()
            shots = cut.shots if cut.shots <= longest else max((longest + 1) // 2, 1)
        if not len(asked := rows[split.rank >= shots]):
            raise DataError("No training task has more than one row.")
        return Cut(rows[split.rank < shots], asked[:: len(asked) // _FITTED_ROWS + 1], None, None)


class Forecast(NamedTuple):
    """`whole` rounds it to a count."""

    distribution: rv_frozen
    whole: bool

    def frame(self, y: np.ndarray, level: float, quantiles: Iterable[float]) -> pd.DataFrame:
        """The columns of `predict` that are scored."""
        t, tail = self.distribution, (1 - level) / 2
        found = {"mean": t.median(), "lower": t.ppf(tail), "upper": t.isf(tail)}
        found |= {f"q{q}": t.ppf(q) for q in quantiles}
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
    """`name` is one of `NAIVE`. Without a `season`, seasonal naive is the last value."""

    name: str
    whole: bool
    training: History
    season: float | None

    def forecast(self, history: History, cut: Cut) -> Forecast:
        unit, weights = self._fit(self.training.cut_like(cut))
        return self._forecast(*self._points(history, cut), unit, weights)

    def _fit(self, cut: Cut) -> tuple[float, np.ndarray]:
        """Maximum likelihood, with a weak penalty for tables that leave a weight undetermined."""
        y, (centre, logs) = self.training.y[cut.asked], self._points(self.training, cut)
        unit = np.abs(y - centre).mean() or 1.0

        def loss(weights: np.ndarray) -> float:
            return weights @ weights - self._forecast(centre, logs, unit, weights).log_prob(y).sum()

        return unit, optimize.minimize(loss, np.zeros(4), bounds=[(-6, 6)] * 4).x

    def _forecast(
        self, centre: np.ndarray, logs: np.ndarray, unit: float, weights: np.ndarray
    ) -> Forecast:
        scale = unit * np.exp(weights[0] + logs @ weights[1:3])
        return Forecast(stats.t(2 + 3 * np.exp(weights[3]), centre, scale), self.whole)

    def _points(self, history: History, cut: Cut) -> tuple[np.ndarray, np.ndarray]:
        """The point forecasts, and the logarithms that their errors' scale depends on."""
        y, time, rows = history.y, history.times.values, cut.asked
        first, last = history.ends(cut.given, rows)
        if self.name == SEASONAL and self.season:
            cycles = np.ceil((time[rows] - time[last] - history.times.gap / 2) / self.season)
            earlier = history.found_at(cut.given, rows, time[rows] - cycles * self.season)
            last = np.where(earlier < 0, last, earlier)
        lead, span = time[rows] - time[last], time[last] - time[first]
        slope = (self.name == DRIFT) * (y[last] - y[first]) / np.where(span > 0, span, np.inf)
        known = self.training.rows
        units = np.std(self.training.times.values[known]), np.abs(self.training.y[known]).mean()
        sizes = np.column_stack([lead, np.abs(y[last])]) / [unit or 1.0 for unit in units]
        return y[last] + slope * lead, np.log(sizes + 0.02)
