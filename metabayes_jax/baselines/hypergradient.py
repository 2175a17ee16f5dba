"""Reverse-HG: the gradient of a validation loss through gradient descent (Franceschi et al.)."""

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import jax
from jax import Array

from ..errors import require_count
from .inner import descend

# Both are pytrees of arrays.
Hyper = TypeVar("Hyper")
Weights = TypeVar("Weights")


class Hypergradient(NamedTuple, Generic[Hyper, Weights]):
    """The outer loss after descent, its gradient for the hyperparameters, and the weights."""

    loss: Array
    gradient: Hyper
    weights: Weights


def reverse_hg(
    inner: Callable[[Weights, Hyper], Array],
    outer: Callable[[Weights, Hyper], Array],
    hyper: Hyper,
    start: Weights,
    *,
    steps: int,
    rate: float | Array,
) -> Hypergradient[Hyper, Weights]:
    """Descend `inner` from `start`, and differentiate `outer` at the end with respect to `hyper`.

    A pure function for one problem: put it under `jit`, and `vmap` it over episodes. It keeps
    only the weights of each step, and recomputes what else the backward pass needs.

    Args:
        inner: The training loss, as a function of (weights, hyper). Both may be pytrees.
        outer: The validation loss, of the same arguments.
        steps: The number of steps of gradient descent, each of size `rate`.

    Returns:
        The outer `loss`, its `gradient` for `hyper`, and the `weights` after the descent.

    Raises:
        ModelError: `steps` is not a whole number, or is negative.

    Examples:
        >>> inner, outer = lambda w, h: (w - h) ** 2, lambda w, h: w**2
        >>> float(mb.baselines.reverse_hg(inner, outer, 3.0, 0.0, steps=1, rate=0.5).gradient)
        6.0
    """
    require_count("steps", steps, 0)
    rates = jax.tree.map(lambda _: rate, start)

    def outer_loss(hyper: Hyper) -> tuple[Array, Weights]:
        end, _ = descend(lambda w, _: inner(w, hyper), start, lambda _: rates, steps, remat=True)
        return outer(end, hyper), end

    (loss, weights), gradient = jax.value_and_grad(outer_loss, has_aux=True)(hyper)
    return Hypergradient(loss, gradient, weights)
