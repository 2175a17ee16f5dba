"""Gaussian processes in time, in time linear in the rows: the Kalman filter and smoother.

Each function takes one series in time order, and treats many columns as observations at once.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Bool, Float

from .axes import normals, product

_Pair = tuple[Array, Array]


class StateSpace(NamedTuple):
    """A stationary state of identity covariance, seen at each row through `loading`, with noise.

    `transition` leads into each row from the one before. The state may have no dimensions.
    """

    transition: Float[Array, "row state state"]
    loading: Float[Array, "row state"]
    noise: Float[Array, " row"]  # a variance


class Filtered(NamedTuple):
    """What the rows so far say of the state at the last of them. Zeros stand for no rows."""

    explained: Float[Array, "state state"]  # the identity less its covariance
    mean: Float[Array, "state column"]


class Markov(NamedTuple):
    """A stationary process whose state has the identity as its covariance.

    Each entry is a number, or an array with one for each row.

    Attributes:
        transition: The rows of the matrix that leads into each row's state from the one before.
        loading: The process is the product of this vector with the state.
    """

    transition: Sequence[Sequence[ArrayLike]]
    loading: Sequence[ArrayLike]


def state_space(
    processes: Sequence[Markov], scale: Float[Array, " row"], noise: Float[Array, " row"]
) -> StateSpace:
    """The sum of independent processes, times `scale`, plus white noise."""
    zeros = jnp.zeros_like(scale)
    loading = [scale * entry for process in processes for entry in process.loading]
    entries: list[list[Array]] = []
    for block, _ in processes:
        left, right = len(entries), len(loading) - len(entries) - len(block)
        entries += [[zeros] * left + [zeros + x for x in row] + [zeros] * right for row in block]
    n, size = len(scale), len(loading)
    transition = jnp.array(entries, scale.dtype).reshape(size, size, n).transpose(2, 0, 1)
    return StateSpace(transition, jnp.array(loading, scale.dtype).reshape(size, n).T, noise)


def whiten(
    model: StateSpace,
    seen: Bool[Array, " row"],
    columns: Float[Array, "row column"],
    start: Filtered | None = None,
) -> tuple[Float[Array, "row column"], Array, Filtered]:
    """`inv(L) @ columns` and `log det L`, where `L L'` is the covariance of the rows seen; and
    the state to go on from.
    """
    innovations, variance, _, end = _filter(model, seen, columns, start)
    weight = jnp.where(seen, jax.lax.rsqrt(variance), 0.0)
    return innovations * weight[:, None], jnp.where(seen, jnp.log(variance), 0.0).sum() / 2, end


def smooth(
    model: StateSpace,
    seen: Bool[Array, " row"],
    columns: Float[Array, "row column"],
    start: Filtered | None = None,
) -> tuple[Float[Array, "row column"], Float[Array, " row"]]:
    """At every row, the columns less the process's posterior mean; and its posterior variance.

    This is the backward recursion of Durbin and Koopman (2012, 4.4), which inverts no matrix.
    """
    innovations, variance, cross, _ = _filter(model, seen, columns, start)
    if not (size := model.loading.shape[1]):
        return columns, jnp.zeros_like(variance)

    def step(carry: _Pair, row: tuple[Array, ...]) -> tuple[_Pair, _Pair]:
        (score, information), (transition, h, cross, precision, innovation) = carry, row
        kept = jnp.eye(size) - precision * h[:, None] * cross
        score = precision * h[:, None] * innovation + product(kept, score)
        information = precision * h[:, None] * h + _congruence(kept, information)
        residual = innovation - (cross[:, None] * score).sum(axis=0)
        spread = (cross * h).sum() - (cross[:, None] * information * cross).sum()
        earlier = product(transition.T, score), _congruence(transition.T, information)
        return earlier, (residual, jnp.maximum(spread, 0.0))

    last = jnp.zeros((size, columns.shape[1])), jnp.zeros((size, size))
    rows = (model.transition, model.loading, cross, seen / variance, innovations)
    return jax.lax.scan(step, last, rows, reverse=True)[1]


def simulate(model: StateSpace, key: Array, n: int) -> Float[Array, "row draw"]:
    """Draws of the process, without the noise."""
    transition, (rows, size) = model.transition.at[0].set(0.0), model.loading.shape
    if not size:
        return jnp.zeros((rows, n))
    # Not a Cholesky factor, as the disturbance is zero between rows at one time.
    variances, axes = jnp.linalg.eigh(jnp.eye(size) - transition @ transition.mT)
    roots = axes * jnp.sqrt(jnp.maximum(variances, 0.0))[:, None]

    def step(state: Array, row: tuple[Array, ...]) -> tuple[Array, Array]:
        transition, root, h, key = row
        state = product(transition, state) + product(root, normals(key, (size, n)))
        return state, (h[:, None] * state).sum(axis=0)

    steps = (transition, roots, model.loading, jax.random.split(key, rows))
    return jax.lax.scan(step, jnp.zeros((size, n)), steps)[1]


def colour(model: StateSpace, standard: Float[Array, "row state"]) -> Float[Array, " row"]:
    """A draw of the process from standard normal steps. Unlike `simulate`, it has derivatives."""
    transition, identity = model.transition.at[0].set(0.0), jnp.eye(standard.shape[1])
    jitter = 100 * jnp.finfo(transition.dtype).eps
    roots = jnp.linalg.cholesky((1 + jitter) * identity - transition @ transition.mT)

    def step(state: Array, row: _Pair) -> _Pair:
        state = product(row[0], state) + row[1]
        return state, state

    steps = transition, (roots * standard[:, None]).sum(axis=2)
    return (model.loading * jax.lax.scan(step, 0 * standard[0], steps)[1]).sum(axis=1)


def _filter(
    model: StateSpace, seen: Array, columns: Array, start: Filtered | None
) -> tuple[Array, Array, Array, Filtered]:
    """Each row's innovations, their variance and their covariance with the state; and the end."""
    size = model.loading.shape[1]
    start = start or Filtered(jnp.zeros((size, size)), jnp.zeros((size, columns.shape[1])))
    if not size:
        return columns, model.noise, model.loading, start

    def spread(explained: Array, row: tuple[Array, ...]) -> tuple[Array, tuple[Array, Array]]:
        transition, h, noise, seen = row
        explained = _congruence(transition, explained)
        cross = h - (explained * h).sum(axis=1)
        variance = jnp.maximum((cross * h).sum(), 0.0) + noise
        return explained + seen / variance * cross[:, None] * cross, (variance, cross)

    def innovate(mean: Array, row: tuple[Array, ...]) -> tuple[Array, Array]:
        transition, h, gain, observed = row
        mean = product(transition, mean)
        innovation = observed - (h[:, None] * mean).sum(axis=0)
        return mean + gain[:, None] * innovation, innovation

    rows: tuple[Array, ...] = (*model, seen)
    explained, by_row = jax.lax.scan(spread, start.explained, rows)
    variance, cross = by_row
    rows = (model.transition, model.loading, cross * (seen / variance)[:, None], columns)
    mean, innovations = jax.lax.scan(innovate, start.mean, rows)
    return innovations, variance, cross, Filtered(explained, mean)


def _congruence(small: Array, symmetric: Array) -> Array:
    return product(small, product(small, symmetric).T)
