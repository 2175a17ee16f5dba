"""The prior of greatest evidence on a finite set of points, by Newton steps on a working set.

With `f = L @ w` for M tasks and `g = L.T @ (1 / f) / M`, no prior beats `w` by more than
`M * log(max(g))` nats. Few weights are positive at the optimum, so each step solves a small
non-negative quadratic programme over those points and the peaks of `g`. SciPy's L-BFGS-B takes
about 80 times as long, and stops short (`python -m experiments.optimisers`).
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import cho_solve
from jax.typing import ArrayLike

from .axes import AnyArray, ArrayT
from .grid import Counts, LogLikelihoods, Weights

_FIRST_SIZE, _LAST_SIZE = 32, 2048  # of the working set, which grows fourfold when it fills


class Problem(NamedTuple):
    columns: Array  # scaled likelihoods by (point, task), with their mean as a last point
    counts: Counts
    offset: Array  # the log-evidence that the scaling took away
    tolerance: Array  # of the gap; no less than rounding allows


class Solution(NamedTuple):
    weights: Array  # one for each point, and last the share of the uniform prior
    fitted: Array  # `f`, scaled
    gradient: Array  # `g`
    log_evidence: Array  # less the problem's `offset`
    gap: Array  # the duality gap, a bound on the nats still to be gained


def grid_optimum(
    table: LogLikelihoods, *, tolerance: float = 1e-3, steps: int = 200
) -> tuple[Weights, Array]:
    """Return the weights that maximise the evidence, and a bound on how many nats they fall short.

    Stops when the bound is under `tolerance`, or after `steps` Newton steps. Use float64 for
    a tight bound: rounding alone adds about ten units in the last place for each task.

    Examples:
        >>> table = jnp.log(jnp.array([[0.9, 0.1], [0.1, 0.9]]))
        >>> print(mb.kernels.grid_optimum(table)[0].round(2))
        [0.5 0.5]
    """
    counts, uniform = jnp.ones(len(table)), jnp.zeros(table.shape[1] + 1).at[-1].set(1.0)
    problem, iterate = set_up(table, counts, tolerance, uniform)

    def unfinished(size: int, carry: tuple[Solution, int]) -> Array:
        iterate, taken = carry
        return (iterate.gap > problem.tolerance) & (taken < steps) & has_room(iterate.weights, size)

    def step(size: int, carry: tuple[Solution, int]) -> tuple[Solution, int]:
        return newton_step(problem, carry[0], size), carry[1] + 1

    carry = iterate, 0
    for size in working_sizes(table.shape[1]):
        carry = jax.lax.while_loop(partial(unfinished, size), partial(step, size), carry)
    return without_uniform(carry[0].weights), carry[0].gap


def set_up(
    table: LogLikelihoods, counts: Counts, tolerance: ArrayLike, weights: Array
) -> tuple[Problem, Solution]:
    """The problem, and the iterate at `weights`."""
    scale = table.max(axis=1)
    columns = jnp.exp(table - scale[:, None])
    columns = jnp.concatenate([columns, columns.mean(axis=1, keepdims=True)], axis=1).T
    rounding = 32 * jnp.finfo(counts.dtype).eps * counts.sum()
    problem = Problem(columns, counts, counts @ scale, jnp.maximum(tolerance, rounding))
    return problem, _evaluate(problem, weights, weights @ columns)


def without_uniform(weights: ArrayT) -> ArrayT:
    """The weights with the uniform prior's share divided among the points."""
    return weights[:-1] + weights[-1] / (len(weights) - 1)


def working_sizes(points: int) -> list[int]:
    sizes = [_FIRST_SIZE]
    while sizes[-1] < min(points + 1, _LAST_SIZE):
        sizes.append(4 * sizes[-1])
    sizes[-1] = min(sizes[-1], points + 1)
    return sizes[:-2] + sizes[-1:] if len(sizes) > 2 and sizes[-1] < 2 * sizes[-2] else sizes


