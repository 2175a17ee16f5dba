"""A linear model whose residual scale `s` is log-normal, integrated by adaptive quadrature.

Whitened rows are `y = c log(s) + Z v + s e`, with `e` standard normal and `v` normal of SD
`width * s^power`. In the eigenvectors of `Z'Z`, each node costs one pass over the eigenvalues.
"""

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
    """`c'y` and `c'c`; and `Z'y` and `Z'c` along each eigenvector."""

    product: Array
    squares: Array
    response: Float[Array, " rank"]
    along: Float[Array, " rank"]


class Spectrum(NamedTuple):
    """A task's number of rows, `y'y`, the eigenvalues of `Z'Z`, and `Z'y` squared along each."""

    rows: Array
    squares: Array
    eigenvalues: Float[Array, " rank"]
    projections: Float[Array, " rank"]
    shift: Shift | None = None

    def at(self, log_scale: Array) -> tuple[Array, Array]:
        """The squares and projections of `y - c log(s)`."""
        if (shift := self.shift) is None:
            return self.squares, self.projections
        moved = log_scale[..., None] * shift.along
        squares = self.squares + log_scale * (log_scale * shift.squares - 2 * shift.product)
        return squares, self.projections + moved * (moved - 2 * shift.response)


class ScalePrior(NamedTuple):
    """`sd` is that of `log s`. None stands for `s = 1`."""

    sd: Array | None
    power: Array | float = 0.0
    width: Array | float = 1.0

    def coefficient_variance(self, log_scale: Array) -> Array:
        return self.width**2 * jnp.exp(2 * self.power * log_scale)

    def shrinkage(self, log_scale: Array, eigenvalues: Array) -> Array:
        """The eigenvalues of the posterior covariance of `v`, over `s^2`."""
        ratio = (self.coefficient_variance(log_scale) * jnp.exp(-2 * log_scale))[..., None]
        return ratio / (1 + ratio * eigenvalues)

    def log_likelihood(self, log_scale: Array, task: Spectrum) -> Array:
        ratio = (self.coefficient_variance(log_scale) * jnp.exp(-2 * log_scale))[..., None]
        squares, projections = task.at(log_scale)
        explained = (self.shrinkage(log_scale, task.eigenvalues) * projections).sum(axis=-1)
        misfit = jnp.exp(-2 * log_scale) * jnp.abs(squares - explained)
        determinant = jnp.log1p(ratio * task.eigenvalues).sum(axis=-1)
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
        precision = self.sd**-2

        def step(_: int, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            at = carry[0]
            slope, curvature = jax.jvp(jax.grad(self.log_likelihood), (at, task), tangents)
            curvature = precision + jnp.maximum(-curvature, 0.0)
            move = (slope - precision * at) / curvature
            # Far below the mode the misfit is exponential, and Newton's step is never over 1/2.
            move = jnp.where(move > 0, -jnp.log1p(-2 * jnp.minimum(move, 0.49)) / 2, move)
            return at + jnp.maximum(move, -1.0), jax.lax.rsqrt(curvature)

        tangents = (jnp.ones(()), jax.tree.map(jnp.zeros_like, task))
        return jax.lax.fori_loop(0, _STEPS, step, (jnp.zeros(()), jnp.ones(())))
