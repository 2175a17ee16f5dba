"""Dividing a data set into batches of whole tasks, wherever their rows are stored.

A hash of its id puts each task in a bucket, and a batch is a run of buckets. So a batch is a
random sample of the tasks, and does not depend on the files or on the number of processes.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ..errors import DataError, suggestion
from .datasets import ROW, Dataset, joined, partitioned
from .parquet import without_dictionary

CELLS = 2**22  # rows times columns in a batch
LEAST_TASKS = 16
_BUCKETS = 2**20
_SHARED_TIMES = 4096  # the most times that may each have an effect
_MOST_FIRST = 4  # times the size of a batch
_BUCKET = "bucket of the task"


class Batches(NamedTuple):
    """The batch of each bucket, or -1 if it is to be skipped; and how many there are."""

    of_bucket: np.ndarray
    n: int

    @classmethod
    def of(cls, datasets: Sequence[Dataset]) -> "Batches":
        """For the tasks of the first data set, with room for their rows in all."""
        cells = [_cells(dataset, ()) for dataset in datasets]
        return cls._packed(sum(cells) * (cells[0] > 0), np.zeros(0, int))

    @classmethod
    def for_fit(cls, dataset: Dataset, labels: Collection[str], time: str | None) -> "Batches":
        """A fit's first batch settles how columns are encoded. So it has a task with each level of
        a category, with each time if those are few, and with the extremes of every other column.
        """
        inputs = [name for name in dataset.columns if name not in dataset.task or name in labels]
        most = {time: _SHARED_TIMES} | dict.fromkeys(labels, np.inf)
        values = [_Values(name, most.get(name, 0)) for name in inputs]
        cells = _cells(dataset, values)
        first = np.concatenate([np.zeros(0, int), *(found.buckets for found in values)])
        for found in values:
            found.require_room(cells)
        return cls._packed(cells, np.unique(first))

    @classmethod
    def _packed(cls, cells: np.ndarray, first: np.ndarray) -> "Batches":
        order = np.append(first, np.setdiff1d(np.flatnonzero(cells), first))
        before = np.cumsum(cells[order]) - cells[order]
        size = cells.sum() / np.ceil(cells.sum() / CELLS)
        starts = [0]
        for start in np.searchsorted(before, np.arange(size, before[-1], size)):
            least = max(starts[-1] + LEAST_TASKS, len(first))
            if least <= start <= len(order) - LEAST_TASKS:
                starts.append(start)
        of_bucket = np.full(_BUCKETS, -1)
        of_bucket[order] = np.searchsorted(starts, np.arange(len(order)), "right") - 1
        return cls(of_bucket, len(starts))

    def share(self, process: int, processes: int) -> "Batches":
        """One process's tasks. Each batch's buckets are dealt out in turn."""
        if np.bincount(self.of_bucket[self.of_bucket >= 0]).min() < processes:
            raise DataError(f"A batch has too few tasks for {processes} processes. Use fewer.")
        turn = np.argsort(np.argsort(self.of_bucket, kind="stable")) % processes
        return self._replace(of_bucket=np.where(turn == process, self.of_bucket, -1))

    def tables(self, dataset: Dataset) -> Iterator[pa.Table | None]:
        """Each batch's rows, in the order in which they are stored."""

        def batch_of(block: pa.Table) -> np.ndarray:
            return self.of_bucket[_buckets(block, dataset.task)]

        return partitioned(dataset.blocks, batch_of, self.n, dataset.scratch)


