import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from experiments.resources import peak_megabytes
from experiments.speed import __main__ as study
from experiments.speed import harness, maml, mixed
from experiments.speed.harness import Contender, Timed, Trial, Workload


def claiming(answer, seconds, folder):
    return Trial(lambda: Timed(answer, seconds, seconds))


@pytest.mark.slow
def test_the_harness_scales_times_checks_answers_and_reports_absent_peers():
    contenders = [
        Contender("ours", partial(claiming, 1.0, 2.0)),
        Contender("partial", partial(claiming, 1.005, 3.0), share=0.25),
        Contender("wrong", partial(claiming, 0.9, 1.0), once=True),
        Contender("absent", partial(claiming, 1.0, 1.0), needs="no_such_peer"),
    ]
    table = harness.measure(Workload("made-up", "Made up", contenders), repeats=2)
    assert table["check"].tolist() == ["", "passed", "FAILED", "not run"]
    np.testing.assert_allclose(table["ratio"], [1, 6, 0.5, np.nan])
    assert "| absent |  |  |  |  |  |  | not run |" in study.markdown("Made up", table)


def test_a_workers_memory_is_not_that_of_its_parent():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
        assert 1 < worker.submit(peak_megabytes).result() < peak_megabytes() / 2


@pytest.mark.slow
def test_the_quick_study_agrees_with_its_peers(tmp_path):
    only = ["--only=table", "--only=mixed-8", "--without=lme4"]
    tables = study.main(["--quick", "--out", str(tmp_path), *only])
    assert tables["table"]["check"].tolist() == ["", "passed", "passed"]
    assert tables["mixed-8"]["check"].tolist() == ["", "", "passed", "passed", "not run"]
    assert "| mixedlm, tuned |" in (tmp_path / "speed.md").read_text()


def test_the_long_task_is_compared_with_an_even_table_of_its_size():
    even, ragged = mixed.simulate(50, 3), mixed.simulate(50, 3, rows=8, long_task=100)
    assert len(even) == len(ragged) and ragged["g"].value_counts().max() == 100


def test_the_timed_maml_takes_the_steps_of_second_order_maml_with_adam(tmp_path):
    def error(weights, rows):
        w1, b1, w2, b2, w3, b3 = weights
        hidden = jnp.maximum(jnp.maximum(maml._FIXED_X[rows, None] @ w1 + b1, 0) @ w2 + b2, 0)
        return jnp.mean(((hidden @ w3 + b3)[:, 0] - maml._FIXED_Y[rows]) ** 2)

    @jax.jit
    @jax.value_and_grad
    def adapted_error(weights):
        slopes = jax.grad(error)(weights, slice(5))
        return error([w - 0.01 * slope for w, slope in zip(weights, slopes)], slice(5, 15))

    weights = maml._start()
    first, second = [0.0] * 6, [0.0] * 6
    for step in range(1, maml.CHECKED_STEPS + 1):
        expected, gradients = jax.device_get(adapted_error(weights))
        for i, gradient in enumerate(gradients):
            first[i] = 0.9 * first[i] + 0.1 * gradient
            second[i] = 0.999 * second[i] + 0.001 * gradient**2
            size = np.sqrt(second[i] / (1 - 0.999**step)) + 1e-8
            weights[i] = weights[i] - 1e-3 * first[i] / (1 - 0.9**step) / size
    trial = maml.workloads(100)[0].contenders[0].prepare(tmp_path)
    assert trial.answer(None) == pytest.approx(expected, abs=1e-4)
