"""A file as people save it gives the clean file's table, or a message that names the cause."""

import datetime
import decimal
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from metabayes_jax import DataError, MetaBayesWarning
from metabayes_jax.cli.options import Dialect
from metabayes_jax.cli.reading import ColumnType, read_table
from metabayes_jax.cli.sheets import spelled_as

ROLES = {
    "shop": ColumnType("task"),
    "day": ColumnType("any"),
    "kind": ColumnType("any"),
    "sales": ColumnType("number"),
}
CLEAN = """shop,day,kind,sales
007,2024-01-02,mall,1234.5
7,2024-02-13,street,-2.25
NA,2024-03-04,mall,30
"""
EXPECTED = {
    "shop": ["007", "7", "NA"],
    "day": list(pd.to_datetime(["2024-01-02", "2024-02-13", "2024-03-04"])),
    "kind": ["mall", "street", "mall"],
    "sales": [1234.5, -2.25, 30.0],
}
SEMICOLONS = CLEAN.replace(",", ";")


@pytest.fixture
def read(tmp_path):
    def read(text, roles=ROLES, **dialect):
        path = tmp_path / "table.csv"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_table(path, roles, Dialect(**dialect))

    return read


def with_days(*days):
    text = CLEAN
    for old, new in zip(("2024-01-02", "2024-02-13", "2024-03-04"), days):
        text = text.replace(old, f'"{new}"')
    return text


def column(read, cells, kind="any", sep=",", **dialect):
    text = f"id{sep}v\n" + "".join(f'a{sep}"{cell}"\n' for cell in cells)
    return read(text, {"id": ColumnType("task"), "v": ColumnType(kind)}, **dialect)["v"].tolist()


SAME = {
    "clean": CLEAN,
    "semicolons": SEMICOLONS,
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "spaces after commas": CLEAN.replace(",", ", "),
    "byte-order mark": "\ufeff" + CLEAN,
    "windows": CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.strip(),
    "empty rows": "\n" + CLEAN.replace("\n", "\n\n,,,\n  \n"),
    "header case": CLEAN.replace("shop,day,kind,sales", "SHOP, Day ,Ki nd,Sales "),
    "title": "Sales, by shop, by day, by kind, 2024\n\n" + SEMICOLONS,
    "title of two lines": ',"Sales\nby shop",,\n' + CLEAN,
    "excel's separator line": "sep=;\n" + SEMICOLONS,
    "decimal commas": SEMICOLONS.replace(".", ","),
    "thousands": CLEAN.replace("1234.5", '"1,234.5"'),
    "european thousands": SEMICOLONS.replace(".", ",").replace("1234", "1.234"),
    "spaced thousands": SEMICOLONS.replace("1234", "1\u202f234").replace("-2.", "\u22122."),
    "trailing separators": CLEAN.replace("\n", ",\n").replace("sales,", "sales"),
    "day first": with_days("02/01/2024", "13/02/2024", "4/3/2024"),
    "month first": with_days("1/2/2024", "2/13/2024", "03/04/2024"),
    "dotted dates": with_days("02.01.2024", "13.02.2024", "04.03.2024"),
    "named months": with_days("2 Jan 2024", "February 13, 2024", "04-MAR-24"),
    "compact dates": with_days("20240102", "20240213", "20240304"),
    "midnights": with_days("2024-01-02T00:00", "2024-02-13 12:00 AM", "2024/3/3 24:00"),
}


@pytest.mark.parametrize("text", SAME.values(), ids=SAME)
def test_spelling_makes_no_difference(read, text):
    assert read(text).to_dict("list") == EXPECTED


