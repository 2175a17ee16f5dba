"""Training on episodes: a task's rows split into a support set and a query set."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.tree_util import Partial
from optax import GradientTransformation, OptState, Params, TransformUpdateFn, Updates

from ..data.tasks import Ragged, Rows
from ..errors import DataError
from ..kernels.axes import Tree, take
from ..kernels.descent import descend
from ..runtime.devices import gather, is_joint, span, task_sharding
from ..runtime.loop import Advance, Run, run
from .pooling import from_owners, sample_rows
from .training import Training

_POOLED_ROWS = 2048
_POOLED_NUMBERS = 2**16  # fewer rows, if they are as large as images
_BLOCK = 100  # steps in one compiled call
_BLOCK_NUMBERS = 2**23  # fewer, if their episodes would hold more numbers than this
_HELD_OUT = 5  # one task in this many
_NO_STEP = 2**31 - 2  # whose keys training never uses
_CLIP = 10.0
_LAST_RATE = 0.01  # as a share of the first


class Episode(NamedTuple):
    support: Rows
    query: Rows


class HeldOut(NamedTuple):
    """Episodes of a number of `tasks` that `training` lacks."""

    training: Training
    episodes: Episode
    tasks: int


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
        """New tasks of a sampler, or else a fifth of the tasks. None if a process has only one."""
        tasks, seed = training.tasks, training.seed
        n = int(np.clip(_BLOCK_NUMBERS // self.numbers(tasks), 1, most))
        if training.sampler is not None:
            drawn = _draw(training.sampler, replace(self, tasks_per_step=n), 1, seed, _NO_STEP)
            return HeldOut(training, jax.device_get(take(drawn, 0)), n)
        if gather(len(tasks)).min() < 2:
            return None
        order = np.random.default_rng(seed).permutation(len(tasks))
        held, used = np.split(order, [-(-len(tasks) // _HELD_OUT)])
        episodes = self.from_tasks(tasks.take(held), (n,), seed)
        return HeldOut(replace(training, tasks=tasks.take(used)), episodes, span(len(held))[1])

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
        random, (first, n) = np.random.default_rng(seed), span(len(tasks))
        chosen = random.integers(n, size=shape) - first
        mine = (chosen >= 0) & (chosen < len(tasks))
        chosen = np.where(mine, chosen, 0)
        if tasks.series is None:
            episode = self._of_random_rows(tasks, chosen, random)
        else:
            whole = tasks.first(self.shots + self.queries).rectangular()
            episode = self._first_and_next(whole.at(chosen))
        return from_owners(episode, mine) if is_joint() else episode

    def _of_random_rows(
        self, tasks: Ragged, chosen: np.ndarray, random: np.random.Generator
    ) -> Episode:
        sizes, width = tasks.sizes[chosen][..., None], self.shots + self.queries
        # Stratified sampling: one row from each of `width` equal parts of the task, shuffled. Rows
        # never repeat, and the cost does not grow with the task.
        used, slot = np.minimum(sizes, width), np.arange(width)
        low, high = slot * sizes // used, (slot + 1) * sizes // used
        picks = low + (random.random(low.shape) * (high - low)).astype(int)
        order = np.argsort(np.where(slot < used, random.random(low.shape), 2), axis=-1)
        picks = np.take_along_axis(picks, order, axis=-1)
        shots = np.minimum(self.shots, used - 1)

        def part(position: np.ndarray, real: np.ndarray) -> Rows:
            offsets = np.take_along_axis(picks, np.where(real, position, 0), axis=-1)
            return tasks.rows.at(tasks.starts[chosen][..., None] + offsets).masked(real)

        support, query = np.arange(self.shots), shots + np.arange(self.queries)
        return Episode(part(support, support < shots), part(query, query < used))


def pooled_rows(training: Training) -> Rows:
    """Rows of random tasks as one task, or a few time series; the same on every process."""
    tasks = training.tasks
    n = int(np.clip(_POOLED_NUMBERS // tasks.rows.row_size, 16, _POOLED_ROWS))
    if tasks.series:
        return sample_rows(tasks, n)
    rows = Episodes(0, 1, n).from_tasks(tasks, (n,), training.seed).query
    return rows.at((slice(None), 0))


@dataclass(frozen=True)
class Loss:
    """`partial(function, *fixed)` that compares by value, so that equal fits share compiled code.

    Bind arrays on top of it with `jax.tree_util.Partial`.
    """

    function: Callable[..., Array]
    fixed: tuple[Hashable, ...]

    def __call__(self, *arguments: object) -> Array:
        return self.function(*self.fixed, *arguments)


# On one flat vector, it compiles to a few kernels however many arrays there are.
_DIRECTION = optax.flatten(optax.chain(optax.clip_by_global_norm(_CLIP), optax.scale_by_adam()))


@lru_cache(maxsize=64)
def adam(rate: float, steps: int | None = None) -> GradientTransformation:
    """The default optimiser: clipped Adam, whose rate decays along a cosine over any `steps`.

    Both numbers are held in its state, so that one compiled loop serves them all.
    """

    def init(weights: Params) -> OptState:
        schedule = jnp.array([rate, np.pi / steps if steps else 0.0])
        return _DIRECTION.init(weights), schedule, jnp.zeros((), int)

    return GradientTransformation(init, _adam_update)


def _adam_update(
    gradient: Updates, state: OptState, weights: Params = None
) -> tuple[Updates, OptState]:
    moments, schedule, step = state
    direction, moments = _DIRECTION.update(gradient, moments)
    decay = _LAST_RATE + (1 - _LAST_RATE) * (1 + jnp.cos(schedule[1] * step)) / 2
    return optax.tree.scale(-schedule[0] * decay, direction), (moments, schedule, step + 1)


_Current = tuple[Params, OptState]


class _Progress(NamedTuple):
    current: _Current
    best: Params
    best_step: int = 0
    best_loss: float = np.inf
    stalled: int = 0


def train(
    loss: Partial,
    weights: Tree,
    optimizer: GradientTransformation,
    episodes: Episodes,
    steps: int,
    training: Training,
    validate: Callable[[Tree], float] | None = None,
    patience: int = 10,
    block: int = _BLOCK,
) -> Run:
    """Minimise the mean of `loss(weights, episode, step, key)` over each step's episodes.

    The result's carry is the weights. With `validate`, a loss on held-out tasks that is taken
    after each block, it is the best weights, the objective ends where they were reached, and
    training stops after `patience` worse blocks.
    """
    sampler, tasks, n = training.sampler, training.tasks, episodes.tasks_per_step
    if sampler is None and gather(tasks.counts.max()).max() < 2:
        raise DataError("Training on episodes needs tasks of at least two rows.")
    block = int(np.clip(_BLOCK_NUMBERS // (n * episodes.numbers(tasks)), 1, block))

    def advance(at: _Progress, done: int, left: int) -> Advance:
        if sampler is None:
            batches = episodes.from_tasks(tasks, (block, n), (training.seed, done))
        else:
            batches = _draw(sampler, episodes, block, training.seed, done)
        length = min(block, left)
        batches = jax.device_get(batches) if is_joint() else batches
        given = (loss, at.current, batches, training.seed, done, length)
        current, losses = _steps(optimizer.update, is_joint(), *given)
        at = at._replace(current=current)
        if validate is not None and (score := float(validate(current[0]))) < at.best_loss:
            at = _Progress(current, current[0], done + length, score)
        elif validate is not None:
            at = at._replace(stalled=at.stalled + 1)
        return Advance(at, -np.asarray(losses)[:length], at.stalled >= patience)

    current = jax.device_get((weights, jax.jit(optimizer.init)(weights)))
    end, objective, converged = run(advance, _Progress(current, current[0]), steps, training)
    if validate is None:
        return Run(end.current[0], objective, converged)
    return Run(end.best, objective[: end.best_step], converged)


def _keys(seed: Array, first: Array, n: int, stream: int) -> Array:
    key = jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), first), stream)
    return jax.random.split(key, n)


@partial(jax.jit, static_argnums=(0, 1, 2))
def _draw(
    sampler: Callable[[Array], Rows], episodes: Episodes, block: int, seed: Array, first: Array
) -> Episode:
    """A whole block at once: random numbers cost several times more inside the loop."""
    n = episodes.tasks_per_step
    drawn = jax.vmap(partial(episodes.from_sampler, sampler))(_keys(seed, first, block * n, 0))
    return jax.tree.map(lambda x: x.reshape(block, n, *x.shape[1:]), drawn)


@partial(jax.jit, static_argnums=(0, 1))
def _steps(
    update: TransformUpdateFn,
    joint: bool,
    loss: Partial,
    current: _Current,
    batches: Episode,
    seed: Array,
    first: Array,
    length: Array,
) -> tuple[_Current, Array]:
    block, n = batches.query.real.shape[:2]
    keys = _keys(seed, first, block * n, 1).reshape(block, n)
    sharding = task_sharding(everywhere=joint)
    devices = sharding.num_devices
    slots = np.arange(-(-n // devices) * devices)  # padded to divide among the devices

    def mean_loss(weights: Params, i: Array) -> Array:
        work = take((batches, keys), i)
        if devices > 1:
            work = jax.lax.with_sharding_constraint(take(work, slots % n), sharding)
        losses = jax.vmap(lambda episode, key: loss(weights, episode, first + i, key))(*work)
        return jnp.where(slots < n, losses, 0.0).sum() / n

    def step(i: Array, carry: tuple[_Current, Array]) -> tuple[_Current, Array]:
        (weights, state), losses = carry
        value, gradient = jax.value_and_grad(mean_loss)(weights, i)
        moved = descend(update, partial(mean_loss, i=i), value, gradient, weights, state)
        return moved, losses.at[i].set(value)

    return jax.lax.fori_loop(0, length, step, (current, jnp.zeros(block)))
