"""The folder of compiled code that lets a repeated command start quickly."""

import os
import re
from contextlib import suppress
from pathlib import Path

MOST_BYTES = 2**28
_FOLDER = "JAX_COMPILATION_CACHE_DIR"
_UNREADABLE = re.compile(r"Error reading persistent compilation cache entry for '(.+?)'")


def default_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "metabayes"


def enable() -> None:
    """Before JAX is imported."""
    os.environ.setdefault(_FOLDER, str(default_folder()))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")


def discard_unreadable(warning: str) -> bool:
    """Whether JAX warns of an entry, such as a truncated one, which it would never write again.

    It names only the function, so all of that function's entries go.
    """
    if (found := _UNREADABLE.match(warning)) and _FOLDER in os.environ:
        with suppress(OSError):
            for entry in Path(os.environ[_FOLDER]).glob(f"{found[1]}-*-cache"):
                entry.unlink()
    return bool(found)


def trim(folder: Path, most: int = MOST_BYTES) -> None:
    """Remove the entries that were used longest ago, until the rest fit."""
    with suppress(OSError):  # another command may be doing the same
        entries = {entry: entry.stat() for entry in folder.glob("*-cache")}
        for entry in sorted(entries, key=lambda e: -max(entries[e].st_atime, entries[e].st_mtime)):
            if (most := most - entries[entry].st_size) < 0:
                entry.unlink()
