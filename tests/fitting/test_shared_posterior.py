"""What all tasks share: draws, intervals and chances, against quadrature and closed forms."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import stats

import metabayes_jax as mb

ARMS = pd.DataFrame({"task": 0, "dose": [0.0, 1.0], "age": 60.0})
MODEL = mb.Regression("y", shared=["dose", "age"], se="se")


def trial(tasks, seed=0):
    random, task = np.random.default_rng(seed), np.repeat(np.arange(tasks), 4)
    age, dose = random.normal(60, 8, tasks)[task], np.tile([0.0, 1.0], 2 * tasks)
    y = (
        random.normal(size=tasks)[task]
        + 0.1 * age
        + random.normal(size=len(task))
        + tasks**-0.5 * dose
    )
    return pd.DataFrame({"task": task, "dose": dose, "age": age, "se": 1.0, "y": y})


@pytest.fixture(scope="module")
def prior():
    return mb.fit(MODEL, trial(30))


@pytest.mark.parametrize(
    ("tasks", "method"),
    [
        (30, None),
        pytest.param(30, mb.Laplace(), marks=pytest.mark.slow),
        pytest.param(400, None, marks=pytest.mark.slow),
        pytest.param(2500, None, marks=pytest.mark.slow),
    ],
)
def test_draws_intervals_and_chances_of_a_slope_are_the_closed_form(tasks, method):
    """The design is balanced, so the dose's posterior is normal whatever the tasks' spread."""
    rows = trial(tasks)
    exact = stats.norm(rows.groupby("dose").y.mean().diff()[1.0], tasks**-0.5)
    prior, bounds = mb.fit(MODEL, rows, method=method), exact.interval(0.9)
    found, close = prior.summary().set_index("site").loc["dose"], 0.13 * exact.std()
    assert [found.lower, found.upper] == pytest.approx(bounds, abs=close)
    assert [found.mean_lower, found.mean_upper] == [found.lower, found.upper]
    # A row at the mean dose says nothing of its slope.
    for fitted in (prior, prior.adapt(rows[:1].assign(dose=0.5))):
        draws = fitted.sample(4000)["dose"]
        assert len(np.unique(draws)) > 3500
        assert np.quantile(draws, [0.05, 0.95]) == pytest.approx(bounds, abs=close)
        assert fitted.compare(ARMS).p_best[1] == pytest.approx(exact.sf(0), abs=0.025)


def test_a_draw_s_intercept_goes_with_its_slopes(prior):
    """Many rows fix a task's level, however uncertain the slope of its age is."""
    rows = pd.DataFrame({"task": [0, 1], "dose": 0.0, "age": [90.0, 30.0], "se": 0.02, "y": [9, 3]})
    draws = prior.adapt(rows).sample(2000)
    levels = draws["intercept"] + draws["age"] * rows.age.to_numpy()
    np.testing.assert_allclose(levels.std(axis=0), 0.02, rtol=0.1)
    assert np.mean(draws["age"][:, 0] == draws["age"][:, 1]) > 0.5  # each has its own weights


def test_the_spread_between_tasks_is_the_same_at_any_origin_and_has_an_interval(prior):
    rows = trial(30)
    raw, centred = (
        p.summary().iloc[0] for p in (prior, mb.fit(MODEL, rows.eval("age = age - 60")))
    )
    spread = ["sd", "sd_lower", "sd_upper"]
    assert raw[spread].tolist() == pytest.approx(centred[spread].tolist(), rel=0.02)
    assert raw.mean_upper - raw.mean_lower > 5 * (centred.mean_upper - centred.mean_lower)
    means = rows.groupby("task").mean()
    squares = np.polyfit(means.age, means.y, 1, full=True)[1]
    classical = np.sqrt(squares / stats.chi2(28).ppf([0.95, 0.05]) - 1 / 4)
    assert [raw.sd_lower, raw.sd_upper] == pytest.approx(classical, rel=0.08)


@pytest.mark.parametrize("calibrate", [pytest.param(True, marks=pytest.mark.slow), False])
def test_the_interval_of_a_bounded_site_is_within_its_support(calibrate):
    def model(x, y=None):
        slope = numpyro.sample("slope", dist.Uniform(-1.0, 1.0))
        numpyro.sample("y", dist.Normal(numpyro.sample("a", dist.Normal()) + slope * x), obs=y)

    x, noise = np.random.default_rng(0).normal(size=(2, 6, 3))
    tasks, method = mb.Tasks.from_arrays(x=x, y=1.2 * x + noise), mb.Conjugate(calibrate=calibrate)
    slope = mb.fit(model, tasks, shared="slope", method=method).summary().iloc[1]
    assert -1 < slope.mean_lower < slope["mean"] < slope.mean_upper < 1
