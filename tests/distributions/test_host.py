"""NumPy's draws have the moments that NumPyro gives the distribution."""

import jax
import numpy as np
import numpyro.distributions as dist
import pytest

from metabayes_jax.distributions import corrected, host_draws, host_parameters

N = 100_000
FAMILIES = {
    "normal": lambda: dist.Normal(1.0, 2.0),
    "lognormal": lambda: dist.LogNormal(0.3, 0.4),
    "student_t": lambda: dist.StudentT(12.0, 1.0, 2.0),
    "gamma": lambda: dist.Gamma(3.0, 2.0),
    "beta": lambda: dist.Beta(2.0, 5.0),
    "poisson": lambda: dist.Poisson(4.0),
    "negative binomial": lambda: dist.NegativeBinomial2(6.0, 3.0),
    "binomial": lambda: dist.Binomial(9, logits=-0.5),
    "bernoulli": lambda: dist.Bernoulli(logits=0.7),
    "zero-inflated": lambda: dist.ZeroInflatedDistribution(dist.Poisson(4.0), gate=0.3),
}


@pytest.mark.parametrize("build", FAMILIES.values(), ids=FAMILIES)
def test_moments(build):
    def described():
        return host_parameters(corrected(fn := build()), (N,)), fn.mean, fn.variance

    parameters, mean, variance = jax.device_get(jax.jit(described)())
    mean, variance = float(mean), float(variance)
    draws = host_draws(parameters, np.random.default_rng(0))
    assert draws.mean() == pytest.approx(mean, abs=4 * (variance / N) ** 0.5)
    assert draws.var() == pytest.approx(variance, rel=0.03)


def test_an_undefined_or_infinite_mean_stays_so_and_another_family_is_left_to_jax():
    draws = host_draws({"poisson": [np.array([np.nan, np.inf, 0])]}, np.random.default_rng(0))
    np.testing.assert_array_equal(draws, [np.nan, np.inf, 0])
    assert host_parameters(dist.Cauchy(), (1,)) is None


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("poisson", [[-1, 1]]), ("normal", [[0, -5], [-1, 1]]), ("binomial", [[3, 3], [1.1, 1]])],
)
def test_a_parameter_out_of_range_gives_an_undefined_draw(name, arguments):
    draws = host_draws({name: np.array(arguments)}, np.random.default_rng(0))
    assert np.isnan(draws).tolist() == [True, False]
