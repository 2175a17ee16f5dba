"""A task's posterior under all draws of the hyperparameters: of its sites, and of each row."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logsumexp

from ...data.tasks import Rows
from ...kernels.axes import take
from ...kernels.scale_mixture import covers_posterior
from ...model.program import Program, terms_of
from ..results import Adapted
from .ceiling import excess, row_ceilings
from .components import Scale
from .linear_model import SufficientStatistics, TaskPrior, latest_time, sufficient_statistics
from .members import each_posterior, each_prior, of_kind
from .observations import in_time_order
from .posterior import TaskPosterior, linear_coefficients
from .predictor import RowDraws, RowMarginals
from .prior import ProcessPrior
from .sites import ProcessBelief

_SURE = 3.0  # SDs below its mean, which a forecast is sure to reach


class EarlierRows(NamedTuple):
    """All that a task's earlier rows need to leave behind.

    Attributes:
        by_draw: Led by the draws of the hyperparameters, each once for each kind of task.
        sums: For `TaskMeans`.
        excess: Of the task's greatest target over the prior's ceiling.
    """

    by_draw: SufficientStatistics
    sums: Array | None
    excess: Array | None


def summarise(
    program: Program, prior: ProcessPrior, rows: Rows, earlier: EarlierRows | None
) -> EarlierRows:
    def one(
        task: TaskPrior, _: Array, kind: Array, before: SufficientStatistics | None
    ) -> SufficientStatistics:
        return sufficient_statistics(task, of_kind(rows, kind), before)

    by_draw = each_prior(program, prior, earlier and earlier.by_draw, one)
    sums = prior.means and prior.means.sums(rows, earlier and earlier.sums)
    return EarlierRows(by_draw, sums, excess(prior, rows, earlier and earlier.excess))


def infer(
    program: Program, prior: ProcessPrior, rows: Rows, earlier: EarlierRows | None
) -> Adapted:
    rows = _prepared(prior, rows, earlier)[0]

    def one(
        task: TaskPrior, draw: Array, rows: Rows, found: TaskPosterior
    ) -> tuple[ProcessBelief, Array]:
        process, v = task.process, found.coefficients
        gaussians = linear_coefficients(task, take(prior.projection, draw), rows.columns, found)
        attributes = described * process.log_scale(process.inputs(rows.columns))[0]
        log_noise = v.log_scale + attributes + process.typical_log_noise
        placed = covers_posterior(v.log_terms) if terms_of(program).scale_by_task else True
        return ProcessBelief(gaussians, log_noise), jnp.asarray(placed)

    before = earlier and earlier.by_draw
    described = latest_time(rows, take(before, 0)) > -jnp.inf
    (belief, placed), conflict, settled = each_posterior(
        program, prior, rows, before, one, described
    )
    draws = len(prior.weights.mean)  # the kinds join the nodes
    gaussians, log_noise = jax.tree.map(lambda x: x.reshape(draws, -1, *x.shape[2:]), belief)
    log_terms = gaussians.log_weights - np.log(len(log_noise))
    log_weights = log_terms - (log_evidence := logsumexp(log_terms))
    belief = ProcessBelief(gaussians._replace(log_weights=log_weights), log_noise)
    flags = {"impossible": ~jnp.isfinite(log_evidence), "conflict": conflict}
    shares = jnp.exp(log_weights).reshape(len(placed), -1).sum(axis=1)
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

    def one(
        task: TaskPrior, _: Array, rows: Rows, found: TaskPosterior
    ) -> tuple[Array, Array, tuple]:
        scale, v = task.process.find(Scale), found.coefficients
        widening: Array | float = 1.0
        if calibrate and terms.time and scale:
            widening = found.reversion(scale, rows.columns["time"])
        mean, variance, noise = marginals = found.marginals(widening)
        least = (mean - _SURE * jnp.sqrt(jnp.maximum(variance - linked * noise, 0.0))) @ v.weights
        by_row = marginals if n is None else found.sample(key, n, widening, common, linked)
        return v.log_terms, least, by_row

    (log_terms, least, found), _, _ = each_posterior(
        program, prior, rows, earlier and earlier.by_draw, one
    )
    least = jax.nn.softmax(logsumexp(log_terms, 1)) @ least[:, back]
    ceiling = row_ceilings(prior, excess(prior, rows, earlier and earlier.excess), least)
    if n is None:
        log_weights = jnp.tile(jax.nn.log_softmax(log_terms.ravel()), (len(back), 1))
        by_row = jax.tree.map(lambda x: x.swapaxes(0, 1)[back], found)
        return RowMarginals(ceiling, log_weights, by_row)
    # All tasks have one draw of the hyperparameters, as far as they can, and each has its own kind.
    by_kind = logsumexp(log_terms, 1).reshape(-1, prior.kinds)
    gumbel = jax.random.gumbel(jax.random.fold_in(common, 1), (n, len(by_kind)))
    draw = jnp.argmax(logsumexp(by_kind, 1) + gumbel, axis=1)
    kind = jax.random.categorical(jax.random.fold_in(key, 4), by_kind[draw])
    predictor, noise = (x[draw * prior.kinds + kind, :, jnp.arange(n)].T[back] for x in found)
    errors = jax.random.normal(jax.random.fold_in(key, 3), noise.shape) if linked else None
    if terms.noise == "student_t":
        half = program.params.constrain(prior.params)["df"] / 2
        noise *= half / jax.random.gamma(jax.random.fold_in(key, 2), half, noise.shape)
    return RowDraws(ceiling, jnp.tile(draw, (len(back), 1)), predictor, noise, errors)


def _prepared(prior: ProcessPrior, rows: Rows, earlier: EarlierRows | None) -> tuple[Rows, Array]:
    if prior.means is not None:
        rows = prior.means.in_task(rows, earlier and earlier.sums)
    return in_time_order(rows)
