"""Importance sampling from a mixture of Gaussians: its weights, their diagnosis, and its repair."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logsumexp
from scipy.special import softmax

from ....fitting.gaussians import Gaussians
from ....kernels.axes import AnyArray, impossible_if_undefined

POINTS = 1024  # of a belief
POOR = 20  # an effective sample size
_ROUNDS = 8
_POWERS = 0.8 ** np.arange(24)  # by which weights may be tempered

# The log-density at points of a mixture, given the Gaussian of each. It may differ by Gaussian.
Target = Callable[[Array, Array], Array]


class ImportanceSample(NamedTuple):
    """The log-weights of the proposal's `points`. Their sum estimates the target's integral."""

    proposal: Gaussians
    log_weights: Array

    @classmethod
    def of(cls, target: Target, proposal: Gaussians, n: int) -> Self:
        """The proposal's roots are triangular."""
        which, standard, log_weights = proposal.points(n)
        volume = jnp.log(jnp.diagonal(proposal.root, axis1=1, axis2=2)).sum(axis=1)
        density = (proposal.log_weights - volume)[which] - (standard**2).sum(axis=1) / 2
        log_weights += target(which, proposal.at(which, standard)) - density
        return cls(proposal, impossible_if_undefined(log_weights))

    @property
    def size(self) -> Array:
        return jnp.nan_to_num(effective_size(self.log_weights))

    def repaired(self, target: Target) -> Self:
        """The best of a few rounds of moment matching (Paananen and others, 2021)."""

        def step(carry: tuple[Self, Self], _: None) -> tuple[tuple[Self, Self], None]:
            last, best = carry
            new = self.of(target, last._matched(), len(self.log_weights))
            return (new, jax.tree.map(partial(jnp.where, new.size > best.size), new, best)), None

        return jax.lax.scan(step, (self, self), length=_ROUNDS)[0][1]

    def _matched(self) -> Gaussians:
        """All Gaussians move alike in their own standard coordinates, as each has few points."""
        (log_weights, mean, root), size = self.proposal, self.proposal.mean.shape[1]
        which, standard, base = self.proposal.points(len(self.log_weights))
        tempered = base + _POWERS.copy()[:, None] * (self.log_weights - base)
        enough = jax.vmap(effective_size)(tempered) > 20 + 4 * size
        weights = jax.nn.softmax(tempered[jnp.argmax(enough.at[-1].set(True))])
        gaps = standard - (shift := weights @ standard)
        covariance = 1.1 * gaps.T * weights @ gaps + 0.05 * jnp.eye(size)
        mass = jax.ops.segment_sum(weights, which, len(mean))
        log_weights = jnp.log((mass + jnp.exp(log_weights)) / 2)
        return Gaussians(log_weights, mean + root @ shift, root @ jnp.linalg.cholesky(covariance))


def effective_size(log_weights: AnyArray) -> Array:
    return jnp.exp(2 * logsumexp(log_weights, axis=-1) - logsumexp(2 * log_weights, axis=-1))


def pareto_k(log_weights: np.ndarray) -> np.ndarray:
    """The shape of a generalised Pareto distribution fitted to each row's largest weights.

    The estimate is Zhang and Stephens's (2009), shrunk towards 0.5 as in Vehtari and others (2024).
    """
    n = int(min(log_weights.shape[1] / 5, 3 * log_weights.shape[1] ** 0.5))
    top = np.exp(np.sort(log_weights, axis=1)[:, -n - 1 :] - log_weights.max(axis=1, keepdims=True))
    excess, m = np.maximum(top[:, 1:] - top[:, :1], 1e-100), 30 + int(n**0.5)
    quartile = excess[:, [int(n / 4 + 0.5) - 1]]
    rates = 1 / excess[:, -1:] + (1 - np.sqrt(m / (np.arange(m) + 0.5))) / (3 * quartile)
    shapes = np.log1p(-rates[..., None] * excess[:, None]).mean(axis=2)
    rate = (softmax(n * (np.log(-rates / shapes) - shapes - 1), axis=1) * rates).sum(axis=1)
    return (np.log1p(-rate[:, None] * excess).sum(axis=1) + 5) / (n + 10)
