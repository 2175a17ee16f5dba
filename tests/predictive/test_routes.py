"""predict, log_evidence, sample, sample_predictive and numpyro_model describe one distribution."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro.infer import Predictive

import metabayes_jax as mb

N, X = 8000, 20.0
RANDOM, TASK = np.random.default_rng(0), np.repeat(np.arange(16), 6)
# Far from x = 0 and nearly constant in a task, so the slope and the levels are uncertain together.
ROWS = pd.DataFrame({"task": TASK, "x": X + RANDOM.normal(size=16)[TASK]})
ROWS["y"] = ROWS.x + RANDOM.normal(0, 0.5, 16)[TASK] + RANDOM.normal(0, 0.3, len(TASK))


def shared_slope(x, y=None):
    level = numpyro.sample("level", dist.Normal(0.0, 50.0))
    numpyro.sample("y", dist.Normal(level + numpyro.param("slope", 1.0) * x, 0.3), obs=y)


def long_tails(x, y=None):
    level = numpyro.sample("level", dist.StudentT(1.5, 0.0, 0.5))
    numpyro.sample("y", dist.Normal(level + numpyro.param("slope", 1.0) * x, 0.3), obs=y)


@pytest.mark.filterwarnings("ignore:The posterior has no rows")
@pytest.mark.parametrize(
    ("model", "method"),
    [
        (shared_slope, mb.Conjugate()),
        (shared_slope, mb.Laplace()),
        (shared_slope, mb.Grid(points=101)),
        pytest.param(long_tails, mb.Laplace(steps=0), marks=pytest.mark.slow),
        pytest.param(shared_slope, mb.Variational(), marks=pytest.mark.slow),
        pytest.param(shared_slope, mb.Conjugate(components=2), marks=pytest.mark.slow),
        pytest.param(long_tails, mb.Variational(steps=0), marks=pytest.mark.slow),
    ],
    ids=lambda value: getattr(value, "__name__", type(value).__name__),
)
def test_every_route_gives_one_prior(model, method):
    prior = mb.fit(model, ROWS, method=method, check=False)
    query = pd.DataFrame({"task": [-1, -2, -3], "x": X, "y": X + np.array([-1.0, 0.0, 0.5])})
    found = prior.predict(query)
    np.testing.assert_allclose(found.log_prob, prior.log_evidence(query), atol=0.04)
    sites = prior.params | prior.sample(N)
    reused = jax.jit(Predictive(prior.numpyro_model(), num_samples=N))
    routes = {
        "sample": np.random.default_rng(0).normal(sites["level"] + sites["slope"] * X, 0.3),
        "sample_predictive": prior.adapt(ROWS[:1]).sample_predictive(query, N)[:, 0],
        "numpyro_model": np.asarray(reused(jax.random.key(0), x=np.array([X]))["y"][:, 0]),
    }
    for name, draws in routes.items():
        below = [np.mean(draws < found[k][0]) for k in ("lower", "median", "upper")]
        np.testing.assert_allclose(below, [0.05, 0.5, 0.95], atol=0.02, err_msg=name)


def test_a_summary_has_an_sd_that_agrees_with_its_interval(lines):
    """Slopes hardly differ here, so the wide components alone would set their SD."""
    rows = lines(16, 6).assign(y=lambda d: np.random.default_rng(0).normal(d.task + d.x, 0.1))
    summary = mb.fit(mb.Regression("y", ["x"]), rows).summary()
    np.testing.assert_allclose(summary.sd, (summary.upper - summary.lower) / 3.29, rtol=0.4)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_huge_value_of_negligible_weight_leaves_the_sd_finite():
    def vague(y=None):
        rate = numpyro.sample("rate", dist.LogNormal(0.0, 100.0))
        numpyro.sample("y", dist.Normal(jax.numpy.log(rate), 10.0), obs=y)

    method = mb.Grid(axes={"rate": [0.5, 1, 2, 1e160]})
    (row,) = mb.fit(vague, ROWS, method=method, steps=0).summary().itertuples()
    # Nearly all the weight is at 2, so the mean's excess over that gives the last point's weight.
    assert row.sd == pytest.approx(np.sqrt((row.mean - 2) * 1e160), rel=1e-6)
