"""`Prior.learn`: batches in turn give about the prior of one fit of them all."""

from functools import partial, reduce
from pathlib import Path

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from samples import record

import metabayes_jax as mb
from experiments import batches

LINE = mb.Regression("y", ["x"], shared=["w"], noise="shared")
BOUNDS = ["mean_lower", "mean_upper", "sd_lower", "sd_upper"]
SLOW = [pytest.mark.slow]


def table(tasks, seed=0, simulate=batches.lines):
    return simulate(tasks, np.random.default_rng(seed))


def in_turn(model, frame, size, first=None, **options):
    start = frame["task"] < (first or size)
    later = (batch for _, batch in frame[~start].groupby(frame["task"] // size))
    return reduce(mb.Prior.learn, later, mb.fit(model, frame[start], **options))


@pytest.mark.parametrize(
    "name",
    [
        "normal, Conjugate",
        *(
            pytest.param(x, marks=[*SLOW, pytest.mark.ci])
            for x in ("counts, Laplace", "normal, Grid")
        ),
        pytest.param("curves with a mode", marks=[*SLOW, pytest.mark.ci]),
        *(pytest.param(x, marks=SLOW) for x in ("counts, Variational", "counts, Grid", "curves")),
    ],
)
def test_five_batches_predict_as_one_fit_does(name):
    simulate, model, options = batches.CASES[name]
    frame, test = table(200, 7, simulate), table(300, 8, simulate)
    priors = in_turn(model, frame, 40, **options), mb.fit(model, frame, **options)
    found, expected = (batches.log_density(prior, test) for prior in priors)
    assert found == pytest.approx(expected, abs=0.02)
    assert repr(priors[0]) == repr(priors[1])


@pytest.mark.parametrize("size", [1, 20])
def test_the_priors_own_intervals_are_those_of_one_fit(size):
    frame = table(60)
    found = in_turn(LINE, frame, size, first=20).summary()
    expected = mb.fit(LINE, frame).summary()
    error = (expected["mean_upper"] - expected["mean_lower"]).to_numpy()[:, None] / 3.3
    assert np.abs((found[BOUNDS] - expected[BOUNDS]) / error).max(axis=None) < 0.6


@pytest.mark.parametrize(
    "method", [mb.Conjugate(calibrate=False), mb.Grid(calibrate=False, points=31)]
)
def test_an_uncalibrated_prior_moves_its_params_too(method):
    frame = table(120)
    frame["y"] += 0.3 * frame["w"] * (frame["task"] >= 40)
    found = in_turn(LINE, frame, 40, method=method).summary()["mean"]
    np.testing.assert_allclose(
        found, mb.fit(LINE, frame, method=method).summary()["mean"], atol=0.06
    )


def test_the_effects_of_attributes_keep_what_earlier_tasks_said():
    def level(y=None):
        numpyro.sample("y", dist.Normal(numpyro.sample("level", dist.Normal(0.0, 3.0))), obs=y)

    random, task = np.random.default_rng(0), np.arange(480) // 4
    y = random.normal(random.normal(0, 0.5, 120)[task] + task % 3)
    frame = pd.DataFrame({"task": task, "site": np.array([*"abc"])[task % 3], "y": y})
    priors = (
        in_turn(level, frame, 10, 60, attributes=["site"]),
        mb.fit(level, frame, attributes=["site"]),
    )
    found, expected = (prior.predict(frame[:12:4])[["mean", "sd"]] for prior in priors)
    np.testing.assert_allclose(found, expected, atol=0.03)


def test_a_saved_prior_learns_as_the_one_in_memory_does(tmp_path):
    prior, new = mb.fit(LINE, table(20)), table(20, 1)
    before = prior.summary()
    prior.save(tmp_path / "first")
    mb.load(tmp_path / "first").learn(new).save(tmp_path / "second")
    pd.testing.assert_frame_equal(
        mb.load(tmp_path / "second").summary(), prior.learn(new).summary()
    )
    pd.testing.assert_frame_equal(prior.summary(), before)


def test_curves_count_the_rows_at_times_that_they_cannot_learn_from(curves):
    prior = mb.fit(mb.Curves("y"), curves(70), task="task", time="t", attributes=["kind"])
    with pytest.warns(mb.MetaBayesWarning, match=r"rows of 480 were left out"):
        later = prior.learn(curves(20, rows=24, seed=1))
    assert later.info["rows"] == pytest.approx(840 + 240, abs=5)
    with pytest.raises(mb.DataError, match="fit all the tasks together"):
        prior.learn(curves(20, seed=1).eval("t = t + 20"))


@pytest.mark.slow
def test_curves_learn_the_shares_of_their_kinds():
    simulate, method = partial(batches.curves, shapes=2), mb.GaussianProcess(components=2)
    frame, test = table(200, 0, simulate), table(300, 1, simulate)
    prior = mb.fit(mb.Curves("y"), frame[frame["task"] < 60], time="t", method=method)
    learned = prior.learn(frame[frame["task"] >= 60])
    assert batches.log_density(learned, test) > batches.log_density(prior, test) + 0.02


@pytest.mark.slow
@pytest.mark.ci
def test_one_row_hardly_moves_a_prior_whose_times_have_effects():
    random, (task, t) = np.random.default_rng(0), np.divmod(np.arange(24 * 21), 21)
    y = 10 + task % 3 + random.normal(size=24)[task] + 0.1 * t + random.normal(0, 0.3, 21)[t]
    day = pd.Timestamp("2024-01-01") + pd.to_timedelta(t, "D")
    columns = {"task": task, "day": day, "region": np.array([*"abc"])[task % 3]}
    frame = pd.DataFrame(columns | {"y": random.normal(y + np.sin(2 * np.pi * t / 7), 0.3)})
    prior = mb.fit(mb.Curves("y"), frame[task < 12], time="day", attributes=["region"])
    learned = prior.learn(frame[task == 12][:1]).learn(frame[task == 13][:1])
    found, expected = (batches.log_density(x, frame[task > 13]) for x in (learned, prior))
    assert found == pytest.approx(expected, abs=0.03)
    slopes = [x.summary().set_index("site").loc["day", BOUNDS[:2]] for x in (learned, prior)]
    np.testing.assert_allclose(*np.array(slopes, float), atol=0.01)


def test_params_of_unknown_error_still_move_and_unlike_tasks_get_a_warning():
    learner = mb.learner(LINE, table(30), method=mb.Conjugate())
    keys = jax.random.split(jax.random.key(0), 40)
    prior = learner.prior(jax.lax.scan(learner.step, learner.init(keys[0]), keys)[0])
    with pytest.warns(mb.MetaBayesWarning, match="unlike the earlier ones"):
        learned = prior.learn(table(30, 1).eval("y = y + 3 * w"))
    assert learned.summary().set_index("site")["mean"]["w"] > 1


@pytest.mark.parametrize("name", ["v1/dates_and_categories", "v2/calibrated_mixture"])
def test_an_older_file_keeps_its_uncertainty(name):
    prior = mb.load(Path(record.__file__).parent / f"{name}-prior.safetensors")
    both = (x.summary() for x in (prior.learn(pd.concat(record.split()[1:])), prior))
    after, before = (x["mean_upper"] - x["mean_lower"] for x in both)
    assert (after / before).between(0.7, 1.4).all()


def test_what_cannot_learn_is_refused():
    frame = table(8)
    with pytest.raises(mb.ModelError, match="MAML cannot learn from further tasks"):
        mb.fit(LINE, frame, method=mb.baselines.MAML(steps=1)).learn(frame)
    with pytest.raises(mb.ModelError, match="written in the model"):
        mb.fit(LINE, frame, steps=0).learn(frame)
    with pytest.raises(mb.DataError, match="'w'"):
        mb.fit(LINE, frame).learn(frame.drop(columns="w"))


def test_a_batch_that_the_model_fits_exactly_is_learned_from(lines):
    rows, more = lines(30)[["task", "y"]], pd.DataFrame({"task": 99, "y": [2.0, 2.0]})
    fit = partial(mb.fit, mb.Regression("y", noise="shared"), check=False)
    found, whole = fit(rows).learn(more).summary(), fit(pd.concat([rows, more])).summary()
    np.testing.assert_allclose(found["mean"], whole["mean"], atol=0.02)
