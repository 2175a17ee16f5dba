"""A Gaussian process's coefficients and hyperparameters as values of the model's sites."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from jaxtyping import Float

from ...fitting.gaussians import Gaussians
from ...kernels.axes import AnyArray, merge_axes, take
from ...model.program import Program, terms_of
from ...model.sites import Values
from ...model.terms import KIND, Estimate
from ...runtime.compilation import jit
from .components.base import Components
from .hyperprior import vector_size, with_vector
from .prior import ProcessPrior
from .process import Process


class ProcessBelief(NamedTuple):
    """Led by (member, node). Predictions also need the task's rows, and so do not use it."""

    coefficients: Gaussians  # the intercept and slopes, then those of the shared columns
    log_noise: Float[Array, "member node"]


def estimates(program: Program, prior: ProcessPrior) -> Values:
    components, weights = mean_draw(prior)
    process = Process(terms_of(program), components)
    return _rescaled(program, prior, process.summary() | process.effects(weights))


def mean_draw(prior: ProcessPrior) -> tuple[Components, AnyArray]:
    """The components and the reported weights, averaged over the draws."""
    return jax.tree.map(lambda x: x.mean(axis=0), (prior.components, prior.reported_weights.mean))


@jit(0)
def point_params(program: Program, prior: ProcessPrior) -> Array:
    """`phi`, with the shared coefficients and any shared noise at their estimates."""
    terms, pieces = terms_of(program), program.params.split(prior.params)
    (components, weights), unit = mean_draw(prior), site_unit(program, prior)
    if "shared" in pieces:
        pieces["shared"] = unit * weights[1 + terms.features :][: terms.shared]
    if "noise" in pieces and terms.noise:
        pieces["noise"] = Process(terms, components).typical_log_noise + jnp.log(unit)
    return jnp.concatenate([jnp.zeros(0), *map(jnp.ravel, pieces.values())])


def of_belief(
    program: Program,
    prior: ProcessPrior,
    belief: ProcessBelief,
    which: Array,
    standard: Array,
    key: Array,
) -> Values:
    """At standard normal points of the Gaussians `which`, with draws of what all tasks share."""
    (gaussians, log_noise), member = merge_axes(belief), which // belief.log_noise.shape[1]
    draw, kind = (jnp.asarray(x)[member] for x in prior.members)
    keys, n = jax.random.split(key), len(which)
    mean, root = prior.reported_weights
    noise = jax.random.normal(keys[0], (n, mean.shape[1]))
    weights = (mean[:, None] + noise @ root.mT)[draw % prior.draws, jnp.arange(n)]
    components = take(prior.with_stationary.components, draw)
    of_tasks = components, gaussians.at(which, standard), log_noise[which]
    values = jax.vmap(partial(of_task, program, prior))(*of_tasks)
    values |= jax.vmap(partial(of_weights, program, prior))(weights)
    if prior.kinds > 1:  # the mean of a kind's indicator is its chance
        values[KIND] = Estimate(jax.nn.one_hot(kind, prior.kinds) * (draw < prior.draws)[:, None])
    if prior.uncertainty is None or prior.mean_root is not None:
        return values
    drawn = prior.uncertainty.at(jax.random.normal(keys[1], (n, len(prior.uncertainty.root))))
    return values | jax.vmap(lambda x: of_prior(program, prior, *split_draw(prior, x)))(drawn)


def split_draw(prior: ProcessPrior, vector: AnyArray) -> tuple[Components, AnyArray]:
    """A draw of `Uncertainty`, as the components and `phi`."""
    size = vector_size(first := take(prior.components, 0))
    return with_vector(first, vector[:size]), vector[size:]


def site_unit(program: Program, prior: ProcessPrior) -> AnyArray | float:
    """Of the transformed target, on the scale of the program's coefficients: the log for a
    log-normal, and else the target's own near its geometric mean.
    """
    if (logarithm := prior.logarithm) is None:
        return 1.0
    return logarithm.unit * (1.0 if _is_logged(program) else logarithm.centre)


def of_task(
    program: Program,
    prior: ProcessPrior,
    components: Components,
    coefficients: AnyArray,
    log_noise: AnyArray,
) -> Values:
    """Under a transform, the intercept is the task's median target, and its slopes and noise are
    in the target's units at that level.
    """
    terms, unit = terms_of(program), site_unit(program, prior)
    (intercept,), slopes, shared = jnp.split(coefficients, [1, 1 + terms.features])
    values, box_cox = {"shared": shared * unit}, Process(terms, components).box_cox
    if box_cox is not None and _is_logged(program):
        intercept = jnp.log(box_cox.centre) + unit * intercept
    elif box_cox is not None:
        intercept = box_cox.inverse(intercept)
        unit = jnp.exp(-box_cox(intercept)[1])
    values |= {"intercept": intercept, "slopes": slopes * unit}
    values |= {"noise": jnp.exp(log_noise) * unit} if terms.noise else {}
    return {name: values[name] for name in values if name in program.latents | program.params}


def of_prior(
    program: Program, prior: ProcessPrior, components: Components, phi: AnyArray
) -> Values:
    """The hyperparameters that are reported, and the params that are not among the weights."""
    process = Process(terms_of(program), components)
    params = {name: x for name, x in program.params.constrain(phi).items() if name != "shared"}
    if "noise" in params and terms_of(program).noise:
        params["noise"] = site_unit(program, prior) * jnp.exp(process.typical_log_noise)
    return params | _rescaled(program, prior, process.summary())


def of_weights(program: Program, prior: ProcessPrior, weights: AnyArray) -> Values:
    process = Process(terms_of(program), take(prior.components, 0))
    return _rescaled(program, prior, process.effects(weights))


def _rescaled(program: Program, prior: ProcessPrior, rows: dict[str, Estimate]) -> Values:
    unit = site_unit(program, prior)
    return {
        name: replace(row, value=unit * row.value) if row.unit == "target" else row
        for name, row in rows.items()
    }


def _is_logged(program: Program) -> bool:
    return program.analysis.families["y"] is dist.LogNormal
