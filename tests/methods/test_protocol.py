"""Every method through the same checks, on a line whose posterior is known."""

from functools import cache

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro.distributions import constraints
from scipy import stats

import metabayes_jax as mb

AXIS = np.linspace(-6, 6, 121)
METHODS = {
    "grid": mb.Grid(axes={"a": AXIS, "b": AXIS}, calibrate=False),
    "conjugate": mb.Conjugate(calibrate=False),
    "laplace": mb.Laplace(calibrate=False),
    "variational": mb.Variational(calibrate=False),
}
MEAN, COVARIANCE, NOISE = np.array([0.5, 0.0]), np.diag([1.2**2, 1.0]), 0.7


def line(x, y=None):
    a = numpyro.sample("a", dist.Normal(0.5, 1.2))
    b = numpyro.sample("b", dist.Normal(0.0, 1.0))
    noise = numpyro.param("noise", NOISE, constraint=constraints.positive)
    with numpyro.plate("rows", len(x)):
        numpyro.sample("y", dist.Normal(a + b * x, noise), obs=y)


def design(frame):
    return np.column_stack([np.ones(len(frame)), frame.x])


def exact(rows):
    x = design(rows)
    covariance = np.linalg.inv(np.linalg.inv(COVARIANCE) + x.T @ x / NOISE**2)
    mean = covariance @ (np.linalg.solve(COVARIANCE, MEAN) + x.T @ rows.y / NOISE**2)
    return mean, covariance


@pytest.fixture(scope="module")
def new(lines):
    """Three ragged tasks with text ids, their rows shuffled."""
    frame = lines(3, 6, seed=5).drop(index=[0, 1, 2, 3, 7]).sample(frac=1, random_state=0)
    return frame.assign(task=frame.task.map({0: "z", 1: "007", 2: "b"}))


@pytest.fixture(scope="module", params=METHODS)
def prior(request, lines):
    return mb.fit(line, lines(), method=METHODS[request.param], steps=0)


def test_predictions_match_the_closed_form(prior, new):
    query = new.assign(x=new.x + 0.5).set_axis([7] * len(new))
    predicted = prior.adapt(new).predict(query, level=0.8)
    names = ["task", "n_rows", "mean", "median", "sd", "lower", "upper", "log_prob"]
    assert list(predicted) == names and predicted.index.equals(query.index)
    assert predicted.task.tolist() == query.task.tolist()
    for task, rows in new.groupby("task"):
        (mean, covariance), mine = exact(rows), (query.task == task).to_numpy()
        x, got = design(query[mine]), predicted[mine]
        truth = stats.norm(x @ mean, np.sqrt((x @ covariance * x).sum(axis=1) + NOISE**2))
        expected = [truth.mean(), truth.median(), truth.std(), *truth.interval(0.8)]
        np.testing.assert_allclose(got[names[2:7]].T, expected, atol=0.01)
        np.testing.assert_allclose(got.log_prob, truth.logpdf(query.y[mine]), atol=0.02)
        assert (got.n_rows == len(rows)).all()


def test_evidence_matches_the_closed_form(prior, new):
    evidence = prior.log_evidence(new)
    for task, rows in new.groupby("task"):
        x = design(rows)
        marginal = stats.multivariate_normal(
            x @ MEAN, x @ COVARIANCE @ x.T + NOISE**2 * np.eye(len(x))
        )
        assert evidence[task] == pytest.approx(marginal.logpdf(rows.y), abs=2e-3)


def test_summary_and_draws_match_the_closed_form(prior, new):
    posterior = prior.adapt(new)
    summary, draws = posterior.summary().set_index(["task", "site"]), posterior.sample(4000, 1)
    assert draws.keys() == {"a", "b"} and draws["a"].shape == (4000, 3)
    for i, task in enumerate(posterior.tasks):
        mean, covariance = exact(new[new.task == task])
        truth = stats.norm(mean, np.sqrt(np.diag(covariance)))
        got = summary.loc[task]
        np.testing.assert_allclose(got[["mean", "sd"]].T, [mean, truth.std()], atol=5e-3)
        np.testing.assert_allclose(got[["lower", "upper"]].T, truth.interval(0.9), atol=0.06)
        pair = np.stack([draws["a"][:, i], draws["b"][:, i]])
        np.testing.assert_allclose(np.cov(pair), covariance, atol=0.1 * covariance.max())


def test_predictive_draws_are_joint_within_a_task(prior, new):
    rows, query = new[new.task == "z"], pd.DataFrame({"task": "z", "x": np.linspace(0, 1, 20)})
    totals = prior.adapt(rows).sample_predictive(query, 4000, 0).sum(axis=1)
    (mean, covariance), x = exact(rows), design(query).sum(axis=0)
    sd = np.sqrt(x @ covariance @ x + 20 * NOISE**2)
    assert totals.std() == pytest.approx(sd, rel=0.05)
    assert totals.mean() == pytest.approx(x @ mean, abs=0.08 * sd)


def test_update_equals_adapt(prior, new):
    first = prior.adapt(new.iloc[:2])
    stepwise, at_once = first.update(new.iloc[2:]), prior.adapt(new)
    pd.testing.assert_frame_equal(stepwise.predict(new), at_once.predict(new), atol=1e-6)
    assert first.predict(new.iloc[:2]).n_rows.max() <= 2


def test_an_unseen_task_gets_the_prior_and_a_warning(prior, new):
    query = pd.DataFrame({"task": ["stranger", "z"], "x": 1.0})
    with pytest.warns(mb.MetaBayesWarning, match="'stranger'"):
        predicted = prior.adapt(new).predict(query)
    assert predicted.n_rows.tolist() == [0, 2]
    assert predicted.sd[0] == pytest.approx(np.sqrt(COVARIANCE.sum() + NOISE**2), rel=2e-3)
    assert predicted.sd[0] == pytest.approx(prior.predict(query[["x"]]).sd[0])


def test_a_saved_posterior_predicts_the_same(prior, new, tmp_path):
    posterior = prior.adapt(new)
    posterior.save(tmp_path / "p.safetensors")
    loaded = mb.load(tmp_path / "p.safetensors", model=line)
    pd.testing.assert_frame_equal(loaded.predict(new), posterior.predict(new))


@cache
def fitted(name, lines):
    return mb.fit(line, lines(), method=METHODS[name])


@pytest.mark.parametrize("name", ["laplace", "variational"])
def test_fitted_priors_agree(name, lines):
    ours, reference = fitted(name, lines), fitted("conjugate", lines)
    pd.testing.assert_frame_equal(
        ours.summary().iloc[:, :3], reference.summary().iloc[:, :3], rtol=5e-3
    )
    assert ours.info["log_evidence"] == pytest.approx(reference.info["log_evidence"], abs=5e-3)
    assert ours.info["rows_worth"] == pytest.approx(reference.info["rows_worth"], rel=0.02)
    assert ours.info["converged"]


def test_arrays_give_what_a_frame_gives(lines):
    frame = lines()
    tasks = mb.Tasks.from_arrays(
        x=frame.x.values.reshape(16, 6), y=list(frame.y.values.reshape(16, 6))
    )
    prior = mb.fit(line, tasks, method=METHODS["conjugate"])
    expected = fitted("conjugate", lines).adapt(frame).predict(frame)
    pd.testing.assert_frame_equal(prior.adapt(tasks).predict(tasks), expected)
