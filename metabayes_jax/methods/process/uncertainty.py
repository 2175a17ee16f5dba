"""The posterior of a Gaussian process's hyperparameters, and draws of the prior from it.

Laplace's approximation gives their correlations. The posterior of an SD is far from normal when few
tasks or levels show it, so the objective is also followed outwards along the line on which the
others keep their conditional means, as in INLA (Martins et al., 2013).
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import jax
import numpy as np
from scipy.special import ndtr

from ...fitting.mixed.hyperprior import PARAM_SCALE
from ...model.terms import Terms
from ...runtime.devices import agreed
from .components import LogTransform
from .components.base import Components
from .hyperprior import FURTHEST, Hyperprior, with_vector
from .levels import effect_of_levels
from .objective import Objective
from .prior import SCORES, SharedWeights, Uncertainty
from .process import Process

_DRAWS = 8
_MOST_FOLLOWED = 16
_NEARLY_NORMAL = 0.1  # the posterior SD of a log SD, below which it is taken to be normal
_JOINTLY = (4, 16)  # a longer array of hyperparameters is moved in one step; one of SDs likewise
_STEP, _PARAM_STEP, _SWEEPS = 0.05, 0.1, 5
_TRIES, _REACH = 12, 3.2  # on each side of the mode; and how many SDs are far enough

Drop = Callable[[float], float]  # of the log-density, at a distance from the mode


def uncertainty(
    objective: Objective, theta: np.ndarray, *, calibrated: bool, thorough: bool
) -> tuple[Uncertainty, Uncertainty]:
    """For reports, and for predictions. Unless `calibrated`, the quantiles of an SD are those of a
    profile-likelihood interval.

    The parts of a task's noise trade off along a curved ridge, which a copula cannot follow: its
    draws would have too little noise in all. So for predictions those parts stay normal.
    """
    prior, top = objective.problem.hyperprior, objective(theta)
    size, log_sd_of = len(prior.scales), np.array([c.log_sd_of for c in prior.coordinates])
    within, between = (np.flatnonzero(log_sd_of == k) for k in ("within tasks", "between tasks"))
    scales = np.append(prior.scales, np.full(len(objective.phi), PARAM_SCALE))
    curvature, free = _curvature(objective, theta, top[1][:size], thorough)
    of_levels = _level_drops(objective, theta)
    for i, drop in of_levels.items():
        curvature[i] = curvature[:, i] = 0.0
        curvature[i, i] = (drop(_STEP) + drop(-_STEP)) / _STEP**2
    # The posterior is taken to be no wider than the hyperprior.
    values, axes = np.linalg.eigh(curvature * scales * scales[:, None])
    covariance = agreed((axes / np.maximum(values, 1.0)) @ axes.T * scales * scales[:, None])
    sd = np.sqrt(np.diag(covariance))
    offsets = (normal := np.outer(sd * free, SCORES)).copy()

    def along(i: int, distance: float) -> float:
        moved = theta[:size] + distance * covariance[:size, i] / sd[i] ** 2
        trial = np.append(moved.clip(-FURTHEST - 1, None), theta[size:])
        return top[0] - replace(objective)(trial)[0]

    for i in [i for i in (*within, *between) if sd[i] > _NEARLY_NORMAL][:_MOST_FOLLOWED]:
        distances, scores = _profile(of_levels.get(i, partial(along, i)), sd[i])
        offsets[i] = _quantiles(distances, scores, calibrated)
    values, axes = np.linalg.eigh(covariance / sd / sd[:, None])
    mode = np.append(prior.origin + theta[:size], objective.phi)
    root = (axes * np.sqrt(values.clip(0))) @ axes.T
    normal[between] = offsets[between]
    return Uncertainty(root, mode[:, None] + offsets), Uncertainty(root, mode[:, None] + normal)


def draws(
    objective: Objective, mode: np.ndarray, spread: Uncertainty
) -> tuple[Components, SharedWeights]:
    """Antithetic draws, and the weights' posterior under each.

    If times have effects, the weights stay as at the mode. Only there do the errors of the two
    cancel.
    """
    half = np.random.default_rng(0).choice([-1.0, 1.0], (_DRAWS // 2, len(spread.root)))
    prior, each = objective.problem.hyperprior, []
    size, held = len(prior.origin), held_with_weights(objective.problem.terms, prior)
    for theta in agreed(spread.at(np.vstack([half, -half]))[:, :size] - prior.origin):
        if objective.problem.terms.sparse:
            theta = np.append(np.where(held, mode[:size], theta), mode[size:])
        else:
            theta = theta if np.isfinite(objective(theta)[0]) else mode
            objective.solve(theta)
        each.append((objective.unpack(theta)[0], objective.solved.weights))
    return jax.tree.map(lambda *leaves: np.stack(leaves), *jax.device_get(each))


def held_with_weights(terms: Terms, prior: Hyperprior) -> np.ndarray:
    """The hyperparameters that would change what the shared weights mean: those of their bases,
    and those of the target's transform if there are levels, whose effects cannot follow it.
    """
    return prior.of_components(
        lambda part: part.fits_basis or (bool(terms.sparse) and isinstance(part, LogTransform))
    )


def _curvature(
    objective: Objective, theta: np.ndarray, gradient: np.ndarray, thorough: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Minus the Hessian in the hyperparameters and `phi`; and which of them the objective has."""
    prior, phi = objective.problem.hyperprior, objective.phi
    size, coordinates = len(prior.scales), prior.coordinates
    rows, known = np.zeros((2, size + len(phi), size + len(phi)))
    steps = np.minimum(_STEP * prior.scales, (200 / objective.rows) ** 0.5 / 4)
    for declared in dict.fromkeys(coordinates):
        own = np.flatnonzero([coordinate == declared for coordinate in coordinates])
        jointly = not thorough and len(own) > _JOINTLY[declared.log_sd_of is not None]
        for at in [own] if jointly else own[:, None]:
            move = np.zeros(len(theta))
            move[at] = steps[at] * (-1.0) ** np.arange(len(at))
            change = gradient - replace(objective)(theta + move)[1][:size]
            if jointly:  # which gives about the diagonal
                rows[at, at], known[at, at] = np.abs(change[at] / move[at]), 1
            else:
                rows[at, :size], known[at, :size] = change / move[at], 1
    free = np.arange(len(rows)) < size
    if not objective.problem.terms.gaussian and len(phi):
        free[size:] = np.diag(replace(objective).refresh(theta, 1)[1]) != 0
    for i in np.flatnonzero(free[size:]):
        move = _PARAM_STEP * (np.arange(len(phi)) == i)
        below, above = (_gradients(objective, theta, at) for at in (phi - move, phi + move))
        rows[size + i], known[size + i] = (below - above) / (2 * _PARAM_STEP), 1
        rows[size + i, size + i] += objective.param_precision[i]
    both = (rows + rows.T) / np.maximum(known + known.T, 1)
    # A row that has only its diagonal could not balance the cross terms that others give it.
    whole = known[:, :size].min(axis=1) > 0
    return both * (whole & whole[:, None] | np.eye(len(both), dtype=bool)), free


