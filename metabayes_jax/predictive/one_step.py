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
from jaxtyping import Float

from ..data.tasks import Rows
from ..kernels.axes import AnyArray, evenly_chosen, impossible_if_undefined, take
from ..kernels.conditioning import conditional_root
from ..methods.predictor import Predictor
from ..methods.results import Atoms
from ..model import filtering
from ..model.filtering import Filtered
from ..model.series import map_points
from ..model.sites import Values
from ..model.step import Given, Step
from .mixture import Mixture, average_density
from .tiles import Tile

Describe = Callable[[Mixture, AnyArray | None], dict[str, Any]]  # with any thresholds
DEGENERATE = "degenerate weights"  # flags a row for which the task must be adapted again
_LEAST_SHARE = 0.1  # of the effective number of atoms
_DRAWS = 2048


def one_step_ahead(
    predictor: Predictor, tile: Tile, target: str, key: Array, describe: Describe
) -> dict[str, Any]:
    """The columns of `describe`, `log_prob` and `DEGENERATE`. The tile shows its targets."""
    program, params, rows, atoms = (
        predictor.program,
        predictor.params,
        tile.rows,
        predictor.atoms(key),
    )
    shape = rows.columns[target].shape

    def by_row(values: Values) -> Array:
        terms = impossible_if_undefined(program.log_likelihood(params | values, rows))
        return jnp.where(tile.targets.real, terms, 0.0)

    earlier = jnp.pad(map_points(program, rows, by_row, atoms.values), [(0, 0), (1, 0)])[:, :-1]
    log_weights = jax.nn.log_softmax(atoms.log_weights[:, None] + earlier.cumsum(axis=1), axis=0)
    sizes = 1 / jnp.exp(2 * log_weights).sum(axis=0)
    if program.analysis.row_latents:
        found, densities = _by_filter(predictor, atoms, log_weights, tile, target, key, describe)
    else:
        fns = predictor.distributions(atoms.values, rows.columns, target)
        mixture = Mixture(
            log_weights.reshape(log_weights.shape + (1,) * len(shape[1:])), fns, shape
        )
        found = describe(mixture, tile.extra)
        densities = mixture.log_densities(rows.columns[target], tile.targets.seen[target])
    log_prob = average_density(log_weights, densities)[0]
    return found | {"log_prob": log_prob, DEGENERATE: sizes < _LEAST_SHARE * sizes[0]}


def _by_filter(
    predictor: Predictor,
    atoms: Atoms,
    log_weights: Float[Array, "atom row"],
    tile: Tile,
    target: str,
    key: Array,
    describe: Describe,
) -> tuple[dict[str, Any], Float[Array, "atom row"]]:
    """The columns of `describe`, from draws of each row's latents; and the log-densities."""
    program, params, rows = predictor.program, predictor.params, tile.rows
    step = Step.of(program.model, params | take(atoms.values, 0), rows)
    each, shape = filtering.one_by_one(rows.only(target)), rows.columns[target].shape

    def filtered(values: Values) -> tuple[Array, Filtered]:
        before = filtering.filtered(step, params | values, rows, shape[0])[1]
        return jax.vmap(partial(filtering.advance, step, params | values))(before, each)[0], before

    def drawn(values: Values, before: Filtered, key: Array) -> tuple[Array, dist.Distribution]:
        return jax.vmap(partial(_drawn, step, params | values, target, key))(before, each)

    def described(
        log_weights: Array, fns: dist.Distribution, above: AnyArray | None
    ) -> dict[str, Any]:
        mixture = Mixture(jax.nn.log_softmax(log_weights), fns, (1, *shape[1:]))
        return take(describe(mixture, take(above, None)), 0)

    densities, before = map_points(program, rows, filtered, atoms.values)
    chosen = evenly_chosen(atoms.log_weights, _DRAWS)
    given = take(jax.tree.map(jnp.asarray, (atoms.values, before)), chosen)
    log_ratios, fns = map_points(program, rows, drawn, *given, jax.random.split(key, _DRAWS))
    log_ratios += (log_weights - log_weights[:, :1])[chosen]
    return jax.vmap(described, (1, 1, 0))(log_ratios, fns, tile.extra), densities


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
