"""The log-gamma function of positive numbers, with derivatives that are quick to compile and run.

Laplace's method takes three of them, and XLA expands each polygamma into hundreds of operations.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

_SHIFT = 10  # from here Stirling's series holds to 1e-13
_BERNOULLI = {2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66, 12: -691 / 2730}


@partial(jax.custom_jvp, nondiff_argnums=(1,))
@partial(jax.jit, static_argnums=1)  # so that each order is traced once
def log_gamma(x: Array, order: int = 0) -> Array:
    """Its derivative of this `order`: Stirling's series at a larger `x`, and the recurrence."""
    top, series = x + _SHIFT, jnp.zeros_like(x)
    inverse = 1 / top
    for k, number in reversed(_BERNOULLI.items()):
        series = series * inverse**2 + number * math.factorial(k + order - 2) / math.factorial(k)
    series *= inverse ** (order + 1)
    if order == 0:
        ratio = x * math.prod((x + j) * inverse for j in range(1, _SHIFT))
        return (x + 0.5) * jnp.log(top) - top + math.log(math.tau) / 2 + series - jnp.log(ratio)
    steps = inverse**order / 2 + sum((1 / (x + j)) ** order for j in range(_SHIFT))
    leading = -jnp.log(top) if order == 1 else math.factorial(order - 2) * inverse ** (order - 1)
    return (-1) ** order * (leading + math.factorial(order - 1) * steps + series)


@log_gamma.defjvp
def _next_order(order: int, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return log_gamma(*primals, order), log_gamma(*primals, order + 1) * tangents[0]


@jax.jit
def digamma_difference(x: Array, step: Array) -> Array:
    """`digamma(x + step) - digamma(x)`, without cancellation where `x` is large."""
    ends = jnp.stack([x, x + step])
    inverse = 1 / (ends + _SHIFT)
    series = jnp.zeros_like(ends)
    for k, number in reversed(_BERNOULLI.items()):
        series = (series + number / k) * inverse**2
    rest = series + inverse / 2 + (1 / (ends[..., None] + jnp.arange(_SHIFT))).sum(axis=-1)
    return jnp.log1p(step * inverse[0]) + rest[0] - rest[1]
