"""Logarithms of the regularised incomplete gamma and beta functions, with every derivative.

JAX's own cannot be differentiated twice in their shape parameters. On the log and logit scales
both densities are log-concave, so the tail away from the mode is found by double exponential
quadrature (Takahasi and Mori, 1974), and the other as its complement.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient
from jax.scipy.special import logsumexp

from .gamma import log_gamma

_GRID, _STEP = np.linspace(-3.0, 5.0, 48, retstep=True)


def log_gamma_tails(a: Array, log_x: Array) -> tuple[Array, Array]:
    """The log-probabilities that a Gamma(a, 1) variable is below `x`, and above it."""
    a, log_x = jnp.broadcast_arrays(a, log_x)

    def log_density(u: Array) -> Array:
        return a * u - jnp.exp(jnp.minimum(u, 60.0))

    return _log_tails(log_density, log_gamma(a), log_x, a - jnp.exp(log_x), jnp.exp(log_x))


def log_beta_tails(a: Array, b: Array, logit_x: Array) -> tuple[Array, Array]:
    """The log-probabilities that a Beta(a, b) variable is below `x`, and above it."""
    a, b, logit_x = jnp.broadcast_arrays(a, b, logit_x)

    def log_density(u: Array) -> Array:
        return a * u - (a + b) * jax.nn.softplus(u)

    x, constant = jax.nn.sigmoid(logit_x), log_gamma(a) + log_gamma(b) - log_gamma(a + b)
    return _log_tails(log_density, constant, logit_x, a - (a + b) * x, (a + b) * x * (1 - x))


def _log_tails(
    log_density: Callable[[Array], Array], constant: Array, at: Array, slope: Array, bend: Array
) -> tuple[Array, Array]:
    """`slope` is the log-density's derivative at `at`, and `bend` minus its second."""
    unit, lower = stop_gradient(1 / (jnp.abs(slope) + jnp.sqrt(bend))), slope > 0
    grid = _GRID.reshape(-1, *[1] * at.ndim).astype(at.dtype)
    log_distance = grid - np.exp(-grid)
    nodes = at + jnp.where(lower, -unit, unit) * np.exp(log_distance)
    terms = log_density(nodes) + log_distance + np.log1p(np.exp(-grid))
    near = logsumexp(terms, axis=0) + jnp.log(unit * float(_STEP)) - constant
    far = jnp.log(-jnp.expm1(jnp.minimum(near, -1e-7)))
    return jnp.where(lower, near, far), jnp.where(lower, far, near)
