"""Fitting a Gaussian process prior: L-BFGS on its hyperparameters, and then draws of them."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax import Array

from ...data.chunks import GENEROUS_PADDING
from ...data.tasks import Ragged
from ...errors import ModelError, listing, warn
from ...fitting.mixed.empirical_bayes import UNCONVERGED
from ...fitting.training import Training
from ...kernels.axes import take
from ...model.program import Program
from ...model.terms import Terms
from ...runtime.compilation import jit
from ...runtime.devices import agreed, epsilon, span, total
from ...runtime.loop import Advance, Control, Run, run
from ...runtime.optimisation import minimize
from .evidence import Form, Setting
from .hyperprior import FURTHEST, choose_basis, hyperprior
from .levels import with_joint_errors
from .objective import Objective
from .outliers import without_wild_rows
from .prior import Basis, Columns, Hyperparameters, Process, ProcessPrior, level_positions
from .task_means import TaskMeans
from .uncertainty import draws, uncertainty

MAX_FEATURES, MAX_WEIGHTS = 64, 1024
_STEPS, _BLOCK, _WORKING_BLOCK = 400, 100, 8
_SAMPLE_ROWS, _TASK_ROWS, _RUN = 8192, 512, 64  # a longer task gives runs of consecutive rows
_SAMPLE_PADDING = 2 * _SAMPLE_ROWS
_GAIN = 8e-7  # nats per row and hyperparameter, below which a step is not worth taking
_PROBES = 8
_DRAWN_TASKS, _DRAWN_ROWS, _DRAWN_SIZE = 64, 2048, 64
_SWEEPS = 12
_PROJECTED = 4096  # rows
_OVERDISPERSED = 0.2  # the SD of a row's own effect, above which it is noted
_UNBOUNDED = (
    "The fit of the prior failed: its likelihood is still rising at the limit of {}. Rows that the "
    "model can fit exactly cause that, as when the target is constant in a task, or rows are "
    "repeated or weighted. Check the rows, or keep calibrate=True."
)
_OVERDISPERSION = (
    "The counts vary more than their family allows. Intervals allow for that by an effect of each "
    "row, whose SD on the scale of the link is {:.2f}."
)


def fit_process(
    program: Program, training: Training, calibrate: bool
) -> tuple[ProcessPrior, dict[str, Any]]:
    _require_size(terms := program.terms)
    form, tasks = Form(terms, calibrate or terms.curves), _sorted(training.tasks)
    notes = []
    if terms.curves and terms.noise and not terms.known_noise:
        tasks, wild = without_wild_rows(tasks, logged=terms.transform is not None)
        notes += [wild] if wild else []
    if means := TaskMeans.of(terms, tasks) if terms.means else None:
        tasks = replace(tasks, rows=means.in_training(tasks))
    sample = _sample(tasks) if form.penalised else tasks
    basis = agreed(choose_basis(terms, tasks, form.penalised))
    setting = Setting(
        basis, hyperprior(terms, basis, tasks, calibrate), *_level_rows(terms, sample)
    )
    size, steps = len(setting.hyperprior.scales), training.steps or _STEPS
    objective = Objective.of(program, form, setting, sample, training.params, _SAMPLE_PADDING)
    theta = np.zeros(size + 2 * len(setting.level_rows))
    result = _maximise(objective, theta, steps, training.params, training)
    theta, objective.phi = result.carry
    if terms.noise != "normal":
        objective.refresh(theta, _SWEEPS)
    unbounded, n = _unbounded(objective, theta), training.n_tasks
    small = n <= _DRAWN_TASKS and objective.rows <= _DRAWN_ROWS and len(theta) <= _DRAWN_SIZE
    spread, drawn_from = agreed(uncertainty(objective, theta, calibrated=calibrate, thorough=small))
    if objective.rows < span(int(tasks.sizes.sum()))[1]:
        setting = Setting(*setting[:2], *_level_rows(terms, tasks))
        objective = Objective.of(program, form, setting, tasks, objective.phi, GENEROUS_PADDING)
        if terms.sparse:  # a sample says too little of each level
            again = _maximise(objective, theta, steps, training.params, Control(), size)
            theta, result = (
                again.carry[0],
                result._replace(converged=result.converged and again.converged),
            )
        if terms.noise != "normal":
            objective.refresh(theta, _SWEEPS)
    if unbounded:
        result = result._replace(converged=False)
        notes.append(_UNBOUNDED.format(listing(unbounded)))
        warn(notes[-1])
    elif not result.converged and training.steps is None:
        warn(UNCONVERGED)
    info = result.info() | {"log_evidence": objective(theta)[0] - objective.penalty}
    h, levels = objective.unpack(theta)
    if terms.noise is None and (extra := np.exp(h.get("noise", -np.inf))) > _OVERDISPERSED:
        notes.append(_OVERDISPERSION.format(extra))
    weights, mean_root = jax.device_get((objective.weights, objective.mean_root))
    if any(not terms.labels[i].period for i in terms.sparse):
        weights, mean_root, levels = with_joint_errors(objective, theta, tasks)
    h, weights = (
        draws(objective, theta, drawn_from) if calibrate and small else take((h, weights), None)
    )
    tail = np.array(min(0.01, 1 / (n + 1))) if calibrate else None
    prior = ProcessPrior(objective.phi, basis, h, weights, levels, tail, means, mean_root, spread)
    if terms.curves:
        prior = prior._replace(projection=_projection(terms, prior, sample))
    return prior, info | {"notes": notes}


def _maximise(
    objective: Objective,
    theta: np.ndarray,
    steps: int,
    written: np.ndarray,
    control: Control,
    held: int = 0,
) -> Run:
    """The carry is `theta` and `phi`. The first `held` coordinates stay as they are."""
    form, scales = objective.form, objective.setting.hyperprior.scales
    unit = np.ones(len(theta))
    rows = total(
        np.array(sum(float(jax.device_get(part.rows).weights.sum()) for part in objective.parts))
    )
    unit[: len(scales)] = (scales**-2 + rows / 200) ** -0.5
    limit = np.where(np.arange(len(theta)) < len(scales), FURTHEST / unit, 1e3)[held:]
    gaussian = form.terms.noise == "normal"
    tolerance = max(
        max(0.01, _GAIN * rows * len(scales)) if form.penalised else 1e-8,
        10 * epsilon() * objective.rows,
    )
    tolerance = max(tolerance, 1e-3 * len(objective.setting.level_rows) / 10)

    def advance(carry: tuple[np.ndarray, np.ndarray], done: int, left: int) -> Advance:
        (theta, objective.phi), trace = carry, list[float]()
        if not gaussian:
            objective.refresh(theta, 4, written)

        start = objective(theta)
        best = start[0], objective.scales
        size = max(float(np.linalg.norm((start[1] * unit)[held:])), 1.0)
        trace.append(start[0])

        def negative(x: np.ndarray) -> tuple[float, np.ndarray]:
            """Over `size`, since the first step within bounds is as long as the gradient."""
            nonlocal best
            moved = np.append(theta[:held], x * unit[held:])
            value, gradient = start if np.allclose(moved, theta, 0, 1e-13) else objective(moved)
            # The scales at a poor trial point would spoil the bound at the next.
            best = (value, objective.scales) if value >= best[0] else best
            objective.scales = best[1]
            # The line search can back away from a finite value only.
            loss = -value if value > -np.inf else 1e3 + 2 * abs(trace[0])
            return loss / size, -(gradient * unit)[held:] / size

        def stalled() -> bool:
            return len(trace) > 3 and trace[-1] - trace[-4] < 3 * tolerance

        def record(intermediate_result: Any) -> None:
            trace.append(-intermediate_result.fun * size)
            if stalled():
                raise StopIteration

        most = min(left, _BLOCK if gaussian else _WORKING_BLOCK)
        options = {"maxiter": most, "maxcor": 40, "ftol": 0, "gtol": 1e-8 / size}
        found = minimize(
            negative,
            (theta / unit)[held:],
            bounds=np.column_stack([-limit, limit]),
            callback=record,
            options=options,
        )
        # A line search that fails is no sign of a maximum, so the next call starts afresh.
        converged = trace[-1] - trace[0] < 5 * max(tolerance, 1e-4) or (gaussian and stalled())
        carry = np.append(theta[:held], found.x * unit[held:]), objective.phi
        return Advance(carry, trace[1:] or trace, converged and (gaussian or done > 0))

    return run(advance, (theta, objective.phi), steps, control)


def _unbounded(objective: Objective, theta: np.ndarray) -> list[str]:
    """The hyperparameters for which the objective is still rising at their bound.

    Where it is flat instead, as for an SD of zero, the bound is as good as a maximum.
    """
    names = objective.setting.hyperprior.names

    def at(i: int, distance: float) -> float:
        moved = np.where(np.arange(len(theta)) == i, np.copysign(distance, theta[i]), theta)
        return replace(objective)(moved)[0]

    def rising(i: int) -> bool:
        here = at(i, abs(theta[i]))
        return at(i, FURTHEST) > here - 0.01 and at(i, FURTHEST - 4) < here - 1

    far = np.flatnonzero(np.abs(theta[: len(names)]) > FURTHEST - 3).tolist()
    return [*dict.fromkeys(names[i] for i in far if rising(i))]


def _projection(terms: Terms, prior: ProcessPrior, tasks: Ragged) -> np.ndarray:
    """Least squares of the shared curve and surface on the linear terms, under each draw.

    The weights of the two trade off freely, so those of the linear terms mean little by themselves.
    """
    chosen = np.linspace(0, len(tasks.owner) - 1, _PROJECTED).round().astype(int)
    gram = _gram(terms, prior.basis, prior.hyperparameters, tasks.rows.at(chosen).columns)
    gram, k = total(np.asarray(gram, float) * len(tasks.owner) / _PROJECTED), terms.linear
    # A label's indicators add up to the intercept, which the penalty leaves their mean to.
    penalty = np.diag(np.arange(k) > 0) * 1e-3 * gram[0, 0, 0] ** 0.5
    found = np.linalg.solve(gram[:, :k, :k] + penalty, gram[:, :k])
    place = np.arange(size := gram.shape[1])
    surface = place - k - sum(terms.labels[i].levels for i in terms.dense(attribute=False))
    curved = (surface >= 0) & (surface < len(prior.basis.inducing))
    curved |= place >= size - len(prior.basis.knots)
    return np.pad(found * curved, [(0, 0), (0, size - k), (0, 0)]).astype(prior.weights.mean.dtype)


@jit(0)
def _gram(terms: Terms, basis: Basis, draws: Hyperparameters, columns: Columns) -> Array:
    designs = jax.lax.map(lambda h: Process(terms, basis, h).shared_design(columns), draws)
    return designs.mT @ designs


def _require_size(terms: Terms) -> None:
    weights = terms.linear - terms.means
    if terms.features > MAX_FEATURES:
        raise ModelError(
            f"The features make {terms.features:,} coefficients for each task; the limit is "
            f"{MAX_FEATURES}. Move some to shared, or labels with many levels to groups."
        )
    if weights > MAX_WEIGHTS:
        raise ModelError(
            f"The shared columns and attributes make {weights:,} coefficients; the limit is "
            f"{MAX_WEIGHTS:,}. Move labels with many levels to groups, or use fewer attributes."
        )


def _sorted(tasks: Ragged) -> Ragged:
    """Rows by time, and tasks by their mean target, so that the table's order does not matter."""
    columns, owner = tasks.rows.columns, tasks.owner
    order = np.lexsort((columns["y"], columns.get("time", 0 * owner), owner))
    tasks = replace(tasks, rows=tasks.rows.at(order))
    means = np.add.reduceat(tasks.rows.columns["y"], tasks.starts) / tasks.sizes
    return tasks.take(np.lexsort((tasks.sizes, means.round(9))))


