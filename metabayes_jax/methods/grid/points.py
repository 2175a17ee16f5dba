"""The points of a grid: listed axes, crossed with axes placed in the unconstrained space."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import biject_to
from numpyro.primitives import Message
from scipy.special import log_softmax, logsumexp

from ...data.tasks import Rows
from ...errors import ModelError, listing, suggestion
from ...kernels.axes import AnyArray, namespace, take
from ...model.likelihood import task_log_likelihood
from ...model.program import Program
from ...model.sites import Sites, Values
from ...runtime.compilation import jit

MAX_POINTS = 2**22
MAX_ENTRIES = 2**28  # tasks times points, on each device
_EDGE = 0.025  # the share of an axis that counts as each end


class PlacedAxes(NamedTuple):
    """The placed axes: their points are `mean + root @ t`, with `t[j]` taken from `ticks[j]`."""

    mean: np.ndarray
    root: np.ndarray
    ticks: np.ndarray


NO_AXES = PlacedAxes(np.zeros(0), np.zeros((0, 0)), np.zeros((0, 0)))


class Axis(NamedTuple):
    """The listed values of one component of a site. Levels, unlike spaced values, have no order."""

    site: str
    component: int
    values: np.ndarray
    levels: bool


class GridPoints(NamedTuple):
    """Arrays led by the point axis, which runs through the axes of levels slowest.

    Attributes:
        points: The latents in their own units.
        listed: Those of them that lie on listed axes.
        z: The others, unconstrained.
        log_written: The written prior's mass, and -inf at a point outside its support.
        cells: The position along each axis that is not one of levels.
        coordinates: `cells` for a listed axis and `t` for a placed one. Smoothing uses these.
        log_volumes: The size of each point's cell, in `coordinates`; -inf outside the support.
        groups: Which combination of levels each point has.
    """

    points: Values
    listed: Values
    z: np.ndarray
    log_written: np.ndarray
    cells: np.ndarray
    coordinates: np.ndarray
    log_volumes: np.ndarray
    groups: np.ndarray

    def moments(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The weights' mean in each point's group, and their covariance about those means."""
        by_group = weights.reshape(self.groups[-1] + 1, -1) + 1e-300
        coordinates = self.coordinates.reshape(*by_group.shape, self.coordinates.shape[1])
        means = np.einsum("gk,gkd->gd", by_group, coordinates) / by_group.sum(axis=1, keepdims=True)
        centred = self.coordinates - means[self.groups]
        return means[self.groups], centred.T * weights @ centred

    def cell_covariance(self) -> np.ndarray:
        """Of a uniform point in the smallest cell (Sheppard's correction)."""
        return np.diag([np.diff(np.unique(axis)).min() ** 2 / 12 for axis in self.coordinates.T])

    def log_masses(self, log_weights: np.ndarray) -> np.ndarray:
        """The mass of each point's group."""
        return logsumexp(log_weights.reshape(self.groups[-1] + 1, -1), axis=1)[self.groups]


