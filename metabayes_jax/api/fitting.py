"""`fit`: from a model and tasks to a `Prior`."""

import hashlib
import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from ..data.frames import as_pandas, backend_of
from ..data.screening import screen_columns
from ..data.table import DEFAULT_TASK, Table, Task, task_columns
from ..data.tasks import Rows, Tasks
from ..errors import DataError, ModelError, listing, require_count, warn
from ..fitting import identification
from ..fitting.effects import Attributes
from ..fitting.training import Confounding, Training
from ..methods.base import Method, shared_params
from ..methods.choice import choose_method, suited
from ..model.function import as_model
from ..model.identity import ADDRESS, Sampler
from ..model.program import Program
from ..model.protocol import Schema
from ..model.rules import require_fittable, warn_of_gaps
from ..model.terms import Roles
from ..predictive.learned import Learned
from ..runtime.compilation import SMALL_ROWS, effort
from ..runtime.devices import gather, is_joint, jointly, precision, total
from .diagnosis import diagnose
from .prior import Prior
from .refitting import checked, fitted

_SAMPLED_TASKS = (32, 1024)  # the least and most that stand in for a sampler
_SAMPLED_NUMBERS = 2**22


def fit(
    model: Any,
    data: Any,
    *,
    task: Task | None = None,
    time: Hashable | None = None,
    attributes: Sequence[Hashable] = (),
    shared: Sequence[str] = (),
    fixed: Sequence[str] = (),
    columns: Mapping[str, Any] | None = None,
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
        check: Whether to test the residuals. A calibrated fit allows for any serial correlation or
            overdispersion in them. Of other faults, it warns.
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
    if method is not None and not isinstance(method, Method):
        raise ModelError(f"method must be an instance such as mb.Laplace(), not {method!r}.")
    steps = method.steps if steps is None and method is not None else steps
    if steps is not None:
        require_count("steps", steps, 0)
    require_count("seed", seed, 0)
    backend, data = backend_of(data), as_pandas(data)
    sampler = data if callable(data) else None
    if sampler is not None and steps is None:
        raise ModelError("A task sampler never runs out, so give steps=.")
    if isinstance(data, pd.DataFrame) and task is None and DEFAULT_TASK not in data and steps != 0:
        raise DataError("Say which column tells the tasks apart, with task=.")
    with ExitStack() as stack:
        stack.enter_context(precision("float64" if method is None else method.precision))
        stack.enter_context(jointly(joint))
        table = Table.of(data if sampler is None else _sample_tasks(sampler, seed), task)
        roles = Roles.of(time, attributes, task, shared, fixed)
        bound = as_model(model).bind_roles(table, columns, roles)
        with_method = partial(_with_method, method=method)
        schema, program, method, reasons = with_method(bound, steps=steps)
        if program.kept and program.kept_size == program.size and not program.params:
            # Nothing is left to learn.
            schema, program, method, reasons = with_method(bound, steps=(steps := 0))
        few = total(np.array(len(table))) <= SMALL_ROWS
        stack.enter_context(effort(small=few and method.runs_quickly(program)))
        tasks, params = schema.tasks(program, table), program.initial_params(seed)
        if not tasks.counts.any():
            raise DataError("No row has a target.")
        if not tasks.counts.all():
            tasks = tasks.take(np.flatnonzero(tasks.counts))
        schema.verify(program, tasks, params)
        warn_of_gaps(program, tasks)
        targets = [name for target in program.targets for name in schema.sources[target]]
        features = schema.numeric_features(targets)
        ranges, problems = screen_columns(schema.read, table, features, targets)
        if steps == 0 or sampler is not None:  # the rows do not limit what is known
            ranges, problems = {}, []
        else:
            problems += schema.problems(program, tasks.rows)
        for problem in problems:
            warn(problem)
        require_fittable(program, method.learns_prior and steps != 0)
        confounded = Confounding()
        if program.traits.non_centred:
            confounded = identification.confounding(program, tasks, params)
        if roles.attributes and (unmoved := {*program.kept, *confounded.latents} - {*roles.fixed}):
            problem = (
                f"attributes= cannot move {listing(sorted(unmoved))}, whose prior is set by other "
                "sites. For an effect there, use those columns in the likelihood."
            )
            if confounded.latents or program.kept_size == program.size:
                raise ModelError(problem)
            warn(problem)
            problems.append(problem)
        if confounded.latents:
            schema, program, method, reasons = with_method(
                bound.fixing(confounded.latents), steps=steps
            )
        reasons += identification.notes(program, confounded)
        draw = None if sampler is None else _encoded(sampler, schema, program)
        design = schema.attribute_design(tasks.attributes)
        moved = None if design is None else Attributes(*design)
        training = Training(
            tasks, draw, params, steps, seed, moved, confounded, progress=progress in (None, True)
        )
        if checkpoint is not None:
            identity = _identity(program, method, training)
            training = replace(training, checkpoint=Path(checkpoint), identity=identity)
        found = fitted(schema, program, method, training)
        if check and steps != 0:
            found, findings = checked(found, method, training)
            problems += findings
        schema, program, state, info = found
        n_tasks, n_rows = total(np.array([len(tasks), tasks.counts.sum()])).tolist()
        info = {"method": type(method).__name__, "tasks": n_tasks, "rows": n_rows} | info
        if "log_evidence" in info:
            jacobian = total(np.array(tasks.rows.density_weights.sum())) * np.log(schema.units()[1])
            info |= {k: info[k] - jacobian for k in ("log_evidence", "objective") if k in info}
        reference = schema.reference(program, shared_params(state))
        if training.checkpoint is not None:
            gather(0)  # no process may still be reading it
            training.checkpoint.unlink(missing_ok=True)
    info = diagnose(info)
    info |= {"notes": reasons + info["notes"] + problems, "seconds": perf_counter() - started}
    return Prior(Learned(schema, program, method, state, task, info, ranges, reference), backend)


def _with_method(
    bound: Schema, method: Method | None, steps: int | None
) -> tuple[Schema, Program, Method, list[str]]:
    """The method and any reason for it, and the model in the form that it takes."""
    roles, reasons = bound.roles, []
    schema = bound.non_centred(steps != 0 and (method is None or method.hierarchical))
    program = schema.program()
    if method is None:
        method, reason = choose_method(program, steps, bool(roles.attributes))
        reasons.append(f"{type(method).__name__} was chosen, as {reason}.")
    method, notes = suited(method, program)
    reasons += notes
    if not (method.hierarchical or program.traits.terms):
        keeps = (program.shared_sites or roles.fixed) and method.learns_prior
        if steps != 0 and (roles.attributes or keeps):
            raise ModelError(
                f"{type(method).__name__} has no Gaussian prior here for attributes= to move, or "
                "for shared= and fixed= sites to be part of. Use Laplace, or Conjugate without "
                "shots, or leave those out."
            )
        schema = bound
        program = schema.program() if program.kept else program
    return schema, program, method, reasons


def _sample_tasks(sampler: Callable[[Any], Any], seed: int) -> Tasks:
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
def _sample(sampler: Sampler, keys: Any) -> Any:
    return jax.vmap(sampler)(keys)


def _encoded(sampler: Any, schema: Schema, program: Program) -> Sampler:
    def draw(key: Any) -> Rows:
        columns = schema.encode({name: jnp.asarray(v) for name, v in sampler(key).items()})
        return Rows(columns, {name: jnp.ones(len(columns[name]), bool) for name in program.targets})

    return Sampler.of(draw)


def _identity(program: Program, method: Method, training: Training) -> str:
    """A digest of all that a fit depends on, the same in every process and run."""
    from ..storage.files import VERSION  # which imports every method

    options = ADDRESS.sub("", f"{VERSION}{method}{training.steps}{training.seed}")
    options += str(program.traits.terms or "") + "".join(
        [*program.kept, *sorted(program.shared_sites)]
    )
    digest = hashlib.sha256(program.analysis.fingerprint.digest + options.encode())
    tasks = training.tasks
    for array in (*jax.tree.leaves((tasks.rows, tasks.attributes)), tasks.sizes, training.params):
        digest.update(np.ascontiguousarray(array).data)
    return hashlib.sha256(gather(np.frombuffer(digest.digest(), np.uint8)).tobytes()).hexdigest()
