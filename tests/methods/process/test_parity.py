"""A `Regression` keeps its answers and its checks when time, attributes or groups are added."""

from unittest import mock

import jax
import numpy as np
import pandas as pd
import pytest
from numpyro.infer import MCMC, NUTS, Predictive
from scipy.signal import lfilter

import metabayes_jax as mb
from metabayes_jax.tabular.model import TableModel

SLOW, ML = pytest.mark.slow, mb.GaussianProcess(calibrate=False)
TASK, T = np.divmod(np.arange(32 * 16), 16)
RATED = mb.Regression("y", ["x"], groups="rater", noise="shared")
LINE = mb.Regression("y", ["x"], noise="shared")


def table(seed, correlation=0.0, bend=0.0, raters=0.0):
    """Lines in `x`, which rises with `t`. Each rater rates a run of rows."""
    random = np.random.default_rng(seed)
    level, slope = random.normal(0, [[1], [0.5]], (2, 32))[:, TASK]
    shocks = random.normal(0, 0.3 * (1 - correlation**2) ** 0.5, (32, 80))
    noise = lfilter([1], [1, -correlation], shocks)[:, -16:].ravel()
    x, rater = T / 7.5 - 1, (T // 4 + TASK // 16) % 5
    y = level + slope * x + bend * x**2 + raters * np.array([0, 1, 1, -1, 0])[rater] + noise
    return pd.DataFrame({"task": TASK, "t": T, "x": x, "rater": rater, "y": y})


def findings(prior):
    return [note for note in prior.info["notes"] if "'y'" in note]


@pytest.mark.parametrize(
    ("calibrate", "tolerance"), [(False, 1e-3), pytest.param(True, 0.1, marks=SLOW)]
)
def test_both_engines_give_one_plain_regression_the_same_answers(sleep, calibrate, tolerance):
    """It is one mixed model, under two hyperpriors if calibrated. With a noise for each task it is
    not: only the Gaussian engine correlates that noise with the coefficients.
    """
    model = mb.Regression("Reaction", ["Days"], noise="shared")
    given, later = sleep[sleep["Days"] < 3], sleep[sleep["Days"] >= 3]
    gaussian = mb.fit(
        model, sleep, task="Subject", method=mb.Conjugate(calibrate=calibrate), check=False
    )
    with mock.patch.object(TableModel, "has_terms", return_value=True):
        method = mb.GaussianProcess(calibrate=calibrate)
        process = mb.fit(model, sleep, task="Subject", method=method, check=False)
    assert (gaussian.info["method"], process.info["method"]) == ("Conjugate", "GaussianProcess")
    first, second = (prior.adapt(given).predict(later) for prior in (gaussian, process))
    assert ((first["mean"] - second["mean"]).abs() / first["sd"]).mean() < tolerance
    assert (first["sd"] / second["sd"]).mean() == pytest.approx(1, abs=tolerance)
    assert first["log_prob"].mean() == pytest.approx(second["log_prob"].mean(), abs=tolerance)
    first, second = (p.summary().set_index("site")["mean"] for p in (gaussian, process))
    pd.testing.assert_series_equal(first, second, rtol=tolerance)
    if not calibrate:
        assert process.info["log_evidence"] == pytest.approx(-875.96967, abs=1e-3)  # lme4's


def test_with_groups_the_residuals_show_faults_but_not_the_groups_effects():
    for seed in range(4):
        assert findings(mb.fit(RATED, table(seed, raters=1.0), method=ML)) == []
    with pytest.warns(mb.MetaBayesWarning, match="'y' curves along 'x'"):
        mb.fit(RATED, table(0, bend=1.2, raters=1.0), method=ML)
    with pytest.warns(mb.MetaBayesWarning, match=r"serially correlated along 'x' \(about 0.[789]"):
        mb.fit(RATED, table(0, correlation=0.8, raters=1.0), method=ML)


@SLOW
def test_with_time_curvature_is_found_and_drift_is_not_mistaken_for_it():
    for seed in range(10):
        assert findings(mb.fit(LINE, table(seed, correlation=0.95), time="t", method=ML)) == []
    with pytest.warns(mb.MetaBayesWarning, match="'y' curves along 'x'"):
        prior = mb.fit(LINE, table(0, correlation=0.8, bend=0.8), time="t", method=ML)
    assert len(findings(prior)) == 1


@SLOW
def test_overdispersion_is_found_beyond_what_the_components_explain():
    random, rows = np.random.default_rng(0), table(0, raters=0.7)
    rate = 20 * np.exp(0.7 * np.array([0, 1, 1, -1, 0])[rows["rater"]])
    model = mb.Regression("y", groups="rater", family="poisson")
    assert findings(mb.fit(model, rows.assign(y=random.poisson(rate)), method=ML)) == []
    rows["y"] = random.poisson(rate * random.gamma(10, 0.1, len(rows)))
    with pytest.warns(mb.MetaBayesWarning, match="'y' is overdispersed"):
        mb.fit(model, rows, method=ML)
    assert findings(mb.fit(model, rows)) == []


@SLOW
@pytest.mark.parametrize("family", ["normal", "lognormal", "poisson"])
def test_the_numpyro_model_is_the_prior_that_predicts(family):
    rows = table(0, correlation=0.7, raters=0.5).assign(arm=TASK % 3)
    rows["y"] += rows["arm"]
    counts = np.random.default_rng(0).poisson(np.exp(2 + 0.3 * rows["y"]))
    rows["y"] = {"normal": rows["y"], "lognormal": np.exp(0.2 * rows["y"]), "poisson": counts}[
        family
    ]
    model = mb.Regression("y", ["x"], groups="rater", categorical="arm", family=family)
    prior = mb.fit(model, rows, time="t", attributes="arm", check=False)
    query = pd.DataFrame(
        {"t": [9, 2, 3, 8], "x": [0.2, -0.7, -0.6, 0], "rater": [9, 1, 2, 9], "arm": 2}
    )
    expected = prior.sample_predictive(query, 20_000)
    found = Predictive(prior.numpyro_model(), num_samples=20_000)(jax.random.key(0), **query)["y"]
    for contrasts in (np.eye(4), np.eye(4)[:2] - np.eye(4)[[3, 2]]):
        first, second = (
            np.quantile(x @ contrasts.T, [0.1, 0.5, 0.9], 0) for x in (expected, found)
        )
        assert (np.abs(first - second) < 0.05 * (first[2] - first[0]) + (family == "poisson")).all()


@SLOW
def test_nuts_on_the_numpyro_model_agrees_with_adapt():
    rows = table(0, correlation=0.7, raters=0.5)
    prior = mb.fit(mb.Regression("y", ["x"], groups="rater"), rows[16:], time="t")
    mcmc = MCMC(NUTS(prior.numpyro_model()), num_warmup=300, num_samples=1000, progress_bar=False)
    mcmc.run(jax.random.key(0), **rows[:16:3].drop(columns="task"))
    expected = prior.adapt(rows[:16:3]).summary().set_index("site")
    for site in ("intercept", "x", "noise"):
        draws, (mean, sd) = mcmc.get_samples()[site], expected.loc[site, ["mean", "sd"]]
        assert [draws.mean(), draws.std()] == pytest.approx([mean, sd], abs=0.25 * sd), site


def test_a_model_whose_rows_have_no_density_has_no_numpyro_model(sleep):
    model = mb.Regression("Reaction", shared="Days", noise="shared", nugget=False)
    with pytest.raises(mb.ModelError, match="Fit with nugget=True"):
        mb.fit(model, sleep, task="Subject", time="Days", method=ML).numpyro_model()
