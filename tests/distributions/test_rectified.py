"""A transformed normal variable with a mass at zero, against its own draws."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from metabayes_jax.distributions.box_cox import BoxCox, BoxCoxNormal, Rectified


@pytest.mark.parametrize("loc", [-3.0, -1.0, 1.0])
def test_the_moments_and_the_mass_at_zero_are_those_of_its_draws(loc):
    base = BoxCoxNormal(jnp.array(loc), jnp.array(1.2), BoxCox(0.5, 4.0, 1.0, 1.0, 30.0))
    fn = Rectified(base, jnp.array(0.5))
    draws = np.maximum(base.sample(jax.random.key(0), (400_000,)), 0)
    np.testing.assert_allclose([fn.mean, fn.variance], [draws.mean(), draws.var()], rtol=0.03)
    np.testing.assert_allclose(fn.median, np.median(draws), atol=0.03)
    masses = [fn.cdf(0.0), 0.5 * np.exp(fn.log_prob(0.0))]
    np.testing.assert_allclose(masses, np.mean(draws == 0), atol=0.005)
    assert fn.cdf(-0.1) == 0
