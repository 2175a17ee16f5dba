"""Which tasks are held out together, and which of their rows adapt and which are scored."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..data.encoding import Encoding, learn_encoding, require_times
from ..data.seasons import median_gap
from ..data.table import Data, Table, by_row
from ..data.tasks import Tasks
from ..errors import DataError, count, listing, warn
from ..kernels.axes import take
from ..model.function import as_model
from ..model.protocol import ModelLike, Required
from ..runtime.devices import jointly


class Cut(NamedTuple):
    """The rows that some tasks are adapted on, and those that they are scored on.

    Attributes:
        shots: How many each is given. None in a backtest, where it has all up to the origin.
        horizon: How many steps ahead each row asked is, if it is a forecast.
    """

    given: np.ndarray
    asked: np.ndarray
    shots: int | None
    horizon: np.ndarray | None

    def only(self, kept: np.ndarray) -> "Cut":
        """With those of the rows asked."""
        return self._replace(asked=self.asked[kept], horizon=take(self.horizon, kept))


class Split(NamedTuple):
    """Held-out rows, by their position in the table.

    Attributes:
        owner: The task of every row in the table.
        rank: A row's place in its task's order; the first `shots` of them adapt.
        max_shots: The most shots that the row's task has rows for, or -1. Later rows are scored.
    """

    rows: np.ndarray
    owner: np.ndarray
    rank: np.ndarray
    max_shots: np.ndarray

    def support(self, shots: int) -> np.ndarray:
        return self.rows[(self.rank < shots) & (self.max_shots >= shots)]

    def query(self, shots: int, most: int | None) -> np.ndarray:
        """The same rows at every number of shots, for each task that has enough."""
        place = self.rank - self.max_shots
        return self.rows[(self.max_shots >= shots) & (place >= 0) & (place < (most or np.inf))]

    def cut(self, shots: int, most: int | None, times: "Times | None") -> Cut:
        rows = self.query(shots, most)
        return Cut(self.support(shots), rows, shots, times and times.horizon(self, shots, rows))

    def ranked(self, rank: int, rows: np.ndarray) -> np.ndarray:
        """For each of `rows`, the row that has this rank in its task."""
        by_task, chosen = np.zeros(self.owner.max() + 1, int), self.rows[self.rank == rank]
        by_task[self.owner[chosen]] = chosen
        return by_task[self.owner[rows]]


class Times(NamedTuple):
    """Each row's time as a number or in days, and that time's dense rank in its task.

    Attributes:
        gap: The median, between the times of a task.
    """

    values: np.ndarray
    ranks: np.ndarray
    gap: float
    encoding: Encoding

    @classmethod
    def of(cls, table: Table, name: Hashable, rows: np.ndarray) -> "Times":
        """Only `rows` are ranked."""
        require_times(table, name)
        with jointly(False):
            encoding = learn_encoding(table, name, False).on_calendar(table)
            gap = median_gap(values := encoding.read(table).astype(float), table.owner)
        steps = np.zeros(len(table), int)
        steps[rows] = pd.Series(values[rows]).groupby(table.owner[rows]).rank(method="dense")
        return cls(values, steps, gap, encoding)

    def horizon(self, split: Split, shots: int, rows: np.ndarray) -> np.ndarray:
        """How many of its task's times each row lies past the last row given."""
        last = self.ranks[split.ranked(shots - 1, rows)] if shots else 0
        return self.ranks[rows] - last


def default_split(time: Hashable | None) -> str:
    return "random" if time is None else "first"


