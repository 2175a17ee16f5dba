"""SciPy's L-BFGS-B for a loss that all processes compute together.

Hosts round differently, so their line searches would differ in length. The first process runs the
optimiser, and the others repeat each call that it makes.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import jax
import numpy as np

from .devices import agreed, is_joint

_LOSS, _CALLBACK, _END = range(3)


class Minimum(NamedTuple):
    x: np.ndarray
    fun: float
    nit: int = 0
    success: bool = False


def minimize(
    loss: Callable[[np.ndarray], tuple[float, np.ndarray]],
    start: np.ndarray,
    *,
    options: dict[str, float],
    bounds: np.ndarray | None = None,
    callback: Callable[[Minimum], None] = lambda _: None,
) -> Minimum:
    """`loss` gives a value and its gradient. `callback` may raise `StopIteration` after a step."""
    from scipy import optimize  # slow to import

    def announce(call: int, x: np.ndarray, fun: float = 0, nit: int = 0, ok: bool = False) -> tuple:
        return agreed((call, Minimum(np.array(x, float), float(fun), int(nit), bool(ok))))

    if is_joint() and jax.process_index():
        while (message := announce(_END, start))[0] != _END:
            call, at = message
            with suppress(StopIteration):
                loss(at.x) if call == _LOSS else callback(at)
        return message[1]

    def after_step(intermediate_result: optimize.OptimizeResult) -> None:
        callback(announce(_CALLBACK, intermediate_result.x, intermediate_result.fun)[1])

    end = optimize.minimize(
        lambda x: loss(announce(_LOSS, x)[1].x),
        start,
        jac=True,
        method="L-BFGS-B",
        bounds=bounds,
        callback=after_step,
        options=options,
    )
    return announce(_END, end.x, end.fun, end.nit, end.success)[1]
