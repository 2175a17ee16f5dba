"""Maximising a smooth function of a few dozen numbers on the host, by quasi-Newton steps."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from ..errors import ModelError
from ..runtime.loop import Advance, Control, Run, run

_TRIES = 30
_NEAR = 0.1  # a climb that sticks with less than this to gain has converged
_STALE = 8  # steps before the curvature is measured anew
_LEAPS = 8
_LARGE = 10.0  # beyond it a coordinate's steps grow with it, as for a correlation near 1

Smooth = Callable[[np.ndarray], tuple[float, np.ndarray]]  # a value and its gradient


def definite_inverse(curvature: np.ndarray, damping: float = 0.0) -> np.ndarray:
    """The inverse with every eigenvalue made positive, whatever the units of the axes.

    A direction with no curvature at all gets that of a typical one, so nothing runs off there.
    """
    curvature = np.nan_to_num((curvature + curvature.T) / 2, posinf=0, neginf=0)
    unit = np.sqrt(np.abs(np.diag(curvature)))
    unit = np.where(unit > 1e-100, unit, 1.0)
    values, vectors = np.linalg.eigh(curvature / unit / unit[:, None])
    values = np.where(np.abs(values) > 1e-11, np.abs(values), 1.0) + damping
    return (vectors / values) @ vectors.T / unit / unit[:, None]


class Leaper(Protocol):
    def leap(self, position: np.ndarray, gradient: np.ndarray) -> tuple[np.ndarray, float]:
        """A better position, and the gain to expect there."""

    def retreat(self, position: np.ndarray) -> np.ndarray:
        """A place nearby from which steps can go on."""


@dataclass(frozen=True)
class Ascent:
    """A function to climb.

    Attributes:
        curvature: Minus the Hessian, which may be rough.
        reach: The most that each coordinate moves in one step.
        tolerance: The gain still to be had at which to stop.
        slack: How far the value may be off, so that the gradient has the last word.
        thrifty: Whether curvature costs so much that it is measured only when steps fail.
        leaper: Takes the place of steps for as long as it keeps its word.
    """

    evaluate: Smooth
    curvature: Callable[[np.ndarray], np.ndarray]
    reach: np.ndarray
    tolerance: float
    slack: float = 0.0
    thrifty: bool = False
    leaper: Leaper | None = None

    def climb(self, start: np.ndarray, steps: int, control: Control) -> Run:
        """The run's carry has the `position`, its `value`, and the `inverse` curvature."""
        carry = self._at(start)
        if not np.isfinite(carry["value"]) or not np.isfinite(carry["gradient"]).all():
            raise ModelError(
                "The likelihood is zero or undefined where the fit starts. Check that the "
                "written priors and the params' initial values suit the data."
            )
        leaping = {"inverse": np.zeros((len(start), len(start))), "age": -1}
        carry = carry | leaping if self.leaper else self._measured(carry)
        result = run(self._advance, carry, steps, control)
        left = result.carry["gradient"] @ result.carry["inverse"] @ result.carry["gradient"] / 2
        # The tolerance is far finer than matters, and a maximum at infinity may never meet it.
        level = (
            len(result.objective) > 4 * _STALE
            and np.ptp(result.objective[-4 * _STALE :]) < _NEAR / 10
        )
        near = left < max(_NEAR, self.tolerance)
        return result._replace(converged=bool((result.converged or level) and near))

    def _advance(self, carry: dict[str, Any], done: int, left: int) -> Advance:
        if carry["age"] < 0:
            return self._try_leap(carry, done)
        position, gradient, inverse = carry["position"], carry["gradient"], carry["inverse"]
        direction, fresh = inverse @ gradient, carry["age"] == 0
        gain = gradient @ direction / 2
        if gain < self.tolerance and (fresh or self.thrifty):
            return Advance(carry, carry["value"], True)
        found = None if gain < self.tolerance else self._search(carry, direction)
        if found is None and fresh:
            # Nothing higher along a true Newton step: as close as rounding or a kink allows.
            return Advance(carry, carry["value"], True)
        if found is not None:
            step, change = found[0] - position, gradient - found[2]
            carry = carry | dict(zip(("position", "value", "gradient"), found))
            bend = step @ change
            if bend > 0 and (self.thrifty or carry["age"] < _STALE):
                turned = inverse @ change
                inverse = inverse + np.outer(step, step) * (bend + change @ turned) / bend**2
                inverse -= (np.outer(turned, step) + np.outer(step, turned)) / bend
                return Advance(carry | {"inverse": inverse, "age": carry["age"] + 1}, found[1])
        return Advance(self._measured(carry), carry["value"])

    def _measured(self, carry: dict[str, Any]) -> dict[str, Any]:
        return carry | {"inverse": definite_inverse(self.curvature(carry["position"])), "age": 0}

    def _try_leap(self, carry: dict[str, Any], done: int) -> Advance:
        assert self.leaper is not None
        position, expected = self.leaper.leap(carry["position"], carry["gradient"])
        if expected < self.tolerance:
            return Advance(carry, carry["value"], True)
        landed = self._at(position)
        gain = landed["value"] - carry["value"] if np.isfinite(landed["gradient"]).all() else -1
        if gain > expected / 4 and done < _LEAPS:
            return Advance(carry | landed, landed["value"])
        carry = self._at(self.leaper.retreat(position if gain > 0 else carry["position"]))
        return Advance(self._measured(carry), carry["value"])

    def _at(self, position: np.ndarray) -> dict[str, Any]:
        value, gradient = self.evaluate(position)
        return {"position": position, "value": value, "gradient": gradient}

    def _search(self, carry: dict[str, Any], direction: np.ndarray) -> Any:
        """A better point along `direction`, with its value and gradient, or None."""
        reach = self.reach * np.maximum(np.abs(carry["position"]) / _LARGE, 1)
        longest = 1 / max(np.max(np.abs(direction) / reach), 1e-12)
        length, slope, best = min(1.0, longest), carry["gradient"] @ direction, None
        growing = True
        for _ in range(_TRIES):
            position = carry["position"] + length * direction
            value, gradient = self.evaluate(position)
            gain, ahead = value - (best[1] if best else carry["value"]), gradient @ direction
            unsure = best is None and gain > -self.slack and abs(ahead) < 0.8 * slope
            if np.isfinite(ahead) and (gain > 0 or unsure):
                best = (position, value, gradient)
                # Still steep, as on an exponential wall: stride on.
                if (
                    not growing
                    or ahead < (0.8 if self.thrifty else 0.3) * slope
                    or length >= longest
                ):
                    break
                length = min(3 * length, longest)
            elif best is not None or length * slope < self.tolerance:
                break
            else:
                vertex = slope * length / (2 * (slope * length - gain))
                length *= np.clip(np.nan_to_num(vertex), 0.1, 0.5)
                growing = False
        return best


def differences(
    gradient: Callable[[np.ndarray], np.ndarray],
    position: np.ndarray,
    eps: float,
    axes: np.ndarray | slice = slice(None),
) -> np.ndarray:
    """Minus the Hessian's rows for `axes`, from forward differences of the gradient."""
    here, moves = gradient(position), np.diag(eps**0.38 * np.maximum(np.abs(position), 1))[axes]
    return np.array([(here - gradient(position + move)) / move.sum() for move in moves])
