"""The tails of a calibrated prior: wide components, which make it robust to prior-data conflict.

This is a robust mixture prior. A tail weighs as much as a fixed number of tasks, so its share
falls as the training tasks grow in number.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from scipy.special import logsumexp

from ....data.tasks import Ragged, Rows
from ....fitting.gaussians import Gaussians
from ....fitting.pooling import sample_rows
from ....kernels.axes import AnyArray, concatenate, merge_axes, take
from ....model.likelihood import target_moments
from ....model.program import Program
from ....model.structure import noise_sites
from ....runtime.compilation import jit
from ....runtime.devices import span
from ..inference import exact
from ..prior import GaussianPrior


class Tail(NamedTuple):
    """A Gaussian of covariance `scale^2 (S + unit_share * U)`.

    `S` is the prior's covariance, and `U` the inverse Fisher information of one row.

    Attributes:
        tasks: Its weight, as a number of tasks.
        log_variance: The most that `scale` adds to the variance of a latent on a log scale.
        log_shift: Added to the mean of such a latent.
        noise: Multiplies the noise, whether that is a latent or a param.
    """

    scale: float
    unit_share: float
    tasks: float
    log_variance: float = 0.0
    log_shift: float = 0.0
    noise: float = 1.0


_TAILS = (Tail(3.0, 0.1, 0.25, log_variance=1.0), Tail(30.0, 0.1, 1e-4, log_variance=2.0))
# For a prior of low rank. The first joins the body, since such tasks are no cause for a warning.
_LOW_RANK = (Tail(1.0, 0.25, 3.0, log_shift=0.4), Tail(2.0, 4.0, 0.5, log_shift=1.0))
_LOW_RANK_TASKS = 200  # beyond this their weights stop falling
_POINTS = 256
_ROWS = 64
_LOG_MEAN_EXCESS = 8.0  # a draw's log-mean may exceed the median's by this over the tasks' count
_WORST_ROW = 4.0  # times that, in any one row


def add_tails(
    program: Program,
    prior: GaussianPrior,
    unit: np.ndarray,
    n: float,
    low_rank: bool,
    closed_form: bool,
) -> GaussianPrior:
    body = merge_axes(prior.with_slopes(prior.params).body)
    # A diagonal prior is large, and each further Gaussian costs a run of SVI. In the widest tail,
    # an ODE may be too stiff to solve.
    one = body.diagonal or program.analysis.has_solver
    chosen: tuple[Tail, ...] = _LOW_RANK if low_rank else _TAILS[:1] if one else _TAILS
    noisy = noise_sites(program) if chosen is _TAILS else frozenset()
    chosen += _noisy_tails(noisy.isdisjoint(program.latents), closed_form) if noisy else ()
    scale, unit_share, tasks, log_variance, log_shift, noise = np.array(chosen).T[..., None]
    in_latents, in_params = (
        np.log(noise) * sites.among(noisy) for sites in (program.latents, program.params)
    )
    prior = prior._replace(tail_shifts=in_params if in_params.any() else None)
    weights, log_scale = np.exp(body.log_weights), program.latents.constrained
    gaps = body.mean - (centre := weights @ body.mean)
    if body.diagonal:
        variance = weights @ (body.root**2 + gaps**2) + unit_share * unit**2
        root = np.sqrt(variance)
    else:
        white = np.linalg.solve(unit, np.concatenate([body.root, gaps[..., None]], axis=2))
        # Winsorised, since with few tasks the widest draws would dominate the mean covariance.
        sizes = (white**2).sum(axis=(1, 2))
        weights = weights * np.minimum(1, 3 * np.median(sizes) / np.maximum(sizes, 1e-300))
        covariance = np.tensordot(weights, white @ white.mT, 1)
        root = unit @ np.linalg.cholesky(covariance + unit_share[..., None] * np.eye(len(unit)))
        variance = (root**2).sum(axis=2)
    scale = np.where(log_scale, np.minimum(scale, np.sqrt(1 + log_variance / variance)), scale)
    # The shares are tasks / (n + 1), or tasks / (n + their sum) if that is more than 1.
    rest = (min(n, _LOW_RANK_TASKS) if low_rank else n) + max(1 - tasks.sum(), 0)
    root = scale * root if body.diagonal else scale[..., None] * root
    tails = Gaussians(np.log(tasks[:, 0] / rest), centre + log_shift * log_scale + in_latents, root)
    if low_rank:
        prior = GaussianPrior.of(prior.params, concatenate(body, take(tails, slice(1))))
        tails = take(tails, slice(1, None))
    return _reweighted(prior._replace(tails=tails), prior.body.log_weights, tails.log_weights)


def _noisy_tails(is_param: bool, closed_form: bool) -> tuple[Tail, ...]:
    """For a task on another scale. Their weights fall faster than their variances rise.

    A noise that is a param has one value in each, so it needs them closer together. Newton's
    method is slow to find a mode under a very wide prior.
    """
    step = 1 if is_param else 2
    multiples = 2.0 ** np.arange(step, 11 if closed_form else 7, step)
    return tuple(Tail(3 * m, 0.1, 0.05 / m**3, np.log(m) / 3, noise=m) for m in multiples)


def limit_weights(
    program: Program, prior: GaussianPrior, tasks: Ragged, closed_form: bool
) -> GaussianPrior:
    """Lower the weight of any Gaussian that would dominate the predictive mean or SD.

    Under a log link, a Gaussian a few times wider has a mean thousands of times higher.
    """
    if closed_form and dist.LogNormal not in program.analysis.families.values():
        return prior
    rows = sample_rows(tasks, _ROWS)
    rows = rows.at(0) if tasks.series else rows
    found = (_lognormal_moments if closed_form else _sampled_moments)(program, prior, rows)
    first, second = np.asarray(found, float)
    first = first[:, ~np.isnan(first).all(axis=0)]
    first, second = (np.clip(np.nan_to_num(x, nan=1e4), -1e4, 1e4) for x in (first, second))
    (first, _), (second, of_tails) = prior.split(first), prior.split(second)
    # Each draw is compared with the median draw of the same component.
    over = first - np.median(first, axis=0) - _LOG_MEAN_EXCESS / span(len(tasks))[1]
    body = prior.body.log_weights
    if over.size:
        typical, worst = np.median(over, axis=2), over.max(axis=2) - np.log(_WORST_ROW)
        body = body - np.maximum(np.maximum(typical, worst), 0)
    excess = (of_tails - np.median(second, axis=0).max(axis=0)).max(axis=1)
    return _reweighted(prior, body, np.minimum(prior.tails.log_weights, np.log(0.5) - excess))


def _reweighted(prior: GaussianPrior, body: AnyArray, tails: AnyArray) -> GaussianPrior:
    log_total = logsumexp(np.append(body, tails))
    return prior._replace(
        body=prior.body._replace(log_weights=body - log_total),
        tails=prior.tails._replace(log_weights=tails - log_total),
    )


@jit(0)
def _sampled_moments(program: Program, prior: GaussianPrior, rows: Rows) -> Array:
    """The logs of each Gaussian's mean (NaN if it may be negative) and mean square, by row."""

    def at(z: AnyArray, phi: AnyArray) -> Array:
        return target_moments(program, program.values(z, phi), rows.columns)

    usual, _, positive, _ = at(prior.tails.mean[0], prior.params)

    def one(mean: Array, root: Array, phi: Array) -> Array:
        gaussian = Gaussians.single(mean, root)
        which, standard, log_weights = gaussian.points(_POINTS)
        z, weights = gaussian.at(which, standard), jnp.exp(log_weights)
        means, variances, *_ = jax.vmap(at, (0, None), 1)(z, phi)
        if program.analysis.has_solver:  # predictions leave out what cannot be solved
            means, variances = jnp.where(jnp.isnan(means), usual, means), jnp.nan_to_num(variances)
        first = jnp.where(positive, weights @ means, jnp.nan)
        return jnp.log(jnp.stack([first, weights @ ((means - usual) ** 2 + variances)]))

    return prior.map(one).swapaxes(0, 1)


@jit(0)
def _lognormal_moments(program: Program, prior: GaussianPrior, rows: Rows) -> Array:
    """The same in closed form, which includes tails that no set of points reaches."""
    belief, found = exact.posterior(program, prior, rows.masked(False)).belief, []
    for target in (k for k, kind in program.analysis.families.items() if kind is dist.LogNormal):
        log_weights, fns = exact.predictive(program, prior, belief, rows.columns, target)
        loc, sd = (leaf.reshape(*log_weights.shape, -1) for leaf in (fns.loc, fns.scale))
        log_weights = jax.nn.log_softmax(log_weights, axis=1)[..., None]
        terms = jnp.stack([log_weights + k * loc + (k * sd) ** 2 / 2 for k in (1, 2)])
        found.append(jax.nn.logsumexp(terms, axis=2))
    return jnp.concatenate(found, axis=2)
