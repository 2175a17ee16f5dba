"""MAML (Finn, Abbeel and Levine 2017), written so that each variant overrides one part."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.tree_util import Partial
from jaxtyping import Float

from ..data.tasks import Rows
from ..errors import ModelError, require_choice, require_count, require_positive
from ..fitting.episodes import Episode, Loss, adam, pooled_rows
from ..fitting.training import Training
from ..kernels.axes import take
from ..methods.abilities import TABLE, Abilities
from ..methods.base import Info, Method
from ..methods.episodic import Episodic, train_on_episodes
from ..methods.results import Adapted, Atoms
from ..model.program import Program, Values
from . import tuning
from .inner import DIRECTIONS, descend
from .points import Point, in_units, layout, mean_loss, select, to_values, to_vector
from .tuning import first_point

Weights = dict[str, Any]  # what the outer loop learns: "start", and whatever a variant adds
_LOG_RATE = 4.0  # times the weights' learning rate, for the log of a learned inner rate
_DIVERGED = 30.0  # a loss this many times larger than at the start means that the steps diverged


class Initialisation(NamedTuple):
    """What the MAML family learns. `units` scales the arrays of a small model, or is empty."""

    params: Float[Any, " param"]
    weights: Weights
    units: Point


@dataclass(frozen=True, kw_only=True)
class MAML(Episodic):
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
        shots, queries, tasks_per_step: The support rows and most query rows of an episode, and
            the episodes in an outer step.
        learning_rate: The first outer rate of the default optimiser, clipped Adam with cosine
            decay. By default 0.001, or 0.03 in standardised units.
        optimizer: An Optax optimiser to use instead.

    Raises:
        ModelError: An option is invalid.

    Examples:
        >>> mb.fit(model, history, task="Subject", method=mb.baselines.MAML(steps=50))
        Prior(MAML, 17 tasks, 170 rows)
    """

    adapt: Any = None
    rate: float | None = None
    inner_steps: int = 1
    test_steps: int | None = None
    inner: str = "sgd"
    remat: bool = False
    learning_rate: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "adapt", as_names(self.adapt))
        require_count("inner_steps", self.inner_steps)
        require_count("test_steps", self.test_steps or 0, 0)
        require_choice("inner", self.inner, DIRECTIONS)
        if self.rate is not None:
            require_positive("rate", self.rate)

    @property
    def abilities(self) -> Abilities:
        return TABLE["MAML"]

    def fit(self, program: Program, training: Training) -> tuple[Initialisation, Info]:
        (start, drawn), rate = first_point(program, training), self.rate
        units: Point = {}
        if rate is None:
            rows = pooled_rows(training)
            if tuning.is_small(program):
                start, units = tuning.standardise(program, start, drawn, rows, training.steps != 0)
            rate = 0.01
            if self.inner == "sgd":
                rate = tuning.stable_rate(program, start, units, self._sites(program), rows)
                rate /= self.inner_steps
        weights = self._weights(program, start, rate, np.random.default_rng(training.seed))
        loss = Partial(Loss(type(self)._loss, self, program), units)
        optimizer = partial(self._optimizer, self.learning_rate or (0.03 if units else 1e-3))
        result = train_on_episodes(self, loss, weights, training, optimizer)
        params = to_vector(program, in_units(result.carry["start"], units), program.params)
        notes = ["It adapts to a point, so its intervals reflect noise only."]
        return Initialisation(params, result.carry, units), result.info() | {"notes": notes}

    def infer(self, program: Program, state: Initialisation, rows: Rows, key: Array) -> Adapted:
        weights, units = state.weights, state.units
        steps, first = self._adapting_steps(), self._moving(program, weights)
        error = partial(self._error, program, units, weights, rows=rows)
        # Every step is checked: a network can diverge, and end at a finite loss with dead units.
        last, path = self._descend(program, units, weights, rows, steps, True, error)
        diverged = ~jnp.all(path <= _DIVERGED * (1 + jnp.abs(error(first, 0))))
        before, after = (
            self._point(program, units, weights, moved, steps) for moved in (first, last)
        )
        belief = {k: jnp.where(diverged, before[k], after[k]) for k in self._changed(program)}
        return Adapted(belief, flags={"diverged": diverged})

    def atoms(self, program: Program, state: Initialisation, belief: Point, key: Array) -> Atoms:
        return Atoms.equal(take(self._values(program, state, belief), None), 1)

    def _values(self, program: Program, state: Initialisation, belief: Point) -> Values:
        point = in_units(state.weights["start"], state.units) | belief
        return {
            site: value
            for site, value in to_values(program, point).items()
            if site in program.latents or belief.keys() & layout(program)[site]
        }

    def row_cost(self, state: Initialisation) -> int:
        return max(state.params.size // 8, 16)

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
        loss = partial(self._error, program, units, weights, rows=rows)
        options: Any = {"second_order": second_order, "direction": self.inner, "watch": watch}
        rates = partial(self._rates, weights, moving)
        return descend(loss, moving, rates, steps, remat=self.remat, **options)

    def _error(
        self, program: Program, units: Point, weights: Weights, moved: Point, i: Any, rows: Rows
    ) -> Array:
        return mean_loss(program, self._point(program, units, weights, moved, i), rows)

    def _point(
        self, program: Program, units: Point, weights: Weights, moved: Point, i: Any
    ) -> Point:
        return in_units(self._combine(program, weights, moved, i), units)

    def _adapting_steps(self) -> int:
        return self.inner_steps if self.test_steps is None else self.test_steps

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
        learned = {"log_rate": np.log(rate, dtype=jnp.result_type(float)) / _LOG_RATE}
        return {"start": start} | (learned if self._learns_rate() else {})

    def _moving(self, program: Program, weights: Weights) -> Point:
        """Where the inner loop begins."""
        return {name: weights["start"][name] for name in self._sites(program)}

    def _rates(self, weights: Weights, moving: Point, i: Array) -> Point:
        """The rates of inner step `i`."""
        rate = jnp.exp(_LOG_RATE * weights["log_rate"]) if self._learns_rate() else self.rate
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


class _Fitted(Protocol):
    """What `with_test_steps` needs of a `Prior`, which lies in a layer above this one."""

    @property
    def method(self) -> Method: ...

    def with_method(self, method: Method) -> Self: ...


Prior = TypeVar("Prior", bound=_Fitted)


def with_test_steps(prior: Prior, steps: int) -> Prior:
    """Return the same fitted prior, set to adapt with another number of inner steps.

    Raises:
        ModelError: The prior's method does not adapt by gradient steps.

    Examples:
        >>> maml = mb.fit(model, history, task="Subject", method=mb.baselines.MAML(steps=50))
        >>> mb.baselines.with_test_steps(maml, 10).method.test_steps
        10
    """
    if not isinstance(prior.method, MAML):
        raise ModelError(f"{type(prior.method).__name__} does not adapt by gradient steps.")
    return prior.with_method(replace(prior.method, test_steps=steps))


def as_names(names: Any) -> tuple[str, ...] | None:
    """One name or several, as a tuple that can be hashed."""
    if names is None:
        return None
    return (names,) if np.isscalar(names) else tuple(map(str, names))  # type: ignore[return-value]
