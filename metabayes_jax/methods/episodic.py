"""The options and training of a method that has no inner loop."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

import optax
from jax import Array
from jax.tree_util import Partial

from ..errors import require_count
from ..learning.episodes import (
    Episode,
    Episodes,
    Loss,
    adam,
    require_optimizer,
    require_positive,
    train,
)
from ..model.program import Program
from ..runtime.loop import Run
from .base import Method, State, Training

_STEPS = 2000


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
    learning_rate: float = 3e-3
    optimizer: optax.GradientTransformation | None = None
    precision: str = "float32"

    def __post_init__(self) -> None:
        super().__post_init__()
        for option in ("shots", "queries", "tasks_per_step"):
            require_count(option, getattr(self, option))
        require_positive("learning_rate", self.learning_rate)
        require_optimizer(self.optimizer)

    def _train(self, program: Program, fixed: State, learned: State, training: Training) -> Run:
        """Minimise `_loss` over the `learned` part of the state."""
        steps = _STEPS if training.steps is None else training.steps
        return train(
            Partial(Loss(_joined_loss, self, program), fixed),
            learned,
            self.optimizer or adam(self.learning_rate, steps),
            Episodes(self.shots, self.queries, self.tasks_per_step),
            steps,
            training,
        )

    @abstractmethod
    def _loss(self, program: Program, state: State, episode: Episode, key: Array) -> Array:
        """The loss of one episode."""


def _joined_loss(
    method: Episodic, program: Program, fixed: State, learned: State, *episode_step_key: Any
) -> Array:
    episode, _, key = episode_step_key
    return method._loss(program, fixed | learned, episode, key)
