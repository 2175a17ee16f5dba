"""The library works, or says why not, whatever the program around it has done with JAX."""

import gc
import os
import subprocess
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import metabayes_jax as mb
from metabayes_jax.runtime import compilation
from metabayes_jax.runtime.devices import precision

# With two threads, JAX 0.10 by itself hangs in the loop within a few calls.
SCRIPT = """
import multiprocessing, os, sys, jax, numpy as np
jax.numpy.ones(1).block_until_ready()
before = dict(os.environ)
import metabayes_jax as mb
from metabayes_jax.runtime.devices import precision

with precision("float64"):
    factors = jax.jit(lambda *matrices: [jax.numpy.linalg.cholesky(m).sum() for m in matrices])
    matrices = [jax.device_put(np.tile(np.eye(24) * k**2, (512, 1, 1))) for k in (1, 2, 3)]
    for _ in range(100):
        assert jax.device_get(factors(*matrices)) == [512 * 24 * k for k in (1, 2, 3)]
assert dict(os.environ) == before

def work():
    with precision("float64"):
        factors(*matrices)[0].block_until_ready()

if hasattr(os, "fork"):
    child = multiprocessing.get_context("fork").Process(target=work, daemon=True)
    child.start(), child.join(60)
    assert child.exitcode == 1
"""


def test_nothing_hangs_where_jax_was_started_first_or_the_process_is_forked():
    environment = os.environ | {"PJRT_NPROC": "2"}
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], env=environment, timeout=120, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "get_context('spawn')" in done.stderr or not hasattr(os, "fork")


def test_large_batches_of_factorisations_agree_with_numpy():
    root = np.random.default_rng(0).normal(size=(3, 37, 20, 20))
    square = root @ root.mT + np.eye(20)

    def results(linalg, x):
        q, r = linalg.qr(x)
        values = linalg.eigvalsh(x), linalg.svd(x, compute_uv=False)
        return linalg.cholesky(x), linalg.solve(x, root), q @ r, *values

    with precision("float64"):
        found = jax.device_get(jax.jit(lambda x: results(jnp.linalg, x))(square))
    for ours, theirs in zip(found, results(np.linalg, square)):
        np.testing.assert_allclose(ours, theirs, atol=1e-9)


KNOTS = np.array([-1.0, 1.0])


def with_global(x, y=None):
    bumps(x, y, KNOTS)


def bumps(x, y, knots):
    heights = numpyro.sample("heights", dist.Normal(0.0, 2.0).expand([2]).to_event(1))
    numpyro.sample("y", dist.Normal(jnp.exp(-((x[:, None] - knots) ** 2)) @ heights, 0.5), obs=y)


def test_a_global_array_serves_methods_of_both_precisions(lines):
    table = lines()
    basis = np.exp(-((table.x.to_numpy()[:6, None] - KNOTS) ** 2))
    exact = basis @ np.linalg.solve(basis.T @ basis + np.eye(2) / 16, basis.T @ table.y[:6])
    for method in (mb.Conjugate(), mb.Conjugate(precision="float32")):
        found = mb.fit(with_global, table, method=method, steps=0).adapt(table[:6])
        mean = found.predict(table[:6], level=None)["mean"]
        np.testing.assert_allclose(mean, exact, atol=1e-4)


@pytest.mark.slow
def test_a_global_array_serves_laplace_and_then_maml(lines):
    def local(x, y=None):
        bumps(x, y, jnp.array([-1.0, 1.0]))

    methods = {"Laplace": mb.Laplace(), "MAML": mb.baselines.MAML(rate=0.05, shots=3, steps=50)}
    first, second = (
        mb.evaluate(model, lines(40), test=lines(40, seed=1), shots=3, methods=methods)
        for model in (with_global, local)
    )
    np.testing.assert_allclose(first.log_loss, second.log_loss, rtol=1e-4)


def test_an_option_that_xla_has_dropped_is_left_out():
    options = compilation._OPTIONS["medium"]
    with mock.patch.dict(compilation._OPTIONS, medium=options | {"xla_cpu_dropped": True}):
        compilation._accepted.cache_clear()
        assert compilation.jit()(jnp.square)(3.0) == 9
        kept = compilation._accepted("medium")
    compilation._accepted.cache_clear()
    assert kept == compilation._accepted("medium") and "xla_disable_hlo_passes" in kept


def test_the_garbage_collector_stays_on_while_a_function_is_traced():
    assert compilation.jit()(lambda x: x * gc.isenabled())(3.0) == 3
