"""Learning the params on a grid, without a gradient through the whole table."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logsumexp

from ...data.chunks import Chunk, chunks, map_tasks, preload, sum_chunks
from ...data.tasks import Rows
from ...fitting.mixed.factors import FEW_PARAMS
from ...kernels.axes import AnyArray, systematic, take
from ...model.program import Program
from ...model.sites import Values
from ...runtime.compilation import jit
from ...runtime.devices import agreed, total
from ...runtime.optimisation import minimize
from .calibration import grid_tail
from .points import log_likelihood_at
from .table import LikelihoodTable

_DRAWS = (32, 256)  # the least and most points that stand for a posterior
_DRAWN_ROWS = 2**17  # draws times rows, where that leaves enough draws
_NEGLIGIBLE = 1e-4  # nats
_NORMAL_STEPS = 5  # of EM


class PosteriorPoints(NamedTuple):
    """The grid points that stand for each task's posterior, led by (task, draw).

    Attributes:
        chosen: Which points they are.
        shares: Of the posterior. A point with no share only fills a place.
    """

    chosen: np.ndarray
    shares: np.ndarray

    def log_likelihoods(self, table: LikelihoodTable) -> np.ndarray:
        return np.where(self.shares > 0, np.take_along_axis(table.values, self.chosen, axis=1), 0.0)


class _Moving(NamedTuple):
    """A chunk's posterior points, led by (task, draw), and how they follow a step.

    Attributes:
        white: Their placed coordinates, in units in which the prior is standard normal.
        before: Their log-likelihoods before the step.
        responses: Of each task, as `mean_responses` gives them.
    """

    listed: Values
    z: AnyArray
    white: AnyArray
    shares: AnyArray
    before: AnyArray
    responses: AnyArray
    rows: Rows


def posterior_points(
    table: LikelihoodTable, log_prior: np.ndarray, n: int | None = None
) -> PosteriorPoints:
    """`n` for each task; by default more where the rows are few."""
    n_rows = int(total(table.tasks.sizes.sum()))
    n = n or int(np.clip(1 << (_DRAWN_ROWS // n_rows).bit_length(), *_DRAWS))
    chosen, shares = [], []
    for weights, _ in table.posteriors(log_prior):
        if len(log_prior) <= n:
            best = weights.argmax(axis=1, keepdims=True)
            chosen.append(np.where(weights > 0, np.arange(len(log_prior)), best))
            shares.append(weights)
        else:
            chosen.append(systematic(weights, n))
            shares.append(np.full(chosen[-1].shape, 1 / n) * weights.any(axis=1, keepdims=True))
    return PosteriorPoints(np.concatenate(chosen), np.concatenate(shares))


def step_params(
    table: LikelihoodTable, log_prior: np.ndarray, evidence: float, least: float
) -> tuple[LikelihoodTable, float]:
    """The table at better params, and its evidence; or both as given, if none gain `least` nats."""
    frozen = np.zeros((table.grid.z.shape[1],) * 2)
    phi, _, gain = _maximise(table, posterior_points(table, log_prior), frozen, expected=False)
    if gain > least:
        # That gain is an importance sampling estimate, so the whole table must confirm it.
        moved = table.at(phi)
        after = moved.total_evidence(log_prior)
        if agreed(after + table.param_prior(phi)[0] > evidence + table.param_prior(table.phi)[0]):
            return moved, after
    return table, evidence


def best_params(table: LikelihoodTable, log_prior: np.ndarray) -> LikelihoodTable:
    """The table at the params of greatest evidence, under a normal prior fitted from `log_prior`.

    Each trial makes a whole table. So unlike `step_params` it can follow a ridge far, as when a
    shared slope trades off against the intercepts.
    """
    frozen, n = np.zeros((table.grid.z.shape[1],) * 2), len(table.phi)

    def profiled(at: LikelihoodTable) -> tuple[float, np.ndarray, np.ndarray]:
        normal = log_prior
        for _ in range(_NORMAL_STEPS):
            normal = grid_tail(at.grid, np.exp(at.mean_posterior(normal)), scale=1.0)
        measure = _total_gain(at, posterior_points(at, normal), frozen, expected=False)
        _, gradient, information = measure(np.zeros(n + len(frozen)))
        return at.total_evidence(normal), gradient[:n], information[(slice(n),) * information.ndim]

    def loss(step: np.ndarray) -> tuple[float, np.ndarray]:
        at = table.at(table.phi + _times(unit, step))
        log_density, prior_gradient = table.param_prior(at.phi)
        value, gradient, _ = profiled(at)
        if not np.isfinite(value + gradient.sum()):
            return worse, np.zeros(n)
        return -value - log_density, -_times(unit.T, gradient + prior_gradient)

    first, _, information = profiled(table)
    # The line search can back away from a finite value only.
    unit, worse = _step_unit(information), 1e3 + 2 * abs(first)
    found = minimize(loss, np.zeros(n), options={"maxiter": 100, "ftol": 1e-9})
    return table.at(table.phi + _times(unit, found.x))


def expanded_step(
    table: LikelihoodTable, proposal: LikelihoodTable, log_prior: np.ndarray, root: np.ndarray
) -> tuple[np.ndarray, np.ndarray, float]:
    """Parameter-expanded EM under the posteriors of `proposal`: all points move by `root @ shift`.

    That lets a shared slope trade off against the intercepts, as plain EM does only slowly. Each
    task's points also move by its own response, for a feature that differs between tasks.

    Returns:
        The params, the mean shift of the points, and the gain in the evidence's lower bound.
    """
    draws = posterior_points(proposal, log_prior)
    responses = mean_responses(table, draws, root, np.eye(len(root)))
    phi, shift, gain = _maximise(table, draws, root, responses, expected=True)
    if gain < _NEGLIGIBLE:  # where the likelihood is flat, the shift has no bound
        return table.phi, np.zeros(len(root)), gain
    mean_response = total(responses.sum(axis=0)) / table.n_tasks
    return phi, shift + np.append(phi - table.phi, shift) @ mean_response, gain


def mean_responses(
    table: LikelihoodTable, draws: PosteriorPoints, root: np.ndarray, precision: np.ndarray
) -> np.ndarray:
    """How each task's posterior mean moves in the placed coordinates, whose prior has `precision`.

    The axes are the task, the params and a shift as in `expanded_step`, and the coordinate. It is
    a regression of the gradient on the posterior's score, so it needs no second derivative.
    """
    step, d, n = np.zeros(len(table.phi) + len(root)), len(root), draws.chosen.shape[1]
    # The points are spread over their cells, or the score of a narrow posterior would not vary.
    chosen = np.take_along_axis(draws.chosen, systematic(draws.shares, n), axis=1)
    draws = PosteriorPoints(chosen, np.tile(draws.shares.sum(axis=1, keepdims=True) / n, n))
    sd = np.sqrt(table.grid.cell_covariance()[-d:, -d:])
    offsets = np.random.default_rng(0).uniform(-(3**0.5), 3**0.5, (n, d)) @ sd

    def covariances(part: Chunk) -> tuple[Array, Array]:
        z, white = part.rows.z + offsets @ root.T, (part.rows.white + offsets) @ precision
        tasks = part.rows._replace(z=z, white=white)
        return _gain(table.program, True, table.phi, step, root, tasks)[1]

    found = map_tasks(covariances, _moving_points(table, draws, None), len(table.tasks))
    of_score, with_score = (np.nan_to_num(x, posinf=0, neginf=0) for x in found)
    return -with_score @ np.linalg.pinv(of_score, hermitian=True)


def information(table: LikelihoodTable, draws: PosteriorPoints, root: np.ndarray) -> np.ndarray:
    """The empirical Fisher information of a few params, and of a shift as in `expanded_step`."""
    measure = _total_gain(table, draws, root, expected=True)
    return measure(np.zeros(len(table.phi) + len(root)))[2]


def _moving_points(
    table: LikelihoodTable, draws: PosteriorPoints, responses: np.ndarray | None
) -> Iterator[Chunk]:
    grid, (chosen, shares), before = table.grid, draws, draws.log_likelihoods(table)
    cost, d = chosen.shape[1], grid.z.shape[1]
    white = grid.coordinates[:, grid.coordinates.shape[1] - d :]
    for at, rows in chunks(table.tasks, cost, per_task=cost * len(table.phi)):
        points, real = take((grid.listed, grid.z, white), chosen[at]), (at >= 0)[:, None]
        own = np.zeros((len(at), len(table.phi) + d, d)) if responses is None else responses[at]
        yield Chunk(at, _Moving(*points, shares[at] * real, before[at], own, rows))


def _total_gain(
    table: LikelihoodTable,
    draws: PosteriorPoints,
    root: np.ndarray,
    responses: np.ndarray | None = None,
    *,
    expected: bool,
) -> Callable[[np.ndarray], tuple[float, np.ndarray, np.ndarray]]:
    """The sums of `_gain` over all tasks, as a function of a step in the params and the shift."""
    parts = preload(_moving_points(table, draws, responses))
    at = partial(_gain, table.program, expected, table.phi)
    return lambda step: sum_chunks(lambda part: at(step, root, part)[0], parts)


def _maximise(
    table: LikelihoodTable,
    draws: PosteriorPoints,
    root: np.ndarray,
    responses: np.ndarray | None = None,
    *,
    expected: bool,
) -> tuple[np.ndarray, np.ndarray, float]:
    """The best params and shift, and what they gain."""
    measure, n = _total_gain(table, draws, root, responses, expected=expected), len(table.phi)

    def loss(step: np.ndarray, unit: np.ndarray) -> tuple[float, np.ndarray]:
        x = _times(unit, step)
        gain, gradient, _ = measure(x)
        log_prior, prior_gradient = table.param_prior(table.phi + x[:n])
        gain = gain + log_prior - table.param_prior(table.phi)[0]
        gradient = gradient + np.pad(prior_gradient, (0, len(root)))
        finite = np.isfinite(gain) and np.isfinite(gradient).all()
        return (-gain, -_times(unit.T, gradient)) if finite else (np.inf, np.zeros_like(step))

    start = np.zeros(n + len(root))
    if (unit := _step_unit(measure(start)[2])).any():
        for _ in range(4):  # L-BFGS stops at an infinite loss, so retry with shorter steps
            options = {"maxiter": 15, "ftol": 1e-7, "gtol": 1e-7}
            found = minimize(partial(loss, unit=unit), start, options=options)
            if found.fun < 0:
                x = _times(unit, found.x)
                return table.phi + x[:n], x[n:], -found.fun
            unit = unit / 30
    return table.phi, start[n:], 0.0


def _times(unit: np.ndarray, vector: np.ndarray) -> np.ndarray:
    return unit * vector if unit.ndim == 1 else unit @ vector


def _step_unit(information: np.ndarray) -> np.ndarray:
    """A root of the inverse information, so that steps do not depend on units or origins."""
    squares = information if information.ndim == 1 else np.diag(information)
    sd = np.where(squares > 0, squares, np.inf) ** -0.5
    longer = max(0.3 / sd.max(), 1.0) if sd.any() else 1.0
    if information.ndim == 1:
        return longer * sd
    values, vectors = np.linalg.eigh(np.nan_to_num(information * sd * sd[:, None]))
    roots = np.where(values > 1e-10, values, 1.0) ** -0.5
    return longer * sd[:, None] * (vectors * roots) @ vectors.T


@jit(0)
def _gain(
    program: Program, expected: Array, phi: Array, step: Array, root: Array, tasks: _Moving
) -> tuple[tuple[Array, Array, Array], tuple[Array, Array]]:
    """What a step in the params and the shift gains.

    Returns:
        Sums over tasks: the gain, its gradient, and the outer product of a draw's gradient, or
        its diagonal alone with many params. Then, for each task, the covariance of its
        posterior's score, and that of the gradient with the score.
    """

    def of_draw(
        step: Array, listed: Values, z: Array, white: Array, response: Array, rows: Rows
    ) -> Array:
        (change, shift), own = jnp.split(step, [len(phi)]), step @ response
        moved = log_likelihood_at(program, listed, z + root @ (shift + own), phi + change, rows)
        return moved - own @ (white + own / 2)

    listed, z, white, shares, before, responses, rows = tasks
    of_task = jax.vmap(partial(jax.value_and_grad(of_draw), step), (0, 0, 0, None, None))
    after, gradients = jax.vmap(of_task)(listed, z, white, responses, rows)
    changes, used = jnp.where(shares > 0, after - before, 0.0), shares.any(axis=1, keepdims=True)
    ratio = jnp.where(used, logsumexp(jnp.log(shares) + changes, axis=1, keepdims=True), 0.0)
    gain = jnp.where(expected, jnp.sum(shares * changes), ratio.sum())
    shares = jnp.where(expected, shares, jnp.exp(jnp.log(shares) + changes - ratio))[..., None]
    gradients = jnp.where(shares > 0, gradients, 0.0)
    product = "tdi,tdj->ij" if program.params.size <= FEW_PARAMS else "tdi,tdi->i"
    weighted = shares * gradients
    sums = gain, weighted.sum(axis=(0, 1)), jnp.einsum(product, weighted, gradients)
    scores = gradients[..., len(phi) :] - white
    gaps = scores - (shares * scores).sum(axis=1, keepdims=True)
    return sums, ((shares * gaps).mT @ gaps, weighted.mT @ gaps)
