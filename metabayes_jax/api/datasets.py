"""Fitting and predicting a data set on disk, one batch of tasks at a time."""

import os
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from time import perf_counter

import jax
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from ..data.batches import Batches, in_row_order
from ..data.datasets import ROW, Dataset, opened
from ..data.frames import Stored, as_pandas
from ..data.table import DEFAULT_TASK, Task
from ..errors import DataError, ModelError, NoRowsError, count, warn
from ..methods.abilities import Ability
from ..model.function import as_model
from ..model.protocol import ModelLike
from ..model.terms import Roles
from ..predictive.learned import Learned
from ..runtime.devices import is_joint, jointly
from ..runtime.files import replacing
from ..runtime.progress import progress_bar
from .learning import LEARNED, learn

_Answer = Callable[[pa.Table, pa.Table | None], pd.DataFrame]  # to rows, given their tasks' others
_IN_BATCHES = "The data set was read in {:,} batches of tasks, each of which updated the prior."
_TOO_LARGE = "The data set takes {:,} batches, and this fit cannot go on from one to the next. {}"


def as_frame(table: pa.Table) -> pd.DataFrame:
    """Indexed by the rows' numbers in the data set, which messages then give."""
    frame = as_pandas(table.drop_columns(ROW))
    return frame.set_axis(pd.Index(table[ROW].to_numpy()))


def fit_stored(
    model: ModelLike,
    data: Stored,
    task: Task | None,
    roles: Roles,
    columns: Mapping[str, object] | None,
    fit: Callable[[pd.DataFrame, bool], Learned],
    joint: bool | None,
    progress: bool | None,
) -> Learned:
    """`fit_batches` of the columns that the model reads."""
    names = task if isinstance(task, list) else [DEFAULT_TASK if task is None else task]
    named = [*names, *roles.attributes, *[roles.time] * (roles.time is not None)]
    labels = {*roles.attributes} & {*names}

    def select(stored: list[str]) -> list[str]:
        if task is None and DEFAULT_TASK not in stored:
            raise DataError("Say which column tells the tasks apart, with task=.")
        read = as_model(model).read_columns(stored, columns)
        labels.update(name for name, is_label in read.items() if is_label)
        # If one is missing, the others let the error suggest which was meant.
        whole = {*named, *(read if as_model(model).describe() else ())} <= {*stored}
        return [name for name in stored if name in read or name in named or not whole]

    with opened(data, names, select) as dataset:
        shown, read = progress in (None, True), lambda rows, _: as_frame(rows)
        return fit_batches(dataset, labels, roles.time, read, fit, joint, shown)


def fit_batches(
    dataset: Dataset,
    labels: Collection[Hashable],
    time: Hashable | None,
    read: Callable[[pa.Table, Learned | None], pd.DataFrame],
    fit: Callable[[pd.DataFrame, bool], Learned],
    joint: bool | None,
    progress: bool,
) -> Learned:
    """`fit` the first batch, jointly or not, and learn from the others.

    `read` makes a batch's frame, given the prior so far. `labels` are the columns whose numbers
    are categories.
    """
    started = perf_counter()
    with jointly(joint):
        batches = Batches.for_fit(dataset, [*map(str, labels)], None if time is None else str(time))
        if joint := is_joint():
            batches = batches.share(jax.process_index(), jax.process_count())
    tables = batches.tables(dataset)

    def following(learned: Learned | None) -> pd.DataFrame:
        with jointly(joint):  # so that an error in reading is raised in every process
            return read(next(tables), learned)

    learned = fit(following(None), bool(joint))
    if batches.n == 1 or not learned.info.get("steps", 1):
        return learned
    if Ability.LEARN not in learned.method.abilities.can:
        raise ModelError(_TOO_LARGE.format(batches.n, "Read a sample of its tasks into memory."))
    with progress_bar("Learning from batches", batches.n, progress, 1) as bar:
        for _ in range(1, batches.n):
            frame = following(learned)
            try:
                learned = learn(learned, frame, joint, progress=False)
            except NoRowsError as error:
                if joint:  # the other processes have stopped
                    raise
                warn(f"Dropped a batch of {count(len(frame), 'row')}. {error}")
            except ModelError as error:
                raise ModelError(_TOO_LARGE.format(batches.n, error)) from error
            bar.update()
    notes = [_IN_BATCHES.format(batches.n) if x == LEARNED else x for x in learned.info["notes"]]
    facts = {"notes": notes, "seconds": perf_counter() - started}
    return replace(learned, info=learned.info | facts)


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
        with pq.ParquetWriter(draft, (first := next(blocks)).schema) as writer:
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
    inputs = map(os.path.realpath, [dataset.name, *getattr(dataset.source, "files", ())])
    if any(map(Path(os.path.realpath(path)).is_relative_to, inputs)):
        raise DataError(f"{path} is also an input, or in one. Write the result to another place.")


def _with_results(rows: pa.Table, found: pd.DataFrame) -> pa.Table:
    """NaN becomes null."""
    found = found.loc[:, "n_rows":]
    columns, taken = {}, {*found, *rows.column_names}
    for name in rows.column_names:
        free = name
        while name in found and free in taken:
            free += "_input"
        columns[free] = rows[name]
    return pa.table(columns | {str(name): pa.array(found[name]) for name in found})
