"""A model under handlers or a decorator gives the answers of the same model written out."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import handlers

import metabayes_jax as mb

ROWS = pd.DataFrame({"task": [0, 0, 1], "x": [1.0, -2.0, 1.0], "y": [0.5, 2.0, 1.5]})


def line(x, y=None):
    slope = numpyro.sample("slope", dist.Normal(0.0, 1.0))
    noise = numpyro.sample("noise", dist.HalfNormal(1.0))
    numpyro.sample("y", dist.Normal(slope * x, noise), obs=y)


def with_param(x, y=None):
    slope = numpyro.sample("slope", dist.Normal(0.0, 1.0))
    numpyro.sample("y", dist.Normal(slope * x, numpyro.param("noise", 1.0)), obs=y)


def decorated(function):
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


@pytest.mark.parametrize(
    "model",
    [
        handlers.condition(line, {"noise": 2.0}),
        handlers.substitute(line, {"noise": 2.0}),
        handlers.substitute(with_param, {"noise": 2.0}),
        handlers.condition(data={"noise": 2.0})(line),
        decorated(handlers.condition(data={"noise": 2.0})(decorated(line))),
    ],
    ids=["condition", "substitute", "param", "as a decorator", "without wraps"],
)
def test_a_value_that_a_handler_sets_is_a_constant(model):
    found = mb.fit(model, ROWS, steps=0).adapt(ROWS).summary()
    precision = 1 + np.array([5, 1]) / 4
    assert found["site"].tolist() == ["slope", "slope"]
    np.testing.assert_allclose(found["mean"], np.array([-3.5, 1.5]) / 4 / precision, atol=1e-6)
    np.testing.assert_allclose(found["sd"], precision**-0.5, atol=1e-6)


def test_conditioning_that_would_inform_a_latent_is_refused():
    def model(x, y=None):
        mean = numpyro.sample("mean", dist.Normal(0.0, 1.0))
        numpyro.sample("y", dist.Normal(numpyro.sample("a", dist.Normal(mean, 1.0)) * x), obs=y)

    with pytest.raises(mb.ModelError, match=r"'a' is observed once .* depends on 'mean'"):
        mb.fit(handlers.condition(model, {"a": 1.0}), ROWS)


@pytest.mark.parametrize("width", [4, pytest.param(3, marks=pytest.mark.slow)])
def test_a_row_s_weight_applies_to_all_of_a_vector_target(width):
    def model(weight, y=None):
        mean = numpyro.sample("mean", dist.Normal(0, 1).expand([width]).to_event(1))
        with numpyro.plate("rows", len(weight)), handlers.scale(scale=weight):
            numpyro.sample("y", dist.Normal(mean, 1.0).to_event(1), obs=y)

    weight, y = np.arange(1.0, 5), np.random.default_rng(0).normal(size=(4, width))
    tasks = mb.Tasks.from_arrays(weight=weight[None], y=y[None])
    found = mb.fit(model, tasks, steps=0).adapt(tasks).summary()
    np.testing.assert_allclose(found["mean"], weight @ y / 11, atol=0.01)
    np.testing.assert_allclose(found["sd"], 11**-0.5, atol=0.01)
