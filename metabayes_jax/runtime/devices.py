"""Spreading tasks over devices and processes.

Each process holds its own tasks and shards them over its own devices. Processes communicate only
to add up small results, or in a compiled loop over arrays that span them all.
"""

import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from ..errors import DataError, ModelError
from ..kernels.axes import Tree
from . import forks, workarounds
from .blas import one_blas_thread
from .compilation import is_traced

PATIENCE_SECONDS = 60.0
_JOINT: ContextVar[bool] = ContextVar("joint", default=False)
_barriers_passed = 0


class _PeerError(DataError):
    """Another process has raised an error of its own."""


@contextmanager
def jointly(joint: bool | None) -> Iterator[None]:
    """Mark work that all processes do together. Adapting and predicting stay local.

    With None it is refused unless they all arrive soon. An error in the input or the files of
    one is raised in all.
    """
    token = _JOINT.set(joint is not False and jax.process_count() > 1)
    try:
        if is_joint() and joint is None:
            _wait_for_all()
        try:
            yield
        except (DataError, ModelError, OSError) as error:
            if not isinstance(error, _PeerError):
                _report(failed=True)
            raise
        _report(failed=False)
    finally:
        _JOINT.reset(token)


def _wait_for_all() -> None:
    """Unlike JAX's collectives it gives up, and leaves no trace that would spoil a later wait."""
    from jax._src.distributed import global_state  # the coordinator has no public client

    global _barriers_passed
    if (client := global_state.client) is None:
        return
    keys = [f"metabayes/{_barriers_passed}/{index}" for index in range(jax.process_count())]
    client.key_value_set(own := keys[jax.process_index()], "here")
    try:
        for key in keys:
            client.blocking_key_value_get(key, int(1000 * PATIENCE_SECONDS))
    except jax.errors.JaxRuntimeError as error:
        client.key_value_delete(own)
        raise ModelError(
            f"Process {keys.index(key)} of {len(keys)} did not call fit within "
            f"{PATIENCE_SECONDS:.0f} s of this one. Pass joint=False to fit in this process "
            "alone, or joint=True in every process to wait for the slowest."
        ) from error
    _barriers_passed += 1


def _report(*, failed: bool) -> None:
    """Every exchange starts with this, so that none waits for a process that has failed."""
    if is_joint():
        failures = np.flatnonzero(multihost_utils.process_allgather(np.array(failed)))
        if len(failures) and not failed:
            raise _PeerError(f"The fit failed in process {failures[0]}. Its error gives the cause.")


def is_joint() -> bool:
    return _JOINT.get()


def gather(tree: PyTree) -> PyTree:
    """Each process's host arrays, stacked on a new first axis."""
    if not is_joint():
        return jax.tree.map(lambda leaf: np.asarray(leaf)[None], tree)
    _report(failed=False)
    with jax.enable_x64(True):
        return multihost_utils.process_allgather(jax.tree.map(np.asarray, tree))


def gather_plain(value: PyTree) -> list[PyTree]:
    """Each process's value, made of what JSON can hold and of any length."""
    if not is_joint():
        return [value]
    text = json.dumps(value).encode()
    padded = text.ljust(gather(np.array(len(text))).max())
    return [json.loads(row.tobytes()) for row in gather(np.frombuffer(padded, np.uint8))]


