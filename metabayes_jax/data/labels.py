"""Task ids and category labels whose types would merge or split them unnoticed."""

import datetime
import numbers
from collections.abc import Hashable

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype

from ..errors import DataError, warn
from .dtypes import normalised_ids

_SAMPLE = 1000


def require_exact(name: Hashable, labels: pd.Index) -> None:
    """Refuse floats so large that neighbouring whole numbers share one value."""
    if labels.dtype == object and infer_dtype(labels) != "string":
        labels = pd.Index([v for v in labels if isinstance(v, float | np.floating)], dtype=float)
    if labels.dtype.kind == "f" and len(labels):
        values = np.asarray(labels)
        if (largest := np.abs(values).max()) >= 2.0 ** (np.finfo(values.dtype).nmant + 1):
            raise DataError(
                f"Column {name!r} holds ids such as {largest:.0f} as {values.dtype}, which cannot "
                "keep their last digits, so different ids may have merged. Read the column as "
                "text or as integers (dtype 'Int64' allows missing values)."
            )


def warn_of_mixed_types(name: Hashable, labels: pd.Index) -> None:
    """Warn where a label appears both as text and as what the text spells, like 3 and '3'."""
    if labels.dtype != object or not infer_dtype(labels).startswith("mixed"):
        return
    spellings = {_spelling(label): label for label in labels if not isinstance(label, str)}
    for text in (label for label in labels if isinstance(label, str)):
        if (twin := spellings.get(_spelling(text))) is not None:
            warn(
                f"Column {name!r} has both {_typed(twin)} and {_typed(text)}. They are kept "
                "apart; if they are the same, give the column one type."
            )
            return


def type_mismatch(known: pd.Index, others: pd.Index) -> str:
    """A sentence on how labels that were not found differ in type from the known ones, if so."""
    kinds = {_kind(label) for label in normalised_ids(known[:_SAMPLE])}
    for label in normalised_ids(others[:_SAMPLE]):
        if kinds and _kind(label) not in kinds:
            return (
                f" The known ones are like {_typed(known[0])}, but these are like "
                f"{_typed(label)}: give both one type."
            )
    return ""


def _spelling(label: object) -> str:
    return str(label).strip().removesuffix(" 00:00:00").removesuffix(".0")


def _kind(label: object) -> str:
    if isinstance(label, tuple):
        return " and ".join(map(_kind, label))
    if isinstance(label, datetime.datetime):
        return "time with a zone" if label.tzinfo else "time with no zone"
    if isinstance(label, str | numbers.Real):
        return "text" if isinstance(label, str) else "number"
    return "object"


def _typed(label: object) -> str:
    label = label.item() if isinstance(label, np.generic) else label
    return f"{label!r} ({_kind(label)}, {type(label).__name__})"
