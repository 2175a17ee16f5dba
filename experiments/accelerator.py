"""Check each method on JAX's default device against the CPU's answer, and time the largest work."""

import multiprocessing
import os
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd

import metabayes_jax as mb

from . import common
from .resources import seconds, turn_off_disk_cache
from .speed import answers, binary, curves, grids, maml, mixed
from .speed.harness import Contender

_SECONDS = 480.0  # after which nothing more is started
_TASKS, _ROWS, _GIVEN, _STEPS = 32, 12, 4, 50
# In nats a row. Devices add terms in other orders, and an optimiser magnifies the rounding.
_TOLERANCE = 0.02
_TIMED = {
    "mixed-3": "metabayes, default",
    "logistic": "metabayes, default",
    "curves": "metabayes",
    "table": "metabayes",
    "intervals": "negative_binomial",
    "maml": "metabayes, published rates",
}


class Case(NamedTuple):
    model: Any
    rows: Callable[[int], pd.DataFrame]  # from a seed
    method: mb.Method
    time: str | None = None


def _classifier(x: jax.Array, y: jax.Array | None = None) -> None:
    features = numpyro.deterministic("features", x[:, None] * numpyro.param("gain", np.ones(2)))
    centres = numpyro.sample("centres", dist.Normal(0.0, 1.0).expand([2, 2]))
    logits = features @ centres.T - (centres**2).sum(axis=1) / 2
    numpyro.sample("y", dist.Categorical(logits=logits), obs=y)


def _classes(seed: int) -> pd.DataFrame:
    rows = answers.simulate("normal", _TASKS, _ROWS, seed)
    return rows.assign(y=rows.index % 2, x=rows["x"] + rows.index % 2)


def cases() -> dict[str, Case]:
    line, lines = mb.Regression("y", ["x"]), partial(answers.simulate, "normal", _TASKS, _ROWS)
    counts = partial(answers.simulate, "poisson", _TASKS, _ROWS)
    poisson, shared = (
        mb.Regression("y", ["x"], family="poisson"),
        mb.Regression("y", ["x"], noise="shared"),
    )
    found = [
        Case(line, lines, mb.Conjugate()),
        Case(poisson, counts, mb.Laplace()),
        Case(poisson, counts, mb.Variational()),
        Case(shared, lines, mb.Grid()),
        Case(mb.Curves("y"), partial(curves.simulate, _TASKS), mb.GaussianProcess(), "t"),
        Case(_classifier, _classes, mb.Prototypes(steps=_STEPS, shots=2, queries=4)),
        *(Case(shared, lines, kind(steps=_STEPS)) for kind in mb.baselines.METHODS),
    ]
    return {type(case.method).__name__: case for case in found}


def log_densities(name: str) -> np.ndarray:
    """Of new tasks' later rows, after a fit and their first rows."""
    model, rows, method, time_column = cases()[name]
    new = rows(1)
    given = new.groupby("g").cumcount() < _GIVEN
    with warnings.catch_warnings(action="ignore", category=mb.MetaBayesWarning):
        prior = mb.fit(model, rows(0), task="g", time=time_column, method=method, progress=False)
        return prior.adapt(new[given]).predict(new[~given])["log_prob"].to_numpy()


def _use_the_cpu() -> None:
    jax.config.update("jax_platforms", "cpu")


def checks(names: Sequence[str], deadline: float) -> pd.DataFrame:
    """Another process finds the CPU's answers meanwhile. An error counts as a failure."""
    found = pd.DataFrame({"gap, nats a row": np.nan, "seconds": np.nan, "check": "not run"}, names)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _use_the_cpu) as cpu:
        expected = {name: cpu.submit(log_densities, name) for name in names}
        for name in names:
            if (started := time.monotonic()) > deadline:
                break
            try:
                own, taken = log_densities(name), time.monotonic() - started
                gap = np.abs(own - expected[name].result()).mean()
            except Exception as error:
                found.loc[name, "check"] = f"FAILED: {error!r}"
                continue
            found.loc[name] = [gap, taken, "passed" if gap < _TOLERANCE else "FAILED"]
        cpu.shutdown(cancel_futures=True)
    return found


def largest() -> dict[str, Contender]:
    """Our contender in each of the `_TIMED` workloads, by its title."""
    groups = mixed, binary, curves, grids, answers, maml
    workloads = {each.name: each for group in groups for each in group.workloads(1)}
    return {
        f"{workloads[name].title} ({ours})": {c.name: c for c in workloads[name].contenders}[ours]
        for name, ours in _TIMED.items()
    }


def timings(contenders: dict[str, Contender], deadline: float) -> pd.DataFrame:
    calls = ["first call, s", "second call, s"]
    found = pd.DataFrame(dict.fromkeys(calls, np.nan) | {"error": ""}, [*contenders])
    for title, contender in contenders.items():
        if time.monotonic() > deadline:
            break
        try:
            with tempfile.TemporaryDirectory() as folder:
                run = contender.prepare(Path(folder)).run
                found.loc[title, calls] = [seconds(run, time.perf_counter) for _ in calls]
        except Exception as error:
            found.loc[title, "error"] = repr(error)
    return found


def main(argv: Sequence[str] | None = None) -> pd.DataFrame:
    given = common.parser("accelerator", __doc__).parse_args(argv)
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    deadline, (device, *_) = time.monotonic() + _SECONDS, jax.devices()
    print(f"{jax.device_count()} x {device.device_kind}, JAX {jax.__version__}")
    if device.platform == "cpu":
        print("JAX finds no accelerator, so the CPU is checked against itself.")
    table = checks([*cases()][: 1 if given.quick else None], deadline)
    common.publish(table, f"{device.device_kind} against the CPU", given.out / "checks.csv", 4)
    if not given.quick:
        taken = timings(largest(), deadline)
        common.publish(taken, "The largest workloads", given.out / "seconds.csv", 2)
        if taken["error"].any():
            sys.exit("A workload failed.")
    return table


if __name__ == "__main__":
    turn_off_disk_cache()
    sys.exit(0 if (main()["check"] == "passed").all() else "Not every method passed.")
