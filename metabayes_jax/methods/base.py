"""The one protocol behind `fit`, `adapt` and `predict`."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol, TypeAlias, TypeVar

import jax
from jax import Array
from jax.tree_util import Partial

from ..data.chunks import FREE_PADDING
from ..data.tasks import Rows
from ..errors import require_choice, require_count
from ..fitting.training import Training
from ..model.program import Program
from .abilities import DEFAULT, Abilities, Ability, refusal
from .population import Population
from .predictor import Predictor
from .results import Adapted, Atoms, Belief, State

Info: TypeAlias = dict[str, Any]  # plain facts about a fit, for `Prior.info`
Infer: TypeAlias = Callable[[Program, State, Rows, Array], Adapted]
# The sufficient statistics of earlier rows, as a pytree of floats.
Earlier = TypeVar("Earlier")
Earlier_contra = TypeVar("Earlier_contra", contravariant=True)


class Streaming(NamedTuple, Generic[Earlier]):
    """Inference from sufficient statistics, so that `update` reads no row twice.

    Attributes:
        statistics: Those of some rows and of the earlier ones. Zeros and None both stand for none.
        infer: The posterior given some rows and the statistics of the earlier ones.
        time: The column in whose order the rows must come, if their order matters.
    """

    statistics: Callable[[State, Rows, Earlier | None], Earlier]
    infer: Callable[[State, Rows, Earlier | None], Adapted]
    time: str | None = None


class Conditioner(Protocol[Earlier_contra]):
    """Predicts from a task's rows, where no belief of a fixed size can summarise them."""

    def __call__(
        self,
        state: State,
        rows: Rows,
        key: Array,
        common: Array,
        n: int | None,
        earlier: Earlier_contra | None,
    ) -> Belief:
        """What a task's rows say of each of its masked rows, as arrays that are led by rows.

        `n` is a number of joint draws, or None for each row's marginal distribution. All tasks
        have the key `common`. `earlier` is as for `Streaming`, and never comes with `n`.
        """


class Iteration(NamedTuple):
    """The steps of a fit as pure functions, whose arrays are the leaves of each `Partial`.

    Attributes:
        rates: Those that `step` reads, at their defaults.
        init: From a key to the values that the steps move.
        step: From those values, the rates, the step's number and a key, to the next values and the
            objective.
        finish: From the values and the rates on the host, to what `fit` returns.
    """

    rates: dict[str, float]
    init: Partial
    step: Partial
    finish: Callable[[Any, dict[str, float]], tuple[State, Info]]


class Compilation(NamedTuple):
    """What compiling a method costs, beside running it.

    Attributes:
        fitted_rows, asked_rows: The most rows that take so little work that optimising would not
            pay: in a fit, and in a later call.
        free_padding: The rows of padding that cost less than compiling for another shape.
    """

    fitted_rows: int = 0
    asked_rows: int = 0
    free_padding: int = FREE_PADDING


@dataclass(frozen=True, kw_only=True)
class Method(ABC):
    """A way to learn a prior and adapt it. Subclasses are frozen dataclasses of options.

    `fit` runs on the host. The others are pure functions of one task, which the caller
    compiles and maps over tasks. The prior is the belief adapted to no rows.

    Args:
        steps: The most steps of fitting; None leaves it to the method.
        precision: `float64` or `float32`. A TPU always uses `float32`.

    Raises:
        ModelError: An option is invalid.

    Examples:
        >>> isinstance(prior.method, mb.Method), prior.method.precision
        (True, 'float64')
    """

    steps: int | None = None
    precision: str = "float64"

    def __post_init__(self) -> None:
        require_choice("precision", self.precision, ("float32", "float64"))
        if self.steps is not None:
            require_count("steps", self.steps, 0)

    @abstractmethod
    def fit(self, program: Program, training: Training) -> tuple[State, Info]:
        """Return the state, of NumPy arrays, and plain facts for `Prior.info`."""

    @abstractmethod
    def infer(self, program: Program, state: State, rows: Rows, key: Array) -> Adapted:
        """Adapt to one task's padded rows, all of which may be masked."""

    @abstractmethod
    def atoms(self, program: Program, state: State, belief: Belief, key: Array) -> Atoms:
        """The belief as weighted values of the model's sites."""

    def iteration(self, program: Program, training: Training) -> Iteration:
        """For `learner`, if the method has that ability."""
        raise refusal(type(self).__name__, Ability.STEPS)

    @property
    def abilities(self) -> Abilities:
        """What the method can do. `fit` refuses a model that needs more."""
        return DEFAULT

    def predictor(self, program: Program, state: State, belief: Belief) -> Predictor:
        """One task's predictor, from the belief that `infer` or the `conditioner` gave."""
        return Predictor(self, program, state, belief)

    def population(self, program: Program, state: State) -> Population:
        """What the state says of all tasks."""
        return Population(program, state)

    def refinements(self) -> dict[str, Infer]:
        """Costlier forms of `infer`. Each in turn is run on the tasks that raised its flag."""
        return {}

    def streaming(self, program: Program, state: State) -> Streaming | None:
        """How to update a task without its earlier rows, if the method can."""
        return None

    def conditioner(self, program: Program) -> Conditioner | None:
        """For a method that predicts from a task's rows, as no belief can summarise them."""
        return None

    def row_cost(self, state: State) -> int:
        """About how many numbers one row takes to adapt or predict; it sets chunk sizes."""
        return max(leaf.size for leaf in jax.tree.leaves(state))

    def compilation(self, program: Program) -> Compilation:
        """How much effort its code is worth compiling with."""
        return Compilation()
