"""The order of a grid's fit: place the axes, learn the weights and params, and calibrate."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import log_softmax

from ...errors import DataError, count, listing, warn
from ...fitting.mixed.hyperprior import PARAM_SCALE
from ...fitting.separation import link_contrasts
from ...fitting.training import Training
from ...model.program import Program
from ...model.written import written_gaussian
from ...runtime.devices import total
from ...runtime.loop import Run
from ..base import Info, Iteration
from .calibration import grid_tail, smooth_weights, variance_components, with_tail
from .mirror import mirror_ascent, mirror_iteration, step_size
from .params import best_params, step_params
from .placement import Placement, place, points_per_axis
from .points import NO_AXES, GridLayout, GridPoints
from .posterior import COARSE_SD, EDGE_MASS
from .prior import GridPrior
from .rules import MAXIMISING, Carry, Rule, em_iteration, maximise_weights
from .table import LikelihoodTable, ParamPrior
from .uncertainty import parameter_posterior

_FLAT_SHARE = 0.1  # of a calibrated start, in case the data conflict with the written prior
_REFIT_STEPS = 3


class _Start(NamedTuple):
    """The written prior on the grid; and the log-weights to start from, and of a diffuse prior."""

    prior: GridPrior
    table: LikelihoodTable
    log_weights: np.ndarray
    diffuse: np.ndarray


def fit_grid(
    layout: GridLayout, rule: Rule, points: int | None, training: Training
) -> tuple[GridPrior, Info]:
    """`points` is the number on each placed axis, or None to choose it."""
    if training.steps == 0:
        prior, grid, *_ = _written(layout, rule, points, training)
        return _described(rule, grid, prior, Run(None, np.zeros(0), True).info())
    start = _start(layout, rule, points, training)
    if rule.name in MAXIMISING:
        result, table = maximise_weights(rule, start.table, start.log_weights, training)
    else:
        table = _at_best_params(rule, start, training)
        result = mirror_ascent(rule, table, start.log_weights, training)
    return _finished(rule, start._replace(table=table), result, training)


def grid_iteration(
    layout: GridLayout, rule: Rule, points: int | None, training: Training
) -> Iteration:
    start = _start(layout, rule, points, training)
    start = start._replace(table=_at_best_params(rule, start, replace(training, steps=None)))
    if rule.name == "em":
        rates, functions = {}, em_iteration(start.table, start.log_weights)
    else:
        rates = {"step_size": step_size(rule, start.table)}
        functions = mirror_iteration(rule, start.table, start.log_weights)

    def finish(at: Carry, rates: object) -> tuple[GridPrior, Info]:
        return _finished(rule, start, Run(at, np.zeros(0), True), replace(training, steps=None))

    return Iteration(rates, *functions, finish)


def _written(
    layout: GridLayout, rule: Rule, points: int | None, training: Training
) -> tuple[GridPrior, GridPoints, Placement | None, ParamPrior]:
    program, learns, phi = layout.program, training.steps != 0, training.params
    n = training.n_tasks if learns else 1
    points = points or points_per_axis(layout, n)
    layout.require_size(points, n)
    of_params = param_prior(program, training, weak=rule.calibrate and learns)
    axes, at = NO_AXES, None
    if layout.dimensions:
        axes, at = place(layout, training, points, of_params)
        phi = at.phi
    grid = layout.grid(axes, phi)
    edge, cells, written = layout.edge(grid, phi), grid.cells.astype(np.int32), grid.log_written
    prior = GridPrior(phi, written, written, np.array(0.0), grid.points, cells, edge, axes)
    return prior, grid, at, of_params


def _start(layout: GridLayout, rule: Rule, points: int | None, training: Training) -> _Start:
    prior, grid, at, of_params = _written(layout, rule, points, training)
    phi = np.asarray(prior.params)
    require_possible(table := LikelihoodTable(layout.program, training.tasks, grid, phi, of_params))
    log_weights, diffuse = _first_weights(grid, at, rule.calibrate)
    if phi.size and layout.spaced:  # given axes cannot follow the params' steps
        table = best_params(table, diffuse)
    return _Start(prior, table, log_weights, diffuse)


def _at_best_params(rule: Rule, start: _Start, training: Training) -> LikelihoodTable:
    """Past mini-batches stay in each task's sum, so the params must be known beforehand."""
    if not start.table.phi.size:
        return start.table
    unsaved = replace(training, checkpoint=None)
    return maximise_weights(rule, start.table, start.log_weights, unsaved)[1]


def _described(
    rule: Rule, grid: GridPoints, prior: GridPrior, info: Info
) -> tuple[GridPrior, Info]:
    if not prior.tail_weight:  # it still serves to detect conflict
        prior = prior._replace(log_tail=grid_tail(grid, np.exp(prior.log_weights)))
    return prior, info | {"rule": rule.name, "points": len(prior.edge)}


