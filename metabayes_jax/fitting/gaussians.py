"""Weighted Gaussians, and what else the priors of every family are made of."""

from functools import lru_cache
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from ..kernels.axes import AnyArray, namespace
from ..kernels.normal_points import sobol_normal, whitened

FULL_RANK = 32  # latents; above this, priors and guides are diagonal


class Gaussians(NamedTuple):
    """Weighted Gaussians. `root` is any square root of the covariance, or a vector of SDs."""

    log_weights: Float[AnyArray, "*gaussian"]
    mean: Float[AnyArray, "*gaussian latent"]
    root: Float[AnyArray, "*gaussian latent rank"] | Float[AnyArray, "*gaussian latent"]

    @classmethod
    def single(cls, mean: AnyArray, root: AnyArray) -> Self:
        """A mixture of one Gaussian."""
        return cls(namespace([mean]).zeros(1), mean[None], root[None])

    @property
    def diagonal(self) -> bool:
        return self.root.ndim == self.mean.ndim

    def at(self, which: Array, standard: Array) -> Array:
        """Standard normal points, each moved to the Gaussian `which` names."""
        return self.mean[which] + jax.vmap(scale)(self.root[which], standard)

    def points(self, n: int) -> tuple[Array, Array, Array]:
        """`n` quasi-random points: the Gaussian, standard position and log-weight of each."""
        # Copies, as JAX 0.10 fails on one NumPy constant traced in two precisions.
        standard, log_weights = map(np.copy, _standard_points(n, self.mean.shape[1]))
        # Gaussians of low weight are oversampled, since the tails matter for densities.
        log_share = jax.nn.log_softmax(0.7 * self.log_weights)
        pairs = (np.arange(n) // 2 + 0.5) / (n // 2)
        which = jnp.searchsorted(jnp.cumsum(jnp.exp(log_share)), pairs, method="compare_all")
        log_weights = log_weights + (self.log_weights - log_share)[which]
        return which, jnp.asarray(standard, self.mean.dtype), jax.nn.log_softmax(log_weights)

    def standard_in_last(self, n: int) -> Self:
        """With the last `n` latents standard normal. The others' roots must not involve them."""
        size = self.mean.shape[-1]
        last = np.arange(size) >= size - n
        chosen, standard = (last, 1.0) if self.diagonal else (last[:, None], np.eye(size))
        root = (xp := namespace(self)).where(chosen, standard, self.root)
        return self._replace(mean=xp.where(last, 0.0, self.mean), root=root) if n else self

    def with_means(self, means: dict[int, float]) -> Self:
        """Moved along those axes, so that each mixture has these means on them."""
        if not means:
            return self
        xp, axes = namespace(self), range(self.mean.shape[-1])
        mean = (xp.exp(self.log_weights)[..., None] * self.mean).sum(axis=-2, keepdims=True)
        gaps = np.array([means.get(i, 0.0) for i in axes]) - mean
        return self._replace(mean=self.mean + np.isin(axes, [*means]) * gaps)

    def moments(self) -> tuple[AnyArray, AnyArray]:
        """The mixture's mean, and a root of its covariance: lower triangular and never singular."""
        xp = namespace(self)
        weights = xp.exp(self.log_weights - self.log_weights.max())
        weights /= weights.sum()
        centre = weights @ self.mean
        gaps = self.mean - centre
        if self.diagonal:
            return centre, xp.sqrt(weights @ (self.root**2 + gaps**2))
        parts = xp.concatenate([self.root.mT, gaps[:, None]], axis=1)
        parts = (xp.sqrt(weights)[:, None, None] * parts).reshape(-1, len(centre))
        eps = xp.finfo(parts.dtype).eps
        floor = xp.diag(max(eps**0.5, 1e-6) * xp.linalg.norm(parts, axis=0) + eps**2)
        root = xp.linalg.qr(xp.concatenate([parts, floor]), "r").T
        return centre, root * xp.sign(xp.diag(root))


class Effects(NamedTuple):
    """How far one unit of each column of a task's attributes moves the mean of each latent.

    Attributes:
        draws: One for each draw of the prior's body, or one for all.
        unseen: For each label, the covariance between its levels, which an unseen level adds.
    """

    draws: Float[AnyArray, "draw column latent"]
    mean: Float[AnyArray, "column latent"]
    sd: Float[AnyArray, "column latent"]
    unseen: Float[AnyArray, "label latent latent"]


class PosteriorSample(NamedTuple):
    """Equally likely draws of a prior's own parameters, far more than its body has.

    They come in runs of equal length, each near one of the body's draws.

    Attributes:
        components: Led by (draw, component).
        along_slopes: The regression of `phi` on its slopes: those entries in which a task's
            posterior mean is about linear. The other rows are zero.
        mean_slopes: The regression of the prior's mean on `phi`.
        projection: Regresses values under the body's draws on the slopes, if the draws are enough.
    """

    components: Gaussians
    params: Float[AnyArray, "draw param"]
    along_slopes: Float[AnyArray, "param param"]
    mean_slopes: Float[AnyArray, "param latent"]
    projection: Float[AnyArray, "param body"] | None = None
    effects: Float[AnyArray, "draw column latent"] | None = None


def scale(root: AnyArray, standard: Array) -> Array:
    """`root @ standard`, where a vector stands for a diagonal matrix."""
    return standard * root if root.ndim == 1 else jnp.matmul(root, standard)


@lru_cache(maxsize=32)
def _standard_points(n: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Weighted antithetic points, with the exact mean and covariance of N(0, I)."""
    if size > FULL_RANK:
        half = np.random.default_rng(0).normal(size=(n // 2, size))
        return np.stack([half, -half], axis=1).reshape(n, size), np.zeros(n)
    stretch = 1 + 0.8 / np.sqrt(size)  # importance sampling from a wider Gaussian, for the tails
    half = stretch * sobol_normal(n // 2, size)
    points = np.stack([half, -half], axis=1).reshape(n, size)
    log_weights = -(points**2).sum(axis=1) * (1 - stretch**-2) / 2
    return whitened(points, np.exp(log_weights)), log_weights
