"""Figures of predictions: for some tasks, and for a task that is yet to be seen."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure

from ..api.prior import Posterior, Prior, learned_of
from ..data.encoding import as_timestamps
from ..data.table import Data, Table
from ..errors import DataError, ModelError
from ..model.reading import query_defaults, read_target
from ..model.variables import Variable
from ..predictive.learned import Learned
from .style import COLOURS, GREY, Ids, chosen, entry, finish, layout, short, tidy_ticks

_ID = "id of the task"  # a column of our own
_UNSEEN = "a level that is not in the table"
_CURVE_POINTS, _MOST_TIMES = 48, 2000
_MOST_LINES, _MOST_TASKS, _BINS = 6, 150, 12


class _Variables(NamedTuple):
    """What a figure draws. `varying` are the inputs that may change within a task."""

    learned: Learned
    target: str | None
    x: Hashable | None
    y: Hashable
    varying: list[Hashable]
    binary: bool

    @classmethod
    def of(cls, prior: Prior, x: Hashable, target: str | None, *data: Data | None) -> "_Variables":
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
        inputs = [c for k, cs in schema.sources.items() if k not in program.targets for c in cs]
        time, attributes = schema.roles.time, schema.roles.attributes
        others = (None, *attributes, *query_defaults(schema, True))
        varying = [k for k in dict.fromkeys([time, *inputs]) if k not in others]
        found = cls(learned, target, x, schema.sources[argument][0], varying, "Bernoulli" in family)
        if x is not None:
            return found
        found = found._replace(x=next(iter(varying), None))
        rows = pd.concat([found.frame(table) for table in data if table is not None])
        tasks = rows.groupby(_ID, sort=False, observed=True)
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
        ids = {**dict(named.items()), _ID: table.ids[table.owner]}
        return pd.DataFrame(ids | columns)[table.owner >= 0]

    @property
    def x_variable(self) -> Variable:
        return self.learned.schema.variables.get(self.x, Variable())

    def observed(self, rows: pd.DataFrame) -> np.ndarray:
        return read_target(self.learned.schema, Table.of(rows, self.learned.task), self.y)

    def is_ordered(self, at: pd.Series) -> bool:
        numeric = at.dtype.kind in "iufMm" and at.nunique() > 1
        return numeric and self.x_variable.encoding.kind != "category"

    def is_continuous(self, at: pd.Series) -> bool:
        return self.is_ordered(at) and _is_continuous(self.x_variable, at)


class _Panel(NamedTuple):
    """The rows to predict for one task, and their places along the axis."""

    axes: Axes
    query: pd.DataFrame
    where: pd.Series
    smooth: bool


def band(
    posterior: Posterior,
    data: Data,
    *,
    x: Hashable | None = None,
    given: Data | None = None,
    tasks: Ids = None,
    level: float = 0.9,
    target: str | None = None,
) -> Figure:
    """Return a figure of each task's predictive mean and interval, with the prior's behind.

    Where `x` is a number or a date and no other input varies, the interval is a smooth band.
    Otherwise it is a bar at each row. For a binary target only the mean is drawn.

    Args:
        data: The rows to predict. Their targets, if present, are drawn as rings.
        x: The column along the horizontal axis. By default it is the time, or else the first
            input that varies within a task.
        given: The rows that the posterior was adapted on, drawn as filled points.
        tasks: An id or a list of ids; by default the first six in `data`.
        target: Which one to draw, if the model observes several.

    Raises:
        DataError: A column or a task is not in `data`.
        ModelError: The target is not one number in each row, or there are too many panels.

    Examples:
        >>> mb.plots.band(posterior, later, given=first).savefig("band.png")
    """
    variables = _Variables.of(posterior.prior, x, target, data, given)

    def draw(panel: _Panel) -> None:
        axes, query, where, smooth = panel
        interval: Any = axes.fill_between if smooth else axes.vlines
        for fitted, colour, alpha, name in (
            (posterior.prior, GREY, 0.16, "prior"),
            (posterior, COLOURS[0], 0.3, "adapted"),
        ):
            found = fitted.predict(query, level=level, target=target)
            if not variables.binary:
                style = {"color": colour, "alpha": alpha, "linewidth": 0 if smooth else 5}
                label = f"{name} {100 * level:g}% interval"
                interval(where, found["lower"], found["upper"], label=label, **style)
            if fitted is posterior or variables.binary:
                mark = "-" if smooth else "_"
                axes.plot(where, found["mean"], mark, color=colour, label=f"{name} mean")

    return _by_task(variables, data, given, tasks, draw, share_y=True)


def fan(
    posterior: Posterior,
    data: Data,
    *,
    given: Data | None = None,
    tasks: Ids = None,
    levels: Sequence[float] = (0.5, 0.8, 0.95),
    target: str | None = None,
) -> Figure:
    """Return a figure of each task's predictive median and nested intervals, along time.

    The other arguments are those of `band`. The horizontal axis is chosen as it is there.

    Raises:
        DataError: A column or a task is not in `data`.
        ModelError: The target is not one number in each row, or there are too many panels.

    Examples:
        >>> mb.plots.fan(posterior, later, given=first).savefig("fan.png")
    """
    variables = _Variables.of(posterior.prior, None, target, data, given)
    draw = partial(_draw_fan, posterior, variables, levels, COLOURS[0])
    return _by_task(variables, data, given, tasks, draw, share_y=variables.binary)


def curve(
    prior: Prior,
    data: Data,
    *,
    x: Hashable | None = None,
    level: float = 0.9,
    target: str | None = None,
) -> Figure:
    """Return a figure of the prediction for a task with no rows, over the tasks in `data`.

    Other inputs take the values that are typical near each `x`. The first attribute that has a
    few levels gets a line for each.

    Args:
        x: A column of numbers or dates. The default is that of `band`.

    Raises:
        ModelError: No input holds numbers or dates, or the target is not one number in each row.

    Examples:
        >>> mb.plots.curve(prior, history).savefig("curve.png")
    """
    variables = _Variables.of(prior, x, target, data)
    rows, x, schema = variables.frame(data), variables.x, variables.learned.schema
    if x is None or not variables.is_ordered(rows[x]):
        raise ModelError("curve needs a time or a feature that holds numbers or dates.")
    rows = rows.dropna(subset=x).sort_values(x)
    figure, (axes,) = layout(1, (7.6, 4.4))
    if variables.y in rows and not variables.binary:
        rows["drawn"], ids = variables.observed(rows), rows[_ID].unique()
        some = rows[rows[_ID].isin(ids[:: len(ids) // _MOST_TASKS + 1])]
        mark = "-" if x == prior.time else "."
        for _, own in some.groupby(_ID, sort=False, observed=True):
            faint: Any = {"color": GREY, "alpha": 0.4, "linewidth": 0.5, "markersize": 2}
            axes.plot(_placed(own[x]), own["drawn"], mark, label="tasks", **faint)
    query = _typical(variables, rows)
    panel = _Panel(axes, query, _placed(query[x]), True)
    _draw_fan(prior, variables, [level], "#000000", panel)
    labels = ((name, schema.variables[name].encoding.levels or []) for name in prior.attributes)
    name, levels = next(((k, v) for k, v in labels if 1 < len(v) <= _MOST_LINES), (None, ()))
    for value, colour in zip(levels, COLOURS):
        query[name] = value
        found = prior.predict(query, target=target)["mean" if variables.binary else "median"]
        axes.plot(panel.where, found, color=colour, linewidth=1.6, label=entry(f"{name} {value}"))
    axes.set(xlabel=short(x), ylabel=short(variables.y))
    tidy_ticks(axes, _placed(rows[x]))
    return finish(figure, across=6)


def _typical(variables: _Variables, rows: pd.DataFrame) -> pd.DataFrame:
    """A new task's rows, evenly spaced; for a time series, those of the longest task.

    `rows` are sorted by `x`.
    """
    x, schema = variables.x, variables.learned.schema
    if variables.learned.program.series:
        longest = rows[rows[_ID].isin(rows[_ID].value_counts().index[:1])]
        return longest.drop(columns=variables.y, errors="ignore")
    query = pd.DataFrame({x: _between(variables, rows[x])})
    at, along = (schema.read(Table.of(frame[[x]], None), x) for frame in (query, rows))
    bins = np.minimum(np.searchsorted(along, along) * _BINS // len(along), _BINS - 1)
    for name in {*variables.varying, *schema.roles.attributes} - {x}:
        values = rows[name]
        if schema.variables[name].random:
            query[name] = _UNSEEN
        elif values.dtype.kind not in "iuf" or not _is_continuous(schema.variables[name], values):
            query[name] = values.mode().iloc[0]
        elif name in schema.roles.attributes:
            query[name] = values.groupby(rows[_ID], observed=True).first().median()
        else:
            medians = pd.DataFrame({0: along, 1: values.array}).groupby(bins).median().dropna()
            query[name] = np.interp(at, medians[0], medians[1].astype(float))
    return query


def _draw_fan(
    fitted: Prior | Posterior,
    drawn: _Variables,
    levels: Sequence[float],
    colour: str,
    panel: _Panel,
) -> None:
    if not len(levels):
        raise ModelError("levels is empty. Give at least one, as in levels=(0.5, 0.9).")
    axes, query, where, _ = panel
    order, centre = np.argsort(where.to_numpy()), "mean" if drawn.binary else "median"
    where = where.iloc[order]
    for i, level in enumerate(sorted(levels, reverse=True)):
        found = fitted.predict(query, level=level, target=drawn.target).iloc[order]
        # Opaque, so that the legend shows each interval in the colour that it has.
        shade = 1 - (0.1 + 0.17 * i * min(1, 3 / len(levels))) * (1 - np.array(to_rgb(colour)))
        if not drawn.binary:
            bounds, label = (found["lower"], found["upper"]), f"{100 * level:g}% interval"
            axes.fill_between(where, *bounds, color=shade, linewidth=0, zorder=0.4, label=label)
    axes.plot(where, found[centre], color=colour, linewidth=2, label=centre)


def _by_task(
    variables: _Variables,
    data: Data,
    given: Data | None,
    tasks: Ids,
    draw: Callable[[_Panel], None],
    share_y: bool,
) -> Figure:
    """A panel for each task, with its rows over the predictions that `draw` adds."""
    x, y, later = variables.x, variables.y, variables.frame(data)
    seen = later.iloc[:0] if given is None else variables.frame(given)
    known = pd.Index(later[_ID].dropna().unique(), tupleize_cols=False)
    ids = known[:6] if tasks is None else chosen(tasks, known)
    figure, panels = layout(len(ids), (3.5, 2.8) if len(ids) > 1 else (6.4, 4), share_y=share_y)
    for axes, task in zip(panels, ids):
        own = [frame[frame[_ID].isin([task])] for frame in (seen, later)]
        rows = pd.concat([frame for frame in own if len(frame)], ignore_index=True)
        at = pd.Series(rows.index + 1) if x is None else rows[x]
        at = at if at.dtype.kind in "iufMm" else at.astype(str)
        query, where = rows.drop(columns=y, errors="ignore"), at
        # Further rows would change what a time series predicts at these.
        others = (rows[k].nunique() > 1 for k in variables.varying if k != x)
        alone = x in variables.varying and not (any(others) or variables.learned.program.series)
        if smooth := alone and variables.is_continuous(at):
            where = _between(variables, at)
            query = query.bfill().iloc[[0] * len(where)].reset_index(drop=True)
            query[x] = where
        draw(_Panel(axes, query, _placed(where), smooth))
        at = _placed(at)
        if y in rows:
            observed, first = variables.observed(rows), np.arange(len(rows)) < len(own[0])
            size = 22 if len(rows) < 40 else 6
            for label, part, face in (("other rows", ~first, "white"), ("rows seen", first, "k")):
                if part.any():
                    dots: Any = {"facecolor": face, "edgecolor": "k", "linewidth": 0.8, "zorder": 3}
                    axes.scatter(at[part], observed[part], size, label=label, **dots)
        axes.set(title=short(task), xlabel="row" if x is None else short(x))
        if axes.get_subplotspec().is_first_col():  # type: ignore[union-attr]
            axes.set_ylabel(short(y))
        tidy_ticks(axes, at)
    return finish(figure, across=6)


def _between(variables: _Variables, at: pd.Series) -> pd.Series:
    """Evenly spaced values, or those in `at` where a season needs them all or they are an index."""
    many_times = variables.x == variables.learned.schema.roles.time and at.nunique() > _CURVE_POINTS
    if many_times or not variables.is_continuous(at):
        values = at.drop_duplicates().sort_values()
        return values.iloc[:: len(values) // _MOST_TIMES + 1].reset_index(drop=True)
    spaced: Any = {"M": pd.date_range, "m": pd.timedelta_range}.get(at.dtype.kind, np.linspace)
    return pd.Series(spaced(at.min(), at.max(), _CURVE_POINTS))


def _placed(values: pd.Series) -> pd.Series:
    """Matplotlib has no axis for durations, so they are drawn as days."""
    return values / pd.Timedelta(days=1) if values.dtype.kind == "m" else values


def _is_continuous(variable: Variable, values: pd.Series) -> bool:
    if variable.continuous is not None:
        return variable.continuous
    # A whole-number argument may be an index, unless it has gaps or many values.
    return values.dtype.kind == "f" or values.max() - values.min() >= max(values.nunique(), 8)
