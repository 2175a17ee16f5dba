"""The verdict's words, on scores whose right reading is plain."""

import numpy as np
import pytest

from metabayes_jax.cli.verdict import judge
from metabayes_jax.evaluation import Evaluation

METHODS = ["MetaBayes", "no pooling", "complete pooling", "mixed model"]


def verdict(gains, **measures):
    """`gains` is how much higher each other method's log-loss is than ours."""
    gains = np.array([0, *gains], float)
    result = Evaluation(
        {"method": METHODS, "shots": 3, "tasks": 30, "rows": 900, "width": 3.0}
        | {"log_loss": 1 + gains, "log_loss_diff": gains, "log_loss_diff_se": 0.04}
        | {"coverage": 0.9, "coverage_se": 0.01, "calibration_error": 0.01}
        | (measures or {"rmse": [1.0, 4, 2, 1]})
    )
    result.scores, result.level = result[["method", "shots"]], 0.9
    return judge(result)


def test_a_mixed_model_with_a_lower_error_is_the_best_alternative():
    said = verdict([0.6, 0.5, 0.2], rmse=[1.0, 4, 2, 0.8]).gain
    assert "25% more than the 0.800 of the best alternative, a classical mixed model" in said
    assert "0.20 nats per row better" in said
    assert "one model for all tasks, log-loss is 0.50 nats per row better" in said


def test_a_mixed_model_with_a_higher_accuracy_is_the_best_alternative():
    said = verdict([0.6, 0.5, 0.2], accuracy=[0.8, 0.6, 0.7, 0.85]).gain
    assert "against the 85.0% of the best alternative, a classical mixed model" in said


def test_each_measure_has_its_own_best_alternative():
    said = verdict([0.6, 0.3, 0.4], rmse=[1.0, 4, 2, 0.998]).gain
    assert "0.2% more than the 0.998 of the best alternative, a classical mixed model" in said
    assert "than its best alternative, one model for all tasks" in said


@pytest.mark.parametrize(
    ("gains", "helps", "mixed_is_better"),
    [
        ([0.6, 0.5, 0.0], "yes", False),
        ([0.6, 0.5, -0.05], "yes", False),
        ([0.6, 0.5, -0.3], "yes", True),
        ([0.6, 0.02, -0.3], "unclear", True),
        ([0.6, -0.2, -0.3], "no", True),
        ([0.6, -0.4, -0.3], "no", False),
    ],
)
def test_whether_learning_helps_is_judged_against_methods_that_learn_no_prior(
    gains, helps, mixed_is_better
):
    found = verdict(gains)
    assert found.helps == helps
    assert ("mixed model does better" in found.headline) == mixed_is_better


def test_methods_that_failed_are_left_out():
    found = verdict([0.6, 0.5, np.nan], rmse=[1.0, 4, 2, np.nan])
    assert found.helps == "yes" and "mixed" not in found.gain
    assert verdict([np.nan, np.inf, 0.2]).helps == "unclear"
