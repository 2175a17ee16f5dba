"""Incomplete gamma and beta functions, against SciPy."""

import jax
import numpy as np
import pytest
from scipy import special, stats

from metabayes_jax.kernels.counts import incomplete_gamma
from metabayes_jax.kernels.incomplete import log_beta_tails, log_gamma_tails

CHANCES = np.r_[1e-12, np.linspace(0.001, 0.999, 41), 1 - 1e-10]
SHAPES = np.array([0.3, 1.0, 5.5, 32.9, 33.5, 1e4])[:, None]


@pytest.fixture(autouse=True)
def double():
    with jax.enable_x64(True):
        yield


def test_gamma():
    law = stats.gamma(SHAPES)
    x = law.ppf(CHANCES)
    found = jax.jit(log_gamma_tails)(SHAPES, np.log(x))
    np.testing.assert_allclose(found, [law.logcdf(x), law.logsf(x)], atol=3e-5)
    np.testing.assert_allclose(jax.jit(incomplete_gamma)(SHAPES, x), law.cdf(x), atol=2e-6)


def test_beta():
    law = stats.beta(SHAPES, 3.0)
    x = law.ppf(CHANCES)
    found = jax.jit(log_beta_tails)(SHAPES, 3.0, special.logit(x))
    np.testing.assert_allclose(found, [law.logcdf(x), law.logsf(x)], atol=3e-5)


def test_the_second_derivative_in_the_shape():
    found = jax.jit(jax.hessian(lambda a: log_gamma_tails(a, np.log(2.0))[0]))(4.0)
    expected = np.diff(stats.gamma.logcdf(2.0, [3.999, 4.0, 4.001]), 2) / 1e-6
    assert found == pytest.approx(expected[0], rel=1e-4)
