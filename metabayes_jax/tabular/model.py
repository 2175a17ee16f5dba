"""What `Regression` and `Curves` share: their columns, and the checks on them."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar

import numpy as np
from pandas.api.types import is_list_like

from ..data.encoding import kind_of
from ..data.interactions import factor_names
from ..data.table import Table
from ..errors import ModelError, listing, require_choice
from ..model.protocol import Model, Required, Schema
from ..model.terms import Roles
from .design import Design
from .families import FAMILIES, Family
from .observation import read_positive
from .panel import Panel

_RESERVED = ("intercept", "noise", "df", "concentration")
# Older files do not have these options.
_SINCE_VERSION_2: dict[str, Any] = {"groups": (), "nugget": True}
_SINCE_VERSION_2 |= dict.fromkeys(("se", "weights", "censored", "reference"))


def _require_name(option: str, name: object) -> None:
    if not isinstance(name, Hashable):
        raise ModelError(
            f"{option} must be the name of a column, not its values or a {type(name).__name__}. "
            "The table itself goes to mb.fit."
        )


@dataclass(frozen=True)
class TableModel(Model):
    """A subclass also has `noise`, `nugget`, `hidden`, `season` and `transform`, or constants."""

    target: Hashable
    features: Sequence[Hashable] = ()
    _: KW_ONLY
    shared: Sequence[Hashable] = ()
    categorical: Sequence[Hashable] = ()
    groups: Sequence[Hashable] = ()
    family: str = "normal"
    trials: Hashable = None
    offset: Hashable = None
    se: Hashable = None
    weights: Hashable = None
    censored: Hashable = None
    reference: Mapping[Any, Any] | None = field(default=None, hash=False)
    curves: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if isinstance(self.target, list | set):
            raise ModelError(
                f"The first argument is the target, which is one column, not {self.target!r}. Put "
                f"the features second, as in mb.{type(self).__name__}('y', ['a', 'b']), and fit a "
                "model for each target."
            )
        for option in ("target", "trials", "offset", "se", "weights", "censored"):
            _require_name(option, getattr(self, option))
        for option in ("features", "shared", "categorical", "groups"):
            self._as_tuple(option)
            for name in getattr(self, option):
                _require_name(f"Each of {option}", name)
        require_choice("family", self.family, FAMILIES)
        require_choice("link", FAMILIES[self.family].link, ("identity", "log", "logit"))
        self._require_distinct(())
        if self.target in (self.trials, self.offset):
            raise ModelError(f"The target {self.target!r} cannot also be trials or offset.")
        if FAMILIES[self.family].trials != (self.trials is not None):
            name = self.family if self.trials is None else "binomial"
            raise ModelError(f"family={name!r} and trials= go together: give both or neither.")
        self._check_observation(FAMILIES[self.family])
        if not isinstance(self.reference, Mapping | None):
            raise ModelError(f"reference must be {{'column': 'level'}}, not {self.reference!r}.")
        object.__setattr__(self, "reference", dict(self.reference or {}) or None)

    def _check_observation(self, family: Family) -> None:
        used = [self.target, *self.features, *self.shared, *self.groups, self.trials, self.offset]
        for option in ("se", "weights", "censored"):
            if (name := getattr(self, option)) is not None and name in used:
                raise ModelError(f"{name!r} is the column of {option}=. For another use, copy it.")
            used.append(name)
        if self.se is not None and not (family.errors and family.link == "identity"):
            raise ModelError(
                f"se= is for the normal and student_t families, not {self.family!r}. Give "
                "estimates and standard errors on a scale such as the log."
            )
        if self.censored is not None and (family.binary or family.ordered):
            raise ModelError(f"A target of family {self.family!r} is a class: it has no censoring.")

    def input_columns(self, table: Table) -> list[Hashable]:
        """Those that the features and shared terms are made from."""
        terms = (*self.features, *self.shared)
        return [*dict.fromkeys(k for term in terms for k in factor_names(term, table.source))]

    def _as_tuple(self, option: str) -> None:
        value = () if (value := getattr(self, option)) is None else value
        object.__setattr__(self, option, tuple(value) if is_list_like(value) else (value,))

    def _require_distinct(self, attributes: Sequence[Hashable]) -> None:
        inputs = [*self.features, *self.shared, *self.groups, *attributes]
        used = [self.target, *inputs]
        if repeated := {name for name in used if used.count(name) > 1}:
            raise ModelError(
                f"Name {listing(repeated)} once only, as target, feature, shared, group or "
                "attribute."
            )
        if clash := [name for name in inputs if name in _RESERVED]:
            raise ModelError(f"{listing(clash)} names one of the model's own terms. Rename it.")

    def bind(self, table: Table, columns: Mapping[str, object] | None) -> Schema:
        return self.bind_roles(table, columns, Roles())

    def bind_roles(
        self, table: Table, columns: Mapping[str, object] | None, roles: Roles
    ) -> Schema:
        name = type(self).__name__
        if roles.shared:
            raise ModelError(f"Name the shared columns in the model: mb.{name}(..., shared=).")
        if roles.fixed:
            raise ModelError(f"{name} has no written priors for fixed= to keep.")
        if columns:
            raise ModelError(f"{name} names its own columns, so columns= does not apply.")
        self._require_distinct(roles.attributes)
        if self.target in (inputs := self.input_columns(table)):
            raise ModelError(f"The target {self.target!r} cannot be part of an interaction.")
        used = [self.target, *inputs, *self.groups, *roles.attributes]
        if stray := [name for name in self.categorical if name not in used]:
            raise ModelError(
                f"categorical names {listing(stray)}; add it to features, shared or attributes."
            )
        contrasted = [*inputs, *roles.attributes, *[self.target] * FAMILIES[self.family].binary]
        if stray := [name for name in self.reference or () if name not in contrasted]:
            raise ModelError(
                f"reference names {listing(stray)}, but only features, shared columns, "
                "attributes and a binary target have a reference level."
            )
        if roles.time in (self.target, *self.categorical, *self.groups, *roles.attributes):
            raise ModelError(
                f"The time {roles.time!r} cannot also be the target, a label or an attribute. For "
                "an effect of each period, copy the column and make the copy a group."
            )
        if self.weights is not None:
            weights = np.nan_to_num(read_positive(table, self.weights, "weight"))
            table = dataclasses.replace(table, weights=weights if weights.any() else None)
        if self.has_terms(roles):
            return Panel.with_roles(self, table, roles)
        return Design.learn(self, table)

    def has_terms(self, roles: Roles) -> bool:
        return self.curves or bool(self.groups) or roles != Roles()

    def with_time(self, time: Hashable | None) -> TableModel:
        """With every column that it takes as a feature listed."""
        return self

    def restore(self, saved: dict[str, Any]) -> Schema:
        return (Panel if "groups" in saved else Design)(self, **saved)

    def describe(self) -> dict[str, Any]:
        kind = next(k for k in type(self).__mro__ if TableModel in k.__bases__)
        options = {f.name: getattr(self, f.name) for f in dataclasses.fields(kind)}
        for name, default in _SINCE_VERSION_2.items():
            if options.get(name) == default:
                del options[name]
        return {"name": kind.__name__, "options": options}

    def required_columns(
        self, table: Table, columns: Mapping[str, object] | None, roles: Roles, target: str | None
    ) -> Required:
        optional = [k for k in (self.trials, self.offset, self.se, self.weights) if k is not None]
        features = [*self.input_columns(table), *self.groups, *optional, *roles.attributes]
        family = FAMILIES[self.family]
        plain = not (family.binary or family.ordered) and self.censored is None
        support = "count" if family.discrete else "real"
        return Required([self.target], features, False, support if plain else None, self.weights)

    def read_columns(
        self, names: list[str], columns: Mapping[str, object] | None
    ) -> dict[Hashable, bool]:
        inputs = [k for term in (*self.features, *self.shared) for k in factor_names(term, names)]
        optional = self.trials, self.offset, self.se, self.weights, self.censored
        used = [self.target, *inputs, *self.groups, *(k for k in optional if k is not None)]
        labels = *self.categorical, *self.groups, *[self.target] * FAMILIES[self.family].ordered
        return {name: name in labels for name in used}

    def category_columns(self, table: Table) -> list[Hashable]:
        inputs = self.input_columns(table)
        return [
            k for k in inputs if k in self.categorical or kind_of(table.column(k)) == "category"
        ]
