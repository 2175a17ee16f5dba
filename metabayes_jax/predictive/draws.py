"""Draws of new observations: joint within a task, or each row by itself."""

from collections.abc import Hashable, Iterator
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..data.table import by_row
from ..data.tasks import Rows
from ..distributions import draw, each, host_draws, host_parameters
from ..errors import count, warn
from ..kernels.axes import take
from ..model.reading import query_defaults, read_rows
from ..runtime.compilation import jit
from . import targets
from .batches import collect, common_key, require_drawable
from .learned import Fit, Learned
from .query import Query, query_rows
from .tiles import Tile, Work, draw_batches, map_rows, naming_site

ROW_DRAWS = 400


def sample_predictive(
    learned: Learned, query: Query, n: int, target: Hashable, seed: int
) -> np.ndarray:
    """Draws led by (draw, row). The rows of a task share each draw of its latents."""
    require_drawable(n * len(query.table))
    argument = learned.target_argument(target)
    rows, complete = query_rows(learned, query)

    def parts() -> Iterator[tuple[slice, np.ndarray]]:
        for place, found in joint_draws(learned, query, rows, complete, argument, n, seed):
            require_drawable(n * found[:, 0].size)
            found = found if complete.all() else np.where(complete, found.T, np.nan).T
            yield place, np.moveaxis(found, 1, 0)

    return collect(parts(), n)


def joint_draws(
    learned: Learned, query: Query, rows: Rows, complete: np.ndarray, target: str, n: int, seed: int
) -> Iterator[tuple[slice, np.ndarray]]:
    """Each batch's place among the `n`, and its draws, led by (row, draw), in the user's units."""
    undefined = np.zeros(len(complete), bool)
    for batch in draw_batches(learned, query, n, seed):
        compiled = partial(_sample, learned.on_device, target, batch.size, batch.seed)
        work = Work(target, batch.seed, batch.size, batch.size)
        found = map_rows(compiled, learned, query, rows, work)
        found = learned.schema.units.decode(found[:, : batch.used])
        undefined |= complete & by_row(np.isnan(found))
        yield batch.place, found
    _warn_if_undefined(query, undefined)


def _warn_if_undefined(query: Query, undefined: np.ndarray) -> None:
    if undefined.any():
        warn(
            f"Some draws are undefined (NaN) for {count(undefined.sum(), 'row')}, first "
            f"{query.table.where(np.argmax(undefined))}: the model fails at their latents."
        )


def draw_rows(
    learned: Learned, query: Query, argument: str, seed: int, random: np.random.Generator
) -> np.ndarray:
    """Draws of the target led by (draw, row), in the user's units, each row by itself.

    Joint draws would serve too, but JAX's random numbers are slow to compile, and an evaluation
    compiles once for each method. So the draws are made on the host wherever the family allows.
    """
    if learned.program.series or learned.program.model.row_latents:
        draws = sample_predictive(learned, query, ROW_DRAWS, argument, seed)
    else:
        draws = _draws_by_row(learned, query, argument, seed, random)
    undefined = np.isnan(draws)  # of which both have warned
    return np.where(undefined, np.nanmedian(draws, axis=0), draws) if undefined.any() else draws


def _draws_by_row(
    learned: Learned, query: Query, argument: str, seed: int, random: np.random.Generator
) -> np.ndarray:
    schema = replace(learned.schema, held=query.given)
    rows, complete = read_rows(schema, learned.program, query.table, query_defaults(schema, True))
    uniform = random.random((len(query.table), ROW_DRAWS))
    compiled = partial(_draws, learned.on_device, argument, seed)
    found = map_rows(compiled, learned, query, rows, Work(argument, seed, 8 * ROW_DRAWS), uniform)
    draws = host_draws(found, random) if isinstance(found, dict) else found
    _warn_if_undefined(query, complete & by_row(np.isnan(draws)))
    return schema.units.decode(np.moveaxis(draws, 1, 0).astype(float))


@jit(1)
def _draws(fit: Fit, target: str, seed: int, tiles: Tile) -> Array | dict[str, list[Array]]:
    """Or their `host_parameters`. A tile's `extra` picks the components of the mixture."""
    key = jax.random.key(seed)

    def one(tile: Tile) -> Array | dict[str, list[Array]]:
        columns, uniform = tile.rows.columns, jnp.asarray(tile.extra)[0]
        log_weights, fns = fit.predictor(tile.belief).predictive(columns, target, key)
        mass, shape = jnp.cumsum(jnp.exp(log_weights)), columns[target].shape
        fns = take(fns, jnp.searchsorted(mass, uniform * mass[-1]))
        if parameters := each(partial(host_parameters, shape=shape), fns, out_axes=1):
            return parameters
        keys = jax.random.split(jax.random.fold_in(key, tile.position), ROW_DRAWS)
        return each(partial(draw, shape=shape), fns, keys, out_axes=1)

    return jax.vmap(one)(tiles)


@jit(1, 2)
def _sample(fit: Fit, target: str, n: int, seed: int, tiles: Tile) -> Array:
    by_task, by_tile = jax.random.split(jax.random.key(seed))

    def one(tile: Tile) -> Array:
        keys = jax.random.fold_in(by_task, tile.task), common_key(seed)
        predictor = fit.predictor(tile.belief)
        fns = targets.joint_predictive(predictor, tile.rows, target, *keys, n, tile.position)
        if isinstance(fns, jax.Array):
            return jnp.moveaxis(fns, 0, 1)
        own = jax.random.split(jax.random.fold_in(by_tile, tile.position), n)
        return each(partial(draw, shape=tile.rows.columns[target].shape), fns, own, out_axes=1)

    with naming_site(fit.program, target):
        return jax.vmap(one)(tiles)
