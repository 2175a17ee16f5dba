"""A Gaussian process's coefficients and hyperparameters as values of the model's sites."""

from functools import lru_cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.flatten_util import ravel_pytree
from jaxtyping import Float
from scipy.special import ndtri

from ...fitting.gaussians import Gaussians
from ...kernels.axes import merge_axes, take
from ...model.program import Program, Values
from ...runtime.compilation import jit
from ..results import Atoms
from .prior import Hyperparameters, Process, ProcessPrior, typical_log_noise

_DRAWS = 1024
_TASKS = (32, 128)  # the least that stand for the population: without a transform, and with one


class ProcessBelief(NamedTuple):
    """Led by (draw, node). Predictions also need the task's rows, and so do not use it."""

    coefficients: Gaussians  # the intercept and slopes, then those of the shared columns
    log_noise: Float[Array, "draw node"]


def estimates(program: Program, state: ProcessPrior) -> Values:
    h, weights = jax.tree.map(
        lambda x: x.mean(axis=0), (state.hyperparameters, state.reported_weights)
    )
    return _hyperparameters(program, state, h) | _effects(program, state, weights.mean)


@jit(0)
def point_params(program: Program, state: ProcessPrior) -> Array:
    """`phi`, with the shared coefficients and any shared noise at their estimates."""
    terms, pieces = program.terms, program.split(state.params, program.params)
    unit = _unit(program, state)
    if "shared" in pieces:
        mean = state.reported_weights.mean.mean(axis=0)
        pieces["shared"] = unit * mean[1 + terms.features :][: terms.shared]
    if "noise" in pieces and terms.noise:
        pieces["noise"] = typical_log_noise(state.hyperparameters).mean() + jnp.log(unit)
    return jnp.concatenate([jnp.zeros(0), *map(jnp.ravel, pieces.values())])


def of_belief(
    program: Program,
    state: ProcessPrior,
    belief: ProcessBelief,
    which: Array,
    standard: Array,
    key: Array,
) -> Values:
    """At standard normal points of the Gaussians `which`, with draws of what all tasks share."""
    (gaussians, log_noise), draw = merge_axes(belief), which // belief.log_noise.shape[1]
    keys, n = jax.random.split(key), len(which)
    mean, root = state.reported_weights
    noise = jax.random.normal(keys[0], (n, mean.shape[1]))
    weights = (mean[:, None] + noise @ root.mT)[draw, jnp.arange(n)]
    h, coefficients = take(state.hyperparameters, draw), gaussians.at(which, standard)
    values = jax.vmap(partial(_of_task, program, state))(h, coefficients, log_noise[which])
    values |= _effects(program, state, weights)
    if state.uncertainty is None or state.mean_root is not None:
        return values
    drawn = state.uncertainty.at(jax.random.normal(keys[1], (n, len(state.uncertainty.root))))
    return values | jax.vmap(lambda x: _of_prior(program, state, *_split(state, x)))(drawn)


