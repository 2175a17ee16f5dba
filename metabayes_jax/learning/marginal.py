"""Fitting a Gaussian or mixture prior to the tasks' evidence, however a method computes that."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logsumexp

from ..data.chunks import chunks, resident, sum_chunks
from ..data.tasks import Ragged
from ..errors import DataError, ModelError, warn
from ..methods.base import State, Training
from ..runtime.devices import total
from ..runtime.loop import Control, Run
from .bfgs import Ascent, definite_inverse, differences
from .fisher_scoring import Scoring
from .hyperprior import Frame, Layout
from .importance import draw_plausible

STEPS = 500
MAX_PARAMS = 4000
_SAMPLE = 256  # tasks; with several times more, the fit starts on one chunk
_MEASURED = 700  # the most parameters whose whole curvature is measured
_MANY = 200  # tasks, past which the posterior of the prior's parameters is taken to be Gaussian
_CERTAIN = 2000  # tasks, past which the prior's own uncertainty is left out


class Scored(NamedTuple):
    """What a chunk's tasks say about one Gaussian. A filler has no rows and gives zeros."""

    log_evidence: Array
    spread: Array  # the prior's variance in the fitted values over the noise's, summed over rows
    rows: Array


# Takes a chunk, the frame, a mean, a root and `phi`. It must be hashable, as it keys compilation.
Evidence = Callable[[Any, Frame, Array, Array, Array], Scored]


class Part(NamedTuple):
    tasks: int
    data: Any


class Totals(NamedTuple):
    value: Any
    gradient: Any
    spread: Any
    rows: Any
    tasks: Any


