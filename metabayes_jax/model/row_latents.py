"""A latent with a value in each row, as a function of standard normal noise."""

import itertools
import math
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.scipy.stats import norm
from numpyro.distributions.transforms import ComposeTransform
from numpyro.primitives import Message

from ..distributions import plain
from .nested import non_centred
from .sites import Site

_NORMAL = (dist.Normal, dist.MultivariateNormal, dist.GaussianRandomWalk)


class RowLatent(NamedTuple):
    """A `sample` site in the plate of rows or in a `scan`.

    Attributes:
        shape: Of one row's value.
        free_shape: The same when unconstrained, where a simplex is one shorter.
        axis: Where the rows are among the axes of the site. None for the discrete state that a
            `scan` starts from, which counts as a latent of the first row.
        levels: The values of a discrete one.
        kind: The name of its support.
    """

    shape: tuple[int, ...]
    free_shape: tuple[int, ...]
    axis: int | None
    levels: tuple[int, ...] | None
    kind: str

    @property
    def size(self) -> int:
        return math.prod(self.free_shape)

    def abstract(self, n: int) -> jax.ShapeDtypeStruct:
        dtype = jnp.result_type(int if self.levels else float)
        return jax.ShapeDtypeStruct(self.whole_shape(n), dtype)

    def whole_shape(self, n: int) -> tuple[int, ...]:
        at = self.axis
        return self.shape if at is None else (*self.shape[:at], n, *self.shape[at:])

    def by_row(self, value: Array, n: int) -> Array:
        """The site's value, led by its `n` rows."""
        if self.axis is None:
            return jnp.broadcast_to(value, (n, *self.shape))
        return jnp.moveaxis(value.reshape(self.whole_shape(n)), self.axis, 0)

    def from_rows(self, by_row: Array) -> Array:
        """The reverse."""
        return jnp.moveaxis(by_row.reshape(len(by_row), *self.shape), 0, self.axis or 0)

    def at_site(self, by_row: Array, site: Message) -> Array:
        """Each row's noise, level or flag, as the site takes it: inside a `scan`, one at a time."""
        shape = self.free_shape if by_row.ndim > 1 else (1,) * len(self.shape)
        by_row = by_row.reshape(len(by_row), *shape)
        row = 0 if self.axis is None else site["infer"].get("_scan_current_index")
        return jnp.moveaxis(by_row, 0, self.axis or 0) if row is None else by_row[row]

    @property
    def joint_levels(self) -> int:
        return len(self.levels or (0,)) ** math.prod(self.shape)


def noise_shape(fn: dist.Distribution, shape: tuple[int, ...]) -> tuple[int, ...]:
    """For a value of this shape. A simplex has one number fewer."""
    return tuple(dist.biject_to(fn.support).inverse_shape(shape))


def from_noise(fn: dist.Distribution, noise: Array) -> Array:
    """The value. If the noise is standard normal, and `is_normal(fn)`, it is a draw."""
    fn = plain(fn)
    if type(fn) is dist.Normal:
        return fn.loc + fn.scale * noise
    if type(fn) is dist.MultivariateNormal:
        return fn.loc + (fn.scale_tril @ noise[..., None])[..., 0]
    if type(fn) is dist.GaussianRandomWalk:
        return jnp.expand_dims(fn.scale, -1) * jnp.cumsum(noise, axis=-1)
    if is_normal(fn):
        return ComposeTransform(fn.transforms)(from_noise(fn.base_dist, noise))
    return non_centred(fn)(noise)


def is_normal(fn: dist.Distribution) -> bool:
    """Whether it is a normal distribution, or a transformation of one."""
    fn = plain(fn)
    return (
        is_normal(fn.base_dist)
        if isinstance(fn, dist.TransformedDistribution)
        else type(fn) in _NORMAL
    )


def log_ratio(fn: dist.Distribution, noise: Array) -> Array | float:
    """The log of the noise's true density over the standard normal one."""
    if is_normal(fn := plain(fn)):
        return 0.0
    value = (transform := non_centred(fn))(noise)
    log_jacobian = transform.log_abs_det_jacobian(noise, value)
    return fn.log_prob(value).sum() + jnp.sum(log_jacobian) - norm.logpdf(noise).sum()


def joint_values(sites: Mapping[str, RowLatent | Site]) -> dict[str, np.ndarray]:
    """Every joint value of discrete sites along the first axis, with the first varying slowest."""
    numbers = [site.levels or () for site in sites.values() for _ in range(math.prod(site.shape))]
    ends = np.cumsum([math.prod(site.shape) for site in sites.values()], dtype=int)
    parts = np.split(np.array([*itertools.product(*numbers)], int), ends, axis=1)
    return {name: part.reshape(-1, *sites[name].shape) for name, part in zip(sites, parts)}
