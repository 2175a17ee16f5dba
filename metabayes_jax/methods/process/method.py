"""`GaussianProcess`: for `Curves`, and for a `Regression` with time, attributes or groups."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.scipy.special import logsumexp

from ...data.tasks import Rows
from ...distributions import stack
from ...distributions.box_cox import BoxCoxNormal
from ...errors import ModelError
from ...fitting.gaussians import Gaussians
from ...fitting.training import Training
from ...kernels.axes import choose, merge_axes, take
from ...kernels.scale_mixture import covers_posterior, normal_nodes
from ...model.program import Program, Values
from ..base import CONDITIONED, Method
from ..results import Adapted, Atoms
from . import sites, working
from .fit import fit_process
from .objective import ROW_COST
from .posterior import (
    CONFLICT,
    Marginals,
    Past,
    Posterior,
    coefficients,
    extended,
    in_time_order,
    posterior,
)
from .prior import Process, ProcessPrior, ceilings, typical_log_noise
from .sites import ProcessBelief

_LINEAR_PART = (
    "The coefficients are those of a straight line through the curves, at the mean of the inputs. "
    "The shared curve's plot shows the rest."
)
_TRANSFORMED = (
    "All figures are in the target's units. A task's intercept is its median there, and its slopes "
    "and noise hold at that level. Shared rows hold at the target's geometric mean."
)
_MEANS = "A row mean(x) is how far the effect of x between tasks exceeds its effect within one."
_POINTS = 2048
_SURE = 3.0  # SDs below its mean, which a forecast is sure to reach
_LINK_NODES = np.linspace(-5.5, 5.5, 192)  # SDs of the linear predictor
_FEW_NODES, _NOISE_NODES = 3.0, 9
_PRECISION_NODES = np.linspace(-9.0, 2.25, 16)  # the log of Student-t noise's precision


class ProcessStatistics(NamedTuple):
    past: Past  # led by the draws of the hyperparameters
    sums: Any  # for `TaskMeans`
    excess: Array | None  # of the task's greatest target over the prior's ceiling


@dataclass(frozen=True, kw_only=True)
class GaussianProcess(Method):
    """A Gaussian process for each task, about a shared mean, in time linear in the rows.

    Args:
        calibrate: Whether to allow for uncertainty in the prior, for unusual tasks, and for a
            task's scale to change after its last row. For a `Regression`, False is plain maximum
            likelihood.

    Raises:
        ModelError: An option is invalid.

    Examples:
        >>> method = mb.GaussianProcess(calibrate=False)
        >>> mb.fit(model, history, task="Subject", time="Days", method=method)
        Prior(GaussianProcess, 17 tasks, 170 rows)
    """

    calibrate: bool = True
    learns_prior: ClassVar[bool] = True
    conditions_on_rows: ClassVar[bool] = True
    compiles_slowly: ClassVar[bool] = True
    differentiable: ClassVar[bool] = False

    def fit(self, program: Program, training: Training) -> tuple[ProcessPrior, dict[str, Any]]:
        if training.steps == 0:
            raise ModelError("This model has no written prior to keep, so steps must be positive.")
        prior, info = fit_process(program, training, self.calibrate)
        point = jax.device_get(sites.point_params(program, prior))
        notes = [_LINEAR_PART] * program.terms.curves + [_MEANS] * bool(program.terms.means)
        notes += [_TRANSFORMED] * (
            program.terms.curves and not program.terms.log_link and bool(program.terms.transform)
        )
        return prior._replace(params=point), info | {"notes": notes + info["notes"]}

    def infer(self, program: Program, state: ProcessPrior, rows: Rows, key: Array) -> Adapted:
        return self.infer_after(program, state, rows, None)

    def has_statistics(self, program: Program) -> bool:
        # The levels of a group that a task has, and so its coefficients, change with its rows.
        fixed = program.terms.noise == "normal" and not program.terms.groups
        return fixed and type(self).infer is GaussianProcess.infer

    def statistics(
        self, program: Program, state: ProcessPrior, rows: Rows, earlier: ProcessStatistics | None
    ) -> ProcessStatistics:
        def one(draw: Any) -> Past:
            h, weights, past = draw
            process = Process(program.terms, state.basis, h)
            return extended(process, weights, state.levels, rows, past)

        past, sums, _ = earlier or (None, 0.0, None)
        past = jax.lax.map(one, (state.hyperparameters, state.weights, past))
        sums = state.means and sums + state.means.sums(rows)
        return ProcessStatistics(past, sums, _excess(state, rows, earlier))

    def infer_after(
        self, program: Program, state: ProcessPrior, rows: Rows, earlier: ProcessStatistics | None
    ) -> Adapted:
        rows = _prepared(state, rows, earlier)[0]

        def one(process: Process, draw: Array, found: Posterior) -> Any:
            weights, projection = take((state.weights, state.projection), draw)
            gaussians = coefficients(
                process, weights, projection, state.levels, rows.columns, found
            )
            attributes = (found.latest > -jnp.inf) * process.log_scale(rows.columns)[0]
            log_noise = typical_log_noise(process.h) + attributes + found.log_scale
            placed = covers_posterior(found.log_terms) if program.terms.scale_by_task else True
            return ProcessBelief(gaussians, log_noise), found.p_value, jnp.asarray(placed)

        (belief, p_values, placed), settled = _each_draw(program, state, rows, earlier, one)
        gaussians, log_noise = belief
        log_terms = gaussians.log_weights - np.log(len(log_noise))
        log_weights = log_terms - (log_evidence := logsumexp(log_terms))
        belief = ProcessBelief(gaussians._replace(log_weights=log_weights), log_noise)
        flags = {"impossible": ~jnp.isfinite(log_evidence), "conflict": p_values.mean() < CONFLICT}
        flags["unconverged"] = ~(settled & (jnp.exp(log_weights).sum(axis=1) @ placed > 0.5))
        return Adapted(belief, log_evidence, flags)

    def condition(
        self,
        program: Program,
        state: ProcessPrior,
        rows: Rows,
        key: Array,
        shared: Array,
        n: int | None,
        earlier: ProcessStatistics | None = None,
    ) -> Any:
        (rows, back), linked = _prepared(state, rows, earlier), program.terms.noise is None

        def one(process: Process, _: Array, found: Posterior) -> Any:
            reverts = self.calibrate and program.terms.time and program.terms.scale_by_task
            widening = found.reversion(process, rows.columns["time"]) if reverts else 1.0
            mean, variance, noise = marginals = found.marginals(widening)
            sd = jnp.sqrt(jnp.maximum(variance - linked * noise, 0.0))
            least = (mean - _SURE * sd) @ jax.nn.softmax(found.log_terms)
            if n is None:
                return found.log_terms, least, marginals
            return found.log_terms, least, found.sample(key, n, widening, shared, linked)

        (log_terms, least, found), _ = _each_draw(program, state, rows, earlier, one)
        least = jax.nn.softmax(logsumexp(log_terms, 1)) @ least[:, back]
        ceiling = _ceiling(state, _excess(state, rows, earlier), least)
        if n is None:
            log_weights = jnp.tile(jax.nn.log_softmax(log_terms.ravel()), (len(back), 1))
            return ceiling, (log_weights, jax.tree.map(lambda x: x.swapaxes(0, 1)[back], found))
        gumbel = jax.random.gumbel(jax.random.fold_in(shared, 1), (n, len(log_terms)))
        draw = jnp.argmax(logsumexp(log_terms, 1) + gumbel, axis=1)
        predictor, noise = (x[draw, :, jnp.arange(n)].T[back] for x in found)
        errors = jax.random.normal(jax.random.fold_in(key, 3), noise.shape) if linked else None
        if program.terms.noise == "student_t":
            half = program.shared(state.params)["df"] / 2
            noise *= half / jax.random.gamma(jax.random.fold_in(key, 2), half, noise.shape)
        return ceiling, (jnp.tile(draw, (len(back), 1)), predictor, noise, errors)

    def predictive(
        self,
        program: Program,
        state: ProcessPrior,
        belief: ProcessBelief,
        columns: dict[str, Any],
        target: str,
        key: Array,
    ) -> tuple[Array, Any]:
        log_weights, draw, (mean, variance, noise) = _components(state, columns)
        if program.terms.noise is None:
            # The draws of the hyperparameters are merged into the one normal with their moments.
            centre = (weights := jnp.exp(log_weights)) @ mean
            sd = jnp.sqrt(weights @ (variance + (mean - centre) ** 2))
            predictor = centre + sd * _LINK_NODES.copy()[:, None]
            log_weights = jax.nn.log_softmax(-(_LINK_NODES**2) / 2)
            return log_weights, _linked(program, state, columns, predictor)
        if program.terms.noise == "student_t":
            half = program.shared(state.params)["df"] / 2
            # The nodes close up as the degrees of freedom grow.
            nodes = _PRECISION_NODES.copy() * jnp.minimum(1, (2 / half) ** 0.6)
            mixing = jax.nn.log_softmax(half * (nodes - jnp.exp(nodes)))
            log_weights = (log_weights[:, None] + mixing).ravel()
            noise = merge_axes(noise[:, None] * jnp.exp(-nodes)[:, None])
            mean, variance, draw = (
                jnp.repeat(x, len(nodes), axis=0) for x in (mean, variance, draw)
            )
        return log_weights, _normal(program, state, columns, draw, mean, variance + noise)

    def joint_predictive(
        self,
        program: Program,
        state: ProcessPrior,
        belief: ProcessBelief,
        columns: dict[str, Any],
        target: str,
        key: Array,
        n: int,
    ) -> Any:
        draw, predictor, noise, errors = jax.tree.map(jnp.transpose, columns[CONDITIONED][1])
        if program.terms.noise is None:
            return _linked(program, state, columns, predictor + jnp.sqrt(noise) * errors)
        return _normal(program, state, columns, draw[:, 0], predictor, noise)

    def expected(
        self,
        program: Program,
        state: ProcessPrior,
        belief: ProcessBelief,
        columns: dict[str, Any],
        target: str,
        key: Array,
    ) -> tuple[Array, Any]:
        log_weights, draw, (mean, variance, noise) = _components(state, columns)
        if program.terms.noise is None:
            variance = jnp.maximum(variance - noise, 0.0)
        elif state.basis.box_cox is None:
            return log_weights, _normal(program, state, columns, draw, mean, variance + 1e-24)
        ones = jnp.ones((len(mean), 1))
        which, standard, log_weights = Gaussians(log_weights, 0 * ones, ones).points(_POINTS)
        predictor = mean[which] + jnp.sqrt(variance[which]) * standard
        return log_weights, _moments(program, state, columns, draw[which], predictor, noise[which])[
            0
        ]

    def joint_expected(
        self,
        program: Program,
        state: ProcessPrior,
        belief: ProcessBelief,
        columns: dict[str, Any],
        target: str,
        key: Array,
        shared: Array,
        n: int,
    ) -> tuple[Array, Array]:
        draw, predictor, noise, _ = jax.tree.map(jnp.transpose, columns[CONDITIONED][1])
        return _moments(program, state, columns, draw[:, 0], predictor, noise)

    def population(self, program: Program, state: ProcessPrior) -> Atoms:
        return sites.population(program, state)

    def between_tasks(self, state: ProcessPrior) -> ProcessPrior:
        return state if state.mean_root is not None else sites.with_known_slopes(state)

    def atoms(
        self, program: Program, state: ProcessPrior, belief: ProcessBelief, key: Array
    ) -> Atoms:
        which, standard, log_weights = merge_axes(belief.coefficients).points(_POINTS)
        return Atoms(log_weights, sites.of_belief(program, state, belief, which, standard, key))

    def draw(
        self, program: Program, state: ProcessPrior, belief: ProcessBelief, key: Array, n: int
    ) -> Values:
        keys, (log_weights, mean, _) = jax.random.split(key, 3), merge_axes(belief.coefficients)
        standard = jax.random.normal(keys[0], (n, mean.shape[1]))
        return sites.of_belief(
            program, state, belief, choose(keys[1], log_weights, n), standard, keys[2]
        )

    def estimates(self, program: Program, state: ProcessPrior) -> Values:
        return sites.estimates(program, state)

    def has_tails(self, state: ProcessPrior) -> bool:
        return state.tail is not None

    def low_sample_size(self, program: Program, belief: ProcessBelief, sample_size: Any) -> Any:
        return program.terms.noise is None and sample_size < _FEW_NODES

    def runs_quickly(self, program: Program) -> bool:
        return program.terms.noise == "normal"

    def row_cost(self, state: ProcessPrior) -> int:
        return ROW_COST


def _prepared(
    state: ProcessPrior, rows: Rows, earlier: ProcessStatistics | None
) -> tuple[Rows, Array]:
    if state.means is not None:
        rows = state.means.in_task(rows, earlier.sums if earlier else 0)
    return in_time_order(rows)


def _each_draw(
    program: Program,
    state: ProcessPrior,
    rows: Rows,
    earlier: ProcessStatistics | None,
    fn: Callable[..., Any],
) -> tuple[Any, Array]:
    """`fn(process, draw, posterior)` under each draw of the hyperparameters; and whether the
    working rows converged. One set of those, at the draws' mean, serves for all.
    """
    terms, basis, levels, phi = program.terms, state.basis, state.levels, state.params
    h, central = jax.tree.map(lambda x: x.mean(axis=0), (state.hyperparameters, state.weights))
    rest, settled = working.converge(
        program, Process(terms, basis, h), central, levels, phi, rows, state.tail
    )

    def one(draw: Any) -> Any:
        process, weights = Process(terms, basis, draw[0]), draw[1]
        found = posterior(process, weights, levels, rows, rest, state.tail, draw[2])
        if rest is not None:
            correction = working.correction(program, phi, rows, rest, found)
            found = found._replace(log_terms=found.log_terms + correction)
        return fn(process, draw[3], found)

    draws = state.hyperparameters, state.weights, earlier and earlier.past
    return jax.lax.map(one, (*draws, jnp.arange(len(state.weights.mean)))), settled


def _excess(state: ProcessPrior, rows: Rows, earlier: ProcessStatistics | None) -> Array | None:
    """How far a task's own rows raise the prior's ceiling."""
    if (ceiling := state.basis.ceiling) is None:
        return None
    excess = jnp.where(rows.real, ceilings(rows.columns, state.basis.box_cox) - ceiling, 0.0).max()
    return jnp.maximum(excess, 0.0 if earlier is None or earlier.excess is None else earlier.excess)


def _ceiling(state: ProcessPrior, excess: Array | None, least: Array) -> Array | None:
    """For each row, the linear predictor above which a logarithm's inverse rises only linearly.

    The mean of a wide log-normal comes from values far above any that were seen, on which the data
    are silent. A forecast that is sure to be at `least` as high takes the ceiling with it.
    """
    if state.basis.ceiling is None or excess is None:
        return None
    unit = 1.0 if state.basis.box_cox is None else state.basis.box_cox.unit
    return jnp.maximum(state.basis.ceiling + excess, least + 1 / unit)


def _components(state: ProcessPrior, columns: dict[str, Any]) -> tuple[Array, Any, Marginals]:
    """The log-weight of each node, its draw of the hyperparameters, and its `Marginals`."""
    log_weights, marginals = columns[CONDITIONED][1]
    n, draws = log_weights.shape[1], len(state.weights.mean)
    found = Marginals(*(x.reshape(len(x), -1).T for x in marginals))
    return log_weights[0], jnp.arange(n) // (n // draws), found


def _moments(
    program: Program,
    state: ProcessPrior,
    columns: dict[str, Any],
    draw: Array,
    predictor: Array,
    noise: Array,
) -> tuple[Array, Array]:
    """The target's mean and variance, given its linear predictor less the white noise."""
    terms, shape = program.terms, columns["y"].shape
    if terms.noise is not None:
        return program.moments(_normal(program, state, columns, draw, predictor, noise), shape)

    def at(node: Array) -> tuple[Array, Array]:
        fns = _linked(program, state, columns, predictor + node * jnp.sqrt(noise))
        return program.moments(fns, shape)

    nodes, weights = normal_nodes(_NOISE_NODES if "noise" in state.hyperparameters else 1)
    means, variances = jax.vmap(at)(jnp.asarray(nodes))
    mean = jnp.tensordot(weights, means, 1)
    return mean, jnp.tensordot(weights, variances + (means - mean) ** 2, 1)


