"""Depthwise convolution for microcontrollers: one block of channels at a time.

Its inputs usually come from a band: a copy of some rows of those channels, in scratch memory and
inside their border. So the source needs no Frame, the result may lie over it, and a row's taps are
at constant offsets. All sizes are loaded, so layers with the same window and tile share their code.
"""

from __future__ import annotations

import abc
import functools
import math
from collections.abc import Callable, Iterator, Sequence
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
from qrt.compiler.ir.values import I32, Index, Pointer, Value
from qrt.compiler.kernels.depthwise_tiles import tile_for
from qrt.compiler.kernels.elementwise import Sweep
from qrt.compiler.kernels.products import Accumulation, ChannelTable
from qrt.compiler.kernels.sliding import Sliding
from qrt.compiler.memory.views import View, ceil_div
from qrt.compiler.targets import Isa
from qrt.compiler.targets.portable import sign_offset

# A larger band copies fewer rows twice. It may take this much, or this share of the source.
_BAND_BYTES, _BAND_SHARE = 1536, 1 / 12
_MOST_COPIED_AT_ONCE = 8  # pixels
_MOST_PIXELS_WITHOUT_BANDS = 16  # of results. For so few, the copy costs more than it saves.
_SWAP_SPACE = (0, 2, 1, 3)