class GridLayout:
    """Which latents lie on listed axes, and which are left to be placed."""

    def __init__(self, program: Program, axes: Mapping[str, tuple] | None) -> None:
        self.program, axes = program, dict(axes or {})
        if not program.latents:
            raise ModelError("Grid needs a latent: a numpyro.sample site that is not observed.")
        if axes and program.traits.standardised:
            raise ModelError(
                "The model scales its columns, so its grid is placed from the data. Leave out "
                "axes, or write the model as a NumPyro function."
            )
        for name in axes:
            if name not in program.latents:
                raise ModelError(
                    f"axes names {name!r}, which is not a latent of the model. "
                    + suggestion(name, program.latents)
                )
        given = {name: site.levels or () for name, site in program.latents.discrete.items()} | axes
        found = [axis for name in given for axis in self._axes(name, given[name])]
        self.levels = [axis for axis in found if axis.levels]
        self.spaced = [axis for axis in found if not axis.levels]
        self.axes = self.levels + self.spaced
        self.n_groups = math.prod(len(axis.values) for axis in self.levels)
        self.placed = {k: site for k, site in program.latents.continuous.items() if k not in given}
        self.dimensions = sum(site.size for site in self.placed.values())
        self.listed_size = math.prod(len(axis.values) for axis in self.axes)

    def _axes(self, name: str, given: tuple) -> list[Axis]:
        site = self.program.latents[name]
        n = math.prod(site.shape)
        parts = given if isinstance(given[0], tuple) else [given] * n
        if len(parts) != n:
            raise ModelError(
                f"Latent {name!r} has {n} components, but axes gives {len(parts)} arrays. Give "
                "one array for all, or one for each."
            )
        if site.size != n:
            raise ModelError(f"The components of {name!r} are tied, so leave it out of axes.")
        if site.levels is None:
            return [Axis(name, j, np.array(v), len(v) == 1) for j, v in enumerate(parts)]
        if stray := sorted({value for part in parts for value in part} - set(site.levels)):
            raise ModelError(f"axes gives {name!r} values that it cannot take: {listing(stray)}.")
        return [Axis(name, j, np.array(v, int), True) for j, v in enumerate(parts)]

    def require_size(self, per_axis: int, tasks: int) -> None:
        """Refuse a grid that is too large, from its shape alone."""
        points = self.listed_size * per_axis**self.dimensions
        most = MAX_ENTRIES * jax.device_count()
        if points > MAX_POINTS:
            shown = f"{points:,}" if points < 10**15 else f"about 1e{math.log10(points):.0f}"
            raise ModelError(
                f"The grid over {listing(self.program.latents)} would have {shown} points; the "
                f"limit is {MAX_POINTS:,}. Use fewer points, or mb.Laplace or mb.Variational."
            )
        if points * tasks > most:
            raise ModelError(
                f"A grid of {points:,} points for {tasks:,} tasks needs a table of "
                f"{points * tasks:,} entries; the limit is {most:,}. Use fewer points or tasks, or "
                "mb.Laplace or mb.Variational."
            )

    def grid(self, placed_axes: PlacedAxes, phi: np.ndarray) -> GridPoints:
        ticks = [axis.values for axis in self.axes] + list(placed_axes.ticks)
        index = np.indices([len(values) for values in ticks]).reshape(len(ticks), -1)
        n_levels, n_listed = len(self.levels), len(self.axes)
        listed = self._to_sites([values[i] for values, i in zip(ticks, index[:n_listed])])
        t = np.take_along_axis(placed_axes.ticks, index[n_listed:], axis=1).T
        z = placed_axes.mean + t @ placed_axes.root.T
        points, density = jax.device_get(_evaluate(self.program, listed, z, phi))
        widths = np.zeros(index.shape)
        for j in range(n_levels, len(ticks)):
            widths[j] = np.log(np.gradient(ticks[j]))[index[j]]
        valid = np.isfinite(density)
        self._require_support(index, valid)
        # A point outside the support keeps its place, with no weight and a valid value.
        source = np.where(valid, np.arange(len(valid)), np.argmax(valid))
        points, listed, z = take((points, listed, z), source)
        return GridPoints(
            points=points,
            listed=listed,
            z=z,
            log_written=log_softmax(np.where(valid, density + widths.sum(axis=0), -np.inf)),
            cells=index[n_levels:].T,
            coordinates=np.hstack([index[n_levels:n_listed].T, t]),
            log_volumes=np.where(valid, widths[n_listed:].sum(axis=0), -np.inf),
            groups=np.arange(len(valid)) // (len(valid) // self.n_groups),
        )

    def listed_at(self, group: Array, cells: AnyArray) -> Values:
        """The listed latents at a group's levels, and anywhere between the spaced values."""
        index = jnp.unravel_index(group, [len(axis.values) for axis in self.levels])
        found = [jnp.asarray(axis.values)[i] for axis, i in zip(self.levels, index)]
        found += [interpolate(axis.values, cell) for axis, cell in zip(self.spaced, cells)]
        return self._to_sites(found)

    def _to_sites(self, components: Sequence[AnyArray]) -> Values:
        """Sites from the values of their components, given in the order of `axes`."""
        sites: dict[str, dict[int, AnyArray]] = {}
        for axis, value in zip(self.axes, components):
            sites.setdefault(axis.site, {})[axis.component] = value
        return {
            name: namespace(components)
            .stack([parts[j] for j in sorted(parts)], axis=-1)
            .reshape(*parts[0].shape, *self.program.latents[name].shape)
            for name, parts in sites.items()
        }

    def edge(self, grid: GridPoints, phi: np.ndarray) -> np.ndarray:
        """The points beyond which the written prior goes on, but the grid does not."""
        along = grid.cells / grid.cells.max(axis=0)
        ends = np.abs(along - 0.5) > 0.5 - _EDGE
        for j, axis in enumerate(self.spaced):
            values, moved = axis.values, grid.listed[axis.site].copy()
            beyond = np.where(
                along[:, j] < 0.5, 2 * values[0] - values[1], 2 * values[-1] - values[-2]
            )
            moved.reshape(len(moved), -1)[:, axis.component] = beyond
            listed = grid.listed | {axis.site: moved}
            ends[:, j] &= np.isfinite(_evaluate(self.program, listed, grid.z, phi)[1])
        return np.any(ends, axis=1)

    def _require_support(self, index: np.ndarray, valid: np.ndarray) -> None:
        """An axis may end on a bound of its latent, but not go past one."""
        for axis, positions in zip(self.axes, index):
            unused = np.bincount(positions, valid) == 0
            checked = not (axis.levels or axis.site in self.program.analysis.nested)
            if checked and valid.any() and unused[1:-1].any():
                raise ModelError(
                    f"axes gives {axis.site!r} values outside the support of its prior: "
                    f"{listing(axis.values[unused], 3)}. Axes are in a site's own units."
                )
        if not valid.any():
            raise ModelError(
                f"No point of the grid lies in the support of {listing(self.program.latents)}. "
                "Axes are in a site's own units."
            )


