"""Arrays whose shapes are live extents of a plan."""

from __future__ import annotations

import functools
import operator

import numpy as np

from qrt.bundle.image import Place
from qrt.graph import Shape
from qrt.runtime import copying
from qrt.runtime.linker import Linked

_VIEWS_KEPT = 512  # Slicing takes longer than copying a small array.


class LiveArray:
    """An array at full capacity, with the table that says how much of it is in use."""

    def __init__(self, linked: Linked, place: Place) -> None:
        array = linked.array(place)
        self.ndim, self.dtype = array.ndim, array.dtype
        self._slots = {axis: at for axis, at in enumerate(place.slots) if at is not None}
        self._extents = linked.extents.data  # A memoryview is quicker to index than an array.
        self._sizes_in_table = operator.itemgetter(*self._slots.values())
        self._sizes_in_shape = operator.itemgetter(*self._slots)
        view = functools.partial(_leading_part, array, tuple(self._slots))
        self._view = functools.lru_cache(_VIEWS_KEPT)(view)

    @property
    def shape(self) -> Shape:
        return self.live().shape

    def live(self) -> np.ndarray:
        return self._view(self._sizes_in_table(self._extents))

    def part(self, shape: Shape) -> np.ndarray:
        """Where a value of that shape would lie."""
        return self._view(self._sizes_in_shape(shape))

    def copy(self) -> np.ndarray:
        return copying.copy(self._view(self._sizes_in_table(self._extents)))

    def __setitem__(self, everything: object, value: np.ndarray) -> None:
        """`x[...] = value`, as for an array. It takes the value's shape, which must fit."""
        shape = value.shape
        for axis, at in self._slots.items():
            self._extents[at] = shape[axis]
        if (part := self._view(self._sizes_in_shape(shape))) is not value:
            part[...] = value


def _leading_part(array: np.ndarray, axes: Shape, sizes: int | Shape) -> np.ndarray:
    """One size stands alone, as `itemgetter` gives it."""
    ends = dict(zip(axes, sizes if isinstance(sizes, tuple) else [sizes]))
    return array[tuple([slice(ends.get(axis)) for axis in range(array.ndim)])]


def array_at(linked: Linked, place: Place) -> np.ndarray | LiveArray:
    return LiveArray(linked, place) if place.slots else linked.array(place)
