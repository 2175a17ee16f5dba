"""Rows to predict, and what their tasks' given rows say of them where no belief can hold that."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
from jax import Array

from ..data.chunks import chunks, prefetch
from ..data.table import Table
from ..data.tasks import Ragged, Rows
from ..inference.results import Belief
from ..methods.base import CONDITIONED, Method, State
from ..model.program import Program
from ..runtime.devices import QUICK_COMPILATION, shard
from .learned import Learned


class Query(NamedTuple):
    """Rows to predict, and for each the position of its task's belief and `given` rows."""

    table: Table
    beliefs: Belief
    which: np.ndarray
    given: Ragged | None = None


def conditioned(
    learned: Learned, query: Query, rows: Rows, seed: int, n: int | None = None
) -> Rows:
    """The query's `rows`, with the result of the method's `condition` among their columns."""
    if not learned.method.conditions_on_rows:
        return rows
    _, first, owner = np.unique(query.table.owner, return_index=True, return_inverse=True)
    tasks = asked = Ragged.group(rows.masked(False), owner, pd.RangeIndex(len(first)))
    if query.given is not None:
        known = np.flatnonzero(query.which[first] >= 0)
        held = query.given.take(query.which[first[known]])
        tasks = asked.join(replace(held, ids=pd.Index(known), attributes=None))
    compiled, order = partial(learned.bind(_condition), n, seed), np.argsort(owner, kind="stable")
    parts = chunks(tasks, learned.row_cost + 8 * (n or 0), free_padding=learned.free_padding)
    collected = None
    for places, found in prefetch((c.places, compiled(*shard((c.rows, c.places)))) for c in parts):
        found = jax.device_get(found)
        if collected is None:
            collected = jax.tree.map(lambda x: np.empty((len(owner), *x.shape[2:]), x.dtype), found)
        width = jax.tree.leaves(found)[0].shape[1]
        task, row = np.nonzero(
            (np.arange(width) < asked.sizes[places, None]) & (places[:, None] >= 0)
        )
        for whole, part in zip(jax.tree.leaves(collected), jax.tree.leaves(found)):
            whole[order[asked.starts[places[task]] + row]] = part[task, row]
    return Rows(rows.columns | {CONDITIONED: collected}, rows.seen)


@partial(jax.jit, static_argnums=(0, 1, 3), compiler_options=QUICK_COMPILATION)
def _condition(
    method: Method, program: Program, state: State, n: int | None, seed: int, *tasks: Any
) -> Any:
    def one(rows: Rows, task: Array) -> Any:
        # Past the positions of the tasks, which seed the noise of the observations.
        key = jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), 2**31 - 1), task)
        return method.condition(program, state, rows, key, n)

    return jax.vmap(one)(*tasks)
