"""A Gaussian process in time, as one multivariate normal over the rows. Fit it with `time=`."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array


def gaussian_process(time: Array, y: Array | None = None) -> None:
    mean = numpyro.sample("mean", dist.Normal(0.0, 5.0))
    amplitude = numpyro.sample("amplitude", dist.LogNormal(0.0, 1.0))
    length = numpyro.sample("length", dist.LogNormal(0.0, 1.0))
    noise = numpyro.sample("noise", dist.LogNormal(-1.0, 1.0))
    kernel = amplitude**2 * jnp.exp(-(((time[:, None] - time) / length) ** 2) / 2)
    covariance = kernel + noise**2 * jnp.eye(len(time))
    numpyro.sample("y", dist.MultivariateNormal(jnp.full(len(time), mean), covariance), obs=y)
