"""Files on disk, each named by the hash of all that it was made from. A fault only costs time.

They hold machine code and weights, so they are private to their user. Each is written whole or not
at all, and starts with a digest of its key and its content.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import stat
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from qrt import on_demand
from qrt.image.keys import hasher
from qrt.limits import limits
from qrt.plan.spaces import ALIGNMENT, SLACK, allocate

if TYPE_CHECKING:
    import pathlib
    import tempfile

    import platformdirs
else:
    pathlib, platformdirs, tempfile = map(on_demand.Module, ("pathlib", "platformdirs", "tempfile"))

_SUFFIX = ".qrtcode"
_HEADER_BYTES = ALIGNMENT  # of the digest, which keeps the content aligned
_MAPPED_FROM = 1 << 18  # bytes; a mapping holds a file descriptor, which a small file is not worth

# Trimming lists the whole folder. So a write leads to it by a chance that grows with its size.
# That comes to this many trims while the room fills once.
_TRIMS_PER_FILL = 1024


def directory() -> pathlib.Path:
    return pathlib.Path(_folder())


def _folder() -> str:
    return os.environ.get("QRT_CACHE_DIR") or platformdirs.user_cache_dir("qrt")


def read(key: str) -> np.ndarray | None:
    """The content, aligned and with slack. Processes that read a large one share its pages."""
    if not limits.value("cache_bytes"):
        return None
    path = os.path.join(_folder(), key + _SUFFIX)
    with contextlib.suppress(OSError), open(path, "rb") as file:
        status = os.fstat(file.fileno())
        if not _is_private(status) or status.st_size < _HEADER_BYTES + SLACK:
            return None
        if status.st_size >= _MAPPED_FROM:
            whole = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
        else:
            file.readinto((whole := allocate(status.st_size)).data)
        content = whole[_HEADER_BYTES:-SLACK]
        if whole[:_HEADER_BYTES].tobytes() == _digest(key, [content.data]):
            with contextlib.suppress(OSError):
                os.utime(path)  # so that trimming knows it is in use
            return content
    return None


def write(key: str, pieces: Sequence[Any]) -> None:
    """The content is the pieces' bytes, one after another."""
    file_bytes = _HEADER_BYTES + sum(memoryview(piece).nbytes for piece in pieces) + SLACK
    if file_bytes > (room := limits.value("cache_bytes")):
        return
    with contextlib.suppress(OSError):
        folder, digest = directory(), _digest(key, pieces)
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, unfinished = tempfile.mkstemp(_SUFFIX, key, folder)  # for this user alone
        try:
            with open(descriptor, "wb") as file:
                file.writelines([digest, *pieces, bytes(SLACK)])
            os.replace(unfinished, folder / (key + _SUFFIX))
        finally:
            pathlib.Path(unfinished).unlink(missing_ok=True)
        draw = int.from_bytes(digest, "little") % max(room // _TRIMS_PER_FILL, 1)
        if draw < file_bytes:
            trim(room)


def files() -> list[tuple[pathlib.Path, os.stat_result]]:
    """The most recently used first."""
    found = []
    for path in directory().glob(f"*{_SUFFIX}"):
        with contextlib.suppress(OSError):  # Another process may be trimming.
            found.append((path, path.stat()))
    return sorted(found, key=lambda file: -file[1].st_mtime_ns)


def trim(room: int) -> None:
    """Remove the files that were used longest ago, until the rest fit in `room` bytes."""
    for path, status in files():
        room -= status.st_size
        if room < 0:
            with contextlib.suppress(OSError):  # Windows keeps a file that is mapped.
                path.unlink()


def _digest(key: str, pieces: Sequence[Any]) -> bytes:
    digest = hasher(key.encode())
    for piece in pieces:
        digest.update(memoryview(piece).cast("B"))
    return digest.digest().ljust(_HEADER_BYTES, b"\0")


def _is_private(status: os.stat_result) -> bool:
    if not hasattr(os, "geteuid"):
        return True  # Windows keeps the user's cache folder private by inherited rights.
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
