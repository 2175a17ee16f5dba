"""Draws of the latents of each row, given the rows seen: forward filtering, backward sampling."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jaxtyping import Bool, Float, Int
from numpyro.primitives import Message

from ..data.tasks import Rows
from ..distributions import corrected, draw, plain
from ..kernels import newton
from ..kernels.axes import take
from ..kernels.conditioning import conditional_root, whiten
from . import filtering
from .one_row import split_noise
from .program import Program
from .row_latents import from_noise, is_normal
from .series import simulated
from .sites import Columns, Trace, Values
from .step import Given, Step

_CORRECTIONS, _RIDGE = 3, 1e-6


class Path(NamedTuple):
    """The rows that are not `known` are to be drawn from the model."""

    known: Bool[Array, " row"]
    level: Int[Array, " row"]
    state: Float[Array, "row size"]
    noise: Float[Array, "row noise"]


def draws(program: Program, values: Values, rows: Rows, keys: Array) -> tuple[Values, Columns]:
    """For each key, the latents of all rows; and the lagged targets, drawn where unknown."""
    step = Step.of(program.model, values, rows)
    last, index = filtering.last_seen(rows), jnp.arange(len(rows.real))
    log_weights, mean, covariance = filtering.filtered(step, values, rows, last, smoothing=True)[2]
    root_of = partial(conditional_root, directions=jnp.eye(mean.shape[-1]))
    root = jax.vmap(jax.vmap(jax.vmap(root_of)))(covariance)[0]
    known = index <= last if step.like.carry else rows.real

    def one(key: Array) -> tuple[Values, Columns]:
        backward, forward = jax.random.split(key)
        by_row = index < last, log_weights, mean, root, jax.random.split(backward, len(index))
        path = Path(known, *_backwards(step, *by_row))
        path = path if step.is_affine else _followed(step, values, rows, path)
        return _completed(program, step, values, rows, path, forward)

    return jax.vmap(one)(keys)


def prior_draws(
    program: Program, values: Values, rows: Rows, keys: Array
) -> tuple[Values, Columns]:
    """`draws`, as if no row were seen."""
    step, n = Step.of(program.model, values, rows), len(rows.real)
    zeros = jnp.zeros(n, int), jnp.zeros((n, step.state_size)), jnp.zeros((n, len(step.like.noise)))
    return jax.vmap(
        partial(_completed, program, step, values, rows, Path(rows.real & False, *zeros))
    )(keys)


def _backwards(step: Step, *by_row: Array) -> tuple[Array, Array, Array]:
    """Each row's joint level, continuous state and noise."""
    size = step.state_size

    def one(later: tuple[Array, Array], row: tuple[Array, ...]) -> tuple[tuple, tuple]:
        (discrete, state), (followed, log_weights, mean, root, key) = later, row
        levels, (first, second) = log_weights.shape[1], jax.random.split(key)
        given = jax.vmap(jax.vmap(whiten))(root[..., :size, :size], state - mean[..., :size])
        leads_there = np.arange(levels) // (levels // step.states) == discrete
        conditioned = jnp.where(leads_there, log_weights + given[1], -jnp.inf)
        chosen = jax.random.categorical(
            first, jnp.where(followed, conditioned, log_weights).ravel()
        )
        at = before, level = jnp.divmod(chosen, levels)
        standard = jax.random.normal(second, mean.shape[-1:])
        standard = standard.at[:size].set(jnp.where(followed, given[0][at], standard[:size]))
        now, earlier, noise = jnp.split(mean[at] + root[at] @ standard, [size, 2 * size])
        return (before.astype(int), earlier), (level, now, noise)

    return jax.lax.scan(one, (jnp.zeros((), int), jnp.zeros(size)), by_row, reverse=True)[1]


def _followed(step: Step, values: Values, rows: Rows, path: Path) -> Path:
    """With the noise that takes the model through the path's states, by Gauss-Newton steps.

    The two were drawn as if the step were linear, and small errors in a recursion can grow.
    """

    def one(given: Given, at: tuple[Rows, Path]) -> tuple[Given, Array]:
        row, (_, level, state, noise) = at
        levels = step.levels_at(level)
        run = lambda noise: step(given._replace(row=row, noise=noise, levels=levels)).carry  # noqa: E731
        for _ in range(_CORRECTIONS if len(noise) else 0):
            slopes = jax.jacfwd(lambda noise: step.state(run(noise)))(noise)
            normal = slopes.T @ slopes
            normal += (_RIDGE * jnp.trace(normal) + jnp.finfo(noise.dtype).tiny) * jnp.eye(
                len(noise)
            )
            noise += newton.solve(normal, (state - step.state(run(noise))) @ slopes)
        return given._replace(carry=run(noise), first=jnp.array(False)), noise

    begin = filtering.start(step)
    given = Given(values, None, None, None, take(begin.carry, 0), begin.first)  # type: ignore[arg-type]
    return path._replace(noise=jax.lax.scan(one, given, (filtering.one_by_one(rows), path))[1])


def _completed(
    program: Program, step: Step, values: Values, rows: Rows, path: Path, key: Array
) -> tuple[Values, Columns]:
    first, second = jax.random.split(key)
    run = partial(run_along, step, values, path, first)

    def distributions(columns: Columns) -> dict[str, dist.Distribution]:
        trace = run(columns)
        return {argument: plain(trace[name]["fn"]) for argument, name in program.targets.items()}

    trace = run(columns := simulated(program, distributions, rows, second))
    latents = {name: trace[name]["value"] for name in step.model.row_latents}
    return latents, {name: columns[name] for name in program.analysis.lagged}


def run_along(step: Step, values: Values, path: Path, key: Array, columns: Columns) -> Trace:
    """The whole model along the path, and on from it by its own distributions."""
    model, (first, second) = step.model, jax.random.split(key)
    fresh = jax.random.normal(first, path.noise.shape)
    stored = split_noise(model, jnp.where(path.known[:, None], path.noise, fresh))
    stored |= step.levels_at(path.level)

    def supply(site: Message) -> object:
        if (latent := model.row_latents.get(name := site["name"])) is None:
            return values.get(name)
        given, known = (latent.at_site(x, site) for x in (stored[name], path.known))
        if not latent.levels:
            given = from_noise(site["fn"], given)
            if is_normal(site["fn"]):
                return given
        drawn = draw(corrected(plain(site["fn"])), site["kwargs"]["rng_key"], given.shape)
        return jnp.where(known, given, drawn.astype(given.dtype))

    return model.trace_with(supply, columns, second)
