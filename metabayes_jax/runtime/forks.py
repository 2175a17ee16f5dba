"""Refusing work in a forked process, where JAX would wait for threads that were not copied.

Nothing here imports JAX, so that the package can watch for forks as soon as it is imported.
"""

import os
import sys

from ..errors import ModelError

_inherited = False


def _after_fork() -> None:
    global _inherited
    # Read without JAX's lock, which a thread of the parent may have held.
    _inherited = bool(getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", None))


def watch() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_after_fork)


def require_own_threads() -> None:
    if _inherited:
        raise ModelError(
            "This process was forked after JAX had started, and JAX would hang in it. Start "
            "workers with multiprocessing.get_context('spawn'), or fork them before the first "
            "fit or load (in Gunicorn, without --preload)."
        )
