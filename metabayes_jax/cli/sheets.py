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
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np
import openpyxl
import pandas as pd
import pandas.core.arrays.arrow.extension_types  # or Arrow would read periods as integers
import pyarrow as pa
import pyarrow.parquet as pq
from openpyxl.utils import coordinate_to_tuple
from openpyxl.xml.constants import SHEET_MAIN_NS

from ..errors import DataError, count, listing, suggestion
from .options import Dialect

NO_NUMBER = ("", "NA", "N/A", "#N/A", "NaN", "NULL", "None", "<NA>", "NaT", "-", "?", ".")
SPREADSHEET_DIGITS = 15
_SEPARATORS = (",", ";", "\t", "|")
_HEAD_ROWS = 100
_HEAD_CHARACTERS = 2**20
_OTHER_FORMATS = (".xls", ".xlsb", ".ods", ".numbers", ".json", ".gz", ".zip", ".safetensors")
# By default an integer column with a gap becomes floats, which would merge long ids.
_NULLABLE = {
    **dict.fromkeys([pa.int8(), pa.int16(), pa.int32(), pa.int64()], pd.Int64Dtype()),
    **dict.fromkeys([pa.uint8(), pa.uint16(), pa.uint32(), pa.uint64()], pd.UInt64Dtype()),
    pa.bool_(): pd.BooleanDtype(),
}


class CellError(DataError):
    """One cell is at fault, so the message can go on to name its task."""

    def __init__(self, message: str, row: Any) -> None:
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

    names: Sequence[Any]
    optional: Collection[Any] = ()
    numeric: Collection[Any] = ()


class Sheet(NamedTuple):
    """The wanted columns under the names asked for, as text unless the file has types."""

    cells: pd.DataFrame
    separator: str | None = None


def key(name: Any) -> str:
    """What is left of a name when case and spaces make no difference."""
    return re.sub(r"[\s\ufeff\u200b]", "", unicodedata.normalize("NFKC", str(name))).casefold()


def read_sheet(path: Path, wanted: Wanted, dialect: Dialect) -> Sheet:
    suffix = path.suffix.lower()
    if suffix in _OTHER_FORMATS:
        raise DataError(f"A {suffix} file is not read as a table. Use CSV, TSV, Parquet or xlsx.")
    if suffix in (".parquet", ".pq"):
        return _parquet(path, wanted)
    if suffix in (".xlsx", ".xlsm"):
        return _workbook(path, wanted, dialect)
    return _delimited(path, wanted, dialect)


def _parquet(path: Path, wanted: Wanted) -> Sheet:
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
        for name, position in _positions(header, wanted, "").items():
            found = header[position]
            values = pa.array(ranges[found]) if found in ranges else file.read([found])[found]
            columns[name] = _single_values(name, values)
    except (pa.ArrowException, OSError) as error:
        raise DataError(f"This is not a Parquet file that can be read: {error}") from None
    if not file.metadata.num_rows:
        raise DataError("There are no rows under the header.")
    frame = pd.DataFrame(columns, pd.RangeIndex(file.metadata.num_rows))
    return Sheet(frame.set_axis(frame.index + 1))


def _single_values(name: Any, values: Any) -> pd.Series:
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


def _workbook(path: Path, wanted: Wanted, dialect: Dialect) -> Sheet:
    source = io.BytesIO(path.read_bytes())
    try:
        with (
            # openpyxl warns of styles and features that it drops, which do not affect the values.
            warnings.catch_warnings(action="ignore", category=UserWarning),
            closing(openpyxl.load_workbook(source, read_only=True, data_only=True)) as book,
        ):
            sheet = book[_sheet_name(book, wanted, dialect)]
            rows = list(_rows(sheet))
            for row, column in _uncalculated(sheet, zipfile.ZipFile(source)):
                rows[row - 1][column - 1] = Failed()
    except (zipfile.BadZipFile, KeyError, SyntaxError, OSError) as error:
        raise DataError(f"This is not an xlsx workbook that can be read: {error}.") from None
    index = range(1, len(rows) + 1)
    frame = pd.DataFrame(dict(enumerate(zip_longest(*rows))), index, dtype=object)
    head = rows[dialect.skip_rows :][:_HEAD_ROWS]
    _, row = _header(head, wanted)
    advice = " If the header is elsewhere, give --sheet or --skip-rows."
    positions = _positions(head[row] if head else [], wanted, advice)
    # Formulas that were filled down past the data do not make rows of it.
    for position in set(frame) - set(positions.values()):
        frame[position] = frame[position].mask([isinstance(c, Failed) for c in frame[position]])
    return Sheet(_select(frame.iloc[dialect.skip_rows + row + 1 :], positions))


