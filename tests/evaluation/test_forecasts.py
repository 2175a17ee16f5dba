"""`evaluate` with `time=`, and the figures of forecasts."""

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import stats

import metabayes_jax as mb
from metabayes_jax.evaluation.summary import by_horizon
from metabayes_jax.model.terms import Roles
from metabayes_jax.tabular.families import FAMILIES, Family

ROLES = {"task": "task", "time": "t", "attributes": ["kind"]}
MODEL, NAIVE = mb.Curves("y"), ["MetaBayes", "last value", "drift"]


@pytest.fixture(scope="module")
def result(curves):
    return mb.evaluate(MODEL, curves(70), test=curves(60, seed=1), shots=(0, 2, 6), **ROLES)


@pytest.mark.slow
@pytest.mark.ci
def test_forecasts_are_compared_by_horizon(result):
    last = result[result["shots"] == 6].set_index("method")
    assert list(last.index) == [
        NAIVE[0],
        "no pooling",
        "complete pooling",
        "mixed model",
        *NAIVE[1:],
    ]
    assert (last["log_loss_diff"].iloc[1:] > 0.3).all()
    assert not result.query("shots == 0")["method"].isin(NAIVE[1:]).any()
    ours = result.horizons.query("method == 'MetaBayes'").set_index(["shots", "horizon"])
    assert [ours.loc[n].index.tolist() for n in (2, 6)] == [[*range(5, 11)], [*range(1, 7)]]
    assert ours.loc[6, "coverage"].mean() == pytest.approx(last.loc[NAIVE[0], "coverage"])


@pytest.mark.slow
@pytest.mark.ci
def test_the_naive_forecasts_are_the_textbooks(result, curves):
    t, y = curves(60, seed=1)[["t", "y"]].to_numpy().reshape(60, 12, 2).T
    drift = y[5] + (t[6:] - t[5]) * (y[5] - y[0]) / (t[5] - t[0])
    for name, expected in zip(NAIVE[1:], (y[5] + 0 * drift, drift)):
        found = result.scores.query(f"method == '{name}' and shots == 6")
        np.testing.assert_allclose(found["mean"], expected.T.ravel())
        assert found["covered"].mean() == pytest.approx(0.9, abs=0.1)


def test_the_last_value_is_as_good_as_can_be_on_random_walks():
    steps = np.random.default_rng(0).normal(size=(400, 12))
    task, t = np.divmod(np.arange(steps.size), 12)
    walks = pd.DataFrame({"task": task, "t": t, "y": steps.cumsum(axis=1).ravel()})
    methods = ["complete pooling", "last value"]
    found = mb.evaluate(MODEL, walks, task="task", time="t", shots=4, folds=2, methods=methods)
    best = stats.norm(0, np.sqrt(np.arange(1, 9))).entropy().mean()
    assert found["log_loss"].iloc[1] == pytest.approx(best, abs=0.05)


@pytest.mark.slow
def test_no_later_row_and_no_row_order_reaches_a_score(result, curves):
    test = curves(60, seed=1)
    test.loc[test["t"].between(6, 11), "y"] += 5
    test = test.sample(frac=1, random_state=0)
    found = mb.evaluate(MODEL, curves(70), test=test, shots=6, methods=NAIVE, **ROLES).scores
    both = found.query("horizon == 6").merge(result.scores, on=["method", "shots", "row"])
    assert len(both) == 3 * 60
    np.testing.assert_allclose(both["log_loss_x"], both["log_loss_y"])


def test_folds_do_not_depend_on_the_order_of_rows(curves):
    options = ROLES | {"methods": ["complete pooling", "drift"], "folds": 2}
    frames = curves(), curves().sample(frac=1, random_state=0)
    np.testing.assert_allclose(
        *(mb.evaluate(MODEL, f, **options)["log_loss"] for f in frames), 1e-5
    )


def test_a_random_split_has_no_horizons_and_no_naive_forecasts(curves):
    options = ROLES | {"split": "random", "folds": 2}
    assert mb.evaluate(MODEL, curves(), methods="complete pooling", **options).horizons is None
    with pytest.raises(mb.ModelError, match="drift"):
        mb.evaluate(MODEL, curves(), methods=NAIVE[::2], **options)


def test_the_split_is_random_without_a_time(curves):
    options = {"task": "task", "methods": "complete pooling", "folds": 2}
    found = (mb.evaluate(MODEL, curves(), split=s, **options).scores for s in (None, "random"))
    pd.testing.assert_frame_equal(*found)


@pytest.mark.slow
def test_the_figures_show_the_predictions(result, curves):
    prior, new = mb.fit(MODEL, curves(70), **ROLES), curves(2, seed=1)
    given, later = new[new["t"] < 6], new[new["t"] >= 6].drop(columns="kind")
    posterior = prior.adapt(given)
    fan = mb.plots.fan(posterior, later, given=given, tasks=1).axes[0]
    end = posterior.predict(later[-1:], level=0.95).iloc[0]
    assert fan.lines[0].get_ydata()[-1] == pytest.approx(end["median"])
    outline = fan.collections[0].get_paths()[0].vertices
    at_end = outline[outline[:, 0] == later["t"].iloc[-1], 1]
    assert [at_end.min(), at_end.max()] == pytest.approx([end["lower"], end["upper"]])
    t, by_kind = mb.plots.curve(prior, curves(70)).axes[0].lines[-1].get_data()
    np.testing.assert_allclose(by_kind, 24 + 3 * np.sin(np.asarray(t) / 2), atol=0.9)
    drawn = mb.plots.horizon(result).axes[0].lines[0].get_ydata()
    np.testing.assert_allclose(drawn, result.horizons.query("shots == 6")["rmse"][:6])


@pytest.mark.slow
@pytest.mark.ci
def test_a_failed_prediction_is_not_skipped_at_its_horizon(result):
    scores = result.scores.copy()
    scores.loc[0, "log_loss"] = np.nan
    failed = by_horizon(scores).query("log_loss.isna()")
    assert failed[["method", "shots", "horizon"]].to_numpy().tolist() == [
        scores.loc[0, ["method", "shots", "horizon"]].tolist()
    ]


def test_only_a_discrete_family_has_whole_naive_forecasts(monkeypatch):
    positive = Family(lambda eta, *_: dist.Exponential(eta), "log", "positive", lambda y, _: y > 0)
    monkeypatch.setitem(FAMILIES, "exponential", positive)
    families = ("exponential", "student_t", "negative_binomial")
    found = [mb.Curves("y", family=k).required_columns(None, None, Roles(), None) for k in families]
    assert [required.support for required in found] == ["real", "real", "count"]


def test_weights_count_within_a_task_at_each_horizon():
    rows = {"task": [0, 0, 1], "weight": [3.0, 1, 5], "squared_error": [1.0, 5, 6]}
    scores = pd.DataFrame(rows | {"covered": [True, False, True]})
    found = by_horizon(scores.assign(method="m", shots=1, horizon=1)).iloc[0]
    assert (found.rmse, found.coverage) == (2, 0.875)
