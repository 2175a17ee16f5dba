"""GPBoost: boosted trees for the mean, beside random effects and a Gaussian process in time.

The scale, the covariance, the trees' size and their number are chosen for each protocol, on a
quarter of the training tasks that are held out.
"""

import itertools
from functools import cache
from typing import Any, NamedTuple

import gpboost
import numpy as np
import pandas as pd
from scipy import stats

from .data import Table, protocols
from .ours import Predict
from .scales import Scale, scales

_ROUNDS = (10, 20, 40, 80, 160, 320)
_LEAVES = (3, 12)
FIXED = {"learning_rate": 0.1, "line_search_step_length": True, "verbose": -1}


class Setting(NamedTuple):
    """`process` adds an exponential covariance in time to each task's intercept and slope."""

    scale: Scale
    process: bool
    leaves: int


def gpboost_peer(table: Table, train: pd.DataFrame, seed: int) -> Predict:
    ids = np.random.default_rng(seed).permutation(train[table.task].unique())
    held = train[table.task].isin(ids[: round(len(ids) / 4)])
    grid = scales(train[table.target]), {False, bool(table.time)}, _LEAVES
    scores: dict[str, dict[Any, float]] = {}
    for setting in itertools.starmap(Setting, itertools.product(*grid)):
        fitted = _fit(table, train[~held], setting, _ROUNDS[-1])
        for (name, *rows), n in itertools.product(protocols(train[held], table), _ROUNDS):
            scores.setdefault(name, {})[setting, n] = fitted(n, *rows)["log_prob"].mean()
    refit = cache(lambda setting, n: _fit(table, train, setting, n))

    def predict(protocol: str, given: pd.DataFrame, query: pd.DataFrame) -> pd.DataFrame:
        setting, n = pd.Series(scores[protocol].values(), [*scores[protocol]]).idxmax()
        return refit(setting, n)(n, given, query)

    return predict


def _fit(table: Table, train: pd.DataFrame, setting: Setting, rounds: int) -> Any:
    """A function of the number of trees to use, the rows given and the rows to predict."""
    first, columns = train[table.inputs[0]], [*table.inputs, *table.attributes]

    def effects(rows: pd.DataFrame, suffix: str = "") -> dict[str, Any]:
        x, task = ((rows[first.name] - first.mean()) / first.std()).to_numpy(), rows["_task"]
        found = {"group_data": task, "group_rand_coef_data": x}
        found |= {"gp_coords": x, "cluster_ids": task} if setting.process else {}
        return {name + suffix: np.asarray(values) for name, values in found.items()}

    def covariance(rows: pd.DataFrame) -> Any:
        options = {"cov_function": "exponential", "matrix_inversion_method": "cholesky"}
        return gpboost.GPModel(
            **effects(rows), ind_effect_group_rand_coef=[1], num_parallel_threads=1, **options
        )

    train = train.assign(_task=pd.factorize(train[table.task])[0])
    model, parameters = covariance(train), []
    trees = gpboost.train(
        FIXED | {"num_leaves": setting.leaves, "min_data_in_leaf": 8, "num_threads": 1},
        gpboost.Dataset(train[columns], setting.scale(train[table.target])),
        rounds,
        model,
        callbacks=[lambda _: parameters.append(model.get_cov_pars(format_pandas=False))],
    )

    def predict(n: int, given: pd.DataFrame, query: pd.DataFrame) -> pd.DataFrame:
        # The model needs some rows, so with none given it gets those of a task of its own.
        given = given if len(given) else train[train["_task"] == 0]
        ids = pd.factorize(pd.concat([given, query])[table.task])[0]
        given, query = given.assign(_task=ids[: len(given)]), query.assign(_task=ids[len(given) :])
        before, mean = (
            trees.predict(rows[columns], num_iteration=n, ignore_gp_model=True)
            for rows in (given, query)
        )
        found = covariance(given).predict(
            y=setting.scale(given[table.target]) - before,
            cov_pars=parameters[min(n, len(parameters)) - 1],
            predict_var=True,
            **effects(query, "_pred"),
        )
        normal = stats.norm(mean + found["mu"], np.sqrt(found["var"]))
        return setting.scale.predictions(normal, query[table.target])

    return predict
