"""Tuning a new data set from earlier tuning runs, one setting at a time."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

import metabayes_jax as mb

from .data import SHOTS, Family
from .sample_covariance import SampleCovariance

TRIALS, FOLDS = 10, 5
_DEEPAR_TRIALS, _ONLY_TRAINING = 100, "wiki-rolling"

# From the rows measured and the rows left, the index of each task's next row.
Choose = Callable[[pd.DataFrame, pd.DataFrame], pd.Index]


def curves(features: list[str], train: pd.DataFrame, goal: str = "max") -> Choose:
    prior = mb.fit(mb.Curves("y", features), train, task="task")

    def choose(measured: pd.DataFrame, left: pd.DataFrame) -> pd.Index:
        belief = prior.adapt(measured) if len(measured) else prior
        return belief.suggest(left.drop(columns="y"), goal=goal).index

    return choose


def sample_covariance(features: list[str], train: pd.DataFrame) -> Choose:
    """Expected improvement. The first setting is the best on average."""
    rng, points = np.random.default_rng(0), train["point"].nunique()
    peer = SampleCovariance.tuned(train, [rng.choice(points, SHOTS, False) for _ in range(40)])

    def best(measured: pd.DataFrame, left: pd.DataFrame) -> Any:
        own = measured[measured["task"] == left["task"].iloc[0]]
        given = own["point"].to_numpy(), own["y"].to_numpy()
        location, scale, df = peer.conditional(*given, left["point"].to_numpy())
        if own.empty:
            return left.index[location.argmax()]
        z = (location - own["y"].max()) / scale
        gain = z * stats.t.cdf(z, df) + (df + z**2) / (df - 1) * stats.t.pdf(z, df)
        return left.index[(scale * gain).argmax()]

    return lambda measured, left: pd.Index([best(measured, x) for _, x in left.groupby("task")])


CONTENDERS = {"Curves": curves, "sample covariance": sample_covariance}


def _regrets(choose: Choose, test: pd.DataFrame, trials: int) -> Iterator[pd.Series]:
    """After each trial, how far each task's best row so far falls short of its best of all."""
    best, measured = test.groupby("task")["y"].max(), test[:0]
    regret = pd.Series(np.inf, best.index)
    for _ in range(trials):
        left = test.drop(measured.index)
        if len(left := left[left["task"].map(regret) > 0]):
            measured = pd.concat([measured, test.loc[choose(measured, left)]])
            regret = best - measured.groupby("task")["y"].max()
        yield regret


def random_regrets(y: np.ndarray, trials: int, replace: bool) -> np.ndarray:
    """The expected regret of random search, after each trial."""
    n, draws = len(y), np.arange(1, trials + 1)[:, None]
    lowest = np.arange(n + 1)  # the chance that all draws are among so many of the worst rows
    within = (lowest / n) ** draws if replace else stats.hypergeom.pmf(draws, n, lowest, draws)
    return y.max() - np.diff(within) @ np.sort(y)


def search(family: Family, folder: Path, name: str, folds: int) -> pd.DataFrame:
    """The regret of each task after each trial, in percent of the task's range."""
    frame = family.load(folder)
    ids, found = np.random.default_rng(0).permutation(np.unique(frame["task"])), []
    for fold in range(folds):
        tested = frame["task"].isin(ids[fold::FOLDS])
        test = frame[tested]
        if name == "random search":
            each = partial(random_regrets, trials=TRIALS, replace=False)
            regrets = pd.DataFrame({k: each(x.to_numpy()) for k, x in test.groupby("task")["y"]}).T
        else:
            choose = CONTENDERS[name](list(family.features), frame[~tested])
            regrets = pd.concat([*_regrets(choose, test, TRIALS)], axis=1, ignore_index=True)
        found.append(100 * regrets.div(test.groupby("task")["y"].agg(np.ptp), axis=0))
    return pd.concat(found)


def deepar(folder: Path, tasks: int | None) -> Iterator[dict[str, Any]]:
    """For each task left out, the mean over trials of 1 less the regret over random search's."""
    frame = pd.read_csv(folder / "deepar.csv.gz").rename(columns={"metric_CRPS": "y"})
    features = list(frame.filter(like="hp_"))
    for task in np.setdiff1d(frame["task"], [_ONLY_TRAINING])[:tasks]:
        lowest = curves(features, frame[frame["task"] != task], goal="min")
        test = frame[frame["task"] == task].assign(y=lambda rows: -rows["y"])

        def choose(measured: pd.DataFrame, left: pd.DataFrame, lowest: Choose = lowest) -> pd.Index:
            return lowest(measured.assign(y=-measured["y"]), left)

        regrets = pd.concat([*_regrets(choose, test, _DEEPAR_TRIALS)]).to_numpy()
        random = random_regrets(test["y"].to_numpy(), _DEEPAR_TRIALS, replace=True)
        yield {"task": task, "improvement": np.mean(1 - regrets / random)}
