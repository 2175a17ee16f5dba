"""The evidence of all tasks under a Gaussian process prior, and its gradient.

The shared weights couple the tasks. Given a Gaussian posterior for those, tasks are independent
again, so the evidence is found as a variational lower bound, in two passes over them: one for that
posterior and one for the gradient. The bound is the evidence itself if all tasks have one scale
and every label is dense, except that with many tasks one small trace in it is estimated.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient
from jax.scipy.linalg import cho_solve, solve_triangular
from jax.scipy.special import logsumexp
from jaxtyping import Float

from ...data.tasks import Rows
from ...kernels import kalman
from ...kernels.axes import AnyArray
from ...kernels.scale_mixture import Level, Shift, Spectrum
from ...runtime.compilation import jit
from . import periods
from .components import Rounding
from .levels import Levels, level_sums
from .observations import Working, observe
from .prior import SharedWeights
from .problem import PROBES, Problem
from .process import Process


class Scales(NamedTuple):
    """Each task's posterior of the log of its scale, on quadrature nodes."""

    nodes: Float[AnyArray, "*task node"]
    weights: Float[AnyArray, "*task node"]


class Whitened(NamedTuple):
    """One task's columns, whitened against its processes in time and its noise.

    Attributes:
        own: `Z`, or a matrix with the same `Z Z'`.
        shared: `X` beside the response, or combinations of those.
        errors: The rounding error, after probes of the uncertainty in the sparse labels' levels.
        shift: `Z A`, if the coefficients are correlated with the scale.
        level: `Z l`, if there are modes.
        scatter: The squares of the rounding errors between copies of a row.
        rows: As for `Observed`.
        constant: The evidence's other terms.
    """

    own: Float[Array, "row coefficient"]
    shared: Float[Array, "row weight"]
    errors: Float[Array, "row probe"]
    shift: Float[Array, "row shift"] | None
    level: Float[Array, " row"] | None
    scatter: Array
    rows: Array
    constant: Array

    def rotated(self, process: Process, scales: Scales) -> tuple[Array, Array, Array, Array]:
        """`Z` in its eigenvectors; and at each node the precision, its shrinkage along each, and a
        vector `t` for the level.

        `inv(V)` is the sum over nodes of `precision I - Z diag(shrinkage) Z' - t t'`.
        """
        eigenvalues, axes = jnp.linalg.eigh(self.own.T @ self.own)
        nodes, own, prior = jnp.asarray(scales.nodes), self.own @ axes, process.scale_prior
        precision = jnp.exp(-2 * nodes) * scales.weights
        shrinkage, of_level = prior.shrinkage(nodes, jnp.abs(eigenvalues)), own[:, :0].T
        if self.level is not None:
            left = self.level - (shrinkage * (self.level @ own)) @ own.T
            factor = precision * prior.level_shrinkage(nodes, jnp.abs(left @ self.level))
            of_level = jnp.sqrt(factor)[:, None] * left
        return own, precision, precision[:, None] * shrinkage, of_level


def whitened(
    process: Process,
    levels: Levels,
    problem: Problem,
    rows: Rows,
    working: Working | None,
    combinations: Float[Array, "weight+1 combination"] | None = None,
) -> Whitened:
    process = process.of_kind(process.inputs(rows.columns).kind[0])
    x, observed = process.inputs(rows.columns), observe(process, rows, working, 0.0)
    response, probes = observed.response - process.offset(x), jnp.zeros((len(rows.real), 0))
    if process.terms.sparse:
        response -= level_sums(x, levels.mean[:, None])[:, 0]
        probes = level_sums(x, levels.sd[:, None] * problem.probes)
    own, shared = process.own_design(x), jnp.column_stack([process.shared_design(x), response])
    shared = shared if combinations is None else shared @ combinations
    model = process.state_space(x, observed.variance / observed.weights)
    error, scatter = process.get(Rounding).errors(rows.weights)
    stacked = jnp.column_stack([own, shared, probes, error])
    white, log_determinant, _ = kalman.whiten(model, rows.real, stacked)
    own, shared, errors = jnp.split(white, np.cumsum([own.shape[1], shared.shape[1]]), axis=1)
    shift, level = (
        None if loadings is None else own[:, : loadings.shape[-1]] @ loadings.T
        for loadings in (process.scale_loadings, process.level_loadings)
    )
    if len(own) < own.shape[1]:  # only `Z Z'` matters, and a square root of it is smaller
        gram = own @ own.T
        jitter = 100 * jnp.finfo(gram.dtype).eps * jnp.diag(jnp.diag(gram) + 1)
        own = jnp.linalg.cholesky(gram + jitter)
    scatter, constant = (scatter / observed.variance).sum(), observed.log_jacobian - log_determinant
    return Whitened(own, shared, errors, shift, level, scatter, observed.rows, constant)


