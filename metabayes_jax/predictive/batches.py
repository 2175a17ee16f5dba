"""Many draws as several batches, since the work on a draw takes far more memory than its result."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from ..errors import ModelError
from ..kernels.axes import Tree

_MOST_DRAWN = 2**30  # numbers in one array of draws
_MOST = 2**13  # draws in a batch


class Batch(NamedTuple):
    """`size` draws are made with `seed`. The first of them fill `place` among all the draws."""

    size: int
    seed: int
    place: slice

    @property
    def used(self) -> int:
        return self.place.stop - self.place.start


def require_drawable(numbers: int) -> None:
    if numbers > _MOST_DRAWN:
        raise ModelError(
            f"That is {numbers:,} drawn numbers; the limit is {_MOST_DRAWN:,}. Ask for fewer draws."
        )


def common_key(seed: int) -> Array:
    """For the draws that all tasks have in common. No task's position gives it."""
    return jax.random.fold_in(jax.random.key(seed), 2**31 - 2)


def batches(n: int, most: int, seed: int) -> Iterator[Batch]:
    """Of one size, up to `most`, so that they share compiled code."""
    size = min(n, _MOST, 1 << max(int(most).bit_length() - 1, 0))
    for i, start in enumerate(range(0, n, size)):
        own = int(np.random.default_rng((seed, i)).integers(2**31)) if i else seed
        yield Batch(size, own, slice(start, min(start + size, n)))


def collect(parts: Iterable[tuple[np.ndarray | slice, Tree]], length: int) -> Tree:
    """Arrays of this length, filled with each part at its places on their first axis."""
    whole = None
    for place, part in parts:
        if whole is None:
            whole = jax.tree.map(lambda x: np.empty((length, *x.shape[1:]), x.dtype), part)
        for leaf, values in zip(jax.tree.leaves(whole), jax.tree.leaves(part), strict=True):
            leaf[place] = values
    assert whole is not None
    return whole
