"""The effects of the times, integrated out of the posterior of the shared weights."""

from types import SimpleNamespace

import numpy as np
import pytest

from metabayes_jax.methods.process.periods import integrated_out


@pytest.mark.parametrize("sd", [0.01, 0.3, 5.0])
def test_a_balanced_panel_has_the_precision_of_generalised_least_squares(sd):
    """The weights are those of three functions of time, and of one column that varies by task."""
    random, tasks, times = np.random.default_rng(0), 7, 20
    of_time = random.normal(size=(times, 3))
    design = np.column_stack([np.tile(of_time, (tasks, 1)), random.normal(size=tasks * times)])
    indicators = np.tile(np.eye(times), (tasks, 1))
    covariance = np.eye(len(design)) + sd**2 * indicators @ indicators.T
    expected = design.T @ np.linalg.solve(covariance, design)

    process = SimpleNamespace(
        terms=SimpleNamespace(periods=0),
        components=[SimpleNamespace(of_time=True), SimpleNamespace(of_time=False)],
        sizes=[3, 1],
        log_level_sds=lambda _: np.log([sd]),
    )
    information = design.T @ design
    regression, added = integrated_out(process, information, np.pad(of_time.T @ of_time, (0, 1)))
    kept = np.eye(4) - regression
    found = kept.T @ information @ kept + added
    np.testing.assert_allclose(found[:3], expected[:3], rtol=1e-6, atol=1e-8)
    assert expected[3, 3] <= found[3, 3] <= information[3, 3]
