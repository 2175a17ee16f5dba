"""A linear model whose residual scale `s` is log-normal, integrated by adaptive quadrature.

Whitened rows are `y = C g(s) + b u + Z v + s e`, with `b` and `e` standard normal and `v` normal of
SD `s^power`. In the eigenvectors of `Z'Z`, each node costs one pass over the eigenvalues.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient
from jaxtyping import Float

from .normal_points import normal_nodes

NODES = 7
_STEPS = 12


def covers_posterior(log_terms: Float[Array, "*task node"]) -> Array:
    """Whether the nodes of `quadrature` were placed within one SD of the posterior's mean."""
    standard = np.resize(normal_nodes(NODES)[0], log_terms.shape[-1])
    return jnp.abs(jax.nn.softmax(log_terms) @ standard) < 1


class Shift(NamedTuple):
    """`C'y` and `C'C`; and `Z'y` and `Z'C` along each eigenvector."""

    product: Float[Array, " shift"]
    squares: Float[Array, "shift shift"]
    response: Float[Array, " rank"]
    along: Float[Array, "shift rank"]


class Level(NamedTuple):
    """The column `u`, whose coefficient does not grow with the scale.

    Attributes:
        products, projected: `u'` and `Z'` times the columns `[u, C, errors, y]`.
        change: The part of `Z'Z` off the diagonal, which is zero but may have a derivative.
    """

    products: Float[Array, " column"]
    projected: Float[Array, "rank column"]
    change: Float[Array, "rank rank"] | None = None

    def unexplained(self, shrinkage: Array, shifts: Array) -> tuple[Array, Array]:
        """With `Z v` integrated out, `u'u` and `u'[errors, y - C g(s)]`."""
        solved = shrinkage * self.projected[:, 0]
        if self.change is not None:
            solved -= shrinkage * (solved @ self.change)
        left = self.products - solved @ self.projected
        own, shifted, others = jnp.split(left, [1, 1 + shifts.shape[-1]], axis=-1)
        return jnp.abs(own[..., 0]), others.at[..., -1].add(-(shifted * shifts).sum(axis=-1))


class Spectrum(NamedTuple):
    """A task's number of rows, `y'y`, the eigenvalues of `Z'Z`, and `Z'y` squared along each."""

    rows: Array
    squares: Array
    eigenvalues: Float[Array, " rank"]
    projections: Float[Array, " rank"]
    shift: Shift | None = None
    level: Level | None = None

    def at(self, shifts: Array) -> tuple[Array, Array]:
        """The squares and projections of `y - C g(s)`."""
        if (shift := self.shift) is None:
            return self.squares, self.projections
        moved = (shifts[..., None] * shift.along).sum(axis=-2)
        products = (shifts[..., None] * shift.squares).sum(axis=-2) - 2 * shift.product
        squares = self.squares + (shifts * products).sum(axis=-1)
        return squares, self.projections + moved * (moved - 2 * shift.response)


class ScalePrior(NamedTuple):
    """`sd` is that of `log s`, or None for `s = 1`. `width` multiplies the SDs of `b` and `v`."""

    sd: Array | None
    power: Array | float = 0.0
    width: Array | float = 1.0

    def coefficient_variance(self, log_scale: Array) -> Array:
        return self.width**2 * jnp.exp(2 * self.power * log_scale)

    def shifts(self, log_scale: Array, n: int) -> Float[Array, "*node shift"]:
        """The first `n` entries of `g(s)`: `log s`, and `s^power - 1`."""
        return jnp.stack([log_scale, jnp.expm1(self.power * log_scale)][:n], axis=-1)

    def shrinkage(self, log_scale: Array, eigenvalues: Array) -> Array:
        """The eigenvalues of the posterior covariance of `v` given `b`, over `s^2`."""
        ratio = (self.coefficient_variance(log_scale) * jnp.exp(-2 * log_scale))[..., None]
        return ratio / (1 + ratio * eigenvalues)

    def level_shrinkage(self, log_scale: Array, squares: Array) -> Array:
        """The posterior variance of `b` over `s^2`, given the unexplained `u'u`."""
        return 1 / (jnp.exp(2 * log_scale) / self.width**2 + squares)

    def level(self, log_scale: Array, task: Spectrum) -> tuple[Array, Array]:
        """The posterior mean and SD of `b`. They are zero if there is no `u`."""
        if task.level is None or task.shift is None:
            return 0 * log_scale, 0 * log_scale
        shifts = self.shifts(log_scale, len(task.shift.product))
        own, others = task.level.unexplained(self.shrinkage(log_scale, task.eigenvalues), shifts)
        shrinkage = self.level_shrinkage(log_scale, own)
        return shrinkage * others[..., -1], jnp.sqrt(shrinkage) * jnp.exp(log_scale)

    def log_likelihood(self, log_scale: Array, task: Spectrum) -> Array:
        ratio = (self.coefficient_variance(log_scale) * jnp.exp(-2 * log_scale))[..., None]
        shifts = self.shifts(log_scale, len(task.shift.product) if task.shift else 1)
        squares, projections = task.at(shifts)
        shrinkage = self.shrinkage(log_scale, task.eigenvalues)
        explained = (shrinkage * projections).sum(axis=-1)
        determinant = jnp.log1p(ratio * task.eigenvalues).sum(axis=-1)
        if task.level is not None:
            own, others = task.level.unexplained(shrinkage, shifts)
            explained += self.level_shrinkage(log_scale, own) * (others**2).sum(axis=-1)
            determinant += jnp.log1p(self.width**2 * jnp.exp(-2 * log_scale) * own)
        misfit = jnp.exp(-2 * log_scale) * jnp.abs(squares - explained)
        return -(task.rows * (2 * log_scale + np.log(2 * np.pi)) + determinant + misfit) / 2

    def quadrature(self, task: Spectrum) -> tuple[Float[Array, " node"], Float[Array, " node"]]:
        """Values of `log s` about its mode, and log-terms whose sum is the task's evidence."""
        if self.sd is None:
            return jnp.zeros(1), self.log_likelihood(jnp.zeros(1), task)
        mode, unit = stop_gradient(self)._mode(stop_gradient(task))
        standard, weights = normal_nodes(NODES)
        nodes = mode + unit * standard
        prior = (standard**2 - (nodes / self.sd) ** 2) / 2 + jnp.log(weights * unit / self.sd)
        return nodes, prior + self.log_likelihood(nodes, task)

    def _mode(self, task: Spectrum) -> tuple[Array, Array]:
        """The mode of `log s` and its SD, by Newton's method with bounded steps."""
        assert self.sd is not None
        precision, score = self.sd**-2, jax.grad(partial(self.log_likelihood, task=task))

        def step(_: int, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            at = carry[0]
            slope, curvature = jax.jvp(score, (at,), (jnp.ones_like(at),))
            curvature = precision + jnp.maximum(-curvature, 0.0)
            move = (slope - precision * at) / curvature
            # Far below the mode the misfit is exponential, and Newton's step is never over 1/2.
            move = jnp.where(move > 0, -jnp.log1p(-2 * jnp.minimum(move, 0.49)) / 2, move)
            return at + jnp.maximum(move, -1.0), jax.lax.rsqrt(curvature)

        return jax.lax.fori_loop(0, _STEPS, step, (jnp.zeros(()), jnp.ones(())))
