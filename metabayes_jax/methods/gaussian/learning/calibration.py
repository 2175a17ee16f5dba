"""Calibration: from an overconfident point estimate of a prior to one whose intervals hold.

1. Allow for the uncertainty in the prior. It is averaged over the posterior of its parameters or,
   with no likelihood for those, its variance is inflated.
2. Add tails, limited so that they do not dominate the predictive moments (`tails.py`).
"""

import numpy as np

from ....fitting.mixed.marginal import MAX_HESSIAN
from ....fitting.mixed.posterior import ParameterDraws, sample_posterior
from ....fitting.mixed.resampling import MAX_DIMENSION
from ....fitting.training import Training
from ....model.program import Program
from ..prior import GaussianPrior
from . import tails
from .estimate import Estimate

_PLUG_IN = 2000  # tasks, past which the posterior is too narrow to be worth adapting under


def calibrate(
    program: Program, estimate: Estimate, training: Training, draws: int, closed_form: bool
) -> GaussianPrior:
    """`closed_form` says that predictions will be in closed form, and not from weighted points."""
    prior, likelihood, theta = estimate.prior, estimate.likelihood, estimate.theta
    n = estimate.tasks or training.tasks_so_far
    if likelihood is None or theta is None or len(theta) > MAX_HESSIAN:
        draws = 0
    else:
        narrow = n > _PLUG_IN or (len(theta) > MAX_DIMENSION and n > 10 * len(theta))
        draws = 0 if narrow else draws
        found = sample_posterior(program, likelihood, theta, draws, training.confounding)
        prior = _averaged(prior, found)
    if not draws:
        # The mean and the variance are each estimated from n tasks.
        inflated = prior.body.root * np.sqrt(1 + 2 / max(n - 1, 2 / 3))
        prior = prior._replace(body=prior.body._replace(root=inflated))
    prior = tails.add_tails(program, prior, estimate.unit, n, estimate.low_rank, closed_form)
    body, wide = (
        part.standard_in_last(program.latents.kept.size) for part in (prior.body, prior.tails)
    )
    prior = prior._replace(body=body, tails=wide)
    return tails.limit_weights(program, prior, training.tasks, closed_form)


def _averaged(prior: GaussianPrior, draws: ParameterDraws) -> GaussianPrior:
    """The prior with its sample, and as a mixture over the few draws if there are any."""
    sample, size = draws.sample, len(prior.params)
    if sample.params.shape[1] < size:  # a network's params were held fixed
        sample = sample._replace(
            params=np.tile(prior.params, (len(sample.params), 1)),
            along_slopes=np.zeros((size, size)),
            mean_slopes=np.zeros((size, sample.mean_slopes.shape[1])),
        )
    if draws.body is not None:
        prior = prior._replace(body=draws.body, param_draws=draws.params)
    if prior.effects is not None and draws.effects is not None:
        prior = prior._replace(effects=prior.effects._replace(draws=draws.effects))
    return prior._replace(sample=sample)
