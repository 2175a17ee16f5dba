"""The rules that maximise the evidence in a grid's weights and in the params."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from ...fitting.training import Training
from ...kernels import grid_newton as newton
from ...kernels.grid import em_steps
from ...runtime.compilation import jit
from ...runtime.devices import total
from ...runtime.loop import Advance, Run, run
from .params import step_params
from .table import LikelihoodTable

RULE_STEPS = {"em": 2000, "exact": 200, "mirror": 100, "printed": 100}
MAXIMISING = ("em", "exact")  # the paper's rules take a fixed number of steps instead
BLOCK = 25  # steps between updates of the params, the progress bar and the checkpoint
_NEWTON_BLOCK = 8

_em_steps = jit(5, size="whole")(em_steps)
_set_up = jit(size="whole")(newton.set_up)
_newton_step = jit(2, size="whole")(newton.newton_step)


class Rule(NamedTuple):
    """How the weights are learned. The fields are the options of `Grid`."""

    name: str
    calibrate: bool
    tolerance: float | None
    batch_size: int
    step_size: float | None


class Carry(NamedTuple):
    """`extra` is what else a rule keeps: Newton's `Solution.weights`, or the paper's sums z."""

    log_weights: Any
    params: Any
    extra: Any = None


def maximise_weights(
    rule: Rule,
    table: LikelihoodTable,
    log_start: np.ndarray,
    training: Training,
    used: np.ndarray | None = None,
) -> tuple[Run, LikelihoodTable]:
    """Raise the evidence by EM or Newton steps.

    The params take a step after each block, and the table returned is theirs. Given a mask of
    `used` tasks, only those count, and the params stay fixed.
    """
    exact, fit_params = rule.name == "exact", used is None and table.phi.size > 0
    used = np.ones(len(table.tasks), bool) if used is None else used
    steps, tolerance = training.steps, 1e-8 if exact else 1e-4 if rule.calibrate else 1e-6
    if steps is None or rule.name not in MAXIMISING:
        steps = RULE_STEPS["exact" if exact else "em"]
    elif not exact and not rule.calibrate:
        tolerance = -np.inf  # exactly the steps that were asked for
    counts = table.counts(used)
    least = (rule.tolerance or tolerance) * int(total(used.sum()))  # nats, over all tasks
    block = _newton_block if exact else _em_block

    def advance(carry: Carry, done: int, left: int) -> Advance:
        nonlocal table
        table = table.at(carry.params)  # they differ when a fit is resumed
        carry, trace, converged = block(carry, table, counts, left, least)
        if not fit_params:
            return Advance(carry, trace, converged)
        table, evidence = step_params(table, carry.log_weights, trace[-1], max(least, 1e-6))
        if np.array_equal(table.phi, carry.params):
            return Advance(carry, trace, converged)
        if not exact:
            mixed = _with_start(carry.log_weights, log_start, evidence - trace[-1], table.n_tasks)
            carry, evidence = carry._replace(log_weights=mixed), table.total_evidence(mixed)
        return Advance(carry._replace(params=table.phi), np.append(trace[:-1], evidence))

    start = Carry(log_start, table.phi, np.append(np.zeros(len(log_start)), 1.0) if exact else None)
    result = run(advance, start, steps, training)
    return result, table.at(result.carry.params)


def _with_start(log_weights: np.ndarray, log_start: np.ndarray, gain: float, n: int) -> np.ndarray:
    """Mixed with as much of the start as can cost `n` tasks half of the params' `gain`.

    EM only multiplies weights, so it would never restore a point that the old params ruled out.
    """
    cost = max(gain, 0.0) / (2 * n)
    with np.errstate(divide="ignore"):
        mixed = np.logaddexp(log_weights - cost, log_start + np.log(-np.expm1(-cost)))
    return mixed.astype(log_weights.dtype)


def _em_block(
    carry: Carry, table: LikelihoodTable, counts: Array, left: int, gain: float
) -> Advance:
    found = _em_steps(carry.log_weights, table.sharded, counts, min(left, BLOCK), gain, BLOCK)
    log_weights, trace, converged = jax.device_get(found)
    taken = max(int(np.isfinite(trace).sum()) - 1, 1)
    return Advance(carry._replace(log_weights=log_weights), trace[1 : taken + 1], converged)


def _newton_block(
    carry: Carry, table: LikelihoodTable, counts: Array, left: int, bound: float
) -> Advance:
    assert carry.extra is not None
    support, trace = carry.extra, []
    problem, iterate = _set_up(table.sharded, counts, bound, support)
    for _ in range(min(left, _NEWTON_BLOCK)):
        sizes = newton.working_sizes(len(support) - 1)
        size = next(size for size in sizes if newton.has_room(support, size))
        iterate = _newton_step(problem, iterate, size)
        support = np.asarray(iterate.weights)
        trace.append(float(iterate.log_evidence) + float(problem.offset))
        if converged := float(iterate.gap) <= float(problem.tolerance):
            break
    weights = np.where(table.grid.log_written > -np.inf, newton.without_uniform(support), 0.0)
    with np.errstate(divide="ignore"):
        carry = Carry(np.log(weights / weights.sum()), carry.params, support)
    return Advance(carry, np.array(trace), converged)


def em_iteration(table: LikelihoodTable, start: np.ndarray) -> tuple[Partial, Partial]:
    """`Iteration.init` and `Iteration.step`."""

    def step(values: Array, at: Carry, *unused: object) -> tuple[Carry, Array]:
        counts = jnp.ones(len(values))
        log_weights, trace, _ = em_steps(at.log_weights, values, counts, 1, -np.inf, 1)
        return at._replace(log_weights=log_weights), trace[1]

    return Partial(lambda at, key: at, Carry(start, table.phi)), Partial(step, table.values)
