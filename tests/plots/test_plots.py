import io

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import metabayes_jax as mb
import models

ODD = r"_$\nope{$"  # a legend hides a leading underscore, and mathtext fails on the rest


@pytest.fixture(scope="module")
def data():
    random = np.random.default_rng(0)
    task, x = np.repeat(np.arange(10), 8), np.tile(np.arange(8.0), 10)
    y = random.normal(size=10)[task] + 0.5 * x + 0.3 * random.normal(size=80)
    return pd.DataFrame({"shop": [f"{ODD}{t}" for t in task], ODD: x, "y": y})


@pytest.fixture(scope="module")
def posterior(data):
    return mb.fit(mb.Regression("y", [ODD]), data[40:], task="shop").adapt(data[:40][::3])


def drawn(figure):
    assert isinstance(figure, Figure) and figure.canvas.manager is None
    figure.savefig(io.BytesIO(), format="png", dpi=30)
    return figure


def test_error_draws_each_methods_scores():
    table = pd.DataFrame(
        {"method": [ODD, ODD, "b", "b"], "shots": [1, 3] * 2, "rmse": [4, 3, 900, 5]}
    )
    figure = drawn(mb.plots.error(table.assign(rmse_se=0.1), measures="rmse"))
    lines = [bars.lines[0].get_ydata().tolist() for bars in figure.axes[0].containers]
    assert lines == [[4, 3], [900, 5]] and figure.axes[0].get_yscale() == "log"
    assert [text.get_text() for text in figure.legends[0].get_texts()] == [ODD, "b"]
    with pytest.raises(mb.ModelError, match="Did you mean 'rmse'"):
        mb.plots.error(table, measures=["rsme"])


def test_calibration_is_the_diagonal_for_uniform_quantiles():
    rows = pd.DataFrame({"method": ODD, "shots": 1, "task": np.arange(200) % 4})
    uniform = rows.assign(quantile=(np.arange(200) + 0.5) / 200)
    claimed, found = drawn(mb.plots.calibration(uniform)).axes[0].lines[1].get_data()
    np.testing.assert_allclose(found, claimed)
    sure = rows.assign(confidence=0.95, correct=np.arange(200) < 120)
    np.testing.assert_allclose(
        mb.plots.calibration(sure).axes[0].lines[1].get_xydata(), [[0.95, 0.6]]
    )
    with pytest.raises(mb.DataError, match="scores"):
        mb.plots.calibration(rows)


def test_band_shows_the_prediction_over_the_rows(data, posterior):
    rows = data[8:16]
    figure = drawn(mb.plots.band(posterior, rows, given=data[:40][::3], level=0.8))
    (axes,), expected = figure.axes, posterior.predict(rows, level=0.8)
    _, interval, other, seen = axes.collections
    heights = interval.get_paths()[0].vertices[:, 1]
    assert (heights.min(), heights.max()) == pytest.approx(
        (expected.lower.min(), expected.upper.max())
    )
    np.testing.assert_allclose(axes.lines[0].get_ydata()[[0, -1]], expected["mean"].iloc[[0, -1]])
    np.testing.assert_allclose(other.get_offsets(), rows[[ODD, "y"]])
    np.testing.assert_allclose(seen.get_offsets(), data.loc[[9, 12, 15], [ODD, "y"]])
    assert axes.get_title() == f"{ODD}1"
    with pytest.raises(mb.DataError, match="no task 'other'"):
        mb.plots.band(posterior, rows, tasks="other")


@pytest.mark.parametrize("x", [pd.date_range("2024", periods=8), [f"{ODD}{i}" for i in range(8)]])
def test_band_along_another_column_has_a_bar_for_each_row(data, posterior, x):
    rows = data[:8].assign(when=x)
    bars = drawn(mb.plots.band(posterior, rows, x="when")).axes[0].collections[1]
    expected = posterior.predict(rows)[["lower", "upper"]]
    np.testing.assert_allclose(np.array(bars.get_segments())[..., 1], expected)


@pytest.mark.parametrize(
    ("model", "roles"),
    [pytest.param(models.autoregression, {"time": "x"}, marks=pytest.mark.slow), (models.line, {})],
)
def test_curve_goes_along_consecutive_whole_numbers(data, model, roles):
    table = data.assign(x=data[ODD].astype(int))
    prior = mb.fit(model, table, task="shop", steps=0, **roles)
    x, median = mb.plots.curve(prior, table).axes[0].lines[-1].get_data()
    assert list(x) == list(range(8))
    np.testing.assert_allclose(median, prior.predict(table[:8].drop(columns="y"))["median"])


def test_prior_shows_each_tasks_posterior(posterior):
    figure = drawn(mb.plots.prior(posterior))
    assert [axes.get_xlabel() for axes in figure.axes] == ["intercept", ODD, "noise"]
    expected = posterior.summary().query("site == 'intercept'").sort_values("mean")
    np.testing.assert_allclose(figure.axes[0].collections[1].get_offsets()[:, 0], expected["mean"])
    assert [label.get_text() for label in figure.axes[0].get_yticklabels()] == list(expected.shop)


def test_panels_go_along_a_column_that_varies_within_a_task(lines):
    trial = lines().assign(baseline=lambda f: np.sin(f.task), arm=lambda f: f.task % 2 == 1)
    model = mb.Regression("y", shared=["baseline", "arm", "x"])
    posterior = mb.fit(model, trial, steps=0).adapt(trial)
    assert {axes.get_xlabel() for axes in mb.plots.band(posterior, trial, tasks=3).axes} == {"x"}


def test_calibration_counts_a_row_by_its_weight():
    rows = {"method": "a", "shots": 1, "task": 0, "quantile": [0.5, 0.999], "weight": [9, 1]}
    assert mb.plots.calibration(pd.DataFrame(rows)).axes[0].lines[1].get_ydata()[0] == 0.9


def test_scores_without_standard_errors_have_plain_ticks_under_any_style():
    table = pd.DataFrame({"method": "a", "shots": [1, 3], "rmse": [4, 3]})
    with matplotlib.rc_context({"axes.formatter.use_mathtext": True}):
        (axes,) = drawn(mb.plots.error(table, measures="rmse")).axes
        assert [label.get_text() for label in axes.get_xticklabels()] == ["1", "3"]
