"""What every component of a Gaussian process has, and how it declares its hyperparameters."""

from abc import ABC, abstractmethod
from dataclasses import Field, dataclass, field, fields, replace
from typing import Any, ClassVar, Literal, NamedTuple, Self, dataclass_transform

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from ....kernels.axes import AnyArray
from ....kernels.kalman import Autoregressions, Markov
from ....model.terms import Estimate, Terms
from ..inputs import Inputs, TrainingSet

Variation = Literal["within tasks", "between tasks"]
BESIDE_MODES = -1.0  # on the log SD of a function that the modes' basis holds, as a starting point


class Hyperparameter(NamedTuple):
    """The arguments of `hyperparameter`."""

    name: str
    sd: float | tuple[float, ...]
    heavy_tailed: bool
    log_sd_of: Variation | None


def hyperparameter(
    name: str,
    *,
    sd: float | tuple[float, ...],
    heavy_tailed: bool = False,
    log_sd_of: Variation | None = None,
) -> Any:
    """Declare a field of a `Component` that is fitted. It may take any real values.

    Args:
        name: What a warning calls it.
        sd: Of its normal hyperprior, whose centre is the value that `Component.start` gives.
        heavy_tailed: Whether the hyperprior is a Student-t, for effects of which few are large.
        log_sd_of: What it is the log of an SD of, if it is reported. Its interval is then skewed
            as its posterior is.
    """
    return field(metadata={"hyperparameter": Hyperparameter(name, sd, heavy_tailed, log_sd_of)})


class Extrapolation(NamedTuple):
    """A shared function at rows that may lie beyond those in training.

    Attributes:
        design: `Component.shared_design`, continued there.
        basis: For what the weights leave unknown, with standard normal weights of its own.
        variance: What that basis leaves out, which counts as white noise.
        common_variance: That of more white noise, which is the same for all tasks at one time.
    """

    design: Float[Array, "row weight"]
    basis: Float[Array, "row point"]
    variance: Float[Array, " row"] | float = 0.0
    common_variance: Float[Array, " row"] | float = 0.0


@dataclass_transform(frozen_default=True, field_specifiers=(hyperparameter,))
class Component(ABC):
    """One additive part of a Gaussian process. A subclass is a frozen dataclass and a pytree.

    Its fields are arrays. Those declared with `hyperparameter` are fitted, and the others stay as
    `start` gives them. It overrides the methods for the parts of the model that it adds to, all of
    which work on the standardised scale.

    Attributes:
        linear: Whether its shared weights are the coefficients of linear terms.
        curved: Whether the summary counts the linear part of its shared function among those.
        fits_basis: Whether its `shared_design` depends on its hyperparameters.
        of_time: Whether its shared function depends on the time alone.
        by_kind: The field with the log of an SD that may differ between kinds of task, if any.
        subclasses: Every one that has been defined, by the name that a saved file gives it.
    """

    linear: ClassVar[bool] = False
    curved: ClassVar[bool] = False
    fits_basis: ClassVar[bool] = False
    of_time: ClassVar[bool] = False
    by_kind: ClassVar[str | None] = None
    subclasses: ClassVar[dict[str, type["Component"]]] = {}
    saved_name: ClassVar[str]
    __dataclass_fields__: ClassVar[dict[str, Field]]

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_dataclass(dataclass(frozen=True, eq=False)(cls))
        cls.saved_name = f"{cls.__module__.partition('.')[0]}.{cls.__name__}"
        Component.subclasses[cls.saved_name] = cls

    @classmethod
    def hyperparameters(cls) -> dict[str, Hyperparameter]:
        """By the name of the field."""
        return {f.name: f.metadata["hyperparameter"] for f in fields(cls) if f.metadata}

    @classmethod
    @abstractmethod
    def start(cls, data: TrainingSet) -> Self | None:
        """The component at the centre of its hyperprior, or None if this model has no such part."""

    def shared_design(self, x: Inputs) -> Float[Array, "row weight"]:
        """The basis of a function that all tasks share."""
        return x.no_columns

    def precision(self, terms: Terms) -> Float[Array, "weight weight"]:
        """Of the normal prior on the weights of that basis."""
        return jnp.zeros((0, 0))

    def offset(self, x: Inputs) -> Float[Array, " row"] | float:
        """What it adds to the mean without any weight."""
        return 0.0

    def extrapolation(self, x: Inputs) -> Extrapolation:
        """That function as predictions take it."""
        return Extrapolation(self.shared_design(x), x.no_columns)

    def coefficient_variance(
        self, x: Inputs, weights: AnyArray
    ) -> Float[Array, "row coefficient"] | float:
        """What inputs that are not known add to the variance of the task's first coefficients."""
        return 0.0

    def own_design(self, x: Inputs) -> Float[Array, "row coefficient"]:
        """The basis of a function of which each task has its own, with standard normal weights."""
        return x.no_columns

    def state_space(self, x: Inputs, gaps: Float[Array, " row"]) -> Markov | Autoregressions | None:
        """A process in time of which each task has its own. `gaps` lead up to each row."""
        return None

    def serial_log_scale(self, x: Inputs) -> Float[Array, " row"] | float:
        """What it adds to the log SD of each `Markov` process: not of a season or a level shift."""
        return 0.0

    def white_noise(self, x: Inputs) -> AnyArray | float:
        """The variance of an error that is independent from row to row."""
        return 0.0

    def scaled(self, log_factor: AnyArray) -> Self:
        """With the SD that `by_kind` names multiplied by a factor."""
        assert self.by_kind is not None
        return replace(self, **{self.by_kind: getattr(self, self.by_kind) + log_factor})

    def beside_modes(self, spacing: float) -> Self:
        """About what is left of it once modes are learned, at times that are `spacing` apart."""
        return self

    def summary(self, terms: Terms) -> dict[str, Estimate]:
        """The rows of a prior's summary that its hyperparameters give."""
        return {}

    def effects(self, terms: Terms, weights: AnyArray) -> dict[str, Estimate]:
        """The rows that its shared weights give."""
        return {}


Components = tuple[Component, ...]


def independent(*sds: AnyArray) -> Float[Array, "weight weight"]:
    """The precision of independent weights with these SDs."""
    return jnp.diag(jnp.concatenate([jnp.zeros(0), *map(jnp.ravel, sds)]) ** -2)
