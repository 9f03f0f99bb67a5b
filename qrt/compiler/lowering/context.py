"""What lowering rules are written with: maps, copies, reshapes, concatenations and padding."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from qrt.compiler.ir import expression as expressions
from qrt.compiler.ir.expression import Expression, apply
from qrt.compiler.ir.kernel import Kernel, Routine
from qrt.compiler.ir.tile import fill_border, has_border_step
from qrt.compiler.ir.values import HALF, I8, I32, I64, U8, Value
from qrt.compiler.kernels import elementwise
from qrt.compiler.kernels.copy import Copy
from qrt.compiler.kernels.elementwise import Map
from qrt.compiler.lowering.recorder import Recorder
from qrt.compiler.lowering.reusable import Definition, Padding
from qrt.compiler.lowering.rules import NATIVE_TYPES, require
from qrt.compiler.memory.views import Buffer, Frame, View, dense_strides, merge_axes
from qrt.graph import Shape
from qrt.graph.extents import Size, capacities, capacity, is_live

# A huge dilation would make a frame that is nearly all border.
_MOST_FRAME_GROWTH, _ANY_FRAME_ELEMENTS = 8, 2**20


class Lowering(Recorder):
    """Each method adds whatever steps it needs, and gives Views of their results."""

    def stored_type(self, dtype: np.dtype) -> np.dtype:
        """Between kernels, 8-bit values have the sign that the dot product takes."""
        return self.isa.byte_type if dtype in (U8, I8) else dtype

    def new(self, dtype: np.dtype, shape: Sequence[int]) -> View:
        return replace(View.new(self.stored_type(dtype), shape), dtype=dtype)

    def routine(self, body: Callable[..., None], inputs: list[View], outputs: list[View]) -> None:
        self.add(Routine(body, inputs, outputs))

    def write(self, expression: Expression, target: View | Frame) -> None:
        self.add(Map(expression=expression, destinations=[target]))

    def compute(self, expression: Expression) -> View:
        """Evaluate an expression, whose views must have one shape, into a new buffer."""
        result = self.new(expression.dtype, expressions.views(expression)[0].shape)
        self.write(expression, result)
        self.reusable.definitions[result.buffer] = Definition(result, expression, self.operator)
        return result

    def map(
        self, function: Callable[..., Value], dtype: np.dtype, *operands: View, cost: int = 2
    ) -> View:
        """A function of operands that broadcast."""
        return self.compute(apply(function, dtype, *self.broadcast(*operands), cost=cost))

    def map_to_pair(self, function: Callable[..., Sequence[Value]], *operands: View) -> list[View]:
        """A long function with two int32 results, such as a multiplier and its shift."""

        def packed(k: Kernel, *values: Value) -> Value:
            low, high = function(*values)
            return low & 0xFFFFFFFF | high << 32

        both = self.map(packed, I64, *operands, cost=150)
        return [
            self.map(lambda k, both: both.astype(I32), I32, both),
            self.map(lambda k, both: (both >> 32).astype(I32), I32, both),
        ]

    def load_state(self, state: View, *shape: int) -> View:
        """A copy of a variable tensor's present value, with the sign that kernels prefer."""
        require(state.buffer.is_state)
        copy = self.new(state.dtype, shape)
        self.add(Copy(state.regrouped(*shape), copy))
        return copy

    def store_state(self, value: View, state: View) -> None:
        target = state.regrouped(*value.shape)
        self.add(Copy(self.like(value, target), target))

    def like(self, value: View, model: View) -> View:
        """A copy of `value`, stored as `model` is, so that the two buffers can coalesce."""
        result = replace(model, buffer=Buffer(model.buffer.dtype, model.buffer.size))
        if value.capacity:
            exact = Copy(value, replace(result, shape=value.shape))
            if exact.copied() or result.is_live or value.is_live or value.dtype not in NATIVE_TYPES:
                self.add(exact)
            else:
                self.copy(value, result)
        return result

    def broadcast(self, *operands: View) -> list[View]:
        shape = self.common_shape(*(operand.shape for operand in operands))
        return [self.streamable(operand).broadcast_to(shape) for operand in operands]

    def common_shape(self, *shapes: Shape) -> Shape:
        """Guards have made the sizes of an axis equal or 1, so the smallest capacity serves all."""
        by_axis = itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)
        return tuple(
            min((n for n in sizes if n != 1), key=_tightest, default=1) for sizes in by_axis
        )[::-1]

    def streamable(self, view: View) -> View:
        """The view, or a copy where its last axis is scattered."""
        _, (strides,) = merge_axes(view.shape, [view.strides])
        return view if not strides or strides[-1] in (0, 1) else self.dense(view)

    def dense(self, view: View, first_axis: int = 0) -> View:
        """The view, or a copy unless it is dense from that axis on."""
        if view.is_dense_from(first_axis):
            return view
        return self._copied(view, self.stored_type(view.dtype))

    def contiguous(self, view: View) -> View:
        """The view, or a copy unless neighbours along its last axis adjoin."""
        return self.dense(view, first_axis=-1)

    def halved(self, view: View) -> View:
        """A dense copy of floats in 16 bits. The Op that makes them stores it too, if it can."""

        def copied() -> View:
            target = replace(View.new(HALF, view.shape), dtype=view.dtype)
            self.write(self.fitted(self.contiguous(view)), target)
            return target

        return self.once((view, HALF), copied)

    def fitted(self, view: View) -> View:
        """The view, or a copy if overhanging its live extents would leave its buffer."""
        if view.fits:
            return view
        copy = self.new(view.dtype, view.shape)
        self.add(Copy(view, copy))
        self.reusable.originals[copy] = view
        return copy

    def reshape(self, view: View, *shape: int) -> View:
        """Other strides on the same buffer where possible, or else a copy. One size may be -1."""
        known = math.prod(size for size in shape if size != -1)
        shape = tuple(view.size // known if size == -1 else size for size in shape)
        if not view.capacity:
            return self.new(view.dtype, shape)
        if reshaped := view.reshape(shape):
            return reshaped
        if _differ_in_one_live_size(shape, view.shape):
            return self.fitted(replace(view, shape=shape))
        if not (view.is_live or is_live(shape)) or View.new(view.dtype, view.shape).reshape(shape):
            return self.dense(view).regrouped(*shape)
        return self.once((view, shape, capacities(shape)), lambda: self._regrouped(view, shape))

    def _regrouped(self, view: View, shape: Shape) -> View:
        """Live extents leave gaps between rows, so the elements pass through a form without any."""
        size = max(view.capacity, math.prod(capacities(shape)))
        flat, result = self.new(view.dtype, (size,)), self.new(view.dtype, shape)
        self.add(Copy(view, replace(flat, shape=view.shape, strides=dense_strides(view.shape))))
        gapless = replace(flat, shape=shape, strides=dense_strides(shape))
        if not is_live(gapless.strides):
            return gapless
        self.add(Copy(gapless, result))
        return result

    def plain(self, view: View) -> View:
        """Dense, at a fixed place and with its own sign, as NumPy reads it."""
        if view.is_dense and view.buffer.dtype == view.dtype and not is_live([view.offset]):
            return view
        return self._copied(view, view.dtype)

    def _copied(self, view: View, stored: np.dtype) -> View:
        def copied() -> View:
            target = replace(View.new(stored, view.shape), dtype=view.dtype)
            self.copy(view, target)
            self.reusable.definitions[target.buffer] = Definition(target, view, self.operator)
            return target

        return self.once((view, stored), copied)

    def copy(self, source: View, target: View) -> None:
        """As a Map, which can fuse, unless it is a large transpose or must be exact."""
        if not target.capacity:
            return
        source = replace(source, shape=target.shape)
        if not (source.fits and target.fits) or source.dtype not in NATIVE_TYPES:
            self.add(Copy(source, target))
            return
        sizes, (reading, writing) = merge_axes(source.shape, [source.strides, target.strides])
        is_transpose = len(sizes) > 1 and writing[-1] == 1 and 1 in reading[:-1]
        if is_transpose and not self.isa.prefers_size:
            along, last = reading.index(1), len(sizes) - 1
            tile = elementwise.transpose_tile(source.dtype, self.isa.vector_bytes)
            if min(capacities((sizes[along], sizes[last]))) >= tile:
                axes = [*(axis for axis in range(last) if axis != along), along, last]
                source, target = (x.regrouped(*sizes).transpose(axes) for x in (source, target))
                self.routine(elementwise.transpose, [source], [target])
                return
        self.write(source, target)

    def concatenate(self, parts: Sequence[View], axis: int) -> View:
        shape = list(parts[0].shape)
        shape[axis] = sum(part.shape[axis] for part in parts)
        result = self.new(parts[0].dtype, shape)
        placed = [*zip(parts, itertools.accumulate((x.shape[axis] for x in parts), initial=0))]
        if self.isa.prefers_size and not result.is_live:
            # The result can lie over the first part that is copied, so that is the largest.
            placed.sort(key=lambda pair: -pair[0].capacity)
        for part, start in placed:
            target = result.narrow(axis, start, part.shape[axis])
            if is_live([part.shape[axis]]):  # A Map would overhang into the next part.
                self.add(Copy(replace(part, shape=target.shape), target))
            else:
                self.copy(part, target)
        return result

    def fill(self, target: View, value: float | np.ndarray) -> None:
        self.copy(View.of(np.array(value, target.dtype)).broadcast_to(target.shape), target)

    def pad(self, x: View, widths: Sequence[tuple[int, int]], value: float | np.ndarray) -> View:
        if all(width == 0 for pair in widths for width in pair):
            return x
        shape = [before + size + after for size, (before, after) in zip(x.shape, widths)]
        result = inside = self.new(x.dtype, shape)
        is_exact = is_live([*x.shape, *shape])  # since a Map would overhang into its neighbours
        filler = View.of(np.full(capacity(shape[-1]) if is_exact else (), value, x.dtype))

        parts = []
        for axis, (before, after) in enumerate(widths):
            for start, width in (0, before), (before + x.shape[axis], after):
                border = inside.narrow(axis, start, width)
                parts.append((filler.broadcast_to(border.shape), border))
            inside = inside.narrow(axis, before, x.shape[axis])
        # The result can lie over x only if nothing is written to it before.
        parts.insert(0 if self.isa.prefers_size else len(parts), (x, inside))
        for source, target in parts:
            if target.capacity and is_exact:
                self.add(Copy(source, target))
            else:
                self.copy(source, target)
        self.reusable.paddings[result] = Padding(x, widths, value)
        return result

    def framed(
        self,
        x: View,
        before: Shape,
        extent: Shape,
        fill: float,
        phases: int = 1,
        *,
        halves: bool = False,
    ) -> View:
        """Images with a border, as a Frame's planes. A PAD with the same value folds into it."""
        x, before = self.reusable.unpadded(x, before, fill)
        batch, height, width, channels = x.shape
        is_inside = all((size >= needed) is True for size, needed in zip((height, width), extent))
        if before == (0, 0) and is_inside and phases == 1:
            images = self.halved(x) if halves else self.dense(x, first_axis=2)
            return images.regrouped(batch, height, 1, width, channels)

        def planes() -> View:
            require(not is_live([channels]))
            frame = Frame.around(x, before, extent, fill, phases)
            frame.buffer.dtype = HALF if halves else self.stored_type(x.dtype)
            require(frame.buffer.size <= _MOST_FRAME_GROWTH * x.capacity + _ANY_FRAME_ELEMENTS)
            self.write(self.streamable(x), frame)
            if has_border_step(frame, self.isa):
                self.routine(functools.partial(_border, frame), [], [frame.planes])
            if phases == 1 and not (frame.is_live or x.is_constant or halves):
                self.reusable.in_frames.setdefault(x, frame.interior())
            return frame.planes

        return self.once((x, before, extent, fill, phases, halves), planes)


def _border(frame: Frame, k: Kernel, planes: View) -> None:
    fill_border(k, frame)


def _differ_in_one_live_size(a: Shape, b: Shape) -> bool:
    """A reshape keeps the element count, so those two are one size under two formulas."""
    unequal = [pair for pair in zip(a, b) if pair[0] != pair[1]]
    return len(a) == len(b) and len(unequal) == 1 and is_live(unequal[0])


def _tightest(size: Size) -> tuple[bool, bool, int]:
    """A live extent that is never above 1 broadcasts, and a fixed size beats a live one."""
    return capacity(size) == 1, is_live([size]), capacity(size)
