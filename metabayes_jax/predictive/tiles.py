"""A query's rows go through compiled code in tiles, each of which holds rows of one task."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar, cast

import jax
import numpy as np
import pandas as pd
from jax import Array

from ..data.chunks import Chunk, blocks, chunk_length, chunks
from ..data.tasks import Ragged, Rows
from ..errors import DataError, ModelError
from ..kernels.axes import AnyArray, concatenate, mapped, take
from ..methods.results import Belief
from ..model.program import Program
from ..model.rules import require_independent_rows, require_no_later_rows, warn_of_gaps
from ..model.sites import headline
from ..runtime.compilation import jit
from ..runtime.devices import shard
from ..runtime.threads import in_parallel
from .batches import Batch, batches, collect, common_key
from .learned import Fit, Learned
from .query import Query
from .streaming import before, unravel

Result = TypeVar("Result")  # arrays, led by (tile, row) when compiled and by row on the host

_WIDTHS = np.array([1, 3, 5, 8, 12, 16, 32])  # of a tile; fewer than `_MANY_ROWS` always have 8
_MANY_ROWS = 2**12
_BLOCK_ROWS, _BLOCK_DRAWN = 2**14, 2**21  # rows, or rows times draws, conditioned at once
_BATCH_NUMBERS, _TASK_NUMBERS, _LEAST_BATCH = 2**24, 2**20, 16  # rows times draws in a batch
_TILE_COST = 4  # of the work on a tile's belief, in rows


class Tile(NamedTuple):
    """Some rows of one task, and all that it takes to predict them.

    Attributes:
        rows: What the model is given. In a time series, the query's own targets are hidden here.
        observed: The targets that the query has for those rows.
        extra: Whatever else the caller gave for each row.
        task, position: The positions of the task and of the tile, which seed their draws.
    """

    belief: Belief
    rows: Rows
    observed: Rows | None
    extra: AnyArray | None
    task: AnyArray
    position: AnyArray

    @property
    def targets(self) -> Rows:
        return self.rows if self.observed is None else self.observed


class Work(NamedTuple):
    """How a compiled function is to be run on a query.

    Attributes:
        target: The target or deterministic site that it is for.
        cost: The numbers that it adds to the method's own for each row.
        draws: How many joint draws it makes, or None if it takes each row by itself.
        sequential: Whether a queried row of a time series is never one that has been observed.
        shown: Whether that series also has the query's own targets.
    """

    target: str
    seed: int
    cost: int = 0
    draws: int | None = None
    sequential: bool = False
    shown: bool = False


def map_rows(
    compiled: Callable[[Tile], Result],
    learned: Learned,
    query: Query,
    rows: Rows,
    work: Work,
    extra: np.ndarray | None = None,
    exact: Callable[[Tile], Result] | None = None,
) -> Result:
    """Run `compiled` on the query's rows, together with whatever rows they depend on.

    With `exact`, a result is a dict, and `exact` does again the rows that are `doubtful` in it.
    """
    program, per_row = learned.program, learned.row_cost + work.cost
    is_deterministic = work.target in program.analysis.deterministic.keys() - program.targets
    site = work.target if is_deterministic else None
    if program.series:
        tasks, places = _merged(program, query, rows, work)
        if site:
            require_no_later_rows(program, tasks, learned.params, site)
        return _map_series(compiled, query, tasks, places, rows, extra, per_row)
    # Rows may be coupled in a way that the training rows did not show.
    if program.analysis.may_couple and (site or not program.analysis.stepwise):
        require_independent_rows(program, rows, learned.params, site)

    def run(part: Query, rows: Rows, extra: np.ndarray | None) -> Result:
        by_row = rows, extra, _conditioned(learned, part, rows, work)
        widths = _WIDTHS if len(part.table) > _MANY_ROWS else _WIDTHS[3:4]
        result = _map_tiles(compiled, part, by_row, per_row, widths)
        if exact is None or not isinstance(result, dict):
            return result
        if len(chosen := np.flatnonzero(result.pop("doubtful", False))):
            with learned.effort(len(chosen)):
                again = _map_tiles(exact, part, by_row, per_row, _WIDTHS[:1], chosen)
            for name, values in result.items():
                values[chosen] = cast(dict, again)[name]
        return result

    if len(row_blocks := _row_blocks(learned, query, work.draws)) == 1:
        return run(query, rows, extra)
    offsets = np.cumsum([0, *map(len, row_blocks)])
    parts = (
        (place, run(query.at(place, offset), *take((rows, extra), place)))
        for place, offset in zip(row_blocks, offsets)
    )
    return collect(parts, len(query.table))


@contextmanager
def naming_site(program: Program, target: str) -> Iterator[None]:
    """A distribution may lack what a prediction needs in more ways than can be listed."""
    try:
        yield
    except (DataError, ModelError):
        raise
    except Exception as error:
        if target not in program.targets:
            raise
        raise ModelError(
            f"The {program.analysis.families[target].__name__} distribution at site "
            f"{program.targets[target]!r} cannot be predicted: {headline(error)}"
        ) from error


def draw_batches(learned: Learned, query: Query, n: int, seed: int) -> Iterator[Batch]:
    """`n` joint draws of the query's rows, in batches that bound the memory in use."""
    most = _BATCH_NUMBERS // len(query.table)
    if learned.conditioner or learned.program.series:  # a task is drawn at once
        owner = query.owner
        longest = (np.bincount(owner)[owner] + query.n_rows).max()
        most = min(most, max(_TASK_NUMBERS // longest, _LEAST_BATCH))
    return batches(n, most, seed)


def _row_blocks(learned: Learned, query: Query, n: int | None) -> list[np.ndarray]:
    """The rows to condition at once. For `n` joint draws, a task stays whole."""
    if not learned.conditioner:
        return [np.arange(len(query.table))]
    order = np.argsort(query.table.owner, kind="stable")
    if n is None:  # each block reads its tasks' given rows again, so it is no shorter than they are
        length = max(_BLOCK_ROWS, query.n_rows.max())
        return np.split(order, range(length, len(order), length))
    owner = query.table.owner[order]
    block = np.searchsorted(owner, owner) // max(_BLOCK_DRAWN // n, 1)
    return np.split(order, np.flatnonzero(np.diff(block)) + 1)


def _map_tiles(
    compiled: Callable[[Tile], Result],
    query: Query,
    by_row: tuple[Rows, np.ndarray | None, Belief],
    per_row: int,
    widths: np.ndarray,
    chosen: np.ndarray | slice = np.s_[:],
) -> Result:
    """Run `compiled` on tiles of the `chosen` rows, all of the best of these `widths`.

    `by_row` has the query's rows, their extras, and any beliefs from the method's conditioner.
    """
    owner, which, by_row = query.owner[chosen], query.which[chosen], take(by_row, chosen)
    order, sizes = np.argsort(owner, kind="stable"), np.bincount(owner)
    width = int(widths[np.argmin(-(sizes // -widths[:, None]).sum(axis=1) * (widths + _TILE_COST))])
    tiles = -(-sizes // width)
    task = np.repeat(np.arange(len(sizes)), tiles)
    within = (np.arange(len(task)) - (np.cumsum(tiles) - tiles)[task])[:, None] * width
    within = within + np.arange(width)
    real = within < sizes[task, None]
    source = order[(np.cumsum(sizes) - sizes)[task, None] + np.where(real, within, 0)]
    per_row = max(per_row, sum(leaf[0].size for leaf in jax.tree.leaves(by_row)))

    def run(index: np.ndarray) -> tuple[np.ndarray, Result]:
        rows, extra, beliefs = take(by_row, source[index])
        if beliefs is None:
            beliefs = take(query.beliefs, which[source[index, 0]])
        tiles = Tile(beliefs, rows, None, extra, task[index], index + query.offset)
        return index, compiled(shard(tiles))

    def parts() -> Iterator[tuple[np.ndarray, Result]]:
        length = chunk_length(len(task), width * per_row)
        for index, found in in_parallel(run, blocks(np.arange(len(task)), length)):
            filled = real[index] & (index[:, None] >= 0)
            yield source[index][filled], take(found, filled)

    return collect(parts(), len(owner))


def _merged(program: Program, query: Query, rows: Rows, work: Work) -> tuple[Ragged, np.ndarray]:
    """Time series of the given and queried rows, and where the latter are.

    The query's own targets are not seen, unless they are `shown`.
    """
    _, first, owner = np.unique(query.owner, return_index=True, return_inverse=True)
    labels = pd.Index([*query.table.ids[query.table.owner[first]]], tupleize_cols=False)
    ids = labels if labels.is_unique else pd.RangeIndex(len(first))  # for messages
    hidden = rows.columns | {name: np.ones_like(rows.columns[name]) for name in program.targets}
    # Two rows that both have a target stay apart.
    seen = {name: np.full(len(owner), work.sequential and name in hidden) for name in rows.seen}
    asked = Ragged.group(Rows(rows.columns if work.shown else hidden, seen), owner, ids)
    held = replace(query.held(query.which[first], rows), ids=ids, series=program.series)
    tasks, places = held.merge(asked)
    places = places[np.argsort(np.argsort(owner, kind="stable"))]
    for name in program.targets if work.sequential else ():
        tasks.rows.seen[name][places] = rows.seen[name] & work.shown
    warn_of_gaps(program, tasks)
    return tasks, places


def _map_series(
    compiled: Callable[[Tile], Result],
    query: Query,
    tasks: Ragged,
    places: np.ndarray,
    queried: Rows,
    extra: np.ndarray | None,
    per_row: int,
) -> Result:
    """Each tile is a whole time series."""
    parts, source = [], np.zeros(len(tasks.owner), int)  # a given row borrows the query's first
    source[places] = np.arange(len(places))
    which = np.zeros(len(tasks), int)
    which[tasks.owner[places]] = query.which
    is_queried = np.isin(np.arange(len(source)), places)
    observed = Rows({k: x for k, x in queried.columns.items() if k in queried.seen}, queried.seen)
    for index, rows in chunks(tasks, per_row):
        slot = np.arange(rows.real.shape[1])
        place = tasks.starts[index, None] + np.minimum(slot, tasks.sizes[index, None] - 1)
        queried_slots = is_queried[place] & (slot < tasks.sizes[index, None])
        own = observed.at(source[place]).masked(queried_slots), take(extra, source[place])
        tiles = Tile(take(query.beliefs, which[index]), rows, *own, index, index)
        real = (slot < tasks.sizes[index, None]) & (index[:, None] >= 0)
        parts.append((place[real], take(jax.device_get(compiled(shard(tiles))), real)))
    order, results = concatenate(*parts)
    return take(results, np.argsort(order)[places])


def _conditioned(learned: Learned, query: Query, rows: Rows, work: Work) -> Belief:
    """What the method's conditioner says of each of the query's `rows`, if it has one."""
    if not learned.conditioner:
        return None
    _, first, owner = np.unique(query.table.owner, return_index=True, return_inverse=True)
    asked = Ragged.group(rows.masked(False), owner, pd.RangeIndex(len(first)))
    cache = {} if work.draws else query.cache or {}  # joint draws need the rows themselves
    earlier, anew = before(learned, cache, query.which[first], asked)
    tasks = asked.join(query.held(np.where(anew, query.which[first], -1), rows))
    compiled = partial(_condition, learned.on_device, work.draws, work.seed)
    per_row, order = learned.row_cost + 8 * (work.draws or 0), np.argsort(owner, kind="stable")

    def run(chunk: Chunk) -> tuple[np.ndarray, Belief]:
        given = chunk.places + query.offset, chunk.rows, take(earlier, chunk.places)
        return chunk.places, compiled(*shard(given))

    def parts() -> Iterator[tuple[np.ndarray, Belief]]:
        padded = chunks(tasks, per_row, free_padding=learned.compilation.free_padding)
        for places, found in in_parallel(run, padded):
            slot = np.arange(jax.tree.leaves(found)[0].shape[1])
            task, row = np.nonzero((slot < asked.sizes[places, None]) & (places[:, None] >= 0))
            yield order[asked.starts[places[task]] + row], take(found, (task, row))

    return collect(parts(), len(owner))


@jit(1)
def _condition(
    fit: Fit, n: int | None, seed: int, tasks: Array, rows: Rows, statistics: Array | None
) -> Belief:
    condition = fit.conditioner
    assert condition is not None

    def one(task: Array, rows: Rows, flat: Array | None) -> Belief:
        # Past the positions of the tasks, which seed the noise of the observations.
        key = jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), 2**31 - 1), task)
        earlier = None if flat is None else unravel(fit, rows, flat)
        return condition(fit.state, rows, key, common_key(seed), n, earlier)

    return mapped(one, tasks, rows, statistics)
