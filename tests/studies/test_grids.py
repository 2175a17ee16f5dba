"""Small runs of the body fat and coverage studies."""

import pytest

from experiments import bodyfat, coverage


@pytest.mark.slow
def test_body_fat(tmp_path):
    ratio = bodyfat.main(["--quick", "--out", str(tmp_path)])["ratio"]
    assert ratio["em"] <= 0.8 and ratio["mirror"] <= 0.8
    assert ratio["printed"] > 2
    assert {path.stem for path in tmp_path.glob("*.png")} == {"arrivals", "cdf", "priors"}


def test_coverage(tmp_path):
    table = coverage.main(["--quick", "--out", str(tmp_path), "--methods", "Grid"])
    assert table["coverage"].between(0.83, 0.97).all()
