"""The folder in which compiled code is kept between processes.

An entry is code that will be run, so the folder and the entry must belong to this user. Any
failure to read or write only means compiling again.
"""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

import jax

from .files import write_atomically

MOST_BYTES = 2**28
_SUFFIX = "-cache"
_CHECKSUM = hashlib.sha256().digest_size


def folder() -> Path | None:
    """It follows JAX's own settings. None if they turn the cache off, or name a remote folder."""
    named = (settings := jax.config.values)["jax_compilation_cache_dir"]
    if not settings["jax_enable_compilation_cache"] or "://" in (named or ""):
        return None
    parent = named or os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(parent, "metabayes")


def read(key: str) -> bytes | None:
    """The content that was written under `key`, if it is whole."""
    with suppress(OSError):
        if (path := _entry(key)) and _is_own(path):
            found = path.read_bytes()
            if found[:_CHECKSUM] == _checksum(key, content := found[_CHECKSUM:]):
                with suppress(OSError):
                    os.utime(path)
                return content
    return None


def write(key: str, content: bytes) -> None:
    with suppress(OSError):
        if path := _entry(key):
            write_atomically(path, _checksum(key, content) + content)
            trim(path.parent, MOST_BYTES)


def trim(place: Path, most: int) -> None:
    """Remove the entries that were used longest ago, until the rest fit in `most` bytes."""
    entries = {}
    for entry in place.glob(f"*{_SUFFIX}"):
        with suppress(FileNotFoundError):  # another process may be doing the same
            entries[entry] = entry.stat()
    for entry in sorted(entries, key=lambda entry: -entries[entry].st_mtime):
        if (most := most - entries[entry].st_size) < 0:
            entry.unlink(missing_ok=True)


def _entry(key: str) -> Path | None:
    if (place := folder()) is None:
        return None
    place.mkdir(0o700, parents=True, exist_ok=True)
    if not _is_own(place):
        return None
    if place.stat().st_mode & 0o077:
        place.chmod(0o700)
    return place / f"{key}{_SUFFIX}"


def _is_own(path: Path) -> bool:
    """Windows has no such owners, and keeps each user's home private."""
    return not hasattr(os, "getuid") or path.stat().st_uid == os.getuid()


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()
