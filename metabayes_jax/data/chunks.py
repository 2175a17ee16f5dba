"""Ragged tasks as a few rectangular chunks.

Tasks of similar size share a chunk, so a long task pads no short one. Chunk shapes come from
a short list, so new data rarely compile anew, and a chunk's size bounds the memory in use.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from ..runtime.devices import shard, total
from ..runtime.threads import in_parallel
from .tasks import Ragged

NARROWEST = 8
# Rows of padding that cost less than another compilation: of most functions, and of a large one
# that runs only once or twice.
FREE_PADDING, GENEROUS_PADDING = 2**13, 2**17
_COSTLY_ROW = 2**10  # numbers; a row of padding that takes more counts as several
_PRELOADED_BYTES = 2**30


class Chunk(NamedTuple):
    """Arrays led by tasks, usually padded `Rows`. `places` locates each task, or is -1."""

    places: np.ndarray
    rows: PyTree

    @property
    def size(self) -> int:
        return int(np.count_nonzero(self.places >= 0))


def budget() -> int:
    """How many numbers one chunk may work on: cache-sized on a CPU, larger elsewhere."""
    return (2**20 if jax.default_backend() == "cpu" else 2**26) * jax.local_device_count()


def chunk_length(n: int, cost: int) -> int:
    """Tasks per chunk, for `n` tasks that each take `cost` numbers: a power of four."""
    most = max(min(2 * n, budget() // max(cost, 1)), 1)
    length, devices = 4 ** (most.bit_length() - 1 >> 1), jax.local_device_count()
    return -(-length // devices) * devices if n > 1 else length


def blocks(members: np.ndarray, length: int) -> np.ndarray:
    """`members` in rows of `length`, filled up with -1."""
    return np.append(members, np.full(-len(members) % length, -1)).reshape(-1, length)


def _buckets(
    sizes: np.ndarray, free_padding: int, per_row: int
) -> Iterator[tuple[np.ndarray, int]]:
    exponents = np.ceil(np.log2(np.maximum(sizes, NARROWEST))).astype(int)
    counts = np.bincount(exponents)
    present = list(np.flatnonzero(counts))
    while present:
        top = low = present.pop()
        while present and counts[present[-1]] * 2**top <= free_padding:
            low = present.pop()
        members = np.flatnonzero((exponents >= low) & (exponents <= top))
        width = int(2**top)
        if len(members) * width * max(per_row // _COSTLY_ROW, 1) > FREE_PADDING:
            width = max(-(-int(sizes[members].max()) * 8 // width), 1) * width // 8
        yield members, width


def chunks(
    tasks: Ragged, per_row: int = 1, per_task: int = 0, free_padding: int = FREE_PADDING
) -> Iterator[Chunk]:
    """Every task once. The costs say how many numbers the work on a row and a task takes."""
    series, per_row = tasks.series, max(per_row, tasks.rows.row_size)
    sizes = np.maximum(tasks.sizes, series.narrowest if series else 0)
    for members, width in _buckets(sizes, free_padding, per_row):
        matrices = max(width // 8, 1) if series and (series.autoregressive or series.joint) else 1
        length = chunk_length(len(members), width * per_row * matrices + per_task)
        for index in blocks(members, length):
            rows = tasks.padded(np.where(index < 0, index[0], index), width)
            yield Chunk(index, rows.masked(index[:, None] >= 0))


def map_tasks(fn: Callable[[Chunk], PyTree], parts: Iterable[Chunk], n: int) -> PyTree:
    """Run `fn` on each chunk and collect its task-led results on the host, in task order."""
    collected = None
    for index, result in in_parallel(lambda chunk: (chunk.places, fn(shard(chunk))), parts):
        if collected is None:
            collected = jax.tree.map(lambda x: np.empty((n, *x.shape[1:]), x.dtype), result)
        real = np.count_nonzero(index >= 0)
        for whole, part in zip(jax.tree.leaves(collected), jax.tree.leaves(result)):
            whole[index[:real]] = part[:real]
    return collected


def preload(parts: Iterable[Chunk], axis: int = 0) -> list[Chunk]:
    """Chunks for repeated passes: on the devices while they fit, else streamed from the host."""
    kept, used = [], 0
    for part in parts:
        used += sum(leaf.nbytes for leaf in jax.tree.leaves(part.rows))
        fits = used <= _PRELOADED_BYTES * jax.local_device_count()
        kept.append(Chunk(part.places, jax.device_put(shard(part.rows, axis))) if fits else part)
    return kept


def sum_chunks(fn: Callable[[PyTree], PyTree], parts: Iterable[Chunk]) -> PyTree:
    """The sum of `fn(chunk.rows)` over all chunks of all processes, on the host in float64."""
    summed = None
    for result in in_parallel(fn, (chunk.rows for chunk in parts)):
        result = jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), result)
        summed = result if summed is None else jax.tree.map(np.add, summed, result)
    return total(summed)
