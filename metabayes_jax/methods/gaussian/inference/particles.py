"""A posterior with several modes, or a curved ridge, as a large importance sample.

The proposal mixes a Student-t at each mode, more of them where those leave mass uncovered, and the
prior. The sample is then resampled to the size of any other belief.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient
from jax.scipy.special import logsumexp

from ....data.tasks import Rows
from ....fitting.gaussians import Gaussians
from ....fitting.mixed.factors import (
    Proposal,
    shares_of,
    spatial_ranks,
    student_points,
    tempered,
    whitened_density,
)
from ....kernels.axes import impossible_if_undefined, take
from ....model.program import Program
from ....model.series import map_points
from ...results import Adapted
from ..prior import GaussianPrior
from .belief import GaussianBelief, Particles, conflict, needs_written
from .importance import POINTS, effective_size
from .modes import search_under

_BLOCKS, _BLOCK = 128, 64  # each block of points is from one Gaussian of the prior
_ENOUGH = 100  # an effective sample size


def posterior(
    program: Program, prior: GaussianPrior, rows: Rows, key: Array, groups: int
) -> Adapted:
    """The belief's `log_importance` has the sample's weights, summed into so many `groups`."""
    flat, phis = jax.tree.map(jnp.asarray, (prior.flat(), prior.flat_params()))
    found = search_under(program, prior, rows)
    assert found is not None
    search = found.extended(len(found.modes.value) // 2)
    factors = search.factors(len(search.modes.value))

    def densities(i: Array, u: Array) -> Array:
        gaussian = flat.mean[i], flat.root[i], phis[i]
        density = whitened_density(program, rows, *gaussian, written=prior.written)
        return impossible_if_undefined(flat.log_weights[i] + map_points(program, rows, density, u))

    def approximate(i: Array) -> tuple[Proposal, Array]:
        proposal = Proposal.of(factors, flat.mean[i], flat.root[i], phis[i])
        log_mass = (densities(i, proposal.mean) + proposal.log_volume)[:-1]
        return proposal, jnp.where(jnp.isfinite(search.modes.value + log_mass), log_mass, -jnp.inf)

    def block(given: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        i, *points = given
        which, u, log_proposal = take(proposals, i).sample(shares_of(log_mass[i]), *points)
        return which, u, densities(i, u) - log_proposal - jnp.log(counts[i] * _BLOCK)

    proposals, log_mass = stop_gradient(jax.lax.map(approximate, jnp.arange(len(phis))))
    gaussian, counts = _allotted(logsumexp(log_mass, axis=1), stop_gradient(flat.log_weights))
    n, size = _BLOCKS * _BLOCK, program.size
    uniform, standard = student_points(n, size)
    points = uniform.reshape(_BLOCKS, _BLOCK), standard.reshape(_BLOCKS, _BLOCK, size)
    which, u, log_weights = jax.lax.map(block, (gaussian, *points))
    z = (flat.mean[gaussian, None] + u @ flat.root[gaussian].mT).reshape(n, size)
    gaussian, which, log_evidence = gaussian.repeat(_BLOCK), which.ravel(), logsumexp(log_weights)
    log_weights = log_weights.ravel() - log_evidence

    # Systematic resampling adds least noise if neighbours in the order lie near each other.
    order = jnp.lexsort((spatial_ranks(n, size), gaussian, which))
    chosen, resampled = _resampled(log_weights, z, order)
    sources = gaussian[chosen].astype(jnp.int32)
    particles = Particles(jnp.ones((), bool), sources, z[chosen], resampled)
    squares = (proposals.mean[gaussian, which] ** 2).sum(axis=1)
    mass, distance = (
        jax.ops.segment_sum(jnp.exp(log_weights) * x, gaussian, len(phis)) for x in (1.0, squares)
    )
    (mean, root, _), never = take(proposals, np.s_[:, 0]), jnp.zeros((), bool)
    mean = flat.mean + jnp.einsum("cij,cj->ci", flat.root, mean)
    at_best = Gaussians(jnp.log(mass + 1e-30), mean, flat.root @ root)
    belief = GaussianBelief(
        *prior.split(at_best),
        logsumexp(log_weights.reshape(groups, -1), axis=1),
        needs_written(program, prior, rows, never),
        particles,
    )
    poor = ~(effective_size(log_weights) > _ENOUGH)
    # Where the prior's own points are enough, they make up for any mode that was missed.
    from_prior = jnp.where(which == len(factors.shares) - 1, log_weights, -jnp.inf)
    flags = dict.fromkeys(("unconverged", "repair", "several modes"), never) | {
        "impossible": ~jnp.isfinite(log_evidence),
        "conflict": conflict(prior, at_best.log_weights, distance / (mass + 1e-30)),
        "poor sample": poor,
        "missed modes": found.missed & ~poor & ~(effective_size(from_prior) > _ENOUGH),
    }
    return Adapted(belief, log_evidence, flags)


def _allotted(log_mass: Array, log_prior: Array) -> tuple[Array, Array]:
    """The Gaussian of each block, and how many blocks each has; or its chance of one, if low."""
    shares = 0.9 * tempered(log_mass) + 0.1 * jax.nn.softmax(log_prior)
    expected = _BLOCKS * shares / shares.sum()
    gaussian = _systematic(expected / _BLOCKS, _BLOCKS)
    return gaussian, jnp.where(expected > 1, jnp.bincount(gaussian, length=len(shares)), expected)


def _resampled(log_weights: Array, z: Array, order: Array) -> tuple[Array, Array]:
    """The ascending positions of `POINTS` points, and their log-weights.

    Distant points are oversampled, since even a light mode may set the SD.
    """
    weights, z = stop_gradient((jnp.exp(log_weights), z))
    squares = (z - weights @ z) ** 2
    chances = weights * jnp.sqrt(1 + (squares / (weights @ squares + 1e-30)).mean(axis=1))
    chosen = jnp.sort(order[_systematic(chances[order] / chances.sum(), POINTS)])
    return chosen, jax.nn.log_softmax(log_weights[chosen] - jnp.log(chances[chosen]))


def _systematic(weights: Array, n: int) -> Array:
    marks = (np.arange(n) + 0.5) / n
    return jnp.searchsorted(jnp.cumsum(weights), marks).clip(max=len(weights) - 1)
