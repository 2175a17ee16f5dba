"""The CPU time and memory of `Curves`, each in a process that has compiled nothing."""

import multiprocessing
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np
import pandas as pd

import metabayes_jax as mb

from ..resources import peak_megabytes, seconds
from .data import Table, split_tasks
from .ours import fit_curves


def in_a_new_process(work: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
        return worker.submit(work, *arguments).result()


def arena_fit(table: Table) -> dict[str, float]:
    train, _ = split_tasks(table.load(), table, 0)
    return _twice(lambda: fit_curves(table, train))


def long_task(rows: int) -> dict[str, float]:
    """Fit one random walk with a season and noise, adapt to it, and predict all its rows."""
    random, t = np.random.default_rng(0), np.arange(rows)
    y = np.sin(2 * np.pi * t / 24) + 0.1 * random.normal(size=rows).cumsum()
    frame = pd.DataFrame({"task": 0, "t": t, "y": random.normal(y, 0.3)})
    model = mb.Curves("y", season=24)
    return _twice(lambda: mb.fit(model, frame, time="t").adapt(frame).predict(frame))


def _twice(work: Callable[[], Any]) -> dict[str, float]:
    """Only the first call compiles."""
    _ = mb.fit  # which imports JAX
    with warnings.catch_warnings(action="ignore", category=mb.MetaBayesWarning):
        found = {f"{name} call, CPU s": seconds(work) for name in ("first", "second")}
    return found | {"peak MB": peak_megabytes()}
