"""Every NumPyro distribution as a target, against its own samples."""

import inspect
import re
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.distributions import transforms
from scipy import stats

import metabayes_jax as mb
from metabayes_jax.distributions import CLASSES, cdf, corrected, draw, log_density, moments, plain
from metabayes_jax.methods.base import Method
from metabayes_jax.methods.results import Adapted, Atoms

N = 4000
COVARIANCE = np.array([[1.0, 0.4], [0.4, 2.0]])
ROOT = np.linalg.cholesky(COVARIANCE)
CORRELATION = np.array([[1.0, 0.5], [0.5, 1.0]])


def pair(a):
    return a[..., None] * np.array([1.0, 2.0])


def shares(a):
    return jax.nn.softmax(a[..., None] * np.array([1.0, 0.0, -1.0]))


def halves():
    return dist.Categorical(np.array([0.4, 0.6]))


class OnlyDensity(dist.Distribution):
    """No sampler, CDF or moments, and an attribute that a pytree would lose."""

    support = dist.constraints.positive

    def __init__(self, shape):
        self.hidden = shape
        super().__init__(jnp.shape(shape))

    def log_prob(self, value):
        return jax.scipy.stats.gamma.logpdf(value, self.hidden)


class OnlyProbabilities(OnlyDensity):
    support = dist.constraints.nonnegative_integer

    def log_prob(self, value):
        return jax.scipy.stats.poisson.logpmf(value, self.hidden)


class HeavierNormal(dist.Normal):
    """Its inherited sampler, CDF and variance belong to another density."""

    def log_prob(self, value):
        return jax.scipy.stats.laplace.logpdf(value, self.loc, 2 * self.scale)


