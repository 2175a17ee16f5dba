"""A zero as a censored row (the Tobit model), by expectation propagation.

A normal working row stands in for the knowledge that the latent target is at most zero. It matches
the mean and variance of that target given the other rows, and the slope of its likelihood in the
log of the task's scale.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import log_ndtr, logsumexp
from jax.scipy.stats import norm
from jaxtyping import Float

from ...data.tasks import Rows
from .components import PowerTransform
from .observations import Working, is_zero
from .posterior import TaskPosterior
from .process import Process

_LEAST_SHARE = 1e-6  # of a row's posterior precision that is not its own
_SCORES = (-20.0, 5.0)  # beyond these, a zero is as good as an exact row, or as no row


class _LeftOut(NamedTuple):
    """The latent target given the other rows, measured from zero, and over the task's scale."""

    mean: Float[Array, "row node"]
    variance: Float[Array, "row node"]


def start(ones: Float[Array, " row"]) -> Working:
    """Zeros do not yet count for the scale, which a run of equal rows would shrink to nothing."""
    return Working(ones, 0 * ones, 0 * ones)


def update(rows: Rows, old: Working, found: TaskPosterior, damping: Array | float) -> Working:
    assert old.response is not None and old.rows is not None
    v, left_out = found.coefficients, _left_out(old, found)
    scale = jnp.exp(v.log_scale @ v.weights)
    mean, variance = left_out.mean @ v.weights, left_out.variance @ v.weights
    score = jnp.clip(-mean / jnp.sqrt(variance), *_SCORES)
    hazard = jnp.exp(norm.logpdf(score) - log_ndtr(score))
    lost = (hazard * (hazard + score)).clip(max=0.998)  # the share of the variance, by truncation
    weight = lost / (1 - lost) / variance
    response = -scale * jnp.sqrt(variance) * (score + 1 / (hazard + score))
    count = hazard / (hazard + score) + hazard * score

    def damped(before: Array, after: Array) -> Array:
        return jnp.where(is_zero(rows), (1 - damping) * before + damping * after, before)

    precision = damped(old.weight, weight)
    response = damped(old.weight * old.response, weight * response) / precision
    return Working(precision, response, damped(old.rows, count.clip(0, 2)))


def correction(process: Process, rows: Rows, working: Working, found: TaskPosterior) -> Array:
    """Of the evidence. The mass at zero counts as a density, as it does in `Rectified`."""
    (mean, variance), v = _left_out(working, found), found.coefficients
    weight, response, count = (jnp.asarray(x)[:, None] for x in working)
    error = (response * jnp.exp(-v.log_scale) - mean) ** 2 / (variance + 1 / weight)
    stand_in = count * (norm.logpdf(0) - v.log_scale) - (error + jnp.log(variance + 1 / weight)) / 2
    real = log_ndtr(-mean / jnp.sqrt(variance)) - jnp.log(process.get(PowerTransform).resolution)
    ratios = logsumexp(jax.nn.log_softmax(v.log_terms) + real - stand_in, axis=1)
    return jnp.where(is_zero(rows), rows.weights * ratios, 0.0).sum()


def _left_out(working: Working, found: TaskPosterior) -> _LeftOut:
    assert working.response is not None
    (mean, variance, _), observed = found.marginals(), found.observed
    scale = jnp.exp(found.coefficients.log_scale)
    own = jnp.minimum(observed.weights, 1.0) / (observed.variance - observed.nugget)
    share = jnp.maximum(1 - own[:, None] * variance / scale**2, _LEAST_SHARE)
    mean = working.response[:, None] - (observed.response[:, None] - mean) / share
    return _LeftOut(mean / scale, variance / scale**2 / share + observed.noise[:, None])
