"""Importance sampling of a task's latents, guided by Gaussian approximations to its likelihood.

Each approximation is a *factor*, as in expectation propagation, and holds near one mode. Its
product with any Gaussian prior is a Gaussian in closed form. So the same factors serve every draw
of a calibrated prior, and give an evidence that is smooth in the prior and the params.
"""

from functools import lru_cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular
from jaxtyping import Float
from scipy.special import chdtri, gammaln, ndtri

from ...data.tasks import Rows
from ...kernels.axes import AnyArray, ArrayT, impossible_if_undefined, namespace, take
from ...kernels.multistart import Density
from ...kernels.normal_points import whitened
from ...model.likelihood import task_log_likelihood
from ...model.program import Program
from ...model.series import map_points
from ...model.written import log_kept_ratio
from ..gaussians import scale

FEW_PARAMS = 64  # the most params whose second derivatives are computed; more are a network's
_PRIOR_SHARE = 0.2  # of the points, for whatever lies between the modes (defensive sampling)
_DF = 8  # of the Student-t proposals


def whitened_density(
    program: Program,
    rows: Rows,
    mean: AnyArray,
    root: AnyArray,
    phi: AnyArray,
    *,
    written: bool = False,
) -> Density:
    """One task's joint log-density of `u`, where `z = mean + root @ u`, times `(2 pi)^(k/2)`."""

    def log_density(u: Array) -> Array:
        z = scale(root, u) + mean
        likelihood = task_log_likelihood(program, program.values(z, phi), rows)
        if not written:
            return likelihood - u @ u / 2 + log_kept_ratio(program, z, phi)
        diagonal = root if root.ndim == 1 else jnp.diag(root)
        return likelihood + program.log_prior(z, phi) + jnp.log(diagonal * np.sqrt(2 * np.pi)).sum()

    return log_density


class Factors(NamedTuple):
    """Quadratic expansions of a log-likelihood in `w`, where `w = whiten @ (z - mean)`.

    Attributes:
        phi: The params at which they were taken.
        curvature: Minus the Hessian, made positive semidefinite.
        in_params: The derivative of the gradient in the params. With many, it has no columns.
        shares: Of the points that each factor proposes.
    """

    mean: Float[AnyArray, " latent"]
    whiten: Float[AnyArray, "latent latent"]
    phi: Float[AnyArray, " param"]
    position: Float[AnyArray, "factor latent"]
    gradient: Float[AnyArray, "factor latent"]
    curvature: Float[AnyArray, "factor latent latent"]
    in_params: Float[AnyArray, "factor latent param"]
    shares: Float[AnyArray, " factor"]

    def with_flat(self, shares: Array) -> "Factors":
        """With a last factor that is constant, so that its proposal is the prior."""
        padded = (jnp.concatenate([x, jnp.zeros_like(x[:1])]) for x in self[3:-1])
        return Factors._make([*self[:3], *padded, shares])


class Factored(NamedTuple):
    """A task's rows, and the factors that approximate their likelihood."""

    rows: Rows
    factors: Factors


class Proposal(NamedTuple):
    """Each factor's product with a prior, in the prior's whitened coordinates.

    Attributes:
        whiten: The inverse of `root`.
    """

    mean: Float[Array, "factor latent"]
    root: Float[Array, "factor latent latent"]
    whiten: Float[Array, "factor latent latent"]

    @classmethod
    def of(cls, factors: Factors, mean: AnyArray, root: AnyArray, phi: AnyArray) -> "Proposal":
        """Under the prior `z = mean + root @ u`, whose root may be singular."""
        offset, design = factors.whiten @ (mean - factors.mean), factors.whiten @ root
        change = (phi - factors.phi)[: factors.in_params.shape[-1]]
        gradient = factors.gradient + factors.in_params @ change
        gradient += jnp.einsum("kij,kj->ki", factors.curvature, factors.position - offset)
        identity = jnp.eye(len(mean), dtype=design.dtype) + 0 * factors.curvature
        whiten = jnp.linalg.cholesky(identity + design.T @ factors.curvature @ design).mT
        found = solve_triangular(whiten, identity)
        return cls(jnp.einsum("kij,klj,kl->ki", found, found, gradient @ design), found, whiten)

    @property
    def log_volume(self) -> Array:
        return jnp.log(jnp.diagonal(self.root, axis1=-2, axis2=-1)).sum(axis=-1)

    def sample(
        self, shares: AnyArray, uniform: Array, standard: Array
    ) -> tuple[Array, Array, Array]:
        """Points of the mixture from `student_points`: each one's factor, its position, and the
        mixture's log-density there times `(2 pi)^(k/2)`.
        """
        which = (uniform[:, None] > jnp.cumsum(shares)[:-1]).sum(axis=1)
        u = self.mean[which] + (self.root[which] * standard[:, None]).sum(axis=2)
        white = jnp.einsum("kij,knj->kni", self.whiten, u - self.mean[:, None])
        terms = _log_student(white) + (jnp.log(shares) - self.log_volume)[:, None]
        return which, u, jax.nn.logsumexp(terms, axis=0)


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def log_evidence(program: Program, n: int, task: Factored, *gaussian: Array) -> Array:
    """Under the prior of this mean, root and `phi`, from `n` points; smooth in those three."""
    points = student_points(n, program.size)
    return _log_mean(_log_ratios(program, task, points, *gaussian), program.size)