REFUSED = {
    "typo": (CLEAN.replace("sales", "sale"), "no column 'sales'. Did you mean 'sale'"),
    "other separator": (CLEAN.replace(",", "~"), "--sep"),
    "twice": (CLEAN.replace("sales", "SALES,Sales"), "2 columns are named"),
    "stray word": (CLEAN.replace(",30", ",closed"), "row 4 has 'closed'"),
    "row after gaps": ("title\n\n" + CLEAN.replace("\nNA", "\n\nNA") + "x,,,lots", "row 8 has"),
    "bare decimal comma": (CLEAN.replace("2.25", "2,25"), "Row 3 has more cells"),
    "long row": (CLEAN + "a,,,1\n" * 200 + "a,,,1,2,3\n", "Row 205 has more cells"),
    "open quote": (CLEAN.replace("street", '"street'), "row 3 is never closed"),
    "mixed marks": (SEMICOLONS.replace("2.25", "2,25"), "mixes decimal marks"),
    "ambiguous date": (with_days("02/01/2024", "11/02/2024", "4/3/2024"), "--date-order"),
    "short years": (with_days("24-01-02", "24-02-11", "24-03-04"), "dmy, mdy or ymd"),
    "both orders": (with_days("13/01/2024", "02/13/2024", "4/3/2024"), "row 2 is not one"),
    "no such day": (with_days("2024-02-30"), "'2024-02-30' in row 2"),
    "no such month": (with_days("2024-13-02"), "'2024-13-02' in row 2"),
    "word among dates": (with_days("soon"), "'soon' in row 2"),
    "no year": (with_days("Jan-24", "Feb-24", "Mar-24"), "holds dates"),
    "encoding": (CLEAN.replace("mall", "caf\u00e9").encode("cp1252"), "--encoding"),
    "empty": ("", "no table"),
    "header only": ("shop,day,kind,sales\n", "no rows"),
}


@pytest.mark.parametrize(("text", "message"), REFUSED.values(), ids=REFUSED)
def test_doubt_is_refused_with_its_cause(read, text, message):
    with pytest.raises(DataError, match=message):
        read(text)


def test_options_settle_the_doubt(read):
    assert read(CLEAN.replace(",", "~"), sep="~").to_dict("list") == EXPECTED
    assert read(CLEAN.encode("utf-16"), encoding="utf-16").to_dict("list") == EXPECTED
    accented = CLEAN.replace("mall", "caf\u00e9").encode("cp1252")
    assert read(accented, encoding="cp1252")["kind"].iloc[0] == "caf\u00e9"
    assert read("shop,day,kind,sales\n" + CLEAN, skip_rows=1).to_dict("list") == EXPECTED
    for order, day in (("dmy", "2003-02-01"), ("mdy", "2003-01-02"), ("ymd", "2001-02-03")):
        assert column(read, ["01/02/03"], date_order=order) == [pd.Timestamp(day)]
    with pytest.raises(DataError, match="--decimal"):
        column(read, ["1,234", "5"])
    assert column(read, ["1,234", "5"], decimal=",") == [1.234, 5]
    assert column(read, ["1,234", "5"], decimal=".") == [1234, 5]
    with pytest.warns(MetaBayesWarning, match="read as a decimal point"):
        assert column(read, ["1.234", "5"], sep=";") == [1.234, 5]
    assert column(read, ["1.234", "5"], sep=";", decimal=",") == [1234, 5]
    with pytest.raises(DataError, match="not a number with --decimal"):
        column(read, ["1.5"], decimal=",")


def test_one_column_shows_the_decimal_mark_of_another(read):
    roles = {"a": ColumnType("number"), "b": ColumnType("number")}
    assert read("a;b\n1.234;0,5\n", roles).iloc[0].tolist() == [1234, 0.5]
    assert read('a,b\n1.234,"0,5"\n', roles).iloc[0].tolist() == [1234, 0.5]
    assert read('a,b\n"1,234",0.5\n', roles).iloc[0].tolist() == [1234, 0.5]
    assert read("a,b\n1.234,7\n", roles).iloc[0].tolist() == [1.234, 7]


@pytest.mark.parametrize(
    ("wanted", "cells", "expected"),
    [
        (ColumnType("outcome", [0, 1]), ["1.0", "NA", "0"], [1, None, 0]),
        (ColumnType("outcome", ["no", "yes"]), ["yes", "NA", "no"], ["yes", None, "no"]),
        (ColumnType("outcome", ["01", "NA"]), ["01", "NA", "n/a"], ["01", "NA", None]),
        (ColumnType("category", [4, 6]), ["6.0", "", "4"], [6, None, 4]),
    ],
)
def test_known_levels_are_read_as_they_were_in_the_fit(read, wanted, cells, expected):
    text = "id,v\n" + "".join(f"a,{cell}\n" for cell in cells)
    found = read(text, {"id": ColumnType("task"), "v": wanted})["v"]
    assert [None if pd.isna(x) else x for x in found] == expected


