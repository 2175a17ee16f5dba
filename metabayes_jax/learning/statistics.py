"""Tasks reduced once to sufficient statistics, so that the fit never sees their rows again."""

from collections.abc import Iterable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logsumexp

from ..data.chunks import chunk_length, resident
from ..kernels.linear import Statistics, nodes
from ..kernels.sweep import integrate
from ..runtime.devices import span
from .hyperprior import Frame
from .marginal import Part, Scored

FITTING_NODES = 5


def score(
    statistics: Statistics, mean: Array, root: Array, noise: int | None, follow: bool = False
) -> Scored:
    found = nodes(statistics, mean, root, noise, FITTING_NODES, follow)
    terms = found.log_weights + integrate(found.quadratic)
    log_evidence = terms[0] if noise is None else logsumexp(terms, axis=0)
    return Scored(log_evidence, found.spread, statistics.observed)


def flatten(statistics: Statistics) -> Array:
    """One (number, task) array, which is cheap to move and to cut up."""
    gram, *rest = (leaf for leaf in statistics if leaf is not None)
    return jnp.concatenate([gram.reshape(-1, gram.shape[-1]), jnp.stack(rest)])


def unflatten(flat: Array, k: int) -> Statistics:
    return Statistics(flat[: (k + 1) ** 2].reshape(k + 1, k + 1, -1), *flat[(k + 1) ** 2 :])


def even_parts(pieces: Iterable[np.ndarray], nodes: int) -> list[Part]:
    """Flat statistics dealt like cards into chunks of one length, so that each is a fair sample."""
    flat = np.concatenate(list(pieces), axis=1)
    numbers, n = flat.shape
    length = chunk_length(max(span(n)[1] // jax.process_count(), 32), 4 * numbers * nodes)
    count = -(-n // length)
    dealt = np.zeros((count, numbers, length), flat.dtype)
    sizes = [len(range(i, n, count)) for i in range(count)]
    for i, size in enumerate(sizes):
        dealt[i, :, :size] = flat[:, i::count]
    return list(map(Part, sizes, resident(dealt, axis=1)))


@dataclass(frozen=True)
class SiteEvidence:
    """The evidence of likelihoods that are Gaussian in `z`, about the frame's origin."""

    def __call__(self, flat: Array, frame: Frame, mean: Array, root: Array, phi: Array) -> Scored:
        return score(unflatten(flat, len(mean)), mean - frame.origin, root, None)
