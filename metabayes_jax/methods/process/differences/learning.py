"""From the residuals of a fitted process to modes and kinds: for each fold, and for all tasks."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int
from scipy.special import log_softmax

from ....data.tasks import Ragged
from ....kernels.axes import take
from ....model.terms import Terms
from ....runtime.compilation import jit
from ....runtime.devices import agreed, span, total
from ..components import Modes, ScaleCoupling
from ..components.basis import Basis
from ..components.modes import RANKS
from ..inputs import Columns, Inputs, TrainingSet
from ..maximum import Maximum
from ..process import find
from .covariance import FOLDS, Covariance, learn_covariance
from .kernels import Space
from .kinds import Mixture, e_step, learn_kinds
from .scores import Scores
from .whitening import batches, regrouped

_ROWS, _TASKS = 32_768, (64, 2048)  # a larger table is sampled: the rows, and the range of tasks
# The level starts small, since kinds cannot differ in what it takes from the modes.
_LEVEL_VARIANCE, _LEAST_VARIANCE = 1e-3, 1e-12


class Differences(NamedTuple):
    """How tasks differ.

    Attributes:
        modes: With each fold's functions and kinds, and then those of all tasks.
        gains: Each sampled task's held-out log-density, over that of the process before.
        pooled: As for `Learner.learn`.
    """

    modes: Modes
    gains: Float[np.ndarray, " task"]
    covariance: Covariance
    scores: Scores
    mixture: Mixture
    pooled: bool

    @property
    def kinds(self) -> int:
        return self.mixture.means.shape[1]


@dataclass(frozen=True)
class Learner:
    """What stays the same from round to round. `kinds` is their number, if it is given."""

    data: TrainingSet
    space: Space
    kinds: int | None

    def learn(self, fitted: Maximum, *, pooled: bool = False) -> Differences:
        """From the residuals of `fitted`, whose own modes are ignored.

        If `pooled`, the attributes bear on the scores and the kinds alone, and a task's scale on
        its noise alone.
        """
        terms, whitener = self.data.terms, self.space.whitener
        n = span(len(self.data.tasks))[1]
        sampled = self._ranks[0] < np.clip(n * _ROWS / fitted.whole.objective.rows, *_TASKS)
        parts = regrouped(
            [*batches(fitted.whole, self.space, np.where(sampled, self._folds, -1), pooled)]
        )
        coupling = find(fitted.components, ScaleCoupling)
        power = float(coupling.power) if coupling else 0.0
        if not (scaled := not pooled and terms.scale_by_task):
            parts = [x._replace(log_scale=0 * x.rows, expected_log_scale=0 * x.rows) for x in parts]
        start = Covariance.start(self.space.kernels, scaled * _LEVEL_VARIANCE, scaled * power)
        covariance = learn_covariance(parts, start)
        gram = whitener.T @ self._averages[0] @ whitener
        scores = Scores.of(covariance, gram, parts, self.space.modes)
        tasks = scores.likelihoods(parts)
        mixture, posterior, gains = learn_kinds(tasks, self.kinds)
        mean, scaled_mean = covariance.mean @ whitener.T
        modes = Modes(
            log_factors=np.zeros(len(RANKS)),
            scaled_logit=np.zeros(()),
            log_level_sd=np.array(np.log(covariance.level + _LEAST_VARIANCE) / 2),
            basis=self.space.basis,
            mean=mean,
            scaled_mean=scaled_mean,
            functions=whitener @ scores.modes,
            kinds=scores.kinds(mixture, tasks, posterior),
            lines=self._averages[1],
        )
        return Differences(
            *agreed((modes, covariance.held_out + gains)), covariance, scores, mixture, pooled
        )

    def assigned(self, found: Differences, fitted: Maximum) -> tuple[Ragged, float]:
        """The tasks with their folds, and with kinds drawn from their held-out posteriors; and the
        log of the importance weight of that draw.
        """
        tasks, several = self.data.tasks, found.kinds > 1
        uniform = (self._ranks[1] + 0.5) / span(len(tasks))[1]
        kinds, log_weight = np.zeros(len(tasks), int), np.zeros(())
        for part in batches(fitted.whole, self.space, self._folds, found.pooled) if several else ():
            for fold in np.unique(part.fold):
                batch, mixture = take(part, part.fold == fold), take(found.mixture, fold)
                likelihood = found.scores.likelihood(batch, fold)
                chances = log_softmax(e_step(mixture, likelihood).log_joint, axis=0)
                drawn = (np.exp(chances).cumsum(axis=0)[:-1] < uniform[batch.place]).sum(axis=0)
                ratios = mixture.log_weights(likelihood) - chances
                log_weight += ratios[drawn, np.arange(len(drawn))].sum()
                kinds[batch.place] = drawn
        columns = {"fold": self._folds[tasks.owner], "kind": kinds[tasks.owner]}
        return tasks.with_columns(columns), float(total(log_weight))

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
    def _averages(self) -> tuple[np.ndarray, np.ndarray]:
        """Over the training rows: the mean products of the basis, and its `Modes.lines`."""
        found = _means(self.data.terms, self.space.basis, self.data.spaced_rows)
        share = (rows := len(self.data.tasks.owner)) / span(rows)[1]
        gram, products, squares = total(tuple(share * np.asarray(x, float) for x in found))
        return gram, np.vstack([gram[0], products / np.maximum(squares, 1e-12)[:, None]])


@jit(0)
def _means(terms: Terms, basis: Basis, columns: Columns) -> tuple[Array, Array, Array]:
    """The mean products of the basis; and the two means whose ratio is each feature's slope.

    A slope compares each row with itself at another row's value of that feature. Least squares
    would give a slope to a feature that has no effect, by its chance correlation with the others.
    """
    x = Inputs.of(terms, columns)
    design, other = basis.design(x), np.random.default_rng(0).permutation(len(x.time))

    def slope(chosen: Array) -> tuple[Array, Array]:
        features = jnp.where(chosen, x.features[other], x.features)
        moved = x._replace(features=features, time=features[:, 0] if terms.time else x.time)
        change = (features - x.features).sum(axis=1)
        return change @ (basis.design(moved) - design) / len(change), (change**2).mean()

    products, squares = jnp.zeros((0, design.shape[1])), jnp.zeros(0)
    if terms.features:
        products, squares = jax.lax.map(slope, jnp.eye(terms.features, dtype=bool))
    return design.T @ design / len(design), products, squares
