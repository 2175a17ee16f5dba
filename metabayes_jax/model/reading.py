"""Reading a table through a schema, as the rows and tasks that its program takes."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from ..data.attributes import design_matrix
from ..data.encoding import Encoding
from ..data.table import Table, by_row
from ..data.tasks import Ragged, Rows
from ..errors import DataError, NoRowsError, count, listing, warn
from ..kernels.axes import AnyArray
from .program import Program
from .protocol import Raw, Schema, feature_columns, target_columns


def read_rows(
    schema: Schema, program: Program, table: Table, defaults: Mapping[Hashable, float] | None = None
) -> tuple[Rows, np.ndarray]:
    """Encode every row, in the table's order, and say which have all their features."""
    raw: Raw = {}
    seen: dict[str, np.ndarray] = {}
    complete = np.ones(len(table), bool)
    for argument, names in schema.sources.items():
        present = complete
        if argument in program.targets:
            present = seen[argument] = np.ones(len(table), bool)
        for name in names:
            if argument in seen and name not in table:
                trailing = program.model.arguments[argument].shape if len(names) == 1 else ()
                values = np.full((len(table), *trailing), np.nan)
            elif defaults and name in defaults:
                values = schema.read(table, name) if name in table else np.full(len(table), np.nan)
                values = np.nan_to_num(values, nan=defaults[name])
            else:
                values = schema.read(table, name)
            if values.dtype.kind == "f" and (gaps := np.isnan(values)).any():
                present &= ~by_row(gaps)
                # Any real value will do, since the row is masked or dropped.
                values = np.where(gaps, 0 if gaps.all() else values[~gaps][0], values)
            raw[name] = values
    if program.series and not (usable := complete & (table.owner >= 0)).all():
        features = feature_columns(schema, program)
        raise DataError(
            f"{count((~usable).sum(), 'row')} cannot be left out, as later rows may depend on "
            f"them, but they have {cause(schema, table, features, table.owner.min() < 0)}, first "
            f"{table.where(np.argmin(usable))}. Fill them in: no dose, say, is a dose of 0."
        )
    seen = seen or dict.fromkeys(program.model.observed, complete)
    rows = Rows(schema.encode(raw), seen).masked(complete)
    for argument, (bad, allowed) in schema.outside(program, rows).items():
        if (bad := bad & rows.seen[argument]).any():
            row, name = np.argmax(bad), schema.sources[argument][0]
            raise DataError(
                f"Column {name!r} is {raw[name][row]} in {table.where(row)}, outside the "
                f"support of the likelihood: {allowed}. Fix the {count(bad.sum(), 'row')} "
                "like it, or choose another model."
            )
    return rows, complete


def read_tasks(schema: Schema, program: Program, table: Table) -> Ragged:
    """The usable rows, grouped by task. The rest are counted in a warning."""
    wanted = [schema.sources[argument][0] for argument in program.targets]
    if wanted and not any(name in table for name in wanted):
        table.column(wanted[0])
    rows, _ = read_rows(schema, program, table)
    owner, keep = table.owner, (rows.real | bool(program.series)) & (table.owner >= 0)
    if not keep.all():
        names = dict.fromkeys(name for names in schema.sources.values() for name in names)
        why = cause(schema, table, names, owner.min() < 0)
        if not keep.any():
            raise NoRowsError(f"No rows are left: every row has {why}.")
        first = table.where(np.argmin(keep))
        warn(f"Dropped {count((~keep).sum(), 'row')} with {why}, first {first}.")
        rows, owner = rows.at(keep), owner[keep]
    tasks = Ragged.group(rows, owner, table.ids).as_series(program.series)
    _require_distinct(schema, tasks)
    return replace(tasks, attributes=_task_attributes(schema, table))


def _task_attributes(schema: Schema, table: Table) -> np.ndarray | None:
    """Those of each task, as `read` gives them."""
    if not (names := schema.roles.attributes):
        return None
    values = np.column_stack([schema.read(table, name) for name in names])
    by_task = np.full((len(table.ids) + 1, len(names)), np.nan)
    by_task[table.owner] = values
    return by_task[:-1]


def cause(schema: Schema, table: Table, names: Iterable[Hashable], no_task: bool = False) -> str:
    """Why some rows cannot be used, as a phrase."""
    incomplete = [name for name in names if name in table and np.any(pd.isna(table.column(name)))]
    places = [listing(incomplete)] * bool(incomplete) + ["the task column"] * bool(no_task)
    missing = [f"missing values in {' and '.join(places)}"] * bool(places)
    return " or ".join(missing + unseen_levels(schema, table)) or "missing values"


def unseen_levels(schema: Schema, table: Table) -> list[str]:
    """A phrase for each feature that has categories which training did not."""
    fixed = [v.encoding for v in schema.variables.values() if v.feature and not v.random]
    return [phrase for encoding in fixed if (phrase := encoding.unseen(table))]


def read_target(schema: Schema, table: Table, name: Hashable) -> np.ndarray:
    """In the units of its predictions."""
    values, scores = schema.read(table, name), schema.units.scores
    return values if scores is None else np.interp(values, np.arange(len(scores)), scores)


def query_defaults(schema: Schema, noise: bool) -> dict[Hashable, float]:
    """What `Schema.read` would give for the columns that a query need not have."""
    variables = schema.variables.items()
    found = {name: v.default if noise else v.default_without_noise for name, v in variables}
    return {name: value for name, value in found.items() if value is not None}


def numeric_features(schema: Schema, program: Program) -> list[Hashable]:
    """The features whose values are quantities."""
    targets = target_columns(schema, program)
    features = {k: v for k, v in schema.variables.items() if v.feature and k not in targets}
    return [name for name, v in features.items() if v.encoding.levels is None]


def attribute_design(
    schema: Schema, values: AnyArray | None
) -> tuple[np.ndarray, tuple[int, ...]] | None:
    """If `Ragged.attributes` move the prior, their design matrix and their numbers of levels."""
    if not (encodings := _prior_attributes(schema)) or values is None:
        return None
    return design_matrix(encodings, values), tuple(len(e.levels or ()) for e in encodings)


def attribute_terms(schema: Schema) -> list[tuple[str, float]]:
    """The name and unit of each column of that design which has a learned effect."""
    terms = []
    for e in _prior_attributes(schema):
        levels = [(f"{e.name}[{level}]", 1.0) for level in e.levels or ()]
        terms += levels or [(str(e.name), e.scale)]
    return terms


def _prior_attributes(schema: Schema) -> list[Encoding]:
    variables = [schema.variables[name] for name in schema.roles.attributes]
    return [v.encoding for v in variables if v.moves_prior]


def _require_distinct(schema: Schema, tasks: Ragged) -> None:
    if (time := schema.roles.time) is None or not schema.variables[time].distinct:
        return
    rows = pd.DataFrame({"task": tasks.owner, "time": tasks.rows.columns["time"]})
    if (tied := rows.duplicated()).any():
        raise DataError(
            f"Column {time!r} has a time twice in task "
            f"{tasks.ids[tasks.owner[tied.argmax()]]}, which nugget=False cannot fit."
        )
