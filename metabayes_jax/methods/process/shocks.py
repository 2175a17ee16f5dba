"""Finding a task's one-off shocks and level shifts, and allowing for future ones.

The search is greedy, as in Chen and Liu (1993). Each pass adds a shock at the rows where one is
more likely than not, and more likely than at any row nearby.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logsumexp, xlogy
from jaxtyping import Float

from ...data.tasks import Rows
from ...kernels import kalman
from ...kernels.axes import normals
from .components import Shocks
from .posterior import Marginals, TaskPosterior
from .process import Process

# A shock's SD is one of these multiples of the typical one, with these chances.
_WIDTHS = np.array([[1.0, 4.0, 16.0], [0.9, 0.08, 0.02]])
_NEARBY = 12  # rows on each side
_LEAD = 1 / 8  # of a task's span: a typical forecast's


class FoundShocks(NamedTuple):
    """The first axis has the one-off shocks, and then the level shifts.

    At a task's last row the two cannot be told apart, so a row has a share of each.

    Attributes:
        log_sizes: Of the estimates, in the units of `Shocks.sizes`.
        log_prior: Of these shocks at the rows seen, with the entropy of the shares.
    """

    shares: Float[Array, "2 row"]
    variances: Float[Array, "2 row"]
    log_sizes: Float[Array, "2 row"]
    log_prior: Array

    @classmethod
    def none(cls, process: Process, rows: Rows) -> Self:
        zeros, rate = jnp.zeros((2, len(rows.real))), process.get(Shocks).rates.sum()
        return cls(zeros, zeros, zeros, rows.real.sum() * jnp.log1p(-rate))

    def added_to(self, rows: Rows) -> Rows:
        column = jnp.column_stack([self.variances[0], jnp.cumsum(self.variances[1])])
        return rows._replace(columns=rows.columns | {"shocks": column})

    def extended(
        self, process: Process, rows: Rows, found: TaskPosterior, wanted: Array
    ) -> tuple[Self, Array]:
        """After one more pass if that is `wanted`, and whether it added any."""
        shocks, unit = process.get(Shocks), _unit(process, rows)
        score, information = _scores(found)
        widths, chances = _WIDTHS.copy()[..., None, None]
        variances = widths**2 * shocks.sizes[:, None] ** 2 * unit
        ratios = 1 + variances * information
        log_factors = np.log(chances) + (score**2 * variances / ratios - jnp.log(ratios)) / 2
        log_odds = jnp.log(shocks.rates / (1 - shocks.rates.sum()))[:, None]
        # A shift at the first row would only be another level.
        possible = jnp.stack([rows.real, jnp.cumsum(rows.real) > 1])
        posterior_odds = jnp.where(possible, log_odds + logsumexp(log_factors, axis=0), -1e3)
        either = logsumexp(posterior_odds, axis=0)
        either = jnp.where(wanted & rows.real & ~self.shares.any(axis=0), either, 0.0)
        nearby = jax.lax.reduce_window(either, 0.0, jax.lax.max, (2 * _NEARBY + 1,), (1,), "SAME")
        shares = ((either > 0) & (either == nearby)) * jax.nn.softmax(posterior_odds, axis=0)
        widths_given = jax.nn.softmax(log_factors, axis=0)
        variance = jnp.exp((widths_given * jnp.log(variances)).sum(axis=0))
        of_widths = (xlogy(widths_given, chances) - xlogy(widths_given, widths_given)).sum(axis=0)
        log_prior = (shares * (log_odds + of_widths) - xlogy(shares, shares)).sum()
        log_sizes = jnp.log(score**2 / information**2 / unit + 1.0) / 2
        added = shares, shares * variance / _attribute_variance(process, rows), shares * log_sizes
        return type(self)(*map(jnp.add, self, (*added, log_prior))), shares.any()


def _scores(found: TaskPosterior) -> tuple[Float[Array, "2 row"], Float[Array, "2 row"]]:
    """The score and information of each shock, with the task's coefficients integrated out.

    They are in the units of a task of scale 1.
    """
    v, response = found.coefficients, found.observed.response - found.offset
    columns = jnp.column_stack([found.design, response])
    scores, information = kalman.interventions(found.errors, found.seen, columns)
    design, scale = scores[..., :-1], jnp.exp(v.log_scale)
    score = (scores[..., -1:] - jax.vmap(v.means)(design)) / scale @ v.weights
    left = information - jax.vmap(v.variances)(design) / scale**2 @ v.weights
    return score, jnp.maximum(left, 1e-3 * information + 1e-12)


def _attribute_variance(process: Process, rows: Rows) -> Float[Array, " row"]:
    return jnp.exp(2 * process.log_scale(process.inputs(rows.columns)))


def _unit(process: Process, rows: Rows) -> Array:
    """The variance of a forecast one gap ahead, for a task of scale 1. A link has its own unit."""
    if process.terms.noise is None:
        return jnp.full(len(rows.real), 0.25)
    plain = {name: column for name, column in rows.columns.items() if name != "shocks"}
    serial = process.forecast_variance(jnp.asarray(process.get(Shocks).gap))
    return process.white_noise(plain) + _attribute_variance(process, rows) * serial


def _ahead(process: Process, rows: Rows, found: TaskPosterior) -> tuple[Array, Array]:
    """The variance of each shock at each row; and the gaps from the last row seen to that row."""
    shocks, v = process.get(Shocks), found.coefficients
    unit = _unit(process, rows) * (jnp.exp(2 * v.log_scale) @ v.weights)
    lead = jnp.where(found.seen.any(), jnp.maximum(found.time - found.latest, 0.0), 0.0)
    return shocks.sizes[:, None] ** 2 * unit, lead / shocks.gap


def in_marginals(
    process: Process, rows: Rows, found: TaskPosterior, marginals: Marginals
) -> tuple[Marginals, Float[Array, " node+1"]]:
    """With one more node, for a row that has had a shock; and the nodes' log-weights.

    Its weight is the chance of that in a typical forecast. All shocks have the typical size.
    """
    shocks, v = process.get(Shocks), found.coefficients
    (one_off, shift), gaps = _ahead(process, rows, found)
    chance = -jnp.expm1(-shocks.rates[0] - shocks.rates[1] * _LEAD * shocks.span / shocks.gap)
    one_off, shift = one_off * shocks.rates[0] / chance, shift * shocks.rates[1] * gaps / chance
    mean, variance, noise = (x @ v.weights for x in marginals)
    variance += (marginals.mean - mean[:, None]) ** 2 @ v.weights + shift
    shocked = mean, variance + (process.terms.noise is None) * one_off, noise + one_off
    log_weights = jnp.append(jax.nn.log_softmax(v.log_terms) + jnp.log1p(-chance), jnp.log(chance))
    return Marginals(*map(jnp.column_stack, zip(marginals, shocked))), log_weights


def in_draws(
    process: Process, rows: Rows, found: TaskPosterior, draws: tuple[Array, Array], key: Array
) -> tuple[Float[Array, "row draw"], Float[Array, "row draw"]]:
    """The linear predictor and the variance of the noise, with shocks drawn for them."""
    (predictor, noise), rates, keys = draws, process.get(Shocks).rates, jax.random.split(key)
    (one_off, shift), gaps = _ahead(process, rows, found)
    uniform = jax.random.uniform(keys[0], (2, *predictor.shape), jnp.float32)
    shifted = uniform[1] < -jnp.expm1(-rates[1] * jnp.diff(gaps, prepend=0.0))[:, None]
    steps = shifted * jnp.sqrt(shift)[:, None] * normals(keys[1], predictor.shape)
    return predictor + steps.cumsum(axis=0), noise + (uniform[0] < rates[0]) * one_off[:, None]
