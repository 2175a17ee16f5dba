"""Figures of an evaluation."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter, PercentFormatter

from ..errors import DataError, require_choice
from ..evaluation.summary import at_shots, confidence_bins, pooled_horizons
from .style import COLOURS, GREY, entry, finish, layout, tidy_ticks

_MARKERS = "os^vDPX*"
_MEASURES = {
    "rmse": "RMSE",
    "log_loss": "log-loss (nats per row)",
    "crps": "CRPS",
    "coverage": "coverage",
    "width": "interval width",
    "accuracy": "accuracy",
    "calibration_error": "calibration error",
}


def error(evaluation: pd.DataFrame, *, measures: str | Sequence[str] | None = None) -> Figure:
    """Return a figure of each method's error against shots, with bars of one standard error.

    Args:
        evaluation: The result of `evaluate`, or some of its rows.
        measures: Its columns to show; by default RMSE, or else accuracy, and log-loss.

    Raises:
        DataError: `evaluation` is that of a backtest.
        ModelError: A measure is not among the columns.

    Examples:
        >>> result = mb.evaluate(model, sleep, task="Subject", shots=(1, 3), folds=3)
        >>> mb.plots.error(result, measures="crps").savefig("error.png")
    """
    if "shots" not in evaluation:
        raise DataError("A backtest has no shots to draw its errors against. Use plots.horizon.")
    if measures is None:
        measures = ["accuracy" if "accuracy" in evaluation else "rmse", "log_loss"]
    measures = [measures] if isinstance(measures, str) else measures
    for name in measures:
        require_choice("measure", name, [known for known in _MEASURES if known in evaluation])
    figure, panels = layout(len(measures), (4.4, 3.5))
    for axes, name in zip(panels, measures):
        for part, style in _methods(evaluation):
            values = part[name].where(np.isfinite(part[name]))
            spread = np.where(values.notna(), part.get(f"{name}_se", np.nan), np.nan)
            axes.errorbar(part["shots"], values, spread, capsize=2, **style)
        # On a linear axis, one very large error would hide the other differences.
        if 0 < 20 * evaluation[name].min() < evaluation[name].max() and name != "accuracy":
            axes.set_yscale("log")
            axes.yaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_minor_formatter(LogFormatter())
        axes.set(xlabel="rows seen from the new task", ylabel=_MEASURES[name])
        axes.set_xticks(evaluation["shots"].unique())
    return finish(figure)


def calibration(evaluation: pd.DataFrame, *, shots: int | None = None) -> Figure:
    """Return a figure of how often each method was right, against how often it claimed to be.

    For numbers, that is the coverage of central intervals; for classes, the accuracy at each
    confidence. A curve under the diagonal is overconfident.

    Args:
        evaluation: The result of `evaluate`, or its `scores`.
        shots: One number of shots to show; by default all are taken together.

    Raises:
        DataError: `evaluation` has no scores by row.
        ModelError: That number of shots was not scored.

    Examples:
        >>> result = mb.evaluate(model, sleep, task="Subject", shots=(1, 3), folds=3)
        >>> mb.plots.calibration(result, shots=3).savefig("calibration.png")
    """
    scores = getattr(evaluation, "scores", evaluation)
    if "quantile" not in scores and "confidence" not in scores:
        raise DataError("calibration needs the result of evaluate as it came, or its scores.")
    figure, (axes,) = layout(1, (5.2, 4.6))
    axes.plot([0, 1], [0, 1], color=GREY, linestyle="--", linewidth=1)
    for part, style in _methods(at_shots(scores, shots)):
        owner = pd.factorize(part["task"])[0]
        weights = np.asarray(part.get("weight", np.ones(len(part))), float)
        weights = weights / np.bincount(owner, weights)[owner]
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
        axes.plot(claimed, found, **style)
    if "confidence" in scores:
        axes.set(xlabel="probability given to the likeliest class", ylabel="how often it was right")
    else:
        axes.set(xlabel="level of the interval", ylabel="held-out rows inside it")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1, 0))
    return finish(figure, across=3)


def horizon(evaluation: pd.DataFrame, *, shots: int | None = None) -> Figure:
    """Return a figure of each method's error and coverage against how far ahead it forecasts.

    Args:
        evaluation: The result of `evaluate` with `time=`.
        shots: Which number of shots to show; by default the largest.

    Raises:
        DataError: `evaluation` is not the result of `evaluate` with `time=`.
        ModelError: That number of shots was not scored.

    Examples:
        >>> result = mb.evaluate(model, sleep, task="Subject", time="Days", shots=3, folds=3)
        >>> mb.plots.horizon(result).savefig("horizon.png")
    """
    found = pooled_horizons(evaluation, shots)
    figure, panels = layout(2, (4.4, 3.5))
    for i, (part, style) in enumerate(_methods(found)):
        panels[0].plot(part["horizon"], part["rmse"], **style)
        spread = part["coverage_se"].fillna(0) * (i == 0)
        del style["label"]  # the legend shows the plain line
        panels[1].errorbar(part["horizon"], part["coverage"], spread, **style)
    panels[1].axhline(evaluation.level, color=GREY, linestyle="--", linewidth=1)
    panels[1].yaxis.set_major_formatter(PercentFormatter(1, 0))
    for axes, name in zip(panels, ("RMSE", "coverage")):
        axes.set(xlabel="steps ahead", ylabel=name)
        tidy_ticks(axes, found["horizon"])
    # One method that runs away would hide the other differences.
    largest = found.groupby("method", observed=True)["rmse"].max()
    panels[0].set_ylim(0, min(1.05 * largest.max(), 3 * largest.median()) or 1)
    return finish(figure)


def _methods(scores: pd.DataFrame) -> Iterator[tuple[pd.DataFrame, dict[str, Any]]]:
    """Each method's rows and the style of its line. The first is drawn on top, and heavier."""
    for i, (name, part) in enumerate(scores.groupby("method", sort=False, observed=True)):
        style = {"color": COLOURS[i % len(COLOURS)], "marker": _MARKERS[i % len(_MARKERS)]}
        weight = {"markersize": 4, "linewidth": 1.1 if i else 2.2, "zorder": 2 if i else 3}
        yield part, style | weight | {"label": entry(name)}
