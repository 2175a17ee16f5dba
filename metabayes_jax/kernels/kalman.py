"""Gaussian processes in time, in time linear in the rows: the Kalman filter and smoother.

Each function takes one series in time order, and treats many columns as observations at once.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Bool, Float

from .axes import normals, product
from .sweep import small_cholesky

_Pair = tuple[Array, Array]
_NEGLIGIBLE = 1e-3  # of the SD of the noise


class Transition(NamedTuple):
    """A matrix with two blocks: a dense one, and then a diagonal one that may be far larger."""

    dense: Float[Array, "*row coupled coupled"]
    diagonal: Float[Array, "*row independent"]

    @property
    def transposed(self) -> "Transition":
        return Transition(self.dense.mT, self.diagonal)

    def __matmul__(self, other: Float[Array, "state column"]) -> Float[Array, "state column"]:
        if not len(self.diagonal):
            return product(self.dense, other)
        coupled, independent = jnp.split(other, [len(self.dense)])
        return jnp.vstack([product(self.dense, coupled), self.diagonal[:, None] * independent])

    def congruence(self, symmetric: Float[Array, "state state"]) -> Float[Array, "state state"]:
        return self @ (self @ symmetric).T


class StateSpace(NamedTuple):
    """A stationary state of identity covariance, seen at each row through `loading`, with noise.

    `transition` leads into each row from the one before. The state may have no dimensions.
    """

    transition: Transition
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

    def scaled(self, factor: Array) -> "Markov":
        return self._replace(loading=[factor * entry for entry in self.loading])


class Autoregressions(NamedTuple):
    """A `Markov` process whose transitions are diagonal, which makes a large one cheaper."""

    correlation: Float[Array, "row state"]
    loading: Float[Array, "row state"]


class Intervention(NamedTuple):
    """The score and information of an effect that starts at each row, for each column."""

    score: Float[Array, "*kind row column"]
    information: Float[Array, "*kind row"]


def state_space(
    processes: Sequence[Markov | Autoregressions],
    scale: Float[Array, " row"],
    noise: Float[Array, " row"],
) -> StateSpace:
    """The sum of independent processes, times `scale`, plus white noise."""
    zeros, coupled = jnp.zeros_like(scale), [x for x in processes if isinstance(x, Markov)]
    entries: list[list[Array]] = []
    n, size = len(scale), sum(len(process.loading) for process in coupled)
    for block, _ in coupled:
        left, right = len(entries), size - len(entries) - len(block)
        entries += [[zeros] * left + [zeros + x for x in row] + [zeros] * right for row in block]
    dense = jnp.array(entries, scale.dtype).reshape(size, size, n).transpose(2, 0, 1)
    loading = jnp.array([zeros + x for process in coupled for x in process.loading], scale.dtype)
    model = StateSpace(Transition(dense, jnp.zeros((n, 0))), loading.reshape(size, n).T, noise)
    model = reduce(_with, (x for x in processes if isinstance(x, Autoregressions)), model)
    return model._replace(loading=scale[:, None] * model.loading)


def _with(model: StateSpace, added: Autoregressions) -> StateSpace:
    (dense, diagonal), loading, noise = model
    transition = Transition(dense, jnp.hstack([diagonal, added.correlation]))
    return StateSpace(transition, jnp.hstack([loading, added.loading]), noise)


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
    """At every row, the columns less the process's posterior mean; and its posterior variance."""
    if not model.loading.shape[1]:
        return columns, jnp.zeros_like(model.noise)

    def smoothed(row: _Row, _: _Pair, here: _Pair) -> _Pair:
        (score, information), cross = here, row.cross[:, None]
        variance = (row.cross * row.loading).sum() - (cross * information * row.cross).sum()
        return row.innovation - (cross * score).sum(axis=0), jnp.maximum(variance, 0.0)

    return _backwards(model, seen, columns, start, smoothed)


def interventions(
    model: StateSpace, seen: Bool[Array, " row"], columns: Float[Array, "row column"]
) -> Intervention:
    """For an effect on one row alone, and for one on that row and all later ones.

    This is the method of de Jong and Penzer (1998). The lasting effect is a shock to one more
    state, which is constant and too small to matter.
    """
    ones, small = jnp.ones_like(model.noise)[:, None], _NEGLIGIBLE * jnp.sqrt(model.noise.min())

    def both(row: _Row, later: _Pair, here: _Pair) -> _Pair:
        gain = row.precision * row.cross[:, None]
        score = row.precision * row.innovation - (gain * later[0]).sum(axis=0)
        information = row.precision + (gain * later[1] * gain.T).sum()
        lasting = here[0][-1] / small, here[1][-1, -1] / small**2
        return jnp.stack([score, lasting[0]]), jnp.stack([information, lasting[1]])

    model = _with(model, Autoregressions(ones, small * ones))
    return Intervention(*(x.swapaxes(0, 1) for x in _backwards(model, seen, columns, None, both)))


