"""Object files on disk, by the hash of what they were made from. A fault here only costs time."""

from __future__ import annotations

import contextlib
import hashlib
import os
import stat
import tempfile
from pathlib import Path

MOST_BYTES = 128 << 20
_SHARES = 16  # one for each first digit of a key, so that a write need not weigh the whole cache
_SUFFIX = ".qrtcode"
_DIGEST_BYTES = hashlib.sha256().digest_size


def directory() -> Path:
    if chosen := os.environ.get("QRT_CACHE_DIR"):
        return Path(chosen)
    import platformdirs

    return platformdirs.user_cache_path("qrt")


def read(key: str) -> bytes | None:
    path = directory() / (key + _SUFFIX)
    with contextlib.suppress(OSError), open(path, "rb") as file:
        if _is_private(os.fstat(file.fileno())):
            digest, code = file.read(_DIGEST_BYTES), file.read(MOST_BYTES)
            if digest == _digest(key, code):
                with contextlib.suppress(OSError):
                    os.utime(path)
                return code
    return None


def write(key: str, code: bytes) -> None:
    with contextlib.suppress(OSError):
        folder = directory()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, unfinished = tempfile.mkstemp(_SUFFIX, key, folder)  # for this user alone
        with open(descriptor, "wb") as file:
            file.write(_digest(key, code) + code)
        os.replace(unfinished, folder / (key + _SUFFIX))
        _trim(folder, key[0])


def _digest(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def _is_private(status: os.stat_result) -> bool:
    """The file is executable code, so nobody else may have written it."""
    if not hasattr(os, "geteuid"):
        return True  # Windows keeps the user's cache folder private by inherited rights.
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _trim(folder: Path, digit: str) -> None:
    """The files that were used longest ago go first."""
    files = [(path.stat(), path) for path in folder.glob(f"{digit}*{_SUFFIX}")]
    kept = 0
    for status, path in sorted(files, key=lambda file: -file[0].st_mtime_ns):
        kept += status.st_size
        if kept > MOST_BYTES // _SHARES:
            path.unlink()
