"""The Gaussian kernels against NumPy and SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.test_util import check_grads
from scipy import stats

from metabayes_jax import kernels
from metabayes_jax.kernels.newton import find_mode
from metabayes_jax.kernels.sweep import integrate

seeded = settings(max_examples=15, deadline=None, derandomize=True, database=None)
linear_posterior = jax.jit(kernels.linear_posterior)


@seeded
@given(st.integers(0, 2**32 - 1), st.sampled_from([2, 11]), st.booleans())
def test_linear_posterior_is_the_textbook_one(seed, k, singular):
    random = np.random.default_rng(seed)
    x, y, mask = (
        random.normal(size=(3, 5, k)),
        random.normal(size=(3, 5)),
        random.random((3, 5)) < 0.7,
    )
    mask[:, 0] = True
    mean, root = random.normal(size=k), random.normal(size=(k, k)) * (np.arange(k) >= singular)
    with jax.enable_x64(True):
        found = jax.device_get(
            linear_posterior(x, np.where(mask, y, np.nan), mean, root, 0.4, mask)
        )
    for t in range(3):
        rows, seen, prior = x[t, mask[t]], y[t, mask[t]], root @ root.T
        marginal = rows @ prior @ rows.T + 0.16 * np.eye(len(rows))
        gain = np.linalg.solve(marginal, rows @ prior).T
        np.testing.assert_allclose(found[0][t], mean + gain @ (seen - rows @ mean), atol=1e-8)
        np.testing.assert_allclose(found[1][t], prior - gain @ rows @ prior, atol=1e-8)
        assert found[2][t] == pytest.approx(
            stats.multivariate_normal(rows @ mean, marginal).logpdf(seen)
        )


def test_the_closed_form_steps_climb_to_the_mixed_model(sleep):
    x = np.stack([np.ones((18, 10)), sleep.Days.to_numpy().reshape(18, 10)], axis=-1)
    y = sleep.Reaction.to_numpy().reshape(18, 10)

    def step(prior, _):
        root = jnp.linalg.cholesky(prior[1])
        *posteriors, evidence = kernels.linear_posterior(x, y, prior[0], root, 25.591816)
        return kernels.gaussian_prior(*posteriors), evidence.sum()

    with jax.enable_x64(True):
        trace = np.asarray(jax.lax.scan(step, (jnp.zeros(2), 1e5 * jnp.eye(2)), length=60)[1])
    assert (np.diff(trace) > -1e-9).all()
    assert trace[-1] == pytest.approx(-875.969672, abs=1e-4)


def test_the_integral_has_the_right_derivative():
    factor = np.random.default_rng(0).normal(size=(4, 4, 2))
    with jax.enable_x64(True):
        fn = jax.jit(lambda f: integrate(jnp.einsum("ikt,jkt->ijt", f, f)))
        check_grads(fn, (jnp.asarray(factor),), order=1, modes=["rev"])
        assert fn(0 * factor).tolist() == [0, 0]


def test_newton_recovers_from_an_overshoot():
    def density(u):  # a count of 50,000 where the prior expects 1
        return 5e4 * 3 * u[0] - jnp.exp(3 * u[0]) - u @ u / 2

    with jax.enable_x64(True):
        mode = jax.device_get(jax.jit(lambda: find_mode(density, jnp.zeros(1)))())
    assert mode.converged and np.exp(3 * mode.position[0]) == pytest.approx(5e4, rel=1e-4)


def test_linear_posterior_keeps_its_digits_under_a_vague_prior_in_float32():
    x = np.random.default_rng(0).normal(size=(1, 20, 2))
    y = x @ [1000.0, -300.0] + 0.1 * np.random.default_rng(1).normal(size=20)
    for n in (1, 20):
        arguments = x, y, np.zeros(2), 1000 * np.eye(2), 0.1, np.arange(20)[None] < n
        with jax.enable_x64(True):
            right = jax.device_get(linear_posterior(*arguments))
        for found, exact in zip(linear_posterior(*arguments), right):
            np.testing.assert_allclose(found, exact, rtol=2e-3)
