"""Seasons: those that a user names, those chosen for dates, and each row's phase."""

import datetime
from collections.abc import Iterable, Sequence
from functools import cache
from typing import TypeAlias, cast

import numpy as np
import pandas as pd

from ..errors import DataError, require_choice, require_positive
from ..kernels.axes import AnyArray, namespace
from ..runtime.devices import gather
from .calendar import DAY, MONTH_DAYS, gaps_within
from .encoding import Encoding
from .table import Table

Period: TypeAlias = float | str | datetime.timedelta | np.timedelta64  # as a user gives it
Season: TypeAlias = float | str  # a name among `DAYS_IN`, or a period in the units of time

AUTO = "auto"
DAYS_IN = {"day": 1.0, "week": 7.0, "month": MONTH_DAYS, "year": 365.25}
_MOST_HARMONICS = 12
_CYCLES = 1.5  # that the times must span, for a season that was not asked for


def checked_seasons(given: Period | Sequence[Period] | None) -> tuple[Period, ...]:
    periods = cast(Sequence[Period], given if pd.api.types.is_list_like(given) else [given])
    found: list[Period] = []
    for period in (period for period in periods if period is not None):
        if isinstance(period, str):
            require_choice("season", period.lower(), [AUTO, *DAYS_IN])
            found.append(period.lower())
        elif isinstance(period, datetime.timedelta | np.timedelta64):
            require_positive("Each season", pd.Timedelta(period) / DAY)
            found.append(pd.Timedelta(period))
        else:
            require_positive("Each season", period)
            found.append(float(period))
    return tuple(dict.fromkeys(found))


def length(season: Period) -> float:
    """In the units of time, which are days for dates."""
    if isinstance(season, str):
        return DAYS_IN[season]
    return season if isinstance(season, float) else pd.Timedelta(season) / DAY


def resolved_seasons(given: Iterable[Period], time: Encoding, table: Table) -> dict[Season, int]:
    """Each season, with as many harmonics as the times can resolve (their Nyquist frequency)."""
    values, found = time.read(table).astype(float), dict[Season, int]()
    finest = median_gap(values, 0 * table.owner)
    for period in (period for period in given if period != AUTO):
        _require_usable(period, time, finest)
        found[period if isinstance(period, str) else length(period)] = _harmonics(period, finest)
    if AUTO in given and time.kind == "date":
        # The rows of one task must resolve it, or every table of visits would have a weekly season.
        gap = median_gap(values, table.owner)
        span = np.ptp(gather(np.array([values.min(), values.max()])))
        for name, days in DAYS_IN.items():
            asked = any(np.isclose(length(season), days, rtol=0.01) for season in found)
            if _harmonics(name, gap) and span + gap >= _CYCLES * days and not asked:
                found[name] = _harmonics(name, gap)
    return found


def phases(season: Season, time: Encoding, values: AnyArray) -> AnyArray:
    """The angle of each of the `values`, which are as `time` reads them."""
    if season == "month" and time.kind == "date":  # months differ in length
        starts = _month_starts(time.origin)
        return 2 * np.pi * (namespace([values]).interp(values, starts, np.arange(len(starts))) % 1)
    return 2 * np.pi * ((values - time.centres[0]) / length(season) % 1)


@cache
def _month_starts(origin: str) -> np.ndarray:
    """In days from the origin, for two centuries on each side of it."""
    first = pd.Timestamp(origin).tz_localize(None).to_datetime64().astype("M8[s]")
    months = first.astype("M8[M]") + np.arange(-2400, 2400)
    return (months.astype("M8[s]") - first) / np.timedelta64(1, "D")


def median_gap(values: np.ndarray, owner: np.ndarray) -> float:
    """Between the distinct times of one owner. It is infinite if none has two."""
    gaps = gaps_within(values, owner)
    return float(gather(np.array(np.median(gaps) if len(gaps) else np.inf)).min())


def _harmonics(period: Period, gap: float) -> int:
    return min(int(length(period) / gap / 2 + 0.05), _MOST_HARMONICS)


def _require_usable(period: Period, time: Encoding, gap: float) -> None:
    dated, name = time.kind != "number", time.name
    if isinstance(period, str) and not dated:
        raise DataError(
            f"season={period!r} needs dates, but column {name!r} holds numbers. Give the period as "
            "a number, such as 12 for months that are numbered."
        )
    shown = repr(period) if isinstance(period, str) else f"{length(period):g}"
    as_steps, unit = length(period) * gap, " days" * dated
    counted = [k for k in ("day", "week", "year") if np.isclose(as_steps, DAYS_IN[k], 0.01)]
    is_named = np.isclose(length(period), [*DAYS_IN.values()], rtol=0.01).any()
    if dated and counted and isinstance(period, float) and not is_named:
        raise DataError(
            f"season={shown} would be {shown} days, as column {name!r} holds dates, but {shown} of "
            f"its steps make one {counted[0]}. Write season={counted[0]!r}, or for {shown} days a "
            "Timedelta."
        )
    if not _harmonics(period, gap):
        raise DataError(
            f"season={shown}{unit * isinstance(period, float)} is too short for column {name!r}, "
            f"whose times are {gap:g}{unit} apart. Give it in the units of time, or for dates by "
            "its name, such as 'year'."
        )
