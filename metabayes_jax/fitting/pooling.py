"""The pooled fit: one value of the latents and params for the rows of all tasks together.

It standardises the hyperprior, starts small gradient-based models, and is the baseline of complete
pooling. A linear-Gaussian model has it in closed form, as least squares.
"""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.linalg import block_diag
from scipy.sparse import diags_array

from ..data.tasks import Ragged, Rows
from ..errors import DataError, ModelError
from ..kernels.axes import Tree
from ..model.program import Program
from ..model.sites import Site, Values
from ..model.written import log_shared_prior, written_gaussian
from ..runtime.compilation import jit
from ..runtime.devices import span, total
from ..runtime.optimisation import minimize
from .bfgs import BFGS, Objective
from .matrices import definite_inverse, upper_root
from .mixed.factors import FEW_PARAMS
from .mixed.hyperprior import PARAM_SCALE, Scaling, param_scales
from .separation import link_contrasts, log_f, log_f_curvature, log_f_gradient
from .slopes import SlopeCoordinates, slope_coordinates
from .training import Training

ROWS = 1024
_SERIES_ROWS = 64
_STARTS = 32
_MOST_LEVELS = 4096


class PooledFit(NamedTuple):
    """`log_weights` is the posterior over `joint_levels`, and `contrasts` the `link_contrasts`."""

    z: np.ndarray
    params: np.ndarray
    log_weights: np.ndarray
    contrasts: np.ndarray | None
    info: dict[str, int | bool]


class Derivatives(NamedTuple):
    """Of the log-likelihood: minus the Hessian is `information`, and the rows' squared scores add
    up to `scatter`.
    """

    value: Array
    gradient: Array
    information: Array
    scatter: Array


class _Maximum(NamedTuple):
    value: float
    x: np.ndarray
    steps: int
    converged: bool


def fit_pooled(
    program: Program,
    rows: Rows,
    z: np.ndarray,
    phi: np.ndarray,
    *,
    written: bool = False,
    link_rows: Rows | None = None,
    root: np.ndarray | None = None,
) -> PooledFit:
    """The posterior mode, from the best of several starts about `z` and `phi`.

    The prior is `root` times standard Cauchy variables about there, which is robust to data in
    other units; a discrete target adds the log-F prior, with contrasts from `link_rows`. Many
    params stay fixed. With `written`, the prior is the model's own, discrete latents are summed
    out, and all params move.
    """
    size, n_free = program.size, len(phi) if written else _free_params(phi)
    centre = np.append(z, phi[:n_free])
    basis = diags_array(_widths(program, phi)[: len(centre)]) if root is None else root
    log_scale = np.append(program.latents.constrained, program.params.constrained[:n_free])
    given, no_contrasts = (program, jax.device_put(rows), phi[n_free:]), np.zeros((0, len(centre)))

    def terms(u: np.ndarray) -> tuple[np.ndarray, ...]:
        compiled = _log_joint if written else pooled_derivatives
        return jax.device_get(compiled(*given, centre + basis @ u))

    def objective(
        u: np.ndarray, weight: float = not written, contrasts: np.ndarray = no_contrasts
    ) -> tuple[float, np.ndarray]:
        value, gradient, *_ = terms(u)
        value = value + log_f(contrasts @ u) - weight * np.log1p(u**2).sum()
        cauchy = weight * 2 * u / (1 + u**2)
        return value, gradient @ basis + log_f_gradient(contrasts, u) - cauchy

    def maximise(
        start: np.ndarray, weight: float = 1.0, contrasts: np.ndarray = no_contrasts
    ) -> _Maximum:
        def curvature(u: np.ndarray) -> np.ndarray:
            prior = weight * np.diag(2 / (1 + u**2)) + log_f_curvature(contrasts, u)
            return basis.T @ terms(u)[2] @ basis + prior

        if written:  # a network may have too many params for a Hessian
            return _lbfgs(objective, start)
        bound = partial(objective, weight=weight, contrasts=contrasts)
        bfgs = BFGS(bound, curvature, np.where(log_scale, 2 / basis.diagonal(), np.inf), 1e-4)
        end, trace, converged = bfgs.maximise(start, 100)
        return _Maximum(end.value, end.position, len(trace), converged)

    def split(mode: _Maximum) -> list[np.ndarray]:
        return np.split(np.append(centre + basis @ mode.x, phi[n_free:]), [size])

    moves = np.random.default_rng(0).normal(size=(_STARTS, len(centre)))
    moves[0], moves[:, size:] = 1e-4 * moves[0], 0
    with np.errstate(all="ignore"):
        values = np.array([v + 0 * g.sum() for v, g in map(objective, moves)])
        if not (possible := np.isfinite(values).sum()):
            raise DataError(
                "The rows are impossible under every value drawn from the written prior. Check "
                "the target's range, or widen the priors in the model."
            )
        order = np.argsort(-np.nan_to_num(values, nan=-np.inf))[: min(2, possible)]
        starts = [*moves[order], maximise(moves[order[0]], weight=0.0).x]
        best = max(map(maximise, starts), key=lambda mode: round(float(mode.value), 2))
        contrasts = None if written else link_contrasts(program, link_rows or rows, *split(best))
        if contrasts is not None:
            best = maximise(best.x, contrasts=contrasts[: len(centre), : len(centre)] @ basis)
    log_weights = terms(best.x)[2] if written else np.zeros(1)
    info = {"steps": int(best.steps), "converged": bool(best.converged)}
    z, phi = split(best)
    return PooledFit(z, phi, log_weights, contrasts, info)


