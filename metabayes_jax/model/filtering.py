"""Integrating out the latents of each row, in one pass over the rows.

For each discrete state, the filter keeps a weight and a normal distribution of the continuous one.
With no continuous state, that is the forward algorithm. With a linear-Gaussian step it is the
Kalman filter. Other steps are integrated by adaptive Gauss-Hermite quadrature, and the state keeps
their mean and covariance (assumed density filtering). Paths that meet in one discrete state are
merged in the same way (Kim, 1994).
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient
from jax.scipy.special import logsumexp
from jaxtyping import Float

from ..data.tasks import Rows
from ..kernels import newton
from ..kernels.axes import take
from ..kernels.conditioning import conditional_root, weighted_moments
from ..kernels.normal_points import normal_rule
from .recursions import Carry
from .sites import Values
from .step import Given, Step

_IMPOSSIBLE = -1e30  # a log-weight, since minus infinity has no gradient
_NEWTON_STEPS, _NEWTON_GAIN = 40, 1e-6


class Filtered(NamedTuple):
    """What the rows so far say of the state. All but `first` are led by the discrete state."""

    log_weights: Float[Array, " state"]
    carry: Carry
    mean: Float[Array, "state size"]
    covariance: Float[Array, "state size size"]
    first: Array


class Transitions(NamedTuple):
    """One row's posterior, led by the discrete state before it and by its own joint level.

    `mean` and `covariance` are of its continuous state, the state before it, and its noise.
    """

    log_weights: Float[Array, "state level"]
    mean: Float[Array, "state level joint"]
    covariance: Float[Array, "state level joint joint"]


def log_likelihood(step: Step, values: Values, rows: Rows) -> Float[Array, " row"]:
    """Each row's, given the rows before it."""
    return filtered(step, values, rows, last_seen(rows))[0]


def last_seen(rows: Rows) -> Array:
    """Its position, or -1."""
    return jnp.where(rows.real, jnp.arange(len(rows.real)), -1).max()


def filtered(
    step: Step, values: Values, rows: Rows, last: Array | int
) -> tuple[Float[Array, " row"], Filtered, Transitions]:
    """For each row: its log-likelihood, the state before it, and its posterior.

    The state stays as it is after the row `last`, since a series may explode in its padding.
    """

    def one(before: Filtered, at: tuple[Array, Rows]) -> tuple[Filtered, tuple]:
        term, after, transitions = advance(step, values, before, at[1])
        after = jax.tree.map(partial(jnp.where, at[0] <= last), after, before)
        return after, (term, before, transitions)

    by_row = jnp.arange(len(rows.real)), one_by_one(rows)
    if step.like.carry:
        return jax.lax.scan(one, start(step), by_row)[1]
    return jax.vmap(partial(one, start(step)))(by_row)[1]


def one_by_one(rows: Rows) -> Rows:
    """Each row as a task of its own."""
    return rows._replace(unknown=None).at(np.s_[:, None])


def start(step: Step) -> Filtered:
    """Before the first row, which has the model's own start in place of this carry."""
    states, size = step.states, step.state_size
    carry = [jnp.zeros((states, *like.shape), like.dtype) for like in step.like.carry]
    moments = jnp.zeros((states, size)), jnp.zeros((states, size, size))
    return Filtered(jnp.full(states, -np.log(states), float), carry, *moments, jnp.array(True))


