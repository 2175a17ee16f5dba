"""`forecast` is `predict` at the right rows."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

import metabayes_jax as mb

MONTHS = pd.date_range("2022-01-31", periods=12, freq="ME")


@pytest.fixture(scope="module")
def shops():
    random = np.random.default_rng(0)
    shop, month = np.divmod(np.arange(96), 12)
    rows = pd.DataFrame({"shop": shop, "month": MONTHS[month], "size": shop % 3 + 0.5})
    rows["price"] = random.normal(size=12)[month]
    rows["sales"] = random.normal(size=8)[shop] - rows["price"] + random.normal(0, 0.3, 96)
    return rows[month < 9], rows[month >= 9].drop(columns="sales").reset_index(drop=True)


@pytest.fixture(scope="module")
def prior(shops):
    model, method = mb.Regression("sales", shared=["price"]), mb.GaussianProcess(calibrate=False)
    roles = {"task": "shop", "time": "month", "attributes": ["size"]}
    return mb.fit(model, shops[0], method=method, check=False, **roles)


@pytest.fixture(scope="module")
def posterior(prior, shops):
    return prior.adapt(shops[0].sample(frac=1, random_state=0).sort_values("shop"))


@pytest.mark.parametrize("columns", [["month", "price"], ["shop", "month", "price"]])
def test_a_forecast_is_the_prediction_of_the_next_rows(posterior, shops, columns):
    future = shops[1][columns].drop_duplicates()[::-1]
    found, expected = posterior.forecast(3, future=future), posterior.predict(shops[1])
    pd.testing.assert_frame_equal(found[[*shops[1]]], shops[1], check_dtype=False)
    pd.testing.assert_frame_equal(found[[*expected]], expected)


def test_it_goes_on_from_the_last_row_after_an_update_or_a_save(posterior, shops, tmp_path):
    posterior.save(tmp_path / "saved")
    later = mb.load(tmp_path / "saved").update(shops[1][:1].assign(sales=0.3))
    found = later.forecast(2, future=shops[1]).groupby("shop")["month"].min()
    assert found.tolist() == [MONTHS[10], *[MONTHS[9]] * 7]


def test_a_series_that_ended_early_takes_the_features_of_its_own_times(prior, shops):
    past = shops[0].iloc[[0, -1]].assign(month=pd.to_datetime(["2019-01-31", "2022-09-30"]))
    months = pd.date_range("2019-01-31", "2022-12-31", freq="ME")
    future = pd.DataFrame({"month": months, "price": np.arange(48) / 64})
    posterior = prior.adapt(past)
    assert posterior.forecast(1, future=future)["price"].tolist() == [1 / 64, 45 / 64]
    with pytest.raises(mb.DataError, match="no 'price' for 1 row"):
        posterior.forecast(1, future=future.drop(index=45).iloc[[1, 44]])


def test_a_prior_says_to_adapt_before_a_forecast(prior):
    with pytest.raises(AttributeError, match="Adapt it first"):
        prior.forecast(3)


def test_a_forecast_past_the_last_date_is_refused(posterior):
    with pytest.raises(mb.DataError, match="would reach the year"):
        posterior.forecast(10_000, step="year")


def test_polars_gets_its_own_types_back(prior, shops):
    past, future = (pl.from_pandas(x).with_columns(pl.col("month").cast(pl.Date)) for x in shops)
    found = prior.adapt(past).forecast(3, future=future)
    assert found.select(future.columns).equals(future)


@pytest.mark.parametrize(
    ("horizon", "future", "cause"),
    [
        (3, lambda rows: None, "needs 'price' at the times to forecast"),
        (4, lambda rows: rows, "no 'price' for 8 rows of the forecast, first at 2023-01-31"),
        (3, lambda rows: rows.assign(price=rows["shop"])[["month", "price"]], "disagree"),
        (3, lambda rows: rows.drop(columns="month"), "needs the column 'month'"),
        (10_001, lambda rows: rows, "the limit is 10,000"),
    ],
)
def test_a_forecast_that_cannot_be_made_names_the_cause(posterior, shops, horizon, future, cause):
    with pytest.raises(mb.DataError, match=cause):
        posterior.forecast(horizon, future=future(shops[1]))


def test_irregular_times_need_a_step(shops):
    late = pd.to_timedelta(np.random.default_rng(0).uniform(0, 25, len(shops[0])), "D")
    past = shops[0].assign(month=shops[0]["month"] - late)
    model, method = mb.Regression("sales", shared=["price"]), mb.GaussianProcess(calibrate=False)
    roles = {"task": "shop", "time": "month", "attributes": ["size"]}
    posterior = mb.fit(model, past, method=method, check=False, **roles).adapt(past)
    future = past.groupby("shop").tail(1).assign(month=lambda x: x["month"] + pd.Timedelta("7D"))
    with pytest.raises(mb.DataError, match=r"irregular in training.*Give step="):
        posterior.forecast(1, future=future)
    found = posterior.forecast(1, future=future.drop(columns="sales"), step="week")
    assert found["month"].tolist() == future["month"].tolist()


def test_the_totals_of_a_forecast_add_up(posterior, shops):
    ahead = posterior.forecast(3, future=shops[1])
    found = posterior.total(ahead, by="month")
    assert found["month"].tolist() == MONTHS[9:].tolist()
    np.testing.assert_allclose(found["mean"], ahead.groupby("month")["mean"].sum())
    independent = (ahead["sd"] ** 2).groupby(ahead["month"]).sum() ** 0.5
    assert (found["sd"] > 0.97 * independent.to_numpy()).all()
