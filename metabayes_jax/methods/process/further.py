"""Learning a Gaussian process prior from further tasks, without the earlier ones.

The posteriors of the hyperparameters and of the shared weights become their priors. The kinds take
a step of incremental EM. The components, their bases and the modes' functions stay as they are.
"""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool
from scipy.special import softmax

from ...data.tasks import Ragged, Rows
from ...errors import DataError, count, warn
from ...fitting.mixed.earlier import conflict_notes
from ...fitting.training import Training
from ...kernels.axes import AnyArray, take
from ...model.program import Program, terms_of
from ...model.terms import Terms
from ...runtime.compilation import jit
from ...runtime.devices import span, total
from ..base import Info
from . import working
from .bounds import training_ceiling
from .components import LogTransform, Modes, SharedCurve, Shocks, VarianceKinds
from .components.modes import Kinds, attribute_values
from .differences.series import with_shocks
from .evidence import task_evidence
from .fit import in_order, weights_over_tasks, with_uncertainty
from .hyperprior import Hyperprior, vector_size, with_vector
from .linear_model import TaskPrior
from .maximum import SAMPLE_PADDING, Fitted, find_maximum
from .objective import Objective
from .observations import Working
from .outliers import without_wild_rows
from .prior import ProcessPrior, SharedWeights
from .problem import Earlier, Problem
from .process import Process, find

_LEAST_SD = 1e-4  # of a hyperparameter that is held
_LEFT_OUT = 0.1  # the share of the rows above which leaving them out gets a warning


def learn_further(
    program: Program, prior: ProcessPrior, earlier_tasks: int, training: Training, calibrate: bool
) -> tuple[ProcessPrior, Info]:
    terms, may_draw = terms_of(program), prior.draws > 1
    tasks, notes = _prepared(terms, prior := _at_mode(prior), training.tasks)
    used = total(np.array([len(tasks), len(tasks.owner)])).tolist()
    held = _held(terms, prior)
    hyperprior, phi, earlier = _posterior_so_far(prior, held)
    problem = Problem.of(terms, True, hyperprior, tasks, earlier)
    tasks = _with_kinds_and_shocks(program, problem, phi, tasks, prior.kinds)
    training = replace(training, params=phi)
    maximum = find_maximum(program, training, tasks, hyperprior, True, earlier=earlier)
    objective, n = maximum.whole.objective, earlier_tasks + used[0]
    notes += conflict_notes(-2 * objective.penalty, np.sum(~held))
    weights = earlier.weights if terms.sparse else jax.device_get(objective.solved.weights)
    kinds = _new_kinds(maximum.whole, len(tasks))
    components, weights = take((maximum.components, weights), None)
    found = prior._replace(params=objective.phi, components=components, weights=weights)
    may_draw = may_draw and not terms.sparse
    found = with_uncertainty(found, maximum.sampled, n, calibrate, may_draw=may_draw)
    each = np.zeros(found.draws, int)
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
        found = found._replace(ceiling=np.maximum(prior.ceiling, ceiling))
    if prior.over_tasks is not None:
        found = found._replace(over_tasks=weights_over_tasks(terms, found, prior.over_tasks))
    return found, maximum.run.info() | {"notes": notes, "tasks": used[0], "rows": used[1]}


def _prepared(terms: Terms, prior: ProcessPrior, tasks: Ragged) -> tuple[Ragged, list[str]]:
    """The rows to learn from, in order, and notes on the others."""
    tasks, wild = in_order(tasks), None
    if terms.curves and terms.noise and not terms.known_noise:
        tasks, wild = without_wild_rows(tasks, terms.noise, logged=terms.transform is not None)
    if prior.means is not None:
        tasks = replace(tasks, rows=prior.means.in_training(tasks))
    columns, known = tasks.rows.columns, np.ones(len(tasks.owner), bool)
    for i, label in enumerate(terms.labels):
        known &= columns["labels"][:, i] < label.levels
    if curve := find(prior.components, SharedCurve):
        first, last = curve.knots[0, [0, -1], 0]
        known &= np.abs(columns["time"] - (first + last) / 2) <= 0.52 * (last - first)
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
    return tasks.take(np.flatnonzero(tasks.sizes)), [x for x in (wild, left and problem) if x]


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


