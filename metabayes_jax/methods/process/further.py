"""Learning a Gaussian process prior from further tasks, without the earlier ones.

The posteriors of the hyperparameters and of the shared weights become their priors. The kinds take
a step of incremental EM. The components, their bases and the modes' functions stay as they are.
"""

from dataclasses import replace

import jax
import numpy as np

from ...data.tasks import Ragged
from ...errors import DataError, count, warn
from ...fitting.mixed.earlier import conflict_notes
from ...fitting.mixed.empirical_bayes import warn_if_unconverged
from ...fitting.training import Training
from ...kernels.axes import take
from ...model.program import Program, terms_of
from ...model.terms import Terms
from ...runtime.devices import total
from ..base import Info
from .bounds import training_ceiling
from .components import Modes, SharedCurve, VarianceKinds
from .differences.further import new_kinds, with_kinds_and_shocks
from .fit import cleaned, weights_over_tasks, with_uncertainty
from .hyperprior import Hyperprior, with_vector
from .maximum import find_maximum
from .prior import ProcessPrior
from .problem import EarlierFit, Problem
from .process import find
from .uncertainty import held_with_weights

_LEAST_SD = 1e-4  # of a hyperparameter that is held
_LEFT_OUT = 0.1  # the share of the rows above which leaving them out gets a warning
_MARGIN = 0.02  # how far a row may lie past an end of the shared curve, as a share of its span


def learn_further(
    program: Program, prior: ProcessPrior, earlier_tasks: int, training: Training, calibrate: bool
) -> tuple[ProcessPrior, Info]:
    terms, may_draw = terms_of(program), prior.draws > 1
    tasks, notes = _prepared(terms, prior := _at_mode(prior), training.tasks)
    used = total(np.array([len(tasks), len(tasks.owner)])).tolist()
    held = held_with_weights(terms, Hyperprior(take(prior.components, 0)))
    hyperprior, phi, earlier = _posterior_so_far(prior, held)
    problem = Problem.of(terms, True, hyperprior, tasks, earlier)
    tasks = with_kinds_and_shocks(program, problem, phi, tasks, prior.kinds)
    training = replace(training, params=phi)
    maximum = find_maximum(program, training, tasks, hyperprior, True, earlier=earlier)
    warn_if_unconverged(maximum.run.info(), training)
    objective, n = maximum.whole.objective, earlier_tasks + used[0]
    notes += conflict_notes(-2 * objective.penalty, np.sum(~held))
    weights = earlier.weights if terms.sparse else jax.device_get(objective.solved.weights)
    kinds = new_kinds(maximum.whole, len(tasks))
    components, weights = take((maximum.components, weights), None)
    found = prior._replace(params=objective.phi, components=components, weights=weights)
    found = with_uncertainty(found, maximum.sampled, n, calibrate, may_draw=may_draw)
    each = np.zeros(found.draws, int)
    found = found._replace(weights=take(weights, each)) if terms.sparse else found
    components = tuple(
        replace(x, **take(take(kinds, None), each)) if isinstance(x, Modes | VarianceKinds) else x
        for x in found.components
    )
    assert found.uncertainty and prior.uncertainty
    held = np.pad(held, (0, len(phi)))[:, None]  # no more is known of those than before
    quantiles = np.where(held, prior.uncertainty.quantiles, found.uncertainty.quantiles)
    found = found._replace(
        components=components,
        projection=take(prior.projection, each),
        uncertainty=found.uncertainty._replace(quantiles=quantiles),
    )
    if prior.ceiling is not None:
        ceiling = training_ceiling(terms, tasks, prior.logarithm)
        found = found._replace(ceiling=np.maximum(prior.ceiling, np.asarray(ceiling)))
    if prior.over_tasks is not None:
        found = found._replace(over_tasks=weights_over_tasks(terms, found, prior.over_tasks))
    return found, maximum.run.info() | {"notes": notes, "tasks": used[0], "rows": used[1]}


def _prepared(terms: Terms, prior: ProcessPrior, tasks: Ragged) -> tuple[Ragged, list[str]]:
    """The rows to learn from, in order, and notes on the others."""
    tasks, notes = cleaned(terms, tasks)
    if prior.means is not None:
        tasks = replace(tasks, rows=prior.means.in_training(tasks))
    columns, known = tasks.rows.columns, np.ones(len(tasks.owner), bool)
    for i, label in enumerate(terms.labels):
        known &= columns["labels"][:, i] < label.levels
    if curve := find(prior.components, SharedCurve):
        first, last = curve.knots[0, [0, -1], 0]
        known &= np.abs(columns["time"] - (first + last) / 2) <= (0.5 + _MARGIN) * (last - first)
    left, rows = total(np.array([np.sum(~known), len(known)]))
    problem = (
        f"{count(left, 'row')} of {rows:,} were left out, as learn adds no new times or levels to "
        "what all tasks share. To learn from them, fit all the tasks together."
    )
    if total(np.array(not known.any())):
        raise DataError(problem)
    if left > _LEFT_OUT * rows:
        warn(problem)
    tasks = replace(tasks, rows=tasks.rows.at(known), sizes=tasks.sums(known).astype(int))
    return tasks.take(np.flatnonzero(tasks.sizes)), [*notes, problem] if left else notes


def _at_mode(prior: ProcessPrior) -> ProcessPrior:
    """With one draw. An older file has no mode, so that is its first."""
    first = slice(1)
    components, weights, projection = take(
        (prior.components, prior.weights, prior.projection), first
    )
    if prior.point_estimate is not None:
        mode, weights, projection = prior.point_estimate
        components = take(with_vector(take(components, 0), mode), None)
    return prior._replace(
        components=components, weights=weights, projection=projection, point_estimate=None
    )


def _posterior_so_far(
    prior: ProcessPrior, held: np.ndarray
) -> tuple[Hyperprior, np.ndarray, EarlierFit]:
    """As Gaussians: about the medians of the hyperparameters and `phi`, and of the weights."""
    assert prior.uncertainty is not None
    (first, weights), size = take((prior.components, prior.weights), 0), len(held)
    low, median, high = prior.uncertainty.quantiles_at(np.array([-1.0, 0.0, 1.0]))
    sd = np.maximum((high - low) / 2, _LEAST_SD)
    root = (sd[:size] * ~held)[:, None] * np.asarray(prior.uncertainty.root)[:size]
    whitener = np.linalg.inv(np.linalg.cholesky(root @ root.T + _LEAST_SD**2 * np.eye(size)))
    centre = with_vector(first, np.where(held, Hyperprior(first).origin, median[:size]))
    inverse = np.linalg.inv(weights.root)
    earlier = EarlierFit(weights, inverse.T @ inverse, prior.levels, sd[size:] ** -2.0)
    return Hyperprior(centre, whitener), median[size:], earlier
