"""Steps, periods and seasons, against pandas' own calendar. Nothing is fitted here."""

import numpy as np
import pandas as pd
import pytest

import metabayes_jax as mb
from metabayes_jax.data.calendar import parse_periods
from metabayes_jax.data.encoding import learn_time
from metabayes_jax.data.seasons import checked_seasons, phases, resolved_seasons
from metabayes_jax.data.steps import Steps
from metabayes_jax.data.table import Table

BERLIN = {"tz": "Europe/Berlin"}
OPEN_HOURS = pd.date_range("2024-03-11", periods=24 * 25, freq="h", **BERLIN)
REGULAR = {
    "whole numbers": pd.Index(np.arange(0, 120, 3)),
    "years in twelfths": pd.Index(2000 + np.arange(40) / 12),
    "durations": pd.timedelta_range("0h", periods=40, freq="90min"),
    "days": pd.date_range("2024-01-25", periods=40),
    "weeks": pd.date_range("2024-01-01", periods=40, freq="W"),
    "four weeks": pd.date_range("2024-01-01", periods=40, freq="28D"),
    "working days": pd.bdate_range("2024-01-01", periods=43),
    "month starts": pd.date_range("2021-03-01", periods=40, freq="MS"),
    "month ends": pd.date_range("2020-11-30", periods=40, freq="ME"),
    "month ends from February": pd.date_range("2020-11-30", periods=38, freq="ME"),
    "mid-months": pd.date_range("2021-03-01", periods=40, freq="MS") + pd.Timedelta(days=14),
    "quarter ends": pd.date_range("2011-03-31", periods=40, freq="QE"),
    "years": pd.date_range("1980-01-01", periods=40, freq="YS"),
    "monthly periods": pd.period_range("2021-03", periods=40, freq="M"),
    "quarterly periods": pd.period_range("2011Q2", periods=40, freq="Q"),
    "days as the clock changes": pd.date_range("2024-02-25", periods=40, **BERLIN),
    "hours as it goes forward": pd.date_range("2024-03-29 14:00", periods=40, freq="h", **BERLIN),
    "hours as it goes back": pd.date_range("2024-10-25 14:00", periods=40, freq="h", **BERLIN),
    "opening hours": OPEN_HOURS[(OPEN_HOURS.hour >= 9) & (OPEN_HOURS.hour < 17)][:164],
}


def table(times):
    rows = pd.DataFrame({"t": times})
    return Table.of(pd.concat([rows.assign(task=0), rows[2:].assign(task=1)]), "task")


def seasons(times, given="auto"):
    rows = table(times)
    return resolved_seasons(checked_seasons(given), learn_time(rows, "t").on_calendar(rows), rows)


@pytest.mark.parametrize("name", REGULAR)
def test_the_next_times_are_those_of_the_calendar(name):
    past, future = REGULAR[name][:-10], REGULAR[name][-10:]
    with_a_gap = past.delete(7) if name != "opening hours" else past
    found = Steps.of(table(with_a_gap), "t").following(pd.Series(past[-1:]), 10)
    pd.testing.assert_series_equal(found, pd.Series(future), check_names=False)


@pytest.mark.parametrize("seed", range(3))
def test_irregular_times_have_no_step(seed):
    days = np.random.default_rng(seed).uniform(0, 400, 30)
    for times in (days, pd.Timestamp("2024-01-01") + pd.to_timedelta(days, "D")):
        assert Steps.of(table(times), "t") is None


def test_the_thirtieth_stays_the_day_after_february():
    past = pd.to_datetime(["2023-10-30", "2023-11-30", "2023-12-30", "2024-01-30", "2024-02-29"])
    found = Steps.of(table(past), "t").following(pd.Series(past[-1:]), 3)
    assert found.dt.day.tolist() == [30, 30, 30]


