"""From the residuals of a fitted process to modes and kinds: for each fold, and for all tasks."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jax import Array
from jaxtyping import Float, Int
from scipy.special import log_softmax

from ....data.tasks import Ragged
from ....kernels.axes import take
from ....model.terms import Terms
from ....runtime.compilation import jit
from ....runtime.devices import agreed, span, total
from ..components import Modes
from ..components.basis import Basis
from ..components.modes import RANKS
from ..inputs import Columns, Inputs, TrainingSet
from ..maximum import Maximum
from ..process import Process
from .covariance import FOLDS, Covariance, learn_covariance
from .kernels import Space
from .kinds import Mixture, e_step, learn_kinds
from .scores import Scores
from .whitening import Batch, batches, regrouped

_ROWS, _TASKS = 32_768, (64, 2048)  # a larger table is sampled: the rows, and the range of tasks
_LEVEL_VARIANCE, _LEAST_VARIANCE = 0.3, 1e-12  # at the start, and at the end


class Differences(NamedTuple):
    """How tasks differ.

    Attributes:
        modes: With each fold's functions and kinds, and then those of all tasks.
        gains: Each sampled task's held-out log-density, over that of the process before.
    """

    modes: Modes
    gains: Float[np.ndarray, " task"]
    covariance: Covariance
    scores: Scores
    mixture: Mixture


@dataclass(frozen=True)
class Learner:
    """What stays the same from round to round. `kinds` is their number, if it is given."""

    data: TrainingSet
    space: Space
    kinds: int | None

    def learn(self, fitted: Maximum, before: Differences | None) -> Differences:
        """From the residuals of `fitted`, whose own modes are ignored. EM goes on from `before`."""
        terms, whitener = self.data.terms, self.space.whitener
        n = span(len(self.data.tasks))[1]
        sampled = self._ranks[0] < np.clip(n * _ROWS / fitted.whole.objective.rows, *_TASKS)
        parts = regrouped([*self._batches(fitted, np.where(sampled, self._folds, -1))])
        power = float(Process(terms, fitted.components).scale_prior.power)
        start = Covariance.start(self.space.kernels, _LEVEL_VARIANCE * terms.scale_by_task)
        start = replace(before.covariance if before else start, noise=1.0, power=power)
        covariance = learn_covariance(parts, start)
        scores = Scores.of(covariance, whitener.T @ self._gram @ whitener, parts)
        tasks = scores.likelihoods(parts)
        mixture, posterior, gains = learn_kinds(tasks, self.kinds)
        mean, scaled_mean = covariance.mean @ whitener.T
        own = 1 + terms.features
        modes = Modes(
            log_factors=np.zeros(len(RANKS)),
            scaled_logit=np.zeros(()),
            log_level_sd=np.array(np.log(covariance.level + _LEAST_VARIANCE) / 2),
            basis=self.space.basis,
            mean=mean,
            scaled_mean=scaled_mean,
            functions=whitener @ scores.modes,
            kinds=scores.kinds(mixture, tasks, posterior),
            lines=np.linalg.lstsq(self._gram[:own, :own], self._gram[:own], rcond=1e-9)[0],
        )
        return Differences(
            *agreed((modes, covariance.held_out + gains)), covariance, scores, mixture
        )

    def assigned(self, found: Differences, fitted: Maximum) -> tuple[Ragged, float]:
        """The tasks with their folds, and with kinds drawn from their held-out posteriors; and the
        log of the importance weight of that draw.
        """
        tasks, several = self.data.tasks, found.mixture.means.shape[1] > 1
        uniform = (self._ranks[1] + 0.5) / span(len(tasks))[1]
        kinds, log_weight = np.zeros(len(tasks), int), np.zeros(())
        for part in self._batches(fitted, self._folds) if several else ():
            for fold in np.unique(part.fold):
                batch, mixture = take(part, part.fold == fold), take(found.mixture, fold)
                likelihood = found.scores.likelihood(batch, fold)
                chances = log_softmax(e_step(mixture, likelihood).log_joint, axis=0)
                drawn = (np.exp(chances).cumsum(axis=0)[:-1] < uniform[batch.place]).sum(axis=0)
                ratios = mixture.log_weights(likelihood) - chances
                log_weight += ratios[drawn, np.arange(len(drawn))].sum()
                kinds[batch.place] = drawn
        columns = {"fold": self._folds[tasks.owner], "kind": kinds[tasks.owner]}
        rows = tasks.rows._replace(columns=tasks.rows.columns | columns)
        return replace(tasks, rows=rows), float(total(log_weight))

    @cached_property
    def _ranks(self) -> Int[np.ndarray, "2 task"]:
        """Each task's place in two random orders: for its fold and the sample, and for its kind."""
        start, n = span(own := len(self.data.tasks))
        orders = np.random.default_rng(0).permuted(np.tile(np.arange(n), (2, 1)), axis=1)
        return orders[:, start : start + own]

    @property
    def _folds(self) -> Int[np.ndarray, " task"]:
        return self._ranks[0] % FOLDS

    @cached_property
    def _gram(self) -> Float[np.ndarray, "column column"]:
        """The mean products of the basis over the training rows."""
        design = np.asarray(
            _design(self.data.terms, self.space.basis, self.data.spaced_rows), float
        )
        rows = len(self.data.tasks.owner)
        return total(design.T @ design * rows / len(design)) / span(rows)[1]

    def _batches(self, fitted: Maximum, folds: np.ndarray) -> Iterator[Batch]:
        return batches(fitted.whole, self.space, folds)


@jit(0)
def _design(terms: Terms, basis: Basis, columns: Columns) -> Array:
    return basis.design(Inputs.of(terms, columns))
