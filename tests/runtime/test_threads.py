from unittest import mock

import jax
import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from metabayes_jax.runtime import blas, threads
from metabayes_jax.runtime.compilation import effort, jit
from metabayes_jax.runtime.devices import precision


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
