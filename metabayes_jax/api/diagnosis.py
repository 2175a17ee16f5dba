"""A fit's diagnostics, and the flags of compiled code, in plain words."""

from typing import Any

import numpy as np
import pandas as pd

from ..data.tasks import Ragged
from ..errors import DataError, count, listing, warn
from ..inference.results import Adapted
from ..predictive.learned import Learned

_OR_LAPLACE = " or, if no latent is discrete, use mb.Laplace"
_WARNINGS = {
    "edge": "posterior mass lies on the edge of the grid. Widen the axes" + _OR_LAPLACE,
    "coarse": "the grid is too coarse for the posterior. Add points" + _OR_LAPLACE,
    "unconverged": "the posterior did not converge, so its intervals may be off",
    "diverged": "adaptation diverged. Check the scale of the data, or lower the learning rate",
    "conflict": "the rows conflict with the prior. Check them, and their units",
}


def diagnose(info: dict[str, Any]) -> dict[str, Any]:
    """Replace a method's `variance_ratio` in `info` by what it means, and word that in the notes.

    It is the prior variance of a row's fitted value over the noise variance.
    """
    info, notes = dict(info), []
    if {"variance_ratio", "coefficients"} <= info.keys():
        ratio, coefficients = info.pop("variance_ratio"), info.pop("coefficients")
        share, worth = ratio / (1 + ratio), coefficients / max(ratio, 1e-12)
        info |= {"between_share": share, "rows_worth": worth}
        rows = f"about {worth:.{int(worth < 10)}f} rows"
        rows = "over 1,000 rows" if worth > 1e3 else "under 0.1 rows" if worth < 0.1 else rows
        notes += [
            f"Differences between tasks make up {share:.0%} of what is unknown about a new "
            "task's row; the rest is noise.",
            f"The prior is worth {rows}: a new task fitted alone needs that many to match it.",
        ]
    if info["tasks"] == 1 and info.get("steps"):
        notes.append("With one task, nothing shows how tasks differ.")
    return info | {"notes": [*notes, *info.get("notes", [])]}


def adapt_and_warn(learned: Learned, tasks: Ragged, *, conflicts: bool = True) -> Adapted:
    adapted = learned.adapt(tasks)
    flags = dict(adapted.flags or {})
    if not conflicts:
        flags.pop("conflict", None)
    if np.any(impossible := flags.get("impossible", False)):
        raise DataError(
            f"Under the prior, the rows of {_named(tasks.ids[impossible])} are impossible: their "
            "likelihood is zero or undefined at every point. Check the rows, or widen the prior."
        )
    for flag, wording in _WARNINGS.items():
        if np.any(raised := flags.get(flag, False)):
            warn(f"For {_named(tasks.ids[raised])}, {wording}.")
    return adapted


def _named(ids: pd.Index) -> str:
    return (
        f"task {listing(ids)}" if len(ids) == 1 else f"{count(len(ids), 'task')} ({listing(ids)})"
    )
