"""Policy-gradient updates, and the meta-gradient through them (Finn et al. 2017, Algorithm 3).

Nothing here differentiates the environment: both levels learn from sampled rewards alone.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jaxtyping import Float

from metabayes_jax.runtime import loop
from metabayes_jax.runtime.loop import Control

from .world import Paths, Policy, draw_goals, log_prob, new_policy, roll_out

_BLOCK = 10  # meta-steps in one compiled call


@dataclass(frozen=True, kw_only=True)
class Settings:
    """How a policy is trained.

    Attributes:
        paths: Trajectories sampled for one update.
        rate: The size of the update that is trained for. Zero trains without meta-learning.
        memory: How much of an action's influence on later rewards the meta-gradient keeps per
            time step. 1 is unbiased; less trades bias for a far smaller variance.
    """

    steps: int = 2000
    tasks: int = 4
    paths: int = 20
    outer_paths: int = 5
    horizon: int = 100
    hidden: tuple[int, ...] = (100, 100)
    rate: float = 0.12
    outer_rate: float = 1e-3
    discount: float = 0.3
    outer_discount: float = 0.8
    memory: float = 0.5


def _ahead(decay: float, horizon: int) -> Float[Array, "time time"]:
    """The matrix that sums each time step's future, discounted."""
    lag = np.arange(horizon) - np.arange(horizon)[:, None]
    return jnp.asarray(np.triu(decay ** np.abs(lag)))


def _surprises(paths: Paths, discount: float) -> Float[Array, "time path"]:
    """Temporal differences against a value function that is fitted by least squares."""
    horizon = len(paths.rewards)
    x, y = jnp.moveaxis(paths.positions, -1, 0)
    t = jnp.broadcast_to(jnp.linspace(0, 1, horizon)[:, None], x.shape)
    features = jnp.stack([x, y, x * x, y * y, x * y, t, t**2, t**3, jnp.ones_like(t)], axis=-1)
    features *= paths.running[..., None]
    gram = jnp.einsum("tpi,tpj->ij", features, features)
    gram += jnp.diag(1e-3 + 1e-4 * jnp.diag(gram))
    returns = _ahead(discount, horizon) @ paths.rewards
    values = features @ jnp.linalg.solve(gram, jnp.einsum("tpi,tp->i", features, returns))
    return paths.rewards + discount * jnp.pad(values[1:], ((0, 1), (0, 0))) - values


def update(policy: Policy, paths: Paths, rate: Any, settings: Settings) -> Policy:
    """One step up the policy gradient, from trajectories that `policy` sampled.

    Each reward is weighted by the likelihood ratio of the actions that led to it. The ratio is
    1, so the step is unchanged, but its derivative tells the meta-gradient how the trajectories
    themselves depend on `policy`.
    """
    log_probs, pull_back = jax.vjp(lambda moved: log_prob(moved, paths), policy)
    history = _ahead(settings.memory, settings.horizon).T @ log_probs
    ratios = jnp.exp(history - jax.lax.stop_gradient(history))
    surprises = ratios * _surprises(paths, settings.discount)
    (gradient,) = pull_back(_ahead(settings.discount, settings.horizon) @ surprises / ratios.size)
    return jax.tree.map(lambda value, slope: value + rate * slope, policy, gradient)


def _meta_loss(policy: Policy, goal: Array, key: Array, settings: Settings) -> tuple[Array, Array]:
    """A surrogate whose gradient is the meta-gradient for one goal, and the adapted return."""
    before, after = jax.random.split(key)
    if settings.rate:
        explored = roll_out(policy, goal, before, settings.paths, settings.horizon)
        policy = update(policy, explored, settings.rate, settings)
    paths = roll_out(policy, goal, after, settings.outer_paths, settings.horizon)
    discount = settings.outer_discount
    advantages = _ahead(discount, settings.horizon) @ _surprises(paths, discount)
    advantages /= jnp.sqrt(jnp.mean(advantages**2) + 1e-8)
    return -jnp.mean(log_prob(policy, paths) * advantages), paths.mean_return()


def _optimiser(settings: Settings) -> optax.GradientTransformation:
    schedule = optax.cosine_decay_schedule(settings.outer_rate, settings.steps)
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule))


@partial(jax.jit, static_argnames="settings")
def _meta_steps(carry: Any, keys: Array, settings: Settings) -> tuple[Any, Array]:
    def step(carry: Any, key: Array) -> tuple[Any, Array]:
        policy, state = carry
        goal_key, path_key = jax.random.split(key)
        tasks = draw_goals(goal_key, settings.tasks), jax.random.split(path_key, settings.tasks)
        gradients, returns = jax.lax.map(
            lambda task: jax.grad(_meta_loss, has_aux=True)(policy, *task, settings), tasks
        )
        gradient = jax.tree.map(lambda leaf: leaf.mean(axis=0), gradients)
        change, state = _optimiser(settings).update(gradient, state)
        return (optax.apply_updates(policy, change), state), returns.mean()

    return jax.lax.scan(step, carry, keys)


def train(settings: Settings, key: Array, control: Control) -> Policy:
    policy_key, step_key = jax.random.split(key)
    policy, keys = (
        new_policy(policy_key, settings.hidden),
        jax.random.split(step_key, settings.steps),
    )

    def advance(carry: Any, done: int, left: int) -> loop.Advance:
        return loop.Advance(*_meta_steps(carry, keys[done : done + _BLOCK], settings))

    start = policy, _optimiser(settings).init(policy)
    return loop.run(advance, start, settings.steps, control).carry[0]
