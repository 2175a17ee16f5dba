"""The log-densities of targets that depend on earlier ones, some of which may be unknown."""

from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.scipy.linalg import cho_solve, solve_triangular

from ..data.tasks import Rows
from ..distributions import CLASSES, corrected, moments
from .dependence import Dependence, propagate
from .sites import Columns

Distributions = Callable[[Columns], dict[str, dist.Distribution]]  # at given values of the sites
_LOG_ROOT = np.log(2 * np.pi) / 2


def is_affine_in_past(
    distributions: Distributions, example: Callable[[], Columns], target: str
) -> bool:
    """Whether a normal target's mean is affine in its past, and its SD free of that."""

    def parameters(y: Array) -> tuple[Array, Array]:
        fn = distributions(example() | {target: y})[target]
        return jnp.asarray(fn.loc), jnp.asarray(fn.scale)

    jaxpr = jax.make_jaxpr(parameters)(jax.eval_shape(lambda: example()[target] * 1.0))
    location, scale = propagate(jaxpr, [Dependence(degree=1)])
    return location.degree <= 1 and not scale.degree


def joint_log_densities(fn: dist.Distribution, y: Array, seen: Array) -> Array:
    """Each seen row's, given the seen rows before it."""
    factor = jnp.linalg.cholesky(restricted(fn.covariance_matrix, seen))
    white = solve_triangular(factor, jnp.where(seen, y - fn.loc, 0.0), lower=True)
    return jnp.where(seen, -(white**2) / 2 - jnp.log(jnp.diag(factor)) - _LOG_ROOT, 0.0)


def marginal_log_densities(distributions: Distributions, rows: Rows) -> Array:
    """Of a Gaussian autoregression, with its unknown targets integrated out.

    Their own terms go to the last row seen.
    """
    _, scale, residuals, slopes, counted = linearised(distributions, rows)
    factor = jnp.linalg.cholesky(slopes.T @ slopes + jnp.diag(unused_slots(rows)))
    residuals -= slopes @ cho_solve((factor, True), slopes.T @ residuals)
    terms = jnp.where(counted, -(residuals**2) / 2 - jnp.log(scale), 0.0)
    rest = jnp.where(rows.real, 0.0, terms).sum() - jnp.log(jnp.diag(factor)).sum()
    last = jnp.cumsum(rows.real) == rows.real.sum()
    return jnp.where(rows.real, terms - _LOG_ROOT + last * rest, 0.0)


def imputed(distributions: Distributions, rows: Rows, lagged: Iterable[str]) -> Columns:
    """The columns, with each unknown target at its mean given the rows before it."""

    def mean(fn: dist.Distribution, target: str, _: Array) -> Array:
        if isinstance(fn, CLASSES) or (found := moments(fn)) is None:
            raise TypeError(f"{target!r} has no mean")
        return found[0]

    return filled(distributions, rows, mean, {k: rows.columns[k] * 1.0 for k in lagged})


def restricted(covariance: Array, kept: Array) -> Array:
    return jnp.where(kept & kept[:, None], covariance, jnp.eye(len(kept)))


def linearised(distributions: Distributions, rows: Rows) -> tuple[Array, ...]:
    """The target, its SD, the standardised residuals, their slopes in the unknown targets, and
    the rows that count.
    """
    ((target, seen),) = rows.seen.items()
    y, unknown = rows.columns[target].astype(float), rows.unknown
    counted = seen | unknown.any(axis=1)

    def standardised(y: Array) -> tuple[Array, Array]:
        fn = distributions(rows.columns | {target: y})[target]
        scale = jnp.where(counted, fn.scale, 1.0)
        return jnp.where(counted, (y - fn.loc) / scale, 0.0), scale

    residuals, push, scale = jax.linearize(standardised, y, has_aux=True)
    return y, scale, residuals, jax.vmap(push, 1, 1)(unknown.astype(y.dtype)), counted


def unused_slots(rows: Rows) -> Array:
    return 1.0 - rows.unknown.any(axis=0)


def filled(
    distributions: Distributions, rows: Rows, fill: Callable[..., Array], targets: Columns
) -> Columns:
    """Set the unknown `targets` in time order, each to `fill(distribution, target, step)`."""

    def step(targets: dict[str, Array], at: tuple[Array, Array]) -> tuple[Columns, None]:
        number, chosen = at
        fns, moved = distributions(rows.columns | targets), {}
        for k, y in targets.items():
            new = fill(corrected(fns[k]), k, number)
            moved[k] = where_rows(chosen & ~rows.seen[k], new, y).astype(y.dtype)
        return moved, None

    unknown = rows.unknown.T
    return rows.columns | jax.lax.scan(step, targets, (jnp.arange(len(unknown)), unknown))[0]


def where_rows(chosen: Array, first: Array, second: Array) -> Array:
    return jnp.where(chosen.reshape(-1, *[1] * (second.ndim - 1)), first, second)
