"""`update` from sufficient statistics gives what `adapt` gives on all the rows."""

import pickle
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from unittest import mock

import jax
import numpy as np
import pandas as pd
import pytest

import metabayes_jax as mb
from metabayes_jax.predictive import streaming

pytestmark = pytest.mark.filterwarnings("ignore:.*(conflict with|far outside)")
MODELS = {
    "task noise": (mb.Regression("y", ["x"], weights="w"), {}),
    "shared terms": (mb.Regression("y", ["x"], shared=["t"], noise="shared"), {}),
    "curves": (mb.Curves("y", ["x"]), {"time": "t", "attributes": ["kind"]}),
}


def table(tasks, rows, seed):
    random, task = np.random.default_rng(seed), np.repeat(np.arange(tasks), rows)
    level, t = random.normal(size=tasks)[task], np.tile(np.arange(rows), tasks) // 1.2
    x, drift = level + random.normal(size=len(t)), random.normal(size=(tasks, rows)).cumsum(axis=1)
    y = 2 * level + x / 2 + np.sin(drift.ravel() / 4) + 0.3 * random.normal(size=len(t))
    columns = {"task": task, "t": t, "x": x, "y": y, "w": random.integers(1, 4, len(t))}
    return pd.DataFrame(columns).assign(kind=np.array([*"ab"])[task % 2])


@cache
def prior_of(name):
    model, roles = MODELS[name]
    return mb.fit(model, table(16, 12, 0), **roles)


def assert_same(streamed, whole, query):
    for answer in (lambda p: p.summary(), lambda p: p.predict(query)):
        pd.testing.assert_frame_equal(answer(streamed), answer(whole), rtol=1e-6, atol=1e-7)


@contextmanager
def compilations():
    found = []

    def listen(event, *_, **__):
        found.extend([event] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield found
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@pytest.mark.parametrize(
    "name",
    [
        "task noise",
        "shared terms",
        pytest.param("curves", marks=[pytest.mark.slow, pytest.mark.ci]),
    ],
)
def test_rows_in_any_batches_and_order_give_the_posterior_of_all(name):
    prior, rows = prior_of(name), table(2, 130, 1)
    place = rows.groupby("task").cumcount()
    late, future = place == 42, rows[place >= 120]
    first = (place < 3) & (rows.task == 0)
    batches = [rows[first], rows[(place < 100) & ~first & ~late][::-1], rows[place == 100]]
    batches += [rows[late], rows[(place > 100) & (place < 120)]]
    posterior = prior.adapt(batches[0])
    for batch in batches[1:]:
        branch, posterior = posterior, posterior.update(batch)
    whole = prior.adapt(pd.concat(batches))
    assert posterior._cache.keys() == {0, 1}
    assert_same(pickle.loads(pickle.dumps(posterior)), whole, future)
    assert_same(posterior, whole, rows[place >= 112])  # these need the rows themselves
    mixed = rows[place >= np.where(rows.task == 0, 120, 112)]
    assert_same(posterior, whole, mixed)
    assert_same(branch.update(batches[-1]), whole, future)  # it was left as it was


@pytest.mark.parametrize("name", ["task noise", pytest.param("curves", marks=pytest.mark.slow)])
def test_a_growing_task_compiles_nothing_and_reads_only_its_new_rows(name):
    prior, rows = prior_of(name), table(1, 1100, 2)
    posterior = prior.adapt(rows[:3]).update(rows[3:4]).update(rows[4:70])
    posterior.predict(rows[70:71])
    with compilations() as compiled:
        posterior = posterior.update(rows[70:1023])
        with mock.patch.object(streaming, "_accumulate", wraps=streaming._accumulate) as blocks:
            for i in range(1023, 1027):
                posterior.predict(rows[i : i + 1])
                posterior = posterior.update(rows[i : i + 1])
    assert not compiled and blocks.call_count == 4
    with compilations() as compiled:
        jax.jit(lambda x: x + 1)(1.0)
    assert compiled


@pytest.mark.slow
def test_a_task_whose_added_rows_are_all_dropped_is_unchanged():
    prior, rows = prior_of("curves"), table(2, 72, 3)
    last = rows.groupby("task").cumcount() >= 70
    added = rows[last].assign(y=lambda f: f.y.where(f.task == 0))
    posterior = prior.adapt(rows[:1]).update(rows[~last][1:])
    with pytest.warns(mb.MetaBayesWarning, match="Dropped 2 rows"):
        posterior = posterior.update(added)
    assert_same(posterior, prior.adapt(pd.concat([rows[~last], added.dropna()])), rows[last])


def test_statistics_past_the_limit_are_not_cached():
    prior, rows = prior_of("task noise"), table(2, 70, 4)
    with mock.patch.object(streaming, "_MOST_CACHED", prior._learned.statistics_size):
        posterior = prior.adapt(rows[:1]).update(rows[1:69]).update(rows[70:139])
        assert posterior._cache.keys() == {1}
        posterior = posterior.update(rows.loc[[69, 139]])
    assert not posterior._cache
    assert_same(posterior, prior.adapt(rows), rows[:3])


def test_adapting_many_short_tasks_leaves_the_statistics_of_a_long_one():
    long, short = table(1, 70, 5), table(21, 2, 6)[2:]
    posterior = prior_of("task noise").adapt(long[:1]).update(long[1:]).update(short)
    assert posterior._cache.keys() == {0}


def test_a_subclass_with_its_own_inference_is_not_bypassed():
    @dataclass(frozen=True, kw_only=True)
    class Blind(mb.Conjugate):
        def infer(self, program, state, rows, key):
            return super().infer(program, state, rows.masked(False), key)

    rows = table(16, 12, 0)
    posterior = mb.fit(MODELS["task noise"][0], rows, method=Blind()).adapt(rows[:3])
    pd.testing.assert_frame_equal(posterior.update(rows[3:6]).summary(), posterior.summary())
