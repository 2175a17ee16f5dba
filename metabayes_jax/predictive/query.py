"""Rows to predict, and what their tasks' given rows say of them where no belief can hold that."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
from jax import Array

from ..data.chunks import Chunk, chunks
from ..data.dtypes import positions
from ..data.table import Table
from ..data.tasks import Ragged, Rows
from ..kernels.axes import concatenate, take
from ..methods.base import CONDITIONED, Method, State, shared_key
from ..methods.results import Belief
from ..model.program import Program
from ..model.rules import warn_of_gaps
from ..runtime.compilation import jit
from ..runtime.devices import shard
from ..runtime.threads import in_parallel
from .learned import Learned
from .streaming import Kept, before, unravel

ASKED = "targets of the query"  # passed among the columns, under a name no argument can have


class Query(NamedTuple):
    """Rows to predict, and for each the position of its task's belief and `given` rows.

    Beliefs past those of `given` have no rows. `attributes` has a row for each, if they differ.
    `kept` are any statistics of the given rows. `offset` is where a block starts in the whole
    query, so that blocks draw different random numbers.
    """

    table: Table
    beliefs: Belief
    which: np.ndarray
    given: Ragged | None = None
    attributes: np.ndarray | None = None
    kept: Kept | None = None
    offset: int = 0

    @classmethod
    def of(cls, learned: Learned, table: Table, given: Ragged | None, beliefs: Belief) -> "Query":
        """`beliefs` are those of `given`. The prior serves for any other task."""
        if given is None and not table.grouped and (names := learned.schema.roles.attributes):
            owner, ids = table.groups([*names])  # rows that differ in them are not of one task
            table = replace(table, owner=owner, ids=ids)
        position = np.full(len(table.ids), -1) if given is None else positions(given.ids, table.ids)
        which = np.append(position, -1)[table.owner]
        if learned.method.conditions_on_rows:
            return cls(table, None, which, given)
        if not (new := which < 0).any():
            return cls(table, beliefs, which, given, None if given is None else given.attributes)
        priors, attributes = None, None
        if names := learned.schema.roles.attributes:
            read = partial(learned.schema.knowing(given).read, table)
            values = np.nan_to_num(np.column_stack([*map(read, names)])[new])
            attributes, kinds = np.unique(values, axis=0, return_inverse=True)
            which[new], priors = len(given or ()) + kinds.ravel(), learned.priors(attributes)
        found = (learned.prior_belief if priors is None else priors), attributes
        found = found if given is None else concatenate((beliefs, given.attributes), found)
        return cls(table, found[0], which, given, found[1])

    def at(self, rows: np.ndarray, offset: int) -> "Query":
        """A block of the rows, without their raw columns."""
        table = Table({}, self.table.owner[rows], self.table.ids, self.table.index[rows])
        return self._replace(table=table, which=self.which[rows], offset=offset)

    @property
    def owner(self) -> np.ndarray:
        """From 0. Rows with no task form one more, or one for each value of the attributes."""
        if self.attributes is None:
            return self.table.owner + 1
        pairs = np.column_stack([self.table.owner, self.which])
        return np.unique(pairs, axis=0, return_inverse=True)[1].ravel()

    @property
    def size(self) -> int:
        """How many rows a prediction works on: the given ones too, if there is no belief."""
        conditions = self.beliefs is None and self.given is not None and not self.kept
        return len(self.table) + (self.n_rows.max() * len(self.table.ids) if conditions else 0)

    @property
    def n_rows(self) -> np.ndarray:
        """For each row, the number that its task was adapted on."""
        counts = np.append(self.given.counts if self.given else np.zeros(0, int), 0)
        return counts[self.which.clip(max=len(counts) - 1)]


def merged(
    learned: Learned, query: Query, rows: Rows, extra: dict[str, np.ndarray]
) -> tuple[Ragged, np.ndarray, np.ndarray]:
    """Time series of the given and queried rows; each one's belief; and where the query's are.

    The query's own targets are not seen, and are kept with `extra` among the columns as `ASKED`.
    """
    _, first, owner = np.unique(query.owner, return_index=True, return_inverse=True)
    which, order, ids = (
        query.which[first],
        np.argsort(owner, kind="stable"),
        pd.RangeIndex(len(first)),
    )
    hidden = {name: np.ones_like(rows.columns[name]) for name in rows.seen}
    asked = Ragged.group(Rows(rows.columns | hidden, rows.masked(False).seen), owner, ids)
    held = Ragged(asked.rows.at(slice(0)), 0 * asked.sizes, ids, series=learned.program.series)
    if query.given is not None:
        known = np.flatnonzero((which >= 0) & (which < len(query.given)))
        given = query.given.take(which[known])
        held = replace(
            held, rows=given.rows, sizes=np.bincount(known, given.sizes, len(ids)).astype(int)
        )
    labels = pd.Index([*query.table.ids[query.table.owner[first]]], tupleize_cols=False)
    ids = labels if labels.is_unique else ids  # for messages
    tasks, places = replace(held, ids=ids).merge(replace(asked, ids=ids))
    places, source = places[np.argsort(order)], np.zeros(len(tasks.owner), int)
    source[places] = np.arange(len(places))
    targets = Rows({name: rows.columns[name] for name in rows.seen} | extra, rows.seen).at(source)
    warn_of_gaps(learned.program, tasks)
    columns = tasks.rows.columns | {ASKED: targets}
    return replace(tasks, rows=tasks.rows._replace(columns=columns)), which, places


def map_series(
    compiled: Callable[..., Any], query: Query, found: tuple[Ragged, Any, Any], per_row: int
) -> Any:
    """`map_tiles` where each tile is a whole time series, as `merged` found them."""
    (tasks, which, places), parts = found, []
    for index, rows in chunks(tasks, per_row):
        given = shard((take(query.beliefs, which[index]), rows, index, index))
        slot = np.arange(rows.real.shape[1])
        real = (slot < tasks.sizes[index, None]) & (index[:, None] >= 0)
        result = take(jax.device_get(compiled(*given)), real)
        parts.append(((tasks.starts[index, None] + slot)[real], result))
    order, results = concatenate(*parts)
    return take(results, np.argsort(order)[places])


def conditioned(
    learned: Learned, query: Query, rows: Rows, seed: int, n: int | None = None
) -> Rows:
    """The query's `rows`, with the result of the method's `condition` among their columns."""
    if not learned.method.conditions_on_rows:
        return rows
    _, first, owner = np.unique(query.table.owner, return_index=True, return_inverse=True)
    tasks = asked = Ragged.group(rows.masked(False), owner, pd.RangeIndex(len(first)))
    # Joint draws need the rows themselves.
    earlier, anew = before(learned, {} if n else query.kept or {}, query.which[first], asked)
    if query.given is not None:
        known = np.flatnonzero((query.which[first] >= 0) & anew)
        held = query.given.take(query.which[first[known]])
        tasks = asked.join(replace(held, ids=pd.Index(known), attributes=None))
    compiled, order = partial(learned.bind(_condition), n, seed), np.argsort(owner, kind="stable")
    parts = chunks(tasks, learned.row_cost + 8 * (n or 0), free_padding=learned.free_padding)

    def run(chunk: Chunk) -> Any:
        given = chunk.places + query.offset, chunk.rows, take(earlier, chunk.places)
        return chunk.places, compiled(*shard(given))

    collected = None
    for places, found in in_parallel(run, parts):
        if collected is None:
            collected = jax.tree.map(lambda x: np.empty((len(owner), *x.shape[2:]), x.dtype), found)
        width = jax.tree.leaves(found)[0].shape[1]
        task, row = np.nonzero(
            (np.arange(width) < asked.sizes[places, None]) & (places[:, None] >= 0)
        )
        for whole, part in zip(jax.tree.leaves(collected), jax.tree.leaves(found)):
            whole[order[asked.starts[places[task]] + row]] = part[task, row]
    return Rows(rows.columns | {CONDITIONED: collected}, rows.seen)


@jit(0, 1, 3)
def _condition(
    method: Method, program: Program, state: State, n: int | None, seed: int, *tasks: Any
) -> Any:
    def one(task: Array, rows: Rows, flat: Array | None) -> Any:
        # Past the positions of the tasks, which seed the noise of the observations.
        key = jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), 2**31 - 1), task)
        earlier = None if flat is None else unravel(method, program, state, rows, flat)
        return method.condition(program, state, rows, key, shared_key(seed), n, earlier)

    return jax.vmap(one)(*tasks)
