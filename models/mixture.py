"""A mixture of two normals, such as fast guesses among considered responses."""

import numpyro
import numpyro.distributions as dist
from jax import Array


def mixture(y: Array) -> None:
    share = numpyro.sample("share", dist.Beta(2.0, 2.0))
    low = numpyro.sample("low", dist.Normal(0.0, 2.0))
    gap = numpyro.sample("gap", dist.LogNormal(1.0, 0.5))  # positive, which names the components
    noise = numpyro.param("noise", 1.0, constraint=dist.constraints.positive)
    with numpyro.plate("rows", len(y)):
        high = numpyro.sample("high", dist.Bernoulli(share), infer={"enumerate": "parallel"})
        numpyro.sample("y", dist.Normal(low + gap * high, noise), obs=y)
