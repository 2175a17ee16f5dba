"""Results as files and as standard output. Users' text stays text in a spreadsheet."""

import csv
import io
import json
import math
import os
import re
import sys
from collections.abc import Hashable, Iterable, Mapping
from datetime import UTC, date, datetime, timedelta
from functools import partial
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
from openpyxl.cell import Cell
from openpyxl.styles import Font

from ..errors import DataError, count
from ..runtime.files import write_atomically
from . import messages
from .sheets import SPREADSHEET_DIGITS

TABLES = (".csv", ".tsv", ".xlsx", ".parquet", ".json")
_XLSX_ROWS = 2**20 - 1
_FORMULA = re.compile(r"(?![+-]\d+(\.\d+)?\Z)(\s*[=+\-@]|[\t\r])")
_XLSX_CHARACTERS = 2**15 - 1
# XML forbids these characters or reads them as others, and a spreadsheet reads _x0041_ as A.
_NOT_IN_XLSX = re.compile(r"[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]|_x[0-9A-Fa-f]{4}_")


def check_outputs(outputs: Iterable[Path | None], inputs: Iterable[Path | None]) -> None:
    """Refuse, before any work is done, what could not be written or would destroy an input."""
    sources, seen = [path for path in inputs if path is not None], set()
    for path in filter(None, outputs):
        place = Path(os.path.realpath(path))
        if any(path.exists() and source.exists() and path.samefile(source) for source in sources):
            raise DataError(f"{path} is also an input. Write the result to another file.")
        if any(source.is_dir() and place.is_relative_to(source.resolve()) for source in sources):
            raise DataError(f"{path} is in a folder that is an input. Write it to another.")
        if place in seen:
            raise DataError(f"{path} is named for two outputs. Give each a file of its own.")
        if path.exists() and not path.is_file():
            raise DataError(f"{path} is {'a folder' if path.is_dir() else 'special'}. Name a file.")
        if not place.parent.is_dir():
            raise DataError(f"{path} cannot be written: there is no folder {path.parent}.")
        if not os.access(place.parent, os.W_OK):
            raise DataError(f"{path} cannot be written: its folder is read-only.")
        if place.exists() and not os.access(place, os.W_OK):
            raise DataError(f"{path} is read-only. Allow writing to it, or name another file.")
        seen.add(place)


def check_table_path(path: Path | None, rows: int = 0) -> None:
    if path is not None and path.suffix.lower() not in TABLES:
        raise DataError(f"The name {path} must end in one of {', '.join(TABLES)}.")
    if path is not None and path.suffix.lower() == ".xlsx" and rows > _XLSX_ROWS:
        raise DataError(f"A worksheet holds {_XLSX_ROWS:,} rows, not {rows:,}. Use csv or parquet.")


def write_table(frame: pd.DataFrame, path: Path) -> None:
    match path.suffix.lower():
        case ".parquet":
            content = _parquet(frame)
        case ".xlsx":
            check_table_path(path, len(frame))
            content = _workbook(frame)
        case ".json":
            content = _json(frame).encode()
        case suffix:
            content = as_csv(frame, "\t" if suffix == ".tsv" else ",").encode()
    write_atomically(path, content)


def as_csv(frame: pd.DataFrame, sep: str = ",") -> str:
    """A spreadsheet would run text that starts like a formula, so that gets an apostrophe."""

    def inert(cell: object) -> object:
        return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell

    frame = frame.copy()
    for name in (name for name in frame if frame[name].dtype.kind == "O"):
        frame[name] = frame[name].map(inert)
    write = partial(frame.rename(columns=inert).to_csv, index=False, sep=sep, lineterminator="\n")
    # Some versions of Python do not quote a carriage return, which would then end the row.
    return text if "\r" not in (text := write()) else write(quoting=csv.QUOTE_NONNUMERIC)


