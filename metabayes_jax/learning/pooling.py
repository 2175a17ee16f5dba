"""The pooled fit: one value of the latents and params for the rows of all tasks together.

It standardises the hyperprior, starts small gradient-based models, and is the baseline of complete
pooling. A linear-Gaussian model has it in closed form, as least squares (`linear.py`).
"""

import itertools
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..data.tasks import WEIGHTS, Ragged, Rows
from ..errors import DataError, ModelError
from ..model.program import Program, Values
from ..model.sites import constrained
from ..model.written import written_gaussian
from ..runtime.compilation import jit
from ..runtime.devices import span, total
from ..runtime.optimisation import minimize
from .bfgs import BFGS, Objective, definite_inverse
from .hyperprior import PARAM_SCALE, Scaling, triangular_unit
from .separation import link_contrasts, log_f, log_f_curvature, log_f_gradient
from .training import Training

_ROWS = 1024
_SERIES_ROWS = 64
_STARTS = 32
_MOVED_PARAMS = 64
_MOST_LEVELS = 4096


class PooledFit(NamedTuple):
    """`log_weights` is the posterior over `joint_levels`, and `contrasts` the `link_contrasts`."""

    z: np.ndarray
    params: np.ndarray
    log_weights: np.ndarray
    contrasts: np.ndarray | None
    info: dict[str, Any]


class _Mode(NamedTuple):
    value: float
    x: np.ndarray
    steps: int
    converged: bool


def fit_pooled(
    program: Program, rows: Rows, z: Any, phi: Any, *, written: bool = False, link_rows: Any = None
) -> PooledFit:
    """The posterior mode, from the best of several starts about `z` and `phi`.

    The prior is a Cauchy centred there, which is robust to data in other units; a discrete
    target adds the log-F prior, with contrasts from `link_rows`. Many params stay fixed. With
    `written`, the prior is the model's own, discrete latents are summed out, and all params move.
    """
    size, moved = program.size, len(phi) if written else _moved(phi)
    centre, sd = np.append(z, phi[:moved]), written_gaussian(program, phi, diagonal=True).root
    width = np.append(sd, PARAM_SCALE * np.maximum(np.abs(centre[size:]), 1))
    log_scale = np.append(constrained(program.latents), constrained(program.params)[:moved])
    given, no_contrasts = (program, jax.device_put(rows), phi[moved:]), np.zeros((0, len(centre)))
    terms = partial(_log_joint if written else pooled_derivatives, *given)

    def objective(x: np.ndarray, weight: float = not written, contrasts: Any = no_contrasts) -> Any:
        (value, gradient, *_), u = jax.device_get(terms(x)), (x - centre) / width
        value = value + log_f(contrasts @ (x - centre)) - weight * np.log1p(u**2).sum()
        cauchy = 2 * u / (1 + u**2) / width
        return value, gradient + log_f_gradient(contrasts, x - centre) - weight * cauchy

    def maximise(start: np.ndarray, weight: float = 1.0, contrasts: Any = no_contrasts) -> _Mode:
        def curvature(x: np.ndarray) -> np.ndarray:
            prior = weight * np.diag(2 / (width**2 + (x - centre) ** 2))
            return terms(x)[2] + prior + log_f_curvature(contrasts, x - centre)

        if written:  # a network may have too many params for a Hessian
            return _lbfgs(objective, start, width)
        bound = partial(objective, weight=weight, contrasts=contrasts)
        bfgs = BFGS(bound, curvature, np.where(log_scale, 2.0, np.inf), 1e-4)
        end, trace, converged = bfgs.maximise(start, 100)
        return _Mode(end.value, end.position, len(trace), converged)

    moves = np.random.default_rng(0).normal(size=(_STARTS, len(centre))) * width
    moves[0], moves[:, size:] = 1e-4 * moves[0], 0
    with np.errstate(all="ignore"):
        values = np.array([v + 0 * g.sum() for v, g in map(objective, centre + moves)])
        if not (possible := np.isfinite(values).sum()):
            raise DataError(
                "The rows are impossible under every value drawn from the written prior. Check "
                "the target's range, or widen the priors in the model."
            )
        order = np.argsort(-np.nan_to_num(values, nan=-np.inf))[: min(2, possible)]
        starts = [*(centre + moves[order]), maximise(centre + moves[order[0]], weight=0.0).x]
        best = max(map(maximise, starts), key=lambda mode: round(float(mode.value), 2))
        at = np.split(np.append(best.x, phi[moved:]), [size])
        contrasts = None if written else link_contrasts(program, link_rows or rows, *at)
        if contrasts is not None:
            best = maximise(best.x, contrasts=contrasts[: len(centre), : len(centre)])
    log_weights = np.asarray(terms(best.x)[2]) if written else np.zeros(1)
    info = {"steps": int(best.steps), "converged": bool(best.converged)}
    return PooledFit(
        best.x[:size], np.append(best.x[size:], phi[moved:]), log_weights, contrasts, info
    )


def _moved(phi: np.ndarray) -> int:
    return len(phi) if len(phi) <= _MOVED_PARAMS else 0


