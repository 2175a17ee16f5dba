"""Reading a user's table: each column as what it is meant to be, or a message saying why not."""

import math
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from datetime import date
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..errors import DataError, count, listing, warn
from . import dates, numerals, sheets
from .options import Dialect
from .sheets import NO_NUMBER, SPREADSHEET_DIGITS, CellError, Failed, Name, Wanted, canonical

_MISSING = [marker.casefold() for marker in (*NO_NUMBER, "--", "\u2013", "\u2014")]
_UNDECIDED = ("any", "time")
_NUMERIC = ("number", "outcome", *_UNDECIDED)
_TOTALS = ("total", "totals", "grandtotal", "sum")
# A spreadsheet's errors, as it writes them to a text file. #N/A is a missing value.
_ERROR = (
    r"#(?:NULL|DIV/0|VALUE|REF|NUM|SPILL|CALC|FIELD|BLOCKED|CONNECT|BUSY|UNKNOWN|ERROR)!"
    r"|#NAME\?|#GETTING_DATA|Err:5\d\d"
)
# How programs print a float of 12 digits or more, and one of 16 or more without an exponent.
_LONG_FLOAT = r"-?(?:\d(?:[.,]\d+)?[eE]\+(?:1[1-9]|[2-9]\d)|[1-9]\d{15,}\.0)"


class ColumnType(NamedTuple):
    """What a column is for.

    Attributes:
        kind: `task`, `category`, `number`, `date` or `duration`; or what the cells show, among
            all of these for `any`, all but a category for `time`, and between a number and a
            category for `outcome`.
        levels: The values that a prior knows, which the cells are matched to.
    """

    kind: str
    levels: Collection[Hashable] = ()

    @property
    def is_text(self) -> bool:
        """Whether the cells are labels, even if they look like numbers."""
        return self.kind in ("task", "category") or any(isinstance(x, str) for x in self.levels)


class _Distinct(NamedTuple):
    """A column's different cells, each indexed by the row that first has it."""

    cells: pd.Series
    codes: np.ndarray
    rows: pd.Index

    @classmethod
    def of(cls, column: pd.Series) -> "_Distinct":
        mixed = column.dtype == object and pd.api.types.infer_dtype(column).startswith("mixed")
        # Python takes True and 1 to be equal.
        codes, _ = pd.factorize(column.map(repr, na_action="ignore") if mixed else column)
        first = np.flatnonzero(np.diff(np.maximum.accumulate(codes), prepend=-1))
        return cls(column.iloc[first], codes, column.index)

    def expand(self, values: pd.Series) -> pd.Series:
        """The whole column, given the value of some of the cells; the others are missing."""
        taken = values.reindex(self.cells.index).array.take(self.codes, allow_fill=True)
        return pd.Series(taken, self.rows)


def read_table(
    path: Path | sheets.Batch,
    types: Mapping[Name, ColumnType],
    dialect: Dialect,
    optional: Collection[Hashable] = (),
) -> pd.DataFrame:
    """The columns in `types`, indexed by their row in the file."""
    numeric = [name for name, x in types.items() if x.kind in _NUMERIC and not x.is_text]
    try:
        cells, separator = sheets.read_sheet(path, Wanted(list(types), optional, numeric), dialect)
        return _typed(_without_total(cells, types), types, dialect, separator)
    except CellError as error:
        ids = [str(cells.at[error.row, k]) for k in cells if types[k].kind == "task"]
        task = f" That row is of task {', '.join(ids)}." * bool(ids)
        raise DataError(f"{path}: {error}{task}") from None
    except DataError as error:
        raise DataError(f"{path}: {error}") from None


def _without_total(cells: pd.DataFrame, types: Mapping[Name, ColumnType]) -> pd.DataFrame:
    for name in (name for name in cells if types[name].kind == "task"):
        last = cells[name].iloc[-1]
        is_total = canonical(last).rstrip(":") in _TOTALS
        if is_total and len(cells) > 1 and (cells[name] == last).sum() == 1:
            warn(f"Left out row {cells.index[-1]}, {last!r}, which is not a task.")
            return cells.iloc[:-1]
    return cells


