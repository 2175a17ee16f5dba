import os
import subprocess
import sys
from unittest import mock

import jax
import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from metabayes_jax.runtime import blas, threads
from metabayes_jax.runtime.compilation import effort, jit
from metabayes_jax.runtime.devices import precision

# On two cores, JAX 0.10 hangs here within a few calls if it has a thread for each core.
SCRIPT = """
import os, jax, numpy as np
from metabayes_jax.runtime.devices import precision

with precision("float64"):
    factors = jax.jit(lambda *matrices: [jax.numpy.linalg.cholesky(m).sum() for m in matrices])
    matrices = [jax.device_put(np.tile(np.eye(24) * k**2, (512, 1, 1))) for k in (1, 2, 3)]
    for _ in range(100):
        assert jax.device_get(factors(*matrices)) == [512 * 24 * k for k in (1, 2, 3)]
assert "PJRT_NPROC" not in os.environ
"""


def test_concurrent_factorisations_do_not_deadlock():
    """In a process of its own, as the tests run JAX with one thread."""
    environment = {k: v for k, v in os.environ.items() if k != "PJRT_NPROC"}
    subprocess.run([sys.executable, "-c", SCRIPT], env=environment, timeout=120, check=True)


@jit()
def root(x):
    return jax.numpy.linalg.cholesky(x * np.eye(2))[0, 0]


@pytest.mark.parametrize("cores", [1, 4])
@pytest.mark.parametrize("name", ["float32", "float64"])
def test_threads_keep_the_order_and_the_precision(cores, name):
    values = np.arange(1.0, 40.0)
    with mock.patch.object(threads, "cores", lambda: cores), precision(name), effort(small=True):
        found = np.array([*threads.in_parallel(root, values)])
    assert found.dtype == name
    np.testing.assert_allclose(found, values**0.5, rtol=4 * np.finfo(name).eps)


def test_the_users_blas_threads_are_restored():
    def counts():
        return {found["num_threads"] for found in threadpool_info() if found["user_api"] == "blas"}

    with threadpool_limits(2, "blas"):
        blas._controller.cache_clear()
        first, second = blas.one_blas_thread(), blas.one_blas_thread()
        first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
        assert counts() == {1}
        second.__exit__(None, None, None)
        assert counts() == {2}


def test_an_error_in_a_thread_reaches_the_caller():
    with mock.patch.object(threads, "cores", lambda: 4), pytest.raises(ZeroDivisionError):
        list(threads.in_parallel(divmod, range(20), range(-9, 11)))
