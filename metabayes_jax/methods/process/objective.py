"""The objective of a Gaussian process's fit, as passes over chunks of tasks."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ...data.chunks import Chunk, chunks, preload, sum_chunks
from ...data.tasks import Ragged, Rows
from ...fitting.matrices import definite_inverse
from ...fitting.mixed.hyperprior import PARAM_SCALE
from ...kernels.axes import Tree
from ...kernels.scale_mixture import NODES
from ...model.program import Program
from ...runtime.compilation import jit
from ...runtime.devices import agreed, span, total
from ...runtime.threads import in_parallel
from . import working
from .components.base import Components
from .evidence import Scales, Solution, normal_equations, solve, task_terms
from .levels import Levels
from .linear_model import TaskPrior
from .observations import Working
from .periods import gram_of_times
from .prior import SharedWeights
from .problem import PROBES, Problem

ROW_COST = 1024
_Refreshed = tuple[Scales, Working | None, tuple[Array, ...]]


@dataclass
class Objective:
    """The bound on some tasks. Their scales and working rows carry over between calls."""

    program: Program
    problem: Problem
    parts: list[Chunk]
    phi: np.ndarray
    rows: int
    scales: list[Scales]
    working: list[Working | None]
    of_times: np.ndarray | None  # the Gram matrix of the times, if their effects are fitted
    first: int  # the place of this process's first task among all
    tasks: int
    solution: Solution | None = None  # once it has been called
    penalty: float = 0.0
    correction: float = 0.0

    @classmethod
    def of(
        cls, program: Program, problem: Problem, tasks: Ragged, phi: np.ndarray, padding: int
    ) -> "Objective":
        parts = preload(chunks(tasks, ROW_COST, free_padding=padding))
        n = NODES if problem.terms.scale_by_task else 1
        shapes = [(len(part.places), n) for part in parts]
        scales = [Scales(np.zeros(shape), np.full(shape, 1 / n)) for shape in shapes]
        gaussian = problem.terms.gaussian
        starts = [None if gaussian else _start(program, phi, part.rows) for part in parts]
        rows, among_all, of_times = span(int(tasks.sizes.sum()))[1], span(len(tasks)), None
        if problem.terms.periods is not None and not problem.earlier:
            of_times = sum_chunks(partial(gram_of_times, problem), parts)
        return cls(program, problem, parts, phi, rows, scales, starts, of_times, *among_all)

    def __call__(self, theta: np.ndarray) -> tuple[float, np.ndarray]:
        """The value and gradient."""
        before = self.scales
        for _ in range(3):
            flat, old = self.solve(theta), self.scales
            weights = self.solved.with_periods
            # With that many tasks, each block of `PROBES` columns gets as many tasks.
            probed = self.problem.penalised and self.tasks >= len(weights.root) > PROBES
            compiled = partial(task_terms, self._on_device, probed, theta, weights)
            places = (self.first + part.places for part in self.parts)
            found = [*in_parallel(compiled, places, self._rows, self.working)]
            flat = flat + total(sum(np.asarray(terms, float) for terms, _ in found))
            if not np.isfinite(flat := agreed(flat)).all():
                self.scales = before
                return -np.inf, np.zeros(len(theta))
            self.scales = [scales for _, scales in found]
            change = np.concatenate([_mean(a) - _mean(b) for a, b in zip(self.scales, old)])
            if total(np.array(change @ change - 0.03**2 * len(change))) < 0:
                break
        return flat[0] + self.correction, flat[1:]

    @property
    def solved(self) -> Solution:
        assert self.solution is not None
        return self.solution

    @cached_property
    def _on_device(self) -> Problem:
        """Or each call would copy its two dozen arrays."""
        return jax.device_put(self.problem)

    @property
    def _rows(self) -> list[Rows]:
        return [part.rows for part in self.parts]

    @property
    def param_precision(self) -> np.ndarray:
        """Of the prior on each entry of `phi`, about its written or its earlier value."""
        if self.problem.earlier:
            return np.asarray(self.problem.earlier.param_precision)
        return np.full(len(self.phi), PARAM_SCALE**-2 if self.problem.penalised else 1e-6)

    def unpack(self, theta: np.ndarray) -> tuple[Components, Levels]:
        return jax.device_get(_unpack(self.problem, theta))

    def summed(self, fn: Callable[[Rows, Working | None, Scales], Tree]) -> Tree:
        """Over the chunks of all processes."""
        each = zip(self.parts, self._rows, self.working, self.scales)
        return sum_chunks(lambda rest: fn(*rest), (Chunk(c.places, rest) for c, *rest in each))

    def solve(self, theta: np.ndarray) -> np.ndarray:
        """Update `solution`, and return the terms that belong to no task."""
        gram = self.summed(partial(normal_equations, self._on_device, theta))
        self.solution, flat = solve(self._on_device, theta, gram, self.of_times)
        self.penalty = float((flat := np.asarray(flat, float))[0])
        return flat[1:]

    def refresh(
        self, theta: np.ndarray, sweeps: int, written: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Update the scales and working rows. Given the `written` params, update those too.

        Returns the gradient and Hessian in the params, for the tasks' posteriors as they stand.
        """
        for _ in range(sweeps):
            self.solve(theta)
            compiled = partial(_refresh, self.program, self._on_device, theta, self.phi)
            found = [*map(partial(compiled, self.solved.weights), self._rows, self.working)]
            self.scales, self.working, sums = map(list, zip(*jax.device_get(found)))
            value, gradient, hessian = total(jax.tree.map(lambda *parts: sum(parts), *sums))
            self.correction = float(value)
            if written is not None and len(written):
                precision = self.param_precision
                inverse = definite_inverse(np.diag(precision) - hessian)
                step = inverse @ (gradient - precision * (self.phi - written))
                self.phi = agreed(self.phi + np.clip(step, -1, 1))
        return gradient, hessian


def _mean(scales: Scales) -> np.ndarray:
    return np.asarray((scales.nodes * scales.weights).sum(axis=1))


@jit()
def _unpack(problem: Problem, theta: Array) -> tuple[Components, Levels]:
    process, levels, _ = problem.unpack(theta)
    return process.components, levels


@jit(0)
def _start(program: Program, phi: Array, rows: Rows) -> Working | None:
    return jax.vmap(partial(working.start, program, phi))(rows)


@jit(0)
def _refresh(
    program: Program,
    problem: Problem,
    theta: Array,
    phi: Array,
    weights: SharedWeights,
    rows: Rows,
    old: Working | None,
) -> _Refreshed:
    """A chunk's new scales and working rows, and its correction with two derivatives in `phi`."""
    process, levels, _ = problem.unpack(theta)
    prior = TaskPrior(process, weights, levels._replace(sd=0 * levels.sd))

    def one(rows: Rows, old: Working | None) -> _Refreshed:
        found = working.at_mean_weights(prior, rows, old)
        scales = Scales(found.coefficients.log_scale, found.coefficients.weights)
        if old is None:
            return scales, None, (jnp.zeros(()), jnp.zeros(()), jnp.zeros(()))
        new = working.update(program, phi, rows, old, found)
        bound = partial(working.correction, program, process, rows=rows, working=new, found=found)
        return scales, new, (*jax.value_and_grad(bound)(phi), jax.hessian(bound)(phi))

    scales, new, sums = jax.vmap(one)(rows, old)
    return scales, new, jax.tree.map(lambda leaf: leaf.sum(axis=0), sums)
