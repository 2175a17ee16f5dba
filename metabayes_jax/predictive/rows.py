"""A query's rows, and their way through compiled code in tiles of one task each."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np

from ..data.chunks import Chunk, blocks, chunk_length, map_tasks
from ..data.screening import warn_of_extrapolation
from ..data.tasks import Rows
from ..errors import DataError, ModelError, count, listing, require_choice, warn
from ..kernels.axes import take
from ..model.program import Program
from ..model.rules import require_independent_rows, require_no_later_rows, require_predictable
from ..model.sites import headline
from .learned import Learned
from .query import Query, conditioned, map_series, merged

MAX_DRAWN = 2**30  # numbers in one array of draws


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
) -> Any:
    """Run `compiled` on the query's rows, together with whatever rows they depend on.

    `extra` are further columns of the query's own.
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
    rows = conditioned(learned, query, rows, seed, n)
    return map_tiles(compiled, query, Rows(rows.columns | (extra or {}), rows.seen), per_row)


def map_tiles(compiled: Callable[..., Any], query: Query, rows: Rows, per_row: int) -> Any:
    """Run `compiled(beliefs, rows, task, tile)` on tiles of one task's rows each."""
    owner = query.owner
    order, sizes = np.argsort(owner, kind="stable"), np.bincount(owner)
    typical, many = len(owner) / np.count_nonzero(sizes), len(owner) > 2**12
    width = 1 if many and typical < 3 else 32 if many and typical > 48 else 8
    tiles = -(-sizes // width)
    task = np.repeat(np.arange(len(sizes)), tiles)
    within = (np.arange(len(task)) - (np.cumsum(tiles) - tiles)[task])[:, None] * width
    within = within + np.arange(width)
    real = within < sizes[task, None]
    source = order[(np.cumsum(sizes) - sizes)[task, None] + np.where(real, within, 0)]
    per_row = max(per_row, rows.row_size)

    def parts() -> Iterator[Chunk]:
        for index in blocks(np.arange(len(task)), chunk_length(len(task), width * per_row)):
            beliefs = take(query.beliefs, query.which[source[index, 0]])
            yield Chunk(index, (beliefs, rows.at(source[index]), task[index]))

    found = map_tasks(lambda chunk: compiled(*chunk.rows, chunk.places), parts(), len(task))
    back = np.argsort(order)
    return jax.tree.map(lambda leaf: leaf[real][back], found)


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
