"""The prior's own parameters as one vector `theta`, and the hyperprior on them.

They are standardised by the pooled fit: its estimate is the origin, and the unit is how far the
latents must move to change one row's prediction by its error. One hyperprior then suits any table.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.linalg import solve_triangular

from ...kernels.axes import AnyArray, ArrayT, namespace
from ...model.program import Program
from ...model.written import log_shared_prior
from ..gaussians import FULL_RANK, Gaussians
from ..separation import log_f
from ..training import Training

SD_SCALE = 0.5  # of the half-Cauchy prior on each SD between tasks
MEAN_SCALE = 5.0  # of the Cauchy prior on each mean
WRITTEN_DF = 4.0
LKJ = 2.0
PARAM_SCALE = 2.5


class Scaling(NamedTuple):
    """The standardisation of the latents, and the scales of the hyperprior.

    Attributes:
        origin, params: The pooled fit's `z` and `phi`.
        unit: A root of the inverse Fisher information of one row (the unit information prior).
        max_sd: For each latent on a log or logit scale, an SD that is still plausible, in
            units. It is infinite for a linear coefficient.
        param_centre, param_scale: Of each param's Cauchy prior; flat if the scale is infinite.
        log_params: Which params are on a log or logit scale.
        task_size: The mean number of rows in a task.
        centre: The coefficients about which a linear model's statistics are taken.
        contrasts: The `link_contrasts` of the means and params, which have a log-F prior.
        origin_slope: How the best origin moves with the params, as an intercept does with the slope
            of an uncentred feature. Means are measured from the origin so moved.
        effect_sd: Of the normal prior on each attribute's effect on each latent.
        param_unit: If `theta` has `phi` in other units than its own, and about `params`: those.
        contrast_centre: The `phi` about which its log-F prior lies, if not `params`.
        written_sd: In the latents' own units, the scale of a further Student-t prior on each mean.
        earlier: The mean of `theta` given earlier tasks, and the matrix that whitens it. That
            Gaussian takes the place of the hyperprior.
    """

    origin: np.ndarray
    unit: np.ndarray
    max_sd: np.ndarray
    params: np.ndarray
    param_centre: np.ndarray
    param_scale: np.ndarray
    log_params: np.ndarray
    task_size: float
    centre: np.ndarray | None = None
    contrasts: np.ndarray | None = None
    origin_slope: np.ndarray | None = None
    effect_sd: np.ndarray | None = None
    param_unit: np.ndarray | None = None
    contrast_centre: np.ndarray | None = None
    written_sd: np.ndarray | None = None
    earlier: tuple[np.ndarray, np.ndarray] | None = None

    def without_params(self) -> "Scaling":
        """For a likelihood in which `phi` is held fixed."""
        none, size = np.zeros(0), len(self.origin)
        contrasts = None if self.contrasts is None else self.contrasts[:size, :size]
        given = self.origin, self.unit, self.max_sd, none, none, none, none, self.task_size
        return Scaling(
            *given, contrasts=contrasts, written_sd=self.written_sd, earlier=self.earlier
        )

    def params_at(self, coordinates: ArrayT) -> ArrayT:
        """`phi`, from its part of `theta`."""
        unit = self.param_unit
        return coordinates if unit is None else coordinates @ unit.T + self.params

    def coordinates(self, phi: np.ndarray) -> np.ndarray:
        """The inverse of `params_at`."""
        unit = self.param_unit
        return phi if unit is None else solve_triangular(unit, (phi - self.params).T).T

    def shifts(self, means: ArrayT, phi: ArrayT) -> ArrayT:
        """From the origin, in the latents' own units."""
        shifts = means @ self.unit[:, : means.shape[-1]].T
        if self.origin_slope is None:
            return shifts
        return shifts + ((phi - self.params) @ self.origin_slope.T)[..., None, :]


