"""The covariance of the tasks' departures in a basis, by EM with shrinkage to stationary kernels.

The covariance is a weighted sum: of the second moments of the tasks' posteriors, which is the
paper's step, and of several kernels. That is the mode under an inverse-Wishart prior. Each fold's
moments come from the other folds' tasks, and the weights and the noise are those that predict its
own tasks best. So few tasks give the kernels, and many give the sample covariance.

It runs on the host in double precision, since the covariance is often close to singular.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float
from scipy.linalg import block_diag

from ....kernels.axes import concatenate
from .whitening import Batch

FOLDS = 5
_KERNEL_STEPS, _MOST_STEPS, _WEIGHT_STEPS, _MEAN_STEPS = 12, 60, 2, 1
_TOLERANCE = 0.002  # nats per row
_LEAST_MEAN = 1e-5  # of a kernel's weight in the mean, so that it can grow again
_MOST_CHANGE = 10.0  # the factor by which one step may change a variance


class Expectations(NamedTuple):
    """What the E step gives for some tasks. `V` is the covariance of one task's rows.

    Attributes:
        scores, information: `Z' inv(V) r` and the sum of `Z' inv(V) Z`, for the residuals `r` and
            the design `Z` of the departures.
        mean_scores, mean_information: The sums of `X' inv(V) r` and of `X' inv(V) X`, weighted by
            each power of `s - 1`.
        noise: The observed and the expected squared score of the noise.
        power: The log-density's slope in the power, and about its curvature.
    """

    log_density: Float[np.ndarray, " task"]
    scores: Float[np.ndarray, "task function"]
    information: Float[np.ndarray, "function function"]
    mean_scores: Float[np.ndarray, "2 function"]
    mean_information: Float[np.ndarray, "3 function function"]
    level: Float[np.ndarray, " 2"]
    noise: Float[np.ndarray, " 2"]
    power: Float[np.ndarray, " 2"]


class LinearPrior(NamedTuple):
    """Of `m + (s - 1) a + s^power w`, with `m` and `a` in `mean`, and `w` of this covariance. `noise` is the variance of `e`."""

    mean: Float[np.ndarray, "2 function"]
    covariance: Float[np.ndarray, "function function"]
    level: float
    power: float
    noise: float

    def spread(self, batch: Batch) -> Float[np.ndarray, " task"]:
        return np.exp(self.power * (batch.log_scale + batch.expected_log_scale))

    def excess(self, batch: Batch) -> Float[np.ndarray, " task"]:
        """The coefficient of `a`."""
        return 1 + self.spread(batch) - np.exp(self.power * batch.expected_log_scale)

    def level_column(self, batch: Batch) -> Float[np.ndarray, "task row 1"]:
        return np.exp(self.power * batch.expected_log_scale)[:, None, None] * batch.columns[..., :1]

    def residuals(self, batch: Batch) -> Float[np.ndarray, "task row"]:
        means = batch.columns[..., :-1] @ self.mean.T
        return batch.columns[..., -1] - means[..., 0] - self.excess(batch)[:, None] * means[..., 1]

    def whitening(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        """For each task, the inverse of a Cholesky factor of `V`; and the log-determinant of `V`."""
        design, width = (
            self.spread(batch)[:, None, None] * batch.columns[..., :-1],
            batch.columns.shape[1],
        )
        across = (design.reshape(-1, design.shape[2]) @ self.covariance).reshape(
            design.shape
        ) @ design.mT
        across += self.level * (level := self.level_column(batch)) * level.mT
        diagonal = self.noise + 1e-12 * np.trace(across, axis1=1, axis2=2)
        factor = np.linalg.cholesky(across + diagonal[:, None, None] * np.eye(width))
        log_determinant = 2 * np.log(np.diagonal(factor, axis1=1, axis2=2)).sum(axis=1)
        return np.linalg.inv(factor), log_determinant + (batch.rows - width) * np.log(self.noise)


def e_step(prior: LinearPrior, batches: list[Batch], held_out: bool = True) -> Expectations:
    return joined([_expectations(prior, batch, held_out) for batch in batches])


def _expectations(prior: LinearPrior, batch: Batch, held_out: bool) -> Expectations:
    inverse, log_determinant = prior.whitening(batch)
    white, width = inverse @ batch.columns[..., :-1], inverse.shape[1]
    residuals = (inverse @ prior.residuals(batch)[..., None])[..., 0]
    scores, spread = (residuals[:, None] @ white)[:, 0], prior.spread(batch)
    excess, level = prior.excess(batch), (inverse @ prior.level_column(batch))[..., 0]

    def gram(weights: np.ndarray) -> np.ndarray:
        return (weights[:, None, None] * white).reshape(-1, white.shape[2]).T @ white.reshape(
            -1, white.shape[2]
        )

    # The observed and the expected squares: of all residuals, and of the noise's part in them.
    squares = np.stack([(residuals**2).sum(axis=1), batch.rows])
    of_noise = prior.noise * np.stack(
        [((residuals[:, None] @ inverse) ** 2).sum(axis=(1, 2)), (inverse**2).sum(axis=(1, 2))]
    )
    of_noise[1] += batch.rows - width
    of_level = prior.level * np.stack(
        [(level * residuals).sum(axis=1) ** 2, (level**2).sum(axis=1)]
    )
    observed, expected = squares - of_noise - of_level
    log_scale = batch.log_scale + batch.expected_log_scale
    return Expectations(
        -(log_determinant + squares[0]) / 2,
        spread[:, None] * scores,
        gram(spread**2),
        np.stack([scores.sum(axis=0), excess @ scores]),
        np.stack([gram(excess**k) for k in range(3)]) if held_out else 0.0,
        of_level.sum(axis=1),
        of_noise.sum(axis=1),
        np.array([(observed - expected) @ log_scale, (observed + expected) @ log_scale**2]),
    )


def joined(parts: list[Expectations]) -> Expectations:
    by_task = concatenate(*(part[:2] for part in parts))
    return Expectations(*by_task, *map(sum, zip(*(part[2:] for part in parts))))


def m_step(prior: LinearPrior, found: Expectations) -> tuple[np.ndarray, np.ndarray]:
    """The mean and covariance of the equal mixture of the tasks' posteriors."""
    covariance = prior.covariance
    centred = found.scores - (centre := found.scores.mean(axis=0))
    change = (centred.T @ centred - found.information) / len(centred)
    second = covariance + covariance @ change @ covariance
    values, axes = np.linalg.eigh(second)  # rounding can leave it short of positive
    return covariance @ centre, (axes * values.clip(0)) @ axes.T


