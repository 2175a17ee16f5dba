"""`Grid` through the front door, against closed forms and known populations."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro.distributions import constraints
from numpyro.infer import Predictive
from scipy import stats
from scipy.special import logsumexp, softmax

import metabayes_jax as mb
from metabayes_jax.methods.grid.prior import Interpolated
from metabayes_jax.runtime import loop

tasks = mb.Tasks.from_arrays
AXIS = np.linspace(-8, 8, 401)
GAMMA = np.array([0.05, 0.30, 0.10])


def level(y=None):
    numpyro.sample("y", dist.Normal(numpyro.sample("mean", dist.Normal(0.0, 2.0)), 1.0), obs=y)


def line(x, y=None):
    w = numpyro.sample("w", dist.Normal(0.0, 1.0).expand([2]))
    numpyro.sample("y", dist.Normal(w[0] + w[1] * x, 0.5), obs=y)


def shared_slope(x, y=None):
    intercept = numpyro.sample("intercept", dist.Normal(0.0, 1.0))
    noise = numpyro.param("noise", 1.0, constraint=constraints.positive)
    numpyro.sample("y", dist.Normal(intercept + numpyro.param("slope", 0.0) * x, noise), obs=y)


def three(y=None):
    k = numpyro.sample("k", dist.Categorical(jnp.ones(3) / 3))
    numpyro.sample("y", dist.Bernoulli(jnp.asarray(GAMMA)[k]), obs=y)


def counts(y=None):
    numpyro.sample("y", dist.Poisson(numpyro.sample("rate", dist.Gamma(2.0, 0.5))), obs=y)


def capped(y=None):
    numpyro.sample("y", dist.Uniform(0, numpyro.sample("top", dist.LogNormal(0.0, 1.0))), obs=y)


def levels(means, rows=4, seed=0):
    noise = np.random.default_rng(seed).normal(size=(len(means), rows))
    return tasks(y=np.asarray(means)[:, None] + noise)


def weights(prior):
    return np.exp(prior._learned.state.log_weights)


@pytest.fixture(scope="module")
def population():
    return levels(np.random.default_rng(1).normal(1, 1, 60))


@pytest.fixture(scope="module")
def learned(population):
    return mb.fit(level, population, method=mb.Grid())


@pytest.mark.parametrize("axes", [{"w": np.linspace(-6, 6, 101)}, None])
def test_agrees_with_the_conjugate_closed_form(axes):
    x, y, new = np.array([-1.0, 0.3, 1.2]), np.array([-0.2, 0.9, 1.4]), np.array([0.5, 2.0])
    design, rows = np.c_[np.ones(3), x], tasks(x=x[None], y=y[None])
    covariance = np.linalg.inv(np.eye(2) + design.T @ design / 0.25)
    mean, at = covariance @ design.T @ y / 0.25, np.c_[np.ones(2), new]
    predictive = stats.norm(at @ mean, np.sqrt(np.sum(at @ covariance * at, axis=1) + 0.25))
    marginal = stats.multivariate_normal(np.zeros(3), design @ design.T + 0.25 * np.eye(3))

    prior = mb.fit(line, rows, method=mb.Grid(axes), steps=0)
    posterior = prior.adapt(rows)
    assert prior.log_evidence(rows).item() == pytest.approx(marginal.logpdf(y), abs=1e-5)
    np.testing.assert_allclose(posterior.summary()["mean"], mean, atol=1e-6)
    np.testing.assert_allclose(posterior.summary()["sd"] ** 2, np.diag(covariance), atol=1e-6)
    found = posterior.predict(tasks(x=new[None], y=np.ones((1, 2))))
    expected = [
        predictive.mean(),
        predictive.std(),
        *predictive.interval(0.9),
        predictive.logpdf(1),
    ]
    np.testing.assert_allclose(
        found[["mean", "sd", "lower", "upper", "log_prob"]].T, expected, 1e-5
    )


def test_counts_agree_with_the_negative_binomial_on_an_uneven_axis():
    rows = tasks(y=np.array([[3, 7, 4]]))
    prior = mb.fit(counts, rows, method=mb.Grid({"rate": np.geomspace(1e-3, 60, 401)}), steps=0)
    found = prior.adapt(rows).predict(rows).iloc[0]
    exact = stats.nbinom(2 + 14, 3.5 / 4.5)
    expected = [exact.mean(), exact.std(), *exact.interval(0.9), exact.logpmf(3)]
    np.testing.assert_allclose(
        list(found[["mean", "sd", "lower", "upper", "log_prob"]]), expected, 1e-5
    )


def test_posterior_concentrates_on_the_true_point():
    y = (np.random.default_rng(0).random(2000) < GAMMA[2]) * 1
    rows = tasks(y=[y[:20], y[:200], y])
    posterior = mb.fit(three, rows, method=mb.Grid(), steps=0).adapt(rows)
    shares = (posterior.sample(2000)["k"] == 2).mean(axis=0)
    assert shares[0] < shares[1] < shares[2] == 1


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("em", [0.111111, 0.666667, 0.222222]),
        ("mirror", [0.171931, 0.653961, 0.174108]),
        ("printed", [0.546717, 0.133562, 0.319722]),
        ("exact", [0, 1, 0]),
    ],
)
def test_three_points(rule, expected):
    method = mb.Grid(rule=rule, calibrate=False, steps=None if rule == "exact" else 1)
    prior = mb.fit(three, tasks(y=np.ones((1, 1), int)), method=method)
    np.testing.assert_allclose(weights(prior), expected, atol=1e-6)


def test_mirror_averages_likelihoods_over_each_mini_batch():
    y = np.array([[1, 0, 0, 1, 0], [0, 0, 0, 1, 0]])
    method = mb.Grid(rule="mirror", calibrate=False, batch_size=3, step_size=0.3)
    prior = mb.fit(three, tasks(y=y), method=method, steps=30, seed=4)
    expected, sums = np.ones(3) / 3, 0
    for step in range(30):
        picked = (5 * np.random.default_rng((4, step)).random((2, 3))).astype(int)
        batch = np.take_along_axis(y, picked, axis=1)[..., None]
        latest = np.log(np.where(batch, GAMMA, 1 - GAMMA).mean(axis=1))
        sums += latest
        posterior = softmax(np.log(expected) + sums, axis=1)
        centred = latest - np.sum(posterior * latest, axis=1, keepdims=True)
        expected = softmax(np.log(expected) + 0.3 * np.sum(posterior / expected * centred, axis=0))
    np.testing.assert_allclose(weights(prior), expected, rtol=1e-9)


def test_em_never_lowers_the_evidence_and_exact_reaches_its_limit(population):
    em, exact = (
        mb.fit(level, population, method=mb.Grid({"mean": AXIS}, rule=rule, calibrate=False))
        for rule in ("em", "exact")
    )
    assert np.all(np.diff(em.info["objective"]) > 0)
    for prior in (em, exact):
        assert prior.info["objective"][-1] == pytest.approx(prior.log_evidence(population).sum())
    assert 0 < exact.info["log_evidence"] - em.info["log_evidence"] <= em.info["shortfall"]
    assert exact.info["shortfall"] < 1e-6 and np.count_nonzero(weights(exact)) < 12


@pytest.mark.parametrize("rule", ["em", "exact"])
def test_two_peaks_are_recovered(rule):
    random = np.random.default_rng(0)
    means = random.normal(np.where(np.arange(240) < 72, -2, 2), 0.3)
    draws = mb.fit(level, levels(means), method=mb.Grid(rule=rule)).sample(4000)["mean"]
    assert np.mean(draws < 0) == pytest.approx(0.3, abs=0.06)
    assert np.mean(np.abs(draws) < 1) < 0.08
    np.testing.assert_allclose(
        [np.median(draws[s * draws > 0]) for s in (-1, 1)], [-2, 2], atol=0.2
    )


@pytest.mark.parametrize(("scale", "year"), [(1.0, 0), (1e6, 0), (1e-7, 0), (1.0, 2000)])
def test_placement_and_shared_params_in_any_units(scale, year):
    random = np.random.default_rng(0)
    x, intercepts = random.uniform(-5, 5, (60, 6)), random.normal(20, 3, (60, 1))
    y = scale * (intercepts + 2 * x + random.normal(0, 1.5, (60, 6)))
    prior = mb.fit(shared_slope, tasks(x=x + year, y=y), method=mb.Grid())
    within = x - x.mean(axis=1, keepdims=True)
    slope = np.sum(within * y) / np.sum(within**2)
    residuals = y - slope * (x + year)
    assert prior.params["slope"] == pytest.approx(slope, rel=0.01)
    assert prior.params["noise"] == pytest.approx(residuals.var(axis=1, ddof=1).mean() ** 0.5, 0.03)
    assert prior.summary()["sd"][0] == pytest.approx(scale * intercepts.std(), rel=0.15)
    assert np.all(np.diff(prior.info["objective"]) > -1e-9)


def test_placement_finds_a_mean_that_the_noise_could_explain_away():
    def spread(y=None):
        mean, sd = numpyro.sample("mean", dist.Normal()), numpyro.sample("sd", dist.LogNormal())
        numpyro.sample("y", dist.Normal(mean, sd), obs=y)

    random = np.random.default_rng(0)
    y = random.normal(random.normal(1e6, 3e3, (16, 1)), 3e3, (16, 6))
    found = mb.fit(spread, tasks(y=y), method=mb.Grid()).summary()["mean"]
    assert found[0] == pytest.approx(1e6, abs=3e3) and found[1] == pytest.approx(3e3, rel=0.3)


def test_placement_needs_no_derivative_nor_a_possible_start():
    random = np.random.default_rng(0)
    tops = 1e4 * random.lognormal(0, 0.3, (60, 1))
    prior = mb.fit(capped, tasks(y=tops * random.random((60, 4))), method=mb.Grid())
    assert np.median(prior.sample(4000)["top"]) == pytest.approx(np.median(tops), rel=0.1)


def test_discrete_listed_and_placed_latents_together():
    def kinds(x, y=None):
        noisy = numpyro.sample("noisy", dist.Bernoulli(0.5))
        mean = numpyro.sample("mean", dist.Normal(0.0, 5.0))
        slope = numpyro.sample("slope", dist.Uniform(-2.0, 2.0))
        numpyro.sample("y", dist.Normal(mean + slope * x, jnp.where(noisy, 4.0, 1.0)), obs=y)

    random = np.random.default_rng(0)
    x, sd = random.normal(size=(60, 8)), np.where(np.arange(60) < 15, 4, 1)[:, None]
    y = random.normal(random.normal(7, 1, (60, 1)) + random.normal(0.5, 0.4, (60, 1)) * x, sd)
    method = mb.Grid({"slope": np.linspace(-2, 2, 21)}, points=61)
    prior = mb.fit(kinds, tasks(x=x, y=y), method=method)
    summary = prior.summary().set_index("site")
    slope, mean = np.mean([np.polyfit(*task, 1) for task in zip(x, y)], axis=0)
    np.testing.assert_allclose(summary["mean"], [0.25, mean, slope], rtol=0.01, atol=0.05)
    draws = Predictive(prior.numpyro_model(), num_samples=4000)(jax.random.key(0), x=x[0])
    for site, row in summary.iterrows():
        assert np.mean(draws[site]) == pytest.approx(row["mean"], abs=0.06 * row["sd"])
        assert np.std(draws[site]) == pytest.approx(row["sd"], rel=0.1)


def test_interpolated_density_integrates_to_one_and_matches_its_draws():
    fn = Interpolated(jnp.log(np.random.default_rng(0).dirichlet(np.ones(12)).reshape(3, 4)))
    centres = np.stack(np.meshgrid(np.arange(0.01, 2, 0.02), np.arange(0.01, 3, 0.02)), axis=-1)
    mass = np.exp(jax.jit(fn.log_prob)(centres)) * 0.02**2
    draws = jax.jit(fn.sample, static_argnums=1)(jax.random.key(0), (40_000,))
    assert mass.sum() == pytest.approx(1, abs=1e-4)
    np.testing.assert_allclose(np.tensordot(mass, centres**2), np.mean(draws**2, axis=0), 0.02)


def test_calibration_widens_a_prior_from_few_tasks_and_fades(population, learned):
    def widening(data, prior):
        plain = mb.fit(level, data, method=mb.Grid(calibrate=False))
        return prior.summary()["sd"][0] / plain.summary()["sd"][0]

    two = levels([0.5, 2.0])
    assert widening(two, mb.fit(level, two, method=mb.Grid())) > 2
    assert 1 < widening(population, learned) < 1.15


@pytest.mark.parametrize(("rule", "steps"), [("mirror", None), ("mirror", 10), ("em", None)])
def test_the_calibrated_prior_does_not_depend_on_how_far_the_axis_reaches(rule, steps):
    """`mirror` leaves part of its start in place, which says nothing about the tasks."""
    rows = levels([-0.5, 0.5], rows=16)
    prior = mb.fit(level, rows, method=mb.Grid({"mean": 5 * AXIS}, rule=rule), steps=steps)
    # Two tasks: the spread gains as much again, and 0.71 of a task's own variance; a third of the
    # weight then has three times the SD.
    means = rows.columns["y"].reshape(2, 16).mean(axis=1)
    sd = np.sqrt((2 * means.var() + 0.71 / 16) * (2 / 3 + 9 / 3))
    assert prior.summary()["mean"][0] == pytest.approx(means.mean(), abs=0.2)
    assert prior.summary()["sd"][0] == pytest.approx(sd, rel=0.3)


def test_an_unusual_task_overrules_the_prior_and_is_reported(learned):
    rows = levels([1.0, 12.0])
    with pytest.warns(mb.MetaBayesWarning, match="task 1, the rows conflict"):
        posterior = learned.adapt(rows)
    assert posterior.summary()["mean"][1] == pytest.approx(rows.columns["y"][4:].mean(), abs=0.4)


def test_a_log_link_keeps_a_sane_mean():
    def logged(y=None):
        rate = jnp.exp(numpyro.sample("log_rate", dist.Normal(0.0, 3.0)))
        numpyro.sample("y", dist.Poisson(rate), obs=y)

    random = np.random.default_rng(0)
    y = random.poisson(random.lognormal(1, 1.5, (20, 1)), (20, 4))
    draws = mb.fit(logged, tasks(y=y), method=mb.Grid())._learned.state
    mean = np.exp(logsumexp(draws.log_weights + draws.points["log_rate"]))
    assert y.mean() / 2 < mean < 2 * y.mean()


def test_task_order_and_ids_do_not_matter(population, learned):
    frame = pd.DataFrame({"y": population.columns["y"], "id": np.arange(60).repeat(4) * 37 % 61})
    shuffled = mb.fit(level, frame.sample(frac=1, random_state=0), task="id", method=mb.Grid())
    np.testing.assert_allclose(weights(shuffled), weights(learned), rtol=1e-6)


def test_float32_agrees(population, learned):
    single = mb.fit(level, population, method=mb.Grid(precision="float32"))
    np.testing.assert_allclose(*(p.log_evidence(population) for p in (single, learned)), atol=0.02)


def test_axes_survive_saving(population, tmp_path):
    prior = mb.fit(level, population, method=mb.Grid({"mean": AXIS}))
    prior.save(tmp_path / "prior")
    loaded = mb.load(tmp_path / "prior", model=level)
    assert loaded.method == prior.method != mb.Grid({"mean": AXIS + 1})
    pd.testing.assert_series_equal(loaded.log_evidence(population), prior.log_evidence(population))


@pytest.mark.parametrize("rule", ["em", "exact", "mirror"])
def test_a_resumed_fit_repeats_an_unbroken_one(rule, population, tmp_path, monkeypatch):
    method, path, save = mb.Grid({"mean": AXIS}, rule=rule), tmp_path / "checkpoint", loop._save

    def save_and_stop(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop, "CHECKPOINT_SECONDS", 0.0)
        patch.setattr(loop, "_save", save_and_stop)
        mb.fit(level, population, method=method, checkpoint=path)
    assert path.exists()
    resumed = mb.fit(level, population, method=method, checkpoint=path)
    np.testing.assert_array_equal(
        weights(resumed), weights(mb.fit(level, population, method=method))
    )


@pytest.mark.parametrize(
    ("axis", "wording"), [(AXIS / 16, "lies on the edge"), (AXIS * 80, "too coarse")]
)
def test_an_unsuitable_grid_warns_in_fit_and_adapt(axis, wording, population):
    with pytest.warns(mb.MetaBayesWarning, match=wording):
        prior = mb.fit(level, population, method=mb.Grid({"mean": axis}))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        prior.adapt(population)
    assert any(wording in str(warning.message) for warning in caught)


def test_a_bound_of_the_latent_is_no_edge():
    rows = tasks(y=np.zeros((20, 4), int))
    with pytest.warns(mb.MetaBayesWarning, match="0 in every row"):
        prior = mb.fit(counts, rows, method=mb.Grid({"rate": np.linspace(0, 1, 401)}))
    assert prior.adapt(rows).summary()["upper"].max() < 0.2


def test_an_impossible_task_is_named():
    rows = tasks(y=np.array([[0.5, 1.0], [0.2, 9.0]]), ids=["fine", "tall"])
    method = mb.Grid({"top": np.linspace(0.01, 3, 401)})
    with pytest.raises(mb.DataError, match=r"'tall'.*impossible at every point"):
        mb.fit(capped, rows, method=method)
    with pytest.raises(mb.DataError, match=r"'tall' are impossible"):
        mb.fit(capped, rows, method=method, steps=0).adapt(rows)


@pytest.mark.parametrize(
    ("options", "wording"),
    [
        ({"rule": "miror"}, "Did you mean 'mirror'"),
        ({"batch_size": 0}, "batch_size"),
        ({"rule": "mirror", "batch_size": 10**9, "axes": {"w": [0, 1]}}, "Lower batch_size"),
        ({"step_size": -1.0}, "step_size"),
        ({"tolerance": np.nan}, "tolerance"),
        ({"points": 2}, "points"),
        ({"axes": [AXIS]}, "dict"),
        ({"axes": {"w": []}}, r"axes\['w'\]"),
        ({"axes": {"w": 3.0}}, r"axes\['w'\]"),
        ({"axes": {"w": [0, np.inf]}}, "finite"),
        ({"axes": {"w": ["a", "b"]}}, "numbers"),
        ({"axes": {"w": range(10**12)}}, "limit is 4,194,304"),
        ({"axes": {"w": [[0, 1], range(10**12)]}}, "limit is 4,194,304"),
        ({"axes": {"W": AXIS}}, "Did you mean 'w'"),
        ({"axes": {"w": [AXIS] * 3}}, "2 components"),
        ({"axes": {"w": np.arange(10**5)}}, "10,000,000,000 points; the limit"),
        ({"points": 2000}, "entries; the limit"),
    ],
)
def test_bad_options_are_named(options, wording):
    rows = tasks(x=np.ones((3000, 2)), y=np.ones((3000, 2)))
    with pytest.raises(mb.ModelError, match=wording):
        mb.fit(line, rows, method=mb.Grid(**options))


def test_unsuitable_models_are_refused():
    def many(y=None):
        total = numpyro.sample("w", dist.Normal().expand([9])).sum()
        numpyro.sample("y", dist.Normal(total), obs=y)

    def none(y=None):
        numpyro.sample("y", dist.Normal(numpyro.param("mean", 0.0)), obs=y)

    def shares(y=None):
        numpyro.sample(
            "y", dist.Categorical(numpyro.sample("p", dist.Dirichlet(jnp.ones(3)))), obs=y
        )

    for model, axes, wording in [
        (many, None, "at most 4 continuous"),
        (none, None, "needs a latent"),
        (shares, {"p": AXIS}, "tied"),
        (three, {"k": [1, 5]}, "cannot take: 5"),
        (counts, {"rate": AXIS}, "'rate' values outside the support"),
        (counts, {"rate": AXIS - 9}, "No point"),
        (mb.Regression("y"), {"intercept": AXIS}, "scales its columns"),
    ]:
        with pytest.raises(mb.ModelError, match=wording):
            mb.fit(model, tasks(y=np.array([[0, 1], [1, 1]])), method=mb.Grid(axes))
