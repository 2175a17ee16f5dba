"""Indexing, joining and resampling the leading axis of arrays and pytrees."""

import operator
from collections.abc import Callable, Iterable
from functools import partial, reduce
from types import ModuleType
from typing import TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

AnyArray: TypeAlias = np.ndarray | Array  # on the host or on a device
ArrayT = TypeVar("ArrayT", np.ndarray, Array)  # the result is where the argument is
Tree = TypeVar("Tree")
_TINY = 4


def namespace(arrays: Iterable[AnyArray]) -> ModuleType:
    """NumPy for host arrays, and `jax.numpy` if any is a JAX array."""
    return np if all(isinstance(array, np.ndarray | np.generic) for array in arrays) else jnp


def take(tree: Tree, index: AnyArray | int | slice | tuple | list | None) -> Tree:
    return jax.tree.map(lambda leaf: leaf[index], tree)


def concatenate(*trees: Tree) -> Tree:
    return jax.tree.map(lambda *leaves: namespace(leaves).concatenate(leaves), *trees)


def merge_axes(tree: Tree) -> Tree:
    """The first two axes as one."""
    return jax.tree.map(lambda x: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]), tree)


def mapped(fn: Callable[..., Tree], *arguments: object) -> Tree:
    """`vmap(fn)(*arguments)`. A batch of one goes without it, which compiles and runs sooner."""
    if len(jax.tree.leaves(arguments)[0]) > 1:
        return jax.vmap(fn)(*arguments)
    return jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], fn(*take(arguments, 0)))


def replaced_if(condition: Array, compute: Callable[[], Tree], tree: Tree) -> Tree:
    """`compute()` if `condition`, else `tree`. Under `vmap` it runs only if some entry needs it."""

    def replaced() -> Tree:
        return jax.tree.map(partial(jnp.where, condition), compute(), tree)

    return jax.lax.cond(_any_in_batch(condition), replaced, lambda: tree)


@jax.custom_batching.custom_vmap
def _any_in_batch(condition: Array) -> Array:
    return condition


_any_in_batch.def_vmap(lambda _, __, condition: (_any_in_batch(condition.any()), False))


def product(small: Array, other: Array) -> Array:
    """Over `small`'s columns and `other`'s first axis.

    On a batch of tiny matrices, elementwise operations are much faster than a matrix product.
    """
    if not 0 < len(other) <= _TINY:
        return jnp.tensordot(small, other, 1)
    columns = small.T.reshape(*small.T.shape, *[1] * (other.ndim - 1))
    return reduce(operator.add, (columns[j] * other[j] for j in range(len(other))))


def squared_norms(x: Array) -> Array:
    """Over the first axis, likewise."""
    return (x**2).sum(axis=0) if len(x) > _TINY else reduce(operator.add, x**2)


def impossible_if_undefined(log_density: Array) -> Array:
    """With minus infinity in place of NaN and of infinity."""
    return jnp.where(log_density < jnp.inf, log_density, -jnp.inf)


def normals(key: Array, shape: tuple[int, ...]) -> Array:
    """Standard normal draws. They are made in float32, which is several times faster."""
    return jax.random.normal(key, shape, jnp.float32).astype(float)


def choose(key: Array, log_weights: AnyArray, n: int) -> Array:
    """`n` positions drawn by weight, in memory that does not grow with `n` times the weights."""
    return jax.random.choice(key, len(log_weights), (n,), p=jnp.exp(log_weights))


def evenly_chosen(log_weights: AnyArray, n: int) -> Array:
    """`n` positions by systematic resampling."""
    mass = jnp.cumsum(jnp.exp(log_weights))
    return jnp.searchsorted(mass, mass[-1] * (np.arange(n) + 0.5) / n)


def choose_coupled(
    key: Array, common_key: Array, log_weights: AnyArray, group: AnyArray, groups: int, n: int
) -> Array:
    """`choose`, such that callers with one `common_key` pick the same group as often as they can.

    `group` is ascending. Positions in group `groups` are picked independently. The coupling is by
    the Gumbel-max trick, which leaves each caller's own probabilities as they are.
    """
    first, second = jax.random.split(key)
    weights = jnp.exp(log_weights)
    mass = jax.ops.segment_sum(weights, group, groups + 1)
    common, own = jax.random.gumbel(common_key, (n, groups)), jax.random.gumbel(first, (n, 1))
    chosen = jnp.argmax(jnp.log(mass) + jnp.hstack([common, own]), axis=1)
    at = jnp.cumsum(mass)[chosen] - mass[chosen] * jax.random.uniform(second, (n,))
    return jnp.searchsorted(jnp.cumsum(weights), at).clip(max=len(weights) - 1)


def sigma_points(root: AnyArray) -> Array:
    """Points of equal weight, led by the point axis, with mean 0 and covariance `root @ root.T`."""
    return jnp.concatenate([root.T, -root.T]) * root.shape[1] ** 0.5


def systematic(weights: np.ndarray, n: int) -> np.ndarray:
    """Systematic resampling: `n` evenly spaced quantiles of each row of weights, as positions."""
    row = np.arange(len(weights))[:, None]
    running = (weights.cumsum(axis=1) + row).ravel()
    found = np.searchsorted(running, row + (np.arange(n) + 0.5) / n) - row * weights.shape[1]
    return np.minimum(found, weights.shape[1] - 1)


def triangular_root(root: ArrayT) -> ArrayT:
    """A square, lower triangular root of `root @ root.T`."""
    return namespace([root]).linalg.qr(root.mT, "r").mT
