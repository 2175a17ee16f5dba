"""A small run of the body fat study."""

import pytest

from experiments import bodyfat


@pytest.mark.slow
@pytest.mark.ci
def test_body_fat(tmp_path):
    ratio = bodyfat.main(["--quick", "--out", str(tmp_path)])["ratio"]
    assert ratio["em"] <= 0.8 and ratio["mirror"] <= 0.8
    assert ratio["printed"] > 2
    assert {path.stem for path in tmp_path.glob("*.png")} == {"arrivals", "cdf", "priors"}
