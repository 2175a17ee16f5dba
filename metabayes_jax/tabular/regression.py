"""`Regression`: a ready model, so that a table needs no model code."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, ClassVar

import jax.numpy as jnp

from ..data.table import Table
from ..errors import ModelError, require_choice, require_count
from ..model.protocol import Model, Schema
from ..model.terms import Roles
from .families import FAMILIES, Predictor
from .model import TableModel


@dataclass(frozen=True)
class Regression(TableModel):
    """A generalised linear model whose coefficients differ from task to task.

    Columns are scaled internally and results come back in their own units. Text, Boolean and
    `categorical` columns are categories, with the first sorted level as the reference. Dates
    become elapsed days. With the `time=` of `fit`, a task's deviations are serially correlated.

    Args:
        target: The column to predict.
        features: Columns whose coefficients vary by task, as the intercept does.
        shared: Columns with one coefficient for all tasks.
        categorical: Those features, shared columns and attributes whose numbers are only labels.
        groups: Columns of labels crossed with tasks. Each level has one shrunk effect.
        family: `normal`, `student_t`, `bernoulli`, `binomial`, `poisson` or `negative_binomial`.
        noise: Whether each `"task"` has a noise scale of its own, or one is `"shared"` as in
            the classical mixed model. It matters for `normal` and `student_t`.
        trials: The column with the number of trials, for `binomial`.
        offset: A column added to the linear predictor, such as log exposure.
        hidden: Layer widths of a shared network that turns `features` into learned ones.
        nugget: With `time=`, whether there is white noise beside the serial correlation. False
            is a pure continuous-time AR(1), for the normal family.
    """

    _: KW_ONLY
    noise: str = "task"
    hidden: Sequence[int] = ()
    nugget: bool = True
    season: ClassVar[tuple[float, ...]] = ()
    transform: ClassVar[None] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._as_tuples("hidden")
        require_choice("noise", self.noise, ("task", "shared"))
        for width in self.hidden:
            require_count("Each hidden width", width)
        if not self.nugget and self.family != "normal":
            raise ModelError("nugget=False is for the normal family.")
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

    def bind_roles(self, table: Table, columns: Mapping[str, Any] | None, roles: Roles) -> Schema:
        if self.hidden and self.has_terms(roles):
            raise ModelError("hidden= does not go with time, attributes or groups. Use Curves.")
        if not self.nugget and roles.time is None:
            raise ModelError("nugget=False leaves only serial correlation, so it needs time=.")
        return super().bind_roles(table, columns, roles)

    def classical(self, roles: Roles, *, mixed: bool) -> tuple[Model, Roles]:
        attributes = roles.attributes if mixed else ()
        categorical = [k for k in self.categorical if k in attributes or k not in roles.attributes]
        groups = self.groups if mixed else ()
        categorical = [k for k in categorical if k not in self.groups]
        model = replace(self, noise="shared", nugget=True, groups=groups, categorical=categorical)
        return model, Roles(None, attributes)