@pytest.mark.parametrize(
    "cells",
    [
        ["1", "2", "oops"],
        ["1", "one", "two", "few"],
        ["$1", "$2.50"],
        ["5%", "7%"],
        ["3 kg", "4 kg"],
    ],
)
def test_numbers_never_become_categories(read, cells):
    with pytest.raises(DataError, match="--categorical"):
        column(read, cells)
    assert column(read, cells, "category") == cells


def test_a_word_far_down_a_number_column_is_found(read):
    with pytest.raises(DataError, match="row 502 has 'x'"):
        column(read, ["1.5"] * 500 + ["x"])


def test_labels_missing_values_and_booleans(read):
    for labels in (["Q1", "Q2"], ["18-24", "25-34", "65+"], ["NA", "EU"], ["May", "June"]):
        assert column(read, labels) == labels
    assert np.isnan(column(read, ["1", "", "NA", "n/a", "#N/A", " "])).tolist() == [
        0,
        1,
        1,
        1,
        1,
        1,
    ]
    assert column(read, ["TRUE", "false"]) == [True, False]
    assert pd.isna(column(read, ["yes", "no", "NA"], "outcome")).tolist() == [0, 0, 1]


def test_ids_that_look_alike_are_warned_of(read):
    with pytest.warns(MetaBayesWarning, match="'Oslo' and 'oslo' differ only in case"):
        assert column(read, ["Oslo", "oslo"], "task") == ["Oslo", "oslo"]
    with pytest.warns(MetaBayesWarning, match="the form of a character"):
        assert column(read, ["A1", "\uff211"]) == ["A1", "\uff211"]
    assert column(read, ["caf\u00e9", "cafe\u0301"], "task") == ["caf\u00e9"] * 2
    with pytest.warns(MetaBayesWarning, match="'Oslo '"):
        assert column(read, ["Oslo", "Oslo "], "task") == ["Oslo", "Oslo"]
    with pytest.warns(MetaBayesWarning, match="row 5, 'Total'"):
        assert read(CLEAN + "Total,,,1262.25\n").to_dict("list") == EXPECTED


def test_an_option_names_the_column_that_is_spelled_exactly_as_it_is():
    assert [spelled_as(name, ["x", "X", "Day"]) for name in ("x", "X", "d ay")] == ["x", "X", "Day"]


def test_labels_are_matched_to_a_priors_levels(read):
    roles = {"size": ColumnType("category", [1, 2]), "open": ColumnType("category", [False, True])}
    assert read("size,open\n2,TRUE\n", roles).iloc[0].tolist() == [2, True]


def test_parquet_and_xlsx(tmp_path):
    frame = pd.DataFrame(EXPECTED)
    frame.set_index("shop").to_parquet(tmp_path / "a.parquet")
    frame.assign(day=frame["day"].dt.date).to_parquet(tmp_path / "b.parquet")
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet("data")
    for row in (["Sales by shop"], [], [None, "Shop", "Day", "Kind", "Sales"]):
        sheet.append(row)
    sheet.append([None, "007", datetime.datetime(2024, 1, 2), "mall", 1234.5])
    sheet.append([])
    sheet.append([None, 7, "2024-02-13", "street", "-2.25"])
    sheet.append([None, "NA", datetime.date(2024, 3, 4), "mall", 30])
    book.save(tmp_path / "c.xlsx")
    for name in ("a.parquet", "b.parquet", "c.xlsx"):
        assert read_table(tmp_path / name, ROLES, Dialect()).to_dict("list") == EXPECTED
    book.copy_worksheet(sheet)
    book.save(tmp_path / "c.xlsx")
    with pytest.raises(DataError, match="--sheet"):
        read_table(tmp_path / "c.xlsx", ROLES, Dialect())
    assert read_table(tmp_path / "c.xlsx", ROLES, Dialect(sheet="data")).index.tolist() == [4, 6, 7]
    for name in ("bad.xlsx", "bad.parquet"):
        (tmp_path / name).write_text(CLEAN)
        with pytest.raises(DataError, match="that can be read"):
            read_table(tmp_path / name, ROLES, Dialect())


