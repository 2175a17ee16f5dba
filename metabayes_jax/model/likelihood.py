"""A task's likelihood, summarised from all its rows in the three forms that inference needs.

| Form | For |
|---|---|
| `task_log_likelihood`: a function of the latents | Laplace, variational inference |
| `task_statistics`: a quadratic form in the coefficients | the linear-Gaussian model |
| `likelihood_table`: its values at given points | the grid |

Inference sees a task only through these. The pooled fit and episodes take rows one by one, or
whole tasks if those are time series.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.lax import stop_gradient

from ..data.tasks import Rows
from ..distributions import corrected, each, expectation, moments, plain
from ..kernels import grid_table
from ..kernels.axes import AnyArray, impossible_if_undefined, take
from ..kernels.linear import Statistics
from ..kernels.normal_points import normal_rule
from .one_row import discrete, noise_size, run_row
from .program import Program, differentiably
from .row_latents import joint_values
from .series import map_points
from .sites import Columns, Values
from .structure import Linear, linearise


def task_log_likelihood(program: Program, values: Values, rows: Rows) -> Array:
    # A task with no rows has made-up ones, at which the model's derivatives may be undefined.
    values = jax.tree.map(partial(jnp.where, rows.real.any()), values, stop_gradient(values))
    return program.log_likelihood(values, rows).sum()


def task_statistics(
    program: Program, linear: Linear, centre: AnyArray, phi: AnyArray, rows: Rows
) -> Statistics:
    """The sufficient statistics of (task, row) arrays, about the coefficients `centre`."""

    def one(rows: Rows) -> tuple[Array, Array, Array]:
        design, count, constant = standardised_design(program, linear, centre, phi, rows)
        return design @ design.T, count, constant

    return Statistics(*jax.vmap(one, out_axes=-1)(rows))


def likelihood_table(program: Program, points: Values, phi: AnyArray, rows: Rows) -> Array:
    """Return each task's log-likelihood at each point, as a (task, point) array.

    `points` are values of the latents, led by point, and `rows` are led by (task, row).
    """
    shared = program.params.constrain(phi)

    def of_task(rows: Rows) -> Array:
        def at(point: Values) -> Array:
            return task_log_likelihood(program, shared | point, rows)

        return impossible_if_undefined(map_points(program, rows, at, points))

    def of_row(point: Values, row: Rows) -> Array:
        return program.log_likelihood(shared | point, row.at(None))[0]

    return jax.lax.map(of_task, rows) if program.series else grid_table(of_row, points, rows)


def standardised_design(
    program: Program, linear: Linear, centre: AnyArray, phi: AnyArray, rows: Rows
) -> tuple[Array, Array, Array]:
    """One task's likelihood as `constant - |[coefficients - centre, 1] @ design|^2 / 2`.

    The noise latent, if any, is held at 1. Returns the design with one column for each
    observed number, the count of those numbers, and the constant.
    """
    designs, count, constant = [], jnp.zeros(()), jnp.zeros(())
    linearised = linearise(program, linear, centre, phi, rows.columns)
    for target, (location, slopes, scale, family) in linearised.items():
        y = rows.columns[target].astype(location.dtype)
        seen = jnp.broadcast_to(rows.seen[target].reshape(-1, *[1] * (y.ndim - 1)), y.shape)
        weights, precision = seen, jnp.ones(())
        if rows.frequencies is not None:
            weights, precision = seen * rows.frequencies, jnp.sqrt(rows.frequencies)
        if family is dist.LogNormal:
            y = jnp.log(jnp.where(seen, y, 1.0))
            constant -= (weights * y).sum()
        design = jnp.concatenate([slopes, (location - y)[None]]) / (scale / precision)
        designs.append(jnp.where(seen, design, 0.0).reshape(len(design), -1))
        count += weights.sum()
        constant -= jnp.where(seen, weights * (jnp.log(scale) + np.log(2 * np.pi) / 2), 0.0).sum()
    return jnp.concatenate(designs, axis=1), count, constant


def target_moments(program: Program, values: Values, columns: Columns) -> Array:
    """For each number observed: its mean, its variance, and whether it is positive and bounded."""
    found = [jnp.array([1.0, 1.0, 0.0, 0.0])[:, None]]
    for target, fn in program.distributions(values, columns).items():
        if (known := moments(fn := corrected(fn))) is not None:
            ones = jnp.ones(columns[target].shape)
            excluded = [~jnp.any(fn.support.check(value * ones)) for value in (-1, 1e30)]
            parts = [jnp.broadcast_to(x, ones.shape) for x in (*known, *excluded)]
            found.append(jnp.stack(parts).reshape(4, -1))
    return jnp.hstack(found)


def stack_moments(
    program: Program, fns: dist.Distribution, shape: tuple[int, ...]
) -> tuple[Array, Array]:
    """The mean and variance of each in a stack of a target's distributions."""
    return each(partial(expectation, shape=shape, scores=program.traits.scores), fns)


def expected_value(
    program: Program, values: Values, columns: Columns, target: str
) -> tuple[Array, Array]:
    """The target's mean and variance in independent rows, with their own latents integrated out."""
    model, scores, shape = program.model, program.traits.scores, columns[target].shape
    if not model.row_latents:
        return expectation(corrected(program.distributions(values, columns)[target]), shape, scores)
    (nodes, weights), levels = normal_rule(noise_size(model)), joint_values(discrete(model))
    level, node = np.indices((len(next(iter(levels.values()), [0])), len(nodes))).reshape(2, -1)

    def at(row: Columns, noise: Array, levels: Values) -> tuple[Array, Array, Array]:
        trace, log_prior = run_row(model, values, take(row, None), noise, levels)
        fn = corrected(plain(trace[program.targets[target]]["fn"]))
        return log_prior, *take(expectation(fn, (1, *shape[1:]), scores), 0)

    def one(row: Columns) -> tuple[Array, Array]:
        log_prior, means, variances = jax.vmap(partial(at, row))(
            jnp.asarray(nodes[node]), take(levels, level)
        )
        shares = jax.nn.softmax(log_prior + np.log(weights[node]))
        mean = jnp.tensordot(shares, means, 1)
        return mean, jnp.tensordot(shares, variances + (means - mean) ** 2, 1)

    return jax.vmap(one)(columns)


def deterministic(program: Program, values: Values, columns: Columns | None = None) -> Values:
    """Those sites; without `columns`, only the ones that depend on none."""
    names = program.analysis.derived if columns is None else program.analysis.deterministic

    def run(values: Values, columns: Columns | None) -> Values:
        trace = program.model.trace(values, columns)
        return {name: trace[name]["value"] for name in names}

    found = differentiably(program, run, values, columns)
    return {name: found[name] for name in names}