@dataclass(eq=False, kw_only=True)
class BlockDepthwise(Sliding):
    weights: np.ndarray  # [y, x, channel]
    bias: np.ndarray | None
    arithmetic: Arithmetic

    @property
    def takes_bands(self) -> bool:
        has_few_pixels = math.prod(self.window.output) <= _MOST_PIXELS_WITHOUT_BANDS
        return any(self.window.pads(self.source.shape[1:-1])) or not has_few_pixels

    def sweep(self, isa: Isa) -> Sweep | None:
        """A band is copied before any of its results is stored. An epilogue's operands are not."""
        if expressions.views(self.expression) or not self.takes_bands:
            return None
        return Sweep(self.lowest_cells(), lag=0, by_channels=True)

    def as_overlong_row(self, isa: Isa) -> BlockDepthwise | None:
        """If it is one line that a band cannot hold, and so would take one pixel for each row."""
        for op in self, self._transposed():
            is_row = op.source.shape[1] == op.window.size[0] == op.window.output[0] == 1
            if is_row and op._excess_bytes(isa):
                return op
        return None

    def emit(self, k: Kernel) -> None:
        assume.contiguous(self.source)
        op = self.without_frames()._oriented(k.isa)
        weights, taps = op.weights.reshape(-1, op.shape[-1]).T, math.prod(op.window.size)
        accumulation = Accumulation.of(
            op.arithmetic,
            op.source,
            k.isa.word_dot,
            weights,
            op.bias,
            terms=taps,
            prefers_size=True,
        )
        with accumulation.with_shortcut(k, op) as accumulation:
            (_FromBands if op.takes_bands else _FromSource)(k, op, accumulation).emit()

    def _oriented(self, isa: Isa) -> BlockDepthwise:
        """Longer rows take fewer turns of the loops, but a band of them may be too large."""
        turned = self._transposed()
        # The order of stores is the same for a line, and does not matter within one band.
        is_free = not self.takes_bands or 1 in self.window.output
        keeps_sweep = is_free or _Band.of(isa, turned).per_image == 1

        def merit(op: BlockDepthwise) -> tuple[int, int, int]:
            return -op._excess_bytes(isa), op.window.output[1], op.window.size[1]

        return max(self, turned, key=merit) if keeps_sweep else self

    def _excess_bytes(self, isa: Isa) -> int:
        """By which its band is larger than lying over the source can make up for."""
        if not self.takes_bands:
            return 0
        allowed = max(_BAND_BYTES, math.prod(self.shape) * self.source.dtype.itemsize)
        return max(_Band.of(isa, self).nbytes - allowed, 0)

    def _transposed(self) -> BlockDepthwise:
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
    row_bytes: int
    rows: int
    output_rows: int
    per_image: int

    @property
    def nbytes(self) -> int:
        return self.rows * self.row_bytes

    @classmethod
    def of(cls, isa: Isa, op: BlockDepthwise) -> _Band:
        tile, window, (height, width) = tile_for(isa, op), op.window, op.window.output
        reached = (width - 1) * window.stride[1] + window.reach[1]
        pixels = max(reached, window.padding[1] + op.source.shape[2])
        row_bytes = aligned(pixels * tile.pixel_bytes, I32.itemsize)
        budget = max(_BAND_BYTES, int(op.source.size * op.source.dtype.itemsize * _BAND_SHARE))
        most = max((budget // row_bytes - window.reach[0]) // window.stride[0] + 1, 1)
        count = ceil_div(height, most)
        output_rows = ceil_div(height, count)
        rows = (output_rows - 1) * window.stride[0] + window.reach[0]
        return cls(row_bytes, rows, output_rows, count)


class _Emitter(abc.ABC):
    """The loops over the rows and tiles of one block of channels."""

    size: Callable[[int], Index]

    def __init__(self, k: Kernel, op: BlockDepthwise, accumulation: Accumulation) -> None:
        self.k, self.op, self.accumulation = k, op, accumulation
        self.tile = tile_for(k.isa, op)

    @abc.abstractmethod
    def emit(self) -> None: ...

    def _blocks(self) -> Iterator[tuple[ChannelTable, Index]]:
        """The table of each, and its first channel."""
        tile, channels = self.tile, self.op.shape[-1]
        firsts = np.arange(0, channels, tile.channels)
        blocks = np.add.outer(firsts, tile.order).clip(max=channels - 1)
        for block in self.k.range(0, self.size(len(blocks))):
            yield ChannelTable(self.k, blocks, block), block * tile.channels

    def _row(self, view: View, image: Index, y: Index) -> Pointer:
        first = self.k.pointer(view.buffer) + image * view.strides[0] + self.size(view.offset)
        return past(first, y * self._stride(view, 1))

    def _stride(self, view: View, axis: int) -> Index:
        return self.size(view.strides[axis] * view.dtype.itemsize)

    def _convolve(
        self,
        table: ChannelTable,
        channel: Index,
        inputs: Pointer,
        row_bytes: int,
        places: Sequence[Pointer],
        height: Index,
    ) -> None:
        """So many rows of results, from where `places` point in the Op's views."""
        k, size, op, tile, window = self.k, self.size, self.op, self.tile, self.op.window
        weights, views = tile.weights(table), op.views()
        # A last block overhangs. If it stepped back, it would read results in place of inputs.
        (left,) = k.alike(size(op.shape[-1]) - channel)
        store = functools.partial(tile.isa.store_first, count=left.astype(I32))
        rows = [Cursor(at + channel, self._stride(view, 1)) for at, view in zip(places, views)]
        tops = Cursor(inputs, size(row_bytes * window.stride[0]))
        pitch = size(row_bytes * window.dilation[0])
        for _ in walk(k, height, tops, *rows):
            corner = Cursor(tops.take(), tile.pixel_bytes * window.stride[1])
            across = [Cursor(row.take(), self._stride(view, 2)) for row, view in zip(rows, views)]
            for _ in cover(k, size, window.output[1], tile.pixels, corner, *across):
                down = Cursor(corner.pointer, pitch)
                results = tile.results(self.accumulation, table, down, weights)
                by_view = [cursor.take_several(tile.pixels) for cursor in across]
                for result, *pointers in zip(results, *by_view):
                    op.write(k, result, pointers, store)
                corner.advance(tile.pixels)


class _FromSource(_Emitter):
    """Its taps' offsets depend on the layer, so nothing is gained by loading the other sizes."""

    size = int

    def emit(self) -> None:
        source, (batch, height, *_) = self.op.source, self.op.shape
        row_bytes = source.strides[1] * source.dtype.itemsize
        for image in self.k.range(0, batch):
            inputs, *places = (self._row(view, image, 0) for view in (source, *self.op.views()))
            for table, channel in self._blocks():
                self._convolve(table, channel, inputs + channel, row_bytes, places, height)


class _FromBands(_Emitter):
    size: Sizes

    def __init__(self, k: Kernel, op: BlockDepthwise, accumulation: Accumulation) -> None:
        super().__init__(k, op, accumulation)
        self.size, self.band = Sizes(k), _Band.of(k.isa, op)
        self.registers = ceil_div(self.band.nbytes, k.isa.vector_bytes)
        self.scratch = k.scratch(I32, self.registers * k.isa.lanes).view(self.tile.input_type)

    def emit(self) -> None:
        k, op, size, band, window = self.k, self.op, self.size, self.band, self.op.window
        batch, height, *_ = op.shape
        for image in k.range(0, batch):
            for number in k.range(0, size(band.per_image)):
                self._draw_border()
                y = size(band.output_rows) * number
                top = y * window.stride[0] - size(window.padding[0])
                start = top.maximum(0)
                inside = (top + size(band.rows)).minimum(size(op.source.shape[1])) - start
                left = size(window.padding[1] * self.tile.pixel_bytes)
                copy = past(self.scratch, (start - top) * size(band.row_bytes) + left)
                source = self._row(op.source, image, start)
                places = [self._row(view, image, y) for view in op.views()]
                rows = (size(height) - y).minimum(size(band.output_rows))
                for table, channel in self._blocks():
                    with k.when(inside > 0):
                        self._copy_rows(source + channel, copy, inside)
                    self._convolve(table, channel, self.scratch, band.row_bytes, places, rows)

    def _draw_border(self) -> None:
        """Over the whole band. Each block's rows then go to the same places within it."""
        k, arithmetic, source = self.k, self.op.arithmetic, self.op.source
        zero = arithmetic.input_zero_point if isinstance(arithmetic, IntegerArithmetic) else 0
        stored = np.array(zero + sign_offset(source.dtype, source.buffer.dtype), self.scratch.dtype)
        word = self.size(np.resize(stored, I32.itemsize // stored.itemsize).view(I32).item())
        to = Cursor(self.scratch.view(I32), k.isa.vector_bytes)
        for _ in walk(k, self.size(self.registers), to):
            to.take().store(word.splat(k.isa.lanes))

    def _copy_rows(self, first: Pointer, first_copy: Pointer, count: Value) -> None:
        k, source, tile, step = self.k, self.op.source, self.tile, self._copied_at_once()
        rows = Cursor(first, self._stride(source, 1))
        copies = Cursor(first_copy, self.size(self.band.row_bytes))
        for _ in walk(k, count, rows, copies):
            row = Cursor(rows.take(), self._stride(source, 2))
            copy = Cursor(copies.take(), tile.pixel_bytes)
            for _ in cover(k, self.size, source.shape[2], step, row, copy):
                pixels = [pointer.load(tile.channels) for pointer in row.take_several(step)]
                for at, pixel in enumerate(pixels):
                    (copy.pointer + at * tile.channels).store(pixel.astype(tile.input_type))
                copy.advance(step)

    def _copied_at_once(self) -> int:
        """The pixels that a tile moves on by, so that layers with one tile have one code."""
        if self.tile.channels > 1:  # A loop costs little beside a vector's load and store.
            return 1
        step, width = self.tile.pixels * self.op.window.stride[1], self.op.source.shape[2]
        return min(step if step <= _MOST_COPIED_AT_ONCE else self.tile.pixels, width)
