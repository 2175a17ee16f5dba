"""The twelve sets, and the rows of each that a contender is given and is scored on."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

SETS = [
    *(
        f"{name}_{step}"
        for name in ("m1", "m3", "tourism")
        for step in ("yearly", "quarterly", "monthly")
    ),
    *("hospital", "car_parts", "cif_2016"),
]
QUANTILES = np.arange(1, 10) / 10
NEW_ROWS = (3, 6, 12)
_NEW_SHARE = 0.2


class Case(NamedTuple):
    """Frames of `series`, `t` and `y`, in order.

    Attributes:
        training: What a method may learn from.
        given: The past of the series to forecast.
        ahead: Their future.
    """

    training: pd.DataFrame
    given: pd.DataFrame
    ahead: pd.DataFrame
    season: int

    @property
    def horizon(self) -> int:
        return int(self.ahead.groupby("series").size().max())

    def by_row(self, by_series: np.ndarray) -> np.ndarray:
        """An array led by (series, step), as one led by the rows `ahead`."""
        step = self.ahead.groupby("series").cumcount()
        return by_series[pd.factorize(self.ahead["series"])[0], step]

    def histories(self) -> list[np.ndarray]:
        return [rows["y"].to_numpy(float) for _, rows in self.given.groupby("series", sort=False)]


Forecaster = Callable[[Case], np.ndarray]  # the `QUANTILES` at each row ahead


def published(folder: Path) -> pd.DataFrame:
    """Each set's horizon and season, and the scores of models that were not trained on it."""
    scores = pd.read_csv(folder / "published.csv")
    return scores[~scores["trained_on_this_dataset"]]


def load(folder: Path, name: str, validation: bool = False) -> Case:
    """For `validation` the test rows are dropped, and the last training rows take their place."""
    rows = pd.read_csv(folder / f"{name}.csv.gz").dropna()
    rows = rows[rows.groupby("series")["test"].transform("any")]  # some car parts end early
    season, horizon = (
        published(folder).set_index("dataset").loc[[name], ["seasonality", "horizon"]].max()
    )
    hidden = rows.pop("test").astype(bool)
    if validation:
        rows = rows[~hidden]
        series = rows.groupby("series")["t"]
        hidden = series.cumcount(ascending=False) < np.minimum(
            horizon, series.transform("size") // 3
        )
    return Case(rows[~hidden], rows[~hidden], rows[hidden], int(season))


def with_new_series(case: Case, rows: int) -> Case:
    """A random fifth of the series are forecast from their last `rows`, and the rest train."""
    ids = case.given["series"].drop_duplicates().sample(frac=_NEW_SHARE, random_state=0)
    new = case.given["series"].isin(ids)
    given = case.given[new].groupby("series").tail(rows)
    return Case(case.given[~new], given, case.ahead[case.ahead["series"].isin(ids)], case.season)