DATES = {
    "01-Jan-70": "1970-01-01",
    "01JAN69": "1969-01-01",
    "Jan 2, 99": "1999-01-02",
    "12/31/70": "1970-12-31",
    "29 Feb '00": "2000-02-29",
    "01-Jan-29 10:30": "2029-01-01 10:30",
    "Tue, 2nd Jan. 2024": "2024-01-02",
    "2024-Sept-05": "2024-09-05",
    "March 2024": "2024-03-01",
    "3/2024": "2024-03-01",
    "2024-03": "2024-03-01",
    "2024 March": "2024-03-01",
    "2024-01-02 0:30 am": "2024-01-02 00:30",
    "2024-01-02 9h06": "2024-01-02 09:06",
    "1600-01-02": "1600-01-02",
    "2024-01-02 12:05 AM": "2024-01-02 00:05",
    "2024-01-02 12:05 pm": "2024-01-02 12:05",
    "1/13/2024 3:04:05\u202fPM": "2024-01-13 15:04:05",
    "January 2, 2024 at 3 p.m.": "2024-01-02 15:00",
    "2024-01-02 10:30:15,25": "2024-01-02 10:30:15.25",
    "02JAN2024:10:30:00": "2024-01-02 10:30",
    "20240102T103000Z": "2024-01-02 10:30Z",
    "2024-01-02 UTC": "2024-01-02 00:00Z",
    "2024-01-02 10:00 GMT": "2024-01-02 10:00Z",
    "2024-01-02 10:00 GMT+2": "2024-01-02 08:00Z",
    "2024-01-02 01:00 UTC+2": "2024-01-01 23:00Z",
    "2024-01-02 10:00 GMT-05:00": "2024-01-02 15:00Z",
    "2024-01-02 10:00 (UTC\u22123:30)": "2024-01-02 13:30Z",
    "13.01.2024 10:00 PM +0530": "2024-01-13 16:30Z",
    "2024-01-02 10:00:00+02": "2024-01-02 08:00Z",
    "2024-01-02 10:00:00 +0100 CET": "2024-01-02 09:00Z",
    "2024-01-02T10:00+01:00[Europe/Oslo]": "2024-01-02 09:00Z",
    "Tue Jan 02 2024 10:00:00 GMT+0200 (Eastern European Standard Time)": "2024-01-02 08:00Z",
    "Tue Jan  2 10:00:00 UTC 2024": "2024-01-02 10:00Z",
}


@pytest.mark.parametrize("zoned", [False, True])
def test_dates_are_read_as_meant(read, zoned):
    for text, meant in DATES.items():
        if meant.endswith("Z") == zoned:
            (found,) = column(read, [text])
            assert found.isoformat() == pd.Timestamp(meant).isoformat(), text


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["01-Jan-70", "01-Jan-68"], "row 3 has a year that could be in the 1900s or the 2000s"),
        (["12/31/50"], "four digits"),
        (["2024-01-02 10:00 EST"], "row 2 has a zone that is not read"),
        (["2 Jan 2024 10:00 PM CET"], "zone that is not read"),
        (["2024-01-02 10:00 AEST"], "zone that is not read"),
        (["2024-01-02 10:00 Etc/GMT+2"], "zone that is not read"),
        (["2024-01-02 10:00 EST+2"], "zone that is not read"),
        (["2024-01-02 14:00-15:00"], "zone that is not read"),
        (["2024-01-02 10:00", "2024-01-02 11:00Z"], "row 2 has no time zone, while .* row 3"),
        (["2024-01-02 13:00 AM"], "no valid time"),
        (["2024-01-02 24:01"], "no valid time"),
        (["2024-01-02 10:60"], "no valid time"),
        (["2024-01-02 1060"], "no valid time"),
        (["2024-01-02 930"], "no valid time"),
        (["2024-01-02 10.50"], "no valid time"),
        (["29-Feb-23"], "is not one"),
        (["02 Jan 10:15:00"], "is not one"),
        (["01-Sep-24", "01-Okt-24", "01-Nov-24"], "row 3 is not one"),
        (["2024-01-02 10:30 - 11:00"], "zone that is not read"),
        (["before 2 Jan 2024"], "is not one"),
    ],
)
def test_a_doubtful_date_is_refused(read, cells, message):
    with pytest.raises(DataError, match=message):
        column(read, cells)


