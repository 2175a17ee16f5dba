"""A task's posterior under a Gaussian prior, and its atoms and draws, however it was found."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from ....data.tasks import Rows
from ....fitting.conflict import in_conflict, p_value_of_distance
from ....fitting.gaussians import Gaussians
from ....kernels.axes import AnyArray, choose_coupled, merge_axes, sigma_points, take
from ....model.program import Program
from ....model.sites import Values
from ...results import Atoms
from ..prior import GaussianPrior, join
from .param_draws import drawn_params

_POPULATION_POINTS = 128


class Particles(NamedTuple):
    """Points of a posterior that has several modes, if `used`.

    Attributes:
        gaussian: The Gaussian of the prior that each point is from, in ascending order.
    """

    used: Bool[Array, ""]
    gaussian: Int[Array, " point"]
    z: Float[Array, "point latent"]
    log_weights: Float[Array, " point"]


class GaussianBelief(NamedTuple):
    """A Gaussian posterior under each Gaussian of the prior, on the same axes.

    Attributes:
        log_importance: Weights that correct points of the Gaussians to the true posterior.
        from_written: Whether to use draws from the written prior instead, for a task with no rows.
        particles: What stands in for the Gaussians, if the model may have several modes.
    """

    body: Gaussians
    tails: Gaussians
    log_importance: Float[Array, " point"] | None = None
    from_written: Bool[Array, ""] | None = None
    particles: Particles | None = None

    def flat(self) -> Gaussians:
        return join(self.body, self.tails)


def conflict(prior: GaussianPrior, log_posterior: AnyArray, distance: Array) -> Array:
    """Prior-data conflict, from each Gaussian's weight and squared Mahalanobis distance."""
    size, (distance, _) = prior.body.mean.shape[-1], prior.split(distance)
    beyond = p_value_of_distance(distance, size)
    p_value = jnp.vdot(jax.nn.softmax(prior.body.log_weights, axis=None), beyond)
    return in_conflict(p_value) | (jnp.exp(prior.split(log_posterior)[1]).sum() > 0.99)


def needs_written(program: Program, prior: GaussianPrior, rows: Rows, poor: Array) -> Array | None:
    """`from_written`: whether a task has no rows, and a Gaussian is a poor fit to its prior."""
    return poor & ~rows.real.any() if prior.written and not program.analysis.improper else None


def or_written(
    program: Program, prior: GaussianPrior, belief: GaussianBelief, atoms: Atoms, key: Array
) -> Atoms:
    """`atoms`, or as many draws from the written prior if the belief asks for those."""
    if belief.from_written is None:
        return atoms
    n = len(atoms.log_weights)
    draws = jax.vmap(partial(program.draw_written, prior.params))(jax.random.split(key, n))
    return jax.tree.map(partial(jnp.where, belief.from_written), Atoms.equal(draws, n), atoms)


def atoms_of(program: Program, prior: GaussianPrior, posterior: Gaussians, n: int) -> Atoms:
    which, standard, log_weights = posterior.points(n)
    gaussian, z = prior.source(posterior, which), posterior.at(which, standard)
    return Atoms(log_weights, sites_at(program, prior, gaussian, z))


def points_of(belief: GaussianBelief, n: int) -> tuple[Array, Array, Array]:
    """`n` points of a belief: each one's Gaussian of the prior, its `z` and its log-weight."""
    which, standard, log_weights = (posterior := belief.flat()).points(n)
    own = which, posterior.at(which, standard), log_weights
    if (particles := belief.particles) is None:
        return own
    return jax.tree.map(partial(jnp.where, particles.used), particles[1:], own)


def draws_of(
    program: Program,
    prior: GaussianPrior,
    posterior: Gaussians,
    key: Array,
    n: int,
    common_key: Array,
    particles: Particles | None = None,
) -> Values:
    """Joint draws of the latents and params. Tasks with one `common_key` agree on the params."""
    first, second = jax.random.split(key)
    standard = jax.random.normal(second, (n, program.size), posterior.mean.dtype)
    sources = prior.source(posterior, np.arange(len(posterior.mean)))
    which = choose_jointly(prior, posterior.log_weights, sources, first, common_key, n)
    drawn = prior.source(posterior, which), posterior.at(which, standard)
    if particles is not None:
        used, gaussian, z, log_weights = particles
        chosen = choose_jointly(prior, log_weights, gaussian, first, common_key, n)
        drawn = jax.tree.map(partial(jnp.where, used), (gaussian[chosen], z[chosen]), drawn)
    return drawn_sites(program, prior, posterior, *drawn, common_key)


def drawn_sites(
    program: Program,
    prior: GaussianPrior,
    posterior: Gaussians,
    gaussian: Array,
    z: Array,
    common_key: Array,
) -> Values:
    """As `sites_at`, but with params from their whole posterior."""
    if prior.sample is None or not len(prior.params):
        return sites_at(program, prior, gaussian, z)
    key = jax.random.fold_in(common_key, 1)
    shifts, phis = drawn_params(prior, prior.sample, posterior, gaussian, key)
    return jax.vmap(program.values)(z + shifts, phis)


def choose_jointly(
    prior: GaussianPrior,
    log_weights: AnyArray,
    gaussian: AnyArray,
    key: Array,
    common_key: Array,
    n: int,
) -> Array:
    """Points, each from that `gaussian` of the prior. Tasks agree on its draw, not its tails."""
    draws, components = prior.body.log_weights.shape
    group = jnp.minimum(gaussian // components, draws)
    return choose_coupled(key, common_key, log_weights, group, draws, n)


def population_of(program: Program, prior: GaussianPrior) -> Atoms:
    """`Population.draws`, from the prior's sample, its standard errors or its draws."""
    body, phis = prior.body, prior.param_draws
    if prior.sample is not None:
        body, phis = prior.sample.components, prior.sample.params
    elif prior.mean_root is not None:
        body = jax.tree.map(lambda leaf: leaf.mean(axis=0, keepdims=True), body)
        shifts, phis = jnp.split(sigma_points(prior.mean_root), [program.size], axis=1)
        body, phis = take(body, np.zeros(len(shifts), int)), prior.params + phis
        body = body._replace(mean=body.mean + shifts[:, None])

    def of_component(component: Gaussians, phi: AnyArray) -> tuple[Array, Values]:
        which, standard, log_weights = (alone := take(component, None)).points(_POPULATION_POINTS)
        values = jax.vmap(program.values, (0, None))(alone.at(which, standard), phi)
        return log_weights + component.log_weights, values

    def of_draw(components: Gaussians, phi: AnyArray) -> Atoms:
        log_weights, values = merge_axes(jax.vmap(of_component, (0, None))(components, phi))
        return Atoms(jax.nn.log_softmax(log_weights), values)

    phis = jnp.tile(prior.params, (len(body.mean), 1)) if phis is None else phis
    return jax.vmap(of_draw)(body, phis)


def sites_at(program: Program, prior: GaussianPrior, gaussian: Array, z: Array) -> Values:
    """Points, each from that `gaussian` of the prior, as latents; and params if those vary."""
    if prior.has_one_phi:
        values = jax.vmap(program.values, (0, None))(z, prior.params)
        return {name: values[name] for name in program.latents}
    return jax.vmap(program.values)(z, jnp.asarray(prior.flat_params())[gaussian])
