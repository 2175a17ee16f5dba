"""The fit says when its model is wrong for the data, and stays quiet when it is right."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

import metabayes_jax as mb

LINE = mb.Regression("y", ["x"])
TASK, X = np.repeat(np.arange(32), 16), np.tile(np.linspace(-1, 1, 16), 32)


def table(seed, correlation=0.0, bend=0.0):
    """Lines whose noise differs by task, with their rows in no order."""
    random = np.random.default_rng(seed)
    level, slope, log_sd = random.normal(0, [[1], [0.5], [0.3]], (3, 32))[:, TASK]
    shocks = random.normal(0, 0.3 * (1 - correlation**2) ** 0.5, (32, 80))
    noise = lfilter([1], [1, -correlation], shocks)[:, -16:].ravel() * np.exp(log_sd)
    rows = pd.DataFrame({"task": TASK, "x": X, "y": level + slope * X + bend * X**2 + noise})
    return rows.sample(frac=1, random_state=seed)


def test_a_right_model_raises_no_alarm():
    for seed in range(20):
        assert len(mb.fit(LINE, table(seed)).info["notes"]) == 3


def test_serial_correlation_is_measured():
    fit = partial(mb.fit, LINE, method=mb.Conjugate(calibrate=False))
    with pytest.warns(mb.MetaBayesWarning, match=r"serially correlated along 'x' \(about 0.[789]"):
        assert "drift_sd" not in fit(table(0, correlation=0.8)).params
    assert "about 0.5" in fit(table(0, correlation=0.5)).info["notes"][-1]
    assert len(mb.fit(LINE, table(0, correlation=0.8), check=False).info["notes"]) == 3


@pytest.mark.parametrize("method", [None, mb.Grid(points=15)], ids=["default", "Grid"])
@pytest.mark.filterwarnings("ignore:The grid is too coarse")
def test_curvature_is_not_mistaken_for_serial_correlation(method):
    model = LINE if method is None else mb.Regression("y", ["x"], noise="shared")
    with pytest.warns(mb.MetaBayesWarning, match="'y' curves along 'x'"):
        notes = mb.fit(model, table(0, bend=0.8), method=method).info["notes"]
    assert "serially" not in " ".join(notes)


def test_overdispersion_is_measured():
    random, model = np.random.default_rng(0), mb.Regression("y", family="poisson")
    rate, method = 20 * random.lognormal(0, 0.1, 32)[TASK], mb.Laplace(calibrate=False)
    mb.fit(model, pd.DataFrame({"task": TASK, "y": random.poisson(rate)}), method=method)
    counts = random.poisson(rate * random.gamma(10, 0.1, len(TASK)))  # of variance 20 + 40
    with pytest.warns(mb.MetaBayesWarning, match=r"overdispersed.* (2\.[6-9]|3\.[0-4]) times"):
        mb.fit(model, pd.DataFrame({"task": TASK, "y": counts}), method=method)
