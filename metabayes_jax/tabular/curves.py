"""`Curves`: a ready model for tasks that are curves of unknown shape."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import KW_ONLY, dataclass, fields, replace
from typing import ClassVar

from ..data.seasons import Period, checked_seasons
from ..errors import ModelError, require_choice
from ..model.protocol import Model
from ..model.terms import Roles
from .families import FAMILIES
from .model import TableModel
from .regression import Regression


@dataclass(frozen=True)
class Curves(TableModel):
    """The shape that tasks share and each task's departure from it, as Gaussian processes.

    The `time=` of `fit` is an input without being listed. Predictions are in the target's units.

    Args:
        target: The column to predict.
        features: Columns whose effects may be nonlinear, and differ by task.
        shared: Columns whose effects may be nonlinear, and are the same for all tasks.
        categorical: Those features, shared columns and attributes whose numbers are only labels.
        groups: Columns of labels crossed with tasks. Each level has one shrunk effect.
        season: A period in the units of time, or several. Dates also take `"day"`, `"week"`,
            `"month"`, `"year"` or a `Timedelta`. `"auto"` gives dates those of the four that they
            span and can resolve. None is no season.
        transform: `"auto"`, `"log"` or None. The first learns a Box-Cox power, unless a target is
            negative or the model has `offset`, `se` or `censored`.
        family, trials, offset, se, weights, censored, reference: As for `Regression`.

    Raises:
        ModelError: An option is invalid, or does not go with another.

    Examples:
        >>> mb.fit(mb.Curves("Reaction"), history, task="Subject", time="Days")
        Prior(GaussianProcess, 17 tasks, 170 rows)
    """

    _: KW_ONLY
    season: Period | Sequence[Period] | None = "auto"
    transform: str | None = "auto"
    curves: ClassVar[bool] = True
    noise: ClassVar[str] = "task"
    nugget: ClassVar[bool] = True
    hidden: ClassVar[tuple[int, ...]] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("transform", self.transform, ("auto", "log", None))
        if self.transform == "log" and FAMILIES[self.family].link != "identity":
            raise ModelError(f"Family {self.family!r} has a link of its own. Drop transform='log'.")
        if self.transform == "log" and self.offset is not None:
            raise ModelError("transform='log' takes no offset. Divide the target by its exposure.")
        if self.transform == "log" and {self.se, self.censored} != {None}:
            raise ModelError(
                "transform='log' takes no se= or censored=. For a censored target use "
                "family='lognormal'; give standard errors for a target that is already logged."
            )
        object.__setattr__(self, "season", checked_seasons(self.season))

    def with_time(self, time: Hashable | None) -> Curves:
        if time is None:
            return self
        features, shared = ([k for k in ks if k != time] for ks in (self.features, self.shared))
        return replace(self, features=[time, *features], shared=shared)

    def classical(self, roles: Roles, *, mixed: bool) -> tuple[Model, Roles]:
        listed = self.with_time(roles.time)
        line = Regression(**{f.name: getattr(listed, f.name) for f in fields(TableModel)})
        return line.classical(roles, mixed=mixed)
