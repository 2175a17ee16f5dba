"""The two MAML relatives that keep a distribution over the adapted parameters."""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..data.tasks import Rows
from ..errors import require_count, require_positive
from ..fitting.episodes import Episode
from ..kernels.axes import Tree, take
from ..methods.predictor import Predictor
from ..methods.results import Adapted, Atoms, Belief
from ..model.program import Program
from ..model.sites import Values
from .inner import InnerLoop, Weights, descend
from .maml import MAML, Initialisation
from .points import Point, divergence, in_units, normal_like, signs_like

_FLOOR = 1e-5  # of an SD
_LOG_RATE = 10.0  # times the weights' learning rate, for the logs of scales and rates
_DIVERGED = 1e3


def _exp(log: Tree) -> Tree:
    return jax.tree.map(lambda leaf: jnp.exp(_LOG_RATE * leaf), log)


def _sd(log: Point) -> Point:
    return {name: value + _FLOOR for name, value in _exp(log).items()}


def _log_like(like: Point, value: float) -> Point:
    """The logs that `_exp` turns into `value`."""
    return {name: np.full_like(array, np.log(value) / _LOG_RATE) for name, array in like.items()}


class MeanField(NamedTuple):
    """A diagonal Gaussian: its mean in the prior's SDs, and the log of its SD over the prior's."""

    gap: Point
    log_ratio: Point


@dataclass(frozen=True, kw_only=True)
class _Stochastic(MAML):
    test_draws: int = 32
    kl_weight: float = 1.0
    _notes = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("test_draws", self.test_draws)
        require_positive("kl_weight", self.kl_weight)

    def row_cost(self, state: Initialisation) -> int:
        return super().row_cost(state) * self.test_draws

    def _as_values(self, program: Program, state: Initialisation, moved: Point) -> Values:
        """Points led by a draw axis, as the model's sites."""
        return jax.vmap(partial(self._values, program, state))(in_units(moved, state.units))


def _diverged(loop: InnerLoop, moved: Point, rows: Rows) -> Array:
    return ~(loop.loss(rows, moved) <= _DIVERGED * (1 + jnp.abs(loop.loss(rows, loop.start))))


def _at(weights: Weights, q: MeanField, noise: Point) -> Point:
    return {
        k: weights["start"][k] + sd * (q.gap[k] + jnp.exp(q.log_ratio[k]) * noise[k])
        for k, sd in _sd(weights["log_sd"]).items()
    }


@dataclass(frozen=True, kw_only=True)
class Amortised(_Stochastic):
    """Amortised variational meta-learning (after Ravi and Beatson 2019).

    The prior `p` is a learned diagonal Gaussian. A task's `q` starts there and takes
    `inner_steps` steps up the evidence lower bound of the support rows, so the one prior
    amortises the inference for all tasks. Training maximises

        E_q[log likelihood of the query rows] - kl_weight * KL(q || p).

    The steps are taken in units of the prior's SD, whose square starts at `rate`.

    Args:
        test_draws: Draws from `q` behind a prediction.
        kl_weight: The weight of both KL terms. At 1 the objectives are lower bounds.

    Raises:
        ModelError: An option is invalid.

    Examples:
        >>> mb.fit(model, history, task="Subject", method=mb.baselines.Amortised(steps=50))
        Prior(Amortised, 17 tasks, 170 rows)
    """

    test_draws: int = 64
    _usual_steps, _learns_rate = 3, True

    def infer(self, program: Program, state: Initialisation, rows: Rows, key: Array) -> Adapted:
        loop = self._inner_loop(program, state.units, state.weights)
        q = self._infer(loop, rows, self._test_steps, key)
        spread = jax.tree.map(jnp.ones_like, q.gap)
        diverged = _diverged(loop, _at(state.weights, q, spread), rows)
        q = jax.tree.map(lambda leaf: jnp.where(diverged, 0.0, leaf), q)
        return Adapted(q, flags={"diverged": diverged})

    def atoms(self, program: Program, state: Initialisation, belief: Belief, key: Array) -> Atoms:
        draws = self.predictor(program, state, belief).draw_alone(key, self.test_draws)
        return Atoms.equal(draws, self.test_draws)

    def predictor(self, program: Program, state: Initialisation, belief: MeanField) -> Predictor:
        return _MeanFieldPredictor(self, program, state, belief)

    def _weights(
        self, program: Program, start: Point, rate: float, random: np.random.Generator
    ) -> Weights:
        sd = _log_like({name: start[name] for name in self._sites(program)}, rate**0.5)
        return {"start": start, "log_sd": sd, "log_speed": np.zeros((), jnp.result_type(float))}

    def _bound(self, loop: InnerLoop, q: MeanField, rows: Rows, noise: Point) -> Array:
        """Minus the lower bound, estimated at `noise` and its antithetic."""

        def error(sign: Array) -> Array:
            moved = _at(loop.weights, q, {name: sign * value for name, value in noise.items()})
            return loop.loss(rows, moved)

        kl = sum(map(divergence, *map(jax.tree.leaves, q)))
        expected = jax.vmap(error)(jnp.array([1.0, -1.0])).mean()
        return rows.weights.sum() * expected + self.kl_weight * kl

    def _infer(self, loop: InnerLoop, rows: Rows, steps: int, key: Array) -> MeanField:
        zeros = jax.tree.map(jnp.zeros_like, loop.weights["log_sd"])
        signs = signs_like(key, zeros, max(steps, 1))

        def bound(q: MeanField, i: Array) -> Array:
            return self._bound(loop, q, rows, take(signs, i))

        # One over the curvature: at most 2 from the KL term, and a learned amount for each row.
        rate = 1 / (2 * self.kl_weight + rows.weights.sum() / _exp(loop.weights["log_speed"]))
        q = MeanField(zeros, zeros)
        # A light KL term allows long steps, which would overflow the exponential of `log_ratio`.
        rates = MeanField(*(dict.fromkeys(zeros, r) for r in (rate, jnp.minimum(rate, 0.5))))
        return descend(bound, q, lambda _: rates, steps, direction=self.inner, remat=self.remat)[0]

    def _loss(self, loop: InnerLoop, episode: Episode, step: Array, key: Array) -> Array:
        inner, outer = jax.random.split(key)
        q = self._infer(loop, episode.support, self._steps, inner)
        noise = take(normal_like(outer, q.gap, 1), 0)
        return self._bound(loop, q, episode.query, noise) / self.queries


