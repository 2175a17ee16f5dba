"""Targets that depend on each other given the latents: lagged ones, and multivariate normals.

A multivariate normal and a Gaussian autoregression are conditioned on the rows seen in closed
form. Any other autoregression is simulated forwards.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.scipy.linalg import cho_solve, solve_triangular

from ..data.series import UNKNOWN
from ..data.tasks import Rows
from ..distributions import CLASSES, corrected, draw, moments
from .dependence import Dependence, propagate

if TYPE_CHECKING:
    from .program import Program, Values

_LOG_ROOT = np.log(2 * np.pi) / 2
_NUMBERS = 2**20  # in the matrices that are held at once


def is_gaussian_autoregression(program: Program) -> bool:
    """Whether the one target is normal, with a mean that is affine in its past and a free SD."""
    (target, *others), analysis = program.targets, program.analysis
    if others or program.weighted_sites or program.arguments[target].shape:
        return False
    if analysis.families[target] is not dist.Normal:
        return False

    def parameters(y: Array) -> Any:
        fn = program.distributions(program.placeholder(), program.example() | {target: y})[target]
        return jnp.asarray(fn.loc), jnp.asarray(fn.scale)

    jaxpr = jax.make_jaxpr(parameters)(jax.eval_shape(lambda: program.example()[target] * 1.0))
    location, scale = propagate(jaxpr, [Dependence(degree=1)])
    return location.degree <= 1 and not scale.degree


def map_points(program: Program, rows: Rows, function: Callable[..., Any], *points: Any) -> Any:
    """`vmap` over values of the latents; a few at a time, if each needs a large matrix."""
    size = 0
    if program.series:
        n, unknown = len(rows.real), rows.columns.get(UNKNOWN)
        size = n * n if program.series.joint else n if unknown is None else unknown.size
    if size * len(jax.tree.leaves(points)[0]) <= _NUMBERS:
        return jax.vmap(function)(*points)
    batch = 2 ** max((_NUMBERS // size).bit_length() - 1, 0)
    return jax.lax.map(lambda point: function(*point), points, batch_size=batch)


def joint_log_densities(fn: Any, y: Array, seen: Array) -> Array:
    """Each seen row's, given the seen rows before it."""
    factor = jnp.linalg.cholesky(_restricted(fn.covariance_matrix, seen))
    white = solve_triangular(factor, jnp.where(seen, y - fn.loc, 0.0), lower=True)
    return jnp.where(seen, -(white**2) / 2 - jnp.log(jnp.diag(factor)) - _LOG_ROOT, 0.0)


def marginal_log_densities(program: Program, values: Values, rows: Rows) -> Array:
    """Of a Gaussian autoregression, with its `UNKNOWN` targets integrated out.

    Their own terms go to the last row seen.
    """
    _, scale, residuals, slopes, counted = _linearised(program, values, rows)
    factor = jnp.linalg.cholesky(slopes.T @ slopes + jnp.diag(_unused(rows)))
    residuals -= slopes @ cho_solve((factor, True), slopes.T @ residuals)
    terms = jnp.where(counted, -(residuals**2) / 2 - jnp.log(scale), 0.0)
    rest = jnp.where(rows.real, 0.0, terms).sum() - jnp.log(jnp.diag(factor)).sum()
    last = jnp.cumsum(rows.real) == rows.real.sum()
    return jnp.where(rows.real, terms - _LOG_ROOT + last * rest, 0.0)


def imputed(program: Program, values: Values, rows: Rows) -> dict[str, Any]:
    """The columns, with each `UNKNOWN` target at its mean given the rows before it."""

    def mean(fn: Any, target: str, _: Array) -> Array:
        if isinstance(fn, CLASSES) or (found := moments(fn)) is None:
            raise TypeError(f"{target!r} has no mean")
        return found[0]

    return _filled(program, values, rows, mean, as_floats=True)


def can_impute(program: Program) -> bool:
    """Whether the lagged targets have means, and the model takes those in their place."""

    def attempt() -> dict[str, Any]:
        unseen = jnp.zeros(len(next(iter((columns := program.example()).values()))), bool)
        rows = Rows(columns | {UNKNOWN: unseen[:, None]}, dict.fromkeys(program.targets, unseen))
        return imputed(program, program.placeholder(), rows)

    try:
        jax.eval_shape(attempt)
    except (TypeError, IndexError):
        return False
    return True


def log_densities_before_gaps(program: Program, values: Values, rows: Rows) -> Array:
    """For targets that cannot be imputed: a row that is seen after an `UNKNOWN` one is NaN."""
    unknown = rows.columns[UNKNOWN].any(axis=1)
    after_gap = rows.real & (jnp.cumsum(unknown) > unknown)
    return jnp.where(after_gap, jnp.nan, program.log_densities(values, rows.columns, rows))


def conditional(program: Program, values: Values, rows: Rows, target: str) -> dist.Normal:
    """Each row's distribution given the rows seen, for the two kinds with a closed form.

    A row that was seen is predicted without its own target.
    """
    if target in program.analysis.joint:
        return dist.Normal(*_kriging(program, values, rows, target)[:2], validate_args=False)
    mean, root, own = _smoothed(program, values, rows)
    return dist.Normal(mean, jnp.sqrt((root**2).sum(axis=1) + own**2), validate_args=False)


