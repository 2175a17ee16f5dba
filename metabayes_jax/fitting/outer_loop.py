"""The outer loop: minimising a loss over episodes."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.sharding import NamedSharding
from jax.tree_util import Partial
from optax import GradientTransformation, OptState, Params, TransformUpdateFn, Updates

from ..kernels.axes import Tree, take
from ..kernels.descent import descend
from ..runtime.devices import is_joint, task_sharding
from ..runtime.loop import Advance, Run, run
from .episodes import BLOCK_NUMBERS, Episode, Episodes, draw_block, require_pairs, step_keys
from .training import Training

_BLOCK = 100  # steps in one compiled call
_CLIP = 10.0
_LAST_RATE = 0.01  # as a share of the first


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
    if sampler is None:
        require_pairs(tasks)
    block = int(np.clip(BLOCK_NUMBERS // (n * episodes.numbers(tasks)), 1, block))

    def advance(at: _Progress, done: int, left: int) -> Advance:
        if sampler is None:
            batches = episodes.from_tasks(tasks, (block, n), (training.seed, done))
        else:
            batches = draw_block(sampler, episodes, block, training.seed, done)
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
    keys = step_keys(seed, first, block * n, 1).reshape(block, n)
    sharding = task_sharding(everywhere=joint)

    def step(i: Array, carry: tuple[_Current, Array]) -> tuple[_Current, Array]:
        current, losses = carry
        episodes, own_keys = take((batches, keys), i)
        moved, value = outer_step(update, loss, current, episodes, own_keys, first + i, sharding)
        return moved, losses.at[i].set(value)

    return jax.lax.fori_loop(0, length, step, (current, jnp.zeros(block)))


def outer_step(
    update: TransformUpdateFn,
    loss: Callable[..., Array],
    current: _Current,
    episodes: Episode,
    keys: Array,
    step: Array,
    sharding: NamedSharding | None = None,
) -> tuple[_Current, Array]:
    """One step down the episodes' mean loss, and that loss before it."""
    n, devices, work = len(keys), sharding.num_devices if sharding else 1, (episodes, keys)
    slots = np.arange(-(-n // devices) * devices)  # padded to divide among the devices
    if devices > 1:
        work = jax.lax.with_sharding_constraint(take(work, slots % n), sharding)

    def mean_loss(weights: Params) -> Array:
        losses = jax.vmap(lambda episode, key: loss(weights, episode, step, key))(*work)
        return jnp.where(slots < n, losses, 0.0).sum() / n

    value, gradient = jax.value_and_grad(mean_loss)(current[0])
    return descend(update, mean_loss, value, gradient, *current), value
