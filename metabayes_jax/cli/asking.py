"""The commands that ask a saved prior about some rows: `predict`, `compare` and `suggest`."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

import metabayes_jax as mb

from ..api.prior import learned_of
from ..errors import DataError, ModelError, count, require_level, warn
from . import messages, writing
from .models import load_model, locating_errors, model_file, roles_of
from .options import Dialect
from .reading import Role, read_table, warn_of_lookalikes
from .sheets import canonical


class Files(NamedTuple):
    """What a command reads, and where its result goes."""

    prior: Path
    query: Path
    given: Path | None
    model: str | None
    dialect: Dialect
    out: Path | None
    as_json: bool


class _Asked(NamedTuple):
    """`rows` are the query's as read, and `query` the same with a task column if it lacked one."""

    belief: Any
    rows: pd.DataFrame
    query: pd.DataFrame


def predict(files: Files, above: str | None, **settings: Any) -> None:
    require_level(settings["level"])
    with _loaded(files) as belief:
        threshold, column = _threshold(belief, above)
        asked = _read(belief, files, column)
        threshold = _spelled(threshold, asked.rows) if column else threshold
        found = asked.belief.predict(asked.query, above=threshold, **settings)
    _write(files, beside(asked.rows, found), {"level": settings["level"]}, "predictions")


def compare(files: Files, by: list[str], **settings: Any) -> None:
    require_level(settings["level"])
    with _loaded(files) as belief:
        asked = _read(belief, files, dict.fromkeys(by, Role("category")))
        within = [_spelled(name, asked.rows) for name in by] or None
        found = asked.belief.compare(asked.query, by=within, **settings)
    facts = {"level": settings["level"], "best": settings["best"]}
    _write(files, beside(asked.rows, found, "mean"), facts, "comparison")


def suggest(files: Files, **settings: Any) -> None:
    with _loaded(files) as belief:
        asked = _read(belief, files, {})
        found = asked.belief.suggest(asked.query, **settings)
    added = asked.query.columns.difference(asked.rows.columns)
    _write(files, found.drop(columns=added), {"goal": settings["goal"]}, "suggestions")


def beside(rows: pd.DataFrame, found: pd.DataFrame, first: str = "n_rows") -> pd.DataFrame:
    """The query's columns, then the results."""
    found = found.loc[:, first:]
    rows = rows.rename(columns=lambda name: f"{name}_input" if name in found else name)
    return pd.concat([rows, found], axis=1)


def adapted(belief: Any, known: pd.DataFrame) -> Any:
    return belief.update(known) if isinstance(belief, mb.Posterior) else belief.adapt(known)


def read_given(belief: Any, path: Path, dialect: Dialect, lacking: list[Any]) -> pd.DataFrame:
    """A table of tasks' known rows, which need not have the columns `lacking`."""
    roles, targets = _roles(belief)
    held = learned_of(belief).schema.roles.attributes * isinstance(belief, mb.Posterior)
    return read_table(path, roles, dialect, [*targets * (len(targets) > 1), *lacking, *held])


@contextmanager
def _loaded(files: Files) -> Iterator[Any]:
    inputs = [files.prior, files.query, files.given, model_file(files.model)]
    writing.check_outputs([files.out], inputs)
    writing.check_table_path(files.out)
    with locating_errors(files.model):
        yield mb.load(files.prior, model=load_model(files.model) if files.model else None)


def _roles(belief: Any) -> tuple[dict[Any, Role], list[Any]]:
    roles, targets = roles_of(learned := learned_of(belief))
    ids = belief.tasks.to_frame() if isinstance(belief, mb.Posterior) else {}
    return {k: Role("task", list(ids.get(k, ()))) for k in learned.task_names} | roles, targets


def _read(belief: Any, files: Files, further: dict[str, Role]) -> _Asked:
    """The query, with the `further` columns; and the belief after any given rows."""
    learned, fresh = learned_of(belief), not isinstance(belief, mb.Posterior)
    (roles, targets), names = _roles(belief), learned.task_names
    roles |= {
        name: role for name, role in further.items() if canonical(name) not in map(canonical, roles)
    }
    held = learned.schema.roles.attributes * (not fresh or files.given is not None)
    optional = [*targets, *held, *names * fresh, *learned.schema.defaults(False)]
    optional = [name for name in optional if canonical(name) not in map(canonical, further)]
    query = rows = read_table(files.query, roles, files.dialect, optional)
    writing.check_table_path(files.out, len(rows))
    if files.given is not None:
        known = read_given(belief, files.given, files.dialect, [k for k in names if k not in rows])
        for name in names:
            known, query = _same_tasks(known, query, name, files.query)
        belief = adapted(belief, known)
    elif fresh:
        messages.say("With no --given rows, these are predictions for a task not yet seen.")
    return _Asked(belief, rows, query)


def _threshold(belief: Any, text: str | None) -> tuple[Any, dict[str, Role]]:
    """`--above` as the label of a class, a number or a column; and the role of that column."""
    if text is None:
        return None, {}
    if labels := [
        x for x in learned_of(belief).schema.classes() or () if canonical(x) == canonical(text)
    ]:
        return labels[0], {}
    try:
        return float(text), {}
    except ValueError:
        if re.fullmatch(r"[-+]?\d*(,\d+)+", text):
            raise ModelError(f"Write --above with a decimal point and no comma: {text}.") from None
        return text, {text: Role("number")}


def _spelled(name: str, rows: pd.DataFrame) -> Any:
    return next(column for column in rows if canonical(column) == canonical(name))


def _same_tasks(
    known: pd.DataFrame, rows: pd.DataFrame, task: Any, query: Path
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


def _write(files: Files, result: pd.DataFrame, facts: dict[str, Any], name: str) -> None:
    if files.out is not None:
        writing.write_table(result, files.out)
        messages.say(f"Wrote {count(len(result), 'row')} to {files.out}.")
    if files.as_json:
        writing.print_json(facts | {name: result})
    elif files.out is None:
        sys.stdout.write(writing.as_csv(result))
