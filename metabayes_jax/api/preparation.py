"""What `fit` and `learner` do before and after a method runs."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from time import perf_counter
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array
from jax.typing import ArrayLike

from ..data.frames import as_pandas, backend_of
from ..data.screening import Ranges, screen_columns
from ..data.steps import Steps
from ..data.table import DEFAULT_TASK, Data, Table, Task, task_columns
from ..data.tasks import Ragged, Rows, Tasks
from ..errors import DataError, ModelError, require_count, warn
from ..fitting.effects import Attributes
from ..fitting.training import Training
from ..methods.base import Info, Method
from ..model.function import as_model
from ..model.identity import Sampler
from ..model.protocol import ModelLike, Schema, target_columns
from ..model.reading import attribute_design, numeric_features, read_tasks
from ..model.rules import reference_values, require_row_rules, warn_of_gaps
from ..model.terms import Roles
from ..model.written import initial_params
from ..predictive.learned import Learned
from ..runtime.compilation import effort, release_old_code
from ..runtime.devices import is_joint, jointly, precision, total
from .diagnosis import diagnose
from .planning import Plan, identified, make_plan
from .prior import Prior

if TYPE_CHECKING:
    from narwhals import Implementation

TaskSampler = Callable[[Array], Mapping[str, ArrayLike]]

_SAMPLED_TASKS = (32, 1024)  # the least and most that stand in for a sampler
_SAMPLED_NUMBERS = 2**22


@dataclass(frozen=True)
class Prepared:
    """A fit that is ready to run. `problems` are what it has warned of."""

    plan: Plan
    training: Training
    task: Task | None
    ranges: Ranges
    time_steps: Steps | None
    problems: list[str]
    backend: "Implementation | None"
    started: float

    def prior(self, found: Learned, findings: Sequence[str] = ()) -> Prior:
        info = diagnose(_in_units(found, self.training.tasks))
        reference = reference_values(found.program, found.params)
        notes = [*self.plan.notes, *info["notes"], *self.problems, *findings]
        info |= {"notes": notes, "seconds": perf_counter() - self.started}
        found = replace(found, info=info, task=self.task, ranges=self.ranges, reference=reference)
        return Prior(replace(found, steps=self.time_steps), self.backend)


@contextmanager
def prepared(
    model: ModelLike,
    data: Data | TaskSampler,
    task: Task | None,
    time: Hashable | None,
    attributes: Sequence[Hashable],
    shared: Sequence[str],
    fixed: Sequence[str],
    columns: Mapping[str, Hashable | list[Hashable]] | None,
    method: Method | None,
    steps: int | None,
    seed: int,
    joint: bool | None,
) -> Iterator[Prepared]:
    """The arguments are those of `fit`. The method's precision holds inside."""
    started, task = perf_counter(), task_columns(task)
    backend, data = backend_of(data), as_pandas(data)
    sampler = data if callable(data) else None
    steps = _checked_steps(method, steps)
    require_count("seed", seed, 0)
    if isinstance(data, pd.DataFrame) and task is None and DEFAULT_TASK not in data and steps != 0:
        raise DataError("Say which column tells the tasks apart, with task=.")
    release_old_code()
    with precision("float64" if method is None else method.precision), jointly(joint):
        table = Table.of(data if sampler is None else _sample_tasks(sampler, seed), task)
        roles = Roles.of(time, attributes, task, shared, fixed)
        bound = as_model(model).bind_roles(table, columns, roles)
        plan = make_plan(bound, method, steps)
        most = plan.method.compilation(plan.program).fitted_rows
        with effort(small=bool(total(np.array(len(table))) <= most)):
            tasks, params = _tasks(plan, table), initial_params(plan.program, seed)
            require_row_rules(plan.program, tasks, params)
            warn_of_gaps(plan.program, tasks)
            # Otherwise the rows do not limit what is known.
            screened = plan.steps != 0 and sampler is None
            ranges, problems = _screen(plan, table, tasks, screened)
            plan = identified(plan, bound, method, tasks, params)
            training = _training(plan, tasks, sampler, params, seed)
            time_steps = None if time is None else Steps.of(table, time)
            problems += plan.problems
            yield Prepared(plan, training, task, ranges, time_steps, problems, backend, started)


