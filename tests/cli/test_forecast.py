"""`metabayes forecast`, from a spreadsheet as an analyst would save it."""

import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from metabayes_jax.cli import run

ROLES = ["--task", "shop", "--target", "sales", "--time", "quarter"]
SEASON = np.array([3.0, -1, 0, -2])


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shop, step = np.divmod(np.arange(120), 20)
    sales = 20 + shop + SEASON[step % 4] + np.random.default_rng(0).normal(0, 0.3, 120)
    quarters = pd.period_range("2019Q1", periods=20, freq="Q").strftime("Q%q %Y")
    columns = {"shop": shop, "region": np.array(["north", "<b>south"])[shop % 2]}
    rows = pd.DataFrame(columns | {"quarter": quarters[step], "sales": sales.round(2)})
    rows.to_csv("sales.csv", sep=";", decimal=",", index=False)

    def command(*arguments, status=0):
        assert run(arguments) == status, capsys.readouterr().err
        return capsys.readouterr()

    return command


@pytest.mark.slow
@pytest.mark.ci
def test_one_command_gives_a_forecast_its_totals_and_a_report(command):
    arguments = "forecast", "sales.csv", *ROLES, "--horizon", "4"
    found = pd.read_csv(io.StringIO(command(*arguments).out))
    assert found["quarter"][:4].tolist() == ["2024-01-01", "2024-04-01", "2024-07-01", "2024-10-01"]
    np.testing.assert_allclose(found["mean"], 20 + found["shop"] + np.tile(SEASON, 6), atol=0.5)

    more = "--total-by", "region", "--report", "report.html", "--json"
    totals = json.loads(command(*arguments, *more).out)["totals"]
    expected = found.groupby(found["shop"] % 2)["mean"].sum()
    np.testing.assert_allclose([row["mean"] for row in totals], expected, rtol=1e-4)
    page = Path("report.html").read_text()
    assert "backtest from 1 origin (2022-10-01)" in page and "seasonal naive" in page
    assert "&lt;b&gt;south" in page and "<b>south" not in page


@pytest.mark.slow
@pytest.mark.ci
def test_the_verdict_of_a_backtest_says_what_was_held_out(command):
    found = command("evaluate", "sales.csv", *ROLES, "--curves", "--horizon", "4").out
    text = " ".join(found.split())
    assert "no row of any task after its origin" in text and "seasonal naive" in text


def test_a_forecast_needs_times(command):
    assert "--time" in command("forecast", "sales.csv", *ROLES[:4], "--horizon", "4", status=1).err


@pytest.mark.slow
@pytest.mark.ci
def test_an_ambiguous_step_and_an_empty_label_are_refused(command):
    rows = pd.read_csv("sales.csv", sep=";")
    rows.assign(region=rows["region"].mask(rows["shop"] == 4)).to_csv("t.csv", index=False)
    asked = ["forecast", "t.csv", *ROLES, "--horizon", "1", "--steps", "2"]
    assert "not '3M'" in command(*asked, "--step", "3M", status=1).err
    assert "every row of '4'" in command(*asked, "--total-by", "region", status=1).err
