"""The terms of a latent Gaussian model, whose rows or tasks are not independent."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeVar, cast

import jax
import pandas as pd

from ..errors import ModelError
from ..kernels.axes import AnyArray

DENSE_LEVELS, _DENSE_EFFECTS = 64, 256
DEVIATION = "deviation from the line"  # in a NumPyro model, the site for all that rows add
KIND = "kind of task"  # the site for its indicators, which no column is likely to be named
Name = TypeVar("Name")


class Roles(NamedTuple):
    """The columns that order a task's rows and that describe it; the sites that tasks share; and
    the latents that keep their written priors.
    """

    time: Hashable | None = None
    attributes: tuple[Hashable, ...] = ()
    shared: tuple[str, ...] = ()
    fixed: tuple[str, ...] = ()

    @classmethod
    def of(
        cls,
        time: Hashable | None,
        attributes: Iterable[Hashable] | Hashable,
        task: Hashable | list[Hashable],
        shared: Iterable[str] | None = (),
        fixed: Iterable[str] | None = (),
    ) -> "Roles":
        """From the arguments of `fit`."""
        if pd.api.types.is_list_like(time):
            raise ModelError(f"time must name one column, not {time!r}.")
        if time is not None and time in (task if isinstance(task, list) else [task]):
            raise ModelError(f"{time!r} tells the tasks apart, so it cannot also be the time.")
        return cls(time, _names(attributes), _names(shared), _names(fixed))


def _names(given: Iterable[Name] | Name | None) -> tuple[Name, ...]:
    """From one name, several or None."""
    names = cast(Iterable[Name | None], given if pd.api.types.is_list_like(given) else [given])
    return tuple(name for name in names if name is not None)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Estimate:
    """A standardised value that all tasks share, and that is none of the model's sites.

    Attributes:
        unit: The column in whose units it is reported. None for a pure number.
        position: Among the rows of a summary. It is set for you, since JAX sorts a dict's keys.
    """

    value: AnyArray
    unit: Literal["target", "time"] | None = field(default=None, metadata={"static": True})
    position: int = field(default=0, metadata={"static": True})


class Label(NamedTuple):
    """A column of labels with a random effect for each level.

    An unseen level has a code of `levels` or more. Rows that share a code greater than `levels`
    share one unseen level.

    Attributes:
        slopes: Whether the levels of an attribute move the slopes, as well as the intercept.
        period: Whether the levels are the times.
    """

    levels: int
    attribute: bool
    slopes: bool = False
    period: bool = False


class Terms(NamedTuple):
    """What a model's columns hold, and which parts it has. All of it is fixed when compiling.

    The columns are `y`, `features`, `shared`, `offset`, `trials`, `se`, `time`, `phases` (one for
    each season), `attributes` (numbers and indicators), `attribute_variance` (of an indicator at
    an unseen level) and `labels` (codes). Any but `y` may be absent.

    Attributes:
        curves: Whether the mean and each task's departure are nonlinear. Time is then the first
            feature.
        noise: `normal` or `student_t`. None if the program gives the likelihood, as for a family
            with a link or a censored target.
        transform: `auto` for a Box-Cox transformation with a learned power, `log` or None.
        nugget: Whether there is white noise. Under a link it is in the linear predictor, and so
            is overdispersion.
        features, shared, attributes: The number of columns in each.
        harmonics: How many each season has.
        known_noise: Whether the white noise has the SD in the column `se`, and is no nugget.
        contrasts: The positions of the attributes that have two values. Their effects are hardly
            shrunk, since the difference between two arms is what a study is for.
        log_link: Whether the target's mean is the exponential of the linear predictor.
        fixed_dispersion: Whether the family's mean sets its variance.
        zeros: Whether the transformed target has zeros in training.
    """

    curves: bool
    time: bool
    noise: str | None
    scale_by_task: bool
    transform: str | None
    nugget: bool
    features: int
    shared: int
    attributes: int
    labels: tuple[Label, ...]
    harmonics: tuple[int, ...]
    known_noise: bool = False
    contrasts: tuple[int, ...] = ()
    log_link: bool = False
    fixed_dispersion: bool = False
    zeros: bool = False

    @property
    def censored_zeros(self) -> bool:
        """Whether a zero stands for any value up to zero, as in the Tobit model."""
        return self.zeros and self.noise == "normal"

    @property
    def gaussian(self) -> bool:
        """Whether every row's likelihood is normal in its linear predictor."""
        return self.noise == "normal" and not self.zeros

    @property
    def only_serial(self) -> bool:
        """Whether the errors have no white part, and so are a pure AR(1)."""
        return self.noise is not None and not (self.nugget or self.known_noise)

    @property
    def attribute_labels(self) -> int:
        """How many of the labels, which are the first, are attributes."""
        return sum(label.attribute for label in self.labels)

    @property
    def means(self) -> int:
        """How many features, which are the last, also have an effect between tasks."""
        return self.curves * (self.features - self.time)

    @property
    def moderated(self) -> int:
        """How many coefficients the attributes move linearly, from the intercept on."""
        return 1 + (min(self.features, 1) if self.curves else self.features)

    def is_dense(self, label: Label) -> bool:
        """Whether its effects have a full posterior covariance, or are too many for that."""
        effects = label.levels * (self.moderated if label.attribute else 1)
        return label.levels <= DENSE_LEVELS and effects <= _DENSE_EFFECTS and not label.period

    def dense(self, *, attribute: bool) -> list[int]:
        """Positions in `labels`."""
        return [
            i for i, x in enumerate(self.labels) if self.is_dense(x) and x.attribute == attribute
        ]

    @property
    def sparse(self) -> list[int]:
        return [i for i, label in enumerate(self.labels) if not self.is_dense(label)]

    @property
    def sloped(self) -> list[int]:
        """The labels whose levels have effects on the slopes."""
        return self.dense(attribute=True) + [i for i in self.sparse if self.labels[i].slopes]

    @property
    def sparse_effects(self) -> list[tuple[int, int]]:
        """Each sparse label, with each coefficient that its levels move."""
        return [
            (i, j)
            for i in self.sparse
            for j in range(self.moderated if self.labels[i].slopes else 1)
        ]

    @property
    def periods(self) -> int | None:
        """The position in `labels` of the one whose levels are the times, if there is one."""
        return next((i for i, label in enumerate(self.labels) if label.period), None)

    @property
    def groups(self) -> list[int]:
        """The labels that are crossed with tasks, and whose levels may recur in one."""
        return [i for i, x in enumerate(self.labels) if not (x.attribute or x.period)]

    @property
    def attribute_terms(self) -> int:
        """The numeric attributes, and the levels of the dense labels among them."""
        return self.attributes + sum(self.labels[i].levels for i in self.dense(attribute=True))

    @property
    def linear(self) -> int:
        """The number of mean coefficients, shared ones, and effects of attributes and means."""
        return 1 + self.features + self.shared + self.attribute_terms * self.moderated + self.means

    @property
    def inputs(self) -> int:
        """What a shared curve may depend on."""
        return self.features + self.shared + self.attribute_terms
