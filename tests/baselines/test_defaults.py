"""Without `steps`, held-out tasks choose the options of a method that trains on episodes."""

from dataclasses import replace
from unittest import mock

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pandas as pd
import pytest

import metabayes_jax as mb
from metabayes_jax.baselines import MAML
from metabayes_jax.fitting.search import Search
from metabayes_jax.methods import episodic
from metabayes_jax.runtime import loop

FEW = {"tasks_per_step": 4, "shots": 3, "queries": 3}


def level(y=None):
    numpyro.sample("y", dist.Normal(numpyro.sample("level", dist.Normal())), obs=y)


def task(key):
    noise = jax.random.normal(key, (7,))
    return {"y": 2 + 3 * noise[0] + noise[1:]}


@pytest.mark.parametrize(("best", "found"), [(8, 8), (1, 1), (2, 2), (100, 16)])
def test_a_search_stops_at_the_least_loss(best, found):
    def losses(options):
        return np.full(9, np.log(options["steps"] / best) ** 2)

    search = Search.of(losses, {"steps": (2, (1, 2, 4, 8, 16))})
    assert search.along("steps").options == {"steps": found}


def test_a_search_stops_once_it_gains_under_a_standard_error_and_leaves_a_failure():
    noise = np.random.default_rng(0).normal(size=(17, 100))
    noise -= noise.mean(axis=1, keepdims=True)

    def losses(options):
        return noise[options["steps"]] + (np.inf if options["steps"] == 1 else 1 / options["steps"])

    assert Search.of(losses, {"steps": (1, (1, 2, 4, 8, 16))}).along("steps").options["steps"] == 8


def test_too_small_an_inner_rate_gets_more_steps_and_the_file_keeps_them(tmp_path):
    method = MAML(rate=0.05, optimizer=optax.sgd(0.05), **FEW)
    prior = mb.fit(level, task, method=method)
    assert prior.method.inner_steps == 10
    assert prior.method.test_steps >= 30
    rows = pd.DataFrame({"y": [8.0, 9.0, 10.0]})
    assert prior.adapt(rows).summary()["mean"].item() == pytest.approx(2 + 7 * 27 / 28, abs=0.4)
    prior.save(tmp_path / "maml")
    assert mb.load(tmp_path / "maml", model=level, method=method).method == prior.method


def test_the_chosen_options_give_the_same_fit_and_given_ones_are_kept(lines):
    prior = mb.fit(level, lines(), method=MAML(inner_steps=1, test_steps=2, **FEW))
    assert prior.info["chosen"].keys() == {"steps", "learning_rate"}
    again = mb.fit(level, lines(), method=prior.method)
    pd.testing.assert_frame_equal(again.summary(), prior.summary())
    assert "chosen" not in again.info
    assert replace(prior.method, steps=None, learning_rate=None).test_steps == 2


def test_no_trial_trains_on_a_held_out_task(lines):
    with mock.patch.object(episodic, "train", wraps=episodic.train) as train:
        mb.fit(level, lines(), method=MAML(inner_steps=1, test_steps=2, **FEW))
    *trials, last = (len(call.args[-1].tasks) for call in train.call_args_list)
    assert ({*trials}, last) == ({12}, 16)


def test_a_search_that_is_interrupted_resumes_and_leaves_no_file(lines, tmp_path, monkeypatch):
    def fit(**options):
        return mb.fit(level, lines(), method=MAML(inner_steps=1, test_steps=2, **FEW), **options)

    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0.0)
    with (
        mock.patch.object(episodic._Trials, "remove_checkpoints", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        fit(checkpoint=tmp_path / "fit")
    assert len([*tmp_path.iterdir()]) > 2
    pd.testing.assert_frame_equal(fit(checkpoint=tmp_path / "fit").summary(), fit().summary())
    assert not [*tmp_path.iterdir()]
