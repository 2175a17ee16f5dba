"""The E and M steps for the departures of tasks in a basis. `V` is the covariance of a task's rows.

They run on the host in double precision, since the covariance is often close to singular.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ....kernels.axes import concatenate
from .whitening import Batch


class LinearPrior(NamedTuple):
    """Of the linear model of a `Batch`.

    Attributes:
        mean: `m` and `a`.
        covariance, level, noise: The variances of `w`, `b` and `e`.
    """

    mean: Float[np.ndarray, "2 function"]
    covariance: Float[np.ndarray, "function function"]
    level: float
    noise: float
    power: float

    def spread(self, batch: Batch) -> Float[np.ndarray, " task"]:
        """The factor on `w`."""
        return np.exp(self.power * (batch.log_scale + batch.expected_log_scale))

    def scaling(self, batch: Batch) -> Float[np.ndarray, " task"]:
        """The factor on `a`. It is 1 at the scale that the task's attributes lead one to expect."""
        return 1 + self.spread(batch) - np.exp(self.power * batch.expected_log_scale)

    def level_column(self, batch: Batch) -> Float[np.ndarray, "task row 1"]:
        return np.exp(self.power * batch.expected_log_scale)[:, None, None] * batch.design[..., :1]

    def residuals(self, batch: Batch) -> Float[np.ndarray, "task row"]:
        plain, scaled = np.moveaxis(batch.design @ self.mean.T, 2, 0)
        return batch.columns[..., -1] - plain - self.scaling(batch)[:, None] * scaled

    def whitening(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        """For each task, the inverse of a Cholesky factor of `V`; and its log-determinant."""
        design, level = self.spread(batch)[:, None, None] * batch.design, self.level_column(batch)
        signal = np.tensordot(design, self.covariance, 1) @ design.mT
        signal += self.level * level * level.mT
        diagonal, width = self.noise + 1e-12 * np.linalg.trace(signal), design.shape[1]
        factor = np.linalg.cholesky(signal + diagonal[:, None, None] * np.eye(width))
        log_determinant = 2 * np.log(np.linalg.diagonal(factor)).sum(axis=1)
        return np.linalg.inv(factor), log_determinant + (batch.rows - width) * np.log(self.noise)


class Expectations(NamedTuple):
    """What the E step gives for some tasks, with the residuals `r`. All but two are sums.

    Attributes:
        scores, information: `Z' inv(V) r` and `Z' inv(V) Z`, for the design `Z` of `w`.
        mean_scores, mean_information: The same for `m` and `a`, in blocks.
        level, noise: The observed and the expected squared score of each variance.
        power: The log-density's slope in the power, and about its curvature.
    """

    log_density: Float[np.ndarray, " task"]
    scores: Float[np.ndarray, "task function"]
    information: Float[np.ndarray, "function function"]
    mean_scores: Float[np.ndarray, "2 function"]
    mean_information: Float[np.ndarray, "block function function"]
    level: Float[np.ndarray, " 2"]
    noise: Float[np.ndarray, " 2"]
    power: Float[np.ndarray, " 2"]


def e_step(prior: LinearPrior, batches: list[Batch], *, for_mean: bool = True) -> Expectations:
    """`mean_information` takes as long as all the rest, and is left empty unless `for_mean`."""
    return joined([_expectations(prior, batch, for_mean) for batch in batches])


def joined(parts: list[Expectations]) -> Expectations:
    by_task = concatenate(*(part[:2] for part in parts))
    return Expectations._make([*by_task, *map(sum, zip(*(part[2:] for part in parts)))])


def m_step(prior: LinearPrior, found: Expectations) -> np.ndarray:
    """The covariance of `w` under the equal mixture of the tasks' posteriors."""
    centred = found.scores - found.scores.mean(axis=0)
    change = (centred.T @ centred - found.information) / len(centred)
    moments = prior.covariance + prior.covariance @ change @ prior.covariance
    values, axes = np.linalg.eigh(moments)  # rounding can leave it short of positive
    return (axes * values.clip(0)) @ axes.T


def _expectations(prior: LinearPrior, batch: Batch, for_mean: bool) -> Expectations:
    inverse, log_determinant = prior.whitening(batch)
    white, level = inverse @ batch.design, (inverse @ prior.level_column(batch))[..., 0]
    residuals = (inverse @ prior.residuals(batch)[..., None])[..., 0]
    scores = (residuals[:, None] @ white)[:, 0]
    spread, scaling = prior.spread(batch), prior.scaling(batch)

    def gram(weights: np.ndarray) -> np.ndarray:
        return np.tensordot(weights[:, None, None] * white, white, ([0, 1], [0, 1]))

    # Each task's observed and expected squares: in all, and the parts of the noise and the level.
    squares = np.stack([(residuals**2).sum(axis=1), batch.rows])
    of_noise = prior.noise * np.stack(
        [(x**2).sum(axis=(1, 2)) for x in (residuals[:, None] @ inverse, inverse)]
    )
    of_noise[1] += batch.rows - inverse.shape[1]
    of_level = prior.level * np.stack(
        [(level * residuals).sum(axis=1) ** 2, (level**2).sum(axis=1)]
    )
    observed, expected = squares - of_noise - of_level
    log_scale = batch.log_scale + batch.expected_log_scale
    return Expectations(
        log_density=-(log_determinant + squares[0]) / 2,
        scores=spread[:, None] * scores,
        information=gram(spread**2),
        mean_scores=np.stack([scores.sum(axis=0), scaling @ scores]),
        mean_information=np.array([gram(scaling**k) for k in range(3 * for_mean)]),
        level=of_level.sum(axis=1),
        noise=of_noise.sum(axis=1),
        power=np.array([(observed - expected) @ log_scale, (observed + expected) @ log_scale**2]),
    )
