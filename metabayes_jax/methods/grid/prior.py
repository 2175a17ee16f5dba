"""A prior that is a weight on each point of a grid, and what summaries and samplers ask of it."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from jax.scipy.special import logsumexp
from jaxtyping import Bool, Float, Int
from numpyro.distributions import constraints
from scipy.special import softmax

from ...fitting.gaussians import PosteriorSample
from ...kernels.axes import AnyArray, choose, take
from ...model.program import Program
from ...model.sites import Values
from ...model.structure import linear_structure
from ...model.written import unconstrain
from ...runtime.compilation import jit
from ..population import Moments, Population
from ..results import Atoms
from .points import GridLayout, PlacedAxes, interpolate, latents_at

_FLOOR = -1e6  # a log-weight of -inf would give NaN gradients
_DRAWS = 1024  # for the prior's moments


class Shape(NamedTuple):
    """A few of a grid's points, which stand for its weights up to their mean and covariance.

    Attributes:
        index: Which points they are.
        centres: The mean coordinates of each one's group.
        standard: Their coordinates about those, whitened.
        log_weights: Under each draw of the groups' shares; zero if there is one group.
    """

    index: Int[Any, " point"]  # it hides `tuple.index`, so mypy allows no other type
    centres: Float[AnyArray, "point axis"]
    standard: Float[AnyArray, "point axis"]
    log_weights: Float[AnyArray, "#draw #point"]


class GridPosterior(NamedTuple):
    """What is known of the params, and of the prior's mean and covariance.

    Attributes:
        sample: Its means and roots are in the grid's coordinates, about `Shape.centres`.
        param_draws: The few that a task is adapted under.
        z_slopes: How the placed points move with `phi`, as an intercept does with a slope.
    """

    sample: PosteriorSample
    param_draws: Float[AnyArray, "draw param"] | None
    z_slopes: Float[AnyArray, "param placed"]
    shape: Shape


class GridPrior(NamedTuple):
    """A weight on each of the `GridPoints`.

    Attributes:
        log_weights: The whole prior, which includes `tail_weight` times the tail.
        log_tail: A wide distribution, for a task unlike those seen.
        edge: The points beyond which the written prior goes on, but the grid does not.
        posterior: If it is calibrated.
    """

    params: Float[AnyArray, " param"]
    log_weights: Float[AnyArray, " point"]
    log_tail: Float[AnyArray, " point"]
    tail_weight: Float[AnyArray, ""]
    points: Values
    cells: Int[AnyArray, "point axis"]
    edge: Bool[AnyArray, " point"]
    placed_axes: PlacedAxes
    posterior: GridPosterior | None = None

    @property
    def param_draws(self) -> Float[AnyArray, "draw param"] | None:
        return None if self.posterior is None else self.posterior.param_draws

    def sites_at(self, layout: GridLayout, point: Array, phi: Array) -> Values:
        """The latents and params at a point, which moves with `phi` as the prior's mean does."""
        assert self.posterior is not None
        (mean, root, ticks), n = self.placed_axes, len(self.placed_axes.mean)
        first, change = self.cells.shape[1] - n, phi - self.params
        t = jnp.asarray(ticks)[np.arange(n), jnp.asarray(self.cells)[point, first:]] if n else mean
        t += change @ self.posterior.sample.mean_slopes[:, first:]
        names = [name for name in self.points if name not in layout.placed]
        listed = {name: jnp.asarray(self.points[name])[point] for name in names}
        z = mean + root @ t + change @ self.posterior.z_slopes
        return latents_at(layout.program, listed, z, phi)[0] | layout.program.params.constrain(phi)


