"""Student-t noise as a scale mixture of normals, with one working weight for each row.

As in expectation propagation, a row's own precision is integrated out against what the other rows
say of its linear predictor. A variational bound would take the two as independent, and so would
overstate the noise and the degrees of freedom.
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.scipy.special import logsumexp
from jaxtyping import Float

from ...distributions import corrected
from .posterior import TaskPosterior

_NODES = np.linspace(-8.0, 4.0, 16)  # SDs of the log of a row's precision
_LEAST_SHARE = 1e-6  # of a row's posterior precision that is not its own


def matched_weights(df: Array, weight: Array, found: TaskPosterior) -> Float[Array, " row"]:
    """The weights at which normal noise would move each row's predictor as Student-t noise does."""
    log_terms, precision, variance = _tilted(df, weight, found)
    pull = jax.nn.softmax(log_terms, axis=(1, 2)) / variance
    return pull.sum(axis=(1, 2)) / (pull / precision).sum(axis=(1, 2))


def log_ratios(df: Array, weight: Array, found: TaskPosterior) -> Float[Array, " row"]:
    """Of each row's leave-one-out density under Student-t noise to that under its `weight`."""
    return logsumexp(_tilted(df, weight, found)[0], axis=(1, 2))


def _tilted(df: Array, weight: Array, found: TaskPosterior) -> tuple[Array, Array, Array]:
    """At each row, node of the task's scale and node of the row's precision: the terms of
    `log_ratios`, the precision, and the row's variance given the other rows.
    """
    mean, variance, noise = (x[..., None] for x in found.marginals())
    seen, rows = found.seen[:, None, None], found.observed
    squares = jnp.where(seen, (rows.response[:, None, None] - mean) ** 2 / noise, 0.0)
    variance = jnp.where(seen, variance / noise, 0.0)
    own = jnp.minimum(rows.weights, 1.0) * rows.noise / (rows.variance - rows.nugget)
    share = jnp.maximum(1 - own[:, None, None] * variance, _LEAST_SHARE)

    def left_out(precision: Array) -> tuple[Array, Array]:
        total = variance / share + 1 / precision
        return -(jnp.log(total) + squares / share**2 / total) / 2, total

    # The nodes lie on the precision's gamma posterior given the expected squared residual, for
    # which the integral is a Student-t density.
    expected, shape = squares + variance, (df + 1) / 2
    offsets = _NODES / jnp.sqrt(shape)
    precision = (df + 1) / (df + expected) * jnp.exp(offsets)
    log_terms = jax.nn.log_softmax(shape * (offsets - jnp.expm1(offsets)))
    log_terms += corrected(dist.StudentT(df)).log_prob(jnp.sqrt(expected))
    log_terms -= dist.Normal(0.0, precision**-0.5).log_prob(jnp.sqrt(expected))
    log_density, total = left_out(precision)
    log_terms += log_density - left_out(weight[:, None, None])[0]
    log_terms += jax.nn.log_softmax(found.coefficients.log_terms)[:, None]
    return log_terms, precision, total * noise
