"""Rows that depend on earlier rows, against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro.contrib.control_flow import scan
from scipy import stats

import metabayes_jax as mb
import models

RHO, STEPS = 0.8, np.arange(30)
COVARIANCE = 4 + RHO ** np.abs(STEPS[:, None] - STEPS) / (1 - RHO**2)  # with the level's prior
Y = stats.multivariate_normal(cov=COVARIANCE).rvs(3, random_state=0)
FRAME = pd.DataFrame({"task": np.repeat(range(3), 30), "t": np.tile(STEPS, 3), "y": Y.ravel()})


def lagged(y=None):
    level = numpyro.sample("level", dist.Normal(0.0, 2.0))
    mean = numpyro.deterministic("mean", level + RHO * jnp.pad(y - level, (1, 0))[:-1])
    numpyro.sample("y", dist.Normal(mean, jnp.ones(len(y)).at[0].set((1 - RHO**2) ** -0.5)), obs=y)


def joint(t, y=None):
    level = numpyro.sample("level", dist.Normal(0.0, 2.0))
    covariance = RHO ** jnp.abs(t[:, None] - t) / (1 - RHO**2)
    numpyro.sample("y", dist.MultivariateNormal(level + 0 * t, covariance), obs=y)


def scanned(y=None):
    level = numpyro.sample("level", dist.Normal(0.0, 2.0))

    def step(carry, y):
        return (level + RHO * (numpyro.sample("y", dist.Normal(*carry), obs=y) - level), 1.0), None

    scan(step, (level, (1 - RHO**2) ** -0.5), y)


def conditional(y, seen):
    weights = np.linalg.solve(COVARIANCE[np.ix_(seen, seen)], COVARIANCE[seen])
    return y[..., seen] @ weights, COVARIANCE - COVARIANCE[:, seen] @ weights


@pytest.fixture(
    scope="module", params=[lagged, joint, pytest.param(scanned, marks=pytest.mark.slow)]
)
def prior(request):
    return mb.fit(request.param, FRAME, time="t", steps=0)


def test_the_evidence_is_the_closed_form_whatever_the_gaps_order_and_padding(prior):
    seen = [[0, 1, 2, 5, 6, 9], [3, 4], [*range(20)]]
    frame = FRAME.assign(y=FRAME.y.where([t in seen[k] for k, t in zip(FRAME.task, FRAME.t)]))
    frame = frame[frame.t <= np.array([9, 6, 19])[frame.task]].sample(frac=1, random_state=0)
    expected = [
        stats.multivariate_normal(cov=COVARIANCE[np.ix_(s, s)]).logpdf(y[s])
        for y, s in zip(Y, seen)
    ]
    np.testing.assert_allclose(prior.log_evidence(frame).sort_index(), expected, atol=1e-7)


@pytest.mark.slow
def test_forecasts_and_a_gap_are_the_closed_form(prior, tmp_path):
    seen = [0, 1, 2, 3, 5, 6, 7, 8, 9]
    given = FRAME.assign(y=FRAME.y.where(FRAME.t != 4)).query("t < 10")
    prior.adapt(given[given.t < 6]).update(given[given.t > 3].query("t != 5")).save(tmp_path / "p")
    posterior, asked = mb.load(tmp_path / "p", model=prior.model), FRAME[~FRAME.t.isin(seen)][::-1]
    (mean, covariance), found = conditional(Y, seen), posterior.predict(asked)
    truth = stats.norm(mean[asked.task, asked.t], np.diag(covariance)[asked.t] ** 0.5)
    np.testing.assert_allclose(found[["mean", "sd"]].T, [truth.mean(), truth.std()], atol=1e-6)
    np.testing.assert_allclose(found["upper"], truth.ppf(0.95), atol=1e-3)
    np.testing.assert_allclose(found["log_prob"], truth.logpdf(asked.y), atol=5e-3)
    assert (found["n_rows"] == 9).all()
    paths = posterior.sample_predictive(FRAME[10:30], 4000)
    assert paths.sum(axis=1).std() == pytest.approx(covariance[10:, 10:].sum() ** 0.5, rel=0.04)


@pytest.mark.slow
def test_the_pure_functions_forecast_too(prior):
    adapt, predict, _ = prior.functions()
    rows = {"t": np.append(STEPS[:10], [0, 0])[::-1], "y": np.append(Y[0, :10], [np.nan, 9])[::-1]}
    forecast = jax.jit(lambda rows: predict(adapt(rows, np.arange(12) > 1), {"t": STEPS[10:]}))(
        rows
    )
    mean, covariance = conditional(Y[0], STEPS[:10])
    np.testing.assert_allclose(forecast.mean, mean[10:], atol=1e-3)
    np.testing.assert_allclose(forecast.variance, np.diag(covariance)[10:], rtol=1e-3)


@pytest.mark.slow
def test_a_skipped_step_is_warned_of_if_the_model_cannot_see_it():
    posterior = mb.fit(lagged, FRAME, time="t", steps=0).adapt(FRAME[FRAME.t < 10])
    with pytest.warns(mb.MetaBayesWarning, match="times skip in 3 tasks"):
        posterior.predict(FRAME[FRAME.t > 10])


def counts(y=None):
    base = numpyro.sample("base", dist.LogNormal(np.log(2.0), 0.01))
    numpyro.sample("y", dist.Poisson(base + 0.5 * jnp.pad(y, (1, 0))[:-1]), obs=y)


@pytest.mark.slow
def test_counts_are_simulated_forwards_and_their_own_targets_do_not_leak():
    frame = pd.DataFrame({"task": 0, "t": range(7), "y": [1, 3, 12, 99, 99, 99, 99]})
    prior = mb.fit(counts, frame, time="t", steps=0)
    found = prior.adapt(frame[:3]).predict(frame[3:], level=None)
    np.testing.assert_allclose(found["mean"], 4 + 8 * 0.5 ** np.arange(1, 5), rtol=0.02)
    assert found["sd"].iloc[1] == pytest.approx(np.sqrt(6 + 8 / 4), rel=0.02)
    with pytest.warns(mb.MetaBayesWarning, match="1 row with no target"):
        evidence = prior.log_evidence(frame[:3].assign(y=[2, None, 4])).item()
    assert evidence == pytest.approx(stats.poisson([2, 3.5]).logpmf([2, 4]).sum(), abs=0.01)


def running_total(x, y=None):
    slope = numpyro.sample("slope", dist.Normal(0.0, 1.0))
    numpyro.sample("y", dist.Normal(numpyro.deterministic("total", slope * jnp.cumsum(x))), obs=y)


def of_column(total, y=None):
    numpyro.sample("y", dist.Normal(numpyro.sample("slope", dist.Normal(0.0, 1.0)) * total), obs=y)


@pytest.fixture(scope="module")
def totals():
    random = np.random.default_rng(0)
    x = random.uniform(0, 1, (12, 8))
    y = random.normal(random.normal(1, 0.5, (12, 1)) * x.cumsum(axis=1))
    task, day = np.divmod(np.arange(96), 8)
    columns = {"x": x, "total": x.cumsum(axis=1), "y": np.where(x < 0.25, np.nan, y)}
    frame = pd.DataFrame({k: v.ravel() for k, v in columns.items()})
    return frame.assign(task=task, day=pd.Timestamp("2020-01-01") + pd.to_timedelta(day, "D"))


@pytest.mark.parametrize(
    "method",
    [
        mb.Conjugate(calibrate=False),
        *(
            pytest.param(method, marks=pytest.mark.slow)
            for method in (None, mb.Laplace(), mb.Variational(), mb.Grid())
        ),
    ],
    ids=str,
)
def test_a_running_total_fits_as_its_column_does(totals, method):
    shuffled, observed = totals.sample(frac=1, random_state=0), totals.dropna()
    ours = mb.fit(running_total, shuffled, time="day", method=method)
    known = mb.fit(of_column, observed, method=method)
    assert (ours.info["method"], ours.info["rows"]) == (known.info["method"], len(observed))
    early = "day < '2020-01-05'"
    # The query repeats the rows given, whose features must not count twice.
    found = ours.adapt(shuffled.query(early)).predict(totals)
    expected = known.adapt(observed.query(early)).predict(totals)
    np.testing.assert_allclose(found.iloc[:, 1:], expected.iloc[:, 1:], atol=0.03, rtol=0.02)


@pytest.mark.slow
def test_evaluation_keeps_the_rows_that_are_not_scored(totals):
    options = {"time": "day", "shots": (0, 1, 3), "folds": 2, "steps": 0, "methods": ["MetaBayes"]}
    found = mb.evaluate(running_total, totals, **options)
    expected = mb.evaluate(of_column, totals.dropna(), **options)
    found, expected = (r.scores.sort_values(["shots", "row"]) for r in (found, expected))
    np.testing.assert_allclose(found["log_loss"], expected["log_loss"])


def test_maml_runs_on_a_time_series_and_an_encoder_says_why_not(totals):
    method = mb.baselines.MAML(shots=3, queries=4, steps=100)
    prior = mb.fit(running_total, totals, time="day", method=method)
    beliefs = prior.adapt(totals.query("day < '2020-01-05'")), prior
    adapted, alone = (np.nanstd(b.predict(totals, level=None)["mean"] - totals.y) for b in beliefs)
    assert adapted < alone - 0.1
    with pytest.raises(mb.ModelError, match="one by one"):
        mb.fit(running_total, totals, time="day", method=mb.baselines.VERSA())


@pytest.mark.parametrize(
    "mean",
    [
        lambda t, y: t - t.mean(),
        lambda t, y: t / len(t),
        lambda t, y: jnp.roll(y, 1),
        lambda t, y: y,
        lambda t, y: jnp.pad(t, (0, 1))[1:],
    ],
)
def test_dependence_on_later_rows_is_refused(mean):
    def model(t, y=None):
        numpyro.sample("y", dist.Normal(numpyro.sample("a", dist.Normal()) * mean(t, y)), obs=y)

    with pytest.raises(mb.ModelError, match="later rows"):
        mb.fit(model, FRAME, time="t")


@pytest.mark.parametrize("model", [lagged, joint, running_total])
def test_without_a_time_the_message_asks_for_one(model):
    with pytest.raises(mb.ModelError, match="time="):
        mb.fit(model, FRAME.assign(x=1.0))


def test_a_missing_feature_and_a_task_past_the_limit_are_refused(totals):
    with pytest.raises(mb.DataError, match=r"'x', first row 9 \(task 1\)"):
        mb.fit(running_total, totals.assign(x=totals.x.mask(totals.index == 9)), time="day")
    with pytest.raises(mb.DataError, match="513 rows"):
        long = pd.DataFrame({"task": 0, "time": range(513), "y": 0.5})
        mb.fit(models.gaussian_process, long, time="time")


def win_stay(choice=None):
    """The target is an index, so no mean can stand in for a missing one."""
    stickiness = numpyro.sample("stickiness", dist.Normal(0.0, 1.0))
    logits = stickiness * jnp.eye(3)[jnp.pad(choice, (1, 0))[:-1]]
    numpyro.sample("choice", dist.Categorical(logits=logits), obs=choice)


def test_a_model_of_choices_needs_no_imputation_but_for_a_gap():
    rows = pd.DataFrame({"task": 0, "trial": range(6), "choice": [0, 0, 2, 2, 2, 1]})
    prior = mb.fit(win_stay, rows, time="trial", steps=0)
    assert prior.summary().loc[0, ["mean", "sd"]].tolist() == pytest.approx([0, 1], abs=0.01)
    axis = np.linspace(-8, 8, 801)
    weights = np.exp(4 * axis - axis**2 / 2) / (np.exp(axis) + 2) ** 5
    posterior = prior.adapt(rows.assign(choice=rows.choice.where(rows.trial != 5)))
    assert posterior.summary().loc[0, "mean"] == pytest.approx(
        weights @ axis / weights.sum(), abs=0.02
    )
    with pytest.raises(mb.DataError, match="No mean can fill a gap"):
        prior.adapt(rows.assign(choice=rows.choice.where(rows.trial != 2)))
