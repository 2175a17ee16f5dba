"""Joint draws of the expected value at a query's rows, which decisions are made from."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..data.tasks import Rows
from ..errors import DataError, ModelError, warn
from ..methods.base import Method
from ..methods.results import State
from ..model.program import Program
from ..runtime.compilation import jit
from . import targets
from .batches import common_key
from .learned import Learned
from .query import Query
from .rows import naming_site
from .tiles import Tile, Work, draw_batches, map_rows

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
    learned: Learned, query: Query, rows: Rows, chosen: np.ndarray, argument: str, n: int, seed: int
) -> Iterator[Expected]:
    """At the `chosen` rows. A draw at which the model fails is replaced by the row's median."""
    if not len(chosen):
        raise DataError("No row can be predicted: every row has a missing feature.")
    failures = np.zeros(len(chosen))
    for batch in draw_batches(learned, query, n, seed):
        size, own = batch.size, batch.seed
        compiled = partial(learned.bind(_draw), argument, size, own)
        draws, noise = map_rows(compiled, learned, query, rows, Work(argument, own, 2 * size, size))
        if draws.ndim > 2:
            raise ModelError(f"{argument!r} has several numbers in a row, so rows have no order.")
        draws = draws[chosen, : batch.used]
        if (failed := ~np.isfinite(draws)).any():
            failures += failed.sum(axis=1)
            medians = np.ma.median(np.ma.array(draws, mask=failed), axis=1, keepdims=True)
            draws = np.where(failed, medians.filled(0), draws)
        yield Expected(batch.place, draws, noise[chosen])
    if failures.any():
        where = query.table.where(chosen[failures.argmax()])
        if failures.max() > n / 2:
            raise ModelError(f"The target has no finite expected value in {where}.")
        warn(f"Some draws are undefined (NaN), most in {where}: the model fails at their latents.")


@jit(0, 1, 3, 4)
def _draw(
    method: Method, program: Program, state: State, name: str, n: int, seed: int, tiles: Tile
) -> tuple[Array, Array]:
    def one(tile: Tile) -> tuple[Array, Array]:
        predictor = method.predictor(program, state, tile.belief)
        keys = jax.random.fold_in(jax.random.key(seed), tile.task), common_key(seed)
        mean, variance = targets.joint_expected(predictor, tile.rows, name, *keys, n)
        # The geometric mean, which a prior's long tails do not dominate.
        return jnp.moveaxis(mean, 0, 1), jnp.exp(jnp.nanmean(jnp.log(variance + 1e-30), axis=0))

    with naming_site(program, name):
        return jax.vmap(one)(tiles)
