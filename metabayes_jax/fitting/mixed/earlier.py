"""What earlier tasks said of a prior's own parameters, as the hyperprior for further tasks.

This is assumed density filtering: the posterior of `theta` is replaced by the Gaussian with its
mean and covariance. Those come from draws, so they can be found under any scaling.
"""

import numpy as np
from scipy.special import chdtri, log_softmax

from ...errors import ModelError, warn
from ..gaussians import Gaussians
from ..training import Earlier, Training
from . import resampling
from .hyperprior import Parameterisation, Scaling

_DRAWS = 1024
_LEAST_VARIANCE = 1e-10  # of a coordinate that is held, as a mean that is kept as written is
_CONFLICT = 1e-6  # a p-value
_UNLIKE = (
    "The new tasks are unlike the earlier ones, so the prior may be far from that of one fit of "
    "them all. Check the new rows, or fit all the tasks together."
)


def continued(scaling: Scaling, layout: Parameterisation, training: Training) -> Scaling:
    """With the posterior given any earlier tasks. New tasks may be too few to set the origin."""
    if (earlier := training.earlier) is None:
        return scaling
    unit = np.asarray(scaling.unit if earlier.unit is None else earlier.unit)
    if len(earlier.params) == 1:
        earlier = _sampling_distribution(earlier, scaling._replace(unit=unit))
    (log_weights, means, roots), phis = earlier.components, np.asarray(earlier.params)
    if len(phis) < 2 * (size := layout.length + phis.shape[1]):
        raise ModelError(
            f"The prior has {size:,} parameters of its own, and learn takes {len(phis) // 2:,}. "
            "Fit all the tasks together."
        )
    centres = np.einsum("dc,dck->dk", np.exp(log_weights), means)
    slope = resampling.projection(phis) @ (centres - centres.mean(axis=0))
    origin = centres.mean(axis=0) + (scaling.params - phis.mean(axis=0)) @ slope
    scaling = scaling._replace(origin=origin, unit=unit, origin_slope=slope.T)
    whiten = np.linalg.inv(unit)[: layout.size]
    white = (means - origin - ((phis - scaling.params) @ slope)[:, None]) @ whiten.T
    factors = np.asarray(np.linalg.qr((whiten @ roots).mT, "r")).mT
    factors *= np.where(np.linalg.diagonal(factors) < 0, -1, 1)[..., None, :]
    effects = _effects(earlier, len(phis))
    thetas = layout.pack(
        scaling, white, factors, phis, log_weights, None if effects is None else effects @ whiten.T
    )
    gaps = thetas - thetas.mean(axis=0)
    covariance = gaps.T @ gaps / len(gaps) + _LEAST_VARIANCE * np.eye(size)
    return scaling._replace(
        earlier=(thetas.mean(axis=0), np.linalg.inv(np.linalg.cholesky(covariance)))
    )


def conflict_notes(squared_distance: float, size: int) -> list[str]:
    """Warn if the new mode lies so far out under the Gaussian that its shape there matters."""
    if not squared_distance > chdtri(size, _CONFLICT):
        return []
    warn(_UNLIKE)
    return [_UNLIKE]


def _sampling_distribution(earlier: Earlier, scaling: Scaling) -> Earlier:
    """Draws about a point estimate. Without `mean_root`, each row counts one unit of information
    about the params, and each task has the error of one of the new ones.
    """
    (log_weights, mean, root), (phi,) = (x[0] for x in earlier.components), earlier.params
    n, size = mean.shape
    rank = len(phi) if earlier.mean_root is None else earlier.mean_root.shape[1]
    standard = resampling.gaussian_draws(n * (size + 1) * size + n + rank, _DRAWS)
    of_weights, of_params, rest = np.split(standard, [n, n + rank], axis=1)
    tasks = earlier.tasks * np.exp(log_weights) + 1
    within = scaling.unit @ scaling.unit.T / scaling.task_size
    marginal = np.linalg.cholesky(root @ root.mT + within)
    errors = marginal / np.sqrt(tasks)[:, None, None] @ rest.reshape(_DRAWS, n, size, size + 1)
    if earlier.mean_root is None:
        changes = scaling.params_at(of_params / np.sqrt(earlier.rows)) - scaling.params_at(0 * phi)
        shifts = errors[..., 0] + scaling.shifts(0 * mean, scaling.params + changes)
    else:
        wald = of_params @ earlier.mean_root.T
        shifts, changes = wald[:, None, :size], wald[:, size:]
    logits = log_softmax(log_weights + of_weights / np.sqrt(tasks), axis=1)
    drawn = Gaussians(logits, mean + shifts, root + errors[..., 1:] / 2**0.5)
    return earlier._replace(components=drawn, params=phi + changes)


def _effects(earlier: Earlier, n: int) -> np.ndarray | None:
    """Draws of the attributes' effects. They are independent if the prior kept no joint ones."""
    if (effects := earlier.effects) is None or len(effects.draws) == n:
        return None if effects is None else np.asarray(effects.draws)
    standard = np.random.default_rng(1).permutation(resampling.gaussian_draws(effects.sd.size, n))
    return np.asarray(effects.mean + effects.sd * standard.reshape(n, *effects.sd.shape))
