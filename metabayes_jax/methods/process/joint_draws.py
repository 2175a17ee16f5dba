"""Joint draws of a task's rows from a mixture, in which each member makes only its own draws."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from ...data.tasks import Rows
from ...kernels.axes import merge_axes, take
from ...model.terms import Terms
from . import shocks
from .components import Shocks
from .components.base import Components
from .posterior import SharedNormals, TaskPosterior
from .process import Process


class Sampled(NamedTuple):
    """What it takes to draw under one member. `mean` and `widening` are as for `sample`."""

    components: Components
    posterior: TaskPosterior
    mean: Float[Array, "row node"]
    widening: Float[Array, "row node"]


def joint_draws(
    terms: Terms,
    rows: Rows,
    members: Sampled,
    chosen: Int[Array, " draw"],
    key: Array,
    common: Array,
) -> tuple[Float[Array, "row draw"], Float[Array, "row draw"]]:
    """The linear predictor and the noise's variance, each draw under its `chosen` member."""
    of_block, draws, places = _blocks(chosen, len(members.mean))
    shared = SharedNormals.of(common, take(members.posterior, 0), len(chosen))

    def block(given: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        member, own, key = given
        components, found, mean, widening = take(members, member)
        normals = take(shared, (slice(None), own))
        drawn = found.sample(key, normals, mean, widening, terms.noise is None)
        if (process := Process(terms, components)).find(Shocks):
            drawn = shocks.in_draws(process, rows, found, drawn, jax.random.fold_in(key, 6))
        return drawn[0].T, drawn[1].T

    keys = jax.random.split(jax.random.fold_in(key, 7), len(draws))
    predictor, noise = take(merge_axes(jax.lax.map(block, (of_block, draws, keys))), places)
    return predictor.T, noise.T


def _blocks(chosen: Int[Array, " draw"], members: int) -> tuple[Array, Array, Array]:
    """Draws in blocks of one length and one member, with room for any numbers of each.

    Returns each block's member and its draws, and each draw's place among all blocks' draws.
    """
    n = len(chosen)
    length = -(-n // members)
    counts, order = jnp.bincount(chosen, length=members), jnp.argsort(chosen)
    ends = jnp.cumsum(needed := -(-counts // length))
    gaps = (ends - needed) * length - (jnp.cumsum(counts) - counts)
    places = jnp.zeros(n, int).at[order].set(jnp.arange(n) + gaps[chosen[order]])
    blocks = jnp.arange(2 * members - 1)
    draws = jnp.zeros(len(blocks) * length, int).at[places].set(jnp.arange(n))
    of_block = jnp.searchsorted(ends, blocks, "right").clip(max=members - 1)
    return of_block, draws.reshape(-1, length), places
