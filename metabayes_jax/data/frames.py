"""Polars, Arrow and other frames, through Narwhals. Inside the library every frame is pandas."""

import os
from collections.abc import Hashable, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, TypeAlias, TypeVar, Union, cast

import numpy as np
import pandas as pd

from ..errors import DataError

if TYPE_CHECKING:
    from narwhals.dtypes import DType
    from narwhals.stable.v2 import DataFrame, Implementation, Series
    from narwhals.stable.v2.typing import IntoDataFrame, IntoLazyFrame

Frame: TypeAlias = Union[pd.DataFrame, "IntoDataFrame"]  # of any library
Stored: TypeAlias = Union[str, os.PathLike[str], "IntoLazyFrame"]  # or an Arrow data set
Other = TypeVar("Other")


def _foreign(data: object) -> "DataFrame | None":
    """A Narwhals frame, or None for pandas and for what is no frame."""
    if isinstance(data, pd.DataFrame):
        return None
    import narwhals.stable.v2 as nw  # slow to import

    frame = nw.from_native(data, pass_through=True)
    if isinstance(frame, nw.LazyFrame):
        raise DataError(f"A {type(data).__name__} holds no rows yet. Collect it first.")
    return frame if isinstance(frame, nw.DataFrame) else None


def is_stored(data: object) -> bool:
    """Whether it stands for rows on disk: a path, an Arrow data set or a lazy frame."""
    if isinstance(data, pd.DataFrame):
        return False
    import narwhals.stable.v2 as nw
    from pyarrow.dataset import Dataset

    is_lazy = isinstance(nw.from_native(data, pass_through=True), nw.LazyFrame)
    return is_lazy or isinstance(data, str | os.PathLike | Dataset)


def as_pandas(data: "IntoDataFrame | Other") -> pd.DataFrame | Other:
    """Anything but a frame stays as it is."""
    if (frame := _foreign(data)) is None:
        return cast(Other, data)
    inexact = [name for name, kind in frame.schema.items() if _is_long(frame, name, kind)]
    # An unused column may hold anything, so one that Arrow cannot convert becomes objects.
    with suppress(ValueError, TypeError, NotImplementedError):
        if not inexact:
            return frame.to_pandas()
    columns = {k: _column(frame.get_column(k), k in inexact) for k in frame.columns}
    return pd.DataFrame(columns, copy=False)


def _is_long(frame: "DataFrame", name: str, kind: "DType") -> bool:
    """Whether these are integers with gaps, and too long for the floats that they would become."""
    if not kind.is_integer() or (column := frame.get_column(name)).null_count() in (0, len(frame)):
        return False
    return max(column.max(), -column.min()) >= 2**53


def _column(column: "Series", as_objects: bool) -> pd.Series:
    with suppress(ValueError, TypeError, NotImplementedError):
        if not as_objects:
            return column.to_pandas()
    return pd.Series(column.to_list(), dtype=object)


def backend_of(data: object) -> "Implementation | None":
    """The library whose frame `data` is, unless that is pandas."""
    return None if (frame := _foreign(data)) is None else frame.implementation


def date_columns(data: object) -> tuple[str, ...]:
    """Those of a type that has no time of day, which pandas lacks."""
    if (frame := _foreign(data)) is None:
        return ()
    import narwhals.stable.v2 as nw

    return tuple(name for name, kind in frame.schema.items() if kind == nw.Date)


def to_backend(
    frame: pd.DataFrame, backend: "Implementation | None", dates: Iterable[str] = ()
) -> Frame:
    """The index is dropped, and NaN becomes null. The `dates` get that type if it loses nothing."""
    if backend is None:
        return frame
    times = frame.filter(dates).select_dtypes("datetime")
    days = {name: x.dt.date for name, x in times.items() if x.equals(x.dt.normalize())}
    return _converted(frame.assign(**days), backend).to_native()


def like(
    frame: pd.DataFrame, source: object, copied: Iterable[Hashable], rows: np.ndarray | None = None
) -> Frame:
    """As the kind that `source` is. The `copied` columns are its `rows`, and keep their types."""
    if (original := _foreign(source)) is None:
        return frame
    copied = [name for name in copied if name in frame and name in original.columns]
    own = _converted(frame.drop(columns=copied), original.implementation)
    original = original if rows is None else original[rows]
    return own.with_columns(*map(original.get_column, copied)).select([*frame]).to_native()


def _converted(frame: pd.DataFrame, backend: "Implementation") -> "DataFrame":
    import narwhals.stable.v2 as nw
    import pyarrow as pa

    table = pa.Table.from_pandas(frame, preserve_index=False).replace_schema_metadata()
    return nw.from_arrow(table, backend=backend.to_native_namespace())
