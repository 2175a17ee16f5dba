"""Models with latents in each row, choices or a factor: against hierarchical NUTS and the truth."""

import statistics
import time
import timeit
from collections.abc import Mapping
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from numpyro.infer import MCMC, NUTS
from scipy.special import logsumexp

import metabayes_jax as mb

from .simulations import SIMULATIONS, Columns, Simulation

_CHECKED = 200  # further tasks, on which the coverage of intervals is measured


def simulated(case: Simulation, tasks: int, rows: int, seed: int) -> tuple[Columns, Columns]:
    random = np.random.default_rng(seed)
    return case.simulate(random, random.normal(case.mean, case.sd, (tasks, len(case.mean))), rows)


def as_frame(columns: Mapping[str, np.ndarray]) -> pd.DataFrame:
    task, t = np.indices(next(iter(columns.values())).shape).reshape(2, -1)
    return pd.DataFrame({"task": task, "t": t} | {k: x.ravel() for k, x in columns.items()})


def against_nuts(case: Simulation, draws: int) -> dict[str, float]:
    """The log-loss is that of a new task's later rows together, given its first."""
    training, new = (simulated(case, case.tasks, case.rows, seed)[0] for seed in (0, 1))
    started, rows = time.perf_counter(), as_frame(new)
    prior = mb.fit(case.model, as_frame(training), time="t" if case.timed else None, progress=False)
    record = {"fit": time.perf_counter() - started}
    if case.given:
        posterior, later = prior.adapt(rows[rows["t"] < case.given]), rows[rows["t"] >= case.given]
        ours = posterior.predict(later, level=None, sequential=True)["log_prob"].mean()
    else:
        ours = prior.log_evidence(rows).mean()
    theirs = _by_nuts(case, training, new, draws)
    return {"log-loss": -ours, "NUTS's": -theirs, **coverage(case, prior), **record}


def coverage(case: Simulation, prior: mb.Prior) -> dict[str, float]:
    """Of 90% intervals."""
    columns, truth = simulated(case, _CHECKED, case.rows, 2)
    posterior = prior.adapt(rows := as_frame(columns))
    summary = posterior.summary().query("site in @truth")
    true = [truth[site][task] for task, site in zip(summary["task"], summary["site"])]
    found = {"latents": ((summary["lower"] <= true) & (true <= summary["upper"])).mean()}
    if case.state:
        found["states"] = covered(
            posterior.predict(rows, target=case.state), truth[case.state].ravel()
        )
    return found


def covered(predicted: pd.DataFrame, true: np.ndarray) -> float:
    """By 90% intervals. Classes get the randomised set of the likeliest, whose chance is 90%."""
    if "p_0" not in predicted:
        low, high = (predicted.filter(like=k).to_numpy().ravel() for k in ("lower", "upper"))
        return np.mean((low <= true.ravel()) & (true.ravel() <= high))
    chances = predicted.filter(regex=r"^p_\d").to_numpy()
    own = np.take_along_axis(chances, true.reshape(-1, 1), axis=1)
    likelier, tied = ((chances * x).sum(axis=1) for x in (chances > own, chances == own))
    return np.mean(((0.9 - likelier) / tied.clip(1e-9)).clip(0, 1))


def _by_nuts(case: Simulation, training: Columns, new: Columns, draws: int) -> float:
    """The tasks' latents are multivariate normal, with weak priors on the hyperparameters."""
    columns, size = {k: np.vstack([training[k], new[k]]) for k in new}, len(case.mean)
    is_later = (np.arange(2 * case.tasks) >= case.tasks)[:, None] & (
        np.arange(case.rows) >= case.given
    )

    def hierarchical() -> None:
        z = numpyro.sample("standard", dist.Normal().expand([2 * case.tasks, size]))
        if not case.standard:
            root = numpyro.sample("root", dist.LKJCholesky(size, 2.0))
            sd = numpyro.sample("sd", dist.HalfNormal(2.0).expand([size]))
            z = numpyro.sample("mean", dist.Normal(0.0, 2.5).expand([size])) + z @ root.T * sd
        phi = numpyro.sample("phi", dist.Normal().expand([case.params])) if case.params else None
        terms = jax.vmap(lambda z, task: case.log_likelihood(z, phi, **task))(z, columns)
        numpyro.factor("seen", jnp.where(is_later, 0.0, terms).sum())
        numpyro.deterministic("later", jnp.where(is_later, terms, 0.0).sum(axis=1))

    with jax.enable_x64(True):
        kernel = NUTS(hierarchical, init_strategy=numpyro.infer.init_to_median)
        chain = MCMC(kernel, num_warmup=draws // 2, num_samples=draws, progress_bar=False)
        chain.run(jax.random.key(0))
        later = np.asarray(chain.get_samples()["later"])
    return (logsumexp(later, axis=0) - np.log(draws)).sum() / is_later.sum()


def long_series() -> dict[str, float]:
    """Seconds to adapt the hidden Markov model to one task, once that is compiled."""
    case = SIMULATIONS["hidden Markov"]
    prior = mb.fit(case.model, as_frame(simulated(case, case.tasks, case.rows, 0)[0]), time="t")

    def seconds(n: int) -> float:
        adapt = partial(prior.adapt, as_frame(simulated(case, 1, n, 1)[0]))
        return statistics.median(timeit.repeat(adapt, number=1, repeat=6)[1:])

    return {f"{n:,} rows": seconds(n) for n in (1000, 10_000)}