def _held(terms: Terms, prior: ProcessPrior) -> Bool[np.ndarray, " coordinate"]:
    """The hyperparameters of the shared weights' bases, and those of the target's transform if the
    weights are held. To move them would change what the weights mean.
    """
    first = take(prior.components, 0)
    positions = with_vector(first, np.arange(vector_size(first)))
    held = np.zeros(vector_size(first), bool)
    for part in positions:
        if part.curved or (terms.sparse and isinstance(part, LogTransform)):
            for name in part.hyperparameters():
                held[getattr(part, name)] = True
    return held


def _posterior_so_far(
    prior: ProcessPrior, held: np.ndarray
) -> tuple[Hyperprior, np.ndarray, Earlier]:
    """As Gaussians: about the medians of the hyperparameters and `phi`, and of the weights."""
    assert prior.uncertainty is not None
    (first, weights), size = take((prior.components, prior.weights), 0), len(held)
    low, median, high = prior.uncertainty.quantiles_at(np.array([-1.0, 0.0, 1.0]))
    sd = np.maximum((high - low) / 2, _LEAST_SD)
    root = (sd[:size] * ~held)[:, None] * np.asarray(prior.uncertainty.root)[:size]
    whitener = np.linalg.inv(np.linalg.cholesky(root @ root.T + _LEAST_SD**2 * np.eye(size)))
    centre = with_vector(first, np.where(held, Hyperprior(first).origin, median[:size]))
    inverse = np.linalg.inv(weights.root)
    earlier = Earlier(weights, inverse.T @ inverse, prior.levels, sd[size:] ** -2.0)
    return Hyperprior(centre, whitener), median[size:], earlier


def _with_kinds_and_shocks(
    program: Program, problem: Problem, phi: np.ndarray, tasks: Ragged, kinds: int
) -> Ragged:
    """Each task with a kind that is drawn from its posterior so far, and with its shocks."""
    theta, shocks = (
        np.zeros(len(problem.hyperprior.scales)),
        find(problem.hyperprior.centre, Shocks),
    )
    assert problem.earlier is not None
    objective = Objective.of(program, problem, _of_kind(tasks, 0), phi, SAMPLE_PADDING)
    if shocks:
        compiled = partial(_converge, program, problem, phi)
        parts = [part._replace(rows=compiled(part.rows)) for part in objective.parts]
        tasks = with_shocks(tasks, jax.device_get(parts))
        objective = Objective.of(program, problem, _of_kind(tasks, 0), phi, SAMPLE_PADDING)
    if kinds == 1:
        return _of_kind(tasks, 0)
    if not problem.terms.gaussian:
        objective.refresh(theta, 4)
    chances = _responsibilities(Fitted(objective, theta), problem.earlier.weights, len(tasks))[0]
    start, n = span(len(tasks))
    uniform = (np.random.default_rng(0).permutation(n)[start : start + len(tasks)] + 0.5) / n
    return _of_kind(tasks, (chances.cumsum(axis=1)[:, :-1] < uniform[:, None]).sum(axis=1))


def _of_kind(tasks: Ragged, kinds: np.ndarray | int) -> Ragged:
    return tasks.with_columns({"kind": np.broadcast_to(kinds, len(tasks))[tasks.owner]})


@jit(0)
def _converge(
    program: Program, problem: Problem, phi: AnyArray, rows: Rows
) -> tuple[Rows, working.Converged]:
    assert problem.earlier is not None
    components = problem.hyperprior.centre
    if variances := find(components, VarianceKinds):
        components = variances.averaged(components)
    prior = TaskPrior(
        Process(problem.terms, components), problem.earlier.weights, problem.earlier.levels
    )

    def one(rows: Rows) -> tuple[Rows, working.Converged]:
        found = working.converge(program, prior, phi, rows, None, False)
        assert found.shocks is not None
        return found.shocks.added_to(rows), found

    return jax.vmap(one)(rows)


