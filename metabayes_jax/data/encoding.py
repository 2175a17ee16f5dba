"""One column of numbers, dates or labels as standardised numbers."""

import datetime
from collections.abc import Hashable, Mapping
from decimal import Decimal
from typing import NamedTuple

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype

from ..errors import DataError, count, listing, suggestion, warn
from ..kernels.axes import AnyArray, namespace
from ..runtime.devices import gather_plain, mean_and_sd, total
from .calendar import (
    MONTH_DAYS,
    as_timestamps,
    in_utc,
    month_numbers,
    months_in_period,
    on_clock,
    parse_periods,
    zone_of,
)
from .labels import require_exact, type_mismatch, warn_of_mixed_types
from .table import Table

Label = str | int | float  # a level, as a file stores it
MAX_LEVELS, _MAX_RATINGS = 1000, 50
_SKEWED = 1.0
_DATES = ("datetime64", "datetime", "date", "period")


class Encoding(NamedTuple):
    """One column's `kind` (number, date, duration or category) and standardisation.

    A category has an indicator, with a centre, for each level after the first. Dates count
    days from `origin`, the first date in training. With a `floor`, it is the logarithm that is
    standardised; below the floor, that goes on as a straight line.

    Dates with a `zone` count on its clock. If they stand for periods of so many `months`, each
    counts from the start of its period, in months of equal length.
    """

    name: Hashable
    kind: str
    centres: list[float]
    scale: float = 1.0
    levels: list[Label] | None = None
    origin: str | None = None
    floor: float | None = None
    zone: str | None = None
    months: int = 0

    @property
    def terms(self) -> list[str]:
        if self.levels is None:
            return [str(self.name) if self.floor is None else f"log({self.name})"]
        return [f"{self.name}[{level}]" for level in self.levels[1:]]

    @property
    def factors(self) -> list["Encoding"]:
        """The columns that it is made from, as for an `Interaction`."""
        return [self]

    def design(self, raw: Mapping[Hashable, AnyArray]) -> list[AnyArray]:
        return self.standardise(raw[self.name])

    @property
    def shares(self) -> list[float]:
        """Of a category's levels, in the training rows."""
        return [1 - sum(self.centres), *self.centres]

    def with_reference(self, reference: Mapping[Hashable, object] | None) -> "Encoding":
        """With any level first that `reference` gives for it. Its text is enough to name it."""
        if not reference or self.name not in reference:
            return self
        if self.levels is None:
            raise DataError(
                f"reference names {self.name!r}, which holds {self.kind}s. If they are labels, "
                "list it in categorical."
            )
        level, texts = reference[self.name], [str(known) for known in self.levels]
        if (text := str(_label(level))) not in texts:
            text = text.removesuffix(" 00:00:00")
        if text not in texts:
            raise DataError(
                f"Column {self.name!r} has no level {level!r} to be the reference. "
                f"{suggestion(level, self.levels)}"
            )
        order = np.argsort(np.array(texts) != text, kind="stable")
        centres = [self.shares[i] for i in order[1:]]
        return self._replace(levels=[self.levels[i] for i in order], centres=centres)

    def read(self, table: Table) -> np.ndarray:
        if self.kind == "number":
            numbers = table.numbers(self.name)
            if numbers.ndim > 1:
                raise DataError(f"The model needs one number in each row of {self.name!r}.")
            return numbers
        if self.levels is not None:
            return self._codes(table)
        values = table.column(self.name)
        if kind_of(values) != self.kind and values.notna().any():
            raise DataError(
                f"Column {self.name!r} held {self.kind}s in training but is {values.dtype} here. "
                "Convert it with pandas.to_datetime or to_timedelta."
            )
        if self.kind == "date":
            values = on_clock(values, self.zone)
            origin = pd.Timestamp(self.origin).tz_localize(None)
            if self.months:
                periods = month_numbers(values) // self.months
                first = month_numbers(pd.Series([origin])) // self.months
                return (periods - first) * self.months * MONTH_DAYS
            values = values - origin
        return (pd.to_timedelta(values) / pd.Timedelta(days=1)).to_numpy(float, na_value=np.nan)

    def _codes(self, table: Table) -> np.ndarray:
        codes, found = pd.factorize(table.column(self.name))
        known = {_label(level): code for code, level in enumerate(self.levels or ())}
        places = np.array([*(known.get(_label(v), np.nan) for v in found), np.nan])
        if np.isnan(places[:-1]).any():  # older files spell dates and decimals as they printed
            present, first = np.unique(codes, return_index=True)
            for code, value in zip(present, table.raw(self.name).iloc[first]):
                if np.isnan(places[code]) and isinstance(value, datetime.date | Decimal):
                    places[code] = known.get(str(value), np.nan)
        return places[codes]

    def unseen(self, table: Table) -> str | None:
        """A phrase on the column's categories that training did not have, which read as NaN."""
        if self.levels is None or self.name not in table:
            return None
        values = table.column(self.name)
        if not (new := list(values[np.isnan(self._codes(table))].dropna().unique())):
            return None
        hint = type_mismatch(pd.Index(self.levels, dtype=object), pd.Index(new, dtype=object))
        return (
            f"{listing(new)}, not seen in training, in column {self.name!r} (its categories are "
            f"{listing(self.levels, 12)}{'.' * bool(hint)}{hint})"
        )

    def standardise(self, values: AnyArray) -> list[AnyArray]:
        if self.floor is not None:
            inside = namespace([values]).maximum(1.0 * values, self.floor)
            values = namespace([values]).log(inside) + (values - inside) / self.floor
        if self.levels is None:
            return [(values - self.centres[0]) / self.scale]
        return [(values == code) - centre for code, centre in enumerate(self.centres, 1)]

    def on_calendar(self, table: Table) -> "Encoding":
        """Of a time: on the local clock, and by the month if its dates stand for months."""
        if self.kind != "date":
            return self
        values = table.column(self.name)
        clock = on_clock(values, zone := gather_plain(zone_of(values))[0])
        months = months_in_period(values, clock, table.owner)
        origin = min(gather_plain(in_utc(clock).min().isoformat()), key=pd.Timestamp)
        found = self._replace(origin=origin, zone=zone, months=months)
        centre, scale = mean_and_sd(found.read(table), table.weights)
        return found._replace(centres=[centre], scale=scale or self.scale)

    def unskewed(self, table: Table) -> "Encoding":
        """On the log scale, if its numbers are positive and that takes away a strong skew."""
        if self.kind != "number":
            return self
        values = self.read(table).astype(float)
        if (least := min(gather_plain(float(np.fmin.reduce(values, initial=np.inf))))) <= 0:
            return self
        skew, logs = _skewness(values, table.weights), np.log(values)
        if skew < _SKEWED or abs(_skewness(logs, table.weights)) > skew / 2:
            return self
        centre, scale = mean_and_sd(logs, table.weights)
        return self._replace(centres=[centre], scale=scale, floor=least / 2)


