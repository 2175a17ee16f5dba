"""Compiled code on disk: a later process needs no tracing, and no entry changes an answer."""

import os
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from unittest import mock

import jax
import numpy as np
import pytest

import metabayes_jax as mb
from metabayes_jax.kernels.axes import squared_norms
from metabayes_jax.runtime import cache, compilation, keys

X = np.arange(3, dtype=np.float32)
SCRIPT = """import sys, jax, pandas, metabayes_jax as mb
lowered = []
def listen(event, seconds, fun_name="", **_):
    lowered.extend([fun_name] * event.endswith("jaxpr_to_mlir_module_duration"))
jax.monitoring.register_event_duration_secs_listener(listen)
rows = pandas.read_csv("rows.csv")
prior = mb.fit(mb.{}, rows, {})
print(prior.adapt(rows[:3]).predict(rows[3:6])["upper"].tolist(), *lowered, sep="\\n")"""


@pytest.fixture
def folder(tmp_path):
    with mock.patch.object(cache, "folder", return_value=tmp_path / "kept"):
        yield tmp_path / "kept"


def as_in_a_new_process(function, *arguments, static=()):
    """The result, and whether it was compiled."""
    compilation._code.cache_clear()
    with mock.patch("metabayes_jax.runtime.executables._afresh", side_effect=dict) as compiling:
        return compilation.jit(*static)(function)(*arguments), compiling.called


def test_an_entry_is_read_back_and_is_private(folder):
    assert [as_in_a_new_process(squared_norms, X) for _ in range(2)] == [(5, True), (5, False)]
    assert as_in_a_new_process(squared_norms, X[:2]) == (1, True)
    assert folder.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("damage", ["cut", "flipped", "another's content", "another's file"])
def test_a_bad_entry_is_compiled_again(damage, folder):
    as_in_a_new_process(squared_norms, X)
    (entry,) = folder.iterdir()
    as_in_a_new_process(lambda x: x.sum(), X)
    (other,), whole = {*folder.iterdir()} - {entry}, entry.read_bytes()
    flipped = whole[:-99] + bytes([whole[-99] ^ 1]) + whole[-98:]
    contents = {"cut": whole[:100], "flipped": flipped, "another's content": other.read_bytes()}
    entry.write_bytes(contents.get(damage, whole))
    with mock.patch("os.getuid", return_value=os.getuid() + (damage == "another's file")):
        assert as_in_a_new_process(squared_norms, X) == (5, True)
    assert as_in_a_new_process(squared_norms, X) == (5, False)


def test_a_folder_that_cannot_be_made_costs_only_time(folder):
    folder.write_text("a file")
    assert [as_in_a_new_process(squared_norms, X) for _ in range(2)] == [(5, True)] * 2


def test_a_users_function_is_found_by_its_code_and_not_by_its_name(folder):
    def version(place, factor):
        return lambda *arrays: factor * arrays[place].sum()

    found = [as_in_a_new_process(version(*k), X, 2 * X) for k in [(0, 1), (1, 1), (0, 3), (0, 1)]]
    assert found == [(3, True), (6, True), (9, True), (3, False)]


def test_code_that_calls_python_is_not_kept(folder):
    def version(value):
        return lambda x: jax.pure_callback(partial(np.full_like, fill_value=value), x, x).sum()

    assert [as_in_a_new_process(version(k), X)[0] for k in (1, 2)] == [3, 6]


def test_a_key_has_the_settings_the_source_and_every_option_but_no_users_class():
    @contextmanager
    def other_source():
        with mock.patch.object(keys, "_SOURCE", ""):
            keys._environment.cache_clear()
            yield
        keys._environment.cache_clear()

    found = [keys.key_of(x) for x in (mb.Laplace(), mb.Laplace(quadrature=3), 1, 1.0, True, "1")]
    for change in (jax.enable_x64(True), jax.threefry_partitionable(False), other_source()):
        with change:
            found.append(keys.key_of(1))
    assert len({*found}) == len(found) and keys.key_of(mb.Laplace()) == found[0]
    own = dataclass(frozen=True)(type("Own", (mb.Laplace,), {}))
    with pytest.raises(keys.ForeignError):
        keys.key_of(own())


def test_the_folder_follows_jaxs_settings(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for on, named, expected in [
        (True, None, tmp_path / "metabayes"),
        (True, str(tmp_path / "a"), tmp_path / "a" / "metabayes"),
        (True, "gs://bucket", None),
        (False, None, None),
    ]:
        settings = {"jax_enable_compilation_cache": on, "jax_compilation_cache_dir": named}
        with mock.patch.object(cache.jax, "config", mock.Mock(values=settings)):
            assert cache.folder() == expected


def test_the_oldest_entries_go_first_and_no_other_file(tmp_path):
    for age, name in enumerate(["a-cache", "c-cache", "b-cache", "d-cache", "notes"]):
        (tmp_path / name).write_bytes(bytes(10))
        os.utime(tmp_path / name, (100 - age, 100 - age))
    cache.trim(tmp_path, 25)
    assert {entry.name for entry in tmp_path.iterdir()} == {"a-cache", "c-cache", "notes"}


@pytest.mark.parametrize(
    "call",
    [
        pytest.param(("Regression('y', ['x'])", ""), marks=pytest.mark.ci),
        ("Curves('y')", "time='x'"),
    ],
)
@pytest.mark.slow
def test_a_later_process_lowers_none_of_a_ready_models_code(call, lines, tmp_path):
    """Two first processes race. JAX's own cache is on, and outlives ours once."""
    lines().to_csv(tmp_path / "rows.csv", index=False)
    settings = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "JAX_ENABLE_COMPILATION_CACHE": "true"}
    settings["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"

    def run(*hash_seeds):
        command = [sys.executable, "-c", SCRIPT.format(*call)]
        each = [os.environ | settings | {"PYTHONHASHSEED": seed} for seed in hash_seeds]
        started = [subprocess.Popen(command, cwd=tmp_path, env=x, stdout=-1) for x in each]
        return [process.communicate()[0].decode().splitlines() for process in started]

    first, second = run("1", "2")
    cache.trim(tmp_path / "metabayes", 0)
    (again,), (answer, *lowered) = run("3"), *run("4")
    assert first[0] == second[0] == again[0] == answer
    assert "jit(_predict)" in again and lowered == ["jit(lu)"]