def _widths(program: Program, phi: np.ndarray) -> np.ndarray:
    """How far `z` and `phi` may lie from their written values."""
    sd = written_gaussian(program, phi, diagonal=True).root
    return np.append(sd, PARAM_SCALE * np.maximum(np.abs(phi), 1))


def _free_params(phi: np.ndarray) -> int:
    """How many params the fit moves: all, or none of a network's."""
    return len(phi) if len(phi) <= FEW_PARAMS else 0


def _lbfgs(objective: Objective, start: np.ndarray) -> _Maximum:
    def loss(u: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = objective(u)
        return (-value, -gradient) if np.isfinite(value + gradient.sum()) else (1e100, 0 * u)

    end = minimize(loss, start, options={"maxiter": 500, "ftol": 1e-12})
    return _Maximum(-end.fun, end.x, end.nit, end.success)


def pooled_scaling(program: Program, training: Training) -> Scaling:
    """The scaling of any smooth model, from the pooled fit to a sample of the rows."""
    phi, size, rows = training.params, program.size, sample_rows(training.tasks, ROWS)
    written, n_free = written_gaussian(program, phi, diagonal=True), _free_params(phi)
    derivatives, n = partial(pooled_derivatives, program, rows, phi[n_free:]), rows.weights.sum()
    # Latents that keep their written prior are standard normal, and are left so.
    learned = np.arange(size) < size - program.latents.kept.size
    free = learned & ~np.isin(np.arange(size), [*training.confounding.places(program)])
    real = ~program.params.constrained[:n_free]

    def fitted(root: np.ndarray) -> tuple[PooledFit, SlopeCoordinates, np.ndarray, np.ndarray]:
        fit = fit_pooled(program, rows, written.mean, phi, link_rows=training.tasks.rows, root=root)
        x = np.append(fit.z, fit.params[:n_free])
        information, scatter = (np.asarray(part, float) for part in derivatives(x)[2:])
        # The quasi-likelihood dispersion: pooled counts vary more than a Poisson allows.
        inverse = definite_inverse(information[:size, :size])
        dispersion = max(np.vdot(inverse, scatter[:size, :size]) / size, 1.0)
        # A written prior that conflicts with the data says nothing about scale.
        plausible = np.maximum(written.root, np.abs(fit.z - written.mean))
        slopes = slope_coordinates(
            lambda at: float(derivatives(at).value),
            x,
            information,
            n * dispersion,
            free,
            real,
            plausible,
        )
        return fit, slopes, information[:size, :size] / n / dispersion, plausible

    root = np.diag(_widths(program, phi)[: size + n_free] * np.append(free, np.ones(n_free)))
    fit, slopes, information, plausible = fitted(root)
    if whitened := slopes.regular.any() and not program.traits.standardised:
        # The prior of that fit depended on the features' origins and units. This one's does not.
        root[size:, size:] = np.where(slopes.regular, PARAM_SCALE * slopes.unit, root[size:, size:])
        root[:size, size:] = slopes.origin_slope @ root[size:, size:]
        fit, slopes, information, plausible = fitted(root)
    covariance = definite_inverse(information + np.diag(plausible**-2))
    unit = upper_root(np.where(learned & learned[:, None], covariance, np.eye(size)))
    param_unit = block_diag(slopes.unit, np.eye(len(phi) - n_free)) if whitened else None
    return Scaling(
        origin=fit.z * learned,
        unit=unit,
        max_sd=2 * plausible / np.abs(np.diag(unit)),
        params=fit.params,
        param_centre=phi,
        param_scale=param_scales(fit.params - phi, param_unit),
        log_params=program.params.constrained,
        task_size=training.task_size,
        contrasts=fit.contrasts,
        origin_slope=np.pad(slopes.origin_slope, [(0, 0), (0, len(phi) - n_free)]),
        param_unit=param_unit,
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
    rows = from_owners(rows.at(np.where(mine, picks - first, 0)), mine)
    return rows.masked((slot < n_rows).reshape(-1, *[1] * (rows.real.ndim - 1)))


def from_owners(tree: Tree, mine: np.ndarray) -> Tree:
    """Each entry as the process that owns it has it. `mine` masks the arrays' leading axes."""
    return total(jax.tree.map(lambda x: (x.T * mine.T).T.astype(x.dtype), tree))


def joint_levels(program: Program) -> Values:
    """Every joint value of the discrete latents, along the first axis."""
    choices = [
        np.reshape(list(itertools.islice(_site_values(site), _MOST_LEVELS + 1)), (-1, *site.shape))
        for site in program.latents.discrete.values()
    ]
    if np.prod([float(len(choice)) for choice in choices]) > _MOST_LEVELS:
        raise ModelError(f"The discrete latents have more than {_MOST_LEVELS:,} joint values.")
    picks = np.indices([len(choice) for choice in choices])
    return {
        name: c[pick.ravel()] for name, c, pick in zip(program.latents.discrete, choices, picks)
    }


def _site_values(site: Site) -> Iterator[tuple[int, ...]]:
    return itertools.product(site.levels or (), repeat=int(np.prod(site.shape)))


@jit(0)
def pooled_derivatives(program: Program, rows: Rows, held: Array, x: Array) -> Derivatives:
    """At `x`, which is `z` and then the first params. The other params are `held`."""

    def by_row(x: Array) -> Array:
        phi = jnp.concatenate([x[program.size :], held])
        return program.log_likelihood(program.values(x[: program.size], phi), rows)

    def first_order(x: Array) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
        terms, pullback = jax.vjp(by_row, x)
        (gradient,) = pullback(jnp.ones_like(terms))
        return (terms, gradient), (terms.sum(), gradient)

    (scores, hessian), (value, gradient) = jax.jacfwd(first_order, has_aux=True)(x)
    scatter = scores.T / (1.0 if rows.frequencies is None else rows.frequencies) @ scores
    return Derivatives(value, gradient, -hessian, scatter)


@jit(0)
def _log_joint(program: Program, rows: Rows, held: Array, x: Array) -> tuple[Array, ...]:
    """The log-likelihood plus the written log-prior, its gradient, and the discrete posterior."""

    def summed(x: Array) -> tuple[Array, Array]:
        z, phi = x[: program.size], jnp.concatenate([x[program.size :], held])

        def at(level: Values) -> Array:
            likelihood = program.log_likelihood(program.values(z, phi, level), rows).sum()
            return program.log_prior(z, phi, level) + log_shared_prior(program, phi) + likelihood

        joint = jax.vmap(at)(levels) if (levels := joint_levels(program)) else at({})[None]
        return jax.nn.logsumexp(joint), jax.nn.log_softmax(joint)

    (value, log_weights), gradient = jax.value_and_grad(summed, has_aux=True)(x)
    return value, gradient, log_weights
