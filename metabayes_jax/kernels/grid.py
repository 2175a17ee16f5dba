"""Posteriors and prior updates on a finite set of points, in log space.

A table holds each task's log-likelihood at each point. Where a function takes `counts`, they
say how many times each task counts, and 0 marks padding.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import logsumexp
from jax.typing import ArrayLike
from jaxtyping import Float

from .axes import impossible_if_undefined

LogLikelihoods = Float[Array, "task point"]
Weights = Float[Array, " point"]
Counts = Float[Array, " task"]
Point = TypeVar("Point")
Row = TypeVar("Row")

MAX_MOVE = 3.0  # the most that one mirror step changes a log-weight, before normalising
_HEADROOM = 20.0  # how far a weight may rise, in nats, before EM rescales its table


def grid_table(
    log_likelihood: Callable[[Point, Row], Array], points: Point, rows: Row
) -> LogLikelihoods:
    """Return the sum of `log_likelihood(point, row)` over each task's rows, at every point.

    `points` is a pytree of arrays led by a point axis, and `rows` one led by (task, row) axes.
    Rows are added one at a time, so no (task, row, point) array is made. NaN becomes -inf.

    Examples:
        >>> points, rows = jnp.array([0.0, 1.0]), jnp.array([[1.0, 2.0]])
        >>> print(mb.kernels.grid_table(lambda mean, y: -((y - mean) ** 2) / 2, points, rows))
        [[-2.5 -0.5]]
    """
    at_points = jax.vmap(jax.vmap(log_likelihood, (0, None)), (None, 0))
    by_row = jax.tree.map(lambda leaf: jnp.swapaxes(leaf, 0, 1), rows)
    like = jax.eval_shape(lambda: at_points(points, jax.tree.map(lambda leaf: leaf[0], by_row)))
    table, _ = jax.lax.scan(
        lambda table, row: (table + at_points(points, row), None), jnp.zeros_like(like), by_row
    )
    return impossible_if_undefined(table)


def grid_posterior(log_prior: Weights, table: LogLikelihoods) -> tuple[LogLikelihoods, Counts]:
    """Return each task's log-posterior over the points, and its log-evidence.

    Examples:
        >>> flat, table = jnp.log(jnp.full(2, 0.5)), jnp.log(jnp.array([[0.1, 0.3]]))
        >>> print(*(np.exp(part).round(3) for part in mb.kernels.grid_posterior(flat, table)))
        [[0.25 0.75]] [0.2]
    """
    joint = log_prior + table
    evidence = logsumexp(joint, axis=-1)
    return joint - evidence[..., None], evidence


def grid_em_step(log_prior: Weights, table: LogLikelihoods) -> Weights:
    """Return the log of the mean of the tasks' posteriors. It never lowers the evidence.

    Examples:
        >>> flat, table = jnp.log(jnp.full(2, 0.5)), jnp.log(jnp.array([[0.1, 0.3]]))
        >>> print(np.exp(mb.kernels.grid_em_step(flat, table)).round(3))
        [0.25 0.75]
    """
    return logsumexp(grid_posterior(log_prior, table)[0], axis=0) - jnp.log(len(table))


class _EMCarry(NamedTuple):
    steps: Array
    log_weights: Weights
    fitted: Counts  # each task's evidence, over that at the start
    trace: Array
    safe: Array  # whether the table's scaling still suits the weights


def em_steps(
    log_prior: Weights,
    table: LogLikelihoods,
    counts: Counts,
    steps: ArrayLike,
    gain: ArrayLike,
    most: int,
) -> tuple[Weights, Array, Array]:
    """Up to `steps` of `grid_em_step`, each at the cost of two matrix-vector products.

    The table is exponentiated once, scaled so that no task or point underflows. Stops early when
    a step gains under `gain` nats, or a weight outgrows that scaling.

    Returns:
        The log-prior; the evidence before the first step and after each, filled up with NaN to
        `most` + 1 entries; and whether the gain fell under `gain`.
    """
    real = counts > 0
    base = jnp.where(real, logsumexp(log_prior + table, axis=1), 0.0)
    relative = jnp.where(real[:, None], table - base[:, None], -jnp.inf)
    peak = relative.max(axis=0)
    scaled = jnp.exp(relative - jnp.where(peak > -jnp.inf, peak, 0.0))

    def fit(log_weights: Array) -> Array:
        return jnp.where(real, scaled @ jnp.exp(log_weights + peak), 1.0)

    def step(at: _EMCarry) -> _EMCarry:
        change = peak + jnp.log((counts / at.fitted) @ scaled / counts.sum())
        log_weights = at.log_weights + change
        safe, fitted = jnp.max(log_weights + peak) < _HEADROOM, fit(log_weights)
        risen = jax.lax.cond(
            safe,
            lambda: jnp.log(fitted),
            lambda: jnp.where(real, logsumexp(log_weights + table, axis=1) - base, 0.0),
        )
        trace = at.trace.at[at.steps + 1].set(counts @ risen)
        return _EMCarry(at.steps + 1, log_weights, fitted, trace, safe)

    def flat(at: _EMCarry) -> Array:
        return (at.steps > 0) & (at.trace[at.steps] - at.trace[at.steps - 1] < gain)

    trace = jnp.full(most + 1, jnp.nan).at[0].set(0.0)
    start = _EMCarry(jnp.array(0), log_prior, fit(log_prior), trace, jnp.array(True))
    end = jax.lax.while_loop(lambda at: (at.steps < steps) & at.safe & ~flat(at), step, start)
    return end.log_weights, end.trace + counts @ base, flat(end)


def grid_gradient(
    log_prior: Weights,
    table: LogLikelihoods,
    batch: LogLikelihoods,
    *,
    printed: bool = False,
    counts: Counts | None = None,
) -> tuple[Weights, Array]:
    """Return the gradient in the prior's weights of `sum_i <posterior_i, batch_i>`, and that sum.

    `table` adds up the log-likelihoods of all mini-batches so far, and `batch` is the latest.
    With `printed`, the posteriors' normalisers are held constant, as in the paper's equation 20.

    Examples:
        >>> flat, table = jnp.log(jnp.full(2, 0.5)), jnp.log(jnp.array([[0.1, 0.3]]))
        >>> print(mb.kernels.grid_gradient(flat, table, table)[0].round(2))
        [-0.41  0.41]
    """
    counts = jnp.ones(len(table)) if counts is None else counts
    log_posterior, evidence = grid_posterior(log_prior, table)
    batch = jnp.where(table > -jnp.inf, batch, 0.0)
    expected = jnp.sum(jnp.exp(log_posterior) * batch, axis=1)
    # Posterior over prior can reach 1 / prior, which overflows.
    ceiling = jnp.log(jnp.finfo(table.dtype).max) / 2
    ratio = jnp.exp(jnp.minimum(table - evidence[:, None], ceiling))
    return counts @ (ratio * (batch if printed else batch - expected[:, None])), counts @ expected


def grid_mirror_step(log_prior: Weights, gradient: Weights, step_size: ArrayLike = 1.0) -> Weights:
    """Return the log-prior after adding `step_size * gradient`, by at most 3, and normalising.

    Examples:
        >>> flat, gradient = jnp.log(jnp.full(2, 0.5)), jnp.log(jnp.array([1.0, 3.0]))
        >>> print(np.exp(mb.kernels.grid_mirror_step(flat, gradient)).round(3))
        [0.25 0.75]
    """
    return jax.nn.log_softmax(log_prior + jnp.clip(step_size * gradient, -MAX_MOVE, MAX_MOVE))


def smooth(
    places: Float[Array, "point latent"],
    log_volumes: Weights,
    groups: Array,
    centres: Float[Array, "block centre latent"],
    centre_groups: Array,
) -> Weights:
    """The sum of unit Gaussians, each normalised over the points in the group of its centre."""

    def add(weights: Array, block: tuple[Array, Array]) -> tuple[Array, None]:
        squares = sum((block[0][:, None, j] - places[:, j]) ** 2 for j in range(places.shape[1]))
        logits = jnp.where(block[1][:, None] == groups, log_volumes - squares / 2, -jnp.inf)
        kernel = jnp.exp(logits - logits.max(axis=1, keepdims=True))
        return weights + (1 / kernel.sum(axis=1)) @ kernel, None

    return jax.lax.scan(add, jnp.zeros(len(places)), (centres, centre_groups))[0]
