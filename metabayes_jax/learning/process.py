"""Fitting a Gaussian process prior: L-BFGS on its hyperparameters, and then draws of them."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..data.chunks import GENEROUS_PADDING, Chunk, chunks, preload, sum_chunks
from ..data.tasks import Ragged, Rows
from ..errors import ModelError, warn
from ..inference import working
from ..inference.process import Working
from ..kernels.axes import take
from ..kernels.scale_mixture import NODES
from ..model.program import Program
from ..model.terms import Terms
from ..priors.process import ProcessPrior, SharedWeights, level_positions
from ..priors.task_means import TaskMeans
from ..runtime.compilation import jit
from ..runtime.devices import epsilon, span, total
from ..runtime.loop import Advance, Control, Run, run
from ..runtime.optimisation import minimize
from ..runtime.threads import in_parallel
from .bfgs import definite_inverse
from .empirical_bayes import UNCONVERGED
from .hyperprior import PARAM_SCALE
from .process_evidence import Form, Scales, Setting, normal_equations, solve, task_terms
from .process_hyperprior import choose_basis, hyperprior
from .training import Training

MAX_FEATURES, MAX_WEIGHTS = 64, 1024
ROW_COST = 1024
_STEPS, _BLOCK, _WORKING_BLOCK = 400, 100, 8
_SAMPLE_ROWS, _TASK_ROWS, _RUN = 8192, 512, 64  # a longer task gives runs of consecutive rows
_SAMPLE_PADDING = 2 * _SAMPLE_ROWS
_GAIN = 8e-7  # nats per row and hyperparameter, below which a step is not worth taking
_PROBES = 8
_FURTHEST = 12.0  # of any hyperparameter from its centre
_DRAWS, _DRAWN_TASKS, _DRAWN_ROWS, _DRAWN_SIZE = 8, 64, 2048, 64


@dataclass
class Objective:
    """The bound on some tasks. Their scales and working rows carry over between calls."""

    program: Program
    form: Form
    setting: Setting
    parts: list[Chunk]
    phi: np.ndarray
    rows: int
    scales: list[Scales]
    working: list[Any]
    weights: SharedWeights = field(init=False)
    mean_root: Any = None
    penalty: float = 0.0
    correction: float = 0.0

    @classmethod
    def of(
        cls,
        program: Program,
        form: Form,
        setting: Setting,
        tasks: Ragged,
        phi: np.ndarray,
        padding: int,
    ) -> "Objective":
        parts = preload(chunks(tasks, ROW_COST, free_padding=padding))
        n = NODES if form.terms.scale_by_task else 1
        shapes = [(len(part.places), n) for part in parts]
        scales = [Scales(np.zeros(shape), np.full(shape, 1 / n)) for shape in shapes]
        gaussian = form.terms.noise == "normal"
        starts = [None if gaussian else _start(program, phi, part.rows) for part in parts]
        rows = span(int(tasks.sizes.sum()))[1]
        return cls(program, form, setting, parts, phi, rows, scales, starts)

    def __call__(self, theta: np.ndarray) -> tuple[float, np.ndarray]:
        """The value and gradient."""
        before = self.scales
        for _ in range(3):
            flat, old = self.solve(theta), self.scales
            compiled = partial(task_terms, self.form, self.setting, theta, self.weights)
            found = [*in_parallel(compiled, self._rows, self.working)]
            flat = flat + total(sum(np.asarray(terms, float) for terms, _ in found))
            if not np.isfinite(flat).all():
                self.scales = before
                return -np.inf, np.zeros(len(theta))
            self.scales = [scales for _, scales in found]
            moved = np.concatenate([_mean(a) - _mean(b) for a, b in zip(self.scales, old)])
            if total(np.array(moved @ moved - 0.03**2 * len(moved))) < 0:
                break
        return flat[0] + self.correction, flat[1:]

    @property
    def _rows(self) -> list[Rows]:
        return [part.rows for part in self.parts]

    def solve(self, theta: np.ndarray) -> np.ndarray:
        """Update `weights`, and return the terms that belong to no task."""
        compiled = partial(normal_equations, self.form, self.setting, theta)
        parts = (
            Chunk(c.places, rest)
            for c, *rest in zip(self.parts, self._rows, self.working, self.scales)
        )
        gram = sum_chunks(lambda rest: compiled(*rest), parts)
        self.weights, self.mean_root, flat = solve(self.form, self.setting, theta, gram)
        self.penalty = float((flat := np.asarray(flat, float))[0])
        return flat[1:]

    def refresh(self, theta: np.ndarray, sweeps: int, written: np.ndarray | None = None) -> None:
        """Update the scales and working rows. Given the `written` params, update those too."""
        for _ in range(sweeps):
            self.solve(theta)
            compiled = partial(_refresh, self.program, self.form, self.setting, theta, self.phi)
            found = [*map(partial(compiled, self.weights), self._rows, self.working)]
            self.scales, self.working, sums = map(list, zip(*jax.device_get(found)))
            value, gradient, hessian = total(jax.tree.map(lambda *parts: sum(parts), *sums))
            self.correction = float(value)
            if written is not None and len(written):
                precision = PARAM_SCALE**-2 if self.form.penalised else 1e-6
                inverse = definite_inverse(precision * np.eye(len(written)) - hessian)
                step = inverse @ (gradient - precision * (self.phi - written))
                self.phi = self.phi + np.clip(step, -1, 1)


def fit_process(
    program: Program, training: Training, calibrate: bool
) -> tuple[ProcessPrior, dict[str, Any]]:
    _require_size(terms := program.terms)
    form, tasks = Form(terms, calibrate or terms.curves), _sorted(training.tasks)
    if means := TaskMeans.of(terms, tasks) if terms.means else None:
        tasks = replace(tasks, rows=means.in_training(tasks))
    sample = _sample(tasks) if form.penalised else tasks
    basis = choose_basis(terms, tasks, form.penalised)
    setting = Setting(basis, hyperprior(terms, basis, tasks), *_level_rows(terms, sample))
    size, steps = len(setting.hyperprior.scales), training.steps or _STEPS
    objective = Objective.of(program, form, setting, sample, training.params, _SAMPLE_PADDING)
    theta = np.zeros(size + 2 * len(setting.level_rows))
    result = _maximise(objective, theta, steps, training.params, training)
    theta, objective.phi = result.carry
    if objective.rows < span(int(tasks.sizes.sum()))[1]:
        setting = Setting(*setting[:2], *_level_rows(terms, tasks))
        objective = Objective.of(program, form, setting, tasks, objective.phi, GENEROUS_PADDING)
        if terms.sparse:  # a sample says too little of each level
            again = _maximise(objective, theta, steps, training.params, Control(), size)
            theta = again.carry[0]
    if terms.noise != "normal":
        objective.refresh(theta, 12)
    if not result.converged and training.steps is None:
        warn(UNCONVERGED)
    info = result.info() | {"log_evidence": objective(theta)[0] - objective.penalty}
    weights, n = objective.weights, training.n_tasks
    h, levels = jax.device_get(_unpack(form, setting, theta))
    draws = take((h, jax.device_get(weights)), None)
    small = n <= _DRAWN_TASKS and objective.rows <= _DRAWN_ROWS and len(theta) <= _DRAWN_SIZE
    if calibrate and small and terms.noise == "normal":
        draws = _draws(objective, theta)
    tail = np.array(min(0.01, 1 / (n + 1))) if calibrate and terms.noise else None
    return ProcessPrior(
        objective.phi, basis, *draws, levels, tail, means, objective.mean_root
    ), info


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
    unit[: len(scales)] = (scales**-2 + objective.rows / 200) ** -0.5
    limit = np.where(np.arange(len(theta)) < len(scales), _FURTHEST / unit, 1e3)[held:]
    gaussian = form.terms.noise == "normal"
    tolerance = max(
        max(0.01, _GAIN * objective.rows * len(scales)) if form.penalised else 1e-8,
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


def _draws(objective: Objective, mode: np.ndarray) -> Any:
    """Antithetic draws from Laplace's approximation, and the weights' posterior under each."""
    scales, (_, here) = objective.setting.hyperprior.scales, objective(mode)
    step = 0.05
    rows = [scales * (here - objective(mode + move)[1]) / step for move in np.diag(step * scales)]
    curvature, axes = np.linalg.eigh((np.array(rows) + np.array(rows).T) / 2)
    # The posterior is taken to be no wider than the hyperprior.
    root = scales[:, None] * (axes / np.sqrt(np.maximum(curvature, 1.0))) @ axes.T
    half = np.random.default_rng(0).choice([-1.0, 1.0], (_DRAWS // 2, len(mode))) @ root.T
    each = []
    for theta in mode + np.vstack([half, -half]):
        theta = theta if np.isfinite(objective(theta)[0]) else mode
        objective.solve(theta)
        each.append((_unpack(objective.form, objective.setting, theta)[0], objective.weights))
    return jax.tree.map(lambda *leaves: np.stack(leaves), *jax.device_get(each))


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
    n, columns = sum(terms.labels[i].levels for i in terms.sparse), tasks.rows.columns
    counts = np.zeros(n)
    for i, at in zip(terms.sparse, level_positions(terms, columns).T if n else ()):
        counts += np.bincount(at[tasks.starts] if terms.labels[i].attribute else at, minlength=n)
    probes = np.random.default_rng(0).choice([-1.0, 1.0], (n, _PROBES)) / _PROBES**0.5
    return total(counts), probes


def _mean(scales: Scales) -> np.ndarray:
    return (scales.nodes * scales.weights).sum(axis=1)


@jit(0)
def _unpack(form: Form, setting: Setting, theta: Array) -> Any:
    process, levels, _ = form.unpack(setting, theta)
    return process.h, levels


@jit(0)
def _start(program: Program, phi: Array, rows: Rows) -> Working | None:
    return jax.vmap(partial(working.start, program, phi))(rows)


@jit(0, 1)
def _refresh(
    program: Program,
    form: Form,
    setting: Setting,
    theta: Array,
    phi: Array,
    weights: SharedWeights,
    rows: Rows,
    old: Working | None,
) -> Any:
    """A chunk's new scales and working rows, and its correction with two derivatives in `phi`."""
    process, levels, _ = form.unpack(setting, theta)

    def one(rows: Rows, old: Working | None) -> Any:
        found = working.given_means(process, weights, levels._replace(sd=0 * levels.sd), rows, old)
        scales = Scales(found.log_scale, jax.nn.softmax(found.log_terms))
        if old is None:
            return scales, None, (jnp.zeros(()), jnp.zeros(()), jnp.zeros(()))
        new = working.update(program, phi, rows, old, found)
        bound = partial(working.correction, program, rows=rows, working=new, found=found)
        return scales, new, (*jax.value_and_grad(bound)(phi), jax.hessian(bound)(phi))

    scales, new, sums = jax.vmap(one)(rows, old)
    return scales, new, jax.tree.map(lambda leaf: leaf.sum(axis=0), sums)
