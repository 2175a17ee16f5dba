"""A hidden Markov model of two states. Fit it with `time=`, and a row for each step."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro.contrib.control_flow import scan


def hidden_markov(y: Array) -> None:
    stay = numpyro.sample("stay", dist.Beta(8.0, 2.0))
    low = numpyro.sample("low", dist.Normal(0.0, 2.0))
    gap = numpyro.sample("gap", dist.LogNormal(1.0, 0.5))
    noise = numpyro.param("noise", 1.0, constraint=dist.constraints.positive)
    transitions = jnp.array([[stay, 1 - stay], [1 - stay, stay]])

    def step(chances: Array, y: Array) -> tuple[Array, None]:
        state = numpyro.sample("state", dist.Categorical(chances), infer={"enumerate": "parallel"})
        numpyro.sample("y", dist.Normal(low + gap * state, noise), obs=y)
        return transitions[state], None

    scan(step, jnp.full(2, 0.5), y)
