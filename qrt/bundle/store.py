"""What is kept of one model's compiles: its Bundles, and the segments that they share.

A catalog says where each packed constant lies. So operators, shapes, signatures, Executors and
processes that need the same one share it.
"""

from __future__ import annotations

import json
import weakref
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext

import numpy as np

from qrt.bundle import sections
from qrt.bundle.bundle import Bundle
from qrt.bundle.cache import MEMORY, Cache
from qrt.bundle.keys import code_key, key_of
from qrt.bundle.spaces import aligned

Location = tuple[str, int]
"""A segment's name, and an offset in it."""

_MOST_CATALOG_ENTRIES = 1 << 16


class Store:
    """Bundles and segments stay in memory for as long as a plan uses them."""

    def __init__(self, model_key: str | None = None, cache: Cache = MEMORY) -> None:
        """Without a key, no Bundle or segment goes to the cache."""
        self.cache = cache
        self._key = model_key and key_of("catalog", model_key, code_key())
        self._catalog: dict[str, Location] = {}
        self._segments: weakref.WeakValueDictionary[str, np.ndarray] = weakref.WeakValueDictionary()
        self._bundles: weakref.WeakValueDictionary[str, Bundle] = weakref.WeakValueDictionary()

    def bundle(self, key: str) -> Bundle | None:
        found = self._bundles.get(key)
        if found is None and (content := self.cache.read(key)) is not None:
            found = Bundle.read(content, self.segment)
        return found and self._bundles.setdefault(key, found)

    def lock(self, key: str | None) -> AbstractContextManager[None]:
        """Held to compile a Bundle, so that processes that start together do so once."""
        return self.cache.lock(key) if key else nullcontext()

    def add_bundle(self, key: str, bundle: Bundle) -> None:
        self.cache.write(key, bundle.pieces())
        self._bundles[key] = bundle

    def segment(self, name: str) -> np.ndarray | None:
        """None if it is neither in memory nor whole in the cache."""
        found = self._segments.get(name)
        if found is None and self._key and (found := self.cache.read(name)) is not None:
            self._segments[name] = found
        return found

    def catalog(self) -> Mapping[str, Location]:
        """By each constant's key, with those that other processes have added."""
        if self._key and (stored := self.cache.read(self._key)) is not None:
            listed = json.loads(stored.tobytes())
            self._catalog = {key: tuple(place) for key, place in listed.items()} | self._catalog
        return self._catalog

    def add_segment(
        self, constants: Mapping[str, np.ndarray]
    ) -> tuple[str, np.ndarray, dict[str, Location]]:
        """Its name, its bytes, and where each of the constants lies."""
        name = key_of("segment", self._key, *constants)
        pieces, locations, size = [], {}, 0
        for key, data in constants.items():
            self._catalog.pop(key, None)  # so that it counts as the newest
            locations[key] = name, size
            pieces += sections.padded([data])
            size += aligned(data.nbytes)
        self._catalog = dict([*self._catalog.items(), *locations.items()][-_MOST_CATALOG_ENTRIES:])
        if self._key:
            self.cache.write(name, pieces)
            self.cache.write(self._key, [json.dumps(self._catalog).encode()])
        if (segment := self.segment(name)) is None:
            segment = self._segments[name] = sections.concatenated(pieces)
        return name, segment, locations


_stores: weakref.WeakValueDictionary[tuple[str, Cache], Store] = weakref.WeakValueDictionary()


def store_of(model_key: str | None, cache: Cache) -> Store:
    """The one that this process has for the model."""
    store = Store(model_key, cache)
    return _stores.setdefault((model_key, cache), store) if model_key else store
