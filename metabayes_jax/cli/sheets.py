"""Finding the table in a file: its separator, its header, and the columns asked for.

The names that the command needs tell a header from a title, and the separator from any other
punctuation. Rows are numbered as a spreadsheet would show them.
"""

import csv
import io
import re
import unicodedata
import warnings
import zipfile
from collections.abc import Collection, Hashable, Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import islice, zip_longest
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import openpyxl
import pandas as pd
import pandas.core.arrays.arrow.extension_types  # or Arrow would read periods as integers
import pyarrow as pa
import pyarrow.parquet as pq
from openpyxl.cell import Cell

from ..data.datasets import ROW
from ..errors import DataError, count, listing, suggestion
from .options import Dialect

Name = TypeVar("Name", bound=Hashable)
NO_NUMBER = ("", "NA", "N/A", "#N/A", "NaN", "NULL", "None", "<NA>", "NaT", "-", "?", ".")
SPREADSHEET_DIGITS = 15
_SEPARATORS = (",", ";", "\t", "|")
_HEAD_ROWS, _HEAD_CHARACTERS = 100, 2**20
_OTHER_FORMATS = (".xls", ".xlsb", ".ods", ".numbers", ".json", ".gz", ".zip", ".safetensors")
# Numbers that show a point to be a decimal point, as 1.234 does not.
_POINTED = re.compile(r"[+-]?\d*\.(?:\d\d?|\d{4,})")
# By default an integer column with a gap becomes floats, which would merge long ids.
_NULLABLE = {
    **dict.fromkeys([pa.int8(), pa.int16(), pa.int32(), pa.int64()], pd.Int64Dtype()),
    **dict.fromkeys([pa.uint8(), pa.uint16(), pa.uint32(), pa.uint64()], pd.UInt64Dtype()),
    pa.bool_(): pd.BooleanDtype(),
}


class CellError(DataError):
    """One cell is at fault, so the message can go on to name its task."""

    def __init__(self, message: str, row: int) -> None:
        super().__init__(message)
        self.row = row


@dataclass(frozen=True)
class Failed:
    """A spreadsheet's cell whose formula gave an `error`, or else was never calculated."""

    error: str | None = None

    def __str__(self) -> str:
        return f"the error {self.error}" if self.error else "a formula with no stored value"


class Wanted(NamedTuple):
    """Column names. A file may lack the `optional` ones; the `numeric` ones may hold numbers."""

    names: Sequence[Hashable]
    optional: Collection[Hashable]
    numeric: Collection[Hashable]


class Batch(NamedTuple):
    """Some tasks of a Parquet data set. Messages name it by its `path`."""

    path: Path
    rows: pa.Table

    def __str__(self) -> str:
        return str(self.path)


class _Header(NamedTuple):
    """A row that may be the header: how many wanted names and filled cells it has, and where."""

    found: int
    filled: int
    row: int
    names: list[str]


def canonical(name: object) -> str:
    """What is left of a name when case and spaces make no difference."""
    return re.sub(r"[\s\ufeff\u200b]", "", unicodedata.normalize("NFKC", str(name))).casefold()


def spelled_as(name: str, known: Collection[Name]) -> Name | str:
    """The known name that equals `name`, or else differs only in case and spaces; or `name`."""
    loose = {canonical(other): other for other in known}
    return name if name in known else loose.get(canonical(name), name)


def read_sheet(
    path: Path | Batch, wanted: Wanted, dialect: Dialect
) -> tuple[pd.DataFrame, str | None]:
    """The wanted columns, as text unless they have types; and a text file's separator."""
    if isinstance(path, Batch):
        stored = stored_names(path.rows.column_names, wanted)
        columns = {name: _single_values(name, path.rows[found]) for name, found in stored.items()}
        return pd.DataFrame(columns).set_axis(path.rows[ROW].to_numpy() + 1), None
    suffix, separator = path.suffix.lower(), None
    if path.is_dir():
        raise DataError("This is a folder. Only fit and predict read a folder of Parquet files.")
    if suffix in _OTHER_FORMATS:
        raise DataError(f"A {suffix} file is not read as a table. Use CSV, TSV, Parquet or xlsx.")
    if suffix in (".parquet", ".pq"):
        cells = _parquet(path, wanted)
    elif suffix in (".xlsx", ".xlsm"):
        cells = _workbook(path, wanted, dialect)
    else:
        cells, separator = _delimited(path, wanted, dialect)
    if not len(cells):
        raise DataError("There are no rows under the header.")
    return cells, separator


