"""`GaussianProcess`: for `Curves`, and for a `Regression` with time, attributes or groups."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.scipy.special import logsumexp, ndtr
from jaxtyping import Float

from ..data.tasks import Rows
from ..distributions import stack
from ..distributions.box_cox import BoxCoxNormal
from ..errors import ModelError
from ..inference import working
from ..inference.process import (
    Marginals,
    Past,
    Posterior,
    coefficients,
    extended,
    in_time_order,
    posterior,
)
from ..inference.results import Adapted, Atoms, SigmaPoints
from ..kernels.axes import choose, merge_axes, sigma_points, take
from ..kernels.scale_mixture import normal_nodes
from ..learning.process import ROW_COST, fit_process
from ..learning.training import Training
from ..model.program import Program, Values
from ..priors.gaussian import Gaussians
from ..priors.process import (
    Process,
    ProcessPrior,
    SharedWeights,
    typical_log_noise,
)
from ..runtime.compilation import jit
from .base import CONDITIONED, Method

_LINEAR_PART = (
    "The coefficients are the linear part of the curves, at the mean of the inputs. "
    "The shared curve's plot shows the rest."
)
_MEANS = "A row mean(x) is how far the effect of x between tasks exceeds its effect within one."
_POINTS = 2048
_LINK_NODES = np.linspace(-5.5, 5.5, 192)  # SDs of the linear predictor
_FEW_NODES, _NOISE_NODES = 3.0, 9
_PRECISION_NODES = np.linspace(-9.0, 2.25, 16)  # the log of Student-t noise's precision
_CONFLICT, _LEAST_EXPLAINED = 1e-3, 0.1


class ProcessBelief(NamedTuple):
    """Led by (draw, node). Predictions also need the task's rows, and so do not use it."""

    coefficients: Gaussians  # the intercept and slopes, then those of the shared columns
    log_noise: Float[Array, "draw node"]


class ProcessStatistics(NamedTuple):
    past: Past  # led by the draws of the hyperparameters
    sums: Any  # for `TaskMeans`


