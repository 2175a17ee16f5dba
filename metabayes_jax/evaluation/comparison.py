"""`evaluate`: fit each method without some tasks, and score it on them."""

import re
import warnings
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
import pandas as pd

from ..api.fitting import TaskSampler
from ..data.table import Data, Table, Task, task_columns
from ..errors import (
    DataError,
    MetaBayesWarning,
    ModelError,
    count,
    listing,
    require_choice,
    require_count,
    require_level,
    warn,
)
from ..model.function import as_model
from ..model.protocol import ModelLike, Required
from ..model.terms import Roles
from ..runtime.progress import progress_bar
from . import splits
from .candidates import Fitter, Methods, candidates
from .scores import Scored, Scorer
from .summary import Evaluation, by_horizon, by_method

DEFAULT_SHOTS = (1, 3, 5)


def evaluate(
    model: ModelLike,
    data: Data | TaskSampler,
    *,
    task: Task | None = None,
    time: Hashable | None = None,
    attributes: Sequence[Hashable] = (),
    shared: Sequence[str] = (),
    fixed: Sequence[str] = (),
    columns: Mapping[str, Task] | None = None,
    test: Data | None = None,
    shots: int | Iterable[int] = DEFAULT_SHOTS,
    methods: Methods | None = None,
    split: str | None = None,
    folds: int = 5,
    queries: int | None = None,
    level: float = 0.9,
    target: str | None = None,
    steps: int | None = None,
    seed: int = 0,
    progress: bool | None = None,
) -> Evaluation:
    """Compare methods on tasks that they were not fitted to.

    Each held-out task adapts on its first few rows and is scored on the rest. All methods and
    numbers of shots are scored on the same rows, and every task counts equally.

    Args:
        model, data, task, time, attributes, shared, fixed, columns, steps: As for `fit`.
        test: The held-out tasks, which a sampler needs. Without it, `data` is cross-validated.
        shots: How many rows a held-out task adapts on; 0 is a cold start. The default is
            lowered where the tasks are too short for it.
        methods: Maps a label to a method or a (model, method) pair. A method may be None, or
            a standard one by name: `MetaBayes`, `no pooling`, `complete pooling`,
            `written prior`, `mixed model`, and for forecasts `last value` and `drift`. The default
            is those that apply; a list picks from them.
        split: Whether a task adapts on `random` rows or on its `first` ones. With `time`, those
            are the first in time, and are the default.
        folds: The number of folds in cross-validation.
        queries: The most rows scored in one task.
        level: The probability that the intervals should hold.
        target: Which observed site to score, if the model has several.
        progress: False keeps it from showing how far it has come.

    Returns:
        A row for each method and number of shots. A `_se` column is a standard error over
        tasks, and a `_diff` column is the measure less the first method's, paired by task.
        The attribute `scores` has the scores of each row, and `horizons` those of each horizon.

    Raises:
        DataError: The data cannot be used, or have too few tasks or rows.
        ModelError: The model, a method or an option cannot be used.

    Examples:
        >>> result = mb.evaluate(model, sleep, task="Subject", shots=(1, 3), folds=3)
        >>> result.query("method == 'MetaBayes'")["shots"].tolist()
        [1, 3]
    """
    by_default, shots, task = shots is DEFAULT_SHOTS, _checked_shots(shots), task_columns(task)
    roles = Roles.of(time, attributes, task, shared, fixed)
    split = splits.default_split(time) if split is None else split
    require_choice("split", split, ("random", "first"))
    require_count("folds", folds, 2)
    require_count("seed", seed, 0)
    if queries is not None:
        require_count("queries", queries)
    require_level(level)
    if callable(data) and test is None:
        raise DataError("A sampler cannot be cross-validated. Give the held-out tasks as test.")
    table, known = Table.of(data if test is None else test, task), dict[int, Required]()

    def required(model: ModelLike) -> Required:
        if id(model) not in known:
            known[id(model)] = as_model(model).required_columns(table, columns, roles, target)
        return known[id(model)]

    compared = candidates(model, methods, roles, split, required)
    rows, feeding = splits.usable_rows(
        table, [candidate.required for candidate in compared.values()]
    )
    shots = _within(shots, np.bincount(table.owner[rows])) if by_default else shots
    random = np.random.default_rng(seed)
    times = None if time is None else splits.Times.of(table, time, rows)
    order, owner = splits.ordering(table, times, split, random)
    fold = splits.assign_folds(owner[rows], folds, random) if test is None else np.zeros_like(rows)

    def training(k: int) -> Data | TaskSampler:
        if test is not None:
            return data
        return splits.subset(table, splits.with_same_tasks(table, rows[fold != k], feeding))

    parts = [rows[fold == k] for k in range(fold.max() + 1)]
    if not callable(data):
        views = (Table.of(training(k), task) for k in range(len(parts)))
        held_views = (Table.of(splits.subset(table, held), task) for held in parts)
        models = [candidate.model for candidate in compared.values()]
        parts = _with_seen_categories(parts, zip(views, held_views), models)
    cuts = [splits.split_rows(held, table.owner, order, shots) for held in parts]
    held_out = len(np.unique(table.owner[rows]))
    _check_sizes(cuts, shots, held_out)

    scorer = Scorer(table, times if split == "first" else None, shots, queries, level, target, seed)
    results: dict[Hashable, list[Scored]] = {label: [] for label in compared}
    options = {"task": task, "columns": columns, "seed": seed, "progress": False, "joint": False}
    notes: dict[Hashable, str] = {}
    fitters = (Fitter(training(k), table, steps, roles, options) for k in range(len(cuts)))
    work = ((fitter, cut, label) for fitter, cut in zip(fitters, cuts) for label in list(results))
    with progress_bar("Evaluating", len(cuts) * len(compared), progress in (None, True)) as bar:
        for fitter, cut, label in work:
            try:
                with _noting(notes, label):
                    results[label] += scorer(fitter, compared[label], cut)
            except (DataError, ModelError) as error:
                if label == next(iter(compared)) or not isinstance(compared[label].method, str):
                    raise
                del results[label]
                warn(f"The baseline {label!r} is left out, since it failed: {error}")
            bar.update()
    return _collect(results, held_out, list(notes.values()), level)


