"""Memory as native kernels see it: buffers, strided views of them, and padded frames."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from qrt.graph import Shape

ALIGNMENT = 64
SLACK = 256
"""A kernel may read this many bytes past a buffer, so that its last load is a whole vector.
It never writes there. Users' arrays and mapped files, which have no slack, are copied."""


@dataclass(eq=False)
class Buffer:
    """An 8-bit buffer may hold its values with the other sign, offset by 128 (see `with_sign`)."""

    dtype: np.dtype
    size: int
    data: np.ndarray | None = None  # a constant or state; all others live in the arena
    in_place: bool = False  # `data` is used where it lies, without slack, so reads must be exact
    is_state: bool = False  # it outlasts a run

    @classmethod
    def state(cls, data: np.ndarray) -> Buffer:
        return cls(data.dtype, data.size, data, in_place=True, is_state=True)

    @classmethod
    def of(cls, data: np.ndarray) -> Buffer:
        return cls(data.dtype, data.size, data)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


def allocate(nbytes: int) -> np.ndarray:
    """Zeroed bytes on a cache line's edge, with slack behind them."""
    block = np.zeros(nbytes + ALIGNMENT + SLACK, np.uint8)
    start = -block.ctypes.data % ALIGNMENT
    return block[start : start + nbytes]


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True)
class View:
    """A tensor within a buffer. Strides and the offset count elements."""

    buffer: Buffer
    dtype: np.dtype
    shape: Shape
    strides: tuple[int, ...]
    offset: int = 0

    @classmethod
    def new(cls, dtype: np.dtype, shape: Sequence[int]) -> View:
        return cls.whole(Buffer(dtype, math.prod(shape)), shape)

    @classmethod
    def of(cls, data: np.ndarray) -> View:
        return cls.whole(Buffer.of(data), data.shape)

    @classmethod
    def whole(cls, buffer: Buffer, shape: Sequence[int]) -> View:
        return cls(buffer, buffer.dtype, tuple(shape), dense_strides(shape))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_dense(self) -> bool:
        pairs = zip(self.shape, self.strides, dense_strides(self.shape))
        return all(size == 1 or stride == dense for size, stride, dense in pairs)

    @property
    def is_whole(self) -> bool:
        return self.is_dense and self.size == self.buffer.size

    @property
    def streams(self) -> bool:
        """Whether its last axis is one vector load, or one broadcast."""
        return self.shape[-1:] in ((), (1,)) or self.strides[-1] in (0, 1)

    def broadcast_to(self, shape: Shape) -> View:
        own = (0 if size == 1 else stride for size, stride in zip(self.shape, self.strides))
        return replace(self, shape=shape, strides=(0,) * (len(shape) - len(self.shape)) + (*own,))

    def transpose(self, axes: Sequence[int]) -> View:
        shape, strides = (tuple(old[axis] for axis in axes) for old in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def narrow(self, axis: int, start: int, count: int, step: int = 1) -> View:
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = count, strides[axis] * step
        offset = self.offset + start * self.strides[axis]
        return replace(self, shape=tuple(shape), strides=tuple(strides), offset=offset)

    def reshape(self, shape: Sequence[int]) -> View | None:
        """None if it would take a copy."""
        sizes, (steps,) = merge_axes(self.shape, [self.strides])
        strides: list[int] = []
        left = step = 1
        for size in reversed(shape):
            if left == 1 and size > 1:
                left, step = sizes.pop(), steps.pop()
            if left % size:
                return None
            strides.insert(0, step)
            left, step = left // size, step * size
        return replace(self, shape=tuple(shape), strides=tuple(strides))

    def regrouped(self, *shape: int) -> View:
        """A reshape that is known to need no copy."""
        view = self.reshape(shape)
        assert view is not None
        return view


def merge_axes(
    shape: Shape, all_strides: Sequence[Sequence[int]]
) -> tuple[list[int], list[list[int]]]:
    """The fewest axes that walk several views of one shape in the same order."""
    sizes: list[int] = []
    merged: list[list[int]] = [[] for _ in all_strides]
    for axis, size in enumerate(shape):
        if size == 1:
            continue
        pairs = list(zip(merged, all_strides))
        if sizes and all(new[-1] == old[axis] * size for new, old in pairs):
            size *= sizes.pop()
            for new in merged:
                new.pop()
        sizes.append(size)
        for new, old in pairs:
            new.append(old[axis])
    return sizes, merged


@dataclass(frozen=True)
class Frame:
    """NHWC images inside a constant border, so that a window needs no bounds checks.

    With several `phases`, each row is stored as that many planes, of every so-manieth pixel:
    a kernel with that stride then reads neighbours.
    """

    buffer: Buffer
    dtype: np.dtype
    shape: Shape  # without the border
    top: int
    left: int
    rows: int  # with the border
    plane_pixels: int
    phases: int
    fill: float

    @classmethod
    def around(
        cls, images: View, before: Shape, extent: Shape, fill: float, phases: int = 1
    ) -> Frame:
        """`before` is the border above and to the left, `extent` the least size with it."""
        batch, height, width, channels = images.shape
        rows, columns = max(extent[0], before[0] + height), max(extent[1], before[1] + width)
        plane_pixels = -(-columns // phases)
        buffer = Buffer(images.dtype, batch * rows * phases * plane_pixels * channels)
        top, left = before
        return cls(buffer, images.dtype, images.shape, top, left, rows, plane_pixels, phases, fill)

    @property
    def planes(self) -> View:
        """Everything, as [batch, row, phase, pixel, channel]."""
        shape = (self.shape[0], self.rows, self.phases, self.plane_pixels, self.shape[3])
        return View(self.buffer, self.dtype, shape, dense_strides(shape))

    def interior(self, first: int) -> View:
        """The images' columns first, first + phases, and so on."""
        batch, height, width, channels = self.shape
        image, row, plane, pixel, _ = self.planes.strides
        column, phase = divmod(self.left + first, self.phases)
        shape = (batch, height, len(range(first, width, self.phases)), channels)
        offset = self.top * row + phase * plane + column * pixel
        return View(self.buffer, self.dtype, shape, (image, row, pixel, 1), offset)
