"""MAML (Finn, Abbeel and Levine 2017), from which each variant differs in one or two parts."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Protocol, Self, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from jaxtyping import Float

from ..data.tasks import Rows
from ..errors import ModelError, require_choice, require_count, require_positive
from ..fitting.episodes import Episode, pooled_rows
from ..fitting.outer_loop import Loss
from ..fitting.search import Candidates
from ..fitting.training import Training
from ..kernels.axes import take
from ..methods.abilities import TABLE, Abilities
from ..methods.base import Method
from ..methods.episodic import Episodic, Trainable, for_compiling
from ..methods.results import Adapted, Atoms
from ..model.program import Program
from ..model.sites import Values
from ..model.written import draw_params
from .inner import DIRECTIONS, InnerLoop, Weights
from .points import POINT_NOTE, Point, adapted_values, arrays, in_units, select, to_phi, to_point
from .tuning import first_point, is_small, stable_rate

Names = str | Iterable[str] | None

_INNER_STEPS, _TEST_STEPS = (1, 3, 10), (1, 3, 10, 30, 100)
_LOG_RATE = 4.0  # times the weights' learning rate, for the log of a learned inner rate
_ADAM_RATE = 0.01  # where a learned inner rate starts, if the inner direction is Adam
_DIVERGED = 30.0  # a loss this many times larger than at the start means that the steps diverged


class Initialisation(NamedTuple):
    """What the MAML family learns. `units` scales the arrays of a small model, or is empty."""

    params: Float[np.ndarray, " param"]
    weights: Weights
    units: Point


@dataclass(frozen=True, kw_only=True)
class MAML(Episodic):
    """Learn a start from which a few gradient steps fit a task.

    The loss is the mean negative log-likelihood of a row; written priors only give the first
    start: their centre, or a draw where that is a saddle. The result is a point, so its intervals
    reflect noise alone.

    Without `steps`, the loss on held-out tasks chooses that number, and whichever of
    `inner_steps`, `test_steps` and `learning_rate` are None.

    Args:
        adapt: The sites that the inner loop moves: names, or patterns such as `"*Dense_2*"` for
            parts of a module. By default the latents, or all params if there are none.
        rate: The inner step size. None learns it, from a stable value (0.01 under `adam`), and
            starts a model of up to 64 numbers at its pooled fit, in standardised units.
        inner_steps: Inner steps in training. With `steps`, None is 1.
        test_steps: Inner steps when adapting. With `steps`, None is `inner_steps`. See
            `with_test_steps`.
        inner: The inner loop's direction, `sgd` or `adam`.
        remat: Recompute inner steps in the backward pass, so that long loops fit in memory.
        shots, queries, tasks_per_step: The support rows and most query rows of an episode, and
            the episodes in an outer step.
        learning_rate: The first outer rate of the default optimiser, clipped Adam with cosine
            decay. With `steps`, None is 0.001, or 0.03 in standardised units.
        optimizer: An Optax optimiser to use instead.

    Raises:
        ModelError: An option is invalid.

    Examples:
        >>> mb.fit(model, history, task="Subject", method=mb.baselines.MAML(steps=50))
        Prior(MAML, 17 tasks, 170 rows)
    """

    adapt: Names = None
    rate: float | None = None
    inner_steps: int | None = None
    test_steps: int | None = None
    inner: str = "sgd"
    remat: bool = False
    _usual_steps: ClassVar[int] = 1
    _learns_rate: ClassVar[bool] = False  # even if `rate` is a number, which is then its start
    _notes: ClassVar[tuple[str, ...]] = (POINT_NOTE,)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "adapt", as_names(self.adapt))
        if self.inner_steps is not None:
            require_count("inner_steps", self.inner_steps)
        require_count("test_steps", self.test_steps or 0, 0)
        require_choice("inner", self.inner, DIRECTIONS)
        if self.rate is not None:
            require_positive("rate", self.rate)

    @property
    def abilities(self) -> Abilities:
        return TABLE["MAML"]

    def _trainable(self, program: Program, training: Training) -> Trainable:
        rate, rows = self.rate, pooled_rows(training)
        start, units = first_point(program, training, rows, self._standardises(program))
        if rate is None and self.inner == "sgd":
            rate = stable_rate(program, start, units, self._sites(program), rows) / self._steps
        elif rate is None:
            rate = _ADAM_RATE
        weights = self._weights(program, start, rate, np.random.default_rng(training.seed))

        def state(weights: Weights) -> Initialisation:
            params = to_phi(program, in_units(weights["start"], units))
            return Initialisation(params, weights, units)

        def redrawn(weights: Weights, key: Array) -> Weights:
            drawn = to_point(program, jnp.pad(draw_params(program, key), (program.size, 0)))
            own = {} if units else {name: drawn[name] for name in arrays(program.params)}
            return weights | {"start": weights["start"] | own}

        compiled = replace(for_compiling(self), test_steps=None)
        loss = Partial(Loss(type(self)._outer_loss, (compiled, program)), units)
        fixed = None if self.rate is None or self._learns_rate else {"rate": self.rate}
        return Trainable(loss, weights, state, fixed, redrawn)

    def _standardises(self, program: Program) -> bool:
        return self.rate is None and is_small(program)

    def _learning_rate(self, program: Program) -> float:
        return self.learning_rate or (0.03 if self._standardises(program) else 1e-3)

    def _candidates(self, program: Program) -> Candidates:
        own: Candidates = {"inner_steps": (self._steps, _INNER_STEPS)}
        return super()._candidates(program) | (own if self.inner_steps is None else {})

    def _test_candidates(self) -> Candidates:
        return {"test_steps": (self._steps, _TEST_STEPS)} if self.test_steps is None else {}

    def infer(self, program: Program, state: Initialisation, rows: Rows, key: Array) -> Adapted:
        loop, steps = self._inner_loop(program, state.units, state.weights), self._test_steps
        # Every step is checked: a network can diverge, and end at a finite loss with dead units.
        last, losses = loop.run(rows, steps, watch=rows)
        diverged = ~jnp.all(losses <= _DIVERGED * (1 + jnp.abs(loop.loss(rows, loop.start))))
        before, after = loop.point(loop.start, steps), loop.point(last, steps)
        belief = {k: jnp.where(diverged, before[k], after[k]) for k in loop.changed}
        return Adapted(belief, flags={"diverged": diverged})

    def atoms(self, program: Program, state: Initialisation, belief: Point, key: Array) -> Atoms:
        return Atoms.equal(take(self._values(program, state, belief), None), 1)

    def _values(self, program: Program, state: Initialisation, belief: Point) -> Values:
        point = in_units(state.weights["start"], state.units) | belief
        return adapted_values(program, point, belief)

    def row_cost(self, state: Initialisation) -> int:
        return max(state.params.size // 8, 16)

    @property
    def _steps(self) -> int:
        """The inner steps in training."""
        return self.inner_steps or self._usual_steps

    @property
    def _test_steps(self) -> int:
        return self._steps if self.test_steps is None else self.test_steps

    def _sites(self, program: Program) -> list[str]:
        """The model's arrays that the inner loop moves."""
        return select(program, as_names(self.adapt))

    def _weights(
        self, program: Program, start: Point, rate: float, random: np.random.Generator
    ) -> Weights:
        """What the outer loop learns, at its first values."""
        return {"start": start} | (learned_rate(rate) if self.rate is None else {})

    def _inner_loop(self, program: Program, units: Point, weights: Weights) -> InnerLoop:
        sites = self._sites(program)
        rate = weights.get("rate", self.rate)
        if "log_rate" in weights:
            rate = jnp.exp(_LOG_RATE * weights["log_rate"])
        start = {name: weights["start"][name] for name in sites}
        return InnerLoop(
            program,
            units,
            weights,
            start,
            rates=lambda moving, i: dict.fromkeys(moving, rate),
            combine=lambda moved, i: weights["start"] | moved,
            changed=sites,
            direction=self.inner,
            remat=self.remat,
        )

    def _outer_loss(
        self,
        program: Program,
        units: Point,
        weights: Weights,
        episode: Episode,
        step: Array,
        key: Array,
    ) -> Array:
        return self._loss(self._inner_loop(program, units, weights), episode, step, key)

    def _loss(self, loop: InnerLoop, episode: Episode, step: Array, key: Array) -> Array:
        """The outer loss of one episode."""
        moved, _ = loop.run(episode.support, self._steps)
        return loop.loss(episode.query, moved, self._steps)


def learned_rate(rate: float) -> Weights:
    return {"log_rate": np.log(rate, dtype=jnp.result_type(float)) / _LOG_RATE}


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


def as_names(names: Names) -> tuple[str, ...] | None:
    """One name or several, as a tuple that can be hashed."""
    if names is None:
        return None
    several = isinstance(names, Iterable) and not isinstance(names, str)
    return tuple(map(str, names)) if several else (str(names),)
