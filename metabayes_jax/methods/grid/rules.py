"""Learning the weights of a grid, and the params, through the one fitting loop."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import multihost_utils

from ...data.tasks import Rows
from ...errors import ModelError
from ...fitting.training import Training
from ...kernels import grid_newton as newton
from ...kernels.grid import em_steps, grid_gradient, grid_mirror_step
from ...model.likelihood import likelihood_table
from ...model.program import Program
from ...model.sites import Values
from ...runtime.devices import is_joint, span, total
from ...runtime.loop import Advance, Run, run
from ..abilities import require_variant
from .params import step_params
from .table import LikelihoodTable

RULE_STEPS = {"em": 2000, "exact": 200, "mirror": 100, "printed": 100}
MAXIMISING = ("em", "exact")  # the paper's rules take a fixed number of steps instead
MAX_DRAWN_ROWS = 2**21
_BLOCK = 25  # steps between updates of the params, the progress bar and the checkpoint
_NEWTON_BLOCK = 8

_em_steps = jax.jit(em_steps, static_argnums=5)
_set_up = jax.jit(newton.set_up)
_newton_step = jax.jit(newton.newton_step, static_argnums=2)


class Rule(NamedTuple):
    """How the weights are learned. The fields are the options of `Grid`."""

    name: str
    calibrate: bool
    tolerance: float | None
    batch_size: int
    step_size: float | None


class Carry(NamedTuple):
    """`extra` is what else a rule keeps: Newton's `Solution.weights`, or the paper's sums z."""

    log_weights: np.ndarray
    params: np.ndarray
    extra: np.ndarray | None = None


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
    found = _em_steps(carry.log_weights, table.sharded, counts, min(left, _BLOCK), gain, _BLOCK)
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


def mirror_ascent(rule: Rule, table: LikelihoodTable, start: np.ndarray, training: Training) -> Run:
    """The paper's algorithm: at each step, every task draws a mini-batch and the prior moves."""
    tasks, (first, n), batch_size = table.tasks, span(len(table.tasks)), rule.batch_size
    if n * batch_size > MAX_DRAWN_ROWS:
        raise ModelError(
            f"Mini-batches of {batch_size:,} rows for {n:,} tasks pass the limit of "
            f"{MAX_DRAWN_ROWS:,} rows a step. Lower batch_size."
        )
    fixed = (table.grid.points, table.phi, table.counts(), rule.step_size or min(1.0, 2 / n))
    require_variant("Grid on mini-batches", table.program)
    compiled = partial(_mirror_steps, table.program, rule.name == "printed", fixed)

    def batch(step: int) -> np.ndarray:
        shares = np.random.default_rng((training.seed, step)).random((n, batch_size))
        offsets = shares[first : first + len(tasks)] * tasks.sizes[:, None]
        return tasks.starts[:, None] + offsets.astype(int)

    def advance(carry: Carry, done: int, left: int) -> Advance:
        index = np.stack([batch(done + i) for i in range(_BLOCK)], axis=1)
        rows, length = jax.tree.map(table.shard, tasks.rows.at(index)), min(left, _BLOCK)
        log_weights, sums, trace = compiled(carry, rows, length)
        if is_joint():  # a checkpoint needs the whole of it
            sums = multihost_utils.process_allgather(sums, tiled=True)
        carry = Carry(np.asarray(log_weights), carry.params, sums)
        return Advance(carry, np.asarray(trace)[:length])

    sums = np.zeros((len(table.counts()), len(start)), table.values.dtype)
    steps = training.steps or RULE_STEPS[rule.name]
    return run(advance, Carry(start, table.phi, sums), steps, training)


@partial(jax.jit, static_argnums=(0, 1))
def _mirror_steps(
    program: Program,
    printed: bool,
    fixed: tuple[Values, Array, Array, float],
    start: Carry,
    rows: Rows,
    length: Array,
) -> tuple[Array, Array, Array]:
    """`rows` is led by (task, step, row) axes."""
    (points, phi, counts, rate), batch_size = fixed, rows.real.shape[2]

    def step(i: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        log_weights, sums, trace = carry

        def add(e: Array, summed: Array) -> Array:
            row = rows.at((slice(None), i, e, None))
            return jnp.logaddexp(summed, likelihood_table(program, points, phi, row))

        batch = jax.lax.fori_loop(0, batch_size, add, jnp.full_like(sums, -jnp.inf))
        batch -= jnp.log(batch_size)
        sums += batch
        gradient, value = grid_gradient(log_weights, sums, batch, printed=printed, counts=counts)
        return grid_mirror_step(log_weights, gradient, rate), sums, trace.at[i].set(value)

    return jax.lax.fori_loop(0, length, step, (start.log_weights, start.extra, jnp.zeros(_BLOCK)))
