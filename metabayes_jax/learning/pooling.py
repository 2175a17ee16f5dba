"""The frame of any smooth model, from one fit to a sample of all tasks' rows together."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..data.tasks import Rows
from ..errors import DataError
from ..methods.base import Training
from ..model.program import Program
from ..model.sites import constrained
from ..model.written import written_gaussian
from ..runtime.devices import span, total
from ..runtime.loop import Control
from .bfgs import Ascent, definite_inverse
from .hyperprior import PARAM_SCALE, Frame, triangular_unit
from .separation import link_contrasts, log_f, log_f_slopes

_ROWS = 1024
_STARTS = 32
_MOVED_PARAMS = 64  # more than this stay as written


def pooled_frame(program: Program, training: Training) -> Frame:
    written, size = written_gaussian(program, training.params), program.size
    moved = program.param_size if program.param_size <= _MOVED_PARAMS else 0
    sd = np.linalg.norm(written.root, axis=1)
    centre = np.concatenate([written.mean, training.params[:moved]])
    width = np.concatenate([sd, PARAM_SCALE * np.maximum(np.abs(centre[size:]), 1)])
    logarithmic = np.concatenate(
        [constrained(program.latents), constrained(program.params)[:moved]]
    )
    rows, (_, n_tasks) = sample_rows(training, _ROWS), span(len(training.tasks))
    _, n_rows = span(int(training.tasks.sizes.sum()))
    measure = partial(_measure, program, jax.device_put(rows), training.params[moved:])

    def ascent(weight: float, link: np.ndarray) -> Ascent:
        """The written prior enters with heavy tails, so that data in other units can win."""

        def evaluate(x: np.ndarray) -> tuple[float, np.ndarray]:
            (value, gradient, *_), u = jax.device_get(measure(x)), (x - centre) / width
            value = value + log_f(link @ (x - centre)) - weight * np.log1p(u**2).sum()
            pull = 2 * u / (1 + u**2) / width
            return value, gradient + log_f_slopes(link, x - centre)[0] - weight * pull

        def curvature(x: np.ndarray) -> np.ndarray:
            prior = weight * np.diag(2 / (width**2 + (x - centre) ** 2))
            return measure(x)[2] + prior + log_f_slopes(link, x - centre)[1]

        return Ascent(evaluate, curvature, np.where(logarithmic, 2.0, np.inf), 1e-4)

    free, held = (ascent(weight, np.zeros((0, len(centre)))) for weight in (0.0, 1.0))
    moves = np.random.default_rng(0).normal(size=(_STARTS, len(centre))) * width
    moves[0], moves[:, size:] = 1e-4 * moves[0], 0
    with np.errstate(all="ignore"):
        scores = np.array([v + 0 * g.sum() for v, g in map(held.evaluate, centre + moves)])
        if not np.isfinite(scores).any():
            raise DataError(
                "The rows are impossible under every value drawn from the written prior. Check "
                "the target's range, or widen the priors in the model."
            )
        order = np.argsort(-np.nan_to_num(scores, nan=-np.inf))[: min(2, np.isfinite(scores).sum())]
        starts = [*(centre + moves[order])]
        starts.append(free.climb(starts[0], 100, Control()).carry["position"])
        ends = [held.climb(start, 100, Control()).carry for start in starts]
        best = max(ends, key=lambda end: round(float(end["value"]), 2))["position"]
        params = np.concatenate([best[size:], training.params[moved:]])
        link = link_contrasts(program, training.tasks.rows, best[:size], params)
        if link is not None:
            bounded = ascent(1.0, link[: len(best), : len(best)])
            best = bounded.climb(best, 100, Control()).carry["position"]
    _, _, information, scatter = (np.asarray(part, float) for part in measure(best))
    cross = np.pad(information[:size, size:], [(0, 0), (0, program.param_size - moved)])
    information, scatter = information[:size, :size], scatter[:size, :size]
    used, covariance = rows.real.sum(), definite_inverse(information)
    # Counts vary more than a Poisson allows once their tasks are pooled.
    dispersion = max(np.vdot(covariance, scatter) / size, 1.0)
    # A written prior that the data overruled says nothing about scale.
    plausible = np.maximum(sd, np.abs(best[:size] - written.mean))
    precision = information / used / dispersion + np.diag(plausible**-2)
    unit = triangular_unit(definite_inverse(precision))
    params = np.concatenate([best[size:], training.params[moved:]])
    param_scale = PARAM_SCALE * np.maximum(np.abs(params - training.params), 1)
    ceiling = 2 * plausible / np.abs(np.diag(unit))
    frame = Frame(
        best[:size], unit, ceiling, params, training.params, param_scale, n_rows / n_tasks
    )
    coupling = -unit @ unit.T @ cross / used / dispersion * ~constrained(program.params)
    return frame._replace(link=link, coupling=coupling)


def sample_rows(training: Training, n: int) -> Rows:
    """`n` rows spread over all processes' tasks. Repeats are masked."""
    held = int(training.tasks.sizes.sum())
    first, n_rows = span(held)
    slot = np.arange(n)
    # An irrational stride cannot fall in step with tasks of equal size.
    picks = slot % n_rows if n_rows <= n else (slot * 0.6180339887 % 1 * n_rows).astype(int)
    mine = (picks >= first) & (picks < first + held)
    rows = training.tasks.rows.at(np.where(mine, picks - first, 0))
    rows = total(jax.tree.map(lambda x: (x.T * mine).T.astype(x.dtype), rows))
    return rows.masked(slot < n_rows)


@partial(jax.jit, static_argnums=0)
def _measure(program: Program, rows: Rows, held: Array, x: Array) -> tuple[Array, ...]:
    """The log-likelihood, its gradient, minus its Hessian, and the scatter of rows' gradients."""

    def by_row(x: Array) -> Array:
        phi = jnp.concatenate([x[program.size :], held])
        return program.log_likelihood(program.values(x[: program.size], phi), rows)

    def first_order(x: Array) -> Any:
        terms, pull = jax.vjp(by_row, x)
        (gradient,) = pull(jnp.ones_like(terms))
        return (terms, gradient), (terms.sum(), gradient)

    (slopes, hessian), (value, gradient) = jax.jacfwd(first_order, has_aux=True)(x)
    return value, gradient, -hessian, slopes.T @ slopes
