"""The options and training of a method that learns from episodes."""

from collections.abc import Callable
from dataclasses import dataclass

import optax
from jax.tree_util import Partial

from ..errors import require_count, require_positive
from ..fitting.episodes import Episodes, adam, train
from ..fitting.training import Training, require_optimizer
from ..runtime.loop import Run
from .base import Method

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


def train_on_episodes(
    method: Episodic,
    loss: Partial,
    weights: optax.Params,
    training: Training,
    optimizer: Callable[[int], optax.GradientTransformation] | None = None,
) -> Run:
    """Minimise `loss(weights, episode, step, key)`. `optimizer(steps)` replaces the usual one."""
    steps = _STEPS if training.steps is None else training.steps
    usual = method.optimizer or adam(method.learning_rate or _RATE, steps)
    episodes = Episodes(method.shots, method.queries, method.tasks_per_step)
    return train(loss, weights, optimizer(steps) if optimizer else usual, episodes, steps, training)
