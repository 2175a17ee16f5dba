"""A small run of the bilevel study."""

import pytest

from experiments import bilevel


@pytest.mark.slow
def test_the_quick_study_beats_its_baselines(tmp_path):
    tables = bilevel.main(["--quick", "--out", str(tmp_path)])
    errors = tables["representation"]["test MSE"]
    assert errors["Reverse-HG"] < 0.7 * errors["Untrained features"]
    errors = tables["selection"]["test MSE"]
    assert errors["Reverse-HG, a penalty per column"] < errors["Grid search, one penalty"]
    assert {path.name for path in tmp_path.iterdir()} == {"representation.csv", "selection.csv"}
