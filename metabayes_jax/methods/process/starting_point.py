"""Where the search for a Gaussian process's hyperparameters starts."""

from dataclasses import replace

import numpy as np

from ...fitting.training import Training
from ...runtime.devices import total
from ...runtime.loop import Control
from .components import Coefficients, PowerTransform, Season
from .components.base import Component, Components
from .hyperprior import Hyperprior
from .objective import Objective
from .optimiser import maximise
from .process import find

_LEVEL_STEPS = 16
_POWERS, _LINEAR_FROM = (0.0, 0.5, 1.0), 2.5  # so that the power applies to nearly all targets
_ROUNDS, _SETTLED = 8, 0.2


def starting_point(objective: Objective, training: Training) -> np.ndarray:
    """The hyperprior's centre, but with a power and SDs within tasks that suit the rows.

    A factor on every task's scale trades off with the SDs that the scale multiplies, and only the
    scales' prior tells the two apart. From a wrong power, or from SDs that are far too large, the
    scales take up the difference, and L-BFGS stalls before it has moved that into the SDs.
    """
    terms, components = objective.problem.terms, objective.problem.hyperprior.centre
    if terms.scale_by_task:
        if find(components, PowerTransform):
            each = [_with_power(components, power) for power in _POWERS]
            components = max(each, key=lambda x: replace(objective)(_theta(objective, x))[0])
        components = _recentred(objective, components)
    if not (terms.harmonics and terms.sparse):
        return _theta(objective, components)
    # The levels are fitted first, under a smooth shared curve and any shape of season. A shock to
    # all tasks then goes to the effect of its time, unless it comes every season.
    components = tuple(x.of_any_shape() if isinstance(x, Season) else x for x in components)
    theta, held = _theta(objective, components), len(objective.problem.hyperprior.scales)
    return maximise(objective, theta, _LEVEL_STEPS, training.params, Control(), held).carry[0]


def _theta(objective: Objective, components: Components) -> np.ndarray:
    problem = objective.problem
    own = Hyperprior(components).origin - problem.hyperprior.origin
    return np.pad(own, (0, 2 * len(problem.level_rows)))


def _with_power(components: Components, power: float) -> Components:
    def changed(part: PowerTransform) -> PowerTransform:
        return replace(part, power=np.array(power), linear_from=np.array(_LINEAR_FROM))

    return tuple(changed(x) if isinstance(x, PowerTransform) else x for x in components)


def _recentred(objective: Objective, components: Components) -> Components:
    """With the mean of the tasks' log scales moved into the SDs, here and in the objective."""
    for _ in range(_ROUNDS):
        objective(_theta(objective, components))
        shift = _mean_log_scale(objective)
        components = tuple(_scaled(part, shift) for part in components)
        objective.scales = [x._replace(nodes=x.nodes - shift) for x in objective.scales]
        if abs(shift) < _SETTLED:
            break
    return components


def _scaled(part: Component, log_factor: np.ndarray) -> Component:
    within_tasks = part.by_kind and not isinstance(part, Coefficients)
    return part.scaled(log_factor) if within_tasks else part


def _mean_log_scale(objective: Objective) -> np.ndarray:
    sums = np.zeros(2)
    for part, scales in zip(objective.parts, objective.scales):
        nodes, weights = (np.asarray(x, float)[part.places >= 0] for x in scales)
        sums += weights.sum(), (weights * nodes).sum()
    tasks, summed = total(sums)
    return np.array(summed / tasks)
