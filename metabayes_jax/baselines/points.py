"""A point: one unconstrained value for every array of a model's latents and params.

It is a dict keyed by the site's name or, for a neural module, by a path such as
`net$params.Dense_0.bias`. Separate arrays train faster than one flat vector.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.tree_util import keystr
from numpyro.distributions import biject_to
from numpyro.primitives import Message

from ..data.tasks import Rows
from ..errors import ModelError, suggestion
from ..kernels.axes import AnyArray
from ..model.program import Program, differentiably
from ..model.sites import Site, Sites, Values

Point = dict[str, Any]
POINT_NOTE = "It adapts to a point, so its intervals reflect noise only."


def arrays(sites: Mapping[str, Site]) -> dict[str, str]:
    """The name of each array of the sites, and that of its site."""
    return {
        f"{name}.{keystr(path, simple=True, separator='.')}" if path else name: name
        for name, site in sites.items()
        for path, _ in jax.tree.leaves_with_path(site.abstract())
    }


def select(program: Program, patterns: Sequence[str] | None) -> list[str]:
    """The arrays that `patterns` name. None means the latents, or else all params."""
    if patterns is None:
        return list(arrays(program.latents or program.params))
    if not patterns:
        raise ModelError("No site is named. Name at least one, or leave the option out.")
    owners = arrays(program.latents | program.params)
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


def to_point(program: Program, vector: AnyArray) -> Point:
    """From `z` followed by `phi`."""
    sites = Sites(program.latents | program.params)
    pieces = sites.split(vector.astype(jnp.result_type(float)))
    return dict(zip(arrays(sites), jax.tree.leaves([*pieces.values()])))


def to_phi(program: Program, point: Point) -> np.ndarray:
    return np.concatenate([np.zeros(0), *(np.ravel(point[k]) for k in arrays(program.params))])


def to_values(program: Program, point: Point) -> Values:
    """Every site in its own units."""
    values = {}
    for name, site in program.params.items():
        leaves = [biject_to(site.support)(point[k]) for k in arrays({name: site})]
        values[name] = jax.tree.unflatten(site.structure, leaves)
    if not program.latents:
        return values

    def latents(point: Point, values: Values) -> Values:
        def supply(site: Message) -> object:
            if site["name"] in program.latents:
                return program.latents.transform(site)(point[site["name"]])
            return values.get(site["name"])

        trace = program.model.trace_with(supply)
        return {name: trace[name]["value"] for name in program.latents}

    return values | differentiably(program, latents, point, values)


def adapted_values(program: Program, point: Point, moved: Collection[str]) -> Values:
    """The latents, and the params of which an array has moved."""
    params = {site for name, site in arrays(program.params).items() if name in moved}
    values = to_values(program, point)
    return {name: values[name] for name in values if name in program.latents or name in params}


def mean_loss(program: Program, point: Point, rows: Rows) -> Array:
    """The negative log-likelihood per row; 0 if there are none."""
    return -rows.per_row(program.log_likelihood(to_values(program, point), rows).sum())


def in_units(point: Point, units: Point) -> Point:
    return {name: value * units[name] for name, value in point.items()} if units else point


def normal_like(key: Array, point: Point, n: int) -> Point:
    """`n` standard normal draws of each array. One call makes them all, which compiles faster."""
    flat, unravel = ravel_pytree(point)
    return jax.vmap(unravel)(jax.random.normal(key, (n, flat.size)))


def signs_like(key: Array, point: Point, n: int) -> Point:
    """The same for signs, which share a normal's first three moments and cost one random bit."""
    flat, unravel = ravel_pytree(point)
    words = jax.random.bits(key, (n, math.ceil(flat.size / 32), 1), jnp.uint32)
    bits = (words >> jnp.arange(32, dtype=jnp.uint32)) & 1
    return jax.vmap(unravel)(2 * bits.reshape(n, -1)[:, : flat.size].astype(float) - 1)


def divergence(gap: Array, log_ratio: Array) -> Array:
    """KL(q || p), from the gap in means over p's SD and the log of q's SD over p's."""
    return jnp.sum((gap**2 + jnp.expm1(2 * log_ratio)) / 2 - log_ratio)