def param_prior(program: Program, training: Training, *, weak: bool) -> ParamPrior:
    """Flat, unless a `weak` one is wanted. That keeps finite the effects on a discrete target, and
    params on a log or logit scale, such as the degrees of freedom of errors that look normal.
    """
    phi, inverse_scales = training.params, weak * program.params.constrained / PARAM_SCALE
    if weak and phi.size and program.analysis.discrete:
        z = written_gaussian(program, phi).mean
        if (link := link_contrasts(program, training.tasks.rows, z, phi)) is not None:
            return ParamPrior(phi, link[program.size :, program.size :], inverse_scales)
    return ParamPrior(phi, np.zeros((0, len(phi))), inverse_scales)


def _finished(rule: Rule, at: _Start, result: Run, training: Training) -> tuple[GridPrior, Info]:
    """With the learned weights and params; if calibrated, with a tail and a posterior too."""
    prior, table, start, diffuse = at
    maximises, unsaved = rule.name in MAXIMISING, replace(training, checkpoint=None)
    log_weights, edge = np.asarray(result.carry.log_weights, float), np.asarray(prior.edge)
    info = result.info() | {"shortfall": table.duality_gap(log_weights)}
    problems = grid_problems(table, edge, log_weights, diffuse)
    info["converged"] = result.converged and not problems
    if maximises and training.steps is None and not result.converged:
        problems.append(f"The weights did not converge in {info['steps']:,} steps.")
    for problem in problems:
        warn(problem)

    # A rule that stops short of the maximum leaves some of its starting weight where no task lies,
    # which would dominate the covariance. The mean of the posteriors has none there.
    supported = table.mean_posterior(log_weights)
    between, within = variance_components(table, supported, diffuse)
    info |= variance_facts(table, between, within, training)

    def refit(used: np.ndarray) -> np.ndarray:
        return maximise_weights(rule, table, start, unsaved, used)[0].carry.log_weights

    if rule.calibrate:
        body, facts = smooth_weights(table, supported, between, within, refit, training.seed)
        prior = with_tail(prior, table, body, training.n_tasks)
        log_weights = np.asarray(prior.log_weights)
        info |= facts | {"wide_weight": float(prior.tail_weight)}
        table = _refit_params(table, log_weights)
        found = parameter_posterior(table, prior.placed_axes, body / body.sum(), within, training)
        prior = prior._replace(posterior=found)
    info["log_evidence"] = table.total_evidence(log_weights)
    learned = f"The {rule.name!r} rule weighted each of {count(len(edge), 'grid point')}."
    info["notes"] = [learned, *problems]
    prior = prior._replace(params=table.phi, log_weights=log_weights)
    return _described(rule, table.grid, prior, info)


def variance_facts(
    table: LikelihoodTable, between: np.ndarray, within: np.ndarray, training: Training
) -> Info:
    """For the diagnosis, unless some latent is discrete."""
    if not between.size or table.grid.groups.any():
        return {}
    ratio = float(np.trace(np.linalg.solve(within, between))) / training.task_size
    return {"variance_ratio": ratio, "coefficients": len(between)}


def _first_weights(
    grid: GridPoints, at: Placement | None, calibrate: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The log-weights to start from, and those of a diffuse prior."""
    if at is not None:
        return at.log_weights(grid), at.log_weights(grid, scale=3.0)
    flat = log_softmax(grid.log_volumes)
    mixed = np.logaddexp(grid.log_written + np.log1p(-_FLAT_SHARE), flat + np.log(_FLAT_SHARE))
    return mixed if calibrate else grid.log_written, flat


def _refit_params(table: LikelihoodTable, log_weights: np.ndarray) -> LikelihoodTable:
    """The table at the params that suit smoothed weights, which absorb less of the noise."""
    for _ in range(_REFIT_STEPS if table.phi.size else 0):
        moved = step_params(table, log_weights, table.total_evidence(log_weights), 0.01)[0]
        if moved is table:
            break
        table = moved
    return table


def require_possible(table: LikelihoodTable) -> None:
    impossible = table.values.max(axis=1) == -np.inf
    if n := int(total(impossible.sum())):
        named = listing(table.tasks.ids[impossible]) or "in another process"
        raise DataError(
            f"The rows of {count(n, 'task')} ({named}) are impossible at every point of the grid: "
            "their likelihood is zero or undefined. Check the rows, or widen the axes."
        )


def grid_problems(
    table: LikelihoodTable, edge: np.ndarray, log_weights: np.ndarray, log_diffuse: np.ndarray
) -> list[str]:
    """How the grid does not suit the training tasks."""
    if (share := np.exp(log_weights) @ edge) > EDGE_MASS:
        return [
            f"{share:.0%} of the prior's mass lies on the edge of the grid. Give wider axes or, "
            "if no latent is discrete, use mb.Laplace."
        ]
    covariances = table.moments(log_diffuse, table.grid.cells * 1.0).covariances
    narrow = np.any(np.diagonal(covariances, axis1=1, axis2=2) < COARSE_SD**2, axis=1)
    coarse, n = total(np.array([narrow.sum(), len(narrow)]))
    if coarse > n / 2:
        return [
            f"The grid is too coarse for {coarse:,} of {count(n, 'training task')}: a posterior "
            "is narrower than a cell, so intervals may be far off. Add points or, if no latent "
            "is discrete, use mb.Laplace."
        ]
    return []
