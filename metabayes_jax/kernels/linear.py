"""Linear-Gaussian tasks in closed form, from sufficient statistics whose task axis is last.

Coefficients are `mean + root @ v` with standard normal `v`, so no covariance is ever inverted
and a singular prior needs no special care.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from .normal_points import normal_nodes
from .sweep import sweep

# A task that a line fits exactly (all zeros, say) is taken to be rounded: its noise is at least
# this share of the usual. Otherwise its evidence would have no bound.
_LEAST_NOISE = 0.05


class Statistics(NamedTuple):
    """The log-likelihood of `b` is `constant - [b, 1]' gram [b, 1] / 2`, at unit noise.

    Attributes:
        observed: How many numbers were observed.
        residual: The least sum of squares, and `freedom` its degrees of freedom. They only
            serve to place the nodes of a noise latent.
        scale: If given, `gram` is still to be divided by its square, which costs less later.
    """

    gram: Float[Array, "k1 k1 task"]
    observed: Float[Array, " task"]
    constant: Float[Array, " task"]
    residual: Float[Array, " task"] | None = None
    freedom: Float[Array, " task"] | None = None
    scale: Float[Array, ""] | None = None

    def flatten(self) -> Float[Array, "number task"]:
        """One array, which is cheap to move and to slice."""
        gram, *rest = (leaf for leaf in self if leaf is not None)
        return jnp.concatenate([gram.reshape(-1, gram.shape[-1]), jnp.stack(rest)])

    @classmethod
    def unflatten(cls, flat: Array, k: int) -> "Statistics":
        return cls(flat[: (k + 1) ** 2].reshape(k + 1, k + 1, -1), *flat[(k + 1) ** 2 :])

    def rescaled(self, times: Array) -> "Statistics":
        """With the noise multiplied by `times`."""
        residual = None if self.residual is None else self.residual / times**2
        constant = self.constant - self.observed * jnp.log(times)
        return self._replace(scale=times, constant=constant, residual=residual)

    def with_residuals(self, noise: int | None) -> "Statistics":
        """If there is a `noise` latent, whose nodes need them."""
        if noise is None:
            return self
        gram, k = jax.lax.stop_gradient(self.gram), len(self.gram) - 1
        limits = jnp.finfo(gram.dtype)
        ridge = 100 * limits.eps * jnp.diagonal(gram).T + limits.tiny**0.25
        swept, pivots = sweep(gram + jnp.eye(k + 1, dtype=gram.dtype)[..., None] * ridge, k)
        rank = (pivots > 100 * ridge[:k]).sum(axis=0)
        residual = jnp.where(swept[k, k] > 100 * ridge[k], swept[k, k], 0.0)
        return self._replace(residual=residual, freedom=jnp.maximum(self.observed - rank, 0))


class Nodes(NamedTuple):
    """A task's integral over its noise, as a sum over nodes. Without a noise latent, one node.

    Attributes:
        quadratic: The likelihood as a form in `[v, 1]`, for `sweep.integrate`.
        log_weights: What to add to each node's integral.
        position: The noise latent in prior SDs; it moves the latents by `shift` each.
        root: Takes `v` to the coefficients.
        variance_ratio: The prior's variance in the fitted values over the noise's, summed by task.
    """

    quadratic: Float[Array, "k1 k1 node task"]
    log_weights: Float[Array, "node task"]
    position: Float[Array, "node task"]
    shift: Float[Array, " latent"]
    root: Float[Array, "k k"]
    variance_ratio: Float[Array, " task"]


def nodes(
    statistics: Statistics,
    mean: Array,
    root: Array,
    noise: int | None,
    order: int,
    exact_gradient: bool = False,
) -> Nodes:
    """Adaptive Gauss-Hermite quadrature over each task's noise, under a Gaussian prior.

    `noise` locates the log-noise among the latents. With `exact_gradient`, derivatives include the
    movement of the nodes. That doubles the cost, and matters only for an outlying task.
    """
    if noise is None:
        form = _transform(statistics, root, mean)
        constant, variance_ratio = statistics.constant[None], jnp.trace(form[:-1, :-1])
        return Nodes(form[:, :, None], constant, 0 * constant, 0 * mean, root, variance_ratio)
    k, (shift, rest) = len(mean) - 1, _reflect(root, noise)
    others = np.delete(np.arange(k + 1), noise)
    columns = jnp.column_stack([rest[others], shift[others]])
    form = _transform(statistics, columns, mean[others]) * jnp.exp(-2 * mean[noise])
    assert statistics.residual is not None and statistics.freedom is not None
    exact = jnp.where(statistics.residual > 0, 0.0, statistics.freedom * _LEAST_NOISE**2)
    residual = statistics.residual * jnp.exp(-2 * mean[noise]) + exact
    given = (form, residual, statistics.freedom, shift[noise])
    centre, width = _noise_mode(*(given if exact_gradient else jax.lax.stop_gradient(given)))
    points, weights = normal_nodes(order)
    u = centre + width * points[:, None].astype(width.dtype)
    edge = form[:k, k + 1, None] + u * form[:k, k, None]
    corner = form[k + 1, k + 1] + exact + u * (2 * form[k, k + 1] + u * form[k, k])
    top = jnp.concatenate([jnp.repeat(form[:k, :k, None], order, axis=2), edge[:, None]], axis=1)
    quadratic = jnp.concatenate([top, jnp.concatenate([edge, corner[None]])[None]])
    rule = (np.log(weights) + points**2 / 2).astype(u.dtype)[:, None]
    relative = _floor_noise(shift[noise] * u)
    log_weights = rule + jnp.log(width) - u**2 / 2 + statistics.constant
    return Nodes(
        quadratic * jnp.exp(-2 * relative),
        log_weights - statistics.observed * (mean[noise] + relative),
        u,
        shift,
        rest[others],
        jnp.trace(form[:-1, :-1]),
    )


def in_row_space(
    design: Float[Array, "task k1 row"], mean: Array, root: Array, noise: int | None
) -> tuple[Float[Array, "r1 r1 task"], Array, Array, int | None]:
    """A `gram`, a mean, a root and the noise's place that give the same evidence, with about as
    many coefficients as rows. The gram of all coefficients would be `design @ design.T`.
    """
    others = np.arange(len(mean)) if noise is None else np.delete(np.arange(len(mean)), noise)
    shift, rest = (None, root) if noise is None else _reflect(root, noise)
    slopes = design[:, :-1].mT
    loadings = slopes @ rest[others]
    # A change of the loadings outside their span has no effect to the first order.
    parts = [loadings @ jax.vmap(_orthonormal)(jax.lax.stop_gradient(loadings)).mT]
    n = design.shape[2]
    centre, unit = jnp.zeros(n), jnp.eye(n)
    if shift is not None:  # the noise latent also moves the coefficients, and so acts as one
        parts.append((slopes @ shift[others])[..., None])
        centre = jnp.zeros(n + 2).at[-1].set(mean[noise])
        unit = jnp.eye(n + 2).at[-1].set(shift[noise] * (np.arange(n + 2) == n))
    reduced = jnp.concatenate([*parts, (slopes @ mean[others] + design[:, -1])[..., None]], axis=2)
    gram = jnp.moveaxis(reduced.mT @ reduced, 0, -1)
    return gram, centre, unit, None if noise is None else n + 1


def _orthonormal(rows: Float[Array, "row k"]) -> Float[Array, "row k"]:
    """By modified Gram-Schmidt. A row that depends on those before it gives zeros."""
    least = jnp.finfo(rows.dtype).eps * (rows**2).sum(axis=1)

    def step(rest: Array, j: Array) -> tuple[Array, Array]:
        square = rest[j] @ rest[j]
        unit = jnp.where(square > least[j], rest[j] * jax.lax.rsqrt(square), 0.0)
        return rest - (rest * unit).sum(axis=1, keepdims=True) * unit, unit

    return jax.lax.scan(step, rows, jnp.arange(len(rows)))[1]


def _floor_noise(log_noise: Array) -> Array:
    """With much less noise than this, rounding in the sweep would look like a perfect fit."""
    return jnp.maximum(log_noise, float(np.log(jnp.finfo(log_noise.dtype).eps)) / 3)


def _transform(statistics: Statistics, columns: Array, mean: Array) -> Array:
    """The same quadratic form in `[v, 1]`, where the coefficients are `mean + columns @ v`."""
    basis = jnp.column_stack([columns, mean])
    basis = jnp.vstack([basis, jnp.zeros_like(basis[0]).at[-1].set(1)])
    gram = statistics.gram
    if statistics.scale is not None:
        basis /= statistics.scale
    n, tasks = basis.shape[1], gram.shape[-1]
    if len(gram) <= 5:  # one product with the whole batch, whose derivative is one product too
        return (jnp.kron(basis, basis).T @ gram.reshape(-1, tasks)).reshape(n, n, tasks)
    half = (basis.T @ gram.reshape(len(gram), -1)).reshape(n, len(gram), tasks)
    return (basis.T @ half.swapaxes(0, 1).reshape(len(gram), -1)).reshape(n, n, tasks)


def _reflect(root: Array, noise: int) -> tuple[Array, Array]:
    """A Householder reflection of a root, after which only its first column moves the noise."""
    row = root[noise].at[0].add(jnp.finfo(root.dtype).eps)
    sign = jnp.where(row[0] < 0, -1.0, 1.0)
    normal = row.at[0].add(sign * jnp.linalg.norm(row))
    root = root.at[noise].set(row)
    reflected = root - jnp.outer(root @ normal, normal) * (2 / (normal @ normal))
    return -sign * reflected[:, 0], reflected[:, 1:]


def _noise_mode(form: Array, residual: Array, freedom: Array, sd: Array) -> tuple[Array, Array]:
    """The centre and width of the noise latent's posterior, in prior SDs."""
    # From the residual alone, the mode solves w + log w = x (the Wright omega function).
    sd = jnp.maximum(sd, 1e-4)
    x = jnp.log(2 * sd**2 * residual + 1e-20) + 2 * freedom * sd**2
    w = jax.nn.softplus(x)
    w = w * (1 - jnp.log1p(w) / (2 + w))
    w = w * (1 + x - jnp.log(w)) / (1 + w)
    mode = w / (2 * sd) - freedom * sd
    # The coefficients also inform the noise, where the prior correlates them with it.
    k = len(form) - 2
    prior = jnp.diag(jnp.arange(k + 2) < k)[..., None]
    swept, _ = sweep(form * jnp.exp(-2 * _floor_noise(sd * mode)) + prior, k)
    precision = 1 + w + jnp.maximum(swept[k, k], 0)
    return ((1 + w) * mode - swept[k, k + 1]) / precision, jax.lax.rsqrt(precision)


