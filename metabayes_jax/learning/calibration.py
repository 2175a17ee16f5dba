"""Calibration: from an overconfident point estimate of a prior to one whose intervals hold.

Every method takes the same two steps.

1. Allow for the uncertainty in the prior. A Gaussian prior is averaged over the posterior of its
   parameters or, with no likelihood for those, its variance is inflated. A grid is smoothed.
2. Add tails, limited so that they do not dominate the predictive moments (`tails.py`).
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from scipy.special import logsumexp, softmax

from ..model.program import Program
from ..priors.gaussian import GaussianPrior
from ..runtime.devices import span
from . import tails
from .bfgs import definite_inverse
from .empirical_bayes import Estimate
from .grid.table import LikelihoodTable
from .marginal import MAX_HESSIAN, MarginalLikelihood
from .standard_errors import posterior_root, with_standard_errors
from .training import Training

_ASYMPTOTIC = 200  # tasks, past which the posterior of `theta` is taken to be Gaussian
_PLUG_IN = 2000  # tasks, past which it is too narrow to be worth drawing from
_BATCH = 512
_ROUNDS = 4
_PROPOSAL_DF = 6  # of the Student-t proposal
_MAX_DIMENSION = 60  # past this many parameters, importance weights degenerate


def calibrate(
    program: Program, estimate: Estimate, training: Training, draws: int, closed_form: bool = False
) -> GaussianPrior:
    """`closed_form` says that predictions will be in closed form, and not from weighted points."""
    prior, likelihood, theta = estimate.prior, estimate.likelihood, estimate.theta
    n = estimate.tasks or training.n_tasks
    if likelihood and theta is not None and _worth_averaging(n, len(theta)):
        # A multivariate normal over rows takes time cubic in their number.
        cost = training.task_size**2 if program.series and program.series.joint else 1.0
        draws = draws if n <= _ASYMPTOTIC else min(draws, 16)
        prior = _averaged(prior, likelihood, theta, draws, cost)
    else:
        # The mean and the variance are each estimated from n tasks.
        prior = with_standard_errors(estimate)
        inflated = prior.body.root * np.sqrt(1 + 2 / max(n - 1, 2 / 3))
        prior = prior._replace(body=prior.body._replace(root=inflated))
    prior = tails.add_tails(program, prior, estimate.unit, n, estimate.low_rank)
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
    """Each parameter costs a pass over the tasks."""
    many = parameters > _MAX_DIMENSION and tasks > 10 * parameters
    return tasks <= _PLUG_IN and parameters <= MAX_HESSIAN and not many


def _averaged(
    prior: GaussianPrior, likelihood: MarginalLikelihood, mode: np.ndarray, draws: int, cost: float
) -> GaussianPrior:
    """The prior as a mixture over draws from the posterior of `theta`. `cost` is a row's."""
    small = likelihood.tasks <= _ASYMPTOTIC and cost * likelihood.totals(mode).rows <= 50_000
    with np.errstate(all="ignore"):
        sample = likelihood.subsample or likelihood
        sample = sample if sample.tasks >= 4 * len(mode) else likelihood
        covariance = definite_inverse(sample.curvature(mode))
        density = likelihood.log_posteriors if small else None
        thetas, *weighted = importance_resample(mode, covariance, density, draws)
        prior = prior._replace(mean_root=posterior_root(likelihood, *weighted))
    each = [likelihood.form.gaussians(likelihood.scaling, theta) for theta in thetas]
    body, phis = jax.tree.map(lambda *leaves: np.stack(leaves), *each)
    body = body._replace(log_weights=body.log_weights - np.log(draws))
    if prior.effects is not None:
        unit = likelihood.scaling.unit[:, : likelihood.form.size]
        effects = np.stack([likelihood.form.effects(theta) @ unit.T for theta in thetas])
        prior = prior._replace(effects=prior.effects._replace(draws=effects))
    return prior._replace(body=body, param_draws=phis if phis.size else None)


