"""One view of a data frame or `Tasks`, with errors that point at the offending cell."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import jax
import numpy as np
import pandas as pd

from ..errors import DataError, count, suggestion
from ..runtime.devices import require_untraced
from .dtypes import normalised, without_arrow
from .frames import Frame, as_pandas
from .labels import require_exact, warn_of_mixed_types
from .tasks import Tasks

DEFAULT_TASK = "task"
Task: TypeAlias = Hashable | list[Hashable]  # the column, or the columns, that name a task
Data: TypeAlias = Frame | Tasks
_SAMPLE = 1000
_HUGE, _FILL = 1e15, 1e9  # a fill value is this large, and this many times beyond all the others


@dataclass(frozen=True, eq=False)
class Table:
    """Raw columns in the user's row order.

    Attributes:
        owner: Each row's position in `ids`, or -1 where the task is missing.
        grouped: Whether anything says which rows form a task.
        weights: How many rows each counts as, when columns are standardised.
        keys: The columns that name a task together, if there are several.
    """

    source: pd.DataFrame | Mapping[Hashable, np.ndarray]
    owner: np.ndarray
    ids: pd.Index
    index: pd.Index
    grouped: bool = True
    weights: np.ndarray | None = None
    keys: tuple[Hashable, ...] = ()
    _columns: dict[Hashable, pd.Series | np.ndarray] = field(default_factory=dict, init=False)
    _numbers: dict[Hashable, np.ndarray] = field(default_factory=dict, init=False)

    @classmethod
    def of(cls, data: Data, task: Task | None) -> Table:
        """View `data`. A frame with no `task` to split it by is a single task."""
        if isinstance(data := as_pandas(data), Tasks):
            owner = np.repeat(np.arange(len(data)), data.sizes)
            table = cls(data.columns, owner, data.ids, pd.RangeIndex(len(owner)))
        elif isinstance(data, pd.DataFrame):
            table = cls(data, np.zeros(len(data), int), pd.RangeIndex(1), data.index, grouped=False)
            if task is None and (DEFAULT_TASK in data or DEFAULT_TASK in data.index.names):
                task = DEFAULT_TASK
            if task is not None:
                keys = tuple(task) if isinstance(task, list) and len(task) > 1 else ()
                table = cls(data, *table.groups(task), data.index, keys=keys)
        else:
            require_untraced(jax.tree.leaves(data))
            raise DataError(
                f"Expected a pandas or other DataFrame, or Tasks, not {type(data).__name__}."
            )
        if not len(table):
            raise DataError("The data have no rows.")
        return table

    def groups(self, task: Task) -> tuple[np.ndarray, pd.Index]:
        """`owner` and `ids` for these columns. An id made of several columns is a tuple."""
        if isinstance(task, list):
            codes, levels = zip(*map(self.groups, task))
            named = np.min(codes, axis=0) >= 0
            owner = np.full(len(self), -1)
            owner[named], ids = pd.MultiIndex(levels, codes)[named].factorize()
            return owner, ids.to_flat_index()
        labels = self.values(task)
        try:
            owner, ids = pd.factorize(labels)
        except TypeError as error:
            raise DataError(f"Column {task!r} cannot name tasks: {error}.") from None
        if isinstance(ids, pd.CategoricalIndex):
            ids = ids.astype(ids.categories.dtype)
        require_exact(task, ids)
        warn_of_mixed_types(task, ids)
        return owner, ids

    def values(self, name: Hashable) -> Any:
        """Of a column of labels, or of a level of the index."""
        indexed = name not in self and name in self.index.names
        labels = pd.Series(self.index.get_level_values(name)) if indexed else self.raw(name)
        return without_arrow(labels) if labels.ndim == 1 else labels

    def is_id(self, name: Hashable) -> bool:
        """Whether a column holds whole numbers that help to name tasks, and so are only labels."""
        if name not in self.keys or not pd.api.types.is_numeric_dtype(self.column(name)):
            return False
        return not np.any(self.numbers(name) % 1 > 0)

    def without(self, names: list[Hashable]) -> Table:
        if isinstance(self.source, pd.DataFrame):
            return replace(self, source=self.source.drop(columns=names, errors="ignore"))
        return replace(self, source={k: v for k, v in self.source.items() if k not in names})

    def __len__(self) -> int:
        return len(self.owner)

    def __contains__(self, name: Hashable) -> bool:
        return name in self.source

    def column(self, name: Hashable) -> Any:
        """A Series in a plain dtype, or an array where each row holds an array."""
        if name not in self._columns:
            values = self.raw(name)
            self._columns[name] = normalised(values) if values.ndim == 1 else values
        return self._columns[name]

    def read_as(self, name: Hashable, values: pd.Series) -> None:
        """Make `column` give these values."""
        self._columns[name] = values

    def raw(self, name: Hashable) -> Any:
        """As `column`, in the user's own dtype."""
        if name not in self:
            raise DataError(f"The data have no column {name!r}. {suggestion(name, self.source)}")
        values = self.source[name]
        if isinstance(values, pd.DataFrame):
            raise DataError(f"The data have {values.shape[1]} columns named {name!r}; keep one.")
        if values.ndim == 1 and not isinstance(values, pd.Series):
            return pd.Series(values, copy=False)
        return values

    def where(self, row: int | np.integer) -> str:
        """Name a row, given its position, as the user knows it."""
        named = self.grouped and self.owner[row] >= 0
        task = f" (task {self.ids[self.owner[row]]})" if named else ""
        return f"row {self.index[row]}{task}"

    def numbers(self, name: Hashable) -> np.ndarray:
        """A column as finite numbers, with NaN where a value is missing."""
        if name in self._numbers:
            return self._numbers[name]
        values = self.column(name)
        if isinstance(values, pd.Series) and not (
            isinstance(values.dtype, np.dtype) and values.dtype.kind in "biuf"
        ):
            values = self._parsed(name, values)
        array = np.asarray(values)
        if array.dtype.kind not in "biuf":
            raise DataError(f"Column {name!r} must hold real numbers, not {array.dtype}.")
        if array.ndim == 1 and array.dtype.kind != "b" and array.itemsize < 8:
            array = array.astype(float if array.dtype.kind == "f" else np.int64)
        flat = array.reshape(-1)
        if array.dtype.kind != "b" and (
            np.fmax.reduce(flat, initial=0) >= _HUGE or np.fmin.reduce(flat, initial=0) <= -_HUGE
        ):
            self._refuse_huge(name, array)
        return self._numbers.setdefault(name, array)

    def _refuse_huge(self, name: Hashable, array: np.ndarray) -> None:
        if np.isinf(array).any():
            row = np.argmax(by_row(np.isinf(array)))
            raise DataError(f"Column {name!r} is infinite in {self.where(row)}. Fix or remove it.")
        if (far := gross_outliers(array.reshape(-1), _FILL)) is not None:
            row = np.argmax(by_row(far.reshape(array.shape)))
            raise DataError(
                f"Column {name!r} is {array.flat[np.argmax(far)]:.6g} in {self.where(row)}, which "
                f"looks like a fill value ({count(far.sum(), 'value')} in all). Make missing "
                "values empty or NaN."
            )

    def _parsed(self, name: Hashable, values: pd.Series) -> np.ndarray:
        if values.dtype.kind in "Mmc":
            raise DataError(
                f"Column {name!r} holds {values.dtype} values where real numbers are needed. "
                "Convert it first (dates to elapsed days, say)."
            )
        parsed = pd.to_numeric(values.astype(object), errors="coerce")
        if (text := np.asarray(parsed.isna() & values.notna())).any():
            row = np.argmax(text)
            raise DataError(
                f"Column {name!r} must hold numbers, but {self.where(row)} has the text "
                f"{values.iloc[row]!r}. Correct it, or leave the cell empty."
            )
        return parsed.to_numpy(None if parsed.dtype.kind in "biu" else float)


