"""Accuracy at extreme parameters, against SciPy and limiting distributions."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import stats

import metabayes_jax as mb
from metabayes_jax.distributions import cdf, corrected, draw, log_density

N = 4000


@pytest.mark.parametrize(("low", "high"), [(0.0, None), (None, -90.0), (0.0, 0.05), (0.0, np.inf)])
def test_a_truncated_normal_far_in_its_tail(low, high):
    exact = stats.truncnorm(-np.inf if low is None else low + 45, (high or np.inf) + 45, -45)
    x = exact.ppf([0.05, 0.5, 0.95])

    @jax.jit
    def ours():
        fn = corrected(dist.TruncatedNormal(-45.0, 1.0, low=low, high=high))
        drawn = draw(fn, jax.random.key(0), (N,))
        return cdf(fn, x), log_density(fn, x), fn.mean, fn.variance, drawn

    with jax.enable_x64(True):
        *found, drawn = jax.device_get(ours())
    for got, right in zip(found, (exact.cdf(x), exact.logpdf(x), exact.mean(), exact.var())):
        np.testing.assert_allclose(got, right, rtol=1e-4)
    assert stats.kstest(drawn, exact.cdf).statistic < 0.03


COUNTS = {
    "Poisson": (lambda m, s: dist.Poisson(m), lambda m, s: stats.poisson(m)),
    "negative binomial": (dist.NegativeBinomial2, lambda m, s: stats.nbinom(s, s / (s + m))),
    "binomial": (
        lambda m, s: dist.Binomial(jnp.ceil(m) + jnp.ceil(s), logits=jnp.log(m / s)),
        lambda m, s: stats.binom(np.ceil([m, s]).sum(axis=0).astype(int), m / (m + s)),
    ),
}


@pytest.mark.parametrize("name", COUNTS)
@pytest.mark.parametrize(("x64", "tolerance"), [(True, 2e-5), (False, 0.02)])
def test_counts_from_zero_to_a_billion(name, x64, tolerance):
    ours, theirs = COUNTS[name]
    random = np.random.default_rng(0)
    mean, size = 2.0 ** random.integers([[-8], [-3]], [[31], [23]], (2, N))
    if name == "binomial" and not x64:  # float32 cannot tell a billion trials from one fewer
        mean = np.minimum(mean, 2.0**23)
    exact = theirs(mean, size)
    k = exact.rvs(random_state=random).astype(np.float32).astype(float)

    @jax.jit
    def compute(mean, size, k):
        fn = corrected(ours(mean, size))
        return log_density(fn, k), cdf(fn, k), draw(fn, jax.random.key(0), (N,))

    with jax.enable_x64(x64):
        log_pmf, mass, drawn = jax.device_get(compute(mean, size, k))
    np.testing.assert_allclose(log_pmf, exact.logpmf(k), atol=tolerance)
    np.testing.assert_allclose(mass, exact.cdf(k), atol=tolerance / 2)
    uniform = exact.cdf(drawn) - random.random(N) * exact.pmf(drawn)
    assert stats.kstest(uniform, "uniform").statistic < 0.03


LIMITS = {
    "BetaBinomial": (lambda c: dist.BetaBinomial(c, 3 * c, 10), lambda: dist.Binomial(10, 0.25), 4),
    "BetaNegativeBinomial": (
        lambda c: dist.BetaNegativeBinomial(c, 3 * c, 2.5),
        lambda: dist.NegativeBinomialProbs(2.5, 0.25),
        4,
    ),
    "DirichletMultinomial": (
        lambda c: dist.DirichletMultinomial(c * np.array([2, 3, 5]), 10),
        lambda: dist.Multinomial(10, np.array([0.2, 0.3, 0.5])),
        [0, 4, 6],
    ),
    "NegativeBinomial2": (lambda c: dist.NegativeBinomial2(3.0, c), lambda: dist.Poisson(3.0), 4),
    "StudentT": (lambda c: dist.StudentT(c, 1.0, 2.0), lambda: dist.Normal(1.0, 2.0), 4.0),
}


@pytest.mark.parametrize("name", LIMITS)
def test_a_density_holds_on_the_way_to_its_limit(name):
    """Rows with no extra variance send a fit there, and it would climb any rounding error."""
    law, limit, y = LIMITS[name]
    with jax.enable_x64(True):
        y, c = jnp.array(y), np.array([0.5, 99, 101, 1e9, 1e13, 1e17])
        ours = jax.value_and_grad(lambda log_c: log_density(corrected(law(jnp.exp(log_c))), y))
        found, slopes = jax.device_get(jax.jit(jax.vmap(ours))(np.log(c)))
        usual = jax.jit(jax.vmap(lambda c: law(c).log_prob(y)))(c[:3])
        np.testing.assert_allclose(found, [*usual, *[limit().log_prob(y)] * 3], atol=2e-6)
    np.testing.assert_allclose(slopes[3:], 0, atol=1e-6)


def test_a_student_t_cdf_holds_on_the_way_to_the_normal():
    df, t = np.array([3, 1e6, 1e9, 1e17, 1e110])[:, None], np.array([-6, -3, 0.5, 4])
    with jax.enable_x64(True):
        found = jax.jit(lambda df: corrected(dist.StudentT(df)).cdf(t))(df)
    np.testing.assert_allclose(found, stats.t.cdf(t, df), rtol=1e-5)


@pytest.mark.slow
def test_counts_of_a_billion_from_fit_to_prediction():
    """The rows' own noise is then nothing, so a new task's count follows the log-normal prior."""
    random, task = np.random.default_rng(0), np.repeat(np.arange(30), 3)
    rows = pd.DataFrame({"task": task, "y": random.poisson(random.lognormal(20, 0.4, 30)[task])})
    prior = mb.fit(mb.Regression("y", family="poisson"), rows, method=mb.Laplace(calibrate=False))
    logs = np.log(rows.groupby("task").y.mean())
    exact = stats.lognorm(logs.std(ddof=0), scale=np.exp(logs.mean()))
    query = pd.DataFrame({"y": exact.ppf([1e-5, 0.01, 0.3, 0.5, 0.9, 0.9999]).round()})
    found = prior.predict(query)
    np.testing.assert_allclose(found.log_prob, exact.logpdf(query.y), atol=0.03)
    np.testing.assert_allclose(found.loc[0, ["lower", "upper"]], exact.interval(0.9), rtol=0.01)
    known = prior.adapt(rows[:3]).predict(rows[:1]).iloc[0]
    exact = stats.norm(rows.y[:3].mean(), (rows.y[:3].mean() * 4 / 3) ** 0.5)
    np.testing.assert_allclose(
        known[["lower", "upper"]], exact.interval(0.9), atol=0.02 * exact.std()
    )


@pytest.mark.parametrize(
    ("build", "exact", "at", "value"),
    [
        (dist.Poisson, stats.poisson, 2.5, 2),
        (dist.Poisson, stats.poisson, 101.0, 31),
        (lambda mean: dist.GammaPoisson(0.3, 0.3 / mean), None, 3.0, 2),
        (lambda a: dist.Beta(a, 2.0), lambda a: stats.beta(a, 2), 2.0, 0.5),
        (lambda a: dist.Beta(a, 3.0), lambda a: stats.beta(a, 3), 0.4, 0.3),
        (dist.Gamma, stats.gamma, 50.0, 10.0),
        (dist.Gamma, stats.gamma, 2.0, 32.5),
    ],
)
def test_a_log_cdf_and_its_derivative_as_a_censored_model_needs_them(build, exact, at, value):
    exact = exact or (lambda mean: stats.nbinom(0.3, 0.3 / (0.3 + mean)))
    slope = (exact(at + 1e-5).logcdf(value) - exact(at - 1e-5).logcdf(value)) / 2e-5

    def ours(parameter):
        return jnp.log(corrected(build(parameter)).cdf(jnp.asarray(value)))

    with jax.enable_x64(True):
        found = jax.device_get(jax.jit(jax.value_and_grad(ours))(at))
    np.testing.assert_allclose(found, (exact(at).logcdf(value), slope), rtol=1e-3, atol=1e-8)
