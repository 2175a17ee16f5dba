"""Tables that would mislead in silence get a message that names the column, row or task."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import statsmodels.api as sm

import metabayes_jax as mb

MODEL = mb.Regression("y", ["x"], noise="shared")
ML = mb.Conjugate(calibrate=False)
DATES = pd.date_range("2024-01-01", periods=96)


def warns(message):
    return pytest.warns(mb.MetaBayesWarning, match=message)


@pytest.fixture(scope="module")
def prior(lines):
    return mb.fit(MODEL, lines(), method=ML)


def test_a_task_named_by_two_columns(lines, prior, tmp_path):
    rows = lines().assign(ward=lambda d: d.task // 4)
    rows["bed"] = np.array([*"abcd"])[rows.pop("task") % 4]
    mb.fit(MODEL, rows, task=["ward", "bed"], method=ML).adapt(rows).save(tmp_path / "p")
    posterior = mb.load(tmp_path / "p")
    found = posterior.predict(rows)
    np.testing.assert_allclose(found["mean"], prior.adapt(lines()).predict(lines())["mean"])
    pd.testing.assert_frame_equal(found[["ward", "bed"]], rows[["ward", "bed"]])
    assert posterior.tasks.names == ["ward", "bed"] and posterior.tasks[5] == (1, "b")


@pytest.mark.parametrize(("dtype", "start"), [("float64", 2**53), ("float32", 2**24)])
def test_float_ids_that_may_have_merged_are_refused(lines, prior, dtype, start):
    rows = lines().assign(task=lambda d: d.task + start)
    assert len(prior.adapt(rows).tasks) == 16
    with pytest.raises(mb.DataError, match=r"'task'.*may have merged"):
        prior.adapt(rows.astype({"task": dtype}))


def test_ids_of_two_types(lines, prior):
    rows = lines().astype({"task": object})
    rows.loc[18:20, "task"] = "3"
    with warns(r"both 3 \(number, int\) and '3' \(text"):
        prior.adapt(rows)
    with warns(r"like 0 \(number, int\), but these are like '0' \(text"):
        prior.adapt(lines()).predict(lines().astype({"task": str}))


def test_the_same_rows_given_twice(lines, prior):
    posterior = prior.adapt(lines()[:4])
    posterior.update(lines()[4:9])
    with warns("already holds 2 rows identical"):
        posterior.update(lines()[2:9])


@pytest.mark.parametrize(("trained", "asked"), [(None, "UTC"), ("Europe/Oslo", None)])
def test_dates_with_a_zone_and_without_do_not_mix(lines, trained, asked):
    prior = mb.fit(MODEL, lines().assign(x=DATES.tz_localize(trained)), steps=0)
    with pytest.raises(mb.DataError, match=r"column 'x' had .* time zone"):
        prior.predict(lines().assign(x=DATES.tz_localize(asked)))


@pytest.mark.parametrize("column", ["x", "y"])
def test_a_fill_value_is_named(lines, column):
    rows = lines()
    rows.loc[7, column] = 1e30
    with pytest.raises(mb.DataError, match=rf"'{column}' is 1e\+30 in row 7"):
        mb.fit(MODEL, rows, method=ML)
    rows.loc[7, column] = -9999
    with warns(f"'{column}' is -9999.0 in row 7"):
        mb.fit(MODEL, rows, method=ML, check=False)


def test_a_query_far_outside_the_training_rows(prior, tmp_path):
    prior.save(tmp_path / "p")
    with warns("'x' lies far outside its training range in 1 row, first 50.0 in row 1"):
        mb.load(tmp_path / "p").predict(pd.DataFrame({"x": [5.0, 50.0]}))


def test_an_unseen_category_spoils_only_its_own_row(lines):
    rows = lines().assign(x=["red", "blue"] * 48)
    prior, query = mb.fit(MODEL, rows, method=ML), pd.DataFrame({"x": ["red", "green", "blue"]})
    with warns(r"NaN for 1 row.*'green', not seen in training"):
        found = prior.predict(query)["mean"]
    assert found.isna().tolist() == [False, True, False]
    np.testing.assert_allclose(found.dropna(), prior.predict(rows[:2])["mean"])


@pytest.mark.parametrize(
    ("make", "sources"),
    [(lambda d: 2 * d.x + 1, "'x'"), (lambda d: d.x - 3 * d.w, "'x' and 'w'|'x', 'w'")],
)
def test_a_redundant_column_is_named(lines, make, sources):
    rows = lines().assign(w=np.cos(np.arange(96)), copy=make)
    model = mb.Regression("y", ["x"], shared=["w", "copy"], noise="shared")
    with warns(f"'copy' is redundant: in every row it follows from ({sources}), so"):
        mb.fit(model, rows, method=ML, check=False)


FLAGGED = mb.Regression("y", shared=["flag"], family="bernoulli")


@pytest.fixture(scope="module")
def events():
    random = np.random.default_rng(0)
    rows = pd.DataFrame({"task": np.repeat(np.arange(32), 8), "y": 1 * (random.random(256) < 0.2)})
    return rows.assign(flag=1.0 * (rows.index % 64 == 0))


@pytest.mark.parametrize("method", [None, mb.Grid()], ids=["default", "Grid"])
@pytest.mark.slow
def test_four_rows_with_no_event_do_not_rule_one_out(events, method):
    """Jeffreys's prior would give 0.1 from those rows alone; the others' rate is 0.2."""
    with warns("'flag' separates 'y'"):
        prior = mb.fit(FLAGGED, events.assign(y=events.y * (1 - events.flag)), method=method)
    assert 0.03 < prior.predict(events[:1], level=None)["mean"].iloc[0] < 0.2


@pytest.mark.parametrize("method", [None, mb.Grid()], ids=["default", "Grid"])
def test_no_events_at_all_give_a_rate_that_the_rows_support(events, method):
    with warns("'y' is 0 in every row"):
        prior = mb.fit(FLAGGED, events.assign(y=0), method=method)
    assert 0.1 < 256 * prior.predict(events[1:2], level=None)["mean"].iloc[0] < 3


@pytest.mark.slow
def test_the_weak_prior_does_not_depend_on_where_zero_lies(events):
    """Nor on the units: a slope per year must not be held at 0 because years are near 2000."""

    def model(x, y=None):
        logits = numpyro.sample("a", dist.Normal(0.0, 1e3)) + numpyro.param("b", 0.0) * x
        numpyro.sample("y", dist.Bernoulli(logits=logits), obs=y)

    years = np.arange(256) % 8 - 3.5
    rows = events.assign(y=1 * (np.random.default_rng(0).logistic(size=256) < 0.4 * years))
    pooled = sm.Logit(rows.y, sm.add_constant(years)).fit(disp=0)
    for x, unit in ((years, 1), (years + 2000, 1), (365 * years, 365)):
        slope = mb.fit(model, rows.assign(x=x), check=False).summary().iloc[1]
        assert slope["mean"] * unit == pytest.approx(pooled.params.iloc[1], rel=0.1)
        assert slope["sd"] * unit == pytest.approx(pooled.bse.iloc[1], rel=0.25)


def test_the_last_level_of_an_ordered_target_is_the_event(events):
    levels = pd.Categorical.from_codes(events.y, ["low", "high"], ordered=True)
    rows = events.assign(y=levels, flag=events.index % 2 * 1.0)
    found = mb.fit(FLAGGED, rows).predict(rows[:2], level=None)
    assert found["mean"].mean() == pytest.approx(events.y.mean(), abs=0.03)
    np.testing.assert_array_equal(found["p_high"], found["mean"])
