"""The four task families. Figures from one protocol say nothing about another."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import metabayes_jax as mb

SHOTS, QUERIES = 5, 10  # in training
_FIXED_ROWS, _TABLE_TASKS = 30, 1000


@dataclass(frozen=True)
class Protocol:
    """A family of tasks, and how its paper trains MAML on it.

    Attributes:
        frequency: How far a sinusoid's frequency may be from 1.
        damping: The greatest rate at which a sinusoid decays.
        lines: The share of tasks that are straight lines.
        tasks: The number of training tasks, if they are not drawn afresh at each step.
    """

    title: str
    steps: int
    tasks_per_step: int = 25
    frequency: float = 0.0
    damping: float = 0.0
    lines: float = 0.0
    noise: float = 0.0
    tasks: int | None = None

    def draw(self, key: Array, rows: int) -> dict[str, Array]:
        """One task. It is drawn in float32, so that a key gives every method the same one."""
        u = jax.random.uniform(key, (rows + 6,), jnp.float32)
        amplitude, phase = 0.1 + 4.9 * u[0], np.pi * u[1]
        frequency, x = 1 + self.frequency * (2 * u[2] - 1), 10 * u[6:] - 5
        y = amplitude * jnp.sin(frequency * x + phase)
        if self.damping:
            y *= jnp.exp(-self.damping * u[3] * (x + 5))
        if self.lines:
            y = jnp.where(u[3] < self.lines, (6 * u[4] - 3) * x + 6 * u[5] - 3, y)
        if self.noise:
            y += self.noise * jax.random.normal(jax.random.fold_in(key, 1), (rows,), jnp.float32)
        return {"x": x, "y": y}

    def arrays(self, seed: int, n: int, rows: int) -> dict[str, np.ndarray]:
        keys = jax.random.split(jax.random.key(seed), n)
        return jax.device_get(jax.jit(jax.vmap(partial(self.draw, rows=rows)))(keys))

    def table(self, seed: int) -> mb.Tasks:
        """The fixed tasks, or else a sample of tasks for a method that needs a table."""
        shape = (self.tasks, _FIXED_ROWS) if self.tasks else (_TABLE_TASKS, SHOTS + QUERIES)
        return mb.Tasks.from_arrays(**self.arrays(seed, *shape))

    def training(self, seed: int, rows: int) -> Any:
        """A sampler of that many rows, or the fixed tasks."""
        return self.table(seed) if self.tasks else partial(self.draw, rows=rows)


PROTOCOLS = {
    "maml": Protocol("MAML's sinusoids", 70_000),
    "metasgd": Protocol("Meta-SGD's sinusoids", 60_000, tasks_per_step=4, frequency=0.2),
    "mixed": Protocol("Sinusoid or line", 20_000, lines=0.5, noise=0.3),
    "few": Protocol("20 training tasks", 8_000, frequency=0.2, tasks=20),
}
