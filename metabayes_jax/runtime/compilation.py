"""Compiling with an effort that suits the job. A small one waits for XLA, and not for its code."""

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache, lru_cache, partial, update_wrapper, wraps
from pathlib import Path

import jax
from jax.extend.backend import register_backend_cache
from jax.extend.core import find_top_trace
from jax.stages import Compiled
from jaxtyping import PyTree

from .executables import Options, executable

SMALL_ROWS = 256  # on more, unoptimised code loses what its compilation saves
SMALL_CALLS = 500  # and likewise in more calls
_MOST_MAPPED = 0.75  # of the limit, which leaves room for the code of one more fit
_DEBUGGING = "jax_disable_jit", "jax_debug_nans", "jax_debug_infs"  # these need `jax.jit` itself
_MOST_HELD = 2048  # compiled functions
_SIZE: ContextVar[str] = ContextVar("size", default="medium")
_TRACING = threading.RLock()  # all threads share NumPyro's stack of handlers

# For a CPU. On arrays that fit in the cache, splitting an operation between threads gains nothing,
# and YNNPACK's reductions are slower than XLA's own. The older code generator takes half as long,
# but does not vectorise a loop that updates an array in place.
_NO_YNNPACK: Options = {"xla_cpu_experimental_ynn_fusion_type": ""}
_ALWAYS = _NO_YNNPACK | {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
_OLDER: Options = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
_OPTIMISED = _ALWAYS | {"xla_cpu_prefer_vector_width": 512}
_UNOPTIMISED = {"xla_backend_optimization_level": 0, "xla_cpu_parallel_codegen_split_count": 1}
_OPTIONS = {
    "small": _ALWAYS | _OLDER | _UNOPTIMISED,
    "medium": _OPTIMISED | _OLDER,
    "large": _OPTIMISED,
    "whole": _NO_YNNPACK,  # for one call on a whole table, which XLA splits between threads
}


@cache
def _accepted(size: str) -> Options:
    """Less any option that this release of XLA has dropped, and so refuses."""

    def accepts(options: Options) -> bool:
        try:
            jax.jit(lambda: 0, compiler_options=options).lower().compile()
        except jax.errors.JaxRuntimeError:
            return False
        return True

    wanted = _OPTIONS[size]
    return wanted if accepts(wanted) else {k: v for k, v in wanted.items() if accepts({k: v})}


@contextmanager
def effort(*, small: bool, large: bool = False) -> Iterator[None]:
    """Inside, functions are compiled for a job of this size: a small one's without optimising."""
    token = _SIZE.set("small" if small else "large" if large else "medium")
    try:
        yield
    finally:
        _SIZE.reset(token)


def release_old_code() -> None:
    """Linux limits a process's memory mappings, and XLA aborts if compiled code needs more."""
    with suppress(OSError):
        limit = int(Path("/proc/sys/vm/max_map_count").read_text())
        if Path("/proc/self/maps").read_bytes().count(b"\n") > _MOST_MAPPED * limit:
            jax.clear_caches()


class Jitted:
    """`jax.jit` at its own `size` or the `effort` in force. On one CPU device its code is kept."""

    def __init__(
        self, function: Callable[..., PyTree], static: tuple[int, ...], size: str | None
    ) -> None:
        @wraps(function)
        def locked(*arguments: PyTree) -> PyTree:
            with _TRACING:
                return function(*arguments)

        # Were unused arguments dropped, functions that read different ones could have one text.
        under = partial(jax.jit, locked, static_argnums=static, keep_unused=True)
        self._function, self._static, self._size, self._unsized = function, static, size, under()
        self._sized = cache(lambda size: under(compiler_options=_accepted(size)))
        update_wrapper(self, function)

    def __call__(self, *arguments: PyTree) -> PyTree:
        if is_traced() or jax.default_backend() != "cpu":
            return self._unsized(*arguments)
        size, settings = self._size or _SIZE.get(), jax.config.values
        if jax.device_count() > 1 or any(settings[name] for name in _DEBUGGING):
            return self._sized(size)(*arguments)
        static = tuple(arguments[i] for i in self._static)
        traced = tuple(x for i, x in enumerate(arguments) if i not in self._static)
        leaves, inputs = jax.tree.flatten((traced, {}))
        signature = self._function, static, inputs, tuple(map(jax.typeof, leaves)), size
        code = _code(signature, tuple(settings.values()))
        with code.lock:
            if code.compiled is None:
                lower = partial(self._unsized.lower, *arguments)
                code.compiled = executable(lower, signature, inputs, partial(_accepted, size))
        return code.compiled(*traced)


@dataclass
class _Code:
    """The lock lets threads that need the same code wait for one compilation."""

    compiled: Compiled | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)


@lru_cache(maxsize=_MOST_HELD)
def _code(signature: Hashable, settings: Hashable) -> _Code:
    return _Code()


register_backend_cache(_code, "metabayes")  # so that `jax.clear_caches` frees it


def jit(*static: int, size: str | None = None) -> Callable[[Callable[..., PyTree]], Jitted]:
    """A decorator, given the positions of the static arguments."""
    return partial(Jitted, static=static, size=size)


def is_traced() -> bool:
    """Whether this runs under a JAX transformation."""
    return find_top_trace(()) is not _eager()


@cache
def _eager() -> object:
    with jax.core.eval_context():
        return find_top_trace(())
