"""A distribution's own methods, used only where they exist and agree with its density."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import constraints

from ..kernels.axes import Tree
from ..kernels.normal_cdf import normal_cdf
from . import inversion

CLASSES = (dist.CategoricalProbs, dist.CategoricalLogits)
# NumPyro's moments of angles are circular, and those of the last are only approximate.
_OTHER_MOMENTS = (
    *(dist.VonMises, dist.SineSkewed, dist.SineBivariateVonMises, dist.ProjectedNormal),
    dist.InverseWishartCholesky,
)


class TakesFloats:
    """Marks a distribution of counts whose `log_prob` takes floats as well as integers."""


def plain(fn: dist.Distribution, keep_mask: bool = False) -> dist.Distribution:
    """A distribution without its plate and `to_event` wrappers."""
    wrappers = (dist.ExpandedDistribution, dist.Independent)
    while isinstance(fn, wrappers if keep_mask else (*wrappers, dist.MaskedDistribution)):
        fn = fn.base_dist
    return fn


def is_builtin(kind: type) -> bool:
    """Whether a class is NumPyro's or ours, and not a user's."""
    return kind.__module__.startswith(("numpyro.", __name__.rpartition(".")[0]))


def parts(fn: dist.Distribution) -> Iterator[dist.Distribution]:
    """The distribution and all those that it is made of."""
    yield fn
    for value in vars(fn).values():
        for item in value if isinstance(value, list | tuple) else [value]:
            if isinstance(item, dist.Distribution):
                yield from parts(item)


def log_density(fn: dist.Distribution, value: Array, seen: Array | None = None) -> Array:
    """`fn.log_prob`, and -inf outside the support. Unseen rows give 0, with finite gradients."""
    seen = jnp.ones((), bool) if seen is None else seen
    if fn.support is constraints.real or isinstance(fn, dist.Unit):
        terms = fn.log_prob(value)
    else:
        feasible = fn.support.feasible_like(value).astype(value.dtype)
        value = jnp.where(_by_row(seen, value), value, feasible)
        inside = fn.support.check(value)
        if fn.support.is_discrete and not isinstance(fn, TakesFloats):
            value = value.astype(int)
        terms = jnp.where(inside, fn.log_prob(value), -jnp.inf)
    return jnp.where(_by_row(seen, terms), terms, 0.0)


def _by_row(flags: Array, like: Array) -> Array:
    return flags.reshape(flags.shape + (1,) * (jnp.ndim(like) - flags.ndim))


def moments(fn: dist.Distribution) -> tuple[Array, Array] | None:
    """The mean and variance, if both have a closed form."""
    if any(isinstance(part, _OTHER_MOMENTS) for part in parts(fn)):
        return None
    return _attempt(fn, ("mean", "variance"), lambda: (fn.mean, fn.variance))


def expectation(
    fn: dist.Distribution, shape: tuple[int, ...], scores: Sequence[float] | None = None
) -> tuple[Array, Array]:
    """`moments` at each row. Those of ordered classes are of their `scores`."""
    found = None if isinstance(fn, CLASSES) or scores is not None else moments(fn)
    if scores is not None:
        mean = fn.probs @ jnp.array(scores)
        found = mean, (fn.probs * (jnp.array(scores) - mean[..., None]) ** 2).sum(axis=-1)
    if found is None:
        raise NotImplementedError("it has no mean. Name a deterministic site with target=.")
    return jnp.broadcast_to(found[0] * 1.0, shape), jnp.broadcast_to(found[1] * 1.0, shape)


def cdf(fn: dist.Distribution, x: Array) -> Array | None:
    """The CDF at any real `x`, if the distribution is scalar and has one."""
    if fn.event_dim:
        return None
    if type(fn) is dist.Normal:
        return normal_cdf((x - fn.loc) / fn.scale)
    x = jnp.floor(x) if fn.support.is_discrete else x
    inside, feasible = fn.support.check(x), fn.support.feasible_like(x).astype(x.dtype)
    found = _attempt(fn, ("cdf",), lambda: fn.cdf(jnp.where(inside, x, feasible)))
    return None if found is None else jnp.where(inside, found, x > feasible)


def draw(fn: dist.Distribution, key: Array, shape: tuple[int, ...]) -> Array:
    """An independent draw for every row, even where the parameters are the same for all."""
    if isinstance(fn, dist.ImproperUniform):
        raise NotImplementedError("it is improper")
    drawn = _attempt(fn, ("sample",), lambda: _sample(fn, key, shape))
    if drawn is not None:
        return drawn
    u = jax.random.uniform(key, shape, minval=jnp.finfo(jnp.result_type(float)).tiny)
    if not fn.event_dim and not fn.support.is_discrete:
        if cdf(fn, u) is None:
            return inversion.from_density(partial(log_density, fn), fn.support, u)
        return inversion.from_cdf(partial(cdf, fn), fn.support, u)  # type: ignore[arg-type]
    if not fn.event_dim and (least := least_value(fn)) is not None:
        return inversion.from_probabilities(partial(log_density, fn), least, u)
    raise NotImplementedError("it has no sample method that goes with its log_prob")


def least_value(fn: dist.Distribution) -> Any:
    """Where a discrete distribution's values begin, if that is known."""
    return 0 if fn.support is constraints.boolean else getattr(fn.support, "lower_bound", None)


def _sample(fn: dist.Distribution, key: Array, shape: tuple[int, ...]) -> Array:
    """Not by `expand`, which loses the attributes of a distribution that is not a pytree."""
    own = (1,) * (len(shape) - len(fn.shape())) + fn.shape()
    axes = [axis for axis in range(len(shape)) if own[axis] != shape[axis]]
    extra = tuple(shape[axis] for axis in axes)
    drawn = fn.sample(key, extra).reshape(extra + own)
    for position, axis in enumerate(axes):
        drawn = drawn.swapaxes(position, len(axes) + axis)
    return drawn.reshape(shape)


def _attempt(
    fn: dist.Distribution, names: tuple[str, ...], call: Callable[[], Tree]
) -> Tree | None:
    """`call()`, or None if it fails or rests on a method written for another density."""
    if any(_is_stale(type(part), name) for part in parts(fn) for name in names):
        return None
    try:
        return call()
    except Exception:  # NumPyro says "not available" by many kinds of error
        return None


def _is_stale(kind: type, name: str) -> bool:
    """Whether a user's class replaces `log_prob`, but inherits the method `name`."""
    density, method = (
        next(i for i, base in enumerate(kind.__mro__) if k in vars(base))
        for k in ("log_prob", name)
    )
    return method > density and not is_builtin(kind.__mro__[density])