@dataclass(frozen=True)
class Hierarchy:
    """The tasks, in chunks, with the means of scoring them.

    Attributes:
        logarithmic: Which params are on a log scale, so that steps in them must be short.
        rough: Whether the evidence comes from an inner search or quadrature.
        careful: The same evidence with a truer and dearer gradient, for a climb that sticks.
    """

    evidence: Evidence
    parts: list[Part]
    frame: Frame
    logarithmic: np.ndarray
    rough: bool
    careful: Evidence | None = None
    _latest: dict[Any, np.ndarray] = field(default_factory=dict, init=False)

    def fit(
        self, training: Training, components: int, calibrate: bool, draws: int
    ) -> tuple[State, dict[str, Any]]:
        """The most probable prior, or when calibrating a mixture of `draws` plausible ones."""
        size, frame = len(self.frame.origin), self.frame
        if len(frame.params) > MAX_PARAMS:
            raise ModelError(
                f"The model has {len(frame.params):,} shared numbers; this method takes "
                f"{MAX_PARAMS:,}. Use Variational."
            )
        layout, steps = Layout(size, 1, calibrate), training.steps or STEPS
        theta = layout.pack(frame, np.zeros((1, size)), 0.5 * np.eye(size)[None], frame.params)
        with np.errstate(all="ignore"):
            if components > 1:
                theta = self._climb(layout, theta, steps, Control()).carry["position"]
                layout, theta = self._split(layout, theta, components)
            result = self._climb(layout, theta, steps, training)
            if self.careful and not result.converged and len(result.objective) < steps:
                again = replace(self, evidence=self.careful, careful=None)
                return again.fit(replace(training, checkpoint=None), components, calibrate, draws)
            theta = result.carry["position"]
            totals = self.totals(layout, theta, self.parts)
            ratio = float(max(totals.spread / totals.rows, 0))
            if ratio > _eps() ** -0.75:
                raise collapsed_noise()
            thetas, log_weights, notes = theta[None], np.zeros(1), []
            if calibrate and totals.tasks <= _CERTAIN:
                thetas, log_weights = self._plausible(layout, result, totals, draws)
        info = result.info() | {"log_evidence": float(totals.value), "spread": ratio}
        if not result.converged and training.steps is None:
            warn("The fit of the prior did not converge. Check the model, or give it more steps.")
        if not calibrate and self._singular(layout, theta, ratio):
            notes.append(
                "The prior is at the boundary: in some direction the tasks do not differ at all. "
                "Intervals will be too narrow there; calibrate=True allows for that."
            )
        return self._state(layout, theta, thetas, log_weights), info | {"notes": notes}

    def totals(self, layout: Layout, theta: np.ndarray, parts: list[Part]) -> Totals:
        asked = layout, theta.tobytes(), id(parts)
        if asked not in self._latest:
            score = partial(_totals, self.evidence, layout, self._frame, theta)
            self._latest.clear()
            self._latest[asked] = sum_chunks(score, (part.data for part in parts))
        flat = self._latest[asked]
        return Totals(flat[0], flat[4:], *flat[1:4])

    @cached_property
    def _frame(self) -> Frame:
        return jax.device_put(self.frame)

    @cached_property
    def _sample(self) -> list[Part] | None:
        """One chunk, if it is large and yet a small share of all."""
        sample = [max(self.parts, key=lambda part: part.tasks)]
        return sample if _SAMPLE <= _count(sample) <= _count(self.parts) / 3 else None

    def _climb(self, layout: Layout, theta: np.ndarray, steps: int, control: Control) -> Run:
        sample = self._sample
        if sample is None:
            return self._ascent(layout, self.parts).climb(theta, steps, control)
        rough = replace(self._ascent(layout, sample), tolerance=0.5, thrifty=True)
        if self.logarithmic.all():
            # With every axis in known units, a guess serves as well as measuring so far out.
            per_task = np.where(np.arange(len(theta)) < layout.length, 3, 2 * self.frame.rows)
            guess = np.diag(_count(sample) * per_task)
            rough = replace(rough, curvature=lambda _: guess)
        # An SD too small for the sample to see may still be there.
        least_sd = 0.5 * (self.frame.rows**2 * _count(sample)) ** -0.25
        theta = layout.at_least(rough.climb(theta, steps, Control()).carry["position"], least_sd)
        if layout.components > 1 or len(theta) > _MEASURED:
            return self._ascent(layout, self.parts, sample).climb(theta, steps, control)
        # Leaps fail where the sample misleads, so the steps after them do without it.
        ascent, tasks = replace(self._ascent(layout, self.parts), thrifty=True), _count(self.parts)
        axes = np.r_[: layout.size, layout.length : len(theta)]
        rows = differences(lambda at: self.totals(layout, at, sample).gradient, theta, _eps(), axes)
        rows, hyperprior = rows * tasks / _count(sample), partial(self._hyperprior, layout)
        scoring = Scoring(
            layout, self.frame, hyperprior, tasks, theta, rows, least_sd, ascent.tolerance
        )
        return replace(ascent, leaper=scoring).climb(theta, steps, control)

    def _hyperprior(self, layout: Layout, theta: np.ndarray) -> tuple[float, np.ndarray]:
        if not layout.calibrate:
            return 0.0, np.zeros(len(theta))
        flat = np.asarray(_hyperprior(layout, self._frame, theta))
        return flat[0], flat[1:]

    def _ascent(
        self, layout: Layout, parts: list[Part], sample: list[Part] | None = None
    ) -> Ascent:
        """Evidence times hyperprior on `parts`, with curvature scaled up from any `sample`."""
        tasks, sample = _count(parts), sample or parts
        share, size = _count(sample) / tasks, layout.length + len(self.logarithmic)

        def evaluate(theta: np.ndarray, parts: Any = parts, share: float = 1.0) -> Any:
            value, gradient = (x / share for x in self.totals(layout, theta, parts)[:2])
            extra, pull = self._hyperprior(layout, theta)
            return value + extra, gradient + pull

        def curvature(theta: np.ndarray) -> np.ndarray:
            if size > _MEASURED:
                return tasks * np.eye(size)
            return differences(lambda at: evaluate(at, sample, share)[1], theta, _eps())

        reach = np.where(np.append(np.ones(layout.length), self.logarithmic), 2.0, np.inf)
        rounding = 10 * _eps() * tasks * self.frame.rows
        loosest = 0.05 if layout.calibrate else 1e-3  # 0.05 nats is a third of a standard error
        tolerance = max(min(1e-10 * max(tasks / 100, 1) ** 3, loosest), rounding / 100)
        slack = 100 * rounding + self.rough * (1e-3 + 1e-5 * tasks)
        thrifty = share < 1 or size > 60
        return Ascent(evaluate, curvature, reach, tolerance, slack, thrifty)

    def _split(
        self, layout: Layout, theta: np.ndarray, components: int
    ) -> tuple[Layout, np.ndarray]:
        """Start a mixture from one Gaussian, cut across whichever of its axes turns out best."""
        _, (mean,), (factor,), phi = layout.unpack(self.frame, theta)
        axes, lengths, _ = np.linalg.svd(factor)
        mixed, offsets = layout._replace(components=components), np.linspace(-1, 1, components)
        floor, runs = (1e-4 * lengths[0] ** 2 + 1e-12) * np.eye(len(mean)), []
        for axis in (axes * lengths).T[:3]:
            covariance = factor @ factor.T - 0.8 * np.outer(axis, axis)
            narrower = np.linalg.cholesky(covariance + floor)
            means = mean + np.outer(0.9 * offsets / offsets.std(), axis)
            start = mixed.pack(self.frame, means, np.stack([narrower] * components), phi)
            runs.append(self._climb(mixed, start, 40, Control()).carry)
        return mixed, max(runs, key=lambda carry: carry["value"])["position"]

    def _plausible(
        self, layout: Layout, result: Run, totals: Totals, draws: int
    ) -> tuple[np.ndarray, np.ndarray]:
        theta = result.carry["position"]
        if len(theta) > _MEASURED:
            return theta[None], np.zeros(1)

        def log_density(thetas: np.ndarray) -> np.ndarray:
            score = partial(_values, self.evidence, layout, self._frame, thetas)
            evidence = sum_chunks(score, (part.data for part in self.parts))
            return evidence + np.asarray(_hyperpriors(layout, self._frame, thetas))

        covariance = definite_inverse(
            self._ascent(layout, self.parts, self._sample).curvature(theta)
        )
        weighed = totals.tasks <= _MANY and totals.rows <= 50_000
        if totals.tasks > _MANY:
            draws = min(draws, 16)
        return draw_plausible(theta, covariance, log_density if weighed else None, draws)

    def _singular(self, layout: Layout, theta: np.ndarray, ratio: float) -> bool:
        lengths = np.linalg.svd(layout.unpack(self.frame, theta)[2], compute_uv=False) ** 2
        return bool((lengths.min(1) * ratio * self.frame.rows <= 1e-5 * lengths.sum(1)).any())

    def _state(
        self, layout: Layout, theta: np.ndarray, thetas: np.ndarray, log_weights: np.ndarray
    ) -> State:
        shares, means, roots, phis = map(
            np.array, zip(*(layout.prior(self.frame, t) for t in thetas))
        )
        state = {
            "log_weights": (log_weights[:, None] + shares).ravel(),
            "mean": np.concatenate(means),
            "root": np.concatenate(roots),
            "wide": np.zeros(shares.size, bool),
            "params": layout.prior(self.frame, theta)[3],
        }
        if len(thetas) > 1 and phis.size:
            state["component_params"] = phis.repeat(layout.components, axis=0)
        return state


