"""The uncertainty in a grid's prior: the posterior of the params, and of its mean and spread.

Free weights have no handy posterior. So this one is that of a mixed model, whose latents are
Gaussian in the grid's coordinates. Its evidence reweights a few points of each task's posterior.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.linalg import block_diag
from scipy.special import log_softmax

from ...data.chunks import Chunk, chunks, preload
from ...data.tasks import Rows
from ...fitting.matrices import definite_inverse, floored_inverse, upper_root
from ...fitting.mixed.earlier import continued
from ...fitting.mixed.empirical_bayes import find_optimum
from ...fitting.mixed.factors import FEW_PARAMS
from ...fitting.mixed.hyperprior import Parameterisation, Scaling, param_scales
from ...fitting.mixed.marginal import MarginalLikelihood, TaskEvidence
from ...fitting.mixed.posterior import sample_posterior
from ...fitting.mixed.sampled import KinkedLikelihood
from ...fitting.training import Training
from ...kernels.axes import AnyArray, impossible_if_undefined, systematic, take
from ...model.program import Program
from ...model.series import map_points
from ...model.sites import Values
from ...model.structure import roughness
from ...runtime.devices import epsilon, total
from .params import PosteriorPoints, information, mean_responses, posterior_points
from .points import PlacedAxes, log_likelihood_at
from .prior import GridPosterior, Shape
from .table import LikelihoodTable

_WIDER = 1.5  # the points are drawn under this multiple of the prior's variance
_TASK_POINTS = (64, 128, 256)  # of each task, for up to 1, 2 and more dimensions
_SHAPE_POINTS = 128
_DRAWS, _LARGE_GRID = (16, 8), 4096  # of the params, on a grid of up to so many points and beyond


class _Drawn(NamedTuple):
    """Points of the tasks' posteriors, led by (task, point).

    Attributes:
        points: Their listed latents, their `z` and the tasks' rows, if there are params.
        gaps: Their coordinates, less the mean of their group.
        log_weights: Over the density that they were drawn under; and the likelihood, if it moves.
        z_slopes: The points move with the params, as an intercept does with a slope.
        responses: How each task's coordinates move besides, as for a feature that differs by task.
        root: Turns the placed coordinates into `z`.
    """

    points: tuple[Values, AnyArray, Rows] | None
    n_rows: AnyArray
    gaps: AnyArray
    log_weights: AnyArray
    z_slopes: AnyArray
    responses: AnyArray
    root: AnyArray
    cell_variance: AnyArray


def parameter_posterior(
    table: LikelihoodTable,
    axes: PlacedAxes,
    weights: np.ndarray,
    within: np.ndarray,
    training: Training,
    earlier_slopes: AnyArray | None = None,
) -> GridPosterior | None:
    """None for a network's params.

    `within` is the sampling covariance of a task's own estimate. `earlier_slopes` are the
    `z_slopes` of any earlier tasks.
    """
    program, grid, phi = table.program, table.grid, table.phi
    if phi.size > FEW_PARAMS:
        return None
    (means, between), size = grid.moments(weights), grid.coordinates.shape[1]
    gaps, cell = grid.coordinates - means, 3 * grid.cell_covariance()
    covariance = _WIDER * between + cell
    log_density = -(gaps @ np.linalg.inv(covariance) * gaps).sum(axis=1) / 2
    with np.errstate(divide="ignore"):
        log_prior = log_softmax(log_density + grid.log_volumes + grid.log_masses(np.log(weights)))
    draws = posterior_points(table, log_prior, _TASK_POINTS[np.clip(size - 1, 0, 2)])
    chosen, shares = draws
    z_slopes, param_unit = _param_coordinates(table, draws, axes)
    z_slopes = z_slopes if earlier_slopes is None else np.asarray(earlier_slopes)
    with np.errstate(divide="ignore"):
        log_weights = np.log(shares) - log_density[chosen]
    if phi.size:
        log_weights -= draws.log_likelihoods(table)
    responses = _responses(table, draws, axes, z_slopes, between + cell)

    def prepared(part: Chunk) -> Chunk:
        at = part.places
        points = (*take((grid.listed, grid.z), chosen[at]), part.rows) if phi.size else None
        slopes, root = (np.tile(matrix, (len(at), 1, 1)) for matrix in (z_slopes, axes.root))
        rows, variance = part.rows.weights.sum(axis=1), np.tile(np.diag(cell), (len(at), 1))
        drawn = points, rows, gaps[chosen[at]], log_weights[at]
        return Chunk(at, _Drawn(*drawn, slopes, responses[at], root, variance))

    unit = upper_root(within * training.task_size)
    centre, contrasts, _ = table.param_prior
    scaling = Scaling(
        origin=np.zeros(size),
        unit=unit,
        max_sd=3 * np.sqrt(np.diag(covariance)) / np.abs(np.diag(unit)),
        params=phi,
        param_centre=centre,
        param_scale=param_scales(phi - centre, param_unit),
        log_params=program.params.constrained,
        task_size=training.task_size,
        contrasts=block_diag(np.zeros((size, size)), contrasts) if contrasts.size else None,
        param_unit=param_unit,
        contrast_centre=centre,
    )
    kind = KinkedLikelihood if phi.size and roughness(program) else MarginalLikelihood
    evidence = _ReweightedEvidence(program if phi.size else None)
    parts = preload(map(prepared, chunks(table.tasks, 4 * chosen.shape[1])))
    layout = Parameterisation(size, 1, True)
    likelihood = kind(evidence, parts, continued(scaling, layout, training), layout, True)
    optimum = find_optimum(likelihood, replace(training, steps=None, checkpoint=None))
    few = _DRAWS[len(weights) > _LARGE_GRID]
    found = sample_posterior(program, likelihood, optimum.theta, few, training.confounding)
    shape = _shape(table, weights, means, log_prior, len(found.sample.params))
    param_draws = None if found.params is None else _matched(found.params, found.sample.params)
    return GridPosterior(found.sample, param_draws, z_slopes, shape)


def _matched(few: np.ndarray, many: AnyArray) -> np.ndarray:
    """With each column's mean and SD in `many`, which so few draws could miss by a tenth."""
    ratio = many.std(axis=0) / np.maximum(few.std(axis=0), np.finfo(few.dtype).tiny)
    return np.asarray(many.mean(axis=0) + (few - few.mean(axis=0)) * ratio)


