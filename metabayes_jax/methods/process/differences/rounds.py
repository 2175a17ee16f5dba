"""Modes and the stationary components are fitted in turn, and kept if held-out tasks gain."""

from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from ....errors import ModelError, count
from ....fitting.training import Training
from ....kernels.axes import take
from ....model.program import Program
from ....model.terms import Terms
from ....runtime.compilation import jit
from ....runtime.devices import agreed
from ..components import Drift, Modes, OwnSurface, ScaleCoupling, SmoothDrift, UnseenInputs
from ..components.base import Components
from ..hyperprior import Hyperprior
from ..inputs import Columns, Inputs, TrainingSet
from ..maximum import Maximum, find_maximum
from ..prior import ProcessPrior, SharedWeights
from ..process import Process, find
from .kernels import Space
from .kinds import LEAST_TASKS, SIZES, is_clear_gain
from .learning import Learner

_LEAST_TASKS, _MOST_ROUNDS = 8, 3
_WORTH_A_ROUND = 0.25  # nats per row, gained by the round before


class LearnedModes(NamedTuple):
    """`maximum` is with each fold's modes, and `modes` are those of all tasks."""

    maximum: Maximum
    modes: Modes
    unseen: UnseenInputs

    def completed(self, prior: ProcessPrior) -> ProcessPrior:
        """With the modes of all tasks in place of the folds'."""
        n, fitted = len(prior.weights.mean), Process(self.terms, prior.components).get(Modes)
        modes, unseen, marginal = jax.tree.map(
            lambda x: np.repeat(np.asarray(x, fitted.mean.dtype)[None], n, axis=0),
            (self.modes, self.unseen, self._marginal_weights()),
        )
        modes = replace(
            modes,
            log_factors=fitted.log_factors,
            scaled_logit=fitted.scaled_logit,
            log_level_sd=fitted.log_level_sd,
        )
        return prior._replace(
            components=(*_with(prior.components, modes), unseen), marginal=marginal
        )

    @property
    def terms(self) -> Terms:
        return self.maximum.whole.objective.problem.terms

    def _marginal_weights(self) -> SharedWeights | None:
        """The fit takes each task's kind as known. Here the tasks are of one kind, with the
        covariance that all kinds have together, as in a generalised estimating equation.
        """
        if not (self.modes.kinds.means.any() or self.modes.kinds.effects.any()):
            return None
        objective, theta = self.maximum.whole
        centre = objective.problem.hyperprior.centre
        modes = Process(self.terms, centre).get(Modes)
        zeros = jax.tree.map(np.zeros_like, modes.kinds)
        pooled = replace(
            modes, kinds=zeros._replace(roots=zeros.roots + np.eye(zeros.roots.shape[-1]))
        )
        problem = replace(objective.problem, hyperprior=Hyperprior(_with(centre, pooled)))
        (objective := replace(objective, problem=problem))(theta)
        return jax.device_get(objective.weights)


