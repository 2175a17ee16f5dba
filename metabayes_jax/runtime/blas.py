"""One thread for BLAS. Its matrices here are small, and its idle threads spin on XLA's cores."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

import scipy.linalg  # noqa: F401  (JAX's LAPACK, which must be loaded to be limited)
from threadpoolctl import ThreadpoolController

_controller = cache(ThreadpoolController)
_LOCK, _LIMIT = threading.Lock(), ExitStack()
_inside = 0


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """The setting is the process's, so the last thread to leave restores it."""
    global _inside
    with _LOCK:
        if (_inside := _inside + 1) == 1:
            _LIMIT.enter_context(_controller().limit(limits=1, user_api="blas"))
    try:
        yield
    finally:
        with _LOCK:
            if not (_inside := _inside - 1):
                _LIMIT.close()
