"""Pools for microcontrollers: in one pass, and with windows cut to the image, so with no Frame."""

from __future__ import annotations

import abc
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from qrt.compiler.ir import assume
from qrt.compiler.ir.cursors import Cursor, Sizes, cover, past, walk
from qrt.compiler.ir.kernel import Kernel
from qrt.compiler.ir.values import F32, I8, I32, Index, Pointer, Value, next_power_of_two
from qrt.compiler.kernels.elementwise import Sweep
from qrt.compiler.kernels.reduce import largest_or_nan, rounded_mean
from qrt.compiler.kernels.sliding import Sliding
from qrt.compiler.memory.views import View
from qrt.compiler.targets import Isa
from qrt.compiler.targets.portable import with_sign
from qrt.compiler.targets.scalar import Microcontroller

_MOST_UNROLLED_TAPS = 9


@dataclass(eq=False, kw_only=True)
class Pooling(Sliding):
    is_average: bool  # or else the largest

    def sweep(self, isa: Isa) -> Sweep | None:
        return Sweep(self.lowest_cells(), lag=0)

    def emit(self, k: Kernel) -> None:
        assume.contiguous(self.source)
        (_Average if self.is_average else _Largest)(k, self.without_frames()).emit()


class _Emitter(abc.ABC):
    """For each pixel, and then for each block of its channels, it folds the window's cells."""

    def __init__(self, k: Kernel, op: Pooling) -> None:
        assert isinstance(k.isa, Microcontroller)
        self.k, self.isa, self.op, self.size = k, k.isa, op, Sizes(k)
        self.dtype = op.source.dtype
        self.lanes = min(self._most_lanes(), next_power_of_two(op.shape[-1] + 1) // 2)
        self.is_cut = op.window.pads(op.source.shape[1:-1])

    @abc.abstractmethod
    def _most_lanes(self) -> int: ...

    @abc.abstractmethod
    def _identity(self) -> Value: ...

    @abc.abstractmethod
    def _term(self, cell: Value) -> Value: ...

    @abc.abstractmethod
    def _combine(self, a: Value, b: Value) -> Value: ...

    @abc.abstractmethod
    def _result(self, total: Value, cells: Index) -> Value: ...

    def emit(self) -> None:
        k, op, size = self.k, self.op, self.size
        batch, height, width, channels = op.shape
        for image in k.range(0, batch):
            for y in k.range(0, size(height)):
                top, rows = self._inside(0, y)
                for x in k.range(0, size(width)):
                    left, columns = self._inside(1, x)
                    corner = self._blocks(op.source, image, top, left)
                    places = [self._blocks(view, image, y, x) for view in op.views()]
                    steps = [self._stride(op.source, axis) for axis in (1, 2)]
                    for _ in cover(k, size, channels, self.lanes, corner, *places):
                        total = self._fold(corner.pointer, rows, columns, steps)
                        result = self._result(total, rows * columns)
                        op.write(k, result, [place.pointer for place in places])
                        for cursor in corner, *places:
                            cursor.advance(self.lanes)

    def _inside(self, axis: int, output: Index) -> tuple[Index, Index]:
        """Where the window's part inside the image starts, and its length."""
        window, size = self.op.window, self.size
        start = size(window.stride[axis]) * output
        if not self.is_cut[axis]:
            return start, window.size[axis]
        start -= size(window.padding[axis])
        stop = (start + window.size[axis]).minimum(size(self.op.source.shape[axis + 1]))
        return start.maximum(0), stop - start.maximum(0)

    def _stride(self, view: View, axis: int) -> Value:
        return self.size(view.strides[axis] * view.dtype.itemsize)

    def _blocks(self, view: View, image: Index, y: Index, x: Index) -> Cursor:
        """Along a pixel's channels."""
        first = self.k.pointer(view.buffer) + image * view.strides[0] + self.size(view.offset)
        pixel = past(first, self._stride(view, 1) * y + self._stride(view, 2) * x)
        return Cursor(pixel, view.dtype.itemsize)

    def _fold(self, corner: Pointer, rows: Index, columns: Index, steps: Sequence[Value]) -> Value:
        down, window = Cursor(corner, steps[0]), self.op.window
        if not any(self.is_cut) and math.prod(window.size) <= _MOST_UNROLLED_TAPS:
            lines = [Cursor(row, steps[1]) for row in down.take_several(window.size[0])]
            cells = [cell for line in lines for cell in line.take_several(window.size[1])]
            return functools.reduce(self._combine, [self._term(x.load(self.lanes)) for x in cells])
        total = [self._identity()]
        for _ in walk(self.k, rows, down, carry=total):
            across = Cursor(down.take(), steps[1])
            for _ in walk(self.k, columns, across, carry=total):
                total[0] = self._combine(total[0], self._term(across.take().load(self.lanes)))
        return total[0]


class _Average(_Emitter):
    def _most_lanes(self) -> int:
        return self.isa.lanes

    def _identity(self) -> Value:
        return self.k.constant(0, F32 if self.dtype == F32 else I32, self.lanes)

    def _term(self, cell: Value) -> Value:
        return cell if self.dtype == F32 else with_sign(cell, self.dtype).astype(I32)

    def _combine(self, a: Value, b: Value) -> Value:
        return a + b

    def _result(self, total: Value, cells: Index) -> Value:
        return rounded_mean(total, cells).astype(self.dtype)


class _Largest(_Emitter):
    """Bytes are compared as int8. Four of them stay one word, which LLVM would take apart."""

    def _most_lanes(self) -> int:
        return self.isa.compared_bytes if self.dtype.itemsize == 1 else self.isa.lanes

    def _identity(self) -> Value:
        stored = self.op.source.buffer.dtype
        lowest = -math.inf if stored == F32 else np.iinfo(stored).min
        return self._term(self.k.constant(lowest, stored, self.lanes))

    def _term(self, cell: Value) -> Value:
        if self.dtype.itemsize > 1:
            return cell
        signed = with_sign(cell, I8)
        return signed.view(I32) if self.lanes == self.isa.vector_bytes else signed

    def _combine(self, a: Value, b: Value) -> Value:
        if self.dtype.itemsize == 1:
            return self.isa.larger_bytes(a.view(I8), b.view(I8)).view(a.dtype)
        return largest_or_nan(a, b) if self.dtype == F32 else a.maximum(b)

    def _result(self, total: Value, cells: Index) -> Value:
        return total.view(I8) if self.dtype.itemsize == 1 else total
