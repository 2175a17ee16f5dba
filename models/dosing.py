"""A drug given in repeated injections, as an ODE with doses. Fit it with `time=`."""

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array
from jax.experimental.ode import odeint
from numpyro.distributions import constraints


def repeated_doses(time: Array, dose: Array, concentration: Array | None = None) -> None:
    """Time is in hours. A row has a dose, a concentration or both; no dose is a dose of 0."""
    clearance = numpyro.sample("clearance", dist.LogNormal(-4.0, 1.5))
    volume = numpyro.sample("volume", dist.LogNormal(0.0, 1.5))
    noise = numpyro.param("noise", 2.0, constraint=constraints.positive)

    def advance(amount: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        hours, dose = row

        # Time is rescaled to run from 0 to 1, since odeint cannot take an interval of no length.
        def change(amount: Array, _: Array) -> Array:
            return -hours * clearance * amount / volume

        amount = odeint(change, amount, jnp.array([0.0, 1.0]), rtol=1e-5, atol=1e-5, mxstep=200)[1]
        return amount + dose, amount

    _, amounts = jax.lax.scan(advance, jnp.zeros(()), (jnp.diff(time, prepend=time[0]), dose))
    level = numpyro.deterministic("level", amounts / volume)
    numpyro.deterministic("half_life", jnp.log(2.0) * volume / clearance)
    numpyro.sample("concentration", dist.Normal(level, noise), obs=concentration)
