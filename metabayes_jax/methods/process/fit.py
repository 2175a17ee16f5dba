"""Fitting a Gaussian process prior: L-BFGS on its hyperparameters, and then draws of them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import jax
import numpy as np
from jax import Array
from scipy.linalg import block_diag

from ...data.tasks import Ragged
from ...errors import ModelError, listing, warn
from ...fitting.mixed.empirical_bayes import warn_if_unconverged
from ...fitting.training import Training
from ...kernels.axes import take, triangular_root
from ...model.program import Program, terms_of
from ...model.terms import Terms
from ...runtime.compilation import jit
from ...runtime.devices import agreed, total
from ..base import Info
from .bounds import training_ceiling
from .components import Modes, Noise
from .components.base import Component, Components
from .differences.rounds import LearnedModes, learn_modes
from .differences.series import Series, learn_series
from .hyperprior import Hyperprior
from .inputs import SPACED_ROWS, Columns, Inputs, TrainingSet
from .joint_errors import with_joint_errors
from .maximum import Fitted, Maximum, find_maximum
from .optimiser import unbounded
from .outliers import with_outliers_replaced
from .prior import PointEstimate, ProcessPrior, SharedWeights
from .process import Process, find
from .task_means import TaskMeans
from .uncertainty import draws, uncertainty

MAX_FEATURES, MAX_WEIGHTS = 64, 1024
_DRAWN_TASKS, _DRAWN_ROWS, _DRAWN_SIZE = 64, 2048, 64
_OVERDISPERSED = 0.2  # the SD of a row's own effect, above which it is noted
# Modes gain on held-out tasks from rows of other tasks at the same times, and a forecast of the
# future has no such rows. So they must gain so many nats a row more, or so many times as much.
_MODES_MARGIN, _MODES_MULTIPLE = 0.1, 10.0
_UNBOUNDED = (
    "The fit of the prior failed: its likelihood is still rising at the limit of {}. Rows that the "
    "model can fit exactly cause that, as when the target is constant in a task, or rows are "
    "repeated or weighted. Check the rows, or keep calibrate=True."
)
_MODES = (
    "The tasks differ along modes that were learned from them, which mb.plots.modes shows. The "
    "drift and the noise are what those leave."
)
_KINDS = " The tasks are of {} kinds."
_OVERDISPERSION = (
    "The counts vary more than their family allows. Intervals allow for that by an effect of each "
    "row, whose SD on the scale of the link is {:.2f}."
)


def fit_process(
    program: Program,
    training: Training,
    classes: Sequence[type[Component]],
    calibrate: bool,
    kinds: int | None,
) -> tuple[ProcessPrior, Info]:
    """With each of the `classes` of component that applies to the model."""
    _require_size(terms := terms_of(program))
    tasks, means, notes = _prepared(terms, training.tasks)
    data = TrainingSet(terms, tasks, calibrate)
    centre = agreed(tuple(part for cls in classes if (part := cls.start(data))))
    centre = jax.tree.map(partial(np.asarray, dtype=float), centre)
    stationary = find_maximum(program, training, tasks, Hyperprior(centre), data.penalised)
    series, learned = _differences(program, training, data, stationary, kinds)
    maximum = learned.maximum if learned else stationary
    if series:
        maximum = series.refitted(training, data, stationary)
    info = maximum.run.info() | {"log_evidence": maximum.log_evidence}
    prior = _at_maximum(data, maximum)
    prior = _with_projection(data, prior) if terms.curves else prior

    if at_limit := unbounded(*maximum.sampled):
        info["converged"] = False
        notes.append(_UNBOUNDED.format(listing(at_limit)))
        warn(notes[-1])
    else:
        warn_if_unconverged(info, training)
    noise = find(maximum.components, Noise)
    if terms.noise is None and noise and np.exp(noise.log_sd) > _OVERDISPERSED:
        notes.append(_OVERDISPERSION.format(np.exp(noise.log_sd)))

    # A large label's errors would have to be solved for in each draw.
    may_draw = not (_has_large_label(terms) or (series and series.kinds > 1))
    prior = with_uncertainty(prior, maximum.sampled, training.n_tasks, calibrate, may_draw=may_draw)
    prior = prior._replace(means=means)
    if data.penalised:
        prior = prior._replace(ceiling=training_ceiling(terms, tasks, prior.logarithm))
    if terms.curves and prior.draws > 1:
        prior = _with_projection(data, prior)
    if learned:
        prior = _with_modes(prior, learned, data, stationary)
        notes.append(_MODES + _KINDS.format(prior.kinds) * (prior.kinds > 1))
    if series:
        prior = _with_series(prior, series, data, stationary)
        notes += series.notes
    return prior, info | {"notes": notes}


def with_uncertainty(
    prior: ProcessPrior, fitted: Fitted, tasks: int, calibrate: bool, *, may_draw: bool
) -> ProcessPrior:
    """With the hyperparameters' posterior and, if calibrated, a tail and any draws from it."""
    objective, theta = fitted
    size = len(objective.problem.hyperprior.scales)
    small = tasks <= _DRAWN_TASKS and objective.rows <= _DRAWN_ROWS and size <= _DRAWN_SIZE
    thorough = small and not _has_large_label(objective.problem.terms)
    spread, drawn_from = agreed(
        uncertainty(objective, theta, calibrated=calibrate, thorough=thorough)
    )
    if calibrate and small and may_draw:
        mode = objective.problem.hyperprior.origin + theta[:size]
        point = PointEstimate(mode, prior.weights, prior.projection)
        components, weights = draws(objective, theta, drawn_from)
        prior = prior._replace(components=components, weights=weights, point_estimate=point)
    tail = np.array(min(0.01, 1 / (tasks + 1))) if calibrate else None
    return prior._replace(tail=tail, uncertainty=spread)


