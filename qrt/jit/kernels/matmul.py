"""The matrix product behind convolutions, FULLY_CONNECTED and BATCH_MATMUL.

A tile is a few pixels by a few registers of channels. Tiles at an edge step back and overlap their
neighbours, so one body of code serves them all.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from qrt.cker.arithmetic.products import Arithmetic
from qrt.jit.ir import expression as expressions
from qrt.jit.ir.builder import (
    I8,
    I32,
    I64,
    Index,
    Pointer,
    Value,
    minimum,
    next_power_of_two,
    reduce_each,
)
from qrt.jit.ir.kernel import Kernel, ceil_div, start_within
from qrt.jit.ir.tile import Piece, Tile
from qrt.jit.kernels.elementwise import Writer, write_registers
from qrt.jit.kernels.matmul_loop import InnerLoop, moved
from qrt.jit.kernels.matmul_tiles import MOST_SHARED_ROWS, Walk, choose_tile
from qrt.jit.kernels.products import ColumnTable, Sums, dot_for, weight_zero_point
from qrt.jit.targets.portable import Dot, with_sign
from qrt.plan.memory import Buffer, Frame, View


class LiveWeights(NamedTuple):
    """Weights that are computed during the run, already in the dot's type."""

    steps: View  # [*batch, step, channel, depth]
    start: View | None  # [*batch, channel]: what the sums start from
    excess: int  # by which the true weights exceed these


class RowQuantization(NamedTuple):
    """Of a hybrid product's input: [*batch, y, x]."""

    scales: View
    zero_points: View  # as the dot sees them


