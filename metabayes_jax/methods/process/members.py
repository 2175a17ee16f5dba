"""A fitted prior is a mixture, with a member for each draw of the hyperparameters and each kind.

With modes or kinds, the last member is the stationary fit, for a task of a kind that training never
showed. Results are led by one axis of members, on which the kinds of a draw follow one another.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from ...data.tasks import Rows
from ...fitting.conflict import in_conflict, log_discount
from ...kernels.axes import Tree, take
from ...model.program import Program, terms_of
from . import working
from .components import Modes
from .components.modes import attribute_values
from .inputs import Inputs
from .linear_model import SufficientStatistics, TaskPrior
from .observations import with_kind
from .posterior import TaskPosterior, posterior
from .prior import ProcessPrior
from .process import Process, find


class Member(NamedTuple):
    """One member of the mixture, with a task's rows as they are under it.

    Attributes:
        kind: A new kind comes after the learned ones.
        may_widen: Whether it gives way to a wider prior in a conflict. Most tasks conflict with
            some kind, so the learned kinds do not.
    """

    prior: TaskPrior
    projection: Array | None
    kind: Array
    may_widen: Array | bool
    rows: Rows
    earlier: SufficientStatistics | None


class Posteriors(NamedTuple):
    """Of one task, under all members.

    Attributes:
        log_terms: Their sum is the evidence.
        conflict: Whether the task conflicts with every learned kind.
        settled: Whether the working rows converged.
    """

    log_terms: Float[Array, "member node"]
    conflict: Bool[Array, ""]
    settled: Bool[Array, " member"]


def each_member(
    program: Program,
    prior: ProcessPrior,
    rows: Rows,
    earlier: SufficientStatistics | None,
    fn: Callable[[Member], Tree],
) -> Tree:
    whole = prior.with_stationary
    draws = jax.tree.map(jnp.asarray, (whole.components, whole.weights, whole.projection))

    def one(draw: Array, kind: Array, earlier: SufficientStatistics | None) -> Tree:
        components, weights, projection = take(draws, draw)
        is_new, levels = draw == prior.draws, prior.levels
        if prior.stationary:
            levels = jax.tree.map(partial(jnp.where, is_new), prior.stationary.levels, levels)
        task = TaskPrior(Process(terms_of(program), components).of_kind(kind), weights, levels)
        own = with_kind(rows, kind)
        may_widen = prior.stationary is None or is_new
        return fn(Member(task, projection, kind + is_new * prior.kinds, may_widen, own, earlier))

    return jax.lax.map(lambda each: one(*each), (*prior.members, earlier))


def each_posterior(
    program: Program,
    prior: ProcessPrior,
    rows: Rows,
    earlier: SufficientStatistics | None,
    fn: Callable[[Member, TaskPosterior], Tree],
    described: Array | bool = True,
) -> tuple[Tree, Posteriors]:
    """`fn` of each member and its posterior.

    The attributes in `rows` move the members' weights if the task is `described`. A kind's working
    rows, at the draws' mean, serve for all draws.
    """

    def converge(member: Member) -> working.Converged:
        arguments = member.prior, prior.params, member.rows, prior.tail, member.may_widen
        return working.converge(program, *arguments)

    by_kind = each_member(program, _at_mean_draw(prior), rows, None, converge)
    log_weights = prior_log_weights(program, prior, rows, described)

    def one(member: Member) -> tuple[Tree, Array, Array, Array]:
        task, _, kind, may_widen, own, before = member
        rest, shocks, settled = take(by_kind, kind)
        own, correction = (shocks.added_to(own), shocks.log_prior) if shocks else (own, 0.0)
        found = posterior(task, own, rest, prior.tail, before, may_widen=may_widen)
        if rest:
            correction += working.correction(program, task.process, prior.params, own, rest, found)
        log_terms = found.coefficients.log_terms + log_weights[kind] + correction
        return fn(member, found), log_terms, found.coefficients.p_value, settled

    results, log_terms, p_values, settled = each_member(program, prior, rows, earlier, one)
    learned = prior.members[0] < prior.draws
    p_value = p_values[learned].reshape(prior.draws, -1).mean(axis=0).max()
    if prior.stationary:  # modes can fit the first rows of another shape, and miss the rest
        log_terms += jnp.where(learned[:, None], log_discount(p_value), 0.0)
    return results, Posteriors(log_terms, in_conflict(p_value), settled)


def _at_mean_draw(prior: ProcessPrior) -> ProcessPrior:
    draws = prior.components, prior.weights, prior.projection
    components, weights, projection = jax.tree.map(lambda x: x.mean(0, keepdims=True), draws)
    return prior._replace(components=components, weights=weights, projection=projection)


def prior_log_weights(
    program: Program, prior: ProcessPrior, rows: Rows, described: Array | bool
) -> Float[Array, " kind"]:
    """Of one member of each kind, before any row is seen."""
    if (counts := prior.counts) is None:
        return -jnp.log(jnp.full(1, prior.draws))
    learned = jnp.log(counts / counts.sum())
    if modes := find(prior.components, Modes):
        x = Inputs.of(terms_of(program), rows.columns)
        known = described & ~x.attribute_uncertainty()[0].any()
        learned = take(modes.kinds, (0, 0)).log_weights(attribute_values(x)[0], known)
    learned -= jnp.log(prior.draws)
    if prior.stationary is None:
        return learned
    new = 1 / (counts.sum() + 1)  # as in a Dirichlet process of concentration 1
    return jnp.append(learned + jnp.log1p(-new), jnp.log(new))