def _checked_shots(shots: int | Iterable[int]) -> list[int]:
    values = list(shots) if isinstance(shots, Iterable) else [shots]
    if not values:
        raise ModelError("shots is empty. Give at least one number, as in shots=(1, 3, 5).")
    for value in values:
        require_count("Each number of shots", value, 0)
    return sorted(set(map(int, values)))


def _within(shots: list[int], sizes: np.ndarray) -> list[int]:
    """Few enough to leave a row to score in at least half of the tasks that have several."""
    most = int(np.median(sizes[sizes > 1])) - 1 if sizes.max() > 1 else 0
    return sorted({min(n, most) for n in shots})


def _with_seen_categories(
    parts: list[np.ndarray], tables: Iterable[tuple[Table, Table]], models: list[ModelLike]
) -> list[np.ndarray]:
    """Each fold's held-out rows, without those that its priors could not read.

    `tables` are each fold's training rows and its held-out rows.
    """
    with warnings.catch_warnings(action="ignore", category=MetaBayesWarning):
        unseen = [splits.unseen_categories(models, *pair) for pair in tables]
    if lost := sum(found.any(axis=1).sum() for found in unseen):
        names = dict.fromkeys(name for found in unseen for name in found if found[name].any())
        warn(
            f"Left out {count(lost, 'held-out row')} whose category in {listing(names)} is in "
            "no training task. Merge rare categories to have them scored."
        )
    return [held[~found.any(axis=1)] for held, found in zip(parts, unseen)]


def _check_sizes(cuts: list[splits.Split], shots: list[int], held_out: int) -> None:
    scored = {n: sum(len(np.unique(cut.owner[cut.query(n, 1)])) for cut in cuts) for n in shots}
    if not scored[shots[-1]]:
        largest = max(int(cut.rank.max(initial=-1)) for cut in cuts) + 1
        raise DataError(
            f"No task has a row left to score after {count(shots[-1], 'shot')}: the largest has "
            f"{count(largest, 'usable row')}. Ask for fewer shots, at most {max(largest - 1, 0)}."
        )
    short = [f"{held_out - k:,} at {count(n, 'shot')}" for n, k in scored.items() if k < held_out]
    if short:
        warn(
            f"Of {count(held_out, 'task')}, some have no row left to score and are skipped: "
            f"{', '.join(short)}."
        )


@contextmanager
def _noting(notes: dict[Hashable, str], label: Hashable) -> Iterator[None]:
    """Keep the first warning of each kind from each method, since folds and shots repeat them."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", MetaBayesWarning)
        yield
    for item in caught:
        if item.category is not MetaBayesWarning:
            warnings.warn_explicit(item.message, item.category, item.filename, item.lineno)
        else:
            kind = tuple(re.findall(r"[a-z]{6,}", re.sub(r"'.*?'", "", str(item.message)))[:2])
            notes.setdefault((label, kind), f"{label}: {item.message}")


def _collect(
    results: dict[Hashable, list[Scored]], held_out: int, notes: list[str], level: float
) -> Evaluation:
    frames, seconds = [], defaultdict[Hashable, np.ndarray](lambda: np.zeros(2))
    labels = pd.CategoricalDtype(pd.Index(list(results), tupleize_cols=False))
    for code, (label, parts) in enumerate(results.items()):
        for part in parts:
            part.scores.insert(0, "shots", part.shots)
            codes = np.full(len(part.scores), code)
            part.scores.insert(0, "method", pd.Categorical.from_codes(codes, dtype=labels))
            frames.append(part.scores)
            seconds[label, part.shots] += np.array([part.fit_seconds, part.seconds])
    by_row = pd.concat(frames, ignore_index=True)
    result = Evaluation(by_method(by_row, held_out))
    result[["fit_seconds", "seconds"]] = [seconds[key] for key in zip(result.method, result.shots)]
    result.scores, result.notes, result.level = by_row, notes, level
    result.horizons = by_horizon(by_row) if "horizon" in by_row else None
    if failed := dict.fromkeys(result.method[~np.isfinite(result.log_loss)]):
        warn(f"The log-loss of {listing(failed)} is not finite on some rows; see the scores.")
    return result
