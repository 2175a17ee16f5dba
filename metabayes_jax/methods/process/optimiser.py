"""L-BFGS on the objective of a Gaussian process, and the test for a maximum at infinity."""

from dataclasses import replace
from typing import TYPE_CHECKING

import jax
import numpy as np

from ...runtime.devices import epsilon, total
from ...runtime.loop import Advance, Control, Run, run
from ...runtime.optimisation import minimize
from .hyperprior import FURTHEST
from .objective import Objective

if TYPE_CHECKING:
    from scipy.optimize import OptimizeResult

_BLOCK, _WORKING_BLOCK = 100, 8  # steps, between two updates of any working rows
_SECANTS = (4, 20)  # the fewest steps from which curvatures are estimated, and the most
_GAIN = 8e-7  # nats per row and hyperparameter, below which a step is not worth taking


def maximise(
    objective: Objective,
    theta: np.ndarray,
    steps: int,
    written: np.ndarray,
    control: Control,
    held: int = 0,
) -> Run:
    """The carry is `theta` and `phi`. The first `held` coordinates stay as they are."""
    problem, scales = objective.problem, objective.problem.hyperprior.scales
    unit = np.ones(len(theta))
    weights = [jax.device_get(part.rows).weights.sum() for part in objective.parts]
    rows = total(np.sum(weights, dtype=float))
    unit[: len(scales)] = (scales**-2 + rows / 200) ** -0.5
    gaussian = problem.terms.gaussian
    least_gain = max(0.01, _GAIN * rows * len(scales)) if problem.penalised else 1e-8
    tolerance = max(least_gain, 10 * epsilon() * objective.rows, 1e-4 * len(problem.level_rows))

    def advance(carry: tuple[np.ndarray, np.ndarray], done: int, left: int) -> Advance:
        (theta, objective.phi), trace = carry, list[float]()
        if not gaussian:
            objective.refresh(theta, 4, written)

        start = objective(theta)
        best = start[0], objective.scales
        size = max(float(np.linalg.norm((start[1] * unit)[held:])), 1.0)
        trace.append(start[0])
        latest, path = (theta, start[1]), list[tuple[np.ndarray, np.ndarray]]()

        def negative(x: np.ndarray) -> tuple[float, np.ndarray]:
            """Over `size`, since the first step within bounds is as long as the gradient."""
            nonlocal best, latest
            trial = np.append(theta[:held], x * unit[held:])
            value, gradient = start if np.allclose(trial, theta, 0, 1e-13) else objective(trial)
            # The scales at a poor trial point would spoil the bound at the next.
            best = (value, objective.scales) if value >= best[0] else best
            objective.scales, latest = best[1], (trial, gradient)
            # The line search can back away from a finite value only.
            loss = -value if value > -np.inf else 1e3 + 2 * abs(trace[0])
            return loss / size, -(gradient * unit)[held:] / size

        def stalled() -> bool:
            return len(trace) > 3 and trace[-1] - trace[-4] < 3 * tolerance

        def record(intermediate_result: "OptimizeResult") -> None:
            trace.append(-intermediate_result.fun * size)
            path.append(latest)
            if stalled():
                raise StopIteration

        most = min(left, _BLOCK if gaussian else _WORKING_BLOCK)
        options = {"maxiter": most, "maxcor": 40, "ftol": 0, "gtol": 1e-8 / size}
        limit = np.where(np.arange(len(theta)) < len(scales), FURTHEST / unit, np.inf)[held:]
        x, bounds = (theta / unit)[held:], np.column_stack([-limit, limit])
        found = minimize(negative, x, bounds=bounds, callback=record, options=options)
        # Poor curvature pairs can stall L-BFGS far from a maximum, so a fresh start must stall too.
        converged = trace[-1] - trace[0] < 5 * max(tolerance, 1e-4)
        carry = np.append(theta[:held], found.x * unit[held:]), objective.phi
        if len(path) > _SECANTS[0] and not held:
            unit[: len(scales)] = (scales**-2 + _curvatures(path)[: len(scales)]) ** -0.5
        return Advance(carry, trace[1:] or trace, converged and (gaussian or done > 0))

    return run(advance, (theta, objective.phi), steps, control)


def _curvatures(path: list[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """Along each coordinate, roughly, from the last points and gradients of a run.

    They can differ by a factor of a million, as for the power of a transform over tasks of very
    different sizes. L-BFGS has one scale for all coordinates, and would barely move the others.
    """
    steps, changes = (np.diff(column, axis=0)[-_SECANTS[1] :] for column in zip(*path))
    weights = 1 / np.maximum(np.abs((steps * changes).sum(axis=1)), 1e-12)
    return np.sqrt(weights @ changes**2 / np.maximum(weights @ steps**2, 1e-30))


def unbounded(objective: Objective, theta: np.ndarray) -> list[str]:
    """The hyperparameters for which the objective is still rising at their bound.

    Where it is flat instead, as for an SD of zero, the bound is as good as a maximum.
    """
    names = [coordinate.name for coordinate in objective.problem.hyperprior.coordinates]

    def at(i: int, distance: float) -> float:
        trial = np.where(np.arange(len(theta)) == i, np.copysign(distance, theta[i]), theta)
        return replace(objective)(trial)[0]

    def rising(i: int) -> bool:
        here = at(i, abs(theta[i]))
        return at(i, FURTHEST) > here - 0.01 and at(i, FURTHEST - 4) < here - 1

    far = np.flatnonzero(np.abs(theta[: len(names)]) > FURTHEST - 3).tolist()
    return [*dict.fromkeys(names[i] for i in far if rising(i))]
