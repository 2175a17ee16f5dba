"""Calibration: from an overconfident point estimate of a prior to one whose intervals hold.

Every method takes the same two steps.

1. Allow for the uncertainty in the prior. A Gaussian prior is averaged over the posterior of its
   parameters or, with no likelihood for those, its variance is inflated. A grid is smoothed.
2. Add tails, limited so that they do not dominate the predictive moments (`tails.py`).
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..model.program import Program
from ..priors.gaussian import GaussianPrior
from ..runtime.devices import span
from . import tails
from .empirical_bayes import Estimate
from .grid.table import LikelihoodTable
from .marginal import MAX_HESSIAN
from .posterior import averaged
from .resampling import MAX_DIMENSION
from .training import Training

_PLUG_IN = 2000  # tasks, past which the posterior is too narrow to be worth adapting under


def calibrate(
    program: Program, estimate: Estimate, training: Training, draws: int, closed_form: bool = False
) -> GaussianPrior:
    """`closed_form` says that predictions will be in closed form, and not from weighted points."""
    prior, likelihood, theta = estimate.prior, estimate.likelihood, estimate.theta
    n = estimate.tasks or training.n_tasks
    draws *= theta is not None and _worth_averaging(n, len(theta))
    if likelihood and theta is not None and len(theta) <= MAX_HESSIAN:
        with np.errstate(all="ignore"):
            prior = averaged(program, prior, likelihood, theta, draws, training.confounding)
    if not draws:
        # The mean and the variance are each estimated from n tasks.
        inflated = prior.body.root * np.sqrt(1 + 2 / max(n - 1, 2 / 3))
        prior = prior._replace(body=prior.body._replace(root=inflated))
    prior = tails.add_tails(program, prior, estimate.unit, n, estimate.low_rank, closed_form)
    body, wide = (part.standard_in_last(program.kept_size) for part in (prior.body, prior.tails))
    prior = prior._replace(body=body, tails=wide)
    return tails.limit_weights(program, prior, training.tasks, closed_form)


def calibrate_grid(
    table: LikelihoodTable, log_weights: np.ndarray, smoother: Callable[[np.ndarray], Any]
) -> tuple[np.ndarray, np.ndarray, dict[str, float]]:
    """The calibrated log-weights, those of the tail alone, and facts for `info`."""
    n = span(len(table.tasks))[1]
    weights, facts = smoother(log_weights)
    log_tail = tails.limited_grid_tail(table, weights, n)
    with np.errstate(divide="ignore"):
        log_weights = np.logaddexp(np.log(n * weights), log_tail) - np.log(n + 1)
    return log_weights, log_tail, facts | {"wide_weight": 1 / (n + 1)}


def _worth_averaging(tasks: float, parameters: int) -> bool:
    many = parameters > MAX_DIMENSION and tasks > 10 * parameters
    return tasks <= _PLUG_IN and parameters <= MAX_HESSIAN and not many
