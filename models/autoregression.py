"""A stationary AR(1), written with lagged targets. Fit it with `time=`, and a row for each step."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array


def autoregression(y: Array) -> None:
    mean = numpyro.sample("mean", dist.Normal(0.0, 5.0))
    persistence = numpyro.sample("persistence", dist.Uniform(-1.0, 1.0))
    noise = numpyro.sample("noise", dist.LogNormal(0.0, 1.0))
    previous = jnp.pad(y - mean, (1, 0))[:-1]
    sd = jnp.full(len(y), noise).at[0].divide(jnp.sqrt(1 - persistence**2))
    numpyro.sample("y", dist.Normal(mean + persistence * previous, sd), obs=y)
