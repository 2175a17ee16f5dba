"""Timing contenders in turn, each in a process of its own so that its memory is its own."""

import importlib.util
import multiprocessing
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Collection
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import pandas as pd

from ..resources import peak_megabytes


class Timed(NamedTuple):
    result: Any
    wall: float
    cpu: float


class Trial(NamedTuple):
    """`run` is timed, unless it returns its own `Timed`. `answer` then scores what it gave."""

    run: Callable[[], Any]
    answer: Callable[[Any], float] = float


@dataclass(frozen=True)
class Contender:
    """One way to do a workload.

    Attributes:
        prepare: Imports what it needs and makes its data, given a scratch folder.
        needs: A Python module, or `R:package`, without which it is not run.
        once: Too slow to repeat.
        share: The part of the workload that one run does. Its times are scaled up to the whole.
        checked: Whether it must reach the answer of the workload's first contender.
        package: A folder with another version of the library, for it to import instead.
    """

    name: str
    prepare: Callable[[Path], Trial]
    needs: str | None = None
    once: bool = False
    share: float = 1.0
    checked: bool = True
    package: str | None = None

    @property
    def peer(self) -> str | None:
        return self.needs and self.needs.removeprefix("R:")


@dataclass(frozen=True)
class Workload:
    """Contenders, ours first, whose answers must lie from `below` under ours to `above` over.

    If an answer is `expected`, it takes the place of ours. `twins_once` is `Contender.once` for
    the twins under another version, which it has only if `has_twins`.
    """

    name: str
    title: str
    contenders: list[Contender]
    above: float = 0.01
    below: float = 0.01
    one_core: bool = False
    expected: float | None = None
    twins_once: bool = False
    has_twins: bool = True


def beside(workload: Workload, package: str, label: str) -> Workload:
    """With a twin under another version after each contender of ours."""
    contenders = []
    for one in workload.contenders:
        twin = replace(one, name=f"{one.name}, at {label}", package=package)
        twin = replace(twin, once=twin.once or workload.twins_once)
        contenders += [one] if one.needs else [one, twin]
    return replace(workload, contenders=contenders) if workload.has_twins else workload


def is_installed(needs: str | None) -> bool:
    if needs is None:
        return True
    if not needs.startswith("R:"):
        return importlib.util.find_spec(needs) is not None
    probe = ["Rscript", "-e", f"quit(status = system.file(package = '{needs[2:]}') == '')"]
    return bool(shutil.which("Rscript")) and not subprocess.run(probe).returncode


def run_r(folder: Path, setup: str, timed: str, result: str) -> Timed:
    """Time one R expression by R's own clock, leaving out start-up and reading the data."""
    script = (
        f"suppressMessages({{ {setup} }}); took <- system.time({timed}); "
        f"writeBin(as.numeric(c(took[[3]], took[[1]] + took[[2]], {result})), 'result.bin')"
    )
    subprocess.run(["Rscript", "-e", script], cwd=folder, check=True, stdout=subprocess.DEVNULL)
    numbers = np.fromfile(folder / "result.bin")
    return Timed(numbers[2:], *numbers[:2])


def measure(workload: Workload, repeats: int, without: Collection[str] = ()) -> pd.DataFrame:
    """A row for each contender: its first call, then the median of `repeats` more."""
    present = [c for c in workload.contenders if c.peer not in without and is_installed(c.needs)]
    times: dict[str, list[tuple[float, float]]] = {contender.name: [] for contender in present}
    rows, spawn = {}, multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        # JAX reads its settings when a worker imports it.
        kept = {name: x for name, x in os.environ.items() if "_CACHE_" not in name + "_"}
        stack.enter_context(mock.patch.dict(os.environ, kept, clear=True))
        workers = {}
        for contender in present:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            workers[contender.name] = stack.enter_context(ProcessPoolExecutor(1, spawn))
            # A spawned process starts with its parent's path.
            with mock.patch.object(sys, "path", [*filter(None, [contender.package]), *sys.path]):
                workers[contender.name].submit(
                    _prepare, contender, folder, workload.one_core
                ).result()
        for turn in range(1 + repeats):
            for contender in present:
                if not (turn and contender.once):
                    times[contender.name].append(workers[contender.name].submit(_time).result())
        for contender in present:
            taken = np.array(times[contender.name])
            wall, cpu = np.median(taken[1:] if len(taken) > 1 else taken, axis=0) / contender.share
            peak, answer = workers[contender.name].submit(_finish).result()
            rows[contender.name] = {
                "first call, s": taken[0, 0] + wall * (1 - contender.share),
                "later calls, s": wall,
                "CPU s": cpu,
                "peak MB": peak,
                "answer": answer,
            }
    table = pd.DataFrame.from_dict(rows, orient="index")
    table = table.reindex([contender.name for contender in workload.contenders])
    table.insert(3, "ratio", table["later calls, s"] / table["later calls, s"].iloc[0])
    expected = table["answer"].iloc[0] if workload.expected is None else workload.expected
    gaps = table["answer"] - expected
    table["check"] = [
        _verdict(workload, contender, gap) if contender in present else "not run"
        for contender, gap in zip(workload.contenders, gaps)
    ]
    return table


def _verdict(workload: Workload, contender: Contender, gap: float) -> str:
    if (contender is workload.contenders[0] and workload.expected is None) or not contender.checked:
        return ""
    return "passed" if -workload.below <= gap <= workload.above else "FAILED"


# What follows runs in a contender's process.

_state: dict[str, Any] = {}


def _prepare(contender: Contender, folder: Path, one_core: bool) -> None:
    if one_core and sys.platform == "linux":
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    # An empty cache, so that the first call compiles and only a command's later runs do not.
    os.environ["XDG_CACHE_HOME"] = str(folder / "cache")
    if contender.package:
        os.environ["PYTHONPATH"] = contender.package
    _state["trial"] = contender.prepare(folder)


def _clocks() -> np.ndarray:
    usage = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return np.array([time.perf_counter(), sum(use.ru_utime + use.ru_stime for use in usage)])


def _time() -> tuple[float, float]:
    _state["result"] = None
    started = _clocks()
    result = _state["trial"].run()
    timed = result if isinstance(result, Timed) else Timed(result, *(_clocks() - started))
    _state["result"] = timed.result
    return timed.wall, timed.cpu


def _finish() -> tuple[float, float]:
    return peak_megabytes(), float(_state["trial"].answer(_state["result"]))
