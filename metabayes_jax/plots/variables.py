"""The columns that a figure draws, and the rows at which it predicts."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from ..api.prior import Prior, learned_of
from ..data.calendar import as_timestamps
from ..data.table import Data, Table
from ..errors import DataError, ModelError
from ..model.protocol import feature_columns
from ..model.reading import query_defaults, read_target
from ..model.variables import Variable
from ..predictive.learned import Learned

ID, _DRAWN = "id of the task", "target as it is drawn"  # columns of our own
_UNSEEN = "a level that is not in the table"
_CURVE_POINTS, _MOST_TIMES = 48, 2000
_MOST_TASKS, _BINS = 150, 12


class Variables(NamedTuple):
    """What a figure draws. `varying` are the inputs that may change within a task."""

    learned: Learned
    target: str | None
    x: Hashable | None
    y: Hashable
    varying: list[Hashable]
    binary: bool

    @classmethod
    def of(cls, prior: Prior, x: Hashable, target: str | None, *data: Data | None) -> "Variables":
        """By default `x` is the first input that varies within a task of `data`, if one does."""
        learned = learned_of(prior)
        schema, program = learned.schema, learned.program
        argument = learned.target_argument(target)
        if argument not in program.targets:
            raise ModelError(f"This figure draws an observed target, and {target!r} is not one.")
        family = program.analysis.families[argument].__name__
        unordered = "Categorical" in family and schema.units.scores is None
        if unordered or program.model.arguments[argument].shape:
            raise ModelError("This figure draws a target that is one number in each row.")
        inputs = feature_columns(schema, program)
        time, attributes = schema.roles.time, schema.roles.attributes
        others = (None, *attributes, *query_defaults(schema, True))
        varying = [k for k in dict.fromkeys([time, *inputs]) if k not in others]
        found = cls(learned, target, x, schema.sources[argument][0], varying, "Bernoulli" in family)
        if x is not None:
            return found
        found = found._replace(x=next(iter(varying), None))
        rows = pd.concat([found.frame(table) for table in data if table is not None])
        tasks = rows.groupby(ID, sort=False, observed=True)
        moving = (name for name in varying if tasks[name].nunique().max() > 1)
        return found._replace(x=next(moving, found.x))

    def frame(self, data: Data) -> pd.DataFrame:
        table = Table.of(data, self.learned.task)
        optional = [k for k in (*self.learned.schema.roles.attributes, self.y) if k in table]
        names = [name for name in (*self.varying, self.x) if name is not None] + optional
        if wide := [name for name in names if table.column(name).ndim > 1]:
            raise DataError(f"A figure needs one value in each row of {wide[0]!r}.")
        columns = {name: table.column(name).array for name in names}
        if self.x_variable.encoding.kind == "date":
            columns[self.x] = as_timestamps(table.column(self.x)).array
        named = self.learned.labelled(table.ids)[table.owner].to_frame(index=False)
        ids = {**dict(named.items()), ID: table.ids[table.owner]}
        return pd.DataFrame(ids | columns)[table.owner >= 0]

    @property
    def x_variable(self) -> Variable:
        return self.learned.schema.variables.get(self.x, Variable())

    def observed(self, rows: pd.DataFrame) -> np.ndarray:
        return read_target(self.learned.schema, Table.of(rows, self.learned.task), self.y)

    def along_x(self, data: Data, plot: str) -> pd.DataFrame:
        """The rows that have an `x`, in its order."""
        rows = self.frame(data)
        if absent := [name for name in self.learned.schema.roles.attributes if name not in rows]:
            raise DataError(f"{plot} needs the attribute {absent[0]!r}, which the table lacks.")
        if self.x is None or not self.is_ordered(rows[self.x]):
            raise ModelError(f"{plot} needs a time or a feature that holds numbers or dates.")
        return rows.dropna(subset=self.x).sort_values(self.x)

    def is_ordered(self, at: pd.Series) -> bool:
        numeric = at.dtype.kind in "iufMm" and at.nunique() > 1
        return numeric and self.x_variable.encoding.kind != "category"

    def is_continuous(self, at: pd.Series) -> bool:
        return self.is_ordered(at) and _is_continuous(self.x_variable, at)


def typical_rows(variables: Variables, rows: pd.DataFrame) -> pd.DataFrame:
    """A new task's rows, evenly spaced; for a time series, those of the longest task.

    `rows` are sorted by `x`.
    """
    x, schema = variables.x, variables.learned.schema
    if variables.learned.program.series:
        longest = rows[rows[ID].isin(rows[ID].value_counts().index[:1])]
        return longest.drop(columns=variables.y, errors="ignore")
    query = pd.DataFrame({x: evenly_spaced(variables, rows[x])})
    at, along = (schema.read(Table.of(frame[[x]], None), x) for frame in (query, rows))
    bins = np.minimum(np.searchsorted(along, along) * _BINS // len(along), _BINS - 1)
    for name in {*variables.varying, *schema.roles.attributes} - {x}:
        values = rows[name]
        if schema.variables[name].random:
            query[name] = values.max() + 1 if values.dtype.kind in "iuf" else _UNSEEN
        elif values.dtype.kind not in "iuf" or not _is_continuous(schema.variables[name], values):
            query[name] = values.mode().iloc[0]
        elif name in schema.roles.attributes:
            query[name] = values.groupby(rows[ID], observed=True).first().median()
        else:
            medians = pd.DataFrame({0: along, 1: values.array}).groupby(bins).median().dropna()
            query[name] = np.interp(at, medians[0], medians[1].astype(float))
    return query


def evenly_spaced(variables: Variables, at: pd.Series) -> pd.Series:
    """Evenly spaced values, or those in `at` where a season needs them all or they are an index."""
    many_times = variables.x == variables.learned.schema.roles.time and at.nunique() > _CURVE_POINTS
    if many_times or not variables.is_continuous(at):
        values = at.drop_duplicates().sort_values()
        return values.iloc[:: len(values) // _MOST_TIMES + 1].reset_index(drop=True)
    if months := variables.x_variable.encoding.months:  # all dates in a period have one prediction
        return pd.Series(pd.date_range(at.min(), at.max(), freq=pd.DateOffset(months=months)))
    spaced: Any = {"M": pd.date_range, "m": pd.timedelta_range}.get(at.dtype.kind, np.linspace)
    return pd.Series(spaced(at.min(), at.max(), _CURVE_POINTS))


def placed(values: pd.Series) -> pd.Series:
    """Durations as days, for Matplotlib has no axis of them; and dates on their local clock."""
    if isinstance(values.dtype, pd.DatetimeTZDtype):
        return values.dt.tz_localize(None)
    return values / pd.Timedelta(days=1) if values.dtype.kind == "m" else values


def _is_continuous(variable: Variable, values: pd.Series) -> bool:
    if variable.continuous is not None:
        return variable.continuous
    # A whole-number argument may be an index, unless it has gaps or many values.
    return values.dtype.kind == "f" or values.max() - values.min() >= max(values.nunique(), 8)


def draw_tasks(
    axes: Axes, variables: Variables, rows: pd.DataFrame, colour: str, label: str | None
) -> None:
    """The targets of some of the tasks, faintly. `rows` are sorted by `x`."""
    rows, ids = rows.assign(**{_DRAWN: variables.observed(rows)}), rows[ID].unique()
    some = rows[rows[ID].isin(ids[:: len(ids) // _MOST_TASKS + 1])]
    mark = "-" if variables.x == variables.learned.schema.roles.time else "."
    for _, own in some.groupby(ID, sort=False, observed=True):
        faint: Any = {"color": colour, "alpha": 0.4, "linewidth": 0.5, "markersize": 2}
        axes.plot(placed(own[variables.x]), own[_DRAWN], mark, label=label, **faint)
