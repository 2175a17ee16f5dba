"""The hyperparameters of greatest evidence: found on a sample of tasks, and applied to all."""

from typing import NamedTuple

import numpy as np

from ...data.chunks import GENEROUS_PADDING
from ...data.tasks import Ragged
from ...fitting.training import Training
from ...model.program import Program, terms_of
from ...runtime.devices import span
from ...runtime.loop import Control, Run
from .components.base import Components
from .hyperprior import Hyperprior
from .objective import Objective
from .optimiser import maximise
from .problem import EarlierFit, Problem
from .starting_point import starting_point

_STEPS, _SWEEPS = 400, 12
_SAMPLE_ROWS, _TASK_ROWS, RUN = 8192, 512, 64  # a longer task gives runs of consecutive rows
SAMPLE_PADDING = 2 * _SAMPLE_ROWS


class Fitted(NamedTuple):
    """An objective, with its tasks' posteriors at `theta`."""

    objective: Objective
    theta: np.ndarray

    @property
    def levels(self) -> np.ndarray:
        """The part of `theta` that is not hyperparameters."""
        return self.theta[len(self.objective.problem.hyperprior.scales) :]


class Maximum(NamedTuple):
    """`sampled` and `whole` are one, unless the table is large.

    Attributes:
        value: Of the objective on all tasks.
    """

    sampled: Fitted
    whole: Fitted
    run: Run
    value: float

    @property
    def components(self) -> Components:
        return self.whole.objective.unpack(self.whole.theta)[0]

    @property
    def log_evidence(self) -> float:
        return self.value - self.whole.objective.penalty


def find_maximum(
    program: Program,
    training: Training,
    tasks: Ragged,
    hyperprior: Hyperprior,
    penalised: bool,
    start: tuple[Components, Maximum] | None = None,
    earlier: EarlierFit | None = None,
) -> Maximum:
    """From `starting_point`; from some components, and all else of another fit; or, after
    `earlier` tasks, from the centre of the hyperprior.
    """
    terms = terms_of(program)
    some = sample(tasks, _SAMPLE_ROWS, _TASK_ROWS) if penalised else tasks
    problem, size = Problem.of(terms, penalised, hyperprior, some, earlier), len(hyperprior.scales)
    phi = start[1].whole.objective.phi if start else training.params
    objective = Objective.of(program, problem, some, phi, SAMPLE_PADDING)
    if start:
        components, before = start
        theta = np.append(Hyperprior(components).origin - hyperprior.origin, before.sampled.levels)
    else:
        theta = np.zeros(size) if earlier else starting_point(objective, training)
    control = Control(progress=training.progress) if start else training
    run = maximise(objective, theta, training.steps or _STEPS, training.params, control)
    theta, objective.phi = run.carry
    if not terms.gaussian:
        objective.refresh(theta, _SWEEPS)
    whole = sampled = Fitted(objective, theta)
    if objective.rows < span(int(tasks.sizes.sum()))[1]:
        theta = np.append(theta[:size], (start[1].whole if start else sampled).levels)
        whole, converged = _on_all_rows(Fitted(objective, theta), tasks, training)
        run = run._replace(converged=run.converged and converged)
    return Maximum(sampled, whole, run, whole.objective(whole.theta)[0])


def _on_all_rows(sampled: Fitted, tasks: Ragged, training: Training) -> tuple[Fitted, bool]:
    """At the hyperparameters that a sample gave; and whether the levels' fit converged."""
    (before, theta), converged = sampled, True
    terms, hyperprior = before.problem.terms, before.problem.hyperprior
    problem = Problem.of(terms, before.problem.penalised, hyperprior, tasks, before.problem.earlier)
    objective = Objective.of(before.program, problem, tasks, before.phi, GENEROUS_PADDING)
    if len(problem.level_rows):  # a sample says too little of each level
        steps, held = training.steps or _STEPS, len(hyperprior.scales)
        again = maximise(objective, theta, steps, training.params, Control(), held)
        theta, converged = again.carry[0], again.converged
    if not terms.gaussian:
        objective.refresh(theta, _SWEEPS)
    return Fitted(objective, theta), converged


def sample(tasks: Ragged, rows: int, task_rows: int) -> Ragged:
    """A systematic sample of about so many `rows`. A task may be thinned to `task_rows`."""
    most = rows * tasks.sizes.sum() / span(int(tasks.sizes.sum()))[1]
    if tasks.sizes.sum() <= most:
        return tasks
    sizes = np.minimum(tasks.sizes, max(task_rows, int(most / len(tasks)) // RUN * RUN))
    n = int(np.clip(len(tasks) * most / sizes.sum(), 1, len(tasks)))
    chosen = ((np.arange(n) + 0.5) * len(tasks) / n).astype(int)
    tasks, sizes = tasks.take(chosen), sizes[chosen]
    return tasks.thinned(sizes, RUN if "time" in tasks.rows.columns else 1)
