"""From scores by row to a table of means, with standard errors over tasks.

Each measure is written as a mean of one term per task, linearised where it is not a mean. The
spread of those terms gives its standard error, and of their differences a paired one.
"""

from collections.abc import Hashable, Iterator
from typing import Any, ClassVar

import numpy as np
import pandas as pd

_MEANS = {
    "log_loss": "log_loss",
    "crps": "crps",
    "coverage": "covered",
    "width": "width",
    "accuracy": "correct",
}
_PAIRED = ("rmse", "log_loss", "crps", "accuracy")
_BINS = 10


class Evaluation(pd.DataFrame):
    """The result of `evaluate`: a data frame with a row for each method and number of shots.

    Frames derived from it are plain ones, without these attributes.

    Attributes:
        scores: A row for each method, number of shots and scored row.
        notes: What the methods warned of while fitting and adapting.
        level: The probability that the intervals were meant to hold.
    """

    _metadata: ClassVar[list[str]] = ["scores", "notes", "level"]
    scores: pd.DataFrame
    notes: list[str]
    level: float


def summarise(scores: pd.DataFrame, held_out: int) -> pd.DataFrame:
    """Every method was scored on the same rows in the same order, so their terms line up."""
    records = []
    first: dict[tuple[Hashable, str], np.ndarray] = {}
    for (method, shots), part in scores.groupby(["method", "shots"], observed=True):
        owner, ids = pd.factorize(part["task"])
        record = {"method": method, "shots": shots, "tasks": len(ids)}
        record |= {"skipped": held_out - len(ids), "rows": len(part)}
        with np.errstate(invalid="ignore", over="ignore"):
            for name, terms in _terms(part, owner):
                record[name], record[f"{name}_se"] = _mean_and_error(terms)
                if name in _PAIRED:
                    difference = terms - first.setdefault((shots, name), terms)
                    record[f"{name}_diff"], record[f"{name}_diff_se"] = _mean_and_error(difference)
        records.append(record)
    return pd.DataFrame(records)


def _terms(scores: pd.DataFrame, owner: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    sizes = np.bincount(owner)

    def by_task(values: Any) -> np.ndarray:
        # Not a pandas mean, which would skip a NaN and so favour a method that failed.
        return np.bincount(owner, np.asarray(values, float)) / sizes

    if "squared_error" in scores:
        squared = by_task(scores["squared_error"])
        rmse = np.sqrt(squared.mean())
        yield "rmse", (rmse + squared / rmse) / 2 if 0 < rmse < np.inf else np.sqrt(squared)
    for name, column in _MEANS.items():
        if column in scores:
            yield name, by_task(scores[column])
    if "confidence" in scores:
        gap = (scores["correct"] - scores["confidence"]).to_numpy()
        bins = confidence_bins(scores["confidence"])
        yield (
            "calibration_error",
            by_task(np.sign(np.bincount(bins, gap / sizes[owner]))[bins] * gap),
        )


def confidence_bins(confidence: Any) -> np.ndarray:
    return np.digitize(confidence, np.linspace(0, 1, _BINS + 1)[1:-1])


def _mean_and_error(terms: np.ndarray) -> tuple[float, float]:
    error = terms.std(ddof=1) / np.sqrt(len(terms)) if len(terms) > 1 else np.nan
    return float(terms.mean()), float(error)
