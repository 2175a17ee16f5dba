import pickle

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import stats

import metabayes_jax as mb
from metabayes_jax.evaluation import scores, splits
from metabayes_jax.evaluation.candidates import STANDARD
from metabayes_jax.evaluation.summary import by_method

MODEL = mb.Regression("y", ["x"])
POOLED = ["complete pooling"]


def lines(tasks=15, rows=8, seed=0):
    random = np.random.default_rng(seed)
    task, x = np.repeat(np.arange(tasks), rows), random.normal(size=tasks * rows)
    a, b = random.normal([10, 2], [3, 0.2], (tasks, 2)).T
    y = a[task] + b[task] * x + random.normal(size=len(x))
    return pd.DataFrame({"shop": [f"s{t}" for t in task], "x": x, "y": y})


@pytest.fixture(scope="module")
def result():
    return mb.evaluate(MODEL, lines(), task="shop", shots=(0, 1, 3), folds=3)


def test_learning_across_tasks_wins_where_it_must(result):
    assert list(result.method.unique()) == list(STANDARD)
    assert (result.tasks == 15).all() and (result.rows == 75).all() and not result.skipped.any()
    at = result[result.shots == 1].set_index("method")
    for label in ("no pooling", "complete pooling", "written prior"):
        assert at.log_loss_diff[label] > 2 * at.log_loss_diff_se[label]
    assert 0.8 < at.coverage["MetaBayes"] < 0.99
    assert result[result.method == "MetaBayes"].rmse.is_monotonic_decreasing
    assert (result.seconds > result.fit_seconds).all()
    assert pickle.loads(pickle.dumps(result)).scores.equals(result.scores)


def test_every_method_and_number_of_shots_scores_the_same_rows(result):
    assert result.scores.groupby(["method", "shots"]).row.agg(tuple).nunique() == 1
    np.testing.assert_array_equal(result.scores.observed, lines().y[result.scores.row])


def test_standard_errors_are_over_tasks_and_paired(result):
    rows = result.scores.query("shots == 3")
    by_task = rows.pivot_table("log_loss", "task", "method")
    found = result.query("shots == 3 and method == 'no pooling'").iloc[0]
    paired = stats.ttest_rel(by_task["no pooling"], by_task["MetaBayes"])
    assert found.log_loss_diff / found.log_loss_diff_se == pytest.approx(paired.statistic)
    assert found.log_loss_se == pytest.approx(by_task["no pooling"].sem())
    squared = rows.pivot_table("squared_error", "task", "method")["no pooling"].to_numpy()
    resampled = np.sqrt(np.random.default_rng(0).choice(squared, (4000, 15)).mean(axis=1))
    assert found.rmse == pytest.approx(np.sqrt(squared.mean()))
    assert found.rmse_se == pytest.approx(resampled.std(), rel=0.15)


def test_a_test_table_is_scored_as_by_hand_and_never_touches_fitting():
    train, test = lines(10), lines(5, seed=1)
    options = {"task": "shop", "shots": 3, "split": "first", "queries": 4}
    found = mb.evaluate(MODEL, train, test=test, **options).scores
    given, later = test[test.index % 8 < 3], test[np.isin(test.index % 8, range(3, 7))]
    by_hand = mb.fit(MODEL, train, task="shop").adapt(given).predict(later)
    np.testing.assert_allclose(found.query("method == 'MetaBayes'").log_loss, -by_hand.log_prob)
    least_squares = np.polyval(np.polyfit(train.x, train.y, 1), later.x)
    np.testing.assert_allclose(
        found.query("method == 'complete pooling'")["mean"], least_squares, atol=0.05
    )
    # No pooling is ridge regression on the task's rows, with the mixed model's noise.
    classical, plug_in = mb.Regression("y", ["x"], noise="shared"), mb.Conjugate(calibrate=False)
    noise = mb.fit(classical, train, task="shop", method=plug_in).params["noise"]
    spread = np.diag(np.square([2, 1]) * train.y.var(ddof=0))
    a, b = (
        np.vander((f.x - train.x.mean()) / train.x.std(ddof=0), 2, True) for f in (given, later)
    )
    gram = a[:3] @ spread @ a[:3].T + noise**2 * np.eye(3)
    ridge = b[:4] @ spread @ a[:3].T @ np.linalg.solve(gram, given.y[:3] - train.y.mean())
    alone = found.query("method == 'no pooling'")["mean"][:4]
    np.testing.assert_allclose(alone, ridge + train.y.mean(), rtol=1e-5)

    test.loc[later.index, "y"] += 5
    moved = mb.evaluate(MODEL, train, test=test, **options).scores
    pd.testing.assert_frame_equal(moved[["mean", "upper"]], found[["mean", "upper"]])


def test_a_held_out_task_is_not_among_its_folds_training_tasks():
    data = lines()
    options = {"task": "shop", "shots": 0, "methods": POOLED, "folds": 3}
    before = mb.evaluate(MODEL, data, **options).scores
    data.loc[data.shop == "s4", "y"] += 30
    after = mb.evaluate(MODEL, data, **options).scores
    unmoved = before.task[np.isclose(before["mean"], after["mean"])].unique()
    assert "s4" in unmoved and len(unmoved) == 5


def test_small_tasks_and_gaps_are_counted():
    data = lines().drop([*range(2, 8), *range(9, 16)])
    data.loc[20, "x"] = np.nan
    with pytest.warns(mb.MetaBayesWarning) as caught:
        found = mb.evaluate(MODEL, data, task="shop", shots=(1, 3), methods=POOLED, folds=3)
    assert "Left out 1 row with missing values in 'x', first row 20" in str(caught[0].message)
    assert "1 at 1 shot, 2 at 3 shots" in str(caught[1].message)
    assert found[["tasks", "skipped", "rows"]].to_numpy().tolist() == [[14, 1, 65], [13, 2, 64]]


