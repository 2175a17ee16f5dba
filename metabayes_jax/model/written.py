"""The prior written in the model, as a Gaussian on `z` to start from."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from scipy.linalg import block_diag

from ..distributions import plain
from ..kernels.axes import AnyArray
from ..runtime.compilation import jit
from .program import Program

_DRAWS = 512
_IMPROPER_SD = 10.0


class Written(NamedTuple):
    """`root` is a square root of the covariance, or a vector of SDs if asked to be diagonal."""

    mean: np.ndarray
    root: np.ndarray
    is_gaussian: bool  # whether the written prior is this Gaussian


def written_gaussian(program: Program, phi: AnyArray, *, diagonal: bool = False) -> Written:
    known = jax.device_get(_gaussian_sites(program, phi))
    draws = {} if len(known) == len(program.continuous) else jax.device_get(_draws(program, phi))
    means, roots = [np.zeros(0)], [np.zeros(0) if diagonal else np.zeros((0, 0))]
    for name in program.continuous:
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
    return Written(np.concatenate(means), root, not draws and not program.kept)


@jit(0)
def _gaussian_sites(program: Program, phi: Array) -> dict[str, tuple[Array, Array]]:
    values = program.placeholder() | program.shared(phi)
    trace = program.trace(lambda site: values.get(site["name"]))
    found = {}
    for name, site in program.continuous.items():
        fn = plain(trace[name]["fn"], keep_mask=True)
        if name in program.kept:
            found[name] = (jnp.zeros(site.size), jnp.ones(site.size))
        if name in (*program.nested, *program.kept):
            continue
        if type(fn) in (dist.Normal, dist.LogNormal):
            loc, scale = (jnp.broadcast_to(v, site.shape).ravel() for v in (fn.loc, fn.scale))
            found[name] = (loc.astype(float), scale.astype(float))
        elif type(fn) is dist.MultivariateNormal and len(site.shape) == 1:
            found[name] = (fn.mean.astype(float), fn.scale_tril.astype(float))
    return found


@jit(0)
def _draws(program: Program, phi: Array) -> dict[str, Array]:
    def draw(key: Array) -> dict[str, Array]:
        z = program.unconstrain(program.shared(phi) | program.draw_written(phi, key))
        return jax.tree.map(jnp.ravel, program.split(z, program.continuous))

    return jax.vmap(draw)(jax.random.split(jax.random.key(0), _DRAWS))