@dataclass(frozen=True, eq=False)
class GridPopulation(Population):
    state: GridPrior
    layout: GridLayout

    def between_tasks(self) -> GridPrior:
        return self.state if self.state.param_draws is None else self.state._replace(posterior=None)

    def has_tails(self) -> bool:
        return bool(self.state.tail_weight > 0)

    def draws(self) -> Atoms | None:
        """The weights' shape, moved to each draw of its mean and covariance."""
        prior, layout, placed = self.state, self.layout, self.state.placed_axes
        if prior.posterior is None:
            return None
        sample, _, z_slopes, shape = prior.posterior
        groups = shape.index // (len(prior.log_weights) // layout.n_groups)

        def at(phi: AnyArray, group: Array, coordinates: AnyArray) -> Values:
            z = placed.mean + placed.root @ coordinates[len(layout.spaced) :]
            z += (phi - prior.params) @ z_slopes
            latents, _ = latents_at(self.program, layout.listed_at(group, coordinates), z, phi)
            return latents | self.program.params.constrain(phi)

        def of_draw(mean: AnyArray, root: AnyArray, phi: AnyArray) -> Values:
            coordinates = shape.centres + mean + shape.standard @ root.T
            return jax.vmap(partial(at, phi))(groups, coordinates)

        _, means, roots = take(sample.components, np.s_[:, 0])
        log_weights = jax.nn.log_softmax(shape.log_weights + jnp.zeros((len(means), len(groups))))
        return Atoms(log_weights, jax.vmap(of_draw)(means, roots, sample.params))

    def moments(self, columns: Mapping[str, AnyArray]) -> Moments | None:
        """Only for a generalised linear model: another may have modes that the check misses."""
        program, state = self.program, self.state
        if not program.traits.generalised_linear and isinstance(linear_structure(program), str):
            return None
        weights = softmax(np.asarray(state.log_weights, float))
        chosen = np.random.default_rng(0).choice(len(weights), _DRAWS, p=weights)
        z = np.asarray(_unconstrained(program, take(state.points, chosen), state.params), float)
        z = z[np.isfinite(z).all(axis=1)]
        return Moments(z.mean(axis=0), np.linalg.qr((z - z.mean(axis=0)) / np.sqrt(len(z))).R.T)

    def sampler(self) -> Callable[[], Values]:
        return self._sample

    def _sample(self) -> Values:
        """Sample the levels as `z_level` and the position on the other axes as `z`."""
        prior, layout, placed = self.state, self.layout, self.state.placed_axes
        shape = [len(axis.values) for axis in layout.spaced] + [len(t) for t in placed.ticks]
        log_weights = jnp.asarray(np.maximum(prior.log_weights, _FLOOR), float).reshape(-1, *shape)
        masses = logsumexp(log_weights.reshape(layout.n_groups, -1), axis=1)
        group, position = jnp.array(0), jnp.zeros(0)
        if layout.n_groups > 1:
            group = numpyro.sample("z_level", dist.Categorical(logits=masses))
        if shape:
            position = numpyro.sample("z", Interpolated(log_weights[group] - masses[group]))
        t = [interpolate(*pair) for pair in zip(placed.ticks, position[len(layout.spaced) :])]
        z, phi = placed.mean + placed.root @ jnp.array(t, float), jnp.asarray(prior.params, float)
        return latents_at(self.program, layout.listed_at(group, position), z, phi)[0]


@jit(0)
def _unconstrained(program: Program, points: Values, phi: Array) -> Array:
    shared = program.params.constrain(phi)
    return jax.vmap(lambda point: unconstrain(program, shared | point))(points)


class Interpolated(dist.Distribution):
    """A position among a grid's points, whose density is linear between their weights."""

    pytree_data_fields = ("log_weights",)

    def __init__(self, log_weights: Array) -> None:
        self.log_weights = log_weights
        super().__init__(event_shape=(log_weights.ndim,))

    @property
    def _last(self) -> np.ndarray:
        return np.array(self.log_weights.shape) - 1

    @constraints.dependent_property(is_discrete=False, event_dim=1)
    def support(self) -> constraints.Constraint:
        return constraints.independent(constraints.interval(0.0, self._last * 1.0), 1)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        first, second = jax.random.split(key)
        chosen = choose(first, self.log_weights.ravel(), int(np.prod(sample_shape)))
        point = jnp.stack(jnp.unravel_index(chosen, self.log_weights.shape), axis=-1)
        moved = point + jax.random.triangular(second, -1.0, 0.0, 1.0, point.shape)
        folded = self._last - jnp.abs(self._last - jnp.abs(moved))
        return folded.reshape(*sample_shape, -1)

    def log_prob(self, value: Array, intermediates: None = None) -> Array:
        sides = np.array(list(itertools.product((0, 1), repeat=len(self._last))))
        corners = jnp.clip(jnp.floor(value), 0, self._last - 1).astype(int)[..., None, :] + sides
        nearness = jnp.maximum(1 - jnp.abs(value[..., None, :] - corners), 1e-12)
        folded = jnp.where((corners == 0) | (corners == self._last), 2.0, 1.0)
        weights = self.log_weights[tuple(jnp.moveaxis(corners, -1, 0))]
        return logsumexp(weights + jnp.log(nearness * folded).sum(axis=-1), axis=-1)
