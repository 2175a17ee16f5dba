"""LightGBM on a row's inputs and summaries of the rows given, with a second model for the spread.

Each protocol has its own model, trained on episodes of that protocol. The scale, the offset, the
trees' size and their number are chosen by cross-validation over the training tasks.
"""

import itertools
from functools import cache
from typing import Any

import lightgbm
import numpy as np
import pandas as pd
from scipy import stats
from sklearn.model_selection import GroupKFold

from .data import PROTOCOLS, Table, protocols
from .ours import Predict
from .scales import Scale, scales

_EPISODES, _FOLDS = 6, 4
_TREES = [{"num_leaves": 4, "min_data_in_leaf": 10}, {"num_leaves": 16, "min_data_in_leaf": 30}]
_FIXED = {"learning_rate": 0.08, "feature_fraction": 0.8, "num_threads": 1, "verbose": -1}


def lightgbm_peer(table: Table, train: pd.DataFrame, seed: int) -> Predict:
    @cache
    def fitted(protocol: str) -> Any:
        episodes = _episodes(table, train, protocol, seed)
        rows = pd.concat([query for _, query in episodes], ignore_index=True)
        folds = list(GroupKFold(_FOLDS).split(rows, groups=rows[table.task]))
        offsets = ["zero"] if protocol == PROTOCOLS[-1] else ["mean", "nearest"]
        tried = []
        for scale in scales(train[table.target]):
            x = pd.concat([_features(table, scale, *pair) for pair in episodes], ignore_index=True)
            for offset, trees in itertools.product(offsets, _TREES):
                z = scale(rows[table.target]) - x[offset]
                model, held_out = _boost(x, z, folds, trees)
                errors = stats.t(5, x[offset] + held_out, 0.8 * np.std(z - held_out))
                score = scale.predictions(errors, rows[table.target])["log_prob"].mean()
                tried.append((score, scale, offset, model, x, np.asarray(z - held_out)))
        _, scale, offset, model, x, residuals = max(tried, key=lambda one: one[0])
        options = _TREES[0] | {"objective": "gamma", "min_data_in_leaf": 40}
        spread, held_out = _boost(x, np.abs(residuals) + 1e-6, folds, options)
        df, _, width = stats.t.fit(residuals / held_out, floc=0)
        return scale, offset, model, spread, df, width

    def predict(protocol: str, given: pd.DataFrame, query: pd.DataFrame) -> pd.DataFrame:
        scale, offset, model, spread, df, width = fitted(protocol)
        x = _features(table, scale, given, query)
        errors = stats.t(df, x[offset] + model.predict(x), width * spread.predict(x))
        return scale.predictions(errors, query[table.target])

    return predict


def _episodes(table: Table, train: pd.DataFrame, protocol: str, seed: int) -> list[Any]:
    """Only the random rows differ from one episode to the next."""
    n = _EPISODES if protocol == PROTOCOLS[0] else 1
    shuffled = (train.sample(frac=1, random_state=seed + i) for i in range(n))
    return [rest for rows in shuffled for name, *rest in protocols(rows, table) if name == protocol]


def _features(table: Table, scale: Scale, given: pd.DataFrame, query: pd.DataFrame) -> pd.DataFrame:
    x = query[[*table.inputs, *table.attributes]].assign(zero=0.0)
    if not len(given):
        return x
    task, first = table.task, table.inputs[0]
    numeric = list(query[table.inputs].select_dtypes("number"))
    given = given.assign(z=scale(given[table.target]))
    by_task = given.groupby(task)
    dz, dx = (given[k] - by_task[k].transform("mean") for k in ("z", first))
    slope = (dz * dx).groupby(given[task]).sum() / (dx**2).groupby(given[task]).sum()
    summaries = by_task["z"].agg(["mean", "std", "min", "max"]).assign(slope=slope)
    x = x.join(summaries.loc[query[task]].set_axis(query.index))
    pairs = query[[task, first]].reset_index(names="row").merge(given, on=task, suffixes=("_", ""))
    pairs["distance"] = (pairs[f"{first}_"] - pairs[first]).abs()
    nearest = pairs.loc[pairs.groupby("row")["distance"].idxmin()].set_index("row").loc[query.index]
    centres = by_task[numeric].mean().loc[query[task]].set_axis(query.index)
    x = x.join((query[numeric] - nearest[numeric]).add_suffix("_less_nearest"))
    x = x.join((query[numeric] - centres).add_suffix("_less_mean"))
    line = x["slope"] * x[f"{first}_less_nearest"]
    return x.assign(nearest=nearest["z"], gap=nearest["z"] - x["mean"], line=line)


def _boost(x: pd.DataFrame, y: Any, folds: list[Any], options: dict[str, Any]) -> Any:
    """A model with the best number of trees, and its cross-validated predictions."""
    options = _FIXED | options
    stop: Any = [lightgbm.early_stopping(25, verbose=False)]
    data = lightgbm.Dataset(x, y, free_raw_data=False)
    found: Any = lightgbm.cv(options, data, 600, folds, callbacks=stop, return_cvbooster=True)
    n, held_out = found["cvbooster"].best_iteration, np.zeros(len(x))
    for booster, (_, rows) in zip(found["cvbooster"].boosters, folds):
        held_out[rows] = booster.predict(x.iloc[rows], num_iteration=n)
    return lightgbm.train(options, data, n), held_out
