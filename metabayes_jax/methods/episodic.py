"""The options and training of a method that learns from episodes."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

import optax
from jax import Array
from jax.tree_util import Partial

from ..errors import require_count, require_positive
from ..learning.episodes import Episode, Episodes, Loss, adam, require_optimizer, train
from ..learning.training import Training
from ..model.program import Program
from .base import Method, State

_STEPS, _RATE = 2000, 3e-3


@dataclass(frozen=True, kw_only=True)
class Episodic(Method):
    """A method that learns to predict an episode's query rows from its support rows.

    Args:
        shots: Support rows in an episode, over all classes.
        queries: The most query rows in an episode.
        tasks_per_step: Episodes in a step.
        learning_rate: The first rate of the default optimiser, clipped Adam with cosine decay.
        optimizer: An Optax optimiser to use instead.
    """

    shots: int = 5
    queries: int = 10
    tasks_per_step: int = 25
    learning_rate: float | None = _RATE
    optimizer: optax.GradientTransformation | None = None
    precision: str = "float32"

    def __post_init__(self) -> None:
        super().__post_init__()
        for option in ("shots", "queries", "tasks_per_step"):
            require_count(option, getattr(self, option))
        if self.learning_rate is not None:
            require_positive("learning_rate", self.learning_rate)
        require_optimizer(self.optimizer)

    def train(
        self, program: Program, state: State, training: Training, rate: float | None = None
    ) -> tuple[State, dict[str, Any]]:
        """Minimise `loss` over the state's `weights`, or over all of it if it has no such field."""
        steps = _STEPS if training.steps is None else training.steps
        part = "weights" in state._fields
        result = train(
            Partial(Loss(_loss, self, program), state._replace(weights=None) if part else None),
            state.weights if part else state,
            self.make_optimizer(self.learning_rate or rate or _RATE, steps),
            Episodes(self.shots, self.queries, self.tasks_per_step),
            steps,
            training,
        )
        return state._replace(weights=result.carry) if part else result.carry, result.info()

    def make_optimizer(self, rate: float, steps: int) -> optax.GradientTransformation:
        return self.optimizer or adam(rate, steps)

    @abstractmethod
    def loss(self, program: Program, state: Any, episode: Episode, step: Array, key: Array) -> Any:
        """The loss of one episode."""


def _loss(method: Episodic, program: Program, fixed: State, weights: Any, *episode: Any) -> Array:
    state = weights if fixed is None else fixed._replace(weights=weights)
    return method.loss(program, state, *episode)
