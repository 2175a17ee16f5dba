"""How a table's columns become a model's arguments, and results return to the user's units."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
import pandas as pd

from ..data.screening import no_events
from ..data.table import Table, by_row
from ..data.tasks import Ragged, Rows
from ..errors import DataError, ModelError, count, listing, suggestion, warn
from ..runtime.devices import gather, total
from .program import Program

Raw = dict[Hashable, Any]  # numeric columns under the user's names


class Schema(ABC):
    """What a prior remembers of its table. `Mapped` serves users' models, `Design` Regression."""

    @property
    @abstractmethod
    def sources(self) -> dict[str, list[Any]]:
        """The columns that each model argument is made from."""

    @abstractmethod
    def program(self) -> Program: ...

    @abstractmethod
    def read(self, table: Table, name: Hashable) -> np.ndarray:
        """One column as numbers, NaN where missing."""

    @abstractmethod
    def encode(self, raw: Raw) -> dict[str, Any]:
        """The model's arguments. Works on NumPy arrays and under `jit`."""

    @abstractmethod
    def outside(self, program: Program, rows: Rows) -> dict[str, tuple[np.ndarray, str]]:
        """For each target, the rows that the likelihood cannot produce, and what it can."""

    def report(self, values: dict[str, Any]) -> dict[str, Any]:
        """Sites' values under the user's names and units."""
        return values

    def shared_names(self, params: Iterable[str]) -> list[str]:
        """The names that `report` gives to these params."""
        return list(params)

    def numeric_features(self, targets: Collection[Hashable]) -> list[Any]:
        """The columns, other than the targets, whose values are quantities."""
        names = dict.fromkeys(name for names in self.sources.values() for name in names)
        return [name for name in names if name not in targets]

    def encoded_column(self, columns: dict[str, Any], name: Hashable) -> np.ndarray | None:
        """One of `numeric_features` from the model's arguments, if it has one number a row."""
        argument, names = next((k, names) for k, names in self.sources.items() if name in names)
        column = columns[argument].reshape(len(columns[argument]), -1)
        return column[:, names.index(name)] if column.shape[1] == len(names) else None

    def problems(self, rows: Rows) -> Iterator[str]:
        """What the training rows leave undetermined."""
        yield from ()

    def unseen(self, table: Table) -> list[str]:
        """A phrase for each column that has categories which training did not."""
        return []

    def units(self) -> tuple[float, float]:
        """The shift and scale from the model's target to the user's."""
        return 0.0, 1.0

    def classes(self) -> list[Any] | None:
        """Labels of the target's classes, if it has any."""
        return None

    def rows(self, program: Program, table: Table) -> tuple[Rows, np.ndarray]:
        """Encode every row, in the table's order, and say which have all their features."""
        raw: Raw = {}
        seen: dict[str, np.ndarray] = {}
        complete = np.ones(len(table), bool)
        for argument, names in self.sources.items():
            present = complete
            if argument in program.targets:
                present = seen[argument] = np.ones(len(table), bool)
            for name in names:
                if argument in seen and name not in table:
                    trailing = program.arguments[argument].shape if len(names) == 1 else ()
                    values = np.full((len(table), *trailing), np.nan)
                else:
                    values = self.read(table, name)
                if values.dtype.kind == "f" and (gaps := np.isnan(values)).any():
                    present &= ~by_row(gaps)
                    # Any real value will do, since the row is masked or dropped.
                    values = np.where(gaps, 0 if gaps.all() else values[~gaps][0], values)
                raw[name] = values
        rows = Rows(self.encode(raw), seen).masked(complete)
        for argument, (bad, allowed) in self.outside(program, rows).items():
            if (bad := bad & rows.seen[argument]).any():
                row, name = np.argmax(bad), self.sources[argument][0]
                raise DataError(
                    f"Column {name!r} is {raw[name][row]} in {table.where(row)}, outside the "
                    f"support of the likelihood: {allowed}. Fix the {count(bad.sum(), 'row')} "
                    "like it, or choose another likelihood."
                )
        return rows, complete

    def tasks(self, program: Program, table: Table) -> Ragged:
        """The usable rows, grouped by task. The rest are counted in a warning."""
        wanted = [self.sources[argument][0] for argument in program.targets]
        if not any(name in table for name in wanted):
            table.column(wanted[0])
        rows, _ = self.rows(program, table)
        owner, keep = table.owner, rows.real & (table.owner >= 0)
        if not keep.all():
            names = dict.fromkeys(name for names in self.sources.values() for name in names)
            cause = self.cause(table, names, owner.min() < 0)
            if not keep.any():
                raise DataError(f"No rows are left: every row has {cause}.")
            first = table.where(np.argmin(keep))
            warn(f"Dropped {count((~keep).sum(), 'row')} with {cause}, first {first}.")
            rows, owner = rows.at(keep), owner[keep]
        return Ragged.group(rows, owner, table.ids)

    def cause(self, table: Table, names: Iterable[Hashable], no_task: bool = False) -> str:
        """Why some rows cannot be used, as a phrase."""
        gappy = [name for name in names if name in table and np.any(pd.isna(table.column(name)))]
        places = [listing(gappy)] * bool(gappy) + ["the task column"] * bool(no_task)
        missing = [f"missing values in {' and '.join(places)}"] * bool(places)
        return " or ".join(missing + self.unseen(table)) or "missing values"


@dataclass(frozen=True, eq=False)
class Mapped(Schema):
    """Columns passed to the user's own model as they are.

    Attributes:
        columns: For each argument, a column, or a list of columns to stack on the last axis.
        shapes: The shape of one row of each argument.
        whole: The arguments that held integers in training, which a model may index with.
    """

    model: Callable[..., Any]
    columns: dict[str, Any]
    shapes: dict[str, list[int]]
    whole: list[str]

    @classmethod
    def learn(cls, model: Any, table: Table, columns: Mapping[str, Any] | None) -> Mapped:
        if not callable(model):
            raise ModelError(f"The model must be a NumPyro function, not {type(model).__name__}.")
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
            if gather(all(p.dtype.kind in "biu" or _gappy_integers(p) for p in parts)).all():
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

    def read(self, table: Table, name: Hashable) -> np.ndarray:
        return table.numbers(name)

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

    def outside(self, program: Program, rows: Rows) -> dict[str, tuple[np.ndarray, str]]:
        return program.outside(rows)

    def problems(self, rows: Rows) -> Iterator[str]:
        for target, seen in rows.seen.items():
            values = rows.columns[target][seen]
            if target in self.whole and not total(np.array(np.count_nonzero(values))):
                yield no_events(self.sources[target][0], "0")


def namespace(arrays: Any) -> Any:
    """NumPy for host arrays, and `jax.numpy` if any is a JAX array."""
    return np if all(isinstance(array, np.ndarray) for array in arrays) else jnp


def _names(source: Any) -> list[Any]:
    return source if isinstance(source, list) else [source]


def _gappy_integers(values: np.ndarray) -> bool:
    """Whether this is an integer column that pandas made float to hold its missing values."""
    gaps = np.isnan(values)
    return bool(gaps.any() and not np.any(values[~gaps] % 1))
