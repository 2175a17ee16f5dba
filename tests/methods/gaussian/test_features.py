"""Learned features, against dense Gaussian algebra and tasks whose truth is known."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.module import eqx_module
from scipy.special import logsumexp, softmax
from scipy.stats import multivariate_normal, norm

import metabayes_jax as mb
from metabayes_jax.data.tasks import Rows
from metabayes_jax.fitting.episodes import Episode
from metabayes_jax.methods.gaussian.learning import features
from metabayes_jax.model.program import Program
from metabayes_jax.model.structure import linear_structure


def waves(seed, n, rows, noise=0.2):
    random = np.random.default_rng(seed)
    x = random.uniform(-3, 3, (n, rows))
    a, b = random.uniform(-3, 3, (2, n, 1))
    return {"x": x, "y": a * np.sin(x) + b * np.cos(x) + noise * random.normal(size=x.shape)}


def predicted(prior, tasks, shots=5):
    support, query = (
        mb.Tasks.from_arrays(**{name: values[:, part] for name, values in tasks.items()})
        for part in (slice(shots), slice(shots, None))
    )
    return prior.adapt(support).predict(query).assign(y=query.columns["y"])


@pytest.mark.parametrize("shape", [(7, 3), (3, 7)], ids=["row space", "feature space"])
def test_evidence_and_its_gradient_match_a_dense_gaussian(shape, monkeypatch):
    monkeypatch.setattr(features, "_NOISE_FLOOR", 0.0)
    random, n = np.random.default_rng(0), shape[1]
    slopes, residual = random.normal(size=shape), random.normal(size=n)
    slopes[:, -2:] = 0  # as for masked rows, whose equal eigenvalues have no derivative

    def dense(slopes, residual, variance):
        covariance = slopes.T @ slopes + variance * jnp.eye(n)
        density = jax.scipy.stats.multivariate_normal.logpdf(residual, jnp.zeros(n), covariance)
        return density + n / 2 * jnp.log(2 * np.pi * variance)

    def fast(slopes, residual, variance):
        return features._log_marginal(slopes, residual, variance[None])[0]

    with jax.enable_x64(True):
        found, expected = (
            jax.jit(jax.value_and_grad(fn, (0, 1, 2)))(slopes, residual, 0.3)
            for fn in (fast, dense)
        )
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected)):
        np.testing.assert_allclose(a, b, atol=1e-9)


def test_loss_is_the_predictive_density_of_a_mixture_with_task_noise():
    def model(x, y=None):
        a = numpyro.sample("a", dist.Normal(0.5, 2.0))
        noise = numpyro.sample("noise", dist.LogNormal(-0.5, 0.2))
        b = numpyro.sample("b", dist.Normal(0.0, 1.0))
        numpyro.sample("y", dist.Normal(a + b * x, noise), obs=y)

    x, y = np.array([-1.0, 0.2, 9.0, 1.0, 2.0]), np.array([0.1, 0.9, 99.0, 1.2, 2.6])
    rows = Rows({"x": x, "y": y}, {"y": np.array([True, True, False, True, True])})
    with jax.enable_x64(True):
        program = Program(model, {"x": (), "y": ()})
        linear = linear_structure(program)
        weights, base = features._first_weights(program, linear, 2, np.zeros(0), 0)
        random = np.random.default_rng(1)
        weights = jax.tree.map(lambda w: w + 0.1 * random.normal(size=w.shape), weights)
        episode = Episode(rows.at(slice(3)), rows.at(slice(3, None)))
        found = jax.jit(
            lambda w: features._loss(program, linear, 0.0, base, w, episode, None, None)
        )(weights)
    prior, grid = features._prior(weights, base, linear), np.linspace(-6, 6, 201)

    def evidence(kept):
        design, terms = np.column_stack([np.ones(5), np.zeros(5), x])[kept], []
        for log_weight, mean, root in zip(*prior.flat()):
            signal = design @ root @ root.T @ design.T
            for u, mass in zip(grid, softmax(norm.logpdf(grid))):
                noise = np.exp(2 * (mean[1] + root[1, 1] * u)) * np.eye(len(kept))
                density = multivariate_normal.logpdf(y[kept], design @ mean, signal + noise)
                terms.append(log_weight + np.log(mass) + density)
        return logsumexp(terms)

    assert float(found) == pytest.approx((evidence([0, 1]) - evidence([0, 1, 3, 4])) / 2, abs=1e-4)


@pytest.mark.slow
def test_fixed_tasks_stop_early_and_their_intervals_hold():
    model = mb.Regression("y", ["x"], hidden=(16,))
    prior = mb.fit(model, mb.Tasks.from_arrays(**waves(0, 30, 10)), steps=800)
    assert prior.info["steps"] < 800
    assert any("6 held-out tasks" in note for note in prior.info["notes"])
    found = predicted(prior, waves(1, 300, 13))
    # The noise variance is 0.04; a straight line for each task scores above 3.
    assert np.mean((found["mean"] - found["y"]) ** 2) < 0.12
    assert 0.86 < found["y"].between(found["lower"], found["upper"]).mean() < 0.96


@pytest.mark.slow
def test_an_equinox_network_learns_exact_tasks_without_the_noise_collapsing():
    network = eqx.nn.MLP(1, 8, 16, 1, jnp.tanh, jnp.tanh, key=jax.random.key(0))

    def model(x, y=None):
        learned = jax.vmap(eqx_module("net", network))(x[:, None])
        head = numpyro.sample("head", dist.Normal(jnp.zeros(8), 1.0))
        noise = numpyro.param("noise", 0.1, constraint=dist.constraints.positive)
        numpyro.sample("y", dist.Normal(learned @ head, noise), obs=y)

    def sampler(key):
        u = jax.random.uniform(key, (12,), minval=-3, maxval=3)
        return {"x": u[2:], "y": u[0] * jnp.sin(u[2:]) + u[1] * jnp.cos(u[2:])}

    prior = mb.fit(model, sampler, method=mb.Conjugate(shots=5), steps=1500)
    found = predicted(prior, waves(1, 50, 13, noise=0.0))
    assert np.mean((found["mean"] - found["y"]) ** 2) < 0.002
    assert 5e-4 < prior.params["noise"] < 0.05
