"""Figures of evaluations, predictions and priors.

Each function returns a Matplotlib `Figure` that pyplot does not know of: keep it with `savefig`,
or leave it as a notebook cell's last value.
"""

import io
import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure
from matplotlib.text import Text
from matplotlib.ticker import LogFormatter, MaxNLocator, PercentFormatter

from ..api.prior import Posterior, learned_of
from ..data.table import Table
from ..errors import DataError, ModelError, require_choice, suggestion
from ..predictive.prediction import target_argument
from .summary import confidence_bins

# Okabe and Ito's colours, which stay distinct to colour-blind readers.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_MARKERS = "os^vDPX*"
_GREY = "#8A8F98"
_MEASURES = {
    "rmse": "RMSE",
    "log_loss": "log-loss (nats per row)",
    "crps": "CRPS",
    "coverage": "coverage",
    "width": "interval width",
    "accuracy": "accuracy",
    "calibration_error": "calibration error",
}
_ID = "id of the task"  # a column of our own
_MOST_PANELS = 12
_CURVE_POINTS = 48


class _Figure(Figure):
    def _repr_png_(self) -> bytes:
        """A notebook shows only pyplot's figures by itself."""
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()


def error(evaluation: pd.DataFrame, *, measures: str | Sequence[str] | None = None) -> Figure:
    """Each method's error against the number of shots, with bars of one standard error.

    Args:
        evaluation: The result of `evaluate`, or some of its rows.
        measures: Its columns to show; by default RMSE, or else accuracy, and log-loss.
    """
    if measures is None:
        measures = ["accuracy" if "accuracy" in evaluation else "rmse", "log_loss"]
    measures = [measures] if isinstance(measures, str) else measures
    for name in measures:
        require_choice("measure", name, [known for known in _MEASURES if known in evaluation])
    figure, panels = _panels(len(measures), (4.4, 3.5))
    methods = evaluation.groupby("method", sort=False, observed=True)
    for axes, name in zip(panels, measures):
        handles = []
        for i, (_, part) in enumerate(methods):
            values = part[name].where(np.isfinite(part[name]))
            spread = part[f"{name}_se"].where(values.notna())
            handles.append(axes.errorbar(part["shots"], values, spread, capsize=2, **_line(i)))
        # On a linear axis, one very large error would hide the other differences.
        if 0 < 20 * evaluation[name].min() < evaluation[name].max() and name != "accuracy":
            axes.set_yscale("log")
            axes.yaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_minor_formatter(LogFormatter())
        axes.set(xlabel="rows seen from the new task", ylabel=_MEASURES[name])
        axes.set_xticks(evaluation["shots"].unique())
    return _finish(figure, handles, [label for label, _ in methods])


def calibration(evaluation: pd.DataFrame, *, shots: int | None = None) -> Figure:
    """How often each method was right, against how often it claimed to be.

    For numbers, that is the coverage of central intervals; for classes, the accuracy at each
    confidence. A curve under the diagonal is overconfident.

    Args:
        evaluation: The result of `evaluate`, or its `scores`.
        shots: One number of shots to show; by default all are taken together.
    """
    scores = getattr(evaluation, "scores", evaluation)
    if "quantile" not in scores and "confidence" not in scores:
        raise DataError("calibration needs the result of evaluate as it came, or its scores.")
    if shots is not None:
        require_choice("shots", shots, scores["shots"].unique().tolist())
        scores = scores[scores["shots"] == shots]
    figure, (axes,) = _panels(1, (5.2, 4.6))
    axes.plot([0, 1], [0, 1], color=_GREY, linestyle="--", linewidth=1)
    methods, handles = scores.groupby("method", sort=False, observed=True), []
    for i, (_, part) in enumerate(methods):
        owner = pd.factorize(part["task"])[0]
        weights = 1 / np.bincount(owner)[owner]
        if "confidence" in part:
            bins = confidence_bins(part["confidence"])
            mass = np.bincount(bins, weights)
            claimed, found = (
                np.bincount(bins, weights * part[name])[mass > 0] / mass[mass > 0]
                for name in ("confidence", "correct")
            )
        else:
            claimed = np.array([*np.arange(1, 10) / 10, 0.95, 0.99])
            needed = np.abs(2 * part["quantile"].to_numpy() - 1)
            found = (needed <= claimed[:, None]) @ weights / weights.sum()
        handles += axes.plot(claimed, found, **_line(i))
    if "confidence" in scores:
        axes.set(xlabel="probability given to the likeliest class", ylabel="how often it was right")
    else:
        axes.set(xlabel="level of the interval", ylabel="held-out rows inside it")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1, 0))
    return _finish(figure, handles, [label for label, _ in methods], across=3)