def _typed(
    cells: pd.DataFrame, types: Mapping[Name, ColumnType], dialect: Dialect, separator: str | None
) -> pd.DataFrame:
    columns, numeric = {}, {}
    for name, column in cells.items():
        kind = types[name].kind
        if types[name].is_text:
            columns[name] = _labels(name, _checked(name, column), types[name])
        elif isinstance(column.dtype, pd.DatetimeTZDtype):
            columns[name] = column if kind == "time" else column.dt.tz_convert("UTC")
        elif pd.api.types.infer_dtype(column) == "timedelta":
            columns[name] = pd.to_timedelta(column)
        elif column.dtype.kind in "Mm" or (column.dtype.kind == "b" and kind != "date"):
            columns[name] = column
        elif column.dtype.kind in "iuf" and kind != "date" and not _compact_dates(column, kind):
            columns[name] = _whole(column.astype(float))
        else:
            distinct = _checked(name, column)
            text = _text(distinct.cells, dialect.decimal or ".").str.strip()
            text = text[~text.str.lower().isin(_MISSING)]
            tidy = numerals.tidy(text)
            valid = numerals.readings(tidy)
            number = valid.any(axis=1)
            if kind == "date" or (
                kind in _UNDECIDED and dates.look_like_dates(text, kind == "time")
            ):
                found = dates.parse_dates(text, dialect.date_order, local=kind == "time")
                columns[name] = distinct.expand(found)
            elif number.all():
                numeric[name] = (distinct, tidy, valid)
            elif text.str.lower().isin(["true", "false"]).all():
                columns[name] = distinct.expand((text.str.lower() == "true").astype("boolean"))
            elif kind in ("number", "time") or number.any() or numerals.have_units(tidy):
                raise _not_a_number(name, text[~number], kind)
            else:
                columns[name] = _labels(name, distinct, types[name])
    proven = {numerals.proven_mark(valid) for _, _, valid in numeric.values()} - {None}
    if separator is not None and any(c.dtype.kind == "f" for _, c in cells.items()):
        proven.add(".")  # only such a column is converted as the file is read
    shown = proven.pop() if len(proven) == 1 else None if separator == "," else separator
    for name, (distinct, tidy, valid) in numeric.items():
        values = numerals.parse_numbers(name, tidy, valid, dialect.decimal, shown)
        columns[name] = _whole(distinct.expand(values))
    return pd.DataFrame({name: columns[name] for name in cells}, cells.index, copy=False)


def _checked(name: Hashable, column: pd.Series) -> _Distinct:
    """The column's different cells, unless a formula among them failed."""
    distinct = _Distinct.of(column)
    cells = distinct.cells
    failed = _text(cells).str.strip().str.fullmatch(f"(?:{_ERROR})").to_numpy(bool)
    if cells.dtype == object:
        failed = failed | np.array([isinstance(cell, Failed) for cell in cells], bool)
    if not failed.any():
        return distinct
    row, rows = cells.index[failed][0], np.isin(distinct.codes, np.flatnonzero(failed)).sum()
    cell = cells[row] if isinstance(cells[row], Failed) else Failed(cells[row].strip())
    more = f" (and no value in {count(rows - 1, 'other row')})" if rows > 1 else ""
    advice = (
        "Correct the formula, or leave the cell empty if the value is missing."
        if cell.error
        else "Open the file in a spreadsheet program, recalculate it and save it."
    )
    raise DataError(f"Column {name!r} has {cell} in row {row}{more}. {advice}")


def _compact_dates(column: pd.Series, kind: str) -> bool:
    """Whether the numbers might be dates like 20240131."""
    return kind in _UNDECIDED and column.dropna().astype(float).between(19000101, 20991231).all()


def _not_a_number(name: Hashable, words: pd.Series, kind: str) -> DataError:
    more = f" (and {count(len(words) - 1, 'other value')})" if len(words) > 1 else ""
    labels = " If its values are labels, list it in --categorical." * (kind in ("any", "outcome"))
    wanted, advice = "numbers", ", with no unit or sign of currency, or leave the cell empty"
    if kind == "time":
        wanted, advice = "numbers or dates", ", or a date like 2024-01-31"
    return CellError(
        f"Column {name!r} should hold {wanted}, but row {words.index[0]} has {words.iloc[0]!r}"
        f"{more}. Write a bare number{advice}.{labels}",
        words.index[0],
    )


def _whole(values: pd.Series) -> pd.Series:
    """Integers where the values are, however the file spelled them."""
    array = values.to_numpy(float)
    whole = np.array_equal(array, np.rint(array)) and np.abs(array).max() < 2**53
    return values.astype(np.int64 if whole else float)


def _text(cells: pd.Series, decimal: str | None = None) -> pd.Series:
    """Cells as text. With `decimal`, numbers are spelled so that they cannot be misread."""

    def spell(cell: object) -> str:
        if isinstance(cell, float | np.floating | Decimal):
            if math.isfinite(cell) and cell == int(cell):
                return str(int(cell))
            return f"{float(cell):.17e}".replace(".", decimal) if decimal else str(cell)
        return str(cell).removesuffix(" 00:00:00") if isinstance(cell, date) else str(cell)

    is_text = pd.api.types.infer_dtype(cells) == "string"
    return (cells if is_text else cells.astype(object).map(spell)).astype("string[pyarrow]")


