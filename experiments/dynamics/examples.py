"""Nine kinds of model from the examples of NumPyro, each written afresh for one task."""

import time
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from jax.experimental.ode import odeint
from numpyro.contrib.control_flow import scan
from numpyro.infer import Predictive

import metabayes_jax as mb

_TASKS, _ROWS = 24, 16


def beta_binomial(trials: Any, y: Any = None) -> None:
    mean = numpyro.sample("mean", dist.Beta(2.0, 2.0))
    weight = numpyro.sample("weight", dist.Pareto(5.0, 2.0))
    rate = numpyro.sample("rate", dist.Beta(mean * weight, (1 - mean) * weight))
    numpyro.sample("y", dist.Binomial(trials, rate), obs=y)


def correlated_slopes(x: Any, trials: Any, y: Any = None) -> None:
    mean = numpyro.sample("mean", dist.Normal(jnp.zeros(2), 1.0))
    sd = numpyro.sample("sd", dist.HalfNormal(jnp.ones(2)))
    root = sd[:, None] * numpyro.sample("root", dist.LKJCholesky(2, 2.0))
    b = numpyro.sample("b", dist.MultivariateNormal(mean, scale_tril=root))
    numpyro.sample("y", dist.Binomial(trials, logits=b[0] + b[1] * x[:, 0]), obs=y)


def horseshoe(x: Any, y: Any = None) -> None:
    overall = numpyro.sample("overall", dist.HalfCauchy(0.5))
    local = numpyro.sample("local", dist.HalfCauchy(jnp.ones(x.shape[1])))
    b = numpyro.sample("b", dist.Normal(0.0, overall * local))
    numpyro.sample("y", dist.Normal(x @ b, numpyro.sample("noise", dist.Gamma(4.0, 4.0))), obs=y)


def predator_prey(t: Any, y: Any = None) -> None:
    def change(u: Any, _: Any, rates: Any) -> Any:
        return u * jnp.array([rates[0] - 0.05 * u[1], 0.05 * u[0] - rates[1]])

    start = numpyro.sample("start", dist.LogNormal(jnp.log(10.0), 0.3).expand([2]))
    rates = numpyro.sample("rates", dist.LogNormal(-0.7, 0.2).expand([2]))
    sizes = odeint(change, start, t, rates, rtol=1e-5, atol=1e-5, mxstep=200)
    noise = numpyro.sample("noise", dist.LogNormal(-2.0, 0.3))
    numpyro.sample("y", dist.LogNormal(jnp.log(sizes), noise), obs=y)


def exponential_smoothing(t: Any, y: Any = None) -> None:
    gain = numpyro.sample("gain", dist.Beta(2.0, 2.0))
    noise = numpyro.sample("noise", dist.HalfNormal(1.0))

    def step(level: Any, y: Any) -> Any:
        return level + gain * (numpyro.sample("y", dist.Normal(level, noise), obs=y) - level), None

    scan(step, numpyro.sample("start", dist.Normal(0.0, 3.0)), y, length=len(t))


def second_order_autoregression(t: Any, y: Any = None) -> None:
    a = numpyro.sample("a", dist.Normal(jnp.zeros(2), 0.3))
    noise, y = numpyro.sample("noise", dist.HalfNormal(1.0)), jnp.sin(t) if y is None else y
    numpyro.sample("y", dist.Normal(a[0] * y[1:-1] + a[1] * y[:-2], noise), obs=y[2:])


def gaussian_process(t: Any, y: Any = None) -> None:
    variance, length, noise = numpyro.sample("scales", dist.LogNormal(jnp.array([0, 0.5, -2]), 0.5))
    kernel = variance * jnp.exp(-0.5 * ((t[:, None] - t) / length) ** 2)
    numpyro.sample("y", dist.MultivariateNormal(0 * t, kernel + noise * jnp.eye(len(t))), obs=y)


def ordinal(x: Any, y: Any = None) -> None:
    ordered = dist.TransformedDistribution(
        dist.Normal(jnp.array([-1.0, 0.0, 0.0]), 0.5), dist.transforms.OrderedTransform()
    )
    cuts, slope = numpyro.sample("cuts", ordered), numpyro.sample("slope", dist.Normal(1.0, 1.0))
    numpyro.sample("y", dist.OrderedLogistic(slope * x[:, 0], cuts), obs=y)


def zero_inflated(x: Any, y: Any = None) -> None:
    gate, b = (
        numpyro.sample("gate", dist.Beta(2.0, 5.0)),
        numpyro.sample("b", dist.Normal(jnp.ones(2), 0.4)),
    )
    numpyro.sample("y", dist.ZeroInflatedPoisson(gate, jnp.exp(b[0] + b[1] * x[:, 0] / 2)), obs=y)


# Each with the sites that all tasks share.
EXAMPLES: dict[Any, list[str]] = {
    beta_binomial: ["mean", "weight"],
    correlated_slopes: ["mean", "sd", "root"],
    **{model: [] for model in (horseshoe, predator_prey, exponential_smoothing)},
    **{model: [] for model in (second_order_autoregression, gaussian_process)},
    **{model: [] for model in (ordinal, zero_inflated)},
}


def attempt(model: Any) -> dict[str, Any]:
    """Fit tasks simulated from the written prior; forecast the second half of new ones."""
    training, new, started = _simulated(model, 0), _simulated(model, 1), time.perf_counter()
    given, later = (
        mb.Tasks.from_arrays(**{name: column[:, half] for name, column in new.items()})
        for half in np.split(np.arange(_ROWS), 2)
    )
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            prior = mb.fit(
                model, mb.Tasks.from_arrays(**training), time="t", shared=EXAMPLES[model]
            )
        except mb.ModelError as error:
            return {"result": str(error)}
        found, y = prior.adapt(given).predict(later), later.columns["y"]
    assert caught is not None
    record = {
        "result": prior.info["method"],
        "warnings": len(caught),
        "log_prob": found["log_prob"].mean(),
    }
    if len((low := found.filter(like="lower")).columns):
        y = y.reshape(low.shape)
        record["cover"] = np.mean(
            (low.to_numpy() <= y) & (y <= found.filter(like="upper").to_numpy())
        )
    return record | {"seconds": time.perf_counter() - started}


def _simulated(model: Any, seed: int) -> dict[str, np.ndarray]:
    columns = {
        "t": np.tile(np.arange(_ROWS) / 2, (_TASKS, 1)),
        "x": np.random.default_rng(seed).normal(size=(_TASKS, _ROWS, 3)),
        "trials": np.full((_TASKS, _ROWS), 5),
    }
    taken = {name: columns[name] for name in model.__code__.co_varnames if name in columns}
    shared = Predictive(model, num_samples=1)(
        jax.random.key(9), **{k: v[0] for k, v in taken.items()}
    )
    fixed = numpyro.handlers.substitute(model, {name: shared[name][0] for name in EXAMPLES[model]})

    def one(key: Any, task: Any) -> Any:
        return Predictive(fixed, num_samples=1)(key, **task)["y"][0]

    y = np.asarray(jax.vmap(one)(jax.random.split(jax.random.key(seed), _TASKS), taken))
    return columns | {"y": np.pad(y, [(0, 0), (_ROWS - y.shape[1], 0)] + [(0, 0)] * (y.ndim - 2))}


def attempts() -> pd.DataFrame:
    return pd.DataFrame({model.__name__: attempt(model) for model in EXAMPLES}).T
