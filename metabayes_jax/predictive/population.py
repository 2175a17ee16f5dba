"""An interval for the population mean of each site."""

from functools import partial

import jax
import numpy as np
import pandas as pd
from scipy.special import expit, logit, ndtri

from ..inference.results import Atoms
from ..methods.base import Method, State
from ..model.program import Program
from ..runtime.compilation import jit
from .learned import Learned
from .summaries import scalars, with_derived


def mean_intervals(learned: Learned, summary: pd.DataFrame, level: float) -> np.ndarray:
    """Two bounds for each row of the prior's summary: normal on the scale of the site's link."""
    errors, mean = _standard_errors(learned), summary["mean"].to_numpy()
    known = summary["site"].map(errors).to_numpy(float)
    error = np.where(known > 1e-9 * summary["sd"], known, summary["sd"] * _share(learned))
    reach = np.outer(error, ndtri([0.5 - level / 2, 0.5 + level / 2]))
    sites = learned.program.latents | learned.program.params
    link = summary["site"].str.partition("[")[0].map({k: site.link for k, site in sites.items()})
    positive = link.isin(["log", "logit"]) & (summary["lower"] > 0)
    share, at = positive & (link == "logit") & (summary["upper"] < 1), mean[:, None]
    with np.errstate(all="ignore"):
        found = np.where(positive.to_numpy()[:, None], at * np.exp(reach / at), at + reach)
        found[share] = expit(logit(at) + reach / at / (1 - at))[share]
    # A shared value is its own mean, and may have an interval but no standard error.
    own = (summary["scope"] == "shared") & (summary["lower"] < summary["upper"]) & np.isnan(known)
    return np.where(own.to_numpy()[:, None], summary[["lower", "upper"]], found)


def _share(learned: Learned) -> float:
    """Of the SD between tasks, for a method with no standard errors: as in a balanced design."""
    info = learned.info
    if not info.get("steps", 1):
        return 0.0
    return np.sqrt(1 / info["tasks"] + info.get("rows_worth", 0.0) / info["rows"])


def _standard_errors(learned: Learned) -> dict[str, float]:
    if (atoms := jax.device_get(learned.bind(_population)())) is None:
        return {}
    labels, weights, values = scalars(learned, learned.shared, atoms)
    means = (weights * values).sum(axis=2)
    return dict(zip(labels, (means - means[0]).std(axis=0)))


@jit(0, 1)
def _population(method: Method, program: Program, state: State) -> Atoms | None:
    if (atoms := method.population(program, state)) is None:
        return None
    return atoms._replace(values=jax.vmap(partial(with_derived, program, state))(atoms.values))
