"""Calls that make many predictions: `suggest`, and `evaluate` beside one fit."""

import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit

import metabayes_jax as mb

from . import curves
from .harness import Contender, Trial, Workload

_CANDIDATES, _TRAINING_TASKS = 300, 50
_BINOMIAL = mb.Regression("y", ["x"], family="binomial", trials="n")


def _suggest(tasks: int, goal: str, folder: Path) -> Trial:
    warnings.simplefilter("ignore", mb.MetaBayesWarning)
    prior = mb.fit(mb.Curves("y", ["t"]), curves.simulate(_TRAINING_TASKS, seed=0), task="g")
    posterior = prior.adapt(curves.simulate(tasks, seed=1)[::4])
    places = {"g": np.arange(tasks), "t": np.linspace(0, 20, _CANDIDATES)}
    candidates = pd.MultiIndex.from_product(places.values(), names=places).to_frame(index=False)
    return Trial(partial(posterior.suggest, candidates, goal=goal), lambda x: x["gain"].mean())


def _successes(tasks: int) -> pd.DataFrame:
    random, owner = np.random.default_rng(0), np.repeat(np.arange(tasks), 10)
    intercept, slope = random.normal([[-0.5], [0.6]], [[0.8], [0.3]], (2, tasks))[:, owner]
    x, n = random.normal(size=len(owner)), random.integers(5, 30, len(owner))
    y = random.binomial(n, expit(intercept + slope * x))
    return pd.DataFrame({"g": owner, "x": x, "n": n, "y": y})


def _fit(folder: Path) -> Trial:
    fit = partial(mb.fit, _BINOMIAL, _successes(60), task="g")
    return Trial(fit, lambda prior: prior.info["log_evidence"])


def _evaluate(folder: Path) -> Trial:
    evaluate = partial(mb.evaluate, _BINOMIAL, _successes(60), task="g", folds=3, progress=False)
    return Trial(evaluate, lambda scores: scores["log_loss"].iloc[0])


def workloads(shrink: int) -> list[Workload]:
    tasks, other = max(100 // shrink, 2), partial(Contender, checked=False)
    return [
        Workload(
            "suggest",
            f"suggest under Curves: {tasks} tasks of {_CANDIDATES} candidates",
            [other(f"goal={goal!r}", partial(_suggest, tasks, goal)) for goal in ("learn", "max")],
        ),
        Workload(
            "evaluate",
            "600 binomial rows",
            [other("one fit", _fit), other("evaluate, with three folds", _evaluate)],
            twins_once=True,
        ),
    ]
