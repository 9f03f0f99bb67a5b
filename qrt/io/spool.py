"""A list that waits on disk, so that the results of a long recording take bounded memory."""

from __future__ import annotations

import os
import pickle
import weakref
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import IO, Any, Generic, TypeVar

from qrt.writing import temporary_file

T = TypeVar("T")


class Spool(Generic[T]):
    """All but the newest item are in a temporary file, so a single item needs none."""

    def __init__(self, items: Iterable[T] = ()) -> None:
        self._count = 0
        self._newest: list[T] = []
        self.extend(items)

    def append(self, item: T) -> None:
        for older in self._newest:
            self._file.seek(0, os.SEEK_END)
            pickle.dump(older, self._file)
            self._file.flush()
        self._newest = [item]
        self._count += 1

    def extend(self, items: Iterable[T]) -> None:
        for item in items:
            self.append(item)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[T]:
        offset = 0
        for _ in range(self._count - 1):
            self._file.seek(offset)
            item, offset = pickle.load(self._file), self._file.tell()
            yield item
        yield from self._newest

    def __reduce__(self) -> tuple[Any, ...]:
        """A cluster sends the items, and the receiver spools them again."""
        return Spool, (), None, iter(self)

    @cached_property
    def _file(self) -> IO[bytes]:
        file = temporary_file()
        # Only the raw file is closed: a flush that has failed once would fail again.
        weakref.finalize(self, file.raw.close)
        return file
