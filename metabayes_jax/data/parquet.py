"""Parquet files as one Arrow data set, with a type for each column that loses nothing."""

import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import PurePath
from typing import Literal
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.dataset as ds

from ..errors import DataError

Selection = Callable[[list[str]], list[str]]  # the columns to read, given all

_FORMAT = ds.ParquetFileFormat(
    default_fragment_scan_options=ds.ParquetFragmentScanOptions(
        pre_buffer=False, use_buffered_stream=True, buffer_size=2**20
    )
)
_PANDAS = {"text": {"unicode", "str", "string"}, "category": {"categorical"}}
_MISSING = "__HIVE_DEFAULT_PARTITION__"
_DATE = r"\d{4}-\d\d-\d\d"
_TIME = _DATE + r"[ T]\d\d:\d\d(:\d\d(\.\d+)?)?"
# A leading zero marks an id, which stays text.
_WRITTEN = {
    r"0|-?[1-9]\d{0,17}": pa.int64(),
    r"-?(0|[1-9]\d{0,14})(\.\d+)?(e[-+]\d+)?": pa.float64(),
    "(?i)true|false": pa.bool_(),
    _DATE: pa.date32(),
    _TIME: pa.timestamp("ns"),
    _TIME + r"(Z|[-+]\d\d:?\d\d)": pa.timestamp("ns", "UTC"),
}


def dataset_at(path: str, select: Selection) -> tuple[ds.Dataset, list[str]]:
    """With the selected columns; and the names of all. Arrow would take the first file's types."""
    files = [*ds.dataset(path, format=_FORMAT).get_fragments()]
    if not files:
        raise DataError(f"There is no Parquet file in {path}.")
    types: dict[str, dict[pa.DataType, None]] = defaultdict(dict)
    keys: dict[str, set[str]] = defaultdict(set)
    for file in files:
        for field in file.physical_schema:
            types[field.name][plain_type(field.type)] = None
        for folder in PurePath(file.path.removeprefix(path)).parent.parts:
            name, is_key, value = map(unquote, folder.partition("="))
            if is_key:
                keys[name].add(value)
    texts = saved_by_pandas_as("text", first := files[0].physical_schema)
    for name, values in keys.items():
        kind = pa.string() if name in texts else _written_type(values - {_MISSING})
        types.setdefault(name, {kind: None})
    schema = pa.schema({name: _common(name, [*types[name]]) for name in select([*types])})
    parts = pa.schema({x.name: without_dictionary(x.type) for x in schema if x.name in keys})
    schema = pa.schema(
        [parts.field(x.name) if x.name in keys else x for x in schema], first.metadata
    )
    return ds.dataset(path, schema, _FORMAT, partitioning=ds.HivePartitioning(parts)), [*types]


def saved_by_pandas_as(kind: Literal["text", "category"], schema: pa.Schema) -> set[str]:
    """Only its metadata tell digits in a folder's name, or a category of numbers, from numbers."""
    columns = (schema.pandas_metadata or {}).get("columns", [])
    return {x["field_name"] for x in columns if {x["pandas_type"], x["numpy_type"]} & _PANDAS[kind]}


def plain_type(kind: pa.DataType) -> pa.DataType:
    """One that holds the same values, and that Arrow can sort, join and merge."""
    if pa.types.is_dictionary(kind):
        return pa.dictionary(pa.int32(), plain_type(kind.value_type), kind.ordered)
    wider = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
    return (wider | {pa.float16(): pa.float32()}).get(kind, kind)


def without_dictionary(kind: pa.DataType) -> pa.DataType:
    return kind.value_type if pa.types.is_dictionary(kind) else kind


def _common(name: str, kinds: list[pa.DataType]) -> pa.DataType:
    if not all(pa.types.is_dictionary(kind) or pa.types.is_null(kind) for kind in kinds):
        kinds = [*map(without_dictionary, kinds)]
    schemas = [pa.schema({name: kind}) for kind in kinds]
    return pa.unify_schemas(schemas, promote_options="permissive").field(0).type


def _written_type(values: set[str]) -> pa.DataType:
    """Of a column that only the folders' names give. It keeps different values apart."""
    for pattern, kind in _WRITTEN.items():
        if all(re.fullmatch(pattern, value) for value in values):
            distinct = pa.array([*values], pa.string()).cast(kind).unique()
            return kind if len(distinct) == len(values) else pa.string()
    return pa.string()
