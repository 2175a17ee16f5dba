"""The summary of a prior: how each site varies between tasks, and how well that is known."""

from functools import partial

import jax
import numpy as np
import pandas as pd
from scipy.special import chdtri, expit, logit, ndtri

from ..kernels.axes import take
from ..methods.population import Draws
from ..methods.results import Atoms
from ..runtime.compilation import jit
from . import summaries
from .learned import Fit, Learned

_OF_MEAN, _OF_SD = ["mean_lower", "mean_upper"], ["sd_lower", "sd_upper"]


def prior_summary(learned: Learned, level: float) -> pd.DataFrame:
    held, population = learned.between_tasks, learned.population
    winsorise = population.has_tails()
    sites, (values,) = summaries.site_table(held, held.prior_belief, level, winsorise=winsorise)
    frame = pd.DataFrame(values, pd.Index(sites, name="site"), summaries.COLUMNS)
    frame["scope"] = ["shared" if summaries.is_shared(learned, s) else "task" for s in sites]
    for site, effect in summaries.effects(learned, level).items():
        frame.loc[site] = [*effect, "shared"]
    atoms, kind = jax.device_get(_draws(learned.on_device)), population.draws_are()
    tails = np.array([0.5 - level / 2, 0.5 + level / 2])
    has_draws = atoms is not None and len(atoms.log_weights) > 1
    if not has_draws or kind is Draws.SIGMA_POINTS:
        errors = _moments(learned, atoms)[0].std(ddof=0) if has_draws else None
        frame[_OF_MEAN] = _normal_intervals(learned, frame, errors, tails)
        frame[_OF_SD] = _balanced_sd_intervals(learned, frame, tails)
    elif kind is Draws.SAMPLING:
        means, sds = _moments(learned, atoms)
        wald = pd.DataFrame({p: means.mean() + ndtri(p) * means.std(ddof=0) for p in tails})
        frame[_OF_MEAN] = wald.where(_is_normal(learned, atoms), means.quantile(tails).T)
        frame[_OF_SD] = sds.quantile(tails).T
    else:
        _describe_draws(frame, *_moments(learned, atoms), level)
    return frame.reset_index()


def _moments(learned: Learned, atoms: Atoms) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Each site's mean and SD between tasks, with a row for each value of the prior."""
    labels, weights, values = summaries.scalars(learned, atoms)
    mean, sd = summaries.atom_moments(weights, values)
    return pd.DataFrame(mean[..., 0], columns=labels), pd.DataFrame(sd[..., 0], columns=labels)


def _is_normal(learned: Learned, atoms: Atoms) -> pd.Series:
    """Which rows of the summary are made from normal sites alone. A NaN marks any other site."""
    normal, one = learned.population.normal_sites(), take(atoms, np.s_[:1, :1])
    unknown = jax.tree.map(lambda x: np.full(x.shape, np.nan), one.values)
    marked = unknown | {site: x for site, x in one.values.items() if site in normal}
    return _moments(learned, one._replace(values=marked))[0].iloc[0].notna()


def _describe_draws(
    frame: pd.DataFrame, means: pd.DataFrame, sds: pd.DataFrame, level: float
) -> None:
    """Add the quantiles of equally likely draws. A shared value is its own mean."""
    shared = frame.index[frame["scope"] == "shared"]
    uncertain = shared.intersection(means.columns[means.max() > means.min()])
    values = means[uncertain].to_numpy().T[None]
    weights = np.full((1, 1, len(means)), 1 / len(means))
    frame.loc[uncertain, summaries.COLUMNS] = summaries.summarise(weights, values, level, True)[0]
    tails = [0.5 - level / 2, 0.5 + level / 2]
    frame[_OF_MEAN], frame[_OF_SD] = (x.quantile(tails).T for x in (means, sds))
    frame.loc[shared, _OF_MEAN] = frame.loc[shared, ["lower", "upper"]].to_numpy()
    frame.loc[shared, _OF_SD] = frame.loc[shared, ["sd", "sd"]].to_numpy()


def _normal_intervals(
    learned: Learned, frame: pd.DataFrame, errors: pd.Series | None, tails: np.ndarray
) -> np.ndarray:
    """For each mean, on the log or logit scale if its site is bounded.

    One that has no standard error gets that of a balanced design.
    """
    known, mean = pd.Series(errors, frame.index, float).to_numpy(), frame[["mean"]].to_numpy()
    balanced = frame["sd"] * np.sqrt((1 + _error_variance(learned)) / learned.info["tasks"])
    is_written = learned.info.get("steps") == 0  # and so has no error
    error = np.where(np.isnan(known), 0.0 if is_written else balanced, known)
    reach, (low, high) = np.outer(error, ndtri(tails)), _bounds(learned, frame)
    with np.errstate(all="ignore"):
        share = (mean - low) / (high - low)
        inside = expit(logit(share) + reach / (high - low) / share / (1 - share))
        above = low + (mean - low) * np.exp(reach / (mean - low))
        found = np.where(np.isfinite(high), low + (high - low) * inside, above)
    found = np.where(np.isfinite(low) & (reach != 0), found, mean + reach)
    # A shared value is its own mean, and may have an interval but no standard error.
    own = (frame["scope"] == "shared") & (frame["lower"] < frame["upper"]) & np.isnan(known)
    return np.where(own.to_numpy()[:, None], frame[["lower", "upper"]], found)


def _bounds(learned: Learned, frame: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Those of each row's site, as columns; infinite if the row is in units that pass them."""
    sites = learned.program.latents | learned.program.params
    names, free = frame.index.str.partition("[", expand=False).str[0], (-np.inf, np.inf)
    low, high = np.array([sites[k].bounds if k in sites else free for k in names]).reshape(-1, 2).T
    low = np.where(frame["lower"] > low, low, -np.inf)
    high = np.where(frame["upper"] < high, high, np.inf)
    return low[:, None], high[:, None]


def _error_variance(learned: Learned) -> float:
    """Of one task's own estimate, over the variance between tasks."""
    info = learned.info
    return info.get("rows_worth", 0.0) * info["tasks"] / info["rows"]


def _balanced_sd_intervals(learned: Learned, frame: pd.DataFrame, tails: np.ndarray) -> np.ndarray:
    """In a balanced design, the variance of the tasks' own estimates is a scaled chi-squared."""
    error, freedom = _error_variance(learned), max(learned.info["tasks"] - 1, 1)
    factors = np.sqrt(np.maximum((1 + error) * freedom / chdtri(freedom, tails) - error, 0))
    estimated = (frame[["scope"]] == "task").to_numpy() & bool(learned.info.get("steps", 1))
    written = {*learned.program.latents.kept} - learned.program.analysis.nested
    estimated &= ~frame.index.str.replace(r"\[.*", "", regex=True).isin(written)[:, None]
    return frame[["sd"]].to_numpy() * np.where(estimated, factors, 1.0)


@jit()
def _draws(fit: Fit) -> Atoms | None:
    if (atoms := fit.population.draws()) is None:
        return None
    return atoms._replace(values=jax.vmap(partial(summaries.with_derived, fit))(atoms.values))
