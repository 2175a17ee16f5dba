"""The step between regular times, and the times that follow a given one."""

import datetime
from collections.abc import Hashable
from contextlib import suppress
from typing import NamedTuple, TypeAlias

import numpy as np
import pandas as pd

from ..errors import DataError, require_positive
from ..runtime.devices import all_distinct, gather, gather_plain
from .calendar import (
    DAY,
    as_timestamps,
    gaps_within,
    in_utc,
    month_numbers,
    months_in_period,
    on_clock,
    zone_of,
)
from .encoding import kind_of, require_times
from .table import Table

Step: TypeAlias = float | str | datetime.timedelta | np.timedelta64  # as a user gives it

_NAMED = {"hour": "1h", "day": "1D", "week": "7D"}
_MONTHS_IN = {"month": 1, "quarter": 3, "year": 12}
_ROUNDING = 0.03  # of a step, by which a time that was rounded may be off
_MONDAY, _SECONDS_IN = pd.Timestamp("2001-01-01"), {"week": 604_800, "day": 86_400}


class Steps(NamedTuple):
    """How regular times follow one another.

    Attributes:
        unit: `number`, `months`, `seconds` or `local seconds`, which follow the clock.
        day: The commonest day of the month in training, or 31 if all were the months' ends.
        cycle, open: If training had no row at some positions in the week or the day, such as
            weekends: that cycle in steps, and the positions at which it had rows.
    """

    size: float
    unit: str
    day: int = 0
    cycle: int = 1
    open: tuple[int, ...] = (0,)

    @classmethod
    def of(cls, table: Table, name: Hashable) -> "Steps | None":
        """None if the times are irregular. The tasks of all processes count."""
        require_times(table, name)
        return _learned(table.column(name), table.owner)

    @classmethod
    def given(cls, step: Step, times: pd.Series) -> "Steps":
        if kind_of(times) == "number":
            if isinstance(step, str | datetime.timedelta | np.timedelta64):
                raise DataError(f"The times are numbers, so step must be one too, not {step!r}.")
            require_positive("step", step)
            return cls(float(step), "number")
        if step in _MONTHS_IN and kind_of(times) == "date":
            return cls(_MONTHS_IN[str(step)], "months")
        seconds = np.nan
        with suppress(ValueError, TypeError):
            if isinstance(step, str | datetime.timedelta | np.timedelta64):
                seconds = pd.Timedelta(_NAMED.get(str(step), step)).total_seconds()
            else:
                seconds = float(step) * _SECONDS_IN["day"]
        if not 0 < seconds < np.inf:
            raise DataError(
                "step must be a positive number of days, a Timedelta, or for dates one of "
                f"{', '.join([*_NAMED, *_MONTHS_IN])}; not {step!r}."
            )
        return cls(seconds, "seconds" if seconds % _SECONDS_IN["day"] else "local seconds")

    def following(self, last: pd.Series, horizon: int) -> pd.Series:
        """The next times after each of `last` in turn, in its type."""
        if isinstance(last.dtype, pd.PeriodDtype):
            return self.following(as_timestamps(last), horizon).dt.to_period(last.dt.freq)
        zone = zone_of(last) if kind_of(last) == "date" else None
        clock = on_clock(last, zone) if kind_of(last) == "date" else last
        offsets = self.size * self._counts(clock, horizon).ravel()
        clock = clock.repeat(horizon).reset_index(drop=True)
        if self.unit == "number":
            whole = clock.dtype.kind in "iu" and self.size % 1 == 0
            return clock + offsets.astype(np.int64) if whole else (clock + offsets).round(12)
        if kind_of(last) == "date":
            self._require_dates(clock, offsets.max())
        if self.unit == "months":
            found = self._months_later(clock, offsets)
        elif zone and self.unit == "seconds":
            instants = in_utc(last).repeat(horizon).reset_index(drop=True)
            return (instants + _durations(offsets)).dt.tz_convert(zone)
        else:
            found = clock + _durations(offsets)
        if zone is None:
            return found.astype(clock.dtype)
        summer = np.ones(len(found), bool)
        return found.dt.tz_localize(zone, ambiguous=summer, nonexistent="shift_forward")

    def _require_dates(self, clock: pd.Series, furthest: float) -> None:
        years = furthest / (12 if self.unit == "months" else 365.25 * _SECONDS_IN["day"])
        limit = pd.Timestamp.max.year if clock.dt.unit == "ns" else datetime.MAXYEAR
        if clock.max().year + years >= limit - 1:
            raise DataError(
                f"The forecast would reach the year {limit}, which is the limit of these dates. "
                "Give a shorter horizon or step."
            )

    def _counts(self, clock: pd.Series, horizon: int) -> np.ndarray:
        """How many steps ahead each of the next times is, skipping the positions with no rows."""
        if self.cycle == 1:
            return np.tile(np.arange(1, horizon + 1), (len(clock), 1))
        place = _places(clock, self.size)[:, None] % self.cycle
        rank = np.searchsorted(self.open, place, "right") + np.arange(horizon)
        cycles, within = np.divmod(rank, len(self.open))
        return cycles * self.cycle + np.array(self.open)[within] - place

    def _months_later(self, clock: pd.Series, months: np.ndarray) -> pd.Series:
        """On the same day of the month, or on the last if the dates are the months' ends."""
        month = (month_numbers(clock) + months - 1970 * 12).astype(np.int64).astype("M8[M]")
        first = pd.Series(month.astype(clock.dtype))
        # A short month's end may stand for the usual day.
        day = clock.dt.day.mask(
            clock.dt.is_month_end, np.where(clock.dt.day > self.day, 31, self.day)
        )
        date = first + (np.minimum(day, first.dt.days_in_month) - 1) * DAY
        return date + (clock - clock.dt.normalize())


