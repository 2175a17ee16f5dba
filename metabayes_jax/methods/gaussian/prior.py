"""A mixture of Gaussians on the unconstrained latents `z`, and its form as NumPyro sites."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from jaxtyping import Float
from scipy.special import softmax

from ...fitting.gaussians import Effects, Gaussians, PosteriorSample, scale
from ...kernels.axes import AnyArray, ArrayT, Tree, concatenate, merge_axes, namespace, take
from ...model.program import Program, placeholder
from ...model.sites import Values

SITE = "learned_prior"


class GaussianPrior(NamedTuple):
    """A prior whose weights sum to 1 over `body` and `tails` together.

    Attributes:
        params: The best estimate of `phi`.
        body: Led by (draw, component): the mixture's components, under each draw from the
            posterior of the prior's own parameters. A point estimate is a single draw.
        tails: Led by (tail,): wide Gaussians of low weight, for a task unlike those seen.
        param_draws: `phi` under each draw, if it is uncertain.
        tail_shifts: What each tail adds to `params`, if some have more noise.
        mean_root: With no `sample`, a root of the covariance of its estimated mean and `phi`.
        unit: A root of the inverse Fisher information of one row, for learning further.
    """

    params: Float[AnyArray, " param"]
    body: Gaussians
    tails: Gaussians
    param_draws: Float[AnyArray, "draw param"] | None = None
    effects: Effects | None = None
    mean_root: Float[AnyArray, "estimate rank"] | None = None
    sample: PosteriorSample | None = None
    tail_shifts: Float[AnyArray, "tail param"] | None = None
    unit: Float[AnyArray, "latent latent"] | None = None

    @classmethod
    def of(cls, params: AnyArray, components: Gaussians) -> Self:
        """A point estimate, with no tails."""
        return cls(params, take(components, None), take(components, slice(0)))

    @property
    def written(self) -> bool:
        return False

    @property
    def has_one_phi(self) -> bool:
        return self.param_draws is None and self.tail_shifts is None

    def given(self, attributes: Float[Array, " attribute"] | None) -> Self:
        """The prior of a task with this row of `design_matrix`. None stands for all zeros."""
        if self.effects is None or attributes is None:
            return self
        known, unseen = jnp.split(attributes, [len(self.effects.mean)])
        added = jnp.tensordot(unseen, self.effects.unseen, 1)

        def moved(part: Gaussians, shift: Array) -> Gaussians:
            root = part.root
            if len(unseen):
                covariance = root @ root.mT + added
                jitter = 1 + 8 * jnp.finfo(root.dtype).eps * np.eye(len(added))
                root = jnp.where(unseen.any(), jnp.linalg.cholesky(covariance * jitter), root)
            return Gaussians(part.log_weights, part.mean + shift, root)

        body = moved(self.body, (known @ self.effects.draws)[:, None])
        tails = moved(self.tails, known @ self.effects.mean)
        return self._replace(body=body, tails=tails, effects=None)

    def with_slopes(self, phi: AnyArray) -> Self:
        """The prior given that its shared slopes are those in `phi`. On the host.

        An intercept then no longer varies with the slope of a feature that lies far from zero.
        """
        if (sample := self.sample) is None or self.param_draws is None:
            return self
        of_body = (phi - self.param_draws) @ sample.along_slopes
        of_tails = (phi - self.params) @ sample.along_slopes
        return self._replace(
            params=self.params + of_tails,
            param_draws=self.param_draws + of_body,
            body=self.body._replace(mean=self.body.mean + (of_body @ sample.mean_slopes)[:, None]),
            tails=self.tails._replace(mean=self.tails.mean + of_tails @ sample.mean_slopes),
        )

    def flat(self) -> Gaussians:
        return join(self.body, self.tails)

    @property
    def n_gaussians(self) -> int:
        return self.body.log_weights.size + len(self.tails.mean)

    def source(self, posterior: Gaussians, which: ArrayT) -> ArrayT:
        """The Gaussian of `flat` that each of the posterior's Gaussians `which` comes from.

        A posterior has equally many for each, in a row.
        """
        return which // (len(posterior.mean) // self.n_gaussians)

    def flat_params(self) -> Float[AnyArray, "gaussian param"]:
        """`phi` for each Gaussian of `flat`."""
        xp, (draws, components) = namespace([self.params]), self.body.log_weights.shape
        drawn = xp.tile(self.params, (draws, 1)) if self.param_draws is None else self.param_draws
        for_tails = xp.tile(self.params, (len(self.tails.mean), 1))
        for_tails = for_tails if self.tail_shifts is None else for_tails + self.tail_shifts
        return xp.concatenate([xp.repeat(drawn, components, axis=0), for_tails])

    def map(self, fn: Callable[..., Tree], gaussians: Gaussians | None = None) -> Tree:
        """`vmap` of `fn(mean, root, phi)` over `flat`, or over a posterior that is laid out alike.

        What depends on `phi` alone is computed once if all share it.
        """
        _, mean, root = self.flat() if gaussians is None else gaussians
        if self.has_one_phi:
            return jax.vmap(fn, (0, 0, None))(mean, root, self.params)
        return jax.vmap(fn)(mean, root, self.flat_params())

    def split(self, flat: Tree) -> tuple[Tree, Tree]:
        """The inverse of `join`, for arrays that are laid out like this prior."""
        shape, n = self.body.log_weights.shape, self.body.log_weights.size
        body = jax.tree.map(lambda x: x[:n].reshape(*shape, *x.shape[1:]), flat)
        return body, take(flat, slice(n, None))


class WrittenPrior(GaussianPrior):
    """The prior written in the model. Its one Gaussian only sets the coordinates of inference."""

    @property
    def written(self) -> bool:
        return True


def join(body: Tree, tails: Tree) -> Tree:
    """A body and its tails along one axis, so that one `vmap` serves them all."""
    return concatenate(merge_axes(body), tails)


def gaussian_sampler(program: Program, prior: GaussianPrior) -> Callable[[], Array | Values]:
    """A NumPyro function that gives `z`, or a dict of sites."""
    if prior.written:
        return partial(_sample_written, program, prior.params)
    if prior.param_draws is None:
        return _sampler(prior.flat(), prior.body.log_weights.size)
    joint = _sampler(_with_params(prior), prior.body.log_weights.size)

    def sample() -> Values:
        z, phi = jnp.split(joint(), [program.size])
        return program.values(z, phi)

    return sample


def _with_params(prior: GaussianPrior) -> Gaussians:
    """The mixture over `z` and `phi` together, with a continuous density.

    Each draw has one value of `phi`. The kernel of Liu and West (2001) smooths those, and keeps
    the joint mean and covariance.
    """
    (log_weights, mean, root), phis = prior.flat(), prior.flat_params()
    points, (n, size) = np.hstack([mean, phis]), phis.shape
    weights = np.pad(softmax(prior.body.log_weights).ravel(), (0, len(prior.tails.mean)))
    gaps = points - weights @ points
    # Only the regression on phi is smoothed, so that the modes of a mixture prior stay apart.
    weighted = np.sqrt(weights)[:, None] * gaps
    gaps = gaps[:, -size:] @ np.linalg.lstsq(weighted[:, -size:], weighted)[0]
    bandwidth = (4 / ((size + 2) * n)) ** (1 / (size + 4))  # Silverman's rule
    kernel = bandwidth * np.linalg.qr(np.sqrt(weights)[:, None] * gaps).R.T
    own = np.pad(root, [(0, 0), (0, size), (0, 0)])
    root = np.concatenate([own, np.broadcast_to(kernel, (n, *kernel.shape))], axis=2)
    return Gaussians(log_weights, points - (1 - np.sqrt(1 - bandwidth**2)) * gaps, root)


def _sampler(mixture: Gaussians, n_body: int) -> Callable[[], Array]:
    """Samplers start near 0 with unit steps, so the site is standardised by the body."""
    log_weights, mean, root = mixture
    if len(log_weights) == 1:
        standard = dist.Normal(np.zeros(mean.shape[1]), 1.0).to_event(1)
        return lambda: mean[0] + scale(root[0], numpyro.sample(SITE, standard))
    centre, unit = take(mixture, slice(n_body)).moments()
    if mixture.diagonal:
        parts = dist.Normal((mean - centre) / unit, root / unit).to_event(1)
    else:
        white = np.linalg.solve(unit, root)
        factor = np.linalg.cholesky(white @ white.mT + 1e-6 * np.eye(len(unit)))
        means = np.linalg.solve(unit, (mean - centre).T).T
        parts = dist.MultivariateNormal(means, scale_tril=factor)
    site = dist.MixtureSameFamily(dist.Categorical(logits=log_weights), parts)
    return lambda: scale(unit, numpyro.sample(SITE, site)) + centre


def _sample_written(program: Program, phi: AnyArray) -> Values:
    values = program.params.constrain(jnp.asarray(phi, float))
    for name in program.latents:
        known = placeholder(program) | values
        fn = program.model.trace_with(lambda site, known=known: known.get(site["name"]))[name]["fn"]  # type: ignore[misc]
        values[name] = numpyro.sample(f"{SITE}_{name}", fn)
    return values
