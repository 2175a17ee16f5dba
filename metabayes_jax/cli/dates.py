"""Dates as people write them. Each function takes a column's distinct cells, indexed by row.

`strptime` reads them, in strict formats. Lenient parsers take a thirteenth month for the day,
choose the century by today's date, and reverse or drop zones.
"""

import calendar
import re
from datetime import datetime, timedelta

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ..data.calendar import parse_periods, zone_with_offsets
from ..errors import DataError, warn
from .sheets import CellError

# These tell dates from labels, so they also match faulty dates, which are then refused.
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DAY, _YEAR = r"\d\d?(?:st|nd|rd|th|\.)?", r"'?(?:\d{4}|\d\d)"
_COMPACT = r"(?:19|20)\d\d(?:0[1-9]|1[0-2])(?:0[1-9]|[12]\d|3[01])"
_WEEKDAY = r"(?:(?:mon|tues?|wed(?:nes)?|thu(?:rs?)?|fri|sat(?:ur)?|sun)(?:day)?\.?,? )?"
_DATE = (
    rf"\d{{4}}[-/.] ?\d\d?[-/.] ?\d\d?\.?|\d\d?[-/.] ?\d\d?[-/.] ?{_YEAR}|{_COMPACT}"
    rf"|{_DAY}(?:[-/ ]| of )?{_MONTH},?[-/ ]?{_YEAR}|{_MONTH}[-/ ]{_DAY}(?:,? |[-/,]){_YEAR}"
    rf"|\d{{4}}[-/ ]{_MONTH}[-/ ]{_DAY}|{_MONTH}[-/ ]'?\d\d?|\d\d?[-/ ]{_MONTH}"
)
_TIME = (
    r"(?:t\d.*|,? \d\d?[.h]?\d\d.*|,? (?:at |- )?\d\d?(?::\d| ?[ap]\.?m).*"
    r"|:\d\d:\d\d:\d\d.*| ?(?:z|utc.*|gmt.*|[+-]\d\d:\d\d))?"
)
_WHOLE_MONTH = (
    rf"\d{{4}}[-/](?:0[1-9]|1[0-2])|(?:0?[1-9]|1[0-2])[-/]\d{{4}}"
    rf"|\d{{4}}[-/ ]{_MONTH}|{_MONTH},?[-/ ]\d{{4}}"
)
_ENGLISH = rf"(?P<month>{_WHOLE_MONTH})|{_WEEKDAY}(?P<date>{_DATE})(?P<time>{_TIME})"
_FOREIGN = (
    rf"(?:\pL{{2,9}}\.?,? )?\d\d?\.?[- ](?:de )?\S{{3,10}}[- ](?:de )?\d{{4}}{_TIME}"
    rf"|\pL{{2,9}}\.?,? {_MONTH}[-/ ]{_DAY},?[-/ ]\d{{4}}{_TIME}|\d{{4}} ?[年년].*"
)
_CLOCK_AND_ZONE = (
    r"(?:(?:[t:]|,? (?:at |- )?)(?P<clock>\d[\d:h]*(?:[.,]\d*)?)"
    r" ?(?:(?P<half>[ap])(?:\.? ?m)?\b\.?)?)?(?P<zone> \D.*|[^\d:.,t ].*)?"
)
# A name may follow an offset, as in "+0200 CEST" or "+02:00[Europe/Oslo]", and adds nothing to it.
_OFFSET = re.compile(
    r" ?\(?(?:z|utc?|gmt|(?:utc?|gmt)? ?([+-])(\d\d?)(?::?([0-5]\d))?)\)?"
    r"(?(1)(?: (?:[a-z]{3,5}|\(.*\))|\[.*\])?)"
)

# No date fits two of these formats, or one of them and one of an order's.
_FORMATS = (
    *("%Y %m %d", "%Y%m%d", "%Y %m", "%m %Y"),
    *("%d %b %Y", "%b %d %Y", "%b %d %y", "%Y %b %d", "%Y %b", "%b %Y"),
)
_ORDERS = {
    "dmy": ("%d %m %Y", "%d %m %y", "%d %b %y"),
    "mdy": ("%m %d %Y", "%m %d %y", "%d %b %y"),
    "ymd": ("%y %m %d", "%y %b %d"),
}
_ABBREVIATED = {name.lower(): name[:3] for name in (*calendar.month_name[1:], "Sept")}
_CLOCKS = ("%H:%M:%S", "%H:%M", "%H:%M:%S.%f", "%H")
_ADVICE = "Write it like 2024-01-31. If the values are labels, list the column in --categorical."


