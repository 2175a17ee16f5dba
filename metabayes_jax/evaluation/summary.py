"""From scores by row to a table of means, with standard errors over tasks.

Each measure is written as a mean of one term per task, linearised where it is not a mean. The
spread of those terms gives its standard error, and of their differences a paired one.
"""

from collections.abc import Hashable, Iterator
from typing import ClassVar

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from ..errors import DataError, ModelError, require_choice

_MEANS = ("log_loss", "crps", "coverage", "width", "accuracy")
_MEASURES = {"covered": "coverage", "correct": "accuracy"}  # what the mean of such scores is called
_PAIRED = ("rmse", "log_loss", "crps", "accuracy", "mase", "wql")
_BINS, _HORIZONS = 10, 12


class Evaluation(pd.DataFrame):
    """The result of `evaluate`: a data frame with a row for each method and number of shots.

    That of a backtest has no `shots`, and its `scores` have an `origin`. Frames derived from it
    are plain ones, without these attributes.

    Attributes:
        scores: A row for each method, number of shots and scored row.
        horizons: For forecasts, a row for each method, number of shots and `horizon`, which is
            how many of a task's times a row lies past the last one given. In a backtest it is the
            number of steps from the origin. Otherwise None.
        notes: What the methods warned of while fitting and adapting.
        level: The probability that the intervals were meant to hold.
        held_out: In words, what the fits did not see.

    Examples:
        >>> result = mb.evaluate(model, sleep, task="Subject", shots=(1, 3), folds=3)
        >>> result.level, result.scores["task"].nunique()
        (0.9, 18)
    """

    _metadata: ClassVar[list[str]] = ["scores", "horizons", "notes", "level", "held_out"]
    scores: pd.DataFrame
    horizons: pd.DataFrame | None = None
    notes: list[str]
    level: float
    held_out: str


def method_and_shots(scores: pd.DataFrame) -> list[str]:
    """The columns that tell an evaluation's rows apart."""
    return ["method", "shots"] if "shots" in scores else ["method"]


def most_shots(scores: pd.DataFrame) -> int | None:
    return int(scores["shots"].max()) if "shots" in scores else None


def by_method(scores: pd.DataFrame, held_out: int) -> pd.DataFrame:
    """Every method was scored on the same rows in the same order, so their terms line up."""
    records = []
    first: dict[tuple[Hashable, str], np.ndarray] = {}
    scores = scores.rename(columns=_MEASURES)
    for key, part in scores.groupby(keys := method_and_shots(scores), observed=True):
        owner, ids = pd.factorize(part["task"])
        record = dict(zip(keys, key)) | {"tasks": len(ids)}
        record |= {"skipped": held_out - len(ids), "rows": len(part)}
        with np.errstate(all="ignore"):
            for name, terms in _terms(part, owner):
                record[name], record[f"{name}_se"] = _mean_and_error(terms)
                if name in _PAIRED:
                    difference = terms - first.setdefault((key[1:], name), terms)
                    record[f"{name}_diff"], record[f"{name}_diff_se"] = _mean_and_error(difference)
        records.append(record)
    return pd.DataFrame(records)


def by_horizon(scores: pd.DataFrame) -> pd.DataFrame:
    """Every task counts equally at each horizon."""
    keys = [*method_and_shots(scores), "horizon"]
    within = [*keys, "task"]
    terms = scores.rename(columns=_MEASURES).filter(["squared_error", *_MEANS])
    if "weight" in scores:
        typical = scores.groupby(within, observed=True, sort=False)["weight"].transform("mean")
        terms = terms.mul(scores["weight"] / typical, axis=0)
    means = _strict_means(scores[within].join(terms), within)
    groups = means.groupby(keys, observed=True)
    found = _strict_means(means.droplevel("task").reset_index(), keys)
    found = found.rename(columns={"squared_error": "rmse"})
    found = found.assign(rmse=found["rmse"] ** 0.5, coverage_se=groups["coverage"].sem())
    found.insert(0, "tasks", groups.size())
    return found.reset_index()


def _strict_means(frame: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    """NaN if any term is, since skipping it would favour a method that failed."""
    groups = frame.groupby(keys, observed=True, sort="task" not in keys)
    return groups.mean().where(groups.count().eq(groups.size(), axis=0))


def at_shots(scores: pd.DataFrame, shots: int | None) -> pd.DataFrame:
    """All rows, if `shots` is None."""
    if shots is None:
        return scores
    if "shots" not in scores:
        raise ModelError("A backtest has no shots to choose from.")
    require_choice("shots", shots, scores["shots"].unique().tolist())
    return scores[scores["shots"] == shots]


def pooled_horizons(evaluation: pd.DataFrame, shots: int | None) -> pd.DataFrame:
    """`horizons` at one number of shots. Many are pooled into a few, each named by its furthest."""
    scores: pd.DataFrame = getattr(evaluation, "scores", ())
    if "horizon" not in scores:
        raise DataError("Horizons need the result of evaluate as it came, with time= given.")
    scores = at_shots(scores, most_shots(scores) if shots is None else shots)
    if len(ends := np.unique(scores["horizon"])) > _HORIZONS:
        shares = np.linspace(0, 1, _HORIZONS)
        ends = np.unique(np.quantile(scores["horizon"], shares, method="lower"))
    return by_horizon(scores.assign(horizon=ends[np.searchsorted(ends, scores["horizon"])]))


def _terms(scores: pd.DataFrame, owner: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    weights = np.asarray(scores.get("weight", np.ones(len(owner))), float)
    sizes = np.bincount(owner, weights)

    def by_task(values: ArrayLike) -> np.ndarray:
        # Not a pandas mean, which would skip a NaN and so favour a method that failed.
        return np.bincount(owner, weights * np.asarray(values, float)) / sizes

    if "squared_error" in scores:
        squared = by_task(scores["squared_error"])
        rmse = np.sqrt(squared.mean())
        yield "rmse", (rmse + squared / rmse) / 2 if 0 < rmse < np.inf else np.sqrt(squared)
    if "scaled_error" in scores:
        # A task whose past never changed has no scale, under any method.
        scaled = scores["scaled_error"].notna() | scores["absolute_error"].isna()
        shares = by_task(scaled)
        sums = by_task(scores["scaled_error"].where(scaled, 0.0))
        yield "mase", sums[shares > 0] / shares[shares > 0] if shares.any() else np.full(1, np.nan)
        loss, size = (
            sizes * by_task(x) for x in (scores["quantile_loss"], scores["observed"].abs())
        )
        yield "wql", (wql := loss.sum() / size.sum()) + (loss - wql * size) / size.mean()
    for name in scores.filter(_MEANS):
        yield name, by_task(scores[name])
    if "confidence" in scores:
        gap = (scores["accuracy"] - scores["confidence"]).to_numpy()
        bins = confidence_bins(scores["confidence"])
        signs = np.sign(np.bincount(bins, weights * gap / sizes[owner]))
        yield "calibration_error", by_task(signs[bins] * gap)


def confidence_bins(confidence: pd.Series) -> np.ndarray:
    return np.digitize(confidence, np.linspace(0, 1, _BINS + 1)[1:-1])


def _mean_and_error(terms: np.ndarray) -> tuple[float, float]:
    error = terms.std(ddof=1) / np.sqrt(len(terms)) if len(terms) > 1 else np.nan
    return float(terms.mean()), float(error)
