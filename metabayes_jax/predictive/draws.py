"""Draws from the mixture that `predict` summarises, each row by itself.

Joint draws would serve too, but JAX's random numbers are slow to compile, and an evaluation
compiles once for each method. So the noise comes from the host wherever the family allows.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from ..data.tasks import Rows
from ..distributions import draw, each
from ..inference.results import Belief
from ..kernels.axes import take
from ..methods.base import Method, State
from ..model.program import Program
from .learned import Learned
from .prediction import map_tiles, sample_predictive
from .query import Query, conditioned

ROW_DRAWS = 400
_NOISE = "noise of the draws"  # passed among the columns, under a name no argument can have


def draw_rows(
    learned: Learned, query: Query, argument: str, seed: int, random: np.random.Generator
) -> np.ndarray:
    """Draws of the target led by (draw, row), in the user's units."""
    if learned.program.series:
        draws = sample_predictive(learned, query, ROW_DRAWS, argument, seed)
        return np.where(np.isnan(draws), np.nanmedian(draws, axis=0), draws)  # after a warning
    rows, _ = learned.schema.knowing(query.given).rows(learned.program, query.table)
    rows = conditioned(learned, query, rows, seed)
    noise = {_NOISE: random.standard_normal((len(query.table), 2, ROW_DRAWS))}
    compiled, cost = partial(learned.bind(_draws), argument, seed), learned.row_cost + 8 * ROW_DRAWS
    draws = map_tiles(compiled, query, Rows(rows.columns | noise, rows.seen), cost)
    shift, scale = learned.schema.units()
    return np.moveaxis(draws, 1, 0).astype(float) * scale + shift


@partial(jax.jit, static_argnums=(0, 1, 3))
def _draws(
    method: Method, program: Program, state: State, target: str, seed: int, *tiles: Any
) -> Array:
    key = jax.random.key(seed)

    def one(belief: Belief, rows: Rows, _: Array, tile: Array) -> Array:
        columns = dict(rows.columns)
        noise, shape = columns.pop(_NOISE), columns[target].shape
        log_weights, fns = method.predictive(program, state, belief, columns, target, key)
        mass = jnp.cumsum(jnp.exp(log_weights))
        chosen = jnp.searchsorted(mass, jax.scipy.special.ndtr(noise[0, 0]) * mass[-1])
        fns = take(fns, chosen)
        if type(fns) is dist.Normal and len(shape) == 1:
            return jax.vmap(lambda fn, z: fn.loc + fn.scale * z, (0, 1), 1)(fns, noise[:, 1])
        keys = jax.random.split(jax.random.fold_in(key, tile), ROW_DRAWS)
        return each(partial(draw, shape=shape), fns, keys, out_axes=1)

    return jax.vmap(one)(*tiles)