@log_evidence.defjvp
def _evidence_derivative(
    program: Program,
    n: int,
    primals: tuple[Factored, Array, Array, Array],
    tangents: tuple[Array, ...],
) -> tuple[Array, Array]:
    """Points of no weight are left out, since the model's derivatives may be undefined there."""
    (task, *gaussian), points = primals, student_points(n, program.size)
    ratios = _log_ratios(program, task, points, *gaussian)
    weights = jax.nn.softmax(ratios)
    points = take(points, jnp.where(weights > 1e-12, jnp.arange(n), weights.argmax()))
    change = jax.jvp(partial(_log_ratios, program, task, points), gaussian, list(tangents[1:]))[1]
    return _log_mean(ratios, program.size), weights @ change


def _log_ratios(
    program: Program, task: Factored, points: tuple[Array, Array], *gaussian: Array
) -> Array:
    _, u, log_proposal = Proposal.of(task.factors, *gaussian).sample(task.factors.shares, *points)
    density = whitened_density(program, task.rows, *gaussian)
    return impossible_if_undefined(map_points(program, task.rows, density, u) - log_proposal)


def _log_mean(log_ratios: Array, size: int) -> Array:
    """Of the `student_points`' importance ratios, scaled to be exact for a Gaussian posterior.

    All tasks share the points, so their errors would otherwise add up.
    """
    points = _student_points(len(log_ratios), size)[1]
    return jax.nn.logsumexp(log_ratios) - float(np.logaddexp.reduce(_log_normal_ratios(points)))


def shares_of(log_mass: Array) -> Array:
    """Of the points, for modes of these masses and last for the prior."""
    shares = jnp.append((1 - _PRIOR_SHARE) * tempered(log_mass), _PRIOR_SHARE)
    return shares / shares.sum()


def tempered(log_mass: Array) -> Array:
    """Light modes are oversampled, since Laplace's approximation may understate their mass."""
    return jnp.nan_to_num(jax.nn.softmax(0.5 * log_mass))


def principal_axes(curvature: AnyArray, gradient: AnyArray) -> tuple[AnyArray, AnyArray, AnyArray]:
    """The curvature's eigenvalues, within limits; its eigenvectors; and the gradient along those.

    A gradient needs some curvature, or a wide prior would follow it without limit. Rounding near a
    model's singularity makes modes so sharp that the prior's part would be lost.
    """
    xp = namespace([curvature])
    values, vectors = xp.linalg.eigh((curvature + curvature.mT) / 2)
    slope = xp.einsum("...i,...ij->...j", gradient, vectors)
    least, most = xp.clip(slope**2 / 9, 1e-12, 0.1), 0.01 / xp.finfo(values.dtype).eps
    return xp.clip(values, least, most), vectors, slope


def semidefinite(curvature: AnyArray, gradient: AnyArray) -> AnyArray:
    values, vectors, _ = principal_axes(curvature, gradient)
    return vectors * values[..., None, :] @ vectors.mT


def student_points(n: int, size: int) -> tuple[Array, Array]:
    """Quasi-random points, in antithetic pairs: a uniform number and a Student-t vector of each."""
    # Copies, as JAX 0.10 fails on one NumPy constant traced in two precisions.
    uniform, standard = (jnp.asarray(x.copy(), float) for x in _student_points(n, size))
    return uniform, standard


def spatial_ranks(n: int, size: int) -> np.ndarray:
    """An order of the `student_points` in which neighbours lie near each other."""
    from scipy.spatial import KDTree

    return np.argsort(KDTree(_student_points(n, size)[1], leafsize=2).indices)


@lru_cache(maxsize=32)
def _student_points(n: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    from scipy.stats import qmc  # slow to import

    cube = qmc.Sobol(size + 2, rng=0).random(n // 2)
    half = ndtri(cube[:, 2:]) * np.sqrt(_DF / chdtri(_DF, cube[:, 1:2]))
    points = np.stack([half, -half], axis=1).reshape(n, size)
    # Rescaled so that, weighted to a standard normal, they have its covariance.
    for _ in range(8 * (n > 8 * size)):
        log_weights = _log_normal_ratios(points)
        points = whitened(points, np.exp(log_weights - log_weights.max()))
    return cube[:, 0].repeat(2), points


def _log_normal_ratios(points: np.ndarray) -> np.ndarray:
    """Of a standard normal's density to the Student-t's."""
    return -(points**2).sum(axis=-1) / 2 - _log_student(points)


def _log_student(points: ArrayT) -> ArrayT:
    """The standard Student-t's log-density, times `(2 pi)^(k/2)`."""
    size, squares = points.shape[-1], (points**2).sum(axis=-1)
    constant = gammaln((_DF + size) / 2) - gammaln(_DF / 2) + size / 2 * np.log(2 / _DF)
    return float(constant) - (_DF + size) / 2 * namespace([points]).log1p(squares / _DF)
