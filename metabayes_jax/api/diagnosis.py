"""A fit's diagnostics, and the flags of compiled code, in plain words."""

import numpy as np
import pandas as pd
from scipy.special import softmax

from ..data.tasks import Ragged
from ..errors import DataError, count, listing, warn
from ..methods.base import Info
from ..methods.gaussian.inference.importance import pareto_k
from ..methods.results import Adapted
from ..model.rules import warn_of_gaps
from ..predictive.learned import Learned

_FAILURES = ("unconverged", "missed modes", "poor sample", "diverged", "edge", "coarse")
_OR_LAPLACE = " or, if no latent is discrete, use mb.Laplace"
_SHARE, _WORTH = "Differences between tasks make up", "The prior is worth"
_ONE_TASK = "With one task, nothing shows how tasks differ."
_WARNINGS = {
    "edge": "posterior mass lies on the edge of the grid. Widen the axes" + _OR_LAPLACE,
    "coarse": "the grid is too coarse for the posterior. Add points" + _OR_LAPLACE,
    "unconverged": "the posterior did not converge, so its intervals may be off",
    "missed modes": "the posterior has more modes than the search could find or hold, so its "
    "intervals may be off. Narrow the priors, or order any latents that can swap places",
    "poor sample": "the importance sample is poor, so its intervals may be off. The posterior is "
    "far from normal: see posterior.diagnostics(), and check it by NUTS on prior.numpyro_model()",
    "diverged": "adaptation diverged. Check the scale of the data, or lower the learning rate",
    "conflict": "the rows conflict with the prior. Check them, and their units",
}


def diagnose(info: Info) -> Info:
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
            f"{_SHARE} {share:.0%} of what is unknown about a new task's row; the rest is noise.",
            f"{_WORTH} {rows}: a new task fitted alone needs that many to match it.",
        ]
    if info["tasks"] == 1 and info.get("steps"):
        notes.append(_ONE_TASK)
    return info | {"notes": [*notes, *info.get("notes", [])]}


def without_diagnosis(notes: list[str]) -> list[str]:
    """Those that `diagnose` did not add."""
    return [note for note in notes if not note.startswith((_SHARE, _WORTH, _ONE_TASK))]


def adapt_and_warn(learned: Learned, tasks: Ragged, *, conflicts: bool = True) -> Adapted:
    warn_of_gaps(learned.program, tasks)
    adapted = learned.adapt(tasks)
    if adapted.flags and not conflicts:
        flags = {name: raised for name, raised in adapted.flags.items() if name != "conflict"}
        adapted = adapted._replace(flags=flags)
    report_flags(adapted, tasks.ids)
    return adapted


def report_flags(adapted: Adapted, ids: pd.Index) -> None:
    """Raise or warn of its flags."""
    flags = adapted.flags or {}
    if np.any(impossible := flags.get("impossible", False)):
        raise DataError(
            f"Under the prior, the rows of {_named(ids[impossible])} are impossible: their "
            "likelihood is zero or undefined at every point. Check the rows, or widen the prior."
        )
    for flag, wording in _WARNINGS.items():
        if np.any(raised := flags.get(flag, False)):
            warn(f"For {_named(ids[raised])}, {wording}.")


def task_diagnostics(learned: Learned, tasks: Ragged) -> pd.DataFrame:
    adapted = learned.adapt(tasks)
    failed = [(adapted.flags or {}).get(flag, np.zeros(len(tasks), bool)) for flag in _FAILURES]
    size = shape = np.full(len(tasks), np.nan)
    if (found := learned.predictor(adapted.belief).log_importance()) is not None:
        log_weights = np.asarray(found, float)
        size, shape = 1 / (softmax(log_weights, axis=1) ** 2).sum(axis=1), pareto_k(log_weights)
    measures = pd.DataFrame({"effective_size": size, "pareto_k": shape}, dtype="Float64")
    measures.insert(0, "converged", ~np.any(failed, axis=0))
    return measures


def _named(ids: pd.Index) -> str:
    names = listing(ids)
    return f"task {names}" if len(ids) == 1 else f"{count(len(ids), 'task')} ({names})"