def band(
    posterior: Posterior,
    data: Any,
    *,
    x: Hashable | None = None,
    given: Any = None,
    tasks: Any = None,
    level: float = 0.9,
    target: Any = None,
) -> Figure:
    """A panel for each task: its predictive mean and interval over its rows, and the prior's.

    With one numeric or date feature the interval is a smooth band. With several it is a bar
    at each row, since it depends on more than `x`. For a binary target only the mean is drawn.

    Args:
        data: The rows to predict. Their targets, if present, are drawn as rings.
        x: The column along the horizontal axis; by default the model's first feature.
        given: The rows that the posterior was adapted on, drawn as filled points.
        tasks: An id or a list of ids; by default the first six in `data`.
        target: Which one to draw, if the model observes several.
    """
    learned = learned_of(posterior)
    schema, program, name = learned.schema, learned.program, _ID
    argument = target_argument(learned, target)
    y = schema.sources[argument][0]
    features = [c for k, cs in schema.sources.items() if k not in program.targets for c in cs]
    x = next(iter(features), None) if x is None else x
    later = _frame(data, learned, [*features, x], y)
    seen = later.iloc[:0] if given is None else _frame(given, learned, [*features, x], y)
    ids = _chosen(tasks, pd.Index(later[name].dropna().unique(), tupleize_cols=False), 6)
    family = program.analysis.families[argument].__name__
    if "Categorical" in family or program.arguments[argument].shape:
        raise ModelError("band draws a target that is one number in each row.")
    figure, panels = _panels(len(ids), (3.5, 2.8) if len(ids) > 1 else (6.4, 4), share_y=True)
    legend: dict[str, Any] = {}
    for axes, task in zip(panels, ids):
        own = [frame[frame[name].isin([task])] for frame in (seen, later)]
        rows = pd.concat([frame for frame in own if len(frame)], ignore_index=True)
        at = pd.Series(rows.index + 1) if x is None else rows[x]
        at = at if at.dtype.kind in "iufM" else at.astype(str)
        query, where = rows.drop(columns=y, errors="ignore"), at
        smooth = features == [x] and at.dtype.kind in "iufM" and at.nunique() > 1
        smooth = smooth and schema.is_continuous(x, at)
        if smooth:
            where = _between(at.min(), at.max())
            query = query.iloc[[0] * len(where)].copy()
            query[x] = where
        for belief, colour, label in (
            (posterior.prior, _GREY, "prior"),
            (posterior, _COLOURS[0], "adapted"),
        ):
            found = belief.predict(query, level=level, target=target)
            style: Any = {"color": colour, "alpha": 0.3 if belief is posterior else 0.16}
            if "Bernoulli" not in family:
                bounds = (where, found["lower"], found["upper"])
                legend[f"{label} {100 * level:g}% interval"] = (
                    axes.fill_between(*bounds, linewidth=0, **style)
                    if smooth
                    else axes.vlines(*bounds, linewidth=5, **style)
                )
            if belief is posterior or "Bernoulli" in family:
                mark = "-" if smooth else "_"
                (legend[f"{label} mean"],) = axes.plot(where, found["mean"], mark, color=colour)
        if y in rows:
            observed = schema.read(Table.of(rows, learned.task), y)
            first = np.arange(len(rows)) < len(own[0])
            for label, part, face in (("other rows", ~first, "white"), ("rows seen", first, "k")):
                if part.any():
                    dots: Any = {"facecolor": face, "edgecolor": "k", "linewidth": 0.8, "zorder": 3}
                    legend[label] = axes.scatter(at[part], observed[part], 22, **dots)
        axes.set(title=_short(task), xlabel="row" if x is None else _short(x))
        if axes.get_subplotspec().is_first_col():  # type: ignore[union-attr]
            axes.set_ylabel(_short(y))
        _tidy_ticks(axes, at)
    return _finish(figure, list(legend.values()), list(legend))


