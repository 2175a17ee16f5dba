"""What a method learns from."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from jax import Array

from ..data.chunks import Chunk
from ..data.tasks import Ragged, Rows
from ..runtime.devices import span
from ..runtime.loop import Control
from .effects import Attributes


@dataclass(frozen=True)
class Training(Control):
    """The tasks and the settings of one fit.

    Attributes:
        tasks: This process's tasks. With a sampler, a fixed set drawn from it.
        sampler: Draws the rows of one fresh task from a key, under `jit`.
        params: `phi` at the values written in the model.
        steps: The user's choice, or None for the method's own.
        attributes: Those of `tasks`, if they are to move the prior's means.
    """

    tasks: Ragged
    sampler: Callable[[Array], Rows] | None
    params: Any
    steps: int | None
    seed: int = 0
    attributes: Attributes | None = None

    def with_attributes(self, parts: Iterable[Chunk], length: int | None = None) -> Iterable[Chunk]:
        return self.attributes.beside(parts, length) if self.attributes else parts

    @property
    def n_tasks(self) -> int:
        """Over all processes."""
        return span(len(self.tasks))[1]

    @property
    def task_size(self) -> float:
        """The mean number of rows in a task, over all processes."""
        return span(int(self.tasks.counts.sum()))[1] / self.n_tasks