def all_distinct(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct values of all processes in order, and how often each occurs."""
    distinct, counts = np.unique(values, return_counts=True)
    if not is_joint():
        return distinct, counts
    spare = max(gather(np.array(len(distinct))).max(), 1) - len(distinct)
    distinct, counts = gather((np.pad(distinct, (0, spare)), np.pad(counts, (0, spare))))
    distinct, which = np.unique(distinct[counts > 0], return_inverse=True)
    return distinct, np.bincount(which, counts[counts > 0]).astype(int)


def total(tree: PyTree) -> PyTree:
    """The sum over processes of host arrays."""
    if not is_joint():
        return tree
    return jax.tree.map(lambda leaf: leaf.sum(axis=0).astype(leaf.dtype), gather(tree))


def agreed(tree: Tree) -> Tree:
    """The first process's values of the numbers in `tree`, whose shapes all processes share.

    Hosts may round differently. Whatever decides how often they communicate must pass through
    this, or come straight from `total`.
    """
    if not is_joint():
        return tree
    leaves, structure = jax.tree.flatten(tree)
    own = {i: np.asarray(leaf) for i, leaf in enumerate(leaves) if _is_local_number(leaf)}
    content = b"".join(array.tobytes() for array in own.values())
    first = io.BytesIO(gather(np.frombuffer(content, np.uint8))[0].tobytes() if content else b"")
    for i, array in own.items():
        found = np.frombuffer(first.read(array.nbytes), array.dtype).reshape(array.shape).copy()
        leaves[i] = type(leaves[i])(found) if np.isscalar(leaves[i]) else found
    return jax.tree.unflatten(structure, leaves)


def _is_local_number(leaf: object) -> bool:
    if isinstance(leaf, jax.Array):
        return leaf.is_fully_addressable and not jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return isinstance(leaf, np.ndarray | np.number | np.bool_ | int | float)


def mean_and_sd(values: np.ndarray, weights: np.ndarray | None = None) -> tuple[float, float]:
    """The mean and SD of the values that are present, over all processes."""
    if values.dtype.kind == "f" and (missing := np.isnan(values)).any():
        values, weights = values[~missing], None if weights is None else weights[~missing]

    def summed(terms: np.ndarray) -> float:
        return (terms if weights is None else weights * terms).sum(dtype=float)

    n, first = total(np.array([len(values) if weights is None else weights.sum(), summed(values)]))
    mean = first / (n or 1)
    sd = np.sqrt(total(np.array(summed((values - mean) ** 2))) / (n or 1))
    return float(mean), float(sd if sd > 1e-14 * abs(mean) else 0.0)


def span(n: int) -> tuple[int, int]:
    """Where this process's `n` tasks start among all tasks, and how many there are in all."""
    counts = gather(np.array(n))
    return int(counts[: jax.process_index() if is_joint() else 0].sum()), int(counts.sum())


def task_sharding(axis: int = 0, everywhere: bool = False) -> NamedSharding:
    """Split `axis` over this process's devices, or over all."""
    devices = jax.devices() if everywhere and is_joint() else jax.local_devices()
    return NamedSharding(Mesh(devices, ("task",)), PartitionSpec(*[None] * axis, "task"))


def shard(tree: PyTree, axis: int = 0) -> PyTree:
    """Host arrays split over this process's devices along their task axis, if it divides.

    Otherwise they stay on the host, as a compiled call moves them faster than `device_put` does.
    """
    n = jax.local_device_count()
    if n == 1 or any(leaf.shape[axis] % n for leaf in jax.tree.leaves(tree)):
        return tree
    return jax.tree.map(lambda leaf: jax.device_put(leaf, task_sharding(axis % leaf.ndim)), tree)


def shard_everywhere(array: np.ndarray) -> jax.Array:
    """One array of all processes' tasks, each process's part padded with zeros to fit."""
    n = jax.local_device_count()
    length = -(-int(gather(np.array(len(array))).max()) // n) * n
    if length > len(array):
        array = np.pad(array, [(0, length - len(array))] + [(0, 0)] * (array.ndim - 1))
    if not is_joint():
        return jax.device_put(shard(array))
    return jax.make_array_from_process_local_data(task_sharding(everywhere=True), array)


def require_untraced(values: object) -> None:
    """Tables live on the host, so no JAX transformation can pass through them."""
    leaves = values[:1] if isinstance(values, list | tuple) else [values]
    if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
        raise ModelError(
            "fit, adapt and predict work on tables and compile themselves, so they cannot run "
            "under jax.jit, vmap, grad or scan. Call them outside. Inside, use the pure adapt and "
            "predict of prior.functions(), or mb.kernels."
        )


@contextmanager
def precision(name: str) -> Iterator[None]:
    """Compute in `float32` or `float64` without changing JAX's global settings.

    A TPU has no float64. Accelerators would round float32 products to fewer bits by default.
    """
    forks.require_own_threads()
    workarounds.install()
    if is_traced():
        require_untraced(jax.device_put(0))
    double = name == "float64" and jax.default_backend() != "tpu"
    with jax.enable_x64(double), jax.default_matmul_precision("highest"), one_blas_thread():
        yield


def epsilon() -> float:
    """The machine epsilon of the precision in force."""
    return float(jnp.finfo(jnp.result_type(float)).eps)
