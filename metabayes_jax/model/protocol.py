"""The one protocol for models: a `Model`, and the `Schema` that binds it to a table."""

from __future__ import annotations

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd
from numpyro import handlers

from ..data.table import Table, by_row
from ..data.tasks import Ragged, Rows
from ..errors import DataError, ModelError, count, listing, warn
from .additions import Addition, hidden_latents
from .program import Program
from .rules import (
    outside_support,
    reference_values,
    require_independent_rows,
    require_no_later_rows,
)
from .sites import Values
from .terms import Roles

Raw = dict[Hashable, Any]  # numeric columns under the user's names


class Required(NamedTuple):
    """The columns without which a row cannot be scored.

    Attributes:
        series: Whether other rows depend on it, even if it has no target.
        support: `real` or `count`, if the target is one number that has a naive forecast.
    """

    targets: list[Hashable]
    features: list[Hashable]
    series: bool
    support: str | None


class Model(ABC):
    """A description of one task, which has not yet seen a table."""

    maps_columns: ClassVar[bool] = False  # whether the `columns=` of `fit` is meant for it

    @abstractmethod
    def bind(self, table: Table, columns: Mapping[str, Any] | None) -> Schema:
        """Learn from the training table how to encode its columns."""

    def bind_roles(self, table: Table, columns: Mapping[str, Any] | None, roles: Roles) -> Schema:
        """`bind`, with any time, attributes and shared sites."""
        if roles != Roles():
            raise ModelError(
                f"{type(self).__name__} takes no time=, attributes=, shared= or fixed=. To give it "
                "those, define bind_roles."
            )
        return self.bind(table, columns)

    @abstractmethod
    def restore(self, saved: dict[str, Any]) -> Schema:
        """The schema for which `Schema.describe` gave `saved`."""

    def describe(self) -> dict[str, Any] | None:
        """Its `name` and `options`, which `load` compares, or rebuilds an exported class from."""
        return None

    def required_columns(
        self, table: Table, columns: Mapping[str, Any] | None, roles: Roles, target: str | None
    ) -> Required:
        """What it takes to score a row's `target`; None means all targets."""
        schema = self.bind_roles(table, columns, roles)
        program, sources = schema.program(), schema.sources
        scored = [
            k for k, site in program.targets.items() if target in (None, k, site, *sources[k])
        ]
        if not scored:
            raise ModelError(f"The model observes {listing(program.targets)}, not {target!r}.")
        features = [k for k in sources if k not in program.targets]
        targets, others = ([name for k in ks for name in sources[k]] for ks in (scored, features))
        discrete = {*scored} <= {*program.analysis.discrete}
        binary = discrete and all(program.analysis.supports[k] == "Boolean" for k in scored)
        plain = len(scored) == len(targets) == 1 and not program.model.arguments[scored[0]].shape
        support = "count" if discrete else "real"
        return Required(
            targets, others, program.series is not None, None if binary or not plain else support
        )

    def category_columns(self, table: Table) -> list[Hashable]:
        """The features that can be read only at the levels seen in training."""
        return []

    def has_terms(self, roles: Roles) -> bool:
        """Whether it is a latent Gaussian model with `Terms`, and so has no written prior."""
        return False

    def classical(self, roles: Roles, *, mixed: bool) -> tuple[Model, Roles]:
        """The form that `evaluate` compares with: as a mixed model, or as a plain regression."""
        return self, roles if mixed else roles._replace(attributes=())


ModelLike = Model | Callable[..., object]  # the second is a NumPyro function


