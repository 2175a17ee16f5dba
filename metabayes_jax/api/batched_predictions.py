"""Predicting a data set on disk into a file, one batch of tasks at a time."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from itertools import chain, filterfalse
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from ..data.batches import Batches, in_row_order
from ..data.datasets import Dataset, as_frame, opened
from ..data.frames import Stored
from ..errors import DataError, NoRowsError, count, warn
from ..predictive.learned import Learned
from ..runtime.files import replacing
from .exports import input_names

_Answer = Callable[[pa.Table, pa.Table | None], pd.DataFrame]  # to rows, given their tasks' others
_UNNAMED_INDEX = re.compile(r"__index_level_\d+__")  # the column in which pandas stores one
_MARK = {b"metabayes": b"predictions"}  # in a file's metadata


def write_stored(
    path: str | os.PathLike[str],
    learned: Learned,
    query: Stored,
    given: Stored | None,
    answer: Callable[[pd.DataFrame, pd.DataFrame | None], pd.DataFrame],
) -> None:
    """`write_answers`, with only those columns of the `given` rows that the model reads."""
    used = {*learned.task_names, *learned.schema.variables, *learned.schema.roles.attributes}
    used.add(learned.schema.roles.time)

    def of_tables(rows: pa.Table, known: pa.Table | None) -> pd.DataFrame:
        return answer(as_frame(rows), None if known is None else as_frame(known))

    def select(stored: list[str]) -> list[str]:
        return [name for name in stored if name in used]

    with ExitStack() as stack:
        datasets = [stack.enter_context(opened(query, learned.task_names))]
        if given is not None:
            datasets.append(stack.enter_context(opened(given, learned.task_names, select)))
        write_answers(path, datasets, of_tables)


def write_answers(path: str | os.PathLike[str], datasets: list[Dataset], answer: _Answer) -> None:
    """Write the query's columns and the answer's. `datasets` are the query and any given rows."""
    if not os.fspath(path).lower().endswith(".parquet"):
        raise DataError(f"The predictions of a data set go to a .parquet file, not {path}.")
    for dataset in datasets:
        _require_other_file(path, dataset)
    with replacing(path) as draft:
        blocks = in_row_order(_answers(datasets, answer), datasets[0].scratch)
        first = next(blocks)
        with pq.ParquetWriter(draft, first.schema.with_metadata(_MARK)) as writer:
            for block in chain([first], blocks):
                writer.write_table(block)


def _answers(datasets: list[Dataset], answer: _Answer) -> Iterator[pa.Table]:
    if not any({*each.task} <= {*each.columns} for each in datasets):  # then all is one task
        datasets = [each._replace(task=()) for each in datasets]
    for rows, *given in zip(*map(Batches.of(datasets).tables, datasets)):
        assert rows is not None
        found = None
        if known := next(iter(given), None):
            with suppress(NoRowsError):
                found = answer(rows, known)
        if given and found is None:
            warn(
                f"No usable rows are given for the tasks of {count(len(rows), 'row')} of the "
                "query, so the prior alone predicts there."
            )
        yield _with_results(rows, answer(rows, None) if found is None else found)


def _require_other_file(path: str | os.PathLike[str], dataset: Dataset) -> None:
    inputs = map(os.path.realpath, [dataset.name, *(dataset.files or ())])
    if any(map(Path(os.path.realpath(path)).is_relative_to, inputs)):
        raise DataError(f"{path} is also an input, or in one. Write the result to another place.")
    if dataset.files is None and os.path.exists(path) and not _holds_predictions(path):
        raise DataError(
            f"{path} exists, and the {dataset.name} may be reading it. Write the result to "
            "another place, or delete that file first."
        )


def _holds_predictions(path: str | os.PathLike[str]) -> bool:
    with suppress(pa.ArrowException, OSError):
        return pq.read_schema(path).metadata == _MARK
    return False


def _with_results(rows: pa.Table, found: pd.DataFrame) -> pa.Table:
    """NaN becomes null."""
    found = found.loc[:, "n_rows":]
    renamed = input_names(rows.column_names, found)
    named = filterfalse(_UNNAMED_INDEX.fullmatch, rows.column_names)
    columns = {renamed.get(name, name): rows[name] for name in named}
    return pa.table(columns | {str(name): pa.array(found[name]) for name in found})