def _skewness(values: np.ndarray, weights: np.ndarray | None) -> float:
    mean, sd = mean_and_sd(values, weights)
    return mean_and_sd(((values - mean) / (sd or np.inf)) ** 3, weights)[0]


def _label(value: object) -> Label:
    if isinstance(value, datetime.date | np.datetime64):
        time = pd.Timestamp(value)
        return str(time.tz_convert("UTC") if time.tz else time).removesuffix(" 00:00:00")
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, Decimal):
        value = int(value) if value == value.to_integral() else float(value)
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, float) and abs(value) < 2**24 and float(np.float32(value)) == value:
        return float(str(np.float32(value)))  # 0.1, whichever precision held it
    return value if isinstance(value, str | int | float) else str(value)


def kind_of(values: pd.Series) -> str:
    inferred = infer_dtype(values, skipna=True)
    if inferred in _DATES:
        return "date"
    if inferred.startswith("timedelta"):
        return "duration"
    return "category" if inferred in ("string", "boolean", "categorical", "mixed") else "number"


def has_time_zone(table: Table, name: Hashable) -> bool | None:
    """Whether a column's dates have a time zone; None if it has no dates."""
    values = table.column(name).dropna()
    if not len(values) or kind_of(values) != "date":
        return None
    values = as_timestamps(values)
    if values.dtype != object:
        return values.dt.tz is not None
    if len(found := {getattr(v, "tzinfo", None) is not None for v in values.unique()}) > 1:
        raise DataError(f"Column {name!r} mixes dates with a time zone and without. Give all one.")
    return found.pop()


def require_times(table: Table, name: Hashable) -> None:
    """Every row needs one, as its place among the others is unknown without it.

    Text such as 2024Q1 is read as dates from here on.
    """
    values = table.column(name)
    if values.ndim > 1:
        raise DataError(f"The time {name!r} must be one number or date in each row.")
    if (missing := values.isna().to_numpy()).any():
        raise DataError(
            f"The time {name!r} is missing in {table.where(np.argmax(missing))}. Fill it in, or "
            f"drop the {count(missing.sum(), 'row')} like it."
        )
    if kind_of(values) == "category" and (starts := parse_periods(values)) is not None:
        table.read_as(name, starts)
    elif kind_of(values) == "category":
        numeric = pd.to_numeric(values.astype(str), errors="coerce")
        dates = pd.to_datetime(values.astype(str), errors="coerce", format="mixed", utc=True)
        row = np.argmin((numeric.notna() | dates.notna()).to_numpy())
        raise DataError(
            f"The time {name!r} must hold numbers or dates, but {table.where(row)} has "
            f"{values.iloc[row]!r}, in a column of type {values.dtype}. Correct it, and convert "
            "the column with pandas.to_numeric or to_datetime."
        )


