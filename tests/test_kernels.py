"""The Gaussian kernels and mixture summaries against NumPy and SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.test_util import check_grads
from scipy import stats

from metabayes_jax import kernels
from metabayes_jax.kernels.newton import find_mode
from metabayes_jax.kernels.sweep import integrate
from metabayes_jax.predictive.mixture import Mixture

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


FAMILIES = {
    "normal": (lambda v: dist.Normal(v, v / 9), lambda v: stats.norm(v, v / 9)),
    "log-normal": (lambda v: dist.LogNormal(jnp.log(v), 2.0), lambda v: stats.lognorm(2, scale=v)),
    "cauchy": (lambda v: dist.Cauchy(v, 1.0), stats.cauchy),
    "student": (lambda v: dist.StudentT(v + 1, v, 2.0), lambda v: stats.t(v + 1, v, 2)),
    "poisson": (dist.Poisson, stats.poisson),
    "negative binomial": (
        lambda v: dist.NegativeBinomial2(v, 0.7),
        lambda v: stats.nbinom(0.7, 0.7 / (0.7 + v)),
    ),
    "binomial": (lambda v: dist.Binomial(40, v / (1 + v)), lambda v: stats.binom(40, v / (1 + v))),
    "beta-binomial": (lambda v: dist.BetaBinomial(v, 2.0, 30), lambda v: stats.betabinom(30, v, 2)),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_mixture_quantiles_are_true_ones(family):
    ours, theirs = FAMILIES[family]
    weights, levels = np.array([0.6, 0.39, 0.01]), np.array([0.001, 0.05, 0.5, 0.95, 0.999])
    values = np.exp(np.random.default_rng(0).normal(1, 3, (3, 40)))

    @jax.jit
    def summarise(values):
        mixture, key = Mixture(jnp.log(weights), jax.vmap(ours)(values), (40,)), jax.random.key(0)
        mean, sd = mixture.moments(key)
        return mean, mixture.quantiles(jnp.array(levels), mean, sd, key)

    def cdf(x):
        return sum(w * theirs(v).cdf(x) for w, v in zip(weights, values))

    with jax.enable_x64(True):
        mean, quantiles = jax.device_get(summarise(values))
    np.testing.assert_allclose(mean, weights @ theirs(values).mean(), rtol=1e-8)
    if hasattr(theirs(1), "pmf"):
        assert ((cdf(quantiles - 1) < levels[:, None]) & (levels[:, None] <= cdf(quantiles))).all()
    else:
        assert np.abs(cdf(quantiles) - levels[:, None]).max() < 1e-6


@pytest.mark.parametrize("family", ["poisson", "negative binomial"])
def test_quantiles_of_huge_counts(family):
    ours, theirs = FAMILIES[family]
    means, levels = np.array([[700, 2e3, 5e3, 1e6, 1e10]]), np.array([0.05, 0.5, 0.95])

    @jax.jit
    def quantiles(means):
        mixture, key = Mixture(jnp.zeros(1), jax.vmap(ours)(means), (5,)), jax.random.key(0)
        return mixture.quantiles(jnp.array(levels), *mixture.moments(key), key)

    with jax.enable_x64(True):
        found = quantiles(means)
    np.testing.assert_allclose(found, theirs(means).ppf(levels[:, None]), rtol=1e-3)
