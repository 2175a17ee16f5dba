"""Ragged tasks as arrays: the user's `Tasks`, and the encoded `Ragged` that methods see."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
from jaxtyping import Float

from ..errors import DataError
from ..kernels.axes import concatenate, take
from ..runtime.devices import require_untraced
from .labels import require_exact, warn_of_mixed_types


@dataclass(frozen=True, eq=False, repr=False)
class Tasks:
    """Tasks of any sizes, accepted wherever a data frame is. Build with `from_arrays`.

    Attributes:
        columns: Arrays led by a row axis that runs through the tasks one after another.
        sizes: The number of rows in each task.
        ids: The label of each task.
    """

    columns: Mapping[Hashable, np.ndarray]
    sizes: np.ndarray
    ids: pd.Index

    @classmethod
    def from_arrays(cls, *, ids: Any = None, **columns: Any) -> Tasks:
        """Gather arrays led by (task, row) axes, or lists with one array for each task.

        `ids` labels the tasks, which are otherwise numbered from 0.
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


def _flatten(name: str, values: Any) -> tuple[np.ndarray, np.ndarray]:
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
    """

    columns: dict[str, Any]
    seen: dict[str, Any]

    def at(self, index: Any) -> Rows:
        return take(self, index)

    def blocks(self, size: int) -> Iterator[Rows]:
        """Host rows, `size` at a time. The last row is repeated to fill the last block."""
        n = len(next(iter(self.seen.values())))
        for start in range(0, n, size):
            yield self.at(np.minimum(np.arange(start, start + size), n - 1))

    def masked(self, keep: Any) -> Rows:
        return Rows(self.columns, {name: seen & keep for name, seen in self.seen.items()})

    @property
    def row_size(self) -> int:
        """How many numbers one row holds, for arrays led by a single row axis."""
        return sum(math.prod(column.shape[1:]) for column in jax.tree.leaves(self.columns))

    @property
    def real(self) -> Any:
        """Which rows observe any target."""
        return sum(self.seen.values()) > 0


@dataclass(frozen=True, eq=False)
class Ragged:
    """Encoded rows on the host, grouped by task, and any attributes that set a task's prior."""

    rows: Rows
    sizes: np.ndarray
    ids: pd.Index
    attributes: Float[np.ndarray, "task attribute"] | None = None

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

    def take(self, index: np.ndarray) -> Ragged:
        sizes = self.sizes[index]
        shift = self.starts[index] - (np.cumsum(sizes) - sizes)
        rows = self.rows.at(np.repeat(shift, sizes) + np.arange(sizes.sum()))
        return Ragged(rows, sizes, self.ids[index], take(self.attributes, index))

    def thinned(self, sizes: np.ndarray, run: int) -> Ragged:
        """`sizes` of each task's rows, in evenly spaced runs of consecutive ones."""
        owner = np.repeat(np.arange(len(self)), sizes)
        place = np.arange(len(owner)) - (np.cumsum(sizes) - sizes)[owner]
        gaps = np.maximum(-(-sizes // run) - 1, 1)
        skipped = (self.sizes - sizes)[owner] * (place // run) // gaps[owner]
        return replace(self, rows=self.rows.at(self.starts[owner] + place + skipped), sizes=sizes)

    def join(self, other: Ragged) -> Ragged:
        """Append the other's rows to the tasks of the same id, and its new tasks to the end."""
        new = self.ids.get_indexer(other.ids) < 0
        ids = self.ids.append(other.ids[new])
        owner = np.concatenate([self.owner, ids.get_indexer(other.ids)[other.owner]])
        joined = Ragged.group(concatenate(self.rows, other.rows), owner, ids)
        return replace(joined, attributes=concatenate(self.attributes, take(other.attributes, new)))

    def padded(self, index: np.ndarray, width: int) -> Rows:
        """The tasks at `index` as (task, row) arrays.

        Padding repeats a real row: zeros or NaN would give NaN gradients even when masked.
        """
        sizes, slot = self.sizes[index, None], np.arange(width)
        source = self.starts[index, None] + np.minimum(slot, sizes - 1)
        rows = jax.tree.map(lambda column: column.take(source, axis=0, mode="clip"), self.rows)
        return rows.masked(slot < sizes)