@jit()
def normal_equations(
    problem: Problem, theta: Array, rows: Rows, working: Working | None, scales: Scales
) -> Array:
    """A chunk's `X' inv(V) [X y]`, averaged over its tasks' scales, with one more row."""
    process, levels, _ = problem.unpack(theta)

    def one(rows: Rows, working: Working | None, scales: Scales) -> tuple[Array, Array, Array]:
        found = whitened(process, levels, problem, rows, working)
        shared, (own, precision, shrinkage, of_level) = found.shared, found.rotated(process, scales)
        along, levelled, shifted = own.T @ shared, of_level @ shared, jnp.zeros(shared.shape[1])
        if found.shift is not None:
            shifts = process.scale_prior.shifts(jnp.asarray(scales.nodes), found.shift.shape[1])
            moved = shifts @ found.shift.T
            shifted = precision @ moved @ shared - (shrinkage * (moved @ own)).sum(axis=0) @ along
            shifted -= (of_level * moved[: len(of_level)]).sum(axis=1) @ levelled
        explained = jnp.vstack([jnp.sqrt(shrinkage.sum(axis=0))[:, None] * along, levelled])
        return jnp.sqrt(precision.sum()) * shared, explained, shifted

    *parts, shifted = jax.vmap(one)(rows, working, scales)
    whole, explained = (x.reshape(-1, x.shape[2]) for x in parts)
    return (whole.T @ whole - explained.T @ explained).at[:, -1].add(-shifted.sum(axis=0))


class Solution(NamedTuple):
    """The weights' posterior, as in `ProcessPrior` and `Levels`.

    Attributes:
        with_periods: The same, with a root for the errors of the weights and the times together.
    """

    weights: SharedWeights
    with_periods: SharedWeights
    mean_root: Array | None
    regression: Array | None


@jit()
def solve(
    problem: Problem, theta: Array, gram: Array, of_times: Array | None
) -> tuple[Solution, Array]:
    """With the hyperprior's log-density, the bound's terms that belong to no task, and their
    gradient.
    """
    random = problem.random(len(gram) - 1)
    both, identity = random & random[:, None], jnp.eye(len(random))

    def cholesky(precision: Array) -> Array:
        jitter = 100 * jnp.finfo(gram.dtype).eps * identity * (jnp.diag(precision) + 1)
        return jnp.linalg.cholesky(stop_gradient(precision + jitter))

    def terms(theta: Array) -> tuple[Array, tuple[Array, Solution]]:
        process, _, divergence = problem.unpack(theta)
        centre, prior = problem.weight_prior(process)
        information, prior, centre = gram[:-1, :-1], prior * both, centre * random
        gap = cho_solve((cholesky(information + prior), True), gram[:-1, -1] - information @ centre)
        mean = centre + gap
        regression, kept, of_errors = None, identity, prior
        if of_times is not None:
            regression, added = periods.integrated_out(process, information, of_times)
            kept, of_errors = identity - regression, prior + added
        precision = kept.T @ information @ kept + of_errors
        mean_root = None
        if not problem.penalised:
            mean_root = solve_triangular(cholesky(precision), identity, lower=True).T
        factor = cholesky(jnp.where(both, precision, identity))
        root = solve_triangular(factor, identity * random, lower=True).T
        prior_factor = jnp.linalg.cholesky(jnp.where(both, prior, identity))
        divergence += (gap @ prior @ gap + (root * (of_errors @ root)).sum() - random.sum()) / 2
        divergence += jnp.log(jnp.diag(factor) / jnp.diag(prior_factor)).sum()
        weights = SharedWeights(mean, root), SharedWeights(mean, kept @ root)
        penalty = problem.log_hyperprior(theta)
        return penalty - divergence, (penalty, Solution(*weights, mean_root, regression))

    (value, (penalty, found)), gradient = jax.value_and_grad(terms, has_aux=True)(theta)
    return found, jnp.concatenate([jnp.stack([penalty, value]), gradient])


