"""The Laplace approximation at a task's mode, corrected by importance sampling or quadrature."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient
from jax.scipy.special import logsumexp

from ....data.tasks import Rows
from ....fitting.gaussians import Gaussians
from ....fitting.mixed.factors import whitened_density
from ....fitting.mixed.hyperprior import Scaling
from ....fitting.mixed.marginal import TaskEvidence
from ....kernels.newton import SOLVER_STEP, Mode, differentiable, find_mode, quadrature_evidence
from ....model.program import Program
from ....model.series import map_points
from ...results import Adapted
from ..prior import GaussianPrior
from .belief import GaussianBelief, conflict, needs_written
from .importance import POINTS, POOR, ImportanceSample
from .modes import flag_several_modes, search_under

_MISSED = 0.01  # nats of a written prior's mass that the points may miss
_WORTH_REPAIR = 100  # an effective sample size


def posterior(program: Program, prior: GaussianPrior, rows: Rows, repair: bool = False) -> Adapted:
    flat, phis = prior.flat(), prior.flat_params()
    search = search_under(program, prior, rows)

    def approximate(*gaussian: Array) -> tuple[Mode, Array, Array]:
        start = jnp.zeros(program.size) if search is None else search.start(*gaussian[:2])
        mode = _mode(program, prior.written, stop_gradient(start), rows, *gaussian)
        factor = jnp.linalg.cholesky(mode.covariance)
        evidence = mode.value + jnp.log(jnp.diag(factor)).sum()
        finite = jnp.isfinite(evidence)
        return mode, jnp.where(finite, evidence, -jnp.inf), jnp.where(finite, factor, 0.0)

    def log_joint(i: Array, u: Array) -> Array:
        gaussian = flat.mean[i], flat.root[i], phis[i]
        density = whitened_density(program, rows, *gaussian, written=prior.written)
        return flat.log_weights[i] + density(u)

    modes, evidence, factors = prior.map(approximate)
    approximation = logsumexp(flat.log_weights + evidence)
    at_modes = Gaussians(flat.log_weights + evidence - approximation, modes.position, factors)
    target = partial(map_points, program, rows, log_joint)
    sample = ImportanceSample.of(target, at_modes, POINTS)
    whitened, log_weights = sample = sample.repaired(target) if repair else sample
    sampled = logsumexp(log_weights)
    log_evidence = jnp.where(jnp.isfinite(sampled), sampled, approximation)
    mean = flat.mean + jnp.einsum("cij,cj->ci", flat.root, whitened.mean)
    belief = GaussianBelief(
        *prior.split(Gaussians(whitened.log_weights, mean, flat.root @ whitened.root)),
        log_weights - sampled,
        # With no rows the evidence is 1, so any other value is prior mass that the points missed.
        needs_written(program, prior, rows, ~(jnp.abs(log_evidence) < _MISSED)),
    )
    used = True if belief.from_written is None else ~belief.from_written
    flags = {
        "impossible": ~jnp.isfinite(log_evidence),
        "unconverged": jnp.exp(at_modes.log_weights) @ modes.converged < 0.5,
        "conflict": conflict(prior, at_modes.log_weights, (modes.position**2).sum(axis=1)),
        "repair": used & (sample.size < _WORTH_REPAIR),
        "poor sample": used & (sample.size < POOR),
    }
    adapted = Adapted(belief, log_evidence, flags)
    return adapted if search is None else flag_several_modes(adapted, search, prior)


@dataclass(frozen=True)
class LaplaceEvidence:
    """An `Evidence` by so many `nodes` on each axis, differentiable through each task's mode."""

    program: Program
    nodes: int

    def __call__(self, chunk: Rows, scaling: Scaling, *gaussian: Array) -> TaskEvidence:
        mean, root, _ = fixed = stop_gradient(gaussian)
        start, longest = jnp.zeros(len(mean)), None
        if self.program.analysis.has_solver:
            # A trial prior may be absurd, so the search starts and stays near the pooled fit.
            design, gap = (jnp.linalg.solve(scaling.unit, x) for x in (root, scaling.origin - mean))
            start = jnp.linalg.solve(design.T @ design + jnp.eye(len(start)), gap @ design)
            longest = SOLVER_STEP / jnp.maximum(2 * jnp.abs(design).max(), 1.0)

        def one(rows: Rows) -> TaskEvidence:
            mode = find_mode(whitened_density(self.program, rows, *fixed), start, longest)
            density = whitened_density(self.program, rows, *gaussian)
            evidence, curvature = quadrature_evidence(density, mode, self.nodes)
            return TaskEvidence(evidence, jnp.trace(curvature) - len(curvature), rows.weights.sum())

        return jax.vmap(one)(chunk)


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _mode(program: Program, written: bool, start: Array, rows: Rows, *gaussian: Array) -> Mode:
    density = whitened_density(program, rows, *gaussian, written=written)
    return find_mode(density, start, SOLVER_STEP if program.analysis.has_solver else None)


@_mode.defjvp
def _mode_derivative(
    program: Program,
    written: bool,
    primals: tuple[Array | Rows, ...],
    tangents: tuple[Array | Rows, ...],
) -> tuple[Mode, Mode]:
    """Reverse mode cannot pass through the search for the mode."""
    mode = _mode(program, written, *primals)

    def moved(rows: Rows, *gaussian: Array) -> Mode:
        return differentiable(whitened_density(program, rows, *gaussian, written=written), mode)[0]

    return mode, jax.jvp(moved, primals[1:], tangents[1:])[1]
