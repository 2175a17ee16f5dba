"""A written file is whole, and keeps its permissions."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from metabayes_jax import DataError, Regression, fit
from metabayes_jax.cli.writing import check_outputs
from metabayes_jax.runtime.files import write_atomically

# Stops with its draft written, until it is given a line.
WRITER = """
import os, sys
from metabayes_jax.runtime.files import write_atomically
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


def test_a_killed_writer_leaves_the_file_untouched_and_spoils_no_other_write(tmp_path):
    target = tmp_path / ("[x]" * 85)
    write_atomically(target, b"old")
    with waiting_writer(target) as live:
        with waiting_writer(target) as killed:
            killed.kill()
        assert target.read_bytes() == b"old"
        write_atomically(target, b"ours")
        assert target.read_bytes() == b"ours"
        live.communicate(b"\n")
    assert live.returncode == 0 and target.read_bytes() == b"theirs"
    (left,) = set(tmp_path.iterdir()) - {target}
    assert left.match(".*.partial") and mode(left) == 0o700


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
def test_permissions_and_links_are_kept(tmp_path, wanted):
    target, link = tmp_path / "f", tmp_path / "link"
    target.touch()
    target.chmod(wanted)
    os.utime(target, (0, 0))
    link.symlink_to(target)
    write_atomically(link, b"new")
    assert mode(target) == wanted and target.stat().st_mtime > 0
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


def test_a_fit_that_needs_no_checkpoint_leaves_another_file_alone(lines, tmp_path):
    (mine := tmp_path / "mine.csv").write_text("rows")
    with pytest.raises(DataError, match="not a checkpoint of this fit"):
        fit(Regression("y", noise="shared"), lines(), steps=0, checkpoint=mine)
    assert mine.read_text() == "rows"
