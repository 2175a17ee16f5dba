"""Draws of the params from their whole posterior, for a task that was adapted under a few.

A draw starts from one of those few, and its params move to a value nearby in the prior's larger
sample. Its latents move too, by their regression on the params. That holds for a slope. Any other
param moves only as far as the task's rows leave its latents free: with no rows, all the way.
"""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from ....fitting.gaussians import Gaussians, PosteriorSample
from ....kernels.axes import AnyArray, merge_axes
from ..prior import GaussianPrior

_BANDWIDTH = 0.1  # in SDs, so that no two draws are equal


def drawn_params(
    prior: GaussianPrior,
    sample: PosteriorSample,
    posterior: Gaussians,
    gaussian: Int[Array, " draw"],
    key: Array,
) -> tuple[Float[Array, "draw latent"], Float[Array, "draw param"]]:
    """The change in `z`, and `phi`, for draws that each come from that `gaussian` of the prior."""
    draws, components = prior.body.log_weights.shape
    start = jnp.asarray(prior._replace(tail_shifts=None).flat_params())[gaussian]
    in_tail = jnp.asarray(prior.flat_params())[gaussian] - start
    runs = jnp.reshape(sample.params, (draws, -1, len(prior.params)))
    # A tail belongs to no draw, so it takes any run.
    run, first, second = jax.random.randint(
        key, (3, len(gaussian)), 0, jnp.array([[draws], [runs.shape[1]], [runs.shape[1]]])
    )
    run = jnp.where(gaussian < draws * components, gaussian // components, run)
    centre = runs.mean(axis=1)[run]
    end = _between(runs[run, first] - centre, runs[run, second] - centre, _BANDWIDTH)
    if prior.param_draws is None:  # so many tasks that the params hardly move a posterior
        return (centre + end - start) @ sample.mean_slopes, centre + end + in_tail
    start, slopes, along = start - centre, sample.mean_slopes, 0 * sample.along_slopes
    if sample.projection is not None:
        slopes += sample.projection @ _residuals(
            prior, prior.param_draws @ sample.mean_slopes, posterior
        )
        along = sample.along_slopes
    rest = _between(start - start @ along, end - end @ along, _volume_ratio(prior, posterior))
    moved = end @ along + rest
    return (moved - start) @ slopes, centre + moved + in_tail


def _between(first: Array, second: Array, share: Array | float) -> Array:
    """A mixture of two independent draws of mean 0 that keeps their variance."""
    return jnp.sqrt(1 - share**2) * first + share * second


def _volume_ratio(prior: GaussianPrior, posterior: Gaussians) -> Array:
    """The volume of the posterior's heaviest Gaussian, over that of its prior."""
    heaviest = jnp.argmax(posterior.log_weights)
    before = jnp.asarray(prior.flat().root)[prior.source(posterior, heaviest)]
    ratio = jnp.linalg.solve(before, posterior.root[heaviest])
    return jnp.nan_to_num(jnp.sqrt(jnp.linalg.det(ratio @ ratio.T))).clip(max=0.9999)


def _residuals(prior: GaussianPrior, explained: AnyArray, posterior: Gaussians) -> Array:
    """The posterior mean under each draw, less what the prior's own mean explains."""
    parts = jax.tree.map(lambda x: x.reshape(prior.n_gaussians, -1, *x.shape[1:]), posterior[:2])
    log_weights, means = (jax.vmap(merge_axes)(x) for x in prior.split(parts)[0])
    weights = jnp.nan_to_num(jax.nn.softmax(log_weights, axis=1))
    found = (weights[..., None] * jnp.nan_to_num(means)).sum(axis=1) - explained
    usable = log_weights.max(axis=1, keepdims=True) > -1e29  # inference may fail under a draw
    return jnp.where(usable, found - found.mean(axis=0, where=usable), 0.0)
