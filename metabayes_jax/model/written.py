"""The priors and initial values that are written in the model."""

from functools import lru_cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.scipy.stats import norm
from numpyro.distributions import biject_to
from numpyro.primitives import Message
from scipy.linalg import block_diag

from ..distributions import plain
from ..kernels.axes import AnyArray
from ..runtime.compilation import jit
from .identity import Sampler
from .program import Program, log_written_prior, placeholder
from .sites import Values, is_latent
from .traced import TracedModel

_DRAWS = 512
_MEDIAN_DRAWS = 255  # of a shared site, whose median is where the fit starts
_IMPROPER_SD = 10.0


class Written(NamedTuple):
    """`root` is a square root of the covariance, or a vector of SDs if asked to be diagonal."""

    mean: np.ndarray
    root: np.ndarray
    is_gaussian: bool  # whether the written prior is this Gaussian


def written_gaussian(program: Program, phi: AnyArray, *, diagonal: bool = False) -> Written:
    known = jax.device_get(_gaussian_sites(program, phi))
    all_known = len(known) == len(program.latents.continuous)
    draws = {} if all_known else jax.device_get(_draws(program, phi))
    means, roots = [np.zeros(0)], [np.zeros(0) if diagonal else np.zeros((0, 0))]
    for name in program.latents.continuous:
        if name in known:
            mean, root = known[name]
        else:
            # Quantiles, since a Cauchy has no moments.
            low, mean, high = np.quantile(draws[name], [0.1587, 0.5, 0.8413], axis=0)
            root = np.where(high > low, (high - low) / 2, _IMPROPER_SD)
        means.append(mean)
        if diagonal:
            roots.append(root if root.ndim == 1 else np.linalg.norm(root, axis=1))
        else:
            roots.append(np.diag(root) if root.ndim == 1 else root)
    root = np.concatenate(roots) if diagonal else block_diag(*roots)
    return Written(np.concatenate(means), root, all_known and not program.latents.kept)


def initial_params(program: Program, seed: int = 0) -> np.ndarray:
    """`phi` at the values written in the model."""
    if not program.params:
        return np.zeros(0)
    return np.asarray(_draw(_initialiser(program, program.model), seed))


def draw_params(program: Program, key: Array) -> Array:
    """`initial_params` as a pure function."""
    return _initial_params(program, key) if program.params else jnp.zeros(0)


def unconstrain(program: Program, values: Values) -> Array:
    """`z` at the given latents and params."""
    trace, latents = program.model.trace(values), program.latents
    pieces = [latents.transform(trace[k]).inv(values[k]) for k in latents.continuous]
    return jnp.concatenate([jnp.zeros(0), *map(jnp.ravel, pieces)])


def log_kept_ratio(program: Program, z: Array, phi: AnyArray) -> Array | float:
    """The written prior's log-density of the `kept` latents, less that of a standard normal."""
    if not (kept := program.latents.kept):
        return 0.0
    return log_written_prior(program, kept, z, phi, None) - norm.logpdf(z[-kept.size :]).sum()


def log_shared_prior(program: Program, phi: AnyArray) -> Array | float:
    """The log-density of `phi` under the shared sites' written priors, with the Jacobian."""
    if not (names := sorted(program.params.sampled)):
        return 0.0
    return log_written_prior(program, names, jnp.zeros(program.size), phi, None)


@lru_cache(maxsize=64)
def _initialiser(program: Program, model: TracedModel) -> Sampler:
    """Programs that differ only in initial values are equal, so `model` tells them apart."""
    return Sampler.of(partial(_initial_params, program))


@jit(0)
def _draw(sampler: Sampler, seed: int) -> Array:
    return sampler(jax.random.key(seed))


def _initial_params(program: Program, key: Array) -> Array:
    usual = placeholder(program)

    def supply(site: Message) -> object:
        flat = is_latent(site) and isinstance(plain(site["fn"]), dist.ImproperUniform)
        return usual[site["name"]] if flat or site["name"] in program.latents else None

    def drawn(key: Array) -> Array:
        trace = program.model.trace_with(supply, key=key)
        leaves = [
            jnp.ravel(biject_to(site.support).inv(jnp.asarray(leaf, float)))
            for name, site in program.params.items()
            for leaf in jax.tree.leaves(trace[name]["value"])
        ]
        return jnp.concatenate(leaves)

    if not program.params.sampled:
        return drawn(key)
    medians = jnp.median(jax.vmap(drawn)(jax.random.split(key, _MEDIAN_DRAWS)), axis=0)
    return jnp.where(program.params.among(program.params.sampled), medians, drawn(key))


@jit(0)
def _gaussian_sites(program: Program, phi: Array) -> dict[str, tuple[Array, Array]]:
    values = placeholder(program) | program.params.constrain(phi)
    trace = program.model.trace(values)
    found = {}
    for name, site in program.latents.continuous.items():
        fn = plain(trace[name]["fn"], keep_mask=True)
        if site.kept:
            found[name] = (jnp.zeros(site.size), jnp.ones(site.size))
        elif name in program.analysis.nested:
            continue
        elif type(fn) in (dist.Normal, dist.LogNormal):
            loc, scale = (jnp.broadcast_to(v, site.shape).ravel() for v in (fn.loc, fn.scale))
            found[name] = (loc.astype(float), scale.astype(float))
        elif type(fn) is dist.MultivariateNormal and len(site.shape) == 1:
            found[name] = (fn.mean.astype(float), fn.scale_tril.astype(float))
    return found


@jit(0)
def _draws(program: Program, phi: Array) -> dict[str, Array]:
    def draw(key: Array) -> dict[str, Array]:
        z = unconstrain(program, program.params.constrain(phi) | program.draw_written(phi, key))
        return jax.tree.map(jnp.ravel, program.latents.continuous.split(z))

    return jax.vmap(draw)(jax.random.split(jax.random.key(0), _DRAWS))
