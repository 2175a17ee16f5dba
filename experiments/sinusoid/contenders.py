"""The models and methods that the study compares."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
from jax import Array

import metabayes_jax as mb
from metabayes_jax import baselines
from metabayes_jax.baselines.inner import InnerLoop
from metabayes_jax.fitting.episodes import Episode

from .protocols import PROTOCOLS, QUERIES, SHOTS, Protocol

_ADAM = optax.adam(1e-3)
_VARIANT_STEPS = 20_000


def _layer(name: str, h: Array, width: int) -> Array:
    def uniform(key: Array) -> Array:
        bound = h.shape[1] ** -0.5
        return jax.random.uniform(key, (h.shape[1], width), minval=-bound, maxval=bound)

    weights = numpyro.param(f"{name}_weights", uniform)
    return h @ weights + numpyro.param(f"{name}_bias", np.zeros(width))


def hidden(x: Array) -> Array:
    """The last of two layers of 40 units, for one input or several."""
    return jax.nn.relu(
        _layer("second", jax.nn.relu(_layer("first", x.reshape(len(x), -1), 40)), 40)
    )


def network(x: Array, y: Array | None = None) -> None:
    """The papers' 1-40-40-1 network. At this scale the log-likelihood is minus squared error."""
    numpyro.sample("y", dist.Normal(_layer("head", hidden(x), 1)[:, 0], 0.5**0.5), obs=y)


def noisy_network(x: Array, y: Array | None = None) -> None:
    """The same network with a learned noise scale, for methods that give their own intervals."""
    noise = numpyro.param("noise", 2.0, constraint=dist.constraints.positive)
    numpyro.sample("y", dist.Normal(_layer("head", hidden(x), 1)[:, 0], noise), obs=y)


def headless_network(x: Array, y: Array | None = None) -> None:
    """The same network with its head and noise as latents, for methods that emit them."""
    weights = numpyro.sample("weights", dist.Normal(0.0, 1.0).expand([40]))
    mean = hidden(x) @ weights + numpyro.sample("bias", dist.Normal(0.0, 1.0))
    numpyro.sample("y", dist.Normal(mean, numpyro.sample("noise", dist.LogNormal(0.7))), obs=y)


@dataclass(frozen=True, kw_only=True)
class Pooled(baselines.MAML):
    """One network for all tasks, which never adapts."""

    test_steps: int | None = 0

    def _loss(self, loop: InnerLoop, episode: Episode, step: Array, key: Array) -> Array:
        return loop.loss(episode.query, loop.start)


class Contender(NamedTuple):
    """A model and a method.

    Attributes:
        steps: Lengths of training, of which validation tasks choose one.
        test_steps: Likewise for the inner steps at test time, if there are any.
        point: Whether it has no uncertainty of its own. Its SD is then its validation error.
        time: The column for `time=`. A model that has one learns from a fixed table.
    """

    model: Any
    method: Any
    steps: tuple[int | None, ...]
    test_steps: tuple[int | None, ...] = (None,)
    point: bool = False
    time: str | None = None


def _curves(protocol: Protocol) -> Contender:
    """With the default settings."""
    return Contender(mb.Curves("y"), None, (None,), time="x")


def _longer(make: Callable[[Protocol], Contender], protocol: Protocol) -> Contender:
    """With ten times the steps, to show what more training would bring."""
    contender = make(protocol)
    return contender._replace(steps=tuple(10 * steps for steps in contender.steps if steps))


def _features(components: int, protocol: Protocol) -> Contender:
    model = mb.Regression("y", ["x"], hidden=(40, 40), noise="shared")
    return Contender(model, mb.Conjugate(shots=SHOTS, components=components), (3000,))


def _lengths(protocol: Protocol, most: int) -> tuple[int, ...]:
    """Fixed tasks can be overfitted, so shorter runs are tried too."""
    steps = min(protocol.steps, most)
    return (steps // 16, steps // 4, steps) if protocol.tasks else (steps,)


def _episodes(protocol: Protocol) -> dict[str, Any]:
    return {"shots": SHOTS, "queries": QUERIES, "tasks_per_step": protocol.tasks_per_step}


def _published(kind: Any, protocol: Protocol) -> Contender:
    """With the settings of the protocol's paper."""
    queries = SHOTS if protocol is PROTOCOLS["maml"] else QUERIES
    method = kind(rate=0.01, optimizer=_ADAM, **_episodes(protocol) | {"queries": queries})
    return Contender(network, method, _lengths(protocol, protocol.steps), (1, 10), point=True)


def _variant(kind: Any, protocol: Protocol, **options: Any) -> Contender:
    """With a learned inner rate and a decaying outer one, which do more in fewer steps."""
    method = kind(**_episodes(protocol) | {"learning_rate": 0.003} | options)
    inner = method.inner_steps or 1
    steps = _lengths(protocol, _VARIANT_STEPS * 25 // protocol.tasks_per_step // inner)
    return Contender(network, method, steps, (inner, 10), point=True)


def _reptile(protocol: Protocol) -> Contender:
    """As in its paper, it needs long inner loops, few tasks a step and no query rows."""
    method = baselines.Reptile(
        rate=0.01, shots=2 * SHOTS, queries=1, tasks_per_step=4, learning_rate=0.003
    )
    return Contender(network, method, _lengths(protocol, 20_000), (10, 50), point=True)


def _stochastic(kind: Any, steps: int, protocol: Protocol, **options: Any) -> Contender:
    options |= {"adapt": ("*_weights", "*_bias"), "learning_rate": 0.005, "tasks_per_step": 10}
    return Contender(
        noisy_network, kind(**_episodes(protocol) | options), _lengths(protocol, steps)
    )


def _emitting(kind: Any, protocol: Protocol, **options: Any) -> Contender:
    """These barely learn from 4 tasks a step, so they keep their own 25, as learned features do."""
    method = kind(shots=SHOTS, queries=QUERIES, **options)
    return Contender(headless_network, method, _lengths(protocol, 10_000))


def _pooled(protocol: Protocol) -> Contender:
    method = Pooled(rate=1.0, **_episodes(protocol))
    return Contender(network, method, _lengths(protocol, 4000), point=True)


CONTENDERS: dict[str, Callable[[Protocol], Contender]] = {
    "Curves": _curves,
    "features": partial(_features, 1),
    "mixture": partial(_features, 4),
    "pooled": _pooled,
    "MAML": partial(_published, baselines.MAML),
    "MetaSGD": partial(_published, baselines.MetaSGD),
    "FOMAML": partial(_variant, baselines.FOMAML),
    "Reptile": _reptile,
    "AlphaMAML": partial(_variant, baselines.AlphaMAML),
    "MAMLPlusPlus": partial(_variant, baselines.MAMLPlusPlus, inner_steps=3),
    "CAVIA": partial(_variant, baselines.CAVIA),
    "BiasTransformation": partial(_variant, baselines.BiasTransformation),
    "ANIL": partial(_variant, baselines.MAML, adapt="head_*", inner_steps=5),
    "Amortised": partial(_stochastic, baselines.Amortised, 4000),
    "PLATIPUS": partial(_stochastic, baselines.PLATIPUS, 7000, inner_steps=3),
    "VERSA": partial(_emitting, baselines.VERSA),
    "Recurrent": partial(_emitting, baselines.Recurrent),
    "Attentive": partial(_emitting, baselines.Attentive),
    "long MAML": partial(_longer, partial(_published, baselines.MAML)),
    # At the default rate, so many steps on exact data diverge.
    "long Attentive": partial(_longer, partial(_emitting, baselines.Attentive, learning_rate=1e-3)),
}
