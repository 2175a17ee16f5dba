"""`Curves` learns how tasks differ: against dense algebra, and known modes and kinds."""

import warnings
from dataclasses import replace
from unittest import mock

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import metabayes_jax as mb
from metabayes_jax.api.prior import learned_of
from metabayes_jax.methods.process import components, evidence, fit
from metabayes_jax.methods.process import objective as passes
from metabayes_jax.methods.process.optimiser import maximise
from metabayes_jax.methods.process.process import Process, find
from metabayes_jax.model.program import terms_of
from metabayes_jax.runtime.loop import Control

ROLES = {"task": "task", "time": "t", "attributes": ["size"]}
NOISE = 0.1


def shapes(t):
    """The mean of each kind, and the two modes."""
    bump = np.exp(-((t - 7) ** 2))
    return np.stack([np.sin(t), np.sin(t) + 3 * bump]), np.stack([np.cos(t / 1.5), 0.4 * np.cos(t)])


def simulate(tasks, seed=0, rows=14):
    """Tasks of two kinds, which share no times. Larger tasks are more often of the second."""
    random = np.random.default_rng(seed)
    t, size = np.sort(random.uniform(0, 10, (tasks, rows))), random.normal(size=(tasks, 1))
    second = random.random((tasks, 1)) < special.expit(2 * size - 1)
    means, modes = shapes(t)
    curve = np.where(second, means[1], means[0]) + (random.normal(size=(2, tasks, 1)) * modes).sum(
        0
    )
    columns = {"task": np.arange(tasks)[:, None], "t": t, "size": size, "second": second}
    columns |= {"curve": curve, "y": random.normal(curve, NOISE)}
    return pd.DataFrame({k: np.broadcast_to(v, t.shape).ravel() for k, v in columns.items()})


def split(frame, rows=5):
    frame = frame.sample(frac=1, random_state=0)
    given = frame.groupby("task").cumcount() < rows
    return frame[given], frame[~given]


def modes_of(prior):
    return find(learned_of(prior).state.components, components.Modes)


def chances(posterior):
    summary = posterior.summary()
    return summary[summary["site"].str.startswith("kind of task[")].pivot(
        index="task", columns="site"
    )["mean"]


@pytest.fixture(scope="module")
def fitted():
    """The prior, and the objective and its maximum with the modes of each fold."""
    with mock.patch.object(fit, "uncertainty", wraps=fit.uncertainty) as spy:
        return mb.fit(mb.Curves("y"), simulate(150), **ROLES), *spy.call_args.args


@pytest.fixture(scope="module")
def prior(fitted):
    return fitted[0]


def test_the_gradient_of_the_objective_is_that_of_its_value(fitted, monkeypatch):
    prior, objective, mode = fitted
    monkeypatch.setattr(passes, "PROBES", np.inf)  # which only estimate the gradient
    hyperprior = objective.problem.hyperprior
    theta = mode + np.random.default_rng(0).normal(0, 0.2, len(mode))
    level = [coordinate.name for coordinate in hyperprior.coordinates].index("level_sd")
    theta[level] = np.log(0.1) - hyperprior.origin[level]
    with learned_of(prior).computing():
        for _ in range(8):  # until the tasks' scales have settled
            gradient = objective(theta)[1]
        steps = 1e-4 * np.eye(len(theta))
        above, below = ([replace(objective)(theta + x)[0] for x in own] for own in (steps, -steps))
    np.testing.assert_allclose(gradient, np.subtract(above, below) / 2e-4, rtol=0.01, atol=0.05)


@pytest.mark.parametrize("size", [9, 16, 68])
def test_the_blocks_of_a_root_have_its_covariance_on_average(size):
    root = np.random.default_rng(size).normal(size=(size, size))
    with jax.enable_x64(True):
        blocks = np.asarray(evidence.root_blocks(root))
    np.testing.assert_allclose((blocks @ blocks.mT).mean(axis=0), root @ root.T, atol=1e-10)


def test_probes_leave_the_fit_within_a_nat_of_the_exact_maximum(fitted, monkeypatch):
    prior, objective, mode = fitted
    monkeypatch.setattr(passes, "PROBES", np.inf)
    with learned_of(prior).computing():
        exact = replace(objective)
        before = [exact(mode)[0] for _ in range(8)][-1]
        theta, _ = maximise(exact, mode, 100, exact.phi, Control()).carry
        assert before - 0.01 < exact(theta)[0] < before + 1


