"""Showing how far long work has come: on a terminal, in a notebook, or in a log."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console

QUIET_SECONDS = 1.0  # shorter work shows nothing
LOG_SECONDS = 30.0  # between the lines of a log, and before its first
_REDRAW_SECONDS = 0.2


class _Log:
    """Plain lines, from a thread of their own, since one compilation or step may take minutes."""

    def __init__(self, label: str) -> None:
        self.label, self.status = label, "preparing"
        self.started = self.written = time.monotonic()
        self.lock, self.ended = threading.Lock(), threading.Event()

    def write_if_due(self) -> None:
        with self.lock:
            if (now := time.monotonic()) >= self.written + LOG_SECONDS:
                self.written = now
                if not _is_live():
                    text = f"{self.label}: {self.status}, after {now - self.started:.0f} s"
                    print(text, file=sys.stderr, flush=True)

    def keep(self) -> None:
        while not self.ended.wait(
            max(self.written + LOG_SECONDS - time.monotonic(), QUIET_SECONDS)
        ):
            self.write_if_due()


_LOG: ContextVar[_Log | None] = ContextVar("log", default=None)


@contextmanager
def logging_progress(label: str, shown: bool) -> Iterator[None]:
    """Off a terminal, write a line at regular times for as long as the work inside lasts."""
    if not shown or _LOG.get():
        yield
        return
    token = _LOG.set(log := _Log(label))
    (writer := threading.Thread(target=log.keep, daemon=True)).start()
    try:
        yield
    finally:
        log.ended.set()
        writer.join()
        _LOG.reset(token)


@contextmanager
def tracking(label: str, total: int, shown: bool) -> Iterator[Callable[[int], None]]:
    """Yields a function to call with the number of steps done, of at most `total`."""
    stack, started = ExitStack(), time.monotonic()
    due, draw = started + QUIET_SECONDS, None

    def update(done: int) -> None:
        nonlocal due, draw
        if not shown or (log := _LOG.get()) is None:
            return
        log.status = f"step {done:,} of at most {total:,}"
        log.write_if_due()
        if (now := time.monotonic()) >= due:
            due = now + _REDRAW_SECONDS
            if draw or _is_live():
                draw = draw or stack.enter_context(_display(label, total))
                draw(done, f"{label}: {log.status}, after {now - started:.0f} s")

    with logging_progress(label, shown), stack:
        yield update


def _console() -> "Console":
    from rich.console import Console  # slow to import, and most work ends before this

    return Console(stderr=True)


def _is_live() -> bool:
    return (console := _console()).is_jupyter or console.is_interactive


@contextmanager
def _display(label: str, total: int) -> Iterator[Callable[[int, str], object]]:
    if (console := _console()).is_jupyter:  # Rich's own bar would need ipywidgets
        from IPython.display import display

        handle = display({"text/plain": ""}, raw=True, display_id=True)
        try:
            yield lambda _, text: handle.update({"text/plain": text}, raw=True)
        finally:
            handle.update({"text/plain": ""}, raw=True)
    else:
        from rich.progress import Progress

        with Progress(console=console, transient=True) as bar:
            line = bar.add_task(label, total=total)
            yield lambda done, _: bar.update(line, completed=done)
