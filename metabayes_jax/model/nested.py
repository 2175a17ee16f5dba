"""The non-centred form of a latent whose prior depends on other sites.

Its part of `z` is then standard normal whatever those are: exactly for most families, and else
roughly, in which case inference adds the ratio of the two densities.
"""

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from jax.scipy.special import digamma, ndtr, ndtri, polygamma
from jax.scipy.stats import norm
from numpyro.distributions import biject_to, constraints, transforms

from ..distributions import plain

# These have a quantile function in closed form.
_BY_QUANTILES = (
    *(dist.Cauchy, dist.HalfCauchy, dist.HalfNormal, dist.Laplace, dist.Logistic),
    *(dist.Exponential, dist.Uniform, dist.Gumbel),
)


def non_centred(fn: dist.Distribution) -> transforms.Transform:
    """A transform from unconstrained values to those of the distribution."""
    fn, affine = plain(fn), transforms.AffineTransform
    kind, steps = type(fn), list[transforms.Transform]()
    if kind in _BY_QUANTILES:
        return _Quantiles(fn)
    if kind in (dist.Normal, dist.LogNormal, dist.StudentT):
        steps = [affine(fn.loc, fn.scale)]
    elif kind is dist.Gamma:
        shape = fn.concentration * 1.0
        steps = [affine(digamma(shape) - jnp.log(fn.rate), polygamma(1, shape) ** 0.5)]
    elif kind is dist.Beta:
        a, b = fn.concentration1 * 1.0, fn.concentration0 * 1.0
        steps = [affine(digamma(a) - digamma(b), (polygamma(1, a) + polygamma(1, b)) ** 0.5)]
    elif kind is dist.MultivariateNormal and not fn.batch_shape:
        steps = [transforms.LowerCholeskyAffine(fn.loc, fn.scale_tril)]
    elif kind is dist.GaussianRandomWalk and not fn.batch_shape:
        sums = jnp.tri(fn.num_steps)
        steps = [transforms.LowerCholeskyAffine(jnp.zeros(fn.num_steps), fn.scale * sums)]
    return transforms.ComposeTransform([*steps, biject_to(fn.support)])


class _Quantiles(transforms.Transform):
    """The probability integral transform of a standard normal."""

    domain = codomain = constraints.real

    def __init__(self, fn: dist.Distribution) -> None:
        self.fn = fn

    def __call__(self, x: Array) -> Array:
        eps = jnp.finfo(x.dtype).eps
        return self.fn.icdf(jnp.clip(ndtr(x), eps, 1 - eps))

    def _inverse(self, y: Array) -> Array:
        return ndtri(self.fn.cdf(y))

    def log_abs_det_jacobian(self, x: Array, y: Array, intermediates: object = None) -> Array:
        return norm.logpdf(x) - self.fn.log_prob(y)

    def tree_flatten(self) -> tuple[object, object]:
        return (self.fn,), (("fn",), {})
