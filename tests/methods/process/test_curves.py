"""`Curves`: right against dense algebra and simulations, and indifferent to how a table is kept."""

import warnings
from unittest import mock

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import signal, special, stats

import metabayes_jax as mb
from metabayes_jax.api.prior import learned_of
from metabayes_jax.data.table import Table
from metabayes_jax.methods.process import components
from metabayes_jax.methods.process.objective import Objective
from metabayes_jax.methods.process.process import Process
from metabayes_jax.methods.process.starting_point import starting_point
from metabayes_jax.model.program import terms_of
from metabayes_jax.model.terms import Roles
from metabayes_jax.tabular.panel import Panel

ROLES = {"task": "task", "time": "t", "attributes": ["kind"]}
SHOWN = ["mean", "median", "sd", "lower", "upper"]


@pytest.fixture(scope="module")
def prior(curves):
    return mb.fit(mb.Curves("y"), curves(70), **ROLES)


def cut(frame, at=6):
    return frame[frame["t"] < at], frame[frame["t"] >= at]


def test_forecasts_are_calibrated_at_every_horizon(prior, curves):
    given, later = cut(curves(1500, seed=1))
    with pytest.warns(mb.MetaBayesWarning, match="conflict with the prior"):
        posterior = prior.adapt(pd.concat([given, given[:6].assign(task=-1, y=60.0)]))
    assert -1 in posterior.conflicts
    assert len(posterior.conflicts) < 6
    found = posterior.predict(later)
    by_horizon = later["t"].astype(int)
    covered = later["y"].between(found["lower"], found["upper"]).groupby(by_horizon).mean()
    assert covered.between(0.86, 0.94).all(), covered
    # The simulation's own forecast has about this SD, one step ahead and six.
    sd = found["sd"].groupby(by_horizon).mean()
    assert sd.is_monotonic_increasing
    assert sd.iloc[[0, -1]].tolist() == pytest.approx(np.sqrt([0.232, 1.032]), rel=0.15)


@pytest.mark.parametrize(("times", "plus"), [(10, 0), (1000, 0), (1, 300), (0.1, 0)])
def test_a_task_in_conflict_gets_intervals_that_follow_its_rows(prior, curves, times, plus):
    given, later = cut(curves(60, seed=1).eval(f"y = {times} * y + {plus}"), 8)
    with pytest.warns(mb.MetaBayesWarning, match="conflict with the prior"):
        posterior = prior.adapt(given)
    found = posterior.predict(later)
    assert later["y"].between(found["lower"], found["upper"]).mean() > 0.78
    assert (found["upper"] - found["lower"]).median() < 10 * max(times, 1) * curves()["y"].std()
    assert posterior.diagnostics()["converged"].all()


def test_a_prediction_equals_that_of_a_dense_gaussian_process(prior, curves):
    """The rows asked for lie before, between and after those given."""
    frame, learned = curves(1, seed=2), learned_of(prior)
    seen, state = np.isin(np.arange(12), [2, 3, 7]), learned.state
    with learned.computing():
        columns = jax.tree.map(jax.numpy.asarray, learned.tasks(frame).rows.columns)
        parts, weights = jax.tree.map(lambda x: x[0], (state.components, state.weights))
        process = Process(terms_of(learned.program), parts)
        x, noise = process.inputs(columns), np.asarray(process.white_noise(columns))
        z, log_jacobian = map(np.asarray, process.transformed(columns))
        shared, own = map(np.asarray, (process.shared_design(x), process.own_design(x)))
        loading = np.asarray(process.state_space(x, noise).loading)
    scale, coupling = process.get(components.Scale), process.get(components.ScaleCoupling)
    lag = np.abs(np.subtract.outer(*[np.asarray(columns["time"])] * 2))
    x = 3**0.5 * lag / np.exp(process.get(components.SmoothDrift).log_range)
    decay = np.exp(-lag / np.exp(process.get(components.Drift).log_range))
    serial = np.outer(loading[:, 0], loading[:, 0]) * decay
    serial += np.outer(loading[:, 1], loading[:, 1]) * (1 + x) * np.exp(-x) + np.diag(noise)
    design, residuals = np.hstack([own, shared @ weights.root]), z - shared @ weights.mean
    shift = own[:, :2] @ coupling.loadings / np.exp(scale.log_sd)

    def log_evidence(rows):
        terms = []
        for log_scale in np.exp(scale.log_sd) * (grid := np.linspace(-6, 6, 121)):
            for width, weight in ((1, 1 - state.tail), (5, state.tail)):
                covariance = width**2 * np.exp(2 * coupling.power * log_scale) * design @ design.T
                covariance = (covariance + np.exp(2 * log_scale) * serial)[rows][:, rows]
                gaps = residuals - shift * log_scale
                density = stats.multivariate_normal.logpdf(gaps[rows], cov=covariance)
                error = process.get(components.Rounding).size * (-1) ** np.arange(rows.sum())
                density -= error @ np.linalg.solve(covariance, error) / 2
                terms.append(np.log(weight) + density)
        total = special.logsumexp(terms + stats.norm.logpdf(grid).repeat(2)) + np.log(0.1)
        return total + (log_jacobian[rows] - np.log(learned.schema.units.scale)).sum()

    assert prior.log_evidence(frame[seen]).item() == pytest.approx(log_evidence(seen), abs=2e-3)
    expected = [log_evidence(seen | (np.arange(12) == i)) - log_evidence(seen) for i in (0, 5, 11)]
    constant = prior.with_method(mb.GaussianProcess(calibrate=False))  # in its scale
    found = constant.adapt(frame[seen]).predict(frame.iloc[[0, 5, 11]])["log_prob"]
    np.testing.assert_allclose(found, expected, atol=5e-3)
    reverting = prior.adapt(frame[seen]).predict(frame.iloc[[0, 5, 11]])["log_prob"]
    assert np.isclose(reverting, found).tolist() == [True, True, False]


