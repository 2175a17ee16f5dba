"""A two-parameter logistic model of a test. A task is one person, and `item` counts from 0."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array

ITEMS = 12


def item_response(item: Array, correct: Array | None = None) -> None:
    difficulty = numpyro.param("difficulty", jnp.zeros(ITEMS))
    slope = numpyro.param("slope", jnp.ones(ITEMS), constraint=dist.constraints.positive)
    ability = numpyro.sample("ability", dist.Normal(0.0, 1.0))
    logits = slope[item] * (ability - difficulty[item])
    numpyro.sample("correct", dist.Bernoulli(logits=logits), obs=correct)
