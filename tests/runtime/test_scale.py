"""Several devices, several processes and a resumed fit all give the one-device answer."""

import os
import platform
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack
from functools import cache, partial
from unittest import mock

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
import scale_worker as worker

import metabayes_jax as mb
from metabayes_jax.fitting import outer_loop
from metabayes_jax.predictive.mixture import Mixture
from metabayes_jax.predictive.reduction import binned
from metabayes_jax.runtime.compilation import Jitted

# Sums are taken in another order. Adam magnifies that rounding, and MAML works in float32.
TOLERANCE = {"Grid": 1e-9, "Conjugate": 1e-6, "Variational": 1e-3, "MAML": 1e-4, "Curves": 0.01}
TOLERANCE["Laplace"] = 1e-5
JITTED = type(jax.jit(abs))


@cache
def unbroken(name):
    """A fit on one device, and the first call of each compiled function that it made."""
    calls = {}

    def recording(function):
        def call(*args, **kwargs):
            if not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((args, kwargs))):
                calls.setdefault(getattr(function, "_unsized", function), (args, kwargs))
            return function(*args, **kwargs)

        return call

    assert all(getattr(mb, name) for name in mb.__all__)  # loads the modules that are patched
    modules = [module for key, module in sys.modules.items() if key.startswith("metabayes_jax")]
    with ExitStack() as stack:
        for module in modules:
            for attribute, value in list(vars(module).items()):
                if isinstance(value, JITTED | Jitted):
                    stack.enter_context(mock.patch.object(module, attribute, recording(value)))
        prior = worker.fit(name, worker.table())
        worker.predictions(prior)
        if name in ("Conjugate", "Curves"):
            worker.streamed(prior)
    return prior, calls


def run_workers(folder, *roles):
    # A proxy would come between the processes and their coordinator on loopback.
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    with ExitStack() as stack:
        started = []
        for role in roles:
            command = [sys.executable, worker.__file__, folder, *role.split()]
            own = environment | {"JAX_PLATFORMS": "cpu"}
            if role.startswith("process 1") and platform.machine() == "x86_64":
                own["XLA_FLAGS"] += " --xla_cpu_max_isa=AVX"  # so that the two round differently
                own["OPENBLAS_CORETYPE"] = "Nehalem"
            process = subprocess.Popen(command, env=own)
            started.append(stack.enter_context(process))
            stack.callback(process.kill)
        return [process.wait(timeout=900) for process in started]


@pytest.fixture(scope="module")
def four_devices(tmp_path_factory):
    folder = tmp_path_factory.mktemp("devices")
    assert run_workers(folder, "devices") == [0]
    return dict(np.load(folder / "0.npz"))


def assert_one_device_answer(name, results):
    prior, close = unbroken(name)[0], {"rtol": TOLERANCE[name], "atol": TOLERANCE[name]}
    answer = worker.predictions if name == "Curves" else worker.answer
    np.testing.assert_allclose(results[name], answer(prior), **close)
    if name == "Conjugate":
        np.testing.assert_allclose(results["predictions"], worker.predictions(prior), **close)
        np.testing.assert_allclose(results["streamed"], worker.streamed(prior), atol=1e-4)


@pytest.mark.parametrize("name", [*worker.SPREAD, "Curves"])
@pytest.mark.slow
def test_four_devices_give_the_one_device_answer(name, four_devices):
    assert four_devices["devices"] == 4
    assert_one_device_answer(name, four_devices)


def two_processes(folder, names):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    assert run_workers(folder, *(f"process {i} {port} {names}" for i in range(2))) == [0, 0]
    return [np.load(folder / f"{i}.npz") for i in range(2)]


@pytest.mark.parametrize(
    "names",
    [pytest.param("Grid,Conjugate,MAML", marks=pytest.mark.ci), "Variational,Laplace,Curves"],
)
@pytest.mark.slow
def test_two_processes_give_the_one_device_answer(names, tmp_path):
    first, second = two_processes(tmp_path, names)
    assert first["devices"] == 2
    for name in names.split(","):
        assert_one_device_answer(name, first)
        np.testing.assert_allclose(second[name], first[name], rtol=1e-9 * (name == "Curves"))