def in_row_order(tables: Iterable[pa.Table], scratch: Path) -> Iterator[pa.Table]:
    """The rows of all `tables`, sorted by the column `ROW` and without it, a batch at a time."""
    path, rows = str(scratch / "unsorted"), 0
    with ExitStack() as stack:
        for table in tables:
            if not rows:
                writer = stack.enter_context(pa.ipc.new_stream(path, table.schema))
            writer.write_table(table)
            rows, length = rows + len(table), max(CELLS // table.num_columns, 1)

    def blocks() -> Iterator[pa.Table]:
        with pa.OSFile(path) as file:
            yield from joined(pa.ipc.open_stream(file))

    parts = partitioned(blocks, lambda x: x[ROW].to_numpy() // length, -(-rows // length), scratch)
    return (part.sort_by(ROW).drop_columns(ROW) for part in parts if part is not None)


def _cells(dataset: Dataset, values: Sequence["_Values"]) -> np.ndarray:
    """In each bucket. The same pass shows each block to the `values`."""
    for name in (task := dataset.task):
        if name not in dataset.columns:
            hint = suggestion(name, dataset.all_columns)
            raise DataError(f"The data have no column {name!r}. {hint}")
    rows = np.zeros(_BUCKETS, int)
    for block in dataset.blocks([*dict.fromkeys([*task, *(found.name for found in values)])]):
        np.add.at(rows, buckets := _buckets(block, task), 1)
        # A row with missing values may be dropped, so the others come first.
        gaps = sum(_is_missing(block[found.name]).to_numpy() for found in values)
        for found in values:
            found.add(block[found.name], buckets + _BUCKETS * gaps)
    if not rows.any():
        raise DataError(f"There are no rows in {dataset.name}.")
    return rows * max(len(dataset.columns), 1)


def _buckets(block: pa.Table, task: Sequence[str]) -> np.ndarray:
    hashes = np.zeros(len(block), np.uint64)
    for name in task:
        hashes = pd.util.hash_array(hashes) ^ _hashes(name, block[name])
    return (hashes % np.uint64(_BUCKETS)).astype(int)


def _hashes(name: str, ids: pa.ChunkedArray) -> np.ndarray:
    """Ids that a reader may take to be equal have one hash, whatever their types."""
    if pa.types.is_nested((ids := _comparable(ids)).type):
        raise DataError(f"Column {name!r} cannot name tasks: it holds {ids.type} values.")
    encoded = ids.combine_chunks().dictionary_encode("encode")
    distinct = encoded.dictionary.to_pandas(date_as_object=False)
    if distinct.dtype.kind == "M":
        numbers = _seconds(distinct)
    elif distinct.dtype.kind in "biuf" or pa.types.is_decimal(ids.type):
        numbers = distinct.astype(float)
    else:
        distinct = distinct.map(_as_text, na_action="ignore").astype("string")
        dates = distinct.where(distinct.str.match(r"\d{4}-\d\d", na=False))
        numbers = pd.to_numeric(distinct, errors="coerce").astype(float).fillna(_seconds(dates))
    hashes = pd.util.hash_array(numbers.fillna(0).to_numpy() + 0.0)  # with no negative zero
    if (words := (numbers.isna() & distinct.notna()).to_numpy()).any():
        hashes[words] = pd.util.hash_array(distinct[words].to_numpy(object), categorize=False)
    return hashes[encoded.indices.to_numpy()]


def _as_text(label: object) -> str:
    return (label.decode(errors="replace") if isinstance(label, bytes) else str(label)).strip()


def _seconds(dates: pd.Series) -> pd.Series:
    parsed = pd.to_datetime(dates, utc=True, format="ISO8601", errors="coerce")
    return (parsed - pd.Timestamp(0, unit="s", tz="UTC").as_unit("s")).dt.total_seconds().round()


def _comparable(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Periods and durations as the numbers that they are stored as, and categories as values."""
    if isinstance(kind := column.type, pa.BaseExtensionType):
        return pa.chunked_array([part.storage for part in column.chunks], kind.storage_type)
    return column.cast(pa.int64() if pa.types.is_duration(kind) else without_dictionary(kind))


def _is_missing(column: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.is_null(_comparable(column), nan_is_null=True)


class _Values:
    """A column's distinct values, and the first bucket that has each.

    Of over `most` numbers or dates, only the extremes are kept.
    """

    def __init__(self, name: str, most: float) -> None:
        self.name, self.most = name, most
        self.found: pa.Table | None = None

    @property
    def buckets(self) -> np.ndarray:
        return np.zeros(0, int) if self.found is None else self.found[_BUCKET].to_numpy() % _BUCKETS

    def add(self, column: pa.ChunkedArray, buckets: np.ndarray) -> None:
        kind = (values := _comparable(column)).type
        if pa.types.is_nested(kind) or pa.types.is_null(kind):
            return
        table = pa.table({"value": values, _BUCKET: buckets}).filter(pc.invert(_is_missing(values)))
        table = table if self.found is None else pa.concat_tables([self.found, table])
        ordered = pa.types.is_primitive(kind) or pa.types.is_decimal(kind)
        ordered &= not pa.types.is_dictionary(column.type)
        if self.most or not ordered:
            table = _first_buckets(table)
        if ordered and len(table) > self.most:
            self.most, ends = 0, pa.array([*pc.min_max(table["value"]).values()], kind)
            table = _first_buckets(table.filter(pc.is_in(table["value"], ends)))
        self.found = table

    def require_room(self, cells: np.ndarray) -> None:
        needed = np.unique(self.buckets)
        if len(needed) > LEAST_TASKS and cells[needed].sum() > _MOST_FIRST * CELLS:
            raise DataError(
                f"Column {self.name!r} has {len(self.buckets):,} levels, and no batch can hold a "
                "task with each. Merge the rare ones, or read the table into memory."
            )


def _first_buckets(table: pa.Table) -> pa.Table:
    found = table.group_by("value", use_threads=False).aggregate([(_BUCKET, "min")])
    return pa.table({"value": found["value"], _BUCKET: found[f"{_BUCKET}_min"]})
