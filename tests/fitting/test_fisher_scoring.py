"""Fisher scoring, which fits tables of very many tasks."""

from unittest import mock

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import metabayes_jax as mb
from metabayes_jax.fitting.mixed.fisher_scoring import FisherScoring


def trend(year, y=None):
    mean = numpyro.sample("level", dist.Normal()) + numpyro.param("slope", 0.0) * year
    noise = numpyro.param("noise", 1.0, constraint=dist.constraints.positive)
    numpyro.sample("y", dist.Normal(mean, noise), obs=y)


def test_a_shared_slope_in_the_users_units_matches_the_analysis_of_variance():
    random, tasks = np.random.default_rng(0), 70_000
    year = np.tile([2000.0, 2001.0, 2002.0], (tasks, 1))
    y = random.normal(random.normal(size=(tasks, 1)) + 0.3 * (year - 2000), 0.5)
    data = mb.Tasks.from_arrays(year=year, y=y)
    with mock.patch.object(
        FisherScoring, "maximise", autospec=True, side_effect=FisherScoring.maximise
    ) as scoring:
        prior = mb.fit(trend, data, method=mb.Conjugate(calibrate=False), check=False)
    assert scoring.called and prior.info["converged"]
    # In a balanced design, maximum likelihood takes both params from within the tasks.
    slope = (y[:, 2] - y[:, 0]).mean() / 2
    residuals = y - y.mean(axis=1, keepdims=True) - slope * (year - 2001)
    assert prior.params["slope"] == pytest.approx(slope, abs=2e-4)
    assert prior.params["noise"] == pytest.approx(np.sqrt((residuals**2).sum() / 2 / tasks), 1e-3)