def _sheet_name(book: Any, wanted: Wanted, dialect: Dialect) -> str:
    names = [sheet.title for sheet in book.worksheets]
    if dialect.sheet is not None:
        if dialect.sheet in names:
            return dialect.sheet
        raise DataError(f"There is no sheet {dialect.sheet!r}. {suggestion(dialect.sheet, names)}")
    heads = {k: list(islice(_rows(book[k]), dialect.skip_rows + _HEAD_ROWS)) for k in names}
    found = {name: _header(head, wanted)[0][0] for name, head in heads.items()}
    names = [name for name in names if found[name] == max(found.values())]
    if len(names) > 1 and found[names[0]]:
        raise DataError(f"Several sheets fit: {listing(names)}. Pick one with --sheet.")
    return names[0]


def _rows(sheet: Any) -> Iterator[list[Any]]:
    def content(cell: Any) -> Any:
        if cell.data_type == "e":
            return None if cell.value in (None, "#N/A") else Failed(cell.value)
        return cell.value

    sheet.reset_dimensions()  # some programs record the wrong size
    return ([content(cell) for cell in row] for row in sheet.iter_rows())


def _uncalculated(sheet: Any, archive: zipfile.ZipFile) -> list[tuple[int, int]]:
    """The row and column of each formula that has no stored value.

    This reads the XML, since openpyxl gives None both for these and for formulas that give "".
    """
    tags = {name: f"{{{SHEET_MAIN_NS}}}{name}" for name in ("row", "f", "v", "is")}
    absent, zeros, calculated, row = [], [], False, 0
    with sheet._get_source() as source:
        for _, element in ElementTree.iterparse(source):
            if element.tag != tags["row"]:
                continue
            row, column = int(float(element.get("r", row + 1))), 0
            for cell in element:
                column = coordinate_to_tuple(place)[1] if (place := cell.get("r")) else column + 1
                if cell.find(tags["f"]) is None or cell.find(tags["is"]) is not None:
                    continue
                value = cell.findtext(tags["v"])
                if value is None or (value == "" and cell.get("t") != "str"):
                    absent.append((row, column))
                elif value == "0":
                    zeros.append((row, column))
                else:
                    calculated = True
            element.clear()
    # Some programs store 0 for every formula, and ask the spreadsheet to calculate on opening.
    if zeros and not calculated and b'fullCalcOnLoad="1"' in archive.read("xl/workbook.xml"):
        return absent + zeros
    return absent


def _delimited(path: Path, wanted: Wanted, dialect: Dialect) -> Sheet:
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
    heads = {sep: _records(lines, sep) for sep in ([dialect.sep] if dialect.sep else _SEPARATORS)}
    sep = max(heads, key=lambda sep: _header(heads[sep][0], wanted)[0])
    head, ends = heads[sep]
    _, row = _header(head, wanted)
    advice = " If the header was misread, give --sep, --skip-rows or --encoding."
    positions = _positions(head[row] if head else [], wanted, advice)
    sample = pd.DataFrame(dict(enumerate(zip_longest(*head[row:], fillvalue="")))).iloc[1:]
    plain = [
        position
        for name, position in positions.items()
        if name in wanted.numeric and dialect.decimal != "," and _plain(sample[position], sep)
    ]
    first = len(skipped) + row + 2
    # Further columns catch rows that are too long, which pandas would otherwise shift or cut.
    width = len(head[row])
    body = text[sum(map(len, lines[: ends[row]])) :].encode()
    layout = {
        "sep": sep,
        "names": range(sample.shape[1] + 1),
        "skipinitialspace": f"{sep} " in lines[ends[row] - 1],
    }
    as_text = [*positions.values(), *range(width, sample.shape[1] + 1)]
    frame = _parse(body, as_text, plain, len(skipped) + ends[row], layout)
    frame.index += first
    for position in range(width, frame.shape[1]):
        if (extra := ~blank(frame[position])).any():
            raise _too_long(extra.idxmax(), sep)
    return Sheet(_select(frame, positions), sep)


