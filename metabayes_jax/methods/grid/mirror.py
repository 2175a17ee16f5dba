"""The paper's algorithm: at each step, every task draws a mini-batch and the prior moves."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import multihost_utils
from jax.tree_util import Partial

from ...data.tasks import Rows
from ...errors import ModelError
from ...fitting.training import Training
from ...kernels.axes import AnyArray, namespace
from ...kernels.grid import grid_gradient, grid_mirror_step
from ...model.likelihood import likelihood_table
from ...model.program import Program
from ...model.sites import Values
from ...runtime.compilation import jit
from ...runtime.devices import is_joint, span
from ...runtime.loop import Advance, Run, run
from ..abilities import require_variant
from .rules import BLOCK, RULE_STEPS, Carry, Rule
from .table import LikelihoodTable

MAX_DRAWN_ROWS = 2**21
_Fixed = tuple[Values, Array]  # the points, and how many times each task counts


def mirror_ascent(rule: Rule, table: LikelihoodTable, start: np.ndarray, training: Training) -> Run:
    tasks, (first, n) = table.tasks, span(len(table.tasks))
    fixed, rate = (table.grid.points, table.counts()), step_size(rule, table)
    compiled = partial(_steps, table.program, rule.name == "printed", fixed, rate)

    def batch(step: int) -> AnyArray:
        shares = np.random.default_rng((training.seed, step)).random((n, rule.batch_size))
        return _drawn(tasks.starts, tasks.sizes, shares[first : first + len(tasks)])

    def advance(carry: Carry, done: int, left: int) -> Advance:
        index = np.stack([batch(done + i) for i in range(BLOCK)], axis=1)
        rows, length = jax.tree.map(table.shard, tasks.rows.at(index)), min(left, BLOCK)
        (log_weights, _, sums), trace = compiled(carry, rows, length)
        if is_joint():  # a checkpoint needs the whole of it
            sums = multihost_utils.process_allgather(sums, tiled=True)
        carry = Carry(np.asarray(log_weights), carry.params, sums)
        return Advance(carry, np.asarray(trace)[:length])

    sums = np.zeros((len(table.counts()), len(start)), table.values.dtype)
    steps = training.steps or RULE_STEPS[rule.name]
    return run(advance, Carry(start, table.phi, sums), steps, training)


def mirror_iteration(
    rule: Rule, table: LikelihoodTable, start: np.ndarray
) -> tuple[Partial, Partial]:
    """`Iteration.init` and `Iteration.step`."""
    tasks, program, printed = table.tasks, table.program, rule.name == "printed"

    def step(
        fixed: _Fixed,
        rows: Rows,
        spans: tuple[Array, Array],
        at: Carry,
        rates: Values,
        i: Array,
        key: Array,
    ) -> tuple[Carry, Array]:
        batch = rows.at(_drawn(*spans, jax.random.uniform(key, (len(tasks), rule.batch_size))))
        return _step(program, printed, fixed, rates["step_size"], at, batch)

    fixed, spans = (table.grid.points, np.ones(len(tasks))), (tasks.starts, tasks.sizes)
    first = Carry(start, table.phi, np.zeros_like(table.values))
    return Partial(lambda at, key: at, first), Partial(step, fixed, tasks.rows, spans)


def step_size(rule: Rule, table: LikelihoodTable) -> float:
    """Also refuses mini-batches that the model or the memory cannot take."""
    require_variant("Grid on mini-batches", table.program)
    if (n := table.n_tasks) * rule.batch_size > MAX_DRAWN_ROWS:
        raise ModelError(
            f"Mini-batches of {rule.batch_size:,} rows for {n:,} tasks pass the limit of "
            f"{MAX_DRAWN_ROWS:,} rows a step. Lower batch_size."
        )
    return rule.step_size or min(1.0, 2 / n)


def _drawn(starts: AnyArray, sizes: AnyArray, shares: AnyArray) -> AnyArray:
    """The positions of the rows that lie these shares of the way through each task."""
    offsets = (shares * sizes[:, None]).astype(int)
    return starts[:, None] + namespace([shares]).minimum(offsets, sizes[:, None] - 1)


def _step(
    program: Program, printed: bool, fixed: _Fixed, rate: AnyArray, at: Carry, rows: Rows
) -> tuple[Carry, Array]:
    """`rows` is led by (task, row) axes."""
    (points, counts), (log_weights, phi, sums), batch_size = fixed, at, rows.real.shape[1]

    def add(e: Array, summed: Array) -> Array:
        row = rows.at((slice(None), e, None))
        return jnp.logaddexp(summed, likelihood_table(program, points, phi, row))

    batch = jax.lax.fori_loop(0, batch_size, add, jnp.full_like(sums, -jnp.inf))
    batch -= jnp.log(batch_size)
    sums += batch
    gradient, value = grid_gradient(log_weights, sums, batch, printed=printed, counts=counts)
    return Carry(grid_mirror_step(log_weights, gradient, rate), phi, sums), value


@jit(0, 1, size="whole")
def _steps(
    program: Program,
    printed: bool,
    fixed: _Fixed,
    rate: Array,
    start: Carry,
    rows: Rows,
    length: Array,
) -> tuple[Carry, Array]:
    """`rows` is led by (task, step, row) axes."""

    def step(i: Array, carry: tuple[Carry, Array]) -> tuple[Carry, Array]:
        at, value = _step(program, printed, fixed, rate, carry[0], rows.at((slice(None), i)))
        return at, carry[1].at[i].set(value)

    return jax.lax.fori_loop(0, length, step, (start, jnp.zeros(BLOCK)))
