"""Showing how far long work has come: on a terminal, in a notebook, or in a log."""

import sys
import threading

from tqdm import tqdm

QUIET_SECONDS = 1.0  # shorter work shows nothing
LOG_SECONDS = 30.0  # between the lines of a log, and before its first
_STATUS = "{desc}: step {n:,} of at most {total:,}, after {elapsed_s:.0f} s"


class _Bar(tqdm):
    monitor_interval = 0  # no thread that outlives the work


# The default lock would fix the start method of the user's `multiprocessing`.
_Bar.set_lock(threading.RLock())


def progress_bar(label: str, total: int, shown: bool, done: int = 0) -> tqdm:
    """One line that is redrawn and then cleared if someone is watching, and else a log's lines."""
    watched = shown and (sys.stderr.isatty() or "ipykernel" in sys.modules)
    return _Bar(
        desc=label,
        total=total,
        initial=done,
        disable=not shown,
        bar_format=_STATUS + (" {bar}" if watched else "\n"),
        delay=QUIET_SECONDS if watched else LOG_SECONDS,
        mininterval=0.2 if watched else LOG_SECONDS,
        miniters=1,
        leave=not watched,
    )
