"""`fit`: from a model and tasks to a `Prior`."""

import hashlib
import os
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

import jax
import numpy as np

from ..data.frames import Stored, is_stored
from ..data.table import Data, Task, task_columns
from ..errors import ModelError
from ..fitting.training import Training
from ..methods.base import Method
from ..model.identity import ADDRESS
from ..model.protocol import ModelLike
from ..model.terms import Roles
from ..runtime.devices import gather
from ..runtime.loop import has_checkpoint
from .planning import Plan
from .preparation import Prepared, TaskSampler, prepared
from .prior import Prior
from .refitting import checked, fitted


def fit(
    model: ModelLike,
    data: Data | Stored | TaskSampler,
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
            one task's arrays. A Parquet file or folder, an Arrow data set or a lazy frame is read
            in batches of tasks, and may be larger than memory.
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

    def in_memory(rows: Data | TaskSampler, joint: bool | None) -> Prior:
        options = task, time, attributes, shared, fixed, columns, method, steps, seed, joint
        with prepared(model, rows, *options) as work:
            return _run(work, progress in (None, True), checkpoint, check)

    if not is_stored(data):
        return in_memory(cast(Data, data), joint)
    if checkpoint is not None:
        raise ModelError("checkpoint= is for a table in memory. Save a prior after each learn.")
    from .batched_fit import fit_stored  # Arrow's data sets are slow to import

    roles = Roles.of(time, attributes, task := task_columns(task))
    return fit_stored(model, cast(Stored, data), task, roles, columns, in_memory, joint, progress)


def _run(
    work: Prepared, progress: bool, checkpoint: str | os.PathLike[str] | None, check: bool
) -> Prior:
    plan, training = work.plan, replace(work.training, progress=progress)
    if checkpoint is not None:
        identity = _identity(plan, training)
        training = replace(training, checkpoint=Path(checkpoint), identity=identity)
        has_checkpoint(training)  # a fit that never reads the file would still remove it
    found, findings = fitted(plan.schema, plan.program, plan.method, training), list[str]()
    if check and plan.steps != 0:
        found, findings = checked(found, training)
    prior = work.prior(found, findings)
    if training.checkpoint is not None:
        gather(0)  # no process may still be reading it
        training.checkpoint.unlink(missing_ok=True)
    return prior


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
