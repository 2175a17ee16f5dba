"""A Q-learner on a bandit of two arms. Fit it with `time=`, and a row for each trial."""

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array


def q_learner(reward: Array, choice: Array) -> None:
    rate = numpyro.sample("rate", dist.Beta(2.0, 2.0))
    inverse_temperature = numpyro.sample("inverse_temperature", dist.LogNormal(1.0, 1.0))

    def step(values: Array, trial: tuple[Array, Array]) -> tuple[Array, Array]:
        arm, reward = trial
        return values.at[arm].add(rate * (reward - values[arm])), values[1] - values[0]

    advantage = jax.lax.scan(step, jnp.full(2, 0.5), (choice, reward))[1]
    numpyro.sample("choice", dist.Bernoulli(logits=inverse_temperature * advantage), obs=choice)