def interpolate(values: np.ndarray, position: AnyArray) -> Array:
    return jnp.interp(position, np.arange(len(values)), values)


def latents_at(
    program: Program, listed: Values, z: AnyArray, phi: AnyArray
) -> tuple[Values, Array]:
    """All latents at one point, and the written prior's log-density of `listed` and `z`."""
    placed = Sites({k: site for k, site in program.latents.continuous.items() if k not in listed})
    pieces, given = placed.split(z), program.params.constrain(phi) | listed

    def supply(site: Message) -> Array | None:
        name = site["name"]
        return biject_to(site["fn"].support)(pieces[name]) if name in pieces else given.get(name)

    trace, density = program.model.trace_with(supply), jnp.zeros(())
    for name in program.latents:
        fn, value = trace[name]["fn"], trace[name]["value"]
        density += jnp.where(fn.support.check(value), fn.log_prob(value), -jnp.inf).sum()
        if name in pieces:
            density += jnp.sum(biject_to(fn.support).log_abs_det_jacobian(pieces[name], value))
    return {name: trace[name]["value"] for name in program.latents}, density


def log_likelihood_at(program: Program, listed: Values, z: Array, phi: Array, rows: Rows) -> Array:
    """Of one task's rows, at one point."""
    latents, _ = latents_at(program, listed, z, phi)
    return task_log_likelihood(program, program.params.constrain(phi) | latents, rows)


@jit(0)
def _evaluate(program: Program, listed: Values, z: Array, phi: Array) -> tuple[Values, Array]:
    return jax.vmap(partial(latents_at, program, phi=phi))(listed, z)
