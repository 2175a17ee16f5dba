"""Joint draws of the expected value at a query's rows, which decisions are made from."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..data.tasks import Rows
from ..errors import DataError, ModelError, warn
from ..methods.base import Method, State, shared_key
from ..methods.results import Belief
from ..model.program import Program
from ..runtime.compilation import jit
from . import components
from .learned import Learned
from .query import Query
from .rows import draw_batches, map_rows, naming_site

MAX_ROWS = 250_000
_NUMBERS = 2**25  # to save time, the draws are made fewer to stay under this, down to `_FEWEST`
_FEWEST = 512


class Expected(NamedTuple):
    """A batch of the draws, in the model's units."""

    place: slice
    draws: np.ndarray  # (row, draw)
    noise: np.ndarray  # the typical variance of an observation about its value


def require_decidable(rows: int) -> None:
    if rows > MAX_ROWS:
        raise DataError(f"That is {rows:,} rows; the limit is {MAX_ROWS:,}. Take them in parts.")


def draw_count(query: Query, most: int) -> int:
    while most > _FEWEST and most * len(query.table) > _NUMBERS:
        most //= 4
    return most


def draw_expected(
    learned: Learned, query: Query, rows: Rows, kept: np.ndarray, argument: str, n: int, seed: int
) -> Iterator[Expected]:
    """At the `kept` rows. A draw at which the model fails is replaced by the row's median."""
    if not len(kept):
        raise DataError("No row can be predicted: every row has a missing feature.")
    failures = np.zeros(len(kept))
    for batch in draw_batches(learned, query, n, seed):
        size, own = batch.size, batch.seed
        compiled = partial(learned.bind(_draw), argument, size, own)
        draws, noise = map_rows(compiled, learned, query, rows, argument, own, size, 2 * size)
        if draws.ndim > 2:
            raise ModelError(f"{argument!r} has several numbers in a row, so rows have no order.")
        draws = draws[kept, : batch.used]
        if (failed := ~np.isfinite(draws)).any():
            failures += failed.sum(axis=1)
            medians = np.ma.median(np.ma.array(draws, mask=failed), axis=1, keepdims=True)
            draws = np.where(failed, medians.filled(0), draws)
        yield Expected(batch.place, draws, noise[kept])
    if failures.any():
        where = query.table.where(kept[failures.argmax()])
        if failures.max() > n / 2:
            raise ModelError(f"The target has no finite expected value in {where}.")
        warn(f"Some draws are undefined (NaN), most in {where}: the model fails at their latents.")


@jit(0, 1, 3, 4)
def _draw(
    method: Method, program: Program, state: State, name: str, n: int, seed: int, *tiles: Any
) -> tuple[Array, Array]:
    def one(belief: Belief, rows: Rows, task: Array, _: Array) -> tuple[Array, Array]:
        keys = jax.random.fold_in(jax.random.key(seed), task), shared_key(seed)
        mean, variance = components.joint_expected(
            method, program, state, belief, rows, name, *keys, n
        )
        # The geometric mean, which a prior's long tails do not dominate.
        return jnp.moveaxis(mean, 0, 1), jnp.exp(jnp.nanmean(jnp.log(variance + 1e-30), axis=0))

    with naming_site(program, name):
        return jax.vmap(one)(*tiles)
