"""`GaussianProcess`: for `Curves`, and for a `Regression` with time, attributes or groups."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logsumexp

from ...data.chunks import GENEROUS_PADDING
from ...data.tasks import Rows
from ...errors import ModelError
from ...fitting.training import Training
from ...kernels.axes import merge_axes, take
from ...kernels.scale_mixture import covers_posterior
from ...model.program import Program, Values
from ..abilities import TABLE, Abilities
from ..base import Compilation, Conditioner, Info, Method, Streaming
from ..population import Draws, Population
from ..predictor import Predictor
from ..results import Adapted, Atoms
from . import sites, working
from .fit import fit_process
from .objective import ROW_COST
from .posterior import (
    CONFLICT,
    Past,
    Posterior,
    coefficients,
    extended,
    in_time_order,
    posterior,
)
from .predictor import (
    POINTS,
    JointPredictor,
    MarginalPredictor,
    RowDraws,
    RowMarginals,
    SitePredictor,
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
_SURE = 3.0  # SDs below its mean, which a forecast is sure to reach
_PREDICTORS: dict[type, type[Predictor]] = {
    ProcessBelief: SitePredictor,
    RowMarginals: MarginalPredictor,
    RowDraws: JointPredictor,
}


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

    @property
    def abilities(self) -> Abilities:
        return TABLE["GaussianProcess"]

    def fit(self, program: Program, training: Training) -> tuple[ProcessPrior, Info]:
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
        return self._infer_after(program, state, rows, None)

    def streaming(self, program: Program) -> Streaming | None:
        # The levels of a group that a task has, and so its coefficients, change with its rows.
        terms, own_infer = program.terms, type(self).infer is not GaussianProcess.infer
        if terms.noise != "normal" or terms.groups or own_infer:
            return None
        functions = partial(self._statistics, program), partial(self._infer_after, program)
        return Streaming(*functions, time="time" if terms.time else None)

    def conditioner(self, program: Program) -> Conditioner:
        return partial(self._condition, program)

    def _statistics(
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

    def _infer_after(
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

    def _condition(
        self,
        program: Program,
        state: ProcessPrior,
        rows: Rows,
        key: Array,
        common: Array,
        n: int | None,
        earlier: ProcessStatistics | None,
    ) -> RowMarginals | RowDraws:
        (rows, back), linked = _prepared(state, rows, earlier), program.terms.noise is None

        def one(process: Process, _: Array, found: Posterior) -> Any:
            reverts = self.calibrate and program.terms.time and program.terms.scale_by_task
            widening = found.reversion(process, rows.columns["time"]) if reverts else 1.0
            mean, variance, noise = marginals = found.marginals(widening)
            sd = jnp.sqrt(jnp.maximum(variance - linked * noise, 0.0))
            least = (mean - _SURE * sd) @ jax.nn.softmax(found.log_terms)
            if n is None:
                return found.log_terms, least, marginals
            return found.log_terms, least, found.sample(key, n, widening, common, linked)

        (log_terms, least, found), _ = _each_draw(program, state, rows, earlier, one)
        least = jax.nn.softmax(logsumexp(log_terms, 1)) @ least[:, back]
        ceiling = _ceiling(state, _excess(state, rows, earlier), least)
        if n is None:
            log_weights = jnp.tile(jax.nn.log_softmax(log_terms.ravel()), (len(back), 1))
            by_row = jax.tree.map(lambda x: x.swapaxes(0, 1)[back], found)
            return RowMarginals(ceiling, log_weights, by_row)
        gumbel = jax.random.gumbel(jax.random.fold_in(common, 1), (n, len(log_terms)))
        draw = jnp.argmax(logsumexp(log_terms, 1) + gumbel, axis=1)
        predictor, noise = (x[draw, :, jnp.arange(n)].T[back] for x in found)
        errors = jax.random.normal(jax.random.fold_in(key, 3), noise.shape) if linked else None
        if program.terms.noise == "student_t":
            half = program.shared(state.params)["df"] / 2
            noise *= half / jax.random.gamma(jax.random.fold_in(key, 2), half, noise.shape)
        return RowDraws(ceiling, jnp.tile(draw, (len(back), 1)), predictor, noise, errors)

    def atoms(
        self, program: Program, state: ProcessPrior, belief: ProcessBelief, key: Array
    ) -> Atoms:
        which, standard, log_weights = merge_axes(belief.coefficients).points(POINTS)
        return Atoms(log_weights, sites.of_belief(program, state, belief, which, standard, key))

    def predictor(
        self, program: Program, state: ProcessPrior, belief: ProcessBelief | RowMarginals | RowDraws
    ) -> Predictor:
        return _PREDICTORS[type(belief)](self, program, state, belief)

    def population(self, program: Program, state: ProcessPrior) -> Population:
        return ProcessPopulation(program, state)

    def row_cost(self, state: ProcessPrior) -> int:
        return ROW_COST

    def compilation(self, program: Program) -> Compilation:
        return Compilation(program.terms.noise == "normal", GENEROUS_PADDING)


class ProcessPopulation(Population):
    state: ProcessPrior

    def between_tasks(self) -> ProcessPrior:
        state = self.state
        return state if state.mean_root is not None else sites.with_known_slopes(state)

    def draws(self) -> Atoms:
        return sites.population(self.program, self.state)

    def draws_are(self) -> Draws:
        return Draws.POSTERIOR if self.state.mean_root is None else Draws.SAMPLING

    def normal_sites(self) -> set[str]:
        linear = {"shared", "effects", "means", "groups", "scale_effects", "power"}
        return linear | {"intercept", "slopes"} if self.state.basis.box_cox is None else linear

    def estimates(self) -> Values:
        return sites.estimates(self.program, self.state)

    def has_tails(self) -> bool:
        return self.state.tail is not None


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
