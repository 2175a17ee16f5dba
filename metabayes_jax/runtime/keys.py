"""Keys for compiled code: equal in two processes only if both would compile the same code."""

import dataclasses
import hashlib
import os
import sys
from enum import Enum
from functools import cache, singledispatch
from pathlib import Path
from types import FunctionType, NoneType

import jax
import jaxlib
import numpy as np
import numpyro
import scipy
from jax.tree_util import PyTreeDef

_PACKAGE = Path(__file__).parent.parent


class ForeignError(Exception):
    """The value may hold a user's code, which its name does not determine."""


def key_of(*parts: object) -> str:
    """Raises `ForeignError` unless the parts are made of plain values and the library's own."""
    settings = {k: str(v) for k, v in jax.config.values.items() if "_cache" not in k}
    return hashlib.sha256(repr((_environment(), settings, describe(parts))).encode()).hexdigest()


@singledispatch
def describe(value: object) -> object:
    """Plain values that print all that tracing can read of `value`."""
    kind = type(value)
    if kind in (NoneType, bool, int, float, str, bytes) or isinstance(value, np.generic | np.dtype):
        return value
    if kind in (tuple, list):
        return kind.__name__, *map(describe, value)  # type: ignore[call-overload]
    if isinstance(value, type | FunctionType):
        return _name(value)
    if isinstance(value, Enum):
        return _name(kind), value.name
    if isinstance(value, tuple):
        return _name(kind), *map(describe, value)
    if dataclasses.is_dataclass(value):
        return _name(kind), *(describe(getattr(value, f.name)) for f in dataclasses.fields(value))
    raise ForeignError(kind)


@describe.register
def _structure(tree: PyTreeDef) -> object:
    if (node := tree.node_data()) is None:
        return "leaf"
    kind, static = node
    name = kind.__name__ if kind in (NoneType, tuple, list, dict) else _name(kind)
    return name, describe(static), *map(_structure, tree.children())


@describe.register
def _array_type(array: jax.core.ShapedArray) -> object:
    return array.shape, str(array.dtype), array.weak_type, str(array.sharding)


def _name(defined: type | FunctionType) -> str:
    """A name determines only what the library defines at the top of a module."""
    if defined.__module__.split(".")[0] != _PACKAGE.name or "<" in defined.__qualname__:
        raise ForeignError(defined)
    return f"{defined.__module__}.{defined.__qualname__}"


def _source_digest() -> str:
    digest = hashlib.sha256()
    for path in sorted(_PACKAGE.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


_SOURCE = _source_digest()  # at import, since an upgrade may later replace the files


@cache
def _environment() -> object:
    from jax._src.lib import xla_client  # the processor's features have no public name

    processor = xla_client.get_topology_for_devices(jax.devices()).fingerprint()
    versions = [package.__version__ for package in (jax, jaxlib, np, numpyro, scipy)]
    return _SOURCE, sys.version, versions, processor, os.environ.get("XLA_FLAGS")
