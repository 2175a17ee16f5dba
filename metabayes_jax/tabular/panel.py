"""The columns of a table model with time, attributes or groups, and its effects in users' units."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ..data.attributes import read_attribute, with_unseen_level
from ..data.encoding import Encoding, has_time_zone, learn_encoding, learn_time, require_times
from ..data.seasons import AUTO, Season, phases, resolved_seasons
from ..data.table import Table
from ..data.tasks import Rows
from ..errors import ModelError
from ..kernels.axes import namespace
from ..model.program import Program
from ..model.protocol import Raw, saved_fields
from ..model.sites import Values
from ..model.terms import DENSE_LEVELS, DEVIATION, Estimate, Label, Roles, Terms
from ..model.variables import Variable
from ..runtime.devices import gather_plain, mean_and_sd, total
from .design import Design, term_names
from .families import FAMILIES

MAX_LABEL_LEVELS = 100_000
_SHARING = 3
_SPARSE_EFFECTS = 2 * MAX_LABEL_LEVELS  # above this, an attribute moves the intercept only
_UNSEEN_CODES = 2**23  # float32 holds every code exactly
_LEAST_VARIATION = 1e-3  # of the target's mean; over a narrower range every power is linear
_NO_DISPERSION = ("poisson", "zero_inflated_poisson", "binomial")


@dataclass(frozen=True, eq=False)
class Panel(Design):
    """A `Curves` or `Regression` bound to its training table and roles.

    Attributes:
        transform: `auto` only if no training target was negative. `zeros` says if any was zero.
        harmonics: How many of each of the `seasons`' the times can resolve.
        periods: The times, if tasks share them, and either they are too many for the shared curve
            to have a knot at each or there is a season. They are then the levels of one more
            group. The last is repeated as padding.
        contrasts: The attributes that have two values. A label among them is one indicator.
        level_slopes: Whether an attribute with many levels moves the slopes. Not in older files.
    """

    time: Encoding | None
    attributes: list[Encoding]
    groups: list[Encoding]
    transform: str | None
    harmonics: list[int]
    periods: list[float]
    contrasts: Sequence[Hashable] = ()
    level_slopes: bool = False
    zeros: bool = False
    seasons: Sequence[Season] = ()

    @classmethod
    def with_roles(cls, model: Any, table: Table, roles: Roles) -> Panel:
        time, seasons, periods = None, dict[Season, int](), []
        if roles.time is not None:
            time = learn_time(table, roles.time)
            time = time.on_calendar(table) if model.curves else time
            seasons = resolved_seasons(model.season, time, table)
            periods = _periods(time, table, bool(seasons)) if model.curves else []
        elif {*model.season} - {AUTO}:
            raise ModelError("season= is a period in time, so name the column of times with time=.")
        design = Design.learn(model.with_time(roles.time), table)
        if time and model.curves:
            design = replace(design, features=[time, *design.features[1:]])
        attributes = [_attribute(model, table, name) for name in roles.attributes]
        contrasts = [e.name for e in attributes if _has_two_values(e, table)]
        groups = [learn_encoding(table, name, True, MAX_LABEL_LEVELS) for name in model.groups]
        fields = saved_fields(design)
        dates = [e.name for e in (time, *attributes) if e and e.kind == "date"]
        fields["zoned"] |= {name: bool(has_time_zone(table, name)) for name in dates}
        if model.curves and model.transform is not None:
            # An interaction is a product in the columns' own units, and its main effects match it.
            products = [e for e in (*design.features, *design.shared) if len(e.factors) > 1]
            fixed = {roles.time, *(e.name for term in products for e in (term, *term.factors))}
            parts: Any = design.features, design.shared, attributes
            fields["features"], fields["shared"], attributes = (
                [e if e.name in fixed else e.unskewed(table) for e in part] for part in parts
            )
        if transform := _transform(model, table):
            scale = abs(mean_and_sd(table.numbers(model.target))[0]) or 1.0
            scale = scale if design.family.link == "identity" else 1.0
            fields["target"] = design.target._replace(centres=[0.0], scale=scale)
        fields |= {"time": time, "attributes": attributes, "groups": groups}
        fields |= {"contrasts": contrasts, "level_slopes": True}
        if transform == "auto":
            fields["zeros"] = bool(total(np.sum(table.numbers(model.target) == 0)))
        fields |= {"seasons": [*seasons], "harmonics": [*seasons.values()]}
        return cls(model, **fields, transform=transform, periods=periods)

    @property
    def roles(self) -> Roles:
        return Roles(self.time and self.time.name, tuple(e.name for e in self.attributes))

    @property
    def noise(self) -> str:
        """A censored likelihood is the program's own, which has no scale for each task here."""
        return super().noise if self.model.censored is None else "shared"

    @property
    def terms(self) -> Terms:
        model, known = self.model, self.model.se is not None
        errors = self.family.errors if model.censored is None else None
        if self.family.link == "identity" and not self.family.builtin:
            raise ModelError(
                f"Family {model.family!r} has an identity link, which time, attributes and groups "
                "allow for normal and student_t only."
            )
        fixed_dispersion = model.family in _NO_DISPERSION
        features = len(term_names(self.features))

        def label(e: Encoding) -> Label:
            levels, attribute = len(e.levels or ()), e in self.attributes
            few = levels * (1 + features) <= _SPARSE_EFFECTS
            return Label(levels, attribute, slopes=attribute and self.level_slopes and few)

        period = [Label(len(self.periods), attribute=False, period=True)] * bool(self.periods)
        return Terms(
            curves=model.curves,
            time=self.time is not None,
            noise=errors,
            scale_by_task=errors is not None and self.noise == "task" and not known,
            transform=self.transform,
            nugget=model.nugget and not known if errors else model.curves and fixed_dispersion,
            features=features,
            shared=len(term_names(self.shared)),
            attributes=len(self._numbers),
            labels=(*map(label, self._labels), *period),
            harmonics=tuple(self.harmonics),
            known_noise=known and errors is not None,
            contrasts=tuple(i for i, e in enumerate(self._numbers) if e.name in self.contrasts),
            log_link=self.family.link == "log",
            fixed_dispersion=fixed_dispersion,
            zeros=self.zeros,
        )

    @property
    def _numbers(self) -> list[Encoding]:
        return [e for e in self.attributes if e.levels is None or e.name in self.contrasts]

    @property
    def _labels(self) -> list[Encoding]:
        return [e for e in (*self.attributes, *self.groups) if e not in self._numbers]

    @property
    def sources(self) -> dict[str, list[Any]]:
        parts: Any = {"time": [self.time], "attributes": self._numbers, "labels": self._labels}
        return super().sources | {k: [e.name for e in found if e] for k, found in parts.items()}

    @property
    def encodings(self) -> dict[Any, Encoding]:
        own = (self.time, *self.attributes, *self.groups)
        return super().encodings | {e.name: e for e in own if e}

    @cached_property
    def variables(self) -> dict[Hashable, Variable]:
        found = dict(super().variables)
        for e in (*self.attributes, *self.groups):
            labelled = e.levels is not None
            feature = found[e.name].feature or not labelled
            found[e.name] = found[e.name]._replace(feature=feature, random=labelled)
        if self.time:
            found[self.time.name] = found[self.time.name]._replace(distinct=not self.model.nugget)
        return found

    def read(self, table: Table, name: Hashable) -> np.ndarray:
        if name in (names := self.roles.attributes):
            return read_attribute(table, name, self._read, self.held, names.index(name))
        if self.time and name == self.time.name:
            require_times(table, name)
        return self._read(table, name)

    def _read(self, table: Table, name: Hashable) -> np.ndarray:
        values, random = super().read(table, name), self.variables[name].random
        if not random:
            return values
        codes = with_unseen_level(table, encoding := self.encodings[name], values)
        return _told_apart(table, encoding, codes) if encoding in self.groups else codes

    def encode(self, raw: Raw) -> dict[str, Any]:
        encoded, xp = super().encode(raw), namespace(raw.values())
        # An unseen level of an indicator gets its mean and its variance.
        unseen = [raw[e.name] >= len(e.levels) if e.levels else False for e in self._numbers]
        numbers = [e.standardise(raw[e.name])[0] for e in self._numbers]
        variances = [e.centres[0] * (1 - e.centres[0]) if e.levels else 0.0 for e in self._numbers]
        parts = {
            "attributes": [xp.where(new, 0.0, x) for new, x in zip(unseen, numbers)],
            "attribute_variance": [0 * x + new * v for x, new, v in zip(numbers, unseen, variances)]
            * any(variances),
            "labels": [raw[e.name] for e in self._labels],
            "phases": [],
        }
        if self.time:
            time = raw[self.time.name].astype(float)
            (encoded["time"],) = self.time.standardise(time)
            parts["phases"] = [phases(season, self.time, time) for season in self.seasons]
            if n := len(self.periods):
                periods = xp.asarray(self.periods)
                place = xp.searchsorted(periods, time).clip(max=n - 1)
                parts["labels"].append(xp.where(periods[place] == time, place, n))
        return encoded | {k: xp.stack(v, axis=-1).astype(float) for k, v in parts.items() if v}

    def outside(self, program: Program, rows: Rows) -> dict[str, tuple[np.ndarray, str]]:
        if self.model.transform == "log":
            return {"y": (rows.columns["y"] <= 0, "transform='log' needs positive numbers")}
        return super().outside(program, rows)

    def sampled(self, sample: Callable[..., Values], columns: Values) -> tuple[Values, Values]:
        values = sample(columns)
        return values, values | {"intercept": values["intercept"] + values[DEVIATION].value}

    def report(self, values: Values) -> Values:
        estimates = {k: value for k, value in values.items() if isinstance(value, Estimate)}
        named = super().report({k: value for k, value in values.items() if k not in estimates})
        of_time = self.time.scale if self.time else 1.0
        scales = {"target": self.target.scale, "time": of_time, None: 1.0}
        ordered = sorted(estimates.items(), key=lambda item: item[1].position)
        found = {k: x.value * scales[x.unit] for k, x in ordered}
        by_column = self._estimate_names
        named |= {k: value for k, value in found.items() if k not in by_column}
        for key, names in by_column.items():
            if key in found and names:
                numbers = self._per_unit(key, np.asarray(found[key]))
                named |= dict(zip(names, np.moveaxis(numbers, -1, 0)))
        return named

    def shared_names(self, params: Iterable[str]) -> list[str]:
        by_column, params = self._estimate_names, list(params)
        own = [name for key in params for name in by_column.get(key, ())]
        return super().shared_names(key for key in params if key not in by_column) + own

    @property
    def _estimate_names(self) -> dict[str, list[str]]:
        """For each `Estimate` that has a number for each of several columns, their names."""
        terms, attributes = self.terms, [*self._attribute_effects]
        slopes = [f":{term}" for term in term_names(self.features)[: terms.moderated - 1]]
        labels = [e.name for e in self._labels] + [self.roles.time] * bool(self.periods)
        dense = [self._labels[i] for i in terms.dense(attribute=False)]
        return {
            "attribute_sd": [f"sd({name})" for name in labels[: terms.attribute_labels]],
            "group_sd": [f"sd({name})" for name in labels[terms.attribute_labels :]],
            "attribute_slope_sd": [f"sd({labels[i]}{x})" for i in terms.sloped for x in slopes],
            "effects": [name + slope for name in attributes for slope in ["", *slopes]],
            "scale_effects": [f"{name}:log(noise)" for name in attributes],
            "means": [f"mean({term})" for term, _, _ in self._averaged],
            "groups": [f"{e.name}[{level}]" for e in dense for level in e.levels or ()],
        }

    @property
    def _attribute_effects(self) -> dict[str, np.ndarray]:
        """Each reported effect, as a combination of the method's. A label with a reference level
        is reported as differences from that.
        """
        unit = iter(np.eye(self.terms.attribute_terms))
        found = {e.terms[0]: next(unit) / e.scale for e in self._numbers}
        for e in (self._labels[i] for i in self.terms.dense(attribute=True)):
            own = {f"{e.name}[{level}]": next(unit) for level in e.levels or ()}
            if e.name in (self.model.reference or ()):
                reference = own.pop(next(iter(own)))
                own = {name: effect - reference for name, effect in own.items()}
            found |= own
        return found

    @property
    def _averaged(self) -> list[tuple[str, float, float]]:
        return self.reported(self.features)[self.terms.features - self.terms.means :]

    def _per_unit(self, key: str, values: np.ndarray) -> np.ndarray:
        """For one unit of each column, with a last axis for the names."""
        combinations = np.array([*self._attribute_effects.values()])
        slopes = self.reported(self.features)[: self.terms.moderated - 1]
        if key == "scale_effects":
            return values @ combinations.T
        if key == "attribute_slope_sd":
            return (values / [unit for *_, unit in slopes]).reshape(*values.shape[:-2], -1)
        if key == "means":
            return values / [unit for _, _, unit in self._averaged]
        if key == "effects":
            change = np.diag([1.0, *(1 / unit for _, _, unit in slopes)])
            change[1:, 0] = [-centre / unit for _, centre, unit in slopes]
            return (combinations @ values @ change).reshape(*values.shape[:-2], -1)
        return values


