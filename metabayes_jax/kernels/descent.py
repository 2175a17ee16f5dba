"""One step of any Optax optimiser."""

import inspect
from collections.abc import Callable
from typing import Any

import optax


def updated(
    update: Callable[..., Any], gradient: Any, state: Any, params: Any, **extra: Any
) -> Any:
    """An optimiser's `update`, with the extra arguments if it takes any."""
    kinds = {parameter.kind for parameter in inspect.signature(update).parameters.values()}
    takes_extra = kinds & {inspect.Parameter.VAR_KEYWORD, inspect.Parameter.KEYWORD_ONLY}
    return update(gradient, state, params, **(extra if takes_extra else {}))


def descend(
    update: Callable[..., Any], loss: Any, value: Any, gradient: Any, params: Any, state: Any
) -> tuple[Any, Any]:
    """The next params and state. A line search or a schedule may use the loss and its value."""
    step, state = updated(
        update, gradient, state, params, value=value, grad=gradient, value_fn=loss
    )
    return optax.apply_updates(params, step), state
