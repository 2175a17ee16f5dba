"""`Prior.learn`: from a prior and further tasks to a new prior."""

from dataclasses import replace
from time import perf_counter

import numpy as np

from ..data.screening import screen_columns, warn_of_extrapolation
from ..data.table import Data, Table
from ..errors import ModelError, NoRowsError, warn
from ..fitting import identification
from ..fitting.effects import Attributes
from ..fitting.training import Confounding, Training
from ..methods.abilities import Ability, refusal
from ..methods.base import Info
from ..model.protocol import target_columns
from ..model.reading import attribute_design, numeric_features
from ..model.rules import reference_values, require_row_rules, warn_of_gaps
from ..predictive.learned import Learned
from ..runtime.compilation import effort
from ..runtime.devices import jointly, total
from .diagnosis import diagnose, without_diagnosis
from .refitting import checked_state

_OF_ONE_FIT = {"log_evidence", "shortfall", "between_share", "rows_worth"}
LEARNED = "It has learned from further tasks since it was fitted."


def learn(learned: Learned, data: Data, joint: bool | None, progress: bool = True) -> Learned:
    started, method, program = perf_counter(), learned.method, learned.program
    if Ability.LEARN not in method.abilities.can:
        raise refusal(type(method).__name__, Ability.LEARN)
    if not learned.info["steps"]:
        raise ModelError("This prior is the one written in the model. Use mb.fit to learn one.")
    with learned.computing(), jointly(joint):
        table = Table.of(data, learned.task)
        with effort(small=bool(total(np.array(len(table))) <= learned.compilation.fitted_rows)):
            training = replace(_training(learned, table), progress=progress)
            learned, problems = _screened(learned, table)
            state, info = method.fit(
                program, replace(training, so_far=(learned.state, learned.info))
            )
            learned = replace(learned, state=checked_state(method, state))
            reference = reference_values(program, learned.params)
            info = _joined(learned.info, info, training, problems)
    return replace(learned, info=info | {"seconds": perf_counter() - started}, reference=reference)


def _training(learned: Learned, table: Table) -> Training:
    program, phi = learned.program, np.asarray(learned.params)
    if not (tasks := learned.tasks(table)).counts.any():
        raise NoRowsError("No row has a target.")
    tasks = tasks.take(np.flatnonzero(tasks.counts))
    require_row_rules(program, tasks, phi)
    warn_of_gaps(program, tasks)
    design, confounding = attribute_design(learned.schema, tasks.attributes), Confounding()
    if program.traits.non_centred:
        confounding = identification.confounding(program, tasks, phi)
    attributes = None if design is None else Attributes(*design)
    return Training(tasks, None, phi, None, 0, attributes, confounding)


def _screened(learned: Learned, table: Table) -> tuple[Learned, list[str]]:
    """With the features' ranges widened to the new rows; and the problems in those."""
    schema, program = learned.schema, learned.program
    features, targets = numeric_features(schema, program), target_columns(schema, program)
    warn_of_extrapolation(schema.read, table, learned.ranges)
    new, problems = screen_columns(schema.read, table, features, targets)
    for problem in problems:
        warn(problem)
    both = {name: [*ends, *new[name]] for name, ends in learned.ranges.items()}
    ranges = {name: [float(np.nanmin(x)), float(np.nanmax(x))] for name, x in both.items()}
    return replace(learned, ranges=ranges), problems


def _joined(before: Info, now: Info, training: Training, problems: list[str]) -> Info:
    """The method's facts are of the update, and the numbers of tasks and rows are of all."""
    given = total(np.array([len(training.tasks), training.tasks.counts.sum()])).tolist()
    now = dict(zip(("tasks", "rows"), given)) | now
    notes = [*without_diagnosis(before["notes"]), LEARNED, *now.get("notes", []), *problems]
    info = {name: fact for name, fact in (before | now).items() if name not in _OF_ONE_FIT}
    sizes = {name: before[name] + now[name] for name in ("tasks", "rows")}
    return diagnose(info | sizes | {"notes": [*dict.fromkeys(notes)]})
