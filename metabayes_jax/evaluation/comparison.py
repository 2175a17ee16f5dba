"""`evaluate`: fit each method without some tasks, and score it on them."""

import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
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
from .candidates import DRIFT, NAIVE, Candidate, Fitter, Methods, candidates
from .naive import History, Naive
from .scores import Scored, Scorer
from .summary import Evaluation, by_horizon, by_method

_SHOTS = (1, 3, 5)
_Fold = tuple[np.ndarray | None, np.ndarray]  # the training rows, or None for all; the held-out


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
    shots: int | Iterable[int] = _SHOTS,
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
    by_default, shots, task = shots is _SHOTS, _checked_shots(shots), task_columns(task)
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
    models = list({id(c.model): c.model for c in compared.values()}.values())
    rows, feeding = splits.usable_rows(table, [*map(required, models)])
    shots = _within(shots, np.bincount(table.owner[rows])) if by_default else shots
    random = np.random.default_rng(seed)
    times = None if time is None else splits.Times.of(table, time, rows)
    order, owner = splits.ordering(table, times, split, random)
    if test is None:
        fold = splits.assign_folds(owner[rows], folds, random)
        parts = [(rows[fold != k], rows[fold == k]) for k in range(fold.max() + 1)]
    else:
        parts = [(None, rows)]

    def training(kept: np.ndarray | None) -> Data | TaskSampler:
        return (
            data
            if kept is None
            else splits.subset(table, splits.with_same_tasks(table, kept, feeding))
        )

    notes: dict[Hashable, str] = {}
    with _noting(notes, None):
        parts, unseen = _known_categories(parts, models, training, table, task)
    if unseen:
        lost = len(rows) - sum(len(held) for _, held in parts)
        warn(
            f"Left out {count(lost, 'held-out row')} whose category in {listing(unseen)} is in "
            "no training task. Merge rare categories to have them scored."
        )
    cuts = [(kept, splits.split_rows(held, table.owner, order, shots)) for kept, held in parts]
    held_out = len(np.unique(table.owner[rows]))
    _check_sizes([cut for _, cut in cuts], table, shots, held_out)

    scorer = Scorer(table, times if split == "first" else None, shots, queries, level, target, seed)
    results: dict[Hashable, list[Scored]] = {label: [] for label in compared}
    options = {"task": task, "columns": columns, "seed": seed, "progress": False, "joint": False}
    fitters = (Fitter(training(kept), table, steps, roles, **options) for kept, _ in cuts)
    work = ((f, cut, label) for f, (_, cut) in zip(fitters, cuts) for label in list(results))
    with progress_bar("Evaluating", len(cuts) * len(compared), progress in (None, True)) as bar:
        for fitter, cut, label in work:
            try:
                with _noting(notes, label):
                    results[label] += _scored(scorer, fitter, compared[label], cut, required)
            except (DataError, ModelError) as error:
                if label == next(iter(compared)) or not isinstance(compared[label].method, str):
                    raise
                del results[label]
                warn(f"The baseline {label!r} is left out, since it failed: {error}")
            bar.update()
    return _collect(results, held_out, list(notes.values()), level)


def _scored(
    scorer: Scorer,
    fitter: Fitter,
    candidate: Candidate,
    cut: splits.Split,
    required: Callable[[ModelLike], Required],
) -> list[Scored]:
    if candidate.method not in NAIVE:
        return scorer(*fitter(*candidate), cut)
    (target,), *_, support = required(candidate.model)
    history = History.of(Table.of(fitter.data, fitter.options["task"]), target, fitter.roles.time)
    naive = Naive(candidate.method == DRIFT, support == "count", history)
    return scorer.naive(naive, scorer.table.numbers(target).astype(float), cut)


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


def _known_categories(
    parts: list[_Fold],
    models: list[ModelLike],
    training: Callable[[np.ndarray | None], Data | TaskSampler],
    table: Table,
    task: Task | None,
) -> tuple[list[_Fold], list[Hashable]]:
    """The folds without held-out rows that no prior could read, and the columns at fault."""
    known = []
    columns: dict[Hashable, None] = {}
    for kept, held in parts:
        if not callable(data := training(kept)):
            views = Table.of(data, task), Table.of(splits.subset(table, held), task)
            keep = np.ones(len(held), bool)
            for model in models:
                for name, unseen in splits.unseen_categories(model, *views).items():
                    keep &= ~unseen
                    columns |= {name: None} if unseen.any() else {}
            held = held[keep]
        known.append((kept, held))
    return known, list(columns)


def _check_sizes(cuts: list[splits.Split], table: Table, shots: list[int], held_out: int) -> None:
    scored = {n: sum(len(np.unique(table.owner[cut.query(n, 1)])) for cut in cuts) for n in shots}
    if not scored[shots[-1]]:
        largest = max(int(cut.rank.max(initial=-1)) for cut in cuts) + 1
        raise DataError(
            f"No task has a row left to score after {count(shots[-1], 'shot')}: the largest has "
            f"{count(largest, 'usable row')}. Ask for fewer shots, at most {max(largest - 1, 0)}."
        )
    if short := [
        f"{held_out - k:,} at {count(n, 'shot')}" for n, k in scored.items() if k < held_out
    ]:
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
        elif label is not None:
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
