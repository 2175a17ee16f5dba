"""What a report leads with: how well a new task is predicted, and each effect, in users' units."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit

from ..api.prior import Prior, learned_of
from ..data.encoding import Encoding
from ..errors import count, listing
from ..evaluation import Evaluation
from ..evaluation.summary import at_shots
from ..tabular.design import linear_terms
from .writing import rounded

_MOST_EFFECTS = 6


def typical_error(result: Evaluation, shots: int | None, task: str, target: Hashable) -> str:
    ours = at_shots(result, shots).iloc[0]
    if shots is None:
        given = f"Up to {count(result.scores['horizon'].max(), 'step')} ahead"
    else:
        given = f"From {count(shots, 'row')} of a {task}"
    if "accuracy" in result:
        return f"{given}, {target} is predicted correctly {ours['accuracy']:.0%} of the time."
    return (
        f"{given}, {target} is predicted with a typical error of {rounded(ours['rmse'], 3)}. Its "
        f"{100 * result.level:g}% intervals are {rounded(ours['width'], 3)} wide."
    )


def effects(prior: Prior, level: float) -> list[str]:
    """A sentence for each coefficient of a `Regression`, or for its mean if it has none."""
    schema = learned_of(prior).schema
    if (linear := linear_terms(schema)) is None:
        return []
    summary, target = prior.summary(level=level).set_index("site"), schema.model.target
    (link, terms), ordered = linear, schema.units.scores is not None
    percent = f"{100 * level:g}%"
    changed = f"the odds of {'a higher ' * ordered}{target}"
    changed = changed if link == "logit" else str(target)
    if link == "logit" and (labels := schema.units.classes) and not ordered:
        changed = f"the odds that {target} is {labels[1]}"

    def shown(row: pd.Series, value: Callable[[float], float], end: str) -> str:
        names = ["mean", "mean_lower", "mean_upper", "lower", "upper"]
        mean, low, high, least, most = (rounded(value(row[name]), 3) for name in names)
        spread = f" For {percent} of tasks it lies between {least} and {most}."
        interval = f"{mean}{end} ({percent} interval {low} to {high})."
        return interval + spread * (row["scope"] == "task")

    found = []
    interacting = dict.fromkeys(e.name for t in terms if len(t.factors) > 1 for e in t.factors)
    for term in (t for t in terms if len(t.factors) == 1 and t.name not in interacting):
        for name in term.terms:
            verb, value = ("changes", float) if link == "identity" else ("multiplies", np.exp)
            row = summary.loc[name]
            size = shown(row, value, " on average" * (row["scope"] == "task"))
            found.append(f"{_cause(term.factors[0], name)} {verb} {changed} by {size}")
    if not terms and not ordered and schema.model.offset is None:
        inverse: Any = {"identity": float, "log": np.exp}.get(link, expit)
        what = "rate" if link == "logit" else "level"
        size = shown(summary.loc["intercept"], inverse, "")
        found.append(f"In a typical task, the {what} of {target} is {size}")
    if (left := len(found) - _MOST_EFFECTS) > 0:
        found[_MOST_EFFECTS:] = [f"The table of the prior, below, has {left:,} more."]
    if interacting:
        found.append(
            f"The model has interactions of {listing(interacting, 12)}, so no one figure gives "
            "their effects. The table of the prior, below, has the coefficients."
        )
    return found


def _cause(term: Encoding, name: str) -> str:
    if term.levels is not None:
        return f"{name}, in place of {term.levels[0]},"
    return f"One {'unit' if term.kind == 'number' else 'day'} more of {name}"