def _labels(name: Hashable, distinct: _Distinct, wanted: ColumnType) -> pd.Series:
    """Text, without the spaces around it. `NA` is a label like any other, except as a target."""
    spelled = _text(distinct.cells)
    text = spelled.str.strip()
    absent = ["", "#n/a", *(["na", "n/a", "nan"] if wanted.kind == "outcome" else [])]
    text = text[~text.str.lower().isin(absent) | text.isin([*map(str, wanted.levels)])]
    for message in _merges(name, distinct.cells.loc[text.index], text):
        if wanted.kind == "task":
            raise DataError(message)
        warn(message)
    if (merged := text.duplicated(keep=False) & (text != spelled[text.index])).any():
        shown = listing(spelled[merged.index[merged]], 3)
        warn(f"Column {name!r} has {shown}, taken to be the same as without the outer spaces.")
    if text.str.contains("[^ -~]").any():
        text = text.str.normalize("NFC")
    if wanted.kind != "task" and wanted.levels:
        text = _known(text, wanted.levels)
    warn_of_lookalikes(name, text)
    if wanted.kind == "task" and wanted.levels:
        known = {str(level): level for level in wanted.levels}
        # Unlike `map`, this does not turn long integers into floats when one id is a float.
        text = pd.Series([known.get(label, label) for label in text], text.index, dtype=object)
    codes, labels = pd.factorize(text)
    categories = pd.Categorical.from_codes(codes, labels.astype(object))
    return distinct.expand(pd.Series(categories, text.index))


def _merges(name: Hashable, cells: pd.Series, text: pd.Series) -> Iterator[str]:
    """The ways in which labels that were meant to differ may have become equal."""
    if (rounded := _rounded(cells, text)).any():
        row = text.index[rounded][0]
        yield (
            f"Column {name!r} has {text[row]} in row {row}, a number that may have lost its last "
            "digits, so that different values look the same. Export the column again, as text."
        )
    if cells.dtype == object:
        written = np.array([isinstance(cell, str) for cell in cells], bool)
        if len(both := text[written][text[written].isin(text[~written])]):
            label, row = both.iloc[0], both.index[0]
            other = (text[~written] == label).idxmax()
            yield (
                f"Column {name!r} has the text {label!r} in row {row} and the value {label} in "
                f"row {other}, which cannot be told apart. Store them alike if they are the same, "
                "or rename one."
            )


def _rounded(cells: pd.Series, text: pd.Series) -> np.ndarray:
    """Which cells were stored as floats too large for every whole number to have its own."""
    if cells.dtype.kind == "f":
        return np.abs(values := cells.to_numpy()) >= 2.0 ** (np.finfo(values.dtype).nmant + 1)
    rounded = text.str.fullmatch(_LONG_FLOAT).to_numpy(bool, copy=True)
    for position in np.flatnonzero(rounded):
        number = Decimal(text.iloc[position].replace(",", "."))
        rounded[position] = int(number.as_tuple().exponent) > 0 or abs(number) >= 2**53
    if cells.dtype == object:  # only a workbook has numbers in such a column
        limit = 10**SPREADSHEET_DIGITS
        rounded |= np.array([isinstance(c, int | float) and abs(c) >= limit for c in cells], bool)
    return rounded


def _known(text: pd.Series, levels: Collection[Hashable]) -> pd.Series:
    """Each label as the level that is spelled the same, or else as the only one spelled alike."""
    # pandas writes whole numbers as 1.0 if their column has gaps.
    exact = {f"{x}{end}": x for end in (".0", "") for x in levels if not end or type(x) is int}
    keys = pd.Series(list(levels), [canonical(level) for level in levels], dtype=object)
    loose = dict(keys[~keys.index.duplicated(keep=False)].items())
    return text.astype(object).map(
        lambda label: exact.get(label, loose.get(canonical(label), label))
    )


def warn_of_lookalikes(name: Hashable, labels: Iterable[Hashable]) -> None:
    text = pd.Series(labels).drop_duplicates().astype("string[pyarrow]").reset_index(drop=True)
    keys = text.str.normalize("NFKC") if text.str.contains("[^ -~]").any() else text
    keys = keys.str.lower().str.replace("[\\s\u200b\ufeff]", "", regex=True)
    if (repeated := keys.duplicated()).any():
        pair = text[keys == keys[repeated.idxmax()]]
        more = f" (and {repeated.sum() - 1:,} more like them)" if repeated.sum() > 1 else ""
        warn(
            f"In column {name!r}, {pair.iloc[0]!r} and {pair.iloc[1]!r} differ only in case, "
            f"spaces or the form of a character{more}. They are kept apart; if they are the same, "
            "spell them alike."
        )
