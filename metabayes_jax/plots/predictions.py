"""Figures of predictions: for some tasks, and for a task that is yet to be seen."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure

from ..api.posterior import Posterior
from ..api.prior import Prior
from ..data.table import Data
from ..errors import ModelError
from .style import COLOURS, GREY, Ids, chosen, entry, finish, layout, short, tidy_ticks
from .variables import ID, Variables, draw_tasks, evenly_spaced, placed, typical_rows

_MOST_LINES = 6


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
    variables = Variables.of(posterior.prior, x, target, data, given)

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
    levels: float | Sequence[float] = (0.5, 0.8, 0.95),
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
    variables = Variables.of(posterior.prior, None, target, data, given)
    draw = partial(_draw_fan, posterior, variables, np.ravel(levels).tolist(), COLOURS[0])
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
    variables = Variables.of(prior, x, target, data)
    rows, x, schema = variables.along_x(data, "curve"), variables.x, variables.learned.schema
    figure, (axes,) = layout(1, (7.6, 4.4))
    if variables.y in rows and not variables.binary:
        draw_tasks(axes, variables, rows, GREY, "tasks")
    query = typical_rows(variables, rows)
    panel = _Panel(axes, query, placed(query[x]), True)
    _draw_fan(prior, variables, [level], "#000000", panel)
    labels = ((name, schema.variables[name].encoding.levels or []) for name in prior.attributes)
    name, levels = next(((k, v) for k, v in labels if 1 < len(v) <= _MOST_LINES), (None, ()))
    for value, colour in zip(levels, COLOURS):
        query[name] = value
        found = prior.predict(query, target=target)["mean" if variables.binary else "median"]
        axes.plot(panel.where, found, color=colour, linewidth=1.6, label=entry(f"{name} {value}"))
    axes.set(xlabel=short(x), ylabel=short(variables.y))
    tidy_ticks(axes, placed(rows[x]))
    return finish(figure, across=6)


def _draw_fan(
    fitted: Prior | Posterior,
    drawn: Variables,
    levels: Sequence[float],
    colour: str,
    panel: _Panel,
) -> None:
    if not len(levels):
        raise ModelError("levels is empty. Give at least one, as in levels=(0.5, 0.9).")
    axes, query, where, _ = panel
    # Matplotlib places labels in the order in which it meets them.
    places = where if where.dtype.kind in "iufMm" else pd.factorize(where)[0]
    order, centre = np.argsort(np.asarray(places)), "mean" if drawn.binary else "median"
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
    variables: Variables,
    data: Data,
    given: Data | None,
    tasks: Ids,
    draw: Callable[[_Panel], None],
    share_y: bool,
) -> Figure:
    """A panel for each task, with its rows over the predictions that `draw` adds."""
    x, y, later = variables.x, variables.y, variables.frame(data)
    seen = later.iloc[:0] if given is None else variables.frame(given)
    known = pd.Index(later[ID].dropna().unique(), tupleize_cols=False)
    ids = known[:6] if tasks is None else chosen(tasks, known)
    figure, panels = layout(len(ids), (3.5, 2.8) if len(ids) > 1 else (6.4, 4), share_y=share_y)
    for axes, task in zip(panels, ids):
        own = [frame[frame[ID].isin([task])] for frame in (seen, later)]
        rows = pd.concat([frame for frame in own if len(frame)], ignore_index=True)
        at = pd.Series(rows.index + 1) if x is None else rows[x]
        at = at if at.dtype.kind in "iufMm" else at.astype(str)
        query, where = rows.drop(columns=[y, ID], errors="ignore"), at
        # Further rows would change what a time series predicts at these.
        others = (rows[k].nunique() > 1 for k in variables.varying if k != x)
        alone = x in variables.varying and not (any(others) or variables.learned.program.series)
        if smooth := alone and variables.is_continuous(at):
            where = evenly_spaced(variables, at)
            query = query.bfill().iloc[[0] * len(where)].reset_index(drop=True)
            query[x] = where
        draw(_Panel(axes, query, placed(where), smooth))
        at = placed(at)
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
