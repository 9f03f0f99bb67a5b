"""Memory as a plan sees it: buffers, strided views of them, and padded frames."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from qrt.bundle.spaces import Space
from qrt.graph import Shape
from qrt.graph.extents import (
    Size,
    Undecided,
    bounds,
    capacities,
    capacity,
    is_live,
    maximum,
    same,
)


def ceil_div(size: Size, divisor: int) -> Size:
    return (size + (divisor - 1)) // divisor


@dataclass(eq=False)
class Buffer:
    """An 8-bit buffer may hold its values with the other sign, offset by 128 (see `with_sign`).

    One of HALF holds floats that were rounded as they were stored. Only products read it.
    """

    dtype: np.dtype
    size: int
    space: Space = Space.ARENA
    data: np.ndarray | None = None  # of a constant
    name: str = ""  # of state and external buffers, and a folded constant's key in the pool

    @classmethod
    def of(cls, data: np.ndarray) -> Buffer:
        return cls(data.dtype, data.size, Space.CONSTANT, data)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_state(self) -> bool:
        return self.space is Space.STATE

    @property
    def outlasts_the_run(self) -> bool:
        """Writing it is an effect, even if no step reads it."""
        return self.space in (Space.STATE, Space.EXTERNAL)


def dense_strides(shape: Sequence[Size]) -> tuple[Size, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True)
class View:
    """A tensor within a buffer. Strides and the offset count elements.

    Its sizes and its offset may be live extents. A kernel may then touch any element within the
    capacities, and what lies past a live extent is garbage.
    """

    buffer: Buffer
    dtype: np.dtype
    shape: Shape
    strides: tuple[int, ...]
    offset: int = 0

    @classmethod
    def new(cls, dtype: np.dtype, shape: Sequence[int]) -> View:
        return cls.whole(Buffer(dtype, math.prod(capacities(shape))), shape)

    @classmethod
    def of(cls, data: np.ndarray) -> View:
        return cls.whole(Buffer.of(data), data.shape)

    @classmethod
    def whole(cls, buffer: Buffer, shape: Sequence[int]) -> View:
        return cls(buffer, buffer.dtype, tuple(shape), dense_strides(capacities(shape)))

    @classmethod
    def named(cls, space: Space, name: str, dtype: np.dtype, shape: Sequence[int]) -> View:
        return cls.whole(Buffer(dtype, math.prod(capacities(shape)), space, name=name), shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def capacity(self) -> int:
        return math.prod(capacities(self.shape))

    @property
    def is_live(self) -> bool:
        return is_live((*self.shape, self.offset))

    @property
    def is_constant(self) -> bool:
        """Whether all its values are known while planning."""
        return self.buffer.data is not None and not is_live(
            (*self.without_repeats().shape, self.offset)
        )

    def values(self) -> np.ndarray:
        """Of a constant."""
        data = self.buffer.data
        assert data is not None
        if self.is_whole:
            return data.reshape(self.shape).view(self.dtype)
        strides = [stride * data.itemsize for stride in self.strides]
        memory = np.ascontiguousarray(data)
        return np.ndarray(self.shape, self.dtype, memory, self.offset * data.itemsize, strides)

    @property
    def is_dense(self) -> bool:
        """Row-major, with no gaps but those past its live extents."""
        return self.is_dense_from(0)

    def is_dense_from(self, axis: int) -> bool:
        sizes = capacities(self.shape[axis:])
        pairs = zip(sizes, self.strides[axis:], dense_strides(sizes))
        return all(size == 1 or stride == dense for size, stride, dense in pairs)

    def repeats_from(self, axis: int) -> bool:
        """Whether it broadcasts along that axis or a later one."""
        pairs = zip(capacities(self.shape[axis:]), self.strides[axis:])
        return any(size > 1 and stride == 0 for size, stride in pairs)

    def is_contiguous_along(self, axis: int) -> bool:
        """The stride of an axis of size 1 means nothing."""
        return self.strides[axis] == 1 or capacity(self.shape[axis]) == 1

    @property
    def is_contiguous_either_way(self) -> bool:
        """Of matrices: along their rows, or along their columns."""
        return self.is_contiguous_along(-1) or self.is_contiguous_along(-2)

    @property
    def is_whole(self) -> bool:
        return self.is_dense and self.capacity == self.buffer.size and same(self.offset, 0)

    @property
    def streams(self) -> bool:
        """Whether its last axis is one vector load, or one broadcast."""
        return self.shape[-1:] in ((), (1,)) or self.strides[-1] in (0, 1)

    @property
    def fits(self) -> bool:
        """Whether all that lies within its capacities is inside its buffer."""
        if not self.is_live:
            return True
        first, last = bounds(self.offset)
        for size, stride in zip(capacities(self.shape), self.strides):
            reach = max(size - 1, 0) * stride
            first, last = first + min(reach, 0), last + max(reach, 0)
        return first >= 0 and last < self.buffer.size

    def broadcast_to(self, shape: Shape) -> View:
        own = (
            0 if capacity(size) == 1 else stride for size, stride in zip(self.shape, self.strides)
        )
        return replace(self, shape=shape, strides=(0,) * (len(shape) - len(self.shape)) + (*own,))

    def without_repeats(self) -> View:
        """With size 1 on each axis that it broadcasts along."""
        sizes = (size if stride else 1 for size, stride in zip(self.shape, self.strides))
        return replace(self, shape=tuple(sizes))

    def transpose(self, axes: Sequence[int]) -> View:
        shape, strides = (tuple(old[axis] for axis in axes) for old in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def swap_last_axes(self) -> View:
        rank = len(self.shape)
        return self.transpose((*range(rank - 2), rank - 1, rank - 2))

    def first_column(self) -> View:
        """Without its last axis."""
        return replace(self, shape=self.shape[:-1], strides=self.strides[:-1])

    def narrow(self, axis: int, start: int, count: int, step: int = 1) -> View:
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = count, strides[axis] * step
        offset = self.offset + start * self.strides[axis]
        return replace(self, shape=tuple(shape), strides=tuple(strides), offset=offset)

    def reshape(self, shape: Sequence[int]) -> View | None:
        """None if it would take a copy."""
        if not self.capacity:  # It has no element to find, so any strides will do.
            return replace(self, shape=tuple(shape), strides=dense_strides(capacities(shape)))
        runs, (run_strides,) = merge_axes(self.shape, [self.strides])
        strides: list[int] = []
        left: Size = 1  # of the run of elements that is being split into axes
        stride: Size = 1
        for size in reversed(shape):
            if size != 1 and left == 1 and runs:
                left, stride = runs.pop(), run_strides.pop()
            if (size != 1 and is_live([stride])) or (left := _quotient(left, size)) is None:
                return None
            strides.insert(0, capacity(stride))
            stride = stride * size
        view = replace(self, shape=tuple(shape), strides=tuple(strides))
        return view if left == 1 and not runs and (view.fits or not self.fits) else None

    def regrouped(self, *shape: int) -> View:
        """A reshape that needs no copy, unless live extents stand in its way."""
        view = self.reshape(shape)
        if view is None and (self.is_live or is_live(shape)):
            raise Undecided
        assert view is not None
        return view


def _quotient(size: Size, divisor: Size) -> Size | None:
    """None unless the division leaves no remainder in any run."""
    try:
        quotient = size // divisor
    except Undecided:
        return None
    return quotient if quotient * divisor == size else None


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

    With several `phases`, each row is stored as that many planes, and pixel x lies in plane
    x % phases. A kernel whose horizontal stride is `phases` then reads adjacent pixels.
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
    is_band: bool = False  # some rows of a taller frame, whose border is drawn once for all

    @classmethod
    def around(
        cls, images: View, before: Shape, extent: Shape, fill: float, phases: int = 1
    ) -> Frame:
        """`before` is the border above and to the left, `extent` the least size with it."""
        batch, height, width, channels = images.shape
        top, left = before
        rows = maximum(extent[0], top + height)
        plane_pixels = ceil_div(maximum(extent[1], left + width), phases)
        buffer = View.new(images.dtype, (batch, rows, phases, plane_pixels, channels)).buffer
        return cls(buffer, images.dtype, images.shape, top, left, rows, plane_pixels, phases, fill)

    @property
    def is_live(self) -> bool:
        return is_live(self.shape[1:])

    @functools.cached_property
    def planes(self) -> View:
        """Everything, as [batch, row, phase, pixel, channel]."""
        shape = (self.shape[0], self.rows, self.phases, self.plane_pixels, self.shape[3])
        return replace(View.whole(self.buffer, shape), dtype=self.dtype)

    def interior(self) -> View:
        """The images, of a frame that has one phase."""
        image, row, _, pixel, _ = self.planes.strides
        offset = self.top * row + self.left * pixel
        return View(self.buffer, self.dtype, self.shape, (image, row, pixel, 1), offset)
