"""Simulated tasks whose truth is known: how often does what is given a chance of p happen?"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit

import metabayes_jax as mb

_NEW, _GROUP, _BINS = 16, 4, 5
Chances = Iterator[tuple[str, Any, Any]]  # a question, its chances, and whether each came true


def _is_best(values: pd.Series, groups: pd.Series) -> pd.Series:
    return values == values.groupby(groups).transform("max")


def lines(random: np.random.Generator, training: int, method: Any) -> Chances:
    """Lines with noise of their own. Each replicate has its own population."""
    sd, mean = random.uniform(0.3, 1.5, 2), random.normal(0, 0.5, 2)

    def tasks(n: int, rows: int) -> pd.DataFrame:
        level, slope = random.normal(mean, sd, (n, 2)).T.repeat(rows, axis=1)
        x, noise = random.uniform(-1, 1, n * rows), random.lognormal(0, 0.25, n).repeat(rows)
        found = pd.DataFrame({"task": np.arange(n).repeat(rows), "x": x, "slope": slope})
        return found.assign(truth=level + slope * x, y=random.normal(level + slope * x, noise))

    model = mb.Regression("y", ["x"], noise="task" if method is None else "shared")
    prior = mb.fit(model, history := tasks(training, 8), method=method)
    new = tasks(_NEW, 4)
    asked = new[3::4].assign(group=lambda rows: rows["task"] // _GROUP)
    posterior = prior.adapt(new.drop(asked.index))
    # A fixed limit lies near the true mean in every replicate, which no prior is told.
    pooled = np.polyfit(history["x"], history["y"], 1)
    asked = asked.assign(fixed=0.5, past=np.polyval(pooled, asked["x"]))
    for limit, slope in (("fixed", 0.0), ("past", pooled[0])):
        for name, noise, truth in (("a new row", True, "y"), ("its mean", False, "truth")):
            found = posterior.predict(asked, level=None, above=limit, noise=noise)["p_above"]
            yield f"lines, {limit}: p_above, {name}", found, asked[truth] > asked[limit]
        found = posterior.summary(above=slope).query("site == 'x'")["p_above"]
        yield f"lines, {limit}: p_above, a slope", found, asked["slope"] > slope
    at_one = asked.assign(x=1.0, truth=asked["truth"] + asked["slope"] * (1 - asked["x"]))
    for name, rows in (("at one x", at_one), ("each at its own x", asked)):
        found = posterior.compare(rows, by="group")["p_best"]
        yield f"lines: p_best of four tasks, {name}", found, _is_best(rows["truth"], rows["group"])


def rates(random: np.random.Generator, training: int, method: Any) -> Chances:
    """Experiments with two arms of 200 trials, and a lift that differs from one to the next."""
    mean, sd = random.normal([-2, 0], [0.5, 0.1]), random.uniform([0.3, 0.1], [0.8, 0.5])

    def tasks(n: int) -> pd.DataFrame:
        level, lift = random.normal(mean, sd, (n, 2)).T.repeat(2, axis=1)
        rate = expit(level + lift * (arm := np.tile([0, 1], n)))
        found = {"task": np.arange(n).repeat(2), "arm": arm, "truth": rate, "trials": 200}
        return pd.DataFrame(found | {"y": random.binomial(200, rate)})

    model = mb.Regression("y", ["arm"], family="binomial", trials="trials")
    prior, new = mb.fit(model, tasks(training), method=method), tasks(_NEW)
    posterior, asked = prior.adapt(new), new[["task", "arm"]]
    found = posterior.predict(asked, level=None, above=0.12, noise=False)
    yield "rates: p_above", found["p_above"], new["truth"] > 0.12
    found = posterior.compare(asked, by="task")
    yield "rates: p_best of two arms", found["p_best"], _is_best(new["truth"], new["task"])


def gaps(
    simulate: Callable[..., Chances], training: int, replicates: int, method: Any = None
) -> pd.DataFrame:
    """For each question, between the mean chance and the frequency in five bins of equal width:
    the mean gap over all chances (the expected calibration error), and the largest.
    """
    records = pd.concat(
        pd.DataFrame({"question": name, "chance": np.array(p), "true": np.array(happened)})
        for seed in range(replicates)
        for name, p, happened in simulate(np.random.default_rng(seed), training, method)
    )
    bins = np.minimum(records["chance"].to_numpy() * _BINS, _BINS - 1).astype(int)
    errors = (records["true"] - records["chance"]).groupby([records["question"].to_numpy(), bins])
    mean = errors.sum().abs().groupby(level=0).sum() / errors.size().groupby(level=0).sum()
    return pd.DataFrame({"mean": mean, "largest": errors.mean().abs().groupby(level=0).max()})


def study(replicates: int) -> pd.DataFrame:
    plug_in = {lines: mb.Conjugate(calibrate=False), rates: mb.Laplace(calibrate=False)}
    columns = {
        f"{label}, {n} tasks": pd.concat(
            gaps(simulate, n, replicates, method if label == "mixed model" else None)
            for simulate, method in plug_in.items()
        )
        for label, n in (("default", 5), ("mixed model", 5), ("default", 200))
    }
    return pd.concat(columns, axis=1)
