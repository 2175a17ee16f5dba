"""A task's posterior under all draws of the hyperparameters: of its sites, and of each row."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logsumexp

from ...data.tasks import Rows
from ...fitting.conflict import in_conflict
from ...kernels.axes import Tree, take
from ...kernels.scale_mixture import covers_posterior
from ...model.program import Program, terms_of
from ..results import Adapted
from . import working
from .ceiling import excess, row_ceilings
from .components import Modes, Scale
from .linear_model import SufficientStatistics, TaskPrior, sufficient_statistics
from .observations import Working, in_time_order
from .posterior import TaskPosterior, linear_coefficients, posterior
from .predictor import RowDraws, RowMarginals
from .prior import ProcessPrior
from .process import Process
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
    def one(task: TaskPrior, _: Array, kind: Array, before: SufficientStatistics | None) -> SufficientStatistics:
        return sufficient_statistics(task, _of_kind(rows, kind), before)

    by_draw = _map_draws(program, prior, earlier, one)
    sums = prior.means and prior.means.sums(rows, earlier and earlier.sums)
    return EarlierRows(by_draw, sums, excess(prior, rows, earlier and earlier.excess))


def infer(
    program: Program, prior: ProcessPrior, rows: Rows, earlier: EarlierRows | None
) -> Adapted:
    rows = _prepared(prior, rows, earlier)[0]

    def one(
        task: TaskPrior, draw: Array, rows: Rows, found: TaskPosterior
    ) -> tuple[ProcessBelief, Array, Array]:
        process, v = task.process, found.coefficients
        gaussians = linear_coefficients(task, take(prior.projection, draw), rows.columns, found)
        attributes = (found.latest > -jnp.inf) * process.log_scale(process.inputs(rows.columns))[0]
        log_noise = v.log_scale + attributes + process.typical_log_noise
        placed = covers_posterior(v.log_terms) if terms_of(program).scale_by_task else True
        return ProcessBelief(gaussians, log_noise), v.p_value, jnp.asarray(placed)

    by_draw, settled = _each_draw(program, prior, rows, earlier, one)
    belief, p_values, placed = by_draw
    gaussians, log_noise = _kinds_as_nodes(prior, belief)
    log_terms = gaussians.log_weights - np.log(len(log_noise))
    log_weights = log_terms - (log_evidence := logsumexp(log_terms))
    belief = ProcessBelief(gaussians._replace(log_weights=log_weights), log_noise)
    p_value = p_values.reshape(-1, prior.kinds).mean(axis=0).max()
    flags = {"impossible": ~jnp.isfinite(log_evidence), "conflict": in_conflict(p_value)}
    shares = jnp.exp(log_weights).reshape(len(placed), -1).sum(axis=1)
    flags["unconverged"] = ~(settled & (shares @ placed > 0.5))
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

    def one(task: TaskPrior, _: Array, rows: Rows, found: TaskPosterior) -> tuple[Array, Array, tuple]:
        scale, v = task.process.find(Scale), found.coefficients
        widening: Array | float = 1.0
        if calibrate and terms.time and scale:
            widening = found.reversion(scale, rows.columns["time"])
        mean, variance, noise = marginals = found.marginals(widening)
        least = (mean - _SURE * jnp.sqrt(jnp.maximum(variance - linked * noise, 0.0))) @ v.weights
        by_row = marginals if n is None else found.sample(key, n, widening, common, linked)
        return v.log_terms, least, by_row

    (log_terms, least, found), _ = _each_draw(program, prior, rows, earlier, one)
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


def _each_draw(
    program: Program,
    prior: ProcessPrior,
    rows: Rows,
    earlier: EarlierRows | None,
    fn: Callable[[TaskPrior, Array, Rows, TaskPosterior], Tree],
) -> tuple[Tree, Array]:
    """`fn(prior, draw, rows, posterior)` under each draw of the hyperparameters and each kind; and
    whether the working rows converged. Those of a kind, at the draws' mean, serve for all draws.
    """
    draws = prior.components, prior.weights
    components, weights = jax.tree.map(lambda x: x.mean(axis=0), draws)
    central = TaskPrior(Process(terms_of(program), components), weights, prior.levels)

    def converge(kind: Array) -> tuple[Working | None, Array]:
        return working.converge(program, central, prior.params, _of_kind(rows, kind), prior.tail)

    by_kind, settled = jax.lax.map(converge, jnp.arange(prior.kinds))

    def one(task: TaskPrior, draw: Array, kind: Array, before: SufficientStatistics | None) -> Tree:
        own, rest = _of_kind(rows, kind), take(by_kind, kind)
        found = posterior(task, own, rest, prior.tail, before)
        if rest is not None:
            found = found.with_log_factor(working.correction(program, prior.params, own, rest, found))
        if modes := task.process.find(Modes):
            found = found.with_log_factor(modes.log_weights(task.process.inputs(own.columns))[kind])
        return fn(task, draw, own, found)

    return _map_draws(program, prior, earlier, one), settled.all()


def _map_draws(
    program: Program,
    prior: ProcessPrior,
    earlier: EarlierRows | None,
    fn: Callable[[TaskPrior, Array, Array, SufficientStatistics | None], Tree],
) -> Tree:
    """`fn(prior, draw, kind, statistics)` for each draw and then each kind, along one axis."""
    draws = jax.tree.map(jnp.asarray, (prior.components, prior.weights))

    def one(item: tuple[Array, SufficientStatistics | None]) -> Tree:
        draw, kind = jnp.divmod(item[0], prior.kinds)
        components, weights = take(draws, draw)
        return fn(TaskPrior(Process(terms_of(program), components), weights, prior.levels), draw, kind, item[1])

    return jax.lax.map(one, (jnp.arange(len(prior.weights.mean) * prior.kinds), earlier and earlier.by_draw))


def _of_kind(rows: Rows, kind: Array) -> Rows:
    return rows._replace(columns=rows.columns | {"kind": jnp.full(len(rows.real), kind)})


def _kinds_as_nodes(prior: ProcessPrior, tree: Tree) -> Tree:
    """From arrays led by `_map_draws` and node, to arrays led by draw and node."""
    return jax.tree.map(lambda x: x.reshape(len(prior.weights.mean), -1, *x.shape[2:]), tree)
