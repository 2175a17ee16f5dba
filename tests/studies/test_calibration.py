"""Seeded parts of the calibration study: 90% intervals cover about 90% of the time."""

import pandas as pd
import pytest

from experiments.calibration import __main__ as study
from experiments.calibration.cells import MEASURES, Cell, cells
from metabayes_jax.tabular.families import FAMILIES


def assert_on_target(cell, replicates):
    """Within three Monte Carlo errors of it. Shared values have three or more intervals each."""
    runs = pd.DataFrame([cell.replicate(number) for number in range(replicates)])
    (low, high), binomial = study.TARGETS[cell.tasks], (0.9 * 0.1 / (3 * replicates)) ** 0.5
    for measure in MEASURES:
        error = binomial if measure == "shared" else max(runs[measure].sem(), 0.01)
        assert low - 3 * error <= runs[measure].mean() <= high + 3 * error, measure


@pytest.mark.parametrize("tasks", [5, pytest.param(100, marks=pytest.mark.slow)])
def test_the_default_for_a_normal_target(tasks):
    assert_on_target(Cell("Conjugate", "normal", tasks), 6)


@pytest.mark.slow
@pytest.mark.parametrize("tasks", [5, 100])
@pytest.mark.parametrize("method", ["Laplace", "Variational", "Grid", "GaussianProcess"])
def test_the_other_methods_on_counts(method, tasks):
    assert_on_target(Cell(method, "poisson", tasks), 10 if tasks == 5 else 4)


def test_every_family_has_cells():
    builtin = {name for name, family in FAMILIES.items() if family.builtin}
    for method in ("Laplace", "Variational", "Grid", "GaussianProcess"):
        assert {cell.family for cell in cells() if cell.method == method} == builtin


def test_a_run_goes_on_where_the_last_one_stopped(tmp_path, monkeypatch):
    asked = []

    def replicate(cell, number):
        asked.append(number)
        return dict.fromkeys([*MEASURES, "x", "converged"], 0.8 + number / 100)

    monkeypatch.setattr(Cell, "replicate", replicate)
    monkeypatch.setattr(study.jax, "clear_caches", lambda: None)
    one = ["--methods", "Laplace", "--families", "beta", "--tasks", "5", "--out", str(tmp_path)]
    study.main([*one, "--replicates", "3"])
    (row,) = study.main([*one, "--replicates", "5"]).to_dict("records")
    assert asked == [0, 1, 2, 3, 4]
    assert row["latents"] == pytest.approx(0.82) and row["misses"] == " ".join(MEASURES)


@pytest.mark.slow
def test_the_weak_prior_of_zero_inflated_counts_does_not_hold_their_mean():
    cell = Cell("Laplace", "zero_inflated_poisson", 5)
    assert sum(cell.replicate(number)["mean"] for number in range(20)) >= 15
