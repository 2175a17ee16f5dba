"""`Curves` on series that all end today: seasons, zeros, shocks, and shocks to all tasks."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import metabayes_jax as mb

pytestmark = [pytest.mark.slow, pytest.mark.ci]
MONTHS = pd.date_range("2015-01-01", periods=72, freq="MS")
SHAPE = np.array([-8, -10, 0, 2, 5, 3, -4, -6, 4, 6, 12, 30]) / 100


def frame(y):
    """From an array by task and month."""
    task, month = np.indices(y.shape).reshape(2, -1)
    return pd.DataFrame({"task": task, "t": MONTHS[month], "y": y.ravel()})


def fitted(y):
    past = frame(y[:, :60])
    return mb.fit(mb.Curves("y"), past, task="task", time="t").adapt(past)


def by_task(values):
    return np.reshape(values, (-1, 12))


@pytest.fixture(scope="module")
def shocked():
    """Task 0 has a one-off shock in its last year, and tasks 1 and 2 have level shifts."""
    random = np.random.default_rng(0)
    truth = np.geomspace(20, 2000, 16)[:, None] * (1 + np.tile(SHAPE, 6))
    truth[1, 54:] *= 1.6
    truth[2, 30:] *= 0.5
    y = truth * random.lognormal(0, 0.03, truth.shape)
    y[[0, 3, 4, 5, 6], [52, 10, 20, 33, 41]] *= 1.7
    return truth[:, 60:], y, fitted(y)


def test_a_season_scales_with_the_level_a_shift_lasts_and_a_shock_does_not(shocked):
    truth, _, posterior = shocked
    ahead = posterior.forecast(12)
    np.testing.assert_allclose(by_task(ahead["median"]), truth, rtol=0.06)
    widths = by_task(np.log(ahead["upper"] / ahead["lower"]))
    assert widths.max() < 2 * 2 * 1.645 * 0.03


def test_an_update_a_saved_file_and_another_day_of_the_month_change_nothing(shocked, tmp_path):
    _, y, posterior = shocked
    expected, past = posterior.forecast(12), frame(y[:, :60])
    posterior.prior.save(tmp_path / "prior")
    ends = past.assign(t=past["t"] + pd.offsets.MonthEnd())
    again = mb.load(tmp_path / "prior").adapt(ends[past["t"] < MONTHS[56]])
    found = again.update(ends[past["t"] >= MONTHS[56]]).forecast(12)
    assert found["t"].dt.is_month_end.all()
    np.testing.assert_allclose(found[["median", "upper"]], expected[["median", "upper"]], rtol=1e-6)


def test_joint_draws_have_the_distribution_of_each_row(shocked):
    ahead = shocked[2].forecast(12)
    draws = shocked[2].sample_predictive(ahead, 2000)
    inside = (ahead["lower"].to_numpy() <= draws) & (draws <= ahead["upper"].to_numpy())
    assert inside.mean() == pytest.approx(0.9, abs=0.02)


def test_intermittent_demand_has_a_mass_at_zero():
    """A normal variable that is censored at zero, so the chance of any demand is known."""
    random = np.random.default_rng(0)
    levels = np.linspace(-1.2, 1.5, 16)[:, None]
    posterior = fitted(np.maximum(10 * (levels + random.normal(size=(16, 72))), 0))
    ahead = posterior.forecast(12, above=0)
    errors = by_task(ahead["p_above"]).mean(axis=1) - stats.norm.cdf(levels[:, 0])
    assert np.abs(errors).mean() < 0.06
    means = 10 * (levels * stats.norm.cdf(levels) + stats.norm.pdf(levels))
    assert ahead["mean"].mean() == pytest.approx(means.mean(), rel=0.1)
    assert ahead["lower"].min() == 0 and (by_task(ahead["median"])[0] == 0).all()
    never = posterior.prior.adapt(frame(np.zeros((1, 60)))).forecast(1, above=0)
    assert 0.002 < never["p_above"].item() < 0.05  # Laplace's rule of succession gives 0.014


def test_a_total_allows_for_shocks_to_all_tasks():
    random = np.random.default_rng(0)
    y = random.normal(100, 10, (16, 1)) + random.normal(0, 5, 72) + random.normal(0, 2, (16, 72))
    posterior = fitted(y)
    found = posterior.total(posterior.forecast(12), by="t")
    assert found["sd"].mean() == pytest.approx(np.hypot(16 * 5, 4 * 2), rel=0.25)


def test_a_season_may_drift():
    random = np.random.default_rng(0)
    waves = random.normal(0, 0.6, (2, 16, 72)).cumsum(axis=2)
    angles = 2 * np.pi * np.arange(72) / 12
    y = (
        100
        + waves[0] * np.cos(angles)
        + waves[1] * np.sin(angles)
        + random.normal(0, 0.5, (16, 72))
    )
    errors = by_task(fitted(y).forecast(12)["median"]) - y[:, 60:]
    known = 100 + waves[0, :, 59:60] * np.cos(angles) + waves[1, :, 59:60] * np.sin(angles)
    assert errors.std() < 1.4 * (known - y)[:, 60:].std()
    assert errors.std() < 0.75 * (y[:, :60].reshape(16, 5, 12).mean(axis=1) - y[:, 60:]).std()


def test_each_series_gets_the_forecast_that_suits_its_own_variances():
    """Half are random walks and half are white noise. One model for both would serve neither."""
    noise = np.random.default_rng(0).normal(size=(16, 72))
    y = 100 + np.vstack([noise[:8].cumsum(axis=1), noise[8:]])
    past = frame(y[:, :60])
    prior = mb.fit(mb.Curves("y", season=None), past, task="task", time="t")
    ahead = prior.adapt(past).forecast(12)
    growth = by_task(ahead["sd"])[:, -1] / by_task(ahead["sd"])[:, 0]
    assert growth[:8].mean() > 2.2 and growth[8:].mean() < 1.3

    # The summary is of both kinds together: one has a noise of 1, and the other has none.
    noise = prior.summary().set_index("site").loc["noise"]
    assert noise[["mean", "sd"]].tolist() == pytest.approx([0.6, 0.45], abs=0.2)
