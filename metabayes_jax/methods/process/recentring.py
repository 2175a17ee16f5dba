"""A second starting point, for a fit whose tasks' scales all lie to one side of their prior.

A factor on every task's scale trades off with the SDs that the scale multiplies. Only the scales'
prior tells the two apart, so L-BFGS can stall far along that direction. Moving the factor into the
SDs is a step of parameter expansion.
"""

from dataclasses import replace

import numpy as np

from ...runtime.devices import total
from .components import Coefficients, Scale, ScaleCoupling
from .components.base import Component
from .hyperprior import Hyperprior
from .objective import Objective
from .process import find

_STANDARD_ERRORS, _MOST_TASKS = 2.0, 16  # with more tasks, a smaller offset changes no prediction


def recentred(objective: Objective, theta: np.ndarray) -> np.ndarray | None:
    """None if the mean of the tasks' log scales is near enough to zero."""
    components, _ = objective.unpack(theta)
    if (scale := find(components, Scale)) is None:
        return None
    n, mean, sd = _log_scales(objective)
    if abs(mean) * np.sqrt(min(n, _MOST_TASKS)) < _STANDARD_ERRORS * np.exp(scale.log_sd):
        return None
    power = coupling.power if (coupling := find(components, ScaleCoupling)) else 0.0

    def moved(part: Component) -> Component:
        if isinstance(part, Scale):
            return replace(part, log_sd=np.log(sd))
        if isinstance(part, Coefficients):
            return replace(part, log_sd=part.log_sd + power * mean)
        return part.scaled(np.array(mean)) if part.by_kind else part

    change = Hyperprior(tuple(map(moved, components))).origin - Hyperprior(components).origin
    return theta + np.pad(change, (0, len(theta) - len(change)))


def _log_scales(objective: Objective) -> tuple[float, float, float]:
    """The number of tasks; and the mean and SD of their posteriors, taken together."""
    sums = np.zeros(3)
    for part, scales in zip(objective.parts, objective.scales):
        nodes, weights = (np.asarray(x, float)[part.places >= 0] for x in scales)
        sums += [(weights * nodes**power).sum() for power in range(3)]
    n, first, second = total(sums)
    return n, first / n, np.sqrt(second / n - (first / n) ** 2)
