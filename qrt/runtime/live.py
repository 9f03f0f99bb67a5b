"""Arrays whose shapes are live extents of a plan."""

from __future__ import annotations

import numpy as np

from qrt.image.image import Place
from qrt.image.linker import Linked

_WHOLE = slice(None)


class LiveArray:
    """An array at full capacity, with the table that says how much of it is in use."""

    def __init__(self, linked: Linked, place: Place) -> None:
        self._array, self._slots = linked.array(place), place.slots
        self._extents = linked.extents.data  # A memoryview is quicker to index than an array.

    def live(self) -> np.ndarray:
        extents = self._extents
        return self._array[
            tuple([_WHOLE if at is None else slice(extents[at]) for at in self._slots])
        ]

    def copy(self) -> np.ndarray:
        return self.live().copy()

    def write(self, value: np.ndarray) -> None:
        """Of a shape within the capacities, which becomes its own."""
        self._array[tuple(map(slice, value.shape))] = value
        for at, size in zip(self._slots, value.shape):
            if at is not None:
                self._extents[at] = size

    def __setitem__(self, everything: object, value: np.ndarray) -> None:
        """So that `x[...] = value` serves an array and a LiveArray alike."""
        self.write(value)


def array_at(linked: Linked, place: Place) -> np.ndarray | LiveArray:
    return LiveArray(linked, place) if place.slots else linked.array(place)
