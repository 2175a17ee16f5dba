"""Telling a user's functions apart by their traced code, so that equal ones compile once.

The function object is no guide: a changed global or closure must not reuse old code.
"""

import hashlib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, Literal

from .dependence import all_equations, inner_jaxprs

ADDRESS = re.compile(r" at 0x[0-9a-f]+")


class Fingerprint(NamedTuple):
    """`digest` is the same in every process. `callbacks` are opaque, so compare by identity."""

    digest: bytes
    callbacks: tuple[object, ...]


def fingerprint(jaxprs: Sequence[ClosedJaxpr], context: object) -> Fingerprint:
    """Of the code, of every constant in it, and of how `context` prints."""
    digest = hashlib.sha256(ADDRESS.sub("", f"{jaxprs}{context}").encode())
    for constant in (constant for jaxpr in jaxprs for constant in _constants(jaxpr)):
        is_key = jnp.issubdtype(jax.typeof(constant).dtype, jax.dtypes.prng_key)
        digest.update(np.asarray(jax.random.key_data(constant) if is_key else constant).tobytes())
    params = [equation.params for jaxpr in jaxprs for equation in all_equations(jaxpr)]
    return Fingerprint(digest.digest(), tuple(p["callback"] for p in params if "callback" in p))


def _constants(jaxpr: ClosedJaxpr) -> Iterator[Any]:
    """A jitted function inside keeps its own constants, which the printed code leaves out."""
    yield from getattr(jaxpr, "consts", ())
    for equation in jaxpr.eqns:
        yield from (var.val for var in equation.invars if isinstance(var, Literal))
        for inner in inner_jaxprs(equation):
            yield from _constants(inner)


@dataclass(frozen=True)
class Sampler:
    """A function of a random key that compares by its code. Pass it as a static argument."""

    function: Callable[[Array], Any] = field(compare=False)
    shapes: Any = field(compare=False)
    identity: Fingerprint

    @classmethod
    def of(cls, function: Callable[[Array], Any]) -> "Sampler":
        # JAX remembers a function's trace, so it is given a new one.
        trace = jax.make_jaxpr(lambda key: function(key), return_shape=True)
        jaxpr, shapes = trace(jax.eval_shape(lambda: jax.random.key(0)))
        return cls(function, shapes, fingerprint([jaxpr], jax.tree.structure(shapes)))

    def __call__(self, key: Array) -> Any:
        return self.function(key)
