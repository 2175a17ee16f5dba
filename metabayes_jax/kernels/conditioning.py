"""Small normal distributions whose covariance may be singular.

The loops are over a few dimensions and are unrolled, so that under `vmap` all is elementwise.
"""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from .axes import product


def conditional_root(
    covariance: Float[Array, "n n"], directions: Float[Array, "k n"]
) -> tuple[Float[Array, "n k"], Float[Array, "n n"]]:
    """Split a covariance into `root @ root.T`, and what is left once `directions @ x` is known.

    Along the axes, `root` is a Cholesky factor. A direction that adds nothing gets a zero column.
    """
    least = jax.lax.stop_gradient(
        jnp.finfo(covariance.dtype).eps ** 0.7 * jnp.diag(transformed(directions, covariance))
    )
    columns = [covariance[:, :0]]
    for j in range(len(directions)):
        along = (covariance * directions[j]).sum(axis=1)
        variance = (along * directions[j]).sum()
        adds = variance > jnp.abs(least[j])
        column = jnp.where(adds, along * jax.lax.rsqrt(jnp.where(adds, variance, 1.0)), 0.0)
        covariance -= column[:, None] * column
        columns.append(column[:, None])
    return jnp.hstack(columns), covariance


def transformed(
    matrix: Float[Array, "k n"], covariance: Float[Array, "n n"]
) -> Float[Array, "k k"]:
    """The covariance of `matrix @ x`."""
    return product(matrix, product(matrix, covariance).T)


def whiten(root: Float[Array, "n n"], x: Float[Array, " n"]) -> tuple[Float[Array, " n"], Array]:
    """Solve with such a Cholesky factor; and give the log-density of `x`, up to a constant."""
    found, log_density = [x[:0]], jnp.zeros(())
    for j in range(len(x)):
        pivot = jnp.where(root[j, j] > 0, root[j, j], 1.0)
        standard = jnp.where(root[j, j] > 0, x[j] / pivot, 0.0)
        x, log_density = x - standard * root[:, j], log_density - standard**2 / 2 - jnp.log(pivot)
        found.append(standard[None])
    return jnp.concatenate(found), log_density


def weighted_moments(
    weights: Float[Array, " point"], points: Float[Array, "point n"]
) -> tuple[Float[Array, " n"], Float[Array, "n n"]]:
    """The mean and covariance, for weights that sum to 1."""
    mean = (weights[:, None] * points).sum(axis=0)
    gaps = points - mean
    return mean, (weights[:, None, None] * gaps[:, :, None] * gaps[:, None]).sum(axis=0)
