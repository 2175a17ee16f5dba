"""One form for each kind of value, whichever library and dtype held it."""

import datetime
import numbers
from contextlib import suppress
from decimal import Decimal

import numpy as np
import pandas as pd


def without_arrow(values: pd.Series) -> pd.Series:
    """An Arrow-backed or sparse column in one of pandas' own dtypes."""
    if isinstance(values.dtype, pd.SparseDtype):
        return values.sparse.to_dense()
    if not isinstance(values.dtype, pd.ArrowDtype):
        return values
    import pyarrow as pa  # loaded already, as it holds the column

    found = pa.array(values).to_pandas(date_as_object=False, integer_object_nulls=True)
    return found.set_axis(values.index).rename(values.name)


def normalised(values: pd.Series) -> pd.Series:
    """Decimals, fractions, dates and durations in NumPy's dtypes, as are any such categories."""
    values = without_arrow(values)
    if isinstance(values.dtype, pd.CategoricalDtype):
        categories = pd.Index(normalised(pd.Series(values.cat.categories)), tupleize_cols=False)
        return values.cat.rename_categories(categories) if categories.is_unique else values
    if values.dtype == np.float16:  # pandas cannot index these
        return values.astype(np.float32)
    if values.dtype != object or pd.api.types.infer_dtype(values) in ("string", "boolean", "empty"):
        return values
    kinds = {*map(type, present := values.dropna())}

    def all_are(*wanted: type) -> bool:
        return bool(kinds) and all(issubclass(kind, wanted) for kind in kinds)

    with suppress(ValueError, OverflowError):  # such as mixed time zones, which stay as they are
        if all_are(datetime.date, np.datetime64):
            return pd.to_datetime(values)
        if all_are(datetime.timedelta, np.timedelta64):
            return pd.to_timedelta(values)
        if all_are(numbers.Real, Decimal) and not kinds & {bool, np.bool_}:
            return _numeric(values, present)
    return values


def _numeric(values: pd.Series, present: pd.Series) -> pd.Series:
    floats = values.where(values.notna(), np.nan).astype(float)
    if floats.abs().max() >= 2**53:  # ids, which a float would round
        exact = not any(isinstance(v, float | np.floating) or v != int(v) for v in present)
        whole = [None if missing else int(v) for v, missing in zip(values, floats.isna()) if exact]
        return pd.Series(whole, values.index, object, values.name) if exact else values
    return floats.astype(np.int64) if (floats % 1 == 0).all() else floats


def positions(known: pd.Index, asked: pd.Index) -> np.ndarray:
    """Where each of `asked` is among the `known` ids, or -1, however the two are typed."""
    if object not in (known.dtype, asked.dtype):
        return known.get_indexer(asked)
    found = known.astype(object).get_indexer(asked.astype(object))
    if (found < 0).any() and (known := normalised_ids(known)).is_unique:
        again = known.astype(object).get_indexer(normalised_ids(asked).astype(object))
        return np.where(found < 0, again, found)
    return found


def normalised_ids(ids: pd.Index) -> pd.Index:
    """`normalised`, for labels that may be tuples."""
    if len(ids) and all(isinstance(label, tuple) for label in ids):
        parts = pd.DataFrame(list(ids), dtype=object)
        columns = [normalised(part) for _, part in parts.items()]
        return pd.Index([*zip(*columns)], tupleize_cols=False)
    return pd.Index(normalised(pd.Series(ids)), tupleize_cols=False)
