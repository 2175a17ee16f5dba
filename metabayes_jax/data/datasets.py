"""Tables that stay on disk: Parquet files, Arrow data sets and lazy frames."""

import os
import tempfile
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds

from ..errors import DataError, listing
from .frames import as_pandas
from .parquet import Selection, dataset_at, plain_type, saved_by_pandas_as

ROW = "row of the data set"  # a column that numbers them, under a name that no user's has
_BLOCK_ROWS = 2**17
_OPEN_FILES = 200


class Dataset(NamedTuple):
    """Some `columns` of a table on disk, of which those in `task` name a row's task.

    Attributes:
        files: Those that it comes from, or None if it does not say, as a lazy frame does not.
        scratch: A private folder while it is open.
    """

    source: ds.Dataset
    all_columns: list[str]
    columns: list[str]
    task: Sequence[str]
    name: str
    files: list[str] | None
    scratch: Path

    def blocks(self, columns: list[str] | None = None) -> Iterator[pa.Table]:
        """The rows in order, a few at a time, with the column `ROW`."""
        scanner = self.source.scanner(
            columns=columns or self.columns,
            batch_size=_BLOCK_ROWS,
            batch_readahead=1,
            fragment_readahead=1,
            use_threads=False,  # threads would read ahead without limit
        )
        start, fields = 0, scanner.projected_schema
        plain = pa.schema(field.with_type(plain_type(field.type)) for field in fields)
        categories = saved_by_pandas_as("category", self.source.schema)
        with _reading(self.name):
            for block in joined(_in_one_order(scanner.to_batches())):
                found = {
                    name: column.dictionary_encode() if name in categories else column
                    for name, column in zip(plain.names, block.cast(plain).columns)
                }
                yield pa.table(found | {ROW: np.arange(start, start := start + len(block))})


@contextmanager
def opened(data: Any, task: Sequence[Hashable] = (), select: Selection = list) -> Iterator[Dataset]:
    """A path may be a file, or a folder whose subfolders have names such as `year=2024`."""
    name = os.fspath(data) if isinstance(data, str | os.PathLike) else type(data).__name__
    with tempfile.TemporaryDirectory(prefix="metabayes-") as scratch:
        if copied := not isinstance(data, str | os.PathLike | ds.Dataset):
            if not isinstance(lazy := nw.from_native(data, pass_through=True), nw.LazyFrame):
                raise DataError(f"Expected a path, an Arrow data set or a lazy frame, not {name}.")
            data = Path(scratch, "rows.parquet")
            lazy.select(*map(nw.col, select(lazy.collect_schema().names()))).sink_parquet(str(data))
        if isinstance(data, ds.Dataset):
            source, names = data, data.schema.names
        else:
            with _reading(name):
                source, names = dataset_at(os.fspath(data), select)
        files = None if copied else getattr(source, "files", None)
        yield Dataset(source, names, select(names), [*map(str, task)], name, files, Path(scratch))


def as_frame(table: pa.Table) -> pd.DataFrame:
    """Indexed by the rows' numbers in the data set, which messages then give."""
    frame = as_pandas(table.drop_columns(ROW))
    return frame.set_axis(pd.Index(table[ROW].to_numpy()))


def _in_one_order(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Arrow merges lists of categories as they come, which would change their order."""
    first: dict[str, pa.Array] = {}
    for batch in batches:
        for name, column in zip(batch.schema.names, batch.columns):
            is_ordered = pa.types.is_dictionary(column.type) and column.type.ordered
            if is_ordered and len(column.dictionary):
                levels, known = column.dictionary, first.setdefault(name, column.dictionary)
                if not levels.equals(known):
                    raise DataError(
                        f"Column {name!r} is ordered as {listing(known.to_pylist())} in some rows "
                        f"and as {listing(levels.to_pylist())} in others. Store one list for all."
                    )
        yield batch


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise DataError(f"There is no file or folder {name}.") from None
    except (pa.ArrowException, OSError) as error:
        raise DataError(f"{name} cannot be read as one Parquet table: {error}") from None


def joined(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
    """Small files give small batches, whose number would set the time."""
    held, rows = [], 0
    for batch in batches:
        held.append(batch)
        if (rows := rows + len(batch)) >= _BLOCK_ROWS // 2:
            yield pa.Table.from_batches(held).combine_chunks()
            held, rows = [], 0
    if rows:
        yield pa.Table.from_batches(held).combine_chunks()


def partitioned(
    blocks: Callable[[], Iterable[pa.Table]],
    part_of: Callable[[pa.Table], np.ndarray],
    n: int,
    scratch: Path,
) -> Iterator[pa.Table | None]:
    """The rows of each of `n` parts in turn, or None if it has none. A row of part -1 is skipped.

    One pass over the `blocks` writes up to `_OPEN_FILES` parts to the `scratch` folder.
    """
    if n == 1:
        kept = [block.filter(part_of(block) == 0) for block in blocks()]
        yield pa.concat_tables(kept) if sum(map(len, kept)) else None
        return
    folder = Path(tempfile.mkdtemp(dir=scratch))
    for first in range(0, n, _OPEN_FILES):
        parts = range(first, min(first + _OPEN_FILES, n))
        _write_parts(blocks(), part_of, parts, folder)
        yield from (_taken(folder / str(part)) for part in parts)


def _write_parts(
    blocks: Iterable[pa.Table],
    part_of: Callable[[pa.Table], np.ndarray],
    parts: range,
    folder: Path,
) -> None:
    writers: dict[int, pa.RecordBatchStreamWriter] = {}
    with ExitStack() as stack:
        for block in blocks:
            order = np.argsort(part := part_of(block), kind="stable")
            ends = np.searchsorted(part[order], [*parts, parts.stop])
            for i, start, stop in zip(parts, ends, ends[1:]):
                if start < stop:
                    if i not in writers:
                        stream = pa.ipc.new_stream(str(folder / str(i)), block.schema)
                        writers[i] = stack.enter_context(stream)
                    writers[i].write_table(block.take(order[start:stop]))


def _taken(path: Path) -> pa.Table | None:
    if not path.exists():
        return None
    with pa.OSFile(str(path)) as file:
        table = pa.ipc.open_stream(file).read_all()
    path.unlink()
    return table