@pytest.mark.slow
def test_row_order_dates_and_units_change_nothing(prior, curves):
    def other(frame):
        dates = pd.Timestamp("2020-01-01") + pd.to_timedelta(7 * frame["t"], "D")
        return frame.assign(t=dates, y=1e3 * frame["y"]).sample(frac=1, random_state=0)

    given, later = cut(curves(5, seed=1))
    expected = prior.adapt(given).predict(later)
    model = mb.Curves("y", season=None)  # dates would get a weekly one
    found = mb.fit(model, other(curves(70)), **ROLES).adapt(other(given))
    found = found.predict(other(later)).sort_index()
    np.testing.assert_allclose(found[SHOWN] / 1e3, expected[SHOWN], rtol=1e-4)
    np.testing.assert_allclose(found["log_prob"] + np.log(1e3), expected["log_prob"], atol=1e-3)


def test_a_forecast_depends_on_no_other_row_that_is_asked_for(prior, curves):
    given, later = cut(curves(5, seed=1))
    posterior, last = prior.adapt(given), later.groupby("task").tail(1)
    altered = later.assign(y=later["y"].where(later.index.isin(last.index), 100.0))
    pd.testing.assert_frame_equal(
        posterior.predict(altered).loc[last.index], posterior.predict(last)
    )


def test_a_task_with_no_rows_is_predicted_from_its_attributes(prior):
    found = prior.predict(pd.DataFrame({"t": 3.0, "kind": ["a", "c", "unseen"]}))
    assert found["mean"].tolist() == pytest.approx(23 + np.array([0, 4, 2]), abs=0.6)
    assert found["sd"].iloc[2] > 1.25 * found["sd"].iloc[:2].max()


def test_curves_refuse_a_numpyro_model(prior):
    with pytest.raises(mb.ModelError, match="Curves has no NumPyro model"):
        prior.numpyro_model()


def test_updates_files_and_held_attributes_agree(prior, curves, tmp_path):
    given, later = cut(curves(5, seed=1))
    (first, second), expected = cut(given, 3), prior.adapt(given).predict(later)
    prior.adapt(second).update(first.drop(columns="kind")).save(tmp_path / "file")
    loaded = mb.load(tmp_path / "file")
    assert (loaded.prior.time, loaded.prior.attributes) == ("t", ["kind"])
    pd.testing.assert_frame_equal(loaded.predict(later.drop(columns="kind")), expected)


@pytest.mark.slow
def test_draws_are_joint_in_time(prior, curves):
    given, later = cut(curves(1, seed=1))
    posterior = prior.adapt(given)
    draws, found = posterior.sample_predictive(later, 4000), posterior.predict(later)
    np.testing.assert_allclose(draws.mean(axis=0), found["mean"], atol=0.07)
    np.testing.assert_allclose(draws.std(axis=0), found["sd"], rtol=0.06)
    assert np.corrcoef(draws.T)[-1, -2] == pytest.approx(0.87, abs=0.07)


@pytest.mark.slow
def test_a_skewed_target_gets_a_log_transform_and_finite_moments(curves):
    frame = curves(70).assign(y=lambda rows: np.exp(rows["y"] / 2))
    prior = mb.fit(mb.Curves("y"), frame, **ROLES)
    assert prior.params["box_cox_power"] == pytest.approx(0, abs=0.05)
    with pytest.warns(mb.MetaBayesWarning, match="far outside its training range"):
        found = prior.adapt(frame[:3]).predict(frame[:2].assign(t=[13.0, 100.0]))
    assert found["lower"].iloc[0] > 0
    assert (found[["mean", "sd"]] < 100 * frame["y"].max()).all(axis=None)


