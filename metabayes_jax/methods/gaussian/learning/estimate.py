"""A point estimate of a Gaussian prior, and its standard errors."""

from typing import NamedTuple, Self

import numpy as np

from ....fitting.matrices import definite_inverse, finite_differences
from ....fitting.mixed.empirical_bayes import Optimum
from ....fitting.mixed.marginal import MarginalLikelihood
from ....runtime.devices import epsilon
from ...base import Info
from ..prior import GaussianPrior

_MOST = 256  # parameters that get standard errors


class Estimate(NamedTuple):
    """A point estimate of a prior, as calibration takes it.

    Attributes:
        unit: A root of the inverse Fisher information of one row.
        likelihood, theta: The function that it maximises and where, if the method has one.
        low_rank: Whether the tasks span only some directions, as under learned features.
        tasks: How many it was learned from, if not the training tasks (as with a sampler).
    """

    prior: GaussianPrior
    info: Info
    unit: np.ndarray
    likelihood: MarginalLikelihood | None = None
    theta: np.ndarray | None = None
    low_rank: bool = False
    tasks: float | None = None

    @classmethod
    def of(cls, optimum: Optimum) -> Self:
        likelihood, theta, effects, info = optimum
        components, phi = likelihood.layout.gaussians(likelihood.scaling, theta)
        prior = GaussianPrior.of(phi, components)._replace(effects=effects)
        return cls(prior, info, likelihood.scaling.unit, likelihood, theta)

    def with_info(self, **facts: object) -> Self:
        return self._replace(info=self.info | facts)


def with_standard_errors(estimate: Estimate) -> GaussianPrior:
    """With Wald's `mean_root`. As in lme4 and metafor, the covariance is taken as known."""
    prior, likelihood, theta = estimate.prior, estimate.likelihood, estimate.theta
    if likelihood is None or theta is None or (layout := likelihood.layout).components > 1:
        return prior
    free = np.r_[: layout.size, layout.of_effects.start : len(theta)]
    if not 0 < len(free) <= _MOST:
        return prior

    def moved(x: np.ndarray) -> np.ndarray:
        whole = theta.copy()
        whole[free] = x
        return whole

    sample, at = likelihood.for_standard_errors, theta[free]
    with np.errstate(all="ignore"):
        found = finite_differences(lambda x: sample.log_posterior(moved(x))[1][free], at, epsilon())
        variances, axes = np.linalg.eigh(definite_inverse(found))
    steps = (axes * np.sqrt(np.abs(variances))).T
    thetas = np.array([theta, *map(moved, at + steps)])
    components, phis = layout.gaussians(likelihood.scaling, thetas)
    held = np.zeros((len(thetas), len(prior.params) - phis.shape[1]))  # the params of a network
    found = np.hstack([components.mean[:, 0], phis, held])
    return prior._replace(mean_root=(found[1:] - found[0]).T)