def look_like_dates(cells: pd.Series, is_time: bool = False) -> bool:
    """A period such as 2024Q1 is a label, unless its column `is_time`."""
    sample = cells.iloc[:1000]
    if is_time and parse_periods(sample) is not None:
        return True
    if sample.str.isdigit().all():
        return len(cells) > 0 and bool(cells.str.fullmatch(_COMPACT).all())
    return bool(_groups(_tidy(sample), f"{_ENGLISH}|{_FOREIGN}")["date"].notna().mean() > 0.5)


def parse_dates(cells: pd.Series, order: str | None, local: bool = False) -> pd.Series:
    """With no zone unless the cells have one.

    They are then in UTC, or if `local` on their own clock. `order` is dmy, mdy or ymd.
    """
    if cells.empty:
        return pd.Series(dtype="M8[us]")
    if (starts := parse_periods(cells)) is not None:
        return starts.astype("M8[us]")
    parts = _groups(_tidy(cells), _ENGLISH)
    _require(cells, parts["date"].notna(), f"is not one. {_ADVICE}")
    written = parts["month"] + parts["date"]
    days = _days(cells, written.drop_duplicates(), order)
    time = _groups(parts["time"], _CLOCK_AND_ZONE)
    clock = _time_of_day(time["clock"], time["half"])
    _require(cells, clock.notna(), "has no valid time of day. Write it like 2024-01-31 14:30.")
    dates = written.map(days).astype("M8[us]") + clock
    if not (zoned := time["zone"] != "").any():
        return dates
    offsets = time["zone"].map({zone: _offset(zone) for zone in time["zone"].unique()})
    advice = "Write UTC or an offset such as +01:00: an abbreviation can stand for several zones."
    _require(cells, offsets.notna() | ~zoned, f"has a zone that is not read. {advice}")
    other = f"{cells[zoned.idxmax()]!r} in row {zoned.idxmax()}"
    advice = "Give a zone in every row, or in none."
    _require(cells, zoned, f"has no time zone, while {other} has one. {advice}")
    instants = (dates - (offsets := offsets.astype("m8[us]"))).dt.tz_localize("UTC")
    return instants.dt.tz_convert(zone_with_offsets(instants, offsets)) if local else instants


def _require(cells: pd.Series, valid: pd.Series, problem: str) -> None:
    if not valid.all():
        row = valid.idxmin()
        found = f"{cells[row]!r} in row {row}"
        raise CellError(f"Column {cells.name!r} holds dates, but {found} {problem}", row)


def _tidy(cells: pd.Series) -> pd.Series:
    """In lower case, with single plain spaces and plain hyphens, and the year before the time."""
    cells = cells.str.lower().str.replace("[\\s\u00a0\u2009\u202f]+", " ", regex=True)
    cells = cells.str.replace("[\u2010-\u2013\u2212]", "-", regex=True)
    return cells.str.replace(r"^(\D+ \d\d?)( \d\d?:\d\d.*)( \d{4})$", r"\1\3\2", regex=True)


def _groups(cells: pd.Series, pattern: str) -> pd.DataFrame:
    """As `str.extract`, which is many times slower. A group that is not used is empty."""
    found = pc.extract_regex(pa.array(cells).cast(pa.string()), f"^(?:{pattern})$")
    groups = {group.name: pc.struct_field(found, group.name) for group in found.type}
    text = {pa.string(): pd.StringDtype("pyarrow")}
    return pa.table(groups).to_pandas(types_mapper=text.get).set_axis(cells.index)


