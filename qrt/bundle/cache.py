"""Where compiled things are kept, each under the hash of all that it was made from.

Weights, Images and even machine code hold a model's values. So they go to `DISK` only for a model
that is on a disk already, and to `MEMORY` for any other.
"""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np

from qrt import cache_folder, on_demand
from qrt.bundle.keys import hasher
from qrt.bundle.sections import concatenated, size_of
from qrt.bundle.spaces import ALIGNMENT, SLACK, read_or_map
from qrt.graph import Model
from qrt.limits import limits

_HEADER_BYTES = ALIGNMENT  # of the digest, which keeps the content aligned
_MOST_MEMORY_BYTES = 64 << 20


class Cache(Hashable, Protocol):
    def read(self, key: str) -> np.ndarray | None:
        """The content, aligned and with slack."""

    def write(self, key: str, pieces: Sequence[Any]) -> None:
        """The content is the pieces' bytes, one after another. It may not be kept."""

    def lock(self, key: str) -> AbstractContextManager[None]:
        """Held to make an entry, so that other processes wait for it and make none of their own."""


class _Disk:
    """A file starts with a digest of its key and its content."""

    def read(self, key: str) -> np.ndarray | None:
        with contextlib.suppress(OSError), cache_folder.open_file(key) as file:
            whole = read_or_map(file)
            content = whole[_HEADER_BYTES:-SLACK]
            if len(whole) >= _HEADER_BYTES + SLACK and whole[:_HEADER_BYTES] == _digest(
                key, [content]
            ):
                return np.frombuffer(content, np.uint8)
        return None

    def lock(self, key: str) -> AbstractContextManager[None]:
        return cache_folder.lock(key)

    def write(self, key: str, pieces: Sequence[Any]) -> None:
        file_bytes = _HEADER_BYTES + size_of(pieces) + SLACK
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
        most_bytes = min(limits.value("cache_bytes"), _MOST_MEMORY_BYTES)
        if size_of(pieces) + SLACK > most_bytes:
            return
        content = concatenated(list(pieces))
        with on_demand.planning:
            self._forget(key)
            self._entries[key] = content
            self._nbytes += content.nbytes + SLACK
            while self._nbytes > most_bytes:
                self._forget(next(iter(self._entries)))

    def lock(self, key: str) -> AbstractContextManager[None]:
        return contextlib.nullcontext()

    def _forget(self, key: str) -> None:
        if key in self._entries:
            self._nbytes -= self._entries.pop(key).nbytes + SLACK


DISK: Cache = _Disk()
MEMORY: Cache = _Memory()


def cache_of(model: Model) -> Cache:
    return DISK if model.is_on_disk else MEMORY


def _digest(key: str, pieces: Sequence[Any]) -> bytes:
    digest = hasher(key.encode())
    for piece in pieces:
        digest.update(memoryview(piece).cast("B"))
    return digest.digest().ljust(_HEADER_BYTES, b"\0")
