"""How a microcontroller sums a depthwise tile: neighbours in a row, for a block of channels."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from qrt.cker.arithmetic.products import IntegerArithmetic
from qrt.compiler.ir.cursors import Cursor, past, walk
from qrt.compiler.ir.kernel import Kernel
from qrt.compiler.ir.loaded import Loaded
from qrt.compiler.ir.values import F32, I8, I16, I32, Pointer, Value
from qrt.compiler.kernels.products import Accumulation, ChannelTable, weight_zero_point
from qrt.compiler.memory.views import ceil_div
from qrt.compiler.targets import Isa
from qrt.compiler.targets.portable import load_anew, sign_offset
from qrt.compiler.targets.scalar import Microcontroller

if TYPE_CHECKING:
    from qrt.compiler.kernels.depthwise_blocks import BlockDepthwise

# As shares of the work for one pixel: a tile's loop and its loads of weights, and stepping back.
_TILE_COST, _OVERHANG_COST = 0.7, 0.3


def tile_for(isa: Isa, op: BlockDepthwise) -> ByTaps:
    assert isinstance(isa, Microcontroller)
    if isa.word_dot.depth == 2 and op.source.dtype != F32 and op.takes_bands:
        return _ByPairs(isa, op)
    if isa.lanes > 1 and op.source.dtype.itemsize == 1:
        return _ByAlternateLanes(isa, op)
    return ByTaps(isa, op)


class Weights(NamedTuple):
    """Those of one block of channels, by the window's rows."""

    first: Pointer
    per_row: int


class ByTaps:
    """A block is one register of channels, and each product is one multiply-add."""

    most_unrolled = 64  # products of a tile. With more, the window's rows are a loop.

    def __init__(self, isa: Microcontroller, op: BlockDepthwise) -> None:
        self.isa, self.op, self.window = isa, op, op.window
        self.pixels = self._best_pixels()
        self._weight_zero = Loaded(weight_zero_point(op.arithmetic))

    @property
    def most_pixels(self) -> int:
        """Each takes a register for its sum, and one for an input that it passes on."""
        return 3

    @property
    def order(self) -> np.ndarray:
        """A block's channels, as [register, lane] of a pixel's sums."""
        return np.arange(self.isa.lanes)[None]

    @property
    def channels(self) -> int:
        return self.order.size

    @property
    def input_type(self) -> np.dtype:
        """In which a band holds them."""
        return self.op.source.buffer.dtype

    @property
    def pixel_bytes(self) -> int:
        """From the inputs of one pixel to those of the next."""
        step = self.channels if self.op.takes_bands else self.op.source.strides[2]
        return step * self.input_type.itemsize

    def _best_pixels(self) -> int:
        width, taps = self.window.output[1], self.window.size[1]

        def cost(pixels: int) -> float:
            overhangs = width % pixels > 0
            return ceil_div(width, pixels) * (pixels + _TILE_COST + _OVERHANG_COST * overhangs)

        most = min(self.most_pixels, width, ceil_div(self.most_unrolled, taps))
        return min(range(1, most + 1), key=cost)

    def weights(self, table: ChannelTable) -> Weights:
        """This comes once for each block, before its tiles."""
        in_order = np.sort(table.channels.reshape(-1, self.channels))
        by_block = self.op.weights[..., in_order].transpose(2, 0, 1, 3)
        first = table.place(by_block.reshape(len(by_block), -1))
        return Weights(first.aligned(first.dtype.itemsize), by_block[0, 0].size)

    def results(
        self, accumulation: Accumulation, table: ChannelTable, inputs: Cursor, weights: Weights
    ) -> list[Value]:
        """One for each pixel. `inputs` goes down the rows of the window."""
        k, registers = table.k, [*map(table.register, range(len(self.order)))]
        sums = [register[accumulation.initial] for register in registers] * self.pixels
        for row in self._rows(k, weights, inputs, carry=sums):
            self._add_row(sums, inputs.take(), row)
        return self._narrowed(k, accumulation, list(accumulation.finish_tile(table, sums)))

    def _rows(
        self, k: Kernel, weights: Weights, other: Cursor, carry: list[Value] | None = None
    ) -> Iterator[Pointer]:
        """The weights of each of the window's rows, whose code is unrolled if it is short."""
        height, products = self.window.size[0], math.prod(self.window.size) * self.pixels
        if height == 1 or products <= self.most_unrolled:
            yield from (weights.first + row * weights.per_row for row in range(height))
            return
        rows = Cursor(weights.first, weights.per_row * weights.first.dtype.itemsize)
        for _ in walk(k, height, rows, other, carry=carry):
            yield rows.take()

    def _column(self, pixel: int, tap: int) -> int:
        return pixel * self.window.stride[1] + tap * self.window.dilation[1]

    def _load(self, row: Pointer, at: int, dtype: np.dtype) -> Value:
        """Volatile loads keep their order, and so few are in registers at once."""
        return load_anew(row + at * self.channels, self.channels).astype(dtype)

    def _load_input(self, row: Pointer, column: int, dtype: np.dtype) -> Value:
        return self._load(past(row, column * self.pixel_bytes), 0, dtype)

    def _load_weight(self, row: Pointer, tap: int, dtype: np.dtype) -> Value:
        weight = self._load(row, tap, dtype)
        return weight - self._weight_zero if self._weight_zero else weight

    def _add_row(self, sums: list[Value], inputs: Pointer, weights: Pointer) -> None:
        dtype = sums[0].dtype
        column = functools.cache(lambda at: self._load_input(inputs, at, dtype))
        for tap in range(self.window.size[1]):
            weight = self._load_weight(weights, tap, dtype)
            for pixel, total in enumerate(sums):
                x = column(self._column(pixel, tap))
                sums[pixel] = x.multiply_add(weight, total) if dtype == F32 else total + x * weight
            self.isa.settle(sums)

    def _narrowed(self, k: Kernel, accumulation: Accumulation, results: list[Value]) -> list[Value]:
        return [accumulation.narrow(k, result) for result in results]


