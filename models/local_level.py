"""A random walk that is seen with noise. Fit it with `time=`, and a row for each step."""

import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro.contrib.control_flow import scan


def local_level(y: Array) -> None:
    start = numpyro.sample("start", dist.Normal(0.0, 5.0))
    drift = numpyro.sample("drift", dist.LogNormal(-1.0, 1.0))
    noise = numpyro.sample("noise", dist.LogNormal(0.0, 1.0))

    def step(before: Array, y: Array) -> tuple[Array, None]:
        level = numpyro.sample("level", dist.Normal(before, drift))
        numpyro.sample("y", dist.Normal(level, noise), obs=y)
        return level, None

    scan(step, start, y)
