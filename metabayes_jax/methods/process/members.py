"""A fitted prior is a mixture, with a member for each draw of the hyperparameters and each kind.

Results are led by one axis of members, on which the kinds of a draw follow one another.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from ...data.tasks import Rows
from ...fitting.conflict import in_conflict
from ...kernels.axes import Tree, take
from ...model.program import Program, terms_of
from . import working
from .components import Modes
from .components.modes import attribute_values
from .linear_model import SufficientStatistics, TaskPrior
from .observations import Working
from .posterior import TaskPosterior, posterior
from .prior import ProcessPrior
from .process import Process


def of_kind(rows: Rows, kind: Array) -> Rows:
    return rows._replace(columns=rows.columns | {"kind": jnp.full(len(rows.real), kind)})


def each_prior(
    program: Program,
    prior: ProcessPrior,
    earlier: SufficientStatistics | None,
    fn: Callable[[TaskPrior, Array, Array, SufficientStatistics | None], Tree],
) -> Tree:
    """`fn(prior, draw, kind, statistics)` for each member."""
    draws = jax.tree.map(jnp.asarray, (prior.components, prior.weights))

    def one(member: tuple[Array, SufficientStatistics | None]) -> Tree:
        draw, kind = jnp.divmod(member[0], prior.kinds)
        components, weights = take(draws, draw)
        task = TaskPrior(Process(terms_of(program), components), weights, prior.levels)
        return fn(task, draw, kind, member[1])

    return jax.lax.map(one, (jnp.arange(len(prior.weights.mean) * prior.kinds), earlier))


def each_posterior(
    program: Program,
    prior: ProcessPrior,
    rows: Rows,
    earlier: SufficientStatistics | None,
    fn: Callable[[TaskPrior, Array, Rows, TaskPosterior], Tree],
    described: Array | bool = True,
) -> tuple[Tree, Array, Array]:
    """`fn(prior, draw, rows, posterior)` for each member; whether the task conflicts with the
    prior; and whether each member's working rows converged.

    A posterior's evidence includes the chance of its kind, which the attributes in `rows` move if
    the task is `described`. A kind's working rows, at the draws' mean, serve for all draws.
    """
    draws = prior.components, prior.weights
    components, weights = jax.tree.map(lambda x: x.mean(axis=0), draws)
    central = TaskPrior(Process(terms_of(program), components), weights, prior.levels)

    def converge(kind: Array) -> tuple[Working | None, Array]:
        return working.converge(program, central, prior.params, of_kind(rows, kind), prior.tail)

    by_kind, settled = jax.lax.map(converge, jnp.arange(prior.kinds))

    def one(
        may_widen: Array | bool,
        task: TaskPrior,
        draw: Array,
        kind: Array,
        before: SufficientStatistics | None,
    ) -> tuple[Tree, Array]:
        own, rest = of_kind(rows, kind), take(by_kind, kind)
        found = posterior(task, own, rest, prior.tail, before, may_widen=may_widen)
        if rest is not None:
            correction = working.correction(program, prior.params, own, rest, found)
            found = found.with_log_factor(correction)
        if modes := task.process.find(Modes):
            attributes = attribute_values(task.process.inputs(own.columns))[0]
            found = found.with_log_factor(
                take(modes.kinds, 0).log_weights(attributes, described)[kind]
            )
        return fn(task, draw, own, found), found.coefficients.p_value

    def attempt(may_widen: Array | bool) -> tuple[Tree, Array]:
        results, p_values = each_prior(program, prior, earlier, partial(one, may_widen))
        return results, in_conflict(p_values.reshape(-1, prior.kinds).mean(axis=0).max())

    results, conflict = attempt(True) if prior.kinds == 1 else _again_in_conflict(attempt)
    return results, conflict, jnp.tile(settled, len(prior.weights.mean))


def _again_in_conflict(attempt: Callable[[Array], tuple[Tree, Array]]) -> tuple[Tree, Array]:
    """Most tasks conflict with some kind. The priors are widened only if one conflicts with all."""

    def step(carry: tuple[Array, tuple[Tree, Array]]) -> tuple[Array, tuple[Tree, Array]]:
        return carry[0] + 1, attempt(carry[0] > 0)

    def unfinished(carry: tuple[Array, tuple[Tree, Array]]) -> Array:
        done, (_, conflict) = carry
        return (done == 0) | (done == 1) & conflict

    nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(attempt, jnp.array(False)))
    return jax.lax.while_loop(unfinished, step, (jnp.zeros((), int), nothing))[1]