def prior(
    posterior: Posterior,
    *,
    sites: Sequence[str] | None = None,
    tasks: Any = None,
    level: float = 0.9,
) -> Figure:
    """A panel for each latent: the prior's interval, and each task's posterior mean and interval.

    Args:
        sites: Names from `posterior.summary()`; by default the first four.
        tasks: An id or a list of ids; by default up to 25, spread over the first site's range.
    """
    found = posterior.summary(level=level)
    if found.empty:
        raise ModelError("The model has no latents to draw.")
    found.index = posterior.tasks.to_flat_index().repeat(len(found) // len(posterior.tasks))
    known = list(found["site"].unique())
    sites = known[:4] if sites is None else [sites] if isinstance(sites, str) else sites
    for site in sites:
        require_choice("site", site, known)
    ranked = found[found["site"] == sites[0]].sort_values("mean").index
    spread = np.unique(np.linspace(0, len(ranked) - 1, 25).round().astype(int))
    ids = ranked[spread] if tasks is None else _chosen(tasks, ranked, 0)
    before = posterior.prior.summary(level=level).set_index("site")
    size = (3.1 if len(sites) > 1 else 5, 1.4 + 0.17 * len(ids))
    figure, panels = _panels(len(sites), size, share_y=True, across=4)
    legend: dict[str, Any] = {}
    for axes, site in zip(panels, sites):
        bounds, shade = before.loc[site, ["lower", "upper"]], {"alpha": 0.16, "linewidth": 0}
        legend[f"prior {100 * level:g}% interval"] = axes.axvspan(*bounds, color=_GREY, **shade)
        legend["prior mean"] = axes.axvline(before.loc[site, "mean"], color=_GREY, linewidth=1)
        part = found[found["site"] == site].loc[ids]
        for conflict, label in enumerate(("task's posterior", "conflicts with the prior")):
            if len(at := np.flatnonzero(part["conflict"] == conflict)):
                rows, colour = part.iloc[at], _COLOURS[conflict]
                axes.hlines(at, rows["lower"], rows["upper"], color=colour, linewidth=1.2)
                legend[label] = axes.scatter(rows["mean"], at, 14, color=colour, zorder=3)
        axes.set_yticks(range(len(ids)), [_short(task, 24) for task in ids])
        axes.set_xlabel(_short(site))
        axes.xaxis.set_major_locator(MaxNLocator(4))
        axes.grid(False, axis="y")
    return _finish(figure, list(legend.values()), list(legend))


def _frame(data: Any, learned: Any, inputs: list[Any], target: Any) -> pd.DataFrame:
    table = Table.of(data, learned.task)
    names = [name for name in inputs if name is not None] + [target] * (target in table)
    if wide := [name for name in names if table.column(name).ndim > 1]:
        raise DataError(f"band needs one value in each row of {wide[0]!r}.")
    columns = {name: table.column(name).array for name in names}
    named = learned.labelled(table.ids)[table.owner].to_frame(index=False)
    ids = {**dict(named.items()), _ID: table.ids[table.owner]}
    return pd.DataFrame(ids | columns)[table.owner >= 0]


def _chosen(tasks: Any, known: pd.Index, default: int) -> list[Any]:
    if tasks is None:
        return list(known[:default])
    ids = (
        list(tasks)
        if pd.api.types.is_list_like(tasks) and not isinstance(tasks, tuple)
        else [tasks]
    )
    for task in ids:
        if task not in known:
            raise DataError(f"There is no task {task!r} to draw. {suggestion(task, known)}")
    return ids


def _between(low: Any, high: Any) -> Any:
    if isinstance(low, pd.Timestamp):
        return pd.date_range(low, high, periods=_CURVE_POINTS)
    return np.linspace(low, high, _CURVE_POINTS)


def _tidy_ticks(axes: Axes, values: pd.Series) -> None:
    if values.dtype.kind == "M":
        axes.xaxis.set_major_locator(locator := AutoDateLocator(minticks=3, maxticks=6))
        axes.xaxis.set_major_formatter(ConciseDateFormatter(locator))
    elif values.dtype.kind in "iuf":
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=values.dtype.kind != "f"))
    else:
        axes.set_xticks(axes.get_xticks())  # fixes the labels, so that they stay plain text


def _line(i: int) -> dict[str, Any]:
    """The first method is drawn on top, and heavier."""
    style = {"color": _COLOURS[i % len(_COLOURS)], "marker": _MARKERS[i % len(_MARKERS)]}
    return style | {"markersize": 4, "linewidth": 1.1 if i else 2.2, "zorder": 2 if i else 3}


def _short(label: Any, most: int = 40) -> str:
    text = "".join(c if c.isprintable() else " " for c in str(label))
    return text if len(text) <= most else f"{text[: most - 1]}\u2026"


def _panels(
    n: int, size: tuple[float, float], *, share_y: bool = False, across: int = 3
) -> tuple[Figure, list[Axes]]:
    if not 0 < n <= _MOST_PANELS:
        raise ModelError(f"A figure holds 1 to {_MOST_PANELS} panels, not {n}.")
    down = math.ceil(n / across)
    across = math.ceil(n / down)
    figure = _Figure((size[0] * across, size[1] * down + 0.4), layout="constrained")
    panels = list(figure.subplots(down, across, sharey=share_y, squeeze=False).flat)
    for axes in panels[n:]:
        axes.remove()
    for axes in panels[:n]:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(color="#E6E8EB", linewidth=0.6)
        axes.set_axisbelow(True)
        axes.tick_params(labelsize=9)
    return figure, panels[:n]


def _finish(figure: Figure, handles: list[Any], labels: list[Any], across: int = 5) -> Figure:
    across = min(across, int(figure.get_figwidth() / 1.7))
    placing = {"loc": "outside lower center", "ncols": across, "frameon": False, "fontsize": 9}
    legend = figure.legend(handles, ["-"] * len(handles), **placing)  # type: ignore[call-overload]
    # Set afterwards, since a legend may drop a label that starts with an underscore.
    for text, label in zip(legend.get_texts(), labels):
        text.set_text(_short(label))
    plain: list[Text] = list(legend.get_texts())
    for axes in figure.axes:
        plain += [axes.title, axes.xaxis.label, axes.yaxis.label]
        plain += [
            tick.label1 for axis in (axes.xaxis, axes.yaxis) for tick in axis.get_major_ticks()
        ]
    for text in plain:
        text.set(parse_math=False, usetex=False)
    return figure
