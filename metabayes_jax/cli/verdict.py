"""An evaluation in plain words: does learning across tasks help, and do the intervals hold?"""

import textwrap
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from ..errors import count
from ..evaluation import Evaluation
from ..evaluation.candidates import MIXED, NO_POOLING, POOLING, WRITTEN
from ..evaluation.naive import DRIFT, LAST_VALUE, SEASONAL
from ..evaluation.summary import at_shots, most_shots, pooled_horizons
from .writing import as_text, rounded

# Whether learning across tasks helps is judged against methods that learn no prior.
_WITHOUT_LEARNING = {
    NO_POOLING: "fitting each task alone",
    POOLING: "one model for all tasks",
    WRITTEN: "the written prior",
    LAST_VALUE: "each task's last value",
    DRIFT: "each task's drift",
    SEASONAL: "each task's value a season before (seasonal naive)",
}
_ALTERNATIVES = _WITHOUT_LEARNING | {MIXED: "a classical mixed model"}
TIMES_SEEN = (
    "Where training tasks have rows at the times forecast, the prior has learned from them. To "
    "score times that no task has reached, give --horizon."
)
_ERRORS = {"rmse": "typical error (RMSE)", "mase": "mean absolute scaled error (MASE)"}
_SLIGHT = 0.01  # nats per row: a difference that nobody would notice
_TOLERANCE = 0.03  # of coverage, or of a probability
_HEADLINES = {
    "yes": "Learning across tasks helps here.",
    "no": "Learning across tasks does not help here.",
    "unclear": "Learning across tasks is not clearly better than a simpler model here.",
}
# For when the mixed model is clearly better than we are, and no other alternative beats it.
_MIXED_HEADLINES = {
    "yes": "Learning across tasks helps here, but a classical mixed model does better.",
    "no": "This prior does not help here, and a classical mixed model does better.",
    "unclear": "This prior does not clearly help here, and a classical mixed model does better.",
}


class Verdict(NamedTuple):
    """`helps` is yes, no or unclear; `intervals` is hold, narrow, wide, off or unclear."""

    shots: int | None
    helps: str
    intervals: str
    headline: str
    gain: str
    trust_headline: str
    trust: str

    def __str__(self) -> str:
        parts = (f"{self.headline} {self.gain}", f"{self.trust_headline} {self.trust}")
        return "\n\n".join(textwrap.fill(part, 100) for part in parts)


