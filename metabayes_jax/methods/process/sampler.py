"""The prior of one task of a `Regression`, as NumPyro sites that NUTS and SVI can work on."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array

from ...kernels import kalman
from ...kernels.axes import triangular_root
from ...model.program import Program, terms_of
from ...model.sites import Values
from ...model.terms import DEVIATION, Estimate
from . import sites
from .components import Coefficients
from .components.base import Components
from .inputs import Columns
from .levels import level_effects
from .posterior import linear_design, unit_inputs
from .prior import ProcessPrior
from .process import Process
from .regression import tail_mixture

_TINY = 1e-12  # a variance, at which its root still has a derivative


def sample_task(program: Program, prior: ProcessPrior, columns: Columns) -> Values:
    """The task's sites, and each row's deviation from the line that they give."""
    prior, columns = jax.tree.map(lambda x: jnp.asarray(x, float), (prior, columns))
    components, mean, root = _hyperparameters(prior)
    process = Process(terms := terms_of(program), components)
    x, n = process.inputs(columns), len(columns["y"])
    own, (shared, beyond, *left_out) = process.own_design(x), process.extrapolation(x)

    sizes = [own.shape[1], terms.moderated, len(mean), beyond.shape[1], len(terms.groups) * n]
    parts = jnp.split(_coefficients(process, prior, sum(sizes)), np.cumsum(sizes[:-1]))
    of_task, of_attributes, of_weights, of_beyond, of_levels = parts
    weights, effects = mean + root @ of_weights, level_effects(process, mean, prior.levels, x)
    unknown = jnp.sqrt(effects.nested[0] + _TINY) * of_attributes
    predictor = shared @ mean + prior.levels.error_design(x, shared) @ root @ of_weights
    predictor += beyond @ of_beyond + own @ of_task
    predictor += ((effects.mean + unknown) * x.linear[:, : terms.moderated]).sum(axis=1)
    for i, standard in zip(terms.groups, of_levels.reshape(-1, n)):
        level = jnp.unique(x.labels[:, i], return_inverse=True, size=n)[1]
        predictor += jnp.sqrt(effects.crossed[i] + _TINY) * standard[level]

    sd = process.scale_prior.sd
    log_scale = 0.0 if sd is None else sd * _standard("scale")
    if terms.time:
        order = jnp.argsort(x.time)
        in_order = process.inputs({name: column[order] for name, column in columns.items()})
        errors = process.state_space(in_order, 0 * x.time)
        path = kalman.colour(errors, _standard("drift", *errors.loading.shape))
        predictor = predictor.at[order].add(jnp.exp(log_scale) * path)
    if terms.noise is None:
        white = sum(left_out) + process.white_noise(columns)
        predictor += jnp.sqrt(white + _TINY) * _standard("rows", n)

    unit = unit_inputs(x, known=jnp.array(True))
    of_levels = level_effects(process, mean, prior.levels, unit).mean[0] + unknown
    coefficients = linear_design(process, unit) @ weights
    coefficients += unit.linear[:, : terms.moderated] @ of_levels
    coefficients += process.get(Coefficients).own_design(unit) @ of_task[: 1 + terms.features]
    log_noise = process.typical_log_noise + process.log_scale(x)[0] + log_scale
    deviation = predictor - jnp.hstack([x.linear, x.shared]) @ coefficients
    values = sites.of_task(program, prior, components, coefficients, log_noise)
    return values | {DEVIATION: Estimate(sites.site_unit(program, prior) * deviation, "target")}


def _hyperparameters(prior: ProcessPrior) -> tuple[Components, Array, Array]:
    """The components, and the weights' mean and root.

    A sampler cannot move between the few draws that a prior keeps, so they become the normal
    distribution with their mean and covariance.
    """
    n, roots = len(prior.weights.mean), prior.weights.root
    standard = _standard("hyperparameters", n) / n**0.5 if n > 1 else jnp.zeros(1)

    def smoothed(draws: Array) -> Array:
        return (mean := draws.mean(axis=0)) + jnp.tensordot(standard, draws - mean, 1)

    components, mean = jax.tree.map(smoothed, (prior.components, prior.weights.mean))
    return components, mean, triangular_root(jnp.hstack([*roots]) / n**0.5)


def _coefficients(process: Process, prior: ProcessPrior, size: int) -> Array:
    """Standard normal in the prior's body, and wider in its tail."""
    widths, weights = tail_mixture(process, prior.tail)
    parts = dist.Normal(jnp.zeros(size), widths[:, None]).to_event(1)
    mixture = dist.MixtureSameFamily(dist.Categorical(weights), parts)
    return jnp.asarray(numpyro.sample("learned_prior", mixture))


def _standard(name: str, *shape: int) -> Array:
    normal = dist.Normal().expand(shape).to_event(len(shape))
    return jnp.asarray(numpyro.sample(f"learned_prior_{name}", normal))
