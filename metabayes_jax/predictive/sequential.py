"""`predict(sequential=True)`: each row from the rows given and the queried targets before it.

A task's queried rows are cut into blocks. Each block is then a task of its own, which is adapted
on all rows before it. Most models have one row in a block. A time series can have more.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..data.screening import warn_of_repeated_rows
from ..data.tasks import Ragged, Rows
from ..errors import DataError, ModelError
from ..kernels.axes import take
from ..methods.abilities import Ability
from .learned import Learned
from .one_step import DEGENERATE
from .prediction import PredictOptions, predict_rows
from .query import Query, query_rows

_GROWTH = 1.25  # of the number of rows before a block, from one block to the next
_BATCH_ROWS = 2**20
MAX_ROWS = 4096  # of a task whose blocks have one row, as its time is then quadratic


class _Blocks(NamedTuple):
    """Positions among the query's rows, once those are in order.

    Attributes:
        task_start: Where the block's task begins.
        given: How many rows the task was given.
    """

    task_start: np.ndarray
    start: np.ndarray
    end: np.ndarray
    given: np.ndarray


def predict(learned: Learned, query: Query, options: PredictOptions) -> dict[str, np.ndarray]:
    """The columns of `predict`, with `n_rows`."""
    program, argument = learned.program, learned.target_argument(options.target)
    for target in [argument] if argument in program.targets else program.targets:
        query.table.column(learned.schema.sources[target][0])
    rows, complete = query_rows(learned, query, weighted=True)
    order = _in_order(learned, query)
    _, first, owner = np.unique(query.owner[order], return_index=True, return_inverse=True)
    asked = Ragged.group(rows.at(order), owner, query.table.ids[query.table.owner[order[first]]])
    held = replace(query.held(query.which[order[first]], rows), series=program.series)
    _warn_of_repeats(learned, held, asked)
    several = options.noise and argument in program.targets and _in_blocks(learned, held, asked)
    earlier = np.cumsum(asked.rows.real) - asked.rows.real
    found = {"n_rows": query.n_rows + (earlier - earlier[first][owner])[np.argsort(order)]}
    blocks = _blocks(held, asked, several)
    while len(blocks.start):
        batch = np.cumsum(blocks.given + blocks.end - blocks.task_start) // _BATCH_ROWS
        for index in np.split(np.arange(len(batch)), np.flatnonzero(np.diff(batch)) + 1):
            part, chosen = _as_tasks(learned, query, rows, order, take(blocks, index))
            # A row's own target is not among those before it, so its latents must not see it.
            own = rows.at(chosen).unweighted().masked(argument in program.targets)
            columns = predict_rows(learned, part, own, complete[chosen], options, several)
            for name, values in columns.items():
                found.setdefault(name, np.zeros(len(order), values.dtype))[chosen] = values
        blocks = _remaining(blocks, np.flatnonzero(found.pop(DEGENERATE, order < 0)[order]))
    return found


def _in_order(learned: Learned, query: Query) -> np.ndarray:
    """By task, and then by any time."""
    if query.table.owner.min() < 0:
        where = query.table.where(np.argmin(query.table.owner))
        raise DataError(f"With sequential=True every row needs a task, but {where} has none.")
    time = learned.schema.roles.time
    times = 0 * query.owner if time is None else learned.schema.read(query.table, time)
    return np.lexsort((times, query.owner))


def _warn_of_repeats(learned: Learned, held: Ragged, asked: Ragged) -> None:
    given, real = replace(held.observed(), ids=asked.ids), asked.rows.real
    seen = Ragged.group(asked.rows.at(real), asked.owner[real], asked.ids)
    if given.sizes.any() and asked.ids.is_unique:
        warn_of_repeated_rows(given, seen, not learned.program.analysis.discrete)


def _in_blocks(learned: Learned, held: Ragged, asked: Ragged) -> bool:
    """Whether `one_step_ahead` applies: the model's own density of a row must be that given all
    the rows before it, and no later row may have been seen.
    """
    series = learned.program.series
    if not series or series.joint or Ability.EVIDENCE not in learned.method.abilities.can:
        return False
    if series.autoregressive and (held.rows.incomplete.any() or asked.rows.incomplete.any()):
        return False
    later = held.rows.times > asked.rows.times[asked.starts][held.owner]
    return not (later & held.rows.real).any()


def _blocks(held: Ragged, asked: Ragged, several: bool) -> _Blocks:
    owner, sizes = asked.owner, held.sizes + asked.sizes
    before = np.arange(len(owner)) - asked.starts[owner] + held.sizes[owner]
    if not several and sizes.max() > MAX_ROWS and asked.sizes[sizes.argmax()] > 1:
        raise ModelError(
            f"Task {asked.ids[sizes.argmax()]} has {sizes.max():,} rows, given and queried. With "
            f"sequential=True this model takes {MAX_ROWS:,}, as it adapts again after each."
        )
    block = np.log1p(before) // np.log(_GROWTH) if several else before
    start = np.flatnonzero(np.diff([block, owner], prepend=-1).any(axis=0))
    task = owner[start]
    return _Blocks(asked.starts[task], start, np.append(start[1:], len(owner)), held.sizes[task])


def _remaining(blocks: _Blocks, degenerate: np.ndarray) -> _Blocks:
    """What is left of each block, from the first of those rows in it."""
    block, first = np.unique(np.searchsorted(blocks.end, degenerate, "right"), return_index=True)
    return take(blocks, block)._replace(start=degenerate[first])


def _as_tasks(
    learned: Learned, query: Query, rows: Rows, order: np.ndarray, blocks: _Blocks
) -> tuple[Query, np.ndarray]:
    """A query in which each block is a task; and its rows' positions in the whole query."""
    table, leading = query.table, order[blocks.start]
    owner, earlier = _ranges(blocks.task_start, blocks.start)
    kept = rows.real[order[earlier]] | bool(learned.program.series)
    added = Ragged.group(rows.at(order[earlier[kept]]), owner[kept], pd.RangeIndex(len(leading)))
    block, chosen = _ranges(blocks.start, blocks.end)
    chosen, source = order[chosen], table.source
    source = source.iloc[chosen] if isinstance(source, pd.DataFrame) else take(dict(source), chosen)
    ids = table.ids[table.owner[leading]]
    table = replace(table, source=source, owner=block, ids=ids, index=table.index[chosen])
    return query.extended(learned, table, query.which[leading], added), chosen


def _ranges(starts: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For all these ranges in turn: which one it is, and each position in it."""
    owner = np.repeat(np.arange(len(starts)), ends - starts)
    return owner, np.arange(len(owner)) + (ends - np.cumsum(ends - starts))[owner]
