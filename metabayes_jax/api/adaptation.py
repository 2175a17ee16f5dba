"""Adapting to tasks, and turning the flags of compiled code into warnings and errors."""

from typing import Any

import numpy as np
import pandas as pd

from ..data.tasks import Ragged
from ..errors import DataError, count, listing, warn
from ..methods.base import Adapted
from ..predictive.learned import Learned

_OR_LAPLACE = " or, if no latent is discrete, use mb.Laplace"
_WARNINGS = {
    "edge": "posterior mass piles on the edge of the grid. Widen the axes" + _OR_LAPLACE,
    "coarse": "the grid is too coarse for the posterior. Add points" + _OR_LAPLACE,
    "unconverged": "the posterior did not converge, so its intervals may be off",
    "diverged": "adaptation diverged. Check the scale of the data, or lower the learning rate",
    "conflict": "the rows conflict with the prior. Check them, and their units",
}


def adapt(learned: Learned, tasks: Ragged, *, conflicts: bool = True) -> Adapted:
    adapted = learned.adapt(tasks)
    flags = dict(adapted.flags or {})
    if not conflicts:
        flags.pop("conflict", None)
    raise_flags(flags, tasks.ids)
    return adapted


def raise_flags(flags: dict[str, Any], ids: pd.Index) -> None:
    if np.any(impossible := flags.get("impossible", False)):
        raise DataError(
            f"Under the prior, the rows of {_named(ids[impossible])} are impossible: their "
            "likelihood is zero or undefined at every point. Check the rows, or widen the prior."
        )
    for flag, wording in _WARNINGS.items():
        if np.any(raised := flags.get(flag, False)):
            warn(f"For {_named(ids[raised])}, {wording}.")


def _named(ids: pd.Index) -> str:
    return (
        f"task {listing(ids)}" if len(ids) == 1 else f"{count(len(ids), 'task')} ({listing(ids)})"
    )
