"""Learning the weights of a grid, and the shared params, through the one fitting loop."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import multihost_utils

from ...data.tasks import Rows
from ...errors import ModelError
from ...kernels import grid_newton as newton
from ...kernels.grid import em_steps, grid_gradient, grid_mirror_step
from ...methods.base import Training
from ...model.program import Program, Values
from ...runtime.devices import is_joint, span, total
from ...runtime.loop import Advance, Run, run
from .params import better_params
from .table import Table, log_likelihoods

MAX_DRAWN_ROWS = 2**21
_BLOCK = 25  # steps between two looks at the params, the clock and the checkpoint
_NEWTON_BLOCK = 8

# A carry holds the "log_weights" and "params", and whatever else its rule keeps.
Carry = dict[str, Any]


def maximise(
    table: Table,
    log_start: np.ndarray,
    training: Training,
    *,
    exact: bool,
    steps: int,
    tolerance: float,
    used: Any = True,
    moving: bool = False,
) -> tuple[Run, Table]:
    """Raise the evidence of the `used` tasks by EM or Newton steps.

    With `moving`, the params take a step after each block, and the table returned is theirs.
    """
    counts = table.counts(used)
    n = int(total(np.sum(np.broadcast_to(used, len(table.tasks)))))

    def at(phi: np.ndarray) -> Table:
        nonlocal table
        if not np.array_equal(phi, table.phi):
            table = table.at(phi)
        return table

    def advance(carry: Carry, done: int, left: int) -> Advance:
        block = _newton_block if exact else _em_block
        carry, trace, converged = block(carry, at(carry["params"]), counts, left, tolerance * n)
        if moving and carry["params"].size:
            phi, gain = better_params(table, carry["log_weights"])
            # The gain is an estimate, so the step stands only if the evidence bears it out.
            if gain > max(tolerance * n, 1e-6):
                before = trace[-1] + table.param_prior(table.phi)[0]
                evidence = total(at(phi).evidence(carry["log_weights"]).sum())
                if evidence + table.param_prior(phi)[0] > before:
                    carry, trace = carry | {"params": phi}, np.append(trace[:-1], evidence)
                    converged = False
        return Advance(carry, trace, converged)

    start = {"log_weights": log_start, "params": table.phi}
    if exact:
        start["support"] = np.append(np.zeros(len(log_start)), 1.0)
    result = run(advance, start, steps, training)
    return result, at(result.carry["params"])


def _em_block(carry: Carry, table: Table, counts: Array, left: int, gain: float) -> Advance:
    found = _em_steps(carry["log_weights"], table.sharded, counts, min(left, _BLOCK), gain, _BLOCK)
    log_weights, trace, converged = jax.device_get(found)
    taken = max(int(np.isfinite(trace).sum()) - 1, 1)
    return Advance(carry | {"log_weights": log_weights}, trace[1 : taken + 1], converged)


def _newton_block(carry: Carry, table: Table, counts: Array, left: int, bound: float) -> Advance:
    support, trace = carry["support"], []
    columns, offset, iterate, bound = _newton_start(table.sharded, counts, support, bound)
    for _ in range(min(left, _NEWTON_BLOCK)):
        sizes = newton.working_sizes(len(support) - 1)
        size = next(size for size in sizes if newton.has_room(support, size))
        iterate, evidence = _newton_step(iterate, columns, counts, size)
        support = np.asarray(iterate.weights)
        trace.append(float(evidence) + float(offset))
        if converged := float(iterate.shortfall) <= float(bound):
            break
    weights = np.where(table.lattice.log_written > -np.inf, newton.spread(support), 0.0)
    with np.errstate(divide="ignore"):
        carry = carry | {"log_weights": np.log(weights / weights.sum()), "support": support}
    return Advance(carry, np.array(trace), converged)


_em_steps = jax.jit(em_steps, static_argnums=5)


@jax.jit
def _newton_start(table: Array, counts: Array, support: Array, bound: Array) -> Any:
    columns, scale = newton.likelihoods(table)
    iterate = newton.evaluate(support, columns, counts, jnp.where(counts > 0, support @ columns, 1))
    return columns, counts @ scale, iterate, newton.attainable(bound, counts)


@partial(jax.jit, static_argnums=3)
def _newton_step(iterate: newton.Iterate, columns: Array, counts: Array, size: int) -> Any:
    iterate = newton.newton_step(iterate, columns, counts, size)
    return iterate, counts @ jnp.log(iterate.fitted)


def ascend(
    table: Table,
    log_start: np.ndarray,
    training: Training,
    *,
    printed: bool,
    steps: int,
    batch_size: int,
    step_size: float | None,
) -> Run:
    """The paper's algorithm: at each step, every task draws a mini-batch and the prior moves."""
    tasks, (first, n) = table.tasks, span(len(table.tasks))
    if n * batch_size > MAX_DRAWN_ROWS:
        raise ModelError(
            f"Mini-batches of {batch_size:,} rows for {n:,} tasks pass the limit of "
            f"{MAX_DRAWN_ROWS:,} rows a step. Lower batch_size."
        )
    rate = min(1.0, 2 / n) if step_size is None else step_size
    compiled: Callable[..., Any] = partial(
        _mirror_steps, table.program, printed, table.lattice.points, table.phi, table.counts(), rate
    )

    def batch(step: int) -> np.ndarray:
        shares = np.random.default_rng((training.seed, step)).random((n, batch_size))
        offsets = shares[first : first + len(tasks)] * tasks.sizes[:, None]
        return tasks.starts[:, None] + offsets.astype(int)

    def advance(carry: Carry, done: int, left: int) -> Advance:
        index = np.stack([batch(done + i) for i in range(_BLOCK)], axis=1)
        rows, length = jax.tree.map(table.spread, tasks.rows.at(index)), min(left, _BLOCK)
        log_weights, sums, trace = compiled(carry["log_weights"], carry["sums"], rows, length)
        if is_joint():  # a checkpoint needs the whole of it
            sums = multihost_utils.process_allgather(sums, tiled=True)
        carry = {"log_weights": np.asarray(log_weights), "sums": sums}
        return Advance(carry, np.asarray(trace)[:length])

    sums = np.zeros((len(table.counts()), len(log_start)), table.values.dtype)
    return run(advance, {"log_weights": log_start, "sums": sums}, steps, training)


@partial(jax.jit, static_argnums=(0, 1))
def _mirror_steps(
    program: Program,
    printed: bool,
    points: Values,
    phi: Array,
    counts: Array,
    rate: Array,
    log_weights: Array,
    sums: Array,
    rows: Rows,
    length: Array,
) -> tuple[Array, Array, Array]:
    """`rows` is led by (task, step, row) axes, and `sums` is the paper's z."""
    batch_size = rows.real.shape[2]

    def step(i: Array, carry: Any) -> Any:
        log_weights, sums, trace = carry

        def add(e: Array, summed: Array) -> Array:
            row = rows.at((slice(None), i, e, None))
            return jnp.logaddexp(summed, log_likelihoods(program, points, phi, row))

        batch = jax.lax.fori_loop(0, batch_size, add, jnp.full_like(sums, -jnp.inf))
        batch -= jnp.log(batch_size)
        sums += batch
        gradient, value = grid_gradient(log_weights, sums, batch, printed=printed, counts=counts)
        return grid_mirror_step(log_weights, gradient, rate), sums, trace.at[i].set(value)

    return jax.lax.fori_loop(0, length, step, (log_weights, sums, jnp.zeros(_BLOCK)))