def _checked_steps(method: Method | None, steps: int | None) -> int | None:
    """The `steps` of `fit`, or else the method's."""
    if method is not None and not isinstance(method, Method):
        raise ModelError(f"method must be an instance such as mb.Laplace(), not {method!r}.")
    if steps is None and method is not None:
        steps = method.steps
    if steps is not None:
        require_count("steps", steps, 0)
    return steps


def _tasks(plan: Plan, table: Table) -> Ragged:
    """Those that have a target."""
    tasks = read_tasks(plan.schema, plan.program, table)
    if not tasks.counts.any():
        raise DataError("No row has a target.")
    return tasks if tasks.counts.all() else tasks.take(np.flatnonzero(tasks.counts))


def _screen(plan: Plan, table: Table, tasks: Ragged, wanted: bool) -> tuple[Ranges, list[str]]:
    """The range of each feature, and the problems in the columns, of which it warns."""
    schema, program = plan.schema, plan.program
    features, targets = numeric_features(schema, program), target_columns(schema, program)
    ranges, problems = screen_columns(schema.read, table, features, targets)
    if not wanted:
        return {}, []
    problems += schema.problems(program, tasks.rows)
    for problem in problems:
        warn(problem)
    return ranges, problems


def _training(
    plan: Plan, tasks: Ragged, sampler: TaskSampler | None, phi: np.ndarray, seed: int
) -> Training:
    draw = None if sampler is None else _encoded(sampler, plan)
    design = attribute_design(plan.schema, tasks.attributes)
    attributes = None if design is None else Attributes(*design)
    return Training(tasks, draw, phi, plan.steps, seed, attributes, plan.confounding)


def _in_units(found: Learned, tasks: Ragged) -> Info:
    """The fit's facts with the size of its data, and its evidence in the target's own units."""
    n_tasks, n_rows = total(np.array([len(tasks), tasks.counts.sum()])).tolist()
    info = {"method": type(found.method).__name__, "tasks": n_tasks, "rows": n_rows} | found.info
    if "log_evidence" in info:
        jacobian = log_jacobian(found.schema, tasks)
        info |= {k: info[k] - jacobian for k in ("log_evidence", "objective") if k in info}
    return info


def log_jacobian(schema: Schema, tasks: Ragged) -> float:
    """What the evidence of the standardised targets exceeds that in their own units by."""
    return float(total(np.array(tasks.rows.density_weights.sum())) * np.log(schema.units.scale))


def _sample_tasks(sampler: TaskSampler, seed: int) -> Tasks:
    """Tasks that fix the scalings, and that methods without episodes are fitted on."""
    key = jax.random.fold_in(jax.random.key(seed), 2**31 - 1)
    try:
        traced = Sampler.of(sampler)
    except jax.errors.JAXTypeError as error:
        raise DataError("The sampler must be traceable: use jax.random and jax.numpy.") from error
    if not isinstance(traced.shapes, Mapping):
        raise DataError("The sampler must return a dict of one task's arrays, by column name.")
    size = sum(leaf.size for leaf in jax.tree.leaves(traced.shapes))
    keys = jax.random.split(key, int(np.clip(_SAMPLED_NUMBERS // max(size, 1), *_SAMPLED_TASKS)))
    if is_joint():
        keys = keys[jax.process_index() :: jax.process_count()]
    return Tasks.from_arrays(**_sample(traced, keys))


@partial(jax.jit, static_argnums=0)
def _sample(sampler: Sampler, keys: Array) -> dict[str, Array]:
    return jax.vmap(sampler)(keys)


def _encoded(sampler: TaskSampler, plan: Plan) -> Sampler:
    def draw(key: Array) -> Rows:
        columns = plan.schema.encode({name: jnp.asarray(v) for name, v in sampler(key).items()})
        seen = jnp.ones(len(next(iter(columns.values()))), bool)
        return Rows(columns, dict.fromkeys(plan.program.model.observed, seen))

    return Sampler.of(draw)
