"""`Curves` beside GPBoost: a shared curve, and for each task a level and a process in time."""

import warnings
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

import metabayes_jax as mb

from .harness import Contender, Trial, Workload

_ROWS, _GIVEN, _NEW_TASKS, _ROUNDS = 20, 12, 200, 50


def simulate(tasks: int, seed: int) -> pd.DataFrame:
    random = np.random.default_rng(seed)
    t = np.arange(_ROWS) + random.uniform(0, 0.6, (tasks, _ROWS))
    walk = (0.3 * np.sqrt(np.diff(t, prepend=0)) * random.normal(size=t.shape)).cumsum(axis=1)
    y = random.normal(2 * np.sin(t / 3) + random.normal(size=(tasks, 1)) + walk, 0.3)
    return pd.DataFrame({"g": np.repeat(np.arange(tasks), _ROWS), "t": t.ravel(), "y": y.ravel()})


def _split() -> tuple[pd.DataFrame, pd.DataFrame]:
    new = simulate(_NEW_TASKS, seed=1)
    return new[new["t"] < _GIVEN], new[new["t"] >= _GIVEN]


def _ours(tasks: int, folder: Path) -> Trial:
    warnings.simplefilter("ignore", mb.MetaBayesWarning)
    history, (given, query) = simulate(tasks, seed=0), _split()

    def run() -> Any:
        return mb.fit(mb.Curves("y"), history, task="g", time="t").adapt(given).predict(query)

    return Trial(run, lambda found: -found["log_prob"].mean())


def _gpboost(tasks: int, folder: Path) -> Trial:
    import gpboost

    history, (given, query) = simulate(tasks, seed=0), _split()

    def effects(rows: pd.DataFrame, suffix: str = "") -> dict[str, Any]:
        found = {"group_data": rows["g"], "gp_coords": rows["t"], "cluster_ids": rows["g"]}
        return {name + suffix: values.to_numpy() for name, values in found.items()}

    def run() -> Any:
        model, new = (
            gpboost.GPModel(**effects(rows), cov_function="exponential")
            for rows in (history, given)
        )
        options = {"learning_rate": 0.1, "line_search_step_length": True, "num_leaves": 12}
        data = gpboost.Dataset(history[["t"]], history["y"])
        trees = gpboost.train(options | {"verbose": -1}, data, _ROUNDS, model)
        before, mean = (trees.predict(rows[["t"]], ignore_gp_model=True) for rows in (given, query))
        found = new.predict(
            y=given["y"].to_numpy() - before,
            cov_pars=model.get_cov_pars(format_pandas=False),
            predict_var=True,
            **effects(query, "_pred"),
        )
        return stats.norm.logpdf(query["y"], mean + found["mu"], np.sqrt(found["var"]))

    return Trial(run, lambda log_prob: -log_prob.mean())


def workloads(shrink: int) -> list[Workload]:
    tasks = max(2000 // shrink, 50)
    contenders = [
        Contender("metabayes", partial(_ours, tasks)),
        Contender(f"GPBoost, {_ROUNDS} trees", partial(_gpboost, tasks), "gpboost", checked=False),
    ]
    title = f"Curves: fit {tasks:,} tasks x {_ROWS} rows, and forecast {_NEW_TASKS} new ones"
    return [Workload("curves", title, contenders)]
