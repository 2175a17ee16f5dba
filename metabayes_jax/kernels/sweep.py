"""The sweep operator: many small symmetric solves at once.

The matrix axes come first and the batch last, so that each step is one vectorised pass over
the batch. That is several times faster than a Cholesky call for each matrix.
"""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

_UNROLLED = 4
_Pivot = tuple[Array, Array, Array]  # a row, that row over its pivot, and the pivot


def sweep(
    matrix: Float[Array, "n n *batch"], k: int, floor: Array | float | None = None
) -> tuple[Float[Array, "n n *batch"], Float[Array, "k *batch"]]:
    """Turn `[[A, B], [B', C]]` into `[[-inv(A), inv(A) B], [., C - B' inv(A) B]]`, A being k x k.

    Also returns the pivots, whose product is det(A). With `floor`, a pivot is made positive
    and at least that large, which amounts to raising A's diagonal until it is definite.
    """
    position = jnp.arange(len(matrix)).reshape(-1, *[1] * (matrix.ndim - 2))

    def lead(current: Array, j: Array | int) -> _Pivot:
        row = current[j]
        pivot = row[j] if floor is None else jnp.maximum(jnp.abs(row[j]), floor)
        row = jnp.where(position == j, -1.0, row)
        return row, row / pivot, pivot

    def step(carry: tuple[Array, _Pivot], j: Array | int) -> tuple[tuple[Array, _Pivot], Array]:
        # Taking the next row out a step early lets the matrix be updated in place.
        current, (row, scaled, pivot) = carry
        others = jnp.asarray(position != j, matrix.dtype)
        current = current * others * others[:, None] - row[:, None] * scaled
        following = j + (j + 1 < k)
        return (current, lead(current, following)), pivot

    carry, pivots = (matrix, lead(matrix, 0)), []
    if k > _UNROLLED:
        carry, stacked = jax.lax.scan(step, carry, jnp.arange(k))
        return carry[0], stacked
    for j in range(k):
        carry, pivot = step(carry, j)
        pivots.append(pivot)
    return carry[0], jnp.stack(pivots)


def log_determinant(pivots: Float[Array, "k *batch"]) -> Float[Array, "*batch"]:
    if len(pivots) <= 8 and pivots.dtype == jnp.float64:  # one logarithm, where it cannot overflow
        return jnp.log(pivots.prod(axis=0))
    return jnp.log(pivots).sum(axis=0)


def condition(quadratic: Float[Array, "n n *batch"]) -> tuple[Array, Array, Array]:
    """What `integrate` returns, and the posterior mean and covariance of `v`."""
    k = len(quadratic) - 1
    prior = jnp.diag(jnp.arange(k + 1) < k).reshape(k + 1, k + 1, *[1] * (quadratic.ndim - 2))
    swept, pivots = sweep(quadratic + prior, k)
    # Rounding can make a sum of squares negative, and an optimiser would exploit that.
    return -(log_determinant(pivots) + jnp.abs(swept[k, k])) / 2, -swept[:k, k], -swept[:k, :k]


@jax.custom_jvp
def integrate(quadratic: Float[Array, "n n *batch"]) -> Float[Array, "*batch"]:
    """`log E exp(-[v, 1]' quadratic [v, 1] / 2)` for standard normal `v`."""
    return condition(quadratic)[0]


@integrate.defjvp
def _integrate_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # The derivative is the posterior's second moment, which the sweep has already found.
    value, mean, covariance = condition(primals[0])
    mean = jnp.concatenate([mean, jnp.ones_like(mean[:1])])
    padding = [(0, 1), (0, 1)] + [(0, 0)] * (covariance.ndim - 2)
    moment = jnp.pad(covariance, padding) + mean[:, None] * mean
    return value, -(moment * tangents[0]).sum(axis=(0, 1)) / 2


def small_cholesky(matrix: Array, least: float = 0.0) -> Array:
    """Under `vmap` this is elementwise, and faster than a LAPACK call for each matrix.

    A pivot of at most `least` gives a column of zeros, so the matrix may be singular.
    """
    columns = [matrix[:, :0]]
    for j in range(len(matrix)):
        unit = jax.lax.rsqrt(jnp.where(matrix[j, j] > least, matrix[j, j], jnp.inf))
        columns.append((matrix[j] * (jnp.arange(len(matrix)) >= j) * unit)[:, None])
        matrix -= columns[-1] * columns[-1].T
    return jnp.hstack(columns)