class _MeanFieldPredictor(Predictor):
    method: Amortised
    state: Initialisation
    belief: MeanField

    def draw(self, key: Array, common: Array, n: int) -> Values:
        noise = normal_like(key, self.belief.gap, n)
        moved = _at(self.state.weights, self.belief, noise)
        return self.method._as_values(self.program, self.state, moved)


@dataclass(frozen=True, kw_only=True)
class PLATIPUS(_Stochastic):
    """Probabilistic MAML (Finn, Xu and Levine 2018): MAML from a start that is drawn at random.

    With `g(rows)` for the gradient of the loss at the learned mean, the start comes from

        p = Normal(mean - gamma_p * g(support), sd_p)    when adapting, and
        q = Normal(mean - gamma_q * g(query), sd_q)      in training,

    and the inner loop then moves it on the support rows. Training maximises the log-likelihood
    of the query rows less `kl_weight * KL(q || p)`. The SDs and gammas are learned per number.

    Args:
        test_draws: Starts drawn for a task. Its posterior is where they end up.
        kl_weight: The weight of the KL term. At 1 the objective is a lower bound.

    Raises:
        ModelError: An option is invalid.

    Examples:
        >>> mb.fit(model, history, task="Subject", method=mb.baselines.PLATIPUS(steps=50))
        Prior(PLATIPUS, 17 tasks, 170 rows)
    """

    def infer(self, program: Program, state: Initialisation, rows: Rows, key: Array) -> Adapted:
        loop = self._inner_loop(program, state.units, state.weights)
        mean, sd = _start_given(loop, "p", rows)

        def particle(noise: Point) -> tuple[Point, Array]:
            first = {name: mean[name] + sd[name] * noise[name] for name in mean}
            last, _ = replace(loop, start=first).run(rows, self._test_steps)
            return last, _diverged(loop, last, rows)

        moved, diverged = jax.vmap(particle)(normal_like(key, mean, self.test_draws))
        belief = {k: jnp.where(diverged.any(), loop.start[k], v) for k, v in moved.items()}
        return Adapted(belief, flags={"diverged": diverged.any()})

    def atoms(self, program: Program, state: Initialisation, belief: Belief, key: Array) -> Atoms:
        return Atoms.equal(self._as_values(program, state, belief), self.test_draws)

    def _weights(
        self, program: Program, start: Point, rate: float, random: np.random.Generator
    ) -> Weights:
        like = {name: start[name] for name in self._sites(program)}
        gamma, sd = _log_like(like, rate / 10), _log_like(like, rate**0.5 / 3)
        gaussian = {"log_gamma": gamma, "log_sd": sd}
        return super()._weights(program, start, rate, random) | {"p": gaussian, "q": gaussian}

    def _loss(self, loop: InnerLoop, episode: Episode, step: Array, key: Array) -> Array:
        support, query = episode
        mean_p, sd_p = _start_given(loop, "p", support)
        mean_q, sd_q = _start_given(loop, "q", query)
        noise = normal_like(key, mean_q, 1)
        first = {name: mean_q[name] + sd_q[name] * noise[name][0] for name in mean_q}
        moved, _ = replace(loop, start=first).run(support, self._steps)
        error = query.weights.sum() * loop.loss(query, moved)
        kl = sum(
            divergence((mean_q[k] - mean_p[k]) / sd_p[k], jnp.log(sd_q[k] / sd_p[k])) for k in first
        )
        return (error + self.kl_weight * kl) / self.queries


def _start_given(loop: InnerLoop, which: str, rows: Rows) -> tuple[Point, Point]:
    """The mean and SD of PLATIPUS's `p` or `q`."""
    mean, weights = loop.start, loop.weights[which]
    gamma, gradient = _exp(weights["log_gamma"]), jax.grad(partial(loop.loss, rows))(mean)
    return {k: mean[k] - gamma[k] * gradient[k] for k in mean}, _sd(weights["log_sd"])
