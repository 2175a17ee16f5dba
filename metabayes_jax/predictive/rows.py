"""A query's rows, and their way through compiled code in tiles of one task each."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np

from ..data.chunks import Chunk, blocks, chunk_length
from ..data.screening import warn_of_extrapolation
from ..data.tasks import Rows
from ..errors import DataError, ModelError, count, listing, require_choice, warn
from ..kernels.axes import take
from ..model.program import Program
from ..model.rules import require_independent_rows, require_no_later_rows, require_predictable
from ..model.sites import headline
from ..runtime.devices import shard
from ..runtime.threads import in_parallel
from .batches import Batch, batches
from .learned import Learned
from .query import Query, conditioned, map_series, merged

MAX_DRAWN = 2**30  # numbers in one array of draws
_WIDTHS = np.array([1, 3, 5, 8, 12, 16, 32])  # of a tile; fewer than `_MANY_ROWS` always have 8
_MANY_ROWS = 2**12
_BLOCK_ROWS, _BLOCK_DRAWN = 2**14, 2**21  # rows, or rows times draws, conditioned at once
_BATCH_NUMBERS, _TASK_NUMBERS, _LEAST_BATCH = 2**24, 2**20, 16  # rows times draws in a batch
_TILE_COST = 4  # of the work on a tile's belief, in rows


def require_drawable(numbers: int) -> None:
    if numbers > MAX_DRAWN:
        raise ModelError(
            f"That is {numbers:,} drawn numbers; the limit is {MAX_DRAWN:,}. Ask for fewer draws."
        )


def target_argument(learned: Learned, target: Any) -> str:
    """The model's argument for a target named by its column, argument or site; or a
    deterministic site.
    """
    targets = learned.program.targets
    if target is None:
        if len(targets) > 1:
            raise ModelError(f"The model observes {listing(targets)}. Name one with target=.")
        return next(iter(targets))
    names = {name: name for name in learned.program.analysis.deterministic}
    names |= {site: argument for argument, site in targets.items()} | {k: k for k in targets}
    names |= {learned.schema.sources[argument][0]: argument for argument in targets}
    require_choice("target", target, names)
    return names[target]


def query_rows(learned: Learned, query: Query, *, noise: bool = True) -> tuple[Rows, np.ndarray]:
    """The encoded rows, and which are complete. Without `noise`, targets are not read."""
    schema, program, table = learned.schema.knowing(query.given), learned.program, query.table
    require_predictable(program)
    if not noise:
        table = table.without([name for k in program.targets for name in schema.sources[k]])
    for name in schema.defaults(False).keys() - schema.defaults(noise).keys():
        if name not in table:
            raise DataError(
                f"The data have no column {name!r}, which a new observation depends on. Add it, "
                "or ask for the expected value with noise=False (--expected on the command line)."
            )
    rows, complete = schema.rows(program, table, schema.defaults(noise))
    if not complete.all():
        features = (k for k in schema.sources if k not in program.targets)
        cause = schema.cause(table, [name for k in features for name in schema.sources[k]])
        if not complete.any() and schema.unseen(table):
            raise DataError(f"No row can be predicted: every row has {cause}.")
        kind = "a missing or unknown" if schema.unseen(table) else "a missing"
        warn(
            f"Predictions are NaN for {count((~complete).sum(), 'row')} with {kind} feature, "
            f"first {table.where(np.argmin(complete))}. The rows have {cause}."
        )
    warn_of_extrapolation(schema.read, table, learned.ranges)
    return rows.unweighted(), complete


def map_rows(
    compiled: Callable[..., Any],
    learned: Learned,
    query: Query,
    rows: Rows,
    target: str,
    seed: int,
    n: int | None,
    cost: int,
    extra: dict[str, np.ndarray] | None = None,
    exact: Callable[..., Any] | None = None,
) -> Any:
    """Run `compiled` on the query's rows, together with whatever rows they depend on.

    `extra` are further columns of the query's own. `exact` does again the rows that `compiled`
    finds `doubtful`.
    """
    program, per_row = learned.program, learned.row_cost + cost
    site = None if target in program.targets else target
    if program.series:
        found = merged(learned, query, rows, extra or {})
        if site:
            require_no_later_rows(program, found[0], learned.params, site)
        return map_series(compiled, query, found, per_row)
    if program.analysis.may_couple:  # in a way that the training rows did not show
        require_independent_rows(program, rows, learned.params, site)

    def run(part: Query, rows: Rows, extra: dict[str, np.ndarray]) -> Any:
        rows = conditioned(learned, part, rows, seed, n)
        rows = Rows(rows.columns | extra, rows.seen)
        result = map_tiles(compiled, part, rows, per_row)
        if exact and len(chosen := np.flatnonzero(result.pop("doubtful", False))):
            with learned.effort(len(chosen), loops=True):
                for name, values in map_tiles(exact, part, rows, per_row, chosen).items():
                    result[name][chosen] = values
        return result

    if len(places := _row_blocks(learned, query, n)) == 1:
        return run(query, rows, extra or {})
    collected, offset = None, 0
    for place in places:
        found = run(query.at(place, offset), *take((rows, extra or {}), place))
        collected, offset = _stored(collected, len(query.table), place, found), offset + len(place)
    return collected


def _row_blocks(learned: Learned, query: Query, n: int | None) -> list[np.ndarray]:
    """The rows to condition at once. For `n` joint draws, a task stays whole."""
    if not learned.method.conditions_on_rows:
        return [np.arange(len(query.table))]
    order = np.argsort(query.table.owner, kind="stable")
    if n is None:  # each block reads its tasks' given rows again, so it is no shorter than they are
        length = max(_BLOCK_ROWS, query.n_rows.max())
        return np.split(order, range(length, len(order), length))
    owner = query.table.owner[order]
    block = np.searchsorted(owner, owner) // max(_BLOCK_DRAWN // n, 1)
    return np.split(order, np.flatnonzero(np.diff(block)) + 1)


def _stored(whole: Any, length: int, place: np.ndarray, part: Any) -> Any:
    """`whole`, which is made if it is None, with `part` at these places of its first axis."""
    if whole is None:
        whole = jax.tree.map(lambda x: np.empty((length, *x.shape[1:]), x.dtype), part)
    for leaf, values in zip(jax.tree.leaves(whole), jax.tree.leaves(part)):
        leaf[place] = values
    return whole


def draw_batches(learned: Learned, query: Query, n: int, seed: int) -> Iterator[Batch]:
    """`n` joint draws of the query's rows, in batches that bound the memory in use."""
    most = _BATCH_NUMBERS // len(query.table)
    if learned.method.conditions_on_rows or learned.program.series:  # a task is drawn at once
        owner = query.owner
        longest = (np.bincount(owner)[owner] + query.n_rows).max()
        most = min(most, max(_TASK_NUMBERS // longest, _LEAST_BATCH))
    return batches(n, most, seed)


def map_tiles(
    compiled: Callable[..., Any], query: Query, rows: Rows, per_row: int, chosen: Any = slice(None)
) -> Any:
    """Run `compiled(beliefs, rows, task, tile)` on tiles of one task's `chosen` rows each."""
    owner, which, rows = query.owner[chosen], query.which[chosen], rows.at(chosen)
    order, sizes = np.argsort(owner, kind="stable"), np.bincount(owner)
    widths = _WIDTHS if len(query.table) > _MANY_ROWS else _WIDTHS[3:4]
    width = int(widths[np.argmin(-(sizes // -widths[:, None]).sum(axis=1) * (widths + _TILE_COST))])
    tiles = -(-sizes // width)
    task = np.repeat(np.arange(len(sizes)), tiles)
    within = (np.arange(len(task)) - (np.cumsum(tiles) - tiles)[task])[:, None] * width
    within = within + np.arange(width)
    real = within < sizes[task, None]
    source = order[(np.cumsum(sizes) - sizes)[task, None] + np.where(real, within, 0)]
    per_row = max(per_row, rows.row_size)

    def parts() -> Iterator[Chunk]:
        for index in blocks(np.arange(len(task)), chunk_length(len(task), width * per_row)):
            beliefs = take(query.beliefs, which[source[index, 0]])
            yield Chunk(index, (beliefs, rows.at(source[index]), task[index], index + query.offset))

    collected = None
    for index, found in in_parallel(
        lambda part: (part.places, compiled(*shard(part.rows))), parts()
    ):
        kept = real[index] & (index[:, None] >= 0)
        collected = _stored(collected, len(owner), source[index][kept], take(found, kept))
    return collected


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
