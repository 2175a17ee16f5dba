"""A component from outside the library is fitted, reported, predicted and saved like the others."""

from unittest import mock

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import metabayes_jax as mb
from metabayes_jax.extend import Component, Estimate, Markov, hyperparameter


class Cycle(Component):
    """A damped oscillation, with the kernel sd^2 exp(-lag / range) cos(2 pi lag / period)."""

    log_sd: np.ndarray = hyperparameter("cycle_sd", sd=1.5, log_sd_of="within tasks")
    log_range: np.ndarray = hyperparameter("cycle_range", sd=1.5)
    log_period: np.ndarray = hyperparameter("cycle_period", sd=0.7)

    @classmethod
    def start(cls, data):
        if not data.terms.time:
            return None
        return cls(np.array(-1.0), np.log(data.span / 4), np.log(data.span / 3))

    def state_space(self, x, gaps):
        decay = jnp.exp(-gaps / jnp.exp(self.log_range))
        angle = 2 * jnp.pi * gaps / jnp.exp(self.log_period)
        cos, sin = decay * jnp.cos(angle), decay * jnp.sin(angle)
        return Markov(transition=[[cos, sin], [-sin, cos]], loading=[jnp.exp(self.log_sd), 0.0])

    def summary(self, terms):
        return {
            "cycle_sd": Estimate(jnp.exp(self.log_sd), "target"),
            "cycle_range": Estimate(jnp.exp(self.log_range), "time"),
            "cycle_period": Estimate(jnp.exp(self.log_period), "time"),
        }


TIME = np.arange(24.0)
LAG = np.abs(TIME - TIME[:, None])
METHOD = mb.GaussianProcess(calibrate=False, extra_components=[Cycle])


@pytest.fixture(scope="module")
def fitted():
    random = np.random.default_rng(0)
    covariance = 4 + 9 * np.exp(-LAG / 15) * np.cos(2 * np.pi * LAG / 6) + np.eye(24)
    y = random.multivariate_normal(np.full(24, 10.0), covariance, 40)
    rows = pd.DataFrame({"task": np.arange(40).repeat(24), "t": np.tile(TIME, 40), "y": y.ravel()})
    return rows, mb.fit(mb.Regression("y", noise="shared"), rows, time="t", method=METHOD)


@pytest.mark.slow
def test_a_cycle_is_recovered_and_predicts_as_a_dense_gaussian_process(fitted):
    rows, prior = fitted
    p, level = prior.params, prior.summary().set_index("site").loc["intercept"]
    assert p["cycle_period"] == pytest.approx(6, rel=0.03)
    assert [p["cycle_sd"], p["cycle_range"]] == pytest.approx([3, 15], rel=0.3)
    cycle = np.exp(-LAG / p["cycle_range"]) * np.cos(2 * np.pi * LAG / p["cycle_period"])
    covariance = level["sd"] ** 2 + p["cycle_sd"] ** 2 * cycle + p["noise"] ** 2 * np.eye(24)
    covariance += p["drift_sd"] ** 2 * np.exp(-LAG / p["drift_range"])
    gaps = rows["y"].to_numpy().reshape(40, 24) - level["mean"]
    evidence = stats.multivariate_normal.logpdf(gaps, cov=covariance).sum()
    assert prior.info["log_evidence"] == pytest.approx(evidence, abs=1e-3)
    gain = np.linalg.solve(covariance[:18, :18], covariance[:18, 18:]).T
    found = prior.adapt(rows[:18]).predict(rows[18:24])
    np.testing.assert_allclose(found["mean"], level["mean"] + gain @ gaps[0, :18], rtol=1e-4)
    variance = np.diag(covariance[18:, 18:] - gain @ covariance[:18, 18:])
    np.testing.assert_allclose(found["sd"], np.sqrt(variance), rtol=1e-4)


@pytest.mark.slow
def test_a_file_opens_where_its_components_are_defined(fitted, tmp_path):
    prior, path = fitted[1], tmp_path / "prior"
    prior.save(path)
    assert mb.load(path, method=METHOD).params == prior.params
    with (
        mock.patch.dict(Component.subclasses),
        pytest.raises(mb.ModelError, match="Import it first"),
    ):
        del Component.subclasses[Cycle.saved_name]
        mb.load(path, method=METHOD)


@pytest.mark.parametrize("given", [Cycle, ["Cycle"], [dict]])
def test_anything_but_a_list_of_components_is_refused(given):
    with pytest.raises(mb.ModelError, match="list of subclasses of"):
        mb.GaussianProcess(extra_components=given)


class Jitter(Component):
    log_sd: np.ndarray = hyperparameter("jitter_sd", sd=1.0)

    @classmethod
    def start(cls, data):
        return cls(np.array(-1.0))

    def white_noise(self, x):
        return jnp.exp(2 * self.log_sd) * x.time**2


@pytest.mark.slow
def test_a_numpyro_model_that_would_lack_a_components_noise_is_refused(lines):
    method = mb.GaussianProcess(extra_components=[Jitter])
    prior = mb.fit(mb.Regression("y"), lines(), time="x", method=method, check=False)
    with pytest.raises(mb.ModelError, match="a component adds to that"):
        prior.numpyro_model()
