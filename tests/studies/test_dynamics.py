"""The study of dynamics, on its cheapest cases."""

import pytest

from experiments.dynamics import examples, gallery, ohio

pytestmark = pytest.mark.slow


def test_an_autoregression_forecasts_as_hierarchical_nuts_does():
    found = gallery.against_nuts(gallery.cases()["autoregression"], 500)
    assert found["ours"] == pytest.approx(found["NUTS"], abs=0.05)


def test_the_default_rates_for_few_binary_rows_are_those_of_nuts():
    assert ohio.against_nuts(2000).loc["default"].max() < 0.01


def test_an_example_fits_or_says_what_it_lacks():
    assert examples.attempt(examples.exponential_smoothing)["cover"] == pytest.approx(0.9, abs=0.06)
    assert "must not grow" in examples.attempt(examples.stochastic_volatility)["result"]
