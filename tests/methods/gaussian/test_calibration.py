"""Calibration, each task's own noise, mixtures and the diagnosis."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import logsumexp

import metabayes_jax as mb
from metabayes_jax.kernels.linear import Statistics
from metabayes_jax.methods.gaussian.learning.linear import linear_evidence

MODEL = mb.Regression("y", ["x"])
SHARED = mb.Regression("y", ["x"], noise="shared")
ML = mb.Conjugate(calibrate=False)
pytestmark = pytest.mark.filterwarnings("ignore:.*conflict with the prior")


@pytest.mark.slow
def test_four_training_tasks_give_intervals_that_hold(lines):
    found = {"ours": [], "plug-in": []}
    for seed in range(25):
        train, test = lines(4, 6, seed), lines(4, 9, 1000 + seed)
        given = test.groupby("task").cumcount() < 1
        for name, prior in zip(found, [mb.fit(MODEL, train), mb.fit(SHARED, train, method=ML)]):
            predicted = prior.adapt(test[given]).predict(test[~given])
            covered = test.y[~given].between(predicted.lower, predicted.upper)
            found[name].append([covered.mean(), predicted.log_prob.mean()])
    (coverage, log_prob), (plug_in_coverage, plug_in_log_prob) = (
        np.mean(v, 0) for v in found.values()
    )
    assert plug_in_coverage < 0.85 < coverage < 0.96
    assert log_prob > plug_in_log_prob + 0.1


def test_calibration_works_from_two_tasks_and_fades(lines):
    query = pd.DataFrame({"x": [1.0]})
    true_width = 2 * stats.norm.ppf(0.95) * np.sqrt(1 + 0.25 + 0.25)

    def width(tasks, seed=0):
        return mb.fit(MODEL, lines(tasks, seed=seed)).predict(query).eval("upper - lower").item()

    widths = [np.mean([width(2, seed) for seed in range(10)]), width(3000)]
    assert true_width < widths[0] < 6 * true_width
    assert widths[1] == pytest.approx(true_width, rel=0.03)


def test_a_task_far_outside_the_prior_follows_its_rows_and_is_reported(lines):
    prior, new = mb.fit(MODEL, lines()), lines(2, 4, seed=3)
    new["y"] += 40 * new.task
    with pytest.warns(mb.MetaBayesWarning, match="task 1, the rows conflict"):
        posterior = prior.adapt(new)
    assert list(posterior.conflicts) == [1]
    assert posterior.summary().groupby("task").conflict.all().tolist() == [False, True]
    assert (posterior.predict(new)["mean"] - new.y).abs().max() < 1.5


@pytest.mark.parametrize(
    ("model", "method"),
    [(MODEL, None), (SHARED, None), pytest.param(SHARED, mb.Laplace(), marks=pytest.mark.slow)],
)
def test_a_task_on_another_scale_gets_intervals_on_that_scale(lines, model, method):
    prior, new = mb.fit(model, lines(), method=method), lines(32, 12, seed=3)
    given = new.groupby("task").cumcount() < 8
    for factor in (10, 45, 700)[: 2 if method else 3]:  # as far as each method's tails reach
        rows = new.assign(y=factor * new.y)
        posterior = prior.adapt(rows[given])
        found = posterior.predict(rows[~given])
        assert rows.y[~given].between(found.lower, found.upper).mean() > 0.75
        assert (found.upper - found.lower).median() < 3 * factor * 3.3 * 0.5
    draws = posterior.sample_predictive(rows[~given], 1000)
    assert np.median(draws.std(axis=0) / found["sd"]) == pytest.approx(1, abs=0.05)


def test_tasks_whose_sizes_differ_a_thousandfold_converge():
    random, task = np.random.default_rng(3), np.repeat(np.arange(30), 8)
    size, x = random.lognormal(0, 1.5, 30)[task], random.normal(size=240)
    frame = pd.DataFrame({"task": task, "x": x, "y": size * random.normal(1 + 0.2 * x, 0.15)})
    prior = mb.fit(MODEL, frame)
    noise = prior.adapt(frame).summary().query("site == 'noise'")["mean"]
    assert prior.info["converged"]
    assert np.corrcoef(np.log(noise), np.log(size[::8]))[0, 1] > 0.95


def test_a_tasks_own_noise_is_integrated_as_brute_force_does(lines):
    prior, rows = mb.fit(MODEL, lines(), steps=0), lines(1, 5, seed=2)
    schema = prior._learned.schema
    (shift, scale), encoding = schema.units[:2], schema.features[0]
    x = np.column_stack([np.ones(5), (rows.x - encoding.centres[0]) / encoding.scale])
    grid = np.linspace(-7, 5, 600)
    terms = stats.norm(-0.7, 1).logpdf(grid) + np.log(grid[1] - grid[0])
    for i, log_noise in enumerate(grid):
        covariance = x @ np.diag([4.0, 1.0]) @ x.T + np.exp(2 * log_noise) * np.eye(5)
        terms[i] += stats.multivariate_normal(np.full(5, shift), scale**2 * covariance).logpdf(
            rows.y
        )
    assert prior.log_evidence(rows).item() == pytest.approx(logsumexp(terms), abs=5e-3)
    noise = prior.adapt(rows).summary().set_index("site").loc["noise", "mean"]
    assert noise == pytest.approx(
        scale * np.exp(logsumexp(terms + grid) - logsumexp(terms)), rel=0.03
    )


def test_the_spread_of_noise_is_learned(lines):
    frame, random = lines(3000, 8), np.random.default_rng(1)
    frame["y"] = random.normal(frame.x, np.exp(random.normal(0, 0.6, 3000))[frame.task])
    frame.loc[frame.task == 0, "y"] = 0.0  # a task with no noise at all must not take over
    noise = mb.fit(MODEL, frame).summary().set_index("site").loc["noise"]
    assert (noise.lower, noise.upper) == pytest.approx(
        np.exp(stats.norm(0, 0.6).interval(0.9)), rel=0.06
    )


def test_no_prior_gains_evidence_from_rounding():
    random = np.random.default_rng(0)
    rows = np.arange(8) < np.array([[1], [2], [3], [8]])
    design = random.normal(size=(3, 4, 8)) * rows
    roots = random.normal(size=(500, 3, 3)) * np.exp(random.normal(0, 2, (500, 3, 1)))

    def evidence(mean, root):
        statistics = Statistics(
            jnp.einsum("itr,jtr->ijt", design, design), rows.sum(1), np.zeros(4)
        )
        return linear_evidence(statistics.with_residuals(2), mean, root, 2).log_evidence[-1]

    with jax.enable_x64(True):
        found = np.asarray(jax.jit(jax.vmap(evidence))(random.normal(0, 2, (500, 3)), roots))
    (residual,) = np.linalg.lstsq(design[:2, 3].T, design[2, 3])[1]
    assert np.nanmax(found) <= -4 * np.log(residual / 8) - 4  # the likelihood at its own maximum


def test_predictions_do_not_depend_on_units(lines):
    frame = lines()
    moved = frame.assign(x=frame.x * 1e6 + 2e9, y=frame.y * 1e-3 + 50)
    first, second = (mb.fit(MODEL, f).adapt(f[:3]).predict(f[3:6]) for f in (frame, moved))
    np.testing.assert_allclose((second.upper - 50) * 1e3, first.upper, rtol=1e-4)


def test_the_diagnosis_matches_the_variance_components(lines):
    prior = mb.fit(MODEL, lines(3000))
    between = 1 + 0.25 * 4 / 3
    assert prior.info["between_share"] == pytest.approx(between / (between + 0.25), abs=0.01)
    assert prior.info["rows_worth"] == pytest.approx(2 * 0.25 / between, rel=0.06)
    assert "Conjugate was chosen" in str(prior) and "worth about 0.4 rows" in str(prior)


@pytest.mark.parametrize(
    "kind", [mb.Conjugate, pytest.param(mb.Variational, marks=pytest.mark.slow)]
)
def test_a_mixture_finds_two_kinds_of_task(kind):
    random = np.random.default_rng(0)
    levels = np.where(np.arange(100) < 30, -3, 2) + random.normal(0, 0.3, 100)
    tasks = mb.Tasks.from_arrays(y=random.normal(levels[:, None], 0.5, (100, 5)))
    method = kind(components=2, calibrate=False)
    draws = mb.fit(mb.Regression("y", noise="shared"), tasks, method=method).sample(4000)[
        "intercept"
    ]
    assert (draws < 0).mean() == pytest.approx(0.3, abs=0.03)
    assert draws[draws > 0].std() == pytest.approx(0.3, abs=0.07)


def test_a_correlation_near_one_is_reached():
    """Lines that fan out from x = 0, seen far from there with little noise."""
    random, task = np.random.default_rng(0), np.repeat(np.arange(256), 6)
    x = random.normal(50, 1, len(task))
    y = random.normal(1, 0.5, 256)[task] * x + random.normal(0, 0.002, len(task))
    rows = pd.DataFrame({"task": task, "x": x, "y": y})
    assert mb.fit(mb.Regression("y", ["x"], noise="shared"), rows).info["converged"]


@pytest.mark.slow
def test_a_component_that_no_task_needs_stays_in_bounds(lines):
    rows = lines(30).assign(y=lambda d: np.random.default_rng(0).normal(d.x * d.task / 20, 0.02))
    prior = mb.fit(mb.Regression("y", ["x"]), rows, method=mb.Conjugate(components=2))
    assert np.abs(prior.sample(1000)["x"]).mean() < 2