def _parquet(frame: pd.DataFrame) -> bytes:
    frame = frame.rename(columns=str)
    for name in frame:
        try:
            pa.array(frame[name])
        except (pa.ArrowException, OverflowError):  # ids of mixed types, or beyond 64 bits
            frame[name] = frame[name].astype(object).map(str, na_action="ignore")
    return frame.to_parquet(index=False)


def _workbook(frame: pd.DataFrame) -> bytes:
    book = openpyxl.Workbook()
    sheet = book.active
    sheet.title, sheet.freeze_panes = "results", "A2"
    for column, (name, values) in enumerate(frame.items(), 1):
        _fill(sheet.cell(1, column), name, name)
        sheet.cell(1, column).font = Font(bold=True)
        for row, value in enumerate(values, 2):
            if not pd.isna(value):
                _fill(sheet.cell(row, column), value, name)
    book.save(content := io.BytesIO())
    return content.getvalue()


def _fill(cell: Cell, value: object, name: Hashable) -> None:
    """Store the value in its own type if a spreadsheet can hold that, and else as text."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, datetime) and value.tzinfo and value.astimezone(UTC).year >= 1900:
        cell.value = value.astimezone(UTC).replace(tzinfo=None)
        cell.number_format = 'yyyy-mm-dd hh:mm:ss "UTC"'  # a cell has no zone of its own
    elif (
        isinstance(value, timedelta)
        or (isinstance(value, date) and value.year >= 1900 and not getattr(value, "tzinfo", None))
        or (isinstance(value, float) and math.isfinite(value))
        or (isinstance(value, int) and abs(value) < 10**SPREADSHEET_DIGITS)
    ):
        cell.value = value
    else:
        cell.value = _storable(str(value), f"Row {cell.row} of column {str(name)[:60]!r}")
        cell.data_type = "s"  # even if it looks like a formula or an error


def _storable(text: str, place: str) -> str:
    advice = "Write csv, parquet or json instead."
    if found := _NOT_IN_XLSX.search(text):
        raise DataError(f"{place} has {found[0]!r}, which xlsx cannot hold as it is. {advice}")
    if len(text.encode("utf-16-le")) > 2 * _XLSX_CHARACTERS:
        raise DataError(
            f"{place} is longer than the {_XLSX_CHARACTERS:,} characters of an xlsx cell. {advice}"
        )
    return text


def print_json(result: Mapping[str, object]) -> None:
    sys.stdout.write(_json({**result, "warnings": messages.warned}))


def _json(value: object) -> str:
    return json.dumps(_json_value(value), ensure_ascii=False, allow_nan=False) + "\n"


def _json_value(value: object) -> object:
    """Strict JSON values: whatever is missing or infinite becomes null."""
    if isinstance(value, pd.DataFrame):
        value = value.to_dict("records")
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(name): _json_value(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_json_value(item) for item in value]
    if pd.isna(value) or (isinstance(value, float) and math.isinf(value)):
        return None
    return value if isinstance(value, str | int | float) else str(value)


def as_text(frame: pd.DataFrame) -> str:
    return frame.to_string(index=False, float_format=rounded, na_rep="")


def rounded(value: float, digits: int = 4) -> str:
    """A number for reading: a few significant digits, and no exponent at everyday sizes."""
    if not 1e-4 <= abs(value) < 1e12:
        return f"{value:.{digits - 1}g}"
    return f"{value:,.{max(digits - 1 - math.floor(math.log10(abs(value))), 0)}f}"


def write_result(
    table: pd.DataFrame, out: Path | None, as_json: Mapping[str, object] | None
) -> None:
    """To the file if there is one, and else as CSV; or print `as_json` in place of that CSV."""
    if out is not None:
        write_table(table, out)
        messages.say(f"Wrote {count(len(table), 'row')} to {out}.")
    if as_json is not None:
        print_json(as_json)
    elif out is None:
        sys.stdout.write(as_csv(table))
