"""Float convolutions three rows high, in half of their multiplications: Winograd's F(4, 3).

Down a column, four outputs are a product of polynomials, which its values at six points settle.
So a band's six input rows are mixed into one row for each point, each of those is convolved with
its own mix of the weights, and the six results are mixed into four rows.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from qrt.cker.arithmetic.products import FloatArithmetic
from qrt.cker.nn.window import Window
from qrt.graph import Shape
from qrt.graph.extents import capacities
from qrt.jit.ir import expression as expressions
from qrt.jit.ir.builder import F32, Index, Pointer, Value, minimum
from qrt.jit.ir.kernel import Kernel, Op, start_within
from qrt.jit.ir.tile import Piece, Tile
from qrt.jit.kernels.elementwise import Writer
from qrt.jit.kernels.matmul_tiles import Walk, choose_tile
from qrt.jit.kernels.microkernel import Microkernel
from qrt.jit.kernels.packing import Layout, Pack
from qrt.jit.targets import Isa
from qrt.plan.memory import Buffer, View, ceil_div

_BAND, _TAPS, _POINTS = 4, 3, 6

# The sixth point is infinity. These round half as badly as the textbook's 0, ±1 and ±2.
_FINITE = np.array([0, 0.75, -0.75, 1.5, -1.5])


def _powers(count: int) -> np.ndarray:
    """[point, coefficient]: what evaluates a polynomial at each point."""
    return np.vstack([np.vander(_FINITE, count, increasing=True), np.eye(count)[-1]])


# A point's polynomial has the other finite points for roots, and exact coefficients.
_ROOTS = [_FINITE[np.arange(len(_FINITE)) != point] for point in range(_POINTS)]
_MIX_INPUTS = np.array([np.append(np.poly(roots)[::-1], 0)[:_POINTS] for roots in _ROOTS])
MIX_WEIGHTS = _powers(_TAPS) / (_MIX_INPUTS * _powers(_POINTS)).sum(1, keepdims=True)
_MIX_OUTPUTS = _powers(_BAND).T


def pays(window: Window, depth: int, output: Shape, lanes: int) -> bool:
    """Products must outweigh the mixing, and pixels the reading of twice as many weights."""
    _, height, width, channels = capacities(output)
    bands = ceil_div(height, _BAND)
    if (window.size[0], window.stride, window.dilation) != (_TAPS, (1, 1), (1, 1)):
        return False
    fills_bands = height >= max(_BAND, 0.75 * _BAND * bands)
    is_deep = window.size[1] * depth >= 24 and channels >= lanes
    return fills_bands and is_deep and bands * width >= 2 * lanes


@dataclass(eq=False, kw_only=True)
class Winograd(Writer):
    source: View  # [batch, y, x, channel], with its padding, in dense rows
    weights: View  # [point, channel, patch]: the rows of the filters, mixed by MIX_WEIGHTS
    bias: View | None
    arithmetic: FloatArithmetic
    tiling: tuple[Microkernel, Layout] | None = None  # once it is tiled, and `weights` are packed

    def reads(self) -> list[Buffer]:
        views = (self.source, self.weights, self.bias)
        return super().reads() + [view.buffer for view in views if view]

    def tiled(self, isa: Isa) -> list[Op]:
        (_, _, width, channels), run, dot = (
            capacities(self.shape),
            self.weights.shape[-1],
            isa.float_dot,
        )
        tile = choose_tile(isa, dot, (1, width, channels), run, 1)
        microkernel = Microkernel(isa, dot, tile, Walk.over((0,), run, dot, tile, is_int16=False))
        pack = Pack.of(self.weights, microkernel.layout(channels, 1, run))
        return [pack, replace(self, weights=pack.target, tiling=(microkernel, pack.layout))]

    def emit(self, k: Kernel) -> None:
        assert self.tiling
        self.fill_borders(k)
        _Emitter(k, self, *self.tiling).emit()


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

    def __init__(self, k: Kernel, op: Winograd, loop: Microkernel, layout: Layout) -> None:
        self.k, self.op, self.loop, self.layout, self.lanes = k, op, loop, layout, k.isa.lanes
        _, self.height, self.width, self.channels = capacities(op.shape)
        self.depth = op.source.shape[-1]
        self.span = (
            ceil_div((loop.tile.width - 1) * self.depth + layout.run, self.lanes) * self.lanes
        )
        self.inputs = k.scratch(F32, _POINTS * self.span)
        self.products = k.scratch(F32, loop.tile.width * _POINTS * loop.block)

    def emit(self) -> None:
        k, loop, tile = self.k, self.loop, self.loop.tile
        (batch, height, width, _), blocks = self.op.shape, ceil_div(self.channels, loop.block)
        grid = (batch, ceil_div(height, _BAND), ceil_div(width, tile.width))
        columns = math.prod(capacities(grid[:2])) * self.width
        per_part = loop.blocks_per_part(self.layout, columns, k.threads, _POINTS)
        finishing = _BAND * tile.accumulators * expressions.cost(self.op.expression)
        cycles = per_part * (_POINTS * tile.cycles + finishing)
        for part, image, band, x in k.share(ceil_div(blocks, per_part), *grid, cycles=cycles):
            y = start_within(band * _BAND, _BAND, self.height)
            x = start_within(x * tile.width, tile.width, self.width)
            self._mix_inputs(k.at(self.op.source, (image, y, x)))
            first = part * per_part
            for block in k.range(first, minimum(first + per_part, blocks)):
                channel = start_within(block * loop.block, loop.block, self.channels)
                self._multiply(channel)
                self._mix_outputs(image, y, x, channel, band * _BAND - y)

    def _mix_inputs(self, corner: Pointer) -> None:
        pitch = self.op.source.strides[1]
        for at in self.k.range(0, self.span, self.lanes):
            source, target = corner + at, self.inputs + at
            rows = [(source + y * pitch).load(self.lanes) for y in range(_POINTS)]
            for point, factors in enumerate(_MIX_INPUTS):
                (target + point * self.span).store(_mix(factors, rows))

    def _multiply(self, channel: Index) -> None:
        """Into `products`, as [x, point, channel]."""
        loop, tile = self.loop, self.loop.tile
        zeros = [self.k.constant(0, F32, self.lanes)] * (tile.width * tile.registers)
        for point in self.k.range(0, _POINTS):
            row, target = self.inputs + point * self.span, self.products + point * loop.block
            patches = [row + x * self.depth for x in range(tile.width)]
            weights = loop.panels(self.k.at(self.op.weights, (point,)), self.layout, channel)
            for at, total in enumerate(loop.accumulate(self.k, zeros, patches, weights)):
                x, register = divmod(at, tile.registers)
                (target + (x * _POINTS * loop.block + register * self.lanes)).store(total)

    def _mix_outputs(self, image: Index, y: Index, x: Index, first: Index, overlap: Index) -> None:
        k, op, size = self.k, self.op, self.loop.block
        biases = [
            (k.at(op.bias, (first,)) + channel).load(self.lanes) if op.bias else None
            for channel in range(0, size, self.lanes)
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
