"""What a command says on standard error."""

import sys

from . import cache

warned: list[str] = []  # this command's warnings, which JSON and the report repeat


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def show_warning(message: Warning | str, *_: object, **__: object) -> None:
    if not cache.discard_unreadable(str(message)) and str(message) not in warned:
        warned.append(str(message))
        say(f"Warning: {message}")
