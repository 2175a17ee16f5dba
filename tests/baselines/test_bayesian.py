"""The Bayesian and black-box baselines, on tasks whose exact posterior is known."""

from functools import cache

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy.stats import multivariate_normal

import metabayes_jax as mb
from metabayes_jax.baselines import PLATIPUS, VERSA, Amortised, Attentive, Recurrent
from metabayes_jax.baselines.maml import Initialisation
from metabayes_jax.baselines.points import divergence, signs_like
from metabayes_jax.data.tasks import Rows
from metabayes_jax.fitting.episodes import Episode
from metabayes_jax.model.program import Program

MEAN, SD, SHOTS = 3.0, 2.0, 2
OPTIONS = {"shots": SHOTS, "queries": 4, "tasks_per_step": 64, "steps": 1000}
METHODS = {
    "Amortised": Amortised(test_draws=256, **OPTIONS),
    "PLATIPUS": PLATIPUS(test_draws=256, **OPTIONS),
    "VERSA": VERSA(width=16, draws=32, test_draws=256, learning_rate=0.01, **OPTIONS),
    "Recurrent": Recurrent(width=16, learning_rate=0.01, **OPTIONS),
    "Attentive": Attentive(width=16, heads=2, learning_rate=0.01, **OPTIONS),
}


def level(y=None):
    numpyro.sample("y", dist.Normal(numpyro.sample("level", dist.Normal(0.0, 10.0)), 1.0), obs=y)


def task(key):
    noise = jax.random.normal(key, (7,))
    return {"y": MEAN + SD * noise[0] + noise[1:]}


@cache
def fitted(name):
    return mb.fit(level, task, method=METHODS[name])


def tasks(y):
    return mb.Tasks.from_arrays(y=y)


def exact(y):
    """The posterior mean and variance of the level."""
    variance = 1 / (SD**-2 + y.shape[-1])
    return variance * (MEAN / SD**2 + y.sum(axis=-1)), variance


def rows(y):
    return Rows({"y": np.array(y, np.float32)}, {"y": np.ones(len(y), bool)})


_RANDOM = np.random.default_rng(0)
HELD_OUT = _RANDOM.normal(_RANDOM.normal(MEAN, SD, (256, 1)), 1.0, (256, 10))
SUPPORT, QUERY = HELD_OUT[:, :SHOTS], HELD_OUT[:, SHOTS:]


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.slow
def test_predictions_approach_the_exact_posterior(name):
    found = fitted(name).adapt(tasks(SUPPORT)).predict(tasks(QUERY))
    mean, variance = exact(SUPPORT)
    assert np.mean((found["mean"].to_numpy()[::8] - mean) ** 2) < 0.1 * SD**2
    if name in ("Recurrent", "Attentive"):
        np.testing.assert_allclose(found["sd"], 1.0, atol=1e-4)
        return
    assert found["sd"].mean() == pytest.approx((1 + variance) ** 0.5, rel=0.15)
    covered = (found["lower"] < QUERY.ravel()) & (QUERY.ravel() < found["upper"])
    assert covered.mean() == pytest.approx(0.9, abs=0.05)


@pytest.mark.parametrize("name", METHODS)
def test_rows_and_tasks_do_not_affect_their_neighbours(name, tmp_path):
    prior = fitted(name)
    found = prior.adapt(tasks(SUPPORT)).predict(tasks(QUERY))
    prior.save(tmp_path / "prior.safetensors")
    loaded = mb.load(tmp_path / "prior.safetensors", model=level)
    others = [SUPPORT[0], *HELD_OUT[1:, :7]]
    again = loaded.adapt(tasks(others)).predict(tasks(np.c_[QUERY[:, :1], -QUERY[:, 1:]]))
    np.testing.assert_allclose(again.iloc[0], found.iloc[0], rtol=1e-4)
    assert np.isfinite(again.to_numpy(float)).all()


@pytest.mark.parametrize("name", ["VERSA", "Attentive"])
def test_the_order_of_rows_does_not_matter(name):
    forward, backward = (
        fitted(name).adapt(tasks(y)).predict(tasks(QUERY)) for y in (SUPPORT, SUPPORT[:, ::-1])
    )
    np.testing.assert_allclose(forward, backward, atol=1e-3)


def test_versa_with_no_rows_gives_the_spread_of_the_tasks():
    found = fitted("VERSA").predict(tasks(QUERY)).iloc[0]
    assert found["mean"] == pytest.approx(MEAN, abs=0.6)
    assert found["sd"] == pytest.approx((1 + SD**2) ** 0.5, rel=0.25)


