"""The peer: a multivariate Student-t with the training tasks' mean and sample covariance."""

import itertools
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from scipy import stats

_RIDGES = np.geomspace(1e-8, 1.0, 25)  # times the mean variance
_DFS = (2.5, 3.0, 4.0, 6.0, 10.0, 30.0, 1000.0)
_FOLDS = 5


class SampleCovariance(NamedTuple):
    """`scale` is the Student-t's scale matrix over the points that tasks share."""

    mean: np.ndarray
    scale: np.ndarray
    df: float

    @classmethod
    def of(cls, values: np.ndarray, ridge: float, df: float) -> Self:
        covariance = np.cov(values.T)
        covariance += ridge * np.diag(covariance).mean() * np.eye(len(covariance))
        return cls(values.mean(axis=0), covariance * (df - 2) / df, df)

    @classmethod
    def tuned(cls, train: pd.DataFrame, given: list[np.ndarray]) -> Self:
        """The ridge and degrees of freedom that best predict held-out tasks from `given` points."""
        values = train.pivot(index="task", columns="point", values="y").to_numpy()
        fold = np.arange(len(values)) % _FOLDS

        def score(settings: tuple[float, float]) -> float:
            fits = [cls.of(values[fold != k], *settings) for k in range(_FOLDS)]
            total = 0.0
            for y, k, seen in zip(values, fold, itertools.cycle(given)):
                others = np.setdiff1d(np.arange(len(y)), seen)
                location, scale, df = fits[k].conditional(seen, y[seen], others)
                total += stats.t.logpdf(y[others], df, location, scale).sum()
            return total

        return cls.of(values, *max(itertools.product(_RIDGES, _DFS), key=score))

    def conditional(
        self, seen: np.ndarray, y: np.ndarray, points: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, float]:
        """The location, scale and degrees of freedom at each of the `points`."""
        residual, cross = y - self.mean[seen], self.scale[np.ix_(seen, points)]
        solved = np.linalg.solve(self.scale[np.ix_(seen, seen)], np.column_stack([residual, cross]))
        variance = np.diag(self.scale)[points] - (cross * solved[:, 1:]).sum(axis=0)
        df = self.df + len(seen)
        variance *= (self.df + residual @ solved[:, 0]) / df
        return self.mean[points] + solved[:, 0] @ cross, np.sqrt(variance), df

    def predict(self, given: pd.DataFrame, query: pd.DataFrame) -> pd.DataFrame:
        found = []
        for task, rows in query.groupby("task"):
            own = given[given["task"] == task]
            points = own["point"].to_numpy(), own["y"].to_numpy(), rows["point"].to_numpy()
            location, scale, df = self.conditional(*points)
            lower, upper = stats.t.interval(0.9, df, location, scale)
            log_prob = stats.t.logpdf(rows["y"], df, location, scale)
            columns = {"mean": location, "lower": lower, "upper": upper, "log_prob": log_prob}
            found.append(pd.DataFrame(columns, rows.index))
        return pd.concat(found).loc[query.index]
