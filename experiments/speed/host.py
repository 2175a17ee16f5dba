"""The share of a large fit that is spent outside compiled code, which no accelerator shortens."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import jax

import metabayes_jax as mb
from metabayes_jax.runtime.compilation import Jitted, is_traced

from . import curves, mixed
from .harness import Contender, Trial, Workload


def _share_outside(fit: Callable[[], object]) -> float:
    call, inside = Jitted.__call__, list[float]()

    def timed(function: Jitted, *arguments: Any) -> Any:
        if is_traced():
            return call(function, *arguments)
        started = time.perf_counter()
        result = jax.block_until_ready(call(function, *arguments))
        inside.append(time.perf_counter() - started)
        return result

    with mock.patch.object(Jitted, "__call__", timed):
        started = time.perf_counter()
        fit()
    return 1 - sum(inside) / (time.perf_counter() - started)


def _trial(name: str, tasks: int, folder: Path) -> Trial:
    fit = partial(mb.fit, task="g", progress=False)
    if name == "Curves":
        fit = partial(fit, mb.Curves("y"), curves.simulate(tasks, seed=0), time="t")
    elif name == "Grid":
        model = mb.Regression("y", ["x1"], noise="shared")
        fit = partial(fit, model, mixed.simulate(tasks, 2), method=mb.Grid())
    else:
        fit = partial(fit, mb.Regression("y", ["x1", "x2"]), mixed.simulate(tasks, 3))
    return Trial(partial(_share_outside, fit))


def workloads(shrink: int) -> list[Workload]:
    sizes = {"Conjugate": 100_000, "Grid": 5000, "Curves": 2000}
    sizes = {name: max(tasks // shrink, 50) for name, tasks in sizes.items()}
    contenders = [
        Contender(f"{name}, {tasks:,} tasks", partial(_trial, name, tasks), checked=False)
        for name, tasks in sizes.items()
    ]
    title = "A large fit. The answer is the share of it outside compiled code"
    return [Workload("host", title, contenders, one_core=True)]