def test_predictions_come_near_those_of_the_true_model(prior):
    given, later = split(simulate(64, seed=1))
    found, exact = prior.adapt(given).predict(later)["log_prob"], []
    for task, rows in later.groupby("task"):
        own = given[given["task"] == task]
        (means, modes), (new_means, new_modes) = (
            shapes(own["t"].to_numpy()),
            shapes(rows["t"].to_numpy()),
        )
        covariance, gaps = modes.T @ modes + NOISE**2 * np.eye(5), own["y"].to_numpy() - means
        odds = np.array([0, 2 * own["size"].iloc[0] - 1])
        weights = special.log_softmax(odds + stats.multivariate_normal.logpdf(gaps, cov=covariance))
        slopes = np.linalg.solve(covariance, cross := modes.T @ new_modes)
        sd = np.sqrt((new_modes**2).sum(0) - (cross * slopes).sum(0) + NOISE**2)
        by_kind = stats.norm.logpdf(rows["y"].to_numpy(), new_means + gaps @ slopes, sd)
        exact += [*special.logsumexp(weights[:, None] + by_kind, axis=0)]
    assert np.mean(exact) - 0.15 < found.mean() < np.mean(exact) + 0.02


def test_the_kinds_and_their_weights_are_recovered(prior):
    tasks = simulate(64, seed=1)
    found, second = chances(prior.adapt(tasks)), tasks.groupby("task")["second"].first()
    assert list(found) == ["kind of task[0]", "kind of task[1]"]
    assert found.sum(axis=1).mean() == pytest.approx(1, abs=0.02)
    assert ((found["kind of task[1]"] > 0.5) == second).mean() > 0.95
    # A row far from the bump says nothing of the kind, so these chances come from the attribute.
    silent = pd.DataFrame({"task": [0, 1], "t": 1.0, "size": [-1.0, 1.5], "y": np.sin(1.0)})
    found = chances(prior.adapt(silent))["kind of task[1]"]
    assert found.tolist() == pytest.approx(special.expit([-3, 2]), abs=0.15)


def test_the_leading_modes_span_the_true_ones(prior):
    t, modes, learned = np.linspace(0.2, 9.8, 50), modes_of(prior), learned_of(prior)
    with learned.computing():
        rows = learned.tasks(pd.DataFrame({"task": 0, "t": t, "size": 0.0, "y": 0.0})).rows
        process = Process(terms_of(learned.program), jax.tree.map(lambda x: x[0], (modes,)))
        own = np.asarray(process.own_design(process.inputs(rows.columns)))
    own, true = own * learned.schema.units.scale, shapes(t)[1].T
    assert np.linalg.norm(own @ own.T - true @ true.T) < 0.3 * np.linalg.norm(true @ true.T)
    leading = np.linalg.qr(own[:, :2]).Q
    assert np.linalg.norm(true - leading @ leading.T @ true) < 0.05 * np.linalg.norm(true)


def dense_log_evidence(learned, state, frame):
    """A function of the rows seen, which gives the evidence of each kind times its weight."""
    with learned.computing():
        columns = jax.tree.map(jax.numpy.asarray, learned.tasks(frame).rows.columns)
        parts, weights = jax.tree.map(lambda x: x[0], (state.components, state.weights))
        process = Process(terms_of(learned.program), parts)
        x, noise = process.inputs(columns), np.asarray(process.white_noise(columns))
        shared, loading = process.shared_design(x), process.state_space(x, noise).loading
        modes, scale, coupling = map(
            process.get, (components.Modes, components.Scale, components.ScaleCoupling)
        )
        arrays = modes.basis.design(x), process.get(components.Coefficients).own_design(x)
        basis, lines, shared, loading = map(np.asarray, (*arrays, shared, loading))
    time, size = np.asarray(columns["time"]), float(columns["attributes"][0, 0])
    lag = np.abs(np.subtract.outer(time, time))
    x = 3**0.5 * lag / np.exp(process.get(components.SmoothDrift).log_range)
    decay = np.exp(-lag / np.exp(process.get(components.Drift).log_range))
    serial = np.outer(loading[:, 0], loading[:, 0]) * decay + np.diag(noise)
    serial += np.outer(loading[:, 1], loading[:, 1]) * (1 + x) * np.exp(-x)
    kinds, functions = jax.tree.map(lambda x: x[0], (modes.kinds, modes.functions))
    factors = np.exp(np.interp(np.log(np.arange(1, 17)), np.log([1, 4, 16]), modes.log_factors))
    scaled = basis @ modes.scaled_mean * 2 * special.expit(modes.scaled_logit)
    outer = np.exp(coupling.power * size * scale.slopes[0])
    level = (outer * np.exp(modes.log_level_sd)) ** 2
    log_weights = special.log_softmax(kinds.logits[0] + size * kinds.logits[1])
    residuals = np.asarray(columns["y"]) - shared @ weights.mean - basis @ modes.mean - scaled
    shift = outer * lines @ coupling.loadings / np.exp(scale.log_sd)

    tail_weight = learned.state.tail

    def log_evidence(rows):
        terms = np.zeros((2, 2, len(grid := np.linspace(-6, 6, 61))))
        for kind, tail, node in np.ndindex(terms.shape):
            log_scale, width = np.exp(scale.log_sd) * grid[node], (1, 5)[tail]
            spread = np.exp(coupling.power * log_scale)
            own = np.column_stack([lines, basis @ functions @ kinds.roots[kind] * factors])
            design = np.column_stack([outer * own, 0.01 * outer * scaled, shared @ weights.root])
            covariance = width**2 * (spread**2 * (design @ design.T + 1e-4 * level) + level)
            covariance = (covariance + np.exp(2 * log_scale) * serial)[rows][:, rows]
            gaps = residuals - basis @ functions @ (kinds.means[kind] + size * kinds.effects[0])
            gaps -= shift * log_scale + outer * (spread - 1) * scaled
            terms[kind, tail, node] = stats.multivariate_normal.logpdf(gaps[rows], cov=covariance)
        terms += stats.norm.logpdf(grid) + np.log([[1 - tail_weight], [tail_weight]]) + np.log(0.2)
        jacobian = rows.sum() * np.log(learned.schema.units.scale)
        return special.logsumexp(terms, axis=(1, 2)) + log_weights - jacobian

    return log_evidence


