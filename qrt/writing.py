"""The one way to write files. A failed write names its file, and a killed one leaves nothing."""

from __future__ import annotations

import contextlib
import errno
import functools
import glob
import io
import os
import shutil
import stat
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

_DRAFT_NAME = ".qrt-{}.tmp"
_ABANDONED_SECONDS = 3600  # No live process leaves its draft untouched for this long.
_USUAL_MODE, _PRIVATE_MODE = 0o666, 0o600


@contextlib.contextmanager
def writing(path: Path, *, is_cache: bool = False) -> Iterator[BinaryIO]:
    """The file gets all that is written, or stays as it was.

    A cache's file is for its user alone. Its reader checks it, so nothing waits for the disk.
    """
    with naming_failure(path):
        target = path if is_cache else Path(os.path.realpath(path))  # through a link, not over it
        kept_mode = None if is_cache else _mode_of_replaced(target)
        draft = _Draft(target, _PRIVATE_MODE if is_cache or kept_mode else _USUAL_MODE)
    with contextlib.closing(draft):
        with _Buffered(_Named(draft.descriptor, "r+b", path, closefd=False)) as file:
            try:
                yield file
            except OSError as error:  # An encoder's own failure names no file.
                raise _named(error, error.filename or path) from error
        with naming_failure(path):
            if not is_cache:
                os.fsync(draft.descriptor)
            draft.publish(kept_mode)


def _mode_of_replaced(target: Path) -> int | None:
    if not target.exists():
        return None
    if not target.is_file():  # Renaming would put a file in the place of a pipe or of /dev/null.
        raise OSError(errno.EINVAL, "it is not a regular file")
    return stat.S_IMODE(target.stat().st_mode)


def appending(path: Path) -> BinaryIO:
    return io.BufferedWriter(_Named(path, "ab", path))


def temporary_file(folder: str | Path | None = None) -> io.BufferedRandom:
    """It has no name, so it goes when it is closed or the process ends, however that ends."""
    name = f"a temporary file in {folder or tempfile.gettempdir()}"
    name += "" if folder else " (TMPDIR chooses that folder)"
    with naming_failure(name), tempfile.TemporaryFile(dir=folder, buffering=0) as file:
        return io.BufferedRandom(_Named(os.dup(file.fileno()), "r+b", name))


class _Draft:
    """A file's next content. On Linux it has no name until it is whole, so a kill takes it along.

    Elsewhere it is a hidden file, and a later write to its folder removes an abandoned one.
    """

    def __init__(self, target: Path, mode: int) -> None:
        _remove_abandoned_drafts(target.parent)
        self._target, self._mode = target, mode
        self._path = target.with_name(_DRAFT_NAME.format(os.urandom(6).hex()))
        unnamed = _open_unnamed(target.parent, mode)
        self._is_unnamed, self._is_open = unnamed is not None, True
        self.descriptor = self._create() if unnamed is None else unnamed

    def publish(self, mode: int | None) -> None:
        if self._is_unnamed:
            if mode is None and self._link(self._target):
                return
            if not self._link(self._path):  # since a link replaces nothing
                self._copy()
        self._close_descriptor()  # Windows renames no open file.
        if mode is not None:
            self._path.chmod(mode)
        self._path.replace(self._target)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._close_descriptor()
        with contextlib.suppress(OSError):
            self._path.unlink()

    def _create(self) -> int:
        flags = os.O_RDWR | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)
        return os.open(self._path, flags, self._mode)

    def _link(self, name: Path) -> bool:
        try:
            # Only with a `src_dir_fd` does Python call linkat, which follows the link in /proc.
            os.link(f"/proc/self/fd/{self.descriptor}", name, src_dir_fd=self.descriptor)
        except OSError:
            return False
        return True

    def _copy(self) -> None:
        """For a system that allows no links, or has no /proc."""
        with open(self.descriptor, "rb", closefd=False) as old, open(self._create(), "wb") as new:
            old.seek(0)
            shutil.copyfileobj(old, new)
            new.flush()
            os.fsync(new.fileno())

    def _close_descriptor(self) -> None:
        if self._is_open:
            self._is_open = False
            os.close(self.descriptor)


def _open_unnamed(folder: Path, mode: int) -> int | None:
    if hasattr(os, "O_TMPFILE"):
        with contextlib.suppress(OSError):  # Not every file system has such files.
            return os.open(folder, os.O_TMPFILE | os.O_RDWR, mode)
    return None


@functools.cache  # A job may write thousands of files to one folder.
def _remove_abandoned_drafts(folder: Path) -> None:
    for name in glob.iglob(_DRAFT_NAME.format("[0-9a-f]" * 12), root_dir=folder):
        with contextlib.suppress(OSError):
            if time.time() - (folder / name).stat().st_mtime > _ABANDONED_SECONDS:
                (folder / name).unlink()


class _Named(io.FileIO):
    """Python names a file when opening it fails, but not when writing to it does."""

    def __init__(self, file: int | Path, mode: str, name: object, closefd: bool = True) -> None:
        super().__init__(file, mode, closefd)
        self._name_in_errors = name

    def write(self, data: Any) -> int:
        with naming_failure(self._name_in_errors):
            return super().write(data)


class _Buffered(io.BufferedWriter):
    """Given a descriptor, NumPy writes past Python, and loses the error of its last write."""

    def fileno(self) -> int:
        raise io.UnsupportedOperation("fileno")


@contextlib.contextmanager
def naming_failure(name: object) -> Iterator[None]:
    """Make any OSError name the file that the user knows."""
    try:
        yield
    except OSError as error:
        raise _named(error, name) from error


def _named(error: OSError, name: object) -> OSError:
    return OSError(error.errno, error.strerror or str(error), str(name))