Reader = Callable[[Table, Hashable], np.ndarray]  # a schema's `read`


def task_columns(task: Hashable | Iterable[Hashable]) -> Task | None:
    """The `task` argument as one name, or as a list of two or more."""
    if isinstance(task, Hashable):
        return task
    names = list(task)
    if not names or len(set(names)) < len(names):
        raise DataError(f"task must name a column, or several different ones, not {task!r}.")
    return names if len(names) > 1 else names[0]


def by_row(flags: np.ndarray) -> np.ndarray:
    """Whether any flag is set in each row."""
    return flags if flags.ndim == 1 else np.any(flags.reshape(len(flags), -1), axis=1)


def gross_outliers(values: np.ndarray, factor: float) -> np.ndarray | None:
    """Which values lie `factor` times further from the median than all the rest, if any do."""
    low, high = np.fmin.reduce(values), np.fmax.reduce(values)
    sample = values[:: max(len(values) // _SAMPLE, 1)].astype(float)
    if not len(sample := sample[~np.isnan(sample)]):
        return None
    centre = np.median(sample)
    furthest = max(high - centre, centre - low)
    if furthest <= factor * np.median(np.abs(sample - centre)):
        return None
    distance = np.abs(values - centre)
    far = distance > furthest / factor
    rest = distance[distance <= furthest / factor]
    apart = 2 * far.sum() < len(values) and 0 < factor * rest.max() < distance[far].min()
    return far if apart else None
