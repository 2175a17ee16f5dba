"""A small run of the tables study."""

import pandas as pd
import pytest

from experiments.tables.__main__ import main as tables


@pytest.mark.slow
def test_the_tables_study_runs(tmp_path):
    tables(["--quick", "--out", str(tmp_path)])
    summary = pd.read_csv(tmp_path / "normal.csv").set_index(["training", "table"])
    assert summary.loc[("4 tasks", "sleepstudy"), "gain"] > 0
