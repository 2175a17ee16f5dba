"""Each contender on each family, split and protocol; and the summaries of those scores."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd

import metabayes_jax as mb

from .data import PROTOCOLS, Family, protocols, split_tasks
from .networks import NETWORKS
from .sample_covariance import SampleCovariance

CURVES, STATIONARY, SAMPLE = "Curves", "stationary", "sample covariance"
# From the rows given and the rows to score: `mean`, `lower`, `upper` and `log_prob`.
Predict = Callable[[pd.DataFrame, pd.DataFrame], pd.DataFrame]


def _curves(family: Family, train: pd.DataFrame) -> Predict:
    prior = mb.fit(mb.Curves("y", family.features), train, task="task", time=family.time)
    return lambda given, query: prior.adapt(given).predict(query)


def _stationary(family: Family, train: pd.DataFrame) -> Predict:
    """`Curves` with the steps that learn how tasks differ taken out."""
    steps = dict.fromkeys(("learn_modes", "learn_series"), mock.Mock(return_value=None))
    with mock.patch.multiple("metabayes_jax.methods.process.fit", **steps):
        return _curves(family, train)


def _sample_covariance(family: Family, train: pd.DataFrame) -> Predict:
    """It is tuned for each protocol, on training tasks that are given the same points."""

    def predict(given: pd.DataFrame, query: pd.DataFrame) -> pd.DataFrame:
        points = [own.to_numpy() for _, own in given.groupby("task")["point"]]
        return SampleCovariance.tuned(train, points).predict(given, query)

    return predict


CONTENDERS = {CURVES: _curves, STATIONARY: _stationary, SAMPLE: _sample_covariance} | NETWORKS


def scores(
    family: Family, folder: Path, name: str, splits: int, tasks: int
) -> Iterator[dict[str, Any]]:
    """A network is trained for random rows, and so is scored on those alone."""
    frame = family.load(folder)
    for split in range(splits):
        train, test = split_tasks(frame, split, tasks)
        predict = CONTENDERS[name](family, train)
        for protocol, given, query in protocols(test, family):
            if name in NETWORKS and protocol != PROTOCOLS[0]:
                continue
            found, y = predict(given, query), query["y"]
            yield {
                "protocol": protocol,
                "split": split,
                "log_prob": found["log_prob"].mean(),
                "RMSE": np.sqrt(np.mean((found["mean"] - y) ** 2)),
                "cover": y.between(found["lower"], found["upper"]).mean(),
            }


def by_family(found: pd.DataFrame) -> pd.DataFrame:
    """Means over splits, with a column for each contender and measure."""
    groups = found.groupby(["family", "protocol", "contender"], sort=False)
    return groups[["log_prob", "RMSE", "cover"]].mean().unstack(sort=False)


def overall(families: pd.DataFrame) -> pd.DataFrame:
    """The gain is over `stationary`, and each family counts once. The shortfall is from the better
    of `stationary` and the sample covariance.
    """
    log_prob, cover = families["log_prob"], families["cover"]
    gain = log_prob.sub(log_prob[STATIONARY], axis=0).groupby("family").mean().mean()
    shortfall = log_prob.sub(log_prob[[STATIONARY, SAMPLE]].max(axis=1), axis=0).min()
    columns = {"gain": gain, "worst shortfall": shortfall, "cover": cover.mean()}
    return pd.DataFrame(columns | {"least cover": cover.min()})