def _transform(model: Any, table: Table) -> str | None:
    family = FAMILIES[model.family]
    if family.link != "identity":
        return "log" if family.errors and model.censored is None else None
    if model.transform != "auto":
        return model.transform
    if {model.offset, model.se, model.censored} != {None}:
        return None
    y = table.numbers(model.target)
    if total(np.sum(y < 0)) or not total(np.sum(y > 0)):
        return None
    mean, sd = mean_and_sd(np.where(y > 0, y, np.nan))
    return "auto" if sd > _LEAST_VARIATION * mean else None


def _attribute(model: Any, table: Table, name: Hashable) -> Encoding:
    label = name in model.categorical or table.is_id(name)
    return learn_encoding(table, name, label, MAX_LABEL_LEVELS).with_reference(model.reference)


def _has_two_values(encoding: Encoding, table: Table) -> bool:
    values = encoding.read(table).astype(float)
    return len(set().union(*gather_plain(np.unique(values[~np.isnan(values)])[:3].tolist()))) == 2


def _told_apart(table: Table, encoding: Encoding, codes: np.ndarray) -> np.ndarray:
    """A code of its own for each unseen level, which is the same in every table that has it."""
    if not (unseen := codes == len(encoding.levels or ())).any():
        return codes
    here = learn_encoding(table, encoding.name, True, len(table))
    hashes = pd.util.hash_array(np.array([*map(str, here.levels or ())], object))
    codes[unseen] += 1 + (hashes % _UNSEEN_CODES)[here.read(table)[unseen].astype(int)]
    return codes


def _periods(time: Encoding, table: Table, seasonal: bool) -> list[float]:
    """Without an effect of each, the seasons and the curve would be bent to fit common shocks."""
    times = np.unique(np.concatenate(gather_plain(np.unique(time.read(table)).tolist())))
    most = min(total(np.array(len(table))) / _SHARING, MAX_LABEL_LEVELS)
    if len(times) > most or not (seasonal or len(times) > DENSE_LEVELS):
        return []
    # Padded, so that another table rarely compiles anew.
    size = max(2 ** (len(times) - 1).bit_length(), DENSE_LEVELS)
    return np.pad(times.astype(float), (0, size - len(times)), "edge").tolist()
