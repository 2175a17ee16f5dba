"""`fit`: from a model and tasks to a `Prior`."""

import hashlib
import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from time import perf_counter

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
from ..model.identity import ADDRESS, Sampler
from ..model.protocol import ModelLike
from ..model.reading import attribute_design, numeric_features, read_tasks
from ..model.rules import reference_values, require_row_rules, warn_of_gaps
from ..model.terms import Roles
from ..model.written import initial_params
from ..predictive.learned import Learned
from ..runtime.compilation import SMALL_ROWS, effort, release_old_code
from ..runtime.devices import gather, is_joint, jointly, precision, total
from .diagnosis import diagnose
from .planning import Plan, identified, make_plan
from .prior import Prior
from .refitting import checked, fitted

TaskSampler = Callable[[Array], Mapping[str, ArrayLike]]

_SAMPLED_TASKS = (32, 1024)  # the least and most that stand in for a sampler
_SAMPLED_NUMBERS = 2**22


def fit(
    model: ModelLike,
    data: Data | TaskSampler,
    *,
    task: Task | None = None,
    time: Hashable | None = None,
    attributes: Sequence[Hashable] = (),
    shared: Sequence[str] = (),
    fixed: Sequence[str] = (),
    columns: Mapping[str, Hashable | list[Hashable]] | None = None,
    method: Method | None = None,
    steps: int | None = None,
    seed: int = 0,
    progress: bool | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    check: bool = True,
    joint: bool | None = None,
) -> Prior:
    """Learn from many tasks, and return the `Prior` that they have in common.

    Args:
        model: `Curves`, a `Regression`, or a NumPyro function for one task.
        data: A pandas, Polars or Arrow frame, `Tasks`, or a traceable `sampler(key)` that returns
            one task's arrays.
        task: The frame's column that says which task a row belongs to, or a list of columns.
            A column named `task` needs no mention.
        time: The column of numbers or dates that orders a task's rows.
        attributes: Columns that are constant in a task, and known before its first row.
        shared: Sites of a NumPyro function that all tasks share. They keep their written priors.
        fixed: Latents of a NumPyro function that keep their written priors.
        columns: The column, or list of columns, for each argument not named after its own.
        method: By default `Conjugate` for a linear-Gaussian model, else the best that applies.
        steps: Overrides the method's own. 0 keeps the written prior, uncalibrated.
        progress: False hides the progress of a long fit.
        checkpoint: A file that a long fit keeps its progress in, resumes from, and removes.
        check: Whether to test the residuals. A calibrated fit by `Conjugate`, `Laplace` or
            `Variational` allows for any serial correlation or overdispersion in them. Every other
            finding gives a note or a warning.
        joint: With several JAX processes, False fits in this one alone. By default all fit
            together, and must call `fit` within a minute of each other; True skips that check.

    Raises:
        DataError: The data or the checkpoint cannot be used. The message names the column or row.
        ModelError: The model, the method or an option cannot be used.

    Examples:
        >>> mb.fit(mb.Regression("Reaction", ["Days"]), history, task="Subject")
        Prior(Conjugate, 17 tasks, 170 rows)
    """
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
        few = total(np.array(len(table))) <= SMALL_ROWS
        with effort(small=few and plan.method.compilation(plan.program).runs_quickly):
            tasks, params = _tasks(plan, table), initial_params(plan.program, seed)
            require_row_rules(plan.program, tasks, params)
            warn_of_gaps(plan.program, tasks)
            # Otherwise the rows do not limit what is known.
            screened = plan.steps != 0 and sampler is None
            ranges, problems = _screen(plan, table, tasks, screened)
            plan = identified(plan, bound, method, tasks, params)
            training = _training(plan, tasks, sampler, params, seed, progress in (None, True))
            if checkpoint is not None:
                identity = _identity(plan, training)
                training = replace(training, checkpoint=Path(checkpoint), identity=identity)
            found = fitted(plan.schema, plan.program, plan.method, training)
            problems += plan.problems
            if check and plan.steps != 0:
                found, findings = checked(found, training)
                problems += findings
            info = diagnose(_in_units(found, tasks))
            time_steps = None if time is None else Steps.of(table, time)
            reference = reference_values(found.program, found.params)
            if training.checkpoint is not None:
                gather(0)  # no process may still be reading it
                training.checkpoint.unlink(missing_ok=True)
    info |= {"notes": [*plan.notes, *info["notes"], *problems], "seconds": perf_counter() - started}
    found = replace(found, info=info, task=task, ranges=ranges, reference=reference)
    return Prior(replace(found, steps=time_steps), backend)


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
    schema = plan.schema
    targets = [name for target in plan.program.targets for name in schema.sources[target]]
    features = numeric_features(schema, plan.program)
    ranges, problems = screen_columns(schema.read, table, features, targets)
    if not wanted:
        return {}, []
    problems += schema.problems(plan.program, tasks.rows)
    for problem in problems:
        warn(problem)
    return ranges, problems


def _training(
    plan: Plan, tasks: Ragged, sampler: TaskSampler | None, phi: np.ndarray, seed: int, shown: bool
) -> Training:
    draw = None if sampler is None else _encoded(sampler, plan)
    design = attribute_design(plan.schema, tasks.attributes)
    attributes = None if design is None else Attributes(*design)
    return Training(
        tasks, draw, phi, plan.steps, seed, attributes, plan.confounding, progress=shown
    )


def _in_units(found: Learned, tasks: Ragged) -> Info:
    """The fit's facts with the size of its data, and its evidence in the target's own units."""
    n_tasks, n_rows = total(np.array([len(tasks), tasks.counts.sum()])).tolist()
    info = {"method": type(found.method).__name__, "tasks": n_tasks, "rows": n_rows} | found.info
    if "log_evidence" in info:
        densities = total(np.array(tasks.rows.density_weights.sum()))
        jacobian = densities * np.log(found.schema.units.scale)
        info |= {k: info[k] - jacobian for k in ("log_evidence", "objective") if k in info}
    return info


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


def _identity(plan: Plan, training: Training) -> str:
    """A digest of all that a fit depends on, the same in every process and run."""
    from ..storage.files import VERSION  # which imports every method

    program = plan.program
    options = ADDRESS.sub("", f"{VERSION}{plan.method}{training.steps}{training.seed}")
    options += str(program.traits.terms or "")
    options += "".join([*program.latents.kept, *sorted(program.params.sampled)])
    digest = hashlib.sha256(program.analysis.fingerprint.digest + options.encode())
    tasks = training.tasks
    for array in (*jax.tree.leaves((tasks.rows, tasks.attributes)), tasks.sizes, training.params):
        digest.update(np.ascontiguousarray(array).data)
    return hashlib.sha256(gather(np.frombuffer(digest.digest(), np.uint8)).tobytes()).hexdigest()