def _linked(program: Program, state: ProcessPrior, columns: dict[str, Any], at: Array) -> Any:
    if (ceiling := columns[CONDITIONED][0]) is not None:
        at = jnp.minimum(at, ceiling) + jnp.log1p(jnp.maximum(at - ceiling, 0.0))

    def distribution(predictor: Array) -> Any:
        values = working.at_predictor(program, state.params, predictor)
        return program.distributions(values, columns)["y"]

    return stack(distribution, at, program.analysis.families["y"])


def _normal(
    program: Program,
    state: ProcessPrior,
    columns: dict[str, Any],
    draw: Any,
    mean: Array,
    variance: Array,
) -> Any:
    """A stack of normal distributions for the transformed target."""
    sd = jnp.sqrt(variance)
    if state.basis.box_cox is None:
        return jax.vmap(dist.Normal)(mean + columns.get("offset", 0.0), sd)
    each: Any = jax.vmap(lambda h: Process(program.terms, state.basis, h).box_cox)(
        state.hyperparameters
    )
    offset = Process(program.terms, state.basis, {}).offset(columns)
    box_cox = take(each, draw)
    if (ceiling := columns[CONDITIONED][0]) is not None:
        high = state.basis.box_cox.centre * jnp.exp(state.basis.box_cox.unit * (ceiling + offset))
        box_cox = box_cox._replace(high=jnp.minimum(box_cox.high[:, None], high))
    return jax.vmap(BoxCoxNormal)(mean + offset, sd, box_cox)
