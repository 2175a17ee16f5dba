"""The options and training of a method that learns from episodes."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.tree_util import Partial

from ..errors import count, require_count, require_positive
from ..fitting.episodes import Episode, Episodes, HeldOut
from ..fitting.outer_loop import adam, outer_step, train
from ..fitting.search import Candidates, Options, Search
from ..fitting.training import Training, require_optimizer
from ..kernels.axes import impossible_if_undefined
from ..model.program import Program
from ..model.sites import Values
from ..runtime.compilation import jit
from ..runtime.devices import agreed, gather
from ..runtime.loop import NotFiniteError
from .base import Info, Iteration, Method
from .results import State

_FIRST_STEPS, _PATIENCE = 2000, 2
_STEPS = tuple(125 * 2**i for i in range(10))
_RATES = (1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3)
_HELD_EPISODES, _HELD_AT_ONCE = 4096, 32
Kind = TypeVar("Kind", bound="Episodic")
_Current = tuple[optax.Params, optax.OptState]


class Trainable(NamedTuple):
    """What training on episodes minimises, and from where.

    Attributes:
        loss: Takes the weights, an episode, the number of the step and a key.
        state: The method's state for some weights.
        rates: Any that the loss takes from among the weights, though they are not learned.
        redrawn: From the weights and a key, to others at which training might start.
    """

    loss: Partial
    weights: optax.Params
    state: Callable[[Any], State]
    rates: dict[str, float] | None = None
    redrawn: Callable[[Any, Array], Any] = lambda weights, key: weights


@dataclass(frozen=True, kw_only=True)
class Episodic(Method):
    """A method that learns to predict an episode's query rows from its support rows.

    Without `steps`, held-out tasks choose that number, and every other option that is None.

    Args:
        shots: Support rows in an episode, over all classes.
        queries: The most query rows in an episode.
        tasks_per_step: Episodes in a step.
        learning_rate: The first rate of the default optimiser, clipped Adam with cosine decay.
        optimizer: An Optax optimiser to use instead.
    """

    shots: int = 5
    queries: int = 10
    tasks_per_step: int = 25
    learning_rate: float | None = None
    optimizer: optax.GradientTransformation | None = None
    precision: str = "float32"
    _notes: ClassVar[tuple[str, ...]] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        for option in ("shots", "queries", "tasks_per_step"):
            require_count(option, getattr(self, option))
        if self.learning_rate is not None:
            require_positive("learning_rate", self.learning_rate)
        require_optimizer(self.optimizer)

    def fit(self, program: Program, training: Training) -> tuple[State, Info]:
        if training.steps is not None:
            return self._trained(program, training, training.steps)
        if (split := self._episodes.held_out(training, _HELD_EPISODES)) is None:
            state, info = self._trained(program, training, _FIRST_STEPS)
            return state, info | {"chosen": {"steps": _FIRST_STEPS}}
        trials = _Trials(self, program, split)
        chosen, for_test = trials.best()
        if training.sampler is None:  # again, with the held-out tasks
            state, info = self._with(chosen)._trained(program, training, int(chosen["steps"]))
        else:
            state, info = trials.fitted(chosen)
        trials.remove_checkpoints()
        shown = ", ".join(f"{name}={value}" for name, value in {**chosen, **for_test}.items())
        notes = [*self._notes, f"The loss on {count(split.tasks, 'held-out task')} chose {shown}."]
        if not (stopped := chosen["steps"] < _STEPS[-1]):
            notes.append("That is the most steps that are tried, so more may do better.")
        return state, info | {
            "chosen": {**chosen, **for_test},
            "converged": stopped,
            "notes": notes,
        }

    def iteration(self, program: Program, training: Training) -> Iteration:
        """`learning_rate` multiplies the optimiser's updates, so it is 1 for the user's own."""
        loss, first, state, fixed, redrawn = self._trainable(program, training)
        optimizer = self._optimizer(1.0, training.steps)

        def init(weights: optax.Params, key: Array) -> _Current:
            weights = redrawn(weights, key)
            return weights, optimizer.init(weights)

        def with_rates(weights: optax.Params, rates: dict[str, Any]) -> optax.Params:
            return weights | {name: rates[name] for name in fixed} if fixed else weights

        def step(
            loss: Partial, source: Partial, at: _Current, rates: Values, i: Array, key: Array
        ) -> tuple[_Current, Array]:
            scaled = optax.chain(optimizer, optax.scale(rates["learning_rate"]))
            keys = jax.random.split(key, self.tasks_per_step + 1)
            (weights, (memory, _)), value = outer_step(
                scaled.update,
                lambda weights, *rest: loss(with_rates(weights, rates), *rest),
                (at[0], (at[1], optax.EmptyState())),
                source(keys[0]),
                keys[1:],
                i,
            )
            return (weights, memory), -value

        return Iteration(
            {"learning_rate": 1.0 if self.optimizer else self._learning_rate(program)}
            | (fixed or {}),
            Partial(init, first),
            Partial(step, loss, self._episodes.source(training)),
            lambda at, rates: (state(with_rates(at[0], rates)), {"notes": [*self._notes]}),
        )

    @abstractmethod
    def _trainable(self, program: Program, training: Training) -> Trainable:
        """Its loss must not depend on the options that `for_compiling` leaves out."""

    @property
    def _episodes(self) -> Episodes:
        return Episodes(self.shots, self.queries, self.tasks_per_step)

    def _learning_rate(self, program: Program) -> float:
        return self.learning_rate or 3e-3

    def _optimizer(self, rate: float, steps: int | None) -> optax.GradientTransformation:
        return self.optimizer or adam(rate, steps)

    def _candidates(self, program: Program) -> Candidates:
        """For the options of training that the user left open."""
        fixed = self.learning_rate is not None or self.optimizer is not None
        return {} if fixed else {"learning_rate": (self._learning_rate(program), _RATES)}

    def _test_candidates(self) -> Candidates:
        """The same for the options that only adaptation needs."""
        return {}

    def _with(self, options: Options) -> Self:
        given: dict[str, Any] = {**options}
        return replace(self, **given)

    def _trained(self, program: Program, training: Training, steps: int) -> tuple[State, Info]:
        loss, weights, state, *_ = self._trainable(program, training)
        optimizer = self._optimizer(self._learning_rate(program), steps)
        result = train(loss, weights, optimizer, self._episodes, steps, training)
        return state(result.carry), result.info() | {"notes": [*self._notes]}


def for_compiling(method: Kind) -> Kind:
    """Without the options that compiled code does not read, so that trials share it."""
    return replace(method, steps=None, learning_rate=None)


@dataclass
class _Trials:
    """Fits of one method under several options, each from its start and with its own checkpoint."""

    method: Episodic
    program: Program
    split: HeldOut
    _fits: dict[str, tuple[State, Info]] = field(default_factory=dict)
    _checkpoints: list[Path] = field(default_factory=list)

    def best(self) -> tuple[Options, Options]:
        """The options of training, and those of adaptation."""
        candidates = self.method._candidates(self.program) | {"steps": (_FIRST_STEPS, _STEPS)}
        search = Search.of(partial(self._losses, for_test={}), candidates)
        for name in candidates:
            search = search.along(name, _PATIENCE if name == "steps" else 1)
        # Longer training may gain only at a lower rate.
        if search.options["steps"] > _FIRST_STEPS and (slower := search.below("learning_rate")):
            slower = slower.towards("steps", 1, _PATIENCE)
            search = min(search, slower, key=lambda found: found.losses.mean())
        candidates = self.method._with(search.options)._test_candidates()
        for_test = Search.of(partial(self._losses, search.options), candidates)
        for name in candidates:
            for_test = for_test.towards(name, 1)
        return search.options, for_test.options

    def fitted(self, options: Options) -> tuple[State, Info]:
        training, label = self.split.training, "-".join(map(str, options.values()))
        if label not in self._fits:
            if path := training.checkpoint:
                self._checkpoints.append(path.with_name(f"{path.name}-{label}"))
                training = replace(training, checkpoint=self._checkpoints[-1])
            method = self.method._with(options)
            self._fits[label] = method._trained(self.program, training, int(options["steps"]))
        return self._fits[label]

    def remove_checkpoints(self) -> None:
        gather(0)  # no process may still be reading one
        for path in self._checkpoints:
            path.unlink(missing_ok=True)

    def _losses(self, options: Options, for_test: Options) -> np.ndarray:
        """Infinite if training fails, as at too high a rate."""
        try:
            state, _ = self.fitted(options)
        except NotFiniteError:
            return self.split.by_task(np.full(len(self.split.owner), np.inf))
        method = for_compiling(self.method._with({**options, **for_test}))
        losses = _query_losses(method, self.program, state, self.split.episodes)
        return self.split.by_task(agreed(np.asarray(losses)))


@jit(0, 1)
def _query_losses(method: Episodic, program: Program, state: State, episodes: Episode) -> Array:
    """Minus the mean log predictive density of each episode's query rows."""

    def one(episode: Episode) -> Array:
        key, query = jax.random.key(0), episode.query
        belief = method.infer(program, state, episode.support, key).belief
        log_densities = method.predictor(program, state, belief).log_predictive(query, key)
        return -query.per_row(jnp.sum(query.weights * log_densities))

    return -impossible_if_undefined(-jax.lax.map(one, episodes, batch_size=_HELD_AT_ONCE))