def stored_names(names: list[str], wanted: Wanted) -> dict[Hashable, str]:
    """The name under which a Parquet data set has each wanted column."""
    found = _positions([name.strip() for name in names], wanted, "")
    return {name: names[position] for name, position in found.items()}


def _parquet(path: Path, wanted: Wanted) -> pd.DataFrame:
    """Only the wanted columns are decoded, so the others may be of any type."""
    source = pa.BufferReader(path.read_bytes())
    try:
        file = pq.ParquetFile(source)
        stored = file.schema_arrow.names
        # pandas saves an index of evenly spaced integers in the metadata, and not as a column.
        ranges = {
            index["name"]: np.arange(index["start"], index["stop"], index["step"])
            for index in (file.schema_arrow.pandas_metadata or {}).get("index_columns", [])
            if isinstance(index, dict) and index["name"] not in (None, *stored)
        }
        header, columns = [*stored, *ranges], {}
        for name, position in _positions([str(k).strip() for k in header], wanted, "").items():
            found = header[position]
            values = pa.array(ranges[found]) if found in ranges else file.read([found])[found]
            columns[name] = _single_values(name, values)
    except (pa.ArrowException, OSError) as error:
        raise DataError(f"This is not a Parquet file that can be read: {error}") from None
    frame = pd.DataFrame(columns, pd.RangeIndex(file.metadata.num_rows))
    return frame.set_axis(frame.index + 1)


def _single_values(name: Hashable, values: pa.ChunkedArray) -> pd.Series:
    advice = "Each row needs one number, date or label."
    try:
        column = pa.table({"v": values}).to_pandas(types_mapper=_NULLABLE.get)["v"]
        first = next(iter(column.dropna()), None)
        if isinstance(first, bytes):  # some programs store text without marking it as text
            column = values.cast(pa.large_string()).to_pandas()
    except (pa.ArrowException, ValueError, OverflowError) as error:
        raise DataError(f"Column {name!r} holds {values.type} values: {error}. {advice}") from None
    if isinstance(first, np.ndarray | list | dict):
        raise DataError(f"Column {name!r} holds {values.type} values. {advice}")
    return column


def _workbook(path: Path, wanted: Wanted, dialect: Dialect) -> pd.DataFrame:
    source = io.BytesIO(path.read_bytes())
    try:
        with (
            # openpyxl warns of styles and features that it drops, which do not affect the values.
            warnings.catch_warnings(action="ignore", category=UserWarning),
            closing(openpyxl.load_workbook(source, read_only=True, data_only=True)) as values,
            closing(openpyxl.load_workbook(source, read_only=True)) as formulas,
        ):
            for sheet in (*values.worksheets, *formulas.worksheets):
                sheet.reset_dimensions()  # some programs record the wrong size
            name, header = _sheet(values, wanted, dialect)
            pending = b'fullCalcOnLoad="1"' in zipfile.ZipFile(source).read("xl/workbook.xml")
            frame = _contents([*formulas[name].rows], values[name].rows, pending)
    except (zipfile.BadZipFile, KeyError, SyntaxError, OSError) as error:
        raise DataError(f"This is not an xlsx workbook that can be read: {error}.") from None
    advice = " If the header is elsewhere, give --sheet or --skip-rows."
    positions = _positions(header.names, wanted, advice)
    # Formulas that were filled down past the data do not make rows of it.
    for position in set(frame) - set(positions.values()):
        frame[position] = frame[position].mask([isinstance(c, Failed) for c in frame[position]])
    return _select(frame.set_axis(frame.index + 1).iloc[header.row + 1 :], positions)