def population(program: Program, state: ProcessPrior) -> Atoms:
    """Typical tasks, under each of many quasi-random draws of the weights and hyperparameters."""
    terms, (n, size) = program.terms, state.weights.mean.shape
    spread, own = state.uncertainty, 1 + terms.features
    width = size + (0 if spread is None else len(spread.root))
    balanced = state.mean_root is not None and 4 * width <= _DRAWS  # for exact standard errors
    standard = (_balanced_normal if balanced else _quasi_normal)(_DRAWS, width).copy()
    mean, roots = state.reported_weights
    roots = roots if state.mean_root is None else state.mean_root[None]
    # With a triangular root, the leading weights get the most even coordinates.
    errors = standard[:, :size].reshape(n, -1, size) @ jnp.linalg.qr(roots.mT, "r")
    weights = merge_axes(mean[:, None] + errors)
    if spread is None:
        h = take(state.hyperparameters, np.arange(_DRAWS) * n // _DRAWS)
        phi = jnp.tile(state.params, (_DRAWS, 1))
    else:
        h, phi = jax.vmap(partial(_split, state))(spread.at(standard[:, size:]))
    least = _TASKS[state.basis.box_cox is not None]
    tasks = _balanced_normal(max(least, 4 * (own + 1)), own + 1).copy()

    def one(h: Hyperparameters, phi: Array, weights: Array) -> Values:
        process = Process(terms, state.basis, h)
        scale, loadings = process.scale_prior, process.scale_loadings()
        log_scale = tasks[:, 1] * (0.0 if scale.sd is None else scale.sd)
        white = np.delete(tasks, 1, axis=1) * jnp.exp(scale.power * log_scale)[:, None]
        if loadings is not None:
            white = white.at[:, : len(loadings)].add(jnp.outer(log_scale, loadings))
        departures = jnp.pad(white @ process.coefficient_root().T, [(0, 0), (0, terms.shared)])
        coefficients = weights[: own + terms.shared] + departures
        of_task = partial(_of_task, program, state, h)
        values = jax.vmap(of_task)(coefficients, typical_log_noise(h) + log_scale)
        shared = _of_prior(program, state, h, phi) | _effects(program, state, weights)
        return values | {k: jnp.broadcast_to(x, (len(tasks), *x.shape)) for k, x in shared.items()}

    return Atoms(jnp.zeros((_DRAWS, len(tasks))), jax.vmap(one)(h, phi, weights))


def with_known_slopes(state: ProcessPrior) -> ProcessPrior:
    """With every weight at its estimate, but for the tasks' mean intercept and slopes."""
    shared = slice(state.hyperparameters["coefficient_sd"].shape[1], None)
    mean, root = map(np.array, state.reported_weights)
    mean[:, shared], root[:, shared] = mean[:, shared].mean(axis=0), 0.0
    return state._replace(weights=state.weights._replace(mean=mean, root=root), projection=None)


def _split(state: ProcessPrior, vector: Array) -> tuple[Hyperparameters, Array]:
    """A draw of `Uncertainty`, as the hyperparameters and `phi`."""
    flat, unravel = ravel_pytree(take(state.hyperparameters, 0))
    return unravel(vector[: len(flat)].astype(flat.dtype)), vector[len(flat) :]


def _is_logged(program: Program) -> bool:
    return program.analysis.families["y"] is dist.LogNormal


def _unit(program: Program, state: ProcessPrior) -> Array | float:
    """Of the transformed target, on the scale of the program's coefficients: the log for a
    log-normal, and else the target's own near its geometric mean.
    """
    if (box_cox := state.basis.box_cox) is None:
        return 1.0
    return box_cox.unit * (1.0 if _is_logged(program) else box_cox.centre)


def _of_task(
    program: Program, state: ProcessPrior, h: Hyperparameters, coefficients: Array, log_noise: Array
) -> Values:
    """Under a transform, the intercept is the task's median target, and its slopes and noise are
    in the target's units at that level.
    """
    terms, unit = program.terms, _unit(program, state)
    (intercept,), slopes, shared = jnp.split(coefficients, [1, 1 + terms.features])
    values, box_cox = {"shared": unit * shared}, Process(terms, state.basis, h).box_cox
    if box_cox is not None and _is_logged(program):
        intercept = jnp.log(box_cox.centre) + unit * intercept
    elif box_cox is not None:
        intercept = box_cox.inverse(intercept)
        unit = jnp.exp(-box_cox(intercept)[1])
    values |= {"intercept": intercept, "slopes": unit * slopes}
    values |= {"noise": unit * jnp.exp(log_noise)} if terms.noise else {}
    return {name: values[name] for name in values if name in program.latents | program.params}


def _of_prior(program: Program, state: ProcessPrior, h: Hyperparameters, phi: Array) -> Values:
    """The hyperparameters that are reported, and the params that are not among the weights."""
    params = {name: x for name, x in program.shared(phi).items() if name != "shared"}
    if "noise" in params and program.terms.noise:
        params["noise"] = _unit(program, state) * jnp.exp(typical_log_noise(h))
    return params | _hyperparameters(program, state, h)


def _hyperparameters(program: Program, state: ProcessPrior, h: Hyperparameters) -> Values:
    unit, sds = _unit(program, state), ("label_sd", "label_slope_sd", "drift_sd", "smooth_sd")
    found = {name: unit * jnp.exp(h[name]) for name in sds if name in h}
    found |= {name: jnp.exp(h[name]) for name in ("drift_range", "smooth_range") if name in h}
    found |= {name: h[name] for name in ("power", "scale_effects") if name in h}
    if "noise" in h and program.terms.noise is None:
        found["overdispersion"] = jnp.exp(h["noise"])
    return found


def _effects(program: Program, state: ProcessPrior, weights: Array) -> Values:
    """Of the attributes on each coefficient, of the task's means, and of dense groups' levels."""
    terms, weights = program.terms, _unit(program, state) * weights
    sizes = [1 + terms.features + terms.shared, terms.attribute_terms * terms.moved, terms.means]
    sizes.append(sum(terms.labels[i].levels for i in terms.dense(attribute=False)))
    _, effects, means, groups, _ = jnp.split(weights, np.cumsum(sizes), axis=-1)
    effects = effects.reshape(*weights.shape[:-1], terms.attribute_terms, terms.moved)
    return {"effects": effects, "means": means, "groups": groups}


@lru_cache(maxsize=8)
def _quasi_normal(n: int, size: int) -> np.ndarray:
    from scipy.stats import qmc  # slow to import

    return ndtri(qmc.Sobol(size, rng=0).random(n).clip(0.1 / n, 1 - 0.1 / n))


def _balanced_normal(least: int, size: int) -> np.ndarray:
    """At least so many points, with the exact mean and covariance of a standard normal."""
    half = _quasi_normal(2 ** int(least - 1).bit_length() // 2, size)
    points = np.vstack([half, -half])
    return np.linalg.solve(np.linalg.cholesky(points.T @ points / len(points)), points.T).T