def _gradients(objective: Objective, theta: np.ndarray, phi: np.ndarray) -> np.ndarray:
    """In the hyperparameters and `phi`, once the tasks' posteriors have followed `phi`."""
    trial = replace(objective, phi=phi)
    in_phi = trial.refresh(theta, _SWEEPS)[0]
    return np.append(trial(theta)[1][: len(objective.problem.hyperprior.scales)], in_phi)


def _level_drops(objective: Objective, theta: np.ndarray) -> dict[int, Drop]:
    """For the SD of each sparse effect. The objective holds the levels where they are, so here
    they are integrated out, each as an independent normal observation.
    """
    if not len(objective.problem.level_rows):
        return {}
    terms, prior = objective.problem.terms, objective.problem.hyperprior
    levels, effect = objective.unpack(theta)[1], effect_of_levels(terms)

    def drop(i: int, own: np.ndarray, distance: float) -> float:
        mode, precision = np.exp(2 * (prior.origin[i] + theta[i])), levels.sd[own] ** -2.0
        information = np.maximum(precision - 1 / mode, 0)
        squares = (levels.mean[own] * precision) ** 2

        def log_density(at: float) -> float:
            ratio = 1 + (variance := mode * np.exp(2 * at)) * information
            penalty = objective.problem.penalised * ((theta[i] + at) / prior.scales[i]) ** 2
            return ((squares * variance / ratio - np.log(ratio)).sum() - penalty) / 2

        # The fit stops a little short of the maximum, which this takes to be where it stopped.
        slope = (log_density(1e-4) - log_density(-1e-4)) / 2e-4
        return agreed(log_density(0.0) + slope * np.tanh(distance) - log_density(distance))

    # A model whose hyperparameters are their own positions in `theta` says where each SD is.
    positions = Process(terms, with_vector(prior.centre, np.arange(len(prior.scales))))
    at = [int(positions.log_level_sds(label)[j]) for label, j in terms.sparse_effects]
    return {i: partial(drop, i, effect == k) for k, i in enumerate(at)}


def _profile(drop: Drop, sd: float) -> tuple[np.ndarray, np.ndarray]:
    """Distances from the mode in order, and at each the signed root of the deviance."""
    found = [(0.0, 0.0)]
    for sign in (-1, 1):
        distance, score, step = 0.0, 0.0, 1.6 * sd
        for _ in range(_TRIES):
            reached = np.sqrt(2 * max(drop(sign * (distance + step)), 0.0))
            if reached > score + 2.5:
                step /= min(reached / (score + 1.5), 3.0)
                continue
            distance, gain = distance + step, max(reached - score, 1e-6)
            found.append((sign * distance, sign * (score := score + gain)))
            if score > _REACH or distance > (FURTHEST if sign > 0 else FURTHEST / 2):
                break
            step = min(step * np.clip(1.7 / gain, 0.5, 2.0), 2.5)
        if not distance:  # nothing could be computed on this side
            found.append((sign * step, sign * _REACH))
    distances, scores = np.array(sorted(found)).T
    return distances, scores


def _quantiles(distances: np.ndarray, scores: np.ndarray, calibrated: bool) -> np.ndarray:
    from scipy.interpolate import PchipInterpolator  # slow to import

    grid = np.linspace(distances[0], distances[-1], 1024)
    scores = PchipInterpolator(distances, scores)(grid)
    if not calibrated:
        return np.interp(SCORES, scores, grid)
    density = np.exp(-(scores**2) / 2)
    return np.interp(ndtr(SCORES), (density.cumsum() - density / 2) / density.sum(), grid)
