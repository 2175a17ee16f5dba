"""`learner`: its steps are those of `fit`, and are pure."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pandas as pd
import pytest

import metabayes_jax as mb
from metabayes_jax.baselines import MAML, MetaSGD

LINE = mb.Regression("y", ["x"], noise="shared")
AXES = {"level": np.linspace(-4, 6, 41)}


@pytest.fixture(autouse=True)
def double_precision():
    with jax.enable_x64(True):
        yield


def level(y=None):
    numpyro.sample("y", dist.Normal(numpyro.sample("level", dist.Normal(0.0, 2.0))), obs=y)


def network(x, y=None):
    first = numpyro.param("first", lambda key: jax.random.normal(key, (6,)))
    second = numpyro.param("second", lambda key: jax.random.normal(key, (6,)) / 3)
    numpyro.sample("y", dist.Normal(jnp.tanh(x[:, None] * first) @ second), obs=y)


def one_task(key):
    """It ignores the key, so a learner and a fit see the same episodes."""
    x = jnp.linspace(-2, 2, 15)[np.arange(15) * 4 % 15]
    return {"x": x, "y": jnp.sin(2 * x)}


def run(learner, n, key, **rates):
    return jax.lax.scan(learner.step, learner.init(key, **rates), jax.random.split(key, n))


@pytest.mark.parametrize("rule", ["em", "mirror", "printed"])
@pytest.mark.filterwarnings("ignore::metabayes_jax.errors.MetaBayesWarning")
def test_a_grids_steps_are_those_of_its_fit(rule):
    """A task's rows are all alike, so a mini-batch does not depend on what is drawn."""
    frame = pd.DataFrame({"task": np.arange(18) // 3, "y": np.repeat([0, 1, 1.5, 2, 2.2, 3], 3)})
    method = mb.Grid(AXES, rule=rule, calibrate=False, steps=12)
    learner, fitted = mb.learner(level, frame, method=method), mb.fit(level, frame, method=method)
    state, objective = run(learner, 12, jax.random.key(0))
    np.testing.assert_allclose(objective, fitted.info["objective"], rtol=1e-10)
    pd.testing.assert_frame_equal(learner.prior(state).summary(), fitted.summary())


@pytest.mark.parametrize(("kind", "seed"), [(MAML, 3), (MetaSGD, 0)])
def test_mamls_steps_are_those_of_its_fit_under_the_same_seed(kind, seed):
    method = kind(rate=0.05, steps=20, tasks_per_step=2, precision="float64", learning_rate=0.01)
    learner = mb.learner(network, one_task, method=method)
    state, objective = run(learner, 20, jax.random.key(seed))
    fitted, rows = mb.fit(network, one_task, method=method, seed=seed), pd.DataFrame(one_task(0))
    np.testing.assert_allclose(objective, fitted.info["objective"], rtol=1e-9)
    found, expected = (
        prior.adapt(rows[:5]).predict(rows) for prior in (learner.prior(state), fitted)
    )
    pd.testing.assert_frame_equal(found, expected)


def test_a_rate_in_the_state_acts_as_the_option_does():
    options = {"steps": 10, "tasks_per_step": 2, "precision": "float64"}
    learner = mb.learner(network, one_task, method=MAML(rate=0.01, **options))
    state, objective = run(learner, 10, jax.random.key(0), rate=0.2, learning_rate=0.03)
    fitted = mb.fit(network, one_task, method=MAML(rate=0.2, learning_rate=0.03, **options))
    np.testing.assert_allclose(objective, fitted.info["objective"], rtol=1e-9)
    rows = pd.DataFrame(one_task(0))
    found, expected = (x.adapt(rows[:5]).predict(rows) for x in (learner.prior(state), fitted))
    pd.testing.assert_frame_equal(found, expected)


def test_the_closed_form_step_never_falls_and_ends_at_maximum_likelihood(lines):
    frame, method = lines(30), mb.Conjugate(calibrate=False)
    learner = mb.learner(LINE, frame, method=method)
    state, objective = run(learner, 150, jax.random.key(0))
    fitted = mb.fit(LINE, frame, method=method)
    assert np.diff(objective).min() > -1e-9
    assert objective[-1] == pytest.approx(fitted.info["log_evidence"], abs=1e-5)
    np.testing.assert_allclose(
        learner.prior(state).log_evidence(frame), fitted.log_evidence(frame), atol=1e-3
    )


@pytest.mark.slow
@pytest.mark.ci
def test_the_steps_of_svi_are_those_of_its_fit(lines):
    method = mb.Variational(calibrate=False, steps=4)
    _, objective = run(mb.learner(level, lines(), method=method), 4, jax.random.key(0))
    expected = mb.fit(level, lines(), method=method).info["objective"]
    np.testing.assert_allclose(objective, expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("model", "method"),
    [
        (level, mb.Grid(AXES, rule="mirror")),
        (network, MAML(rate=0.05, tasks_per_step=3, shots=2, optimizer=optax.sgd(0.1))),
    ],
)
def test_64_seeds_under_vmap_equal_64_runs_and_compile_once(model, method, lines):
    learner, traces = mb.learner(model, lines(), method=method), []

    def traced(key):
        traces.append(key)
        return run(learner, 6, key)

    mapped, single = jax.jit(jax.vmap(traced)), jax.jit(partial(run, learner, 6))
    keys = jax.random.split(jax.random.key(0), 64)
    mapped(keys[::-1])
    together = mapped(keys)
    apart = jax.tree.map(lambda *leaves: np.stack(leaves), *map(single, keys))
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-10), together, apart)
    assert len(traces) == 1
    assert len(np.unique(together[1][:, -1])) == 64
    with pytest.raises(mb.ModelError, match="takes one state"):
        learner.prior(together[0])


def test_episodes_under_jit_never_repeat_a_row_or_mix_tasks():
    """At the start, the objective is that of the query rows alone, and so shows which they are."""

    def fixed(y=None):
        numpyro.sample("y", dist.Normal(0 * numpyro.param("unused", 0.0)), obs=y)

    frame = pd.DataFrame({"task": [0, 0, 0, 1, 1], "y": np.sqrt(2.0 * np.array([1, 2, 4, 8, 16]))})
    learner = mb.learner(fixed, frame, method=MAML(rate=0.1, shots=1, tasks_per_step=1))
    _, objective = run(learner, 200, jax.random.key(0))
    seen = np.unique(np.round(-objective - np.log(2 * np.pi) / 2, 6))
    assert seen.tolist() == [1.5, 2.5, 3, 8, 16]


def test_it_computes_in_single_precision_too(lines):
    learner = mb.learner(LINE, lines(), method=mb.Conjugate())
    with jax.enable_x64(False):
        state, objective = run(learner, 30, jax.random.key(0))
        prior = learner.prior(state)
    assert objective.dtype == np.float32
    assert prior.summary()["mean"].tolist() == pytest.approx([1, -0.5, 0.5], abs=0.35)
    assert prior.learn(lines(seed=1)).info["tasks"] == 32


def test_what_has_no_steps_is_refused(lines):
    for method in (mb.Laplace(), mb.Grid(rule="exact"), mb.Conjugate(shots=2)):
        with pytest.raises(mb.ModelError, match=r"cannot give its steps to mb\.learner"):
            mb.learner(level, lines(), method=method)
    with pytest.raises(mb.ModelError, match="step_size"):
        mb.learner(level, lines(), method=mb.Grid(AXES, rule="mirror")).init(0, rate=0.1)
