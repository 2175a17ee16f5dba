"""Options that are repeated, and defaults that depend on the table."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import metabayes_jax as mb
from metabayes_jax.cli import run
from metabayes_jax.cli.writing import as_text

RANDOM = np.random.default_rng(0)
TABLE = pd.DataFrame({"region": np.arange(48) // 8, "purpose, main": np.arange(48) // 4 % 2})
TABLE["y"] = RANDOM.normal(size=12).repeat(4) + RANDOM.normal(0, 0.3, 48)
BOTH = ["--task", "region", "--task", "purpose\\, main", "--target", "y"]
LEVEL = """
import numpyro
import numpyro.distributions as dist

def level(y=None):
    numpyro.sample("y", dist.Normal(numpyro.sample("a", dist.Normal(5.0, 2.0)), 0.3), obs=y)
"""


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    TABLE.to_csv("t.csv", index=False)

    def command(*arguments, status=0):
        assert run(arguments) == status, capsys.readouterr().err
        return capsys.readouterr()

    return command


@pytest.mark.parametrize(
    ("options", "tasks"),
    [(BOTH[:4], 12), (["--task", "region,purpose\\, main"], 12), (["--task", "purpose, main"], 2)],
)
def test_several_columns_name_a_task(command, options, tasks):
    command("fit", "t.csv", *options, "--target", "y", "--out", "p")
    found = json.loads(command("predict", "p", "t.csv", "--given", "t.csv", "--json").out)
    assert mb.load("p").info["tasks"] == tasks
    assert {row["n_rows"] for row in found["predictions"]} == {48 // tasks}


@pytest.mark.slow
def test_one_of_several_task_columns_may_be_an_attribute(command):
    command("fit", "t.csv", *BOTH, "--attributes", "Region", "--out", "p")
    found = json.loads(command("predict", "p", "t.csv", "--given", "t.csv", "--json").out)
    labelled = TABLE.astype({"region": "category"})
    prior = mb.fit(mb.Regression("y"), labelled, task=[*TABLE][:2], attributes=["region"])
    expected = prior.adapt(labelled).predict(labelled)["mean"]
    np.testing.assert_allclose([row["mean"] for row in found["predictions"]], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("options", "status", "words"),
    [
        (["--target", "region"], 2, "--target takes one value"),
        (["--family=normal", "--family=gamma"], 2, "--family takes one value"),
        (["--reference", "a=1", "--reference", "a=2"], 1, "gives 'a' both '1' and '2'"),
    ],
)
def test_a_second_value_does_not_replace_the_first(command, options, status, words):
    assert words in command("fit", "t.csv", *BOTH, "--out", "p", *options, status=status).err


def test_shots_that_were_asked_for_are_not_lowered(command):
    assert "at most 3" in command("evaluate", "t.csv", *BOTH, "--shots", "1,3,5", status=1).err


@pytest.mark.parametrize(("rows", "shots"), [(4, [1, 3]), (3, [1, 2]), (2, [1])])
def test_the_default_shots_fit_the_tasks(rows, shots):
    short, options = TABLE[np.arange(48) % 4 < rows], {"folds": 2, "methods": ["written prior"]}
    found = mb.evaluate(mb.Regression("y"), short, task=[*TABLE][:2], **options)
    assert list(found.shots) == shots and not found.skipped.any()


@pytest.mark.slow
def test_short_tasks_of_two_columns_get_a_report(command, tmp_path):
    found = json.loads(command("evaluate", "t.csv", *BOTH, "--report", "r.html", "--json").out)
    assert {(row["shots"], row["tasks"]) for row in found["scores"]} == {(1, 12), (3, 12)}
    page = (tmp_path / "r.html").read_text("utf-8")
    assert "48 rows, 12 tasks" in page and "no picture" not in page


def test_the_target_may_be_an_argument_whose_column_has_another_name(command, tmp_path):
    (tmp_path / "own.py").write_text(LEVEL)
    TABLE.rename(columns={"y": "sales"}).to_csv("t.csv", index=False)
    options = ["--model", "own.py:level", "--column", "y=sales", "--shots", "4"]
    assert "at most 3" in command("evaluate", "t.csv", *BOTH, *options, status=1).err


@pytest.mark.slow
def test_a_fixed_latent_keeps_its_written_prior(command, tmp_path):
    (tmp_path / "own.py").write_text(LEVEL)
    options = ["--model", "own.py:level", "--fixed", "a", "--shots", "0", "--folds", "2", "--json"]
    scores = json.loads(command("evaluate", "t.csv", *BOTH, *options).out)["scores"]
    losses = {row["method"]: row["log_loss"] for row in scores}
    exact = -stats.norm.logpdf(TABLE.y, 5, np.hypot(2, 0.3)).mean()
    assert losses["MetaBayes"] == losses["mixed model"] == pytest.approx(exact, abs=1e-3)
    assert len(losses) == 5


@pytest.mark.slow
@pytest.mark.ci
def test_ratings_that_are_numbers_stand_for_themselves(command):
    ratings = TABLE.assign(y=np.random.default_rng(0).choice([0.0, 1, 2], 48, p=[0.7, 0.2, 0.1]))
    ratings.assign(y=ratings["y"].mask(ratings.index == 3)).to_csv("t.csv", index=False)
    command("fit", "t.csv", *BOTH, "--family", "ordinal", "--levels", "0,1,2,3", "--out", "p")
    found = json.loads(command("predict", "p", "t.csv", "--given", "t.csv", "--json").out)
    means = [row["mean"] for row in found["predictions"]]
    assert np.mean(means) == pytest.approx(ratings["y"].mean(), abs=0.15)


def test_a_printed_table_has_every_row():
    assert len(as_text(pd.DataFrame({"task": range(500)})).splitlines()) == 501
