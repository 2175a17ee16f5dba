"""Writing a file so that it is either whole or untouched."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    with replacing(path) as draft, _naming(path):
        draft.write_bytes(content)


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A draft to write, which replaces the file, or the one it links to, with its permissions."""
    target = Path(os.path.realpath(path))
    with _naming(path):
        if target.exists():
            _require_replaceable(target)
        # A private folder hides the draft, which can so have a new file's usual mode.
        hidden = tempfile.TemporaryDirectory(".partial", ".", target.parent)
    with hidden as folder:
        yield (draft := Path(folder, "draft"))
        with _naming(path):
            with open(draft, "r+b") as file:
                os.fsync(file.fileno())
            if target.exists():
                _copy_permissions(target, draft)
            draft.replace(target)


@contextmanager
def _naming(path: str | os.PathLike[str]) -> Iterator[None]:
    """An error names the user's file, and not the draft."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from None


def _require_replaceable(target: Path) -> None:
    """Renaming would replace even a device or a read-only file."""
    if not (target.is_file() or target.is_dir()):
        raise OSError(errno.EINVAL, "Not a regular file")
    if not os.access(target, os.W_OK):
        raise OSError(errno.EACCES, "The file is read-only")


def _copy_permissions(target: Path, draft: Path) -> None:
    """Where a step is not allowed, the draft stays private to its owner."""
    old, new = target.stat(), draft.stat()
    with suppress(OSError):
        draft.chmod(old.st_mode & 0o600)
        if new.st_gid != old.st_gid:
            os.chown(draft, -1, old.st_gid)  # first, or the mode would apply to another group
        shutil.copystat(target, draft)  # unlike the mode alone, this includes an access list
        os.utime(draft)
        if new.st_uid != old.st_uid:
            os.chown(draft, old.st_uid, -1)
