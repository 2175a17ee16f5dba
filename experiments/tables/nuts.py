"""The reference: the whole hierarchical model under NUTS, with the library's hyperpriors.

It shares the hyperprior's definition with the library, and none of its inference.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from jax import Array
from jax.scipy.special import logsumexp
from numpyro.infer import MCMC, NUTS, init_to_value

import metabayes_jax as mb
from metabayes_jax.api.prior import learned_of
from metabayes_jax.fitting.mixed.hyperprior import Parameterisation, Scaling
from metabayes_jax.fitting.training import Training
from metabayes_jax.methods.gaussian.learning.linear import least_squares
from metabayes_jax.model.structure import linear_structure

from ..resources import seconds

# The latents are the intercept, the slope and the log of the noise.
_FORM = Parameterisation(size=3, components=1, calibrate=True)


class Data(NamedTuple):
    """Standardised rows, padded so that one compilation serves many splits."""

    owner: Any
    x: Any
    y: Any
    real: Any


def hierarchical(scaling: Scaling, data: Data, tasks: int) -> None:
    flat = dist.ImproperUniform(dist.constraints.real, (), (_FORM.length,))
    theta = numpyro.sample("theta", flat)
    numpyro.factor("hyperprior", _FORM.log_hyperprior(scaling, theta))
    (_, (mean,), (root,)), _ = _FORM.gaussians(scaling, theta)
    standard = numpyro.sample("standard", dist.Normal().expand([tasks, 3]).to_event(2))
    terms = _log_likelihood((mean + standard @ root.T)[data.owner], data.x, data.y)
    numpyro.factor("rows", jnp.where(data.real, terms, 0.0).sum())


def _log_likelihood(z: Array, x: Array, y: Array) -> Array:
    return jax.scipy.stats.norm.logpdf(y, z[..., 0] + z[..., 1] * x, jnp.exp(z[..., 2]))


@partial(jax.jit, static_argnums=(2, 3))
def _sample(scaling: Scaling, data: Data, tasks: int, draws: int) -> tuple[Array, Array]:
    start = init_to_value(
        values={"theta": jnp.zeros(_FORM.length), "standard": jnp.zeros((tasks, 3))}
    )
    kernel = NUTS(hierarchical, target_accept_prob=0.9, init_strategy=start)
    chain = MCMC(kernel, num_warmup=draws // 2, num_samples=draws, progress_bar=False)
    chain.run(jax.random.key(0), scaling, data, tasks)
    return chain.get_samples()["theta"], chain.get_extra_fields()["diverging"].mean()


@jax.jit
def _new_task(
    scaling: Scaling, thetas: Array, key: Array, x: Array, y: Array, given: Array
) -> Array:
    """Each row's log-density, by weighting a million draws of the task against its given rows."""
    (_, means, roots), _ = jax.vmap(partial(_FORM.gaussians, scaling))(thetas)

    def block(key: Array) -> tuple[Array, Array]:
        standard = jax.random.normal(key, (len(thetas), 50, 3))
        terms = _log_likelihood((standard @ roots[:, 0].mT + means).reshape(-1, 1, 3), x, y)
        log_weights = jnp.where(given, terms, 0.0).sum(axis=1, keepdims=True)
        return logsumexp(log_weights + terms, axis=0), logsumexp(log_weights)

    joint, evidence = jax.lax.map(block, jax.random.split(key, 20))
    return logsumexp(joint, axis=0) - logsumexp(evidence)


def compare(
    prior: mb.Prior, train: pd.DataFrame, support: Any, query: Any, draws: int
) -> dict[str, float]:
    """Both log-losses on the query rows, and the CPU seconds each takes for one new task."""
    learned, task = learned_of(prior), prior.task
    ids = query[task].unique()
    with learned.computing():
        tasks = learned.tasks(train)
        training = Training(tasks, None, np.zeros(0), None)
        scaling = least_squares(learned.program, linear_structure(learned.program), training)[1]  # type: ignore[arg-type]
        thetas, divergent = _sample(scaling, *_padded(tasks), draws)
        log_probs = []
        for i, name in enumerate(ids):
            given, asked = support[support[task] == name], query[query[task] == name]
            data, _ = _padded(learned.tasks(pd.concat([given, asked])), 16)
            found = _new_task(
                scaling,
                thetas,
                jax.random.key(i),
                data.x,
                data.y,
                np.arange(len(data.x)) < len(given),
            )
            log_probs.append(found[len(given) : len(given) + len(asked)])
        joined = _padded(learned.tasks(pd.concat([train, given])))
        if joined[0].x.shape != _padded(tasks)[0].x.shape or joined[1] != _padded(tasks)[1]:
            jax.block_until_ready(_sample(scaling, *joined, draws))
        refit = _seconds(lambda: jax.block_until_ready(_sample(scaling, *joined, draws)), 1)
    prior.adapt(given).predict(asked)
    return {
        "MetaBayes": -prior.adapt(support).predict(query, level=None)["log_prob"].mean(),
        "NUTS": np.log(learned.schema.units.scale) - np.concatenate(log_probs).mean(),
        "divergent": float(divergent),
        "refit seconds": refit,
        "adapt seconds": _seconds(lambda: prior.adapt(given), 20),
        "adapt and predict seconds": _seconds(lambda: prior.adapt(given).predict(asked), 20),
    }


def _padded(tasks: Any, step: int = 128) -> tuple[Data, int]:
    columns, n = tasks.rows.columns, tasks.sizes.sum()
    arrays = (tasks.owner, columns["features"][:, 0], columns["y"], np.ones(n, bool))
    return Data(*(np.pad(array, (0, -n % step)) for array in arrays)), -(-len(tasks) // 8) * 8


def _seconds(work: Any, repeats: int) -> float:
    return sum(seconds(work) for _ in range(repeats)) / repeats
