"""Dates on the calendar: their local clock, and the months or weeks that they stand for."""

import datetime
import re
import zoneinfo
from contextlib import suppress
from itertools import takewhile

import numpy as np
import pandas as pd

from ..errors import DataError
from ..runtime.devices import all_distinct, gather

DAY, MONTH_DAYS = pd.Timedelta(days=1), 365.25 / 12
_SAME_PLACE = 0.23  # of a month: its first Mondays lie this near to each other
_PERIODS = (
    r"(?P<year>\d{4})[-/ ]?q(?P<quarter>[1-4])",
    r"q(?P<quarter>[1-4])[-/ ]?(?P<year>\d{4})",
    r"(?P<year>\d{4})(?:[-/ ]?m|[-/](?=\d\d))(?P<month>0?[1-9]|1[0-2])",
    r"(?P<year>\d{4})[-/ ]?w(?P<week>\d\d?)",
    r"w(?P<week>\d\d?)[-/ ](?P<year>\d{4})",
)
_MONTHS_IN = {pd.offsets.MonthEnd: 1, pd.offsets.QuarterEnd: 3, pd.offsets.YearEnd: 12}


def as_timestamps(values: pd.Series) -> pd.Series:
    """A period stands for its start."""
    return values.dt.to_timestamp() if isinstance(values.dtype, pd.PeriodDtype) else values


def in_utc(values: pd.Series) -> pd.Series:
    """Dates without a zone are taken to be in UTC."""
    return pd.to_datetime(as_timestamps(values), utc=True)


def on_clock(values: pd.Series, zone: str | None) -> pd.Series:
    """What a clock in that zone shows, as dates without a zone."""
    return in_utc(values).dt.tz_convert(zone or "UTC").dt.tz_localize(None)


def in_type_of(values: pd.Series, other: pd.Series) -> pd.Series:
    """Dates as the periods that the others are, or in their zone."""
    if isinstance(other.dtype, pd.PeriodDtype):
        return as_timestamps(values).dt.to_period(other.dt.freq)
    zone = zone_of(other)
    return in_utc(values).dt.tz_convert(zone) if zone else as_timestamps(values)


def zone_of(values: pd.Series) -> str | None:
    """The name of the dates' time zone, if they have one."""
    import pyarrow as pa  # which names the zones of every library alike

    values = as_timestamps(values).dropna()
    if values.dtype != object:
        return pa.array(values.iloc[:1]).type.tz
    offsets = pd.to_timedelta(values.map(lambda date: date.utcoffset()))
    return None if offsets.hasnans else zone_with_offsets(in_utc(values), offsets)


def zone_with_offsets(instants: pd.Series, offsets: pd.Series) -> str:
    """A zone that is so far ahead of UTC at these instants; or UTC, if no zone is."""
    if offsets.nunique() == 1:
        minutes = int(offsets.iloc[0].total_seconds()) // 60
        return f"{'-+'[minutes >= 0]}{abs(minutes) // 60:02}:{abs(minutes) % 60:02}"
    pairs = pd.DataFrame({"instant": instants, "offset": offsets}).sort_values("instant")
    runs = pairs.groupby(pairs["offset"].ne(pairs["offset"].shift()).cumsum())
    changes = pd.concat([runs.head(1), runs.tail(1)])
    for name in sorted(zoneinfo.available_timezones()):
        if all(at.tz_convert(name).utcoffset() == offset for at, offset in changes.to_numpy()):
            return name
    return "UTC"


def gaps_within(values: np.ndarray, owner: np.ndarray) -> np.ndarray:
    """Between the distinct, consecutive values of each owner."""
    order = np.lexsort((values, owner))
    gaps = np.diff(values[order])[np.diff(owner[order]) == 0]
    return gaps[gaps > 0]


def month_numbers(clock: pd.Series) -> np.ndarray:
    """Counted from the year 0."""
    return (12 * clock.dt.year + clock.dt.month - 1).to_numpy(float, na_value=np.nan)


def months_in_period(values: pd.Series, clock: pd.Series, owner: np.ndarray) -> int:
    """1, 3 or 12 if the dates stand for months, quarters or years, and otherwise 0.

    They do if each task's dates keep one place in the month, and are not simply four weeks apart.
    The tasks of all processes count.
    """
    if isinstance(values.dtype, pd.PeriodDtype):
        return _MONTHS_IN.get(type(values.dt.freq), 0)
    rows = pd.DataFrame({"task": owner, "clock": clock.to_numpy()}).drop_duplicates()
    rows = rows.sort_values(["task", "clock"])
    gaps, counts = all_distinct((rows.groupby("task")["clock"].diff().dropna() / DAY).to_numpy())
    place = (rows["clock"].dt.day / rows["clock"].dt.days_in_month).groupby(rows["task"])
    spread = gather(np.array((place.max() - place.min()).max())).max()
    if not len(gaps) or gaps.min() < 21 or spread > _SAME_PLACE:
        return 0
    if counts.sum() > 1 and (gaps % 28 == 0).all():
        return 0
    months = all_distinct(month_numbers(rows["clock"]).astype(int))[0]
    apart = np.gcd.reduce(months - months.min())
    return next(n for n in (12, 3, 1) if apart % n == 0)


def parse_periods(texts: pd.Series) -> pd.Series | None:
    """The first day of each period, if all are typed like 2024Q1, 2024-01, 2024M01 or 2024-W05."""
    distinct = pd.unique(texts.dropna())
    starts = [*takewhile(bool, (_first_day(str(text).strip().lower()) for text in distinct))]
    if not starts or len(starts) < len(distinct):
        return None
    if len(distinct) > 1 and all(_spans_two_years(str(text).strip()) for text in distinct):
        raise DataError(
            f"Times such as {distinct[0]} may be months, or years that span two calendar years. "
            "Write the first year alone, or a date like 2024-01-31."
        )
    return pd.to_datetime(texts.astype(object).map(dict(zip(distinct, starts))))


def _spans_two_years(text: str) -> bool:
    """Whether it could be a school year, as 2005-06 could."""
    found = re.fullmatch(r"(\d{4})[-/](\d\d)", text)
    return found is not None and (int(found[1]) + 1) % 100 == int(found[2])


def _first_day(text: str) -> datetime.date | None:
    for pattern in _PERIODS:
        if found := re.fullmatch(pattern, text):
            parts = {name: int(digits) for name, digits in found.groupdict().items()}
            with suppress(ValueError):  # such as week 53 of a year that has 52
                if "week" in parts:
                    return datetime.date.fromisocalendar(parts["year"], parts["week"], 1)
                month = parts.get("month") or 3 * parts["quarter"] - 2
                return datetime.date(parts["year"], month, 1)
    return None
