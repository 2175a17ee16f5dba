"""Models with a latent in each row, or with factors alone, from `fit` to every kind of answer."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro.contrib.control_flow import scan
from numpyro.contrib.funsor import config_enumerate
from scipy import stats

import metabayes_jax as mb

RANDOM = np.random.default_rng(0)
ROWS = pd.DataFrame({"task": np.repeat(range(4), 10), "t": np.tile(range(10), 4)})
ROWS["y"] = RANDOM.normal(3 * RANDOM.integers(2, size=40))
FIRST = ROWS[ROWS["task"] == 0]


@config_enumerate
def enumerated(y=None):
    mean = numpyro.sample("mean", dist.Normal())
    with numpyro.plate("rows", len(y)):
        high = numpyro.sample("high", dist.Bernoulli(0.4))
        numpyro.sample("y", dist.Normal(mean + 3 * high), obs=y)


@pytest.mark.slow
@pytest.mark.ci
def test_a_mixture_answers_as_brute_force_does(tmp_path):
    grid = np.linspace(-6, 6, 2001)[:, None]
    low, high = (w * stats.norm.pdf(FIRST["y"], grid + m) for w, m in ((0.6, 0), (0.4, 3)))
    weights = stats.norm.pdf(grid[:, 0]) * (low + high).prod(axis=1) * 0.006
    evidence, weights = np.log(weights.sum()), weights / weights.sum()
    mean, variance = weights @ grid[:, 0], np.cov(grid[:, 0], aweights=weights, ddof=0)

    mb.fit(enumerated, ROWS, steps=0).adapt(FIRST).save(tmp_path / "saved")
    posterior = mb.load(tmp_path / "saved", model=enumerated)
    assert posterior.prior.log_evidence(FIRST).item() == pytest.approx(evidence, abs=0.01)
    found = posterior.predict(FIRST, target="high")
    np.testing.assert_allclose(found["p_1"], weights @ (high / (low + high)), atol=0.03)
    found, noise = posterior.predict(FIRST), 1 + 9 * 0.24
    np.testing.assert_allclose(found["log_prob"], np.log(weights @ (low + high)), atol=0.01)
    np.testing.assert_allclose(
        found[["mean", "sd"]], [[mean + 1.2, (variance + noise) ** 0.5]] * 10, atol=0.08
    )
    found = posterior.predict(FIRST, noise=False)
    np.testing.assert_allclose(found[["mean", "sd"]], [[mean + 1.2, variance**0.5]] * 10, atol=0.01)
    # The rows span two tiles, and share nothing but the task's mean.
    draws = posterior.sample_predictive(FIRST, 8000)
    np.testing.assert_allclose(np.cov(draws.T), variance + noise * np.eye(10), atol=0.2)


def switching(y=None):
    """An autoregression whose level switches."""
    mean = numpyro.sample("mean", dist.Normal(0.0, 1e-3))

    def step(carry, y):
        state = numpyro.sample("state", dist.Bernoulli(jnp.where(carry[0], 0.8, 0.1)))
        y = numpyro.sample("y", dist.Normal(mean + 0.5 * carry[1] + 2 * state), obs=y)
        return (state, y), None

    scan(step, (0, 0.0), y)


@pytest.mark.slow
def test_a_chain_with_lagged_targets_forecasts_as_its_recursion_does():
    chance, last = 0.0, 0.0
    for y in FIRST["y"][:6]:
        chance = 0.1 + 0.7 * chance
        low, high = stats.norm.pdf(y - 0.5 * last, [0, 2]) * [1 - chance, chance]
        chance, last = high / (low + high), y
    means = []
    for _ in range(4):
        chance = 0.1 + 0.7 * chance
        means.append(last := 0.5 * last + 2 * chance)
    posterior = mb.fit(switching, ROWS, time="t", steps=0).adapt(FIRST[:6])
    np.testing.assert_allclose(posterior.forecast(4)["mean"], means, atol=0.1)
    np.testing.assert_allclose(
        posterior.sample_predictive(FIRST[6:], 8000).mean(0), means, atol=0.1
    )
    with pytest.raises(mb.DataError, match=r"'state'.*Drop those rows"):
        posterior.prior.adapt(FIRST.assign(y=FIRST["y"].mask(FIRST["t"] == 2)))


def by_factor(y):
    mean = numpyro.sample("mean", dist.Normal())
    numpyro.deterministic("residual", y - mean)
    numpyro.factor("likelihood", dist.Normal(mean).log_prob(y))


@pytest.mark.slow
@pytest.mark.ci
def test_a_factor_alone_gives_all_but_a_new_observation(tmp_path):
    mb.fit(by_factor, ROWS, steps=0).save(tmp_path / "saved")
    prior, y = mb.load(tmp_path / "saved", model=by_factor), FIRST["y"]
    expected = stats.multivariate_normal(cov=1 + np.eye(10)).logpdf(y)
    assert prior.log_evidence(FIRST).item() == pytest.approx(expected, abs=1e-3)
    posterior = prior.adapt(FIRST[:4]).update(FIRST[4:])
    assert posterior.summary()["mean"].item() == pytest.approx(y.sum() / 11, abs=1e-3)
    found = posterior.predict(FIRST, target="residual")
    np.testing.assert_allclose(found["mean"], y - y.sum() / 11, atol=1e-3)
    with pytest.raises(mb.ModelError, match=r"'likelihood'.*no new observation"):
        posterior.predict(FIRST)


def row_effect(y=None):
    mean = numpyro.sample("mean", dist.Normal(0.0, 3.0))
    effect = numpyro.sample("effect", dist.Normal().expand([len(y)]))
    numpyro.sample("y", dist.Normal(mean + effect, 0.5), obs=y)


@pytest.mark.slow
@pytest.mark.ci
def test_a_row_counts_once_towards_its_latent_whether_or_not_it_was_adapted_on():
    prior, rows = mb.fit(row_effect, ROWS, steps=0), FIRST[:2].assign(y=[4.0, 2.0])
    gain = np.linalg.inv(9 + 1.25 * np.eye(2))
    expected = np.column_stack([gain @ rows["y"], np.sqrt(1 - np.diag(gain))])
    for fitted in prior, prior.adapt(rows[:1]), prior.adapt(rows):
        found = fitted.predict(rows, target="effect")
        np.testing.assert_allclose(found[["mean", "sd"]], expected, atol=0.04)
