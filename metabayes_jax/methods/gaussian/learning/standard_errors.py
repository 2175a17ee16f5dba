"""Standard errors for the mean of a Gaussian prior, and for its params."""

import numpy as np

from ....fitting.matrices import definite_inverse, finite_differences
from ....runtime.devices import epsilon
from ..prior import GaussianPrior
from .estimate import Estimate

_MOST = 256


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
    found = np.hstack([components.mean[:, 0], phis])
    return prior._replace(mean_root=(found[1:] - found[0]).T)