@pytest.mark.slow
def test_a_skewed_input_enters_as_its_logarithm():
    random, task = np.random.default_rng(0), np.arange(384) // 8
    size = random.lognormal(0, 1.5, 384)
    frame = pd.DataFrame({"task": task, "size": size, "y": random.normal(np.log(size), 0.2)})
    prior = mb.fit(mb.Curves("y", "size"), frame)
    assert prior.summary().set_index("site").loc["log(size)", "mean"] == pytest.approx(1, abs=0.05)
    found = prior.predict(pd.DataFrame({"size": [0.1, 100.0, 0.0]}))["mean"]
    assert found[:2].tolist() == pytest.approx(np.log([0.1, 100]), abs=0.15)
    assert found[2] == pytest.approx(np.log(size.min() / 2) - 1, abs=0.5)


@pytest.mark.filterwarnings("ignore:For task")
@pytest.mark.slow
def test_a_power_above_one_leaves_the_mean_sensible(curves):
    frame = curves(70).assign(y=lambda rows: np.cbrt(rows["y"] - rows["y"].min() + 1e-9))
    prior = mb.fit(mb.Curves("y"), frame, **ROLES)
    assert prior.params["box_cox_power"] > 2
    found = prior.predict(frame)
    assert (found["mean"] - found["median"]).abs().max() < frame["y"].std()


@pytest.mark.filterwarnings("ignore:For ")
@pytest.mark.parametrize(
    "fault",
    [
        "flat task",
        "repeated rows",
        "constant",
    ],
)
@pytest.mark.slow
def test_rows_without_noise_take_no_variance_to_zero(curves, fault):
    frame = curves(70)
    if fault == "flat task":
        frame.loc[frame["task"] < 3, "y"] = 20.0
    frame = {"repeated rows": pd.concat([frame[:432]] * 2), "constant": frame.assign(y=5.0)}.get(
        fault, frame
    )
    given, later = cut(curves(30, seed=1).assign(**{"y": 5.0} if fault == "constant" else {}))
    found = mb.fit(mb.Curves("y"), frame, **ROLES).adapt(given).predict(later)
    assert np.sqrt(np.mean((found["mean"] - later["y"]) ** 2)) < 1
    assert found["sd"].max() < 3
    assert later["y"].between(found["lower"], found["upper"]).mean() > 0.8


@pytest.mark.slow
@pytest.mark.parametrize("n", [60, 120])
def test_forecasts_past_all_training_times_allow_for_shared_shocks(n):
    task, t = np.divmod(np.arange(16 * n), n)
    month, covered = pd.period_range("2020-01", periods=n, freq="M")[t], []
    for random in map(np.random.default_rng, range(4)):
        shocks = signal.lfilter([1], [1, -0.5], random.normal(size=n))
        y = random.normal(random.normal(size=16)[task] + shocks[t] + 2 * (t % 12 < 3), 0.2)
        given, later = cut(pd.DataFrame({"task": task, "t": t, "month": month, "y": y}), n - 12)
        prior = mb.fit(mb.Curves("y", season=365.25), given, time="month")
        with warnings.catch_warnings(action="ignore"):
            found = prior.adapt(given).predict(later)
        assert np.sqrt(np.mean((found["mean"] - later["y"]) ** 2)) < 2.2
        covered.append(later["y"].between(found["lower"], found["upper"]).mean())
    assert np.mean(covered) > 0.8


def test_tables_with_different_numbers_of_shared_times_are_one_program():
    def terms(n):
        task, t = np.divmod(np.arange(4 * n), n)
        table = Table.of(pd.DataFrame({"task": task, "t": t, "y": np.sin(t + task)}), "task")
        return Panel.with_roles(mb.Curves("y"), table, Roles("t")).terms

    assert terms(70) == terms(120) != terms(60)


@pytest.mark.slow
def test_the_first_step_of_a_fit_is_short(curves):
    """One as long as the gradient reaches values at which nothing can be computed."""
    tried, call = [], Objective.__call__

    def recording(objective, theta):
        tried.append(theta)
        return call(objective, theta)

    def started(*given):
        theta = starting_point(*given)
        tried.clear()
        return theta

    with (
        mock.patch.object(Objective, "__call__", recording),
        mock.patch("metabayes_jax.methods.process.maximum.starting_point", started),
    ):
        mb.fit(mb.Curves("y"), curves(70), **ROLES)
    assert 0 < np.abs(tried[1] - tried[0]).max() < 1


