"""A prior that learns from five batches of 40 tasks in turn, against one fit of all 200."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import pandas as pd

import metabayes_jax as mb

from . import common
from .resources import seconds

_BATCHES, _TASKS, _TEST_TASKS, _SHOTS = 5, 40, 600, 3


def lines(tasks: int, random: np.random.Generator, *, counts: bool = False) -> pd.DataFrame:
    """Correlated intercepts and slopes, and a column `w` whose effect all tasks share."""
    task = np.repeat(np.arange(tasks), 8)
    a, b = random.multivariate_normal([1, -0.5], [[0.6, 0.15], [0.15, 0.15]], tasks)[task].T
    x, w = random.uniform(-2, 2, (2, len(task)))
    mean = a + b * x + 0.3 * w
    y = random.poisson(np.exp(mean)) if counts else random.normal(mean, 0.5)
    return pd.DataFrame({"task": task, "x": x, "w": w, "y": y})


def curves(tasks: int, random: np.random.Generator, *, shapes: int = 0) -> pd.DataFrame:
    """A shared wave, a level and a random walk; then a wave of a task's own, and a bump in some."""
    t = np.arange(12) + random.uniform(0, 0.6, (tasks, 12))
    walk = (np.sqrt(np.diff(t, prepend=0)) * random.normal(size=t.shape)).cumsum(axis=1)
    level, size = random.normal(size=(2, tasks, 1))
    y = 20 + 3 * np.sin(t / 2) + level + (0.12 if shapes else 0.4) * walk
    y += (shapes > 0) * size * np.cos(t)
    y += (shapes > 1) * 3 * (random.random((tasks, 1)) < 0.4) * np.exp(-((t - 7) ** 2) / 2)
    columns = {"t": t.ravel(), "y": random.normal(y, 0.2).ravel()}
    return pd.DataFrame({"task": np.repeat(np.arange(tasks), 12), **columns})


_NORMAL = mb.Regression("y", ["x"], shared=["w"])
_ONE_NOISE = mb.Regression("y", ["x"], shared=["w"], noise="shared")
_COUNTS = mb.Regression("y", ["x"], shared=["w"], family="poisson")
_COUNTED = partial(lines, counts=True)
CASES: dict[str, tuple[Callable[..., pd.DataFrame], Any, dict[str, Any]]] = {
    "normal, Conjugate": (lines, _NORMAL, {}),
    "normal, Grid": (lines, _ONE_NOISE, {"method": mb.Grid()}),
    "counts, Laplace": (_COUNTED, _COUNTS, {}),
    "counts, Variational": (_COUNTED, _COUNTS, {"method": mb.Variational()}),
    "counts, Grid": (_COUNTED, _COUNTS, {"method": mb.Grid()}),
    "curves": (curves, mb.Curves("y"), {"time": "t"}),
    "curves with a mode": (partial(curves, shapes=1), mb.Curves("y"), {"time": "t"}),
    "curves of two kinds": (partial(curves, shapes=2), mb.Curves("y"), {"time": "t"}),
}


def log_density(prior: mb.Prior, test: pd.DataFrame) -> float:
    first = test.groupby("task").cumcount() < _SHOTS
    with warnings.catch_warnings(action="ignore", category=mb.MetaBayesWarning):
        return prior.adapt(test[first]).predict(test[~first], level=None)["log_prob"].mean()


def _seconds(work: Callable[[], object]) -> float:
    """Once it is compiled."""
    work()
    return seconds(work)


def _run(name: str, seed: int) -> dict[str, float]:
    (simulate, model, options), random = CASES[name], np.random.default_rng(seed)
    whole, test = simulate(_BATCHES * _TASKS, random), simulate(_TEST_TASKS, random)
    first, *later = (batch for _, batch in whole.groupby(whole["task"] // _TASKS))
    fit: Callable[[pd.DataFrame], mb.Prior] = partial(mb.fit, model, **options)
    priors = [fit(first), fit(whole)]
    learned = reduce(mb.Prior.learn, later, priors[0])
    alone, together, in_turn = (log_density(prior, test) for prior in (*priors, learned))
    ratio = _seconds(partial(priors[0].learn, later[0])) / _seconds(partial(fit, later[0]))
    return {"first batch": alone - together, "five batches": in_turn - together, "time": ratio}


def main(argv: Sequence[str] | None = None) -> pd.DataFrame:
    arguments = common.parser("batches", __doc__).parse_args(argv)
    names, seeds = ([*CASES][:1], 1) if arguments.quick else (CASES, 5)
    runs = {name: pd.DataFrame([_run(name, seed) for seed in range(seeds)]) for name in names}
    table = pd.DataFrame({name: found.mean() for name, found in runs.items()}).T
    table.insert(2, "worst", [found["five batches"].min() for found in runs.values()])
    title = "Log-density of a row, less that under a fit of all tasks; and time over a fit's"
    common.publish(table, title, arguments.out / "batches.csv")
    return table


if __name__ == "__main__":
    main()
