"""Numbers as people write them. Each function takes a column's distinct cells, indexed by row."""

import re

import pandas as pd

from ..errors import DataError, warn

_SPACED = r"[+-]?\d{1,3}(?:[ ']\d{3})+(?:[.,]\d*)?"
_OTHER = {".": ",", ",": "."}


def _pattern(decimal: str) -> str:
    point, group = re.escape(decimal), re.escape(_OTHER[decimal])
    whole = rf"(?:[1-9]\d{{0,2}}(?:{group}\d{{2,3}})*{group}\d{{3}}|\d+)"
    return rf"[+-]?(?:{whole}(?:{point}\d*)?|{point}\d+)(?:[eE][+-]?\d+)?"


def tidy(cells: pd.Series) -> pd.Series:
    """With a plain minus sign, and without spaces or apostrophes between thousands."""
    if cells.str.contains("[^ -~]").any():
        cells = cells.str.normalize("NFKC").str.replace("[\u2212\u2013]", "-", regex=True)
        cells = cells.str.replace("\u2019", "'")
    return cells.mask(cells.str.fullmatch(_SPACED), cells.str.replace("[ ']", "", regex=True))


def readings(cells: pd.Series) -> pd.DataFrame:
    """For each decimal mark, which cells are numbers under it."""
    return pd.DataFrame({mark: cells.str.fullmatch(_pattern(mark)) for mark in _OTHER}, dtype=bool)


def proven_mark(valid: pd.DataFrame) -> str | None:
    """The only decimal mark under which all cells are numbers, if there is one."""
    marks = [mark for mark in _OTHER if valid[mark].all()]
    return marks[0] if len(marks) == 1 else None


def have_units(cells: pd.Series) -> bool:
    """Whether the cells are mostly amounts such as `$12`, `12%`, `12 kg` or `12:30`."""
    amount = cells.str.fullmatch(r"(?:[^A-Za-z\d]*|[A-Z]{3} |R\$ ?)-?\d[\d.,: ]*\D{0,12}")
    units = cells[amount].str.replace(r"[\d.,: ()+-]", "", regex=True)
    return bool(amount.mean() > 0.5 and units.value_counts().iloc[0] > len(cells) / 2)


def parse_numbers(
    name: str, cells: pd.Series, valid: pd.DataFrame, given: str | None, shown: str | None
) -> pd.Series:
    """Convert cells that are all numbers under some mark.

    Args:
        given: The user's decimal mark.
        shown: The mark that other columns prove; failing that, a separator other than a comma.
    """
    mark = given or proven_mark(valid) or _choose_mark(name, cells, valid, shown)
    if not valid[mark].all():
        row = valid[mark].idxmin()
        raise DataError(
            f"Column {name!r} has {cells[row]!r} in row {row}, which is not a number with "
            f"--decimal {mark!r}. Correct the cell, or the option."
        )
    plain = cells.str.replace(_OTHER[mark], "", regex=False).str.replace(mark, ".", regex=False)
    return plain.astype(float)


def _choose_mark(name: str, cells: pd.Series, valid: pd.DataFrame, shown: str | None) -> str:
    if not valid["."].all():
        comma, point = valid["."].idxmin(), valid[","].idxmin()
        raise DataError(
            f"Column {name!r} mixes decimal marks: {cells[comma]!r} in row {comma} and "
            f"{cells[point]!r} in row {point}. Write them all one way."
        )
    if shown in _OTHER:
        return shown
    if (commas := cells.str.contains(",", regex=False)).any():
        row = commas.idxmax()
        raise DataError(
            f"Column {name!r} has {cells[row]!r} in row {row}, where the comma may mark decimals "
            "or thousands. Give --decimal , for decimals, or --decimal . for thousands."
        )
    if shown is not None and (points := cells.str.contains(".", regex=False)).any():
        warn(
            f"In column {name!r}, the point in {cells[points.idxmax()]!r} (row {points.idxmax()}) "
            "is read as a decimal point. If it marks thousands, give --decimal ,"
        )
    return "."
