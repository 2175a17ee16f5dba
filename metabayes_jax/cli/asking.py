"""The commands that ask a saved prior about some rows: `predict`, `compare` and `suggest`."""

import re
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, TypeAlias

import pandas as pd

import metabayes_jax as mb

from ..api.answers import with_results
from ..api.posterior import Posterior
from ..api.prior import Prior, learned_of
from ..errors import DataError, ModelError, require_level, warn
from ..model.reading import query_defaults
from . import messages, writing
from .models import column_types, load_model, locating_errors, model_file
from .options import Dialect, Question
from .reading import ColumnType, read_table, warn_of_lookalikes
from .sheets import Batch, canonical, spelled_as

Fitted: TypeAlias = Prior | Posterior


class Inputs(NamedTuple):
    """`given` is the question's, or a batch of it."""

    prior: Path
    query: Path | Batch
    given: Path | Batch | None
    question: Question
    dialect: Dialect


def predict(
    inputs: Inputs, level: float, quantiles: list[float], above: str | None, expected: bool
) -> None:
    require_level(level)
    with loaded(inputs) as fitted:
        rows, found = predictions(fitted, inputs, level, quantiles, above, expected)
    _write(inputs.question, with_results(rows, found), {"level": level}, "predictions")


def predictions(
    fitted: Fitted,
    inputs: Inputs,
    level: float,
    quantiles: list[float],
    above: str | None,
    expected: bool,
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The query as read, and the result."""
    threshold, column = _threshold(fitted, above)
    fitted, rows, query = _read(fitted, inputs, column)
    return rows, fitted.predict(
        query,
        level=level,
        quantiles=quantiles,
        above=spelled_as(str(threshold), rows) if column else threshold,
        noise=not expected,
        target=inputs.question.target,
        seed=inputs.question.seed,
    )


def compare(inputs: Inputs, by: list[str], best: str, level: float) -> None:
    require_level(level)
    question = inputs.question
    with loaded(inputs) as fitted:
        fitted, rows, query = _read(fitted, inputs, dict.fromkeys(by, ColumnType("category")))
        within = [spelled_as(name, rows) for name in by] or None
        found = fitted.compare(
            query, by=within, best=best, level=level, target=question.target, seed=question.seed
        )
    facts = {"level": level, "best": best}
    _write(question, with_results(rows, found, "mean"), facts, "comparison")


def suggest(inputs: Inputs, n: int, goal: str) -> None:
    question = inputs.question
    with loaded(inputs) as fitted:
        fitted, rows, query = _read(fitted, inputs, {})
        found = fitted.suggest(query, n=n, goal=goal, target=question.target, seed=question.seed)
    added = query.columns.difference(rows.columns)
    _write(question, found.drop(columns=added), {"goal": goal}, "suggestions")


def adapted(fitted: Fitted, known: pd.DataFrame) -> Posterior:
    return fitted.update(known) if isinstance(fitted, mb.Posterior) else fitted.adapt(known)


def read_given(
    fitted: Fitted, path: Path | Batch, dialect: Dialect, lacking: list[Hashable]
) -> pd.DataFrame:
    """A table of tasks' known rows, which need not have the columns `lacking`."""
    types, targets = _types(fitted)
    held = learned_of(fitted).schema.roles.attributes * isinstance(fitted, mb.Posterior)
    return read_table(path, types, dialect, [*targets * (len(targets) > 1), *lacking, *held])


@contextmanager
def loaded(inputs: Inputs) -> Iterator[Fitted]:
    given, out, model, *_ = inputs.question
    writing.check_outputs([out], [inputs.prior, Path(str(inputs.query)), given, model_file(model)])
    writing.check_table_path(out)
    with locating_errors(model):
        fitted = load(inputs.prior, model)
        if given is None and not isinstance(fitted, mb.Posterior):
            messages.say("With no --given rows, these are predictions for a task not yet seen.")
        yield fitted


def load(file: Path, model: str | None) -> Fitted:
    return mb.load(file, model=load_model(model) if model else None)


def _types(fitted: Fitted) -> tuple[dict[Hashable, ColumnType], list[Hashable]]:
    types, targets = column_types(learned := learned_of(fitted))
    ids = fitted.tasks.to_frame() if isinstance(fitted, mb.Posterior) else {}
    tasks = {name: ColumnType("task", list(ids.get(name, ()))) for name in learned.task_names}
    return tasks | types, targets


def _read(
    fitted: Fitted, inputs: Inputs, further: dict[str, ColumnType]
) -> tuple[Fitted, pd.DataFrame, pd.DataFrame]:
    """`fitted` after any given rows, the query as read, and the query with a task column."""
    given, dialect = inputs.given, inputs.dialect
    learned, fresh = learned_of(fitted), not isinstance(fitted, mb.Posterior)
    (types, targets), names = _types(fitted), learned.task_names
    needed = {spelled_as(name, types): kind for name, kind in further.items()}
    types |= {name: kind for name, kind in needed.items() if name not in types}
    held = learned.schema.roles.attributes * (not fresh or given is not None)
    optional = [*targets, *held, *names * fresh, *query_defaults(learned.schema, False)]
    optional = [name for name in optional if name not in needed]
    query = rows = read_table(inputs.query, types, dialect, optional)
    writing.check_table_path(inputs.question.out, len(rows))
    if given is not None:
        known = read_given(fitted, given, dialect, [k for k in names if k not in rows])
        for name in names:
            known, query = _same_tasks(known, query, name, inputs.query)
        fitted = adapted(fitted, known)
    return fitted, rows, query


def _threshold(fitted: Fitted, text: str | None) -> tuple[Hashable, dict[str, ColumnType]]:
    """`--above` as the label of a class, a number or a column; and the type of that column."""
    if text is None:
        return None, {}
    classes = learned_of(fitted).schema.units.classes or ()
    if labels := [label for label in classes if canonical(label) == canonical(text)]:
        return labels[0], {}
    try:
        return float(text), {}
    except ValueError:
        if re.fullmatch(r"[-+]?\d*(,\d+)+", text):
            raise ModelError(f"Write --above with a decimal point and no comma: {text}.") from None
        return text, {text: ColumnType("number")}


def _same_tasks(
    known: pd.DataFrame, rows: pd.DataFrame, task: Hashable, query: Path | Batch
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Both tables with a task column, which may be left out for a single new task."""
    if task in rows:
        warn_of_lookalikes(task, [*known[task].dropna().unique(), *rows[task].dropna().unique()])
        return known, rows
    if task not in known:
        warn(f"Neither table has a column {task!r}, so all their rows are taken as one task.")
        known = known.copy()
        known[task] = "new"
    if len(ids := known[task].dropna().unique()) != 1:
        raise DataError(f"{query} has no column {task!r} to say which task each row is for.")
    rows = rows.copy()
    rows[task] = ids[0]
    return known, rows


def _write(
    question: Question, result: pd.DataFrame, facts: Mapping[str, object], name: str
) -> None:
    writing.write_result(
        result, question.out, {**facts, name: result} if question.as_json else None
    )