def ordering(
    table: Table, times: Times | None, split: str, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """What ranks each row within its task, and what ranks its task among the others.

    That is the table's own order, unless there are times, which make that order irrelevant.
    """
    owner, place = table.owner, np.arange(len(table))
    if times is not None:
        owner = np.argsort(np.argsort(np.array([*map(str, table.ids)])))[owner]
        place = np.argsort(np.lexsort((random.random(len(table)), times.values, owner)))
    return random.random(len(table))[place] if split == "random" else place, owner


def split_rows(
    rows: np.ndarray, owner: np.ndarray, order: np.ndarray, shots: Sequence[int]
) -> Split:
    """Rank `rows` within their tasks by `order`. `shots` is ascending."""
    rank = pd.Series(order[rows]).groupby(owner[rows]).rank(method="first").to_numpy(int) - 1
    max_shots = np.array([-1, *shots])[np.searchsorted(shots, np.bincount(owner[rows]))]
    return Split(rows, owner, rank, max_shots[owner[rows]])


def assign_folds(owner: np.ndarray, folds: int, random: np.random.Generator) -> np.ndarray:
    """A fold for each row, such that a task stays whole and each fold trains on two or more."""
    present, position = np.unique(owner, return_inverse=True)
    n = len(present)
    if n < 3:
        raise DataError(
            f"Cross-validation needs at least 3 tasks, but the data have {n}. Check that task "
            "names the column that tells tasks apart, or give the held-out tasks as test."
        )
    return random.permutation(n)[position] % (n if n == 3 else min(folds, n))


def subset(table: Table, rows: np.ndarray) -> pd.DataFrame | Tasks:
    """The ascending `rows`, as the kind of data that the table came from."""
    if isinstance(table.source, pd.DataFrame):
        return table.source.iloc[rows]
    present, sizes = np.unique(table.owner[rows], return_counts=True)
    return Tasks({k: v[rows] for k, v in table.source.items()}, sizes, table.ids[present])


def usable_rows(table: Table, required: Sequence[Required]) -> tuple[np.ndarray, np.ndarray]:
    """The rows that can be scored, and those without a target that a time series still needs."""
    targets = [name for found in required for name in found.targets]
    features = [name for found in required for name in found.features]
    if not any(found.series for found in required):
        return _complete_rows(table, features + targets), np.zeros(0, int)
    rows = _complete_rows(table, features)
    no_target = np.any([_gaps(table, name) for name in targets], axis=0)
    if not len(scored := rows[~no_target[rows]]):
        raise DataError(f"No row has a value of {listing(targets)} to score.")
    # A row with a missing feature is passed on too, so that the model's own error names it.
    return scored, np.setdiff1d(np.arange(len(table)), scored)


def with_same_tasks(table: Table, rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    """`rows`, and those of `others` that are in the same tasks."""
    return np.union1d(rows, others[np.isin(table.owner[others], table.owner[rows])])


def with_targets_of(
    table: Table, given: np.ndarray, asked: np.ndarray, targets: Sequence[Hashable]
) -> Data:
    """Every row of the tasks of `asked`, but with targets only at the rows `given`."""
    rows = with_same_tasks(table, asked, np.arange(len(table)))
    kept, data = np.isin(rows, given), subset(table, rows)
    hidden = {k: np.where(kept, table.numbers(k)[rows].T, np.nan).T for k in targets if k in table}
    if isinstance(data, Tasks):
        return replace(data, columns={**data.columns, **hidden})
    data = data.copy()
    for name, values in hidden.items():
        data[name] = values
    return data


def _gaps(table: Table, name: Hashable) -> np.ndarray:
    return by_row(np.asarray(pd.isna(table.column(name))))


def _complete_rows(table: Table, names: Iterable[Hashable]) -> np.ndarray:
    """The rows that every method can use. The rest are counted in a warning."""
    gaps = {name: _gaps(table, name) for name in names}
    missing = np.any([table.owner < 0, *gaps.values()], axis=0)
    if missing.any():
        incomplete = [name for name in gaps if gaps[name].any()]
        places = [listing(incomplete)] if incomplete else []
        places += ["the task column"] if table.owner.min() < 0 else []
        cause = f"missing values in {' and '.join(places)}"
        if missing.all():
            raise DataError(f"No rows are left: every row has {cause}.")
        first = table.where(np.argmax(missing))
        warn(f"Left out {count(missing.sum(), 'row')} with {cause}, first {first}.")
    return np.flatnonzero(~missing)


def unseen_categories(models: Iterable[ModelLike], training: Table, table: Table) -> pd.DataFrame:
    """For each category column, whether a row of `table` has a level that no training row has."""
    names = dict.fromkeys(k for model in models for k in as_model(model).category_columns(training))
    seen = {k: table.column(k).isin(training.column(k).unique()).to_numpy() for k in names}
    return ~pd.DataFrame(seen, range(len(table)), dtype=bool)