class _ByPairs(ByTaps):
    """A word holds two neighbours of one channel, and one instruction multiplies both."""

    most_unrolled = 100

    @property
    def most_pixels(self) -> int:
        """Each pair of weights in a row takes a register."""
        return 6 if self.window.size[1] <= 3 else 4

    @property
    def input_type(self) -> np.dtype:
        return I16

    def weights(self, table: ChannelTable) -> Weights:
        """They are widened, to a word for each tap with the next.

        On the stack, they need no register for their address.
        """
        k, (height, width) = table.k, self.window.size
        stored, pairs = super().weights(table), max(width - 1, 1)
        with k.at_entry():
            first = Pointer(k, k.name(f"alloca [{height * pairs} x i32]"), I32, 0, I32.itemsize)
        rows = Cursor(first.view(I16), pairs * I32.itemsize)
        for row in self._rows(k, stored, rows):
            halves, taps = rows.take(), [self._load_weight(row, tap, I16) for tap in range(width)]
            for half in range(2 * pairs):
                (halves + half).store(taps[min((half + 1) // 2, width - 1)])
        return Weights(first, pairs)

    def _add_row(self, sums: list[Value], inputs: Pointer, weights: Pointer) -> None:
        width = self.window.size[1]
        pair = functools.cache(lambda first_tap: self._load(weights, first_tap, I32))
        word = functools.cache(lambda at: self._load(inputs.view(I32), at, I32))
        uses = sorted((self._column(*use) // 2, *use) for use in np.ndindex(self.pixels, width))
        for (at, pixel), together in itertools.groupby(uses, key=lambda use: use[:2]):
            tap, *following = (tap for *_, tap in together)
            if following:
                operands = word(at).view(I16), pair(tap).view(I16)
                sums[pixel] = self.isa.word_dot.accumulate(sums[pixel], *operands)
            else:
                first = max(min(tap, width - 2), 0)
                x = _half(word(at), self._column(pixel, tap) % 2)
                sums[pixel] += x * _half(pair(first), tap - first)
        self.isa.settle(sums)


def _half(word: Value, which: int) -> Value:
    return word >> 16 if which else word << 16 >> 16


class _ByAlternateLanes(ByTaps):
    """Loads widen bytes to 16 bits. One multiply takes the even lanes of those, and one the odd."""

    most_unrolled = 32

    @property
    def most_pixels(self) -> int:
        """Each takes two registers for its sums."""
        return 2

    @property
    def order(self) -> np.ndarray:
        return np.arange(2 * self.isa.lanes).reshape(-1, 2).T

    def _add_row(self, sums: list[Value], inputs: Pointer, weights: Pointer) -> None:
        column = functools.cache(lambda at: self._load_input(inputs, at, I16))
        for tap in range(self.window.size[1]):
            weight = self._load_weight(weights, tap, I16)
            for pixel in range(self.pixels):
                products = self.isa.multiply_alternately(column(self._column(pixel, tap)), weight)
                for at, product in enumerate(products, 2 * pixel):
                    sums[at] += product
                self.isa.settle(sums)

    def _narrowed(self, k: Kernel, accumulation: Accumulation, results: list[Value]) -> list[Value]:
        assert isinstance(accumulation.arithmetic, IntegerArithmetic)
        stage = accumulation.arithmetic.stage
        offset = sign_offset(stage.dtype, I8)
        zero, low, high = Loaded(stage.zero_point + offset), stage.low + offset, stage.high + offset
        if (low, high) != (-128, 127):  # which are one saturating instruction
            low, high = Loaded(low), Loaded(high)
        words = map(self.isa.saturate_alternately, results[::2], results[1::2])
        return [x.apply("sadd.sat", zero).clamp(low, high).astype(I8) for x in words]
