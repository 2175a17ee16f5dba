"""Simulated tables for every family, and the comparison of two fits' answers."""

import warnings

import numpy as np
import pandas as pd
from scipy.special import expit

import metabayes_jax as mb

COUNTS = (
    "poisson",
    "negative_binomial",
    "zero_inflated_poisson",
    "zero_inflated_negative_binomial",
)
FAMILIES = ("normal", "student_t", "lognormal", "gamma", "beta", "bernoulli", "binomial", "ordinal")
FAMILIES += COUNTS
NOISE, ROWS, GIVEN, TRIALS = 0.4, 8, 5, 10


def observed(family, predictor, random):
    """Targets whose linear predictor is near 0."""
    n, noise = len(predictor), NOISE * random.normal(size=len(predictor))
    if family in COUNTS:
        frailty = random.gamma(6, 1 / 6, n) if "negative" in family else 1
        kept = random.random(n) > 0.2 * ("zero" in family)
        return random.poisson(8 * np.exp(predictor) * frailty) * kept
    return {
        "normal": lambda: predictor + noise,
        "student_t": lambda: predictor + NOISE * random.standard_t(4, n),
        "lognormal": lambda: np.exp(predictor + noise),
        "gamma": lambda: random.gamma(6, np.exp(predictor) / 6),
        "beta": lambda: random.beta(25 * expit(predictor), 25 * expit(-predictor)),
        "bernoulli": lambda: random.binomial(1, expit(2 * predictor)),
        "binomial": lambda: random.binomial(TRIALS, expit(predictor)),
        "ordinal": lambda: np.digitize(2 * predictor + random.logistic(size=n), [-1.5, 0, 1.5]),
    }[family]()


def table(family, tasks=20):
    """`x` has a slope in each task, and `u` one for all. Tasks from 16 on are held out."""
    random, task = np.random.default_rng(0), np.arange(tasks).repeat(ROWS)
    x, u = random.normal(size=(2, len(task)))
    level, slope = random.normal([[0], [0.3]], [[0.6], [0.25]], (2, tasks))[:, task]
    columns = {"task": task, "t": np.arange(len(task)) % ROWS * 1.0, "x": x, "u": u}
    columns |= {"trials": TRIALS, "exposure": 0.0, "weight": random.integers(1, 3, len(task))}
    return pd.DataFrame(columns | {"y": observed(family, level + slope * x + 0.2 * u, random)})


def parts(rows, training=16):
    """The training rows, and the held-out tasks' given and later rows."""
    new = rows[rows.task >= training]
    early = new.t < np.sort(new.t.unique())[GIVEN]
    return rows[rows.task < training], new[early], new[~early]


def predictions(model, history, given, later, **options):
    """Whether a small sample draws a warning is no part of these tests."""
    with warnings.catch_warnings(action="ignore", category=mb.MetaBayesWarning):
        return mb.fit(model, history, **options).adapt(given).predict(later).sort_index()


def assert_same(found, expected, tolerance, origin=0.0, unit=1.0):
    """To `tolerance` predictive SDs. `found` is of the target `origin + unit * y`."""
    whole = (expected.lower % 1 == 0).all()  # a quantile of counts jumps
    for name in ("mean", "sd", *("lower", "upper") * (not whole)):
        values = (found[name] - origin * (name != "sd")) / unit
        gap = np.abs(values.to_numpy() - expected[name].to_numpy()) / expected.sd.to_numpy()
        assert gap.max() <= tolerance, f"{name} differs by {gap.max():.2g} SDs"
