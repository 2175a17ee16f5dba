"""MAML (Finn, Abbeel and Levine 2017), written so that each variant overrides one part."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.tree_util import Partial

from ..data.tasks import Rows
from ..errors import ModelError, require_choice, require_count
from ..learning.episodes import (
    Episode,
    Episodes,
    Loss,
    adam,
    pooled_rows,
    require_optimizer,
    require_positive,
    train,
)
from ..methods.base import Adapted, Atoms, Belief, Method, State, Training
from ..model.program import Program
from . import tuning
from .inner import DIRECTIONS, descend
from .points import Point, layout, mean_loss, select, to_values, to_vector
from .saddle import first_point

if TYPE_CHECKING:
    from ..api.prior import Prior

Weights = dict[str, Any]  # what the outer loop learns: "start", and whatever a variant adds
_STEPS = 2000
_PACE = 4.0  # a learned rate moves this much faster than a weight, to keep up with the curvature
_BLOW_UP = 30.0  # a loss this many times larger than at the start means that the steps diverged


@dataclass(frozen=True, kw_only=True)
class MAML(Method):
    """Learn a start from which a few gradient steps fit a task.

    The loss is the mean negative log-likelihood of a row; written priors only give the first
    start: their centre, or a draw where that is a saddle. The result is a point, so its intervals
    reflect noise alone.

    Args:
        adapt: The sites that the inner loop moves: names, or patterns such as `"*Dense_2*"` for
            parts of a module. By default the latents, or all params if there are none.
        rate: The inner step size. None learns it, from a stable value, and starts a model of up
            to 64 numbers at its pooled fit, in standardised units.
        inner_steps: Inner steps in training.
        test_steps: Inner steps when adapting, if different. See `with_test_steps`.
        inner: The inner loop's direction, `sgd` or `adam`.
        remat: Recompute inner steps in the backward pass, so that long loops fit in memory.
        shots: Support rows in an episode.
        queries: The most query rows in an episode.
        tasks_per_step: Episodes in an outer step.
        learning_rate: The first outer rate of the default optimiser, clipped Adam with cosine
            decay. By default 0.001, or 0.03 in standardised units.
        optimizer: An Optax optimiser to use instead.
    """

    adapt: Any = None
    rate: float | None = None
    inner_steps: int = 1
    test_steps: int | None = None
    inner: str = "sgd"
    remat: bool = False
    shots: int = 5
    queries: int = 10
    tasks_per_step: int = 25
    learning_rate: float | None = None
    optimizer: optax.GradientTransformation | None = None
    precision: str = "float32"

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "adapt", as_names(self.adapt))
        for option in ("inner_steps", "shots", "queries", "tasks_per_step"):
            require_count(option, getattr(self, option))
        require_count("test_steps", self.test_steps or 0, 0)
        require_choice("inner", self.inner, DIRECTIONS)
        for option in ("rate", "learning_rate"):
            if getattr(self, option) is not None:
                require_positive(option, getattr(self, option))
        require_optimizer(self.optimizer)

    def fit(self, program: Program, training: Training) -> tuple[State, dict[str, Any]]:
        steps = _STEPS if training.steps is None else training.steps
        (start, drawn), rate = first_point(program, training), self.rate
        units: Point = {}
        if rate is None:
            rows = pooled_rows(training)
            if tuning.is_small(program):
                start, units = tuning.standardise(program, start, drawn, rows, pool=steps > 0)
            rate = 0.01
            if self.inner == "sgd":
                rate = tuning.stable_rate(program, start, units, self._sites(program), rows)
                rate /= self.inner_steps
        weights = self._weights(program, start, rate, np.random.default_rng(training.seed))
        result = train(
            Partial(Loss(type(self)._loss, self, program), units),
            weights,
            self._optimizer(self.learning_rate or (0.03 if units else 1e-3), steps),
            Episodes(self.shots, self.queries, self.tasks_per_step),
            steps,
            training,
        )
        point = _in_units(result.carry["start"], units)
        state = {"params": to_vector(program, point, program.params), "weights": result.carry}
        notes = ["It adapts to a point, so its intervals reflect noise only."]
        return state | ({"units": units} if units else {}), result.info() | {"notes": notes}

    def infer(self, program: Program, state: State, rows: Rows, key: Array) -> Adapted:
        weights, units = state["weights"], state.get("units", {})
        steps = self.inner_steps if self.test_steps is None else self.test_steps
        first = self._moving(program, weights)

        def error(moved: Point, i: Any) -> Array:
            return self._error(program, units, weights, moved, i, rows)

        # Every step is watched: a network can blow up, and then look calm once its units die.
        last, path = self._descend(program, units, weights, rows, steps, True, error)
        diverged = ~jnp.all(path <= _BLOW_UP * (1 + jnp.abs(error(first, 0))))
        before, after = (
            self._point(program, units, weights, moved, steps) for moved in (first, last)
        )
        belief = {k: jnp.where(diverged, before[k], after[k]) for k in self._changed(program)}
        return Adapted(belief, flags={"diverged": diverged})

    def atoms(self, program: Program, state: State, belief: Belief, key: Array) -> Atoms:
        point = _in_units(state["weights"]["start"], state.get("units", {})) | belief
        values = {
            site: value
            for site, value in to_values(program, point).items()
            if site in program.latents or belief.keys() & layout(program)[site]
        }
        return Atoms(jnp.zeros(1), jax.tree.map(lambda leaf: leaf[None], values))

    def breadth(self, state: State) -> int:
        return max(state["params"].size // 8, 16)

    def _descend(
        self,
        program: Program,
        units: Point,
        weights: Weights,
        rows: Rows,
        steps: int,
        second_order: bool | Array = True,
        watch: Callable[[Point, Array], Any] | None = None,
    ) -> tuple[Point, Any]:
        moving = self._moving(program, weights)
        return descend(
            lambda moved, i: self._error(program, units, weights, moved, i, rows),
            moving,
            lambda i: self._rates(weights, moving, i),
            steps,
            second_order=second_order,
            direction=self.inner,
            remat=self.remat,
            watch=watch,
        )

    def _error(
        self, program: Program, units: Point, weights: Weights, moved: Point, i: Any, rows: Rows
    ) -> Array:
        return mean_loss(program, self._point(program, units, weights, moved, i), rows)

    def _point(
        self, program: Program, units: Point, weights: Weights, moved: Point, i: Any
    ) -> Point:
        return _in_units(self._combine(program, weights, moved, i), units)

    # The parts that variants override.

    def _sites(self, program: Program) -> list[str]:
        """The model's arrays that the inner loop moves."""
        return select(program, self.adapt)

    def _changed(self, program: Program) -> list[str]:
        """The model's arrays that may end up away from the start."""
        return self._sites(program)

    def _weights(
        self, program: Program, start: Point, rate: float, random: np.random.Generator
    ) -> Weights:
        """What the outer loop learns, at its first values."""
        learned = {"log_rate": np.log(rate, dtype=jnp.result_type(float)) / _PACE}
        return {"start": start} | (learned if self._learns_rate() else {})

    def _moving(self, program: Program, weights: Weights) -> Point:
        """Where the inner loop begins."""
        return {name: weights["start"][name] for name in self._sites(program)}

    def _rates(self, weights: Weights, moving: Point, i: Array) -> Point:
        """The rates of inner step `i`."""
        rate = jnp.exp(_PACE * weights["log_rate"]) if self._learns_rate() else self.rate
        return dict.fromkeys(moving, rate)

    def _combine(self, program: Program, weights: Weights, moved: Point, i: Any) -> Point:
        """The whole model after `i` inner steps."""
        return weights["start"] | moved

    def _learns_rate(self) -> bool:
        return self.rate is None

    def _second_order(self) -> bool:
        return True

    def _loss(
        self,
        program: Program,
        units: Point,
        weights: Weights,
        episode: Episode,
        step: Array,
        key: Array,
    ) -> Array:
        """The outer loss of one episode."""
        k = self.inner_steps
        moved, _ = self._descend(program, units, weights, episode.support, k, self._second_order())
        return self._error(program, units, weights, moved, k, episode.query)

    def _optimizer(self, rate: float, steps: int) -> optax.GradientTransformation:
        return self.optimizer or adam(rate, steps)


def with_test_steps(prior: Prior, steps: int) -> Prior:
    """The same fitted prior, adapting with another number of inner steps."""
    if not hasattr(prior.method, "test_steps"):
        raise ModelError(f"{type(prior.method).__name__} does not adapt by gradient steps.")
    method = replace(prior.method, test_steps=steps)  # type: ignore[call-arg]
    return replace(prior, _learned=replace(prior._learned, method=method))


def as_names(names: Any) -> tuple[str, ...] | None:
    """One name or several, as a tuple that can be hashed."""
    if names is None:
        return None
    return (names,) if np.isscalar(names) else tuple(map(str, names))  # type: ignore[return-value]


def _in_units(point: Point, units: Point) -> Point:
    return {name: value * units[name] for name, value in point.items()} if units else point
