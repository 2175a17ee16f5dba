"""A NumPyro function as a `Model`: each of its arguments is a column, passed as it is."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from ..data.attributes import read_attribute, with_unseen_level
from ..data.encoding import Encoding, learn_encoding, learn_time, require_times
from ..data.screening import no_events
from ..data.series import TIME
from ..data.table import Table
from ..data.tasks import Rows
from ..errors import DataError, ModelError, suggestion
from ..kernels.axes import namespace
from ..runtime.devices import gather, mean_and_sd, total
from .program import Program, Traits
from .protocol import Model, Raw, Schema
from .sites import Columns
from .terms import Roles
from .variables import Variable
from .wrappers import parameters_of

_ATTRIBUTES = "attributes of the task"  # among the sources, under a name no argument can have
_MAX_LEVELS = 128


@dataclass(frozen=True, eq=False)
class Function(Model):
    function: Callable[..., object]
    maps_columns: ClassVar[bool] = True

    def bind(self, table: Table, columns: Mapping[str, object] | None) -> Schema:
        return self.bind_roles(table, columns, Roles())

    def bind_roles(
        self, table: Table, columns: Mapping[str, object] | None, roles: Roles
    ) -> Schema:
        return Arguments.learn(self.function, table, columns, roles)

    def read_columns(
        self, names: list[str], columns: Mapping[str, object] | None
    ) -> dict[Hashable, bool]:
        sources = {p.name: p.name for p in parameters_of(self.function)} | dict(columns or {})
        listed = (list(x) if isinstance(x, tuple) else x for x in sources.values())
        return {name: False for source in listed for name in _names(source)}

    def restore(self, saved: dict[str, Any]) -> Schema:
        return Arguments(self.function, **saved)


def as_model(model: object) -> Model:
    """What the user passed as a model. This is the only place that asks what kind it is."""
    if isinstance(model, Model):
        return model
    if not callable(model):
        raise ModelError(f"The model must be a NumPyro function, not {type(model).__name__}.")
    return Function(model)


@dataclass(frozen=True, eq=False)
class Arguments(Schema):
    """Which column goes to each argument of a NumPyro function.

    Attributes:
        columns: For each argument, a column, or a list of columns to stack on the last axis.
        shapes: The shape of one row of each argument.
        whole: The arguments that held integers in training, which a model may index with.
        time: An argument that takes a column of dates gets days since the first in training.
        shared: The sites that all tasks share.
    """

    columns: dict[str, Any]
    shapes: dict[str, list[int]]
    whole: list[str]
    time: Encoding | None = None
    attributes: list[Encoding] = field(default_factory=list)
    shared: tuple[str, ...] = ()

    @classmethod
    def learn(
        cls,
        model: Callable[..., object],
        table: Table,
        columns: Mapping[str, object] | None,
        roles: Roles = Roles(),  # noqa: B008
    ) -> Arguments:
        parameters = parameters_of(model)
        named = {p.name: p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
        mapping = {k: list(v) if isinstance(v, tuple) else v for k, v in (columns or {}).items()}
        if not any(p.kind is p.VAR_KEYWORD for p in parameters):
            for name in mapping.keys() - named.keys():
                raise ModelError(f"The model has no argument {name!r}. {suggestion(name, named)}")
        for name, parameter in named.items():
            if name not in mapping and (name in table or parameter.default is parameter.empty):
                mapping[name] = name
        time = None if roles.time is None else learn_time(table, roles.time)
        shapes, whole = dict[str, list[int]](), list[str]()
        used = [name for source in mapping.values() for name in _names(source)]
        attributes = [_attribute(table, name, name in used) for name in roles.attributes]
        schema = cls(
            model, mapping, shapes, whole, time, attributes, roles.shared, fixed=roles.fixed
        )
        for argument, source in mapping.items():
            parts = [schema._read(table, name) for name in _names(source)]
            if not parts:
                raise DataError(f"columns[{argument!r}] names no column.")
            shapes[argument] = [*parts[0].shape[1:], *[len(parts)] * isinstance(source, list)]
            if gather(all(p.dtype.kind in "biu" or _integers_with_gaps(p) for p in parts)).all():
                whole.append(argument)
        # A target with no column would otherwise pass for one more latent.
        absent = [name for name, p in named.items() if name not in mapping and p.default is None]
        try:
            if absent:  # tracing is slow, so it waits until it is needed
                traced = schema.program().model
                absent = [k for k in absent if k in (*traced.latents, *traced.row_latents)]
        except ModelError as error:
            raise DataError(
                f"The data have no column {absent[0]!r}. {suggestion(absent[0], table.source)} "
                f"Without it: {error}"
            ) from None
        for name in absent:
            table.column(name)
        return schema

    @property
    def sources(self) -> dict[str, list[Hashable]]:
        found = {argument: _names(source) for argument, source in self.columns.items()}
        roles = {TIME: [self.time.name] if self.time else [], _ATTRIBUTES: [*self.roles.attributes]}
        return found | {role: names for role, names in roles.items() if names}

    @property
    def roles(self) -> Roles:
        names = tuple(e.name for e in self.attributes)
        return Roles(self.time and self.time.name, names, self.shared, self.fixed)

    @property
    def _encodings(self) -> dict[Hashable, Encoding]:
        return {e.name: e for e in (self.time, *self.attributes) if e}

    @cached_property
    def variables(self) -> dict[Hashable, Variable]:
        found: dict[Hashable, Variable] = {}
        for argument, names in self.sources.items():
            scalars = argument in self.shapes and math.prod(self.shapes[argument]) == len(names)
            for i, name in enumerate(names):
                encoding = self._encodings.get(name, Encoding(name, "number", []))
                variable = Variable(
                    encoding,
                    random=encoding.levels is not None,
                    moves_prior=name in self.roles.attributes,
                    continuous=None if encoding.kind == "number" else encoding.levels is None,
                    place=(argument, i) if scalars else None,
                )
                found.setdefault(name, variable)
        return found

    def program(self) -> Program:
        clocks = self.time and tuple(k for k, v in self.columns.items() if v == self.time.name)
        traits = Traits(
            clocks=clocks,
            shared=self.shared,
            non_centred=self.keeps_nested,
            fixed=self.fixed,
            additions=self.additions,
        )
        return Program(self.model, self.shapes, self.whole, traits)

    def read(self, table: Table, name: Hashable) -> np.ndarray:
        if name in (names := self.roles.attributes):
            return read_attribute(table, name, self._read, self.held, names.index(name))
        return self._read(table, name)

    def _read(self, table: Table, name: Hashable) -> np.ndarray:
        if self.time and name == self.time.name:
            require_times(table, name)
        if (encoding := self._encodings.get(name)) is None:
            return table.numbers(name)
        return with_unseen_level(table, encoding, encoding.read(table))

    def encode(self, raw: Raw) -> Columns:
        encoded = {TIME: raw[self.time.name].astype(float)} if self.time else {}
        for argument, source in self.columns.items():
            parts = [raw[name] for name in _names(source)]
            xp = namespace(parts)
            values = xp.stack(parts, axis=-1) if isinstance(source, list) else parts[0]
            if list(values.shape[1:]) != self.shapes[argument]:
                raise DataError(
                    f"Each row of {source!r} has shape {values.shape[1:]}, but the prior was "
                    f"fitted on rows of shape {tuple(self.shapes[argument])}."
                )
            # An argument that was whole in training may still be asked about 2.5.
            exact = values.dtype.kind in "biu" or (xp is np and not np.any(values % 1))
            encoded[argument] = values.astype(int if argument in self.whole and exact else float)
        return encoded

    def problems(self, program: Program, rows: Rows) -> Iterator[str]:
        for target in program.targets:
            values = rows.columns[target][rows.seen[target]]
            if target in self.whole and not total(np.array(np.count_nonzero(values))):
                yield no_events(self.sources[target][0], "0")


def _attribute(table: Table, name: Hashable, is_argument: bool) -> Encoding:
    """One that the function also takes must hold numbers."""
    if is_argument:
        table.numbers(name)
    encoding = learn_encoding(table, name, table.is_id(name), _MAX_LEVELS)
    if is_argument and encoding.levels is not None:  # Booleans, or numbers as categories
        centre, scale = mean_and_sd(table.numbers(name).astype(float))
        return Encoding(name, "number", [centre], scale or 1.0)
    return encoding


def _names(source: Any) -> list[Hashable]:
    return source if isinstance(source, list) else [source]


def _integers_with_gaps(values: np.ndarray) -> bool:
    """Whether this is an integer column that pandas made float to hold its missing values."""
    gaps = np.isnan(values)
    return bool(gaps.any() and not np.any(values[~gaps] % 1))
