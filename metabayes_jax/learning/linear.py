"""Fitting the prior of a linear-Gaussian model, from pooled least squares onwards."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..data.chunks import chunks, one_ahead
from ..data.tasks import Rows
from ..errors import warn
from ..kernels.linear import Statistics
from ..methods.base import State, Training
from ..model.linearity import Linear, linearise, standardised_design
from ..model.program import Program
from ..model.sites import constrained
from ..runtime.devices import gather, shard, span, total
from .bfgs import definite_inverse
from .hyperprior import PARAM_SCALE, Frame, triangular_unit
from .marginal import Hierarchy, Scored, collapsed_noise, row_parts
from .statistics import FITTING_NODES, even_parts, flatten, score, unflatten
from .tails import widen

_DRAWS = 64
_NOISE_UNIT = 0.5**0.5  # what one row says about the log of a Normal's SD
_NOISE_CEILING = 1.5


def task_statistics(
    program: Program, linear: Linear, centre: Array, phi: Array, rows: Rows
) -> Statistics:
    """From (task, row) arrays, about the coefficients `centre`."""

    def one(rows: Rows) -> tuple[Array, Array, Array]:
        design, count, constant = standardised_design(program, linear, centre, phi, rows)
        return design @ design.T, count, constant

    statistics = Statistics(*jax.vmap(one, out_axes=-1)(rows))
    return statistics if linear.noise is None else statistics.with_residuals()


@dataclass(frozen=True)
class LinearEvidence:
    """Scores cached statistics if `phi` only rescales them, and else rows."""

    program: Program
    linear: Linear
    follow: bool = False

    def __call__(self, part: Any, frame: Frame, mean: Array, root: Array, phi: Array) -> Scored:
        program, linear = self.program, self.linear
        head = linear.coefficients(len(mean))
        if linear.fixed:
            statistics = unflatten(part, len(head))
            if program.params:
                statistics = _rescaled(statistics, self._scale(phi) / self._scale(frame.params))
        else:
            statistics = task_statistics(program, linear, frame.centre, phi, part)
        return score(statistics, mean.at[head].add(-frame.centre), root, linear.noise, self.follow)

    def _scale(self, phi: Array) -> Array:
        centre = jnp.zeros(self.program.size - (self.linear.noise is not None))
        (found,) = linearise(
            self.program, self.linear, centre, phi, self.program.example()
        ).values()
        return found[2].ravel()[0]


def fit_linear(
    program: Program, linear: Linear, training: Training, components: int, calibrate: bool
) -> tuple[State, dict[str, Any]]:
    tasks, k = training.tasks, program.size - (linear.noise is not None)
    widths = sum(int(np.prod(program.arguments[name].shape)) for name in program.targets)
    if linear.learns_noise and gather(tasks.sizes.max()).max() * widths <= k:
        warn(
            f"No task has more rows than its {k} coefficients, so noise and the spread between "
            "tasks are hard to separate. Treat both estimates with care."
        )
    pieces, frame = pool(program, linear, training)
    if linear.fixed:
        parts = even_parts(pieces, 1 if linear.noise is None else FITTING_NODES)
    else:
        parts = row_parts(tasks, (k + 1) * 4, (k + 1) ** 2 * FITTING_NODES)
    logarithmic, rough = constrained(program.params), linear.noise is not None
    careful = LinearEvidence(program, linear, follow=True) if rough else None
    hierarchy = Hierarchy(
        LinearEvidence(program, linear), parts, frame, logarithmic, rough, careful
    )
    state, info = hierarchy.fit(training, components, calibrate, _DRAWS if k <= 16 else 8)
    if calibrate:
        state = widen(program, state, frame.unit, span(len(tasks))[1])
    return state, info | {"spread": (info["spread"], k)}


def pool(program: Program, linear: Linear, training: Training) -> tuple[list[np.ndarray], Frame]:
    """Every task's flat statistics, and the frame from their sum."""
    tasks, phi, head = training.tasks, training.params, linear.coefficients(program.size)
    k, centre, eps = len(head), np.zeros(len(head)), float(jnp.finfo(jnp.result_type(float)).eps)
    for again in (False, True):
        reduce = partial(_flat_statistics, program, linear, centre, phi)
        results = ((c.places, reduce(shard(c.rows))) for c in chunks(tasks, per_row=4 * (k + 1)))
        pieces = [np.asarray(flat)[:, : np.count_nonzero(i >= 0)] for i, flat in one_ahead(results)]
        summed = unflatten(total(sum(piece.sum(axis=1, dtype=float) for piece in pieces)), k)
        gram, count = np.asarray(summed.gram[..., 0]), summed.observed
        covariance = definite_inverse(gram[:k, :k])
        step = -covariance @ gram[:k, k]
        residual = gram[k, k] + gram[k, :k] @ step
        # Far from the centre, the residual is lost in rounding: measure again from the fit.
        if again or residual > eps**0.25 * gram[k, k]:
            break
        centre, first = centre + step, gram[k, k]
    if linear.learns_noise and count > k and again and residual <= (1e3 * eps) ** 2 * first:
        raise collapsed_noise()
    dispersion = residual / (count - k) if count > k else 1.0
    dispersion = dispersion if linear.learns_noise else max(dispersion, 1.0)
    origin, unit = np.zeros(program.size), np.eye(program.size) * _NOISE_UNIT
    origin[:], origin[head] = np.log(dispersion) / 2, centre + step
    unit[np.ix_(head, head)] = triangular_unit(covariance * count * dispersion)
    ceiling = np.where(constrained(program.latents), _NOISE_CEILING / _NOISE_UNIT, np.inf)
    param_scale = np.where(constrained(program.params), PARAM_SCALE, np.inf)
    rows = count / span(len(tasks))[1]
    return pieces, Frame(origin, unit, ceiling, phi, phi, param_scale, rows, centre)


@partial(jax.jit, static_argnums=(0, 1))
def _flat_statistics(
    program: Program, linear: Linear, centre: Array, phi: Array, rows: Rows
) -> Array:
    return flatten(task_statistics(program, linear, centre, phi, rows))


def _rescaled(statistics: Statistics, times: Array) -> Statistics:
    return statistics._replace(
        scale=times,
        constant=statistics.constant - statistics.observed * jnp.log(times),
        residual=None if statistics.residual is None else statistics.residual / times**2,
    )
