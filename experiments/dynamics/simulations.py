"""Seven models with simulators, and with likelihoods that are integrated by hand for NUTS.

`z` is a task's latents and `phi` the params, both unconstrained. A likelihood gives each row's
log-density, given the rows before it.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from jax.nn import log_sigmoid, logsumexp
from jax.scipy.stats import norm, poisson
from scipy.special import expit

import models
from models.item_response import ITEMS

Columns = dict[str, np.ndarray]


class Simulation(NamedTuple):
    """`simulate(random, z, rows)` gives columns and the true values of sites, led by task.

    Attributes:
        mean, sd: Of `z` over tasks.
        params: The length of `phi`.
        tasks: How many are for training. As many again are new, and are given `given` rows.
        state: The latent that has a value in each row.
        standard: Whether `z` is standard normal by assumption, as the params set its scale.
    """

    model: Callable[..., None]
    simulate: Callable[[np.random.Generator, np.ndarray, int], tuple[Columns, Columns]]
    log_likelihood: Callable[..., Array]
    mean: tuple[float, ...]
    sd: tuple[float, ...]
    params: int = 0
    tasks: int = 40
    rows: int = 32
    given: int = 20
    timed: bool = False
    state: str | None = None
    standard: bool = False


def overdispersed(exposure: Array, y: Array | None = None) -> None:
    log_rate = numpyro.sample("log_rate", dist.Normal(0.0, 2.0))
    spread = numpyro.sample("spread", dist.LogNormal(-1.0, 1.0))
    with numpyro.plate("rows", len(exposure)):
        effect = numpyro.sample("effect", dist.Normal(0.0, spread))
        numpyro.sample("y", dist.Poisson(exposure * jnp.exp(log_rate + effect)), obs=y)


def pareto_nbd(purchases: Array, latest: Array, age: Array) -> None:
    """A task is one customer, with log-normal rates of buying and of leaving (Abe, 2009)."""
    buying = numpyro.sample("buying", dist.LogNormal(0.0, 1.5))
    leaving = numpyro.sample("leaving", dist.LogNormal(-2.0, 1.5))
    both = buying + leaving
    history = jnp.logaddexp(jnp.log(leaving) - both * latest, jnp.log(buying) - both * age)
    numpyro.deterministic("active", both * jnp.exp(-both * age - history))
    numpyro.factor("history", purchases * jnp.log(buying) - jnp.log(both) + history)


def _two_levels(
    random: np.random.Generator, z: np.ndarray, high: np.ndarray
) -> tuple[Columns, Columns]:
    y = random.normal(z[:, 1:2] + np.exp(z[:, 2:]) * high, 0.8)
    return {"y": y}, {"low": z[:, 1], "gap": np.exp(z[:, 2])}


def _emissions(z: Array, phi: Array, y: Array) -> Array:
    return norm.logpdf(y[:, None], z[1] + jnp.exp(z[2]) * np.arange(2), jnp.exp(phi[0]))


def _mixture(random: np.random.Generator, z: np.ndarray, n: int) -> tuple[Columns, Columns]:
    high = random.random((len(z), n)) < expit(z[:, :1])
    columns, truth = _two_levels(random, z, high)
    return columns, truth | {"share": expit(z[:, 0]), "high": 1 * high}


def _of_mixture(z: Array, phi: Array, y: Array) -> Array:
    return logsumexp(log_sigmoid(z[0] * np.array([-1, 1])) + _emissions(z, phi, y), axis=1)


def _hidden_markov(random: np.random.Generator, z: np.ndarray, n: int) -> tuple[Columns, Columns]:
    switches = random.random((len(z), n)) > expit(z[:, :1])
    state = (random.integers(2, size=(len(z), 1)) + switches.cumsum(axis=1)) % 2
    columns, truth = _two_levels(random, z, state)
    return columns, truth | {"stay": expit(z[:, 0]), "state": state}


def _forward_algorithm(z: Array, phi: Array, y: Array) -> Array:
    def step(chances: Array, emission: Array) -> tuple[Array, Array]:
        now, stay = jax.nn.softmax(joint := jnp.log(chances) + emission), jax.nn.sigmoid(z[0])
        return stay * now + (1 - stay) * now[::-1], logsumexp(joint)

    return jax.lax.scan(step, jnp.full(2, 0.5), _emissions(z, phi, y))[1]


def _local_level(random: np.random.Generator, z: np.ndarray, n: int) -> tuple[Columns, Columns]:
    drift, noise = np.exp(z[:, 1:]).T
    level = z[:, :1] + random.normal(0, drift[:, None], (len(z), n)).cumsum(axis=1)
    truth = {"start": z[:, 0], "drift": drift, "noise": noise, "level": level}
    return {"y": random.normal(level, noise[:, None])}, truth


def _kalman_filter(z: Array, phi: Array, y: Array) -> Array:
    def step(state: tuple[Array, Array], y: Array) -> tuple[tuple[Array, Array], Array]:
        mean, variance = state[0], state[1] + jnp.exp(2 * z[1])
        gain = variance / (total := variance + jnp.exp(2 * z[2]))
        return (mean + gain * (y - mean), (1 - gain) * variance), norm.logpdf(y, mean, total**0.5)

    return jax.lax.scan(step, (z[0], jnp.zeros(())), y)[1]


def _q_learner(random: np.random.Generator, z: np.ndarray, n: int) -> tuple[Columns, Columns]:
    rate, sharpness, task = expit(z[:, 0]), np.exp(z[:, 1]), np.arange(len(z))
    values, (choice, reward) = np.full((len(z), 2), 0.5), np.zeros((2, len(z), n), int)
    for t in range(n):  # the better arm changes every 20 trials
        arm = choice[:, t] = 1 * (random.random(len(z)) < expit(sharpness * (values @ [-1, 1])))
        reward[:, t] = random.random(len(z)) < np.where(arm == t // 20 % 2, 0.8, 0.2)
        values[task, arm] += rate * (reward[:, t] - values[task, arm])
    return {"choice": choice, "reward": reward}, {"rate": rate, "inverse_temperature": sharpness}


def _of_choices(z: Array, phi: Array, choice: Array, reward: Array) -> Array:
    def step(values: Array, trial: tuple[Array, Array]) -> tuple[Array, Array]:
        moved = values + jax.nn.sigmoid(z[0]) * (np.arange(2) == trial[0]) * (trial[1] - values)
        return moved, jax.nn.log_softmax(jnp.exp(z[1]) * values)[trial[0]]

    return jax.lax.scan(step, jnp.full(2, 0.5), (choice, reward))[1]


def _item_response(random: np.random.Generator, z: np.ndarray, n: int) -> tuple[Columns, Columns]:
    item = random.permuted(np.tile(np.arange(n), (len(z), 1)), axis=1)
    logits = (1 + 0.5 * np.cos(item)) * (z - np.linspace(-1.5, 1.5, n)[item])
    return {"item": item, "correct": 1 * (random.random(item.shape) < expit(logits))}, {
        "ability": z[:, 0]
    }


def _of_answers(z: Array, phi: Array, item: Array, correct: Array) -> Array:
    return log_sigmoid((2 * correct - 1) * jnp.exp(phi[ITEMS + item]) * (z[0] - phi[item]))


def _overdispersed(random: np.random.Generator, z: np.ndarray, n: int) -> tuple[Columns, Columns]:
    effect, exposure = (
        random.normal(0, np.exp(z[:, 1:]), (len(z), n)),
        random.uniform(1, 3, (len(z), n)),
    )
    columns = {"exposure": exposure, "y": random.poisson(exposure * np.exp(z[:, :1] + effect))}
    return columns, {"log_rate": z[:, 0], "spread": np.exp(z[:, 1]), "effect": effect}


def _of_counts(z: Array, phi: Array, exposure: Array, y: Array) -> Array:
    """By the trapezoid rule."""
    grid = np.linspace(-5, 5, 81)
    terms = poisson.logpmf(y[:, None], exposure[:, None] * jnp.exp(z[0] + jnp.exp(z[1]) * grid))
    return logsumexp(terms + jax.nn.log_softmax(-(grid**2) / 2), axis=1)


def _customers(random: np.random.Generator, z: np.ndarray, n: int) -> tuple[Columns, Columns]:
    (buying, leaving), age = np.exp(z).T, random.uniform(6, 12, len(z))
    active = np.minimum(random.exponential(1 / leaving), age)
    purchases = random.poisson(buying * active)
    latest = (purchases > 0) * active * random.beta(np.maximum(purchases, 1), 1)
    columns = {"purchases": purchases, "latest": latest, "age": age}
    return {k: x[:, None] for k, x in columns.items()}, {"buying": buying, "leaving": leaving}


def _of_customer(z: Array, phi: Array, purchases: Array, latest: Array, age: Array) -> Array:
    both = jnp.exp(z).sum()
    left = jnp.exp(z[1]) / both * -jnp.expm1(-both * (age - latest))
    return purchases * z[0] - both * latest + jnp.log(jnp.exp(-both * (age - latest)) + left)


SIMULATIONS = {
    "mixture": Simulation(
        models.mixture, _mixture, _of_mixture, (0, 0, 1), (0.6, 1, 0.2), 1, state="high"
    ),
    "hidden Markov": Simulation(
        models.hidden_markov,
        _hidden_markov,
        _forward_algorithm,
        (1.8, 0, 1),
        (0.5, 1, 0.2),
        1,
        timed=True,
        state="state",
    ),
    "local level": Simulation(
        models.local_level,
        _local_level,
        _kalman_filter,
        (2, -0.7, -0.3),
        (2, 0.4, 0.3),
        timed=True,
        state="level",
    ),
    "Q-learner": Simulation(
        models.q_learner,
        _q_learner,
        _of_choices,
        (-0.5, 1.4),
        (0.7, 0.4),
        rows=64,
        given=48,
        timed=True,
    ),
    "item response": Simulation(
        models.item_response,
        _item_response,
        _of_answers,
        (0,),
        (1,),
        2 * ITEMS,
        200,
        ITEMS,
        8,
        standard=True,
    ),
    "Poisson with row effects": Simulation(
        overdispersed,
        _overdispersed,
        _of_counts,
        (1, -0.7),
        (0.6, 0.3),
        rows=16,
        given=10,
        state="effect",
    ),
    "Pareto/NBD": Simulation(
        pareto_nbd, _customers, _of_customer, (0, -2), (0.7, 0.7), 0, 300, 1, 0
    ),
}
