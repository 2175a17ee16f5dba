"""A point estimate of a Gaussian prior."""

from typing import NamedTuple

import numpy as np

from ....fitting.gaussians import Gaussians
from ....fitting.mixed.empirical_bayes import find_optimum
from ....fitting.mixed.marginal import Evidence, MarginalLikelihood
from ....fitting.training import Training
from ....kernels.axes import AnyArray
from ...base import Info
from ..prior import GaussianPrior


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


def estimate_prior(
    likelihood: MarginalLikelihood,
    training: Training,
    fallback: Evidence | None = None,
    mixture: Gaussians | None = None,
    phi: AnyArray | None = None,
) -> Estimate:
    """The prior of highest marginal likelihood. The arguments are as for `find_optimum`."""
    likelihood, theta, effects, info = find_optimum(likelihood, training, fallback, mixture, phi)
    components, phi = likelihood.layout.gaussians(likelihood.scaling, theta)
    prior = GaussianPrior.of(phi, components)._replace(effects=effects)
    return Estimate(prior, info, likelihood.scaling.unit, likelihood, theta)