def judge(result: Evaluation) -> Verdict:
    """The verdict on the first method, at the middle number of shots."""
    numbers = result["shots"].unique().tolist() if "shots" in result else [None]
    shots = numbers[len(numbers) // 2]
    rows = at_shots(result, shots).set_index("method")
    ours = rows.iloc[0]
    # Two-sided 95% limits, in standard errors.
    critical = float(stdtrit(max(ours["tasks"] - 1, 1), 0.975))
    helps, headline, gain = _gain(rows, shots, critical)
    if "accuracy" in rows:
        intervals, trust_headline, trust = _probabilities(ours, critical)
    else:
        scores = at_shots(result.scores, shots)
        scores = scores[scores["method"] == ours.name]
        intervals, trust_headline, trust = _intervals(ours, scores, result.level, critical)
        if result.horizons is not None:
            trust += _by_horizon(result)
        trust += "" if shots is None else _at_other_shots(result, shots, critical)
    return Verdict(shots, helps, intervals, headline, gain, trust_headline, trust)


def setting(shots: int | None) -> str:
    """What a task was given, as the start of a sentence."""
    return "In the backtest" if shots is None else f"After {count(shots, 'row')}"


def _at_other_shots(result: Evaluation, shots: int, critical: float) -> str:
    """A sentence on the worst of them, if intervals are clearly too narrow there."""
    ours, level = result[result["method"] == result["method"].iloc[0]], result.level
    short = level - ours["coverage"] > np.maximum(critical * ours["coverage_se"], _TOLERANCE)
    if (failing := ours[short & (ours["shots"] != shots)]).empty:
        return ""
    worst = failing.loc[failing["coverage"].idxmin()]
    return f" After {count(int(worst['shots']), 'row')} they held only {worst['coverage']:.1%}."


def _gain(rows: pd.DataFrame, shots: int | None, critical: float) -> tuple[str, str, str]:
    ours, others = rows.iloc[0], rows.iloc[1:]
    others = others[others.index.isin(_ALTERNATIVES)]
    losses = others["log_loss"][np.isfinite(others["log_loss"])]
    unlearned = losses[losses.index.isin(_WITHOUT_LEARNING)]
    if unlearned.empty or not np.isfinite(ours["log_loss"]):
        text = "The log-loss is not finite, or no alternative could be fitted."
        return "unclear", _HEADLINES["unclear"], text
    closest, reference = rows.loc[losses.idxmin()], rows.loc[unlearned.idxmin()]
    # Each measure is held against the alternative that does best by it.
    if "accuracy" in rows:
        best = others.sort_values("accuracy", ascending=False).iloc[0]
        measure = f"accuracy is {ours['accuracy']:.1%}, against the {best['accuracy']:.1%}"
    else:
        name = "mase" if np.isfinite(ours.get("mase", np.nan)) else "rmse"
        best = others.sort_values(name).iloc[0]
        change = ours[name] / best[name] - 1
        size = f"{abs(change):.{1 if abs(change) < 0.01 else 0}%}"
        measure = (
            f"the {_ERRORS[name]} is {rounded(ours[name], 3)}, which is {size} "
            f"{'less' if change < 0 else 'more'} than the {rounded(best[name], 3)}"
        )
    other = f" than its best alternative, {_ALTERNATIVES[closest.name]}"
    text = (
        f"{setting(shots)}{' of a task' * (shots is not None)}, {measure} of the best alternative, "
        f"{_ALTERNATIVES[best.name]}. Log-loss, which also judges the uncertainty, is "
        f"{_margin(closest)}{other if closest.name != best.name else ''}."
    )
    if closest.name == MIXED:
        text += (
            " The mixed model also learns a prior across tasks. Against the best that learns none, "
            f"{_ALTERNATIVES[reference.name]}, log-loss is {_margin(reference)}."
        )
    elif MIXED in losses:
        mixed = _margin(rows.loc[MIXED])
        text += f" Against a classical mixed model, which also learns across tasks, it is {mixed}."
    helps = _is_better(reference, critical)
    if closest.name == MIXED and _is_better(closest, critical) == "no":
        return helps, _MIXED_HEADLINES[helps], text
    return helps, _HEADLINES[helps], text


def _is_better(other: pd.Series, critical: float) -> str:
    """Whether our log-loss is lower than the other's: yes, no or unclear."""
    gain, error = other["log_loss_diff"], other["log_loss_diff_se"]
    if not abs(gain) > np.maximum(critical * error, _SLIGHT):
        return "unclear"
    return "yes" if gain > 0 else "no"


def _margin(other: pd.Series) -> str:
    gain, error = other["log_loss_diff"], other["log_loss_diff_se"]
    digits = 3 if abs(gain) < 0.05 else 2
    spread = f" (standard error {error:.{digits}f})" if np.isfinite(error) else ""
    return f"{abs(gain):.{digits}f} nats per row {'better' if gain > 0 else 'worse'}{spread}"


def _intervals(
    ours: pd.Series, scores: pd.DataFrame, level: float, critical: float
) -> tuple[str, str, str]:
    text = (
        f"The {100 * level:g}% intervals held {ours['coverage']:.1%} of "
        f"{count(int(ours['rows']), 'held-out row')} in {count(int(ours['tasks']), 'task')}, "
        f"and were {rounded(ours['width'], 3)} wide on average."
    )
    gap, margin = ours["coverage"] - level, critical * ours["coverage_se"]
    if gap > _TOLERANCE and "upper" in scores and not np.any(scores[["lower", "upper"]] % 1):
        # Whole-number bounds must round outwards; random quantiles show the coverage without that.
        inside = (np.abs(2 * scores["quantile"] - 1) <= level).groupby(scores["task"]).mean()
        gap, margin = max(inside.mean() - level, 0), critical * inside.sem()
        text += " An interval of whole numbers holds somewhat more than its level."
    # The spread over a few tasks can be zero by chance.
    margin = np.maximum(margin, critical * np.sqrt(level * (1 - level) / ours["rows"]))
    tolerance = min(_TOLERANCE, (1 - level) / 2)
    if abs(gap) > max(margin, tolerance) and ours["tasks"] > 1:
        if gap < 0:
            return "narrow", "The intervals are too narrow.", text
        return "wide", "The intervals hold, but are wider than they need be.", text
    if abs(gap) <= tolerance and margin < 0.1:
        return "hold", "The intervals hold.", text
    return "unclear", "The intervals may hold, but there are too few tasks to be sure.", text


def _by_horizon(result: Evaluation) -> str:
    found = pooled_horizons(result, shots := most_shots(result))
    ours = found[found["method"] == found["method"].iloc[0]]
    # Few tasks reach the furthest horizons.
    ours = ours[2 * ours["tasks"] >= ours["tasks"].max()]
    ends = ours.iloc[[0, -1]].itertuples()
    held = dict.fromkeys(f"{end.coverage:.0%} at {count(end.horizon, 'step')}" for end in ends)
    return f" {setting(shots)}, they held {' and '.join(held)} ahead."


def _probabilities(ours: pd.Series, critical: float) -> tuple[str, str, str]:
    error = ours["calibration_error"]
    text = (
        f"Over {count(int(ours['rows']), 'held-out row')}, the probability given to the likeliest "
        f"class was on average {100 * error:.1f} points from how often it was right."
    )
    if error <= _TOLERANCE:
        return "hold", "The probabilities hold.", text
    # Chance alone leaves about this gap, with five or so bins in use.
    chance = np.sqrt(1 / ours["rows"])
    if error > _TOLERANCE + chance and error > critical * ours["calibration_error_se"]:
        return "off", "The probabilities are off.", text
    return "unclear", "The probabilities may hold, but there are too few rows to be sure.", text


def score_table(result: Evaluation) -> pd.DataFrame:
    """The main scores as text, grouped by shots."""
    rows = result.sort_values("shots", kind="stable") if "shots" in result else result
    shown = {name: rows[name] for name in ("shots", "method", "tasks") if name in rows}
    if rows["skipped"].any():
        shown["skipped"] = rows["skipped"]
    classes = "accuracy" in rows
    if classes:
        shown["accuracy"] = rows["accuracy"].map("{:.1%}".format)
    else:
        shown |= {
            name.upper(): rows[name].map(rounded)
            for name in rows.filter(["mase", "wql", "rmse", "crps"])
        }
    shown["log-loss"] = rows["log_loss"].map("{:.3f}".format)
    gaps = [f"{r.log_loss_diff:+.3f} \u00b1 {r.log_loss_diff_se:.3f}" for r in rows.itertuples()]
    shown["difference"] = np.where(rows["method"] == rows["method"].iloc[0], "", gaps)
    if classes:
        shown["calibration error"] = rows["calibration_error"].map("{:.3f}".format)
    else:
        shown["coverage"] = rows["coverage"].map("{:.1%}".format)
        shown["width"] = rows["width"].map(rounded)
    return pd.DataFrame(shown)


def horizon_text(result: Evaluation) -> str:
    """Each method's coverage at the most shots, with a row for each horizon."""
    found = pooled_horizons(result, None).rename(columns={"horizon": "steps ahead"})
    coverage = found.pivot(index=["steps ahead", "tasks"], columns="method", values="coverage")
    table = coverage.map("{:.0%}".format).set_axis(list(coverage), axis=1).reset_index()
    title = f"Coverage by horizon, {setting(shots := most_shots(result)).lower()}:"
    advice = [] if shots is None else [textwrap.fill(TIMES_SEEN, 100)]
    return "\n\n".join([title, as_text(table), *advice])
