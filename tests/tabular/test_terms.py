"""Interactions and reference levels, against statsmodels."""

import numpy as np
import pytest
import statsmodels.formula.api as smf

import metabayes_jax as mb
from metabayes_jax.data.table import Table
from metabayes_jax.model.terms import Roles
from metabayes_jax.tabular.design import term_names


@pytest.fixture(scope="module")
def table(lines):
    table, random = lines(30), np.random.default_rng(1)
    arm = random.choice(["a", "b", "c"], len(table))
    return table.assign(arm=arm, x=table.x + 10, y=table.y + (arm == "b") * table.x)


def fitted(table, shared, **options):
    model = mb.Regression("y", shared=shared, noise="shared", **options)
    return mb.fit(model, table, method=mb.Conjugate(calibrate=False), check=False)


@pytest.mark.parametrize(
    ("shared", "formula", "names"),
    [
        (["arm", "x", "x:arm"], "x * C(arm, Treatment('c'))", "arm[a] arm[b] x x:arm[a] x:arm[b]"),
        (["x:arm"], "x:C(arm, levels=['c', 'a', 'b'])", "x:arm[c] x:arm[a] x:arm[b]"),
    ],
)
def test_coefficients_and_their_errors(table, shared, formula, names, tmp_path):
    peer = smf.mixedlm(f"y ~ {formula}", table, groups="task").fit(reml=False, gtol=1e-8)
    fitted(table, shared, reference={"arm": "c"}).save(tmp_path / "prior")
    summary = (prior := mb.load(tmp_path / "prior")).summary(level=0.95)[:-1]
    assert list(summary["site"]) == ["intercept", *names.split()]
    np.testing.assert_allclose(summary["mean"], peer.fe_params, rtol=1e-3)
    np.testing.assert_allclose((summary["mean_upper"] - summary["mean"]) / 1.96, peer.bse_fe, 0.02)
    np.testing.assert_allclose(prior.predict(table, level=None)["mean"], peer.predict(), atol=1e-3)


def test_a_column_with_a_colon_in_its_name_is_that_column(table):
    prior = fitted(table.assign(**{"x:arm": table.x}).drop(columns="x"), ["x:arm"])
    assert prior.params["x:arm"] == pytest.approx(fitted(table, ["x"]).params["x"])


@pytest.mark.parametrize(
    ("shared", "reference", "words"),
    [
        (["x:arms"], None, "no column 'arms'.* Did you mean 'arm'"),
        (["x:__import__('os')"], None, "no column"),
        (["x:y"], None, "target 'y' cannot be part"),
        (["arm"], {"arm": "B"}, "no level 'B'.* Did you mean 'b'"),
        (["x"], {"x": 1}, "list it in categorical"),
        (["x"], {"arm": "b"}, "only features, shared columns"),
    ],
)
def test_mistakes(table, shared, reference, words):
    with pytest.raises(ValueError, match=words):
        fitted(table, shared, reference=reference)


@pytest.mark.parametrize(
    ("family", "method"),
    [
        ("poisson", mb.Laplace(calibrate=False)),
        ("student_t", mb.Conjugate()),
        ("normal", mb.Conjugate(shots=2)),
        ("normal", mb.Laplace(quadrature=5)),
    ],
)
def test_a_method_that_would_not_be_used_is_refused(lines, family, method):
    rows = lines().assign(y=lambda d: d.y.abs().round())
    with pytest.raises(mb.ModelError, match="GaussianProcess"):
        mb.fit(mb.Regression("y", family=family), rows, time="x", method=method)


@pytest.mark.parametrize(
    ("shared", "formula"),
    [(["x", "x:x:arm"], "x + I(x**2):arm"), (["x:x", "x:arm"], "I(x**2) + x:arm")],
)
def test_a_square_is_another_term_than_its_column(table, shared, formula):
    design = mb.Regression("y", shared=shared).bind(Table.of(table, "task"), None)
    assert len(term_names(design.shared)) == smf.ols(f"y ~ {formula}", table).exog.shape[1] - 1


def test_the_baselines_drop_the_reference_level_of_an_attribute(table):
    model = mb.Regression("y", reference={"arm": "b"})
    plain, _ = model.classical(Roles(None, ("arm",)), mixed=False)
    assert plain.bind(Table.of(table, "task"), None).shared == []