@pytest.mark.slow
def test_one_process_of_two_works_alone_or_is_refused_and_its_error_reaches_both(tmp_path):
    first, second = two_processes(tmp_path, "alone")
    assert "joint=False" in str(first["refusal"])
    assert first["tasks alone"] == first["tasks scored"] == worker.FIRST_PROCESS
    assert "failed in process 1" in str(first["error"]) and "infinite" in str(second["error"])
    assert first["tasks"] == second["tasks"] == worker.TASKS
    assert [*first["steps"]] == [*second["steps"]] == worker.time_steps([0, 1])
    assert (first["steps"] != worker.time_steps([0])).all()


@pytest.mark.parametrize("name", worker.CASES)
def test_an_interrupted_fit_resumes_to_the_same_answer(name, tmp_path):
    frame, checkpoint = worker.table(), tmp_path / "checkpoint"
    worker.interrupt(name, frame, checkpoint)
    with pytest.raises(mb.DataError, match="not a checkpoint of this fit"):
        worker.fit(name, frame, checkpoint=checkpoint, seed=1)
    resumed = worker.fit(name, frame, checkpoint=checkpoint)
    np.testing.assert_array_equal(worker.answer(resumed), worker.answer(unbroken(name)[0]))
    assert not checkpoint.exists()


def test_a_killed_fit_resumes_where_it_stopped(tmp_path):
    assert run_workers(tmp_path, "killed") == [-signal.SIGKILL]
    with mock.patch.object(outer_loop, "_steps", wraps=outer_loop._steps) as blocks:
        resumed = worker.fit("MAML", worker.table(), checkpoint=tmp_path / "checkpoint")
    assert blocks.call_count == 1  # of the three that 250 steps take
    np.testing.assert_array_equal(worker.answer(resumed), worker.answer(unbroken("MAML")[0]))


@pytest.mark.parametrize("path", ["absent/checkpoint", "."])
def test_a_path_that_cannot_hold_a_checkpoint_is_refused(path, tmp_path):
    with pytest.raises(mb.DataError, match="must be a file in a folder that exists"):
        worker.fit("Grid", worker.table(), checkpoint=tmp_path / path)


def test_a_file_that_is_no_checkpoint_is_refused_and_kept(tmp_path):
    path = tmp_path / "notes.txt"
    path.write_text("not to be lost")
    with pytest.raises(mb.DataError, match="not a checkpoint"):
        worker.fit("Grid", worker.table(), checkpoint=path)
    assert path.read_text() == "not to be lost"


def assert_lowers(function, args, kwargs):
    """For CUDA in float64, and for TPU with no float64 anywhere."""
    args, kwargs = jax.device_get((args, kwargs))
    for target, double in (("cuda", True), ("tpu", False)):
        with jax.enable_x64(double), jax.default_matmul_precision("highest"):
            exported = jax.export.export(function, platforms=[target])(*args, **kwargs)
        text = exported.mlir_module()
        assert exported.platforms == (target,) and "@lapack_" not in text
        assert double or "f64>" not in text


def test_the_kernels_lower_for_cuda_and_tpu():
    weights, table, x = np.zeros(5), np.zeros((7, 5)), np.zeros((7, 4, 5))
    examples = {
        "gaussian_prior": (table, np.zeros((7, 5, 5))),
        "grid_em_step": (weights, table),
        "grid_gradient": (weights, table, table),
        "grid_mirror_step": (weights, weights),
        "grid_optimum": (table,),
        "grid_posterior": (weights, table),
        "grid_table": (jax.tree_util.Partial(jax.numpy.multiply), weights, table),
        "linear_posterior": (x, x[..., 0], weights, np.eye(5), 1.0),
    }
    for name in mb.kernels.__all__:
        assert_lowers(jax.jit(getattr(mb.kernels, name)), examples[name], {})


@pytest.mark.parametrize("family", [dist.Poisson, partial(dist.Gamma, 2.0)])
def test_the_quantiles_of_reduced_mixtures_lower_for_cuda_and_tpu(family):
    def quantiles(values):
        mixture = Mixture(jax.nn.log_softmax(values[:, 0]), jax.vmap(family)(values), (3,))
        return binned(mixture, values[0]).quantiles(values[0], jax.random.key(0))

    assert_lowers(jax.jit(quantiles), (np.ones((256, 3)),), {})


@pytest.mark.parametrize("name", [*worker.CASES, pytest.param("Curves", marks=pytest.mark.slow)])
def test_the_compiled_steps_lower_for_cuda_and_tpu(name):
    calls = unbroken(name)[1]
    assert len(calls) >= 3
    for function, (args, kwargs) in calls.items():
        assert_lowers(function, args, kwargs)
