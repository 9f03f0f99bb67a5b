"""Depthwise convolution for microcontrollers: one block of channels at a time, from a band.

A band is a copy of some rows of those channels, in scratch memory and inside their border. So the
source needs no Frame, the result may lie over it, and a row's taps are at constant offsets. All
sizes are loaded, so layers with the same window and tile share their code.
"""

from __future__ import annotations

import functools
from dataclasses import astuple, dataclass, replace
from typing import NamedTuple

import numpy as np

from qrt.bundle.spaces import aligned
from qrt.cker.arithmetic.products import Arithmetic, IntegerArithmetic
from qrt.cker.nn.window import Window
from qrt.compiler.ir import assume
from qrt.compiler.ir import expression as expressions
from qrt.compiler.ir.cursors import Cursor, Sizes, cover, past, walk
from qrt.compiler.ir.kernel import Kernel
from qrt.compiler.ir.values import I32, Index
from qrt.compiler.kernels.depthwise_tiles import tile_for
from qrt.compiler.kernels.products import Accumulation, ChannelTable
from qrt.compiler.kernels.sliding import Sliding
from qrt.compiler.memory.overlap import Sweep
from qrt.compiler.memory.views import View, ceil_div
from qrt.compiler.targets import Isa
from qrt.compiler.targets.portable import sign_offset

# A larger band copies fewer rows twice. It may take this much, or this share of the source.
_BAND_BYTES, _BAND_SHARE = 1536, 1 / 12
_MOST_COPIED_AT_ONCE = 8  # pixels
_SWAP_SPACE = (0, 2, 1, 3)


@dataclass(eq=False, kw_only=True)
class BandedDepthwise(Sliding):
    weights: np.ndarray  # [y, x, channel]
    bias: np.ndarray | None
    arithmetic: Arithmetic

    def sweep(self, isa: Isa) -> Sweep | None:
        """A band is copied before any of its results is stored. An epilogue's operands are not."""
        if expressions.views(self.expression):
            return None
        return Sweep(self.first_cells(), lag=0, by_channels=True)

    def emit(self, k: Kernel) -> None:
        assume.contiguous(self.source)
        op, (height, width) = self.without_frames(), self.window.output
        # Longer rows take fewer turns of the loops. With one band, `sweep` still holds.
        if height > width and _Band.of(k.isa, turned := op._transposed()).count == 1:
            op = turned
        by_channel = op.weights.reshape(-1, op.shape[-1]).T
        accumulation = Accumulation.of(
            op.arithmetic, op.source, k.isa.word_dot, by_channel, op.bias, terms=by_channel.shape[1]
        )
        with accumulation.with_shortcut(k, op) as accumulation:
            _Emitter(k, op, accumulation).emit()

    def _transposed(self) -> BandedDepthwise:
        expression = expressions.substitute(self.expression, lambda x: x.transpose(_SWAP_SPACE))
        assert expression is not None
        views = [to for to in self.destinations if isinstance(to, View)]
        return replace(
            self,
            expression=expression,
            destinations=[to.transpose(_SWAP_SPACE) for to in views],
            source=self.source.transpose(_SWAP_SPACE),
            window=Window(*(pair[::-1] for pair in astuple(self.window))),
            weights=self.weights.swapaxes(0, 1),
        )


