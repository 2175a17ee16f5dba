"""A mixture's quantiles, against SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

from metabayes_jax.predictive.mixture import Mixture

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


@pytest.mark.parametrize(
    "family",
    [pytest.param(k, marks=pytest.mark.slow) if k == "beta-binomial" else k for k in FAMILIES],
)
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
