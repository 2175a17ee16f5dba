import os
import subprocess
import sys

import pytest

from metabayes_jax.cli import cache


@pytest.mark.parametrize("options", ["", "--curves --time x"])
@pytest.mark.slow
def test_keys_are_stable_and_a_truncated_entry_is_written_again(options, lines, tmp_path):
    lines().to_csv(tmp_path / "rows.csv", index=False)
    folder = tmp_path / "metabayes"

    def fit(hash_seed):
        environment = {k: v for k, v in os.environ.items() if "COMPILATION_CACHE" not in k}
        environment |= {"XDG_CACHE_HOME": str(tmp_path), "PYTHONHASHSEED": hash_seed}
        command = f"-m metabayes_jax fit rows.csv --task task --target y --features x {options}"
        command = [sys.executable, *command.split(), "--out", f"prior{hash_seed}"]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True)
        assert not done.returncode and b"cache" not in done.stderr
        return {entry.name for entry in folder.iterdir()}

    first = fit("1")
    largest = max(folder.iterdir(), key=lambda entry: entry.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:100])
    assert fit("2") == first and largest.stat().st_size > 100


def test_the_oldest_entries_go_first_and_no_other_file(tmp_path):
    for age, name in enumerate(["a-cache", "c-cache", "b-cache", "d-cache", "notes"]):
        (tmp_path / name).write_bytes(bytes(10))
        os.utime(tmp_path / name, (100 - age, 100 - age))
    cache.trim(tmp_path, 25)
    cache.trim(tmp_path / "absent")
    assert {entry.name for entry in tmp_path.iterdir()} == {"a-cache", "c-cache", "notes"}
