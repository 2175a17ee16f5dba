"""A prior that is a weight on each point of a grid, and its continuous form for NUTS and SVI."""

import itertools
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

from ...fitting.gaussians import PosteriorSample
from ...kernels.axes import AnyArray, choose
from ...model.sites import Values
from .points import GridLayout, PlacedAxes, latents_at

_FLOOR = -1e6  # a log-weight of -inf would give NaN gradients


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
        listed = {
            k: jnp.asarray(v)[point] for k, v in self.points.items() if k not in layout.placed
        }
        z = mean + root @ t + change @ self.posterior.z_slopes
        return latents_at(layout.program, listed, z, phi)[0] | layout.program.params.constrain(phi)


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


def sample_latents(layout: GridLayout, prior: GridPrior) -> Values:
    """Sample the levels as `z_level` and the position on the other axes as `z`."""
    placed_axes = prior.placed_axes
    levels = [axis.values for axis in layout.axes if axis.levels]
    ticks = [axis.values for axis in layout.axes if not axis.levels] + list(placed_axes.ticks)
    floored = np.maximum(prior.log_weights, _FLOOR).reshape(-1, *map(len, ticks))
    log_weights = jnp.asarray(floored, float)
    masses, group = logsumexp(log_weights.reshape(len(floored), -1), axis=1), jnp.array(0)
    if len(masses) > 1:
        group = numpyro.sample("z_level", dist.Categorical(logits=masses))
    index = jnp.unravel_index(group, [len(values) for values in levels])
    found = [jnp.asarray(values)[i] for values, i in zip(levels, index)]
    if ticks:
        position = numpyro.sample("z", Interpolated(log_weights[group] - masses[group]))
        found += [jnp.interp(position[j], np.arange(len(t)), t) for j, t in enumerate(ticks)]
    z = placed_axes.mean + placed_axes.root @ jnp.array(found[len(layout.axes) :], float)
    phi = jnp.asarray(prior.params, float)
    return latents_at(layout.program, layout.to_sites(found), z, phi)[0]
