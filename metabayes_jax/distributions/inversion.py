"""Draws by inverse transform sampling, for a scalar distribution with no sampler to trust.

Each function takes uniform draws `u`, and returns values of the same shape.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import biject_to
from numpyro.distributions.constraints import Constraint

Function = Callable[[Array], Array]
_Three = tuple[Array, Array, Array]

_REACH = 25.0  # the log of the largest distance searched, on the unconstrained scale
_BISECTIONS = 56
_ZOOMS, _ZOOM_POINTS = 12, 16
_CELLS = 320  # on each side of the mode
_MOST_COUNTED = 2**16
_MASS_ERROR = 0.02


def from_cdf(cdf: Function, support: Constraint, u: Array) -> Array:
    """By bisection, on a scale that is logarithmic far from zero."""
    transform = biject_to(support)

    def halve(_: Array, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = sum(bracket) / 2
        above = cdf(transform(jnp.sinh(middle))) >= u
        return jnp.where(above, bracket[0], middle), jnp.where(above, middle, bracket[1])

    ends = (jnp.full_like(u, -2 * _REACH), jnp.full_like(u, 2 * _REACH))
    return transform(jnp.sinh(jax.lax.fori_loop(0, _BISECTIONS, halve, ends)[1]))


def from_density(log_density: Function, support: Constraint, u: Array) -> Array:
    """By the midpoint rule, on cells that grow geometrically away from the mode.

    The result is NaN where the mass found is not 1: the density is then not normalised, or has
    a second peak too narrow for the cells.
    """
    transform = biject_to(support)

    def unconstrained(t: Array) -> Array:
        value = log_density(transform(t)) + transform.log_abs_det_jacobian(t, transform(t))
        return jnp.where(jnp.isfinite(value), value, -jnp.inf)

    mode, width = _mode(unconstrained, u), 2 * _REACH / _CELLS

    def at(position: Array) -> Array:
        return mode + jnp.sign(position) * jnp.exp(jnp.abs(position) * width - _REACH)

    def add_cell(i: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        (below, position), middle = carry, (i + 0.5).astype(u.dtype)
        mass = width * jnp.exp(unconstrained(at(middle)) + jnp.abs(middle) * width - _REACH)
        here = (below <= u) & (mass > 0)
        return below + mass, jnp.where(here, i + jnp.minimum((u - below) / mass, 1), position)

    total, position = jax.lax.fori_loop(-_CELLS, _CELLS, add_cell, (0 * u, 0 * u))
    return jnp.where(jnp.abs(total - 1) < _MASS_ERROR, transform(at(position)), jnp.nan)


def _mode(log_density: Function, like: Array) -> Array:
    """By a grid search that closes in on its best point."""

    def look(i: Array, carry: _Three) -> _Three:
        centre, best, highest = carry
        zoom, point = jnp.divmod(i, _ZOOM_POINTS + 1)
        centre = jnp.where(point == 0, best, centre)
        trial = centre + _REACH * (2 * point / _ZOOM_POINTS - 1) * (2 / _ZOOM_POINTS) ** zoom
        value = log_density(jnp.sinh(trial))
        return centre, jnp.where(value > highest, trial, best), jnp.maximum(value, highest)

    start = (0 * like, 0 * like, jnp.full_like(like, -jnp.inf))
    return jnp.sinh(jax.lax.fori_loop(0, _ZOOMS * (_ZOOM_POINTS + 1), look, start)[1])


def from_probabilities(log_density: Function, least: ArrayLike, u: Array) -> Array:
    """By adding up the probabilities of whole numbers from `least`; NaN if `u` is not reached."""

    def add(carry: _Three) -> _Three:
        i, below, found = carry
        below += jnp.exp(log_density(0 * u + least + i))
        return i + 1, below, found + (below < u)

    def unfinished(carry: _Three) -> Array:
        return (carry[0] < _MOST_COUNTED) & (carry[1] < u).any()

    _, below, found = jax.lax.while_loop(unfinished, add, (jnp.asarray(0), 0 * u, 0 * u + least))
    return jnp.where(below >= u, found, jnp.nan)