# Each takes a number near 1 for each row.
d = dist
LAWS = {
    "AsymmetricLaplace": lambda a: d.AsymmetricLaplace(a, 1.0, 2.0),
    "AsymmetricLaplaceQuantile": lambda a: d.AsymmetricLaplaceQuantile(a, 1.0, 0.3),
    "BernoulliLogits": d.BernoulliLogits,
    "BernoulliProbs": lambda a: d.BernoulliProbs(a / 3),
    "Beta": lambda a: d.Beta(a, 2.0),
    "BetaBinomial": lambda a: d.BetaBinomial(a, 2.0, 30),
    "BetaNegativeBinomial": lambda a: d.BetaNegativeBinomial(9 * a, 9.0, 5.0),
    "BetaProportion": lambda a: d.BetaProportion(a / 3, 5.0),
    "BinomialLogits": lambda a: d.BinomialLogits(a, 900),
    "BinomialProbs": lambda a: d.BinomialProbs(a / 3, 12),
    "CAR": lambda a: d.CAR(pair(a), 0.5, 2.0, 1 - np.eye(2)),
    "CategoricalLogits": lambda a: d.CategoricalLogits(pair(a)),
    "CategoricalProbs": lambda a: d.CategoricalProbs(shares(a)),
    "Cauchy": d.Cauchy,
    "Chi2": lambda a: d.Chi2(3 * a),
    "CirculantNormal": lambda a: d.CirculantNormal(pair(a), np.array([1.0, 0.3])),
    "Dagum": lambda a: d.Dagum(2.0, 8.0, a),
    "Delta": d.Delta,
    "Dirichlet": lambda a: d.Dirichlet(pair(a)),
    "DirichletMultinomial": lambda a: d.DirichletMultinomial(pair(a), 10),
    "DiscreteUniform": lambda a: d.DiscreteUniform(-3, (6 * a).astype(int)),
    "DoublyTruncatedPowerLaw": lambda a: d.DoublyTruncatedPowerLaw(-1.5 * a, 1.0, 9.0),
    "EulerMaruyama": lambda a: d.EulerMaruyama(
        np.arange(3.0), lambda x, t: (-x / 2, 1.0), d.Normal(a)
    ),
    "ExpandedDistribution": lambda a: d.Normal(a[:, None]).expand([len(a), 2]),
    "Exponential": d.Exponential,
    "FoldedDistribution": lambda a: d.FoldedDistribution(d.Normal(a)),
    "Gamma": lambda a: d.Gamma(a, 2.0),
    "GammaPoisson": lambda a: d.GammaPoisson(a, 0.002),
    "GaussianCopula": lambda a: d.GaussianCopula(d.Exponential(pair(a)), CORRELATION),
    "GaussianRandomWalk": lambda a: d.GaussianRandomWalk(a, 3),
    "GaussianStateSpace": lambda a: d.GaussianStateSpace(
        3, np.eye(2) / 2, a[:, None, None] * COVARIANCE
    ),
    "GeometricLogits": lambda a: d.GeometricLogits(-a),
    "GeometricProbs": lambda a: d.GeometricProbs(a / 9),
    "Gompertz": lambda a: d.Gompertz(a, 2.0),
    "Gumbel": d.Gumbel,
    "HalfCauchy": d.HalfCauchy,
    "HalfNormal": d.HalfNormal,
    "HurdleGamma": lambda a: d.HurdleGamma(0.3, 2 * a, 1.0),
    "HurdleLogNormal": lambda a: d.HurdleLogNormal(0.3, a, 0.4),
    "HurdleLogits": lambda a: d.HurdleLogits(d.NegativeBinomial2(3 * a, 2.0), -a),
    "HurdlePoisson": lambda a: d.HurdlePoisson(0.3, 3 * a),
    "HurdleProbs": lambda a: d.HurdleProbs(d.Poisson(3 * a), 0.3),
    "Independent": lambda a: d.Laplace(pair(a)).to_event(1),
    "InverseGamma": lambda a: d.InverseGamma(8.0, a),
    # With few degrees of freedom, the SD of N draws has a standard error of 3% to 6%.
    "InverseWishart": lambda a: d.InverseWishart(40 * a, COVARIANCE),
    "InverseWishartCholesky": lambda a: d.InverseWishartCholesky(14 * a, COVARIANCE),
    "Kumaraswamy": lambda a: d.Kumaraswamy(a, 2.0),
    "LKJ": lambda a: d.LKJ(2, a),
    "LKJCholesky": lambda a: d.LKJCholesky(2, a),
    "Laplace": d.Laplace,
    "LeftCensoredDistribution": lambda a: d.LeftCensoredDistribution(d.Normal(a), False),
    "LeftTruncatedDistribution": lambda a: d.TruncatedNormal(a, 2.0, low=0.5),
    "LeftTruncatedGamma": lambda a: d.TruncatedGamma(2 * a, 1.0, low=1.0),
    "Levy": lambda a: d.Levy(1.0, a),
    "LogNormal": lambda a: d.LogNormal(a, 0.4),
    "LogUniform": lambda a: d.LogUniform(a, 9.0),
    "Logistic": d.Logistic,
    "LowRankMultivariateNormal": lambda a: d.LowRankMultivariateNormal(
        pair(a), np.ones((2, 1)), np.ones(2)
    ),
    "LowerTruncatedPowerLaw": lambda a: d.LowerTruncatedPowerLaw(-9 * a, 1.0),
    "MaskedDistribution": lambda a: d.Normal(a).mask(a > 0),
    "MatrixNormal": lambda a: d.MatrixNormal(a[:, None, None] * COVARIANCE, ROOT, ROOT),
    "MixtureGeneral": lambda a: d.MixtureGeneral(
        halves(), [d.Normal(-a), d.Exponential(a)], support=d.constraints.real
    ),
    "MixtureSameFamily": lambda a: d.MixtureSameFamily(halves(), d.Normal(3 * pair(a))),
    "MultinomialLogits": lambda a: d.MultinomialLogits(pair(a), 10),
    "MultinomialProbs": lambda a: d.MultinomialProbs(shares(a), 10),
    "MultivariateNormal": lambda a: d.MultivariateNormal(pair(a), COVARIANCE),
    "MultivariateStudentT": lambda a: d.MultivariateStudentT(9.0, pair(a), ROOT),
    "NegativeBinomial2": lambda a: d.NegativeBinomial2(5 * a, 2.0),
    "NegativeBinomialLogits": lambda a: d.NegativeBinomialLogits(3.0, a),
    "NegativeBinomialProbs": lambda a: d.NegativeBinomialProbs(3.0, a / 3),
    "Normal": d.Normal,
    "OrderedLogistic": lambda a: d.OrderedLogistic(a, np.array([0.0, 2.0])),
    "Pareto": lambda a: d.Pareto(a, 9.0),
    "Poisson": lambda a: d.Poisson(400 * a),
    "ProjectedNormal": lambda a: d.ProjectedNormal(pair(a)),
    "RelaxedBernoulliLogits": lambda a: d.RelaxedBernoulliLogits(1.5, a),
    "RightCensoredDistribution": lambda a: d.RightCensoredDistribution(d.Weibull(a, 2.0), False),
    "RightTruncatedDistribution": lambda a: d.TruncatedDistribution(d.Logistic(a), high=1.0),
    "RightTruncatedGamma": lambda a: d.TruncatedGamma(2 * a, 1.0, high=3.0),
    "SineBivariateVonMises": lambda a: d.SineBivariateVonMises(a, 0.0, 2.0, 3.0, 0.5),
    "SineSkewed": lambda a: d.SineSkewed(d.VonMises(a[:, None], 2.0).to_event(1), np.array([0.4])),
    "SoftLaplace": lambda a: d.SoftLaplace(a, 2.0),
    "StudentT": lambda a: d.StudentT(9.0, a),
    "TransformedDistribution": lambda a: d.TransformedDistribution(
        d.Exponential(a), transforms.AffineTransform(9.0, -2.0)
    ),
    "TruncatedPolyaGamma": lambda a: d.TruncatedPolyaGamma().expand(a.shape),
    "TwoSidedTruncatedDistribution": lambda a: d.TruncatedCauchy(a, 1.0, low=0.0, high=5.0),
    "TwoSidedTruncatedGamma": lambda a: d.TruncatedGamma(2 * a, 1.0, low=1.0, high=3.0),
    "Uniform": lambda a: d.Uniform(-a, 2 * a),
    "VonMises": lambda a: d.VonMises(2 * a, 1.0),
    "Weibull": lambda a: d.Weibull(a, 2.0),
    "Wishart": lambda a: d.Wishart(4 * a, COVARIANCE),
    "WishartCholesky": lambda a: d.WishartCholesky(4 * a, COVARIANCE),
    "ZeroInflatedLogits": lambda a: d.ZeroInflatedLogits(d.NegativeBinomial2(5 * a, 2.0), -a),
    "ZeroInflatedPoisson": lambda a: d.ZeroInflatedPoisson(0.3, 5000 * a),
    "ZeroInflatedProbs": lambda a: d.ZeroInflatedProbs(d.Binomial(9, a / 3), 0.3),
    "ZeroSumNormal": lambda a: d.ZeroSumNormal(1.5, (3,)).expand(a.shape),
    "truncated Student-t": lambda a: d.TruncatedDistribution(d.StudentT(9 * a, a), low=0.0),
    "only a density": lambda a: OnlyDensity(2 * a),
    "only probabilities": lambda a: OnlyProbabilities(3 * a),
    "an overridden density": HeavierNormal,
}
NO_MOMENTS = {"Cauchy", "HalfCauchy", "Levy"}
# Where a law has no sampler of its own, samples of these are kept if they lie in its support.
PARENTS = {
    "truncated Student-t": lambda a: d.StudentT(9 * a, a),
    "only a density": lambda a: d.Gamma(2 * a),
    "only probabilities": lambda a: d.Poisson(3 * a),
    "an overridden density": lambda a: d.Laplace(a, 2.0),
    **{f"{k}TruncatedGamma": lambda a: d.Gamma(2 * a) for k in ("Left", "Right", "TwoSided")},
}
# Each with the shape of a row. The first has a sampler only with TensorFlow Probability.
REFUSED = {
    "GaussianCopulaBeta": (lambda a: d.GaussianCopulaBeta(pair(a), 2.0, CORRELATION), (2,)),
    "ImproperUniform": (lambda a: d.ImproperUniform(d.constraints.real, a.shape, ()), ()),
    "IntervalCensoredDistribution": (
        lambda a: d.IntervalCensoredDistribution(d.Normal(a), False, False),
        (2,),
    ),
    "Unit": (d.Unit, ()),
}
# From fit to prediction, each takes seconds to compile. These take different paths through it.
QUICK = {"FoldedDistribution", "MultivariateNormal", "OrderedLogistic", "Pareto"}
# NumPyro's samplers for these are slow to compile, and none of them has a formula of ours.
SLOW = re.compile("Sine|Hurdle|Truncated.*Gamma|Wishart|LKJ|CAR|Circulant|Gaussian|Euler|Asym|Dag")
ATOMS, X = np.array([0.9, 1.2]), np.array([0.0, 0.3])


