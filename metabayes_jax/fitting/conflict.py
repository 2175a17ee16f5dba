"""Tests of prior-data conflict: whether a task lies further out than its prior allows."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import ndtr

_LEVEL = 1e-3


def in_conflict(p_value: Array) -> Array:
    return p_value < _LEVEL


def log_discount(p_value: Array) -> Array:
    """On the weight of a prior with which a task conflicts: its p-value over the test's level."""
    return jnp.log(jnp.minimum(p_value / _LEVEL, 1.0))


def p_value_of_distance(squared: Array, size: int) -> Array:
    """Of a squared Mahalanobis distance, by Wilson and Hilferty's approximation to chi-squared."""
    return ndtr((1 - 2 / (9 * size) - jnp.cbrt(squared / size)) / np.sqrt(2 / (9 * size)))


def p_value_of_furthest(squares: Array, tested: Array) -> Array:
    """Of the greatest of the squared standard scores that are `tested`, by Bonferroni's bound.

    Unlike the distance, it keeps its power where one of many coordinates is far out.
    """
    furthest = jnp.sqrt(jnp.max(jnp.where(tested, squares, 0.0)))
    return 2 * ndtr(-furthest) * jnp.maximum(tested.sum(), 1)
