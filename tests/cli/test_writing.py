"""Tables of results keep their values in every format."""

import openpyxl
import pandas as pd
import pytest

from metabayes_jax import DataError
from metabayes_jax.cli.options import Dialect
from metabayes_jax.cli.reading import ColumnType, read_table
from metabayes_jax.cli.writing import write_table


def written(frame, path):
    write_table(frame, path)
    return openpyxl.load_workbook(path)["results"]


@pytest.mark.parametrize(
    "text",
    ["a\uffff", "\ufffe", "a\x00", "\x1b", "a\rb", "\ud800", "_x0041_", "a" * 2**15, "😀" * 2**14],
    ids=lambda text: ascii(text[:7]),
)
def test_text_that_xlsx_would_change_is_refused(tmp_path, text):
    with pytest.raises(DataError, match="Row 3 of column 'id'"):
        written(pd.DataFrame({"id": ["a", text]}, dtype=object), tmp_path / "t.xlsx")
    with pytest.raises(DataError, match="Row 1 of column"):
        written(pd.DataFrame([[1]], columns=pd.Index([text], dtype=object)), tmp_path / "t.xlsx")
    assert not list(tmp_path.iterdir())


def test_xlsx_keeps_every_other_value(tmp_path):
    same = [" a\tb\n", "😀\ufffd", "a" * 32_767, "=1", "#REF!", "007", 7, 0.25, True, None]
    changed = {2**60 + 1: str(2**60 + 1), pd.Timestamp("1850-01-02"): "1850-01-02 00:00:00"}
    frame = pd.DataFrame({"=id": [*same, *changed], "n": 1})
    cells = written(frame, tmp_path / "t.xlsx")["A"]
    assert [cell.value for cell in cells] == ["=id", *same, *changed.values()]
    assert not {"f", "e"} & {cell.data_type for cell in cells}


@pytest.mark.parametrize("zone", [None, "UTC"])
def test_dates_are_written_with_their_zone(tmp_path, zone):
    noon = pd.Timestamp("2024-01-02 12:00", tz=zone)
    frame = pd.DataFrame({"day": [noon, pd.NaT], "n": 1})
    for name in ("t.csv", "t.tsv", "t.parquet"):
        write_table(frame, tmp_path / name)
        found = read_table(tmp_path / name, {"day": ColumnType("date")}, Dialect())["day"]
        assert found.iloc[0].isoformat() == noon.isoformat() and pd.isna(found.iloc[1])
    write_table(frame, tmp_path / "t.json")
    assert f'"day": "{noon}"' in (tmp_path / "t.json").read_text()
    cell = written(frame, tmp_path / "t.xlsx")["A2"]
    assert cell.value == noon.tz_localize(None) and ("UTC" in cell.number_format) == bool(zone)


@pytest.mark.parametrize("ids", [[7, "new"], [2**70, 2**70 + 1], ["a\rb", "c"]])
def test_any_ids_are_written(tmp_path, ids):
    frame = pd.DataFrame({"id": pd.Categorical(ids), "n": 1})
    write_table(frame, tmp_path / "t.parquet")
    write_table(frame, tmp_path / "t.csv")
    for found in (
        pd.read_parquet(tmp_path / "t.parquet"),
        pd.read_csv(tmp_path / "t.csv", dtype=str),
    ):
        assert found["id"].tolist() == [str(label) for label in ids]
