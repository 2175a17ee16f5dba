"""A model on a single row, with that row's latents as functions of standard normal noise."""

from typing import Generic, NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import constraints
from numpyro.primitives import Message

from ..data.tasks import Rows
from ..distributions import corrected, is_builtin, parts, plain
from .densities import row_terms
from .row_latents import RowLatent, from_noise, log_ratio, noise_shape
from .sites import Columns, Trace, Values, is_factor, observed_sites
from .traced import TracedModel

_GAUSSIAN = (dist.Normal, dist.LogNormal, dist.MultivariateNormal)
Leaf = TypeVar("Leaf")  # an array, or the variable of a jaxpr that stands for it


class Outcome(NamedTuple, Generic[Leaf]):
    """`log_prior` is of the levels, and of the noise relative to a standard normal."""

    log_prior: Leaf
    log_likelihood: Leaf
    carry: list[Leaf]

    @property
    def log_density(self) -> Array:
        return cast(Array, self.log_prior) + cast(Array, self.log_likelihood)


class Outputs(NamedTuple, Generic[Leaf]):
    """All that the likelihood depends on is among the last three.

    Attributes:
        latents: The values of the row's own.
        residuals: The standardised ones of the normal targets. They are zero if not seen.
        locations: Those targets' means.
        parameters: Their other parameters, and those of the other targets.
        terms: The factors, and the likelihood of any distribution that may hide its parameters.
    """

    outcome: Outcome[Leaf]
    latents: dict[str, Leaf]
    residuals: list[Leaf]
    locations: list[Leaf]
    parameters: list[Leaf]
    terms: list[Leaf]


def discrete(model: TracedModel) -> dict[str, RowLatent]:
    return {name: site for name, site in model.row_latents.items() if site.levels}


def noise_size(model: TracedModel) -> int:
    return sum(site.size for site in model.row_latents.values() if not site.levels)


def split_noise(model: TracedModel, noise: Array) -> dict[str, Array]:
    """Along its last axis, by site."""
    sizes = {name: site.size for name, site in model.row_latents.items() if not site.levels}
    return dict(zip(sizes, jnp.split(noise, np.cumsum([*sizes.values()], dtype=int), axis=-1)))


def run_row(
    model: TracedModel, values: Values, columns: Columns, noise: Array, levels: Values
) -> tuple[Trace, Array]:
    """The model on one row, as if that were its first; and `Outcome.log_prior`."""
    pieces = split_noise(model, noise)

    def supply(site: Message) -> object:
        if (name := site["name"]) not in model.row_latents:
            return values.get(name)
        fn, shape = site["fn"], site["fn"].shape(site["kwargs"]["sample_shape"])
        if name in levels:
            return levels[name].reshape(shape)
        return from_noise(fn, pieces[name].reshape(noise_shape(fn, shape)))

    trace, log_prior = model.trace_with(supply, columns), jnp.zeros(())
    for name in model.row_latents:
        fn, value = trace[name]["fn"], trace[name]["value"]
        if name in levels:
            log_prior += corrected(plain(fn)).log_prob(value).sum()
        else:
            log_prior += log_ratio(fn, pieces[name].reshape(noise_shape(fn, value.shape)))
    return trace, log_prior


def outputs_of_row(
    model: TracedModel,
    supports: list[constraints.Constraint],
    values: Values,
    row: Rows,
    noise: Array,
    levels: Values,
) -> Outputs[Array]:
    """`supports` receives those of the observed sites."""
    trace, log_prior = run_row(model, values, row.columns, noise, levels)
    latents = {name: trace[name]["value"] for name in model.row_latents}
    found = Outputs[Array](Outcome(log_prior, jnp.zeros(()), []), latents, [], [], [], [])
    arguments, hidden = {name: argument for argument, name in model.targets.items()}, False
    for name, site in observed_sites(trace).items():
        fn = plain(site["fn"])
        attributes = [dict(vars(part)) for part in parts(fn)]
        unweighted = site["scale"] is None and plain(site["fn"], keep_mask=True) is fn
        if type(fn) in _GAUSSIAN and unweighted:
            residuals = _residuals(fn, row.columns[arguments[name]])
            found.residuals.append(jnp.where(row.seen[arguments[name]][0], residuals, 0.0))
            found.locations.append(jnp.asarray(fn.loc))
            attributes = [{k: x[k] for k in x if k not in ("loc", "base_dist")} for x in attributes]
        leaves = jax.tree.leaves([[*x.values()] for x in attributes] + [site["scale"]])
        leaves = [leaf for leaf in leaves if isinstance(leaf, Array)]
        (found.terms if is_factor(site) else found.parameters).extend(leaves)
        supports.append(None if is_factor(site) else fn.support)
        hidden |= not all(is_builtin(type(part)) for part in parts(fn))
    log_likelihood = row_terms(trace, model.targets, row)[0]
    found.terms.extend([log_likelihood] * hidden)
    return found._replace(outcome=found.outcome._replace(log_likelihood=log_likelihood))


def _residuals(fn: dist.Distribution, y: Array) -> Array:
    if isinstance(fn, dist.MultivariateNormal):
        root = jnp.broadcast_to(fn.scale_tril, (*y.shape, y.shape[-1]))
        return jax.scipy.linalg.solve_triangular(root, (y - fn.loc)[..., None], lower=True)[..., 0]
    if isinstance(fn, dist.LogNormal):
        y = jnp.log(jnp.where(y > 0, y, 1.0))
    return (y - fn.loc) / fn.scale
