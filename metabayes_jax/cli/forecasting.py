"""The command `forecast`, which goes from one table to its future."""

from pathlib import Path
from typing import Any

import pandas as pd

import metabayes_jax as mb

from ..data.steps import Step
from ..errors import DataError, ModelError, count, listing, require_level
from . import messages, writing
from .models import Problem, announced_problem, locating_errors, model_file
from .options import Ahead, Dialect, Request, names, numbers
from .reading import read_table
from .sheets import spelled_as

_TESTED_SHARE = 3  # a report's backtest holds out at most one in so many of the times


def forecast(table: Path, request: Request, ahead: Ahead, dialect: Dialect, as_json: bool) -> None:
    if request.time is None:
        raise ModelError("Name the column of times with --time.")
    require_level(ahead.level)
    quantiles = numbers("--quantiles", ahead.quantiles, "0.1,0.99")
    inputs = [table, ahead.future, model_file(request.model)]
    writing.check_outputs([ahead.out, ahead.report], inputs)
    writing.check_table_path(ahead.out)
    with locating_errors(request.model):
        request = request._replace(curves=request.model is None)
        problem = announced_problem(table, request, dialect, labels=names(ahead.total_by))
        problem, future = _past_and_future(problem, ahead.future, dialect)
        options: dict[str, Any] = {"level": ahead.level, "quantiles": quantiles}
        options |= {"target": problem.target, "seed": request.seed}
        posterior = problem.fit(problem.data).adapt(problem.data)
        rows = posterior.forecast(ahead.horizon, future=future, step=_step(ahead.step), **options)
        _note_early_ends(problem, rows)
        found = {"forecast": rows}
        if by := [spelled_as(name, problem.types) for name in names(ahead.total_by)]:
            found["totals"] = posterior.total(_with_labels(problem, rows, by), by=[*by], **options)
        everything = {"level": ahead.level} | found if as_json else None
        writing.write_result(found.get("totals", rows), ahead.out, everything)
        if ahead.report is not None:
            _report(ahead, table.name, problem, posterior, found)


def _step(text: str | None) -> Step | None:
    try:
        return None if text is None else float(text)
    except ValueError:
        return text.lower() if text and text.isalpha() else text  # 3M is not 3m, or three minutes


def _past_and_future(
    problem: Problem, path: Path | None, dialect: Dialect
) -> tuple[Problem, pd.DataFrame | None]:
    """Rows with no target that come after the table's last are its future, as `path` is."""
    data, time, targets = problem.data, problem.options["time"], problem.required().targets
    later = data[time] > data[time][data[targets].notna().any(axis=1)].max()
    past, future = problem._replace(data=data[~later]), data[later].drop(columns=targets)
    if path is not None:
        types = {name: kind for name, kind in problem.types.items() if name not in targets}
        return past, read_table(path, types, dialect, [name for name in types if name != time])
    if later.any():
        messages.say(f"Took the {count(later.sum(), 'row')} with no target as the future.")
    return past, future if later.any() else None


def _note_early_ends(problem: Problem, rows: pd.DataFrame) -> None:
    starts = rows.groupby(problem.task_names, observed=True)[problem.options["time"]].min()
    if early := int((starts < starts.max()).sum()):
        messages.say(
            f"Each task is forecast from its own last row, which for {count(early, 'task')} comes "
            "before the table's last. A total that is not by time then adds up different periods."
        )


def _with_labels(problem: Problem, rows: pd.DataFrame, by: list[str]) -> pd.DataFrame:
    """With each column of `by` that the forecast lacks, as it is in the task's last row."""
    task, lacking = problem.task_names, [name for name in by if name not in rows]
    in_order = problem.data.sort_values(problem.options["time"])
    labels = in_order.groupby(task, observed=True)[lacking].last()
    for name in labels.columns[labels.isna().any()]:
        tasks = listing(labels.index[labels[name].isna()])
        raise DataError(f"--total-by {name!r} is empty in every row of {tasks}. Fill it in.")
    return rows.join(labels, on=task)


def _report(
    ahead: Ahead,
    source: str,
    problem: Problem,
    posterior: mb.Posterior,
    found: dict[str, pd.DataFrame],
) -> None:
    from .report import Examples, write_report  # slow to import

    assert ahead.report is not None
    times = problem.data[problem.options["time"]].nunique()
    horizon = max(min(ahead.horizon, times // _TESTED_SHARE), 1)
    messages.say(f"Testing forecasts of the table's last {count(horizon, 'step')}, for the report.")
    result = problem.evaluate(horizon=horizon, level=ahead.level)
    shown = Examples(posterior, problem.data, found["forecast"])
    write_report(ahead.report, source, problem, result, shown, posterior.prior, forecasts=found)
    messages.say(f"Wrote {ahead.report}.")
