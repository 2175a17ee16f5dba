"""Learning the params on a grid, without a gradient through the whole table."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logsumexp

from ...data.chunks import Chunk, chunks, preload, sum_chunks
from ...data.tasks import Rows
from ...fitting.mixed.factors import FEW_PARAMS
from ...kernels.axes import systematic, take
from ...model.program import Program
from ...model.sites import Values
from ...runtime.compilation import jit
from ...runtime.devices import agreed, total
from ...runtime.optimisation import minimize
from .points import log_likelihood_at
from .table import LikelihoodTable

_DRAWS = (32, 256)  # the least and most points that stand for a posterior
_DRAWN_ROWS = 2**17  # draws times rows, where that leaves enough draws
_NEGLIGIBLE = 1e-4  # nats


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
    """The table at the params of greatest evidence under these weights.

    Each trial makes a whole table. So unlike `step_params` it can follow a ridge far, as when a
    shared slope trades off against the intercepts.
    """
    frozen, n = np.zeros((table.grid.z.shape[1],) * 2), len(table.phi)

    def derivatives(at: LikelihoodTable) -> tuple[np.ndarray, np.ndarray]:
        measure = _total_gain(at, posterior_points(at, log_prior), frozen, expected=False)
        _, gradient, information = measure(np.append(at.phi, np.zeros(len(frozen))))
        return gradient[:n], information[(slice(n),) * information.ndim]

    def loss(step: np.ndarray) -> tuple[float, np.ndarray]:
        at = table.at(table.phi + _times(unit, step))
        log_density, prior_gradient = table.param_prior(at.phi)
        value, gradient = at.total_evidence(log_prior) + log_density, derivatives(at)[0]
        if not np.isfinite(value + gradient.sum()):
            return worse, np.zeros(n)
        return -value, -_times(unit.T, gradient + prior_gradient)

    unit = _step_unit(derivatives(table)[1])
    # The line search can back away from a finite value only.
    worse = 1e3 + 2 * abs(table.total_evidence(log_prior))
    found = minimize(loss, np.zeros(n), options={"maxiter": 100, "ftol": 1e-9})
    return table.at(table.phi + _times(unit, found.x))


def expanded_step(
    table: LikelihoodTable, proposal: LikelihoodTable, log_prior: np.ndarray, root: np.ndarray
) -> tuple[np.ndarray, np.ndarray, float]:
    """Parameter-expanded EM under the posteriors of `proposal`: all points move by `root @ shift`.

    That lets a shared slope trade off against the intercepts, as plain EM does only slowly.

    Returns:
        The params, the shift, and the gain in the expected log-likelihood.
    """
    phi, shift, gain = _maximise(table, posterior_points(proposal, log_prior), root, expected=True)
    if gain < _NEGLIGIBLE:  # where the likelihood is flat, the shift has no bound
        return table.phi, np.zeros(len(root)), gain
    return phi, shift, gain


def information(table: LikelihoodTable, draws: PosteriorPoints, root: np.ndarray) -> np.ndarray:
    """The empirical Fisher information of a few params, and of a shift as in `expanded_step`."""
    measure = _total_gain(table, draws, root, expected=True)
    return measure(np.append(table.phi, np.zeros(len(root))))[2]


def _total_gain(
    table: LikelihoodTable, draws: PosteriorPoints, root: np.ndarray, *, expected: bool
) -> Callable[[np.ndarray], tuple[float, np.ndarray, np.ndarray]]:
    """`_gain` over all tasks, as a function of the params and the shift."""
    grid, (chosen, shares), before = table.grid, draws, draws.log_likelihoods(table)

    def prepared(part: Chunk) -> Chunk:
        at = part.places
        listed, z = take((grid.listed, grid.z), chosen[at])
        return Chunk(at, (listed, z, shares[at] * (at >= 0)[:, None], before[at], part.rows))

    cost = chosen.shape[1]
    parts = preload(map(prepared, chunks(table.tasks, cost, per_task=cost * len(table.phi))))
    return lambda x: sum_chunks(lambda part: _gain(table.program, expected, x, root, part), parts)


def _maximise(
    table: LikelihoodTable, draws: PosteriorPoints, root: np.ndarray, *, expected: bool
) -> tuple[np.ndarray, np.ndarray, float]:
    """The best params and shift, and what they gain."""
    measure, n = _total_gain(table, draws, root, expected=expected), len(table.phi)

    def loss(step: np.ndarray, unit: np.ndarray) -> tuple[float, np.ndarray]:
        x = start + _times(unit, step)
        gain, gradient, _ = measure(x)
        log_prior, prior_gradient = table.param_prior(x[:n])
        gain = gain + log_prior - table.param_prior(table.phi)[0]
        gradient = gradient + np.pad(prior_gradient, (0, len(root)))
        finite = np.isfinite(gain) and np.isfinite(gradient).all()
        return (-gain, -_times(unit.T, gradient)) if finite else (np.inf, np.zeros_like(step))

    start = np.concatenate([table.phi, np.zeros(len(root))])
    if (unit := _step_unit(measure(start)[2])).any():
        for _ in range(4):  # L-BFGS stops at an infinite loss, so retry with shorter steps
            options = {"maxiter": 15, "ftol": 1e-7, "gtol": 1e-7}
            found = minimize(partial(loss, unit=unit), 0 * start, options=options)
            if found.fun < 0:
                x = start + _times(unit, found.x)
                return x[:n], x[n:], -found.fun
            unit = unit / 30
    return start[:n], start[n:], 0.0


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
    program: Program,
    expected: Array,
    x: Array,
    root: Array,
    tasks: tuple[Values, Array, Array, Array, Rows],
) -> tuple[Array, Array, Array]:
    """Sums over tasks: the gain, its gradient, and the outer product of a draw's gradient.

    With many params, the last is its diagonal alone.
    """

    def of_draw(x: Array, listed: Values, z: Array, rows: Rows) -> Array:
        phi, shift = jnp.split(x, [program.params.size])
        return log_likelihood_at(program, listed, z + root @ shift, phi, rows)

    listed, z, shares, before, rows = tasks
    of_task = jax.vmap(partial(jax.value_and_grad(of_draw), x), (0, 0, None))
    after, gradients = jax.vmap(of_task)(listed, z, rows)
    changes, used = jnp.where(shares > 0, after - before, 0.0), shares.any(axis=1, keepdims=True)
    ratio = jnp.where(used, logsumexp(jnp.log(shares) + changes, axis=1, keepdims=True), 0.0)
    gain = jnp.where(expected, jnp.sum(shares * changes), ratio.sum())
    shares = jnp.where(expected, shares, jnp.exp(jnp.log(shares) + changes - ratio))[..., None]
    gradients = jnp.where(shares > 0, gradients, 0.0)
    product = "tdi,tdj->ij" if program.params.size <= FEW_PARAMS else "tdi,tdi->i"
    weighted = shares * gradients
    return gain, weighted.sum(axis=(0, 1)), jnp.einsum(product, weighted, gradients)
