"""Origins, units, row order and repeated rows, over every method and family.

Sums are taken in another order and optimisers stop at a tolerance, so answers agree to a small
share of the predictive SD and not to the last digit.
"""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from invariance.cases import COUNTS, FAMILIES, assert_same, parts, predictions, table

import metabayes_jax as mb

TOLERANCE = 0.02
METHODS = {"Conjugate": mb.Conjugate(), "Laplace": mb.Laplace(), "Variational": mb.Variational()}
METHODS |= {"Grid": mb.Grid(), "GaussianProcess": None, "Curves": None}
QUICK = {("Conjugate", "normal"), ("Laplace", "poisson")}
# Where the family has them, a new origin and unit of the target.
TARGETS = {"normal": (1e4, 250.0), "student_t": (-1e4, 0.004), "ordinal": (5, 10)}
TARGETS |= {"lognormal": (0.0, 1e-3), "gamma": (0.0, 1e4)}


def cases(families=FAMILIES, quick=QUICK):
    found = [
        pytest.param(m, f, marks=() if (m, f) in quick else pytest.mark.slow)
        for m in METHODS
        for f in families
        if m != "Conjugate" or f in ("normal", "lognormal")
    ]
    return pytest.mark.parametrize(("method", "family"), found)


def model_of(method, family):
    options = {"shared": ["u"], "family": family}
    options |= {"trials": "trials"} if family == "binomial" else {}
    options |= {"offset": "exposure"} if family in COUNTS else {}
    if method == "Curves":
        return mb.Curves("y", ["x"], transform=None, **options)
    return mb.Regression("y", ["x"], noise="shared" if method == "Grid" else "task", **options)


def answer(method, model, history, given, later):
    time = "t" if METHODS[method] is None else None
    return predictions(model, history, given, later, method=METHODS[method], time=time)


@cache
def original(method, family):
    return answer(method, model_of(method, family), *parts(table(family)))


def moved(rows):
    return rows.assign(
        x=2010 + rows.x / 50, u=1e6 * rows.u - 3e7, t=1990 + rows.t / 12, exposure=np.log(3600)
    )


@cases()
def test_the_origins_and_units_of_features(method, family):
    found = answer(method, model_of(method, family), *parts(moved(table(family))))
    assert_same(found, original(method, family), TOLERANCE)


@cases(TARGETS)
def test_the_origin_and_unit_of_the_target(method, family):
    rows, (origin, unit) = table(family), TARGETS[family]
    found = answer(method, model_of(method, family), *parts(rows.assign(y=origin + unit * rows.y)))
    assert_same(found, expected := original(method, family), TOLERANCE, origin, unit)
    jacobian = np.log(unit) * (family != "ordinal")
    np.testing.assert_allclose(found.log_prob + jacobian, expected.log_prob, atol=3 * TOLERANCE)


@cases()
def test_the_order_of_rows_and_the_names_of_tasks(method, family):
    shuffled = (
        part.sample(frac=1, random_state=0).assign(task=lambda rows: (99 - rows.task).astype(str))
        for part in parts(table(family))
    )
    found = answer(method, model_of(method, family), *shuffled)
    assert_same(found, original(method, family), TOLERANCE)


@cases(quick={("Conjugate", "normal")})
def test_weights_against_repeated_rows(method, family):
    model, (history, given, later) = model_of(method, family), parts(table(family))
    repeated = [part.loc[part.index.repeat(part.weight)] for part in (history, given)]
    found = answer(method, replace(model, weights="weight"), history, given, later)
    expected = answer(method, model, *repeated, later)
    assert_same(found, expected, TOLERANCE)


@pytest.mark.slow
def test_the_unit_of_a_target_whose_transform_is_learned():
    rows, model = table("gamma"), mb.Curves("y", ["x"], shared=["u"])
    found, expected = (
        predictions(model, *parts(rows.assign(y=unit * rows.y)), time="t") for unit in (1e5, 1)
    )
    assert_same(found, expected, TOLERANCE, unit=1e5)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in mb.baselines.__all__ if name[0].isupper()])
def test_the_origins_and_units_under_other_meta_learners(name):
    method = getattr(mb.baselines, name)(steps=20, shots=3)
    model, rows = mb.Regression("y", ["x"], shared=["u"], noise="shared"), table("normal")
    found, expected = (
        predictions(model, *parts(frame), method=method)
        for frame in (moved(rows).assign(y=1e4 + 250 * rows.y), rows)
    )
    assert_same(found, expected, TOLERANCE, 1e4, 250)


@pytest.mark.slow
def test_the_origins_and_units_under_the_baselines_of_evaluate():
    model, rows = mb.Regression("y", ["x"], shared=["u"]), table("normal")
    methods = ["mixed model", "no pooling", "complete pooling", "written prior"]
    found, expected = (
        mb.evaluate(model, frame, shots=3, folds=2, methods=methods)
        for frame in (moved(rows).assign(y=1e4 + 250 * rows.y), rows)
    )
    np.testing.assert_allclose(found.rmse / 250, expected.rmse, rtol=1e-3)
    np.testing.assert_allclose(found.log_loss - np.log(250), expected.log_loss, atol=1e-3)
