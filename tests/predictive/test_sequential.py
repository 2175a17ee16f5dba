"""One-step-ahead predictions, against closed forms and ratios of evidences."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro.contrib.control_flow import scan
from scipy import stats

import metabayes_jax as mb

ROWS = pd.DataFrame({"task": np.repeat(["a", "b"], 12), "t": np.tile(range(12), 2)})
ROWS["y"] = np.random.default_rng(0).normal(1, 1, 24)
EARLY, LAG = ROWS["t"] < 3, np.abs(np.subtract.outer(range(12), range(12)))


def level(y=None):
    numpyro.sample("y", dist.Normal(numpyro.sample("mean", dist.Normal(0.0, 2.0))), obs=y)


def autoregression(y=None):
    mean = numpyro.sample("mean", dist.Normal(0.0, 2.0))
    sd = jnp.full(len(y), 0.8).at[0].set(1.0)
    numpyro.sample("y", dist.Normal(mean + 0.6 * jnp.pad(y - mean, (1, 0))[:-1], sd), obs=y)


def local_level(y=None):
    """With so little noise that drawn paths could not give its density."""

    def step(before, y):
        level = numpyro.sample("level", dist.Normal(before, 1.0))
        numpyro.sample("y", dist.Normal(level, 0.01), obs=y)
        return level, None

    scan(step, numpyro.sample("start", dist.Normal(0.0, 2.0)), y)


COVARIANCES = {
    level: 4 + np.eye(12),
    autoregression: 4 + 0.6**LAG,
    local_level: 5 + np.minimum.outer(range(12), range(12)) + 1e-4 * np.eye(12),
}


def one_step(model):
    """Each row's mean and SD, from the Cholesky factor."""
    root, y = np.linalg.cholesky(COVARIANCES[model]), ROWS["y"].to_numpy().reshape(2, 12)
    mean = y - np.diag(root) * np.linalg.solve(root, y.T).T
    return pd.DataFrame({"mean": mean.ravel(), "sd": np.tile(np.diag(root), 2)})


@pytest.mark.parametrize(
    ("model", "tolerance"),
    [
        (level, 1e-8),
        pytest.param(autoregression, 0.02, marks=[pytest.mark.slow, pytest.mark.ci]),
        pytest.param(local_level, 0.12, marks=[pytest.mark.slow, pytest.mark.ci]),
    ],
)
def test_each_row_is_predicted_from_those_before_it(model, tolerance):
    prior, expected = mb.fit(model, ROWS, time="t", steps=0), one_step(model)
    expected["log_prob"] = stats.norm.logpdf(ROWS["y"], expected["mean"], expected["sd"])
    shuffled = ROWS.sample(frac=1, random_state=0)
    for fitted, asked in (prior, shuffled), (prior.adapt(ROWS[EARLY]), shuffled[shuffled["t"] > 2]):
        found = fitted.predict(asked, sequential=True)
        assert found["n_rows"].tolist() == asked["t"].tolist()
        np.testing.assert_allclose(found[[*expected]], expected.loc[asked.index], atol=tolerance)
        gap = found["log_prob"] - expected["log_prob"]
        assert gap.abs().max() < min(tolerance, 0.02)
    if model is local_level:
        ahead = fitted.predict(ROWS[~EARLY])
        last = np.repeat(ROWS.loc[ROWS["t"] == 2, "y"], 9)
        truth = stats.norm(last, np.tile(np.sqrt(np.arange(1, 10)), 2))
        np.testing.assert_allclose(
            ahead["log_prob"], truth.logpdf(ROWS.loc[~EARLY, "y"]), atol=0.01
        )
        np.testing.assert_allclose(ahead["sd"], truth.std(), rtol=0.06)
        gap = ROWS[:3].assign(y=[0.0, np.nan, 0.0])
        far = prior.adapt(gap).predict(gap[1:2].assign(y=4.0))["log_prob"].item()
        assert far == pytest.approx(stats.norm.logpdf(4, 0, 0.5**0.5), abs=0.05)


@pytest.mark.slow
@pytest.mark.ci
def test_tied_times_and_a_level_shift_leave_the_ratio_of_evidences():
    prior, rows = mb.fit(autoregression, ROWS, time="t", steps=0), ROWS.assign(t=ROWS["t"] // 2)
    found = prior.predict(rows, sequential=True, noise=False)
    np.testing.assert_allclose(found["mean"], one_step(autoregression)["mean"], atol=0.02)
    rows = pd.DataFrame({"task": 0, "t": range(70), "y": 12.0 * (np.arange(70) > 55)})
    found = prior.adapt(rows[:55]).predict(rows[55:], sequential=True)
    ratio = prior.log_evidence(rows) - prior.log_evidence(rows[:55])
    assert found["log_prob"].sum() == pytest.approx(ratio.item(), abs=0.3)


@pytest.mark.slow
@pytest.mark.ci
def test_a_posterior_of_two_points_still_gives_the_spread_of_the_state():
    def model(y=None):
        side = numpyro.sample("side", dist.Bernoulli(0.5))
        level = numpyro.sample("level", dist.GaussianRandomWalk(1.0, len(y)))
        numpyro.sample("y", dist.Normal(2 * side + level, 0.5), obs=y)

    found = mb.fit(model, ROWS, time="t", steps=0).predict(ROWS, sequential=True)
    assert [*found][:5] == ["task", "n_rows", "mean", "median", "sd"]
    np.testing.assert_allclose(found.loc[0, ["mean", "sd"]].astype(float), [1, 1.5], atol=0.06)


def test_a_row_without_a_target_is_predicted_and_teaches_nothing():
    prior, rows = mb.fit(level, ROWS, steps=0), ROWS.assign(y=ROWS["y"].mask(ROWS["t"] == 1))
    found = prior.predict(rows, sequential=True)
    assert found["n_rows"][:4].tolist() == [0, 1, 1, 2]
    sums = found.groupby("task")["log_prob"].sum()
    np.testing.assert_allclose(sums, prior.log_evidence(rows.dropna()))
    with pytest.raises(mb.DataError, match="'y'"):
        prior.predict(rows.drop(columns="y"), sequential=True)
    with pytest.warns(mb.MetaBayesWarning, match="count twice"):
        prior.adapt(ROWS).predict(ROWS, sequential=True)
    with pytest.raises(mb.ModelError, match="4,096"):
        prior.predict(pd.DataFrame({"y": np.arange(5000.0)}), sequential=True)


@pytest.mark.slow
def test_curves_give_what_adapting_again_gives():
    prior = mb.fit(mb.Curves("y"), ROWS, time="t")
    found = prior.adapt(ROWS[EARLY]).predict(ROWS[~EARLY], sequential=True)
    for t in (3, 8):
        expected = prior.adapt(ROWS[ROWS["t"] < t]).predict(ROWS[ROWS["t"] == t])
        pd.testing.assert_frame_equal(found.loc[expected.index, [*expected]], expected, rtol=1e-5)


def test_an_earlier_row_counts_by_its_weight(lines):
    model, rows = mb.Regression("y", noise="shared", weights="w"), lines().assign(w=1)
    prior, rows = mb.fit(model, rows, steps=0), rows[:3].assign(w=[50, 20, 7])
    found, expected = prior.predict(rows, sequential=True), prior.adapt(rows[:2]).predict(rows[2:])
    columns = ["mean", "sd", "log_prob"]
    np.testing.assert_allclose(found[columns][2:], expected[columns], rtol=1e-6)
