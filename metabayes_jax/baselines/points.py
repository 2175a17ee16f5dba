"""A point: one unconstrained value for every array of a model's latents and params.

It is a dict keyed by the site's name or, for a neural module, by a path such as
`net$params.Dense_0.bias`. Separate arrays train faster than one flat vector.
"""

import math
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import biject_to

from ..data.tasks import Rows
from ..errors import ModelError, suggestion
from ..kernels.axes import AnyArray
from ..model.program import Program, differentiably
from ..model.sites import Values
from ..model.written import written_gaussian

Point = dict[str, Any]


def layout(program: Program) -> dict[str, list[str]]:
    """The names of each site's arrays, latents first."""
    return {
        name: [
            f"{name}.{jax.tree_util.keystr(path, simple=True, separator='.')}" if path else name
            for path, _ in jax.tree.leaves_with_path(site.abstract())
        ]
        for name, site in (program.latents | program.params).items()
    }


def names(program: Program, sites: Iterable[str]) -> list[str]:
    arrays = layout(program)
    return [name for site in sites for name in arrays[site]]


def select(program: Program, patterns: Sequence[str] | None) -> list[str]:
    """The arrays that `patterns` name. None means the latents, or else all params."""
    if patterns is None:
        return names(program, program.latents or program.params)
    if not patterns:
        raise ModelError("No site is named. Name at least one, or leave the option out.")
    owners = {name: site for site, arrays in layout(program).items() for name in arrays}
    chosen = set()
    for pattern in patterns:
        found = {
            name
            for name, site in owners.items()
            if pattern in (name, site, site.removesuffix("$params")) or fnmatchcase(name, pattern)
        }
        if not found:
            raise ModelError(f"The model has no site {pattern!r}. {suggestion(pattern, owners)}")
        chosen |= found
    return [name for name in owners if name in chosen]


def to_point(program: Program, z: AnyArray, phi: AnyArray) -> Point:
    pieces = program.latents.split(z) | program.params.split(phi)
    return {
        name: leaf
        for site, arrays in layout(program).items()
        for name, leaf in zip(arrays, jax.tree.leaves(pieces[site]))
    }


def to_vector(program: Program, point: Point, sites: Iterable[str]) -> np.ndarray:
    """`z` or `phi` on the host, given `program.latents` or `program.params`."""
    return np.concatenate([np.zeros(0), *(np.ravel(point[k]) for k in names(program, sites))])


def written_point(program: Program, phi: np.ndarray) -> Point:
    """Latents at the centre of their written priors, and params at `phi`."""
    if not program.latents and not program.params:
        raise ModelError("The model has no latents and no params, so there is nothing to learn.")
    z = written_gaussian(program, phi, diagonal=True).mean if program.latents else np.zeros(0)
    dtype = jnp.result_type(float)
    return to_point(program, z.astype(dtype), np.asarray(phi, dtype))


def to_values(program: Program, point: Point) -> Values:
    """Every site in its own units."""
    arrays = layout(program)
    values = {
        name: jax.tree.unflatten(
            site.structure, [biject_to(site.support)(point[k]) for k in arrays[name]]
        )
        for name, site in program.params.items()
    }
    if not program.latents:
        return values

    def latents(point: Point, values: Values) -> Values:
        def supply(site: Any) -> Any:
            name = site["name"]
            return (
                program.latents.transform(site)(point[name])
                if name in program.latents
                else values.get(name)
            )

        trace = program.model.trace_with(supply)
        return {name: trace[name]["value"] for name in program.latents}

    return values | differentiably(program, latents, point, values)


def mean_loss(program: Program, point: Point, rows: Rows) -> Array:
    """The negative log-likelihood per real row; 0 if there are none."""
    total = program.log_likelihood(to_values(program, point), rows).sum()
    return -total / jnp.maximum(rows.real.sum(), 1)


def in_units(point: Point, units: Point) -> Point:
    return {name: value * units[name] for name, value in point.items()} if units else point


def normal_like(key: Array, point: Point, n: int) -> Point:
    """`n` standard normal draws of each array. One call makes them all, which compiles faster."""
    return _cut(jax.random.normal(key, (n, _size(point))), point)


def signs_like(key: Array, point: Point, n: int) -> Point:
    """The same for signs, which share a normal's first three moments and cost one random bit."""
    words = jax.random.bits(key, (n, -(-_size(point) // 32), 1), jnp.uint32)
    bits = (words >> jnp.arange(32, dtype=jnp.uint32)) & 1
    return _cut(2 * bits.reshape(n, -1).astype(float) - 1, point)


def divergence(gap: Array, log_ratio: Array) -> Array:
    """KL(q || p), from the gap in means over p's SD and the log of q's SD over p's."""
    return jnp.sum((gap**2 + jnp.expm1(2 * log_ratio)) / 2 - log_ratio)


def _size(point: Point) -> int:
    return sum(math.prod(array.shape) for array in point.values())


def _cut(flat: Array, point: Point) -> Point:
    pieces, start = {}, 0
    for name, array in sorted(point.items()):
        stop = start + math.prod(array.shape)
        pieces[name], start = flat[:, start:stop].reshape(len(flat), *array.shape), stop
    return pieces
