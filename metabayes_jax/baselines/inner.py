"""The one inner loop: a few gradient steps on a task, through which one can differentiate."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

DIRECTIONS = {
    "sgd": optax.identity(),
    # No momentum, as in Reptile. Without eps_root, a zero gradient has a NaN derivative.
    "adam": optax.scale_by_adam(b1=0.0, eps_root=1e-8),
}


def descend(
    loss: Callable[[Any, Array], Array],
    point: Any,
    rates: Callable[[Array], Any],
    steps: int,
    *,
    second_order: bool | Array = True,
    direction: str = "sgd",
    remat: bool = False,
    watch: Callable[[Any, Array], Any] | None = None,
) -> tuple[Any, Any]:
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

    def step(carry: Any, i: Array) -> tuple[Any, Any]:
        point, state = carry
        gradient = _through(jax.grad(loss)(point, i), second_order)
        gradient, state = rule.update(gradient, state)
        point = jax.tree.map(lambda p, rate, g: p - rate * g, point, rates(i), gradient)
        return (point, state), watch(point, i + 1) if watch else None

    body = jax.checkpoint(step, prevent_cse=False) if remat else step
    start = point, rule.init(point)
    if steps == 1:
        # A scan would copy the start for each task. Shared, it needs one product for them all.
        (point, _), watched = body(start, jnp.zeros((), int))
        return point, jax.tree.map(lambda leaf: leaf[None], watched)
    (point, _), watched = jax.lax.scan(body, start, jnp.arange(steps))
    return point, watched


def _through(gradient: Any, flows: bool | Array) -> Any:
    held = jax.lax.stop_gradient(gradient)
    if isinstance(flows, bool):
        return gradient if flows else held
    return jax.tree.map(lambda g, h: jnp.where(flows, g, h), gradient, held)
