"""Rows to predict: reading them, and finding the belief of each row's task."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..data.dtypes import positions
from ..data.screening import warn_of_extrapolation
from ..data.series import matching_rows
from ..data.table import Table
from ..data.tasks import Ragged, Rows
from ..errors import DataError, count, warn
from ..kernels.axes import concatenate, take
from ..methods.results import Belief
from ..model.protocol import feature_columns, target_columns
from ..model.reading import cause, query_defaults, read_rows, unseen_levels
from .learned import Learned
from .streaming import Cache


class Query(NamedTuple):
    """Rows to predict, and for each the position of its task's belief and `given` rows.

    Beliefs past those of `given` have no rows. `attributes` has a row for each, if they differ.
    `beliefs` is None if the method predicts from the given rows themselves, and `cache` has any
    statistics of those. `offset` is where a block starts in the whole query,
    so that blocks draw different random numbers.
    """

    table: Table
    beliefs: Belief
    which: np.ndarray
    given: Ragged | None = None
    attributes: np.ndarray | None = None
    cache: Cache | None = None
    offset: int = 0

    @classmethod
    def of(cls, learned: Learned, table: Table, given: Ragged | None, beliefs: Belief) -> "Query":
        """`beliefs` are those of `given`. The prior serves for any other task."""
        if given is None and not table.grouped and (names := learned.schema.roles.attributes):
            owner, ids = table.groups([*names])  # rows that differ in them are not of one task
            table = replace(table, owner=owner, ids=ids)
        position = np.full(len(table.ids), -1) if given is None else positions(given.ids, table.ids)
        which = np.append(position, -1)[table.owner]
        if learned.conditioner:
            return cls(table, None, which, given)
        if not (new := which < 0).any():
            return cls(table, beliefs, which, given, None if given is None else given.attributes)
        attributes = None
        if names := learned.schema.roles.attributes:
            schema = replace(learned.schema, held=given)
            values = np.nan_to_num(np.column_stack([schema.read(table, k) for k in names])[new])
            attributes, kinds = np.unique(values, axis=0, return_inverse=True)
            which[new] = len(given or ()) + kinds.ravel()
        priors = learned.prior_belief if attributes is None else learned.priors(attributes)
        if given is None:
            return cls(table, priors, which, None, attributes)
        beliefs, attributes = concatenate((beliefs, given.attributes), (priors, attributes))
        return cls(table, beliefs, which, given, attributes)

    def at(self, rows: np.ndarray, offset: int = 0) -> "Query":
        """A block of the rows, without their raw columns."""
        whole = self.table
        table = Table({}, whole.owner[rows], whole.ids, whole.index[rows], whole.grouped)
        return self._replace(table=table, which=self.which[rows], offset=offset)

    def held(self, which: np.ndarray, like: Rows) -> Ragged:
        """The given rows of each of these beliefs, as tasks numbered from 0. A prior has none."""
        rows, sizes = like.at(slice(0)), np.zeros(len(which), int)
        if self.given is not None:
            known = (which >= 0) & (which < len(self.given))
            tasks = self.given.take(which[known])
            rows, sizes[known] = tasks.rows, tasks.sizes
        return Ragged(rows, sizes, pd.RangeIndex(len(which)))

    def extended(self, learned: Learned, table: Table, which: np.ndarray, added: Ragged) -> "Query":
        """For the tasks of `table`, which have the rows of beliefs `which` and those `added`."""
        given = replace(self.held(which, added.rows), series=learned.program.series).join(added)
        attributes = take(self.attributes, which)
        # A task that still has no rows keeps its belief, which is the prior.
        informed, others = np.flatnonzero(given.sizes), np.flatnonzero(given.sizes == 0)
        given, order = (
            replace(given, attributes=attributes).take(informed),
            np.append(informed, others),
        )
        beliefs = take(self.beliefs, which[others])
        if beliefs is not None and len(given):
            beliefs = concatenate(learned.adapt(given).belief, beliefs)
        return Query(
            table, beliefs, np.argsort(order)[table.owner], given or None, take(attributes, order)
        )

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
        conditions = self.beliefs is None and self.given is not None and not self.cache
        return len(self.table) + (self.n_rows.max() * len(self.table.ids) if conditions else 0)

    @property
    def n_rows(self) -> np.ndarray:
        """For each row, the number that its task was adapted on."""
        counts = np.append(self.given.counts if self.given else np.zeros(0, int), 0)
        return counts[self.which.clip(max=len(counts) - 1)]


def with_own_targets(learned: Learned, query: Query) -> Query:
    """Adapted also on the query's rows that it does not hold yet, as the latents of a row depend on
    its target.
    """
    schema, program = replace(learned.schema, held=query.given), learned.program
    rows = read_rows(schema, program, query.table, query_defaults(schema, True))[0]
    _, first, owner = np.unique(query.owner, return_index=True, return_inverse=True)
    held = query.held(query.which[first], rows)
    new = matching_rows(held.rows.contents(held.owner), rows.contents(owner)) < 0
    if not (new & rows.real).any():
        return query
    new &= rows.real | bool(program.series)
    table = replace(query.table, owner=owner, ids=query.table.ids[query.table.owner[first]])
    added = Ragged.group(rows.at(new), owner[new], pd.RangeIndex(len(first)))
    return query.extended(learned, table, query.which[first], added)


def query_rows(
    learned: Learned, query: Query, *, noise: bool = True, weighted: bool = False
) -> tuple[Rows, np.ndarray]:
    """The encoded rows, and which are complete. Without `noise`, targets are not read."""
    schema, program, table = replace(learned.schema, held=query.given), learned.program, query.table
    if not noise:
        table = table.without(target_columns(schema, program))
    for name in query_defaults(schema, False).keys() - query_defaults(schema, noise).keys():
        if name not in table:
            raise DataError(
                f"The data have no column {name!r}, which a new observation depends on. Add it, "
                "or ask for the expected value with noise=False (--expected on the command line)."
            )
    rows, complete = read_rows(schema, program, table, query_defaults(schema, noise))
    if not complete.all():
        why = cause(schema, table, feature_columns(schema, program))
        if not complete.any() and unseen_levels(schema, table):
            raise DataError(f"No row can be predicted: every row has {why}.")
        kind = "a missing or unknown" if unseen_levels(schema, table) else "a missing"
        warn(
            f"Predictions are NaN for {count((~complete).sum(), 'row')} with {kind} feature, "
            f"first {table.where(np.argmin(complete))}. The rows have {why}."
        )
    warn_of_extrapolation(schema.read, table, learned.ranges)
    return rows if weighted else rows.unweighted(), complete