def importance_resample(
    mode: np.ndarray,
    covariance: np.ndarray,
    log_density: Callable[[np.ndarray], np.ndarray] | None,
    n: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """`n` draws; and a larger sample with its weights. Without `log_density`, they are of the
    Gaussian at the mode.
    """
    random, size = np.random.default_rng(0), len(mode)
    sd = np.sqrt(np.diag(covariance))
    root = sd[:, None] * np.linalg.cholesky(covariance / sd / sd[:, None] + 1e-10 * np.eye(size))
    if log_density is None or size > _MAX_DIMENSION:
        draws = mode + _balanced(random, n // 2, size) @ root.T
        points = mode + _balanced(random, max(_BATCH // 2, size), size) @ root.T
        return draws, points, np.ones(len(points))
    # Adaptive multiple importance sampling, in whitened coordinates: each round's proposal has
    # the moments of all draws so far, and every draw is weighted against all proposals.
    proposals, points, densities = [(np.zeros(size), np.eye(size))], np.zeros((0, size)), []
    for _ in range(_ROUNDS):
        centre, factor = proposals[-1]
        half = random.normal(size=(_BATCH // 2, size))
        half /= np.sqrt(random.chisquare(_PROPOSAL_DF, (len(half), 1)) / _PROPOSAL_DF)
        fresh = centre + np.vstack([half, -half]) @ factor.T
        points = np.vstack([points, fresh])
        densities.append(
            np.nan_to_num(log_density(mode + fresh @ root.T), nan=-np.inf, posinf=-np.inf)
        )
        proposed = logsumexp([_log_student(points, *proposal) for proposal in proposals], axis=0)
        weights = _tempered(np.concatenate(densities) - proposed, n / 2)
        if 1 / (weights @ weights) > 4 * n:
            break
        shrinkage = 1 / (1 + 2 * size * (weights @ weights))
        spread = np.atleast_2d(np.cov(points.T, aweights=weights, ddof=0))
        spread = shrinkage * spread + (1 - shrinkage) * factor @ factor.T
        proposals.append((weights @ points, np.linalg.cholesky(spread)))
    return mode + _resample(points, weights, n, random) @ root.T, mode + points @ root.T, weights


def _balanced(random: np.random.Generator, pairs: int, size: int) -> np.ndarray:
    """Antithetic draws of a standard normal, whose covariance is as near to exact as can be."""
    left, _, right = np.linalg.svd(random.normal(size=(pairs, size)), full_matrices=False)
    half = left @ right * np.sqrt(max(pairs, size))
    return np.vstack([half, -half])


def _log_student(points: np.ndarray, centre: np.ndarray, factor: np.ndarray) -> np.ndarray:
    distance = (np.linalg.solve(factor, (points - centre).T) ** 2).sum(axis=0)
    tail = (_PROPOSAL_DF + len(centre)) / 2 * np.log1p(distance / _PROPOSAL_DF)
    return -tail - np.log(np.diag(factor)).sum()


def _tempered(log_weights: np.ndarray, least: float) -> np.ndarray:
    """Weights flattened just enough to leave an effective sample of `least`."""
    for power in 0.85 ** np.arange(40):
        weights = softmax(power * log_weights)
        if weights @ weights < 1 / least:
            break
    return weights


def _resample(
    points: np.ndarray, weights: np.ndarray, n: int, random: np.random.Generator
) -> np.ndarray:
    """Of many systematic resamples, the one that best keeps the means and variances."""
    centred = points - weights @ points
    standard = centred / np.sqrt(weights @ centred**2)
    features = np.hstack([standard, (standard**2 - 1) / 2])
    order = np.argsort(random.random((200, len(points))), axis=1)
    # Each row of the running total spans one unit, so one search serves all resamples.
    marks = (np.arange(n * len(order)) + 0.5) / n
    picks = order.ravel()[np.searchsorted(np.cumsum(weights[order]), marks)].reshape(-1, n)
    return points[picks[np.argmin((features[picks].mean(axis=1) ** 2).sum(axis=1))]]