@dataclass(frozen=True, kw_only=True)
class TwoPoints(Method):
    """A belief that is known, and has nothing to compile."""

    def fit(self, program, training):
        return {"params": training.params, "a": ATOMS}, {}

    def infer(self, program, state, rows, key):
        return Adapted({"a": state["a"]})

    def atoms(self, program, state, belief, key):
        return Atoms(jnp.log(jnp.full(2, 0.5)), belief)


def fitted(law, y):
    def model(x, y=None):
        numpyro.sample("y", law(numpyro.sample("a", dist.Normal(1.0, 0.01)) + x), obs=y)

    rows = mb.Tasks.from_arrays(x=X[None], y=y[None])
    return mb.fit(model, rows, method=TwoPoints(), steps=0).adapt(rows), rows


def own_samples(name):
    """Samples led by (draw, row), NaN where rejected, and the density of the first."""

    def at(a, key):
        drawn = PARENTS.get(name, LAWS[name])(a + X).sample(key, (N,))
        inside = LAWS[name](a + X).support.check(drawn) if name in PARENTS else True
        return drawn, jnp.broadcast_to(inside, drawn.shape)

    def both(key):
        drawn, inside = (v.reshape(2 * N, *v.shape[2:]) for v in jax.vmap(at)(ATOMS, key))
        y = jnp.take_along_axis(drawn, inside.argmax(axis=0)[None], axis=0)[0]
        each = jax.vmap(lambda a: LAWS[name](a + X).log_prob(y).reshape(2, -1).sum(axis=1))(ATOMS)
        return drawn, inside, y, jax.nn.logsumexp(each, axis=0) - np.log(2)

    with jax.enable_x64(True):
        return jax.device_get(both(jax.random.split(jax.random.key(1))))