class _Band(NamedTuple):
    pixel_bytes: int  # for one block of channels
    row_bytes: int
    rows: int
    output_rows: int
    count: int  # in an image

    @classmethod
    def of(cls, isa: Isa, op: BandedDepthwise) -> _Band:
        tile, window, (height, width) = tile_for(isa, op), op.window, op.window.output
        reached = (width - 1) * window.stride[1] + window.reach[1]
        pixels = max(reached, window.padding[1] + op.source.shape[2])
        pixel_bytes = tile.channels * tile.input_type.itemsize
        row_bytes = aligned(pixels * pixel_bytes, I32.itemsize)
        budget = max(_BAND_BYTES, int(op.source.size * op.source.dtype.itemsize * _BAND_SHARE))
        most = max((budget // row_bytes - window.reach[0]) // window.stride[0] + 1, 1)
        count = ceil_div(height, most)
        output_rows = ceil_div(height, count)
        rows = (output_rows - 1) * window.stride[0] + window.reach[0]
        return cls(pixel_bytes, row_bytes, rows, output_rows, count)


class _Emitter:
    """`y` is always a band's first row of results, and `channel` a block's first channel."""

    def __init__(self, k: Kernel, op: BandedDepthwise, accumulation: Accumulation) -> None:
        self.k, self.op, self.accumulation, self.size = k, op, accumulation, Sizes(k)
        self.tile, self.band = tile_for(k.isa, op), _Band.of(k.isa, op)
        self.registers = ceil_div(self.band.rows * self.band.row_bytes, k.isa.vector_bytes)
        self.scratch = k.scratch(I32, self.registers * k.isa.lanes).view(self.tile.input_type)

    def emit(self) -> None:
        k, size, tile, channels = self.k, self.size, self.tile, self.op.shape[-1]
        firsts = np.arange(0, channels, tile.channels)
        blocks = np.add.outer(firsts, tile.order).clip(max=channels - 1)
        for image in k.range(0, self.op.shape[0]):
            for y in k.range(0, size(self.op.shape[1]), size(self.band.output_rows)):
                self._draw_border()
                for block in k.range(0, size(len(blocks))):
                    self._copy_rows(image, y, block * tile.channels)
                    self._convolve(ChannelTable(k, blocks, block), image, y, block * tile.channels)

    def _draw_border(self) -> None:
        """Over the whole band. Each block's rows then go to the same places within it."""
        k, arithmetic, source = self.k, self.op.arithmetic, self.op.source
        zero = arithmetic.input_zero_point if isinstance(arithmetic, IntegerArithmetic) else 0
        stored = np.array(zero + sign_offset(source.dtype, source.buffer.dtype), self.scratch.dtype)
        word = self.size(np.resize(stored, I32.itemsize // stored.itemsize).view(I32).item())
        to = Cursor(self.scratch.view(I32), k.isa.vector_bytes)
        for _ in walk(k, self.size(self.registers), to):
            to.take().store(word.splat(k.isa.lanes))

    def _down(self, view: View, image: Index, y: Index, channel: Index) -> Cursor:
        """From the start of one row to that of the next."""
        first = self.k.pointer(view.buffer) + image * view.strides[0] + self.size(view.offset)
        stride = self.size(view.strides[1] * view.dtype.itemsize)
        return Cursor(past(first + channel, y * stride), stride)

    def _across(self, rows: Cursor, view: View) -> Cursor:
        """Along the next of its rows."""
        return Cursor(rows.take(), self.size(view.strides[2] * view.dtype.itemsize))

    def _copy_rows(self, image: Index, y: Index, channel: Index) -> None:
        k, size, window, source, band = self.k, self.size, self.op.window, self.op.source, self.band
        _, height, width, _ = source.shape
        top = y * window.stride[0] - size(window.padding[0])
        start, stop = top.maximum(0), (top + size(band.rows)).minimum(size(height))
        lanes, step = self.tile.channels, self._copied_at_once()
        with k.when(start < stop):
            pitch, left = size(band.row_bytes), size(window.padding[1] * band.pixel_bytes)
            copies = Cursor(past(self.scratch, (start - top) * pitch + left), pitch)
            rows = self._down(source, image, start, channel)
            for _ in walk(k, stop - start, rows, copies):
                row, copy = self._across(rows, source), Cursor(copies.take(), band.pixel_bytes)
                for _ in cover(size, width, step, row, copy):
                    pixels = [pointer.load(lanes) for pointer in row.take_several(step)]
                    for at, pixel in enumerate(pixels):
                        (copy.pointer + at * lanes).store(pixel.astype(self.scratch.dtype))
                    copy.advance(step)

    def _copied_at_once(self) -> int:
        """The pixels that a tile moves on by, so that layers with one tile have one code."""
        if self.tile.channels > 1:  # A loop costs little beside a vector's load and store.
            return 1
        step, width = self.tile.pixels * self.op.window.stride[1], self.op.source.shape[2]
        return min(step if step <= _MOST_COPIED_AT_ONCE else self.tile.pixels, width)

    def _convolve(self, table: ChannelTable, image: Index, y: Index, channel: Index) -> None:
        k, size, op, tile, band = self.k, self.size, self.op, self.tile, self.band
        (height, width), views = op.window.output, op.views()
        weights = tile.weights(table)
        # A last block overhangs. If it stepped back, it would read results in place of inputs.
        store = functools.partial(tile.isa.store_first, count=size(op.shape[-1]) - channel)
        rows = [self._down(view, image, y, channel) for view in views]
        tops = Cursor(self.scratch, size(band.row_bytes * op.window.stride[0]))
        pitch = size(band.row_bytes * op.window.dilation[0])
        for _ in walk(k, (size(height) - y).minimum(size(band.output_rows)), tops, *rows):
            corner = Cursor(tops.take(), band.pixel_bytes * op.window.stride[1])
            places = [*map(self._across, rows, views)]
            for _ in cover(size, width, tile.pixels, corner, *places):
                inputs = Cursor(corner.pointer, pitch)
                results = tile.results(self.accumulation, table, inputs, weights)
                by_view = [place.take_several(tile.pixels) for place in places]
                for result, *pointers in zip(results, *by_view):
                    op.write(k, result, pointers, store)
                corner.advance(tile.pixels)
