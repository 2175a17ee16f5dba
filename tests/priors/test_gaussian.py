"""The axes of a Gaussian prior, and a task's prior as a function of its attributes."""

from dataclasses import replace

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import metabayes_jax as mb
from metabayes_jax.api.prior import learned_of
from metabayes_jax.priors.gaussian import Gaussians


@pytest.fixture(scope="module")
def mixture(lines):
    model = mb.Regression("y", ["x"], noise="shared")
    return learned_of(mb.fit(model, lines(), method=mb.Conjugate(components=2)))


def test_draws_components_and_tails_have_axes_of_their_own(mixture, lines):
    prior = mixture.state
    assert (prior.body.mean.shape, prior.tails.mean.shape) == ((64, 2, 2), (2, 2))
    assert np.exp(prior.flat().log_weights).sum() == pytest.approx(1)
    np.testing.assert_allclose(np.exp(prior.tails.log_weights), np.array([0.25, 1e-4]) / 17)
    body, tails = prior.split(prior.flat_params())
    np.testing.assert_array_equal(body[:, 1], prior.param_draws)
    np.testing.assert_array_equal(tails, [prior.params] * 2)
    with mixture.computing():
        belief = mixture.adapt(mixture.tasks(lines(3))).belief
    assert (belief.body.log_weights.shape[:3], belief.tails.mean.shape[:2]) == ((3, 64, 2), (3, 2))


def test_moments_match_draws():
    random = np.random.default_rng(0)
    weights, mean, root = (
        np.array([0.3, 0.7]),
        *(random.normal(size=s) for s in [(2, 3), (2, 3, 3)]),
    )
    which = random.choice(2, 200_000, p=weights)
    draws = mean[which] + np.einsum("nij,nj->ni", root[which], random.normal(size=(len(which), 3)))
    centre, factor = Gaussians(np.log(weights), mean, root).moments()
    np.testing.assert_allclose(centre, draws.mean(axis=0), atol=0.02)
    np.testing.assert_allclose(factor @ factor.T, np.cov(draws.T), atol=0.06)


@pytest.mark.parametrize("method", [mb.Conjugate, mb.Laplace])
def test_attributes_move_each_tasks_prior(method):
    def level(y=None):
        numpyro.sample("y", dist.Normal(numpyro.sample("level", dist.Normal(1.0, 2.0)), 1.0), obs=y)

    y, attributes = (
        np.array([[0.5, 1.5], [4.0, 3.0], [-1.0, 0.0]]),
        np.array([[0.0], [1.0], [-2.0]]),
    )
    learned = learned_of(mb.fit(level, mb.Tasks.from_arrays(y=y), method=method(steps=0)))
    learned = replace(learned, state=learned.state._replace(effects=np.array([[1.5]])))
    with learned.computing():
        tasks = replace(learned.tasks(mb.Tasks.from_arrays(y=y)), attributes=attributes)
        tasks = tasks.take(np.array([0, 1])).join(tasks.take(np.array([2])))
        found = learned.adapt(tasks).belief.body.mean.ravel()
    expected = ((1 + 1.5 * attributes[:, 0]) / 4 + y.sum(axis=1)) / (1 / 4 + 2)
    np.testing.assert_allclose(found, expected, atol=1e-6)
