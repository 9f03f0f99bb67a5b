"""Float convolutions three rows high, in half of their multiplications: Winograd's F(4, 3).

Down a column, four outputs are a product of polynomials, which its values at six points settle.
So a band's six input rows are mixed into one row for each point, each of those is convolved with
its own mix of the weights, and the six results are mixed into four rows.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from qrt.cker.arithmetic.products import FloatArithmetic
from qrt.cker.nn.window import Window
from qrt.graph import Shape
from qrt.jit.ir import expression as expressions
from qrt.jit.ir.builder import F32, Index, Pointer, Value, minimum
from qrt.jit.ir.kernel import Kernel, ceil_div, start_within
from qrt.jit.ir.tile import Piece, Tile
from qrt.jit.kernels.elementwise import Writer
from qrt.jit.kernels.matmul_loop import InnerLoop
from qrt.jit.kernels.matmul_tiles import Walk, choose_tile
from qrt.jit.kernels.products import ColumnTable
from qrt.plan.memory import Buffer, View

_BAND, _TAPS, _POINTS = 4, 3, 6

# The sixth point is infinity. These round half as badly as the textbook's 0, ±1 and ±2.
_FINITE = np.array([0, 0.75, -0.75, 1.5, -1.5])


def _powers(count: int) -> np.ndarray:
    """[point, coefficient]: what evaluates a polynomial at each point."""
    return np.vstack([np.vander(_FINITE, count, increasing=True), np.eye(count)[-1]])


# A point's polynomial has the other finite points for roots, and exact coefficients.
_ROOTS = [_FINITE[np.arange(len(_FINITE)) != point] for point in range(_POINTS)]
_MIX_INPUTS = np.array([np.append(np.poly(roots)[::-1], 0)[:_POINTS] for roots in _ROOTS])
_MIX_WEIGHTS = _powers(_TAPS) / (_MIX_INPUTS * _powers(_POINTS)).sum(1, keepdims=True)
_MIX_OUTPUTS = _powers(_BAND).T


def pays(window: Window, depth: int, output: Shape, lanes: int) -> bool:
    """Products must outweigh the mixing, and pixels the reading of twice as many weights."""
    _, height, width, channels = output
    bands = ceil_div(height, _BAND)
    if (window.size[0], window.stride, window.dilation) != (_TAPS, (1, 1), (1, 1)):
        return False
    fills_bands = height >= max(_BAND, 0.75 * _BAND * bands)
    is_deep = window.size[1] * depth >= 24 and channels >= lanes
    return fills_bands and is_deep and bands * width >= 2 * lanes


@dataclass(eq=False, kw_only=True)
class Winograd(Writer):
    source: View  # [batch, y, x, channel], with its padding, in dense rows
    weights: np.ndarray  # [channel, y, x, input channel]
    bias: np.ndarray | None
    arithmetic: FloatArithmetic

    def reads(self) -> list[Buffer]:
        return [*super().reads(), self.source.buffer]

    def emit(self, k: Kernel) -> None:
        self.fill_borders(k)
        _Emitter(k, self).emit()


def _mix(factors: np.ndarray, rows: Sequence[Value], start: Value | None = None) -> Value:
    terms = [(factor, row) for factor, row in zip(factors.tolist(), rows) if factor]
    total = start
    for factor, row in sorted(terms, key=lambda term: term[0] != 1):
        if factor == 1:
            total = row if total is None else total + row
        else:
            total = row * factor if total is None else row.multiply_add(factor, total)
    assert total is not None
    return total


class _Emitter:
    """A tile is a few columns of a band, by a few registers of channels."""

    def __init__(self, k: Kernel, op: Winograd) -> None:
        self.k, self.op, self.lanes, dot = k, op, k.isa.lanes, k.isa.float_dot
        _, self.height, self.width, self.channels = op.shape
        taps, self.depth = op.weights.shape[2:]
        run = taps * self.depth
        tile = choose_tile(k.isa, dot, (1, self.width, self.channels), run, 1)
        self.loop = InnerLoop(k, dot, tile, Walk.over((0,), run, dot, tile, is_int16=False))
        self.columns = self.loop.columns(self.channels)
        mixed = _MIX_WEIGHTS.astype(F32) @ op.weights.reshape(-1, _TAPS, run)
        by_point = self.columns[:, None] * _POINTS + np.arange(_POINTS)[:, None]
        self.weights = self.loop.pack(mixed.reshape(-1, run), by_point)
        self.span = ceil_div((tile.width - 1) * self.depth + run, self.lanes) * self.lanes
        self.inputs = k.scratch(F32, _POINTS * self.span)
        self.products = k.scratch(F32, tile.width * _POINTS * self.loop.block)

    def emit(self) -> None:
        k, loop, tile, blocks = self.k, self.loop, self.loop.tile, len(self.columns)
        grid = (self.op.shape[0], ceil_div(self.height, _BAND), ceil_div(self.width, tile.width))
        per_part = loop.blocks_per_part(self.channels, grid[0] * grid[1] * self.width, _POINTS)
        finishing = _BAND * tile.width * tile.registers * expressions.cost(self.op.expression)
        cycles = per_part * (_POINTS * tile.cycles + finishing)
        for part, image, band, x in k.share(ceil_div(blocks, per_part), *grid, cycles=cycles):
            y = start_within(band * _BAND, _BAND, self.height)
            x = start_within(x * tile.width, tile.width, self.width)
            self._mix_inputs(k.at(self.op.source, (image, y, x)))
            first = part * per_part
            for block in k.range(first, minimum(first + per_part, blocks)):
                self._multiply(self.weights + block * (_POINTS * loop.block_size))
                self._mix_outputs(image, y, x, block, band * _BAND - y)

    def _mix_inputs(self, corner: Pointer) -> None:
        pitch = self.op.source.strides[1]
        for at in self.k.range(0, self.span, self.lanes):
            source, target = corner + at, self.inputs + at
            rows = [(source + y * pitch).load(self.lanes) for y in range(_POINTS)]
            for point, factors in enumerate(_MIX_INPUTS):
                (target + point * self.span).store(_mix(factors, rows))

    def _multiply(self, weights: Pointer) -> None:
        """Into `products`, as [x, point, channel]."""
        loop, tile = self.loop, self.loop.tile
        zeros = [self.k.constant(0, F32, self.lanes)] * (tile.width * tile.registers)
        for point in self.k.range(0, _POINTS):
            row, target = self.inputs + point * self.span, self.products + point * loop.block
            patches = [row + x * self.depth for x in range(tile.width)]
            for at, total in enumerate(loop.sum(zeros, patches, weights + point * loop.block_size)):
                x, register = divmod(at, tile.registers)
                (target + (x * _POINTS * loop.block + register * self.lanes)).store(total)

    def _mix_outputs(self, image: Index, y: Index, x: Index, block: Index, overlap: Index) -> None:
        k, op, size = self.k, self.op, self.loop.block
        first = start_within(block * size, size, self.channels)
        table = ColumnTable(k, self.columns.reshape(len(self.columns), -1, self.lanes), block)
        biases = [
            None if op.bias is None else table.register(register)[op.bias]
            for register in range(self.loop.tile.registers)
        ]
        for column in k.range(0, self.loop.tile.width):
            products, corner = (
                self.products + column * (_POINTS * size),
                (image, y, x + column, first),
            )
            for channel, bias in zip(range(0, size, self.lanes), biases):
                points = [
                    (products + (at * size + channel)).load(self.lanes) for at in range(_POINTS)
                ]
                count = min(self.lanes, self.channels - channel)
                for row, factors in enumerate(_MIX_OUTPUTS):
                    with self._unless_done(row, overlap):
                        result = _mix(factors, points, bias).clamp(
                            op.arithmetic.low, op.arithmetic.high
                        )
                        pieces = [Piece(0, count, (row, 0, channel))]
                        Tile(k, corner).write(
                            op.expression, op.destinations, pieces, self.lanes, result
                        )

    def _unless_done(self, row: int, overlap: Index) -> contextlib.AbstractContextManager[None]:
        """A band that steps back skips its neighbour's rows, which it would round another way."""
        if row >= -self.height % _BAND:
            return contextlib.nullcontext()
        return self.k.when(self.k.alike(overlap)[0] <= row)
