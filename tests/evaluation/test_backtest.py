"""Backtests: what each fit sees, and the measures against their definitions."""

from unittest import mock

import numpy as np
import pandas as pd
import pytest

import metabayes_jax as mb
from metabayes_jax.evaluation import candidates

ROLES = {"task": "task", "time": "t"}
QUARTERS = pd.date_range("2015-01-01", periods=20, freq="QS")
CHEAP = ["complete pooling", "seasonal naive"]


@pytest.fixture(scope="module")
def rows():
    random, (task, step) = np.random.default_rng(0), np.divmod(np.arange(120), 20)
    y = random.normal(20, 2, 6)[task] + np.array([3, -1, 0, -2])[step % 4] + random.normal(size=120)
    return pd.DataFrame({"task": task, "t": QUARTERS[step], "y": y})


@pytest.fixture(scope="module")
def result(rows):
    return mb.evaluate(mb.Curves("y"), rows, horizon=5, origins=2, methods=CHEAP, **ROLES)


def test_seasonal_naive_and_the_measures_are_the_textbooks(result, rows):
    y, scaled = rows["y"].to_numpy().reshape(6, 20), []
    found = result.scores.query("method == 'seasonal naive'")
    for n in (10, 15):
        forecast = y[:, n - 4 + np.arange(5) % 4]
        np.testing.assert_allclose(
            found["mean"][found["origin"] == QUARTERS[n - 1]], forecast.ravel()
        )
        scale = np.abs(y[:, 4:n] - y[:, : n - 4]).mean(axis=1, keepdims=True)
        scaled.append(np.abs(y[:, n : n + 5] - forecast) / scale)
    assert result["mase"].iloc[1] == pytest.approx(np.mean(scaled))
    assert result["wql"].iloc[1] == pytest.approx(found["quantile_loss"].sum() / y[:, 10:].sum())
    assert found["quantile_loss"].mean() == pytest.approx(found["crps"].mean(), rel=0.15)
    assert sorted(set(result.horizons["horizon"])) == [1, 2, 3, 4, 5]


def test_quarters_may_be_text(result, rows):
    typed = rows.assign(t=rows["t"].dt.to_period("Q").astype(str))
    found = mb.evaluate(mb.Curves("y"), typed, horizon=5, origins=2, methods=CHEAP, **ROLES)
    np.testing.assert_allclose(found["mase"], result["mase"])


def test_it_says_what_was_held_out(result):
    assert "backtest from 2 origins (2017-04-01, 2018-07-01)" in result.held_out


def test_no_fit_is_given_a_row_after_its_origin(rows):
    late = rows[(rows["task"] > 0) | (rows["t"] > QUARTERS[11])]
    with (
        mock.patch.object(candidates, "fit", wraps=mb.fit) as fit,
        pytest.warns(mb.MetaBayesWarning, match="3 rows of tasks that had not begun"),
    ):
        mb.evaluate(mb.Curves("y"), late, horizon=5, origins=2, methods=CHEAP, **ROLES)
    for call, origin in zip(fit.call_args_list, QUARTERS[[9, 14]], strict=True):
        pd.testing.assert_frame_equal(call.args[1], late[late["t"] <= origin])


@pytest.mark.slow
@pytest.mark.ci
def test_no_row_after_an_origin_reaches_a_fit_a_scale_or_a_season(rows):
    """The later targets change in level, sign and season, and no forecast changes at all."""
    changed = rows.assign(y=rows["y"].mask(rows["t"] > QUARTERS[15], -1e3 * rows["y"].shift()))
    first, second = (
        mb.evaluate(mb.Curves("y"), each, horizon=4, **ROLES).scores for each in (rows, changed)
    )
    for scores in (first, second):
        scores["scale"] = scores["absolute_error"] / scores["scaled_error"]
    columns = ["method", "row", "mean", "lower", "upper", "scale"]
    pd.testing.assert_frame_equal(first[columns], second[columns], rtol=1e-12)
    losses = first.groupby("method", observed=True)["quantile_loss"].mean()
    assert losses.idxmin() == "MetaBayes" and "seasonal naive" in losses


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"horizon": 9, "origins": 2}, mb.DataError, "leaves 2 times to fit on"),
        ({"origins": 2}, mb.ModelError, "give horizon too"),
        ({"horizon": 2, "shots": 3}, mb.ModelError, "takes no 'shots'"),
        ({"horizon": 2, "time": None}, mb.ModelError, "needs a table with times"),
    ],
)
def test_a_backtest_that_cannot_be_made_names_the_cause(rows, options, error, cause):
    with pytest.raises(error, match=cause):
        mb.evaluate(mb.Curves("y"), rows, **ROLES | options)


def test_irregular_times_have_no_horizon(curves):
    with pytest.raises(mb.DataError, match="irregular"):
        mb.evaluate(mb.Curves("y"), curves(), horizon=2, **ROLES)


def test_a_test_table_of_the_training_tasks_is_not_called_new(rows):
    early = rows[rows["t"] < QUARTERS[10]]
    found = mb.evaluate(mb.Curves("y"), early, test=rows, shots=10, methods=CHEAP, **ROLES)
    assert "not all new" in found.held_out


def test_one_column_of_weights_applies_to_every_method(rows):
    rows, model = rows.assign(w=1 + rows.index % 3), mb.Curves("y", weights="w")
    found = mb.evaluate(model, rows, horizon=4, methods=CHEAP, **ROLES)
    errors = rows["y"].diff(4)[last := rows["t"] > QUARTERS[-5]] ** 2
    by_task = (errors * rows["w"]).groupby(rows["task"]).sum()
    by_task /= rows["w"][last].groupby(rows["task"]).sum()
    assert found["rmse"].iloc[1] == pytest.approx(by_task.mean() ** 0.5)


def test_an_origin_with_only_new_categories_is_left_out(rows):
    rows = rows.assign(phase=np.array([*"ab"] * 9 + ["c"] * 2)[rows.index % 20])
    model = mb.Curves("y", shared=["phase"])
    with pytest.raises(mb.DataError, match="each has a category in 'phase'"):
        mb.evaluate(model, rows, horizon=2, methods=CHEAP, **ROLES)
    with pytest.warns(mb.MetaBayesWarning, match="Left out 12 held-out rows"):
        found = mb.evaluate(model, rows, horizon=2, origins=2, methods=CHEAP, **ROLES)
    assert found["rows"].tolist() == [12, 12]