@dataclass(frozen=True)
class Covariance:
    """The state of the iteration.

    Attributes:
        weights, mean_weights: Of the kernels, in the departures and in the prior of the mean.
        share: The weight of the second moments.
        held_out: Each task's log-density under its fold's covariance, over its `Batch.baseline`,
            less its share of the penalty for the mean. Tasks are in the order of their batches.
    """

    kernels: Float[np.ndarray, "kernel function function"]
    weights: Float[np.ndarray, " kernel"]
    mean_weights: Float[np.ndarray, "2 kernel"]
    mean: Float[np.ndarray, "2 function"]
    second_moments: Float[np.ndarray, "fold function function"]
    share: float
    level: float
    power: float
    noise: float
    held_out: Float[np.ndarray, " task"]
    penalty: float = 0.0

    @classmethod
    def start(cls, kernels: np.ndarray, level: float, power: float) -> Self:
        weights, size = np.ones(len(kernels)), kernels.shape[1]
        learned = np.zeros((FOLDS, size, size))
        return cls(
            kernels,
            weights,
            np.full((2, len(kernels)), 0.01),
            np.zeros((2, size)),
            learned,
            0.0,
            level,
            power,
            1.0,
            np.array([-np.inf]),
        )

    @property
    def by_fold(self) -> list[LinearPrior]:
        covariances = self.share * self.second_moments + np.tensordot(self.weights, self.kernels, 1)
        return [
            LinearPrior(self.mean, own, self.level, self.power, self.noise) for own in covariances
        ]

    def scored(self, folds: list[list[Batch]]) -> tuple[Self, Self]:
        """With its `held_out`; and after a step on the weights, the noise and the mean.

        Each variance is multiplied by the ratio of its observed to its expected squared score,
        as in MacKay's fixed point for the evidence.
        """
        found = [*map(e_step, self.by_fold, folds)]
        observed = np.stack([part.scores.T @ part.scores for part in found])
        expected, whole = np.stack([part.information for part in found]), joined(found)
        of_kernels = _ratio(
            *(np.tensordot(self.kernels, x.sum(axis=0)) for x in (observed, expected))
        )
        of_learned = _ratio(
            np.vdot(self.second_moments, observed), np.vdot(self.second_moments, expected)
        )
        mean, mean_weights, gain, penalty = self._shared_mean(whole)
        baseline = np.concatenate([batch.baseline for fold in folds for batch in fold])
        held_out = whole.log_density - baseline + (gain - penalty) / len(baseline)
        scored = replace(
            self, mean=mean, mean_weights=mean_weights, held_out=held_out, penalty=penalty
        )
        variances = {
            "weights": self.weights * of_kernels,
            "share": self.share * of_learned,
            "level": self.level * _ratio(*whole.level),
        }
        # A scale was fitted to its task's own rows, which a power above 1 would exploit.
        power = np.clip(
            self.power + whole.power[0] / (whole.power[1] + 1), 0.0, max(self.power, 1.0)
        )
        return scored, replace(
            scored, **variances, power=power, noise=self.noise * _ratio(*whole.noise)
        )

    def em_step(self, folds: list[list[Batch]]) -> Self:
        """New second moments for each fold, from the tasks of the others."""
        others = [[batch for fold in folds if fold is not own for batch in fold] for own in folds]
        second = np.stack(
            [
                m_step(prior, e_step(prior, rest, False))[1]
                for prior, rest in zip(self.by_fold, others)
            ]
        )
        if not self.share:
            return replace(self, second_moments=second, share=0.5, weights=self.weights / 2)
        return replace(self, second_moments=second)

    def _shared_mean(self, found: Expectations) -> tuple[np.ndarray, np.ndarray, float, float]:
        """Its posterior mean and the weights of its prior; what the log-likelihood gains by that
        mean; and how far the log evidence falls short of that log-likelihood.
        """
        (first, cross, second), size = found.mean_information, self.mean.shape[1]
        precision, before = np.block([[first, cross], [cross, second]]), self.mean.ravel()
        linear = found.mean_scores.ravel() + precision @ before
        weights = np.maximum(self.mean_weights, _LEAST_MEAN)
        for _ in range(_MEAN_STEPS):
            prior = block_diag(*np.tensordot(weights, self.kernels, 1))
            system = np.eye(2 * size) + precision @ prior
            solved = np.linalg.solve(system, np.column_stack([precision, linear]))
            score, information = (
                solved[:, -1].reshape(2, size),
                [solved[:size, :size], solved[size:, size:-1]],
            )
            observed = np.tensordot(
                score[:, None] * score[..., None], self.kernels, ([1, 2], [1, 2])
            )
            weights = weights * _ratio(
                observed, np.tensordot(information, self.kernels, ([1, 2], [1, 2]))
            )
        mean = prior @ score.ravel()
        new, old = (x @ (linear - precision @ x / 2) for x in (mean, before))
        return (
            mean.reshape(2, size),
            weights,
            new - old,
            (mean @ score.ravel() + np.linalg.slogdet(system)[1]) / 2,
        )


