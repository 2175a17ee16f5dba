"""The pooled fit: one value of the latents and params for the rows of all tasks together.

It standardises the hyperprior, starts small gradient-based models, and is the baseline of complete
pooling. A linear-Gaussian model has it in closed form, as least squares.
"""

import math
from collections.abc import Callable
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
from ..model.row_latents import joint_values
from ..model.sites import Values
from ..model.written import log_shared_prior, written_gaussian
from ..runtime.compilation import jit
from ..runtime.devices import span, total
from ..runtime.optimisation import minimize
from .bfgs import BFGS, Iterate, Objective
from .matrices import definite_inverse, floored_inverse, upper_root
from .mixed.factors import FEW_PARAMS
from .mixed.hyperprior import PARAM_SCALE, SD_SCALE, Scaling, param_scales
from .separation import link_contrasts, log_f, log_f_curvature, log_f_gradient
from .training import Training

ROWS = 1024
_SERIES_ROWS = 64
_STARTS = 32
_MOST_LEVELS = 4096


class PooledFit(NamedTuple):
    z: np.ndarray
    params: np.ndarray
    contrasts: np.ndarray | None  # the `link_contrasts`


class Derivatives(NamedTuple):
    """Of the log-likelihood: minus the Hessian is `information`, and the rows' squared scores add
    up to `scatter`.
    """

    value: Array
    gradient: Array
    information: Array
    scatter: Array


class _SlopeCoordinates(NamedTuple):
    """Coordinates for `phi` about the pooled fit, the same at any origin and in any units.

    A ready model standardises its columns. In a user's own function, the slope on a calendar year
    is almost collinear with the intercept, and the slope on seconds is tiny.

    Attributes:
        regular: The params in which the log-likelihood is about quadratic. The rest have unit 1.
        origin_slope: How the best `z` moves with `phi`.
        unit: A root of the inverse information that one row has of `phi`, when `z` moves so.
    """

    regular: np.ndarray
    origin_slope: np.ndarray
    unit: np.ndarray


@np.errstate(all="ignore")
def fit_pooled(
    program: Program,
    rows: Rows,
    z: np.ndarray,
    phi: np.ndarray,
    *,
    link_rows: Rows | None = None,
    root: np.ndarray | None = None,
) -> PooledFit:
    """The posterior mode, from the best of several starts about `z` and `phi`.

    The prior is `root` times standard Cauchy variables about there, which is robust to data in
    other units; a discrete target adds the log-F prior, with contrasts from `link_rows`. Many
    params stay fixed.
    """
    size, n_free = program.size, _free_params(phi)
    centre = np.append(z, phi[:n_free])
    basis = diags_array(_widths(program, phi)[: len(centre)]) if root is None else root
    log_scale = np.append(program.latents.constrained, program.params.constrained[:n_free])
    given, no_contrasts = (program, jax.device_put(rows), phi[n_free:]), np.zeros((0, len(centre)))

    def terms(u: np.ndarray) -> Derivatives:
        return jax.device_get(pooled_derivatives(*given, centre + basis @ u))

    def objective(
        u: np.ndarray, weight: float = 1.0, contrasts: np.ndarray = no_contrasts
    ) -> tuple[float, np.ndarray]:
        value, gradient, *_ = terms(u)
        value = value + log_f(contrasts @ u) - weight * np.log1p(u**2).sum()
        cauchy = weight * 2 * u / (1 + u**2)
        return value, gradient @ basis + log_f_gradient(contrasts, u) - cauchy

    def maximise(
        start: np.ndarray, weight: float = 1.0, contrasts: np.ndarray = no_contrasts
    ) -> Iterate:
        def curvature(u: np.ndarray) -> np.ndarray:
            prior = weight * np.diag(2 / (1 + u**2)) + log_f_curvature(contrasts, u)
            return basis.T @ terms(u).information @ basis + prior

        bound = partial(objective, weight=weight, contrasts=contrasts)
        bfgs = BFGS(bound, curvature, np.where(log_scale, 2 / basis.diagonal(), np.inf), 1e-4)
        return bfgs.maximise(start, 100).carry

    def split(mode: Iterate) -> list[np.ndarray]:
        return np.split(np.append(centre + basis @ mode.position, phi[n_free:]), [size])

    starts = _best_starts(objective, size, n_free)
    starts.append(maximise(starts[0], weight=0.0).position)
    best = max(map(maximise, starts), key=lambda mode: round(float(mode.value), 2))
    contrasts = link_contrasts(program, link_rows or rows, *split(best))
    if contrasts is not None:
        best = maximise(best.position, contrasts=contrasts[: len(centre), : len(centre)] @ basis)
    z, phi = split(best)
    return PooledFit(z, phi, contrasts)