def test_the_posterior_equals_that_of_a_dense_mixture_of_gaussian_processes(prior):
    frame, learned = simulate(1, seed=2), learned_of(prior)
    states, seen = (learned.state, learned.state.stationary), np.isin(np.arange(14), [1, 4, 6])
    with_modes, stationary = (dense_log_evidence(learned, state, frame) for state in states)

    def log_evidence(rows):
        """Of the two kinds, and of a new one."""
        terms = np.append(with_modes(rows), special.logsumexp(stationary(rows)))
        return terms + np.log(np.array([151, 151, 1]) / 152)

    by_kind = log_evidence(seen)
    evidence, posterior = special.logsumexp(by_kind), prior.adapt(frame[seen])
    assert prior.log_evidence(frame[seen]).item() == pytest.approx(evidence, abs=5e-3)
    np.testing.assert_allclose(chances(posterior).iloc[0], special.softmax(by_kind)[:2], atol=2e-3)
    expected = [special.logsumexp(log_evidence(seen | (np.arange(14) == i))) for i in (0, 2, 5)]
    found = posterior.predict(frame.iloc[[0, 2, 5]])["log_prob"]
    np.testing.assert_allclose(found, np.array(expected) - evidence, atol=1e-2)


@pytest.mark.slow
@pytest.mark.ci
def test_updates_and_files_agree_with_one_adaptation(prior, tmp_path):
    tasks = simulate(4, seed=1)
    first, second, later = (tasks[tasks["t"] // 3.4 == k] for k in range(3))
    expected = prior.adapt(pd.concat([first, second])).predict(later)
    prior.adapt(first).update(second).save(tmp_path / "file")
    pd.testing.assert_frame_equal(mb.load(tmp_path / "file").predict(later), expected, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.ci
def test_each_task_draws_its_own_kind_and_keeps_it(prior):
    query = pd.DataFrame({"task": [0, 0, 1], "t": [6.9, 7.1, 7.0], "size": 0.5})
    draws, found = prior.sample_predictive(query, 4000), prior.predict(query)
    np.testing.assert_allclose(draws.mean(axis=0), found["mean"], atol=0.1)
    np.testing.assert_allclose(draws.std(axis=0), found["sd"], rtol=0.07)
    assert np.corrcoef(draws.T)[0, 1:].tolist() == pytest.approx([1, 0], abs=0.06)
    assert np.mean(np.abs(draws[:, 0] - draws[:, 0].mean()) < 0.5) < 0.1  # two peaks


@pytest.mark.slow
@pytest.mark.ci
def test_beyond_the_training_times_it_is_as_unsure_as_a_stationary_process(prior):
    given = simulate(32, seed=1)
    later = given.groupby("task").head(3).assign(t=np.tile([10.5, 12.0, 16.0], 32))
    sd = prior.adapt(given).predict(later)["sd"].groupby(later["t"]).median()
    assert sd.is_monotonic_increasing
    assert sd[12.0] > 0.7 > 3 * NOISE


@pytest.mark.slow
@pytest.mark.ci
def test_a_task_of_another_shape_is_predicted_as_if_no_modes_had_been_learned(prior):
    given, later = split(simulate(64, seed=1).eval("y = y + (t - 5) ** 2 / 10"), rows=8)
    with mock.patch.object(fit, "_differences", return_value=(None, None)):
        stationary = mb.fit(mb.Curves("y"), simulate(150), **ROLES)
    with pytest.warns(mb.MetaBayesWarning, match="conflict with the prior"):
        posterior, expected = prior.adapt(given), stationary.adapt(given).predict(later)
    found = posterior.predict(later)
    assert len(posterior.conflicts) > 56
    new = later["task"].map(chances(posterior).sum(axis=1) < 1e-3)
    assert new.mean() > 0.8
    pd.testing.assert_frame_equal(found[new], expected[new], rtol=0.01, atol=0.01)
    assert later["y"].between(found["lower"], found["upper"]).mean() > 0.8


@pytest.mark.slow
def test_a_label_that_sets_the_chance_of_a_kind_does_not_hide_the_kinds():
    """The stationary fit gives each label its own mean, which lies between those of the kinds."""
    random, t = np.random.default_rng(0), np.linspace(0, 1, 16)
    label = np.arange(60)[:, None] % 4
    second = random.random((60, 1)) < np.array([0.1, 0.3, 0.7, 0.9])[label]
    y = np.exp(-(((t - np.where(second, 0.75, 0.25)) / 0.13) ** 2)) + random.normal(0, 0.3, (60, 1))
    columns = {"task": np.arange(60)[:, None], "t": t, "label": np.array([*"abcd"])[label]}
    columns["y"] = random.normal(y, NOISE)
    frame = pd.DataFrame({k: np.broadcast_to(v, y.shape).ravel() for k, v in columns.items()})
    prior = mb.fit(mb.Curves("y"), frame, task="task", time="t", attributes=["label"])
    found = chances(prior.adapt(frame))
    assert len(found.columns) == 2
    assert abs(np.corrcoef(found.iloc[:, 0], second[:, 0])[0, 1]) > 0.99
    # The slopes differ between the kinds alone, and a sample of tasks leaves their SD unsure.
    slope = prior.summary().set_index("site").loc["t"]
    assert slope["sd_upper"] > 1.2 * slope["sd_lower"]


@pytest.mark.slow
def test_intervals_hold_for_a_label_that_training_never_showed():
    """A label sets the height of a late bump, of which the rows given say nothing."""

    def table(tasks, seed):
        frame, heights = simulate(tasks, seed), np.array([-1.5, -0.9, -0.3, 0.3, 0.9, 1.5])
        label = frame["task"] % 6
        bump = heights[label] * np.exp(-((frame["t"] - 8) ** 2) / 2)
        y = frame["y"] - 3 * frame["second"] * np.exp(-((frame["t"] - 7) ** 2)) + bump
        return frame.assign(label=np.array([*"abcdef"])[label], y=y)

    prior = mb.fit(mb.Curves("y"), table(120, 0), task="task", time="t", attributes=["label"])
    new = table(120, 1).assign(label="z")
    given, later = new[new["t"] < 5], new[new["t"].between(7, 9)]
    with warnings.catch_warnings(action="ignore", category=mb.MetaBayesWarning):
        found = prior.adapt(given).predict(later)
    assert later["y"].between(found["lower"], found["upper"]).mean() > 0.85


def test_the_summary_describes_all_kinds_together(prior):
    summary, tasks = prior.summary().set_index("site"), simulate(4000, seed=3, rows=40)
    levels = tasks.groupby("task")["curve"].mean()
    assert (
        summary.loc["kind of task[1]", "mean_lower"]
        < tasks["second"].mean()
        < summary.loc["kind of task[1]", "mean_upper"]
    )
    assert summary.loc["intercept", "sd"] == pytest.approx(levels.std(), rel=0.3)
    assert summary.loc["noise", "mean"] == pytest.approx(NOISE, rel=0.15)
    # The level rises with the size, through the kind alone.
    effect = np.polyfit(tasks.groupby("task")["size"].first(), levels, 1)[0]
    assert summary.loc["size", "mean"] == pytest.approx(effect, abs=3 * summary.loc["size", "sd"])
    assert summary.loc["intercept", "mean_upper"] - summary.loc["intercept", "mean_lower"] > 0.05


@pytest.mark.slow
@pytest.mark.ci
def test_the_plot_shows_the_modes_and_the_kinds(prior):
    titles = [axes.get_title() for axes in mb.plots.modes(prior, simulate(32)).axes]
    assert (titles[0], titles[-1]) == ("Shared curve", "Kinds of task")
    shares = [float(title.split()[2].rstrip("%")) for title in titles[1:-1]]
    assert sum(shares[:3]) > 98 and shares == sorted(shares, reverse=True)


@pytest.mark.slow
@pytest.mark.ci
def test_tasks_from_a_stationary_process_keep_the_stationary_fit(curves):
    tasks, roles = curves(150, rows=14), {"task": "task", "time": "t"}
    tasks["size"] = tasks["kind"].map({"a": 0.0, "b": 1.0, "c": 2.0})
    found = mb.fit(mb.Curves("y"), tasks.eval("y = y - 22"), **roles, attributes=["size"])
    with mock.patch.object(fit, "learn_modes", return_value=None):
        stationary = mb.fit(mb.Curves("y"), tasks.eval("y = y - 22"), **roles, attributes=["size"])
    assert modes_of(found) is None
    states = (learned_of(own).state for own in (found, stationary))
    jax.tree.map(np.testing.assert_array_equal, *states)


@pytest.mark.slow
@pytest.mark.parametrize("kinds", [1, 3])
def test_components_sets_the_number_of_kinds(kinds):
    prior = mb.fit(
        mb.Curves("y"), simulate(150), **ROLES, method=mb.GaussianProcess(components=kinds)
    )
    assert modes_of(prior) is not None
    assert learned_of(prior).state.kinds == kinds


def test_kinds_are_refused_where_they_cannot_be_learned():
    method = mb.GaussianProcess(components=4)
    with pytest.raises(mb.ModelError, match="4 kinds of task need at least 24 tasks"):
        mb.fit(mb.Curves("y"), simulate(20), **ROLES, method=method)
    with pytest.raises(mb.ModelError, match="only Curves has kinds"):
        mb.fit(mb.Regression("y", "t"), simulate(40), **ROLES, method=method)
    with pytest.raises(mb.ModelError, match="components must be a whole number"):
        replace(method, components=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "tasks", "rows"),
    [("poisson", 200, 40), ("bernoulli", 200, 40), ("student_t", 70, 14)],
)
def test_other_families_learn_modes_too(family, tasks, rows):
    def table(n, seed):
        frame, random = simulate(n, seed, rows), np.random.default_rng(seed)
        draws = {
            "poisson": random.poisson(np.exp(1 + frame["curve"] / 1.5)),
            "bernoulli": 1 * (random.random(len(frame)) < special.expit(2 * frame["curve"])),
            "student_t": frame["curve"] + NOISE * random.standard_t(3, len(frame)),
        }
        return frame.assign(y=draws[family])

    model, (given, later) = mb.Curves("y", family=family), split(table(tasks // 2, 1), rows // 4)
    prior = mb.fit(model, table(tasks, 0), **ROLES)
    with mock.patch.object(fit, "learn_modes", return_value=None):
        stationary = mb.fit(model, table(tasks, 0), **ROLES)
    found, before = (x.adapt(given).predict(later)["log_prob"].mean() for x in (prior, stationary))
    assert found > before + 0.01


@pytest.mark.slow
def test_a_few_tasks_without_noise_give_their_modes():
    """The stationary fit is then so smooth that its kernel alone would be singular."""
    random = np.random.default_rng(0)
    t, (a, b, c) = random.uniform(-5, 5, (60, 30)), random.uniform(0.8, 1.2, (3, 60, 1))
    y = 2 * a * np.sin(b * t + 8 * c)
    frame = pd.DataFrame({"task": np.arange(60).repeat(30), "t": t.ravel(), "y": y.ravel()})
    prior = mb.fit(mb.Curves("y"), frame[:600], task="task", time="t")
    given, later = split(frame[600:], 8)
    with warnings.catch_warnings(action="ignore", category=mb.MetaBayesWarning):
        assert ((prior.adapt(given).predict(later)["mean"] - later["y"]) ** 2).mean() < 0.02


@pytest.mark.slow
def test_a_feature_without_an_effect_gets_no_slope_from_the_modes():
    """It is also named like the kinds of task, whose rows of the summary it must not meet."""
    frame = simulate(80, rows=20).assign(kind=np.random.default_rng(1).normal(size=1600))
    method = mb.GaussianProcess(components=2, precision="float32")
    summary = mb.fit(mb.Curves("y", "kind"), frame, **ROLES, method=method).summary()
    summary = summary.set_index("site")
    assert summary.loc["kind", "sd"] < 0.03
    own = summary[summary["scope"] == "task"]
    assert own["mean"].between(own["mean_lower"], own["mean_upper"]).all()
