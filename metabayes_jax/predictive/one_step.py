"""Each queried row of a time series, predicted from all rows before it.

The task's posterior is that of the rows given. Its atoms are weighted by the likelihood of the
queried rows so far, which serves while those are few beside the rows given.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array

from ..data.tasks import Rows
from ..kernels.axes import AnyArray, impossible_if_undefined, take
from ..kernels.conditioning import conditional_root
from ..methods.predictor import Predictor
from ..model import filtering
from ..model.filtering import Filtered
from ..model.series import map_points
from ..model.sites import Values
from ..model.step import Given, Step
from .mixture import Mixture, average_density
from .tiles import Tile

Describe = Callable[[Mixture, AnyArray | None], dict[str, Any]]  # with any thresholds


def one_step_ahead(
    predictor: Predictor, tile: Tile, target: str, key: Array, describe: Describe
) -> dict[str, Any]:
    """The columns of `describe`, and `log_prob`. The tile's rows show their targets."""
    program, params, rows, atoms = (
        predictor.program,
        predictor.params,
        tile.rows,
        predictor.atoms(key),
    )
    shape, scored = rows.columns[target].shape, tile.targets.seen[target]

    def by_row(values: Values) -> Array:
        terms = impossible_if_undefined(program.log_likelihood(params | values, rows))
        return jnp.where(tile.targets.real, terms, 0.0)

    earlier = jnp.pad(map_points(program, rows, by_row, atoms.values), [(0, 0), (1, 0)])[:, :-1]
    log_weights = jax.nn.log_softmax(atoms.log_weights[:, None] + earlier.cumsum(axis=1), axis=0)
    if not program.analysis.row_latents:
        fns = predictor.distributions(atoms.values, rows.columns, target)
        mixture = Mixture(
            log_weights.reshape(log_weights.shape + (1,) * len(shape[1:])), fns, shape
        )
        densities = mixture.log_densities(rows.columns[target], scored)
        return describe(mixture, tile.extra) | {
            "log_prob": average_density(log_weights, densities)[0]
        }

    def components(values: Values, key: Array) -> tuple[Array, Array, dist.Distribution]:
        step = Step.of(program.model, values := params | values, rows)
        before = filtering.filtered(step, values, rows, len(scored))[1]
        each = filtering.one_by_one(rows.only(target))
        densities = jax.vmap(partial(filtering.advance, step, values))(before, each)[0]
        return densities, *jax.vmap(partial(_drawn, step, values, target, key))(before, each)

    def described(
        log_weights: Array, fns: dist.Distribution, above: AnyArray | None
    ) -> dict[str, Any]:
        mixture = Mixture(jax.nn.log_softmax(log_weights), fns, (1, *shape[1:]))
        return take(describe(mixture, take(above, None)), 0)

    keys = jax.random.split(key, len(log_weights))
    densities, log_ratios, fns = map_points(program, rows, components, atoms.values, keys)
    found = jax.vmap(described, (1, 1, 0))(log_weights + log_ratios, fns, tile.extra)
    return found | {"log_prob": average_density(log_weights, densities)[0]}


def _drawn(
    step: Step, values: Values, target: str, key: Array, before: Filtered, row: Rows
) -> tuple[Array, dist.Distribution]:
    """The target's distribution at one draw of the state and the row's latents, after the draw's
    log-weight.
    """
    keys = jax.random.split(key, 4)
    carry, mean, covariance = take(before[1:4], jax.random.categorical(keys[0], before.log_weights))
    root = conditional_root(covariance, jnp.eye(len(mean)))[0]
    carry = step.with_state(carry, mean + root @ jax.random.normal(keys[1], mean.shape))
    noise = jax.random.normal(keys[2], step.like.noise.shape)

    def at(level: Array) -> Given:
        return Given(values, row, noise, step.levels_at(level), carry, before.first)

    log_priors = jax.vmap(lambda level: step(at(level)).log_prior)(jnp.arange(step.joint_levels))
    given = at(jax.random.categorical(keys[3], log_priors))
    return jax.nn.logsumexp(log_priors), step.distribution(given, target)
