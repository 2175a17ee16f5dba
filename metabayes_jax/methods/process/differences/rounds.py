"""The modes and the stationary components are fitted in turn, and kept if held-out tasks gain."""

from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np

from ....errors import ModelError, count
from ....fitting.training import Training
from ....kernels.axes import Tree, take
from ....model.program import Program
from ..components import Modes, ScaleCoupling, UnseenInputs
from ..components.base import Component, Components
from ..hyperprior import Hyperprior
from ..inputs import TrainingSet
from ..maximum import Maximum, find_maximum
from ..process import Process, find
from .fallback import unseen_inputs
from .kernels import Space
from .kinds import LEAST_TASKS, SIZES, is_clear_gain
from .learning import Differences, Learner

_LEAST_TASKS, _MOST_ROUNDS = 8, 3
_LEAST_GAIN = 8.0  # nats: a smaller one can come from the choices that the held-out tasks made
_WORTH_A_ROUND, _WORTH_POOLING = 0.4, 0.1  # nats per row, gained by the round before
_MOST_MULTIPLE = 2.0  # of the first estimate of the gain, which fitting again may reach


class LearnedModes(NamedTuple):
    """`maximum` is with each fold's modes, and `modes` are those of all tasks."""

    maximum: Maximum
    modes: Modes
    unseen: UnseenInputs

    def for_new_tasks(self, draws: Components) -> Components:
        """Draws of the components of `maximum`, with the modes of all tasks for the folds'."""
        drawn = find(draws, Modes)
        assert drawn is not None
        modes, unseen = _like_draws((self.modes, self.unseen), draws)
        modes = replace(modes, **{name: getattr(drawn, name) for name in Modes.hyperparameters()})
        return *_with(draws, modes), unseen

    def padded(self, draws: Components) -> Components:
        """Draws of the stationary fit with the same components, so that one compilation serves."""
        idle = self.modes.without_effect(), self.unseen.without_effect()
        modes, unseen = _like_draws(idle, draws)
        return *_with(draws, modes), unseen


def _like_draws(tree: Tree, draws: Components) -> Tree:
    """Repeated for each of the draws, in their precision."""
    first = jax.tree.leaves(draws)[0]
    return jax.tree.map(lambda x: np.asarray(x, first.dtype)[None].repeat(len(first), 0), tree)


def learn_modes(
    program: Program,
    training: Training,
    data: TrainingSet,
    stationary: Maximum,
    kinds: int | None,
    to_beat: float,
) -> LearnedModes | None:
    """None if they predict held-out tasks no better, unless several `kinds` are asked for.

    `to_beat` is what another model gains on the stationary one, in nats per row.
    """
    required = kinds is not None and kinds > 1
    if training.n_tasks < (least := max(_LEAST_TASKS, LEAST_TASKS * (kinds or 1))):
        if required:
            raise ModelError(
                f"{kinds} kinds of task need at least {least} tasks, and the table has "
                f"{count(training.n_tasks, 'task')}. Leave components= out, and the data choose."
            )
        return None
    first = Process(data.terms, stationary.components)
    learner = Learner(data, Space.of(data, first), kinds)
    found = learner.learn(stationary)
    # Those gains hold each task's scale where the stationary fit put it, which tells against kinds.
    promising = found.gains.sum() > _LEAST_GAIN / 2 and is_clear_gain(found.gains)
    by_row = found.gains.mean() / training.task_size
    # The stationary fit may have taken kinds for differences in scale or for effects of the
    # attributes. EM would keep those, so the first estimate is no guide to the gain without them.
    confounded = found.kinds > 1 or bool(data.terms.attribute_terms)
    beaten = to_beat > _MOST_MULTIPLE * max(by_row, 0) and not (required or confounded)
    if beaten or not (promising or found.kinds > 1):
        return None
    best = _refitted(program, training, learner, found, stationary)
    if not ((gain := best.value - stationary.value) >= _LEAST_GAIN or required):
        return None

    def better(again: Differences) -> tuple[Maximum, Differences]:
        trial = _refitted(program, training, learner, again, best)
        return (trial, again) if trial.value > best.value else (best, found)

    rows = best.whole.objective.rows
    if confounded and gain > _WORTH_POOLING * rows:
        best, found = better(learner.learn(best, pooled=True))
    for _ in range(_MOST_ROUNDS - 1):
        if gain < _WORTH_A_ROUND * rows:
            break
        before, (best, found) = best.value, better(learner.learn(best))
        gain = best.value - before
    if best.value - stationary.value < to_beat * rows and not required:
        return None
    functions, of_all = take((found.modes.functions, found.modes.kinds), slice(-1, None))
    unseen = unseen_inputs(data, learner.space, first, Process(data.terms, best.components))
    return LearnedModes(best, replace(found.modes, functions=functions, kinds=of_all), unseen)


def _refitted(
    program: Program, training: Training, learner: Learner, found: Differences, before: Maximum
) -> Maximum:
    """The hyperparameters again, with each task under the modes that were learned without it.

    Its value counts the uncertainty in the tasks' kinds and in the detail of the mean.
    """
    fitted = before.components

    def started(part: Component) -> Component:
        if isinstance(part, ScaleCoupling):
            return replace(part, power=np.array(found.covariance.power))
        return part if find(fitted, Modes) else part.beside_modes(learner.space.spacing)

    tasks, log_weight = learner.assigned(found, before)
    kinds = found.modes.kinds.padded(max(learner.kinds or 1, SIZES[-1]))
    modes, objective = replace(found.modes, kinds=kinds), before.whole.objective
    hyperprior = Hyperprior(_with(objective.problem.hyperprior.centre, modes))
    start = _with(jax.device_get(tuple(map(started, fitted))), modes), before
    maximum = find_maximum(program, training, tasks, hyperprior, True, start)
    return maximum._replace(value=maximum.value + log_weight - found.covariance.penalty)


def _with(components: Components, modes: Modes) -> Components:
    """With these modes in place of any others. They follow the intercept and slopes."""
    first, *others = (part for part in components if not isinstance(part, Modes))
    return first, modes, *others
