"""Where compiled things are kept, each under the hash of all that it was made from.

Weights, Images and even machine code hold a model's values. So they go to `DISK` only for a model
that is on a disk already, and to `MEMORY` for any other.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Hashable, Sequence
from typing import Any, Protocol

import numpy as np

from qrt import cache_folder, on_demand
from qrt.bundle.keys import hasher
from qrt.bundle.spaces import ALIGNMENT, SLACK, allocate
from qrt.graph import Model
from qrt.limits import limits
from qrt.mapping import map_file

_HEADER_BYTES = ALIGNMENT  # of the digest, which keeps the content aligned
_MAPPED_FROM = 1 << 18  # bytes; a process may have only so many mappings
_MOST_MEMORY_BYTES = 64 << 20


class Cache(Hashable, Protocol):
    def read(self, key: str) -> np.ndarray | None:
        """The content, aligned and with slack."""

    def write(self, key: str, pieces: Sequence[Any]) -> None:
        """The content is the pieces' bytes, one after another. It may not be kept."""


class _Disk:
    """A file starts with a digest of its key and its content. A large one is mapped."""

    def read(self, key: str) -> np.ndarray | None:
        with contextlib.suppress(OSError), cache_folder.open_file(key) as file:
            size = os.fstat(file.fileno()).st_size
            if size < _HEADER_BYTES + SLACK:
                return None
            if size >= _MAPPED_FROM:
                whole = np.frombuffer(map_file(file), np.uint8)
            else:
                file.readinto((whole := allocate(size)).data)  # type: ignore[attr-defined]
            content = whole[_HEADER_BYTES:-SLACK]
            if whole[:_HEADER_BYTES].tobytes() == _digest(key, [content.data]):
                return content
        return None

    def write(self, key: str, pieces: Sequence[Any]) -> None:
        file_bytes = _HEADER_BYTES + _nbytes(pieces) + SLACK
        cache_folder.write(key, [_digest(key, pieces), *pieces, bytes(SLACK)], file_bytes)


class _Memory:
    """This process's newest entries. It also reads the disk, where the same model may have been
    given by its path."""

    def __init__(self) -> None:
        self._entries: dict[str, np.ndarray] = {}
        self._nbytes = 0

    def read(self, key: str) -> np.ndarray | None:
        found = self._entries.get(key) if limits.value("cache_bytes") else None
        return DISK.read(key) if found is None else found

    def write(self, key: str, pieces: Sequence[Any]) -> None:
        room = min(limits.value("cache_bytes"), _MOST_MEMORY_BYTES)
        if (nbytes := _nbytes(pieces)) + SLACK > room:
            return
        content = allocate(nbytes)
        np.concatenate([content[:0], *(np.frombuffer(x, np.uint8) for x in pieces)], out=content)
        with on_demand.planning:
            self._forget(key)
            self._entries[key] = content
            self._nbytes += nbytes + SLACK
            while self._nbytes > room:
                self._forget(next(iter(self._entries)))

    def _forget(self, key: str) -> None:
        if key in self._entries:
            self._nbytes -= self._entries.pop(key).nbytes + SLACK


DISK: Cache = _Disk()
MEMORY: Cache = _Memory()


def cache_of(model: Model) -> Cache:
    return DISK if model.is_on_disk else MEMORY


def _nbytes(pieces: Sequence[Any]) -> int:
    return sum(memoryview(piece).nbytes for piece in pieces)


def _digest(key: str, pieces: Sequence[Any]) -> bytes:
    digest = hasher(key.encode())
    for piece in pieces:
        digest.update(memoryview(piece).cast("B"))
    return digest.digest().ljust(_HEADER_BYTES, b"\0")
