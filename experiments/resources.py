"""Measuring the time and the memory that a study's work takes."""

import os
import re
import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path


def seconds(work: Callable[[], object], clock: Callable[[], float] = time.process_time) -> float:
    started = clock()
    work()
    return clock() - started


def turn_off_disk_cache() -> None:
    """Here and in workers. Code compiled by an earlier run would hide part of a first call."""
    import jax  # here, as it would add to the memory of a peer

    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    jax.config.update("jax_enable_compilation_cache", False)


def peak_megabytes() -> float:
    """The most that this process has held, or any command that it ran."""
    own, children = (
        resource.getrusage(who).ru_maxrss
        for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    )
    if sys.platform == "linux":  # whose `ru_maxrss` starts at that of the parent
        own = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    return max(own, children) / 2 ** (20 if sys.platform == "darwin" else 10)
