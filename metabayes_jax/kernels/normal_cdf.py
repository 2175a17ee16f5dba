"""The standard normal CDF, in a form that a CPU vectorises. XLA's own is several times slower."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import erfcx

_DEGREE, _SCALE = 22, 5.0


def _tail_factor(u: np.ndarray) -> np.ndarray:
    """The upper tail over `exp(-z^2 / 2) (1 + u)`, where `u = (scale - z) / (scale + z)`."""
    z = _SCALE * (1 - u) / (1 + u)
    return erfcx(z / np.sqrt(2)) / (2 * (1 + u))


_NODES = np.polynomial.chebyshev.chebpts1(_DEGREE + 1)
_SERIES = np.polynomial.chebyshev.chebfit(_NODES, _tail_factor(_NODES), _DEGREE)
_COEFFICIENTS = np.polynomial.chebyshev.cheb2poly(_SERIES).tolist()


def normal_cdf(z: Array) -> Array:
    """The lower tail has a relative error under 1e-12."""
    distance = jnp.where(z < 0, -z, z)
    shifted = 2 * _SCALE / (_SCALE + distance)  # `1 + u`, without cancellation
    u, factor = shifted - 1, jnp.full_like(shifted, _COEFFICIENTS[-1])
    for coefficient in _COEFFICIENTS[-2::-1]:
        factor = factor * u + coefficient
    tail = jnp.exp(-(z**2) / 2) * shifted * factor
    return jnp.where(z < 0, tail, 1 - tail)
