"""Arrays whose shapes are live extents of a plan."""

from __future__ import annotations

import numpy as np

from qrt.bundle.image import Place
from qrt.graph import Shape
from qrt.runtime.linker import Linked

_WHOLE = slice(None)


class LiveArray:
    """An array at full capacity, with the table that says how much of it is in use."""

    def __init__(self, linked: Linked, place: Place) -> None:
        self._array = linked.array(place)
        self.ndim, self.dtype = self._array.ndim, self._array.dtype
        self._live_axes = [(axis, at) for axis, at in enumerate(place.slots) if at is not None]
        self._extents = linked.extents.data  # A memoryview is quicker to index than an array.
        self._subscript = [_WHOLE] * (self._live_axes[-1][0] + 1)

    @property
    def shape(self) -> Shape:
        return self.live().shape

    def live(self) -> np.ndarray:
        subscript = self._subscript
        for axis, at in self._live_axes:
            subscript[axis] = slice(self._extents[at])
        return self._array[tuple(subscript)]

    def part(self, shape: Shape) -> np.ndarray:
        """Where a value of that shape would lie."""
        subscript = self._subscript
        for axis, _ in self._live_axes:
            subscript[axis] = slice(shape[axis])
        return self._array[tuple(subscript)]

    def copy(self) -> np.ndarray:
        return self.live().copy()

    def __setitem__(self, everything: object, value: np.ndarray) -> None:
        """`x[...] = value`, as for an array. It takes the value's shape, which must fit."""
        shape, subscript = value.shape, self._subscript
        for axis, at in self._live_axes:
            self._extents[at] = size = shape[axis]
            subscript[axis] = slice(size)
        self._array[tuple(subscript)] = value


def array_at(linked: Linked, place: Place) -> np.ndarray | LiveArray:
    return LiveArray(linked, place) if place.slots else linked.array(place)