def advance(
    step: Step, values: Values, before: Filtered, row: Rows
) -> tuple[Array, Filtered, Transitions]:
    """The row's log-likelihood, the state after it, and its posterior."""

    def from_state(carry: Carry, mean: Array, covariance: Array) -> tuple[Transitions, Carry]:
        def at(levels: Values) -> tuple[Transitions, Carry]:
            given = Given(
                values, row, jnp.zeros(step.like.noise.shape), levels, carry, before.first
            )
            return _where_possible(step, given, mean, covariance)

        return jax.vmap(at)(step.levels) if step.levels else take(at({}), None)

    found, carry = jax.vmap(from_state)(before.carry, before.mean, before.covariance)
    log_weights = before.log_weights[:, None] + found.log_weights
    term = logsumexp(log_weights)
    found = found._replace(log_weights=jnp.maximum(log_weights - term, _IMPOSSIBLE))
    states, size = step.states, step.state_size

    def by_new_state(x: Array) -> Array:
        x = x.reshape(states, states, x.shape[1] // states, *x.shape[2:]).swapaxes(0, 1)
        return x.reshape(states, x.shape[1] * x.shape[2], *x.shape[3:])

    log_weights, means, covariances = map(by_new_state, found)
    shares = jax.nn.softmax(log_weights, axis=1)
    mean, between = jax.vmap(weighted_moments)(shares, means[..., :size])
    within = (shares[..., None, None] * covariances[..., :size, :size]).sum(axis=1)
    carry = [by_new_state(x)[:, 0] for x in carry]
    after = Filtered(logsumexp(log_weights, 1), carry, mean, within + between, jnp.array(False))
    term = jnp.where(term < _IMPOSSIBLE / 2, -jnp.inf, term)
    return jnp.where(row.real[0], term, 0.0), after, found


def _where_possible(
    step: Step, given: Given, mean: Array, covariance: Array
) -> tuple[Transitions, Carry]:
    """`_integrated`, with no gradient from levels that the row rules out, as it would be NaN."""
    inputs = given, mean, covariance
    if step.levels:
        possible = _integrated(step, *stop_gradient(inputs))[0].log_weights != -jnp.inf
        inputs = jax.tree.map(partial(jnp.where, possible), inputs, stop_gradient(inputs))
    found, carry = _integrated(step, *inputs)
    possible = found.log_weights != -jnp.inf
    moments = (jnp.where(possible, x, 0.0) for x in found[1:])
    return Transitions(jnp.where(possible, found.log_weights, _IMPOSSIBLE), *moments), carry


def _integrated(
    step: Step, given: Given, mean: Array, covariance: Array
) -> tuple[Transitions, Carry]:
    """Over the continuous state and the noise, which together are `w`."""
    size, noise = len(mean), len(given.noise)

    def at(given: Given, w: Array) -> Given:
        return given._replace(carry=step.with_state(given.carry, w[:size]), noise=w[size:])

    def log_density(given: Given, centre: Array, root: Array, s: Array) -> Array:
        found = step(at(given, centre + root @ s))
        return found.log_prior + found.log_likelihood - s @ s / 2

    def state(w: Array) -> Array:
        return step.state(step(at(given, w)).carry)

    centre = jnp.concatenate([mean, jnp.zeros(noise)])
    covariance = jax.scipy.linalg.block_diag(covariance, jnp.eye(noise)) if size else jnp.eye(noise)
    directions = jnp.eye(len(centre))
    if step.dimension < len(centre):
        directions = jax.jacfwd(lambda w: step.combinations(at(given, w)))(centre)
    # The row bears on `w` only through `s`, where `w = centre + root @ s` plus a remainder.
    root, remainder = conditional_root(covariance, directions)
    density, origin = partial(log_density, given, centre, root), jnp.zeros(step.dimension)
    carry = step(at(given, centre)).carry
    if not step.dimension:
        log_evidence, shift, spread = density(origin), origin, jnp.zeros((0, 0))
    elif step.is_gaussian:
        _, gradient, curvature = newton.expand(density, origin)
        spread, log_determinant = newton.invert(curvature)
        shift = spread @ gradient
        log_evidence = density(shift) - log_determinant / 2
    else:
        held = partial(log_density, *stop_gradient((given, centre, root)))
        nodes, log_weights = _adapted_nodes(held, origin)
        log_weights += jax.vmap(density)(nodes)
        log_evidence, weights = logsumexp(log_weights), jax.nn.softmax(log_weights)
        if not step.is_affine:
            w = centre + nodes @ root.T
            joint = weighted_moments(weights, jnp.hstack([jax.vmap(state)(w), w]))
            return Transitions(log_evidence, *joint), carry
        shift, spread = weighted_moments(weights, nodes)
    w, slopes = centre + root @ shift, jnp.vstack([jax.jacfwd(state)(centre), jnp.eye(len(centre))])
    covariance = slopes @ (remainder + root @ spread @ root.T) @ slopes.T
    return Transitions(log_evidence, jnp.concatenate([state(w), w]), covariance), carry


def _adapted_nodes(log_density: partial[Array], origin: Array) -> tuple[Array, Array]:
    """About the mode, with log-weights for the integral of the density over `(2 pi)^(k/2)`."""
    mode = newton.ascend(log_density, origin, None, _NEWTON_STEPS, _NEWTON_GAIN)[0]
    root = conditional_root(mode.covariance, jnp.eye(len(origin)))[0]
    standard, weights = normal_rule(len(origin))
    log_weights = np.log(weights) + (standard**2).sum(axis=1) / 2
    return mode.position + standard @ root.T, log_weights + jnp.log(jnp.diag(root)).sum()
