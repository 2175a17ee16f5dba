"""The modes of a learned covariance, and each task's likelihood of its scores on them."""

from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float
from scipy.linalg import block_diag
from scipy.special import softmax

from ....kernels.axes import concatenate, take
from ..components.modes import Kinds
from .covariance import Covariance
from .expectation import LinearPrior
from .kinds import LEADING, Likelihood, Mixture, Posterior
from .whitening import Batch

_DIRECTIONS = 16


class Scores(NamedTuple):
    """For each fold, and then for all tasks.

    Attributes:
        modes: The covariance's principal components over the training rows, at one SD each.
        variances: What each explains of those rows.
        others: The prior without its `LEADING` modes.
        directions: The attributes' principal components, which stand in for them.
    """

    modes: Float[np.ndarray, "fold function mode"]
    variances: Float[np.ndarray, "fold mode"]
    others: list[LinearPrior]
    directions: Float[np.ndarray, "attribute direction"]

    @classmethod
    def of(cls, covariance: Covariance, gram: np.ndarray, batches: list[Batch], n: int) -> Self:
        """`n` modes. `gram` has the functions' mean products. All tasks get the folds' mean."""
        by_fold = np.stack([prior.covariance for prior in covariance.by_fold])
        values, axes = np.linalg.eigh(np.vstack([by_fold, by_fold.mean(axis=0)[None]]))
        roots = axes * np.sqrt(values.clip(0))[:, None]
        roots = np.pad(roots, [(0, 0), (0, 0), (0, max(n - len(gram), 0))])
        variances, axes = np.linalg.eigh(roots.mT @ gram @ roots)
        roots, variances = roots @ axes[..., ::-1], variances[:, ::-1].clip(0)
        rest = roots[..., LEADING:]
        others = [covariance.by_fold[0]._replace(covariance=own) for own in rest @ rest.mT]
        attributes = np.vstack([batch.attributes for batch in batches])
        directions = np.linalg.svd(attributes, full_matrices=False).Vh[:_DIRECTIONS].T
        return cls(roots[..., :n], variances[:, :n], others, directions)

    def likelihood(self, batch: Batch, fold: int) -> Likelihood:
        """Of the scores on a fold's leading modes, with its other modes integrated out."""
        others, design = self.others[fold], batch.design @ self.modes[fold, :, :LEADING]
        white = others.whitening(batch)[0] @ np.dstack([design, others.residuals(batch)])
        gram, attributes = white.mT @ white, batch.attributes @ self.directions
        learned_from = 1.0 * (batch.fold != fold)
        precision, linear = gram[:, :-1, :-1], gram[:, :-1, -1]
        return Likelihood(precision, linear, others.spread(batch), attributes, learned_from)

    def likelihoods(self, batches: list[Batch]) -> Likelihood:
        """Led by fold and task."""
        folds = range(len(self.modes))
        each = [concatenate(*(self.likelihood(batch, k) for batch in batches)) for k in folds]
        return concatenate(*take(each, None))

    def kinds(self, mixture: Mixture, tasks: Likelihood, found: Posterior) -> Kinds:
        """A mixture for the leading modes, as one for all modes and all attributes."""
        n = self.modes.shape[-1]
        covariances = np.tile(np.eye(n), (*mixture.means.shape[:2], 1, 1))
        covariances[..., :LEADING, :LEADING] = mixture.covariances
        roots = np.linalg.cholesky(covariances)
        explained = roots.mT * self.variances[:, None, None] @ roots
        roots = roots @ np.linalg.eigh(explained)[1][..., ::-1]
        padding = [(0, 0), (0, 0), (0, n - LEADING)]
        means = np.pad(mixture.means, padding)
        effects = np.pad(self.directions @ mixture.effects, padding)
        logits = block_diag(1.0, self.directions) @ mixture.logits
        counts = (softmax(found.log_joint, axis=1) * tasks.weight[:, None]).sum(axis=2) + 0.5
        return Kinds(means, roots, effects, logits, counts)