def _differences(
    program: Program, training: Training, data: TrainingSet, stationary: Maximum, kinds: int | None
) -> tuple[Series | None, LearnedModes | None]:
    """At most one of them: whichever gains more on the stationary fit."""
    if not data.terms.curves:
        return None, None
    series = None
    if data.terms.time and (kinds or 1) == 1:
        series = learn_series(program, data, stationary, several_kinds=kinds is None)
    to_beat = min(series.gain + _MODES_MARGIN, series.gain * _MODES_MULTIPLE) if series else 0.0
    modes = learn_modes(program, training, data, stationary, kinds, to_beat)
    return None if modes else series, modes


def _with_modes(
    prior: ProcessPrior, modes: LearnedModes, data: TrainingSet, stationary: Maximum
) -> ProcessPrior:
    prior = prior._replace(components=modes.for_new_tasks(prior.components))
    before = _with_projection(data, _at_maximum(data, stationary))
    prior = prior._replace(
        over_tasks=weights_over_tasks(data.terms, prior, before.projected_weights)
    )
    if not data.calibrate:
        return prior
    return prior._replace(stationary=before._replace(components=modes.padded(before.components)))


def _with_series(
    prior: ProcessPrior, series: Series, data: TrainingSet, stationary: Maximum
) -> ProcessPrior:
    prior = prior._replace(components=series.for_new_tasks(prior.components))
    if not data.calibrate or series.kinds == 1:
        return prior
    before = _with_projection(data, _at_maximum(data, stationary))
    padded = series.padded(before.components, prior.components)
    return prior._replace(stationary=before._replace(components=padded))


def _at_maximum(data: TrainingSet, maximum: Maximum) -> ProcessPrior:
    """A prior whose one draw of the hyperparameters is their mode."""
    objective, theta = maximum.whole
    components, levels = objective.unpack(theta)
    weights, _, mean_root, regression = jax.device_get(objective.solved)
    if _has_large_label(data.terms):
        weights, mean_root, levels = with_joint_errors(objective, theta, data.tasks)
    levels = levels._replace(regression=regression)
    return ProcessPrior(
        objective.phi, *take((components, weights), None), levels, mean_root=mean_root
    )


def _has_large_label(terms: Terms) -> bool:
    """Whether any label but the time has too many levels to be among the shared weights."""
    return any(not terms.labels[i].period for i in terms.sparse)


