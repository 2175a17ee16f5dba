"""Dates as people write them. Each function takes a column's distinct cells, indexed by row.

Every part of a cell must match a pattern here. Lenient parsers are not used: they take a thirteenth
month for the day, choose the century by today's date, and reverse or drop zones.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ..errors import DataError, warn
from .sheets import CellError

_NAMES = (
    *("january", "february", "march", "april", "may", "june"),
    *("july", "august", "september", "october", "november", "december"),
)
_MONTHS = {
    spelling: number
    for number, name in enumerate(_NAMES, 1)
    for spelling in (name, name[:3], f"{number}", f"{number:02}")
} | {"sept": 9}

_MONTH = rf"(?P<month>(?:{'|'.join(name[:3] for name in _NAMES)})[a-z]*)\.?"
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th|\.)?"
_YEAR = r"(?P<year>\d{4})"
_ANY_YEAR = r"'?(?P<year>\d{4}|\d\d)"
_WEEKDAY = r"(?:(?:mon|tues?|wed(?:nes)?|thu(?:rs?)?|fri|sat(?:ur)?|sun)(?:day)?\.?,? )?"
_COMPACT = r"(?P<year>(?:19|20)\d\d)(?P<month>0[1-9]|1[0-2])(?P<day>0[1-9]|[12]\d|3[01])"
_BEFORE_TIME = r"(?:[t:]|,? (?:at |- )?)"
# Whatever starts like a time or a zone, so that a faulty one is refused and is not a label.
_TIME = (
    r"(?P<time>t\d.*|,? \d\d?[.h]?\d\d.*|,? (?:at |- )?\d\d?(?::\d| ?[ap]\.?m).*"
    r"|:\d\d:\d\d:\d\d.*| ?(?:z|utc.*|gmt.*|[+-]\d\d:\d\d))?"
)
_FORMS = (
    rf"{_WEEKDAY}{_YEAR}[-/.] ?(?P<month>\d\d?)[-/.] ?(?P<day>\d\d?)\.?{_TIME}",
    rf"{_WEEKDAY}(?P<first>\d\d?)[-/.] ?(?P<second>\d\d?)[-/.] ?{_ANY_YEAR}{_TIME}",
    rf"{_WEEKDAY}(?P<lead>{_DAY})(?:[-/ ]| of )?{_MONTH},?[-/ ]?{_ANY_YEAR}{_TIME}",
    rf"{_WEEKDAY}{_MONTH}[-/ ]{_DAY}(?:,? |[-/,]){_ANY_YEAR}{_TIME}",
    rf"{_WEEKDAY}{_MONTH} {_DAY}(?P<time> \d\d?:\d\d.*) {_YEAR}",
    rf"{_YEAR}[-/ ]{_MONTH}(?:[-/ ]{_DAY}{_TIME})?",
    rf"{_COMPACT}{_TIME}",
    rf"{_YEAR}[-/](?P<month>0[1-9]|1[0-2])",
    rf"(?P<month>0?[1-9]|1[0-2])[-/]{_YEAR}",
    rf"{_MONTH},?[-/ ]{_YEAR}",
)
# These are plainly meant as dates, but lack a year or have a word that is not read.
_UNREADABLE = (
    rf"{_MONTH}[-/ ]'?\d\d?{_TIME}",
    rf"\d\d?[-/ ]{_MONTH}{_TIME}",
    rf"(?:\pL{{2,9}}\.?,? )?\d\d?\.?[- ](?:de )?\S{{3,10}}[- ](?:de )?\d{{4}}{_TIME}",
    rf"\pL{{2,9}}\.?,? {_MONTH}[-/ ]{_DAY},?[-/ ]\d{{4}}{_TIME}",
    r"\d{4} ?[年년].*",
)
_FRACTION = r"(?:[.,]\d*)?"
_HALF = r" ?(?:(?P<half>[ap])(?:\.? ?m)?\b\.?)?"
_ZONE = r"(?P<zone> \D.*|[^\d:.,t ].*)?"
_CLOCKS = (
    rf"(?:{_BEFORE_TIME}(?P<hours>\d\d?)"
    rf"(?:[:h](?P<minutes>\d\d?)(?::(?P<seconds>\d\d?{_FRACTION}))?)?{_HALF})?{_ZONE}",
    rf"{_BEFORE_TIME}(?P<hours>\d\d)(?P<minutes>\d\d)(?P<seconds>\d\d{_FRACTION})?{_HALF}{_ZONE}",
)
# A name may follow an offset, as in "+0200 CEST" or "+02:00[Europe/Oslo]", and adds nothing to it.
_ZONES = (
    r" ?\(?(?:z|utc?|gmt)\)?",
    r" ?\(?(?:utc?|gmt)? ?(?P<sign>[+-])(?P<hours>\d\d?)(?::?(?P<minutes>\d\d))?\)?"
    r"(?: (?:[a-z]{3,5}|\(.*\))|\[.*\])?",
)
_FIELDS = ("year", "month", "day", "first", "second", "lead", "time")
# Two-digit years below these are in the 2000s, and those above in the 1900s, both in POSIX and in
# the standard for e-mail. The two disagree on these.
_AMBIGUOUS = range(50, 69)
_ADVICE = "Write it like 2024-01-31. If the values are labels, list the column in --categorical."
_NO_SUCH_TIME = "has no valid time of day. Write it like 2024-01-31 14:30."


class _Column(NamedTuple):
    name: str
    cells: pd.Series

    def require(self, valid: np.ndarray, problem: str) -> None:
        if not valid.all():
            row = self.cells.index[np.argmin(valid)]
            found = f"{self.cells[row]!r} in row {row}"
            raise CellError(f"Column {self.name!r} holds dates, but {found} {problem}", row)


def _plain(cells: pd.Series) -> pd.Series:
    """In lower case, with single plain spaces and plain hyphens."""
    cells = cells.str.lower().str.replace("[\\s\u00a0\u2009\u202f]+", " ", regex=True)
    return cells.str.replace("[\u2010-\u2013\u2212]", "-", regex=True)


def _parts(
    cells: pd.Series, patterns: Sequence[str], fields: Sequence[str] = ("cell",)
) -> pd.DataFrame:
    """The groups of the first pattern that fits each cell. Cells that none fits are left out."""
    pieces, rows, left = [], [], cells
    for pattern in patterns:
        # Arrow does this many times faster than pandas' `str.extract`.
        found = pc.extract_regex(pa.array(left).cast(pa.string()), f"^(?P<cell>{pattern})$")
        fits, found = np.asarray(found.is_valid()), found.drop_null()
        groups = {group.name: pc.struct_field(found, group.name) for group in found.type}
        pieces.append(pa.table({k: groups.get(k, pa.repeat("", len(found))) for k in fields}))
        rows.append(left.index[fits])
        if (left := left[~fits]).empty:
            break
    frame = pa.concat_tables(pieces).to_pandas(types_mapper=pd.ArrowDtype)
    return frame.set_axis(np.concatenate(rows)).sort_index()


def _has(field: pd.Series) -> np.ndarray:
    return np.asarray(field != "", bool)


def _number(field: pd.Series, absent: int = 0) -> np.ndarray:
    text = pa.array(field.mask(~_has(field), str(absent)).str.replace(",", "."))
    return np.asarray(text.cast(pa.float64()))


def look_like_dates(cells: pd.Series) -> bool:
    sample = cells.iloc[:1000]
    if sample.str.isdigit().all():
        return len(_parts(cells, [_COMPACT])) == len(cells) > 0
    return len(_parts(_plain(sample), _FORMS + _UNREADABLE)) > len(sample) / 2


def parse_dates(name: str, cells: pd.Series, order: str | None) -> pd.Series:
    """Dates in UTC if the cells have zones, else with no zone. `order` is dmy, mdy or ymd."""
    column = _Column(name, cells)
    parts = _parts(_plain(cells), _FORMS, _FIELDS)
    column.require(cells.index.isin(parts.index), f"is not one. {_ADVICE}")
    days = _days(column, parts, order)
    clock = _parts(parts["time"], _CLOCKS, ("hours", "minutes", "seconds", "half", "zone"))
    column.require(cells.index.isin(clock.index), _NO_SUCH_TIME)
    seconds = _time_of_day(column, clock) - _offsets(column, clock["zone"])
    dates = pd.Series(days + np.rint(seconds * 1e6).astype("m8[us]"), cells.index)
    return dates.dt.tz_localize("UTC") if _has(clock["zone"]).any() else dates


def _days(column: _Column, parts: pd.DataFrame, order: str | None) -> np.ndarray:
    year, month, day = parts["year"], parts["month"], parts["day"]
    if (numeric := _has(parts["first"])).any():
        written = parts["first"], parts["second"], parts["year"]
        chosen = order or _proven_order(column, parts[numeric])
        year, month, day = (
            field.mask(numeric, written[chosen.index(letter)])
            for field, letter in zip((year, month, day), "ymd")
        )
    if order == "ymd":
        swapped = _has(parts["lead"]) & np.asarray(year.str.len() == 2, bool)
        year, day = year.mask(swapped, day), day.mask(swapped, year)
    names = month.unique()
    months = np.array([_MONTHS.get(name, 0) for name in names])[pd.Index(names).get_indexer(month)]
    years, short = _number(year).astype(int), np.asarray(year.str.len() <= 2, bool)
    years[short] += np.where(years[short] < _AMBIGUOUS.start, 2000, 1900)
    first = (12 * (years - 1970) + months - 1).astype("M8[M]")
    days = first + (_number(day, 1) - 1).astype("m8[D]")
    real = (years > 0) & (months > 0) & (days.astype("M8[M]") == first)
    if numeric.any():
        column.require(real | ~numeric, f"is not one in the order {chosen}. {_ADVICE}")
    column.require(real, f"is not one. {_ADVICE}")
    _check_centuries(column, years, short)
    return days.astype("M8[us]")


def _proven_order(column: _Column, parts: pd.DataFrame) -> str:
    first, second = _number(parts["first"]), _number(parts["second"])
    short = np.asarray(parts["year"].str.len() == 2, bool)
    if (second > 12).any():
        return "mdy"
    if not short.any() and ((first > 12).any() or (first == second).all()):
        return "dmy"
    row = parts.index[np.argmax(short | (first != second))]
    raise DataError(
        f"Column {column.name!r} has the date {column.cells[row]!r} in row {row}, and no row "
        "shows which part is the day. Give --date-order "
        f"dmy{', mdy or ymd' if short.any() else ' or mdy'}."
    )


def _check_centuries(column: _Column, years: np.ndarray, short: np.ndarray) -> None:
    column.require(
        ~(short & np.isin(years % 100, _AMBIGUOUS)),
        "has a year that could be in the 1900s or the 2000s. Write years with four digits.",
    )
    if (late := short & (years >= 2030)).any():
        first = np.argmax(late)
        warn(
            f"In column {column.name!r}, {column.cells.iloc[first]!r} (row "
            f"{column.cells.index[first]}) is read as the year {years[first]}. If it is "
            f"{years[first] - 100}, write years with four digits."
        )


def _time_of_day(column: _Column, clock: pd.DataFrame) -> np.ndarray:
    """In seconds. 12 AM is the start of the day, and 24:00 is its end."""
    hours, minutes, seconds = (_number(clock[name]) for name in ("hours", "minutes", "seconds"))
    twelve, afternoon = _has(clock["half"]), np.asarray(clock["half"] == "p", bool)
    total = 3600 * np.where(twelve, hours % 12 + 12 * afternoon, hours) + 60 * minutes + seconds
    real = (total <= 86400) & (minutes < 60) & (seconds < 60) & ~(twelve & (hours > 12))
    column.require(real, _NO_SUCH_TIME)
    return total


def _offsets(column: _Column, zones: pd.Series) -> np.ndarray:
    """Seconds ahead of UTC: `GMT+2` and `+02:00` are both two hours."""
    if not (zoned := _has(zones)).any():
        return np.zeros(len(zones))
    parts = _parts(zones, ("", *_ZONES), ("sign", "hours", "minutes"))
    unread = (
        "has a zone that is not read. Write UTC or an offset such as +01:00: an abbreviation can "
        "stand for several zones."
    )
    column.require(zones.index.isin(parts.index), unread)
    minutes = _number(parts["minutes"])
    sign = np.where(np.asarray(parts["sign"] == "-", bool), -1, 1)
    offsets = sign * (3600 * _number(parts["hours"]) + 60 * minutes)
    column.require((minutes < 60) & (offsets >= -12 * 3600) & (offsets <= 14 * 3600), unread)
    first = zones.index[np.argmax(zoned)]
    column.require(
        zoned,
        f"has no time zone, while {column.cells[first]!r} in row {first} has one. Give a zone in "
        "every row, or in none.",
    )
    return offsets
