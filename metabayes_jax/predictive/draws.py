"""Draws of new observations: joint within a task, or each row by itself."""

from collections.abc import Hashable
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from ..data.table import by_row
from ..distributions import draw, each
from ..errors import count, warn
from ..kernels.axes import take
from ..methods.base import Method
from ..methods.results import State
from ..model.program import Program
from ..model.reading import query_defaults, read_rows
from ..runtime.compilation import jit
from . import targets
from .learned import Learned
from .query import Query
from .rows import (
    naming_site,
    query_rows,
    require_drawable,
    target_argument,
)
from .tiles import Tile, Work, draw_batches, map_rows

ROW_DRAWS = 400


def sample_predictive(
    learned: Learned, query: Query, n: int, target: Hashable, seed: int
) -> np.ndarray:
    """Draws led by (draw, row). The rows of a task share each draw of its latents."""
    require_drawable(n * len(query.table))
    argument = target_argument(learned, target)
    rows, complete = query_rows(learned, query)
    draws, undefined = None, np.zeros(len(complete), bool)
    for batch in draw_batches(learned, query, n, seed):
        size, own = batch.size, batch.seed
        compiled = partial(learned.bind(_sample), argument, size, own)
        found = map_rows(compiled, learned, query, rows, Work(argument, own, size, size))
        found = learned.schema.units.decode(found[:, : batch.used])
        undefined |= complete & by_row(np.isnan(found))
        found = found if complete.all() else np.where(complete, found.T, np.nan).T
        if draws is None:
            require_drawable(n * found[:, 0].size)
            draws = np.empty((n, *found[:, 0].shape), found.dtype)
        draws[batch.place] = np.moveaxis(found, 1, 0)
    if undefined.any():
        warn(
            f"Some draws are undefined (NaN) for {count(undefined.sum(), 'row')}, first "
            f"{query.table.where(np.argmax(undefined))}: the model fails at their latents."
        )
    assert draws is not None
    return draws


def draw_rows(
    learned: Learned, query: Query, argument: str, seed: int, random: np.random.Generator
) -> np.ndarray:
    """Draws of the target led by (draw, row), in the user's units, each row by itself.

    Joint draws would serve too, but JAX's random numbers are slow to compile, and an evaluation
    compiles once for each method. So the noise comes from the host wherever the family allows.
    """
    if learned.program.series:
        draws = sample_predictive(learned, query, ROW_DRAWS, argument, seed)
        return np.where(np.isnan(draws), np.nanmedian(draws, axis=0), draws)  # after a warning
    schema = replace(learned.schema, held=query.given)
    rows, _ = read_rows(schema, learned.program, query.table, query_defaults(schema, True))
    noise = random.standard_normal((len(query.table), 2, ROW_DRAWS))
    compiled, work = (
        partial(learned.bind(_draws), argument, seed),
        Work(argument, seed, 8 * ROW_DRAWS),
    )
    draws = map_rows(compiled, learned, query, rows, work, noise)
    return schema.units.decode(np.moveaxis(draws, 1, 0).astype(float))


@jit(0, 1, 3)
def _draws(
    method: Method, program: Program, state: State, target: str, seed: int, tiles: Tile
) -> Array:
    key = jax.random.key(seed)

    def one(tile: Tile) -> Array:
        columns, noise = tile.rows.columns, jnp.asarray(tile.extra)
        predictor, shape = method.predictor(program, state, tile.belief), columns[target].shape
        log_weights, fns = predictor.predictive(columns, target, key)
        mass = jnp.cumsum(jnp.exp(log_weights))
        chosen = jnp.searchsorted(mass, jax.scipy.special.ndtr(noise[0, 0]) * mass[-1])
        fns = take(fns, chosen)
        if type(fns) is dist.Normal and len(shape) == 1:
            return jax.vmap(lambda fn, z: fn.loc + fn.scale * z, (0, 1), 1)(fns, noise[:, 1])
        keys = jax.random.split(jax.random.fold_in(key, tile.position), ROW_DRAWS)
        return each(partial(draw, shape=shape), fns, keys, out_axes=1)

    return jax.vmap(one)(tiles)


@jit(0, 1, 3, 4)
def _sample(
    method: Method, program: Program, state: State, target: str, n: int, seed: int, tiles: Tile
) -> Array:
    by_task, by_tile = jax.random.split(jax.random.key(seed))

    def one(tile: Tile) -> Array:
        predictor = method.predictor(program, state, tile.belief)
        key = jax.random.fold_in(by_task, tile.task)
        fns = targets.joint_predictive(predictor, tile.rows, target, key, n)
        if isinstance(fns, jax.Array):
            return jnp.moveaxis(fns, 0, 1)
        keys = jax.random.split(jax.random.fold_in(by_tile, tile.position), n)
        return each(partial(draw, shape=tile.rows.columns[target].shape), fns, keys, out_axes=1)

    with naming_site(program, target):
        return jax.vmap(one)(tiles)