def _ratio(observed: np.ndarray, expected: np.ndarray) -> np.ndarray:
    return (observed / np.maximum(expected, 1e-300)).clip(1 / _MOST_CHANGE, _MOST_CHANGE)


def learn_covariance(folds: list[list[Batch]], state: Covariance) -> Covariance:
    """EM for as long as it predicts the held-out tasks better. A new state fits its kernels first."""
    tolerance = _TOLERANCE * sum(batch.rows.sum() for fold in folds for batch in fold)
    best, state = state.scored(folds)
    for _ in range(0 if state.share else _KERNEL_STEPS):
        scored, state = state.scored(folds)
        gain, best = scored.held_out.sum() - best.held_out.sum(), _better(best, scored)
        trace("k", scored)
        if abs(gain) < tolerance:
            break
    stalled = 0
    for _ in range(_MOST_STEPS):
        state, before = state.em_step(folds), best.held_out.sum()
        for _ in range(_WEIGHT_STEPS):
            scored, state = state.scored(folds)
            best = _better(best, scored)
        trace("em", scored)
        stalled = stalled + 1 if best.held_out.sum() < before + tolerance else 0
        if stalled == 2:
            break
    return best


def _better(first: Covariance, second: Covariance) -> Covariance:
    return max(first, second, key=lambda state: state.held_out.sum())


def trace(tag, s):
    import os

    if os.environ.get("TRACE") == "2":
        share = s.share
        print(
            tag,
            f"{s.held_out.sum():.1f} noise {s.noise:.3g} lev {s.level:.2g} pow {s.power:.2f} share {share:.3f}",
            " ".join(f"{w:.1g}" for w in s.weights),
            "| m",
            f"{s.mean_weights.sum(1)}",
        )
