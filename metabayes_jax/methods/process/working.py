"""Likelihoods that are not Gaussian, by a Gaussian variational approximation.

Its fixed point is that of iteratively reweighted least squares, with each row's score and
information averaged over the posterior (Khan and Lin, 2017). Student-t noise and censored zeros
have files of their own.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.stats import norm

from ...data.tasks import Rows
from ...kernels.axes import AnyArray
from ...kernels.normal_points import normal_nodes
from ...model.program import Program, placeholder, terms_of
from ...model.sites import Values
from . import student_t, zeros
from .components import Shocks
from .linear_model import TaskPrior
from .observations import Working
from .posterior import TaskPosterior, posterior
from .process import Process
from .shocks import FoundShocks

_NODES = 12
_SWEEPS, _MOST_SWEEPS = 24, 200
_DAMPING, _LATE_DAMPING = 0.6, 0.3  # rows that have not settled by `_SWEEPS` may be oscillating
_TOLERANCE = 0.01  # posterior SDs, for an undamped sweep's change in a row's predictor and scale
_ZEROS_TOLERANCE = 0.1  # expectation propagation converges quickly, so little is left after that
_SEARCHES, _PATIENCE = 4, 12  # for shocks; and the most sweeps that one waits for
_START_SD, _START_STEPS = 2.0, 24
_LEAST_INFORMATION = 1e-6


def at_predictor(program: Program, phi: AnyArray, predictor: Array) -> Values:
    """Values of the sites that give each row this linear predictor, before its offset."""
    values = placeholder(program) | program.params.constrain(phi)
    zeros = {name: 0 * values[name] for name in ("slopes", "shared") if name in values}
    return values | zeros | {"intercept": predictor}


def start(program: Program, phi: AnyArray, rows: Rows) -> Working | None:
    """Under a link, at each row's own mode given a wide prior."""
    ones = jnp.ones_like(rows.columns["y"])
    if (terms := terms_of(program)).censored_zeros:
        return zeros.start(ones)
    if terms.noise is not None:
        return None if terms.gaussian else Working(ones)

    def newton(_: int, carry: tuple[Array, Working]) -> tuple[Array, Working]:
        at = carry[0]
        score, information = _derivatives(program, phi, rows, at)
        step = (score - at / _START_SD**2) / (information + _START_SD**-2)
        return at + jnp.clip(step, -1, 1), Working(information, at + score / information)

    return jax.lax.fori_loop(0, _START_STEPS, newton, (0 * ones, Working(ones, ones)))[1]


class Converged(NamedTuple):
    """A task's working rows and shocks, if its model has them; and whether they settled."""

    working: Working | None
    shocks: FoundShocks | None
    settled: Array


class _Sweep(NamedTuple):
    """`searches` counts those that found shocks. `before` is the linear predictor and log scale."""

    state: Converged
    sweeps: Array
    searches: Array
    before: tuple[Array, Array]


def converge(
    program: Program,
    prior: TaskPrior,
    phi: AnyArray,
    rows: Rows,
    tail: AnyArray | None,
    may_widen: Array | bool,
) -> Converged:
    """Each time that the working rows settle, shocks are searched for, until none is found."""
    fewest = 0 if (terms := terms_of(program)).noise == "normal" else _SWEEPS

    def sweep(carry: _Sweep) -> _Sweep:
        (working, shocks, _), sweeps, searches, before = carry
        own, settled = shocks.added_to(rows) if shocks else rows, jnp.array(True)
        found = at_mean_weights(prior, own, working, tail, may_widen)
        if working:
            damping = jnp.where(sweeps < _SWEEPS, _DAMPING, _LATE_DAMPING)
            (mean, variance, _), shares = found.marginals(), found.coefficients.weights
            mean, sd = mean @ shares, jnp.sqrt(variance @ shares)
            tolerance = _ZEROS_TOLERANCE if terms.censored_zeros else _TOLERANCE
            log_scale = found.coefficients.log_scale @ shares
            moved = jnp.abs(mean - before[0]) / sd + jnp.abs(log_scale - before[1])
            settled = ((moved <= tolerance * damping) | ~rows.real).all()
            working, before = update(program, phi, own, working, found, damping), (mean, log_scale)
        if shocks:
            due = (settled | (sweeps % _PATIENCE == _PATIENCE - 1)) & (searches < _SEARCHES)
            shocks, more = shocks.extended(prior.process, own, found, due)
            settled, searches = settled & ~more, searches + more
        return _Sweep(Converged(working, shocks, settled), sweeps + 1, searches, before)

    def unfinished(carry: _Sweep) -> Array:
        return (carry.sweeps < fewest) | (~carry.state.settled & (carry.sweeps < _MOST_SWEEPS))

    none = FoundShocks.none(prior.process, rows) if prior.process.find(Shocks) else None
    if (working := start(program, phi, rows)) is None and none is None:
        return Converged(None, None, jnp.array(True))
    first, zero = Converged(working, none, jnp.array(False)), jnp.zeros((), int)
    before = 0.0 * rows.real, jnp.zeros(())
    return jax.lax.while_loop(unfinished, sweep, _Sweep(first, zero, zero, before)).state