def _lbfgs(objective: Objective, start: np.ndarray, unit: np.ndarray) -> _Mode:
    def loss(u: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = objective(start + unit * u)
        return (-value, -unit * gradient) if np.isfinite(value + gradient.sum()) else (1e100, 0 * u)

    options = {"maxiter": 500, "ftol": 1e-12}
    end = minimize(loss, 0 * start, options=options)
    return _Mode(-end.fun, start + unit * end.x, end.nit, end.success)


def pooled_scaling(program: Program, training: Training) -> Scaling:
    """The scaling of any smooth model, from the pooled fit to a sample of the rows."""
    phi, size, rows = training.params, program.size, sample_rows(training.tasks, _ROWS)
    written = written_gaussian(program, phi, diagonal=True)
    moved = _moved(phi)
    fit = fit_pooled(program, rows, written.mean, phi, link_rows=training.tasks.rows)
    found = pooled_derivatives(program, rows, phi[moved:], np.append(fit.z, fit.params[:moved]))
    information, scatter = (np.asarray(part, float)[:size] for part in found[2:])
    # The quasi-likelihood dispersion: pooled counts vary more than a Poisson allows.
    dispersion = np.vdot(definite_inverse(information[:, :size]), scatter[:, :size]) / size
    information = information / rows.weights.sum() / max(dispersion, 1.0)
    # A written prior that conflicts with the data says nothing about scale.
    plausible = np.maximum(written.root, np.abs(fit.z - written.mean))
    # Latents that keep their written prior are standard normal, and are left so.
    free = np.arange(size) < size - program.kept_size
    covariance = definite_inverse(information[:, :size] + np.diag(plausible**-2))
    unit = triangular_unit(np.where(free & free[:, None], covariance, np.eye(size)))
    cross = np.pad(information[:, size:], [(0, 0), (0, len(phi) - moved)])
    return Scaling(
        origin=fit.z * free,
        unit=unit,
        max_sd=2 * plausible / np.abs(np.diag(unit)),
        params=fit.params,
        param_centre=phi,
        param_scale=PARAM_SCALE * np.maximum(np.abs(fit.params - phi), 1),
        log_params=constrained(program.params),
        task_size=training.task_size,
        contrasts=fit.contrasts,
        origin_slope=-(unit * free) @ unit.T @ cross * ~constrained(program.params),
    )


def sample_rows(tasks: Ragged, n: int) -> Rows:
    """`n` rows spread over all processes' tasks. Repeats are masked.

    Time series give their first rows, led by (task, row).
    """
    rows, held = tasks.rows, int(tasks.sizes.sum())
    if tasks.series:
        rows, held = tasks.first(_SERIES_ROWS).rectangular(), len(tasks)
        n = max(min(n // rows.real.shape[1], 2 ** (span(held)[1] - 1).bit_length()), 1)
    first, n_rows = span(held)
    slot = np.arange(n)
    # The golden ratio's multiples, which cannot share a period with tasks of equal size.
    picks = slot % n_rows if n_rows <= n else (slot * 0.6180339887 % 1 * n_rows).astype(int)
    mine = (picks >= first) & (picks < first + held)
    rows = rows.at(np.where(mine, picks - first, 0))
    rows = total(jax.tree.map(lambda x: (x.T * mine).T.astype(x.dtype), rows))
    return rows.masked((slot < n_rows).reshape(-1, *[1] * (rows.real.ndim - 1)))


def joint_levels(program: Program) -> Values:
    """Every joint value of the discrete latents, along the first axis."""
    choices = [
        np.reshape(list(itertools.islice(_site_values(site), _MOST_LEVELS + 1)), (-1, *site.shape))
        for site in program.discrete.values()
    ]
    if np.prod([float(len(choice)) for choice in choices]) > _MOST_LEVELS:
        raise ModelError(f"The discrete latents have more than {_MOST_LEVELS:,} joint values.")
    picks = np.indices([len(choice) for choice in choices])
    return {name: c[pick.ravel()] for name, c, pick in zip(program.discrete, choices, picks)}


def _site_values(site: Any) -> Any:
    return itertools.product(site.levels, repeat=int(np.prod(site.shape)))


@jit(0)
def pooled_derivatives(program: Program, rows: Rows, held: Array, x: Array) -> tuple[Array, ...]:
    """The log-likelihood, its gradient, minus its Hessian, and the rows' squared scores."""

    def by_row(x: Array) -> Array:
        phi = jnp.concatenate([x[program.size :], held])
        return program.log_likelihood(program.values(x[: program.size], phi), rows)

    def first_order(x: Array) -> Any:
        terms, pullback = jax.vjp(by_row, x)
        (gradient,) = pullback(jnp.ones_like(terms))
        return (terms, gradient), (terms.sum(), gradient)

    (scores, hessian), (value, gradient) = jax.jacfwd(first_order, has_aux=True)(x)
    return value, gradient, -hessian, scores.T / rows.columns.get(WEIGHTS, 1.0) @ scores


@jit(0)
def _log_joint(program: Program, rows: Rows, held: Array, x: Array) -> tuple[Array, ...]:
    """The log-likelihood plus the written log-prior, its gradient, and the discrete posterior."""

    def summed(x: Array) -> tuple[Array, Array]:
        z, phi = x[: program.size], jnp.concatenate([x[program.size :], held])

        def at(level: Values) -> Array:
            likelihood = program.log_likelihood(program.values(z, phi, level), rows).sum()
            return program.log_prior(z, phi, level) + program.log_shared_prior(phi) + likelihood

        joint = jax.vmap(at)(levels) if (levels := joint_levels(program)) else at({})[None]
        return jax.nn.logsumexp(joint), jax.nn.log_softmax(joint)

    (value, log_weights), gradient = jax.value_and_grad(summed, has_aux=True)(x)
    return value, gradient, log_weights