def _sheet(book: openpyxl.Workbook, wanted: Wanted, dialect: Dialect) -> tuple[str, _Header]:
    names = [sheet.title for sheet in book.worksheets]
    if dialect.sheet not in (None, *names):
        raise DataError(f"There is no sheet {dialect.sheet!r}. {suggestion(dialect.sheet, names)}")
    names = names if dialect.sheet is None else [dialect.sheet]
    headers = {name: _header(book[name].values, wanted, dialect.skip_rows) for name in names}
    most = max(header.found for header in headers.values())
    names = [name for name in names if headers[name].found == most]
    if len(names) > 1 and most:
        raise DataError(f"Several sheets fit: {listing(names)}. Pick one with --sheet.")
    return names[0], headers[names[0]]


def _contents(
    written: list[Sequence[Cell]], stored: Iterable[Sequence[Cell]], pending: bool
) -> pd.DataFrame:
    """Each cell's value, or `Failed`. Where a formula is `written`, it is the `stored` one.

    A `pending` workbook asks to be calculated on opening, and may store 0 or no text until then.
    """
    formulas = [(c.row - 1, c.column - 1) for row in written for c in row if c.data_type == "f"]
    cells = [*stored] if formulas else written
    rows = [[_value(cell) for cell in row] for row in cells]
    calculated = not pending or any(cells[i][j].value for i, j in formulas)
    for i, j in formulas:
        if not calculated or (cells[i][j].value is None and cells[i][j].data_type != "str"):
            rows[i][j] = Failed()
    return pd.DataFrame(dict(enumerate(zip_longest(*rows))), range(len(rows)), dtype=object)


def _value(cell: Cell) -> object:
    if cell.data_type != "e":
        return cell.value
    return None if cell.value in (None, "#N/A") else Failed(cell.value)


def _delimited(path: Path, wanted: Wanted, dialect: Dialect) -> tuple[pd.DataFrame, str]:
    try:
        text = path.read_text(dialect.encoding).removeprefix("\ufeff")
    except LookupError:
        raise DataError(f"--encoding {dialect.encoding!r} is not a known encoding.") from None
    except UnicodeError:
        raise DataError(
            f"This is not {dialect.encoding} text. Name its encoding with --encoding: from Excel "
            "on Windows, that is often cp1252 or utf-16."
        ) from None
    *skipped, text = text.split("\n", dialect.skip_rows)
    lines = io.StringIO(text[:_HEAD_CHARACTERS]).readlines()
    heads = {sep: _head(lines, sep) for sep in ([dialect.sep] if dialect.sep else _SEPARATORS)}
    headers = {sep: _header(rows.values(), wanted) for sep, rows in heads.items()}
    sep = max(headers, key=lambda sep: (headers[sep].found, headers[sep].filled))
    header = headers[sep]
    advice = " If the header was misread, give --sep, --skip-rows or --encoding."
    positions = _positions(header.names, wanted, advice)
    head, end = [*heads[sep].values()][header.row :], [*heads[sep]][header.row]
    above = len(skipped) + header.row + 1
    # pandas may convert the columns that start with such numbers, which is quick.
    shown = {i for row in head[1:] for i, cell in enumerate(row) if _POINTED.fullmatch(cell)}
    numeric = {i for k, i in positions.items() if k in wanted.numeric and dialect.decimal != ","}
    numeric &= shown
    # Further columns catch rows that are too long, which pandas would otherwise shift or cut.
    columns = range(max(map(len, head)) + 1)
    try:
        frame = pd.read_csv(
            io.BytesIO(text[sum(map(len, lines[:end])) :].encode()),
            sep=sep,
            names=columns,
            index_col=False,
            skipinitialspace=f"{sep} " in lines[end - 1],
            skip_blank_lines=False,
            keep_default_na=False,
            na_values={i: NO_NUMBER if i in numeric else [""] for i in columns},
            dtype={i: object for i in positions.values() if i not in numeric},
            low_memory=False,
        )
    except pd.errors.ParserError as error:
        if long := re.search(r"fields in line (\d+)", str(error)):
            raise _too_long(above + int(long[1]), sep) from None
        if quote := re.search(r"inside string starting at row (\d+)", str(error)):
            row = above + int(quote[1]) + 1
            raise DataError(f"A quotation mark in row {row} is never closed.") from None
        raise DataError(f"The rows cannot be read: {error}") from None
    frame.index += above + 1
    for position in columns[len(header.names) :]:
        if (extra := ~_blank(frame[position])).any():
            raise _too_long(extra.idxmax(), sep)
    return _select(frame, positions), sep


