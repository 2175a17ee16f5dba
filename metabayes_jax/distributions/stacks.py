"""One distribution for each of many values of the latents, as a pytree led by that axis."""

from collections.abc import Callable
from typing import TypeAlias

import jax
import numpyro.distributions as dist
from jax.tree_util import Partial
from jaxtyping import PyTree

from .replacements import corrected

Stack: TypeAlias = dist.Distribution | Partial
# These have closed forms, and keep all their attributes when they pass through `vmap`.
COMMON = (
    *(dist.Normal, dist.LogNormal, dist.StudentT, dist.Cauchy, dist.Laplace, dist.Logistic),
    *(dist.Gamma, dist.Exponential, dist.Weibull, dist.Beta, dist.Poisson, dist.GammaPoisson),
    *(dist.NegativeBinomial2, dist.NegativeBinomialLogits, dist.NegativeBinomialProbs),
    *(dist.BernoulliLogits, dist.BernoulliProbs, dist.BinomialLogits, dist.BinomialProbs),
    *(dist.CategoricalLogits, dist.CategoricalProbs),
)


def stack(build: Callable[[PyTree], dist.Distribution], values: PyTree, family: type) -> Stack:
    """`vmap(build)(values)`. Any other family than a common one is built anew at each use."""
    return jax.vmap(build)(values) if family in COMMON else Partial(build, values)


def each(
    function: Callable[..., PyTree], stacked: Stack, *arguments: PyTree, out_axes: int = 0
) -> PyTree:
    """Map `function` over a stack's distributions and the leading axis of `arguments`."""

    def one(entry: Stack, *rest: PyTree) -> PyTree:
        return function(_built(entry), *rest)

    return jax.vmap(one, out_axes=out_axes)(stacked, *arguments)


def first(stacked: Stack) -> dist.Distribution:
    return _built(jax.tree.map(lambda leaf: leaf[0], stacked))


def _built(entry: Stack) -> dist.Distribution:
    return corrected(entry() if isinstance(entry, Partial) else entry)
