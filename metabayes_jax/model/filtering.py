"""Integrating out the latents of each row, in one pass over the rows.

For each discrete state, the filter keeps a weight and a normal distribution of the continuous one.
With no continuous state, that is the forward algorithm. With a linear-Gaussian step it is the
Kalman filter. Other steps are integrated by adaptive Gauss-Hermite quadrature, and the state keeps
their mean and covariance (assumed density filtering). Paths that meet in one discrete state are
merged in the same way (Kim, 1994).
"""

from collections.abc import Callable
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
from ..kernels.axes import product, take
from ..kernels.conditioning import conditional_root, transformed, weighted_moments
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

    `mean` and `covariance` are of its continuous state. For smoothing, that is followed by the
    state before it and by the row's noise.
    """

    log_weights: Float[Array, "state level"]
    mean: Float[Array, "state level size"]
    covariance: Float[Array, "state level size size"]


def log_likelihood(step: Step, values: Values, rows: Rows) -> Float[Array, " row"]:
    """Each row's, given the rows before it."""
    return filtered(step, values, rows, last_seen(rows))[0]


def last_seen(rows: Rows) -> Array:
    """Its position, or -1."""
    return jnp.where(rows.real, jnp.arange(len(rows.real)), -1).max()


def filtered(
    step: Step, values: Values, rows: Rows, last: Array | int, smoothing: bool = False
) -> tuple[Float[Array, " row"], Filtered, Transitions]:
    """For each row: its log-likelihood, the state before it, and its posterior.

    The state stays as it is after the row `last`, since a series may explode in its padding.
    """

    def one(before: Filtered, at: tuple[Array, Rows]) -> tuple[Filtered, tuple]:
        term, after, transitions = advance(step, values, before, at[1], smoothing)
        after = jax.tree.map(partial(jnp.where, at[0] <= last), after, before)
        return after, (term, before, transitions)

    by_row = jnp.arange(len(rows.real)), one_by_one(rows)
    if step.like.carry:  # computing a step again is faster than storing its many small arrays
        return jax.lax.scan(jax.checkpoint(one, prevent_cse=False), start(step), by_row)[1]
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
    step: Step, values: Values, before: Filtered, row: Rows, smoothing: bool = False
) -> tuple[Array, Filtered, Transitions]:
    """The row's log-likelihood, the state after it, and its posterior."""
    noise = jnp.zeros(step.like.noise.shape)

    def at(state: tuple[Carry, Array, Array], levels: Values) -> tuple[Transitions, Carry]:
        given = Given(values, row, noise, levels, state[0], before.first)
        integrated = _where_possible if step.may_rule_out else _integrated
        return integrated(step, given, *state[1:], smoothing)

    if not step.levels:
        found, carry = take(at(take(before[1:4], 0), {}), None)
        term, moments = found.log_weights[0], _of_state(found, step.state_size)
        after = Filtered(before.log_weights, carry, *moments, jnp.array(False))
        found = take(found._replace(log_weights=before.log_weights), None)
        return jnp.where(row.real[0], term, 0.0), after, found
    found, carry = jax.vmap(jax.vmap(at, (None, 0)), (0, None))(before[1:4], step.levels)
    log_weights = before.log_weights[:, None] + jnp.maximum(found.log_weights, _IMPOSSIBLE)
    found = found._replace(log_weights=log_weights - (term := logsumexp(log_weights)))
    term = jnp.where(term < _IMPOSSIBLE / 2, -jnp.inf, term)
    return jnp.where(row.real[0], term, 0.0), _merged(step, found, carry), found


def _of_state(found: Transitions, size: int) -> tuple[Array, Array]:
    return found.mean[..., :size], found.covariance[..., :size, :size]


