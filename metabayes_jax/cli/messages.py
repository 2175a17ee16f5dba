"""What a command says on standard error."""

import sys

warned: list[str] = []  # this command's warnings, which JSON and the report repeat


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def show_warning(message: Warning | str, *_: object, **__: object) -> None:
    if str(message) not in warned:
        warned.append(str(message))
        say(f"Warning: {message}")
