"""The Laplace approximation at a task's mode, corrected by importance sampling."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient
from jax.scipy.special import logsumexp

from ..data.tasks import Rows
from ..kernels.newton import Mode, find_mode, laplace_evidence
from ..model.program import Program
from ..priors.gaussian import GaussianPrior, Gaussians
from .gaussian import GaussianBelief, conflict, needs_written, whitened_density
from .results import Adapted

POINTS = 1024
_MISSED = 0.01  # nats of a written prior's mass that the points may miss


def posterior(program: Program, prior: GaussianPrior, rows: Rows) -> Adapted:
    flat, phis = prior.flat(), prior.flat_params()
    density = partial(whitened_density, program, rows, written=prior.written)

    def approximate(*gaussian: Array) -> tuple[Mode, Array, Array]:
        mode = find_mode(density(*gaussian), jnp.zeros(program.size))
        factor = jnp.linalg.cholesky(mode.covariance)
        evidence = mode.value + jnp.log(jnp.diag(factor)).sum()
        finite = jnp.isfinite(evidence)
        return mode, jnp.where(finite, evidence, -jnp.inf), jnp.where(finite, factor, 0.0)

    modes, evidence, factors = prior.map(approximate)
    log_evidence = logsumexp(flat.log_weights + evidence)
    whitened = Gaussians(flat.log_weights + evidence - log_evidence, modes.position, factors)

    def log_ratio(i: Array, standard: Array) -> Array:
        u = modes.position[i] + factors[i] @ standard
        exact = density(flat.mean[i], flat.root[i], phis[i])(u)
        return exact - modes.value[i] + standard @ standard / 2

    which, standard, log_weights = whitened.points(POINTS)
    ratios = jax.vmap(log_ratio)(which, standard)
    log_weights = jnp.where(jnp.isnan(ratios), -jnp.inf, log_weights + ratios)
    correction = logsumexp(log_weights)
    log_evidence += jnp.where(jnp.isfinite(correction), correction, 0.0)
    mean = flat.mean + jnp.einsum("cij,cj->ci", flat.root, modes.position)
    belief = GaussianBelief(
        *prior.split(Gaussians(whitened.log_weights, mean, flat.root @ factors)),
        # Truncated importance sampling: no weight is over 1 / sqrt(n), which bounds the variance.
        jax.nn.log_softmax(jnp.minimum(log_weights - correction, -np.log(POINTS) / 2)),
        # With no rows the evidence is 1, so any other value is prior mass that the points missed.
        needs_written(program, prior, rows, ~(jnp.abs(log_evidence) < _MISSED)),
    )
    flags = {
        "impossible": ~jnp.isfinite(log_evidence),
        "unconverged": jnp.exp(whitened.log_weights) @ modes.converged < 0.5,
        "conflict": conflict(prior, whitened.log_weights, (modes.position**2).sum(axis=1)),
    }
    return Adapted(belief, log_evidence, flags)


def evidence(
    program: Program, rows: Rows, mean: Array, root: Array, phi: Array
) -> tuple[Array, Array]:
    """The uncorrected log-evidence, differentiable through the mode; and the curvature there."""
    fixed = whitened_density(program, rows, *stop_gradient((mean, root, phi)))
    mode = find_mode(fixed, jnp.zeros_like(mean))
    return laplace_evidence(whitened_density(program, rows, mean, root, phi), mode)
