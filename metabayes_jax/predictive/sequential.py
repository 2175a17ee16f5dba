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
from ..kernels.axes import concatenate, take
from ..methods.abilities import Ability
from .batches import collect
from .learned import Learned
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
    rows, complete = query_rows(learned, query)
    order = _in_order(learned, query)
    _, first, owner = np.unique(query.owner[order], return_index=True, return_inverse=True)
    asked = Ragged.group(rows.at(order), owner, query.table.ids[query.table.owner[order[first]]])
    held = replace(query.held(query.which[order[first]], rows), series=program.series)
    _warn_of_repeats(learned, held, asked)
    several = options.noise and argument in program.targets and _in_blocks(learned, held, asked)
    blocks = _blocks(held, asked, several)
    batch = np.cumsum(blocks.given + blocks.end - blocks.task_start) // _BATCH_ROWS

    def answered(index: np.ndarray) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        part, chosen = _as_tasks(learned, query, rows, order, take(blocks, index))
        return chosen, predict_rows(
            learned, part, rows.at(chosen), complete[chosen], options, several
        )

    batches = np.split(np.arange(len(batch)), np.flatnonzero(np.diff(batch)) + 1)
    earlier = np.cumsum(asked.rows.real) - asked.rows.real
    n_rows = query.n_rows + (earlier - earlier[first][owner])[np.argsort(order)]
    return {"n_rows": n_rows} | collect(map(answered, batches), len(order))


def _in_order(learned: Learned, query: Query) -> np.ndarray:
    """By task, and then by any time."""
    if query.table.owner.min() < 0:
        where = query.table.where(np.argmin(query.table.owner))
        raise DataError(f"With sequential=True every row needs a task, but {where} has none.")
    time = learned.schema.roles.time
    times = 0 * query.owner if time is None else learned.schema.read(query.table, time)
    return np.lexsort((times, query.owner))


def _warn_of_repeats(learned: Learned, held: Ragged, asked: Ragged) -> None:
    seen = replace(
        asked, rows=asked.rows.at(asked.rows.real), sizes=asked.sums(asked.rows.real).astype(int)
    )
    given = replace(held.observed(), ids=asked.ids)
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
    start = np.flatnonzero(
        np.diff(block, prepend=-1).astype(bool) | np.diff(owner, prepend=-1).astype(bool)
    )
    task = owner[start]
    return _Blocks(asked.starts[task], start, np.append(start[1:], len(owner)), held.sizes[task])


def _as_tasks(
    learned: Learned, query: Query, rows: Rows, order: np.ndarray, blocks: _Blocks
) -> tuple[Query, np.ndarray]:
    """A query in which each block is a task; and its rows' positions in the whole query."""
    series, n = learned.program.series, len(blocks.start)
    chosen, which = order[blocks.start[0] : blocks.end[-1]], query.which[order[blocks.start]]
    sizes, attributes = blocks.start - blocks.task_start, take(query.attributes, which)
    owner = np.repeat(np.arange(n), sizes)
    earlier = order[np.arange(len(owner)) + (blocks.start - np.cumsum(sizes))[owner]]
    kept = rows.real[earlier] | bool(series)
    added = Ragged.group(rows.at(earlier[kept]), owner[kept], pd.RangeIndex(n))
    given = replace(query.held(which, rows), series=series).join(added)
    # A block with no rows before it keeps the belief that it has, which is the prior.
    informed, others = np.flatnonzero(given.sizes), np.flatnonzero(given.sizes == 0)
    given, places = (
        replace(given, attributes=attributes).take(informed),
        np.append(informed, others),
    )
    beliefs = take(query.beliefs, which[others])
    if beliefs is not None and len(given):
        beliefs = concatenate(learned.adapt(given).belief, beliefs)
    block, table = np.repeat(np.arange(n), blocks.end - blocks.start), query.table
    source = table.source
    source = source.iloc[chosen] if isinstance(source, pd.DataFrame) else take(dict(source), chosen)
    ids = table.ids[table.owner[order[blocks.start]]]
    table = replace(table, source=source, owner=block, ids=ids, index=table.index[chosen])
    which = np.argsort(places)[block]
    return Query(
        table, beliefs, which, given if len(given) else None, take(attributes, places)
    ), chosen
