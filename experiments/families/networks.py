"""The contenders that train a network. A fifth of the training tasks choose how long they train."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from jax import Array
from scipy.stats import norm

import metabayes_jax as mb

from ..sinusoid.contenders import hidden, network
from .data import SHOTS, Family

_STEPS = (250, 1000, 4000, 16_000, 64_000)
_VALIDATION_FOLDS, _WIDTH = 5, 40


def _headless_network(x: Array, y: Array | None = None) -> None:
    """With a prior on the noise that suits a standardised target."""
    weights = numpyro.sample("weights", dist.Normal(0.0, 1.0).expand([_WIDTH]))
    mean = hidden(x) @ weights + numpyro.sample("bias", dist.Normal(0.0, 1.0))
    numpyro.sample("y", dist.Normal(mean, numpyro.sample("noise", dist.LogNormal(-1.0))), obs=y)


def _tasks(family: Family, units: pd.DataFrame, rows: pd.DataFrame) -> mb.Tasks:
    """Standardised, and in the order of their ids."""
    scaled = (rows[units.columns] - units.loc["mean"]) / units.loc["std"]
    ids, parts = zip(*scaled.groupby(rows["task"]))
    x, y = ([part[names].to_numpy() for part in parts] for names in (family.inputs, "y"))
    return mb.Tasks.from_arrays(ids=ids, x=x, y=y)


def _trained(model: Any, method: Any, point: bool, family: Family, train: pd.DataFrame) -> Callable:
    """Training is made four times as long until the validation tasks' log-density falls.

    A `point` predictor is given its validation error as a constant SD.
    """
    units = train[[*family.inputs, "y"]].agg(["mean", "std"])
    tasks, (centre, unit) = partial(_tasks, family, units), units["y"]
    held_out = train["task"].isin(train["task"].unique()[::_VALIDATION_FOLDS])
    first = (validation := train[held_out]).groupby("task").cumcount() < SHOTS

    def predict(prior: Any, sd: float, given: pd.DataFrame, query: pd.DataFrame) -> pd.DataFrame:
        found = prior.adapt(tasks(given)).predict(tasks(query), level=None if point else 0.9)
        found.index = query.sort_values("task", kind="stable").index
        if point:
            noise = norm(found["mean"], sd)
            found["lower"], found["upper"] = noise.interval(0.9)
            found["log_prob"] = noise.logpdf((query["y"][found.index] - centre) / unit)
        placed = found[["mean", "lower", "upper"]] * unit + centre
        return placed.assign(log_prob=found["log_prob"] - np.log(unit)).loc[query.index]

    rows, tried = (validation[first], validation[~first]), dict[Callable, float]()
    for steps in _STEPS:
        prior = mb.fit(model, tasks(train[~held_out]), method=method, steps=steps)
        errors = predict(prior, 1.0, *rows)["mean"] - rows[1]["y"]
        fitted = partial(predict, prior, np.sqrt(np.mean(errors**2)) / unit)
        tried[fitted] = fitted(*rows)["log_prob"].mean()
        if tried[fitted] < max(tried.values()):
            break
    return max(tried, key=tried.__getitem__)


def learned_features(family: Family, train: pd.DataFrame) -> Callable:
    """It holds out tasks and stops by itself."""
    model = mb.Regression("y", family.inputs, hidden=(_WIDTH, _WIDTH))
    prior = mb.fit(model, train, task="task", method=mb.Conjugate(shots=SHOTS))
    return lambda given, query: prior.adapt(given).predict(query)


NETWORKS: dict[str, Callable] = {
    "learned features": learned_features,
    "MAML": partial(_trained, network, mb.baselines.MAML(shots=SHOTS, queries=10), True),
    "Attentive": partial(
        _trained, _headless_network, mb.baselines.Attentive(shots=SHOTS, queries=10), False
    ),
}
