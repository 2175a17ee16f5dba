"""Basis functions that several components use."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from ....kernels.axes import AnyArray

BUMPS = 5
FURTHEST_INPUT = 2.5  # SDs of an input, beyond which a variance changes no more
_JITTER = 1e-5


def matern(x: AnyArray, points: AnyArray, log_range: AnyArray) -> Float[Array, "row point"]:
    """The Matern 3/2 correlation, with a range for each input."""
    x, points = x * jnp.exp(-log_range), points * jnp.exp(-log_range)
    if x.shape[1] == 1:
        distance = 3**0.5 * jnp.abs(x - points.T)
    else:
        squares = (x**2).sum(axis=1)[:, None] + (points**2).sum(axis=1) - 2 * x @ points.T
        distance = jnp.sqrt(3 * jnp.maximum(squares, 0.0) + 1e-12)
    return (1 + distance) * jnp.exp(-distance)


def matern_gram(points: AnyArray, log_range: AnyArray) -> Float[Array, "point point"]:
    return matern(points, points, log_range) + _JITTER * jnp.eye(len(points))


def bumps(features: AnyArray, weights: AnyArray) -> Float[Array, " row"]:
    """A sum of Gaussian basis functions along the first feature."""
    first = jnp.clip(features[:, :1], -FURTHEST_INPUT, FURTHEST_INPUT)
    return jnp.exp(-((first - np.linspace(-1.7, 1.7, len(weights))) ** 2)) @ weights
