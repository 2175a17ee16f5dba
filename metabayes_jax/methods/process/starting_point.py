"""Where the search for a Gaussian process's hyperparameters starts."""

import numpy as np

from ...fitting.training import Training
from ...runtime.devices import total
from ...runtime.loop import Control
from .components import Coefficients, Season
from .components.base import Component, Components
from .hyperprior import Hyperprior
from .objective import Objective
from .optimiser import maximise

_LEVEL_STEPS = 16


def starting_point(objective: Objective, training: Training) -> np.ndarray:
    """The hyperprior's centre, with the SDs within a task at about the size that the rows show.

    A factor on every task's scale trades off with the SDs that the scale multiplies, and only the
    scales' prior tells the two apart. From SDs that are far too large, the scales take up the
    difference, and L-BFGS stalls before it has moved that into the SDs.
    """
    terms, components = objective.problem.terms, objective.problem.hyperprior.centre
    if terms.scale_by_task:
        objective(_theta(objective, components))
        shift = _mean_log_scale(objective)
        components = tuple(_scaled(part, shift) for part in components)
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