def test_school_years_are_not_taken_for_months():
    with pytest.raises(mb.DataError, match="span two calendar years"):
        parse_periods(pd.Series(["2005-06", "2006-07", "2007-08"]))
    assert parse_periods(pd.Series(["2005-06", "2005-07"])).dt.month.tolist() == [6, 7]


@pytest.mark.parametrize(
    ("step", "expected"),
    [("month", "2024-02-29"), ("week", "2024-02-07"), (2, "2024-02-02"), ("year", "2025-01-31")],
)
def test_a_step_may_be_given(step, expected):
    last = pd.Series(pd.to_datetime(["2024-01-31"]))
    assert Steps.given(step, last).following(last, 1)[0] == pd.Timestamp(expected)


@pytest.mark.parametrize(
    ("texts", "first_day"),
    [
        (["2024Q2", "2024-q2", "2024 Q2", "Q2 2024", "Q2-2024"], "2024-04-01"),
        (["2024-03", "2024/03", "2024M03", "2024M3"], "2024-03-01"),
        (["2025-W01", "2025W1", "W01-2025"], "2024-12-30"),
    ],
)
def test_typed_periods_are_their_first_days(texts, first_day):
    assert (parse_periods(pd.Series(texts)) == pd.Timestamp(first_day)).all()


@pytest.mark.parametrize("text", ["2024Q5", "2024-13", "2023-W53", "2024-01-31", "shop"])
def test_other_text_is_no_period(text):
    assert parse_periods(pd.Series(["2024Q1", text])) is None


@pytest.mark.parametrize(
    ("periods", "frequency", "expected"),
    [
        (96, "h", {"day": 12}),
        (35, "D", {"week": 3}),
        (800, "D", {"week": 3, "month": 12, "year": 12}),
        (36, "MS", {"year": 6}),
        (12, "MS", {}),
        (12, "QS", {"year": 2}),
        (12, "YS", {}),
    ],
)
def test_dates_get_the_seasons_that_they_span_and_resolve(periods, frequency, expected):
    assert seasons(pd.date_range("2020-01-01", periods=periods, freq=frequency)) == expected


def test_numbers_get_no_season_unasked():
    assert seasons(np.arange(100)) == {}
    assert seasons(pd.date_range("2020-01-01", periods=99), None) == {}


@pytest.mark.parametrize(
    ("times", "season", "cause"),
    [
        (pd.date_range("2024-01-01", periods=96, freq="h"), 24, "Write season='day'"),
        (pd.date_range("2020-01-01", periods=48, freq="MS"), 12, "Write season='year'"),
        (pd.date_range("2020-01-01", periods=48, freq="MS"), "week", "too short"),
        (np.arange(48), "year", "needs dates"),
    ],
)
def test_a_season_in_the_wrong_units_is_refused(times, season, cause):
    with pytest.raises(mb.DataError, match=cause):
        seasons(times, season)


def test_a_month_is_one_time_whichever_day_stands_for_it():
    starts = pd.date_range("2021-01-01", periods=36, freq="MS")
    time = learn_time(rows := table(starts), "t").on_calendar(rows)
    for other in (starts + pd.offsets.MonthEnd(), starts + pd.Timedelta("14D"), starts.to_period()):
        np.testing.assert_array_equal(time.read(table(other)), time.read(rows))
    angles = np.exp(1j * phases("year", time, time.read(rows)[:36]))
    np.testing.assert_allclose(angles[1:] / angles[:-1], np.exp(2j * np.pi / 12))


def test_the_season_of_a_day_follows_the_local_clock():
    hours = pd.date_range("2024-03-28", periods=24 * 6, freq="h", **BERLIN)
    time = learn_time(rows := table(hours), "t").on_calendar(rows)
    for asked in (hours, hours.tz_convert("UTC")):
        angles = phases("day", time, time.read(table(asked))[: len(hours)])
        shifts = np.exp(1j * (angles - 2 * np.pi * hours.hour.to_numpy() / 24))
        np.testing.assert_allclose(shifts, shifts[0], atol=1e-6)