@dataclass(frozen=True, eq=False)
class Schema(ABC):
    """A model bound to its training table. Every field but `model` is saved with a prior."""

    model: Any  # as the user gave it
    additions: tuple[Addition, ...] = dataclasses.field(default=(), kw_only=True)

    @property
    @abstractmethod
    def sources(self) -> dict[str, list[Any]]:
        """The columns that each model argument is made from."""

    @abstractmethod
    def program(self) -> Program: ...

    @abstractmethod
    def encode(self, raw: Raw) -> dict[str, Any]:
        """The model's arguments. Works on NumPy arrays and under `jit`."""

    @property
    def roles(self) -> Roles:
        return Roles()

    @property
    def random_labels(self) -> list[Any]:
        """The columns whose levels have random effects, so that they take an unseen one."""
        return []

    def non_centred(self, on: bool) -> Schema:
        """The schema whose latents keep any prior that depends on other sites, or do not."""
        return self

    def fixing(self, latents: tuple[str, ...]) -> Schema:
        """The schema in which these latents keep their written priors too."""
        return self

    def attribute_design(self, values: Any) -> tuple[Any, tuple[int, ...]] | None:
        """If `Ragged.attributes` move the prior, their design matrix; and each one's number of
        levels, which is 0 for a number.
        """
        return None

    def attribute_terms(self) -> list[tuple[str, float]]:
        """The name and unit of each column of that design which has a learned effect."""
        return []

    def knowing(self, held: Ragged | None) -> Schema:
        """The schema for more rows of these tasks."""
        return self

    def read(self, table: Table, name: Hashable) -> np.ndarray:
        """One column as numbers, NaN where missing."""
        return table.numbers(name)

    def kind(self, name: Hashable) -> tuple[str, list[Any]]:
        """Whether a column holds a `number`, `date`, `duration` or `category`; and its levels."""
        return "number", []

    def is_continuous(self, name: Hashable, values: pd.Series) -> bool:
        """Whether the model can be asked about values between these."""
        return self.kind(name)[0] != "category"

    def describe(self) -> dict[str, Any]:
        """What `Model.restore` needs."""
        return {f.name: getattr(self, f.name) for f in dataclasses.fields(self)[1:]}

    def verify(self, program: Program, tasks: Ragged, phi: np.ndarray) -> None:
        """Refuse a model that breaks a rule in a way that only real rows show."""
        if program.series:
            require_no_later_rows(program, tasks, phi)
        else:
            require_independent_rows(program, tasks.rows, phi)

    def reference(self, program: Program, phi: np.ndarray) -> np.ndarray | None:
        """Numbers by which a saved file notices that the model's code has changed."""
        return reference_values(program, phi)

    def numpyro_model(self, program: Program, sample: Callable[..., Values]) -> Callable[..., Any]:
        """The model with its latents and params taken from `sample`, for NumPyro's own tools."""

        def model(*args: Any, **kwargs: Any) -> Any:
            values = sample()
            # Reparametrising drops the written priors; substituting would keep them in the density.
            sites = [
                k
                for k in (*program.latents, *program.params.sampled)
                if k not in program.latents.kept
            ]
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

    def report(self, values: dict[str, Any]) -> dict[str, Any]:
        """Sites' values under the user's names and units."""
        return {k: v for k, v in values.items() if k not in hidden_latents(self.additions)}

    def shared_names(self, params: Iterable[str]) -> list[str]:
        """The names that `report` gives to these params."""
        return list(params)

    def numeric_features(self, targets: Collection[Hashable]) -> list[Any]:
        """The columns, other than the targets, whose values are quantities."""
        names = dict.fromkeys(name for names in self.sources.values() for name in names)
        return [name for name in names if name not in targets]

    def place(self, program: Program, name: Hashable) -> tuple[str, int] | None:
        """The argument and column that hold one of `numeric_features`, if it is one number."""
        argument, names = next((k, names) for k, names in self.sources.items() if name in names)
        if argument not in program.model.arguments:
            return None
        is_scalar = math.prod(program.model.arguments[argument].shape) == len(names)
        return (argument, names.index(name)) if is_scalar else None

    def problems(self, program: Program, rows: Rows) -> Iterator[str]:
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

    def linear_terms(self) -> tuple[str, list[Any]] | None:
        """The link and the terms, if each coefficient is the effect of one on the target."""
        return None

    def scores(self) -> np.ndarray | None:
        """The number that each class stands for, if the classes have an order."""
        return None

    def in_units(self, targets: np.ndarray) -> np.ndarray:
        """Values of the model's target, in the user's units."""
        if (scores := self.scores()) is not None:
            return scores[targets.astype(int)]
        shift, scale = self.units()
        return targets if (shift, scale) == (0, 1) else targets.astype(float) * scale + shift

    def observed(self, table: Table, name: Hashable) -> np.ndarray:
        """A target's column in the units of its predictions."""
        values, scores = self.read(table, name), self.scores()
        return values if scores is None else np.interp(values, np.arange(len(scores)), scores)

    def defaults(self, noise: bool) -> dict[Hashable, float]:
        """What `read` would give for the columns that a query need not have."""
        return {}

    def per_unit(self, rows: Rows) -> Rows:
        """With one trial and one unit of exposure, so that their expected values are rates."""
        return rows

    def rows(
        self, program: Program, table: Table, defaults: Mapping[Hashable, float] | None = None
    ) -> tuple[Rows, np.ndarray]:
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
                    trailing = program.model.arguments[argument].shape if len(names) == 1 else ()
                    values = np.full((len(table), *trailing), np.nan)
                elif defaults and name in defaults:
                    values = (
                        self.read(table, name) if name in table else np.full(len(table), np.nan)
                    )
                    values = np.nan_to_num(values, nan=defaults[name])
                else:
                    values = self.read(table, name)
                if values.dtype.kind == "f" and (gaps := np.isnan(values)).any():
                    present &= ~by_row(gaps)
                    # Any real value will do, since the row is masked or dropped.
                    values = np.where(gaps, 0 if gaps.all() else values[~gaps][0], values)
                raw[name] = values
        if program.series and not (usable := complete & (table.owner >= 0)).all():
            features = [k for a, ks in self.sources.items() if a not in seen for k in ks]
            raise DataError(
                f"{count((~usable).sum(), 'row')} cannot be left out, as later rows may depend on "
                f"them, but they have {self.cause(table, features, table.owner.min() < 0)}, first "
                f"{table.where(np.argmin(usable))}. Fill them in: no dose, say, is a dose of 0."
            )
        rows = Rows(self.encode(raw), seen).masked(complete)
        for argument, (bad, allowed) in self.outside(program, rows).items():
            if (bad := bad & rows.seen[argument]).any():
                row, name = np.argmax(bad), self.sources[argument][0]
                raise DataError(
                    f"Column {name!r} is {raw[name][row]} in {table.where(row)}, outside the "
                    f"support of the likelihood: {allowed}. Fix the {count(bad.sum(), 'row')} "
                    "like it, or choose another model."
                )
        return rows, complete

    def tasks(self, program: Program, table: Table) -> Ragged:
        """The usable rows, grouped by task. The rest are counted in a warning."""
        wanted = [self.sources[argument][0] for argument in program.targets]
        if not any(name in table for name in wanted):
            table.column(wanted[0])
        rows, _ = self.rows(program, table)
        owner, keep = table.owner, (rows.real | bool(program.series)) & (table.owner >= 0)
        if not keep.all():
            names = dict.fromkeys(name for names in self.sources.values() for name in names)
            cause = self.cause(table, names, owner.min() < 0)
            if not keep.any():
                raise DataError(f"No rows are left: every row has {cause}.")
            first = table.where(np.argmin(keep))
            warn(f"Dropped {count((~keep).sum(), 'row')} with {cause}, first {first}.")
            rows, owner = rows.at(keep), owner[keep]
        tasks = Ragged.group(rows, owner, table.ids).as_series(program.series)
        return dataclasses.replace(tasks, attributes=self.task_attributes(table))

    def task_attributes(self, table: Table) -> np.ndarray | None:
        """Those of each task, as `read` gives them."""
        if not (names := self.roles.attributes):
            return None
        values = np.column_stack([self.read(table, name) for name in names])
        by_task = np.full((len(table.ids) + 1, len(names)), np.nan)
        by_task[table.owner] = values
        return by_task[:-1]

    def cause(self, table: Table, names: Iterable[Hashable], no_task: bool = False) -> str:
        """Why some rows cannot be used, as a phrase."""
        incomplete = [
            name for name in names if name in table and np.any(pd.isna(table.column(name)))
        ]
        places = [listing(incomplete)] * bool(incomplete) + ["the task column"] * bool(no_task)
        missing = [f"missing values in {' and '.join(places)}"] * bool(places)
        return " or ".join(missing + self.unseen(table)) or "missing values"
