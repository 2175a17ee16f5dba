"""Showing how far long work has come: on a terminal, in a notebook, or in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from rich.console import Console
from rich.progress import Progress

QUIET_SECONDS = 1.0  # shorter work shows nothing
LOG_SECONDS = 30.0  # between the lines of a log, and before its first
_REDRAW_SECONDS = 0.2


@contextmanager
def tracking(label: str, total: int, shown: bool) -> Iterator[Callable[[int], None]]:
    """Yields a function to call with the number of steps done, of at most `total`."""
    console, stack, started = Console(stderr=True), ExitStack(), time.monotonic()
    live = console.is_jupyter or console.is_interactive
    due, draw = started + (QUIET_SECONDS if live else LOG_SECONDS), None

    def update(done: int) -> None:
        nonlocal due, draw
        if shown and (now := time.monotonic()) >= due:
            draw = draw or stack.enter_context(_display(console, label, total))
            draw(done, f"{label}: step {done:,} of at most {total:,}, after {now - started:.0f} s")
            due = now + (_REDRAW_SECONDS if live else LOG_SECONDS)

    with stack:
        yield update


@contextmanager
def _display(console: Console, label: str, total: int) -> Iterator[Callable[[int, str], object]]:
    if console.is_jupyter:  # Rich's own bar would need ipywidgets
        from IPython.display import display

        handle = display({"text/plain": ""}, raw=True, display_id=True)
        try:
            yield lambda _, text: handle.update({"text/plain": text}, raw=True)
        finally:
            handle.update({"text/plain": ""}, raw=True)
    elif console.is_interactive:
        with Progress(console=console, transient=True) as bar:
            line = bar.add_task(label, total=total)
            yield lambda done, _: bar.update(line, completed=done)
    else:
        yield lambda _, text: print(text, file=sys.stderr, flush=True)
