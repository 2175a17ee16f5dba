"""The exact posterior of a linear-Gaussian task. A noise latent is integrated by quadrature."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.scipy.special import logsumexp

from ....data.tasks import Rows
from ....errors import ModelError
from ....fitting.gaussians import Gaussians
from ....kernels.axes import merge_axes, product, squared_norms
from ....kernels.linear import Statistics, nodes
from ....kernels.sweep import condition
from ....model.likelihood import task_statistics
from ....model.program import Program
from ....model.structure import Linear, linear_structure, linearise
from ...results import Adapted
from ..prior import GaussianPrior
from .belief import GaussianBelief, conflict

NODES = 7
_BANDWIDTH = 0.5  # of the kernel between the noise's nodes, in posterior SDs


def require_linear(program: Program) -> Linear:
    linear = linear_structure(program)
    if isinstance(linear, str):
        raise ModelError(f"Conjugate needs a linear-Gaussian model, but {linear}. Use Laplace.")
    return linear


def statistics(
    program: Program, prior: GaussianPrior, rows: Rows, earlier: Statistics | None
) -> Statistics:
    """Led by the prior's Gaussians, if those differ in `phi`."""
    linear = require_linear(program)
    centre = prior.body.mean[0, 0, linear.coefficients(program.size)]
    at = partial(task_statistics, program, linear, centre, rows=rows.at(None))
    found = at(prior.params) if prior.has_one_phi else jax.vmap(at)(prior.flat_params())
    return found if earlier is None else jax.tree.map(jnp.add, earlier, found)


def posterior(
    program: Program, prior: GaussianPrior, rows: Rows, earlier: Statistics | None = None
) -> Adapted:
    linear = require_linear(program)
    coefficients = linear.coefficients(program.size)
    centre = prior.body.mean[0, 0, coefficients]

    def update(mean: Array, root: Array, sums: Statistics) -> tuple[Array, ...]:
        sums = sums.with_residuals(linear.noise)
        found = nodes(sums, mean.at[coefficients].add(-centre), root, linear.noise, NODES)
        value, v, covariance = condition(found.quadratic[..., 0])
        u, jitter = found.position[:, 0], 1 + 8 * jnp.finfo(v.dtype).eps * jnp.eye(len(v))
        z = (mean + u[:, None] * found.shift).at[:, coefficients].add((found.root @ v).T)
        factor = found.root @ jnp.linalg.cholesky(covariance.T * jitter)
        return found.log_weights[:, 0] + value, z, factor, (v**2).sum(axis=0) + u**2

    each = jax.vmap(update, (0, 0, None if prior.has_one_phi else 0))
    flat, sums = prior.flat(), statistics(program, prior, rows, earlier)
    evidence, mean, root, distance = each(jnp.asarray(flat.mean), jnp.asarray(flat.root), sums)
    # In float32, rounding can make a very wide Gaussian's result NaN. It then gets no weight.
    finite = jnp.isfinite(evidence + distance + root.sum(axis=(2, 3)))
    joint = jnp.where(finite, flat.log_weights[:, None] + evidence, -1e30)
    log_evidence = logsumexp(joint)
    found = jax.tree.map(jnp.nan_to_num, Gaussians(joint - log_evidence, mean, root))
    distance = jnp.where(finite, jax.nn.softmax(joint, axis=1) * distance, 0).sum(axis=1)
    flags = {
        "impossible": ~finite.any(),
        "conflict": conflict(prior, logsumexp(joint - log_evidence, axis=1), distance),
    }
    return Adapted(GaussianBelief(*prior.split(found)), log_evidence, flags)


def predictive(
    program: Program,
    prior: GaussianPrior,
    belief: GaussianBelief,
    columns: dict[str, Array],
    target: str,
    noisy: bool = True,
) -> tuple[Array, dist.Distribution]:
    """Log-weights and distributions of variance `x' S x + noise^2`, led by (Gaussian, node).

    If not `noisy`, they are of the expected value.
    """
    linear, flat = require_linear(program), belief.flat()
    coefficients = linear.coefficients(program.size)
    centre = prior.body.mean[0, 0, coefficients]

    def by_node(mean: Array, root: Array, phi: Array) -> dist.Distribution:
        location, slopes, scale, family = linearise(program, linear, centre, phi, columns)[target]

        def one(mean: Array, root: Array) -> dist.Distribution:
            moved = location + product((mean[coefficients] - centre)[None], slopes)[0]
            variance = squared_norms(product(root.T, slopes))
            noise = scale if linear.noise is None else scale * jnp.exp(mean[linear.noise])
            if noisy:
                return family(moved, jnp.sqrt(variance + noise**2))
            # The floor keeps a value that is known exactly from having no density.
            sd = jnp.sqrt(variance) + 8 * jnp.finfo(moved.dtype).eps * (jnp.abs(moved) + noise)
            return family(moved + noise**2 / 2 * (family is dist.LogNormal), sd)

        return jax.vmap(one)(mean, root)

    return jnp.asarray(flat.log_weights), prior.map(by_node, flat)


def smoothed(program: Program, belief: GaussianBelief) -> Gaussians:
    """The posterior over `z` as a density: the noise's nodes under Liu and West's (2001) kernel."""
    at, (log_weights, mean, root) = require_linear(program).noise, belief.flat()
    if at is not None:
        weights = jax.nn.softmax(log_weights, axis=1)[..., None]
        gaps = mean - (weights * mean).sum(axis=1, keepdims=True)
        noise = gaps[..., at, None]
        sd = jnp.sqrt((weights * noise**2).sum(axis=1, keepdims=True))
        slope = (weights * gaps * noise).sum(axis=1, keepdims=True) / jnp.where(sd > 0, sd, 1)
        # Shrinking the nodes towards their mean keeps the mean and covariance as they were.
        mean -= (1 - np.sqrt(1 - _BANDWIDTH**2)) * slope * noise / jnp.where(sd > 0, sd, 1)
        column = jnp.broadcast_to(_BANDWIDTH * slope, mean.shape)[..., None]
        root = jnp.concatenate([jnp.insert(root, at, 0, axis=2), column], axis=3)
    return merge_axes(Gaussians(log_weights, mean, root))
