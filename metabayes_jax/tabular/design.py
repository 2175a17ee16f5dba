"""The design matrices of a `Regression`, and its coefficients in the user's units."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd

from ..data.encoding import (
    Encoding,
    binary_levels,
    has_time_zone,
    kind_of,
    learn_encoding,
    ordered_levels,
)
from ..data.interactions import Interaction, factor_names
from ..data.screening import no_events, redundant_columns, separation
from ..data.table import Table
from ..data.tasks import CENSORED, WEIGHTS, Rows
from ..distributions import censored_log_density, corrected
from ..errors import DataError, ModelError, listing, warn
from ..kernels.axes import namespace
from ..model.additions import DRIFT_PARAMS
from ..model.program import Program, Traits
from ..model.protocol import Raw, Schema
from ..model.reading import cause, query_defaults
from ..model.sites import Columns, Values
from ..model.terms import Terms
from ..model.variables import Units, Variable
from ..runtime.devices import mean_and_sd, total
from .families import FAMILIES, GAPS, Family, LinearPredictor
from .observation import SIDES, read_censoring, read_positive

Term = Encoding | Interaction


@dataclass(frozen=True, eq=False)
class Design(Schema):
    """A `Regression` bound to its training table.

    Attributes:
        target: Standardises the linear predictor.
        zoned: Whether each column of dates had a time zone. Older files do not say.
    """

    features: list[Term]
    shared: list[Term]
    target: Encoding
    offset_centre: float
    zoned: dict[Hashable, bool]

    @classmethod
    def learn(cls, model: Any, table: Table) -> Design:
        if model.censored is not None and table.column(model.censored).isna().all():
            warn(f"Column {model.censored!r} is empty, so no row is taken to be censored.")
        reference = model.reference or {}
        columns = {
            name: learn_encoding(table, name, name in model.categorical).with_reference(reference)
            for name in model.input_columns(table)
        }
        factors = {k: factor_names(k, table.source) for k in (*model.features, *model.shared)}
        listed = [*map(Counter, factors.values())]

        def term(name: Hashable) -> Term:
            if name in columns:
                return columns[name]
            return Interaction.learn(table, name, [columns[k] for k in factors[name]], listed)

        features, shared = ([*map(term, names)] for names in (model.features, model.shared))
        target = Encoding(model.target, "number", [0.0])
        offset = None if model.offset is None else table.numbers(model.offset)
        offset_centre = 0.0 if offset is None else mean_and_sd(offset, table.weights)[0]
        family, labelled = FAMILIES[model.family], model.target in model.categorical
        if family.binary:
            if labelled or kind_of(table.column(model.target)) == "category":
                target = target._replace(kind="category", levels=binary_levels(table, model.target))
            elif model.target in reference:
                raise ModelError(f"For a reference level, list {model.target!r} in categorical.")
            target = target.with_reference(reference)
        elif family.ordered:
            target = target._replace(kind="category", levels=ordered_levels(table, model.target))
        elif labelled:
            raise ModelError("A categorical target needs family='bernoulli' or 'ordinal'.")
        elif family.link == "identity":
            y = target.read(table)
            centre, scale = mean_and_sd(y if offset is None else y - offset, table.weights)
            if model.se is not None:  # estimates may agree far better than their errors promise
                errors = read_positive(table, model.se, "standard error")
                scale = max(scale, mean_and_sd(errors, table.weights)[0])
            target = target._replace(centres=[centre], scale=scale or abs(centre) or 1.0)
        elif family.link == "log":
            rows = total(np.array(len(table) if table.weights is None else table.weights.sum()))
            centre = np.log(max(mean_and_sd(target.read(table), table.weights)[0], 0) or 0.5 / rows)
            target = target._replace(centres=[centre])
        dates = [name for name, e in columns.items() if e.kind == "date"]
        zoned = {name: bool(has_time_zone(table, name)) for name in dates}
        return cls(model, features, shared, target, offset_centre, zoned)

    @property
    def sources(self) -> dict[str, list[Hashable]]:
        model = self.model
        optional = {"offset": model.offset, "trials": model.trials, "se": model.se}
        optional |= {WEIGHTS: model.weights, CENSORED: model.censored}
        return {
            "features": [e.name for e in _factors(self.features)],
            "shared": [e.name for e in _factors(self.shared)],
            **{argument: [name] for argument, name in optional.items() if name is not None},
            "y": [model.target],
        }

    @property
    def family(self) -> Family:
        return FAMILIES[self.model.family]

    @property
    def _inputs(self) -> list[Encoding]:
        return _factors([*self.features, *self.shared])

    @property
    def noise(self) -> str:
        """A log-normal with a log-normal scale has no mean, unless bounded as in `Curves`."""
        return "shared" if self.family.link == "log" and not self.model.curves else self.model.noise

    @property
    def encodings(self) -> dict[Hashable, Encoding]:
        return {e.name: e for e in (*self._inputs, self.target)}

    @property
    def terms(self) -> Terms | None:
        return None

    def program(self) -> Program:
        raw = {name: np.zeros(1) for names in self.sources.values() for name in names}
        shapes = tuple((name, values.shape[1:]) for name, values in self.encode(raw).items())
        classes = len(self.target.levels or ()) if self.family.ordered else None
        predictor = LinearPredictor(self.family, self.noise, self.model.hidden, classes=classes)
        scores = None if self.units.scores is None else tuple(self.units.scores.tolist())
        traits = Traits(
            bool(predictor.hidden),
            generalised_linear=True,
            standardised=True,
            builtin=self.family.builtin,
            terms=self.terms,
            scores=scores,
            additions=self.additions,
        )
        program = _program(predictor, shapes, traits, bool(jax.enable_x64.value))
        reported = [*self.shared, *([] if self.model.hidden else self.features)]
        own = program.params.keys() - {"shared"}
        if clash := own.intersection(term_names(reported)):
            raise ModelError(f"{listing(clash)} names one of the model's own terms. Rename it.")
        return program

    @cached_property
    def variables(self) -> dict[Hashable, Variable]:
        model, encodings, features = self.model, self.encodings, {e.name for e in self._inputs}
        encodings[model.censored] = Encoding(model.censored, "category", [], levels=[*SIDES])
        defaults = {model.weights: 1.0, model.censored: SIDES["none"]}
        without_noise = defaults | {model.se: self.target.scale, model.trials: 1.0}
        places: dict[Hashable, tuple[str, int]] = {}
        for argument, terms in (("features", self.features), ("shared", self.shared)):
            for i, name in enumerate(e.name for e in terms for _ in e.terms):
                places.setdefault(name, (argument, i))

        def variable(name: Hashable) -> Variable:
            encoding = encodings.get(name, Encoding(name, "number", []))
            return Variable(
                encoding,
                feature=name in features,
                continuous=encoding.levels is None and name != model.trials,
                place=places.get(name),
                default=defaults.get(name),
                default_without_noise=without_noise.get(name),
            )

        return {name: variable(name) for names in self.sources.values() for name in names}

    @cached_property
    def units(self) -> Units:
        if self.family.link == "identity":
            return Units(self.target.centres[0] + self.offset_centre, self.target.scale)
        exposure, levels, scores = {"trials": 1.0}, self.target.levels, None
        if self.family.link == "log":
            exposure["offset"] = self._link_centre - self.offset_centre
        if self.family.ordered and levels is not None:
            # Ratings that are numbers stand for themselves, and labels for their rank from 1.
            numbers = not any(isinstance(x, str) for x in levels) and levels == sorted(levels)
            scores = np.array(levels if numbers else range(1, len(levels) + 1), float)
        return Units(classes=levels, scores=scores, exposure=(*exposure.items(),))

    def read(self, table: Table, name: Hashable) -> np.ndarray:
        if name == self.model.censored:
            return read_censoring(table, name)
        if name == self.model.weights:
            return read_positive(table, name, "weight")
        if name == self.model.se:
            return read_positive(table, name, "standard error")
        if name == self.target.name and (unseen := self.target.unseen(table)):
            raise DataError(f"The data have {unseen}.")
        if name in self.zoned and has_time_zone(table, name) == (not self.zoned[name]):
            before, now = ("a time zone", "none") if self.zoned[name] else ("no time zone", "one")
            raise DataError(
                f"The dates in column {name!r} had {before} in training but have {now} here, so "
                "they may be hours apart. Write them as in training (in pandas, .dt.tz_localize)."
            )
        return self.encodings.get(name, Encoding(name, "number", [])).read(table)

    def numpyro_model(
        self, program: Program, sample: Callable[..., Values]
    ) -> Callable[..., object]:
        return partial(self._in_user_units, program, sample)

    def sampled(self, sample: Callable[..., Values], columns: Values) -> tuple[Values, Values]:
        """A task's sites from the prior: as they are reported, and as its rows take them."""
        return (values := sample()), values

    def _in_user_units(
        self, program: Program, sample: Callable[..., Values], /, **columns: Any
    ) -> None:
        target, raw = self.model.target, Raw()
        defaults = query_defaults(self, True) if columns.get(target) is None else {}
        for name in (name for names in self.sources.values() for name in names):
            if (column := columns.get(str(name))) is None:
                if name != target and name not in defaults:
                    raise DataError(f"Pass the column {name!r} to the model, by name.")
            elif isinstance(column, jax.Array):
                raw[name] = column
            else:
                raw[name] = self.read(table := Table.of(pd.DataFrame({name: column}), None), name)
                if np.isnan(raw[name]).any():
                    raise DataError(f"Drop the rows with {cause(self, table, [name])} first.")
        observed, n = raw.get(target), max((len(column) for column in raw.values()), default=1)
        absent = {name: np.full(n, value) for name, value in (defaults | {target: 0.0}).items()}
        encoded = jax.tree.map(jnp.asarray, self.encode(absent | raw))
        values, by_row = self.sampled(sample, encoded)
        plain = corrected(program.distributions(by_row, encoded)["y"])
        fn, weights = plain.expand([n]), encoded.get(WEIGHTS)
        if self.family.link == "identity":
            fn = dist.TransformedDistribution(fn, dist.transforms.AffineTransform(*self.units[:2]))
        elif observed is not None and program.analysis.discrete:
            observed = observed.astype(int)
        shared = self.shared_names(program.params)
        for name, value in self.report(values).items():
            if name not in shared:
                numpyro.deterministic(name, value)
        with ExitStack() as stack:
            if observed is not None and weights is not None:
                stack.enter_context(numpyro.handlers.scale(scale=weights))
            if observed is not None and (side := encoded.get(CENSORED)) is not None:
                tails = censored_log_density(plain, encoded["y"], side != 0, side)
                numpyro.factor(f"{target} censored", tails)
                fn = fn.mask(side == 0)
            numpyro.sample(str(target), fn, obs=observed)

    def problems(self, program: Program, rows: Rows) -> Iterator[str]:
        # A network is not linear in its inputs, so they may depend on each other.
        linear = ["shared"] if self.model.hidden else ["features", "shared"]
        arguments = [k for k in linear if k in rows.columns]
        blocks = [rows.columns[argument] for argument in arguments]
        names = [name for k in arguments for name in term_names(getattr(self, k))]
        yield from redundant_columns(blocks, names)
        if rows.sides is not None and not total(rows.density_weights.sum()):
            yield (
                f"Every row is censored, so the data bound {self.model.target!r} but hardly show "
                f"its level or its noise. Check column {self.model.censored!r}."
            )
        if not program.analysis.discrete:
            return
        y, classes = rows.columns["y"], self.units.classes
        events, others = y > 0, y < self._upper_bound(rows)
        least = repr(classes[0]) if classes else "0"
        most = repr(classes[-1]) if classes else "equal to its trials"
        if not total(events.sum()):
            yield no_events(self.model.target, least)
        elif not total(others.sum()):
            yield no_events(self.model.target, most)
        elif blocks:
            yield from separation(self.model.target, events, others, np.hstack(blocks), names)

    def encode(self, raw: Raw) -> Columns:
        model, xp, encoded = self.model, namespace(raw.values()), {}
        for argument, encodings in (("features", self.features), ("shared", self.shared)):
            if terms := [term for e in encodings for term in e.design(raw)]:
                encoded[argument] = xp.stack(terms, axis=-1).astype(float, copy=False)
        shift, scale = self.units.shift, self.units.scale
        encoded["y"] = (raw[model.target] - shift) / scale
        if model.offset is not None or self._link_centre:
            offset = xp.zeros_like(encoded["y"]) if model.offset is None else raw[model.offset]
            encoded["offset"] = (offset - self.offset_centre) / scale + self._link_centre
        for argument, names in self.sources.items():
            if argument in ("trials", "se", WEIGHTS, CENSORED):
                encoded[argument] = raw[names[0]].astype(float) / (scale if argument == "se" else 1)
        return encoded

    @property
    def _link_centre(self) -> float:
        """Counts cannot be shifted, so their typical level enters as an offset."""
        return 0.0 if self.family.link == "identity" else self.target.centres[0]

    def outside(self, program: Program, rows: Rows) -> dict[str, tuple[np.ndarray, str]]:
        if self.family.contains is None:
            return {}
        shift, scale = self.units.shift, self.units.scale
        inside = self.family.contains(shift + scale * rows.columns["y"], self._upper_bound(rows))
        limit = f" up to {self.model.trials!r}" * self.family.trials
        return {"y": (~inside, f"family {self.model.family!r} needs {self.family.support}{limit}")}

    def _upper_bound(self, rows: Rows) -> np.ndarray | float:
        if self.family.binary or self.family.ordered:
            return len(self.target.levels or (0, 1)) - 1
        return rows.columns.get("trials", np.inf)

    def report(self, values: Values) -> Values:
        scale, values, named = self.target.scale, super().report(values), {}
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
        if self.additions:
            named |= {name: scale * values.pop(name) for name in DRIFT_PARAMS if name in values}
        if GAPS in values:
            cutpoints = values.pop(GAPS).cumsum(axis=-1)
            named |= {name: cutpoints[..., i] for i, name in enumerate(self._cutpoints)}
        return {"intercept": intercept, **named, **values}

    @property
    def _cutpoints(self) -> list[str]:
        """The names of those after the first, which is 0."""
        pairs = itertools.pairwise((self.target.levels or [])[1:])
        return [f"cutpoint({below}|{above})" for below, above in pairs]

    def reported(self, encodings: Sequence[Term]) -> list[tuple[str, float, float]]:
        """Each term, how far its centre lies from where the intercept is reported, and its unit."""
        # A curve's linear part means nothing at the year 0, so it is given at the centre.
        return [
            (term, 0.0 if self.model.curves else centre, e.scale)
            for e in encodings
            for term, centre in zip(e.terms, e.centres)
        ]

    def shared_names(self, params: Iterable[str]) -> list[str]:
        names = {"shared": term_names(self.shared), GAPS: self._cutpoints}
        return [name for site in params for name in names.get(site, [site])]


def linear_terms(schema: Schema) -> tuple[str, list[Term]] | None:
    """The link and the terms, if each coefficient is the effect of one on the target."""
    if not isinstance(schema, Design) or schema.model.curves or schema.model.hidden:
        return None
    return schema.family.link, [*schema.features, *schema.shared]


def _factors(terms: Sequence[Term]) -> list[Encoding]:
    return [*{e.name: e for term in terms for e in term.factors}.values()]


def term_names(encodings: Sequence[Term]) -> list[str]:
    return [name for e in encodings for name in e.terms]


@lru_cache(maxsize=64)
def _program(
    predictor: LinearPredictor,
    shapes: tuple[tuple[str, tuple[int, ...]], ...],
    traits: Traits,
    x64: bool,
) -> Program:
    return Program(predictor, dict(shapes), traits=traits)
