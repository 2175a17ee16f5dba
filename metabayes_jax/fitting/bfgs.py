"""Maximising a smooth function of a few dozen numbers on the host, by BFGS.

From the same Hessian, SciPy's BFGS and L-BFGS-B take 1.3 to 3.4 times as long on the default model
(`python -m experiments.optimisers`), whose gradient is from quadrature and so slightly inexact.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..errors import ModelError
from ..runtime.devices import agreed
from ..runtime.loop import Advance, Control, Run, run
from .matrices import definite_inverse

_TRIES = 30
_NEAR = 0.1  # nats: a run that stalls with less than this to gain has converged
_REFRESH = 8  # steps before the Hessian is computed again
_LARGE = 10.0  # beyond it a coordinate's longest step grows with it, as for a correlation near 1

Objective = Callable[[np.ndarray], tuple[float, np.ndarray]]  # a value and its gradient


class Iterate(NamedTuple):
    """`inverse` approximates minus the inverse Hessian, and has had `age` updates."""

    position: np.ndarray
    value: float
    gradient: np.ndarray
    inverse: np.ndarray
    age: int

    @property
    def gain(self) -> float:
        """What a Newton step is expected to gain."""
        return agreed(self.gradient @ self.inverse @ self.gradient / 2)


@dataclass(frozen=True)
class BFGS:
    """The function, and how to step.

    Attributes:
        curvature: Minus the Hessian, which may be approximate.
        max_step: The most that each coordinate moves in one step.
        tolerance: The expected gain at which to stop.
        value_error: How inexact the value is. Within that, the gradient alone accepts a step.
        reuse_hessian: Whether to compute the Hessian only when a step fails, as it is costly.
    """

    objective: Objective
    curvature: Callable[[np.ndarray], np.ndarray]
    max_step: np.ndarray
    tolerance: float
    value_error: float = 0.0
    reuse_hessian: bool = False

    def maximise(self, start: np.ndarray, steps: int, control: Control | None = None) -> Run:
        """The run's carry is an `Iterate`."""
        first = self.restart(self.start(start))
        return self.finish(run(self.step, first, steps, control or Control()))

    def start(self, position: np.ndarray) -> Iterate:
        """An iterate with no Hessian yet, which an age of -1 marks."""
        position = agreed(position)
        value, gradient = agreed(self.objective(position))
        if not np.isfinite(value) or not np.isfinite(gradient).all():
            raise ModelError(
                "The likelihood is zero or undefined where the fit starts. Check that the "
                "written priors and the params' initial values suit the data."
            )
        return Iterate(position, value, gradient, np.zeros((len(position),) * 2), -1)

    def restart(self, at: Iterate) -> Iterate:
        return at._replace(inverse=definite_inverse(self.curvature(at.position)), age=0)

    def step(self, at: Iterate, *_: int) -> Advance:
        small = at.gain < self.tolerance
        found = None if small else self._line_search(at)
        # If a true Newton step gains nothing, this is as close as rounding or a kink allows.
        if (found is None and at.age == 0) or (small and self.reuse_hessian):
            return Advance(at, at.value, True)
        if found is None:
            return Advance(self.restart(at), at.value)
        s, y = found.position - at.position, at.gradient - found.gradient
        if agreed(s @ y) <= 0 or (at.age >= _REFRESH and not self.reuse_hessian):
            return Advance(self.restart(found), found.value)
        hy = at.inverse @ y
        inverse = at.inverse + np.outer(s, s) * (s @ y + y @ hy) / (s @ y) ** 2
        inverse -= (np.outer(hy, s) + np.outer(s, hy)) / (s @ y)
        return Advance(found._replace(inverse=inverse, age=at.age + 1), found.value)

    def finish(self, result: Run) -> Run:
        """A maximum at infinity may never meet the tolerance, so a flat objective counts too."""
        recent = result.objective[-4 * _REFRESH :]
        flat = len(result.objective) > len(recent) and np.ptp(recent) < _NEAR / 10
        near = result.carry.gain < max(_NEAR, self.tolerance)
        return result._replace(converged=bool((result.converged or flat) and near))

    def _line_search(self, at: Iterate) -> Iterate | None:
        """Expand the step while the slope stays high, or backtrack by quadratic interpolation."""
        direction = agreed(at.inverse @ at.gradient)
        limit = self.max_step * np.maximum(np.abs(at.position) / _LARGE, 1)
        longest = 1 / max(np.max(np.abs(direction) / limit), 1e-12)
        length, slope, best = min(1.0, longest), agreed(at.gradient @ direction), None
        wolfe = 0.8 if self.reuse_hessian else 0.3  # the constant of the curvature condition
        for _ in range(_TRIES):
            position = at.position + length * direction
            value, gradient = self.objective(position)
            gain, new_slope = agreed((value - (best or at).value, gradient @ direction))
            within_error = not best and gain > -self.value_error and abs(new_slope) < 0.8 * slope
            if np.isfinite(new_slope) and (gain > 0 or within_error):
                best = at._replace(position=position, value=value, gradient=gradient)
                if new_slope < wolfe * slope or length >= longest:
                    break
                length = min(3 * length, longest)
            elif best or length * slope < self.tolerance:
                break
            else:
                vertex = slope * length / (2 * (slope * length - gain))
                length = longest = length * np.clip(np.nan_to_num(vertex), 0.1, 0.5)
        return best
