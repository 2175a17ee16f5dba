"""The axes of a Gaussian prior."""

import numpy as np
import pytest

import metabayes_jax as mb
from metabayes_jax.api.prior import learned_of
from metabayes_jax.fitting.gaussians import Gaussians


@pytest.fixture(scope="module")
def mixture(lines):
    model = mb.Regression("y", ["x"], noise="shared")
    return learned_of(mb.fit(model, lines(), method=mb.Conjugate(components=2)))


def test_draws_components_and_tails_have_axes_of_their_own(mixture, lines):
    prior = mixture.state
    assert (prior.body.mean.shape, prior.tails.mean.shape) == ((64, 2, 2), (12, 2))
    assert np.exp(prior.flat().log_weights).sum() == pytest.approx(1)
    np.testing.assert_allclose(np.exp(prior.tails.log_weights[:2]), np.array([0.25, 1e-4]) / 17)
    body, tails = prior.split(prior.flat_params())
    np.testing.assert_array_equal(body[:, 1], prior.param_draws)
    np.testing.assert_allclose(np.exp(tails - prior.params).ravel(), [1, *2 ** np.arange(11)])
    with mixture.computing():
        belief = mixture.adapt(mixture.tasks(lines(3))).belief
    assert (belief.body.log_weights.shape[:3], belief.tails.mean.shape[:2]) == ((3, 64, 2), (3, 12))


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