class _Row(NamedTuple):
    """What the filter found at a row. `cross` is the innovation's covariance with the state."""

    loading: Array
    cross: Array
    precision: Array
    innovation: Array


def _backwards(
    model: StateSpace,
    seen: Array,
    columns: Array,
    start: Filtered | None,
    fn: Callable[[_Row, _Pair, _Pair], _Pair],
) -> _Pair:
    """`fn` of each row, and of the score and information of its state: from the later rows, and
    from those and itself.

    This is the backward recursion of Durbin and Koopman (2012, 4.4), which inverts no matrix.
    """
    innovations, variance, cross, _ = _filter(model, seen, columns, start)

    def step(later: _Pair, each: tuple[Transition, _Row]) -> tuple[_Pair, _Pair]:
        (score, information), (back, row) = later, each
        h, gain = row.loading[:, None], row.precision * row.cross

        def kept(matrix: Array) -> Array:
            return matrix - h * (gain[:, None] * matrix).sum(axis=0)

        score = row.precision * h * row.innovation + kept(score)
        information = row.precision * h * h.T + kept(kept(information).T)
        return (back @ score, back.congruence(information)), fn(row, later, (score, information))

    size, rows = cross.shape[1], _Row(model.loading, cross, seen / variance, innovations)
    last = jnp.zeros((size, columns.shape[1])), jnp.zeros((size, size))
    return jax.lax.scan(step, last, (model.transition.transposed, rows), reverse=True)[1]


def simulate(model: StateSpace, key: Array, n: int) -> Float[Array, "row draw"]:
    """Draws of the process, without the noise."""
    (rows, size), (dense, diagonal) = model.loading.shape, _from_nothing(model)
    if not size:
        return jnp.zeros((rows, n))
    # The disturbance is zero between rows at one time.
    factor = jax.vmap(partial(small_cholesky, least=100 * jnp.finfo(dense.dtype).eps))
    roots = factor(jnp.eye(dense.shape[1]) - dense @ dense.mT), jnp.sqrt(1 - diagonal**2)

    def step(state: Array, row: tuple[Transition, Transition, Array, Array]) -> _Pair:
        transition, root, h, key = row
        state = transition @ state + root @ normals(key, (size, n))
        return state, (h[:, None] * state).sum(axis=0)

    steps = _from_nothing(model), Transition(*roots), model.loading, jax.random.split(key, rows)
    return jax.lax.scan(step, jnp.zeros((size, n)), steps)[1]


def colour(model: StateSpace, standard: Float[Array, "row state"]) -> Float[Array, " row"]:
    """A draw of the process from standard normal steps. Unlike `simulate`, it has derivatives."""
    dense, diagonal = transition = _from_nothing(model)
    one = 1 + 100 * jnp.finfo(dense.dtype).eps
    roots = jnp.linalg.cholesky(one * jnp.eye(dense.shape[1]) - dense @ dense.mT)

    def step(state: Array, row: tuple[Transition, Transition, Array]) -> _Pair:
        state = row[0] @ state + row[1] @ row[2]
        return state, state[:, 0]

    steps = transition, Transition(roots, jnp.sqrt(one - diagonal**2)), standard[..., None]
    return (model.loading * jax.lax.scan(step, 0 * standard[0, :, None], steps)[1]).sum(axis=1)


def _from_nothing(model: StateSpace) -> Transition:
    """The transitions, with none into the first row."""
    return jax.tree.map(lambda x: x.at[0].set(0.0), model.transition)


def _filter(
    model: StateSpace, seen: Array, columns: Array, start: Filtered | None
) -> tuple[Array, Array, Array, Filtered]:
    """Each row's innovations, their variance and their covariance with the state; and the end."""
    size = model.loading.shape[1]
    start = start or Filtered(jnp.zeros((size, size)), jnp.zeros((size, columns.shape[1])))
    if not size:
        return columns, model.noise, model.loading, start

    def spread(explained: Array, row: tuple) -> tuple[Array, tuple[Array, Array]]:
        transition, h, noise, seen = row
        explained = transition.congruence(explained)
        cross = h - (explained * h).sum(axis=1)
        variance = jnp.maximum((cross * h).sum(), 0.0) + noise
        return explained + seen / variance * cross[:, None] * cross, (variance, cross)

    def innovate(mean: Array, row: tuple) -> tuple[Array, Array]:
        transition, h, gain, observed = row
        mean = transition @ mean
        innovation = observed - (h[:, None] * mean).sum(axis=0)
        return mean + gain[:, None] * innovation, innovation

    # For a gradient, doing a step again is several times quicker than storing its parts.
    spread, innovate = (jax.checkpoint(step, prevent_cse=False) for step in (spread, innovate))
    rows: tuple = (*model, seen)
    explained, by_row = jax.lax.scan(spread, start.explained, rows)
    variance, cross = by_row
    rows = (model.transition, model.loading, cross * (seen / variance)[:, None], columns)
    mean, innovations = jax.lax.scan(innovate, start.mean, rows)
    return innovations, variance, cross, Filtered(explained, mean)
