"""`Regression`: a ready model, so that a table needs no model code."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, ClassVar

import jax.numpy as jnp

from ..data.interactions import factor_names
from ..data.table import Table
from ..errors import ModelError, require_choice, require_count
from ..model.protocol import Model, Schema
from ..model.terms import Roles
from .families import FAMILIES, LinearPredictor
from .model import TableModel


@dataclass(frozen=True)
class Regression(TableModel):
    """A generalised linear model whose coefficients differ from task to task.

    Columns are scaled internally and results come back in their own units. Text, Boolean and
    `categorical` columns are categories, with the first sorted level as the reference. Dates
    become days since the first in training. A term `"a:b"` is an interaction, unless a column has
    that name. With the `time=` of `fit`, a task's deviations are serially correlated.

    Args:
        target: The column to predict.
        features: Columns whose coefficients vary by task, as the intercept does.
        shared: Columns with one coefficient for all tasks.
        categorical: Those features, shared columns and attributes whose numbers are only labels.
        groups: Columns of labels crossed with tasks. Each level has one shrunk effect.
        family: `normal`, `student_t`, `lognormal`, `gamma`, `beta`, `bernoulli`, `binomial`,
            `ordinal`, `poisson`, `negative_binomial`, or `zero_inflated_` and one of those two.
        noise: Whether each `"task"` has a noise scale of its own, or one is `"shared"` as in
            the classical mixed model. It matters for `normal` and `student_t`.
        trials: The column with the number of trials, for `binomial`.
        offset: A column added to the linear predictor, such as log exposure.
        se: A column of known standard errors, which are then the noise, as in a meta-analysis.
        weights: A column of frequency weights: a row of weight 2 counts as two rows.
        censored: A column of `left`, `right` or `none`. A censored row's target is its limit.
        reference: The reference level of any category, as `{"column": "level"}`.
        hidden: Layer widths of a shared network that turns `features` into learned ones.
        nugget: With `time=`, whether there is white noise beside the serial correlation. False
            is a pure continuous-time AR(1), for the normal family.

    Raises:
        ModelError: An option is invalid, or does not go with another.

    Examples:
        >>> mb.fit(mb.Regression("Reaction", ["Days"], noise="shared"), history, task="Subject")
        Prior(Conjugate, 17 tasks, 170 rows)
    """

    _: KW_ONLY
    noise: str = "task"
    hidden: Sequence[int] = ()
    nugget: bool = True
    season: ClassVar[tuple[float, ...]] = ()
    transform: ClassVar[None] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._as_tuple("hidden")
        require_choice("noise", self.noise, ("task", "shared"))
        for width in self.hidden:
            require_count("Each hidden width", width)
        if not self.nugget and self.family != "normal":
            raise ModelError("nugget=False is for the normal family.")
        if not self.nugget and {self.se, self.weights, self.censored} != {None}:
            raise ModelError("nugget=False leaves no noise for se, weights or censored to act on.")
        if self.hidden and not self.features:
            raise ModelError("hidden= needs features to learn from.")

    def __call__(self, **columns: Any) -> None:
        """Run as a plain NumPyro model for one task: numeric columns, unscaled, vague priors."""
        if FAMILIES[self.family].ordered or {self.weights, self.censored} != {None}:
            raise ModelError(
                "Ordinal, weighted and censored targets are read from a table, so this model "
                "cannot run by itself. Fit it, and use prior.numpyro_model()."
            )

        given: dict[Hashable, Any] = dict(columns.items())

        def product(term: Any) -> Any:
            return math.prod(jnp.asarray(columns[k], float) for k in factor_names(term, columns))

        def matrix(terms: Sequence[Any]) -> Any:
            return jnp.stack([*map(product, terms)], -1) if terms else None

        family, site = FAMILIES[self.family], str(self.target)
        LinearPredictor(family, self.noise, tuple(self.hidden), 100.0, site)(
            features=matrix(self.features),
            shared=matrix(self.shared),
            offset=given.get(self.offset),
            trials=given.get(self.trials),
            se=given.get(self.se),
            y=given.get(self.target),
        )

    def bind_roles(
        self, table: Table, columns: Mapping[str, object] | None, roles: Roles
    ) -> Schema:
        if self.hidden and self.has_terms(roles):
            raise ModelError("hidden= does not go with time, attributes or groups. Use Curves.")
        if not self.nugget and roles.time is None:
            raise ModelError("nugget=False leaves only serial correlation, so it needs time=.")
        return super().bind_roles(table, columns, roles)

    def classical(self, roles: Roles, *, mixed: bool) -> tuple[Model, Roles]:
        attributes = roles.attributes if mixed else ()
        groups, terms = self.groups if mixed else (), (*self.features, *self.shared)
        factors = {name.strip() for term in terms for name in str(term).split(":")}
        dropped = {*roles.attributes, *self.groups} - {*attributes} - factors
        categorical = [k for k in self.categorical if k not in dropped]
        reference = {k: level for k, level in (self.reference or {}).items() if k not in dropped}
        model = replace(self, groups=groups, categorical=categorical, reference=reference or None)
        return replace(model, noise="shared", nugget=True), Roles(None, attributes)
