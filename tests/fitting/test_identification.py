"""The way that a model is written does not change its answer."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import statsmodels.api as sm
from numpyro import handlers
from numpyro.infer.reparam import LocScaleReparam
from scipy import stats

import metabayes_jax as mb

SLOW = pytest.mark.slow
POSITIVE = dist.constraints.positive
X = np.tile(np.arange(8.0) - 3.5, (30, 1))
LEVELS = np.random.default_rng(0).normal(size=(30, 1))
Y = LEVELS + 0.1 * X + np.random.default_rng(1).normal(size=X.shape)


def sites(prior):
    return prior.summary().set_index("site")


def trend(x, y=None):
    mean = numpyro.sample("a", dist.Normal(0, 10.0)) + numpyro.param("b", 0.0) * x
    numpyro.sample("y", dist.Normal(mean, numpyro.param("noise", 1.0, constraint=POSITIVE)), obs=y)


def count_trend(x, y=None):
    mean = numpyro.sample("a", dist.Normal(0, 10.0)) + numpyro.param("b", 0.0) * x
    numpyro.sample("y", dist.Poisson(jnp.exp(mean)), obs=y)


@pytest.mark.parametrize(
    ("model", "method"),
    [
        (trend, None),
        pytest.param(trend, mb.Conjugate(calibrate=False), marks=SLOW),
        pytest.param(trend, mb.Laplace(), marks=SLOW),
        pytest.param(count_trend, None, marks=SLOW),
        pytest.param(count_trend, mb.Variational(), marks=SLOW),
    ],
)
def test_a_shared_slope_is_the_same_at_any_origin_and_in_any_units(model, method):
    counts = np.random.default_rng(2).poisson(np.exp(1 + 0.5 * LEVELS + 0.1 * X))
    y, family = (Y, None) if model is trend else (counts, sm.families.Poisson())
    design = np.column_stack([X.ravel(), np.eye(30).repeat(8, axis=0)])
    within, found = sm.GLM(y.ravel(), design, family).fit(), []
    for origin, unit in [(0, 1), (2013.5, 1), (1.4e9, 3e7), (0, 1e-5)]:
        tasks = mb.Tasks.from_arrays(x=origin + unit * X, y=y)
        prior = mb.fit(model, tasks, method=method)
        summary, error = sites(prior), within.bse[0]
        assert summary.loc["b", "mean"] * unit == pytest.approx(within.params[0], abs=0.15 * error)
        width = summary.eval("mean_upper - mean_lower")["b"] * unit
        assert width == pytest.approx(2 * stats.norm.ppf(0.95) * error, rel=0.1)
        later = mb.Tasks.from_arrays(x=origin + unit * np.array([[8.0]]))
        found.append([summary.loc["a", "sd"], *prior.predict(later).loc[0, ["mean", "sd"]]])
    np.testing.assert_allclose(found, [found[0]] * 4, rtol=0.04, atol=0.02)


def centred(y=None):
    mu, tau = numpyro.sample("mu", dist.Normal(0, 5)), numpyro.sample("tau", dist.HalfCauchy(5))
    numpyro.sample("y", dist.Normal(numpyro.sample("theta", dist.Normal(mu, tau))), obs=y)


def by_hand(y=None):
    mu, tau = numpyro.sample("mu", dist.Normal(0, 5)), numpyro.sample("tau", dist.HalfCauchy(5))
    theta = numpyro.deterministic("theta", mu + tau * numpyro.sample("z", dist.Normal()))
    numpyro.sample("y", dist.Normal(theta), obs=y)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (by_hand, {}),
        pytest.param(by_hand, {"fixed": ["z"], "method": mb.Laplace()}, marks=SLOW),
        pytest.param(centred, {}, marks=SLOW),
        pytest.param(
            handlers.reparam(config={"theta": LocScaleReparam(0)})(centred), {}, marks=SLOW
        ),
        pytest.param(handlers.reparam(centred, {"theta": LocScaleReparam(0.5)}), {}, marks=SLOW),
    ],
)
def test_a_hierarchy_has_one_posterior_however_it_is_centred(model, options, tmp_path):
    y = np.random.default_rng(0).normal(8, 3, (20, 1))
    mu, tau = np.meshgrid(np.linspace(3, 12, 181), np.linspace(0.02, 7, 350))
    weights = stats.norm.pdf(y.ravel(), mu[..., None], np.hypot(tau, 1)[..., None]).prod(axis=2)
    weights *= stats.norm.pdf(mu, 0, 5) * stats.cauchy.pdf(tau, 0, 5)
    weights /= weights.sum()
    tasks = mb.Tasks.from_arrays(y=y)
    mb.fit(model, tasks, shared=["mu", "tau"], **options).save(tmp_path / "prior")
    prior = mb.load(tmp_path / "prior", model=model)
    summary, draws = sites(prior), prior.sample(4000)
    for name, grid in (("mu", mu), ("tau", tau)):
        mean = (weights * grid).sum()
        moments = [mean, np.sqrt((weights * (grid - mean) ** 2).sum())]
        assert summary.loc[name, ["mean", "sd"]].tolist() == pytest.approx(moments, abs=0.05)
        assert [draws[name].mean(), draws[name].std()] == pytest.approx(moments, abs=0.07)
    said = any("SD of 'z'" in note for note in prior.info["notes"])
    assert said == (model is by_hand and not options)
    first = prior.adapt(mb.Tasks.from_arrays(y=np.full((1, 400), 12.0))).sample(2000)["theta"]
    assert [first.mean(), first.std()] == pytest.approx([12, 0.05], abs=0.01)


def item_responses(slopes):
    def model(item, y=None):
        difficulty = numpyro.sample("difficulty", dist.Normal(0, 2).expand([6]))
        logits = numpyro.sample("ability", dist.Normal(0, 1)) - difficulty[item]
        if slopes:
            logits *= numpyro.sample("slope", dist.LogNormal(0, 0.5).expand([6]))[item]
        numpyro.sample("y", dist.Bernoulli(logits=logits), obs=y)

    return model


@SLOW
@pytest.mark.parametrize("slopes", [False, True])
def test_an_ability_keeps_as_much_of_its_prior_as_the_items_could_absorb(slopes):
    random, difficulty = np.random.default_rng(0), np.linspace(0, 2, 6)
    y = random.logistic(size=(400, 6)) < random.normal(0, 1.6, (400, 1)) - difficulty
    tasks = mb.Tasks.from_arrays(item=np.tile(np.arange(6), (400, 1)), y=y * 1)
    prior = mb.fit(item_responses(slopes), tasks, shared=["difficulty", *["slope"] * slopes])
    summary, unit = sites(prior), 1.6 if slopes else 1
    ability = summary.loc["ability", ["mean", "sd"]].tolist()
    assert ability[0] == pytest.approx(0, abs=0.01)
    assert ability[1] == pytest.approx(1.6 / unit, abs=0.02 if slopes else 0.25)
    items = summary.filter(like="difficulty", axis=0)
    assert ((items["mean"] - difficulty / unit).abs() < 3 * items["sd"]).all()
    assert (items["sd"] < 0.2).all()


@pytest.mark.parametrize("method", [mb.Conjugate, pytest.param(mb.Variational, marks=SLOW)])
def test_a_fixed_effect_beside_a_random_one_is_the_mixed_model(method):
    def model(y=None):
        mean = numpyro.param("mu", 0.0) + numpyro.sample("u", dist.Normal(0.0, 5.0))
        numpyro.sample("y", dist.Normal(mean, 1.0), obs=y)

    prior = mb.fit(model, mb.Tasks.from_arrays(y=Y + 50), method=method(calibrate=False))
    summary, means = sites(prior), Y.mean(axis=1) + 50
    assert summary["mean"].tolist() == pytest.approx([0, means.mean()], abs=2e-3)
    assert summary.loc["u", "sd"] == pytest.approx(np.sqrt(means.var() - 1 / 8), rel=5e-3)
    assert summary.eval("mean_upper - mean_lower")["u"] < 1e-6
    assert any("mean of 'u'" in note for note in prior.info["notes"])


@pytest.mark.parametrize("method", [None, pytest.param(mb.Laplace(), marks=SLOW)])
def test_a_fixed_latent_keeps_its_prior_while_the_others_are_learned(method):
    def model(x, y=None):
        slope = numpyro.sample("slope", dist.Normal(2.0, 0.5))
        numpyro.sample("y", dist.Normal(numpyro.sample("a", dist.Normal(9, 9)) + slope * x), obs=y)

    summary = sites(mb.fit(model, mb.Tasks.from_arrays(x=X, y=Y), fixed="slope", method=method))
    assert summary.loc["slope", ["mean", "sd"]].tolist() == pytest.approx([2, 0.5], abs=0.01)
    assert summary.loc["a", "mean"] == pytest.approx(Y.mean(), abs=0.05)


@SLOW
@pytest.mark.parametrize("method", [None, mb.Laplace(), mb.Variational()])
def test_every_latent_may_be_fixed(method):
    def model(y=None):
        numpyro.sample("y", dist.Normal(numpyro.sample("a", dist.Normal(3.0, 2.0))), obs=y)

    summary = sites(mb.fit(model, mb.Tasks.from_arrays(y=Y), fixed="a", method=method))
    assert summary.loc["a", ["mean", "sd"]].tolist() == pytest.approx([3, 2], abs=0.02)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (trend, {"fixed": ["b"]}, "no continuous latent of that name"),
        (trend, {"fixed": ["a"], "method": mb.Grid()}, "fixed= latents"),
        (mb.Regression("y"), {"fixed": ["intercept"]}, "no written priors"),
    ],
)
def test_what_cannot_be_fixed_is_refused(model, options, message):
    with pytest.raises(mb.ModelError, match=message):
        mb.fit(model, mb.Tasks.from_arrays(x=X, y=Y), **options)


@SLOW
def test_a_grid_gives_a_confounded_param_an_interval_on_the_scale_of_the_data():
    def model(y=None):
        mean = numpyro.param("mu", 0.0) + numpyro.sample("u", dist.Normal())
        numpyro.sample("y", dist.Normal(mean, 1.0), obs=y)

    summary = sites(mb.fit(model, mb.Tasks.from_arrays(y=Y + 5), method=mb.Grid()))
    assert summary["mean"].sum() == pytest.approx(Y.mean() + 5, abs=0.3)
    assert summary[["lower", "upper"]].abs().max(axis=None) < 50


@SLOW
def test_attributes_that_could_not_reach_a_non_centred_latent_are_refused():
    tasks = mb.Tasks.from_arrays(y=Y, size=LEVELS + 0 * X)
    with pytest.raises(mb.ModelError, match="cannot move 'z'"):
        mb.fit(by_hand, tasks, shared=["mu", "tau"], attributes=["size"])
