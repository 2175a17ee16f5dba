"""Ragged tasks as arrays: the user's `Tasks`, and the encoded `Ragged` that methods see."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
from jaxtyping import Float
from numpy.typing import ArrayLike

from ..errors import DataError
from ..kernels.axes import AnyArray, concatenate, take
from ..runtime.devices import gather, require_untraced
from .dtypes import positions
from .labels import require_exact, warn_of_mixed_types
from .series import TIME, TimeSeries, matching_rows, selection

# Columns that change a row's likelihood, under names that no argument can have. Saved posteriors
# hold these names.
WEIGHTS, CENSORED = "weight of the row", "side of the censoring"
EVERY_ROW = "factors of the row"  # the one key of `Rows.seen`, for a model with no target


@dataclass(frozen=True, eq=False, repr=False)
class Tasks:
    """Tasks of any sizes, accepted wherever a data frame is. Build with `from_arrays`.

    Attributes:
        columns: Arrays led by a row axis that runs through the tasks one after another.
        sizes: The number of rows in each task.
        ids: The label of each task.

    Examples:
        >>> mb.Tasks.from_arrays(y=[[1.0, 2.0], [3.0]]).sizes.tolist()
        [2, 1]
    """

    columns: Mapping[Hashable, np.ndarray]
    sizes: np.ndarray
    ids: pd.Index

    @classmethod
    def from_arrays(
        cls, *, ids: Sequence[Hashable] | np.ndarray | pd.Index | None = None, **columns: ArrayLike
    ) -> Tasks:
        """Return `Tasks` from arrays with the axes (task, row) first, or lists of arrays by task.

        `ids` labels the tasks, which are otherwise numbered from 0.

        Raises:
            DataError: The arrays differ in their tasks or rows, or the ids are not distinct.

        Examples:
            >>> len(mb.Tasks.from_arrays(ids=["a", "b"], x=np.ones((2, 5)), y=np.zeros((2, 5))))
            2
        """
        if not columns:
            raise DataError("No arrays were given. Name each one: from_arrays(x=..., y=...).")
        flat, sizes = {}, {}
        for name, values in columns.items():
            flat[name], sizes[name] = _flatten(name, values)
        first = next(iter(sizes))
        for name in sizes:
            if not np.array_equal(sizes[name], sizes[first]):
                raise DataError(f"{name!r} and {first!r} differ in their numbers of tasks or rows.")
        n = len(sizes[first])
        labels = pd.RangeIndex(n) if ids is None else pd.Index(ids, tupleize_cols=False)
        if len(labels) != n or not labels.is_unique or labels.hasnans:
            raise DataError(f"ids must give each of the {n} tasks a label of its own.")
        require_exact("ids", labels)
        warn_of_mixed_types("ids", labels)
        return cls(dict(flat.items()), sizes[first], labels)

    def __len__(self) -> int:
        return len(self.sizes)

    def __repr__(self) -> str:
        return f"Tasks({len(self)} tasks, {self.sizes.sum()} rows, columns={list(self.columns)})"


def _flatten(name: str, values: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    require_untraced(values)
    advice = f"{name!r} must be an array led by (task, row) axes, or a list of one array per task"
    if isinstance(values, list | tuple):
        try:
            return np.concatenate(values), np.array([len(task) for task in values])
        except (TypeError, ValueError) as error:
            raise DataError(f"{advice}: {error}.") from None
    array = np.array(values)
    if array.ndim < 2:
        raise DataError(f"{advice}; its shape is {array.shape}.")
    tasks, rows = array.shape[:2]
    return array.reshape(tasks * rows, *array.shape[2:]), np.full(tasks, rows)


class Rows(NamedTuple):
    """Rows as the model takes them. All arrays share their leading axes.

    Attributes:
        columns: The model's arguments by name. Padding and missing targets hold valid values.
        seen: For each target argument, which rows really observe it.
        unknown: In a padded autoregression, a matrix with a unit column for each row that lacks a
            target and is no padding, and then columns of zeros. None if there is no such row.
    """

    columns: dict[str, Any]
    seen: dict[str, Any]
    unknown: Any = None

    def at(self, index: AnyArray | int | slice | tuple | list | None) -> Rows:
        return take(self, index)

    def blocks(self, size: int) -> Iterator[Rows]:
        """Host rows, `size` at a time. The last row is repeated to fill the last block."""
        n = len(next(iter(self.seen.values())))
        for start in range(0, n, size):
            yield self.at(np.minimum(np.arange(start, start + size), n - 1))

    def masked(self, keep: AnyArray | bool) -> Rows:
        return self._replace(seen={name: seen & keep for name, seen in self.seen.items()})

    def only(self, target: str) -> Rows:
        """With the other targets masked."""
        return self._replace(seen={k: seen & (k == target) for k, seen in self.seen.items()})

    @property
    def row_size(self) -> int:
        """How many numbers one row holds, for arrays led by a single row axis."""
        return sum(math.prod(column.shape[1:]) for column in jax.tree.leaves(self.columns))

    @property
    def real(self) -> Any:
        """Which rows observe any target."""
        return sum(self.seen.values()) > 0

    @property
    def times(self) -> Any:
        """Those that order the rows of a NumPyro function. None without `time=`."""
        return self.columns.get(TIME)

    @property
    def sides(self) -> Any:
        """-1 or 1 where a row is censored on the left or right. None if no row can be."""
        return self.columns.get(CENSORED)

    @property
    def frequencies(self) -> Any:
        """The user's weights, whether or not a row is masked. None if there are none."""
        return self.columns.get(WEIGHTS)

    @property
    def weights(self) -> Any:
        """How many rows each counts as: 0 if it observes no target."""
        return self.real if self.frequencies is None else self.real * self.frequencies

    def per_row(self, total: Any) -> Any:
        """`total` over the sum of the weights, or itself if every row is masked."""
        n = self.weights.sum()
        return total / (n + (n == 0))

    @property
    def density_weights(self) -> Any:
        """Those of the rows whose likelihood is a density, and so changes with the units."""
        return self.weights if self.sides is None else self.weights * (self.sides == 0)

    def unweighted(self) -> Rows:
        ones = {name: 0 * x + 1 for name, x in self.columns.items() if name == WEIGHTS}
        return self._replace(columns=self.columns | ones)

    @property
    def incomplete(self) -> Any:
        """Which rows lack any target."""
        return sum(self.seen.values()) < len(self.seen)

    def identities(self, owner: np.ndarray) -> np.ndarray:
        """Each row's task and features, as a matrix."""
        features = (self.columns[name] for name in sorted(self.columns) if name not in self.seen)
        return np.column_stack([owner, *(x.reshape(-1, math.prod(x.shape[1:])) for x in features)])

    def contents(self, owner: np.ndarray) -> np.ndarray:
        """The same, followed by the targets that are seen."""
        seen = {name: self.seen[name] for name in sorted(self.seen.keys() & self.columns.keys())}
        targets = (np.where(flags, self.columns[name].T, 0).T for name, flags in seen.items())
        return np.column_stack(
            [
                self.identities(owner),
                *seen.values(),
                *(x.reshape(-1, math.prod(x.shape[1:])) for x in targets),
            ]
        )


