"""The cache's files. They hold machine code and weights, so they are private to their user.

Each is written whole and never changed, so it can be mapped. A fault only costs time.
"""

from __future__ import annotations

import contextlib
import os
import stat
import sys
import time
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, BinaryIO

from qrt import on_demand
from qrt.limits import limits

if TYPE_CHECKING:
    import fcntl
    import pathlib

    import platformdirs

    from qrt import writing
else:
    pathlib, platformdirs = on_demand.Module("pathlib"), on_demand.Module("platformdirs")
    fcntl, writing = on_demand.Module("fcntl"), on_demand.Module("qrt.writing")

_SUFFIX = ".qrtcode"

# Trimming lists the whole folder. So a write leads to it by a chance that grows with its size.
# That comes to this many trims while the cache fills once.
_TRIMS_PER_FILL = 1024

_MOST_SECONDS_TO_WAIT, _SECONDS_BETWEEN_TRIES = 60, 0.01  # A lock's holder may have been stopped.


def directory() -> str:
    """No shell has expanded a `~` or `$HOME` from a Dockerfile, a unit file or a .env file."""
    try:
        given = os.environ.get("QRT_CACHE_DIR") or platformdirs.user_cache_dir("qrt")
    except RuntimeError:  # A container's user may have no home.
        given = "~"
    folder = os.path.expanduser(os.path.expandvars(given))
    if folder.startswith(("~", "$")):
        raise FileNotFoundError(f"{folder} cannot be expanded: set QRT_CACHE_DIR to a full path")
    return folder


def open_file(name: str) -> BinaryIO:
    """Raises OSError unless there is one that can be trusted."""
    if not limits.value("cache_bytes"):
        raise FileNotFoundError("the cache is turned off")
    path = os.path.join(directory(), name + _SUFFIX)
    file = open(path, "rb")  # noqa: SIM115
    if not _is_private(os.fstat(file.fileno())):
        file.close()
        raise PermissionError("others could have written it")
    with contextlib.suppress(OSError):
        os.utime(path)  # so that trimming knows it is in use
    return file


def write(name: str, pieces: Iterable[Any], nbytes: int) -> None:
    """The pieces' bytes, `nbytes` in all, if they can be kept."""
    if nbytes > (most_bytes := limits.value("cache_bytes")):
        return
    with contextlib.suppress(OSError):
        os.makedirs(folder := directory(), mode=0o700, exist_ok=True)
        with writing.writing(pathlib.Path(folder, name + _SUFFIX), is_cache=True) as file:
            file.writelines(pieces)
        draw = int.from_bytes(os.urandom(8), "little") % max(most_bytes // _TRIMS_PER_FILL, 1)
        if draw < nbytes:
            trim(most_bytes)


@contextlib.contextmanager
def lock(name: str) -> Iterator[None]:
    """Wait while another process holds it. It only saves work, so where it cannot be had, go on."""
    with contextlib.ExitStack() as held:
        if sys.platform != "win32" and limits.value("cache_bytes"):
            with contextlib.suppress(OSError):
                os.makedirs(folder := directory(), mode=0o700, exist_ok=True)
                path = os.path.join(folder, f"{name}.lock")
                descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
                held.callback(os.close, descriptor)
                _wait_for(descriptor)
                held.callback(_remove, path)
        yield


def _wait_for(descriptor: int) -> None:
    deadline = time.monotonic() + _MOST_SECONDS_TO_WAIT
    while time.monotonic() < deadline:
        with contextlib.suppress(BlockingIOError):
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        time.sleep(_SECONDS_BETWEEN_TRIES)


def _remove(path: str | pathlib.Path) -> None:
    with contextlib.suppress(OSError):  # It may be gone, and Windows keeps a file that is mapped.
        os.unlink(path)


def files() -> list[tuple[pathlib.Path, os.stat_result]]:
    """The most recently used first."""
    found = []
    for path in pathlib.Path(directory()).glob(f"*{_SUFFIX}"):
        with contextlib.suppress(OSError):  # Another process may be trimming.
            found.append((path, path.stat()))
    return sorted(found, key=lambda file: -file[1].st_mtime_ns)


def trim(most_bytes: int) -> None:
    """Remove the files that were used longest ago, until the rest are within that size."""
    size = 0
    for path, status in files():
        size += status.st_size
        if size > most_bytes:
            _remove(path)


def _is_private(status: os.stat_result) -> bool:
    if not hasattr(os, "geteuid"):
        return True  # Windows keeps the user's cache folder private by inherited rights.
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
