"""Every method through the same checks, on a line whose posterior is known."""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple
from unittest import mock

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro.distributions import constraints
from scipy import optimize, stats

import metabayes_jax as mb
from metabayes_jax.api.prior import learned_of
from metabayes_jax.extend import Ability, Adapted
from metabayes_jax.predictive.learned import Learned

AXIS = np.linspace(-6, 6, 121)
METHODS = {
    "grid": mb.Grid(axes={"a": AXIS, "b": AXIS}, calibrate=False),
    "conjugate": mb.Conjugate(calibrate=False),
    "laplace": mb.Laplace(calibrate=False),
    "variational": mb.Variational(calibrate=False),
    "process": mb.GaussianProcess(calibrate=False),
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


class Known(NamedTuple):
    """The prior of the line's two coefficients, its noise, and what the method calls the two."""

    mean: np.ndarray
    covariance: np.ndarray
    noise: float
    sites: tuple[str, str]

    def posterior(self, rows):
        x, precision = design(rows), np.linalg.inv(self.covariance)
        covariance = np.linalg.inv(precision + x.T @ x / self.noise**2)
        return covariance @ (precision @ self.mean + x.T @ rows.y / self.noise**2), covariance

    def log_evidence(self, x, y):
        covariance = x @ self.covariance @ x.T + self.noise**2 * np.eye(len(x))
        return stats.multivariate_normal.logpdf(y, x @ self.mean, covariance)


def maximum_likelihood(frame):
    tasks = [(design(rows), rows.y.to_numpy()) for _, rows in frame.groupby("task")]

    def known(v):
        root = np.array([[v[2], 0], [v[3], v[4]]])
        return Known(v[:2], root @ root.T, np.exp(v[5]), ("intercept", "x"))

    def loss(v):
        return -sum(known(v).log_evidence(*task) for task in tasks)

    return known(optimize.minimize(loss, [1, -0.5, 1, 0, 0.5, -0.7]).x)


@pytest.fixture(scope="module")
def new(lines):
    """Three ragged tasks with text ids, their rows shuffled."""
    frame = lines(3, 6, seed=5).drop(index=[0, 1, 2, 3, 7]).sample(frac=1, random_state=0)
    return frame.assign(task=frame.task.map({0: "z", 1: "007", 2: "b"}), size=0.0)


@pytest.fixture(scope="module", params=METHODS)
def case(request, lines):
    method, rows = METHODS[request.param], lines()
    if request.param != "process":
        return mb.fit(line, rows, method=method, steps=0), Known(
            MEAN, COVARIANCE, NOISE, ("a", "b")
        )
    # The process has no written prior, and needs an attribute. Each task comes with both of the
    # attribute's values, so that its effect is zero and the fit is that of the plain line.
    both = pd.concat([rows.assign(size=-1.0), rows.assign(size=1.0, task=rows.task + 100)])
    model = mb.Regression("y", ["x"], noise="shared")
    prior = mb.fit(model, both, attributes=["size"], method=method, check=False)
    return prior, maximum_likelihood(rows)


@pytest.fixture(scope="module")
def prior(case):
    return case[0]


@pytest.fixture(scope="module")
def known(case):
    return case[1]


def test_predictions_match_the_closed_form(prior, known, new):
    query = new.assign(x=new.x + 0.5).set_axis([7] * len(new))
    predicted = prior.adapt(new).predict(query, level=0.8)
    names = ["task", "n_rows", "mean", "median", "sd", "lower", "upper", "log_prob"]
    assert list(predicted) == names and predicted.index.equals(query.index)
    assert predicted.task.tolist() == query.task.tolist()
    for task, rows in new.groupby("task"):
        (mean, covariance), mine = known.posterior(rows), (query.task == task).to_numpy()
        x, got = design(query[mine]), predicted[mine]
        truth = stats.norm(x @ mean, np.sqrt((x @ covariance * x).sum(axis=1) + known.noise**2))
        expected = [truth.mean(), truth.median(), truth.std(), *truth.interval(0.8)]
        np.testing.assert_allclose(got[names[2:7]].T, expected, atol=0.01)
        np.testing.assert_allclose(got.log_prob, truth.logpdf(query.y[mine]), atol=0.02)
        assert (got.n_rows == len(rows)).all()


def test_evidence_matches_the_closed_form(prior, known, new):
    evidence = prior.log_evidence(new)
    for task, rows in new.groupby("task"):
        expected = known.log_evidence(design(rows), rows.y)
        assert evidence[task] == pytest.approx(expected, abs=2e-3)


def test_summary_and_draws_match_the_closed_form(prior, known, new):
    posterior = prior.adapt(new)
    summary, draws = posterior.summary().set_index(["task", "site"]), posterior.sample(4000, 1)
    assert {*summary.index.unique("site")} == {*known.sites} <= draws.keys()
    assert prior.model is not line or draws.keys() == {"a", "b"}
    assert [draws[site].shape for site in known.sites] == [(4000, 3)] * 2
    for i, task in enumerate(posterior.tasks):
        mean, covariance = known.posterior(new[new.task == task])
        truth = stats.norm(mean, np.sqrt(np.diag(covariance)))
        got = summary.loc[task]
        np.testing.assert_allclose(got[["mean", "sd"]].T, [mean, truth.std()], atol=5e-3)
        np.testing.assert_allclose(got[["lower", "upper"]].T, truth.interval(0.9), atol=0.06)
        pair = np.stack([draws[site][:, i] for site in known.sites])
        np.testing.assert_allclose(np.cov(pair), covariance, atol=0.1 * covariance.max())


def test_predictive_draws_are_joint_within_a_task(prior, known, new):
    rows, query = new[new.task == "z"], pd.DataFrame({"task": "z", "x": np.linspace(0, 1, 20)})
    query["size"] = 0.0
    totals = prior.adapt(rows).sample_predictive(query, 4000, 0).sum(axis=1)
    (mean, covariance), x = known.posterior(rows), design(query).sum(axis=0)
    sd = np.sqrt(x @ covariance @ x + 20 * known.noise**2)
    assert totals.std() == pytest.approx(sd, rel=0.05)
    assert totals.mean() == pytest.approx(x @ mean, abs=0.08 * sd)


def test_update_equals_adapt(prior, new):
    first = prior.adapt(new.iloc[:2])
    stepwise, at_once = first.update(new.iloc[2:]), prior.adapt(new)
    pd.testing.assert_frame_equal(stepwise.predict(new), at_once.predict(new), atol=1e-6)
    assert first.predict(new.iloc[:2]).n_rows.max() <= 2


def test_an_unseen_task_gets_the_prior_and_a_warning(prior, known, new):
    query = pd.DataFrame({"task": ["stranger", "z"], "x": 1.0, "size": 0.0})
    with pytest.warns(mb.MetaBayesWarning, match="'stranger'"):
        predicted = prior.adapt(new).predict(query)
    assert predicted.n_rows.tolist() == [0, 2]
    assert predicted.sd[0] == pytest.approx(
        np.sqrt(known.covariance.sum() + known.noise**2), rel=2e-3
    )
    assert predicted.sd[0] == pytest.approx(prior.predict(query[["x", "size"]]).sd[0])


def test_a_saved_posterior_predicts_the_same(prior, new, tmp_path):
    posterior = prior.adapt(new)
    posterior.save(tmp_path / "p.safetensors")
    loaded = mb.load(tmp_path / "p.safetensors", model=prior.model)
    pd.testing.assert_frame_equal(loaded.predict(new), posterior.predict(new))


def test_its_row_in_the_table_of_abilities_is_true(prior):
    can = prior.method.abilities.can
    assert {Ability.PRIOR, Ability.EVIDENCE} <= can
    if Ability.NUMPYRO in can:
        assert callable(prior.numpyro_model())
    else:
        with pytest.raises(mb.ModelError, match="NumPyro model"):
            prior.numpyro_model()


@pytest.mark.slow
def test_a_second_summary_adapts_no_task(lines):
    prior = mb.fit(line, lines())
    first = prior.summary()
    with mock.patch.object(Learned, "adapt") as adapt:
        pd.testing.assert_frame_equal(prior.summary(), first)
        assert prior.correlation().shape == (2, 2)
    adapt.assert_not_called()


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


@pytest.mark.slow
def test_the_shapes_in_the_architecture_page(sleep):
    history, new = sleep[sleep.Subject != 308], sleep[sleep.Subject == 308]
    learned = learned_of(mb.fit(mb.Regression("Reaction", ["Days"]), history, task="Subject"))
    assert list(learned.program.latents) == ["intercept", "slopes", "noise"]
    assert learned.state.body.mean.shape == (64, 1, 3)  # draw, component, latent
    assert learned.state.tails.mean.shape == (7, 3)
    with learned.computing():
        belief = learned.adapt(learned.tasks(new[:3])).belief
    assert belief.body.mean.shape == (1, 64, 1, 7, 3)  # task, draw, component, noise node, latent


def test_an_evidence_for_each_row_is_refused(lines):
    @dataclass(frozen=True, kw_only=True)
    class Unsummed(mb.Method):
        def fit(self, program, training):
            return {"params": training.params}, {}

        def infer(self, program, state, rows, key):
            values = program.draw_written(state["params"], key)
            return Adapted(values, program.log_likelihood(values, rows))

        def atoms(self, program, state, belief, key):
            raise NotImplementedError

    prior = mb.fit(mb.Regression("y", ["x"]), lines(), method=Unsummed())
    with pytest.raises(mb.ModelError, match="one number for the task"):
        prior.log_evidence(lines())
