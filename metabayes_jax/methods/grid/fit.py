"""The order of a grid's fit: place the axes, learn the weights and params, and calibrate."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy.special import logsumexp

from ...errors import DataError, count, listing, warn
from ...fitting.separation import link_contrasts
from ...fitting.training import Training
from ...model.program import Program
from ...model.written import written_gaussian
from ...runtime.devices import total
from ...runtime.loop import Run
from . import placement
from .calibration import calibrate_grid, grid_tail
from .params import refit_params
from .placement import Placement
from .points import NO_AXES, GridLayout, GridPoints, PlacedAxes
from .posterior import COARSE_SD, EDGE_MASS
from .prior import GridPosterior, GridPrior
from .rules import MAXIMISING, maximise_weights, mirror_ascent
from .shared import shared_posterior
from .smoothing import VarianceComponents, smooth_weights
from .table import LikelihoodTable, ParamPrior

_FLAT_SHARE = 0.1  # of a calibrated start, in case the data conflict with the written prior


def fit_grid(method: Any, program: Program, training: Training) -> tuple[GridPrior, dict[str, Any]]:
    """`method` holds the options of `Grid`."""
    layout, learns, phi = GridLayout(program, method.axes), training.steps != 0, training.params
    n = training.n_tasks if learns else 1
    points = method.points or placement.points_per_axis(layout, n)
    layout.require_size(points, n)
    contrasts = np.zeros((0, len(phi)))
    if method.calibrate and learns and phi.size and program.analysis.discrete:
        link = link_contrasts(
            program, training.tasks.rows, written_gaussian(program, phi).mean, phi
        )
        contrasts = contrasts if link is None else link[program.size :, program.size :]
    axes, at, param_prior = NO_AXES, None, ParamPrior(phi, contrasts)
    if layout.dimensions:
        axes, at = placement.place(layout, training, points, param_prior)
        phi = at.phi
    grid = layout.grid(axes, phi)
    edge, log_weights, log_tail = layout.edge(grid, phi), grid.log_written, None
    info, posterior = Run(None, np.zeros(0), True).info(), None
    if learns:
        table = LikelihoodTable(program, training.tasks, grid, phi, param_prior)
        phi, log_weights, log_tail, posterior, info = _learn(
            method, table, axes, at, edge, training
        )
    log_tail = grid_tail(grid, np.exp(log_weights)) if log_tail is None else log_tail
    tail_weight, cells = np.array(info.get("wide_weight", 0.0)), grid.cells.astype(np.int32)
    prior = GridPrior(
        phi, log_weights, log_tail, tail_weight, grid.points, cells, edge, axes, posterior
    )
    return prior, info | {"rule": method.rule, "points": len(edge)}


def _learn(
    method: Any,
    table: LikelihoodTable,
    axes: PlacedAxes,
    at: Placement | None,
    edge: np.ndarray,
    training: Training,
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None, GridPosterior | None, dict[str, Any]]:
    """The params, the log-weights, any calibrated tail and posterior, and `info`."""
    _require_possible(table)
    start, diffuse = _start(table.grid, at, method.calibrate)
    maximises, unsaved = method.rule in MAXIMISING, replace(training, checkpoint=None)
    if maximises:
        result, table = maximise_weights(method, table, start, training)
    else:
        # Past mini-batches stay in each task's sum, so the params must be known beforehand.
        table = maximise_weights(method, table, start, unsaved)[1] if table.phi.size else table
        result = mirror_ascent(method, table, start, training)
    log_weights, log_tail, posterior = np.asarray(result.carry.log_weights, float), None, None
    info = result.info() | {"shortfall": table.duality_gap(log_weights)}
    problems = _problems(table, edge, log_weights, diffuse)
    info["converged"] = result.converged and not problems
    if maximises and training.steps is None and not result.converged:
        problems.append(f"The weights did not converge in {info['steps']:,} steps.")
    for problem in problems:
        warn(problem)
    # A rule that stops short of the maximum leaves some of its starting weight where no task lies,
    # which would dominate the covariance. The mean of the posteriors has none there.
    supported = table.mean_posterior(log_weights)
    between, within = variances = VarianceComponents.of(table, supported, diffuse)
    if between.size and not table.grid.groups.any():
        ratio = float(np.trace(np.linalg.solve(within, between))) / training.task_size
        info |= {"variance_ratio": ratio, "coefficients": len(between)}
    if method.calibrate:
        refit = partial(maximise_weights, method, table, start, unsaved)
        smoother = partial(smooth_weights, table, variances, refit, training.seed)
        log_weights, log_tail, facts = calibrate_grid(table, supported, smoother)
        # Unsmoothed weights absorb some of the noise, so the params are fitted again.
        info, table = info | facts, refit_params(table, log_weights)
        posterior = shared_posterior(
            table, axes, _body(log_weights, log_tail, facts), within, training
        )
    info["log_evidence"] = float(total(table.evidence(log_weights).sum()))
    learned = f"The {method.rule!r} rule weighted each of {count(len(edge), 'grid point')}."
    return table.phi, log_weights, log_tail, posterior, info | {"notes": [learned, *problems]}


def _body(log_weights: np.ndarray, log_tail: np.ndarray, facts: dict[str, float]) -> np.ndarray:
    """The calibrated weights without their tail."""
    weights = np.maximum(np.exp(log_weights) - facts["wide_weight"] * np.exp(log_tail), 0)
    return weights / weights.sum()


def _start(grid: GridPoints, at: Placement | None, calibrate: bool) -> tuple[Any, Any]:
    """The log-weights to start from, and those of a diffuse prior."""
    if at is not None:
        return placement.log_start(grid, at), placement.log_start(grid, at, 3.0)
    flat = np.where(grid.log_written > -np.inf, 0.0, -np.inf)
    flat -= logsumexp(flat)
    mixed = np.logaddexp(grid.log_written + np.log1p(-_FLAT_SHARE), flat + np.log(_FLAT_SHARE))
    return mixed if calibrate else grid.log_written, flat


def _require_possible(table: LikelihoodTable) -> None:
    impossible = table.values.max(axis=1) == -np.inf
    if n := int(total(impossible.sum())):
        named = listing(table.tasks.ids[impossible]) or "in another process"
        raise DataError(
            f"The rows of {count(n, 'task')} ({named}) are impossible at every point of the grid: "
            "their likelihood is zero or undefined. Check the rows, or widen the axes."
        )


def _problems(
    table: LikelihoodTable, edge: np.ndarray, log_weights: Any, log_diffuse: Any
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
