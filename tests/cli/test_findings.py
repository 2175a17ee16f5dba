"""The sentences that a report leads with."""

import pytest

import metabayes_jax as mb
from metabayes_jax.cli.findings import effects

ML = mb.Conjugate(calibrate=False)


def test_an_effect_is_given_in_the_tables_units(sleep):
    model = mb.Regression("Reaction", ["Days"], noise="shared")
    # lme4 has 10.467 with a standard error of 1.502, and an SD between subjects of 5.717.
    (found,) = effects(mb.fit(model, sleep, task="Subject", method=ML), 0.9)
    mean, _, spread = found.removesuffix(".").partition(" For 90% of tasks it lies between ")
    assert (
        mean
        == "One unit more of Days changes Reaction by 10.5 on average (90% interval 8.00 to 12.9)."
    )
    assert [*map(float, spread.split(" and "))] == pytest.approx([1.06, 19.87], abs=0.15)


def test_a_term_in_an_interaction_has_no_one_effect(sleep):
    model = mb.Regression("Reaction", shared=["Days", "Days:Days"], noise="shared")
    (sentence,) = effects(mb.fit(model, sleep, task="Subject", method=ML, check=False), 0.9)
    assert "no one figure" in sentence