def row_parts(tasks: Ragged, per_row: int, per_task: int) -> list[Part]:
    """Chunks of padded rows, for evidence that needs them at every step."""
    found = list(chunks(tasks, per_row, per_task))
    sizes = (int(np.count_nonzero(chunk.places >= 0)) for chunk in found)
    return list(map(Part, sizes, resident(chunk.rows for chunk in found)))


def _count(parts: list[Part]) -> float:
    return float(total(np.array(sum(part.tasks for part in parts))))


def collapsed_noise() -> DataError:
    return DataError(
        "The noise collapsed to zero: the model fits every task exactly, as when the target is "
        "constant within each task. Check the target and task columns, or fix the noise in a "
        "model of your own."
    )


def _eps() -> float:
    return float(jnp.finfo(jnp.result_type(float)).eps)


def _score(evidence: Evidence, layout: Layout, frame: Frame, theta: Array, part: Any) -> Any:
    log_weights, means, roots, phi = layout.prior(frame, theta, jnp)
    if layout.components == 1:
        scored = evidence(part, frame, means[0], roots[0], phi)
    else:
        each = jax.vmap(evidence, (None, None, 0, 0, None))(part, frame, means, roots, phi)
        mixed = logsumexp(log_weights[:, None] + each.log_evidence, axis=0)
        scored = Scored(mixed, jnp.exp(log_weights) @ each.spread, each.rows[0])
    real = scored.rows > 0
    counts = [jnp.where(real, scored.spread, 0).sum(), scored.rows.sum(), real.sum()]
    return jnp.where(real, scored.log_evidence, 0).sum(), jnp.array(counts, theta.dtype)


@partial(jax.jit, static_argnums=(0, 1))
def _totals(evidence: Evidence, layout: Layout, frame: Frame, theta: Array, part: Any) -> Array:
    score = partial(_score, evidence, layout, frame, part=part)
    (value, counts), gradient = jax.value_and_grad(score, has_aux=True)(theta)
    return jnp.concatenate([value[None], counts, gradient])


@partial(jax.jit, static_argnums=(0, 1))
def _values(evidence: Evidence, layout: Layout, frame: Frame, thetas: Array, part: Any) -> Array:
    return jax.lax.map(lambda theta: _score(evidence, layout, frame, theta, part)[0], thetas)


@partial(jax.jit, static_argnums=0)
def _hyperprior(layout: Layout, frame: Frame, theta: Array) -> Array:
    value, gradient = jax.value_and_grad(partial(layout.log_hyperprior, frame))(theta)
    return jnp.concatenate([value[None], gradient])


@partial(jax.jit, static_argnums=0)
def _hyperpriors(layout: Layout, frame: Frame, thetas: Array) -> Array:
    return jax.vmap(partial(layout.log_hyperprior, frame))(thetas)