def completed(program: Program, values: Values, rows: Rows, key: Array) -> dict[str, Any]:
    """The columns, with one joint draw in place of the `UNKNOWN` targets."""
    if UNKNOWN not in rows.columns:
        return rows.columns
    if program.gaussian_autoregression:
        ((target, seen),) = rows.seen.items()
        y = jnp.where(seen, rows.columns[target], path(program, values, rows, target, key))
        return rows.columns | {target: y}

    def drawn(fn: Any, target: str, step: Array) -> Array:
        own = jax.random.fold_in(jax.random.fold_in(key, step), [*rows.seen].index(target))
        return draw(fn, own, rows.columns[target].shape)

    return _filled(program, values, rows, drawn, as_floats=False)


def path(program: Program, values: Values, rows: Rows, target: str, key: Array) -> Array:
    """One joint draw of the target at every row, given the rows seen."""
    (first, second), seen = jax.random.split(key), rows.seen[target]
    shape = rows.columns[target].shape
    if target in program.analysis.joint:
        mean, sd, covariance = _kriging(program, values, rows, target)
        variances, axes = jnp.linalg.eigh(_restricted(covariance, ~seen))
        noise = jax.random.normal(first, shape)
        return mean + jnp.where(seen, sd * noise, axes * variances.clip(0) ** 0.5 @ (noise @ axes))
    if program.gaussian_autoregression:
        mean, root, own = _smoothed(program, values, rows)
        shared = root @ jax.random.normal(first, root.shape[1:])
        return mean + shared + own * jax.random.normal(second, shape)
    columns = completed(program, values, rows, first)
    fresh = draw(corrected(program.distributions(values, columns)[target]), second, shape)
    return _by_row(seen | (target not in program.lagged), fresh, columns[target])


def _restricted(covariance: Array, kept: Array) -> Array:
    return jnp.where(kept & kept[:, None], covariance, jnp.eye(len(kept)))


def _kriging(program: Program, values: Values, rows: Rows, target: str) -> tuple[Array, ...]:
    """Each row's mean and SD given the other rows seen; and the covariance of the rest."""
    fn, y = program.distributions(values, rows.columns)[target], rows.columns[target]
    seen, covariance = rows.seen[target], fn.covariance_matrix
    factor = jnp.linalg.cholesky(_restricted(covariance, seen))
    inverse = solve_triangular(factor, jnp.eye(len(y)), lower=True)
    white, cross = inverse @ jnp.where(seen, y - fn.loc, 0.0), inverse @ (seen * covariance).T
    precision, covariance = (inverse**2).sum(axis=0), covariance - cross.T @ cross
    mean = jnp.where(seen, y - white @ inverse / precision, fn.loc + white @ cross)
    variance = jnp.where(seen, 1 / precision, jnp.diag(covariance))
    return mean, jnp.sqrt(jnp.maximum(variance, jnp.finfo(mean.dtype).tiny)), covariance


def _linearised(program: Program, values: Values, rows: Rows) -> tuple[Array, ...]:
    """The target, its SD, the standardised residuals, their slopes in the unknown targets, and
    the rows that count.
    """
    ((target, seen),) = rows.seen.items()
    y, unknown = rows.columns[target].astype(float), rows.columns[UNKNOWN]
    counted = seen | unknown.any(axis=1)

    def standardised(y: Array) -> tuple[Array, Array]:
        fn = program.distributions(values, rows.columns | {target: y})[target]
        scale = jnp.where(counted, fn.scale, 1.0)
        return jnp.where(counted, (y - fn.loc) / scale, 0.0), scale

    residuals, push, scale = jax.linearize(standardised, y, has_aux=True)
    return y, scale, residuals, jax.vmap(push, 1, 1)(unknown.astype(y.dtype)), counted


def _unused(rows: Rows) -> Array:
    return 1.0 - rows.columns[UNKNOWN].any(axis=0)


def _smoothed(program: Program, values: Values, rows: Rows) -> tuple[Array, Array, Array]:
    """Of a Gaussian autoregression: each row's mean, a root of their covariance, and a further
    independent SD for the rows seen.
    """
    if UNKNOWN not in rows.columns:
        rows = rows._replace(columns=rows.columns | {UNKNOWN: np.zeros((len(rows.real), 1), bool)})
    y, scale, residuals, slopes, _ = _linearised(program, values, rows)
    # Not the normal equations, which an explosive series would make singular.
    q = jnp.linalg.qr(stacked := jnp.vstack([slopes, jnp.diag(_unused(rows))]))[0]
    r = q.T @ stacked  # so that its solve waits for `q`: see `runtime.devices._start_backend`
    q, unknown = q[: len(y)], rows.columns[UNKNOWN].astype(y.dtype)
    root = _by_row(rows.real, -scale[:, None] * q, solve_triangular(r, unknown.T, trans=1).T)
    own = rows.real * scale
    return y - own * residuals - root @ (residuals @ q), root, own


def _filled(
    program: Program, values: Values, rows: Rows, fill: Callable[..., Array], as_floats: bool
) -> dict[str, Any]:
    """Set the unknown targets in time order, each to `fill(distribution, target, step)`."""

    def step(targets: dict[str, Array], at: tuple[Array, Array]) -> tuple[Any, None]:
        fns = program.distributions(values, rows.columns | targets)
        return {
            k: _by_row(at[1] & ~rows.seen[k], fill(corrected(fns[k]), k, at[0]), y).astype(y.dtype)
            for k, y in targets.items()
        }, None

    whole = () if as_floats else program.analysis.discrete
    targets = {k: rows.columns[k] * (1 if k in whole else 1.0) for k in program.lagged}
    unknown = rows.columns[UNKNOWN].T
    return rows.columns | jax.lax.scan(step, targets, (jnp.arange(len(unknown)), unknown))[0]


def _by_row(chosen: Array, first: Array, second: Array) -> Array:
    return jnp.where(chosen.reshape(-1, *[1] * (second.ndim - 1)), first, second)