PROGRAM = Program(level, {"y": ()})
EPISODE = Episode(rows([4.0, 6.0]), rows([5.5, 3.0, 4.5]))


def logged(value):
    """Scales and rates are kept as a tenth of their logs."""
    return {"level": np.float32(np.log(value) / 10)}


def mean_objective(method, weights):
    def one(key):
        return -method.queries * method._outer_loss(PROGRAM, {}, weights, EPISODE, 0, key)

    return float(jax.jit(jax.vmap(one))(jax.random.split(jax.random.key(0), 20_000)).mean())


def expected_bound(centre, spread, gap, q_sd, p_sd):
    """For a level that is `Normal(centre, spread)` under q, and Gaussians `gap` apart."""
    y = EPISODE.query.columns["y"]
    fit = -np.sum((y - centre) ** 2 + spread**2 + np.log(2 * np.pi)) / 2
    return float(fit - dist.kl_divergence(dist.Normal(gap, q_sd), dist.Normal(0.0, p_sd)))


def test_amortised_inference_converges_to_the_posterior_and_bounds_the_evidence():
    method = Amortised(inner_steps=60)
    weights = {"start": {"level": np.float32(MEAN)}, "log_sd": logged(SD)}
    weights["log_speed"] = logged(0.2)["level"]
    state = Initialisation(None, weights, {})
    q = jax.jit(method.infer, static_argnums=0)(PROGRAM, state, EPISODE.support, jax.random.key(0))
    mean, variance = exact(EPISODE.support.columns["y"])
    assert MEAN + SD * q.belief.gap["level"] == pytest.approx(mean, rel=1e-3)
    assert SD * np.exp(q.belief.log_ratio["level"]) == pytest.approx(variance**0.5, rel=1e-3)
    objective, sd = mean_objective(method, weights), variance**0.5
    assert objective == pytest.approx(expected_bound(mean, sd, mean - MEAN, sd, SD), abs=0.03)
    evidence = multivariate_normal(np.full(3, MEAN), np.eye(3) + SD**2)
    assert objective < evidence.logpdf(EPISODE.query.columns["y"])


def test_the_platipus_objective_is_its_closed_form_and_bounds_the_predictive():
    rate, (p_gamma, p_sd), (q_gamma, q_sd) = 0.4, (0.3, 1.5), (0.6, 0.8)
    weights = {"start": {"level": np.float32(MEAN)}}
    weights["p"] = {"log_gamma": logged(p_gamma), "log_sd": logged(p_sd)}
    weights["q"] = {"log_gamma": logged(q_gamma), "log_sd": logged(q_sd)}
    support, query = (part.columns["y"] for part in EPISODE)
    p_mean, q_mean = (
        MEAN + p_gamma * (support.mean() - MEAN),
        MEAN + q_gamma * (query.mean() - MEAN),
    )

    def adapted(mean, sd):
        return mean + rate * (support.mean() - mean), (1 - rate) * sd

    objective = mean_objective(PLATIPUS(rate=rate), weights)
    expected = expected_bound(*adapted(q_mean, q_sd), q_mean - p_mean, q_sd, p_sd)
    assert objective == pytest.approx(expected, abs=0.03)
    centre, spread = adapted(p_mean, p_sd)
    assert objective < multivariate_normal(np.full(3, centre), np.eye(3) + spread**2).logpdf(query)


def test_signs_are_fair_and_independent():
    like = {"a": np.zeros((5, 7)), "b": np.zeros(())}
    signs = jax.jit(signs_like, static_argnums=2)(jax.random.key(0), like, 4000)
    flat = np.c_[np.reshape(signs["a"], (4000, -1)), signs["b"]]
    np.testing.assert_allclose(flat.T @ flat / 4000, np.eye(36), atol=0.08)
    assert np.abs(flat.mean(axis=0)).max() < 0.08


def test_divergence_is_that_of_two_gaussians():
    gap, ratio = np.array([0.0, 1.5, -0.4]), np.array([1.0, 0.5, 3.0])
    expected = dist.kl_divergence(dist.Normal(gap, ratio), dist.Normal(0.0, 1.0)).sum()
    assert divergence(gap, np.log(ratio)) == pytest.approx(float(expected), rel=1e-5)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (Amortised, {"kl_weight": 0}),
        (PLATIPUS, {"test_draws": 0}),
        (VERSA, {"draws": 1.5}),
        (Recurrent, {"width": 0}),
        (Recurrent, {"optimizer": "adam"}),
        (Attentive, {"heads": 7}),
    ],
)
def test_bad_options_are_named(kind, options):
    with pytest.raises(mb.ModelError, match=next(iter(options))):
        kind(**options)
