"""One step of any Optax optimiser."""

import inspect
from collections.abc import Callable

import optax
from jax.typing import ArrayLike
from optax import OptState, Params, TransformUpdateFn, Updates

from .axes import Tree


def updated(
    update: TransformUpdateFn, gradient: Updates, state: OptState, params: Params, **extra: object
) -> tuple[Updates, OptState]:
    """An optimiser's `update`, with the extra arguments if it takes any."""
    kinds = {parameter.kind for parameter in inspect.signature(update).parameters.values()}
    takes_extra = kinds & {inspect.Parameter.VAR_KEYWORD, inspect.Parameter.KEYWORD_ONLY}
    return update(gradient, state, params, **(extra if takes_extra else {}))


def descend(
    update: TransformUpdateFn,
    loss: Callable[[Tree], ArrayLike],
    value: ArrayLike,
    gradient: Tree,
    params: Tree,
    state: OptState,
) -> tuple[Tree, OptState]:
    """The next params and state. A line search or a schedule may use the loss and its value."""
    extra = {"value": value, "grad": gradient, "value_fn": loss}
    step, state = updated(update, gradient, state, params, **extra)
    return optax.apply_updates(params, step), state