def test_short_years(read):
    with pytest.warns(MetaBayesWarning, match="read as the year 2045"):
        assert column(read, ["08-May-45"]) == [pd.Timestamp("2045-05-08")]
    for text in ("70-Jan-02", "70/01/02"):
        assert column(read, [text], date_order="ymd") == [pd.Timestamp("1970-01-02")]
    assert pd.isna(column(read, ["", "NA"], "date")).all()


@pytest.fixture
def typed(tmp_path):
    """Read a column `v` from a workbook, or from Parquet if it is an Arrow array."""

    def typed(cells, kind, levels=(), xml=()):
        if isinstance(cells, pa.Array):
            path = tmp_path / "t.parquet"
            pq.write_table(pa.table({"v": cells}), path)
        else:
            book, path = openpyxl.Workbook(), tmp_path / "t.xlsx"
            for row in (["v", "note", "unused"], *([cell, "a", "#REF!"] for cell in cells)):
                book.active.append(row)
            book.active.append([None, "=A1", "#DIV/0!"])
            book.save(path)
            with zipfile.ZipFile(path) as archive:
                parts = {name: archive.read(name).decode() for name in archive.namelist()}
            with zipfile.ZipFile(path, "w") as archive:
                for name, text in parts.items():
                    for old, new in xml:
                        text = text.replace(old, new)
                    archive.writestr(name, text)
        return read_table(path, {"v": ColumnType(kind, levels)}, Dialect())["v"]

    return typed


@pytest.mark.parametrize("kind", ["task", "category", "number", "date", "any", "outcome"])
def test_a_failed_formula_is_named(read, typed, kind):
    with pytest.raises(DataError, match=r"the error #DIV/0! in row 3 .* 2 other rows"):
        typed([1, "#DIV/0!", "#REF!", "#DIV/0!"], kind)
    with pytest.raises(DataError, match="'v' has a formula with no stored value in row 3"):
        typed([1, "=1+1"], kind)
    with pytest.raises(DataError, match=r"the error #NAME\? in row 3"):
        column(read, ["a", "#NAME?"], kind)
    assert typed([20240101, "#N/A", None], kind).isna().tolist() == [False, True, True]
    assert pd.isna(column(read, ["20240101", "#N/A"], kind)).tolist() == [False, True]


def test_a_formulas_stored_value_is_read(typed):
    def stored(cell):
        return typed([1, 777], "number", xml=[('t="n"><v>777</v>', cell)]).tolist()

    assert stored("><f>1+1</f><v>2</v>") == [1, 2]
    # A formula may give no text, in a workbook whose other formulas show that it was calculated.
    results = {"777": 't="str"><f>""</f><v></v>', "888": "><f>1+1</f><v>2</v>"}
    xml = [(f't="n"><v>{value}</v>', cell) for value, cell in results.items()]
    assert typed([777, 888], "number", xml=xml).fillna(-1).tolist() == [-1, 2]
    with pytest.raises(DataError, match="the error #NEW! in row 3"):
        stored('t="e"><f>A1</f><v>#NEW!</v>')
    for placeholder in ('t="str"><f>1+1</f>', "><f>1+1</f><v>0</v>"):
        with pytest.raises(DataError, match="no stored value in row 3"):
            stored(placeholder)


