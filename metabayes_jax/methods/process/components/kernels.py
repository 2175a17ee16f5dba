"""Kernels that several components use, and the points at which they are placed."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from ....kernels.axes import AnyArray, namespace

BUMPS = 5
FURTHEST_INPUT = 2.5  # SDs of an input, beyond which a variance changes no more
_JITTER, _LLOYD_STEPS = 1e-5, 10


def matern(x: AnyArray, points: AnyArray, log_range: AnyArray) -> Float[AnyArray, "row point"]:
    """The Matern 3/2 correlation, with a range for each input."""
    xp = namespace([x, points, log_range])
    x, points = x * xp.exp(-log_range), points * xp.exp(-log_range)
    if x.shape[1] == 1:
        distance = 3**0.5 * xp.abs(x - points.T)
    else:
        squares = (x**2).sum(axis=1)[:, None] + (points**2).sum(axis=1) - 2 * x @ points.T
        distance = xp.sqrt(3 * xp.maximum(squares, 0.0) + 1e-12)
    return (1 + distance) * xp.exp(-distance)


def matern_gram(points: AnyArray, log_range: AnyArray) -> Float[Array, "point point"]:
    return _JITTER * jnp.eye(len(points)) + matern(points, points, log_range)


def bumps(features: AnyArray, weights: AnyArray) -> Float[Array, " row"]:
    """A sum of Gaussian basis functions along the first feature."""
    first = jnp.clip(features[:, :1], -FURTHEST_INPUT, FURTHEST_INPUT)
    return jnp.exp(-((first - np.linspace(-1.7, 1.7, len(weights))) ** 2)) @ weights


def k_means(points: np.ndarray, n: int) -> np.ndarray:
    """The centres. They repeat if the points are few, so that their number is fixed."""
    from scipy.cluster.vq import vq  # slow to import

    points = np.unique(points, axis=0)
    centres = points[np.resize(np.random.default_rng(0).permutation(len(points)), n)]
    for _ in range(_LLOYD_STEPS):
        members = vq(points, centres)[0] == np.arange(n)[:, None]
        sizes = members.sum(axis=1, keepdims=True)
        centres = np.where(sizes > 0, members @ points / np.maximum(sizes, 1), centres)
    return centres
