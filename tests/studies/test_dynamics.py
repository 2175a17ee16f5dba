"""The study of dynamics, on its cheapest cases."""

import pytest

from experiments.dynamics import examples, gallery, ohio, row_latents, twenty
from experiments.dynamics.simulations import SIMULATIONS
from experiments.dynamics.twenty_models import EXAMPLES

pytestmark = pytest.mark.slow


def test_an_autoregression_forecasts_as_hierarchical_nuts_does():
    found = gallery.against_nuts(gallery.cases()["autoregression"], 500)
    assert found["ours"] == pytest.approx(found["NUTS"], abs=0.05)


def test_the_default_rates_for_few_binary_rows_are_those_of_nuts():
    assert ohio.against_nuts(2000).loc["default"].max() < 0.01


def test_an_example_fits_or_says_what_it_lacks():
    assert examples.attempt(examples.exponential_smoothing)["cover"] == pytest.approx(0.9, abs=0.06)
    assert "column of its own" in examples.attempt(examples.second_order_autoregression)["result"]


def test_a_likelihood_by_factor_scores_as_hierarchical_nuts_does():
    found = row_latents.against_nuts(SIMULATIONS["Pareto/NBD"], 500)
    assert found["log-loss"] == pytest.approx(found["NUTS's"], abs=0.05)


def test_a_normal_effect_in_each_row_is_covered():
    found = twenty.attempt(next(x for x in EXAMPLES if x.model.__name__ == "meta_analysis"))
    assert [found["row latents"], found["targets"]] == pytest.approx([0.9, 0.9], abs=0.05)
