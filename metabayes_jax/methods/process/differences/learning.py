"""From the residuals of a fitted process to its modes and kinds, for each fold and for all tasks."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jax import Array
from jaxtyping import Float
from scipy.linalg import block_diag
from scipy.special import log_softmax

from ....data.tasks import Ragged
from ....kernels.axes import concatenate, take
from ....model.terms import Terms
from ....runtime.compilation import jit
from ....runtime.devices import span, total
from ..components import Modes
from ..components.basis import Basis
from ..components.modes import MODES, RANKS, Kinds
from ..inputs import Columns, Inputs, TrainingSet
from ..objective import Objective
from ..process import Process
from .covariance import FOLDS, Covariance, LinearPrior, learn_covariance
from .kernels import Space
from .kinds import LEADING, Likelihood, Mixture, e_step, learn_kinds
from .whitening import Batch, batches, regrouped

_ROWS, _TASKS = 32_768, (64, 2048)  # a larger table is sampled: the rows, and the range of tasks
_GRAM_ROWS = 4096
_ATTRIBUTES = 16  # principal components of them


class Differences(NamedTuple):
    """How tasks differ.

    Attributes:
        modes: With each fold's functions and kinds, and then those of all tasks.
        gains: Each sampled task's held-out log-density, over that of the process before.
        noise: The factor on the variance of the errors that are too fine for the basis.
    """

    modes: Modes
    gains: Float[np.ndarray, " task"]
    covariance: Covariance
    others: list[LinearPrior]
    leading: Float[np.ndarray, "fold function mode"]
    mixture: Mixture
    directions: Float[np.ndarray, "attribute direction"]


@dataclass(frozen=True)
class Learner:
    """What stays the same from one round of learning to the next."""

    data: TrainingSet
    space: Space
    components: int | None

    @cached_property
    def _draws(self) -> Float[np.ndarray, "3 task"]:
        """Evenly spread numbers in (0, 1) in random order: for the fold, the sample and the kind."""
        start, n = span(len(self.data.tasks))
        ranks = np.random.default_rng(0).permuted(np.tile(np.arange(n), (2, 1)), axis=1)
        return (ranks[:, start : start + len(self.data.tasks)] + 0.5) / n, ranks[
            0, start : start + len(self.data.tasks)
        ] % FOLDS

    @cached_property
    def sampled_rows(self) -> Columns:
        tasks = self.data.tasks
        return tasks.rows.at(
            np.linspace(0, len(tasks.owner) - 1, _GRAM_ROWS).round().astype(int)
        ).columns

    @cached_property
    def gram(self) -> Float[np.ndarray, "column column"]:
        """The mean products of the basis over the training rows."""
        design = np.asarray(_design(self.data.terms, self.space.basis, self.sampled_rows), float)
        rows = len(self.data.tasks.owner)
        return total(design.T @ design * rows / _GRAM_ROWS) / span(rows)[1]

    def learn(
        self, objective: Objective, theta: np.ndarray, before: Differences | None
    ) -> Differences:
        (uniform, _), folds = self._draws
        n, rows = span(len(folds))[1], objective.rows
        share = np.clip(n * _ROWS / rows, *_TASKS) / n
        parts = regrouped([*self._batches(objective, theta, np.where(uniform < share, folds, -1))])
        power = float(Process(self.data.terms, objective.unpack(theta)[0]).scale_prior.power)
        start = (
            replace(before.covariance, noise=1.0, power=power)
            if before
            else Covariance.start(self.space.kernels, 0.3 * self.data.terms.scale_by_task, power)
        )
        covariance = learn_covariance(
            [[x for x in parts if x.fold[0] == k] for k in range(FOLDS)], start
        )
        by_fold = np.stack([prior.covariance for prior in covariance.by_fold])
        by_fold = np.concatenate([by_fold, by_fold.mean(axis=0)[None]])
        whitener = self.space.whitener
        roots, variances = _principal_roots(by_fold, whitener.T @ self.gram @ whitener)
        attributes = np.vstack([part.attributes for part in parts])
        directions = np.linalg.svd(attributes, full_matrices=False).Vh[:_ATTRIBUTES].T
        leading, rest = np.split(roots, [LEADING], axis=2)
        others = [covariance.by_fold[0]._replace(covariance=own) for own in rest @ rest.mT]
        each = [
            concatenate(*(_likelihood(x, k, leading[k], prior, directions) for x in parts))
            for k, prior in enumerate(others)
        ]
        likelihood = concatenate(*take(each, None))
        mixture, gains = learn_kinds(likelihood, self.components)
        own = 1 + self.data.terms.features
        lines = np.linalg.lstsq(self.gram[:own, :own], self.gram[:own], rcond=1e-9)[0]
        functions, kinds = (
            whitener @ roots[..., :MODES],
            _kinds(mixture, variances[:, :MODES], directions, likelihood.weight.sum(axis=1)),
        )
        modes = Modes(
            np.zeros(len(RANKS)),
            np.zeros(()),
            np.array(np.log(covariance.level + 1e-12) / 2),
            self.space.basis,
            *covariance.mean @ whitener.T,
            functions,
            kinds,
            lines,
        )
        return Differences(
            modes, covariance.held_out + gains, covariance, others, leading, mixture, directions
        )

    def assigned(
        self, found: Differences, objective: Objective, theta: np.ndarray
    ) -> tuple[Ragged, float]:
        """The tasks with their folds, and with kinds drawn from their held-out posteriors; and the
        log of the importance weight of that draw.
        """
        (_, uniform), folds = self._draws
        kinds, log_weight = np.zeros(len(folds), int), np.zeros(len(folds))
        for part in (
            self._batches(objective, theta, folds) if found.mixture.means.shape[1] > 1 else ()
        ):
            for k in np.unique(part.fold):
                batch, mixture = take(part, part.fold == k), take(found.mixture, k)
                tasks = _likelihood(batch, k, found.leading[k], found.others[k], found.directions)
                chances = log_softmax(e_step(mixture, tasks).log_joint, axis=0)
                drawn = (np.exp(chances).cumsum(axis=0)[:-1] < uniform[batch.place]).sum(axis=0)
                kinds[batch.place] = drawn
                log_weight[batch.place] = (mixture.log_weights(tasks) - chances)[
                    drawn, np.arange(len(drawn))
                ]
        tasks = self.data.tasks
        columns = tasks.rows.columns | {"fold": folds[tasks.owner], "kind": kinds[tasks.owner]}
        return replace(tasks, rows=tasks.rows._replace(columns=columns)), float(
            total(log_weight.sum())
        )

    def _batches(
        self, objective: Objective, theta: np.ndarray, folds: np.ndarray
    ) -> Iterator[Batch]:
        space = self.space
        return batches(objective, theta, space.basis, space.whitener, space.spacing, folds)


def _principal_roots(covariances: np.ndarray, gram: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Roots whose columns are the principal components over the training rows; and their variances.

    Columns of zeros make up at least `MODES` of them.
    """
    values, axes = np.linalg.eigh(covariances)
    roots = axes * np.sqrt(values.clip(0))[..., None, :]
    variances, axes = np.linalg.eigh(roots.mT @ gram @ roots)
    missing = [(0, 0), (0, max(MODES - variances.shape[1], 0))]
    return np.pad(roots @ axes[..., ::-1], [(0, 0), *missing]), np.pad(
        variances[:, ::-1].clip(0), missing
    )