@dataclass(frozen=True, eq=False)
class Ragged:
    """Encoded rows on the host, grouped by task, and any attributes that set a task's prior.

    With `series`, a task's rows are in time order, and some may have no target.
    """

    rows: Rows
    sizes: np.ndarray
    ids: pd.Index
    attributes: Float[np.ndarray, "task attribute"] | None = None
    series: TimeSeries | None = None

    @classmethod
    def group(cls, rows: Rows, owner: np.ndarray, ids: pd.Index) -> Ragged:
        """Group rows by `owner`, their task's position in `ids`, keeping their order."""
        if np.any(owner[1:] < owner[:-1]):
            rows = rows.at(np.argsort(owner, kind="stable"))
        return cls(rows, np.bincount(owner, minlength=len(ids)), ids)

    def __len__(self) -> int:
        return len(self.sizes)

    @cached_property
    def starts(self) -> np.ndarray:
        return np.cumsum(self.sizes) - self.sizes

    @property
    def owner(self) -> np.ndarray:
        return np.repeat(np.arange(len(self)), self.sizes)

    @property
    def counts(self) -> np.ndarray:
        """How many of each task's rows have a target."""
        return self.sizes if self.series is None else self._count(self.rows.real)

    def sums(self, values: np.ndarray) -> np.ndarray:
        """Of a value for each row, by task."""
        return np.bincount(self.owner, values, len(self))

    def _count(self, flags: np.ndarray) -> np.ndarray:
        return np.bincount(self.owner[flags], minlength=len(self))

    def as_series(self, series: TimeSeries | None) -> Ragged:
        return self if series is None else self._in_time_order(series)[0]

    def _in_time_order(self, series: TimeSeries) -> tuple[Ragged, np.ndarray]:
        """Rows at one time keep their order. Also returns where each row has gone."""
        series.require_size(self.sizes, self._unknown, self.ids)
        order = np.lexsort((self.rows.times, self.owner))
        return replace(self, rows=self.rows.at(order), series=series), np.argsort(order)

    def take(self, index: np.ndarray) -> Ragged:
        sizes = self.sizes[index]
        shift = self.starts[index] - (np.cumsum(sizes) - sizes)
        rows = self.rows.at(np.repeat(shift, sizes) + np.arange(sizes.sum()))
        return Ragged(rows, sizes, self.ids[index], take(self.attributes, index), self.series)

    def with_columns(self, columns: Mapping[str, np.ndarray]) -> Ragged:
        return replace(self, rows=self.rows._replace(columns={**self.rows.columns, **columns}))

    def thinned(self, sizes: np.ndarray, run: int) -> Ragged:
        """`sizes` of each task's rows, in evenly spaced runs of consecutive ones."""
        owner = np.repeat(np.arange(len(self)), sizes)
        place = np.arange(len(owner)) - (np.cumsum(sizes) - sizes)[owner]
        gaps = np.maximum(-(-sizes // run) - 1, 1)
        skipped = (self.sizes - sizes)[owner] * (place // run) // gaps[owner]
        return replace(self, rows=self.rows.at(self.starts[owner] + place + skipped), sizes=sizes)

    def observed(self) -> Ragged:
        """Without the rows that have no target."""
        rows = self.rows if self.series is None else self.rows.at(self.rows.real)
        return replace(self, rows=rows, sizes=self.counts)

    def first(self, n: int) -> Ragged:
        """Each task's rows up to its `n`th with a target."""
        real, owner = self.rows.real, self.owner
        before = np.cumsum(real) - real
        kept = before - before[self.starts][owner] < np.minimum(self.counts, n)[owner]
        return replace(self, rows=self.rows.at(kept), sizes=self._count(kept))

    def rectangular(self) -> Rows:
        """All time series as (task, row) arrays, of a shape that every process agrees on."""
        longest, unknown = gather(np.array([self.sizes.max(), self._unknown.max()])).max(axis=0)
        width = max(-(-longest // 8) * 8, self.series.narrowest if self.series else 0)
        return self.padded(np.arange(len(self)), width, unknown)

    @property
    def _unknown(self) -> np.ndarray:
        return self._count(self.rows.incomplete)

    def join(self, other: Ragged) -> Ragged:
        """Append the other's rows to the tasks of the same id, and its new tasks to the end."""
        return self._appended(other) if self.series is None else self.merge(other)[0]

    def merge(self, other: Ragged) -> tuple[Ragged, np.ndarray]:
        """`join` for time series, and where each of the other's rows has gone.

        Two rows with the same time and features are one, unless both have a target.
        """
        assert self.series is not None
        ids = self.ids.append(other.ids[unknown := positions(self.ids, other.ids) < 0])
        owner, held, new = positions(ids, other.ids)[other.owner], self.rows, other.rows
        same = matching_rows(held.identities(self.owner), new.identities(owner))
        for name in held.seen:
            same[np.append(held.seen[name], False)[same] & new.seen[name]] = -1
        added = same < 0
        same[added] = len(self.owner) + np.arange(added.sum())
        rows = concatenate(held, new.at(added))
        for name, seen in new.seen.items():
            if name in rows.columns:
                rows.columns[name][same[seen]] = new.columns[name][seen]
            rows.seen[name][same[seen]] = True
        owner = np.append(self.owner, owner[added])
        attributes = concatenate(self.attributes, take(other.attributes, unknown))
        merged = replace(Ragged.group(rows, owner, ids), attributes=attributes)
        merged, places = merged._in_time_order(self.series)
        return merged, places[np.argsort(np.argsort(owner, kind="stable"))[same]]

    def _appended(self, other: Ragged) -> Ragged:
        new = positions(self.ids, other.ids) < 0
        ids = self.ids.append(other.ids[new])
        owner = np.concatenate([self.owner, positions(ids, other.ids)[other.owner]])
        joined = Ragged.group(concatenate(self.rows, other.rows), owner, ids)
        return replace(joined, attributes=concatenate(self.attributes, take(other.attributes, new)))

    def padded(self, index: np.ndarray, width: int, unknown: int = 0) -> Rows:
        """The tasks at `index` as (task, row) arrays.

        Padding repeats a real row: zeros or NaN would give NaN gradients even when masked.
        An autoregression also gets `Rows.unknown`, with room for at least `unknown` rows.
        """
        sizes, slot = self.sizes[index, None], np.arange(width)
        source = self.starts[index, None] + np.minimum(slot, sizes - 1)
        rows = jax.tree.map(lambda column: column.take(source, axis=0, mode="clip"), self.rows)
        if self.series is not None:
            rows = rows._replace(columns=self.series.advanced(rows.columns, slot + 1 - sizes))
            flags = rows.incomplete & (slot < sizes)
            if self.series.autoregressive and (most := max(flags.sum(axis=1).max(), unknown)):
                rows = rows._replace(unknown=selection(flags, 2 ** int(most - 1).bit_length()))
        return rows.masked(slot < sizes)
