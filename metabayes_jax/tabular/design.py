"""The encodings and scalings that `Regression` learns from its training table."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype

from ..data.labels import require_exact, type_mismatch, warn_of_mixed_types
from ..data.screening import no_events, redundant_columns, separation
from ..data.table import Table
from ..data.tasks import Rows
from ..errors import DataError, ModelError, listing, warn
from ..model.program import Program
from ..model.schema import Raw, Schema, namespace
from ..runtime.devices import gather_plain, total
from .regression import CONTINUOUS, Predictor, Regression

MAX_LEVELS = 1000
_DATES = ("datetime64", "datetime", "date")


class Encoding(NamedTuple):
    """One column's `kind` (number, date, duration or category) and standardisation.

    A category has an indicator, with a centre, for each level after the first. Dates count
    days from `origin`, the first date in training.
    """

    name: Any
    kind: str
    centres: list[float]
    scale: float = 1.0
    levels: list[Any] | None = None
    origin: str | None = None

    @property
    def terms(self) -> list[str]:
        if self.levels is None:
            return [str(self.name)]
        return [f"{self.name}[{level}]" for level in self.levels[1:]]

    def read(self, table: Table) -> np.ndarray:
        if self.kind == "number":
            numbers = table.numbers(self.name)
            if numbers.ndim > 1:
                raise DataError(f"Regression needs one number in each row of {self.name!r}.")
            return numbers
        values = table.column(self.name)
        if self.levels is not None:
            codes, found = pd.factorize(values)
            known = {level: code for code, level in enumerate(self.levels)}
            return np.array([*(known.get(_label(v), np.nan) for v in found), np.nan])[codes]
        if _kind(values) != self.kind and values.notna().any():
            raise DataError(
                f"Column {self.name!r} held {self.kind}s in training but is {values.dtype} here. "
                "Convert it with pandas.to_datetime or to_timedelta."
            )
        if self.kind == "date":
            values = pd.to_datetime(values, utc=True) - pd.Timestamp(self.origin)
        return (pd.to_timedelta(values) / pd.Timedelta(days=1)).to_numpy(float, na_value=np.nan)

    def unseen(self, table: Table) -> str | None:
        """A phrase on the column's categories that training did not have, which read as NaN."""
        if self.levels is None or self.name not in table:
            return None
        known = set(self.levels)
        if not (
            new := [v for v in table.column(self.name).dropna().unique() if _label(v) not in known]
        ):
            return None
        hint = type_mismatch(pd.Index(self.levels, dtype=object), pd.Index(new, dtype=object))
        return (
            f"{listing(new)}, not seen in training, in column {self.name!r} (its categories are "
            f"{listing(self.levels, 12)}{'.' * bool(hint)}{hint})"
        )

    def standardise(self, values: Any) -> list[Any]:
        if self.levels is None:
            return [(values - self.centres[0]) / self.scale]
        return [(values == code) - centre for code, centre in enumerate(self.centres, 1)]


def _label(value: Any) -> Any:
    """A level as it is stored in a file."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value if isinstance(value, str | int | float) else str(value)


def _kind(values: Any) -> str:
    inferred = infer_dtype(values, skipna=True)
    if inferred in _DATES:
        return "date"
    if inferred.startswith("timedelta"):
        return "duration"
    return "category" if inferred in ("string", "boolean", "categorical", "mixed") else "number"


def _zoned(table: Table, name: Any) -> bool | None:
    """Whether a column's dates have a time zone; None if it has no dates."""
    values = table.column(name).dropna()
    if not len(values) or _kind(values) != "date":
        return None
    if values.dtype != object:
        return values.dt.tz is not None
    if len(found := {getattr(v, "tzinfo", None) is not None for v in values.unique()}) > 1:
        raise DataError(f"Column {name!r} mixes dates with a time zone and without. Give all one.")
    return found.pop()


def _learn(table: Table, name: Any, categorical: bool) -> Encoding:
    values = table.column(name)
    if not np.any(pd.notna(values)):
        raise DataError(f"Column {name!r} has no values.")
    kind = "category" if categorical else _kind(values)
    if kind == "category":
        found = pd.Series(values.dropna().unique(), dtype=object)
        if not categorical and not isinstance(values.dtype, pd.CategoricalDtype):
            _refuse_numbers_as_text(table, name, found)
        require_exact(name, pd.Index(found))
        warn_of_mixed_types(name, pd.Index(found))
        labels = set().union(*gather_plain([_label(value) for value in found]))
        if len(labels) > MAX_LEVELS:
            raise DataError(
                f"Column {name!r} has {len(labels):,} categories; the limit is {MAX_LEVELS:,}. "
                "Is it an id, or dates or numbers held as text?"
            )
        levels = sorted(labels, key=lambda v: (isinstance(v, str), v))
        encoding = Encoding(name, kind, [], levels=levels)
        codes = encoding.read(table)
        counts = total(np.bincount(codes[~np.isnan(codes)].astype(int), minlength=len(levels)))
        return encoding._replace(centres=(counts[1:] / counts.sum()).tolist())
    origin = None
    if kind == "date":
        first = pd.to_datetime(values, utc=True).min().isoformat()
        origin = min(gather_plain(first), key=pd.Timestamp)
    encoding = Encoding(name, kind, [], origin=origin)
    centre, scale = _moments(encoding.read(table))
    if not scale:
        warn(f"Column {name!r} is constant in training, so its effect cannot be learned.")
    return encoding._replace(centres=[centre], scale=scale or abs(centre) or 1.0)


