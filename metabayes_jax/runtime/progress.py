"""Showing how far long work has come: on a terminal, in a notebook, or in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

QUIET_SECONDS = 1.0  # shorter work shows nothing
LOG_SECONDS = 30.0  # between the lines of a log, and before its first
_REDRAW_SECONDS = 0.2


@contextmanager
def tracking(label: str, total: int, shown: bool) -> Iterator[Callable[[int], None]]:
    """Yields a function to call with the number of steps done, of at most `total`."""
    stack, started = ExitStack(), time.monotonic()
    due, draw = started + min(QUIET_SECONDS, LOG_SECONDS), None

    def update(done: int) -> None:
        nonlocal due, draw
        if not shown or (now := time.monotonic()) < due:
            return
        from rich.console import Console  # slow to import, and most work ends before this

        console = Console(stderr=True)
        live = console.is_jupyter or console.is_interactive
        if live or now >= started + LOG_SECONDS:
            draw = draw or stack.enter_context(_display(console, label, total))
            draw(done, f"{label}: step {done:,} of at most {total:,}, after {now - started:.0f} s")
        due = (now if draw else started) + (_REDRAW_SECONDS if live else LOG_SECONDS)

    with stack:
        yield update


@contextmanager
def _display(console: Any, label: str, total: int) -> Iterator[Callable[[int, str], object]]:
    if console.is_jupyter:  # Rich's own bar would need ipywidgets
        from IPython.display import display

        handle = display({"text/plain": ""}, raw=True, display_id=True)
        try:
            yield lambda _, text: handle.update({"text/plain": text}, raw=True)
        finally:
            handle.update({"text/plain": ""}, raw=True)
    elif console.is_interactive:
        from rich.progress import Progress

        with Progress(console=console, transient=True) as bar:
            line = bar.add_task(label, total=total)
            yield lambda done, _: bar.update(line, completed=done)
    else:
        yield lambda _, text: print(text, file=sys.stderr, flush=True)
