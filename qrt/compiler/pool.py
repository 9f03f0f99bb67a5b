"""One plan's packed weights and other large constants, each stored once.

A constant is keyed by its source's bytes and by its layout. Those that the Store lacks make a new
segment.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from qrt.bundle.keys import key_of
from qrt.bundle.store import Location, Store


class Pool:
    def __init__(self, store: Store) -> None:
        self._store, self._catalog = store, store.catalog()
        self._new: dict[str, np.ndarray] = {}
        self.locations: dict[str, Location] = {}  # by key
        self.segments: dict[str, np.ndarray] = {}  # which the plan must hold

    def add(
        self,
        source: np.ndarray,
        layout: str = "",
        fold: Callable[[np.ndarray], np.ndarray] = np.ascontiguousarray,
    ) -> str:
        """The key of `fold(source)`, which is computed only if no segment has it."""
        key = key_of(source, layout)
        if key in self._new:
            return key
        location = self._catalog.get(key)
        if location and (segment := self._store.segment(location[0])) is not None:
            self.locations[key], self.segments[location[0]] = location, segment
        else:
            self._new[key] = np.ascontiguousarray(fold(source)).reshape(-1).view(np.uint8)
        return key

    def finish(self) -> None:
        """Give what is new its location."""
        if self._new:
            name, segment, locations = self._store.add_segment(self._new)
            self.segments[name] = segment
            self.locations |= locations
            self._new = {}
