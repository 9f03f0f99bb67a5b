"""A list that waits on disk, so that memory does not grow with a recording or a data set."""

from __future__ import annotations

import array
import os
import pickle
import weakref
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import IO, Any, Generic, TypeVar

from qrt.writing import temporary_file

T = TypeVar("T")


class Spool(Generic[T]):
    """All but the newest item are in a temporary file, so a single item needs none."""

    def __init__(self, items: Iterable[T] = (), folder: Path | None = None) -> None:
        self._folder = folder
        self._offsets = array.array("q")
        self._newest: list[T] = []
        self.extend(items)

    def append(self, item: T) -> None:
        for older in self._newest:
            offset = self._file.seek(0, os.SEEK_END)
            pickle.dump(older, self._file, pickle.HIGHEST_PROTOCOL)
            self._file.flush()
            self._offsets.append(offset)
        self._newest = [item]

    def extend(self, items: Iterable[T]) -> None:
        for item in items:
            self.append(item)

    def __len__(self) -> int:
        return len(self._offsets) + len(self._newest)

    def __getitem__(self, position: int) -> T:
        """Counted from the start."""
        if position >= len(self._offsets):
            return self._newest[position - len(self._offsets)]
        self._file.seek(self._offsets[position])
        return pickle.load(self._file)

    def __iter__(self) -> Iterator[T]:
        return (self[position] for position in range(len(self)))

    def __reduce__(self) -> tuple[Any, ...]:
        """A cluster sends the items, and the receiver spools them again."""
        return Spool, (), None, iter(self)

    @cached_property
    def _file(self) -> IO[bytes]:
        file = temporary_file(self._folder)
        # Only the raw file is closed: a flush that has failed once would fail again.
        weakref.finalize(self, file.raw.close)
        return file
