"""A task's rows as a Gaussian likelihood, whatever their family."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from ...data.tasks import Rows
from .process import Process


class Working(NamedTuple):
    """The Gaussian rows that stand in for a likelihood which is not Gaussian.

    Attributes:
        weight: Multiplies the precision of Student-t noise. Under a link, and for a censored
            zero, it is the precision.
        response: Under a link, the working response of iteratively reweighted least squares. For a
            censored zero, how far its working response lies above zero on the model's scale.
        rows: How many rows a censored zero counts as, in the evidence for the task's scale.
    """

    weight: Float[Array, " row"]
    response: Float[Array, " row"] | None = None
    rows: Float[Array, " row"] | None = None


def with_kind(rows: Rows, kind: Array) -> Rows:
    return rows._replace(columns=rows.columns | {"kind": jnp.full(len(rows.real), kind)})


class Observed(NamedTuple):
    """Rows as a Gaussian likelihood.

    Attributes:
        log_jacobian: With what the `weights` add, which is no function of the linear predictor.
        nugget: The variance of the linear predictor's own white noise.
        noise: That of the observation about the linear predictor, before any `Working` weight.
            Under a link it is the overdispersion, and part of the nugget.
        variance: All that is white noise in one row. The filter takes it over the row's weight.
        rows: How many there are, in the evidence for the task's scale.
    """

    response: Array
    log_jacobian: Array
    nugget: Array
    noise: Array
    variance: Array
    weights: Array
    rows: Array


def observe(
    process: Process, rows: Rows, working: Working | None, nugget: Array | float
) -> Observed:
    white, seen = process.white_noise(rows.columns), rows.real
    nugget, counts = jnp.asarray(nugget), rows.weights * 1.0
    if process.terms.noise is None:
        assert working is not None and working.response is not None
        response, nugget = jnp.where(seen, working.response, 0.0), nugget + white
        log_jacobian, variance = jnp.zeros_like(white), nugget + 1 / working.weight
    else:
        transformed = process.transformed(rows.columns)
        response, log_jacobian = (jnp.where(seen, x, 0.0) for x in transformed)
        variance = nugget + white
    if working and process.terms.censored_zeros:
        assert working.response is not None and working.rows is not None
        zero = is_zero(rows)
        response += jnp.where(zero, working.response, 0.0)
        variance += jnp.where(zero, 1 / working.weight, 0.0)
        log_jacobian, counts = ~zero * log_jacobian, jnp.where(zero, working.rows, 1.0) * counts
    elif working and process.terms.noise:
        variance = nugget + white / working.weight
    weights = jnp.ones(())
    if rows.frequencies is not None:
        weights = jnp.where(seen, rows.frequencies, 1.0)
        log_jacobian *= weights
        log_jacobian -= ((weights - 1) * jnp.log(variance) + jnp.log(weights)) / 2
    return Observed(response, log_jacobian.sum(), nugget, white, variance, weights, counts.sum())


def is_zero(rows: Rows) -> Array:
    return rows.real & (rows.columns["y"] == 0)


def in_time_order(rows: Rows) -> tuple[Rows, Array]:
    """The rows, and where each has gone."""
    if "time" not in rows.columns:
        return rows, jnp.arange(len(rows.real))
    order = jnp.argsort(rows.columns["time"])
    return rows.at(order), jnp.argsort(order)
