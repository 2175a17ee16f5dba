"""The eight schools of Rubin (1981), with a model for one school."""

from typing import Any

import numpyro
import numpyro.distributions as dist
import pandas as pd

SCHOOLS = pd.DataFrame(
    {
        "school": [*"ABCDEFGH"],
        "y": [28.0, 8.0, -3.0, 7.0, -1.0, 1.0, 18.0, 12.0],
        "se": [15.0, 10.0, 16.0, 11.0, 9.0, 11.0, 10.0, 18.0],
    }
)


def eight_schools(se: Any, y: Any = None) -> None:
    mu = numpyro.sample("mu", dist.Normal(0.0, 5.0))
    tau = numpyro.sample("tau", dist.HalfCauchy(5.0))
    numpyro.sample("y", dist.Normal(numpyro.sample("theta", dist.Normal(mu, tau)), se), obs=y)