def _head(lines: list[str], sep: str) -> dict[int, list[str]]:
    """The first rows, by the line on which each ends."""
    reader, rows = csv.reader(lines, delimiter=sep, skipinitialspace=True), {}
    with suppress(csv.Error):  # an endless quote: the rows before it still show the header
        for row in islice(reader, _HEAD_ROWS):
            rows[reader.line_num] = row
    return rows


def _too_long(row: int, sep: str) -> DataError:
    return DataError(
        f"Row {row} has more cells than the header. Put quotes around a value that has {sep!r}, "
        "such as a number with a decimal comma, or name the separator with --sep."
    )


def _header(rows: Iterable[Sequence[object]], wanted: Wanted, skip: int = 0) -> _Header:
    """The first row with the most wanted names, or else with the most cells."""
    keys, candidates = {*map(canonical, wanted.names)}, [_Header(0, 0, 0, [])]
    for number, row in islice(enumerate(rows), skip, skip + _HEAD_ROWS):
        names = ["" if cell is None else str(cell).strip() for cell in row]
        filled = [*filter(None, map(canonical, names))]
        candidates.append(_Header(len(keys & {*filled}), len(filled), number, names))
    return max(candidates, key=lambda row: (row.found, 0 if row.found else row.filled))


def _positions(names: list[str], wanted: Wanted, advice: str) -> dict[Hashable, int]:
    if not any(names):
        raise DataError("There is no table in it.")
    positions, loose = {}, [*map(canonical, names)]
    for name in wanted.names:
        matches = [i for i, found in enumerate(names) if found == str(name)]
        matches = matches or [i for i, found in enumerate(loose) if found == canonical(name)]
        if len(matches) > 1:
            raise DataError(f"{count(len(matches), 'column')} are named {name!r}. Keep one.")
        if matches:
            positions[name] = matches[0]
    for name in wanted.names:
        if name not in positions and name not in wanted.optional:
            hint = suggestion(name, [found[:60] for found in names if found])
            raise DataError(f"There is no column {name!r}. {hint}{'' if positions else advice}")
    if len(set(positions.values())) < len(positions):
        twice = [k for k, i in positions.items() if list(positions.values()).count(i) > 1]
        raise DataError(f"{listing(twice)} name the same column. Give each column one part.")
    return positions


def _blank(column: pd.Series) -> pd.Series:
    missing = column.isna()
    if column.dtype.kind != "O" or missing.all():
        return missing
    values = pd.Series(column.dropna().unique(), dtype=object)
    return missing | column.isin(values[values.astype(str).str.strip() == ""])


def _select(frame: pd.DataFrame, positions: dict[Hashable, int]) -> pd.DataFrame:
    """The wanted columns, without the rows that are empty in every column."""
    empty = frame
    # Numbers first: they rule out most rows at little cost.
    for position in sorted(frame, key=lambda i: frame[i].dtype.kind == "O"):
        empty = empty[_blank(empty[position])]
    frame = frame.drop(empty.index) if len(empty) else frame
    return frame[list(positions.values())].set_axis(list(positions), axis=1)