def has_room(weights: AnyArray, size: int) -> AnyArray:
    return (size >= min(len(weights), _LAST_SIZE)) | ((weights > 0).sum() < size - size // 8)


def _evaluate(problem: Problem, weights: Array, fitted: Array) -> Solution:
    counts = problem.counts
    fitted = jnp.where(counts > 0, fitted, 1.0)
    gradient = problem.columns @ (counts / fitted) / counts.sum()
    gap = counts.sum() * jnp.log(jnp.maximum(gradient.max(), 1.0))
    return Solution(weights, fitted, gradient, counts @ jnp.log(fitted), gap)


def newton_step(problem: Problem, iterate: Solution, size: int) -> Solution:
    counts = problem.counts
    chosen, shares = _working_set(iterate, size), counts / counts.sum()
    weights, gradient = iterate.weights[chosen], iterate.gradient[chosen]
    ratios = problem.columns[chosen] * (jnp.sqrt(shares) / iterate.fitted)
    move = _quadratic_step(ratios @ ratios.T, gradient - 1, weights)
    unit = jnp.where(counts > 0, jax.lax.rsqrt(shares), 0.0)
    change = (move @ ratios) * unit

    def too_long(length: Array) -> Array:
        gain = shares @ jnp.log1p(length * change) - length * move.sum()
        return ~(gain >= 0.01 * length * (move @ (gradient - 1))) & (length > 1e-6)

    # The quadratic model undervalues a task that few points fit, and may drop them all.
    longest = jnp.where(change.min() < -0.999, -0.9 / change.min(), 1.0)
    length = jax.lax.while_loop(too_long, lambda length: length / 2, longest)
    weights = jnp.maximum(weights + length * move, 0.0)
    # An EM step normalises, and restores at once a weight that Newton steps only double.
    weights *= ratios @ (jnp.sqrt(shares) / (1 + length * change))
    weights /= weights.sum()
    fitted = (weights @ ratios) * unit * iterate.fitted
    return _evaluate(problem, jnp.zeros_like(iterate.weights).at[chosen].set(weights), fitted)


def _working_set(iterate: Solution, size: int) -> Array:
    """The points in use, then the peaks of the gradient, then its other high points."""
    gradient, n = iterate.gradient, len(iterate.gradient)
    # One peak from each segment of points, or all would lie near the highest.
    segments = jnp.pad(gradient, (0, -n % size)).reshape(size, -1)
    best = (segments == segments.max(axis=1, keepdims=True)).ravel()[:n]
    padded = jnp.pad(gradient[:-1], (1, 2))
    peak = best & (gradient >= padded[:-2]) & (gradient >= padded[2:]) & (gradient > 1)
    rank = jnp.where(iterate.weights > 0, 2, peak.at[jnp.argmax(gradient)].set(True))
    return jnp.lexsort((-gradient, -rank))[:size]


def _quadratic_step(hessian: Array, gradient: Array, weights: Array) -> Array:
    """Maximise `gradient @ d - d @ hessian @ d / 2` with `weights + d >= 0`, by active sets."""
    eps, n = jnp.finfo(hessian.dtype).eps, len(weights)
    scale = jax.lax.rsqrt(jnp.maximum(jnp.diag(hessian), eps))
    hessian = hessian * scale * scale[:, None] + jnp.eye(n) * 4 * n * eps
    gradient, floor = gradient * scale, -weights / scale

    def pivot(carry: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        i, move, free, _ = carry
        root = jnp.linalg.cholesky(jnp.where(free & free[:, None], hessian, jnp.eye(n)))
        direction = cho_solve((root, True), jnp.where(free, gradient - hessian @ move, 0.0))
        to_bound = jnp.where(direction < 0, (floor - move) / direction, jnp.inf)
        blocked = (to_bound == to_bound.min()) & (to_bound < 1)
        move = jnp.where(blocked, floor, move + jnp.minimum(to_bound.min(), 1.0) * direction)
        multiplier = jnp.where(free | blocked.any(), 0.0, gradient - hessian @ move)
        released = (jnp.arange(n) == jnp.argmax(multiplier)) & (multiplier > 8 * eps)
        return i + 1, move, (free & ~blocked) | released, blocked.any() | released.any()

    start = (jnp.array(0), jnp.zeros(n), weights > 0, jnp.array(True))
    _, move, free, _ = jax.lax.while_loop(lambda c: c[3] & (c[0] < 4 * n), pivot, start)
    return jnp.where(free, move * scale, -weights)
