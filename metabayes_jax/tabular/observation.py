"""The columns that say how a row was observed: its standard error, weight and censoring."""

from typing import Any

import numpy as np
import pandas as pd

from ..data.table import Table
from ..errors import DataError, count

SIDES = {"left": -1.0, "none": 0.0, "right": 1.0}
_REMEDIES = {
    "standard error": "Give the standard error of that row's target, or remove the row.",
    "weight": "A weight is how many rows it counts as. To leave a row out, remove it.",
}


def read_positive(table: Table, name: Any, noun: str) -> np.ndarray:
    values = table.numbers(name).astype(float)
    if (bad := values <= 0).any():
        row = np.argmax(bad)
        raise DataError(
            f"Column {name!r} is {values[row]:g} in {table.where(row)}, but a {noun} must be "
            f"positive ({count(bad.sum(), 'row')} like it). {_REMEDIES[noun]}"
        )
    return values


def read_censoring(table: Table, name: Any) -> np.ndarray:
    """An empty cell is `none`, which pandas itself reads as missing if it is capitalised."""
    codes, words = pd.factorize(table.column(name))
    sides = [SIDES.get(str(word).strip().casefold() or "none", np.nan) for word in words]
    values = np.array([*sides, SIDES["none"]])[codes]
    if (bad := np.isnan(values)).any():
        row = np.argmax(bad)
        raise DataError(
            f"Column {name!r} is {str(words[codes[row]])!r} in {table.where(row)} "
            f"({count(bad.sum(), 'row')} like it). Write 'left' if the true value is at most the "
            "target, 'right' if it is at least the target, and 'none' if it is the target. "
            "For a survival status, an event is 'none' and the rest are 'right'."
        )
    return values