def _durations(seconds: np.ndarray) -> np.ndarray:
    return np.rint(seconds * 1e6).astype("m8[us]")


def _learned(values: pd.Series, owner: np.ndarray) -> Steps | None:
    if (kind := kind_of(values)) == "number":
        size = _regular(values.to_numpy(float), owner)
        return Steps(size, "number") if size else None
    if kind == "duration":
        size = _regular(values.dt.total_seconds().to_numpy(), owner)
        return Steps(size, "seconds") if size else None
    clock = on_clock(values, gather_plain(zone_of(values))[0])
    if months_in_period(values, clock, owner):
        size = _regular(month_numbers(clock), owner)
        days, counts = all_distinct(clock.dt.day.to_numpy(int))
        at_ends = gather(np.array(clock.dt.is_month_end.all())).all()
        day = 31 if at_ends else int(days[counts.argmax()])
        return Steps(size, "months", day) if size else None
    local, absolute = (_regular(_seconds(x), owner) for x in (clock, on_clock(values, None)))
    # The hour that a change of the clock repeats or skips is a step like any other.
    if local and not (absolute and absolute % _SECONDS_IN["day"]):
        return _with_observed_positions(Steps(local, "local seconds"), clock)
    if not absolute:
        return None
    steps = _with_observed_positions(Steps(absolute, "local seconds"), clock) if local else None
    return steps if steps and steps.cycle > 1 else Steps(absolute, "seconds")


def _seconds(clock: pd.Series) -> np.ndarray:
    return (clock - _MONDAY).dt.total_seconds().to_numpy()


def _places(clock: pd.Series, size: float) -> np.ndarray:
    return (_seconds(clock) // size).astype(np.int64)


def _regular(values: np.ndarray, owner: np.ndarray) -> float | None:
    """The gap between most of a task's times, if every other gap is a multiple of it."""
    gaps, counts = all_distinct(gaps_within(values, owner))
    if not len(gaps):
        return None
    median = np.quantile(gaps, 0.5, method="inverted_cdf", weights=counts)
    size = np.average(gaps, weights=counts * (np.abs(gaps / median - 1) < _ROUNDING))
    multiples = np.maximum(np.rint(gaps / size), 1)
    return float(f"{size:.12g}") if np.abs(gaps / size - multiples).max() < _ROUNDING else None


def _with_observed_positions(steps: Steps, clock: pd.Series) -> Steps:
    """By the week, or else by the day, if the dates span two of them."""
    places = all_distinct(_places(clock, steps.size))[0]
    for seconds in _SECONDS_IN.values():
        cycle, rest = divmod(seconds, steps.size)
        if cycle > 1 and not rest and np.ptp(places) >= 2 * cycle:
            seen = tuple(np.unique(places % int(cycle)).tolist())
            return steps._replace(cycle=int(cycle), open=seen) if len(seen) < cycle else steps
    return steps
