"""Indexing, joining and resampling the leading axis of arrays and pytrees."""

from collections.abc import Iterable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

Tree = TypeVar("Tree")


def namespace(arrays: Iterable[Any]) -> Any:
    """NumPy for host arrays, and `jax.numpy` if any is a JAX array."""
    return np if all(isinstance(array, np.ndarray) for array in arrays) else jnp


def take(tree: Tree, index: Any) -> Tree:
    return jax.tree.map(lambda leaf: leaf[index], tree)


def concatenate(*trees: Tree) -> Tree:
    return jax.tree.map(lambda *leaves: namespace(leaves).concatenate(leaves), *trees)


def merge_axes(tree: Tree) -> Tree:
    """The first two axes as one."""
    return jax.tree.map(lambda x: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]), tree)


def choose(key: Array, log_weights: Array, n: int) -> Array:
    """`n` positions drawn by weight, in memory that does not grow with `n` times the weights."""
    return jax.random.choice(key, len(log_weights), (n,), p=jnp.exp(log_weights))


def systematic(weights: np.ndarray, n: int) -> np.ndarray:
    """Systematic resampling: `n` evenly spaced quantiles of each row of weights, as positions."""
    row = np.arange(len(weights))[:, None]
    running = (weights.cumsum(axis=1) + row).ravel()
    found = np.searchsorted(running, row + (np.arange(n) + 0.5) / n) - row * weights.shape[1]
    return np.minimum(found, weights.shape[1] - 1)
