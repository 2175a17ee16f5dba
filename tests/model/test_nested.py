"""Priors that depend on other sites, shared sites and deterministic ones, against quadrature."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro.infer import Predictive
from scipy import stats

import metabayes_jax as mb
from experiments.dynamics.schools import SCHOOLS, eight_schools
from metabayes_jax.api.prior import learned_of
from metabayes_jax.model.nested import non_centred


@pytest.fixture(scope="module")
def schools():
    return mb.fit(eight_schools, SCHOOLS, task="school", shared=["mu", "tau"])


def test_shared_sites_have_their_hierarchical_posterior(schools, tmp_path):
    mu, tau = np.meshgrid(np.linspace(-20, 30, 251), np.linspace(0.05, 60, 600))
    spread = np.hypot(tau[..., None], SCHOOLS.se.to_numpy())
    weights = stats.norm.pdf(SCHOOLS.y.to_numpy(), mu[..., None], spread).prod(axis=2)
    weights *= stats.norm.pdf(mu, 0, 5) * stats.cauchy.pdf(tau, 0, 5)
    weights /= weights.sum()
    schools.save(tmp_path / "prior")
    prior = mb.load(tmp_path / "prior", model=eight_schools)
    summary = prior.summary().set_index("site")
    assert summary["scope"].to_dict() == {"theta": "task", "mu": "shared", "tau": "shared"}
    expected = [(weights * mu).sum(), (weights * tau).sum()]
    assert summary.loc[["mu", "tau"], "mean"].tolist() == pytest.approx(expected, abs=0.5)
    new = pd.DataFrame({"se": 2.0, "y": [-5.0, 4.0, 15.0]})
    density = [(weights * stats.norm.pdf(y, mu, np.hypot(tau, 2))).sum() for y in new.y]
    np.testing.assert_allclose(prior.predict(new)["log_prob"], np.log(density), atol=0.2)


def test_the_numpyro_model_keeps_the_nested_site(schools):
    draws = Predictive(schools.numpyro_model(), num_samples=4000)(jax.random.key(0), se=np.ones(1))
    assert ((draws["theta"] - draws["mu"]) / draws["tau"]).std() == pytest.approx(1, abs=0.05)


def scale_mixture(x, y=None):
    tau = numpyro.sample("tau", dist.HalfNormal(2.0))
    slope = numpyro.sample("slope", dist.Normal(0.0, tau))
    level = numpyro.sample("level", dist.Normal(0.0, 5.0))
    numpyro.deterministic("ratio", slope / tau)
    numpyro.deterministic("centred", x - x.mean())
    numpyro.sample("y", dist.Normal(numpyro.deterministic("line", level + slope * x), 1.0), obs=y)


@pytest.fixture(
    scope="module", params=[None, pytest.param(mb.Variational(), marks=pytest.mark.slow)]
)
def mixture(request, lines):
    return mb.fit(scale_mixture, lines(24), method=request.param, check=False)


def test_only_a_site_with_a_constant_prior_gets_a_learned_one(mixture):
    # The slopes are -0.5 on average, but their prior is written as centred.
    summary = mixture.summary().set_index("site")
    assert summary.loc["ratio", ["mean", "sd"]].tolist() == pytest.approx([0, 1], abs=0.03)
    assert summary.loc[["level", "tau"], "mean"].tolist() == pytest.approx([1, 0.7], abs=0.3)
    assert list(mixture.correlation()) == ["tau", "level", "slope"]
    draws = mixture.sample(50)
    np.testing.assert_allclose(draws["ratio"], draws["slope"] / draws["tau"])


def test_a_deterministic_site_is_predicted_without_the_noise(mixture, lines):
    posterior = mixture.adapt(rows := lines(2, seed=1))
    line, y = (posterior.predict(rows, target=name) for name in ("line", "y"))
    np.testing.assert_allclose(line["mean"], y["mean"])
    np.testing.assert_allclose(line["sd"] ** 2 + 1, y["sd"] ** 2)
    draws = posterior.sample_predictive(rows, 4000, target="line")
    np.testing.assert_allclose(np.quantile(draws, 0.95, axis=0), line["upper"], atol=0.1)
    with pytest.raises(mb.ModelError, match="Site 'centred' of a row depends on"):
        posterior.predict(rows, target="centred")


def batting(tries, hits=None):
    mean = numpyro.sample("mean", dist.Uniform(0.0, 1.0))
    rate = numpyro.sample("rate", dist.Beta(5 * mean, 5 * (1 - mean)))
    numpyro.sample("hits", dist.Binomial(tries, rate), obs=hits)


@pytest.mark.slow
def test_a_nested_beta_gives_the_beta_binomial():
    rows = pd.DataFrame({"task": range(6), "tries": 20, "hits": [0, 3, 5, 6, 9, 14]})
    prior = mb.fit(batting, rows, shared="mean", method=mb.Laplace(calibrate=False, quadrature=15))
    mean = prior.params["mean"]
    exact = stats.betabinom(20, 5 * mean, 5 * (1 - mean)).logpmf(rows.hits)
    np.testing.assert_allclose(prior.log_evidence(rows), exact, atol=0.01)
    assert prior.info["log_evidence"] == pytest.approx(exact.sum(), abs=1e-3)
    assert learned_of(prior).program.latents.kept == ["rate"]


@pytest.mark.parametrize(
    "fn",
    [
        *(dist.HalfCauchy(3.0), dist.Laplace(2.0, 0.1), dist.Uniform(1.0, 9.0)),
        *(dist.LogNormal(4.0, 0.1), dist.Gamma(400.0, 3.0), dist.Beta(300.0, 900.0)),
    ],
    ids=type,
)
def test_the_non_centred_form_is_standard_normal(fn):
    z, transform = np.array([-1.5, 0.0, 1.0], np.float32), non_centred(fn)
    density = fn.log_prob(transform(z)) + transform.log_abs_det_jacobian(z, transform(z))
    np.testing.assert_allclose(density, stats.norm.logpdf(z), atol=0.05)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shared": ["taus"]}, "Did you mean 'tau'"),
        ({"shared": ["theta"]}, "depends on '(mu|tau)', which differs by task"),
        ({"method": mb.Grid()}, "which this method would lose"),
        ({"shared": ["tau"], "method": mb.Variational()}, "cannot take shared="),
    ],
)
def test_what_cannot_be_kept_is_refused(options, message):
    with pytest.raises(mb.ModelError, match=message):
        mb.fit(eight_schools, SCHOOLS, task="school", **options)
