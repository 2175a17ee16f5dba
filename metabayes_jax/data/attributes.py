"""Columns that are constant in a task: reading them, and their design matrix."""

from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd

from ..errors import DataError, count, listing, warn
from ..kernels.axes import AnyArray, namespace
from .dtypes import positions
from .encoding import Encoding
from .labels import type_mismatch
from .table import Reader, Table
from .tasks import Ragged


def with_unseen_level(table: Table, encoding: Encoding, codes: np.ndarray) -> np.ndarray:
    """A label's `codes`, where any unseen level has the code after the last."""
    if (levels := encoding.levels) is None:
        return codes
    labels = table.column(name := encoding.name)
    unseen = np.isnan(codes) & labels.notna().to_numpy()
    new = pd.Index(labels[unseen].unique(), dtype=object)
    if hint := type_mismatch(pd.Index(levels, dtype=object), new):
        warn(f"In column {name!r}, {listing(new)} count as levels not seen in training.{hint}")
    return np.where(unseen, len(levels), codes)


def read_attribute(
    table: Table, name: Hashable, read: Reader, held: Ragged | None, place: int
) -> np.ndarray:
    """A row without it takes it from its task's other rows, here or at `place` in `held`."""
    known = np.full(len(table.ids) + 1, np.nan)
    if held is not None and held.attributes is not None:
        known[:-1] = np.append(held.attributes[:, place], np.nan)[positions(held.ids, table.ids)]
    if name not in table and not np.isnan(known[table.owner]).any():
        return known[table.owner]
    values = read(table, name).astype(float)
    if not table.grouped:
        return values
    codes = pd.Series(pd.factorize(table.column(name))[0]).where(~np.isnan(values))
    first = codes.groupby(table.owner).transform("first")
    changed = np.abs(values - known[table.owner]) > 1e-9 * np.abs(values)
    if (varies := np.asarray(((codes - first).abs() > 0) | changed) & (table.owner >= 0)).any():
        row = np.argmax(varies)
        raise DataError(
            f"The attribute {name!r} varies within {count(len({*table.owner[varies]}), 'task')}"
            f": it changes to {table.column(name).iloc[row]} in {table.where(row)}. An "
            "attribute is constant in a task; make this column a feature, shared or a group."
        )
    filled = pd.Series(values).groupby(table.owner).transform("first").to_numpy()
    filled = np.where(np.isnan(filled), known[table.owner], filled)
    return np.where(table.owner >= 0, filled, values)


def design_matrix(encodings: Sequence[Encoding], values: AnyArray) -> np.ndarray:
    """Standardised numbers and centred indicators of all levels; then each label's "unseen"."""
    xp, seen, unseen = namespace([values]), [], []
    for e, column in zip(encodings, values.T):
        if e.levels is None:
            seen += e.standardise(column)
        else:
            seen += [(column == code) - share for code, share in enumerate(e.shares)]
            unseen += [(column >= len(e.levels)) | (column < 0)]
    return xp.nan_to_num(xp.stack(seen + unseen, axis=1).astype(float))
