"""Student-t noise under the Gaussian process, against quadrature on a task's level."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special, stats

import metabayes_jax as mb

pytestmark = pytest.mark.slow
LEVELS = np.linspace(-8, 8, 161)


def log_joint(y, df, noise, mean, sd):
    """Of each task's rows and each level."""
    likelihood = stats.t.logpdf(y[..., None], df, LEVELS, noise).sum(axis=1)
    return likelihood + stats.norm.logpdf(LEVELS, mean, sd) + np.log(LEVELS[1] - LEVELS[0])


@pytest.mark.parametrize(("rows", "df"), [(6, 3.0), (8, 7.0)])
def test_the_noise_its_tails_and_the_evidence_are_near_those_of_quadrature(rows, df):
    random = np.random.default_rng(2)
    y = random.normal(size=(150, 1)) + random.standard_t(df, (150, rows))

    def loss(x):
        return -special.logsumexp(log_joint(y, *np.exp(x[:2]), x[2], np.exp(x[3])), axis=1).sum()

    exact = optimize.minimize(loss, [1.0, 0.0, 0.0, 0.0])
    frame = pd.DataFrame({"task": np.arange(150).repeat(rows), "y": y.ravel()})
    frame["side"] = frame["task"] % 2
    model = mb.Regression("y", family="student_t", noise="shared")
    prior = mb.fit(model, frame, attributes=["side"], method=mb.GaussianProcess(calibrate=False))
    assert prior.params["df"] == pytest.approx(np.exp(exact.x[0]), rel=0.15)
    assert prior.params["noise"] == pytest.approx(np.exp(exact.x[1]), rel=0.06)
    assert prior.info["log_evidence"] == pytest.approx(-exact.fun, abs=0.005 * y.size)
    means = prior.adapt(frame).predict(frame[::rows], noise=False)["mean"]
    chances = special.softmax(log_joint(y, *np.exp(exact.x[:2]), exact.x[2], np.exp(exact.x[3])), 1)
    assert np.abs(means - chances @ LEVELS).mean() < 0.04
