"""The variants that learn their learning rates."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from ..errors import ModelError, require_count, require_positive
from ..fitting.episodes import Episode
from ..fitting.outer_loop import adam
from ..kernels.descent import updated
from ..model.program import Program
from .inner import InnerLoop, Step, Weights
from .maml import MAML, as_names, learned_rate
from .points import Point, select


@dataclass(frozen=True, kw_only=True)
class MetaSGD(MAML):
    """Meta-SGD (Li et al. 2017): every number learns its own inner rate, starting at `rate`.

    Raises:
        ModelError: An option is invalid.

    Examples:
        >>> mb.fit(model, history, task="Subject", method=mb.baselines.MetaSGD(steps=50))
        Prior(MetaSGD, 17 tasks, 170 rows)
    """

    _learns_rate = True

    def _weights(
        self, program: Program, start: Point, rate: float, random: np.random.Generator
    ) -> Weights:
        rates = {name: np.full_like(start[name], rate) for name in self._sites(program)}
        return {"start": start, "rates": rates}

    def _inner_loop(self, program: Program, units: Point, weights: Weights) -> InnerLoop:
        loop = super()._inner_loop(program, units, weights)
        return replace(loop, rates=lambda moving, i: weights["rates"])


@dataclass(frozen=True, kw_only=True)
class AlphaMAML(MAML):
    """Alpha MAML (Behl, Baydin and Torr 2019): both rates follow their hypergradients.

    `rate` and `learning_rate` are only where they start. The inner rate is learned with the
    weights. The outer rate grows while a gradient favours the previous update and shrinks
    otherwise, by the multiplicative rule, which does not depend on the scale of the loss.

    Args:
        hyper_rate: The most that the log of the outer rate changes in a step.

    Raises:
        ModelError: An option is invalid.

    Examples:
        >>> mb.fit(model, history, task="Subject", method=mb.baselines.AlphaMAML(steps=50))
        Prior(AlphaMAML, 17 tasks, 170 rows)
    """

    hyper_rate: float = 0.002
    _learns_rate = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive("hyper_rate", self.hyper_rate)

    def _weights(
        self, program: Program, start: Point, rate: float, random: np.random.Generator
    ) -> Weights:
        return {"start": start} | learned_rate(rate)

    def _optimizer(self, rate: float, steps: int | None) -> optax.GradientTransformation:
        return hypergradient(self.optimizer or adam(rate), self.hyper_rate)


@lru_cache(maxsize=16)
def hypergradient(base: optax.GradientTransformation, rate: float) -> optax.GradientTransformation:
    """Scale the updates of `base` by a factor that descends the loss too."""

    def init(weights: optax.Params) -> optax.OptState:
        return base.init(weights), optax.tree.zeros_like(weights), jnp.zeros((), float)

    def update(
        gradient: optax.Updates, memory: Any, weights: optax.Params | None = None, **extra: object
    ) -> tuple[optax.Updates, optax.OptState]:
        inner, previous, log_factor = memory
        lengths = optax.tree.norm(gradient) * optax.tree.norm(previous)
        log_factor -= rate * optax.tree.vdot(gradient, previous) / (lengths + 1e-30)
        updates, inner = updated(base.update, gradient, inner, weights, **extra)
        return optax.tree.scale(jnp.exp(log_factor), updates), (inner, updates, log_factor)

    return optax.GradientTransformationExtraArgs(init, update)


@dataclass(frozen=True, kw_only=True)
class MAMLPlusPlus(MAML):
    """MAML++ (Antoniou, Edwards and Storkey 2019).

    Each array learns a rate for each inner step. Steps beyond `inner_steps` repeat the last.

    Args:
        multi_step: The outer steps over which the query loss shifts from the mean over all
            inner steps to the last one alone.
        first_order: The outer steps that ignore second derivatives.
        per_step: Sites that learn a copy for each inner step, such as the gains and biases of
            normalisation layers. The inner loop does not move them.

    Raises:
        ModelError: An option is invalid.

    Examples:
        >>> mb.fit(model, history, task="Subject", method=mb.baselines.MAMLPlusPlus(steps=50))
        Prior(MAMLPlusPlus, 17 tasks, 170 rows)
    """

    multi_step: int = 1000
    first_order: int = 200
    per_step: tuple[str, ...] = ()
    _usual_steps, _learns_rate = 3, True

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "per_step", as_names(self.per_step) or ())
        require_count("multi_step", self.multi_step, 0)
        require_count("first_order", self.first_order, 0)

    def _sites(self, program: Program) -> list[str]:
        copied = select(program, self.per_step) if self.per_step else []
        if sites := [name for name in super()._sites(program) if name not in copied]:
            return sites
        raise ModelError("per_step leaves the inner loop nothing to move. Name fewer sites.")

    def _weights(
        self, program: Program, start: Point, rate: float, random: np.random.Generator
    ) -> Weights:
        k, dtype = self._steps, jnp.result_type(float)
        weights = {"start": start}
        weights["rates"] = {name: np.full(k, rate, dtype) for name in self._sites(program)}
        for name in select(program, self.per_step) if self.per_step else []:
            weights.setdefault("copies", {})[name] = np.stack([start[name]] * (k + 1))
        return weights

    def _inner_loop(self, program: Program, units: Point, weights: Weights) -> InnerLoop:
        def rates(moving: Point, i: Array) -> Point:
            i = jnp.minimum(i, self._steps - 1)
            return {name: by_step[i] for name, by_step in weights["rates"].items()}

        def combine(moved: Point, i: Step) -> Point:
            i = jnp.minimum(i, self._steps)
            copies = {name: by_step[i] for name, by_step in weights.get("copies", {}).items()}
            return weights["start"] | moved | copies

        loop = super()._inner_loop(program, units, weights)
        changed = select(program, [*loop.changed, *self.per_step])
        return replace(loop, rates=rates, combine=combine, changed=changed)

    def _loss(self, loop: InnerLoop, episode: Episode, step: Array, key: Array) -> Array:
        second_order = step >= self.first_order if self.first_order else True
        _, losses = loop.run(episode.support, self._steps, second_order, watch=episode.query)
        early = jnp.clip((self.multi_step - step) / max(self.multi_step, 1), 0.0, 1.0)
        return early * losses.mean() + (1 - early) * losses[-1]
