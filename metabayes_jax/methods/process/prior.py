"""What the fit of a Gaussian process learns."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from ...distributions.box_cox import BoxCox
from ...kernels.axes import AnyArray, concatenate, namespace, take
from .components import LogTransform, Modes, VarianceKinds
from .components.base import Components
from .levels import Levels
from .process import find
from .task_means import TaskMeans

SCORES = np.linspace(-4.0, 4.0, 33)


class SharedWeights(NamedTuple):
    """The Gaussian posterior of `beta`."""

    mean: Float[AnyArray, "*draw weight"]
    root: Float[AnyArray, "*draw weight weight"]


class Uncertainty(NamedTuple):
    """The posterior of the hyperparameters and then `phi`, as one vector: a Gaussian copula.

    Attributes:
        root: Of the correlation matrix.
        quantiles: Of each coordinate, at the normal quantiles `SCORES`.
    """

    root: Float[AnyArray, "coordinate coordinate"]
    quantiles: Float[AnyArray, "coordinate score"]

    def quantiles_at(self, scores: np.ndarray) -> Float[np.ndarray, "score coordinate"]:
        """For some of `SCORES`."""
        return np.asarray(self.quantiles)[:, np.searchsorted(SCORES, scores - 1e-9)].T

    def at(
        self, standard: Float[AnyArray, "draw coordinate"]
    ) -> Float[AnyArray, "draw coordinate"]:
        """Draws, from standard normal ones."""
        xp, step = namespace([self.root, standard]), SCORES[1] - SCORES[0]
        place = xp.clip((standard @ self.root.T - SCORES[0]) / step, 0, len(SCORES) - 1.001)
        whole, coordinate = place.astype(int), np.arange(len(self.root))
        below, above = (self.quantiles[coordinate, whole + i] for i in (0, 1))
        return below + (place - whole) * (above - below)


class PointEstimate(NamedTuple):
    """The hyperparameters at their mode, as one vector; and what a prior has under each draw."""

    hyperparameters: Float[AnyArray, " coordinate"]
    weights: SharedWeights
    projection: Float[AnyArray, "1 weight weight"] | None


class ProcessPrior(NamedTuple):
    """`components` and `weights` are led by draws from the hyperparameters' posterior.

    Attributes:
        params: The program's `phi`.
        tail: The prior weight of much wider coefficients. None if the prior is not calibrated, and
            so makes no allowance for unusual tasks.
        mean_root: Under maximum likelihood, the root that `weights` would have if the fixed
            effects were not taken as known.
        uncertainty: None in older files.
        ceiling: Under a logarithm, the linear predictor above which forecasts rise only linearly.
        projection: For `Curves`, what each weight adds to the best linear fit to the shared curve
            over the training rows. Older files report the linear weights alone.
        over_tasks: With modes, the weights to report. `weights` hold each task's kind fixed, and so
            are no effects over all tasks. These have the mean intercept and slopes with what the
            modes add, and otherwise the `projected_weights` of the stationary fit.
        stationary: With modes or kinds, the fit before them. It is the prior of a task of a new
            kind, for which a calibrated prior allows.
        point_estimate: If there are several draws. Learning further starts from it.
    """

    params: Float[AnyArray, " param"]
    components: Components
    weights: SharedWeights
    levels: Levels
    tail: AnyArray | None = None
    means: TaskMeans | None = None
    mean_root: Float[AnyArray, "weight weight"] | None = None
    uncertainty: Uncertainty | None = None
    ceiling: AnyArray | None = None
    projection: Float[AnyArray, "draw weight weight"] | None = None
    over_tasks: SharedWeights | None = None
    stationary: "ProcessPrior | None" = None
    point_estimate: PointEstimate | None = None

    @property
    def draws(self) -> int:
        return len(self.weights.mean)

    @property
    def counts(self) -> Float[AnyArray, " kind"] | None:
        """How many training tasks are of each kind. None if tasks differ in neither way."""
        if modes := find(self.components, Modes):
            return modes.kinds.counts[0, 0]
        kinds = find(self.components, VarianceKinds)
        return kinds.counts[0] if kinds else None

    @property
    def kinds(self) -> int:
        """How many kinds of task it has."""
        return 1 if self.counts is None else len(self.counts)

    @property
    def members(self) -> tuple[Int[np.ndarray, " member"], Int[np.ndarray, " member"]]:
        """The draw and the kind of each member of the mixture, as in `with_stationary`."""
        size = self.draws * self.kinds + (self.stationary is not None)
        return np.divmod(np.arange(size), self.kinds)

    @property
    def with_stationary(self) -> "ProcessPrior":
        """With any stationary fit as one more draw."""
        if self.stationary is None:
            return self
        both = ((x.components, x.weights, x.projection) for x in (self, self.stationary))
        components, weights, projection = concatenate(*both)
        return self._replace(components=components, weights=weights, projection=projection)

    @property
    def logarithm(self) -> BoxCox | None:
        """The centre and unit of the target's transformation, which all draws have in common."""
        transform = find(self.components, LogTransform)
        return take(transform.logarithm, 0) if transform else None

    @property
    def projected_weights(self) -> SharedWeights:
        """With the linear part of the shared curve counted among the linear terms."""
        if (projection := self.projection) is None:
            return self.weights
        mean, root = self.weights
        moved = (projection @ mean[..., None])[..., 0]
        return SharedWeights(mean + moved, root + projection @ root)

    @property
    def reported_weights(self) -> SharedWeights:
        return self.over_tasks or self.projected_weights
