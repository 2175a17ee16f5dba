"""Episodes: a task's rows split into a support set and a query set."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from ..data.tasks import Ragged, Rows
from ..errors import DataError
from ..kernels.axes import AnyArray, namespace, take
from ..runtime.devices import gather, is_joint, span
from .pooling import from_owners, sample_rows
from .training import Training

_POOLED_ROWS = 2048
_POOLED_NUMBERS = 2**16  # fewer rows, if they are as large as images
BLOCK_NUMBERS = 2**23  # the most that the episodes of one compiled call hold
_HELD_OUT = 5  # one task in this many
_NO_STEP = 2**31 - 2  # whose keys training never uses


class Episode(NamedTuple):
    support: Rows
    query: Rows


class HeldOut(NamedTuple):
    """Episodes of a number of `tasks` that `training` lacks."""

    training: Training
    episodes: Episode
    owner: np.ndarray
    tasks: int

    def by_task(self, values: np.ndarray) -> np.ndarray:
        """The mean over each task's episodes, which are not independent."""
        counts = np.bincount(self.owner)
        return np.bincount(self.owner, values)[counts > 0] / counts[counts > 0]


@dataclass(frozen=True)
class Episodes:
    """How episodes are cut.

    A fixed task gives random rows, keeping at least one to query. A sampled task gives its
    first `shots` rows as support and the next `queries` as query. So does a time series, which
    stays whole in both, with the other targets masked.
    """

    shots: int
    queries: int
    tasks_per_step: int

    def held_out(self, training: Training, most: int) -> HeldOut | None:
        """New tasks of a sampler, or a fifth of those with several rows, unless only one has."""
        tasks, seed = training.tasks, training.seed
        n = int(np.clip(BLOCK_NUMBERS // self.numbers(tasks), 1, most))
        if training.sampler is not None:
            drawn = draw_block(training.sampler, replace(self, tasks_per_step=n), 1, seed, _NO_STEP)
            return HeldOut(training, jax.device_get(take(drawn, 0)), np.arange(n), n)
        if gather(long := int(np.sum(tasks.counts > 1))).min() < 2:
            return None
        order = np.random.default_rng(seed).permutation(len(tasks))
        order = order[np.argsort(tasks.counts[order] < 2, kind="stable")]
        held, used = np.split(order, [-(-long // _HELD_OUT)])
        episodes, owner = self._with_owners(tasks.take(held), (n,), seed)
        return HeldOut(
            replace(training, tasks=tasks.take(used)), episodes, owner, span(len(held))[1]
        )

    def numbers(self, tasks: Ragged) -> int:
        """How many one episode holds."""
        return (self.shots + self.queries) * tasks.rows.row_size

    def from_sampler(self, sampler: Callable[[Array], Rows], key: Array) -> Episode:
        rows = sampler(key)
        if len(rows.real) <= self.shots:
            raise DataError(
                f"The sampler gives {len(rows.real)} rows, which leaves none to query after "
                f"{self.shots} shots. Return more rows, or lower shots."
            )
        stop = self.shots + self.queries
        if rows.times is not None:
            return self._first_and_next(rows.at(jnp.argsort(rows.times)))
        return Episode(rows.at(slice(self.shots)), rows.at(slice(self.shots, stop)))

    def _first_and_next(self, rows: Rows) -> Episode:
        rank = rows.real.cumsum(axis=-1)
        shots = (rank[..., -1:] - 1).clip(max=self.shots)
        query = (rank > shots) & (rank <= shots + self.queries)
        return Episode(rows.masked(rank <= shots), rows.masked(query))

    def from_tasks(
        self, tasks: Ragged, shape: tuple[int, ...], seed: int | tuple[int, int]
    ) -> Episode:
        """Episodes led by `shape`, the same however the tasks are split among processes."""
        return self._with_owners(tasks, shape, seed)[0]

    def _with_owners(
        self, tasks: Ragged, shape: tuple[int, ...], seed: int | tuple[int, int]
    ) -> tuple[Episode, np.ndarray]:
        random, (first, n) = np.random.default_rng(seed), span(len(tasks))
        chosen = (owner := random.integers(n, size=shape)) - first
        mine = (chosen >= 0) & (chosen < len(tasks))
        chosen = np.where(mine, chosen, 0)
        if tasks.series is None:
            uniform = random.random((2, *shape, self.shots + self.queries))
            spans = tasks.starts[chosen], tasks.sizes[chosen]
            episode = self._of_random_rows(tasks.rows, *spans, uniform)
        else:
            episode = self._first_and_next(self._series(tasks).at(chosen))
        return from_owners(episode, mine) if is_joint() else episode, owner

    def source(self, training: Training) -> Partial:
        """A pure function from a key to the episodes of one step."""
        if (sampler := training.sampler) is not None:
            return Partial(partial(self._sampled, sampler))
        require_pairs(tasks := training.tasks)
        if tasks.series is not None:
            return Partial(self._chosen_series, self._series(tasks))
        return Partial(self._chosen_rows, tasks.rows, tasks.starts, tasks.sizes)

    def _sampled(self, sampler: Callable[[Array], Rows], key: Array) -> Episode:
        keys = jax.random.split(key, self.tasks_per_step)
        return jax.vmap(partial(self.from_sampler, sampler))(keys)

    def _chosen_series(self, series: Rows, key: Array) -> Episode:
        chosen = jax.random.choice(key, len(series.real), (self.tasks_per_step,))
        return self._first_and_next(series.at(chosen))

    def _chosen_rows(self, rows: Rows, starts: Array, sizes: Array, key: Array) -> Episode:
        keys, n = jax.random.split(key), self.tasks_per_step
        chosen = jax.random.choice(keys[0], len(sizes), (n,))
        uniform = jax.random.uniform(keys[1], (2, n, self.shots + self.queries))
        return self._of_random_rows(rows, starts[chosen], sizes[chosen], uniform)

    def _series(self, tasks: Ragged) -> Rows:
        return tasks.first(self.shots + self.queries).rectangular()

    def _of_random_rows(
        self, rows: Rows, starts: AnyArray, sizes: AnyArray, uniform: AnyArray
    ) -> Episode:
        """Of the tasks with these `starts` and `sizes`, by two `uniform` numbers for each row."""
        xp, sizes, width = namespace([uniform]), sizes[..., None], self.shots + self.queries
        # Stratified sampling: one row from each of `width` equal parts of the task, shuffled. Rows
        # never repeat, and the cost does not grow with the task.
        used, slot = xp.minimum(sizes, width), np.arange(width)
        low, high = slot * sizes // used, (slot + 1) * sizes // used
        picks = xp.minimum(low + (uniform[0] * (high - low)).astype(int), high - 1)
        order = xp.argsort(xp.where(slot < used, uniform[1], 2), axis=-1)
        picks = xp.take_along_axis(picks, order, axis=-1)
        shots = xp.minimum(self.shots, used - 1)

        def part(position: AnyArray, real: AnyArray) -> Rows:
            offsets = xp.take_along_axis(picks, xp.where(real, position, 0), axis=-1)
            return rows.at(starts[..., None] + offsets).masked(real)

        support, query = np.arange(self.shots), shots + np.arange(self.queries)
        return Episode(part(support, support < shots), part(query, query < used))


def require_pairs(tasks: Ragged) -> None:
    if gather(tasks.counts.max()).max() < 2:
        raise DataError("Training on episodes needs tasks of at least two rows.")


def pooled_rows(training: Training) -> Rows:
    """Rows of random tasks as one task, or a few time series; the same on every process."""
    tasks = training.tasks
    n = int(np.clip(_POOLED_NUMBERS // tasks.rows.row_size, 16, _POOLED_ROWS))
    if tasks.series:
        return sample_rows(tasks, n)
    rows = Episodes(0, 1, n).from_tasks(tasks, (n,), training.seed).query
    return rows.at((slice(None), 0))


def step_keys(seed: Array, first: Array, n: int, stream: int) -> Array:
    key = jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), first), stream)
    return jax.random.split(key, n)


@partial(jax.jit, static_argnums=(0, 1, 2))
def draw_block(
    sampler: Callable[[Array], Rows], episodes: Episodes, block: int, seed: Array, first: Array
) -> Episode:
    """A whole block at once: random numbers cost several times more inside the loop."""
    n = episodes.tasks_per_step
    drawn = jax.vmap(partial(episodes.from_sampler, sampler))(step_keys(seed, first, block * n, 0))
    return jax.tree.map(lambda x: x.reshape(block, n, *x.shape[1:]), drawn)
