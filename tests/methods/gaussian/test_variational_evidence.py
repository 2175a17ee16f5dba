"""What `Variational` reports of its fit, against `Conjugate` on a linear-Gaussian model."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest

import metabayes_jax as mb

pytestmark = pytest.mark.slow


def table(tasks):
    random = np.random.default_rng(0)
    size, x = random.normal(size=tasks).repeat(5), random.normal(size=5 * tasks)
    y = random.normal(3 + 2 * size + random.normal(0, 0.7, tasks).repeat(5))
    return pd.DataFrame({"task": np.arange(tasks).repeat(5), "size": size, "x": x, "y": y})


def level(y=None):
    numpyro.sample("y", dist.Normal(numpyro.sample("mean", dist.Normal(0.0, 5.0))), obs=y)


def with_noise(y=None):
    noise = numpyro.param("noise", 1.0, constraint=dist.constraints.positive)
    numpyro.sample("y", dist.Normal(numpyro.sample("mean", dist.Normal(0.0, 5.0)), noise), obs=y)


@pytest.mark.ci
@pytest.mark.parametrize(
    ("model", "tasks", "attributes"),
    [(level, 30, ["size"]), (with_noise, 30, ["size"]), (level, 3000, [])],
)
def test_the_evidence_is_that_of_the_prior_returned(model, tasks, attributes):
    found, exact = (
        mb.fit(model, table(tasks), attributes=attributes, method=cls(calibrate=False)).info
        for cls in (mb.Variational, mb.Conjugate)
    )
    assert found["log_evidence"] == pytest.approx(exact["log_evidence"], abs=0.05, rel=2e-5)
    assert found["between_share"] == pytest.approx(exact["between_share"], abs=0.02)


def test_a_network_with_attributes_has_a_summary():
    def network(x, y=None):
        curve = jnp.sin(x[:, None] * jnp.arange(70) / 20) @ numpyro.param("w", jnp.zeros(70)) / 10
        mean = numpyro.sample("mean", dist.Normal(0.0, 5.0))
        numpyro.sample("y", dist.Normal(mean + curve), obs=y)

    method = mb.Variational(calibrate=False, steps=5)
    prior = mb.fit(network, table(30), attributes=["size"], method=method, check=False)
    assert prior.summary().set_index("site")["mean"]["size:mean"] == pytest.approx(2, abs=0.4)
