"""Under `Grid` and `Variational`, what is unknown of the params reaches intervals and draws."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import stats

import metabayes_jax as mb

slow = pytest.mark.slow
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(12, 4))
Y = RANDOM.normal(RANDOM.normal(0, 2, (12, 1)) + 0.5 * X, 1.0)
# With tasks so far apart, the estimate is that from within tasks, and has a Student-t posterior.
GAPS, FREEDOM = [v - v.mean(axis=1, keepdims=True) for v in (X, Y)], 12 * 3 - 1
SLOPE = (GAPS[0] * GAPS[1]).sum() / (GAPS[0] ** 2).sum()
SQUARES = ((GAPS[1] - SLOPE * GAPS[0]) ** 2).sum()
ERROR = np.sqrt(SQUARES / FREEDOM / (GAPS[0] ** 2).sum())


def trend(x, y=None):
    level = numpyro.sample("level", dist.Normal(0.0, 10.0))
    noise = numpyro.param("noise", 2.0, constraint=dist.constraints.positive)
    numpyro.sample("y", dist.Normal(level + numpyro.param("slope", 0.0) * x, noise), obs=y)


@pytest.mark.parametrize(
    ("method", "origin"),
    [
        (mb.Grid(), 0.0),
        pytest.param(mb.Grid(), 2013.5, marks=slow),
        pytest.param(mb.Grid({"level": np.linspace(-12, 12, 200)}), 0.0, marks=slow),
        pytest.param(mb.Variational(), 0.0, marks=slow),
        pytest.param(mb.Variational(), 2013.5, marks=slow),
    ],
)
@pytest.mark.filterwarnings("ignore:.*far outside its training range")
def test_intervals_draws_and_predictions_agree_with_least_squares(method, origin, tmp_path):
    prior = mb.fit(trend, mb.Tasks.from_arrays(x=origin + X, y=Y), method=method)
    prior.save(tmp_path / "prior")
    prior = mb.load(tmp_path / "prior", model=trend)
    summary, slope = prior.summary().set_index("site"), stats.t(FREEDOM, SLOPE, ERROR)
    noise = np.sqrt(SQUARES / stats.chi2(FREEDOM).ppf([0.95, 0.05]))
    ends = summary[["lower", "upper"]]
    np.testing.assert_allclose(ends.loc["slope"], slope.interval(0.9), atol=0.35 * ERROR)
    np.testing.assert_allclose(ends.loc["noise"], noise, rtol=0.05)
    draws = prior.sample(4000)["slope"]
    assert len(np.unique(draws)) > 500
    np.testing.assert_allclose(
        np.quantile(draws, [0.05, 0.95]), ends.loc["slope"], atol=0.2 * ERROR
    )
    # Far from the rows, the slope's error is most of what is unknown.
    posterior = prior.adapt(pd.DataFrame({"task": 0, "x": [origin], "y": 0.0}))
    far = posterior.predict(pd.DataFrame({"task": 0, "x": [origin + 100]}), level=None)
    assert far["sd"].item() == pytest.approx(100 * slope.std(), rel=0.15)


@slow
def test_a_grid_gives_the_mean_and_spread_of_the_tasks_their_classical_intervals():
    random = np.random.default_rng(1)
    y = random.normal(random.normal(3, 2, (15, 1)), 0.5, (15, 4))
    prior = mb.fit(mb.Regression("y", noise="shared"), mb.Tasks.from_arrays(y=y), method=mb.Grid())
    found, means = prior.summary().set_index("site").loc["intercept"], y.mean(axis=1)
    mean = stats.t(14, means.mean(), stats.sem(means))
    sd = np.sqrt(14 * means.var(ddof=1) / stats.chi2(14).ppf([0.95, 0.05]) - 0.5**2 / 4)
    assert [found.mean_lower, found.mean_upper] == pytest.approx(mean.interval(0.9), abs=0.15)
    assert [found.sd_lower, found.sd_upper] == pytest.approx(sd, rel=0.1)


@slow
def test_the_share_of_a_discrete_latent_has_a_binomial_interval():
    def model(y=None):
        shift = numpyro.param("shift", 4.0) * numpyro.sample("kind", dist.Bernoulli(0.5))
        numpyro.sample("y", dist.Normal(shift, 1.0), obs=y)

    y = np.random.default_rng(0).normal(5.0 * (np.arange(40) < 10)[:, None], 1.0, (40, 4))
    found = mb.fit(model, mb.Tasks.from_arrays(y=y)).summary().set_index("site")
    ends = found[["mean_lower", "mean_upper"]]
    np.testing.assert_allclose(ends.loc["kind"], stats.beta(10.5, 30.5).interval(0.9), atol=0.02)
    shift = stats.norm(y[:10].mean(), 40**-0.5)
    np.testing.assert_allclose(ends.loc["shift"], shift.interval(0.9), atol=0.04)


@slow
def test_a_slope_under_a_likelihood_with_a_kink_has_the_error_of_a_median_regression():
    def model(x, y=None):
        level = numpyro.sample("level", dist.Normal(0.0, 10.0))
        numpyro.sample("y", dist.Laplace(level + numpyro.param("slope", 0.0) * x, 1.0), obs=y)

    random = np.random.default_rng(0)
    x = random.normal(size=(40, 16))
    tasks = mb.Tasks.from_arrays(x=x, y=random.laplace(random.normal(size=(40, 1)) + 0.5 * x))
    found = [mb.fit(model, tasks, method=m).summary().iloc[-1] for m in (None, mb.Variational())]
    for slope in found:
        assert slope["sd"] == pytest.approx((x**2).sum() ** -0.5, rel=0.3)
    assert found[0]["mean"] == pytest.approx(found[1]["mean"], abs=0.01)
    assert found[0]["sd"] == pytest.approx(found[1]["sd"], rel=0.1)


def assert_is_the_pooled_line(prior, x, y):
    """All tasks have the same rows, so their mean line is that of least squares."""
    slope, level = np.polyfit(x.ravel(), y.ravel(), 1)
    (found,) = prior.summary().query("site == 'level'").itertuples()
    assert prior.params["slope"] == pytest.approx(slope, abs=0.02)
    assert found.mean == pytest.approx(level, abs=0.3)
    assert found.mean_lower < level < found.mean_upper


@pytest.mark.parametrize("origin", [pytest.param(0, marks=slow), 20])
@pytest.mark.parametrize("calibrate", [True, pytest.param(False, marks=slow)])
def test_a_slope_far_from_its_start_is_found_on_given_axes(origin, calibrate):
    x, levels = np.tile(np.linspace(1, 5, 8) + origin, (40, 1)), np.linspace(-2, 2, 40)[:, None]
    y = np.random.default_rng(0).normal(levels + 1.5 * x, 0.3)
    method = mb.Grid({"level": np.linspace(-5, 5, 101)}, calibrate=calibrate)
    assert_is_the_pooled_line(mb.fit(trend, mb.Tasks.from_arrays(x=x, y=y), method=method), x, y)


@slow
def test_em_restores_the_points_that_the_first_params_ruled_out():
    def root(x, y=None):
        onset = numpyro.sample("onset", dist.Normal(0.0, 2.0))
        numpyro.sample("y", dist.Normal(numpyro.param("b", 1.0) * (x - onset) ** 0.5, 0.3), obs=y)

    since, onsets = np.linspace(1, 5, 8), np.linspace(-2, 2, 10)[:, None]
    y = np.random.default_rng(0).normal(1.5 * since**0.5, 0.3, (10, 8))
    tasks = mb.Tasks.from_arrays(x=onsets + since, y=y)
    em, newton = (mb.fit(root, tasks, method=mb.Grid(rule=rule)) for rule in ("em", "exact"))
    assert em.summary()["mean"][0] == pytest.approx(newton.summary()["mean"][0], abs=0.2)
    assert np.diff(em.info["objective"]).min() > -1e-9


def additive(arm, y=None):
    noisy = numpyro.sample("noisy", dist.Bernoulli(0.5))
    mean = numpyro.sample("level", dist.Normal(0.0, 5.0)) + numpyro.param("arm", 0.0) * arm
    numpyro.sample("y", dist.Normal(mean, jnp.where(noisy, 0.15, 0.1)), obs=y)


def multiplicative(arm, y=None):
    ratio = numpyro.param("arm", 1.0, constraint=dist.constraints.positive)
    size = numpyro.sample("size", dist.LogNormal(0.0, 5.0)) * ratio**arm
    numpyro.sample("y", dist.Normal(jnp.log(size), 0.1), obs=y)


@pytest.mark.parametrize(
    ("model", "link", "noise"),
    [
        (additive, np.asarray, 0.1),
        pytest.param(multiplicative, np.log, 0.1, marks=slow),
        pytest.param(
            mb.Regression("y", shared="arm", noise="shared"), np.asarray, 0.04, marks=slow
        ),
        pytest.param(mb.Regression("y", shared="arm"), np.asarray, 0.1, marks=slow),
    ],
    ids=["discrete latent", "positive param", "shared noise", "noise by task"],
)
def test_a_grid_gives_a_difference_between_tasks_its_two_sample_interval(model, link, noise):
    random, arm = np.random.default_rng(0), np.arange(30) % 2
    y = random.normal(random.normal(3 * arm, 1.0)[:, None], noise, (30, 6))
    tasks = mb.Tasks.from_arrays(arm=np.tile(arm[:, None], 6) * 1.0, y=y)
    prior = mb.fit(model, tasks, method=mb.Grid())
    exact = stats.ttest_ind(y[1::2].mean(axis=1), y[::2].mean(axis=1)).confidence_interval(0.9)
    ends = prior.summary().set_index("site").loc["arm", ["lower", "upper"]].to_numpy(float)
    np.testing.assert_allclose(link(ends), exact, atol=0.1)
    assert link(prior.params["arm"]) == pytest.approx(np.mean(exact), abs=0.15)
    means = prior.predict(pd.DataFrame({"arm": [0.0, 1.0]}), level=None)["mean"]
    np.testing.assert_allclose(means, [y[::2].mean(), y[1::2].mean()], atol=0.15)


@slow
def test_a_grid_keeps_the_degrees_of_freedom_finite_where_errors_have_light_tails():
    random = np.random.default_rng(0)
    tasks = mb.Tasks.from_arrays(y=random.normal(size=(5, 1)) + random.uniform(-1, 1, (5, 8)))
    model, row = mb.Regression("y", family="student_t", noise="shared"), pd.DataFrame({"y": [0.0]})
    grid, laplace = (mb.fit(model, tasks, method=m) for m in (mb.Grid(), mb.Laplace()))
    assert 5 < grid.params["df"] < 200
    ends = (prior.predict(row)[["lower", "upper"]] for prior in (grid, laplace))
    np.testing.assert_allclose(*ends, atol=0.5)


@slow
def test_a_slope_between_tasks_is_found_on_given_axes():
    random = np.random.default_rng(0)
    age = np.tile(random.uniform(20, 80, (30, 1)), 6)
    y = random.normal(random.normal(size=(30, 1)) + 0.1 * age, 0.3)
    method = mb.Grid({"level": np.linspace(-8, 8, 201)})
    prior = mb.fit(trend, mb.Tasks.from_arrays(x=age, y=y), method=method)
    exact = stats.linregress(age[:, 0], y.mean(axis=1))
    assert prior.params["slope"] == pytest.approx(exact.slope, abs=exact.stderr / 2)
