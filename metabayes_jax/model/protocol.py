"""The one protocol for models: a `Model`, and the `Schema` that binds it to a table."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field, fields
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpyro import handlers

from ..data.table import Table
from ..data.tasks import Ragged, Rows
from ..errors import ModelError, listing
from .additions import Addition, hidden_latents
from .program import Program
from .rules import outside_support
from .sites import Columns, Values
from .terms import Roles
from .variables import Units, Variable

Raw = dict[Hashable, Any]  # numeric columns under the user's names


class Required(NamedTuple):
    """The columns without which a row cannot be scored.

    Attributes:
        series: Whether other rows depend on it, even if it has no target.
        support: `real` or `count`, if the target is one number that has a naive forecast.
        weights: The column of frequency weights, if there is one.
    """

    targets: list[Hashable]
    features: list[Hashable]
    series: bool
    support: str | None
    weights: Hashable | None = None


class Model(ABC):
    """A description of one task, which has not yet seen a table."""

    maps_columns: ClassVar[bool] = False  # whether the `columns=` of `fit` is meant for it

    @abstractmethod
    def bind(self, table: Table, columns: Mapping[str, object] | None) -> Schema:
        """Learn from the training table how to encode its columns."""

    def bind_roles(
        self, table: Table, columns: Mapping[str, object] | None, roles: Roles
    ) -> Schema:
        """`bind`, with any time, attributes and shared sites."""
        if roles != Roles():
            raise ModelError(
                f"{type(self).__name__} takes no time=, attributes=, shared= or fixed=. To give it "
                "those, define bind_roles."
            )
        return self.bind(table, columns)

    @abstractmethod
    def restore(self, saved: dict[str, Any]) -> Schema:
        """The schema for which `saved_fields` gave `saved`."""

    def describe(self) -> dict[str, Any] | None:
        """Its `name` and `options`, which `load` compares, or rebuilds an exported class from."""
        return None

    def required_columns(
        self, table: Table, columns: Mapping[str, object] | None, roles: Roles, target: str | None
    ) -> Required:
        """What it takes to score a row's `target`; None means all targets."""
        schema = self.bind_roles(table, columns, roles)
        program, sources = schema.program(), schema.sources
        sites = program.targets
        scored = [k for k in sites if target in (None, k, sites[k], *sources[k])]
        if not sites:
            raise ModelError("The model has only factors, so no observation can be predicted.")
        if not scored:
            raise ModelError(f"The model observes {listing(sites)}, not {target!r}.")
        features = [k for k in sources if k not in sites]
        targets, others = ([name for k in ks for name in sources[k]] for ks in (scored, features))
        discrete = {*scored} <= {*program.analysis.discrete}
        binary = discrete and all(program.analysis.supports[k] == "Boolean" for k in scored)
        plain = len(scored) == len(targets) == 1 and not program.model.arguments[scored[0]].shape
        support, series = "count" if discrete else "real", program.series is not None
        return Required(targets, others, series, support if plain and not binary else None)

    def category_columns(self, table: Table) -> list[Hashable]:
        """The features that can be read only at the levels seen in training."""
        return []

    def read_columns(
        self, names: list[str], columns: Mapping[str, object] | None
    ) -> dict[Hashable, bool]:
        """Those of a table's columns that it may read, and whether each holds labels."""
        return dict.fromkeys(names, False)

    def has_terms(self, roles: Roles) -> bool:
        """Whether it is a latent Gaussian model with `Terms`, and so has no written prior."""
        return False

    def classical(self, roles: Roles, *, mixed: bool) -> tuple[Model, Roles]:
        """The form that `evaluate` compares with: as a mixed model, or as a plain regression."""
        return self, roles if mixed else roles._replace(attributes=())


ModelLike = Model | Callable[..., object]  # the second is a NumPyro function


@dataclass(frozen=True, eq=False)
class Schema(ABC):
    """A model bound to its training table. Its fields, but for `model` and `held`, are saved.

    Attributes:
        model: As the user gave it.
        additions, keeps_nested, fixed: What the fit has chosen of the program's `Traits`.
        held: Tasks whose attributes are known already, and need not be given again.
    """

    model: Any
    _: KW_ONLY
    additions: tuple[Addition, ...] = ()
    keeps_nested: bool = False
    fixed: tuple[str, ...] = ()
    held: Ragged | None = field(default=None, repr=False)

    @property
    @abstractmethod
    def sources(self) -> dict[str, list[Hashable]]:
        """The columns that each model argument is made from."""

    @abstractmethod
    def program(self) -> Program: ...

    @abstractmethod
    def encode(self, raw: Raw) -> Columns:
        """The model's arguments. Works on NumPy arrays and under `jit`."""

    @property
    def roles(self) -> Roles:
        return Roles()

    @cached_property
    def variables(self) -> dict[Hashable, Variable]:
        """Each column of `sources`."""
        return {name: Variable() for names in self.sources.values() for name in names}

    @property
    def units(self) -> Units:
        return Units()

    def read(self, table: Table, name: Hashable) -> np.ndarray:
        """One column as numbers, NaN where missing."""
        return table.numbers(name)

    def numpyro_model(
        self, program: Program, sample: Callable[..., Values]
    ) -> Callable[..., object]:
        """The model with its latents and params taken from `sample`, for NumPyro's own tools."""

        def model(*args: object, **kwargs: object) -> object:
            values = sample()
            # Reparametrising drops the written priors; substituting would keep them in the density.
            sites = {*program.latents, *program.params.sampled} - program.latents.kept.keys()
            fixed = {name: lambda name, fn, obs: (None, values[name]) for name in sites}
            params = {name: values[name] for name in program.params if name not in sites}
            with (
                handlers.block(hide=list(params)),
                handlers.substitute(data=params),
                handlers.reparam(config=fixed),
            ):
                return program.model.function(*args, **kwargs)

        return model

    def outside(self, program: Program, rows: Rows) -> dict[str, tuple[np.ndarray, str]]:
        """For each target, the rows that the likelihood cannot produce, and what it can."""
        return outside_support(program, rows)

    def report(self, values: Values) -> Values:
        """Sites' values under the user's names and units."""
        return {k: v for k, v in values.items() if k not in hidden_latents(self.additions)}

    def shared_names(self, params: Iterable[str]) -> list[str]:
        """The names that `report` gives to these params."""
        return list(params)

    def problems(self, program: Program, rows: Rows) -> Iterator[str]:
        """What the training rows leave undetermined."""
        yield from ()


def saved_fields(schema: Schema) -> dict[str, Any]:
    """What `Model.restore` needs."""
    names = [f.name for f in fields(schema) if f.name not in ("model", "held")]
    return {name: getattr(schema, name) for name in names}


def target_columns(schema: Schema, program: Program) -> list[Hashable]:
    """The table's columns that the targets are made from."""
    return [name for target in program.targets for name in schema.sources[target]]


def feature_columns(schema: Schema, program: Program) -> list[Hashable]:
    """The table's columns that the other arguments are made from."""
    return [x for k, names in schema.sources.items() if k not in program.targets for x in names]
