import os
import socket
import subprocess
import sys
from contextlib import ExitStack
from unittest import mock

import numpy as np
import pandas as pd
import pytest

import metabayes_jax as mb
from metabayes_jax.cli import run
from metabayes_jax.data import batches

FIT = ["fit", "rows", "--task", "task", "--target", "y"]
IN_SMALL_BATCHES = """from metabayes_jax import cli
from metabayes_jax.data import batches
batches.CELLS, batches._SHARED_TIMES = 1500, 12
cli.main()"""


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_folder_is_fitted_and_predicted_in_batches(lines):
    rows = lines(64).assign(day=np.tile(range(6), 64)).rename(columns={"task": "Task"})
    rows.to_parquet("rows", partition_cols=["day"])
    query = lines(64, seed=1)[::3]
    query.to_parquet("query.parquet")
    with mock.patch.object(batches, "CELLS", 600):
        assert not run([*FIT, "--features", "X", "--out", "prior"])
        assert not run(
            ["predict", "prior", "query.parquet", "--given", "rows", "--out", "o.parquet"]
        )
    prior = mb.load("prior")
    assert (prior.info["tasks"], prior.info["rows"]) == (64, 384)
    known, query = rows.rename(columns={"Task": "task", "x": "X"}), query.rename(columns={"x": "X"})
    expected = prior.adapt(known).predict(query)
    np.testing.assert_allclose(pd.read_parquet("o.parquet")["upper"], expected["upper"], atol=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--processes 2", "go together"),
        ("--processes 2 --coordinator here", "HOST:PORT"),
        ("--processes 2 --process 2 --coordinator localhost:1", "at most 1"),
    ],
)
def test_processes_are_checked_before_any_is_awaited(options, message, capsys):
    assert run([*FIT, "--out", "prior", *options.split()]) and message in capsys.readouterr().err


@pytest.mark.parametrize(
    "options", [pytest.param("", marks=pytest.mark.ci), "--features t", "--curves --time t"]
)
@pytest.mark.slow
def test_two_processes_give_the_one_process_answer(options, curves):
    rows = curves(120).drop(columns="kind")
    rows.assign(step=np.tile(range(12), 120)).to_parquet("rows", partition_cols=["step"])
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        together = f"--coordinator 127.0.0.1:{probe.getsockname()[1]} --processes 2 --out two"
    # A proxy would come between the processes and their coordinator on loopback.
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    with ExitStack() as stack:
        started = []
        for own in ("--out one", f"{together} --process 0", f"{together} --process 1"):
            command = [sys.executable, "-c", IN_SMALL_BATCHES, *FIT, *f"{options} {own}".split()]
            started.append(stack.enter_context(subprocess.Popen(command, env=environment)))
            stack.callback(started[-1].kill)
        assert [process.wait(timeout=550) for process in started] == [0, 0, 0]
    one, two = mb.load("one"), mb.load("two")
    assert one.info["tasks"] == two.info["tasks"] == 120 and " batches" in str(two.info["notes"])
    new = curves(20, seed=1)
    first, second = (x.adapt(new[new.t < 4]).predict(new[new.t >= 4]) for x in (one, two))
    # The few draws of a prior's own parameters magnify rounding errors.
    assert (abs(first["upper"] - second["upper"]) / first["sd"]).max() < 0.05
    if "curves" not in options:
        means = (x.summary()["mean"] for x in (one, two))
        np.testing.assert_allclose(*means, rtol=2e-3)