@dataclass(eq=False, kw_only=True)
class Matmul(Writer):
    """result[*batch, y, x, channel] = sum(patch[*batch, y, x] * weights[channel])

    A pixel's patch is a run of `run` elements at each of `runs` from its place in `source`.
    Constant weights with several groups take the group from the last batch axis.
    """

    source: View  # [*batch, y, x]
    runs: Sequence[int] = (0,)
    run: int
    weights: np.ndarray | LiveWeights  # [group, channel, patch]
    bias: np.ndarray | None = None
    arithmetic: Arithmetic
    rows: RowQuantization | None = None

    def reads(self) -> list[Buffer]:
        live = self.weights[:2] if isinstance(self.weights, LiveWeights) else ()
        views = (self.source, *live, *(self.rows or ()))
        return super().reads() + [view.buffer for view in views if view]

    def emit(self, k: Kernel) -> None:
        self.fill_borders(k)
        _Emitter(k, self._with_pixels_joined(k.isa.lanes)._in_longest_rows()).emit()

    def _with_pixels_joined(self, lanes: int) -> Matmul:
        """Where channels are too few for a register, neighbouring pixels become one wider pixel.

        Their patches overlap, so the joint patch is little longer than one of them.
        """
        *outer, width, channels = self.shape
        step = self.source.strides[-1]
        if isinstance(self.weights, LiveWeights) or self.rows or not 0 < step < self.run:
            return self
        counts = [n for n in range(1, lanes // channels + 1) if width % n == 0]
        count = max(counts, default=1)
        interiors = [
            to.interior(0) if isinstance(to, Frame) and to.phases == 1 else to
            for to in self.destinations
        ]
        shape = (*outer, width // count, count * channels)
        joined = replace(self, destinations=interiors).reshaped(shape) if count > 1 else None
        if joined is None or len(self.weights) > 1:
            return self
        run, zero = self.run + (count - 1) * step, weight_zero_point(self.arithmetic)
        weights = np.full((count, channels, len(self.runs), run), zero, self.weights.dtype)
        for pixel, own in enumerate(weights):
            own[..., pixel * step :][..., : self.run] = self.weights.reshape(channels, -1, self.run)
        return replace(
            self,
            expression=joined[0],
            destinations=joined[1],
            source=self.source.narrow(-1, 0, width // count, count),
            run=run,
            weights=weights.reshape(1, count * channels, -1),
            bias=None if self.bias is None else np.tile(self.bias, count),
        )

    def _in_longest_rows(self) -> Matmul:
        """Where images are dense, all their pixels make one row, which tiles with less waste."""
        *batch, height, width, channels = self.shape
        pixels = [[*batch, 1, height * width]]
        if isinstance(self.weights, np.ndarray) and len(self.weights) == 1:
            pixels.insert(0, [1, 1, math.prod(pixels[0])])
        for shape in pixels:
            merged = self.reshaped([*shape, channels])
            source, *rows = (view.reshape(shape) for view in (self.source, *(self.rows or ())))
            if merged and source and all(rows):
                return replace(
                    self,
                    expression=merged[0],
                    destinations=merged[1],
                    source=source,
                    rows=RowQuantization(*filter(None, rows)) if rows else None,
                )
        return self


def excess_of(weights: np.ndarray, zero_point: int, dot: Dot) -> int:
    """What a byte dot must leave out of each weight for it to fit. The inputs' sum restores it."""
    if dot.weight_type != I8 or (zero_point == 0 and weights.dtype == I8):
        return 0
    if int(weights.min()) - zero_point >= -128 and int(weights.max()) - zero_point <= 127:
        return 0
    return (0 if weights.dtype == I8 else 128) - zero_point


class _Emitter:
    def __init__(self, k: Kernel, op: Matmul) -> None:
        self.k, self.op, self.lanes = k, op, k.isa.lanes
        self.dot = dot_for(k.isa, op.source.dtype)
        *self.batch, self.height, self.width, self.channels = op.shape
        self.depth = len(op.runs) * op.run
        # Bytes that the dot takes as words are widened once for all the tile's channels.
        self.widens = self.dot.input_type.itemsize > op.source.dtype.itemsize
        runs, run = ((0,), self.depth) if self.widens else (op.runs, op.run)
        is_int16 = op.source.dtype.itemsize == 2
        # With one register of channels the loads set the pace, so a tall tile shares its rows.
        is_stacked = set(np.diff(runs)) == {op.source.strides[-2]} and len(runs) <= MOST_SHARED_ROWS
        shared = len(runs) if is_stacked and self.channels <= self.lanes and not is_int16 else 1
        count = len(runs) * ceil_div(run, self.dot.depth)
        self.tile = choose_tile(k.isa, self.dot, op.shape[-3:], count, shared)
        walk = Walk.over(runs, run, self.dot, self.tile, is_int16)
        self.loop = InnerLoop(k, self.dot, self.tile, walk)
        self.pixels = [(y, x) for y in range(self.tile.height) for x in range(self.tile.width)]
        self.block = self.loop.block
        self.blocks = ceil_div(self.channels, self.block)
        self._plan_weights()

    def _plan_weights(self) -> None:
        op, weights = self.op, self.op.weights
        columns = self.loop.columns(self.channels)
        if isinstance(weights, LiveWeights):
            self.groups, self.excess = 1, weights.excess
            self.sums = Sums(op.arithmetic, np.zeros(1, self.dot.accumulator_type), None)
        else:
            zero_point = weight_zero_point(op.arithmetic)
            self.groups, self.excess = len(weights), excess_of(weights, zero_point, self.dot)
            by_channel = weights.reshape(-1, self.depth)
            self.sums = Sums.of(op.arithmetic, op.source, self.dot, by_channel, op.bias)
            columns = np.arange(self.groups)[:, None, None] * self.channels + columns
            self.loop = replace(self.loop, offset=zero_point + self.excess)
            if self._reads_weights_once() and weights.itemsize < self.dot.weight_type.itemsize:
                self.loop = replace(self.loop, byte_type=weights.dtype)
            self.packed = self.loop.pack(by_channel, columns)
        self.columns = columns.reshape(-1, self.tile.registers, self.lanes)

    def _reads_weights_once(self) -> bool:
        """Then memory sets the pace, and widening bytes costs less than fetching words."""
        return math.prod(self.op.shape[:-1]) == self.groups * len(self.pixels)

    def emit(self) -> None:
        k, tile = self.k, self.tile
        grid = (*self.batch, ceil_div(self.height, tile.height), ceil_div(self.width, tile.width))
        per_part = self.loop.blocks_per_part(self.channels, math.prod(grid) * len(self.pixels))
        if math.prod(grid) == 1 and not (self.widens or self.excess):
            per_part = 1  # Blocks have no work in common, so each can go to any thread.
        parts = ceil_div(self.blocks, per_part)
        cycles = per_part * (tile.cycles + expressions.cost(self.op.expression) * len(self.pixels))
        for part, *batch, y, x in k.share(parts, *grid, cycles=cycles):
            y = start_within(y * tile.height, tile.height, self.height)
            x = start_within(x * tile.width, tile.width, self.width)
            corner = [*batch, y, x]
            patches = self._patches(corner)
            corrections = self._corrections(patches) if self.excess else None
            first = part * per_part
            last = minimum(first + per_part, self.blocks)
            for block in k.range(first, last) if per_part > 1 else [part]:
                self._emit_tile(corner, block, patches, corrections)

    def _at_pixels(self, view: View, corner: Sequence[Index]) -> list[Pointer]:
        origin = self.k.at(view, corner)
        return [origin + (y * view.strides[-2] + x * view.strides[-1]) for y, x in self.pixels]

    def _patches(self, corner: Sequence[Index]) -> list[Pointer]:
        k, op = self.k, self.op
        patches = self._at_pixels(op.source, corner)
        if not self.widens:
            return patches
        lanes = min(k.isa.vector_bytes // 2, next_power_of_two(op.run))
        pitch = ceil_div(self.depth + lanes, lanes) * lanes
        scratch = k.scratch(self.dot.input_type, pitch * len(patches))
        widened = [scratch + at * pitch for at in range(len(patches))]
        for run, at, pieces in self._pieces(patches, lanes):
            for piece, copy in zip(pieces, moved(widened, run * op.run + at)):
                copy.store(piece.load(lanes).astype(copy.dtype))
        return widened

    def _pieces(
        self, patches: list[Pointer], lanes: int, carry: list[Value] | None = None
    ) -> Iterator[tuple[Index, Index, list[Pointer]]]:
        """A loop through the patches, `lanes` at a time: the run, the place in it, the pointers."""
        k, op = self.k, self.op
        runs = k.table(np.array(op.runs, I64)) if len(op.runs) > 1 else None
        for run in k.range(0, len(op.runs), 1, carry):
            offset = (runs + run).load() if runs else op.runs[0]
            for at in k.range(0, op.run, lanes, carry):
                yield run, at, moved(patches, offset + at)

    def _corrections(self, patches: list[Pointer]) -> list[Pointer]:
        """Each patch's sum times the weights' excess."""
        k, dot, width = self.k, self.dot, self.k.isa.vector_bytes
        ones = k.table((np.arange(self.op.run + width) < self.op.run).astype(I8))
        sums = [k.constant(0, I32, self.lanes)] * len(patches)
        for _, at, pieces in self._pieces(patches, width, sums):
            inputs = (with_sign(piece.load(width), dot.input_type) for piece in pieces)
            weights = (ones + at).load(width)
            sums[:] = [dot.accumulate(total, x, weights) for total, x in zip(sums, inputs)]
        scratch = k.scratch(I32, len(patches) + self.lanes)
        for at in range(0, len(patches), self.lanes):
            (scratch + at).store(reduce_each(sums[at:][: self.lanes], operator.add) * self.excess)
        return [scratch + at for at in range(len(patches))]

    def _emit_tile(
        self,
        corner: list[Index],
        block: Index,
        patches: list[Pointer],
        corrections: list[Pointer] | None,
    ) -> None:
        k, op, registers = self.k, self.op, range(self.tile.registers)
        channel = start_within(block * self.block, self.block, self.channels)
        if self.groups > 1:
            block = corner[-3] * self.blocks + block
        table = ColumnTable(k, self.columns, block)
        starts = [table.register(at)[self.sums.start] for at in registers]
        if isinstance(op.weights, LiveWeights):
            weights = k.at(op.weights.steps, [*corner[:-2], 0, channel])
            pitch = op.weights.steps.strides[-3]
            if op.weights.start:
                start = k.at(op.weights.start, [*corner[:-2], channel])
                starts = [(start + at * self.lanes).load(self.lanes) for at in registers]
        else:
            weights, pitch = self.packed + block * self.loop.block_size, 0

        sums = starts * len(self.pixels)
        if op.rows:
            zero_points = [at.load() for at in self._at_pixels(op.rows.zero_points, corner)]
            sums = [start * zero_point for zero_point in zero_points for start in starts]
        if corrections:
            terms = [correction.load().splat(self.lanes) for correction in corrections]
            sums = [start + term for term in terms for start in starts]
        sums = self.loop.sum(sums, patches, weights, pitch)

        scales = self._at_pixels(op.rows.scales, corner) if op.rows else None
        for register in registers:
            finish = self.sums.finisher(table.register(register))
            for pixel, at in enumerate(range(register, len(sums), len(registers))):
                sums[at] = finish(sums[at], scales[pixel].load() if scales else None)
        pieces = [
            [Piece(0, min(self.lanes, self.channels - first), (y, x, first))]
            for y, x in self.pixels
            for first in range(0, self.block, self.lanes)
        ]
        narrow = functools.partial(self.sums.narrow, k)
        write_registers(Tile(k, [*corner, channel]), op, list(zip(sums, pieces)), narrow)
