"""A written file is whole, keeps its permissions, and holds exactly what it was given."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openpyxl
import pandas as pd
import pytest

from metabayes_jax import DataError
from metabayes_jax.cli.options import Dialect
from metabayes_jax.cli.reading import Role, read_table
from metabayes_jax.cli.writing import check_outputs, write_table
from metabayes_jax.runtime.files import write_atomically

# Stops with its draft written, until it is given a line.
WRITER = """
import os, sys
from metabayes_jax.files import write_atomically
os.fsync = lambda _: input("waiting\\n")
write_atomically(sys.argv[1], b"theirs")
"""


def waiting_writer(path):
    arguments = [sys.executable, "-c", WRITER, path]
    writer = subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert writer.stdout.readline() == b"waiting\n"
    return writer


def mode(path):
    return os.stat(path).st_mode & 0o777


def test_the_next_write_clears_a_killed_writers_draft_and_no_other(tmp_path):
    target, other = tmp_path / ("[x]" * 85), tmp_path / ".mine.partial"
    other.touch()
    with waiting_writer(target) as live:
        kept = set(tmp_path.iterdir())
        with waiting_writer(target) as killed:
            killed.kill()
        assert len(list(tmp_path.iterdir())) == 3
        write_atomically(target, b"ours")
        assert set(tmp_path.iterdir()) == kept | {target} and target.read_bytes() == b"ours"
        live.communicate(b"\n")
    assert live.returncode == 0 and target.read_bytes() == b"theirs"
    assert set(tmp_path.iterdir()) == {target, other}


def test_threads_write_one_file(tmp_path):
    contents, target = [bytes([i]) * 10_000 for i in range(100)], tmp_path / "f"

    def write(content):
        write_atomically(target, content)
        return target.read_bytes()

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(write, contents)) <= set(contents)
    assert list(tmp_path.iterdir()) == [target]


def test_a_write_between_anothers_last_two_steps(tmp_path, monkeypatch):
    def interleave(draft, target):
        monkeypatch.undo()
        write_atomically(target, b"second")
        draft.replace(target)

    monkeypatch.setattr(Path, "replace", interleave)
    write_atomically(tmp_path / "f", b"first")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"first"]


@pytest.mark.parametrize("wanted", [0o600, 0o640, 0o666, 0o755])
def test_permissions_and_links_are_kept(tmp_path, monkeypatch, wanted):
    target, link, drafts, create = tmp_path / "f", tmp_path / "link", [], os.open
    target.touch()
    target.chmod(wanted)
    os.utime(target, (0, 0))
    link.symlink_to(target)

    def watch(*arguments):
        drafts.append(mode(descriptor := create(*arguments)))
        return descriptor

    monkeypatch.setattr(os, "open", watch)
    write_atomically(link, b"new")
    assert drafts == [0o600] and mode(target) == wanted and target.stat().st_mtime > 0
    assert link.is_symlink() and target.read_bytes() == b"new"


def test_a_new_file_has_the_usual_mode(tmp_path):
    (tmp_path / "usual").touch()
    write_atomically(tmp_path / "new", b"")
    assert mode(tmp_path / "new") == mode(tmp_path / "usual")


def test_what_may_not_be_written_is_not_replaced(tmp_path, monkeypatch):
    os.mkfifo(pipe := tmp_path / "pipe")
    (locked := tmp_path / "locked").touch(0o444)
    # The superuser may write to any file, so answer as the system would to the owner.
    monkeypatch.setattr(os, "access", lambda path, _: bool(mode(path) & 0o200))
    with pytest.raises(OSError, match="Not a regular file"):
        write_atomically(pipe, b"new")
    with pytest.raises(PermissionError, match="read-only"):
        write_atomically(locked, b"new")
    with pytest.raises(DataError, match="locked is read-only"):
        check_outputs([locked], [])
    assert set(tmp_path.iterdir()) == {pipe, locked} and not locked.read_bytes()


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
        found = read_table(tmp_path / name, {"day": Role("date")}, Dialect())["day"]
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
