"""The modes of a density, by Newton's method from many starts (multistart).

The density is in whitened coordinates, where the prior is standard normal. Starts come in rounds,
and a density that shows one mode in the first round takes no more.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logsumexp
from jax.typing import DTypeLike
from jaxtyping import Bool, Float

from .axes import concatenate, impossible_if_undefined, take
from .newton import ascend
from .normal_points import sobol_normal

_STARTS = 8  # of each of two kinds in a round: dispersed points, and the best points of groups
_GROUP = 32
_ROUNDS = (6, 48)  # the most, for many latents and for few
_STEPS, _TOLERANCE = 40, 1e-4
# The search stops once the best mode has been reached so often that one with a basin a tenth as
# large would hardly be missed, and little mass lies in modes that were seldom reached.
_HITS, _SELDOM, _LITTLE = 48, 4, 0.02

Density = Callable[[Array], Array]


class Modes(NamedTuple):
    """Distinct modes, the heaviest first. An empty place has a `log_mass` of minus infinity.

    Attributes:
        log_mass: By Laplace's approximation, over `(2 pi)^(k/2)`.
        hits: How many starts led there.
        from_start: Whether the start that was given led there.
    """

    position: Float[Array, "mode latent"]
    precision: Float[Array, "mode latent latent"]
    log_mass: Float[Array, " mode"]
    value: Float[Array, " mode"]
    hits: Float[Array, " mode"]
    from_start: Bool[Array, " mode"]

    @classmethod
    def empty(cls, n: int, size: int, dtype: DTypeLike) -> "Modes":
        none = jnp.full(n, -jnp.inf, dtype)
        precision = jnp.tile(jnp.eye(size, dtype=dtype), (n, 1, 1))
        return cls(0 * precision[:, 0], precision, none, none, jnp.zeros_like(none), none > 0)

    def share(self, chosen: Array) -> Array:
        """Of the mass, in the chosen modes; or the mean of any other value over the modes."""
        return jnp.nan_to_num(jax.nn.softmax(self.log_mass)) @ chosen


def find_modes(
    each: Callable[[Density, Array], Array],
    log_density: Density,
    start: Array,
    most: int,
    longest: float | None = None,
) -> Modes:
    """Up to `most` modes. `each` maps the density over points; `longest` is as for `find_mode`."""
    size, dtype = len(start), start.dtype
    # A copy, as JAX 0.10 fails on one NumPy constant traced in two precisions.
    dispersed, groups = (jnp.asarray(x.copy(), dtype) for x in _points(size))

    def from_starts(starts: Array, given: Array) -> Modes:
        climb = jax.vmap(lambda u: ascend(log_density, u, longest, _STEPS, _TOLERANCE))
        found, ended = climb(starts)
        root = jnp.linalg.cholesky(found.covariance)
        inverse = jax.scipy.linalg.solve_triangular(root, jnp.eye(size) + 0 * root, lower=True)
        log_mass = found.value + jnp.log(jnp.diagonal(root, axis1=1, axis2=2)).sum(axis=1)
        usable = jnp.isfinite(log_mass) & (ended | given)
        return Modes(
            found.position,
            jnp.where(usable[:, None, None], inverse.mT @ inverse, jnp.eye(size)),
            jnp.where(usable, log_mass, -jnp.inf),
            jnp.where(usable, found.value, -jnp.inf),
            jnp.ones_like(log_mass),
            given,
        )

    def step(carry: tuple[Array, Modes]) -> tuple[Array, Modes]:
        i, modes = carry
        values = each(log_density, groups[i].reshape(-1, size)).reshape(_STARTS, _GROUP)
        best = jnp.argmax(impossible_if_undefined(values), axis=1)
        starts = jnp.concatenate([dispersed[i], groups[i, np.arange(_STARTS), best]])
        given = (i == 0) & (jnp.arange(len(starts)) == 0)
        found = from_starts(jnp.where(given[:, None], start, starts), given)
        return i + 1, _distinct(concatenate(modes, found), most)

    def unfinished(carry: tuple[Array, Modes]) -> Array:
        i, modes = carry
        unsure = (modes.hits[0] < _HITS) | (modes.share(modes.hits < _SELDOM) > _LITTLE)
        return (i == 0) | (jnp.isfinite(modes.log_mass[1]) & unsure & (i < len(groups)))

    first = jnp.zeros((), int), Modes.empty(most, size, dtype)
    return jax.lax.while_loop(unfinished, step, first)[1]


def missed_from_start(modes: Modes) -> Array:
    """The nats of mass that Newton's method misses from the given start alone."""
    own = logsumexp(jnp.where(modes.from_start, modes.log_mass, -jnp.inf))
    return jnp.nan_to_num(logsumexp(modes.log_mass) - own)


def _distinct(modes: Modes, most: int) -> Modes:
    """Two modes are one if each lies within an SD of the other. The higher stands for both."""
    gaps = modes.position - modes.position[:, None]
    near = jnp.einsum("aij,abi,abj->ab", modes.precision, gaps, gaps) < 1
    found, index = jnp.isfinite(modes.value), jnp.arange(len(gaps))
    leader = jnp.argmax(jnp.where(near & near.T, modes.value, -jnp.inf), axis=1)
    follows = found & (leader == index[:, None])
    leads = found & (leader == index)
    merged = modes._replace(
        log_mass=jnp.where(leads, modes.log_mass, -jnp.inf),
        value=jnp.where(leads, modes.value, -jnp.inf),
        hits=follows @ modes.hits,
        from_start=(follows & modes.from_start).any(axis=1),
    )
    return take(merged, jax.lax.top_k(merged.log_mass, most)[1])


@lru_cache(maxsize=32)
def _points(size: int) -> tuple[np.ndarray, np.ndarray]:
    """Each round's dispersed starts and its groups. Some lie far out, for an unusual task."""
    rounds = int(np.clip(2**9 // size, *_ROUNDS))
    n = rounds * _STARTS * _GROUP
    points = sobol_normal(2 ** (n - 1).bit_length(), size)[:n]
    half = points[: rounds * _STARTS // 2].reshape(rounds, -1, size)
    half = half * np.linspace(1.0, 2.5, _STARTS // 2)[:, None]
    widths = np.array([1.0, 1.0, 1.0, 1.0, 1.5, 1.5, 2.0, 3.0])[:, None, None]
    return np.hstack([half, -half]), points.reshape(rounds, _STARTS, _GROUP, size) * widths
