"""The covariance of the tasks' departures in a basis, by EM with shrinkage to stationary kernels.

The covariance is a weighted sum of the second moments of the tasks' posteriors, which is the
paper's step, and of several kernels. That is the mode under an inverse-Wishart prior. Each fold's
moments come from the other folds' tasks, and the weights are those that predict its own tasks
best. So few tasks give the kernels, and many give the sample covariance.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from jaxtyping import Float
from scipy.linalg import block_diag

from .expectation import Expectations, LinearPrior, e_step, joined, m_step
from .whitening import Batch

FOLDS = 5
_KERNEL_STEPS, _MOST_STEPS, _WEIGHT_STEPS = 12, 60, 2
_TOLERANCE = 0.002  # nats per row
_MEAN_WEIGHTS = (0.01, 1e-5)  # of a kernel in the mean: at first, and the least to grow again from
_MOST_CHANGE = 10.0  # the factor by which one step may change a variance


@dataclass(frozen=True)
class Covariance:
    """The state of the iteration. The fields that are not described are those of `LinearPrior`.

    Attributes:
        weights, share: Of the kernels and of the second moments.
        mean_weights: Of the kernels, in the priors of the two parts of the mean.
        penalty: How far the log evidence falls short of the log-likelihood at that mean.
        held_out: Each task's log-density under its fold's covariance, less its `Batch.baseline`
            and its share of the penalty. Tasks are in the order of their batches.
    """

    kernels: Float[np.ndarray, "kernel function function"]
    weights: Float[np.ndarray, " kernel"]
    second_moments: Float[np.ndarray, "fold function function"]
    mean: Float[np.ndarray, "2 function"]
    mean_weights: Float[np.ndarray, "2 kernel"]
    held_out: Float[np.ndarray, " task"]
    level: float
    power: float
    share: float = 0.0
    noise: float = 1.0
    penalty: float = 0.0

    @classmethod
    def start(cls, kernels: np.ndarray, level: float, power: float) -> Self:
        n, size = kernels.shape[:2]
        mean, mean_weights = np.zeros((2, size)), np.full((2, n), _MEAN_WEIGHTS[0])
        moments = np.zeros((FOLDS, size, size))
        return cls(kernels, np.ones(n), moments, mean, mean_weights, np.zeros(0), level, power)

    @property
    def by_fold(self) -> list[LinearPrior]:
        covariances = self.share * self.second_moments + np.tensordot(self.weights, self.kernels, 1)
        return [LinearPrior(self.mean, x, self.level, self.noise, self.power) for x in covariances]

    def scored(self, batches: list[Batch]) -> tuple[Self, Self]:
        """With its best mean and its `held_out`; and that after a step on the variances.

        Each variance is multiplied by the ratio of its observed to its expected squared score,
        as in MacKay's fixed point for the evidence.
        """
        found = [
            e_step(prior, [batch for batch in batches if batch.fold[0] == fold])
            for fold, prior in enumerate(self.by_fold)
        ]
        scored, gain = self._with_best_mean(whole := joined(found))
        baseline = np.concatenate([batch.baseline for batch in batches])
        held_out = whole.log_density - baseline + (gain - scored.penalty) / len(baseline)
        scored = replace(scored, held_out=held_out)
        squares = np.array([(part.scores.T @ part.scores, part.information) for part in found])
        of_kernels = np.tensordot(squares.sum(axis=0), self.kernels, ([1, 2], [1, 2]))
        of_moments = np.tensordot(squares, self.second_moments, ([0, 2, 3], [0, 1, 2]))
        # A scale was fitted to its task's own rows, which a rise in the power would exploit.
        power = self.power + whole.power[0] / (whole.power[1] + 1)
        return scored, replace(
            scored,
            weights=self.weights * _ratio(*of_kernels),
            share=self.share * float(_ratio(*of_moments)),
            level=self.level * float(_ratio(*whole.level)),
            noise=self.noise * float(_ratio(*whole.noise)),
            power=np.clip(power, 0.0, max(self.power, 1.0)),
        )

    def em_step(self, batches: list[Batch]) -> Self:
        """New second moments for each fold, from the tasks of the others."""

        def moments(fold: int, prior: LinearPrior) -> np.ndarray:
            others = [batch for batch in batches if batch.fold[0] != fold]
            return m_step(prior, e_step(prior, others, for_mean=False))

        state = replace(self, second_moments=np.stack([*map(moments, range(FOLDS), self.by_fold)]))
        return state if self.share else replace(state, share=0.5, weights=self.weights / 2)

    def _with_best_mean(self, found: Expectations) -> tuple[Self, float]:
        """Its posterior mean, after which its prior takes a step; and the log-likelihood's gain."""
        (first, cross, second), size = found.mean_information, self.mean.shape[1]
        precision, before = np.block([[first, cross], [cross, second]]), self.mean.ravel()
        linear = found.mean_scores.ravel() + precision @ before
        weights = np.maximum(self.mean_weights, _MEAN_WEIGHTS[1])
        prior = block_diag(*np.tensordot(weights, self.kernels, 1))
        system = np.eye(2 * size) + precision @ prior
        solved = np.linalg.solve(system, np.column_stack([precision, linear]))
        mean, scores = prior @ solved[:, -1], solved[:, -1].reshape(2, size, 1)
        squares = np.array([scores * scores.mT, [solved[:size, :size], solved[size:, size:-1]]])
        weights = weights * _ratio(*np.tensordot(squares, self.kernels, ([2, 3], [1, 2])))
        penalty = (mean @ solved[:, -1] + np.linalg.slogdet(system)[1]) / 2
        new, old = (x @ (linear - precision @ x / 2) for x in (mean, before))
        return replace(
            self, mean=mean.reshape(2, size), mean_weights=weights, penalty=penalty
        ), new - old


def learn_covariance(batches: list[Batch], state: Covariance) -> Covariance:
    """The kernels' weights, and then EM for as long as it predicts held-out tasks better.

    Each batch is of one fold, and they are in the order of their folds.
    """
    tolerance = _TOLERANCE * sum(batch.rows.sum() for batch in batches)
    best, state = state.scored(batches)
    for _ in range(_KERNEL_STEPS):
        scored, state = state.scored(batches)
        gain, best = _total(scored) - _total(best), max(best, scored, key=_total)
        if abs(gain) < tolerance:
            break
    stalled = 0
    for _ in range(_MOST_STEPS):
        state, before = state.em_step(batches), _total(best)
        for _ in range(_WEIGHT_STEPS):
            scored, state = state.scored(batches)
            best = max(best, scored, key=_total)
        stalled = stalled + 1 if _total(best) < before + tolerance else 0
        if stalled == 2:
            break
    return best


def _total(state: Covariance) -> float:
    return state.held_out.sum()


def _ratio(observed: np.ndarray, expected: np.ndarray) -> np.ndarray:
    least = np.maximum(np.abs(observed) / _MOST_CHANGE, np.finfo(float).tiny)
    return np.maximum(observed / np.maximum(expected, least), 1 / _MOST_CHANGE)
