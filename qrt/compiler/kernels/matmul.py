"""The matrix product behind convolutions, FULLY_CONNECTED and BATCH_MATMUL, and how it is tiled.

A tile is a few pixels by a few registers of channels. Tiles at an edge step back and overlap their
neighbours, so one body of code serves them all. On microcontrollers, integer products with constant
weights take the tiles of `matmul_inner.py` instead.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from qrt.cker.arithmetic.products import Arithmetic, IntegerArithmetic
from qrt.compiler.ir import assume
from qrt.compiler.ir.kernel import Kernel, Op
from qrt.compiler.ir.values import F16, F32, I8
from qrt.compiler.kernels.elementwise import Sweep, Writer
from qrt.compiler.kernels.matmul_emitter import MatmulEmitter, Tiling
from qrt.compiler.kernels.matmul_tiles import MOST_SHARED_ROWS, Walk, choose_tile
from qrt.compiler.kernels.microkernel import Microkernel, PairedMicrokernel
from qrt.compiler.kernels.packing import Pack
from qrt.compiler.kernels.products import dot_for, weight_zero_point
from qrt.compiler.memory.views import Buffer, Frame, View, ceil_div
from qrt.compiler.targets import Isa
from qrt.compiler.targets.portable import Dot
from qrt.graph.extents import capacities, capacity, is_live

_DOTS_TO_REORDER = 3  # what a matrix dot product adds for each sum: reordering it, and its inputs


class RowQuantization(NamedTuple):
    """Of a hybrid product's input: [*batch, y, x]."""

    scales: View
    zero_points: View  # as the dot product sees them


class Taps(NamedTuple):
    """One axis of a convolution's window.

    Tap n of output i is pixel i * stride + n * dilation - padding of the images.
    """

    number: int
    stride: int
    dilation: int
    padding: int  # which the images do not have, so that the kernel must supply it
    size: int  # of the images
    pitch: int  # between their neighbouring pixels, in elements

    def reach(self, outputs: int) -> int:
        """Where the last tap of the last output ends."""
        return (outputs - 1) * self.stride + (self.number - 1) * self.dilation - self.padding + 1


def takes_inner_products(
    isa: Isa, arithmetic: Arithmetic, source: View, weights: View, bias: View | None
) -> bool:
    """Whether a Matmul of these sums along the depth. Only that kernel supplies padding."""
    input_bytes = source.dtype.itemsize
    if not (isa.inner_products(input_bytes) and isinstance(arithmetic, IntegerArithmetic)):
        return False
    is_fixed = weights.is_constant and (bias is None or bias.is_constant) and not source.is_live
    may_have_excess = weights.dtype != I8 or arithmetic.weight_zero_point != 0
    return is_fixed and (input_bytes == 1 or not may_have_excess)