@dataclass(frozen=True, kw_only=True)
class GaussianProcess(Method):
    """A Gaussian process for each task, about a shared mean, in time linear in the rows.

    Args:
        calibrate: Whether to allow for uncertainty in the prior, for unusual tasks, and for a
            task's scale to change after its last row. For a `Regression`, False is plain maximum
            likelihood.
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
        point = jax.device_get(_mean_sites(program, prior))
        notes = [_LINEAR_PART] * program.terms.curves + [_MEANS] * bool(program.terms.means)
        return prior._replace(params=point), info | {"notes": notes}

    def infer(self, program: Program, state: ProcessPrior, rows: Rows, key: Array) -> Adapted:
        return self.infer_after(program, state, rows, None)

    def has_statistics(self, program: Program) -> bool:
        return program.terms.noise == "normal" and type(self).infer is GaussianProcess.infer

    def statistics(
        self, program: Program, state: ProcessPrior, rows: Rows, earlier: ProcessStatistics | None
    ) -> ProcessStatistics:
        def one(draw: Any) -> Past:
            h, weights, past = draw
            process = Process(program.terms, state.basis, h)
            return extended(process, weights, state.levels, rows, past)

        past, sums = earlier or (None, 0.0)
        past = jax.lax.map(one, (state.hyperparameters, state.weights, past))
        return ProcessStatistics(past, state.means and sums + state.means.sums(rows))

    def infer_after(
        self, program: Program, state: ProcessPrior, rows: Rows, earlier: ProcessStatistics | None
    ) -> Adapted:
        rows = _prepared(state, rows, earlier)[0]

        def one(process: Process, weights: SharedWeights, found: Posterior) -> Any:
            gaussians = coefficients(process, weights, state.levels, rows.columns, found)
            attributes = (found.latest > -jnp.inf) * process.log_scale(rows.columns)[0]
            log_noise = typical_log_noise(process.h) + attributes + found.log_scale
            return ProcessBelief(gaussians, log_noise), _p_value(process, found)

        (gaussians, log_noise), p_values = _each_draw(program, state, rows, earlier, one)
        log_terms = gaussians.log_weights - np.log(len(log_noise))
        log_weights = log_terms - (log_evidence := logsumexp(log_terms))
        belief = ProcessBelief(gaussians._replace(log_weights=log_weights), log_noise)
        flags = {"impossible": ~jnp.isfinite(log_evidence), "conflict": p_values.mean() < _CONFLICT}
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

        def one(process: Process, weights: SharedWeights, found: Posterior) -> Any:
            reverts = self.calibrate and program.terms.time and program.terms.scale_by_task
            widening = found.reversion(process, rows.columns["time"]) if reverts else 1.0
            if n is None:
                return found.log_terms, found.marginals(widening)
            return found.log_terms, found.sample(key, n, widening, shared, linked)

        log_terms, found = _each_draw(program, state, rows, earlier, one)
        if n is None:
            log_weights = jnp.tile(jax.nn.log_softmax(log_terms.ravel()), (len(back), 1))
            return log_weights, jax.tree.map(lambda x: x.swapaxes(0, 1)[back], found)
        gumbel = jax.random.gumbel(jax.random.fold_in(shared, 1), (n, len(log_terms)))
        draw = jnp.argmax(logsumexp(log_terms, 1) + gumbel, axis=1)
        predictor, noise = (x[draw, :, jnp.arange(n)].T[back] for x in found)
        errors = jax.random.normal(jax.random.fold_in(key, 3), noise.shape) if linked else None
        if program.terms.noise == "student_t":
            half = program.shared(state.params)["df"] / 2
            noise *= half / jax.random.gamma(jax.random.fold_in(key, 2), half, noise.shape)
        return jnp.tile(draw, (len(back), 1)), predictor, noise, errors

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
            predictor = mean[0] + jnp.sqrt(variance[0]) * _LINK_NODES.copy()[:, None]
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
        draw, predictor, noise, errors = jax.tree.map(jnp.transpose, columns[CONDITIONED])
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
        draw, predictor, noise, _ = jax.tree.map(jnp.transpose, columns[CONDITIONED])
        return _moments(program, state, columns, draw[:, 0], predictor, noise)

    def population(self, program: Program, state: ProcessPrior) -> Atoms:
        roots = state.weights.root if state.mean_root is None else state.mean_root[None]
        weights = merge_axes(state.weights.mean[:, None] + jax.vmap(sigma_points)(roots))
        log_noise = jax.vmap(lambda h: typical_log_noise(h) * 1.0)(state.hyperparameters)
        log_noise = jnp.repeat(log_noise, len(weights) // len(log_noise))
        coefficients = weights[:, : 1 + program.terms.features + program.terms.shared]
        values = _named(program, state, coefficients, log_noise, weights)
        return take(SigmaPoints(jnp.zeros(len(weights)), values), np.s_[:, None])

    def atoms(
        self, program: Program, state: ProcessPrior, belief: ProcessBelief, key: Array
    ) -> Atoms:
        which, standard, log_weights = merge_axes(belief.coefficients).points(_POINTS)
        return Atoms(log_weights, _sites(program, state, belief, which, standard, key))

    def draw(
        self, program: Program, state: ProcessPrior, belief: ProcessBelief, key: Array, n: int
    ) -> Values:
        keys, (log_weights, mean, _) = jax.random.split(key, 3), merge_axes(belief.coefficients)
        standard = jax.random.normal(keys[0], (n, mean.shape[1]))
        return _sites(program, state, belief, choose(keys[1], log_weights, n), standard, keys[2])

    def estimates(self, program: Program, state: ProcessPrior) -> Values:
        terms, unit = program.terms, _scale(program, state)[1]
        h, weights = jax.tree.map(lambda x: x.mean(axis=0), (state.hyperparameters, state.weights))
        found = {"label_sd": unit * jnp.exp(h["label_sd"])}
        for name in {"drift", "smooth"} & {k.removesuffix("_sd") for k in h}:
            found[f"{name}_sd"] = unit * jnp.exp(h[f"{name}_sd"])
            found[f"{name}_range"] = jnp.exp(h[f"{name}_range"])
        found |= {name: h[name] for name in ("power", "scale_effects") if name in h}
        if terms.nugget and terms.noise is None:
            found["overdispersion"] = jnp.exp(h["noise"])
        return found | _effects(program, unit * weights.mean)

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
) -> Any:
    """`fn(process, weights, posterior)` under each draw of the hyperparameters."""

    def one(draw: Any) -> Any:
        process, weights = Process(program.terms, state.basis, draw[0]), draw[1]
        rest = working.converge(program, process, weights, state.levels, state.params, rows)
        found = posterior(process, weights, state.levels, rows, rest, state.tail, draw[2])
        if rest is not None:
            correction = working.correction(program, state.params, rows, rest, found)
            found = found._replace(log_terms=found.log_terms + correction)
        return fn(process, weights, found)

    return jax.lax.map(one, (state.hyperparameters, state.weights, earlier and earlier.past))


def _p_value(process: Process, found: Posterior) -> Array:
    """The prior's chance of coefficients, or of a scale, as far out as this task's."""
    weights = jax.nn.softmax(found.log_terms)
    # Each posterior mean, in units of its SD over the tasks that the prior's body would give.
    eigenvalues = (found.axes**2).sum(axis=0)
    explained = weights @ (found.shrinkage * eigenvalues)
    squares = (weights @ found.mean) ** 2 * eigenvalues
    variance = process.scale_prior.coefficient_variance(found.log_scale) @ weights
    tested = explained > _LEAST_EXPLAINED
    furthest = jnp.sqrt(jnp.max(jnp.where(tested, squares / (variance * explained), 0.0)))
    p_value = 2 * ndtr(-furthest) * jnp.maximum(tested.sum(), 1)  # Bonferroni
    if (sd := process.scale_prior.sd) is None:
        return p_value
    return jnp.minimum(p_value, 2 * ndtr(-(weights @ found.log_scale) / sd))


def _scale(program: Program, state: ProcessPrior) -> tuple[Any, Any]:
    """The origin and unit of the transformed target, on the scale of the program's coefficients:
    the log for a log-normal, and else the target's own near its geometric mean.
    """
    if (box_cox := state.basis.box_cox) is None:
        return 0.0, 1.0
    if program.analysis.families["y"] is dist.LogNormal:
        return jnp.log(box_cox.centre), box_cox.unit
    return box_cox.centre, box_cox.centre * box_cox.unit


def _effects(program: Program, weights: Array) -> Values:
    """Of the attributes on each coefficient, of the task's means, and of dense groups' levels."""
    terms = program.terms
    sizes = [1 + terms.features + terms.shared, terms.attribute_terms * terms.moved, terms.means]
    sizes.append(sum(terms.labels[i].levels for i in terms.dense(attribute=False)))
    _, effects, means, groups, _ = jnp.split(weights, np.cumsum(sizes), axis=-1)
    effects = effects.reshape(*weights.shape[:-1], terms.attribute_terms, terms.moved)
    return {"effects": effects, "means": means, "groups": groups}


def _sites(
    program: Program,
    state: ProcessPrior,
    belief: ProcessBelief,
    which: Array,
    standard: Array,
    key: Array,
) -> Values:
    (gaussians, log_noise), draw = merge_axes(belief), which // belief.log_noise.shape[1]
    noise = jax.random.normal(key, (len(which), state.weights.mean.shape[1]))
    weights = state.weights.mean[:, None] + noise @ state.weights.root.mT
    weights = weights[draw, jnp.arange(len(which))]
    return _named(program, state, gaussians.at(which, standard), log_noise[which], weights)


def _named(
    program: Program, state: ProcessPrior, coefficients: Array, log_noise: Array, weights: Array
) -> Values:
    terms, (centre, unit) = program.terms, _scale(program, state)
    intercept, slopes, shared = jnp.split(unit * coefficients, [1, 1 + terms.features], axis=1)
    values = {"intercept": centre + intercept[:, 0], "slopes": slopes, "shared": shared}
    values |= {"noise": unit * jnp.exp(log_noise)} if terms.noise else {}
    sites = {name: values[name] for name in values if name in program.latents | program.params}
    return sites | _effects(program, unit * weights)


@jit(0)
def _mean_sites(program: Program, state: ProcessPrior) -> Array:
    """`phi`, with the shared coefficients and any shared noise at their estimates."""
    terms, pieces = program.terms, program.split(state.params, program.params)
    unit = _scale(program, state)[1]
    if "shared" in pieces:
        mean = state.weights.mean.mean(axis=0)
        pieces["shared"] = unit * mean[1 + terms.features :][: terms.shared]
    if "noise" in pieces and terms.noise:
        pieces["noise"] = typical_log_noise(state.hyperparameters).mean() + jnp.log(unit)
    return jnp.concatenate([jnp.zeros(0), *map(jnp.ravel, pieces.values())])


def _components(state: ProcessPrior, columns: dict[str, Any]) -> tuple[Array, Any, Marginals]:
    """The log-weight of each node, its draw of the hyperparameters, and its `Marginals`."""
    log_weights, marginals = columns[CONDITIONED]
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

    nodes, weights = normal_nodes(_NOISE_NODES if terms.nugget else 1)
    means, variances = jax.vmap(at)(jnp.asarray(nodes))
    mean = jnp.tensordot(weights, means, 1)
    return mean, jnp.tensordot(weights, variances + (means - mean) ** 2, 1)


def _linked(program: Program, state: ProcessPrior, columns: dict[str, Any], at: Array) -> Any:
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
    return jax.vmap(BoxCoxNormal)(mean + offset, sd, take(each, draw))