def _records(lines: list[str], sep: str) -> tuple[list[list[str]], list[int]]:
    """The first rows, and the line on which each ends."""
    reader, rows, ends = csv.reader(lines, delimiter=sep, skipinitialspace=True), [], []
    try:
        for row, _ in zip(reader, range(_HEAD_ROWS)):
            rows.append(row)
            ends.append(reader.line_num)
    except csv.Error:
        pass  # an endless quote: the rows before it still show the header
    return rows, ends


def _header(rows: list[list[Any]], wanted: Wanted) -> tuple[tuple[int, int], int]:
    """The first row with the most wanted names, or else the most cells, and those counts."""
    keys = {key(name) for name in wanted.names}
    rows = [[cell for cell in row if cell is not None] for row in rows]
    found = [len(keys & set(map(key, row))) for row in rows]
    filled = [sum(bool(key(cell)) for cell in row) for row in rows]
    if not any(filled):
        return (0, 0), 0
    row = found.index(max(found)) if any(found) else filled.index(max(filled))
    return (found[row], filled[row]), row


def _positions(header: list[Any], wanted: Wanted, advice: str) -> dict[Any, int]:
    names = ["" if name is None else str(name).strip() for name in header]
    if not any(names):
        raise DataError("There is no table in it.")
    positions = {}
    for name in wanted.names:
        matches = [i for i, found in enumerate(names) if found == str(name)]
        matches = matches or [i for i, found in enumerate(names) if key(found) == key(name)]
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


def _plain(sample: pd.Series, sep: str) -> bool:
    """Whether a column starts with numbers whose point, if any, must be a decimal point."""
    if pd.to_numeric(sample[~sample.isin(NO_NUMBER)], errors="coerce").isna().any():
        return False
    return sep == "," or bool(sample.str.contains(r"\.(?:\d{1,2}|\d{4,})$").any())


def _parse(
    body: bytes, text: Iterable[int], plain: Sequence[int], above: int, layout: dict[str, Any]
) -> pd.DataFrame:
    """Let pandas convert the `plain` columns, which is fast, unless one proves not to be."""
    try:
        with warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):
            return pd.read_csv(
                io.BytesIO(body),
                header=None,
                index_col=False,
                skip_blank_lines=False,
                keep_default_na=False,
                na_values={i: NO_NUMBER if i in plain else [""] for i in layout["names"]},
                dtype=dict.fromkeys(text, object) | dict.fromkeys(plain, float),
                **layout,
            )
    except pd.errors.ParserError as error:
        if long := re.search(r"fields in line (\d+)", str(error)):
            raise _too_long(above + int(long[1]), layout["sep"]) from None
        if quote := re.search(r"inside string starting at row (\d+)", str(error)):
            row = above + int(quote[1]) + 1
            raise DataError(f"A quotation mark in row {row} is never closed.") from None
        raise DataError(f"The rows cannot be read: {error}") from None
    except ValueError:
        if not plain:
            raise
        return _parse(body, text, (), above, layout)


def _too_long(row: int, sep: str) -> DataError:
    return DataError(
        f"Row {row} has more cells than the header. Put quotes around a value that has {sep!r}, "
        "such as a number with a decimal comma, or name the separator with --sep."
    )


def blank(column: pd.Series) -> pd.Series:
    missing = column.isna()
    if column.dtype.kind != "O" or missing.all():
        return missing
    values = pd.Series(column.dropna().unique(), dtype=object)
    return missing | column.isin(values[values.astype(str).str.strip() == ""])


def _select(frame: pd.DataFrame, positions: dict[Any, int]) -> pd.DataFrame:
    """The wanted columns, without the rows that are empty in every column."""
    empty = frame
    # Numbers first: they rule out most rows at little cost.
    for position in sorted(range(frame.shape[1]), key=lambda i: frame.dtypes.iloc[i].kind == "O"):
        empty = empty[blank(empty.iloc[:, position])]
    frame = frame.drop(empty.index) if len(empty) else frame
    if not len(frame):
        raise DataError("There are no rows under the header.")
    return frame.iloc[:, list(positions.values())].set_axis(list(positions), axis=1)
