"""The fit reaches the maximum, where the way to it is long."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import metabayes_jax as mb


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.parametrize("seed", [0, 12])
def test_series_of_very_different_sizes_give_the_right_spreads(seed):
    """The logs of the sizes have an SD of 4.5, and the noise's is 0.08."""
    random, weeks = np.random.default_rng(seed), pd.date_range("2022-01-03", periods=110, freq="7D")
    task, week = np.divmod(np.arange(880), 110)
    offer = random.random(880) < 0.15
    logs = np.log([2, 10, 50, 300, 2e3, 1e4, 1e5, 1e6])[task] + 0.4 * offer
    logs += 0.3 * np.sin(2 * np.pi * week / 52.18) + random.normal(0, 0.08, 880)
    rows = pd.DataFrame({"task": task, "t": weeks[week], "offer": 1 * offer, "y": np.exp(logs)})
    prior = mb.fit(mb.Curves("y", ["offer"]), rows, task="task", time="t")
    found = prior.predict(rows[:1].assign(task=8), level=0.68)
    predictive = 4.5 * np.sqrt(1 + 1 / 8) * stats.t.ppf(0.84, 7)  # from eight tasks
    assert np.log(found["upper"] / found["median"]).item() == pytest.approx(predictive, rel=0.2)
    ahead = rows[week == 109].assign(t=weeks[-1] + pd.Timedelta("7D"))
    found = prior.adapt(rows).predict(ahead, level=0.68)
    np.testing.assert_allclose(np.log(found["upper"] / found["median"]), 0.085, rtol=0.2)