def _outcomes(table: Table, name: Any) -> list[Any]:
    """The two levels of a binary target, with the event last: sorted, unless they have an order."""
    levels, dtype = _learn(table, name, True).levels or [], table.column(name).dtype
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


def _refuse_numbers_as_text(table: Table, name: Any, found: pd.Series) -> None:
    numeric = pd.to_numeric(found.astype(str), errors="coerce").notna()
    if numeric.mean() > 0.5:
        try:
            table.numbers(name)
            problem = f"Column {name!r} holds numbers as text; convert it with pandas.to_numeric."
        except DataError as error:
            problem = str(error)
        raise DataError(f"{problem} If its values are labels, list it in categorical.")


def _moments(values: np.ndarray) -> tuple[float, float]:
    """The mean and SD of the values that are present, over all processes."""
    if values.dtype.kind == "f" and np.isnan(values).any():
        values = values[~np.isnan(values)]
    n, first = total(np.array([len(values), values.sum(dtype=float)]))
    mean = first / max(n, 1)
    deviations = values - mean
    sd = np.sqrt(total(np.einsum("i,i", deviations, deviations)) / max(n, 1))
    return float(mean), float(sd if sd > 1e-14 * abs(mean) else 0.0)


@dataclass(frozen=True, eq=False)
class Design(Schema):
    """A `Regression` bound to its training table.

    Attributes:
        target: Standardises the linear predictor.
        zoned: Whether each column of dates had a time zone. Older files do not say.
    """

    model: Regression
    features: list[Encoding]
    shared: list[Encoding]
    target: Encoding
    offset_centre: float
    zoned: dict[Any, bool]

    @classmethod
    def learn(cls, model: Regression, table: Table, columns: Any) -> Design:
        if columns:
            raise ModelError("Regression names its own columns, so columns= does not apply.")
        features, shared = (
            [_learn(table, name, name in model.categorical) for name in names]
            for names in (model.features, model.shared)
        )
        target = Encoding(model.target, "number", [0.0])
        offset = None if model.offset is None else table.numbers(model.offset)
        offset_centre = 0.0 if offset is None else _moments(offset)[0]
        labelled = model.target in model.categorical
        if model.family == "bernoulli":
            if labelled or _kind(table.column(model.target)) == "category":
                target = target._replace(kind="category", levels=_outcomes(table, model.target))
        elif labelled:
            raise ModelError("A categorical target needs family='bernoulli'.")
        elif model.family in CONTINUOUS:
            y = target.read(table)
            centre, scale = _moments(y if offset is None else y - offset)
            target = target._replace(centres=[centre], scale=scale or abs(centre) or 1.0)
        elif model.family != "binomial":
            half_an_event = 0.5 / total(np.array(len(table)))
            centre = np.log(max(_moments(target.read(table))[0], half_an_event))
            target = target._replace(centres=[centre])
        zoned = {e.name: bool(_zoned(table, e.name)) for e in features + shared if e.kind == "date"}
        return cls(model, features, shared, target, offset_centre, zoned)

    @property
    def sources(self) -> dict[str, list[Any]]:
        model = self.model
        optional = {"offset": model.offset, "trials": model.trials}
        return {
            "features": list(model.features),
            "shared": list(model.shared),
            **{argument: [name] for argument, name in optional.items() if name is not None},
            "y": [model.target],
        }

    @property
    def predictor(self) -> Predictor:
        return Predictor(self.model.family, self.model.noise, tuple(self.model.hidden))

    def program(self) -> Program:
        raw = {name: np.zeros(1) for names in self.sources.values() for name in names}
        shapes = tuple((name, values.shape[1:]) for name, values in self.encode(raw).items())
        return _program(self.predictor, shapes, bool(jax.enable_x64.value))

    def read(self, table: Table, name: Hashable) -> np.ndarray:
        encodings = {e.name: e for e in (*self.features, *self.shared, self.target)}
        if name == self.target.name and (unseen := self.target.unseen(table)):
            raise DataError(f"The data have {unseen}.")
        if name in self.zoned and _zoned(table, name) == (not self.zoned[name]):
            before, now = ("a time zone", "none") if self.zoned[name] else ("no time zone", "one")
            raise DataError(
                f"The dates in column {name!r} had {before} in training but have {now} here, so "
                "they may be hours apart. Write them as in training (in pandas, .dt.tz_localize)."
            )
        return encodings.get(name, Encoding(name, "number", [])).read(table)

    def unseen(self, table: Table) -> list[str]:
        return [found for e in (*self.features, *self.shared) if (found := e.unseen(table))]

    def numeric_features(self, targets: Collection[Hashable]) -> list[Any]:
        return [e.name for e in (*self.features, *self.shared) if e.levels is None]

    def encoded_column(self, columns: dict[str, Any], name: Hashable) -> np.ndarray:
        argument = "features" if name in self.model.features else "shared"
        names = [e.name for e in getattr(self, argument) for _ in e.terms]
        return columns[argument][:, names.index(name)]

    def problems(self, rows: Rows) -> Iterator[str]:
        # A network is not linear in its inputs, so they may depend on each other.
        arguments = [
            k for k in ("features", "shared")[bool(self.model.hidden) :] if k in rows.columns
        ]
        blocks = [rows.columns[argument] for argument in arguments]
        names = [term for k in arguments for term, _, _ in _terms(getattr(self, k))]
        yield from redundant_columns(blocks, names)
        if self.model.family in CONTINUOUS:
            return
        y, classes = rows.columns["y"], self.classes()
        most = 1 if self.model.family == "bernoulli" else rows.columns.get("trials", np.inf)
        events, others = y > 0, y < most
        if not total(events.sum()):
            yield no_events(self.model.target, repr(classes[0]) if classes else "0")
        elif not total(others.sum()):
            yield no_events(self.model.target, repr(classes[1]) if classes else "at its most")
        elif blocks:
            yield from separation(self.model.target, events, others, np.hstack(blocks), names)

    def encode(self, raw: Raw) -> dict[str, Any]:
        model, xp, encoded = self.model, namespace(raw.values()), {}
        for argument, encodings in (("features", self.features), ("shared", self.shared)):
            if terms := [term for e in encodings for term in e.standardise(raw[e.name])]:
                encoded[argument] = xp.stack(terms, axis=-1).astype(float, copy=False)
        shift, scale = self.units()
        encoded["y"] = (raw[model.target] - shift) / scale
        if model.offset is not None or self._link_centre:
            offset = xp.zeros_like(encoded["y"]) if model.offset is None else raw[model.offset]
            encoded["offset"] = (offset - self.offset_centre) / scale + self._link_centre
        if model.trials is not None:
            encoded["trials"] = raw[model.trials].astype(float)
        return encoded

    @property
    def _link_centre(self) -> float:
        """Counts cannot be shifted, so their typical level enters as an offset."""
        return 0.0 if self.model.family in CONTINUOUS else self.target.centres[0]

    def units(self) -> tuple[float, float]:
        if self.model.family in CONTINUOUS:
            return self.target.centres[0] + self.offset_centre, self.target.scale
        return 0.0, 1.0

    def classes(self) -> list[Any] | None:
        return self.target.levels

    def outside(self, program: Program, rows: Rows) -> dict[str, tuple[np.ndarray, str]]:
        family, y = self.model.family, rows.columns["y"]
        if family in CONTINUOUS:
            return {}
        most, allowed = {
            "bernoulli": (1, "0 or 1"),
            "binomial": (rows.columns.get("trials"), f"whole numbers up to {self.model.trials!r}"),
        }.get(family, (np.inf, "whole numbers from 0"))
        bad = (y < 0) | (y > most) | (y % 1 != 0) | (rows.columns.get("trials", 0) % 1 != 0)
        return {"y": (bad, f"family {family!r} needs {allowed}")}

    def report(self, values: dict[str, Any]) -> dict[str, Any]:
        scale, values, named = self.target.scale, dict(values), {}
        intercept = self.target.centres[0] + scale * values.pop("intercept", 0.0)
        if self.model.family not in CONTINUOUS:
            intercept -= self.offset_centre
        if self.model.hidden and "slopes" in values:
            named["head"] = scale * values.pop("slopes")
        for site, encodings in (("slopes", self.features), ("shared", self.shared)):
            if site in values:
                coefficients = values.pop(site)
                for i, (term, centre, unit) in enumerate(_terms(encodings)):
                    named[term] = coefficients[..., i] * scale / unit
                    intercept = intercept - named[term] * centre
        if "noise" in values:
            named["noise"] = scale * values.pop("noise")
        return {"intercept": intercept, **named, **values}

    def shared_names(self, params: Iterable[str]) -> list[str]:
        terms = [term for term, _, _ in _terms(self.shared)]
        return [name for site in params for name in (terms if site == "shared" else [site])]


def _terms(encodings: Sequence[Encoding]) -> list[tuple[str, float, float]]:
    return [(term, centre, e.scale) for e in encodings for term, centre in zip(e.terms, e.centres)]


@lru_cache(maxsize=64)
def _program(predictor: Predictor, shapes: Any, x64: bool) -> Program:
    return Program(predictor, dict(shapes))