def linear_posterior(
    x: Float[Array, "task row k"],
    y: Float[Array, "task row"],
    mean: Float[Array, " k"],
    root: Float[Array, "k k"],
    noise: Float[Array, ""] | float,
    mask: Bool[Array, "task row"] | None = None,
) -> tuple[Float[Array, "task k"], Float[Array, "task k k"], Float[Array, " task"]]:
    """Return each task's posterior mean, covariance and log-evidence in `y = x @ b + noise * e`.

    The prior on `b` has covariance `root @ root.T`, which may be singular. Rows where `mask`
    is false are ignored, whatever they hold.

    Examples:
        >>> x, y = jnp.ones((1, 3, 1)), jnp.array([[1.0, 2.0, 5.0]])
        >>> mean, covariance, _ = mb.kernels.linear_posterior(x, y, jnp.zeros(1), jnp.eye(1), 1.0)
        >>> print(mean.round(3), covariance.round(3))
        [[2.]] [[[0.25]]]
    """
    mask = jnp.ones(y.shape, bool) if mask is None else mask
    x, y = jnp.where(mask[..., None], x, 0.0), jnp.where(mask, y, 0.0)
    # Least squares with the prior as further rows. The Gram matrix would lose half of the digits.
    k = root.shape[1]
    design = jnp.concatenate([x @ root / noise, jnp.broadcast_to(jnp.eye(k), (len(x), k, k))], 1)
    target = jnp.pad((y - x @ mean) / noise, ((0, 0), (0, k)))
    q, r = jnp.linalg.qr(design)
    projection = jnp.einsum("tri,tr->ti", q, target)
    misfit = ((target - jnp.einsum("tri,ti->tr", q, projection)) ** 2).sum(axis=1)
    spread = jax.lax.linalg.triangular_solve(r, jnp.broadcast_to(root, (len(x), *root.shape)))
    log_volume = jnp.log(jnp.abs(jnp.diagonal(r, axis1=1, axis2=2))).sum(axis=1)
    constant = -mask.sum(axis=1) * jnp.log(noise * (2 * jnp.pi) ** 0.5)
    means = mean + jnp.einsum("tij,tj->ti", spread, projection)
    return means, spread @ spread.mT, constant - misfit / 2 - log_volume


def gaussian_prior(
    means: Float[Array, "task k"],
    covariances: Float[Array, "task k k"] | Float[Array, "task k"],
    weights: Float[Array, " task"] | None = None,
) -> tuple[Float[Array, " k"], Array]:
    """Return the mean and covariance of the Gaussian closest to the mean of the posteriors.

    Its covariance is the mean of theirs plus the covariance of their means. Given variances
    alone, it returns variances.

    Examples:
        >>> print(*mb.kernels.gaussian_prior(jnp.array([[1.0], [3.0]]), jnp.ones((2, 1))))
        [2.] [2.]
    """
    mean = jnp.average(means, axis=0, weights=weights)
    gaps = means - mean
    between = gaps**2 if covariances.ndim == 2 else gaps[:, :, None] * gaps[:, None]
    return mean, jnp.average(covariances + between, axis=0, weights=weights)
