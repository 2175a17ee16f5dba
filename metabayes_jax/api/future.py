"""The rows that `forecast` predicts: each task's next times, with its attributes and features."""

from collections.abc import Hashable

import numpy as np
import pandas as pd

from ..data.calendar import in_type_of
from ..data.encoding import kind_of, require_times
from ..data.frames import as_pandas
from ..data.steps import Step, Steps
from ..data.table import Data, Table
from ..errors import DataError, ModelError, count, listing, require_count
from ..model.protocol import feature_columns, target_columns
from ..model.reading import query_defaults
from ..predictive.learned import Learned

MAX_HORIZON, MAX_ROWS = 10_000, 20_000_000
_SAME_TIME = 0.05  # of a step


def last_rows(learned: Learned, table: Table, earlier: pd.DataFrame | None) -> pd.DataFrame | None:
    """The task, attributes and time of each task's last row that has a target, as they were given.

    A task with no such row has no time. `earlier` is the result for the rows before these.
    """
    schema = learned.schema
    if (time := schema.roles.time) is None:
        return None
    require_times(table, time)
    targets = [name for name in target_columns(schema, learned.program) if name in table]
    known = np.any(
        [np.reshape(pd.notna(table.column(k)), (len(table), -1)).any(1) for k in targets], 0
    )
    order = np.lexsort((schema.read(table, time), known, table.owner))
    owner = table.owner[order]
    rows = order[(owner >= 0) & (owner != np.append(owner[1:], -1))]
    found = learned.labelled(table.ids)[table.owner[rows]].to_frame(index=False)
    for name in (k for k in schema.roles.attributes if k in table and k not in found):
        found[name] = table.raw(name).array[rows]
    found[time] = pd.Series(table.column(time).array[rows]).where(known[rows])
    return found if earlier is None else _later(earlier, found, learned.task_names, time)


def _later(
    old: pd.DataFrame, new: pd.DataFrame, task: list[Hashable], time: Hashable
) -> pd.DataFrame:
    """Each task's later time, with its attributes from whichever has them."""
    if old[time].dtype != new[time].dtype and kind_of(new[time]) == "date":
        old = old.copy()
        old[time] = in_type_of(old[time], new[time])
    tasks = pd.concat([old, new], ignore_index=True).groupby(task, sort=False, observed=True)
    found = tasks.first()
    found[time] = tasks[time].max()
    return found.reset_index()


def future_rows(
    learned: Learned,
    last: pd.DataFrame | None,
    horizon: int,
    future: Data | None,
    step: Step | None,
) -> pd.DataFrame:
    """`last` is as `last_rows` gives it."""
    if (time := learned.schema.roles.time) is None:
        raise ModelError("A forecast needs times. Fit the prior with time=.")
    if last is None:
        raise DataError("This posterior's file does not say where its tasks end. Adapt it again.")
    _require_size(horizon, len(last))
    times = last[time].fillna(last[time].max())
    if (steps := learned.steps if step is None else Steps.given(step, times)) is None:
        raise DataError(
            f"The step between the times in {time!r} is not known: they were irregular in "
            "training, or the prior is from an older file. Give step= (--step on the command line)."
        )
    rows = last.loc[last.index.repeat(horizon)].reset_index(drop=True)
    rows[time] = steps.following(times, horizon)
    first, second = times[:1], steps._replace(cycle=1).following(times[:1], 1)
    tolerance = _SAME_TIME * (_read(learned, second) - _read(learned, first)).item()
    return _with_features(learned, rows, None if future is None else as_pandas(future), tolerance)


def _require_size(horizon: int, tasks: int) -> None:
    require_count("horizon", horizon)
    if horizon > MAX_HORIZON:
        raise DataError(f"The horizon is {horizon:,} steps; the limit is {MAX_HORIZON:,}.")
    if horizon * tasks > MAX_ROWS:
        raise DataError(
            f"A horizon of {horizon:,} for {count(tasks, 'task')} is {horizon * tasks:,} rows; the "
            f"limit is {MAX_ROWS:,}. Forecast fewer tasks at a time."
        )


def _with_features(
    learned: Learned, rows: pd.DataFrame, future: object, tolerance: float
) -> pd.DataFrame:
    """With the other columns of `future`, whose rows are for all tasks unless they name some."""
    schema, time = learned.schema, learned.schema.roles.time
    inputs = feature_columns(schema, learned.program)
    optional = {*rows, *query_defaults(schema, False)}
    needed = [name for name in dict.fromkeys(inputs) if name not in optional]
    if future is not None and not isinstance(future, pd.DataFrame):
        raise DataError(f"future must be a data frame, not a {type(future).__name__}.")
    if absent := [name for name in needed if future is None or name not in future]:
        raise DataError(
            f"The model needs {listing(absent)} at the times to forecast. Give future= (--future "
            f"on the command line): a table with {time!r}, those columns, and the task's if they "
            "differ by task."
        )
    if future is None:
        return rows
    keys = [name for name in rows if name in future and name != time]
    others = [name for name in future if name not in rows]
    asked, offered = _time_codes(learned, rows, future, tolerance)
    left = rows[keys].astype(object).set_axis(range(len(keys)), axis=1).assign(time=asked)
    right = future[keys].astype(object).set_axis(range(len(keys)), axis=1).assign(time=offered)
    right = right.assign(row=np.arange(len(right)))[offered >= 0]
    used = [name for name in dict.fromkeys(inputs) if name in others]
    values = future[used].iloc[right["row"]].set_axis(right.index).add_prefix("value ")
    right = right[~pd.concat([right[[*left]], values], axis=1).duplicated().to_numpy()]
    if (twice := right.duplicated([*left]).to_numpy()).any():
        raise DataError(
            f"future has rows at one {time!r} that disagree, such as row "
            f"{future.index[right['row'].iloc[twice.argmax()]]}. If they are of different tasks, "
            f"add {listing(learned.task_names)}."
        )
    matched = left.merge(right, "left", [*left])["row"].fillna(-1).to_numpy(int)
    added = future[others].reset_index(drop=True).reindex(matched)
    rows = pd.concat([rows, added.set_axis(rows.index)], axis=1)
    if (missing := rows[needed].isna()).any(axis=None):
        row = rows.loc[missing[name := missing.any().idxmax()].idxmax()]
        raise DataError(
            f"future has no {name!r} for {count(missing[name].sum(), 'row')} of the forecast, "
            f"first at {row[time]} in task {', '.join(str(row[k]) for k in learned.task_names)}."
        )
    return rows


def _time_codes(
    learned: Learned, rows: pd.DataFrame, future: pd.DataFrame, tolerance: float
) -> list[np.ndarray]:
    """Each row's place among the times that are forecast, or -1; for both frames."""
    time = learned.schema.roles.time
    if time not in future:
        raise DataError(f"future needs the column {time!r}, to say which time each row is for.")
    values = [_read(learned, x[time]) for x in (rows, future)]
    times = pd.Index(np.unique(values[0]))
    return [times.get_indexer(x, "nearest", tolerance=tolerance) for x in values]


def _read(learned: Learned, times: pd.Series) -> np.ndarray:
    """As numbers, on which the dates of one period are equal."""
    name = learned.schema.roles.time
    return learned.schema.read(Table.of(times.to_frame(name), None), name).astype(float)
