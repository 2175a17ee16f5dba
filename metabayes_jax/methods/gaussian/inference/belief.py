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
from ....kernels.axes import AnyArray, choose_coupled
from ....model.program import Program
from ....model.sites import Values
from ...predictor import Columns, Predictor, Stack
from ...results import Atoms
from ..prior import GaussianPrior, join
from .param_draws import drawn_params

_FEW_ATOMS = 64  # a density that rests on fewer may be off by a few hundredths of a nat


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

    An exact one has a further axis, of the noise's nodes, and its `root` is for the coefficients.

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


def points_of(belief: GaussianBelief, n: int) -> tuple[Array, Array, Array]:
    """`n` points of a belief: each one's Gaussian of the prior, its `z` and its log-weight."""
    which, standard, log_weights = (posterior := belief.flat()).points(n)
    own = which, posterior.at(which, standard), log_weights
    if (particles := belief.particles) is None:
        return own
    return jax.tree.map(partial(jnp.where, particles.used), particles[1:], own)


def sites_at(program: Program, prior: GaussianPrior, gaussian: Array, z: Array) -> Values:
    """Points, each from that `gaussian` of the prior, as latents; and params if those vary."""
    if prior.has_one_phi:
        values = jax.vmap(program.values, (0, None))(z, prior.params)
        return {name: values[name] for name in program.latents}
    return jax.vmap(program.values)(z, jnp.asarray(prior.flat_params())[gaussian])


class GaussianPredictor(Predictor):
    state: GaussianPrior
    belief: GaussianBelief

    def draw(self, key: Array, common: Array, n: int) -> Values:
        """With the params from their whole posterior, if the prior has a sample of that."""
        program, prior = self.program, self.state
        gaussian, z = self._draw_latents(key, common, n)
        if prior.sample is None or not len(prior.params):
            draws = sites_at(program, prior, gaussian, z)
        else:
            shared = jax.random.fold_in(common, 1)
            shifts, phis = drawn_params(prior, prior.sample, self._gaussians(), gaussian, shared)
            draws = jax.vmap(program.values)(z + shifts, phis)
        return or_written(program, prior, self.belief, Atoms.equal(draws, n), key).values

    def joint_predictive(
        self, columns: Columns, target: str, key: Array, common: Array, n: int
    ) -> Stack:
        return self.distributions(self.draw(key, common, n), columns, target)

    def poorly_sampled(self, sample_size: Array) -> Array | bool:
        # Random draws of a written prior are noisier than quasi-random ones.
        from_written = self.belief.from_written
        return (sample_size < _FEW_ATOMS) | (False if from_written is None else from_written)

    def log_importance(self) -> Array | None:
        return self.belief.log_importance

    def _gaussians(self) -> Gaussians:
        return self.belief.flat()

    def _draw_latents(self, key: Array, common: Array, n: int) -> tuple[Array, Array]:
        """Each draw's Gaussian of the prior, and its `z`."""
        prior, posterior = self.state, self._gaussians()
        first, second = jax.random.split(key)
        standard = jax.random.normal(second, (n, self.program.size), posterior.mean.dtype)
        sources = prior.source(posterior, np.arange(len(posterior.mean)))
        which = self._choose(posterior.log_weights, sources, first, common, n)
        drawn = prior.source(posterior, which), posterior.at(which, standard)
        if self.belief.particles is None:
            return drawn
        used, gaussian, z, log_weights = self.belief.particles
        chosen = self._choose(log_weights, gaussian, first, common, n)
        return jax.tree.map(partial(jnp.where, used), (gaussian[chosen], z[chosen]), drawn)

    def _choose(
        self, log_weights: AnyArray, gaussian: AnyArray, key: Array, common: Array, n: int
    ) -> Array:
        """Points, each from that `gaussian` of the prior. Tasks agree on draws, not on tails."""
        draws, components = self.state.body.log_weights.shape
        group = jnp.minimum(gaussian // components, draws)
        return choose_coupled(key, common, log_weights, group, draws, n)
