"""Saved files: whole, checked, and the same in a new process."""

import datetime
import os
import subprocess
import sys
import uuid
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import safetensors
import safetensors.numpy

import metabayes_jax as mb
from models import counts, line

SAMPLES = Path(__file__).parents[1] / "samples"
MODEL = mb.Regression("y", ["x"], noise="shared")


@pytest.fixture(scope="module")
def prior(lines):
    return mb.fit(MODEL, lines(), method=mb.Conjugate(calibrate=False))


@pytest.fixture
def saved(prior, tmp_path):
    prior.save(tmp_path / "prior.safetensors")
    return tmp_path / "prior.safetensors"


@pytest.mark.slow
def test_a_new_process_predicts_the_same(prior, saved):
    code = (
        "import sys, pandas, metabayes_jax as mb; "
        "print(mb.load(sys.argv[1]).predict(pandas.DataFrame({'x': [0.3]})).upper.item())"
    )
    printed = subprocess.run([sys.executable, "-c", code, saved], capture_output=True, check=True)
    assert float(printed.stdout) == prior.predict(pd.DataFrame({"x": [0.3]})).upper.item()


def test_a_prior_holds_no_rows(lines, saved, tmp_path):
    mb.fit(MODEL, lines(rows=300), method=mb.Conjugate(calibrate=False)).save(tmp_path / "long")
    assert (tmp_path / "long").stat().st_size < saved.stat().st_size + 500


@pytest.mark.parametrize(
    "ids",
    [
        ["007", "NA"],
        [2**70, -1],
        [(1, "a"), (1, "b")],
        [1.5, "2.5"],
        list(pd.date_range("2020", periods=2, tz="Europe/Oslo")),
        [datetime.date(2020, 1, 1), datetime.date(2020, 1, 2)],
        [uuid.UUID(int=1), uuid.UUID(int=2)],
    ],
)
def test_any_ids_survive(prior, lines, tmp_path, ids):
    frame = lines(2, 3).assign(task=pd.Series(ids).repeat(3).array)
    posterior = prior.adapt(frame)
    posterior.save(tmp_path / "p")
    pd.testing.assert_frame_equal(mb.load(tmp_path / "p").predict(frame), posterior.predict(frame))


def with_version(path, version):
    with safetensors.safe_open(path, "numpy") as file:
        return safetensors.numpy.save(file.get_tensors(), file.metadata() | {"version": version})


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.read_bytes()[:-9], "cut short"),
        (lambda path: b"", "cut short"),
        (lambda path: b"task,x,y\n1,2,3\n", "not a saved prior"),
        (lambda path: safetensors.numpy.save({"w": np.zeros(2)}), "not a prior"),
        (lambda path: path.read_bytes()[:-9] + b"123456789", "damaged"),
        (lambda path: with_version(path, "99"), "Upgrade"),
    ],
)
def test_a_spoilt_file_gets_a_clear_error(saved, spoil, message):
    saved.write_bytes(spoil(saved))
    with pytest.raises(mb.DataError, match=message):
        mb.load(saved)


def test_a_failed_save_leaves_the_old_file_whole(prior, saved, lines, monkeypatch):
    before = saved.read_bytes()

    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        prior.adapt(lines(2, 3)).save(saved)
    assert saved.read_bytes() == before and list(saved.parent.iterdir()) == [saved]


def test_loading_needs_the_same_model_and_a_custom_optimiser(lines, tmp_path):
    method = mb.Variational(optimizer=optax.adam(0.1))
    mb.fit(line, lines(), method=method, steps=0).save(path := tmp_path / "p")

    def renamed(x, y=None):
        counts(x, y)

    with pytest.raises(mb.ModelError, match="custom optimizer"):
        mb.load(path, model=line)
    with pytest.raises(mb.ModelError, match="model="):
        mb.load(path, method=method)
    with pytest.raises(mb.ModelError, match="site 'intercept' is latent"):
        mb.load(path, model=renamed, method=method)
    with pytest.raises(mb.ModelError, match="another model, which takes 'x', 'y'"):
        mb.load(path, model=counts, method=method)
    assert mb.load(path, model=line, method=method).method is method


@pytest.mark.parametrize("change", [lambda x: 12 * x, lambda x: jnp.minimum(x, 40)])
def test_a_function_edited_since_the_fit_is_noticed(lines, tmp_path, change):
    mb.fit(line, lines(), steps=0).save(path := tmp_path / "own")
    mb.load(path, model=lambda x, y=None: line(x + 0, y))
    with pytest.warns(mb.MetaBayesWarning, match="no longer computes"):
        mb.load(path, model=lambda x, y=None: line(change(x), y))


def test_files_of_version_1_keep_opening():
    """Both hold sleepstudy's mixed model, fitted without subject 308, whose answers are known."""
    query = pd.DataFrame({"Subject": [308], "Days": [9]})
    for name, mean in (("prior", 340.054), ("posterior", 323.9408)):
        loaded = mb.load(SAMPLES / "v1" / f"sleepstudy-{name}.safetensors")
        assert loaded.predict(query)["mean"].item() == pytest.approx(mean, rel=1e-5)
