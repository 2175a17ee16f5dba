"""The variants that do not differentiate through the inner gradients."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from ..fitting.episodes import Episode
from .inner import InnerLoop
from .maml import MAML


@dataclass(frozen=True, kw_only=True)
class FOMAML(MAML):
    """First-order MAML: the start follows the query gradient at the adapted point.

    Raises:
        ModelError: An option is invalid.

    Examples:
        >>> mb.fit(model, history, task="Subject", method=mb.baselines.FOMAML(steps=50))
        Prior(FOMAML, 17 tasks, 170 rows)
    """

    def _loss(self, loop: InnerLoop, episode: Episode, step: Array, key: Array) -> Array:
        moved, _ = loop.run(episode.support, self._steps, second_order=False)
        return loop.loss(episode.query, moved, self._steps)


@dataclass(frozen=True, kw_only=True)
class Reptile(MAML):
    """Reptile (Nichol, Achiam and Schulman 2018): the start moves towards the adapted points.

    The optimiser's gradient is the mean over tasks of `start - adapted`. Reptile has no rule for
    what the inner loop leaves alone, such as a noise scale, so that follows the query loss to
    first order. The query loss is also the objective that is reported. For a network,
    `rate=None` keeps its first, stable value.

    Raises:
        ModelError: An option is invalid.

    Examples:
        >>> mb.fit(model, history, task="Subject", method=mb.baselines.Reptile(steps=50))
        Prior(Reptile, 17 tasks, 170 rows)
    """

    _usual_steps = 10

    def _loss(self, loop: InnerLoop, episode: Episode, step: Array, key: Array) -> Array:
        start, weights, k = loop.start, loop.weights, self._steps
        held = weights | {"start": weights["start"] | stop_gradient(start)}
        if self.rate is None and not loop.units:
            # A network's rate would shrink to nothing, and Reptile would become plain pooling.
            held["log_rate"] = stop_gradient(held["log_rate"])
        loop = self._inner_loop(loop.program, loop.units, held)
        moved, _ = loop.run(episode.support, k, second_order=False)
        gaps = jax.tree.map(lambda a, b: jnp.sum((a - b) ** 2) / 2, start, stop_gradient(moved))
        pull = sum(gaps.values())
        query = loop.loss(episode.query, moved, k)
        return query + (pull - stop_gradient(pull))
