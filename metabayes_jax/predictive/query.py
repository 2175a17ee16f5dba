"""Rows to predict, and the belief of each row's task."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from ..data.dtypes import positions
from ..data.table import Table
from ..data.tasks import Ragged
from ..kernels.axes import concatenate
from ..methods.results import Belief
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
        priors, attributes = None, None
        if names := learned.schema.roles.attributes:
            read = partial(replace(learned.schema, held=given).read, table)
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
        conditions = self.beliefs is None and self.given is not None and not self.cache
        return len(self.table) + (self.n_rows.max() * len(self.table.ids) if conditions else 0)

    @property
    def n_rows(self) -> np.ndarray:
        """For each row, the number that its task was adapted on."""
        counts = np.append(self.given.counts if self.given else np.zeros(0, int), 0)
        return counts[self.which.clip(max=len(counts) - 1)]
