"""The quick quantiles of many rows, against the CDF of the whole mixture by SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import stats

import metabayes_jax as mb
from metabayes_jax.predictive.mixture import Mixture
from metabayes_jax.predictive.reduction import binned, normal_quantiles

LEVELS = np.array([0.05, 0.5, 0.95])
# Of a positive location `m` and a positive shape `k`: ours, and the CDF.
FAMILIES = {
    "normal": (lambda m, k: dist.Normal(1e6 + m, k), lambda x, m, k: stats.norm.cdf(x, 1e6 + m, k)),
    "log-normal": (
        lambda m, k: dist.LogNormal(jnp.log(m), 1 / k),
        lambda x, m, k: stats.lognorm.cdf(x, 1 / k, scale=m),
    ),
    "gamma": (lambda m, k: dist.Gamma(k, k / m), lambda x, m, k: stats.gamma.cdf(x * k / m, k)),
    "skewed gamma": (
        lambda m, k: dist.Gamma(k / 16, m**-4),
        lambda x, m, k: stats.gamma.cdf(x / m**4, k / 16),
    ),
    "beta": (lambda m, k: dist.Beta(m, k), stats.beta.cdf),
    "poisson": (lambda m, k: dist.Poisson(m), lambda x, m, k: stats.poisson.cdf(x, m)),
    "negative binomial": (
        dist.NegativeBinomial2,
        lambda x, m, k: stats.nbinom.cdf(x, k, k / (k + m)),
    ),
    "binomial": (
        lambda m, k: dist.Binomial(40, m / (9 + m)),
        lambda x, m, k: stats.binom.cdf(x, 40, m / (9 + m)),
    ),
    "zero-inflated": (
        lambda m, k: dist.ZeroInflatedPoisson(1 / (3 + k), m),
        lambda x, m, k: ((x >= 0) + (2 + k) * stats.poisson.cdf(x, m)) / (3 + k),
    ),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_quantile_that_is_not_in_doubt_is_within_a_hundredth_of_an_sd(family):
    (ours, cdf), random = FAMILIES[family], np.random.default_rng(0)
    weights, shape = random.dirichlet(np.ones(512)), random.lognormal(1.6, 0.2, (512, 1))
    spread = random.normal(size=(512, 40)) * random.uniform(0.05, 0.6, 40)
    location = np.exp(random.normal(1.5, 1, 40) + spread)

    @jax.jit
    def quick(location, shape):
        mixture = Mixture(jnp.log(weights), jax.vmap(ours)(location, shape[:, 0]), (40,))
        sd = mixture.moments(key := jax.random.key(0))[1]
        if family.endswith("normal"):
            return sd, normal_quantiles(mixture, jnp.array(LEVELS)), jnp.zeros(40, bool)
        return sd, *binned(mixture, sd).quantiles(jnp.array(LEVELS), key)

    with jax.enable_x64(True):
        sd, found, doubtful = jax.device_get(quick(location, shape))
    below, above = (
        weights @ cdf(found[:, None] + by * sd, location, shape) for by in (-0.01, 0.01)
    )
    # A count's CDF may be within rounding of the level, and then either neighbour is right.
    right = (below < LEVELS[:, None] + 2e-4) & (LEVELS[:, None] - 2e-4 < above)
    assert right[:, ~doubtful].all() and doubtful.mean() < (1 if "skewed" in family else 0.25)
    if "gamma" in family:  # whose SD may dwarf its interval
        mass = weights @ cdf(found[:, None], location, shape)
        assert np.abs(mass - LEVELS[:, None])[::2, ~doubtful].max() < 1e-3


@pytest.mark.parametrize(
    "family",
    [
        "normal",
        *(pytest.param(k, marks=pytest.mark.slow) for k in ("poisson", "zero_inflated_poisson")),
    ],
)
def test_many_rows_get_the_intervals_of_few(family, lines):
    rows = lines(tasks=50).assign(y=lambda f: np.floor(np.exp(f.y / 2 + 1)))
    posterior = mb.fit(mb.Regression("y", ["x"], family=family), rows[:96]).adapt(rows[::2])
    many = posterior.predict(rows)
    few = pd.concat([posterior.predict(rows[:150]), posterior.predict(rows[150:])])
    pd.testing.assert_frame_equal(many[["mean", "sd", "log_prob"]], few[["mean", "sd", "log_prob"]])
    bounds = ["lower", "median", "upper"]
    gaps = (many[bounds] - few[bounds]).abs().div(few["sd"], axis=0).to_numpy()
    assert (gaps > 0.01).sum() <= (0 if family == "normal" else 2)
