"""A model's packed weights and other large constants, each stored once.

An entry is keyed by its source's bytes and by its layout. So operators, shapes, signatures,
Executors and processes that need the same one share it. Entries lie in segments: each plan adds one
with whatever was new to it. A catalog says where each entry is.
"""

from __future__ import annotations

import json
import weakref
from collections.abc import Callable

import numpy as np

from qrt.bundle.cache import MEMORY, Cache
from qrt.bundle.keys import code_key, key_of
from qrt.bundle.spaces import aligned, allocate

Location = tuple[str, int, int]
"""A segment's name, an offset in it, and a size in bytes."""

_MOST_CATALOG_ENTRIES = 1 << 16


class Pool:
    """Segments stay in memory for as long as a plan uses them. Hold the planning lock to add."""

    def __init__(self, model_key: str | None, cache: Cache = MEMORY) -> None:
        """Without a key, nothing goes to the cache."""
        self._cache = cache
        self._catalog_key = model_key and key_of("catalog", model_key, code_key())
        self._catalog: dict[str, Location] = {}
        self._segments: weakref.WeakValueDictionary[str, np.ndarray] = weakref.WeakValueDictionary()
        self._new: dict[str, np.ndarray] = {}
        self._reused: dict[str, np.ndarray] = {}

    def segment(self, name: str) -> np.ndarray | None:
        """None if it is neither in memory nor whole in the cache."""
        found = self._segments.get(name)
        if found is None and self._catalog_key and (found := self._cache.read(name)) is not None:
            self._segments[name] = found
        return found

    def begin(self) -> None:
        """Start on the constants of one plan, knowing what other processes have stored."""
        self._new, self._reused = {}, {}
        if self._catalog_key and (stored := self._cache.read(self._catalog_key)) is not None:
            listed = json.loads(stored.tobytes())
            self._catalog = {key: tuple(place) for key, place in listed.items()} | self._catalog

    def add(
        self,
        source: np.ndarray,
        layout: str = "",
        fold: Callable[[np.ndarray], np.ndarray] = np.ascontiguousarray,
    ) -> str:
        """The key of `fold(source)`, which is computed only if the pool lacks it."""
        key = key_of(source, layout)
        if key in self._new:
            return key
        if key in self._catalog and (segment := self.segment(self._catalog[key][0])) is not None:
            self._reused[self._catalog[key][0]] = segment
        else:
            self._new[key] = np.ascontiguousarray(fold(source)).reshape(-1).view(np.uint8)
        return key

    def finish(self) -> dict[str, np.ndarray]:
        """Put what is new in a segment. It gives the segments that the plan must now hold."""
        new, segments, self._new, self._reused = self._new, self._reused, {}, {}
        if not new:
            return segments
        name, pieces, size = key_of("segment", code_key(), *new), [], 0
        for key, data in new.items():
            self._catalog.pop(key, None)
            self._catalog[key] = name, size, data.nbytes
            pieces += [data, np.zeros(aligned(data.nbytes) - data.nbytes, np.uint8)]
            size += aligned(data.nbytes)
        self._catalog = dict(list(self._catalog.items())[-_MOST_CATALOG_ENTRIES:])
        if self._catalog_key:
            self._cache.write(name, pieces)
            self._cache.write(self._catalog_key, [json.dumps(self._catalog).encode()])
        if (segment := self.segment(name)) is None:
            segment = self._segments[name] = np.concatenate(pieces, out=allocate(size))
        return segments | {name: segment}

    def location(self, key: str) -> Location:
        return self._catalog[key]


_pools: weakref.WeakValueDictionary[tuple[str, Cache], Pool] = weakref.WeakValueDictionary()


def pool_of(model_key: str | None, cache: Cache) -> Pool:
    """The one that this process has for the model."""
    return (
        _pools.setdefault((model_key, cache), Pool(model_key, cache)) if model_key else Pool(None)
    )
