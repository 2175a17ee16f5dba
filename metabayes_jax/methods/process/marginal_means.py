"""A row's expected value averaged over tasks, under draws of what all tasks share."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from ...data.tasks import Rows
from ...kernels.normal_points import sobol_normal
from ...model.program import Program, terms_of
from . import working
from .bounds import Bounds, Extremes
from .components import Modes
from .inputs import Columns
from .levels import level_positions
from .members import Member, each_member, prior_log_weights
from .posterior import Marginals
from .prior import ProcessPrior
from .process import find
from .target import Target

_DRAWS, _NODES = 1024, 16


def marginal_means(
    program: Program, prior: ProcessPrior, columns: Columns
) -> Float[Array, " draw"]:
    """Of one row. Every row meets the same draws, so a sum of rows has the right spread."""
    rows = Rows(dict(columns), {"y": jnp.zeros(1, bool)})
    if prior.means is not None:
        rows = prior.means.in_task(rows, None)
    # Modes hold the kinds' shares fixed, so only the fit before them knows the mean's error.
    plain = prior.stationary if prior.stationary and find(prior.components, Modes) else prior
    roots = plain.weights.root if plain.mean_root is None else plain.mean_root[None]
    prior = prior._replace(stationary=None)

    def one(member: Member) -> tuple[Marginals, Array, tuple[Array, ...]]:
        process, own = member.prior.process, member.rows
        found = working.at_mean_weights(
            member.prior, own, working.start(program, prior.params, own)
        )
        v, (mean, variance, noise) = found.coefficients, found.marginals()
        shared, beyond, *_ = process.extrapolation(x := process.inputs(own.columns))
        variance = jnp.maximum(variance - v.prior_variance * (beyond**2).sum(), 0.0)
        common = member.prior.levels.error_design(x, shared)[0], beyond[0], _levels(member)
        return Marginals(mean, variance, noise), v.log_terms, common

    marginals, log_terms, (shared, beyond, levels) = each_member(program, prior, rows, None, one)
    of_kinds = prior_log_weights(program, prior, rows, True)
    log_weights = jax.nn.log_softmax(log_terms) + of_kinds[prior.members[1], None]
    shared, beyond = shared[:: prior.kinds], beyond[:: prior.kinds]
    draw_of = jnp.arange(_DRAWS) % prior.draws
    loadings = jnp.hstack([(shared[:, None] @ roots)[:, 0], beyond])
    shifts = (loadings[draw_of] * _standard(loadings.shape[1])).sum(axis=1) + levels[0]
    bounds = Bounds.of(prior, Extremes.of(prior, rows, None), marginals.mean.min()[None])
    target = Target(program, prior, bounds)

    def mean_at(draw: Array, shift: Array) -> Array:
        members = draw * prior.kinds + np.arange(prior.kinds)
        mean, variance, noise = (x[members].reshape(-1, 1) for x in marginals)
        variance += noise * (terms_of(program).noise is not None)  # a link's is part of it already
        draws = jnp.full(len(mean), draw)
        means, _ = target.moments(rows.columns, draws, mean + shift, variance, _NODES)
        return jax.nn.softmax(log_weights[members].ravel()) @ means[:, 0]

    return jax.vmap(mean_at)(draw_of, shifts)


def _standard(size: int) -> Float[np.ndarray, "draw coordinate"]:
    """Antithetic and quasi-random, in an order that owes nothing to the hyperparameters' draws."""
    half = np.random.default_rng(0).permutation(sobol_normal(_DRAWS // 2, size, 0.5))
    return np.vstack([half, -half])


def _levels(member: Member) -> Float[Array, " draw"]:
    """The errors in the known levels of the sparse labels. Each level has draws of its own."""
    process, levels = member.prior.process, member.prior.levels
    terms, x = process.terms, process.inputs(member.rows.columns)
    if not terms.sparse:
        return jnp.zeros(_DRAWS)
    label, coefficient = np.array(terms.sparse_effects).T
    known = x.labels[0, label] < np.array([terms.labels[i].levels for i in label])
    at = level_positions(terms, x.labels)[0]
    errors = jax.vmap(lambda i: jax.random.normal(jax.random.key(i), (_DRAWS,)))(at)
    return (known * jnp.asarray(levels.sd)[at] * x.linear[0, coefficient]) @ errors