def with_found_shocks(
    program: Program, prior: TaskPrior, phi: AnyArray, rows: Rows
) -> tuple[Rows, Converged]:
    """A training task's rows with their shocks, and all that `converge` found."""
    found = converge(program, prior, phi, rows, None, False)
    assert found.shocks is not None
    return found.shocks.added_to(rows), found


def at_mean_weights(
    prior: TaskPrior,
    rows: Rows,
    working: Working | None,
    tail: AnyArray | None = None,
    may_widen: Array | bool = True,
) -> TaskPosterior:
    """The posterior with the shared weights at their mean, which is far cheaper."""
    weights = prior.weights._replace(root=prior.weights.root[:, :0])
    prior = prior._replace(weights=weights)
    return posterior(prior, rows, working, tail, mixed=False, may_widen=may_widen)


def update(
    program: Program,
    phi: AnyArray,
    rows: Rows,
    old: Working,
    found: TaskPosterior,
    damping: Array | float = _DAMPING,
) -> Working:
    if terms_of(program).censored_zeros:
        return zeros.update(rows, old, found, damping)
    if old.response is None:
        new = student_t.matched_weights(program.params.constrain(phi)["df"], old.weight, found)
        return Working(jnp.where(rows.real, old.weight * (new / old.weight) ** damping, 1.0))
    points, weights = _quadrature(found)
    derivatives = jax.vmap(partial(_derivatives, program, phi, rows))(points)
    score, information = (weights @ part for part in derivatives)
    weight = (1 - damping) * old.weight + damping * information
    natural = information * (weights @ points) + score
    return Working(weight, ((1 - damping) * old.weight * old.response + damping * natural) / weight)


def correction(
    program: Program,
    process: Process,
    phi: AnyArray,
    rows: Rows,
    working: Working,
    found: TaskPosterior,
) -> Array:
    """What turns the evidence of the working rows into that of the real ones.

    Under a link the result is a lower bound.
    """
    if process.terms.censored_zeros:
        return zeros.correction(process, rows, working, found)
    if working.response is None:
        terms = student_t.log_ratios(program.params.constrain(phi)["df"], working.weight, found)
    else:
        points, weights = _quadrature(found)
        real = jax.vmap(partial(_log_likelihood, program, phi, rows))(points)
        terms = weights @ (real - norm.logpdf(points, working.response, working.weight**-0.5))
    return jnp.where(rows.real, rows.weights * terms, 0.0).sum()


def _quadrature(found: TaskPosterior) -> tuple[Array, Array]:
    """Values of each row's linear predictor, led by node; and the nodes' weights."""
    (mean, variance, _), (nodes, weights) = found.marginals(), normal_nodes(_NODES)
    points = mean[:, 0] + jnp.sqrt(variance[:, 0]) * nodes[:, None]
    return jnp.where(found.seen, points, 0.0), jnp.asarray(weights)


def _log_likelihood(program: Program, phi: AnyArray, rows: Rows, predictor: Array) -> Array:
    """Of a single row, since its weight applies to the working row."""
    return program.log_likelihood(at_predictor(program, phi, predictor), rows.unweighted())


def _derivatives(
    program: Program, phi: AnyArray, rows: Rows, predictor: Array
) -> tuple[Array, Array]:
    """Each row's score and observed information."""
    gradient = jax.grad(lambda at: _log_likelihood(program, phi, rows, at).sum())
    score, curvature = jax.jvp(gradient, (predictor,), (jnp.ones_like(predictor),))
    return score, jnp.maximum(-curvature, _LEAST_INFORMATION)