def _new_kinds(fitted: Fitted, n: int) -> dict[str, Kinds | np.ndarray]:
    """The field of `Modes` or `VarianceKinds` that the `n` tasks move, if there is either."""
    components = fitted.objective.unpack(fitted.theta)[0]
    modes, variances = find(components, Modes), find(components, VarianceKinds)
    if not (modes or variances):
        return {}
    chances, scores, excess = _responsibilities(fitted, fitted.objective.solved.weights, n)
    added = total(chances.sum(axis=0))
    if variances:
        return {"counts": variances.counts + added}
    assert modes is not None
    sums = total(tuple(np.einsum("tk,tk...->k...", chances, x) for x in (scores, excess)))
    moved = _m_step(take(modes.kinds, 0), np.asarray(modes.factors), added, *sums)
    return {"kinds": take(moved, None)}


def _m_step(
    kinds: Kinds, factors: np.ndarray, added: np.ndarray, scores: np.ndarray, excess: np.ndarray
) -> Kinds:
    """`scores` sums the standardised scores, and `excess` their products less the identity."""
    counts, roots = kinds.counts + added, kinds.roots * factors
    shift = scores / counts[:, None]
    moments = (
        np.eye(len(factors)) + excess / counts[:, None, None] - shift[..., None] * shift[:, None]
    )
    values, axes = np.linalg.eigh((moments + moments.mT) / 2)
    change = (axes * np.sqrt(values.clip(0.25))[:, None]) @ axes.mT
    logits = np.array(kinds.logits)
    logits[0] += np.log(counts / kinds.counts)
    means = kinds.means + (roots @ shift[..., None])[..., 0]
    return Kinds(means, roots @ change / factors, kinds.effects, logits, counts)


def _responsibilities(
    fitted: Fitted, weights: SharedWeights, n: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each task's chance of each kind, and its two arguments of `_m_step` under that kind."""
    objective, theta = fitted
    compiled = partial(_by_kind, objective.problem, theta, weights)
    found = [compiled(part.rows, own) for part, own in zip(objective.parts, objective.working)]
    places = np.concatenate([part.places for part in objective.parts])
    order = np.argsort(np.where(places >= 0, places, n), kind="stable")[:n]
    joint, scores, excess = (np.concatenate(x)[order].astype(float) for x in zip(*found))
    return softmax(joint, axis=1), scores, excess


@jit()
def _by_kind(
    problem: Problem, theta: Array, weights: SharedWeights, rows: Rows, working: Working | None
) -> tuple[Array, Array, Array]:
    """By Fisher's identity, the sums of the M step are gradients of the evidence."""
    process, levels, _ = problem.unpack(theta)
    modes, variances = process.find(Modes), process.find(VarianceKinds)
    size = len(modes.factors) if modes else 0

    def evidence(
        shift: Array, stretch: Array, kind: Array, rows: Rows, own: Working | None
    ) -> Array:
        rows = rows._replace(columns=rows.columns | {"kind": jnp.full(len(rows.real), kind)})
        moved = process
        if modes:
            roots = modes.kinds.roots * modes.factors
            new = modes.kinds._replace(
                means=modes.kinds.means + roots @ shift,
                roots=(roots + roots @ stretch) / modes.factors,
            )
            parts = (replace(x, kinds=new) if x is modes else x for x in process.components)
            moved = process._replace(components=tuple(parts))
        return task_evidence(moved, levels, problem, weights, rows, own)[0]

    def log_shares(rows: Rows) -> Array:
        if variances:
            return jnp.log(variances.counts)
        assert modes is not None
        x = process.inputs(rows.columns)
        known = ~x.attribute_uncertainty()[0].any()
        return take(modes.kinds, 0).log_weights(attribute_values(x)[0], known)

    def of_task(rows: Rows, own: Working | None) -> tuple[Array, Array, Array]:
        log_weights = log_shares(rows)
        at = partial(jax.value_and_grad(evidence, (0, 1)), jnp.zeros(size), jnp.zeros((size, size)))
        values, (scores, excess) = jax.lax.map(
            lambda kind: at(kind, rows, own), jnp.arange(len(log_weights))
        )
        return log_weights + values, scores, excess

    return jax.vmap(of_task)(rows, working)
