import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import special, stats

from metabayes_jax.distributions import corrected
from metabayes_jax.kernels.gamma import digamma_difference, log_gamma

X = np.geomspace(1e-6, 1e9, 200)


@pytest.mark.parametrize(("x64", "tolerance"), [(True, 1e-12), (False, 1e-5)])
def test_log_gamma_and_its_derivatives_match_scipy(x64, tolerance):
    exact, function = [special.gammaln(X), *special.polygamma([[0], [1], [2]], X)], log_gamma
    with jax.enable_x64(x64):
        for order, right in enumerate(exact):
            found, function = jax.jit(jax.vmap(function))(X), jax.grad(function)
            np.testing.assert_allclose(found, right, rtol=tolerance, atol=tolerance * (order < 2))


def test_the_beta_density_matches_scipy_up_to_its_ends():
    a, b, x = np.reshape(np.meshgrid(*[[0.3, 1, 2.5, 400]] * 2, [0, 1e-9, 0.4, 1]), (3, -1))

    def log_prob(a, b, x):
        return corrected(dist.Beta(a, b)).log_prob(x)

    with jax.enable_x64(True):
        found, slopes = jax.jit(jax.vmap(jax.value_and_grad(log_prob, (0, 1, 2))))(a, b, x)
    np.testing.assert_allclose(found, stats.beta(a, b).logpdf(x), atol=1e-10)
    assert np.isfinite(slopes).all()


def test_a_difference_of_digammas_is_a_harmonic_sum():
    x, steps = np.geomspace(1e-3, 1e15, 19), np.arange(40.0)
    with jax.enable_x64(True):
        found = digamma_difference(x, np.full(19, 40.0))
    np.testing.assert_allclose(found, (1 / (x[:, None] + steps)).sum(axis=1), rtol=1e-11)
