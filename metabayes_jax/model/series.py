"""Targets that depend on each other given the latents: lagged ones, and multivariate normals.

A multivariate normal and a Gaussian autoregression are conditioned on the rows seen in closed
form. Any other autoregression is simulated forwards.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.scipy.linalg import solve_triangular

from ..data.tasks import Rows
from ..distributions import corrected, draw
from ..kernels.axes import Tree
from .lags import Distributions, filled, linearised, restricted, unused_slots, where_rows
from .program import Program, is_gaussian_autoregression
from .sites import Columns, Values

_NUMBERS = 2**20  # in the matrices that are held at once
_LEAST_BATCH = 64  # with fewer points, a step of a filter is too small to vectorise
_ROW_LATENT_NUMBERS = 16  # about what integrating out the latents of one row takes


def map_points(
    program: Program, rows: Rows, function: Callable[..., Tree], *points: object
) -> Tree:
    """`vmap` over values of the latents; a few at a time, if each needs a large matrix."""
    size = 0
    if program.series:
        n, unknown = len(rows.real), rows.unknown
        size = n * n if program.series.joint else n if unknown is None else unknown.size
    size += _ROW_LATENT_NUMBERS * len(rows.real) * bool(program.model.row_latents)
    if size * len(jax.tree.leaves(points)[0]) <= _NUMBERS:
        return jax.vmap(function)(*points)
    batch = 2 ** max((_NUMBERS // size).bit_length() - 1, 0)
    if program.analysis.row_latents and rows.unknown is None:
        batch = max(batch, _LEAST_BATCH)
    return jax.lax.map(lambda point: function(*point), points, batch_size=batch)


def conditional(program: Program, values: Values, rows: Rows, target: str) -> dist.Normal:
    """Each row's distribution given the rows seen, for the two kinds with a closed form.

    A row that was seen is predicted without its own target.
    """
    if target in program.analysis.joint:
        return dist.Normal(*_kriging(program, values, rows, target)[:2], validate_args=False)
    mean, root, own = _smoothed(program, values, rows)
    return dist.Normal(mean, jnp.sqrt((root**2).sum(axis=1) + own**2), validate_args=False)


def completed(program: Program, values: Values, rows: Rows, key: Array) -> Columns:
    """The columns, with one joint draw in place of the unknown targets."""
    if rows.unknown is None:
        return rows.columns
    if is_gaussian_autoregression(program):
        ((target, seen),) = rows.seen.items()
        y = jnp.where(seen, rows.columns[target], path(program, values, rows, target, key))
        return rows.columns | {target: y}
    return simulated(program, partial(program.distributions, values), rows, key)


def simulated(program: Program, distributions: Distributions, rows: Rows, key: Array) -> Columns:
    """The columns, with each unknown target drawn from its distribution given the rows before."""
    if rows.unknown is None:
        return rows.columns

    def drawn(fn: dist.Distribution, target: str, step: Array) -> Array:
        own = jax.random.fold_in(jax.random.fold_in(key, step), [*rows.seen].index(target))
        return draw(fn, own, rows.columns[target].shape)

    whole = program.analysis.discrete
    targets = {k: rows.columns[k] * (1 if k in whole else 1.0) for k in program.analysis.lagged}
    return filled(distributions, rows, drawn, targets)


def path(program: Program, values: Values, rows: Rows, target: str, key: Array) -> Array:
    """One joint draw of the target at every row, given the rows seen."""
    (first, second), seen = jax.random.split(key), rows.seen[target]
    shape = rows.columns[target].shape
    if target in program.analysis.joint:
        mean, sd, covariance = _kriging(program, values, rows, target)
        variances, axes = jnp.linalg.eigh(restricted(covariance, ~seen))
        noise = jax.random.normal(first, shape)
        return mean + jnp.where(seen, sd * noise, axes * variances.clip(0) ** 0.5 @ (noise @ axes))
    if is_gaussian_autoregression(program):
        mean, root, own = _smoothed(program, values, rows)
        shared = root @ jax.random.normal(first, root.shape[1:])
        return mean + shared + own * jax.random.normal(second, shape)
    columns = completed(program, values, rows, first)
    fresh = draw(corrected(program.distributions(values, columns)[target]), second, shape)
    return where_rows(seen | (target not in program.analysis.lagged), fresh, columns[target])


def _kriging(program: Program, values: Values, rows: Rows, target: str) -> tuple[Array, ...]:
    """Each row's mean and SD given the other rows seen; and the covariance of the rest."""
    fn, y = program.distributions(values, rows.columns)[target], rows.columns[target]
    seen, covariance = rows.seen[target], fn.covariance_matrix
    factor = jnp.linalg.cholesky(restricted(covariance, seen))
    inverse = solve_triangular(factor, jnp.eye(len(y)), lower=True)
    white, cross = inverse @ jnp.where(seen, y - fn.loc, 0.0), inverse @ (seen * covariance).T
    precision, covariance = (inverse**2).sum(axis=0), covariance - cross.T @ cross
    mean = jnp.where(seen, y - white @ inverse / precision, fn.loc + white @ cross)
    variance = jnp.where(seen, 1 / precision, jnp.diag(covariance))
    return mean, jnp.sqrt(jnp.maximum(variance, jnp.finfo(mean.dtype).tiny)), covariance


def _smoothed(program: Program, values: Values, rows: Rows) -> tuple[Array, Array, Array]:
    """Of a Gaussian autoregression: each row's mean, a root of their covariance, and a further
    independent SD for the rows seen.
    """
    if rows.unknown is None:
        rows = rows._replace(unknown=np.zeros((len(rows.real), 1), bool))
    y, scale, residuals, slopes, _ = linearised(partial(program.distributions, values), rows)
    # Not the normal equations, which an explosive series would make singular.
    q = jnp.linalg.qr(stacked := jnp.vstack([slopes, jnp.diag(unused_slots(rows))]))[0]
    r = q.T @ stacked  # so that its solve waits for `q`: see `runtime.devices._start_backend`
    q, unknown = q[: len(y)], rows.unknown.astype(y.dtype)
    root = where_rows(rows.real, -scale[:, None] * q, solve_triangular(r, unknown.T, trans=1).T)
    own = rows.real * scale
    return y - own * residuals - root @ (residuals @ q), root, own
