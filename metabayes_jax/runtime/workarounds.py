"""Two faults of JAX, mended through its private hooks when the library first computes."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import cast

import jax
import numpy as np
from jax.dtypes import canonicalize_dtype
from jax.extend.core import Primitive
from jax.interpreters.mlir import LoweringRuleContext, lower_fun

_SERIAL_FLOPS = 200_000  # a LAPACK call that costs less stays in its own thread
# Upper bounds on each routine's flops, as multiples of a matrix's size times its order.
_FLOPS = dict.fromkeys(("cholesky", "triangular_solve", "lu"), 1)
_FLOPS |= dict.fromkeys(("geqrf", "geqp3", "householder_product", "ormqr"), 4)
_FLOPS |= dict.fromkeys(("eigh", "eig", "svd", "schur", "hessenberg", "tridiagonal"), 32)


@cache
def install() -> None:
    with suppress(ImportError, AttributeError):  # a later release may have no such hook
        _convert_arrays_anew()
    if jax.__version_info__ < (0, 11):
        _serialise_lapack()


def _convert_arrays_anew() -> None:
    """JAX remembers the precision in which it first converted a NumPy array, such as a global."""
    from jax._src.dtypes import canonicalize_value, register_canonicalize_value_handler
    from jax._src.literals import TypedNdArray

    with jax.enable_x64(True):
        double = canonicalize_value(array := np.zeros(1))
    with jax.enable_x64(False):
        if canonicalize_value(array).dtype == double.dtype:
            register_canonicalize_value_handler(
                np.ndarray, lambda x: TypedNdArray(np.asarray(x, canonicalize_dtype(x.dtype)))
            )


def _serialise_lapack() -> None:
    """For JAX 0.10, which is the last release for Python 3.11."""
    from jax._src.interpreters import mlir
    from jax._src.lax import linalg

    for primitive in (getattr(linalg, f"{name}_p") for name in _FLOPS):
        rule = mlir._platform_specific_lowerings["cpu"][primitive].rule
        mlir.register_lowering(primitive, partial(_lowered, primitive, rule), platform="cpu")


def _lowered(
    primitive: Primitive,
    rule: Callable[..., Sequence],
    context: LoweringRuleContext,
    *operands: object,
    **params: object,
) -> Sequence:
    """A large batch waits for other threads of the pool that it runs in, so as many concurrent
    calls as threads are a deadlock. A loop over small batches waits for none.
    """
    avals = cast(Sequence[jax.core.ShapedArray], context.avals_in)
    shapes = [aval.shape for aval in avals]
    if not all(isinstance(length, int) for shape in shapes for length in shape):
        return rule(context, *operands, **params)
    *batch, rows, columns = shapes[0]
    n = math.prod(batch)
    size = max(math.prod(shape[len(batch) :]) for shape in shapes)
    flops = _FLOPS[primitive.name] * size * min(rows, columns)
    flops *= 3 if avals[0].dtype.kind == "c" else 1
    if n <= (most := max((_SERIAL_FLOPS - 1) // max(flops, 1), 1)):
        return rule(context, *operands, **params)
    length = next(k for k in range(most, 0, -1) if n % k == 0)

    def looped(*arrays: jax.Array) -> list[jax.Array]:
        parts = [x.reshape(n // length, length, *x.shape[len(batch) :]) for x in arrays]
        found = jax.lax.map(lambda part: primitive.bind(*part, **params), parts)
        return [x.reshape(*batch, *x.shape[2:]) for x in jax.tree.leaves(found)]

    return lower_fun(looped, multiple_results=True)(context, *operands)