@np.errstate(all="ignore")
def written_mode(
    program: Program, rows: Rows, z: np.ndarray, phi: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, dict[str, int | bool]]:
    """The mode under the model's own prior: `z`, `phi`, log-weights of `joint_levels`, and `info`.

    All params move, by L-BFGS, since a network may have too many for a Hessian.
    """
    centre, widths, rows = np.append(z, phi), _widths(program, phi), jax.device_put(rows)

    def objective(u: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient, _ = jax.device_get(_log_joint(program, rows, centre + widths * u))
        return float(value), gradient * widths

    def loss(u: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = objective(u)
        return (-value, -gradient) if np.isfinite(value + gradient.sum()) else (1e100, 0 * u)

    lbfgs = partial(minimize, loss, options={"maxiter": 500, "ftol": 1e-12})
    starts = _best_starts(objective, len(z), len(phi))
    starts.append(lbfgs(starts[0]).x)
    best = min(map(lbfgs, starts), key=lambda end: round(float(end.fun), 2))
    x, info = centre + widths * best.x, {"steps": int(best.nit), "converged": bool(best.success)}
    return x[: len(z)], x[len(z) :], np.asarray(_log_joint(program, rows, x)[2]), info


def _best_starts(objective: Objective, latents: int, params: int) -> list[np.ndarray]:
    """The best two of several random moves of the latents, in standard units."""
    moves = np.random.default_rng(0).normal(size=(_STARTS, latents + params))
    moves[0], moves[:, latents:] = 1e-4 * moves[0], 0
    values = np.array([v + 0 * g.sum() for v, g in map(objective, moves)])
    if not (possible := np.isfinite(values).sum()):
        raise DataError(
            "The rows are impossible under every value drawn from the written prior. Check "
            "the target's range, or widen the priors in the model."
        )
    return list(moves[np.argsort(-np.nan_to_num(values, nan=-np.inf))[: min(2, possible)]])


def _widths(program: Program, phi: np.ndarray) -> np.ndarray:
    """How far `z` and `phi` may lie from their written values."""
    sd = written_gaussian(program, phi, diagonal=True).root
    return np.append(sd, PARAM_SCALE * np.maximum(np.abs(phi), 1))


def _free_params(phi: np.ndarray) -> int:
    """How many params the fit moves: all, or none of a network's."""
    return len(phi) if len(phi) <= FEW_PARAMS else 0


def pooled_scaling(program: Program, training: Training) -> Scaling:
    """The scaling of any smooth model, from the pooled fit to a sample of the rows."""
    phi, size, rows = training.params, program.size, sample_rows(training.tasks, ROWS)
    written, n_free = written_gaussian(program, phi, diagonal=True), _free_params(phi)
    derivatives, n = partial(pooled_derivatives, program, rows, phi[n_free:]), rows.weights.sum()
    # Latents that keep their written prior are standard normal, and are left so.
    learned = np.arange(size) < size - program.latents.kept.size
    free = learned & ~np.isin(np.arange(size), [*training.confounding.places(program)])
    real = ~program.params.constrained[:n_free]

    def fitted(root: np.ndarray) -> tuple[PooledFit, _SlopeCoordinates, np.ndarray, np.ndarray]:
        fit = fit_pooled(program, rows, written.mean, phi, link_rows=training.tasks.rows, root=root)
        x = np.append(fit.z, fit.params[:n_free])
        information, scatter = (np.asarray(part, float) for part in derivatives(x)[2:])
        # The quasi-likelihood dispersion: pooled counts vary more than a Poisson allows.
        inverse = definite_inverse(information[:size, :size])
        dispersion = max(np.vdot(inverse, scatter[:size, :size]) / size, 1.0)
        # A written prior that conflicts with the data says nothing about scale.
        plausible = np.maximum(written.root, np.abs(fit.z - written.mean))
        slopes = _slope_coordinates(
            derivatives, x, information, n * dispersion, free, real, plausible
        )
        return fit, slopes, information[:size, :size] / n / dispersion, plausible

    root = np.diag(_widths(program, phi)[: size + n_free] * np.append(free, np.ones(n_free)))
    fit, slopes, information, plausible = fitted(root)
    if whitened := slopes.regular.any() and not program.traits.standardised:
        # The prior of that fit depended on the features' origins and units. This one's does not.
        root[size:, size:] = np.where(slopes.regular, PARAM_SCALE * slopes.unit, root[size:, size:])
        root[:size, size:] = slopes.origin_slope @ root[size:, size:]
        fit, slopes, information, plausible = fitted(root)
    # Where the rows say little of a latent, its written prior centres those of its mean and SD.
    # A ready model's written priors are wide, and are no one's belief.
    believed = not program.traits.standardised
    widest = plausible / SD_SCALE if believed else plausible
    covariance = definite_inverse(information + np.diag(widest**-2))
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
        written_sd=plausible if believed else None,
    )


def _slope_coordinates(
    derivatives: Callable[[np.ndarray], Derivatives],
    x: np.ndarray,
    information: np.ndarray,
    rows: float,
    free: np.ndarray,
    real: np.ndarray,
    plausible: np.ndarray,
) -> _SlopeCoordinates:
    """At the pooled fit `x` to so many `rows`, where `information` is minus the Hessian.

    `free` are the latents that may move, by about `plausible`; `real` the unconstrained params.
    """

    def log_likelihood(at: np.ndarray) -> float:
        return float(derivatives(at).value)

    size, here = len(free), log_likelihood(x)
    # On a plateau, as for degrees of freedom that are large, the information is no guide to units.
    steps = np.diag(np.abs(np.diag(information)).clip(1e-300) ** -0.5)[size:]
    falls = [2 * here - log_likelihood(x + s) - log_likelihood(x - s) for s in steps[real]]
    regular = real.copy()
    regular[real] = (np.array(falls) > 0.5) & (np.array(falls) < 2)
    latents, params = np.flatnonzero(free), size + np.flatnonzero(real)
    # A floor and not a ridge, which would count as information on a slope that is far from zero.
    inverse = floored_inverse(information[np.ix_(latents, latents)], 1 / plausible[free], 1.0)
    origin_slope, unit = np.zeros((size, len(real))), np.eye(len(real))
    origin_slope[np.ix_(free, real)] = -inverse @ information[np.ix_(latents, params)]
    left = information[size:, size:] + information[size:, :size] @ origin_slope
    block = np.ix_(regular, regular)
    unit[block] = upper_root(rows * definite_inverse(left[block]))
    return _SlopeCoordinates(regular, origin_slope, unit)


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
    sites = program.latents.discrete
    if math.prod(len(x.levels or ()) ** math.prod(x.shape) for x in sites.values()) > _MOST_LEVELS:
        raise ModelError(f"The discrete latents have more than {_MOST_LEVELS:,} joint values.")
    return joint_values(sites)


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
def _log_joint(program: Program, rows: Rows, x: Array) -> tuple[Array, ...]:
    """The log-likelihood plus the written log-prior, its gradient, and the discrete posterior."""

    def summed(x: Array) -> tuple[Array, Array]:
        z, phi = x[: program.size], x[program.size :]

        def at(level: Values) -> Array:
            likelihood = program.log_likelihood(program.values(z, phi, level), rows).sum()
            return program.log_prior(z, phi, level) + log_shared_prior(program, phi) + likelihood

        joint = jax.vmap(at)(levels) if (levels := joint_levels(program)) else at({})[None]
        return jax.nn.logsumexp(joint), jax.nn.log_softmax(joint)

    (value, log_weights), gradient = jax.value_and_grad(summed, has_aux=True)(x)
    return value, gradient, log_weights