def learn_time(table: Table, name: Hashable) -> Encoding:
    require_times(table, name)
    if (time := learn_encoding(table, name, False)).kind == "number":
        values = np.unique(time.read(table)).astype(float)
        for spelling, digits in (
            ("202401", values),
            ("2024.01", values * 100),
            ("20240131", values // 100),
        ):
            year, month = np.divmod(digits.round(4), 100)
            dated = np.isin(month, np.arange(1, 13)) & (year >= 1900) & (year < 2100)
            if dated.all() and len({*year}) > 1 and len({*month}) > 2:
                warn(
                    f"The time {name!r} is read as a number, but looks like dates written as "
                    f"{spelling}, which jump at each new year. If so, write them as 2024-01-31."
                )
    return time


def learn_encoding(
    table: Table, name: Hashable, categorical: bool, most: int = MAX_LEVELS
) -> Encoding:
    values = table.column(name)
    if not np.any(pd.notna(values)):
        raise DataError(f"Column {name!r} has no values.")
    kind = "category" if categorical else kind_of(values)
    if kind == "category":
        found = pd.Series(values.dropna().unique(), dtype=object)
        if not categorical and not isinstance(values.dtype, pd.CategoricalDtype):
            _refuse_numbers_as_text(table, name, found)
        require_exact(name, pd.Index(found))
        warn_of_mixed_types(name, pd.Index(found))
        labels = set().union(*gather_plain([_label(value) for value in found]))
        if len(labels) > most:
            raise DataError(
                f"Column {name!r} has {len(labels):,} categories; the limit is {most:,}. "
                "Is it an id, or dates or numbers held as text?"
            )
        levels = sorted(labels, key=lambda v: (isinstance(v, str), v))
        encoding = Encoding(name, kind, [], levels=levels)
        codes = np.nan_to_num(encoding.read(table), nan=len(levels)).astype(int)
        counts = total(np.bincount(codes, table.weights, len(levels) + 1)[:-1])
        return encoding._replace(centres=(counts[1:] / counts.sum()).tolist())
    origin = None
    if kind == "date":
        first = in_utc(values).min().isoformat()
        origin = min(gather_plain(first), key=pd.Timestamp)
    encoding = Encoding(name, kind, [], origin=origin)
    centre, scale = mean_and_sd(encoding.read(table), table.weights)
    if not scale:
        warn(f"Column {name!r} is constant in training, so its effect cannot be learned.")
    return encoding._replace(centres=[centre], scale=scale or abs(centre) or 1.0)


def binary_levels(table: Table, name: Hashable) -> list[Label]:
    """The two levels of a binary target, with the event last: sorted, unless they have an order."""
    levels, dtype = learn_encoding(table, name, True).levels or [], table.column(name).dtype
    if getattr(dtype, "ordered", False):
        order = [_label(level) for level in dtype.categories]
        levels = order if len(order) == 2 else sorted(levels, key=order.index)
    elif isinstance(levels[0], bool):
        levels = [False, True]
    if len(levels) != 2:
        raise DataError(
            f"A bernoulli target needs two levels, but {name!r} has {len(levels)}: "
            f"{listing(levels)}."
        )
    return levels


def ordered_levels(table: Table, name: Hashable) -> list[Label]:
    """The levels of an ordinal target, from the lowest: numbers, or ordered categories."""
    values = table.column(name)
    if getattr(values.dtype, "ordered", False):
        levels = [_label(level) for level in values.dtype.categories]
    elif kind_of(values) == "number":
        levels = learn_encoding(table, name, True).levels or []
    else:
        row = np.argmax(values.notna().to_numpy())
        raise DataError(
            f"Column {name!r} is {str(values.iloc[row])!r} in {table.where(row)}, but its labels "
            f"({listing(values.dropna().unique(), 8)}) have no order. Use numbers, or give the "
            "order: pandas.Categorical(column, levels, ordered=True), a Polars Enum, or --levels."
        )
    if not 2 <= len(levels) <= _MAX_RATINGS:
        raise DataError(
            f"An ordinal target needs from 2 to {_MAX_RATINGS} levels, but {name!r} has "
            f"{len(levels):,}: {listing(levels)}. Group its values, or choose another family."
        )
    return levels


def _refuse_numbers_as_text(table: Table, name: Hashable, found: pd.Series) -> None:
    numeric = pd.to_numeric(found.astype(str), errors="coerce").notna()
    if numeric.mean() > 0.5:
        try:
            table.numbers(name)
            problem = f"Column {name!r} holds numbers as text; convert it with pandas.to_numeric."
        except DataError as error:
            problem = str(error)
        raise DataError(f"{problem} If its values are labels, list it in categorical.")
