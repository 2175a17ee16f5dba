"""A task's posterior under all draws of the hyperparameters: of its sites, and of each row."""

from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import logsumexp

from ...data.tasks import Rows
from ...kernels.axes import choose_coupled, take
from ...kernels.scale_mixture import covers_posterior
from ...model.program import Program, terms_of
from ..results import Adapted
from . import shocks
from .bounds import Bounds, Extremes
from .components import Scale, Shocks
from .joint_draws import Sampled, joint_draws
from .linear_model import SufficientStatistics, latest_time, sufficient_statistics
from .members import Member, each_member, each_posterior
from .observations import in_time_order
from .posterior import TaskPosterior, linear_coefficients
from .predictor import RowDraws, RowMarginals
from .prior import ProcessPrior
from .sites import ProcessBelief

_SURE = 3.0  # SDs below its mean, which a forecast is sure to reach


class EarlierRows(NamedTuple):
    """All that a task's earlier rows need to leave behind.

    Attributes:
        sums: For `TaskMeans`.
    """

    by_member: SufficientStatistics
    sums: Array | None
    extremes: Extremes


def summarise(
    program: Program, prior: ProcessPrior, rows: Rows, earlier: EarlierRows | None
) -> EarlierRows:
    def one(member: Member) -> SufficientStatistics:
        return sufficient_statistics(member.prior, member.rows, member.earlier)

    by_member = each_member(program, prior, rows, earlier and earlier.by_member, one)
    sums = prior.means and prior.means.sums(rows, earlier and earlier.sums)
    return EarlierRows(by_member, sums, Extremes.of(prior, rows, earlier and earlier.extremes))


def infer(
    program: Program, prior: ProcessPrior, rows: Rows, earlier: EarlierRows | None
) -> Adapted:
    rows = _prepared(prior, rows, earlier)[0]

    def one(member: Member, found: TaskPosterior) -> tuple[ProcessBelief, Array]:
        process, v = member.prior.process, found.coefficients
        gaussians = linear_coefficients(member.prior, member.projection, member.rows.columns, found)
        attributes = described * process.log_scale(process.inputs(rows.columns))[0]
        log_noise = v.log_scale + attributes + process.typical_log_noise
        placed = covers_posterior(v.log_terms) if terms_of(program).scale_by_task else True
        return ProcessBelief(gaussians, log_noise), jnp.asarray(placed)

    before = earlier and earlier.by_member
    described = latest_time(rows, take(before, 0)) > -jnp.inf
    (belief, placed), (log_terms, conflict, settled) = each_posterior(
        program, prior, rows, before, one, described
    )
    log_weights = log_terms - (log_evidence := logsumexp(log_terms))
    belief = belief._replace(coefficients=belief.coefficients._replace(log_weights=log_weights))
    flags = {"impossible": ~jnp.isfinite(log_evidence), "conflict": conflict}
    shares = jnp.exp(log_weights).sum(axis=1)
    flags["unconverged"] = ~(shares @ (settled & placed) > 0.5)
    return Adapted(belief, log_evidence, flags)


def condition(
    program: Program,
    calibrate: bool,
    prior: ProcessPrior,
    rows: Rows,
    key: Array,
    common: Array,
    n: int | None,
    earlier: EarlierRows | None,
) -> RowMarginals | RowDraws:
    """What the rows seen say of each row: by itself, or in `n` joint draws."""
    rows, back = _prepared(prior, rows, earlier)
    terms = terms_of(program)
    linked = terms.noise is None

    def one(member: Member, found: TaskPosterior) -> tuple[Array, tuple, Array]:
        process, v = member.prior.process, found.coefficients
        widening: Array | float = 1.0
        if calibrate and terms.time and (scale := process.find(Scale)):
            widening = found.reversion(scale, rows.columns["time"])
        mean, variance, noise = marginals = found.marginals(widening)
        least = (mean - _SURE * jnp.sqrt(jnp.maximum(variance - linked * noise, 0.0))) @ v.weights
        log_shares = jax.nn.log_softmax(v.log_terms)
        if n is not None:
            sampled = Sampled(process.components, found, mean, widening + 0 * mean)
            return least, sampled, log_shares
        if process.find(Shocks):
            marginals, log_shares = shocks.in_marginals(process, rows, found, marginals)
        return least, marginals, log_shares

    (least, found, log_shares), (log_terms, _, _) = each_posterior(
        program, prior, rows, earlier and earlier.by_member, one
    )
    of_members = jax.nn.log_softmax(logsumexp(log_terms, 1))
    extremes = Extremes.of(prior, rows, earlier and earlier.extremes)
    bounds = Bounds.of(prior, extremes, jnp.exp(of_members) @ least[:, back])
    if n is None:
        log_weights = jnp.tile((of_members[:, None] + log_shares).ravel(), (len(back), 1))
        by_row = jax.tree.map(lambda x: x.swapaxes(0, 1)[back], found)
        return RowMarginals(bounds, log_weights, by_row)
    # All tasks have one draw of the hyperparameters, as far as they can, and each has its own kind.
    keys, draws = (jax.random.fold_in(key, 5), jax.random.fold_in(common, 1)), prior.members[0]
    member = choose_coupled(*keys, of_members, draws, prior.draws, n)
    drawn = joint_draws(terms, rows, cast(Sampled, found), member, key, common)
    predictor, noise = take(drawn, back)
    draw = jnp.asarray(draws, jnp.int8)[member]  # it is repeated for every row
    errors = jax.random.normal(jax.random.fold_in(key, 3), noise.shape) if linked else None
    if terms.noise == "student_t":
        half = program.params.constrain(prior.params)["df"] / 2
        noise *= half / jax.random.gamma(jax.random.fold_in(key, 2), half, noise.shape)
    return RowDraws(bounds, jnp.tile(draw, (len(back), 1)), predictor, noise, errors)


def _prepared(prior: ProcessPrior, rows: Rows, earlier: EarlierRows | None) -> tuple[Rows, Array]:
    if prior.means is not None:
        rows = prior.means.in_task(rows, earlier and earlier.sums)
    return in_time_order(rows)
