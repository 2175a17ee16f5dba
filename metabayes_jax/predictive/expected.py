"""Joint draws of the expected value at a query's rows, which decisions are made from."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..data.tasks import Rows
from ..errors import DataError, ModelError
from ..inference.results import Belief
from ..methods.base import Method, State, shared_key
from ..model.program import Program
from ..runtime.compilation import jit
from . import components
from .learned import Learned
from .query import Query
from .rows import map_rows, naming_site

MAX_ROWS = 250_000
_NUMBERS = 2**25  # the draws are made fewer to stay under this, down to `_FEWEST`
_FEWEST = 512


class Expected(NamedTuple):
    """In the user's units. `noise` is the typical variance of an observation about its value."""

    draws: np.ndarray  # (row, draw)
    noise: np.ndarray


def require_decidable(rows: int) -> None:
    if rows > MAX_ROWS:
        raise DataError(f"That is {rows:,} rows; the limit is {MAX_ROWS:,}. Take them in parts.")


def draw_expected(
    learned: Learned, query: Query, rows: Rows, argument: str, most: int, seed: int
) -> Expected:
    n = most
    while n > _FEWEST and n * len(query.table) > _NUMBERS:
        n //= 4
    compiled = partial(learned.bind(_draw), argument, n, seed)
    draws, noise = map_rows(compiled, learned, query, rows, argument, seed, n, 2 * n)
    if draws.ndim > 2:
        raise ModelError(f"{argument!r} has several numbers in a row, so rows have no order.")
    shift, scale = learned.schema.units()
    return Expected(draws * scale + shift, noise * scale**2)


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
