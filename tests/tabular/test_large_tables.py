"""On a large table the default fit is the maximum of the marginal likelihood, found here by plain
quadrature in NumPy. These fits start on a subsample and go on by Fisher scoring.
"""

from unittest import mock

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logsumexp

import metabayes_jax as mb
from metabayes_jax.fitting.mixed.fisher_scoring import FisherScoring
from metabayes_jax.methods.gaussian.learning import linear

TASKS, ROWS = 3200, 8
NODES, WEIGHTS = np.polynomial.hermite_e.hermegauss(24)
LOG_WEIGHTS = np.log(WEIGHTS / WEIGHTS.sum())


def normal_evidence(x, y, mean, root):
    """The log of the noise is first, so that its node fixes the mean of the coefficients."""
    design = np.stack([np.ones_like(x), x], axis=-1)
    between, terms = (design @ root[1:, 1:]) @ (design @ root[1:, 1:]).mT, []
    for node in NODES:
        log_noise, *coefficients = mean + node * root[:, 0]
        covariance = between + np.exp(2 * log_noise) * np.eye(ROWS)
        gaps = (y - design @ coefficients)[..., None]
        misfit = (gaps * np.linalg.solve(covariance, gaps)).sum(axis=(1, 2))
        terms.append(-(misfit + np.linalg.slogdet(covariance)[1]) / 2)
    return logsumexp(np.transpose(terms) + LOG_WEIGHTS, axis=1)


def linked_evidence(cumulant):
    def evidence(x, y, mean, root):
        a, b = mean[:, None] + root @ np.reshape(np.meshgrid(NODES, NODES), (2, -1))
        predictor = a + b * x[..., None]
        terms = (y[..., None] * predictor - cumulant(predictor)).sum(axis=1)
        return logsumexp(terms + np.add.outer(LOG_WEIGHTS, LOG_WEIGHTS).ravel(), axis=1)

    return evidence


FAMILIES = {
    "normal": (lambda r, at: r.normal(at, r.lognormal(0, 0.3, (TASKS, 1))), normal_evidence),
    "bernoulli": (
        lambda r, at: r.binomial(1, expit(2 * at - 2)),
        linked_evidence(lambda at: np.log1p(np.exp(at))),
    ),
    "poisson": (lambda r, at: r.poisson(np.exp(at)), linked_evidence(np.exp)),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_newton_step_from_the_default_fit_gains_under_half_a_nat(family):
    (draw, evidence), random = FAMILIES[family], np.random.default_rng(0)
    a, b = random.multivariate_normal([1, 0.3], [[0.2, 0.04], [0.04, 0.06]], TASKS).T[..., None]
    y = draw(random, a + b * (x := random.normal(size=(TASKS, ROWS))))
    with mock.patch.object(
        FisherScoring, "maximise", autospec=True, side_effect=FisherScoring.maximise
    ) as scoring:
        prior = mb.fit(mb.Regression("y", "x", family=family), mb.Tasks.from_arrays(x=x, y=y))
    assert scoring.called and prior.info["converged"]
    drawn = prior.sample(200_000)
    drawn = [np.log(v) for k, v in drawn.items() if k == "noise"] + [drawn["intercept"], drawn["x"]]
    n, lower = len(drawn), np.tril_indices(len(drawn))
    fitted = np.append(np.mean(drawn, axis=1), np.linalg.cholesky(np.cov(drawn))[lower])

    def by_task(parameters):
        root = np.zeros((n, n))
        root[lower] = parameters[n:]
        return evidence(x, y, parameters[:n], root)

    scores = np.array([by_task(fitted + step) for step in 1e-6 * np.eye(len(fitted))])
    scores = (scores - by_task(fitted)) / 1e-6
    gradient = scores.sum(axis=1)
    assert gradient @ np.linalg.solve(scores @ scores.T, gradient) / 2 < 0.5


@pytest.mark.filterwarnings("ignore:No task has more rows")
@pytest.mark.parametrize("noise", ["shared", pytest.param("task", marks=pytest.mark.slow)])
def test_tasks_with_fewer_rows_than_coefficients_fit_alike_in_their_row_space(noise):
    random, names = np.random.default_rng(0), [*"abcd"]
    task = np.repeat(np.arange(60), random.integers(1, 9, 60))
    frame = pd.DataFrame(random.normal(size=(len(task), 4)), columns=names).assign(task=task)
    frame.loc[1::3, names] = frame[names].shift()  # replicates, so that some rows are dependent
    slopes = random.normal(1, 0.5, (60, 4))[task]
    frame["y"] = (frame[names] * slopes).sum(axis=1) + random.normal(size=len(task))
    model = mb.Regression("y", names, noise=noise)
    usual = mb.fit(model, frame)
    with (
        mock.patch.object(linear, "_are_short", lambda *_: True),
        mock.patch.object(linear, "in_row_space", wraps=linear.in_row_space) as reduced,
    ):
        short = mb.fit(model, frame)
    assert reduced.called
    assert short.info["log_evidence"] == pytest.approx(usual.info["log_evidence"], abs=0.02)