@dataclass(eq=False, kw_only=True)
class Matmul(Writer):
    """result[*batch, y, x, channel] = sum(patch[*batch, y, x] * weights[*batch, channel])

    A pixel's patch is a run of `run` elements at each of the offsets in `runs` from its place in
    `source`. The weights and the bias are constants or computed, and broadcast along the batch.
    """

    source: View  # [*batch, y, x]
    runs: Sequence[int] = (0,)
    run: int
    window: Sequence[Taps] = ()  # of a convolution: down and across
    weights: View  # [*batch, channel, patch]
    bias: View | None = None  # [*batch, channel]
    arithmetic: Arithmetic
    rows: RowQuantization | None = None
    initial: View | None = None  # [*batch, channel]: `Accumulation.initial`, for computed weights
    tiling: Tiling | None = None  # once it is tiled

    def reads(self) -> list[Buffer]:
        weights = self.tiling.weights if self.tiling else self.weights
        views = (self.source, weights, self.bias, self.initial, *(self.rows or ()))
        return super().reads() + [view.buffer for view in views if view]

    def emit(self, k: Kernel) -> None:
        if self._takes_inner_products(k.isa):
            from qrt.compiler.kernels.matmul_inner import InnerProductEmitter

            self.fill_borders(k)
            InnerProductEmitter(k, self).emit()
            return
        assert self.tiling
        assume.contiguous(*filter(None, (self.bias, self.initial)))
        assume.fit(self.source, self.weights, *self.views())
        if self.tiling.layout is None:
            assume.contiguous(self.weights, axis=-2)
        for frame in self.tiling.frames:
            self.fill_border(k, frame)
        MatmulEmitter(k, self, self.tiling).emit()

    def _takes_inner_products(self, isa: Isa) -> bool:
        return takes_inner_products(isa, self.arithmetic, self.source, self.weights, self.bias)

    @property
    def terms(self) -> int:
        return len(self.runs) * self.run

    @property
    def is_padded(self) -> bool:
        """Whether any tap lies outside the images."""
        return any(
            taps.padding > 0 or taps.reach(outputs) > taps.size
            for taps, outputs in zip(self.window, self.source.shape[-2:])
        )

    def sweep(self, isa: Isa) -> Sweep | None:
        if not self._takes_inner_products(isa) or min(self.runs) < 0:
            return None
        return Sweep(self.source, lag=isa.inner_products(self.source.dtype.itemsize)[0].pixels - 1)

    def tiled(self, isa: Isa) -> list[Op]:
        if self._takes_inner_products(isa):
            return [self]  # Its emitter lays out the weights, since no other plan shares them.
        if self.weights.is_constant:
            assume.distinct(self.weights, first_axis=-2)
        frames = [to for to in self.destinations if isinstance(to, Frame)]
        op = self if isa.prefers_size else self._with_pixels_joined(isa.lanes)
        op = op.in_longest_rows()
        dot, channels = op._dot(isa), op.shape[-1]
        # Bytes that the dot product takes as words are first widened into one run of scratch.
        widens = dot.input_type.itemsize > op.source.dtype.itemsize
        runs, run = ((0,), op.terms) if widens else (op.runs, op.run)
        excess = op.excess(dot)
        microkernel = op._microkernel(isa, dot, runs, run, excess)
        # Where float weights run along the channels, each row is already a row of every panel.
        are_in_order = dot.weight_type == F32 and op.weights.strides[-2] == 1 and len(runs) == 1
        if are_in_order and not op.weights.is_constant:
            return [replace(op, tiling=Tiling(microkernel, op.weights, None, 0, frames))]
        pack = Pack.of(op.weights, microkernel.layout(channels, len(runs), run))
        packed = pack.target.broadcast_to((*op.shape[:-3], *pack.layout.shape))
        return [pack, replace(op, tiling=Tiling(microkernel, packed, pack.layout, excess, frames))]

    def _dot(self, isa: Isa) -> Dot:
        """The choice ignores the pixels, so that all of a model's shapes share packed weights."""
        dot, matrix = dot_for(isa, self.source.buffer.dtype), isa.matrix_dot
        has_panels = capacity(self.shape[-1]) > isa.lanes
        if not (matrix and has_panels and matrix.input_type == dot.input_type):
            return dot
        dots, fewer = (
            len(self.runs) * ceil_div(capacity(self.run), x.depth) for x in (dot, matrix)
        )
        return matrix if fewer + _DOTS_TO_REORDER < dots else dot

    def _microkernel(
        self, isa: Isa, dot: Dot, runs: Sequence[int], run: int, excess: int
    ) -> Microkernel:
        shape, is_int16 = capacities(self.shape), self.source.dtype.itemsize == 2
        # With one register of channels the loads set the pace, so a tall tile shares its rows.
        pitch = self.source.strides[-2]
        runs_are_rows = len(set(np.diff(runs))) == 1 and any(x - runs[0] == pitch for x in runs[1:])
        shares_rows = runs_are_rows and len(runs) <= MOST_SHARED_ROWS and shape[-1] <= isa.lanes
        shared_rows = len(runs) if shares_rows and not (is_int16 or dot.word_terms) else 1
        dots = len(runs) * ceil_div(capacity(run), dot.depth)
        tile = choose_tile(isa, dot, shape[-3:], dots, shared_rows, not is_live(self.shape[-1:]))
        walk = Walk.over(runs, run, dot, tile, is_int16)
        # If each weight is read once, memory sets the pace, and narrow ones are fetched sooner.
        matrices = self.weights.without_repeats().shape[:-2]
        is_read_once = (
            math.prod(shape[:-1]) == math.prod(capacities(matrices)) * tile.height * tile.width
        )
        narrow_type = self._narrow_type(isa, dot) if is_read_once else None
        offset = weight_zero_point(self.arithmetic) + excess
        if self.weights.is_constant:
            dot = dot.for_weights(self.weights.without_repeats().values(), offset)
        return (PairedMicrokernel if tile.is_paired else Microkernel)(
            isa, dot, tile, walk, offset, narrow_type
        )

    def _narrow_type(self, isa: Isa, dot: Dot) -> np.dtype | None:
        """One that holds the weights exactly, in fewer bytes than the dot product takes."""
        if not self.weights.is_constant:
            return None
        if self.weights.dtype.itemsize < dot.weight_type.itemsize:
            return self.weights.dtype
        if dot.weight_type != F32 or not isa.converts_halves:
            return None
        values = self.weights.without_repeats().values()  # They may have been float16 in the file.
        parts = (values[..., :1, :], values)  # One channel is enough to rule most others out.
        return F16 if all(np.array_equal(x.astype(F16), x) for x in parts) else None

    def excess(self, dot: Dot) -> int:
        """What a byte dot product must leave out of each weight, for it to fit int8.

        The sum of the patch's inputs restores it.
        """
        zero_point = weight_zero_point(self.arithmetic)
        excess = (0 if self.weights.dtype == I8 else 128) - zero_point
        if dot.weight_type != I8 or not excess:
            return 0
        if self.weights.is_constant:
            values = self.weights.without_repeats().values()
            if int(values.min()) - zero_point >= -128 and int(values.max()) - zero_point <= 127:
                return 0
        return excess

    @property
    def has_one_matrix(self) -> bool:
        return all(size == 1 for size in self.weights.without_repeats().shape[:-2])

    def on_interiors(self) -> Matmul:
        """With each frame as a view of its images, where one can say it."""
        interiors = [
            to.interior() if isinstance(to, Frame) and to.phases == 1 else to
            for to in self.destinations
        ]
        return replace(self, destinations=interiors)

    def _with_pixels_joined(self, lanes: int) -> Matmul:
        """Where channels are too few for a register, neighbouring pixels become one wider pixel.

        Their patches overlap, so the joint patch is little longer than one of them. Each pixel
        takes a copy of the weights.
        """
        *outer, width, channels = self.shape
        stride = self.source.strides[-1]
        is_plain = self.weights.is_constant and self.has_one_matrix and not self.rows
        if not is_plain or is_live((width, channels, self.run)) or not 0 < stride < self.run:
            return self
        if self.bias and not self.bias.is_constant:
            return self
        count = max((n for n in range(1, lanes // channels + 1) if width % n == 0), default=1)
        shape = (*outer, width // count, count * channels)
        joined = self.on_interiors().reshaped(shape) if count > 1 else None
        if joined is None:
            return self
        run, zero = self.run + (count - 1) * stride, weight_zero_point(self.arithmetic)
        own = self.weights.without_repeats().values().reshape(channels, -1, self.run)
        weights = np.full((count, channels, len(self.runs), run), zero, own.dtype)
        for pixel in range(count):
            weights[pixel, ..., pixel * stride :][..., : self.run] = own
        matrix, batch = View.of(weights.reshape(count * channels, -1)), self.shape[:-3]
        bias = self.bias and View.of(np.tile(self.bias.without_repeats().values().ravel(), count))
        return replace(
            self,
            expression=joined[0],
            destinations=joined[1],
            source=self.source.narrow(-1, 0, width // count, count),
            run=run,
            weights=matrix.broadcast_to((*batch, *matrix.shape)),
            bias=bias and bias.broadcast_to((*batch, *bias.shape)),
        )

    def in_longest_rows(self) -> Matmul:
        """Where images are dense, all their pixels make one row, which tiles with less waste."""
        *batch, height, width, channels = self.shape
        candidates = [(*batch, 1, height * width)]
        if self.has_one_matrix:
            candidates.insert(0, (*[1] * len(batch), 1, math.prod(candidates[0])))
        for pixels in candidates:
            merged = self.reshaped([*pixels, channels])
            source, *rows = (view.reshape(pixels) for view in (self.source, *(self.rows or ())))
            if merged and source and all(rows):
                return replace(
                    self,
                    expression=merged[0],
                    destinations=merged[1],
                    source=source,
                    rows=RowQuantization(*filter(None, rows)) if rows else None,
                )
        return self
