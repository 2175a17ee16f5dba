"""The one inner loop: a few gradient steps on a task, through which one can differentiate."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from ..data.tasks import Rows
from ..kernels.axes import Tree
from ..model.program import Program
from .points import Point, in_units, mean_loss

Weights = dict[str, Any]  # what the outer loop learns: "start", and whatever a variant adds
Step = Array | int

DIRECTIONS = {
    "sgd": optax.identity(),
    # No momentum, as in Reptile. Without eps_root, a zero gradient has a NaN derivative.
    "adam": optax.scale_by_adam(b1=0.0, eps_root=1e-8),
}


@dataclass(frozen=True)
class InnerLoop:
    """How a learner adapts to a task. A variant of MAML replaces some of these parts.

    Attributes:
        units: What scales the model's arrays, if anything does.
        start: The arrays that the steps move, at their first values.
        rates: Given those arrays and a step's number, the rate of each in that step.
        combine: The model's whole point, from the moved arrays and the number of steps taken.
        changed: The model's arrays that may end up away from the learned start.
    """

    program: Program
    units: Point
    weights: Weights
    start: Point
    rates: Callable[[Point, Array], Point]
    combine: Callable[[Point, Step], Point]
    changed: list[str]
    direction: str
    remat: bool

    def point(self, moved: Point, i: Step) -> Point:
        return in_units(self.combine(moved, i), self.units)

    def loss(self, rows: Rows, moved: Point, i: Step = 0) -> Array:
        return mean_loss(self.program, self.point(moved, i), rows)

    def run(
        self, rows: Rows, steps: int, second_order: bool | Array = True, watch: Rows | None = None
    ) -> tuple[Point, Array]:
        """The moved arrays, and the loss on the `watch` rows after each step."""
        return descend(
            partial(self.loss, rows),
            self.start,
            partial(self.rates, self.start),
            steps,
            second_order=second_order,
            direction=self.direction,
            remat=self.remat,
            watch=None if watch is None else partial(self.loss, watch),
        )


def descend(
    loss: Callable[[Tree, Array], Array],
    point: Tree,
    rates: Callable[[Array], Tree],
    steps: int,
    *,
    second_order: bool | Array = True,
    direction: str = "sgd",
    remat: bool = False,
    watch: Callable[[Tree, Array], Array] | None = None,
) -> tuple[Tree, Array]:
    """Take `steps` steps down `loss(point, step)`.

    Args:
        rates: Gives a step's rates, as a tree like `point` whose leaves broadcast to it.
        second_order: Whether derivatives flow through the gradients.
        direction: A key of `DIRECTIONS`.
        remat: Recompute each step when differentiating, so that only its point is stored.
        watch: Called with the point and the number of steps taken, after each step.

    Returns:
        The last point, and what `watch` gave, stacked.
    """
    rule = DIRECTIONS[direction]

    def step(
        carry: tuple[Tree, optax.OptState], i: Array
    ) -> tuple[tuple[Tree, optax.OptState], Array]:
        point, state = carry
        gradient = _through(jax.grad(loss)(point, i), second_order)
        gradient, state = rule.update(gradient, state)
        point = jax.tree.map(lambda p, rate, g: p - rate * g, point, rates(i), gradient)
        return (point, state), watch(point, i + 1) if watch else jnp.zeros(())

    body = jax.checkpoint(step, prevent_cse=False) if remat else step
    start = point, rule.init(point)
    if steps == 1:
        # A scan would copy the start for each task. Shared, it needs one product for them all.
        (point, _), watched = body(start, jnp.zeros((), int))
        return point, watched[None]
    (point, _), watched = jax.lax.scan(body, start, jnp.arange(steps))
    return point, watched


def _through(gradient: Tree, flows: bool | Array) -> Tree:
    held = jax.lax.stop_gradient(gradient)
    if isinstance(flows, bool):
        return gradient if flows else held
    return jax.tree.map(lambda g, h: jnp.where(flows, g, h), gradient, held)