def weights_over_tasks(
    terms: Terms, prior: ProcessPrior, stationary: SharedWeights
) -> SharedWeights:
    """`ProcessPrior.over_tasks`, from a prior with modes and the weights of one without."""
    (mean, root), before = prior.projected_weights, take(stationary, 0)
    added, error = _mean_lines(Process(terms, prior.components).get(Modes))
    own = 1 + terms.features
    first, others = (
        triangular_root(np.dstack([root[:, :own], error])),
        triangular_root(np.asarray(before.root)[own:]),
    )
    means = np.hstack([mean[:, :own] + added, np.tile(before.mean[own:], (len(mean), 1))])
    return SharedWeights(means, np.stack([block_diag(block, others) for block in first]))


@jit()
def _mean_lines(draws: Modes) -> tuple[Array, Array]:
    return jax.vmap(Modes.mean_line)(draws)


def _prepared(terms: Terms, tasks: Ragged) -> tuple[Ragged, TaskMeans | None, list[str]]:
    """The `cleaned` tasks with their means; and any notes."""
    tasks, notes = cleaned(terms, tasks)
    if means := TaskMeans.of(terms, tasks) if terms.means else None:
        tasks = replace(tasks, rows=means.in_training(tasks))
    return tasks, means, notes


def cleaned(terms: Terms, tasks: Ragged) -> tuple[Ragged, list[str]]:
    """The tasks in order and with outliers replaced; and any note of those."""
    tasks, note = in_order(tasks), None
    if terms.curves and terms.noise and not terms.known_noise:
        tasks, note = with_outliers_replaced(tasks, terms.noise, logged=terms.transform is not None)
    return tasks, [note] if note else []


def _with_projection(data: TrainingSet, prior: ProcessPrior) -> ProcessPrior:
    """Least squares of the shared curve and surface on the linear terms, under each draw.

    The weights of the two trade off freely, so those of the linear terms mean little by themselves.
    """
    terms = data.terms
    gram = np.asarray(_gram(terms, prior.components, data.spaced_rows), float)
    gram = total(gram * len(data.tasks.owner) / SPACED_ROWS)
    sizes = Process(terms, take(prior.components, 0)).sizes
    curved = np.repeat([part.curved for part in prior.components], sizes)
    k = terms.linear
    # A label's indicators add up to the intercept. A penalty on the others gives it their mean.
    penalty = np.diag(np.arange(k) > 0) * 1e-3 * gram[0, 0, 0] ** 0.5
    found = curved * np.linalg.solve(gram[:, :k, :k] + penalty, gram[:, :k])
    found = np.pad(found, [(0, 0), (0, len(curved) - k), (0, 0)])
    return prior._replace(projection=found.astype(prior.weights.mean.dtype))


@jit(0)
def _gram(terms: Terms, draws: Components, columns: Columns) -> Array:
    x = Inputs.of(terms, columns)
    designs = jax.lax.map(lambda components: Process(terms, components).shared_design(x), draws)
    return designs.mT @ designs


def _require_size(terms: Terms) -> None:
    weights = terms.linear - terms.means
    if terms.features > MAX_FEATURES:
        raise ModelError(
            f"The features make {terms.features:,} coefficients for each task; the limit is "
            f"{MAX_FEATURES}. Move some to shared, or labels with many levels to groups."
        )
    if weights > MAX_WEIGHTS:
        raise ModelError(
            f"The shared columns and attributes make {weights:,} coefficients; the limit is "
            f"{MAX_WEIGHTS:,}. Move labels with many levels to groups, or use fewer attributes."
        )


def in_order(tasks: Ragged) -> Ragged:
    """Rows by time, and tasks by their mean target, so that the table's order does not matter."""
    columns, owner = tasks.rows.columns, tasks.owner
    order = np.lexsort((columns["y"], columns.get("time", 0 * owner), owner))
    tasks = replace(tasks, rows=tasks.rows.at(order))
    means = np.add.reduceat(tasks.rows.columns["y"], tasks.starts) / tasks.sizes
    return tasks.take(np.lexsort((tasks.sizes, means.round(9))))