@jit(1)
def task_terms(
    problem: Problem,
    probed: bool,
    theta: Array,
    weights: SharedWeights,
    places: Array,
    rows: Rows,
    working: Working | None,
) -> tuple[Array, Scales]:
    """A chunk's terms of the bound, followed by their gradient; and its tasks' scales.

    If `probed`, the tasks take turns over blocks of the weights' root, by their `places`.
    """
    roots = root_blocks(weights.root) if probed else jnp.asarray(weights.root)[None]

    def summed(theta: Array) -> tuple[Array, Scales]:
        process, levels, _ = problem.unpack(theta)

        def one(place: Array, rows: Rows, working: Working | None) -> tuple[Array, Scales]:
            own = weights._replace(root=roots[place % len(roots) if probed else 0])
            return task_evidence(process, levels, problem, own, rows, working)

        values, scales = jax.vmap(one)(places, rows, working)
        return values.sum(), scales

    (value, scales), gradient = jax.value_and_grad(summed, has_aux=True)(theta)
    return jnp.append(value, gradient), scales


def root_blocks(root: Float[AnyArray, "weight weight"]) -> Float[Array, "block weight probe"]:
    """Narrow roots whose covariances have the same mean as the whole one has.

    The weights' uncertainty costs each task little of its evidence, but most of the columns that it
    must filter. The columns are mixed first, so that every block bears on every weight.
    """
    blocks = -(-root.shape[1] // PROBES)
    angles = 2 * np.pi * np.outer(*map(np.arange, (root.shape[1], blocks * PROBES)))
    hartley = np.cos(angles / (blocks * PROBES) - np.pi / 4) * np.sqrt(2 / PROBES)
    return jnp.matmul(root, hartley).reshape(len(root), PROBES, blocks).transpose(2, 0, 1)


def task_evidence(
    process: Process,
    levels: Levels,
    problem: Problem,
    weights: SharedWeights,
    rows: Rows,
    working: Working | None,
) -> tuple[Array, Scales]:
    """One task's term of the bound, and its scale."""
    # The expected square of `y - X beta` is the squared norm of `[X y] @ moments`.
    moments = jax.scipy.linalg.block_diag(weights.root, jnp.ones((1, 1)))
    moments = moments.at[:-1, -1].set(-weights.mean)
    found = whitened(process, levels, problem, rows, working, moments)
    own, shared, errors, shift, level, scatter, n, constant = found
    residuals, gram = jnp.hstack([errors, shared]), own.T @ own
    # Eigenvectors have no derivative where eigenvalues tie. So they are held fixed, and the
    # change in the matrix, which is zero in value, enters to first order.
    eigenvalues, axes = jnp.linalg.eigh(stop_gradient(gram))
    change = axes.T @ (gram - stop_gradient(gram)) @ axes
    off_diagonal = change * (1 - jnp.eye(len(change)))
    projected = axes.T @ (own.T @ residuals)
    cross, eigenvalues = projected @ projected.T, jnp.abs(eigenvalues) + jnp.diag(change)
    squares = (residuals**2).sum() + scatter
    task = Spectrum(n, squares, eigenvalues, jnp.diag(cross))
    if shift is not None:
        along, response = shift.T @ own @ axes, projected[:, -1]
        moved = Shift(residuals[:, -1] @ shift, shift.T @ shift, response, along)
        task = task._replace(shift=moved)
    if level is not None and shift is not None:
        columns = jnp.column_stack([level, shift])
        along_columns = jnp.hstack([axes.T @ (own.T @ columns), projected])
        products = jnp.append(level @ columns, level @ residuals)
        task = task._replace(level=Level(products, along_columns, off_diagonal))
    nodes, log_terms = process.scale_prior.quadrature(task)
    shrinkage = process.scale_prior.shrinkage(nodes, eigenvalues) * jnp.exp(-nodes)[:, None]
    log_terms -= ((shrinkage @ (cross * off_diagonal)) * shrinkage).sum(axis=1) / 2
    if shift is not None:
        shifted = process.scale_prior.shifts(nodes, len(along)) @ along
        both = ((shrinkage * shifted) @ off_diagonal) * shrinkage * (shifted - 2 * response)
        log_terms -= both.sum(axis=1) / 2
    value = jnp.where(rows.real.any(), logsumexp(log_terms) + constant, 0.0)
    return value, Scales(nodes, jax.nn.softmax(log_terms))
