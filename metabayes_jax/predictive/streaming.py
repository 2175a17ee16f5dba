"""`update` from sufficient statistics, at a cost that does not grow with the rows held.

Rows go through compiled code in blocks of one width, so a growing task compiles nothing anew.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from ..data.chunks import Chunk, blocks, chunk_length, map_tasks
from ..data.tasks import Ragged, Rows
from ..kernels.axes import concatenate, take
from ..methods.base import Streaming
from ..methods.results import Adapted
from ..runtime.compilation import jit
from .learned import Fit, Learned

_BLOCK = 64  # rows; a task with no more keeps no statistics, as it has one block to read anyway
_FEW_TASKS = 16  # if more are updated at once and all are short, adapting anew is quicker
_MOST_CACHED = 2**26  # numbers


class _Cached(NamedTuple):
    """One task's statistics, as a vector; and the time of its last row."""

    flat: np.ndarray
    latest: float


Cache = dict[int, _Cached]  # by the task's position


def update(
    learned: Learned, tasks: Ragged, touched: np.ndarray, added: Ragged, cache: Cache
) -> tuple[Adapted, Cache] | None:
    """The posteriors of the `touched` tasks, which now hold the `added` rows; and what to keep.

    None if they must be adapted anew. A task is read in full if nothing is cached for it, or if a
    row is added before its last.
    """
    long = tasks.sizes[touched] > _BLOCK
    quicker = long.any() or len(touched) <= _FEW_TASKS
    if not (quicker and learned.streaming):
        return None
    design = learned.design(take(tasks.attributes, touched))
    if (size := learned.statistics_size) * len(touched) > _MOST_CACHED:
        return None
    earlier, anew = _usable(learned, cache, touched, added)
    unread = _replaced(added, anew, tasks.take(touched[anew]))
    in_time_order = np.lexsort((_time(learned, unread), unread.owner))
    unread = replace(unread, rows=unread.rows.at(in_time_order))
    length = chunk_length(len(touched), size + _BLOCK * learned.row_cost)
    parts = (
        Chunk(index, (earlier[index], take(design, index)))
        for index in blocks(np.argsort(-unread.sizes, kind="stable"), length)
    )
    flat, adapted = map_tasks(partial(_read, learned, unread), parts, len(touched))
    found = map(_Cached, flat[long], _times(learned, unread, np.maximum)[long])
    others = cache if size * (len(cache) + len(touched)) <= _MOST_CACHED else {}
    return adapted, others | dict(zip(touched[long].tolist(), found))


def without(cache: Cache, tasks: np.ndarray) -> Cache:
    return {task: cache[task] for task in cache.keys() - {*tasks.tolist()}}


def before(
    learned: Learned, cache: Cache, tasks: np.ndarray, asked: Ragged
) -> tuple[np.ndarray | None, np.ndarray]:
    """The statistics of these tasks for their `asked` rows, and which must be read in full."""
    uncached = cache.keys().isdisjoint(tasks.tolist())
    if uncached or learned.statistics_size * len(tasks) > _MOST_CACHED:
        return None, np.ones(len(tasks), bool)
    earlier, anew = _usable(learned, cache, tasks, asked)
    return None if anew.all() else earlier, anew


def _usable(
    learned: Learned, cache: Cache, tasks: np.ndarray, rows: Ragged
) -> tuple[np.ndarray, np.ndarray]:
    """Zeros for a task that has none, or whose `rows` do not all follow; and which those are."""
    empty = _Cached(np.zeros(learned.statistics_size), -np.inf)
    earlier, latest = map(np.array, zip(*(cache.get(task, empty) for task in tasks.tolist())))
    anew = np.isinf(latest) | (rows.sizes == 0) | (_times(learned, rows, np.minimum) < latest)
    earlier[anew] = 0
    return earlier, anew


def unravel(fit: Fit, rows: Rows, flat: Array) -> object:
    """A vector as the method's own statistics. Those of `rows` give only their shapes."""
    like = _streaming(fit).statistics(fit.state, rows, None)
    _, unflatten = ravel_pytree(jax.tree.map(partial(jnp.asarray, dtype=float), like))
    return unflatten(flat.astype(float))


def _read(learned: Learned, unread: Ragged, chunk: Chunk) -> tuple[Array, Adapted]:
    (flat, design), index = chunk.rows, np.asarray(chunk.places)
    index = np.where(index < 0, index[0], index)
    sizes, starts = unread.sizes[index, None], unread.starts[index, None]
    for first in range(0, sizes.max(), _BLOCK):
        slot = np.arange(first, first + _BLOCK)
        rows = unread.rows.at(starts + np.minimum(slot, sizes - 1)).masked(slot < sizes)
        flat = _accumulate(learned.on_device, flat, design, rows)
    return flat, _conclude(learned.on_device, flat, design, rows.at(np.s_[:, -1:]).masked(False))


def _time(learned: Learned, tasks: Ragged) -> np.ndarray:
    """Zeros, if the order of the rows does not matter."""
    time = _streaming(learned).time
    return np.zeros(tasks.sizes.sum()) if time is None else tasks.rows.columns[time]


def _times(learned: Learned, tasks: Ragged, extreme: np.ufunc) -> np.ndarray:
    """The least or greatest in each task."""
    found = np.full(len(tasks), np.inf if extreme is np.minimum else -np.inf)
    extreme.at(found, tasks.owner, _time(learned, tasks))
    return found


def _replaced(tasks: Ragged, chosen: np.ndarray, others: Ragged) -> Ragged:
    """With the rows of the `chosen` tasks taken from `others`."""
    owner = np.append(tasks.owner, np.flatnonzero(chosen)[others.owner])
    stays = np.append(~chosen[tasks.owner], np.ones(len(others.owner), bool))
    return Ragged.group(concatenate(tasks.rows, others.rows).at(stays), owner[stays], tasks.ids)


def _streaming(fit: Fit) -> Streaming:
    assert fit.streaming is not None
    return fit.streaming


@jit()
@partial(jax.vmap, in_axes=(None, 0, 0, 0))
def _accumulate(fit: Fit, flat: Array, attributes: Array | None, rows: Rows) -> Array:
    fit = fit.given(attributes)
    return ravel_pytree(_streaming(fit).statistics(fit.state, rows, unravel(fit, rows, flat)))[0]


@jit()
@partial(jax.vmap, in_axes=(None, 0, 0, 0))
def _conclude(fit: Fit, flat: Array, attributes: Array | None, rows: Rows) -> Adapted:
    fit = fit.given(attributes)
    return _streaming(fit).infer(fit.state, rows, unravel(fit, rows, flat))
