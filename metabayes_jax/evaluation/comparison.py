"""`evaluate`: fit each method without some tasks or their last rows, and score it on those."""

import re
import warnings
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TypeVar, cast

import numpy as np
import pandas as pd

from ..api.preparation import TaskSampler
from ..data.calendar import parse_periods
from ..data.encoding import kind_of
from ..data.frames import as_pandas
from ..data.table import Data, Table, Task, task_columns
from ..errors import (
    DataError,
    MetaBayesWarning,
    ModelError,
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
from .candidates import Fitter, Methods, candidates, seasons_of
from .naive import naive_season
from .rounds import HeldOut, Shots
from .scores import Scored, Scorer
from .summary import Evaluation, by_horizon, by_method

DEFAULT_SHOTS = (1, 3, 5)
Given = TypeVar("Given")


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
    horizon: int | None = None,
    origins: int = 1,
    level: float = 0.9,
    target: str | None = None,
    steps: int | None = None,
    seed: int = 0,
    progress: bool | None = None,
) -> Evaluation:
    """Compare methods on tasks that they were not fitted to, or on times that they never saw.

    Each held-out task adapts on its first few rows and is scored on the rest. All methods and
    numbers of shots are scored on the same rows, and every task counts equally.

    With `horizon` it is a backtest. No task is held out, but each fit sees no row of any task after
    its origin, and the next `horizon` steps are scored, by MASE and weighted quantile loss too.

    Args:
        model, data, task, time, attributes, shared, fixed, columns, steps: As for `fit`, but the
            data must be in memory.
        test: The held-out tasks, which a sampler needs. Without it, `data` is cross-validated.
        shots: How many rows a held-out task adapts on; 0 is a cold start. The default is
            lowered where the tasks are too short for it.
        methods: Maps a label to a method or a (model, method) pair. A method may be None, or
            a standard one by name: `MetaBayes`, `no pooling`, `complete pooling`,
            `written prior`, `mixed model`, and for forecasts `last value`, `drift` and
            `seasonal naive`. The default is those that apply, and a list picks from them. A
            single method takes the place of `MetaBayes` among them.
        split: Whether a task adapts on `random` rows or on its `first` ones. With `time`, those
            are the first in time, and are the default.
        folds: The number of folds in cross-validation.
        queries: The most rows scored in one task.
        horizon: How many steps each forecast of a backtest reaches ahead.
        origins: How many forecasts it makes of each task, end to end, up to the table's last time.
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
    by_shots = {
        "test": test,
        "split": split,
        "queries": queries,
        "shots": None if by_default else shots,
    }
    _check_backtest(horizon, origins, time, data, [k for k, x in by_shots.items() if x is not None])
    split = splits.default_split(time) if split is None else split
    require_choice("split", split, ("random", "first"))
    require_count("folds", folds, 2)
    require_count("seed", seed, 0)
    if queries is not None:
        require_count("queries", queries)
    require_level(level)
    if callable(data) and test is None:
        raise DataError("A sampler cannot be cross-validated. Give the held-out tasks as test.")
    data, test = _with_dates(data, time), _with_dates(test, time)
    table, known = Table.of(data if test is None else test, task), dict[int, Required]()

    def required(model: ModelLike) -> Required:
        if id(model) not in known:
            known[id(model)] = as_model(model).required_columns(table, columns, roles, target)
        return known[id(model)]

    seasons, everything = seasons_of(model), np.arange(len(table))
    seasonal = time is not None and bool(
        horizon or naive_season(seasons, table, splits.Times.of(table, time, everything))
    )
    compared = candidates(model, methods, roles, split, required, seasonal)
    rows, unscored = splits.usable_rows(table, [each.required for each in compared.values()])
    times = None if time is None else splits.Times.of(table, time, rows)
    held = HeldOut(table, task, rows, unscored, times, [each.model for each in compared.values()])
    held_out = len(np.unique(table.owner[rows]))
    if horizon is not None:
        rounds, text = held.at_origins(horizon, origins)
    else:
        shots = _within(shots, np.bincount(table.owner[rows])) if by_default else shots
        training = None if test is None else data
        rounds, text = held.by_task(training, Shots(shots, queries, split, folds, seed))

    forecast_times = times if split == "first" else None
    weights = next(iter(compared.values())).required.weights
    scorer = Scorer(table, forecast_times, seasons, weights, level, target, seed)
    results: dict[Hashable, list[Scored]] = {label: [] for label in compared}
    options = {"task": task, "columns": columns, "seed": seed, "progress": False, "joint": False}
    notes: dict[Hashable, str] = {}
    fitters = (Fitter(each.training(), table, steps, roles, options) for each in rounds)
    work = (
        (fitter, x.cuts, label) for fitter, x in zip(fitters, rounds) for label in list(results)
    )
    with progress_bar("Evaluating", len(rounds) * len(compared), progress in (None, True)) as bar:
        for fitter, cuts, label in work:
            try:
                with _noting(notes, label):
                    results[label] += scorer(fitter, compared[label], cuts)
            except (DataError, ModelError) as error:
                if label == next(iter(compared)) or not isinstance(compared[label].method, str):
                    raise
                del results[label]
                warn(f"The baseline {label!r} is left out, since it failed: {error}")
            bar.update()
    result = _collect(results, held_out)
    result.notes, result.level, result.held_out = list(notes.values()), level, text
    return result


def _with_dates(data: Given, time: Hashable | None) -> Given:
    """Text such as 2024Q1 as dates, since the baselines take the time as a plain feature."""
    if time is None or not isinstance(frame := as_pandas(data), pd.DataFrame) or time not in frame:
        return data
    values = Table.of(frame, None).column(time)
    if kind_of(values) != "category" or (starts := parse_periods(values)) is None:
        return data
    frame = frame.copy(deep=False)
    frame[time] = starts.array
    return cast(Given, frame)


def _check_backtest(
    horizon: int | None, origins: int, time: Hashable | None, data: object, others: list[str]
) -> None:
    """`others` are the options that were given, of those that are for held-out tasks."""
    require_count("origins", origins)
    if horizon is None:
        if origins > 1:
            raise ModelError("origins are those of a backtest, so give horizon too.")
        return
    require_count("horizon", horizon)
    if time is None or callable(data):
        raise ModelError("A backtest needs a table with times. Name their column with time=.")
    if others:
        raise ModelError(
            f"A backtest holds out times and not tasks, so it takes no {listing(others)}."
        )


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


def _collect(results: dict[Hashable, list[Scored]], held_out: int) -> Evaluation:
    frames, seconds = [], defaultdict[Hashable, np.ndarray](lambda: np.zeros(2))
    labels = pd.CategoricalDtype(pd.Index(list(results), tupleize_cols=False))
    for code, (label, parts) in enumerate(results.items()):
        for part in parts:
            if part.shots is not None:
                part.scores.insert(0, "shots", part.shots)
            codes = np.full(len(part.scores), code)
            part.scores.insert(0, "method", pd.Categorical.from_codes(codes, dtype=labels))
            frames.append(part.scores)
            seconds[label, part.shots] += np.array([part.fit_seconds, part.seconds])
    by_row = pd.concat(frames, ignore_index=True)
    result = Evaluation(by_method(by_row, held_out))
    keys = zip(result["method"], result.get("shots", [None] * len(result)))
    result[["fit_seconds", "seconds"]] = [seconds[key] for key in keys]
    result.scores = by_row
    result.horizons = by_horizon(by_row) if "horizon" in by_row else None
    if failed := dict.fromkeys(result.method[~np.isfinite(result.log_loss)]):
        warn(f"The log-loss of {listing(failed)} is not finite on some rows; see the scores.")
    return result
