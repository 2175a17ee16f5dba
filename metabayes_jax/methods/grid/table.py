"""A model's likelihood table on a grid, and what is read from it."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import logsumexp

from ...data.chunks import chunks
from ...data.tasks import Ragged, Rows
from ...fitting.separation import log_f, log_f_gradient
from ...kernels.axes import Tree, take
from ...model.likelihood import likelihood_table
from ...model.program import Program
from ...model.sites import Values
from ...runtime.compilation import jit
from ...runtime.devices import gather, shard, shard_everywhere, span, total
from ...runtime.threads import in_parallel
from .points import GridPoints

_BLOCK_CELLS = 2**20


class PosteriorMoments(NamedTuple):
    """Each task's log-evidence and its posterior's moments; and the sum of the posteriors."""

    evidence: np.ndarray
    means: np.ndarray
    covariances: np.ndarray
    mass: np.ndarray


class ParamPrior(NamedTuple):
    """Log-F priors on `contrasts @ (phi - centre)`, and on `inverse_scales * (phi - centre)`."""

    centre: np.ndarray
    contrasts: np.ndarray
    inverse_scales: np.ndarray

    def __call__(self, phi: np.ndarray) -> tuple[float, np.ndarray]:
        """The log-density and its gradient."""
        shift = phi - self.centre
        each = self.inverse_scales * shift
        gradient = log_f_gradient(self.contrasts, shift)
        gradient -= np.tanh(each / 2) * self.inverse_scales / 2
        return log_f(self.contrasts @ shift) + log_f(each), gradient


class LikelihoodTable:
    """The log-likelihood of this process's tasks at each point, for one value of the params."""

    def __init__(
        self, program: Program, tasks: Ragged, grid: GridPoints, phi: np.ndarray, prior: ParamPrior
    ) -> None:
        self.program, self.tasks, self.grid, self.phi = program, tasks, grid, phi
        self.param_prior = prior
        valid = grid.log_written > -np.inf
        fixed = jax.device_put((grid.points, valid, phi))
        parts = chunks(tasks, per_task=len(valid))
        self._padded = np.zeros((_padded_length(len(tasks)), len(valid)), jnp.result_type(float))
        computed = in_parallel(lambda x: (x.places, _table(program, *fixed, shard(x.rows))), parts)
        for places, values in computed:
            self._padded[places[places >= 0]] = values[: np.sum(places >= 0)]

    @property
    def values(self) -> np.ndarray:
        return self._padded[: len(self.tasks)]

    def at(self, phi: np.ndarray) -> LikelihoodTable:
        if np.array_equal(phi, self.phi):
            return self
        return LikelihoodTable(self.program, self.tasks, self.grid, phi, self.param_prior)

    @cached_property
    def n_tasks(self) -> int:
        """In all processes, each of which must ask for it."""
        return span(len(self.tasks))[1]

    @cached_property
    def sharded(self) -> Array:
        """The table of all processes' tasks, on the devices."""
        return shard_everywhere(self._padded)

    def shard(self, array: np.ndarray) -> Array:
        """A task-led array, padded with zeros as the table is."""
        padding = len(self._padded) - len(array)
        return shard_everywhere(np.pad(array, [(0, padding)] + [(0, 0)] * (array.ndim - 1)))

    def counts(self, used: np.ndarray | bool = True) -> Array:
        return self.shard(np.broadcast_to(used, len(self.tasks)).astype(self.values.dtype))

    def tempered(self, log_prior: np.ndarray, points: int, nats: float) -> LikelihoodTable:
        """Likelihoods tempered until each task's best `points` lie within `nats` of its best."""
        best = -np.partition(-self.values - log_prior, points - 1, axis=1)[:, :points]
        finite = best > -np.inf
        gap = best.max(axis=1) - best.min(axis=1, where=finite, initial=np.inf)
        table = copy.copy(self)
        table._padded = self.values / np.maximum(gap / nats, 1.0)[:, None]
        return table

    def posteriors(self, log_prior: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Blocks of posteriors with their log-evidence. An impossible task has no mass."""
        blocks = self.by_block(partial(_posteriors, log_prior))
        return ((np.asarray(weights, float), np.asarray(x, float)) for weights, x in blocks)

    def by_block(self, compiled: Callable[[np.ndarray], Tree]) -> Iterator[Tree]:
        """Task-led results for blocks of the table, which all have one shape."""
        n, points = self.values.shape
        length = min(max(_BLOCK_CELLS // points, 1), _padded_length(n))
        starts = range(0, n, length)
        blocks = (self.values[start : start + length] for start in starts)
        filled = (x if len(x) == length else np.resize(x, (length, points)) for x in blocks)
        found = in_parallel(compiled, filled)
        return (take(each, slice(n - start)) for start, each in zip(starts, found))

    def moments(self, log_prior: np.ndarray, coordinates: np.ndarray) -> PosteriorMoments:
        products = (coordinates[:, :, None] * coordinates[:, None]).reshape(len(coordinates), -1)
        blocks, mass = [], np.zeros(len(coordinates))
        for weights, evidence in self.posteriors(log_prior):
            blocks.append((evidence, weights @ coordinates, weights @ products))
            mass += weights.sum(axis=0)
        evidence, means, second = map(np.concatenate, zip(*blocks))
        outer = means[:, :, None] * means[:, None]
        return PosteriorMoments(evidence, means, second.reshape(outer.shape) - outer, total(mass))

    def mean_posterior(self, log_prior: np.ndarray) -> np.ndarray:
        """The log of the mean of all processes' posteriors, which is one EM step."""
        mass = total(sum(weights.sum(axis=0) for weights, _ in self.posteriors(log_prior)))
        with np.errstate(divide="ignore"):
            return np.log(mass / mass.sum())

    def evidence(self, log_prior: np.ndarray) -> np.ndarray:
        return np.concatenate([*self.by_block(partial(_evidence, log_prior))], dtype=float)

    def total_evidence(self, log_prior: np.ndarray) -> float:
        return float(total(self.evidence(log_prior).sum()))

    def duality_gap(self, log_prior: np.ndarray) -> float:
        """A bound on how many more nats of evidence any prior on these points could have."""
        evidence = self.evidence(log_prior)
        blocks = np.array_split(np.arange(len(evidence)), 1 + self.values.size // _BLOCK_CELLS)
        sums = [logsumexp(self.values[at] - evidence[at, None], axis=0) for at in blocks if len(at)]
        slope = logsumexp(gather(logsumexp(sums, axis=0)), axis=0).max()
        return float(self.n_tasks * max(slope - np.log(self.n_tasks), 0.0))


def _padded_length(n: int) -> int:
    """One of a few, to compile less."""
    power = max(1 << (n - 1).bit_length(), 16)
    return n + -n % (power if power <= 256 else power // 16)


@jit()
def _evidence(log_prior: Array, block: Array) -> Array:
    return jax.nn.logsumexp(block + log_prior, axis=1)


@jit()
def _posteriors(log_prior: Array, block: Array) -> tuple[Array, Array]:
    evidence = _evidence(log_prior, block)
    joint = block + log_prior - evidence[:, None]
    # Subnormal numbers would slow every product that follows.
    return jnp.where(joint > -100, jnp.exp(joint), 0.0), evidence


@jit(0)
def _table(program: Program, points: Values, valid: Array, phi: Array, rows: Rows) -> Array:
    return jnp.where(valid, likelihood_table(program, points, phi, rows), -jnp.inf)