def learn_modes(
    program: Program, training: Training, data: TrainingSet, stationary: Maximum, kinds: int | None
) -> LearnedModes | None:
    """None if they predict held-out tasks no better than `stationary`, and no `kinds` are asked for."""
    forced = kinds is not None and kinds > 1
    if training.n_tasks < (least := max(_LEAST_TASKS, LEAST_TASKS * (kinds or 1))):
        if forced:
            raise ModelError(
                f"{kinds} kinds of task need at least {least} tasks, and the table has "
                f"{count(training.n_tasks, 'task')}. Leave components= out, and the data choose."
            )
        return None
    first = Process(data.terms, stationary.components)
    learner, centre = (
        Learner(data, Space.of(data, first), kinds),
        stationary.whole.objective.problem.hyperprior.centre,
    )
    best, modes, found = stationary, None, None
    import os
    import time

    for _ in range(_MOST_ROUNDS):
        t0 = time.process_time()
        found = learner.learn(*best.whole, found)
        if os.environ.get("TRACE"):
            print(
                f"LEARNED {found.gains.sum():.1f} +- {found.gains.std() * len(found.gains) ** 0.5:.1f} K={found.modes.kinds.means.shape[1]} p={learner.space.kernels.shape[1]} t={time.process_time() - t0:.2f}"
            )
        if modes is None and not (
            found.modes.kinds.logits.shape[-1] > 1 or agreed(is_clear_gain(found.gains))
        ):
            break
        t0 = time.process_time()
        tasks, log_weight = learner.assigned(found, *best.whole)
        folds = replace(found.modes, kinds=found.modes.kinds.padded(max(kinds or 1, SIZES[-1])))
        start = tuple(
            part.beside_modes(learner.space.spacing) if modes is None else part
            for part in best.components
        )
        start = tuple(
            replace(part, power=np.array(found.covariance.power))
            if isinstance(part, ScaleCoupling)
            else part
            for part in start
        )
        begin = _with(jax.device_get(start), folds), best.whole.objective.phi
        trial = find_maximum(
            program, training, tasks, Hyperprior(_with(centre, folds)), True, begin
        )
        trial = trial._replace(value=trial.value + log_weight - found.covariance.penalty)
        gain = trial.value - best.value
        if os.environ.get("TRACE"):
            print(
                f"REFIT {gain:.1f} rows={trial.whole.objective.rows} steps={len(trial.run.objective)} t={time.process_time() - t0:.2f}",
                np.exp(find(trial.components, Modes).log_factors).round(2),
                "scaled",
                find(trial.components, Modes).scaled_logit.round(2),
                "lev",
                np.exp(find(trial.components, Modes).log_level_sd).round(3),
                "pow",
                getattr(find(trial.components, ScaleCoupling), "power", 0),
                {
                    type(c).__name__[:6]: np.exp(c.log_sd).round(4).ravel()[:2].tolist()
                    for c in trial.components
                    if hasattr(c, "log_sd")
                },
            )
        if gain > 0 or (forced and modes is None):
            best, modes = trial, found.modes
        if gain < _WORTH_A_ROUND * trial.whole.objective.rows:
            break
    if modes is None:
        return None
    modes = replace(modes, functions=modes.functions[-1:], kinds=take(modes.kinds, slice(-1, None)))
    return LearnedModes(
        best, modes, _unseen_inputs(learner, first, Process(data.terms, best.components))
    )


def _with(components: Components, modes: Modes) -> Components:
    """With these modes in place of any others. They follow the intercept and slopes."""
    first, *others = (part for part in components if not isinstance(part, Modes))
    return first, modes, *others


def _unseen_inputs(learner: Learner, before: Process, after: Process) -> UnseenInputs:
    basis, lead = learner.space.basis, learner.data.span / 8
    sizes = len(basis.times), len(basis.points)
    first, second = (
        np.pad(w, [(0, 0), (0, n - w.shape[1])]) for w, n in zip(learner.space.whiteners, sizes)
    )
    share, in_features = 0.0, 0.0
    if before.terms.time:
        share = max(1 - _forecast_variance(after, lead) / _forecast_variance(before, lead), 0.0)
    if before.find(OwnSurface):
        in_features = max(_nonlinear_variance(before) - _nonlinear_variance(after), 0.0)
    variances = np.array([before.terms.time * share * (basis.serial_sd**2).sum(), in_features])
    unseen = UnseenInputs(basis, np.array(share), (first, second), variances, np.zeros(2))
    in_training = np.asarray(_unexplained(before.terms, unseen, learner.sampled_rows)).max(axis=0)
    return replace(unseen, in_training=agreed(in_training))


def _forecast_variance(process: Process, lead: float) -> float:
    """Of the processes in time, this far ahead of a known state."""
    variance = 0.0
    for part in filter(None, [process.find(Drift), process.find(SmoothDrift)]):
        kept = np.square(part.state_space(None, lead).transition[0]).sum()
        variance += np.exp(2 * part.log_sd) * (1 - kept)
    return variance


def _nonlinear_variance(process: Process) -> float:
    return np.exp(2 * process.get(OwnSurface).log_sd) + np.exp(2 * process.typical_log_noise)


@jit(0)
def _unexplained(terms: Terms, unseen: UnseenInputs, columns: Columns) -> Array:
    return unseen.unexplained(Inputs.of(terms, columns))