def _merged(step: Step, found: Transitions, carry: Carry) -> Filtered:
    """The transitions that lead to each discrete state, as one normal distribution."""
    states = step.states

    def by_new_state(x: Array) -> Array:
        x = x.reshape(states, states, x.shape[1] // states, *x.shape[2:]).swapaxes(0, 1)
        return x.reshape(states, x.shape[1] * x.shape[2], *x.shape[3:])

    log_weights = by_new_state(found.log_weights)
    means, covariances = map(by_new_state, _of_state(found, step.state_size))
    shares = jax.nn.softmax(log_weights, axis=1)
    mean, between = jax.vmap(weighted_moments)(shares, means)
    within = (shares[..., None, None] * covariances).sum(axis=1)
    carry = [by_new_state(x)[:, 0] for x in carry]
    return Filtered(logsumexp(log_weights, 1), carry, mean, within + between, jnp.array(False))


def _where_possible(
    step: Step, given: Given, mean: Array, covariance: Array, smoothing: bool
) -> tuple[Transitions, Carry]:
    """`_integrated`, with no gradient from levels that the row rules out, as it would be NaN."""
    inputs, integrated = (given, mean, covariance), partial(_integrated, step, smoothing=smoothing)
    possible = integrated(*stop_gradient(inputs))[0].log_weights != -jnp.inf
    inputs = jax.tree.map(partial(jnp.where, possible), inputs, stop_gradient(inputs))
    found, carry = integrated(*inputs)
    moments = (jnp.where(possible, x, 0.0) for x in found[1:])
    return Transitions(jnp.where(possible, found.log_weights, _IMPOSSIBLE), *moments), carry


def _integrated(
    step: Step, given: Given, mean: Array, covariance: Array, smoothing: bool
) -> tuple[Transitions, Carry]:
    """Over the continuous state and the noise."""
    given = given._replace(carry=step.with_state(given.carry, mean))
    found = step(given)
    if not step.state_size + len(given.noise):
        return Transitions(found.log_density, mean, covariance), found.carry
    kept = partial(_kept, step, smoothing)
    if step.is_gaussian:
        return _kalman_update(step, given, mean, covariance, kept), found.carry
    return _by_quadrature(step, given, mean, covariance, kept), found.carry


def _kept(step: Step, smoothing: bool, given: Given, state: Array, noise: Array) -> Array:
    """What `Transitions` has the moments of."""
    later = step.state(step(step.at(given, state, noise)).carry)
    return jnp.concatenate([later, state, noise]) if smoothing else later


def _kalman_update(
    step: Step, given: Given, mean: Array, covariance: Array, kept: Callable[..., Array]
) -> Transitions:
    """The residuals are affine in the state and the noise, and are observed to be white noise."""

    def affine(state: Array, noise: Array) -> tuple[tuple[Array, Array], ...]:
        found = step.residuals(step.at(given, state, noise)), kept(given, state, noise)
        return found, found

    slopes, (residuals, centre) = jax.jacfwd(affine, (0, 1), has_aux=True)(mean, given.noise)

    def between(first: tuple[Array, Array], second: tuple[Array, Array]) -> Array:
        return product(first[0], product(second[0], covariance).T) + product(first[1], second[1].T)

    total = between(slopes[0], slopes[0]) + jnp.eye(len(residuals))
    precision, log_determinant = newton.invert(total)
    gain = product(cross := between(slopes[1], slopes[0]), precision)
    explained = (residuals * (residuals - product(precision, residuals))).sum()
    return Transitions(
        step(given).log_density + (explained - log_determinant) / 2,
        centre - product(gain, residuals),
        between(slopes[1], slopes[1]) - product(gain, cross.T),
    )


def _by_quadrature(
    step: Step, given: Given, mean: Array, covariance: Array, kept: Callable[..., Array]
) -> Transitions:
    """The state and the noise together are `w = centre + root @ s`, plus a remainder on which the
    row does not bear. So the nodes need span only `s`.
    """
    size, centre = len(mean), jnp.concatenate([mean, given.noise])

    def log_density(given: Given, centre: Array, root: Array, s: Array) -> Array:
        state, noise = jnp.split(centre + product(root, s), [size])
        return step(step.at(given, state, noise)).log_density - (s**2).sum() / 2

    def kept_at(w: Array) -> Array:
        return kept(given, w[:size], w[size:])

    directions = jnp.eye(len(centre))
    if step.dimension < len(centre):
        directions = jax.jacfwd(lambda w: step.combinations(step.at(given, w[:size], w[size:])))(
            centre
        )
    covariance = jnp.eye(len(centre)).at[:size, :size].set(covariance)
    root, remainder = conditional_root(covariance, directions)
    held = partial(log_density, *stop_gradient((given, centre, root)))
    nodes, log_weights = _adapted_nodes(held, step.dimension)
    log_weights += jax.vmap(partial(log_density, given, centre, root))(nodes)
    weights = jnp.exp(log_weights - (log_evidence := logsumexp(log_weights)))
    mean, covariance = weighted_moments(weights, jax.vmap(kept_at)(centre + product(nodes, root.T)))
    if step.dimension < len(centre):
        covariance += transformed(jax.jacfwd(kept_at)(centre), remainder)
    return Transitions(log_evidence, mean, covariance)


def _adapted_nodes(log_density: Callable[[Array], Array], size: int) -> tuple[Array, Array]:
    """About the mode, with log-weights for the integral of the density over `(2 pi)^(size/2)`."""
    standard, weights = map(jnp.asarray, normal_rule(size))
    if not size:
        return standard, jnp.log(weights)
    mode = newton.ascend(log_density, jnp.zeros(size), None, _NEWTON_STEPS, _NEWTON_GAIN)[0]
    root = conditional_root(mode.covariance, jnp.eye(size))[0]
    log_weights = jnp.log(weights) + (standard**2).sum(axis=1) / 2 + jnp.log(jnp.diag(root)).sum()
    return mode.position + product(standard, root.T), log_weights