def test_different_ids_stay_apart(read, typed):
    long = [2**53, 2**53 + 1, 2**63 + 1]
    text = [str(number) for number in long]
    assert column(read, text, "task") == typed(text, "task").tolist() == text
    assert typed(pa.array([*long, None], pa.uint64()), "task").tolist()[:3] == text
    assert typed(pa.array(long, pa.decimal128(30)), "task").tolist() == text
    halves = [f"{2**60}.4", f"{2**60}.5"]
    assert typed(pa.array(map(decimal.Decimal, halves)), "task").tolist() == halves
    assert typed(pa.array([2.0**53 - 1, 7.0]), "task").tolist() == [str(2**53 - 1), "7"]
    assert typed([1, True, 10**15 - 1], "task").tolist() == ["1", "True", "9" * 15]
    known = [*long[:2], 0.5]
    assert typed([*text[:2], 0.5], "task", known).tolist() == known
    assert column(read, ["2310009E13", "1.5"], "task") == ["2310009E13", "1.5"]


def test_ids_that_may_have_merged_are_refused(read, typed):
    for cells in (pa.array([1, 2.0**53]), pa.array([1, 2.0**24], pa.float32()), [1, 10**15 + 10]):
        with pytest.raises(DataError, match="may have lost its last digits"):
            typed(cells, "task")
    for text in ("1.23457E+11", "1,23457E+17", "1.2345678901234568e+16", "9007199254740992.0"):
        with pytest.raises(DataError, match="row 3, a number that may have lost"):
            column(read, ["1", text], "task")
    with pytest.raises(DataError, match="the text '3' in row 4 and the value 3 in row 2"):
        typed([3, 4, "3"], "task")
    with pytest.warns(MetaBayesWarning, match="the text '3'"):
        assert typed([3, "3"], "category").tolist() == ["3", "3"]


def test_unused_parquet_columns_never_matter(tmp_path):
    lists = pd.array([[1], None, []], pd.ArrowDtype(pa.list_(pa.int64())))
    frame = pd.DataFrame(
        {"v": [1.5, None, 2], "tags": lists, "raw": b"\xff", "map": [{"a": 1}] * 3}
    )
    frame.set_axis(pd.RangeIndex(5, 8, name="id")).to_parquet(path := tmp_path / "t.parquet")
    found = read_table(path, {"id": ColumnType("task"), "v": ColumnType("number")}, Dialect())
    assert found.fillna({"v": 0}).to_dict("list") == {"id": ["5", "6", "7"], "v": [1.5, 0, 2]}


def test_columns_with_types(typed):
    for cells in ([None, [1, 2]], [{"a": 1}], [b"\xff"]):
        for kind in ("task", "any"):
            with pytest.raises(DataError, match=r"Column 'v' holds (list|struct|binary)"):
                typed(pa.array(cells), kind)
    assert typed(pa.array([b"a", b"b"]), "task").tolist() == ["a", "b"]
    assert typed(pa.array([None, None]), "number").isna().all()
    months = pa.array(pd.period_range("2024-01", periods=1, freq="M").array)
    assert typed(months, "any").tolist() == [pd.Timestamp("2024-01-01")]
    noon = pd.Series(pd.to_datetime(["2024-01-02 12:00"]))
    assert typed(pa.array(noon), "any").iloc[0].isoformat() == "2024-01-02T12:00:00"
    found = typed(pa.array(noon.dt.tz_localize("Europe/Oslo")), "any")
    assert found.iloc[0].isoformat() == "2024-01-02T11:00:00+00:00"
    assert typed([datetime.timedelta(hours=30)], "any").tolist() == [pd.Timedelta(hours=30)]


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    st.lists(st.floats(-1e9, 1e9).map(lambda v: round(v, 4)), min_size=1, max_size=6),
    st.sampled_from([(",", "."), (";", ","), ("\t", ","), ("\t", "."), (",", ",")]),
)
def test_any_numbers_survive_any_dialect(tmp_path_factory, values, marks):
    path = tmp_path_factory.mktemp("numbers") / "table.csv"
    frame = pd.DataFrame({"id": 'a "b"; c', "v": values})
    frame.to_csv(path, sep=marks[0], decimal=marks[1], index=False, float_format="%.4f")
    found = read_table(path, {"id": ColumnType("task"), "v": ColumnType("number")}, Dialect())
    assert found["id"].tolist() == frame["id"].tolist()
    np.testing.assert_allclose(found["v"], values, rtol=1e-14)
