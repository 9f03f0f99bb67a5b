"""How far a result may lie over a source that nothing reads afterwards."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from qrt.compiler.memory.views import Buffer, Frame, View


class Sweep(NamedTuple):
    """An Op's promise to go through its pixels in row-major order.

    Pixels are the places along all the axes of its result but the last. Once it stores to pixel p,
    it loads nothing more for the pixels before p - `lag`, in its main loop or in its epilogue.
    """

    source: View  # the lowest element that it loads for each pixel, in any shape of that size
    lag: int  # one less than a tile's pixels, or than the pixels of a tall tile's rows
    # Whether it sweeps once for each group of channels, and then needs only those of its source.
    by_channels: bool = False


class Overlap(NamedTuple):
    """`result` may start `lead` bytes or more below `source`, by a multiple of `period`."""

    result: Buffer
    source: Buffer
    lead: int
    period: int = 1


class Stretches(NamedTuple):
    """The bytes of a buffer that an Op touches at each of its turns."""

    buffer: Buffer
    starts: np.ndarray
    ends: np.ndarray

    @classmethod
    def by_element(cls, place: View | Frame) -> Stretches:
        starts = _offsets(place).ravel()
        return cls(place.buffer, starts, starts + place.dtype.itemsize)

    @classmethod
    def by_pixel(cls, place: View | Frame) -> Stretches:
        offsets = _offsets(place).reshape(-1, place.shape[-1])
        return cls(place.buffer, offsets.min(1), offsets.max(1) + place.dtype.itemsize)


def _offsets(place: View | Frame) -> np.ndarray:
    """Of each element, in bytes."""
    if isinstance(place, Frame):
        _, height, width, _ = place.shape
        pixel, phase = np.divmod(place.left + np.arange(width), place.phases)
        return _offsets(place.planes)[:, place.top : place.top + height, phase, pixel]
    steps = (np.arange(size) * stride for size, stride in zip(place.shape, place.strides))
    return functools.reduce(np.add.outer, steps, np.array(place.offset)) * place.dtype.itemsize


def overlaps(
    stores: Sequence[Stretches], loads: Sequence[Stretches], lag: int, period: int = 1
) -> Iterator[Overlap]:
    """Those under which no store reaches what is still to be loaded, `lag` turns back or later."""
    for source in dict.fromkeys(load.buffer for load in loads):
        starts = np.min([load.starts for load in loads if load.buffer is source], axis=0)
        from_here_on = np.minimum.accumulate(starts[::-1])[::-1].clip(min=0)
        needed = from_here_on[(np.arange(len(starts)) - lag).clip(min=0)]
        for result in dict.fromkeys(store.buffer for store in stores):
            lead = max(int((x.ends - needed).max()) for x in stores if x.buffer is result)
            yield Overlap(result, source, lead, period)