def _days(cells: pd.Series, dates: pd.Series, order: str | None) -> pd.Series:
    """The day that each of the distinct `dates` stands for, indexed by its text."""
    fields = dates.astype(object).map(_spaced)
    if (numeric := fields.str.fullmatch(r"\d\d? \d\d? \d+")).any():
        order = order or _proven_order(cells, fields[numeric])
    days = pd.Series(pd.NaT, dates.index, "M8[us]")
    for form in (*_ORDERS[order or "dmy"], *_FORMATS):
        left = fields[days.isna()]
        days = days.fillna(pd.Series([_day(text, form) for text in left], left.index, "M8[us]"))
    _require(cells, days.notna() | ~numeric, f"is not one in the order {order}. {_ADVICE}")
    _require(cells, days.notna(), f"is not one. {_ADVICE}")

    # POSIX, as `strptime` does, puts 50 to 68 in the 2000s. The standard for e-mail does not.
    years = days.dt.year[~fields.str.contains(r"\d{4}")]
    problem = "has a year that could be in the 1900s or the 2000s. Write years with four digits."
    _require(cells, years < 2050, problem)
    if (years >= 2030).any():
        row = (years >= 2030).idxmax()
        warn(
            f"In column {cells.name!r}, {cells[row]!r} (row {row}) is read as the year "
            f"{years[row]}. If it is {years[row] - 100}, write years with four digits."
        )
    return days.set_axis(dates)


def _spaced(date: str) -> str:
    """Its numbers and its month's abbreviation, with spaces between them."""
    return " ".join(_ABBREVIATED.get(word, word) for word in re.findall(r"\d+|[a-z]{3,}", date))


def _day(fields: str, form: str) -> datetime | None:
    try:
        return datetime.strptime(fields, form)  # before version 3, pandas has no year before 1677
    except ValueError:
        return None


def _proven_order(cells: pd.Series, fields: pd.Series) -> str:
    """The order of dates such as 01/02/2024, if any of them shows it."""
    first, second, _ = fields.str.split(expand=True).to_numpy(int).T
    short = ~fields.str.contains(r"\d{4}")
    if (second > 12).any():
        return "mdy"
    if not short.any() and ((first > 12).any() or (first == second).all()):
        return "dmy"
    row = fields.index[np.argmax(short | (first != second))]
    raise DataError(
        f"Column {cells.name!r} has the date {cells[row]!r} in row {row}, and no row shows which "
        f"part is the day. Give --date-order dmy{', mdy or ymd' if short.any() else ' or mdy'}."
    )


def _time_of_day(clock: pd.Series, half: pd.Series) -> pd.Series:
    """The time since midnight, or NaT. `half` is a, p or empty. 24:00 is the end of the day."""
    clock = clock.mask((clock == "").fillna(False), "0").str.replace(",", ".")
    clock = clock.str.replace(r"^(\d\d)(\d\d)(\d\d)", r"\1:\2:\3", regex=True)
    clock = clock.str.replace(r"^(\d\d)(\d\d)", r"\1:\2", regex=True).str.replace("h", ":")
    clock = clock.mask((half != "").fillna(False), clock.str.replace("^0+:", "12:", regex=True))
    codes, texts = pd.factorize((clock + half).fillna(""))
    found = np.full(len(texts), "NaT", "m8[us]")
    found[np.asarray(texts.str.fullmatch(r"24(?::00)*(?:\.0*)?"), bool)] = np.timedelta64(1, "D")
    for form in (*_CLOCKS, *(form.replace("%H", "%I") + "%p" for form in _CLOCKS)):
        left = np.isnat(found) & ~np.asarray(texts.str.contains(r":6\d"), bool)  # no leap seconds
        spelled = texts[left] + "m" * form.endswith("%p")
        read = pd.to_datetime(spelled, format=form, errors="coerce")
        found[left] = (read - read.normalize()).to_numpy()
    return pd.Series(found[codes], clock.index)


def _offset(zone: str) -> timedelta | None:
    """How far it is ahead of UTC: `GMT+2` and `+02:00` are both two hours."""
    if not (found := _OFFSET.fullmatch(zone)):
        return None
    sign, hours, minutes = found.groups("0")
    offset = timedelta(hours=int(sign + hours), minutes=int(sign + minutes))
    return offset if timedelta(hours=-12) <= offset <= timedelta(hours=14) else None