@pytest.mark.slow
def test_a_rare_category_is_counted_not_fatal():
    data = lines().assign(kind=["a", "b"] * 60)
    data.loc[3, "kind"] = "rare"
    model = mb.Regression("y", shared=["kind"])
    with pytest.warns(mb.MetaBayesWarning, match="1 held-out row whose category in 'kind'"):
        found = mb.evaluate(model, data, task="shop", shots=0, methods=POOLED, folds=3)
    assert set(data.index) - set(found.scores.row) == {3}


def test_tasks_samplers_and_pairs():
    def sampler(key):
        x, noise = jax.random.normal(key, (2, 8))
        return {"x": x, "y": 2 * x + noise}

    test = mb.Tasks.from_arrays(**jax.vmap(sampler)(jax.random.split(jax.random.key(1), 5)))
    methods = {"line": "complete pooling", "level": (mb.Regression("y"), "complete pooling")}
    found = mb.evaluate(MODEL, sampler, test=test, shots=0, methods=methods, steps=50)
    x, y = test.columns["x"], test.columns["y"]
    assert found.rmse.tolist() == pytest.approx(np.sqrt(np.mean([(y - 2 * x) ** 2, y**2], 1)), 0.03)
    with pytest.raises(mb.DataError, match="as test"):
        mb.evaluate(MODEL, sampler)


def test_classes_get_accuracy_log_loss_and_calibration_error():
    def die(face=None):
        numpyro.sample(
            "face", dist.Categorical(numpyro.sample("p", dist.Dirichlet(np.ones(3)))), obs=face
        )

    train = pd.DataFrame({"task": [0, 1] * 50, "face": [0] * 60 + [1] * 30 + [2] * 10})
    test = pd.DataFrame({"task": [0, 1] * 4, "face": [0, 0, 0, 1, 1, 1, 2, 2]})
    found = mb.evaluate(die, train, test=test, shots=0, methods=POOLED).iloc[0]
    p = np.array([61, 31, 11]) / 103
    assert found.accuracy == 3 / 8 and "rmse" not in found
    assert found.log_loss == pytest.approx(-np.log(p[test.face]).mean(), 1e-4)
    assert found.calibration_error == pytest.approx(p[0] - 3 / 8, 1e-4)


def test_pooling_sums_out_a_discrete_latent():
    def coin(y=None):
        bent = numpyro.sample("bent", dist.Bernoulli(0.5))
        numpyro.sample("y", dist.Bernoulli(0.5 + 0.4 * bent), obs=y)

    data = pd.DataFrame({"task": [0, 0, 1, 1], "y": [1, 1, 1, 0]})
    found = mb.evaluate(coin, data, test=data, shots=0, methods=POOLED)
    expected = np.average([0.5, 0.9], weights=[0.5**4, 0.9**3 * 0.1])
    np.testing.assert_allclose(found.scores["mean"], expected)
    assert found.accuracy[0] == 0.75


def test_scores_from_draws_match_closed_forms():
    random = np.random.default_rng(0)
    y = random.normal(size=3000)
    found = scores.draw_scores(random.normal(size=(20, 3000)), y, random)
    exact = y * (2 * stats.norm.cdf(y) - 1) + 2 * stats.norm.pdf(y) - np.pi**-0.5
    assert found["crps"].mean() == pytest.approx(exact.mean(), abs=0.008)
    counts = scores.draw_scores(random.poisson(1, (20, 3000)), random.poisson(1, 3000), random)
    for quantiles in (found["quantile"], counts["quantile"]):
        assert stats.kstest(quantiles, "uniform").pvalue > 0.01


def test_ties_share_the_credit_and_a_nan_is_not_skipped():
    found = scores.class_scores(np.array([[0.5, 0.5], [0.8, 0.2]]), np.log([0.5, 0.2]))
    assert found["correct"].tolist() == [0.5, 0]
    rows = pd.DataFrame({"method": "m", "shots": 1, "task": [0, 0, 1], "log_loss": [1, np.nan, 2]})
    assert np.isnan(by_method(rows, 2).log_loss[0])


@pytest.mark.parametrize("seed", range(5))
def test_support_and_query_never_meet(seed):
    random = np.random.default_rng(seed)
    owner = random.integers(12, size=50)
    split = splits.split_rows(np.arange(50), owner, random.random(50), [0, 2, 5])
    for shots in (0, 2, 5):
        support, query = split.support(shots), split.query(shots, None)
        assert not set(split.support(5)) & set(query) and not set(support) & set(query)
        enough = np.bincount(owner, minlength=12) > shots
        np.testing.assert_array_equal(np.bincount(owner[support], minlength=12), shots * enough)
        assert set(owner[query]) == set(np.flatnonzero(enough))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shots": 8}, "largest has 8 usable rows"),
        ({"shots": [-1]}, "at least 0"),
        ({"shots": ()}, "empty"),
        ({"split": "frist"}, "Did you mean 'first'"),
        ({"methods": ["no poolin"]}, "Did you mean 'no pooling'"),
        ({"methods": {"m": 3}}, "must be a method"),
        ({"level": 90}, "between 0 and 1"),
        ({"task": None}, "at least 3 tasks"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises((mb.DataError, mb.ModelError), match=message):
        mb.evaluate(MODEL, lines(), **{"task": "shop"} | options)
