"""The study of forecasts: its measures by hand, its protocol, and a quick run."""

import numpy as np
import pandas as pd
import pytest

from experiments.forecasts import data, peers
from experiments.forecasts.__main__ import main
from experiments.forecasts.scores import scores


@pytest.fixture
def folder(tmp_path):
    series, t = np.divmod(np.arange(200), 20)
    y = 50 + 5 * series + np.random.default_rng(0).normal(1, 1, (10, 20)).cumsum(axis=1).ravel()
    rows = pd.DataFrame({"series": series, "t": t, "y": y, "test": t >= 16})
    rows.to_csv(tmp_path / "m1_yearly.csv.gz", index=False)
    published = {"dataset": "m1_yearly", "model_name": "other", "seasonality": 1, "horizon": 4}
    published |= {"MASE": 2.0, "WQL": 0.1, "trained_on_this_dataset": False}
    pd.DataFrame([published]).to_csv(tmp_path / "published.csv", index=False)
    return tmp_path


def test_the_measures_of_a_small_case_by_hand():
    rows = pd.DataFrame({"series": 0, "t": range(6), "y": [1.0, 5, 2, 8, 4, 7]})
    case = data.Case(rows[:4], rows[:4], rows[4:], season=2)
    found = scores(case, peers.seasonal_naive(case))
    assert found == pytest.approx({"MASE": 1.5 / 2, "WQL": 3 / 11, "coverage": 0})


def test_no_test_row_is_given_or_validated_on(folder):
    case, validation = (data.load(folder, "m1_yearly", flag) for flag in (False, True))
    assert (case.given["t"].max(), validation.ahead["t"].max()) == (15, 15)
    new = data.with_new_series(case, 3)
    assert new.given["t"].unique().tolist() == [13, 14, 15]
    assert new.given["series"].nunique() == 2
    assert not new.training["series"].isin(new.given["series"]).any()


@pytest.mark.slow
def test_a_quick_run(folder):
    main(["--quick", "--data", str(folder), "--contenders", "Curves", "--out", str(folder)])
    assert pd.read_csv(folder / "quick" / "sets.csv", index_col=0).loc["Curves", "MASE"] < 0.7
    assert len(pd.read_csv(folder / "quick" / "totals.csv")) == 3
