"""`Regression`: a ready model, so that a table needs no model code."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from ..data.table import Table
from ..errors import ModelError, listing, require_choice, require_count
from ..model.protocol import Model, Schema
from .design import Design
from .encoding import kind_of
from .families import FAMILIES, Predictor

_RESERVED = ("intercept", "noise", "df", "concentration")


@dataclass(frozen=True)
class Regression(Model):
    """A generalised linear model whose coefficients differ from task to task.

    Columns are scaled internally and results come back in their own units. Text, Boolean and
    `categorical` columns are categories, with the first sorted level as the reference. Dates
    become elapsed days.

    Args:
        target: The column to predict.
        features: Columns whose coefficients vary by task, as the intercept does.
        shared: Columns with one coefficient for all tasks.
        categorical: Those features and shared columns whose numbers are only labels.
        family: `normal`, `student_t`, `bernoulli`, `binomial`, `poisson` or `negative_binomial`.
        noise: Whether each `"task"` has a noise scale of its own, or one is `"shared"` as in
            the classical mixed model. It matters for `normal` and `student_t`.
        trials: The column with the number of trials, for `binomial`.
        offset: A column added to the linear predictor, such as log exposure.
        hidden: Layer widths of a shared network that turns `features` into learned ones.
    """

    target: Any
    features: Sequence[Any] = ()
    _: KW_ONLY
    shared: Sequence[Any] = ()
    categorical: Sequence[Any] = ()
    family: str = "normal"
    noise: str = "task"
    trials: Any = None
    offset: Any = None
    hidden: Sequence[int] = ()

    def __post_init__(self) -> None:
        for option in ("features", "shared", "categorical", "hidden"):
            value = getattr(self, option)
            object.__setattr__(self, option, (value,) if np.isscalar(value) else tuple(value))
        require_choice("family", self.family, FAMILIES)
        require_choice("link", FAMILIES[self.family].link, ("identity", "log", "logit"))
        require_choice("noise", self.noise, ("task", "shared"))
        for width in self.hidden:
            require_count("Each hidden width", width)
        inputs = [*self.features, *self.shared]
        used = [self.target, *inputs]
        if repeated := {name for name in used if used.count(name) > 1}:
            raise ModelError(f"Name {listing(repeated)} once only, as target, feature or shared.")
        if self.target in (self.trials, self.offset):
            raise ModelError(f"The target {self.target!r} cannot also be trials or offset.")
        if stray := [name for name in self.categorical if name not in used]:
            raise ModelError(f"categorical names {listing(stray)}; add it to features or shared.")
        if clash := [name for name in inputs if name in _RESERVED]:
            raise ModelError(f"{listing(clash)} names one of the model's own terms. Rename it.")
        if FAMILIES[self.family].trials != (self.trials is not None):
            name = self.family if self.trials is None else "binomial"
            raise ModelError(f"family={name!r} and trials= go together: give both or neither.")
        if self.hidden and not self.features:
            raise ModelError("hidden= needs features to learn from.")

    def __call__(self, **columns: Any) -> None:
        """Run as a plain NumPyro model for one task: numeric columns, unscaled, vague priors."""

        def matrix(names: Sequence[Any]) -> Any:
            return jnp.stack([jnp.asarray(columns[k], float) for k in names], -1) if names else None

        Predictor(FAMILIES[self.family], self.noise, tuple(self.hidden), 100.0, self.target)(
            features=matrix(self.features),
            shared=matrix(self.shared),
            offset=columns.get(self.offset),
            trials=columns.get(self.trials),
            y=columns.get(self.target),
        )

    def bind(self, table: Table, columns: Mapping[str, Any] | None) -> Schema:
        if columns:
            raise ModelError("Regression names its own columns, so columns= does not apply.")
        return Design.learn(self, table)

    def restore(self, saved: dict[str, Any]) -> Schema:
        return Design(self, **saved)

    def describe(self) -> dict[str, Any]:
        options = {f.name: getattr(self, f.name) for f in dataclasses.fields(Regression)}
        return {"name": "Regression", "options": options}

    def required_columns(
        self, table: Table, columns: Mapping[str, Any] | None, target: str | None
    ) -> list[Hashable]:
        optional = [name for name in (self.trials, self.offset) if name is not None]
        return [self.target, *self.features, *self.shared, *optional]

    def category_columns(self, table: Table) -> list[Hashable]:
        inputs = (*self.features, *self.shared)
        return [
            k for k in inputs if k in self.categorical or kind_of(table.column(k)) == "category"
        ]

    def classical(self) -> Regression:
        return replace(self, noise="shared")
