"""The kinds and shocks of further tasks, and a step of incremental EM on the kinds."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import softmax

from ....data.tasks import Ragged, Rows
from ....kernels.axes import AnyArray, take
from ....model.program import Program
from ....runtime.compilation import jit
from ....runtime.devices import total
from .. import working
from ..components import Modes, Shocks, VarianceKinds
from ..components.modes import Kinds, attribute_values
from ..evidence import task_evidence
from ..linear_model import TaskPrior
from ..maximum import SAMPLE_PADDING, Fitted
from ..objective import Objective
from ..observations import Working, with_kind
from ..prior import SharedWeights
from ..problem import Problem
from ..process import Process, find
from .series import draw_kinds, with_kinds, with_shocks


def with_kinds_and_shocks(
    program: Program, problem: Problem, phi: np.ndarray, tasks: Ragged, kinds: int
) -> Ragged:
    """Each task with a kind that is drawn from its posterior so far, and with its shocks."""
    theta, shocks = (
        np.zeros(len(problem.hyperprior.scales)),
        find(problem.hyperprior.centre, Shocks),
    )
    assert problem.earlier is not None
    tasks = with_kinds(tasks, 0 * tasks.sizes)
    objective = Objective.of(program, problem, tasks, phi, SAMPLE_PADDING)
    if shocks:
        compiled = partial(_converge, program, problem, phi)
        parts = [part._replace(rows=compiled(part.rows)) for part in objective.parts]
        tasks = with_shocks(tasks, jax.device_get(parts))
        objective = Objective.of(program, problem, tasks, phi, SAMPLE_PADDING)
    if kinds == 1:
        return tasks
    if not problem.terms.gaussian:
        objective.refresh(theta, 4)
    chances = _responsibilities(Fitted(objective, theta), problem.earlier.weights, len(tasks))[0]
    return with_kinds(tasks, draw_kinds(chances))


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
    return jax.vmap(partial(working.with_found_shocks, program, prior, phi))(rows)


def new_kinds(fitted: Fitted, n: int) -> dict[str, Any]:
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
        rows = with_kind(rows, kind)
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
