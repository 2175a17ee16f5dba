"""The reference: one hierarchical model of all tasks, refitted by NUTS when a task arrives."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC, NUTS, init_to_median
from scipy.special import logsumexp

import metabayes_jax as mb
from metabayes_jax.api.prior import learned_of
from metabayes_jax.model import series
from metabayes_jax.model.reading import attribute_design
from metabayes_jax.model.written import initial_params, written_gaussian


class Chain(NamedTuple):
    draws: dict[str, Any]
    compiling: float
    sampling: float

    def least_effective_size(self, *sites: str) -> float:
        return min(effective_sample_size(self.draws[site][None]).min() for site in sites)


def sample(model: Callable[[], None], n: int) -> Chain:
    """One chain of `n` draws after `n` of warm-up, in float64."""

    def run(key: Any) -> Any:
        kernel = NUTS(model, init_strategy=init_to_median, target_accept_prob=0.9)
        chain = MCMC(kernel, num_warmup=n, num_samples=n, progress_bar=False)
        chain.run(key)
        return chain.get_samples()

    with jax.enable_x64(True):
        started, key = time.perf_counter(), jax.random.key(0)
        compiled, middle = jax.jit(run).lower(key).compile(), time.perf_counter()
        draws = jax.device_get(compiled(key))
    return Chain(draws, middle - started, time.perf_counter() - middle)


def hierarchical(
    prior: mb.Prior, table: pd.DataFrame, scored: np.ndarray, n: int
) -> tuple[np.ndarray, Chain]:
    """The log predictive density of the `scored` rows, given all others.

    `prior` lends its model, and nothing that it learned. The unconstrained latents are
    multivariate normal over tasks. `table` is in order of task and time.
    """
    learned = learned_of(prior)
    program, (target,) = learned.program, learned.program.targets
    column = learned.schema.sources[target][0]
    with learned.computing():
        tasks = learned.tasks(table.assign(**{str(column): table[column].mask(scored)}))
        rows, phi = tasks.rectangular(), initial_params(program)
        mean, sd, _ = written_gaussian(program, phi, diagonal=True)
        design = attribute_design(learned.schema, tasks.attributes)
        # Later rows without a target do not touch the likelihood, and would slow it.
        fitted = tasks.first(table[column].count()).rectangular()

    def model() -> None:
        centre = numpyro.sample("centre", dist.Normal(mean, 2 * sd))
        spread = numpyro.sample("spread", dist.HalfNormal(sd))
        factor = spread[:, None] * numpyro.sample("correlation", dist.LKJCholesky(len(sd), 2.0))
        if design:
            shape = [design[0].shape[1], len(sd)]
            centre += design[0] @ numpyro.sample("effects", dist.Normal(0.0, sd).expand(shape))
        raw = numpyro.sample("raw", dist.Normal().expand([len(tasks), len(sd)]))
        z = numpyro.deterministic("z", centre + raw @ factor.T)
        shared: Any = numpyro.sample("phi", dist.Normal(phi, 2.5)) if len(phi) else phi
        each = jax.vmap(lambda z, rows: program.log_likelihood(program.values(z, shared), rows))
        numpyro.factor("rows", each(z, jax.tree.map(jnp.asarray, fitted)).sum())

    def densities(z: Any, rows: Any, y: Any, phi: Any) -> Any:
        values = program.values(z, phi)
        if program.series and program.series.conditional:
            return series.conditional(program, values, rows, target).log_prob(y)
        return program.distributions(values, rows.columns)[target].log_prob(y)

    chain, real = sample(model, n), np.arange(rows.real.shape[1]) < tasks.sizes[:, None]
    y = np.zeros(real.shape)
    y[real] = table[column].fillna(0)
    with learned.computing():
        rows, y = jax.device_put((rows, y))
        by_draw = jax.lax.map(
            lambda draw: jax.vmap(partial(densities, phi=draw[1]))(draw[0], rows, y),
            (chain.draws["z"], chain.draws.get("phi", np.zeros((n, 0)))),
        )
    return (logsumexp(np.asarray(by_draw), axis=0) - np.log(n))[real][scored], chain