@pytest.mark.slow
@pytest.mark.ci
def test_a_season_is_carried_forward_and_a_feature_is_nonlinear():
    random, (task, t) = np.random.default_rng(0), np.divmod(np.arange(80 * 32), 32)
    x, week = random.uniform(-2, 2, len(t)), np.array([0, 0, 1, 0, -1, 3, 4])
    truth = random.normal(size=80)[task] + week[t % 7] + x**2
    frame = pd.DataFrame({"task": task, "t": t, "x": x, "y": random.normal(truth, 0.3)})
    given, later = cut(frame, 24)
    prior = mb.fit(mb.Curves("y", "x", season=7), given, task="task", time="t")
    found = prior.adapt(given).predict(later)
    assert np.std(found["mean"] - truth[later.index]) < 0.15
    assert 0.86 < later["y"].between(found["lower"], found["upper"]).mean() < 0.95


@pytest.mark.filterwarnings("ignore:For task")
@pytest.mark.parametrize(
    "family",
    [
        pytest.param("poisson", marks=pytest.mark.slow),
        pytest.param("bernoulli", marks=pytest.mark.slow),
        pytest.param("student_t", marks=pytest.mark.slow),
        pytest.param("negative_binomial", marks=pytest.mark.slow),
    ],
)
def test_other_families_come_near_the_true_distribution(family):
    random, (task, t) = np.random.default_rng(0), np.divmod(np.arange(256 * 16), 16)
    predictor = 0.5 + np.sin(t / 2.5) + 0.7 * random.normal(size=256)[task]
    truth = {
        "student_t": stats.t(3, predictor, 0.3),
        "poisson": stats.poisson(np.exp(predictor)),
        "negative_binomial": stats.nbinom(3, 3 / (3 + np.exp(predictor))),
        "bernoulli": stats.bernoulli(special.expit(predictor)),
    }[family]
    frame = pd.DataFrame({"task": task, "t": t, "y": truth.rvs(len(t), random)})
    prior = mb.fit(mb.Curves("y", family=family), frame[task < 128], task="task", time="t")
    given, later = cut(frame[task >= 128], 12)
    found = prior.adapt(given).predict(later, level=None)
    best = (truth.logpdf if family == "student_t" else truth.logpmf)(frame["y"])[later.index]
    # A task's level is known from twelve rows only, which costs about 1/24 of a nat.
    assert -0.085 < (found["log_prob"] - best).mean() < 0


@pytest.mark.parametrize(
    ("column", "value", "model", "message"),
    [
        ("t", np.nan, mb.Curves("y"), r"time 't' is missing in row 13 \(task 1\)"),
        ("t", "soon", mb.Curves("y"), r"time 't' must hold .* row 13 \(task 1\) has 'soon'"),
        ("kind", "z", mb.Regression("y"), r"'kind' varies .* row 13 \(task 1\)"),
        ("y", 0.0, mb.Curves("y", transform="log"), r"'y' is 0.0 in row 13 \(task 1\).*'log'"),
    ],
)
@pytest.mark.parametrize("call", [mb.fit, mb.evaluate])
def test_bad_input_names_its_column_and_task(curves, call, column, value, model, message):
    frame = curves()
    frame[column] = frame[column].astype(object if value == "soon" else frame[column].dtype)
    frame.loc[13, column] = value
    with pytest.raises(mb.DataError, match=message):
        call(model, frame, **ROLES)


@pytest.mark.slow
def test_a_feature_has_one_effect_within_tasks_and_another_between_them():
    def table(seed):
        random, task = np.random.default_rng(seed), np.repeat(np.arange(60), 8)
        usual, change = random.normal(0, 3, 60)[task], random.normal(0, 1, 480)
        y = 2 * usual - change + random.normal(0, 0.3, 60)[task] + random.normal(0, 0.3, 480)
        return pd.DataFrame({"task": task, "x": usual + change, "y": y})

    prior, new = mb.fit(mb.Curves("y", ["x"]), table(0)), table(1)
    means = prior.summary().set_index("site")["mean"]
    between = np.polyfit(*table(0).groupby("task").mean().T.to_numpy(), 1)[0]
    assert [means["x"], means["x"] + means["mean(x)"]] == pytest.approx([-1, between], abs=0.1)
    # With no rows, the best prediction is the regression over all tasks together.
    found = prior.predict(new)
    assert new["y"].between(found["lower"], found["upper"]).mean() == pytest.approx(0.9, abs=0.05)
    slope = np.polyfit(new["x"], found["mean"], 1)[0]
    assert slope == pytest.approx(np.polyfit(table(0)["x"], table(0)["y"], 1)[0], abs=0.1)