def test_the_sweep_has_every_distribution():
    classes = inspect.getmembers(dist, inspect.isclass)
    names = {name for name, kind in classes if issubclass(kind, dist.Distribution)}
    assert names - {"Distribution"} <= LAWS.keys() | REFUSED.keys()


def skip_if_absent(name):
    if name[0].isupper() and not hasattr(dist, name):
        pytest.skip("not in this NumPyro")


@pytest.mark.filterwarnings("ignore:Out-of-support")  # of one component of a mixture
@pytest.mark.parametrize(
    "name", [pytest.param(k, marks=pytest.mark.slow if SLOW.search(k) else []) for k in LAWS]
)
def test_each_distribution_agrees_with_its_own_samples(name):
    """All that a prediction asks of a distribution: its density, draws, moments and CDF."""
    skip_if_absent(name)
    with jax.enable_x64(True):
        law, (first, second) = LAWS[name](jnp.asarray(1 + X)), jax.random.split(jax.random.key(1))
        own = PARENTS.get(name, LAWS[name])(jnp.asarray(1 + X)).sample(first, (N,))
        kept = np.broadcast_to(law.support.check(own) if name in PARENTS else True, own.shape)
        fn = corrected(plain(law))
        y = np.take_along_axis(np.asarray(own), kept.argmax(axis=0)[None], axis=0)[0]
        densities = log_density(fn, jnp.asarray(y)), law.log_prob(y)
        found = draw(fn, second, own.shape), moments(fn), cdf(fn, jnp.asarray(y, float))
        own, densities, (drawn, known, mass) = jax.device_get((own, densities, found))
    np.testing.assert_allclose(*(np.sum(v) for v in densities), atol=1e-6)
    for at in np.ndindex(y.shape):
        values = own[:, *at][kept[:, *at]].astype(float)
        assert distance(values, drawn[:, *at]) < 0.05
        if mass is not None:
            assert mass[at] == pytest.approx(np.mean(values <= y[at]), abs=0.035)
        if known is not None and name not in NO_MOMENTS and not isinstance(fn, CLASSES):
            mean, variance = (np.broadcast_to(v, y.shape)[at] for v in known)
            assert mean == pytest.approx(values.mean(), abs=0.08 * values.std() + 1e-9)
            assert variance**0.5 == pytest.approx(values.std(), rel=0.1, abs=1e-9)


def distance(first, second):
    """Kolmogorov and Smirnov's."""
    return stats.ks_2samp(first.round(9), second.round(9), method="asymp").statistic


@pytest.mark.parametrize(
    "name", [pytest.param(k, marks=[] if k in QUICK else pytest.mark.slow) for k in LAWS]
)
def test_predictions_draws_and_densities_match_its_own_samples(name):
    skip_if_absent(name)
    samples, kept, y, log_prob = own_samples(name)
    posterior, rows = fitted(LAWS[name], y)
    if name == "Cauchy":
        with pytest.warns(mb.MetaBayesWarning, match="no mean"):
            found = posterior.predict(rows)
    else:
        found = posterior.predict(rows)
    draws = posterior.sample_predictive(rows, N, 0)
    np.testing.assert_allclose(found.log_prob, log_prob, atol=1e-6)
    for row, *at in np.ndindex(y.shape):
        own = samples[:, row, *at][kept[:, row, *at]].astype(float)
        got = {
            k.partition("[")[0]: v for k, v in found.iloc[row].items() if k.endswith(str(at or ""))
        }
        assert distance(own, draws[:, row, *at]) < 0.045
        if "mean" not in got:
            np.testing.assert_allclose(got["p_1"], np.mean(own == 1), atol=0.03)
            continue
        for column, level in (("lower", 0.05), ("median", 0.5), ("upper", 0.95)):
            below, up_to = np.mean(own < got[column] - 1e-7), np.mean(own <= got[column] + 1e-7)
            slack = 0.08 * (level * (1 - level)) ** 0.5
            assert below - slack <= level <= up_to + slack, column
        if name not in NO_MOMENTS:
            assert got["mean"] == pytest.approx(own.mean(), abs=0.08 * own.std() + 1e-9)
            assert got["sd"] == pytest.approx(own.std(), rel=0.08, abs=1e-9)


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_predicted_is_refused(name):
    skip_if_absent(name)
    law, shape = REFUSED[name]
    with pytest.raises(mb.ModelError, match="'y'"):
        posterior, rows = fitted(law, np.full((2, *shape), 0.5))
        posterior.predict(rows)
