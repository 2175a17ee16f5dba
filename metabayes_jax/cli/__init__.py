"""The `metabayes` command."""

import signal
import sys
import warnings
from collections.abc import Sequence

from ..errors import DataError, MetaBayesWarning, ModelError
from . import messages
from .app import app

__all__ = ["main", "run"]


def main() -> None:
    """Set up this process for a command, and run it."""
    # Ending as on Ctrl-C lets a half-written file be removed.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    sys.exit(run(sys.argv[1:]))


def run(arguments: Sequence[object]) -> int:
    """Run a command and return its exit status."""
    messages.warned.clear()
    with warnings.catch_warnings():
        warnings.simplefilter("always", MetaBayesWarning)
        warnings.showwarning = messages.show_warning
        try:
            app([str(argument) for argument in arguments], prog_name="metabayes")
        except SystemExit as done:
            return int(done.code or 0)
        except (DataError, ModelError) as error:
            messages.say(f"Error: {error}")
        except OSError as error:
            place = f"{error.filename}: " if error.filename else ""
            messages.say(f"Error: {place}{error.strerror or error}.")
        except MemoryError:
            messages.say("Error: out of memory. Use fewer rows, or fewer categories.")
    return 1
