"""A NumPyro function as a `Model`: each of its arguments is a column, passed as it is."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from ..data.screening import no_events
from ..data.table import Table
from ..data.tasks import Rows
from ..errors import DataError, ModelError, suggestion
from ..kernels.axes import namespace
from ..runtime.devices import gather, total
from .program import Program
from .protocol import Model, Raw, Schema


@dataclass(frozen=True, eq=False)
class Function(Model):
    function: Callable[..., Any]
    maps_columns: ClassVar[bool] = True

    def bind(self, table: Table, columns: Mapping[str, Any] | None) -> Schema:
        return Arguments.learn(self.function, table, columns)

    def restore(self, saved: dict[str, Any]) -> Schema:
        return Arguments(self.function, **saved)


def as_model(model: Any) -> Model:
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
    """

    columns: dict[str, Any]
    shapes: dict[str, list[int]]
    whole: list[str]

    @classmethod
    def learn(cls, model: Any, table: Table, columns: Mapping[str, Any] | None) -> Arguments:
        parameters = inspect.signature(model).parameters.values()
        named = {p.name: p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
        mapping = {k: list(v) if isinstance(v, tuple) else v for k, v in (columns or {}).items()}
        if not any(p.kind is p.VAR_KEYWORD for p in parameters):
            for name in mapping.keys() - named.keys():
                raise ModelError(f"The model has no argument {name!r}. {suggestion(name, named)}")
        for name, parameter in named.items():
            if name not in mapping and (name in table or parameter.default is parameter.empty):
                mapping[name] = name
        shapes, whole = {}, []
        for argument, source in mapping.items():
            parts = [table.numbers(name) for name in _names(source)]
            if not parts:
                raise DataError(f"columns[{argument!r}] names no column.")
            shapes[argument] = [*parts[0].shape[1:], *[len(parts)] * isinstance(source, list)]
            if gather(all(p.dtype.kind in "biu" or _integers_with_gaps(p) for p in parts)).all():
                whole.append(argument)
        schema = cls(model, mapping, shapes, whole)
        # A target with no column would otherwise pass for one more latent.
        absent = [name for name, p in named.items() if name not in mapping and p.default is None]
        try:
            absent = [name for name in absent if name in schema.program().latents]
        except ModelError as error:
            if not absent:
                raise
            raise DataError(
                f"The data have no column {absent[0]!r}. {suggestion(absent[0], table.source)} "
                f"Without it: {error}"
            ) from None
        for name in absent:
            table.column(name)
        return schema

    @property
    def sources(self) -> dict[str, list[Any]]:
        return {argument: _names(source) for argument, source in self.columns.items()}

    def program(self) -> Program:
        return Program(self.model, self.shapes, self.whole)

    def encode(self, raw: Raw) -> dict[str, Any]:
        encoded = {}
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

    def is_continuous(self, name: Hashable, values: pd.Series) -> bool:
        # A whole-number argument may be an index, unless it has gaps or many values.
        return values.dtype.kind == "f" or values.max() - values.min() >= max(values.nunique(), 8)

    def problems(self, program: Program, rows: Rows) -> Iterator[str]:
        for target, seen in rows.seen.items():
            values = rows.columns[target][seen]
            if target in self.whole and not total(np.array(np.count_nonzero(values))):
                yield no_events(self.sources[target][0], "0")


def _names(source: Any) -> list[Any]:
    return source if isinstance(source, list) else [source]


def _integers_with_gaps(values: np.ndarray) -> bool:
    """Whether this is an integer column that pandas made float to hold its missing values."""
    gaps = np.isnan(values)
    return bool(gaps.any() and not np.any(values[~gaps] % 1))
