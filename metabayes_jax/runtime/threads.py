"""Running compiled code on many chunks. On a CPU each core takes chunks of its own.

That is faster than XLA's splitting of each operation, since a chunk fits in one core's cache.
"""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from itertools import chain, islice, starmap
from typing import TypeVar

import jax
import numpy as np
from jaxtyping import PyTree

Item = TypeVar("Item")
_MOST_THREADS = 8  # more would wait for the interpreter's lock


def cores() -> int:
    """How many this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def on_one_cpu() -> bool:
    return jax.default_backend() == "cpu" and jax.local_device_count() == 1


def in_parallel(fn: Callable[..., PyTree], *arguments: Iterable[PyTree]) -> Iterator[PyTree]:
    """As `map`, giving host arrays. Whatever `fn` traces must be `Jitted`."""
    items: Iterator[tuple[PyTree, ...]] = zip(*arguments)
    first = list(islice(items, 2))
    threads, items = min(cores(), _MOST_THREADS) if on_one_cpu() else 1, chain(first, items)
    if threads == 1 or len(first) < 2:
        yield from map(_on_host, _ahead(starmap(fn, items), 1))
        return
    # JAX keeps these settings for each thread.
    double, products = jax.enable_x64.value, jax.default_matmul_precision.value

    def work(item: tuple[PyTree, ...]) -> PyTree:
        with jax.enable_x64(double), jax.default_matmul_precision(products):
            return _on_host(fn(*item))

    with ThreadPoolExecutor(threads) as pool:
        started = (pool.submit(copy_context().run, work, item) for item in items)
        for future in _ahead(started, 2 * threads):
            yield future.result()


def _on_host(tree: PyTree) -> PyTree:
    return jax.tree.map(np.asarray, tree)


def _ahead(items: Iterable[Item], n: int) -> Iterator[Item]:
    """Yield each item after `n` more have been started, so that the work on them overlaps."""
    waiting: deque[Item] = deque()
    for item in items:
        waiting.append(item)
        if len(waiting) > n:
            yield waiting.popleft()
    yield from waiting
