"""The design matrices of a `Regression`, and its coefficients in the user's units."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd

from ..data.encoding import Encoding, binary_levels, has_time_zone, kind_of, learn_encoding
from ..data.screening import no_events, redundant_columns, separation
from ..data.table import Table
from ..data.tasks import Ragged, Rows
from ..distributions import corrected
from ..errors import DataError, ModelError, listing
from ..kernels.axes import namespace
from ..model.program import Program, Traits, Values
from ..model.protocol import Raw, Schema
from ..model.terms import Terms
from ..runtime.devices import mean_and_sd, total
from .families import FAMILIES, Family, Predictor


@dataclass(frozen=True, eq=False)
class Design(Schema):
    """A `Regression` bound to its training table.

    Attributes:
        target: Standardises the linear predictor.
        zoned: Whether each column of dates had a time zone. Older files do not say.
    """

    features: list[Encoding]
    shared: list[Encoding]
    target: Encoding
    offset_centre: float
    zoned: dict[Any, bool]

    @classmethod
    def learn(cls, model: Any, table: Table) -> Design:
        features, shared = (
            [learn_encoding(table, name, name in model.categorical) for name in names]
            for names in (model.features, model.shared)
        )
        target = Encoding(model.target, "number", [0.0])
        offset = None if model.offset is None else table.numbers(model.offset)
        offset_centre = 0.0 if offset is None else mean_and_sd(offset)[0]
        family, labelled = FAMILIES[model.family], model.target in model.categorical
        if family.binary:
            if labelled or kind_of(table.column(model.target)) == "category":
                target = target._replace(kind="category", levels=binary_levels(table, model.target))
        elif labelled:
            raise ModelError("A categorical target needs family='bernoulli'.")
        elif family.link == "identity":
            y = target.read(table)
            centre, scale = mean_and_sd(y if offset is None else y - offset)
            target = target._replace(centres=[centre], scale=scale or abs(centre) or 1.0)
        elif family.link == "log":
            half_an_event = 0.5 / total(np.array(len(table)))
            centre = np.log(max(mean_and_sd(target.read(table))[0], 0) or half_an_event)
            target = target._replace(centres=[centre])
        zoned = {
            e.name: bool(has_time_zone(table, e.name))
            for e in features + shared
            if e.kind == "date"
        }
        return cls(model, features, shared, target, offset_centre, zoned)

    @property
    def sources(self) -> dict[str, list[Any]]:
        model = self.model
        optional = {"offset": model.offset, "trials": model.trials}
        return {
            "features": [e.name for e in self.features],
            "shared": [e.name for e in self.shared],
            **{argument: [name] for argument, name in optional.items() if name is not None},
            "y": [model.target],
        }

    @property
    def family(self) -> Family:
        return FAMILIES[self.model.family]

    @property
    def encodings(self) -> dict[Any, Encoding]:
        return {e.name: e for e in (*self.features, *self.shared, self.target)}

    @property
    def terms(self) -> Terms | None:
        return None

    def program(self) -> Program:
        raw = {name: np.zeros(1) for names in self.sources.values() for name in names}
        shapes = tuple((name, values.shape[1:]) for name, values in self.encode(raw).items())
        predictor = Predictor(self.family, self.model.noise, tuple(self.model.hidden))
        return _program(predictor, shapes, self.terms, bool(jax.enable_x64.value))

    def read(self, table: Table, name: Hashable) -> np.ndarray:
        if name == self.target.name and (unseen := self.target.unseen(table)):
            raise DataError(f"The data have {unseen}.")
        if name in self.zoned and has_time_zone(table, name) == (not self.zoned[name]):
            before, now = ("a time zone", "none") if self.zoned[name] else ("no time zone", "one")
            raise DataError(
                f"The dates in column {name!r} had {before} in training but have {now} here, so "
                "they may be hours apart. Write them as in training (in pandas, .dt.tz_localize)."
            )
        return self.encodings.get(name, Encoding(name, "number", [])).read(table)

    def kind(self, name: Hashable) -> tuple[str, list[Any]]:
        found = self.encodings.get(name)
        return super().kind(name) if found is None else (found.kind, found.levels or [])

    def is_continuous(self, name: Hashable, values: pd.Series) -> bool:
        return name != self.model.trials and super().is_continuous(name, values)

    def verify(self, program: Program, tasks: Ragged, phi: np.ndarray) -> None:
        reported = [*self.shared, *([] if self.model.hidden else self.features)]
        if clash := {term for term, _, _ in coefficient_terms(reported)} & program.params.keys() - {
            "shared"
        }:
            raise ModelError(f"{listing(clash)} names one of the model's own terms. Rename it.")
        if not self.family.builtin:
            super().verify(program, tasks, phi)

    def reference(self, program: Program, phi: np.ndarray) -> np.ndarray | None:
        return None if self.family.builtin else super().reference(program, phi)

    def numpyro_model(self, program: Program, sample: Callable[[], Values]) -> Callable[..., Any]:
        return partial(self._in_user_units, program, sample)

    def _in_user_units(self, program: Program, sample: Any, /, **columns: Any) -> None:
        values, target, raw = sample(), self.model.target, dict[Any, Any]()
        for name in (name for names in self.sources.values() for name in names):
            if (column := columns.get(name)) is None:
                if name != target:
                    raise DataError(f"Pass the column {name!r} to the model, by name.")
            elif isinstance(column, jax.Array):
                raw[name] = column
            else:
                raw[name] = self.read(table := Table.of(pd.DataFrame({name: column}), None), name)
                if np.isnan(raw[name]).any():
                    raise DataError(f"Drop the rows with {self.cause(table, [name])} first.")
        observed, n = raw.get(target), max((len(column) for column in raw.values()), default=1)
        encoded = jax.tree.map(jnp.asarray, self.encode({target: np.zeros(n)} | raw))
        fn = corrected(program.distributions(values, encoded)["y"]).expand([n])
        if self.family.link == "identity":
            fn = dist.TransformedDistribution(fn, dist.transforms.AffineTransform(*self.units()))
        elif observed is not None and program.analysis.discrete:
            observed = observed.astype(int)
        shared = self.shared_names(program.params)
        for name, value in self.report(values).items():
            if name not in shared:
                numpyro.deterministic(name, value)
        numpyro.sample(str(target), fn, obs=observed)

    def unseen(self, table: Table) -> list[str]:
        return [found for e in (*self.features, *self.shared) if (found := e.unseen(table))]

    def numeric_features(self, targets: Collection[Hashable]) -> list[Any]:
        return [e.name for e in (*self.features, *self.shared) if e.levels is None]

    def encoded_column(self, columns: dict[str, Any], name: Hashable) -> np.ndarray:
        argument = "features" if name in self.model.features else "shared"
        names = [e.name for e in getattr(self, argument) for _ in e.terms]
        return columns[argument][:, names.index(name)]

    def problems(self, program: Program, rows: Rows) -> Iterator[str]:
        # A network is not linear in its inputs, so they may depend on each other.
        arguments = [
            k for k in ("features", "shared")[bool(self.model.hidden) :] if k in rows.columns
        ]
        blocks = [rows.columns[argument] for argument in arguments]
        names = [term for k in arguments for term, _, _ in coefficient_terms(getattr(self, k))]
        yield from redundant_columns(blocks, names)
        if not program.analysis.discrete:
            return
        y, classes = rows.columns["y"], self.classes()
        events, others = y > 0, y < self._upper_bound(rows)
        if not total(events.sum()):
            yield no_events(self.model.target, repr(classes[0]) if classes else "0")
        elif not total(others.sum()):
            yield no_events(
                self.model.target, repr(classes[1]) if classes else "equal to its trials"
            )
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
        return 0.0 if self.family.link == "identity" else self.target.centres[0]

    def units(self) -> tuple[float, float]:
        if self.family.link == "identity":
            return self.target.centres[0] + self.offset_centre, self.target.scale
        return 0.0, 1.0

    def classes(self) -> list[Any] | None:
        return self.target.levels

    def outside(self, program: Program, rows: Rows) -> dict[str, tuple[np.ndarray, str]]:
        if self.family.contains is None:
            return {}
        shift, scale = self.units()
        inside = self.family.contains(shift + scale * rows.columns["y"], self._upper_bound(rows))
        limit = f" up to {self.model.trials!r}" * self.family.trials
        return {"y": (~inside, f"family {self.model.family!r} needs {self.family.support}{limit}")}

    def _upper_bound(self, rows: Rows) -> Any:
        return 1 if self.family.binary else rows.columns.get("trials", np.inf)

    def report(self, values: dict[str, Any]) -> dict[str, Any]:
        scale, values, named = self.target.scale, dict(values), {}
        intercept = self.target.centres[0] + scale * values.pop("intercept", 0.0)
        if self.family.link != "identity":
            intercept -= self.offset_centre
        if self.model.hidden and "slopes" in values:
            named["head"] = scale * values.pop("slopes")
        for site, encodings in (("slopes", self.features), ("shared", self.shared)):
            if site in values:
                coefficients = values.pop(site)
                for i, (term, centre, unit) in enumerate(self.reported(encodings)):
                    named[term] = coefficients[..., i] * scale / unit
                    intercept = intercept - named[term] * centre
        if "noise" in values:
            named["noise"] = scale * values.pop("noise")
        return {"intercept": intercept, **named, **values}

    def reported(self, encodings: Sequence[Encoding]) -> list[tuple[str, float, float]]:
        """Each term, how far its centre lies from where the intercept is reported, and its unit."""
        return coefficient_terms(encodings)

    def shared_names(self, params: Iterable[str]) -> list[str]:
        terms = [term for term, _, _ in coefficient_terms(self.shared)]
        return [name for site in params for name in (terms if site == "shared" else [site])]


def coefficient_terms(encodings: Sequence[Encoding]) -> list[tuple[str, float, float]]:
    return [(term, centre, e.scale) for e in encodings for term, centre in zip(e.terms, e.centres)]


@lru_cache(maxsize=64)
def _program(predictor: Predictor, shapes: Any, terms: Terms | None, x64: bool) -> Program:
    traits = Traits(bool(predictor.hidden), generalised_linear=True, standardised=True, terms=terms)
    return Program(predictor, dict(shapes), traits=traits)
