"""The learned covariance between tasks: its modes of variation, and the kinds of task."""

from dataclasses import replace
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from ....kernels.axes import AnyArray, take
from ..inputs import Inputs, TrainingSet
from .base import Component, Extrapolation, hyperparameter
from .basis import Basis
from .kernels import FURTHEST_INPUT

RANKS = (1, 4, 16)  # at which a mode's SD has a factor of its own
# The scaled mean and the level are small columns of the own design, with loadings that undo that.
_SMALL = 0.01
_IN_BASIS = "mean", "scaled_mean", "functions"


class Kinds(NamedTuple):
    """A Gaussian mixture for a task's scores on the modes.

    Attributes:
        roots: Of each kind's covariance, with columns in order of the variance that they explain.
        effects: Of each attribute on the mean of the scores.
        logits: Of the kinds' weights: the intercept, and then each attribute's slope.
        counts: How many of the training tasks are of each kind.
    """

    means: Float[AnyArray, "*fold kind mode"]
    roots: Float[AnyArray, "*fold kind mode mode"]
    effects: Float[AnyArray, "*fold attribute mode"]
    logits: Float[AnyArray, "*fold 1+attribute kind"]
    counts: Float[AnyArray, "*fold kind"]

    def log_weights(self, attributes: Array, known: Array | bool) -> Float[Array, " kind"]:
        """The chance of each kind before any row is seen, if the attributes are `known` or not."""
        logits = self.logits[0] + attributes @ self.logits[1:]
        return jax.nn.log_softmax(jnp.where(known, logits, jnp.log(self.counts)))

    def padded(self, n: int) -> Self:
        """With the last kind repeated until there are `n`, so that one compilation serves all."""
        index = np.minimum(np.arange(n), self.logits.shape[-1] - 1)
        means, roots, counts = take((self.means, self.roots, self.counts), np.s_[:, index])
        return type(self)(means, roots, self.effects, self.logits[..., index], counts)


class Modes(Component):
    """Each task's departure as a sum of learned functions, and the fine detail of the shared mean.

    While the other hyperparameters are fitted, each task has the modes of its `Inputs.fold`,
    which were learned without it. A fitted prior has one fold, learned from all tasks.

    Attributes:
        log_factors: On the SDs of the modes at `RANKS`. Those between are interpolated.
        mean: What the shared mean gains, in the basis.
        scaled_mean: What it gains for each unit of `s^power`, in the basis.
        scaled_logit: Of half the factor on that, which is bounded as no task is held out from it.
        log_level_sd: Of a level that does not grow with the task's scale.
        functions: The modes, in the basis. Each has the size of one SD between tasks.
        lines: The intercept and slopes of each function of the basis, over the training rows.
    """

    log_factors: AnyArray = hyperparameter("mode_sd", sd=0.4)
    scaled_logit: AnyArray = hyperparameter("scaled_mean", sd=1.0)
    log_level_sd: AnyArray = hyperparameter("level_sd", sd=1.0)
    basis: Basis
    mean: Float[AnyArray, " function"]
    scaled_mean: Float[AnyArray, " function"]
    functions: Float[AnyArray, "fold function mode"]
    kinds: Kinds
    lines: Float[AnyArray, "coefficient function"]

    @classmethod
    def start(cls, data: TrainingSet) -> None:
        """The modes are learned from the residuals of the other components."""

    def offset(self, x: Inputs) -> Array:
        functions, kinds = self._of_fold(x)
        scores = kinds.means[x.kind[0]] + attribute_values(x)[0] @ kinds.effects
        return self.basis.design(x) @ (self.typical_mean + functions @ scores)

    def extrapolation(self, x: Inputs) -> Extrapolation:
        """An unseen level of an attribute moves the scores as one of the known levels would."""
        functions, kinds = self._of_fold(x)
        root = jnp.linalg.qr(jnp.sqrt(x.attribute_uncertainty()[0])[:, None] * kinds.effects, "r")
        return Extrapolation(x.no_columns, self.basis.design(x) @ (functions @ root.T))

    def own_design(self, x: Inputs) -> Array:
        functions, kinds = self._of_fold(x)
        return self.basis.design(x) @ self.own_functions(functions, kinds.roots[x.kind[0]])

    def own_functions(
        self, functions: AnyArray, root: AnyArray
    ) -> Float[Array, "function coefficient"]:
        """In the basis: the modes of a kind with this `root`, the scaled mean, and the level."""
        level = jnp.exp(self.log_level_sd) * (np.arange(len(self.mean)) == 0)
        modes = functions @ (root * self.factors)
        return jnp.column_stack([modes, _SMALL * self._scaled, _SMALL * level])

    @property
    def loadings(self) -> Float[np.ndarray, "2 coefficient"]:
        """Of the scaled mean and of the level, on the columns of `own_design`."""
        return np.eye(self.functions.shape[-1] + 2)[-2:] / _SMALL

    @property
    def typical_mean(self) -> Float[Array, " function"]:
        """What the shared mean gains for a task of scale 1."""
        return self._scaled + self.mean

    @property
    def _scaled(self) -> Float[Array, " function"]:
        return 2 * jax.nn.sigmoid(self.scaled_logit) * self.scaled_mean

    @property
    def factors(self) -> Float[Array, " mode"]:
        ranks = np.log(np.arange(1, self.functions.shape[-1] + 1))
        return jnp.exp(jnp.interp(ranks, np.log(RANKS), self.log_factors))

    def pooled_root(self) -> Float[Array, "function column"]:
        """In the basis, a root of the covariance of all kinds together."""
        kinds = take(self.kinds, 0)
        shares = kinds.counts / kinds.counts.sum()
        apart = (kinds.means - shares @ kinds.means)[..., None]
        roots = jnp.concatenate([kinds.roots * self.factors, apart], axis=2)
        return self.functions[0] @ jnp.hstack(jnp.sqrt(shares)[:, None, None] * roots)

    def mean_line(self) -> tuple[Array, Array]:
        """What it adds to the tasks' mean intercept and slopes; and a root of that mean's error."""
        kinds = take(self.kinds, 0)
        scores = kinds.counts @ kinds.means / (tasks := kinds.counts.sum())
        mean = self.typical_mean + self.functions[0] @ scores
        return jnp.dot(self.lines, mean), self.lines @ self.pooled_root() / jnp.sqrt(tasks)

    def linearised(self) -> Self:
        """With each function replaced by its line."""
        lines = jnp.pad(self.lines, [(0, len(self.mean) - len(self.lines)), (0, 0)])
        return replace(self, **{name: lines @ getattr(self, name) for name in _IN_BASIS})

    def without_effect(self) -> Self:
        zeros = {name: 0 * getattr(self, name) for name in _IN_BASIS}
        return replace(self, log_level_sd=self.log_level_sd - np.inf, **zeros)

    def _of_fold(self, x: Inputs) -> tuple[Array, Kinds]:
        return jax.tree.map(lambda leaf: jnp.asarray(leaf)[x.fold[0]], (self.functions, self.kinds))


def attribute_values(x: Inputs) -> Float[Array, "row attribute"]:
    return jnp.clip(x.attribute_design(centred=True), -FURTHEST_INPUT, FURTHEST_INPUT)