def _sample(tasks: Ragged) -> Ragged:
    """A systematic sample that is enough for the hyperparameters."""
    most = _SAMPLE_ROWS * tasks.sizes.sum() / span(int(tasks.sizes.sum()))[1]
    if tasks.sizes.sum() <= most:
        return tasks
    sizes = np.minimum(tasks.sizes, max(_TASK_ROWS, int(most / len(tasks)) // _RUN * _RUN))
    n = int(np.clip(len(tasks) * most / sizes.sum(), 1, len(tasks)))
    chosen = ((np.arange(n) + 0.5) * len(tasks) / n).astype(int)
    tasks, sizes = tasks.take(chosen), sizes[chosen]
    return tasks.thinned(sizes, _RUN if "time" in tasks.rows.columns else 1)


def _level_rows(terms: Terms, tasks: Ragged) -> tuple[np.ndarray, np.ndarray]:
    """The last fields of `Setting`. A level of an attribute counts its tasks."""
    labels, columns = [i for i, _ in terms.sparse_effects], tasks.rows.columns
    counts = np.zeros(n := sum(terms.labels[i].levels for i in labels))
    for i, at in zip(labels, level_positions(terms, columns).T if n else ()):
        counts += np.bincount(at[tasks.starts] if terms.labels[i].attribute else at, minlength=n)
    probes = np.random.default_rng(0).choice([-1.0, 1.0], (n, _PROBES)) / _PROBES**0.5
    return total(counts), probes