def _likelihood(
    batch: Batch, fold: int, leading: np.ndarray, others: LinearPrior, directions: np.ndarray
) -> Likelihood:
    """Of the scores on the leading modes, with the other modes integrated out."""
    columns = np.concatenate(
        [batch.columns[..., :-1] @ leading, others.residuals(batch)[..., None]], axis=2
    )
    white = others.whitening(batch)[0] @ columns
    gram = white.mT @ white
    return Likelihood(
        gram[:, :-1, :-1],
        gram[:, :-1, -1],
        others.spread(batch),
        batch.attributes @ directions,
        1.0 * (batch.fold != fold),
    )


def _kinds(
    mixture: Mixture, variances: np.ndarray, directions: np.ndarray, tasks: np.ndarray
) -> Kinds:
    """Over all modes, and in order of size."""
    folds, n = mixture.means.shape[:2]
    covariances = np.tile(np.eye(MODES), (folds, n, 1, 1))
    covariances[..., :LEADING, :LEADING] = mixture.covariances
    roots = np.linalg.cholesky(covariances)
    roots = roots @ np.linalg.eigh(roots.mT * variances[:, None, None] @ roots)[1][..., ::-1]
    means, effects = (
        np.pad(x, [(0, 0), (0, 0), (0, MODES - LEADING)])
        for x in (mixture.means, directions @ mixture.effects)
    )
    return Kinds(means, roots, effects, block_diag(1.0, directions) @ mixture.logits, tasks)


@jit(0)
def _design(terms: Terms, basis: Basis, columns: Columns) -> Array:
    return basis.design(Inputs.of(terms, columns))
