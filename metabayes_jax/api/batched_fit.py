"""Fitting a data set on disk, one batch of tasks at a time."""

from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import replace
from time import perf_counter

import jax
import pandas as pd
import pyarrow as pa

from ..data.batches import Batches
from ..data.datasets import Dataset, as_frame, opened
from ..data.frames import Stored
from ..data.table import DEFAULT_TASK, Task
from ..errors import DataError, ModelError, NoRowsError, count, warn
from ..methods.abilities import Ability
from ..model.function import as_model
from ..model.protocol import ModelLike
from ..model.terms import Roles
from ..runtime.devices import is_joint, jointly
from ..runtime.progress import progress_bar
from .learning import LEARNED, learn
from .prior import Prior, learned_of

_IN_BATCHES = "The data set was read in {:,} batches of tasks, each of which updated the prior."
_TOO_LARGE = "The data set takes {:,} batches, and this fit cannot go on from one to the next. {}"


def fit_stored(
    model: ModelLike,
    data: Stored,
    task: Task | None,
    roles: Roles,
    columns: Mapping[str, object] | None,
    fit: Callable[[pd.DataFrame, bool], Prior],
    joint: bool | None,
    progress: bool | None,
) -> Prior:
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
    read: Callable[[pa.Table, Prior | None], pd.DataFrame],
    fit: Callable[[pd.DataFrame, bool], Prior],
    joint: bool | None,
    progress: bool,
) -> Prior:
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

    def following(prior: Prior | None) -> pd.DataFrame:
        with jointly(joint):  # so that an error in reading is raised in every process
            return read(next(tables), prior)

    learned = learned_of(fit(following(None), bool(joint)))
    if batches.n == 1 or not learned.info.get("steps", 1):
        return Prior(learned)
    if Ability.LEARN not in learned.method.abilities.can:
        raise ModelError(_TOO_LARGE.format(batches.n, "Read a sample of its tasks into memory."))
    with progress_bar("Learning from batches", batches.n, progress, 1) as bar:
        for _ in range(1, batches.n):
            frame = following(Prior(learned))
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
    return Prior(replace(learned, info=learned.info | facts))
