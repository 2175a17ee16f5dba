"""Compiling a function once on a machine.

The library's own code is found by its arguments' structure and shapes, with no tracing. Code that
runs a user's function is traced, and then found by its text.
"""

import pickle
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import jax
import numpy as np
from jax.experimental.serialize_executable import deserialize_and_load, serialize
from jax.stages import Compiled, Lowered
from jax.tree_util import PyTreeDef

from . import cache as disk
from .keys import ForeignError, key_of

Options = dict[str, Any]


def executable(
    lower: Callable[[], Lowered],
    signature: object,
    inputs: PyTreeDef,
    options: Callable[[], Options],
) -> Compiled:
    """`signature` has all that `lower` and `options` depend on, and `inputs` is the structure of
    the arguments that are traced.
    """
    if disk.folder() is None:
        return lower().compile(options())
    try:
        key, lowered = key_of(signature), None
    except ForeignError:
        lowered = lower()
        key = key_of(lowered.as_text(), [*options().items()])
    if found := _loaded(key, inputs, lowered):
        return found
    compiled = (lowered or lower()).compile(_afresh(options()))
    with suppress(Exception):  # code that calls back to Python cannot be kept, for one
        code, _, outputs = serialize(compiled)
        disk.write(key, pickle.dumps((code, None if lowered else outputs)))
    return compiled


def _afresh(options: Options) -> Options:
    """With the name of a pass that does not exist, so that JAX's own cache cannot answer.

    Code that XLA has read from a file is saved again without its machine code, and with no error.
    """
    name = "xla_disable_hlo_passes"
    return options | {name: f"{options.get(name, '')},{uuid.uuid4()}"}


def _loaded(key: str, inputs: PyTreeDef, lowered: Lowered | None) -> Compiled | None:
    if (content := disk.read(key)) is None:
        return None
    _link_lapack()
    with suppress(jax.errors.JaxRuntimeError):
        code, outputs = pickle.loads(content)
        return deserialize_and_load(code, inputs, lowered.out_tree if lowered else outputs)
    return None


@cache
def _link_lapack() -> None:
    """JAX finds LAPACK's routines when it first lowers one. Until then, a call to one crashes."""
    jax.jit(jax.lax.linalg.lu).lower(np.eye(1, dtype=np.float32))
