"""Writing a file so that it is either whole or untouched.

The content goes to a draft beside the target, which is then renamed. A writer locks its draft, and
the lock ends with the process, so a draft with no lock can be removed.
"""

import errno
import hashlib
import os
import secrets
import shutil
import stat
import sys
from contextlib import suppress
from pathlib import Path

if sys.platform != "win32":  # Windows needs no lock: it refuses to remove an open file
    import fcntl


def write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    """Replace the file, or the one it links to, and keep its permissions."""
    target = Path(os.path.realpath(path))
    # A digest, since the target's name may already be as long as a name can be.
    prefix = f".{hashlib.sha256(os.fsencode(target.name)).hexdigest()[:16]}-"
    try:
        _remove_abandoned(target.parent, prefix)
        while True:
            draft = target.with_name(f"{prefix}{secrets.token_hex(8)}.partial")
            try:
                _write_draft(draft, target, content)
                # Another writer may have removed the draft just before or after it was locked.
                with suppress(FileNotFoundError):
                    draft.replace(target)
                    return
            finally:
                draft.unlink(missing_ok=True)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from None


def _remove_abandoned(folder: Path, prefix: str) -> None:
    for draft in folder.glob(f"{prefix}*.partial"):
        with suppress(OSError):  # it is in use, already gone, or another user's
            if sys.platform != "win32":
                with draft.open("rb") as file:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            draft.unlink()


def _write_draft(draft: Path, target: Path, content: bytes) -> None:
    old = _replaceable(target)
    mode = 0o666 if old is None else old.st_mode & 0o600
    with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        if sys.platform != "win32":
            with suppress(OSError):  # some file systems have no locks
                fcntl.flock(file, fcntl.LOCK_EX)
            if old is not None:
                _copy_permissions(target, old, draft)
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def _replaceable(target: Path) -> os.stat_result | None:
    """The target's status, if it exists. Renaming alone would replace even a read-only file."""
    try:
        status = target.stat()
    except FileNotFoundError:
        return None
    if stat.S_ISDIR(status.st_mode):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EINVAL, "Not a regular file")
    # Another process may have removed the file since.
    if not os.access(target, os.W_OK) and target.exists():
        raise OSError(errno.EACCES, "The file is read-only")
    return status


def _copy_permissions(target: Path, old: os.stat_result, draft: Path) -> None:
    """Where a step is not allowed, the draft stays private to its owner."""
    with suppress(OSError):
        if draft.stat().st_gid != old.st_gid:
            os.chown(draft, -1, old.st_gid)  # first, or the mode would apply to another group
        shutil.copystat(target, draft)  # unlike the mode alone, this includes an access list
        os.utime(draft)
        os.chown(draft, old.st_uid, -1)