class Parameterisation(NamedTuple):
    """The vector `theta`: logits of the weights, a block for each component, effects, `phi`.

    A block is the mean, the diagonal and the entries below it. For maximum likelihood those
    are a plain triangular factor, which can reach a singular covariance. When calibrating they
    are log SDs and a correlation's factor, and the mean is scaled by the SDs, a non-centred
    parameterisation.

    Attributes:
        size: The number of latents whose prior is learned.
        kept_size: The number of further ones, which stay standard normal.
        attributes: The number of columns that move the means.
        program: If it has shared sites, whose written priors are then part of the hyperprior.
        kept_means: The position and value of each mean that is kept as written. Its entries
            of `theta` then have no effect together, and a standard normal prior.
    """

    size: int
    components: int
    calibrate: bool
    kept_size: int = 0
    attributes: int = 0
    program: Program | None = None
    kept_means: tuple[tuple[int, float], ...] = ()

    @classmethod
    def of(
        cls, program: Program, training: Training, components: int, calibrate: bool
    ) -> "Parameterisation":
        columns = len(training.attributes.owner) if training.attributes else 0
        means = tuple(training.confounding.places(program).items())
        kept, with_priors = program.latents.kept.size, program if program.params.sampled else None
        size = program.size - kept
        return cls(size, components, calibrate, kept, columns, with_priors, means)

    @property
    def has_hyperprior(self) -> bool:
        return bool(self.calibrate or self.attributes or self.program or self.kept_means)

    @property
    def of_effects(self) -> slice:
        return slice(self.length - self.attributes * self.size, self.length)

    def effects(self, theta: ArrayT) -> ArrayT:
        """In standard units, led by (column, latent)."""
        return theta[self.of_effects].reshape(self.attributes, self.size)

    @property
    def below(self) -> tuple[np.ndarray, ...]:
        """The rows and columns of a factor's free entries below the diagonal."""
        return np.nonzero(np.tri(self.size if self.size <= FULL_RANK else 0, k=-1, dtype=bool))

    @property
    def block(self) -> int:
        return 2 * self.size + self.size * (self.size - 1) // 2 * (self.size <= FULL_RANK)

    @property
    def length(self) -> int:
        """Of `theta` without `phi`."""
        return self.components * (self.block + 1) - 1 + self.attributes * self.size

    def pack(
        self,
        scaling: Scaling,
        means: np.ndarray,
        factors: np.ndarray,
        phi: np.ndarray,
        log_weights: AnyArray | None = None,
        effects: np.ndarray | None = None,
    ) -> np.ndarray:
        """The inverse of `unpack`. By default the weights are equal, and the effects are zero."""
        lead, diagonal = phi.shape[:-1], np.linalg.diagonal(factors)
        if self.calibrate:
            sd = np.linalg.norm(factors, axis=-1)
            means = means / _mean_unit(sd**2, scaling)
            factors, diagonal = factors / diagonal[..., None], np.log(sd)
        rows, columns = self.below
        blocks = np.concatenate([means, diagonal, factors[..., rows, columns]], axis=-1)
        log_weights = np.zeros(means.shape[:-1]) if log_weights is None else log_weights
        effects = np.zeros((*lead, self.attributes, self.size)) if effects is None else effects
        logits = log_weights[..., 1:] - log_weights[..., :1]
        flat = (x.reshape(*lead, math.prod(x.shape[-2:])) for x in (blocks, effects))
        return np.concatenate([logits, *flat, scaling.coordinates(phi)], axis=-1)

    def unpack(self, scaling: Scaling, theta: ArrayT) -> tuple[ArrayT, ArrayT, ArrayT, ArrayT]:
        """Log-weights, means and triangular factors in standard units, and `phi`.

        Any leading axes of `theta` lead these too.
        """
        lead: tuple[int, ...] = theta.shape[:-1]
        xp, n, first = namespace([theta]), self.size, self.components - 1
        logits = xp.concatenate([xp.zeros((*lead, 1), theta.dtype), theta[..., :first]], axis=-1)
        blocks = theta[..., first : self.of_effects.start]
        blocks = blocks.reshape(*lead, self.components, self.block)
        means, diagonal, identity = blocks[..., :n], blocks[..., n : 2 * n], np.eye(n, dtype=bool)
        source = np.zeros((n, n), int)
        source[self.below] = 2 * n + np.arange(len(self.below[0]))
        factors = xp.where(source > 0, blocks[..., source], 0.0)
        if self.calibrate:
            sd, factors = xp.exp(diagonal), factors + identity
            factors *= (sd / xp.sqrt((factors**2).sum(axis=-1)))[..., None]
            means = means * _mean_unit(sd**2, scaling)
        else:
            factors += identity * diagonal[..., None]
        log_weights = logits - xp.log(xp.exp(logits).sum(axis=-1, keepdims=True))
        return log_weights, means, factors, scaling.params_at(theta[..., self.length :])

    def at_least(self, theta: np.ndarray, sd: float) -> np.ndarray:
        """`theta` with no diagonal entry of a plain factor nearer to zero than `sd`."""
        place = np.arange(len(theta)) - (self.components - 1)
        diagonal = (place >= 0) & (place < self.components * self.block)
        diagonal &= place % max(self.block, 1) // max(self.size, 1) == 1
        return np.where(diagonal & (abs(theta) < sd) & (not self.calibrate), sd, theta)

    def gaussians(self, scaling: Scaling, theta: ArrayT) -> tuple[Gaussians, ArrayT]:
        """The prior in the latents' own units, and `phi`; for `theta` or for each row of it."""
        log_weights, means, factors, phi = self.unpack(scaling, theta)
        if self.kept_size:
            after = (0, self.kept_size)
            factors = namespace([theta]).pad(factors, [(0, 0)] * theta.ndim + [after, after])
            factors += np.diag(np.arange(self.size + self.kept_size) >= self.size)
        mean = scaling.origin + scaling.shifts(means, phi)
        found = Gaussians(log_weights, mean, scaling.unit @ factors)
        return found.with_means(dict(self.kept_means)), phi

    def log_hyperprior(self, scaling: Scaling, theta: Array) -> Array:
        """The log-density of `theta`, up to a constant."""
        if scaling.earlier is not None:
            mean, whitener = scaling.earlier
            return -((whitener @ (theta - mean)) ** 2).sum() / 2
        found = self._calibration_prior(scaling, theta) if self.calibrate else jnp.zeros(())
        if scaling.effect_sd is not None:
            found -= ((self.effects(theta) / scaling.effect_sd) ** 2).sum() / 2
        if self.kept_means:
            log_weights, means, *_ = self.unpack(scaling, theta)
            places = np.array([place for place, _ in self.kept_means])
            found -= ((jnp.exp(log_weights) @ means)[places] ** 2).sum() / 2
        if self.program:
            found += log_shared_prior(self.program, scaling.params_at(theta[self.length :]))
        return found

    def _calibration_prior(self, scaling: Scaling, theta: Array) -> Array:
        log_weights, means, factors, phi = self.unpack(scaling, theta)
        variance = (factors**2).sum(axis=2)
        # Half-Cauchy on each SD, times a half-normal of scale `max_sd`; with the Jacobian.
        on_sd = jnp.log(variance) / 2 - jnp.log1p(variance / SD_SCALE**2)
        on_sd -= variance / scaling.max_sd[: self.size] ** 2 / 2
        on_mean = jnp.log(_mean_unit(variance, scaling)) - jnp.log1p((means / MEAN_SCALE) ** 2)
        if scaling.written_sd is not None:
            gaps = (means @ scaling.unit[:, : self.size].T / scaling.written_sd)[:, : self.size]
            on_mean -= (WRITTEN_DF + 1) / 2 * jnp.log1p(gaps**2 / WRITTEN_DF)
        partial_variance = jnp.diagonal(factors, axis1=1, axis2=2) ** 2 / variance
        # LKJ, through the diagonal of the correlation's Cholesky factor.
        on_correlation = (self.size + 2 * LKJ - 1) * jnp.log(partial_variance) / 2
        on_params = -jnp.log1p(((phi - scaling.param_centre) / scaling.param_scale) ** 2)
        if self.program:
            on_params *= ~self.program.params.among(self.program.params.sampled)
        on_links = 0.0
        if scaling.contrasts is not None:
            centre = scaling.params if scaling.contrast_centre is None else scaling.contrast_centre
            of_params = jnp.tile(phi - centre, (self.components, 1))
            effects = jnp.hstack([scaling.shifts(means, phi), of_params]) @ scaling.contrasts.T
            n = self.size + self.kept_size
            on_links = log_f(effects[:, :n]) + log_f(effects[0, n:])
        by_latent = on_sd + on_mean + on_correlation
        on_weights = 2 * log_weights.sum()  # Dirichlet(2), with the Jacobian
        return by_latent.sum() + on_weights + on_params.sum() + on_links


def _mean_unit(variance: ArrayT, scaling: Scaling) -> ArrayT:
    """The SD of one task's estimate, or the scale of the mean's own prior: a smooth minimum.

    Otherwise the density of a component with no tasks would not fall as its SD grows.
    """
    return ((variance + 1 / scaling.task_size) ** -4 + MEAN_SCALE**-8) ** -0.125


def param_scales(distance: np.ndarray, unit: np.ndarray | None) -> np.ndarray:
    """Of the params' Cauchy priors, whose centres lie at this `distance` from the pooled fit."""
    sd = 1.0 if unit is None else np.linalg.norm(unit, axis=1)
    return PARAM_SCALE * np.maximum(np.abs(distance), sd)