def _param_coordinates(
    table: LikelihoodTable, draws: PosteriorPoints, axes: PlacedAxes
) -> tuple[np.ndarray, np.ndarray | None]:
    """How the best `z` moves with `phi`; and units for `phi`, if the model has not scaled it."""
    n, real = len(table.phi), ~table.program.params.constrained
    if not real.any():
        return np.zeros((n, len(axes.mean))), None
    whole = information(table, draws, axes.root)
    slopes = real[:, None] * -whole[:n, n:] @ definite_inverse(whole[n:, n:])
    if table.program.traits.standardised:
        return slopes @ axes.root.T, None
    unit, block = np.eye(n), np.ix_(real, real)
    rows = total(table.tasks.counts.sum())
    left = (whole[:n, :n] + slopes @ whole[n:, :n]) / rows
    # A direction in which the latents can undo a param has only rounding error left.
    own = np.sqrt(np.diag(whole)[:n][real].clip(1e-300) / rows)
    unit[block] = upper_root(floored_inverse(left[block], own, 1e3 * epsilon()))
    return slopes @ axes.root.T, unit


def _responses(
    table: LikelihoodTable,
    draws: PosteriorPoints,
    axes: PlacedAxes,
    z_slopes: np.ndarray,
    covariance: np.ndarray,
) -> np.ndarray:
    """How each task's posterior mean moves with `phi`, while all points move by `z_slopes`."""
    n, d = z_slopes.shape
    if not z_slopes.size:
        return np.zeros((len(table.tasks), n, d))
    found = mean_responses(table, draws, axes.root, np.linalg.inv(covariance)[-d:, -d:])
    return found[:, :n] + np.linalg.solve(axes.root, z_slopes.T).T @ found[:, n:]


def _shape(
    table: LikelihoodTable, weights: np.ndarray, means: np.ndarray, log_prior: np.ndarray, n: int
) -> Shape:
    grid = table.grid
    (chosen,) = systematic(weights[None], _SHAPE_POINTS)
    gaps = grid.coordinates[chosen] - means[chosen]
    gaps -= gaps.mean(axis=0)
    root = np.linalg.cholesky(gaps.T @ gaps / len(gaps) + 1e-6 * grid.cell_covariance())
    groups, log_weights = grid.groups[chosen], np.zeros((1, 1))
    if grid.groups.any():
        # The groups' shares are as if counted among the tasks whose groups are known.
        present, which, counts = np.unique(groups, return_inverse=True, return_counts=True)
        known = _classified_tasks(table, log_prior) * counts / counts.sum() + 1 / len(present)
        shares = np.random.default_rng(0).dirichlet(known, n)
        log_weights = np.log(shares[:, which] / counts[which] + 1e-300)
    return Shape(chosen, means[chosen], np.linalg.solve(root, gaps.T).T, log_weights)


def _classified_tasks(table: LikelihoodTable, log_prior: np.ndarray) -> float:
    """The number of tasks, times the share of their groups' variance that the rows explain."""
    n, groups = table.n_tasks, table.grid.groups[-1] + 1
    blocks = (w.reshape(len(w), groups, -1).sum(axis=2) for w, _ in table.posteriors(log_prior))
    chances = np.concatenate([*blocks])
    mean, squares = total((chances.sum(axis=0) / n, (chances**2).sum() / n))
    return n * float((squares - mean @ mean + 1e-9) / (1 - mean @ mean + 1e-9))


@dataclass(frozen=True)
class _ReweightedEvidence:
    """With no params there is no need of the program, so all such models share compiled code."""

    program: Program | None

    def __call__(
        self, chunk: _Drawn, scaling: Scaling, mean: Array, root: Array, phi: Array
    ) -> TaskEvidence:
        # A prior much narrower than a cell would miss every point.
        factor = jnp.linalg.cholesky(root @ root.T + jnp.diag(chunk.cell_variance[0]))
        own = (phi - scaling.params) @ chunk.responses
        moved = chunk.gaps + jnp.pad(own, [(0, 0), (len(mean) - own.shape[1], 0)])[:, None]
        white = (moved - mean) @ jnp.linalg.inv(factor).T
        terms = chunk.log_weights - (white**2).sum(axis=2) / 2 - jnp.log(jnp.diag(factor)).sum()
        if (program := self.program) is not None and chunk.points is not None:
            shifts = (phi - scaling.params) @ chunk.z_slopes[0] + own @ chunk.root[0].T

            def of_task(listed: Values, z: AnyArray, rows: Rows, shift: Array) -> Array:
                at = partial(log_likelihood_at, program, phi=phi, rows=rows)
                return map_points(program, rows, at, listed, z + shift)

            terms += jax.vmap(of_task)(*chunk.points, shifts)
        evidence = jax.nn.logsumexp(impossible_if_undefined(terms), axis=1)
        return TaskEvidence(evidence, jnp.ones_like(evidence), jnp.asarray(chunk.n_rows))
