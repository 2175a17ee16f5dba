"""Learning a grid's prior from further tasks, without the earlier ones.

The weights so far count as the posteriors of the earlier tasks, which is incremental EM.
"""

from dataclasses import replace

import numpy as np

from ...errors import warn
from ...fitting.training import Earlier, Training
from ...runtime.loop import Run
from ..base import Info
from .calibration import grid_tail, smoothed_counts, variance_components, with_tail
from .fit import grid_problems, param_prior, require_possible, variance_facts
from .params import best_params
from .points import GridLayout
from .prior import GridPrior
from .table import LikelihoodTable
from .uncertainty import parameter_posterior


def learn_further(
    layout: GridLayout, prior: GridPrior, before: Info, training: Training
) -> tuple[GridPrior, Info]:
    phi, calibrated = np.asarray(prior.params), bool(prior.tail_weight)
    grid, earlier = layout.grid(prior.placed_axes, phi), before["tasks"]
    table = LikelihoodTable(
        layout.program, training.tasks, grid, phi, param_prior(layout.program, training, weak=True)
    )
    require_possible(table)
    n, diffuse = earlier + training.n_tasks, grid_tail(grid, np.exp(prior.log_weights))
    body = np.maximum(np.exp(prior.log_weights) - prior.tail_weight * np.exp(prior.log_tail), 0)
    counts, log_weights = earlier * body / body.sum(), np.asarray(prior.log_weights)
    bandwidth = before.get("bandwidth", earlier ** (-1 / (grid.coordinates.shape[1] + 4)))
    if not calibrated:  # its few points would hold the new posteriors where the earlier tasks lay
        log_weights = np.log(smoothed_counts(grid, counts, bandwidth).clip(1e-300))
        log_weights = np.logaddexp(log_weights, diffuse) - np.log(earlier + 1)
        if phi.size:  # they have no posterior, so each batch's estimate counts by its tasks
            table = table.at(phi + (best_params(table, log_weights).phi - phi) * (1 - earlier / n))
    added = training.n_tasks * np.exp(table.mean_posterior(log_weights))
    info = Run(None, np.array([table.total_evidence(log_weights)]), True).info()
    with np.errstate(divide="ignore"):
        log_weights = np.log((counts + added) / n)
        between, within = variance_components(table, log_weights, diffuse)
    for problem in (problems := grid_problems(table, np.asarray(prior.edge), log_weights, diffuse)):
        warn(problem)
    info |= variance_facts(table, between, within, training)
    info |= {"converged": not problems, "notes": problems}
    if not calibrated:
        return prior._replace(params=table.phi, log_weights=log_weights, log_tail=diffuse), info
    weights = (counts + smoothed_counts(grid, added, bandwidth)) / n
    found = with_tail(prior, table, weights, n)
    if prior.posterior is not None:
        moved = (counts / earlier - weights) @ grid.coordinates
        sample = prior.posterior.sample
        components = sample.components._replace(mean=sample.components.mean + moved)
        training = replace(
            training, earlier=Earlier(earlier, before["rows"], components, sample.params)
        )
        slopes = prior.posterior.z_slopes
        posterior = parameter_posterior(table, prior.placed_axes, weights, within, training, slopes)
        found = _at_mean_params(layout, found._replace(posterior=posterior))
    return found, info | {"wide_weight": float(found.tail_weight)}


def _at_mean_params(layout: GridLayout, prior: GridPrior) -> GridPrior:
    """The points move with the params, as an intercept does with a slope."""
    assert prior.posterior is not None
    phi, axes = np.asarray(prior.posterior.sample.params).mean(axis=0), prior.placed_axes
    axes = axes._replace(mean=axes.mean + (phi - prior.params) @ prior.posterior.z_slopes)
    return prior._replace(params=phi, placed_axes=axes, points=layout.grid(axes, phi).points)
