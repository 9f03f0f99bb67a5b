"""Sequences of arrays in a temporary file, so that memory does not grow with their number."""

from __future__ import annotations

import io
import os
import pickle
from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import Any

from qrt.writing import temporary_file


class Store:
    """The file has no name, so it goes when the process does, however that ends."""

    def __init__(self, *, in_memory: bool = False) -> None:
        self._file = io.BytesIO() if in_memory else temporary_file()
        self._offsets: dict[Hashable, list[int]] = defaultdict(list)

    def append(self, key: Hashable, value: Any) -> None:
        self._offsets[key].append(self._file.seek(0, os.SEEK_END))
        pickle.dump(value, self._file, pickle.HIGHEST_PROTOCOL)

    def read(self, key: Hashable, position: int) -> Any:
        self._file.seek(self._offsets[key][position])
        return pickle.load(self._file)

    def each(self, key: Hashable) -> Iterator[Any]:
        return (self.read(key, position) for position in range(len(self._offsets[key])))

    def __contains__(self, key: Hashable) -> bool:
        return key in self._offsets

    def close(self) -> None:
        self._file.close()
