"""Float rows times constant weights that stay narrow, in float arithmetic.

A few rows meet each weight as it is widened, in registers. For more, a part of the weights is
widened into scratch memory, where it stays in cache while the rows pass through Matmul's
microkernel. Either way a sum takes its terms in order, so a row's bits do not depend on the others.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from qrt.cker.arithmetic.products import FloatArithmetic
from qrt.compiler.ir import assume
from qrt.compiler.ir import expression as expressions
from qrt.compiler.ir.kernel import Kernel, Op, start_within
from qrt.compiler.ir.narrow import as_float, real
from qrt.compiler.ir.scalar import each
from qrt.compiler.ir.tile import Destination, Piece, Tile, as_stored
from qrt.compiler.ir.values import F32, Index, Pointer, Value, concatenate, minimum, unravel
from qrt.compiler.kernels.elementwise import Writer, write_registers
from qrt.compiler.kernels.matmul_tiles import TileShape, Walk, choose_tile
from qrt.compiler.kernels.microkernel import Microkernel, Panels, moved
from qrt.compiler.kernels.packing import Pack
from qrt.compiler.kernels.prefetch import Prefetch
from qrt.compiler.kernels.products import dot_for
from qrt.compiler.memory.views import Buffer, View, ceil_div
from qrt.compiler.targets import Isa
from qrt.graph.extents import capacities

_MOST_STREAMING_TILES = 2  # of rows, each of which widens the weights again
_FEWEST_STREAMING_PANELS, _MOST_STREAMING_PANELS = 2, 4  # for sums that do not wait on each other
_REGISTERS_TO_WIDEN = 3  # a panel's weights, scales and zero points
_UNROLLED_TERMS = 4
_CYCLES_TO_WIDEN = 2  # a register of weights


class StoredWeights(NamedTuple):
    """NarrowWeights as views. An int16 holds several levels, or else the bits of a float16."""

    words: View  # [channel, word]
    scales: View | None  # [channel, block]
    zero_points: View | None


@dataclass(eq=False, kw_only=True)
class WeightOnlyMatmul(Writer):
    """result[*batch, row, channel] = bias + sum(source * (levels - zero_points) * scales)"""

    source: View  # [*batch, row, depth]
    weights: StoredWeights  # and [panel, word or block, lane] once it is tiled
    bias: View | None
    arithmetic: FloatArithmetic
    microkernel: Microkernel | None = None

    def accepts(self, place: Destination) -> bool:
        return isinstance(place, View) and super().accepts(place)

    def reads(self) -> list[Buffer]:
        views = self.source, *self.weights, self.bias
        return super().reads() + [view.buffer for view in views if view]

    def streaming_tile(self, isa: Isa) -> TileShape | None:
        """None for many rows, unless there is no RAM to spare for widened weights."""
        *batch, rows, channels = capacities(self.shape)
        tallest = isa.registers // _FEWEST_STREAMING_PANELS - _REGISTERS_TO_WIDEN
        tiles = ceil_div(rows, tallest)
        if math.prod(batch) * tiles > _MOST_STREAMING_TILES and not isa.prefers_size:
            return None
        height = ceil_div(rows, tiles)
        most = min(_MOST_STREAMING_PANELS, ceil_div(channels, isa.lanes))
        panels = min(isa.registers // (height + _REGISTERS_TO_WIDEN), most)
        cycles = self.source.shape[-1] * height * panels * isa.costs.dot(F32.itemsize)
        return TileShape(1, height, panels, 1, cycles, is_tight=True)

    def tiled(self, isa: Isa) -> list[Op]:
        rows, channels = capacities(self.shape[-2:])
        dot, depth = dot_for(isa, self.source.buffer.dtype), self.source.shape[-1]
        dots = depth // dot.depth
        tile = self.streaming_tile(isa) or choose_tile(isa, dot, (1, rows, channels), dots, 1)
        microkernel = Microkernel(isa, dot, tile, Walk.over((0,), depth, dot, tile, False))

        packs: list[Op] = []

        def packed(view: View) -> View:
            layout = replace(microkernel.layout(channels, 1, view.shape[1]), terms=1, half=None)
            pack = Pack.of(view, replace(layout, dots=view.shape[1], dtype=view.dtype))
            packs.append(pack)
            return pack.target

        words, *by_block = self.weights
        weights = StoredWeights(packed(words), *(view and packed(view) for view in by_block))
        return [*packs, replace(self, weights=weights, microkernel=microkernel)]

    def emit(self, k: Kernel) -> None:
        assert self.microkernel
        assume.contiguous(self.source, *filter(None, [self.bias]))
        assume.fit(self.source, *self.views())
        emitter = _Emitter(k, self, self.microkernel)
        if self.streaming_tile(k.isa):
            emitter.emit_streaming()
        else:
            emitter.emit_in_parts()


class _Emitter:
    """A column is the channels of one tile. Sums are listed by row, then by panel."""

    def __init__(self, k: Kernel, op: WeightOnlyMatmul, microkernel: Microkernel) -> None:
        self.k, self.op, self.microkernel, self.lanes = k, op, microkernel, k.isa.lanes
        self.tile, self.width = microkernel.tile, microkernel.block
        *batch, self.rows, self.channels = op.shape
        self.grid = *batch, ceil_div(self.rows, self.tile.width)  # of the tiles in a column
        self.depth = op.source.shape[-1]
        self.layout = microkernel.layout(self.channels, 1, self.depth)
        self.columns = ceil_div(self.channels, self.width)
        self.cycles_to_widen = _CYCLES_TO_WIDEN * self.depth * self.tile.registers

    def emit_streaming(self) -> None:
        k, cycles = self.k, self.cycles_to_widen + self.tile.cycles
        for column, *place in k.share(self.columns, *self.grid, cycles=cycles):
            corner, channel = self._corner(place), self._first_channel(column)
            rows, sums = self._rows(corner), self._biases(channel)
            for term, weights in self._widened(channel, sums):
                for row, at in enumerate(moved(rows, term)):
                    x, first = at.load(), row * len(weights)
                    own = [w.multiply_add(x, total) for w, total in zip(weights, sums[first:])]
                    sums[first : first + len(own)] = own
                    k.isa.settle(own)  # LLVM would load early, and spill sums to make room.
            self._write(corner, channel, sums)

    def emit_in_parts(self) -> None:
        """Where rows outnumber channels, each thread widens all the weights for a band of them."""
        k, tile, grid, column_size = self.k, self.tile, self.grid, self.depth * self.width
        tiles = math.prod(capacities(grid))
        row_count = tiles * tile.width
        per_part = self.microkernel.blocks_per_part(self.layout, row_count, k.threads)
        if row_count * self.depth * F32.itemsize <= k.isa.weight_cache_bytes:
            per_part = 1  # The rows stay in cache themselves.
        bands = k.threads if row_count >= self.channels else 1
        per_tile = tile.cycles + expressions.cost(self.op.expression) * tile.width
        cycles = per_part * (self.cycles_to_widen + per_tile * tiles / bands)
        dot, per_band = self.microkernel.dot, ceil_div(math.prod(grid), bands)
        scratch = k.scratch(dot.weight_type, per_part * column_size)

        def columns(part: Index) -> Iterator[tuple[Index, Pointer]]:
            first = part * per_part
            for column in k.range(first, minimum(first + per_part, self.columns)):
                yield self._first_channel(column), scratch + (column - first) * column_size

        for part, band in k.share(ceil_div(self.columns, per_part), bands, cycles=cycles):
            for channel, widened in columns(part):
                self._widen_column(channel, widened)
            band, count, total = k.alike(band, per_band, math.prod(grid))
            for number in each(k, band * count, ((band + 1) * count).minimum(total)):
                corner = self._corner(unravel(number, grid))
                rows = self._rows(corner)
                for channel, widened in columns(part):
                    panels = Panels(widened, self.lanes * dot.depth, self.width * dot.depth)
                    sums = self.microkernel.accumulate(k, self._biases(channel), rows, panels)
                    self._write(corner, channel, sums)

    def _widen_column(self, channel: Index, target: Pointer) -> None:
        """As [dot, panel, lane, term]. A turn of the loop over the terms gives whole dots."""
        dot, lanes, terms = self.microkernel.dot, self.lanes, []
        order = np.arange(dot.depth * lanes).reshape(dot.depth, lanes).T.ravel().tolist()
        for term, weights in self._widened(channel):
            terms.append(weights)
            if len(terms) == dot.depth:
                row = target + (term - (dot.depth - 1)) * self.width
                for panel, registers in enumerate(zip(*terms)):
                    stored = as_stored(self.k, concatenate(registers), target.dtype)
                    (row + panel * lanes * dot.depth).store(stored.shuffle(order))
                terms.clear()

    def _corner(self, place: list[Index]) -> list[Index]:
        *batch, at = place
        return [*batch, start_within(at * self.tile.width, self.tile.width, self.rows)]

    def _first_channel(self, column: Index) -> Index:
        return start_within(column * self.width, self.width, self.channels)

    def _rows(self, corner: list[Index]) -> list[Pointer]:
        first = self.k.at(self.op.source, corner)
        return [first + row * self.op.source.strides[-2] for row in range(self.tile.width)]

    def _biases(self, channel: Index) -> list[Value]:
        k, bias = self.k, self.op.bias
        return [
            k.at(bias, [channel + start]).load(self.lanes)
            if bias
            else k.constant(0, F32, self.lanes)
            for start in range(0, self.width, self.lanes)
        ] * self.tile.width

    def _widened(
        self, channel: Index, carry: list[Value] | None = None
    ) -> Iterator[tuple[Index, list[Value]]]:
        """A loop that gives the weights of each term, and prefetches the next column."""
        k, (words, scales, zero_points) = self.k, self.op.weights
        first_panel = self.layout.first_panel(channel, self.tile.registers)

        def registers(view: View, at: Index) -> list[Value]:
            first, panels = k.at(view, (first_panel, at)), range(self.tile.registers)
            return [(first + panel * view.strides[0]).load(self.lanes) for panel in panels]

        def next_column(view: View) -> Prefetch:
            size = self.tile.registers * view.strides[0]
            return Prefetch(k.at(view, (first_panel,)) + size, size)

        per_word, blocks = self.depth // words.shape[1], scales.shape[1] if scales else 1
        per_block = words.shape[1] // blocks
        unroll = math.gcd(per_block, ceil_div(_UNROLLED_TERMS, per_word))
        prefetch = next_column(words)
        nothing = [None] * self.tile.registers
        for block in k.range(0, blocks, 1, carry):
            for view in filter(None, (scales, zero_points)):
                next_column(view).emit(k, block, blocks)
            of_block = [
                [as_float(k, x) for x in registers(view, block)] if view else nothing
                for view in (scales, zero_points)
            ]
            for iteration in k.range(0, per_block // unroll, 1, carry):
                number = block * (per_block // unroll) + iteration
                prefetch.emit(k, number, words.shape[1] // unroll)
                for step in range(unroll):
                    word = number * unroll + step
                    loaded = registers(words, word)
                    for field in range(per_word):
                        by_panel = zip(loaded, *of_block)
                        weights = [real(k, x, field, per_word, *own) for x, *own in by_panel]
                        yield word * per_word + field, weights

    def _write(self, corner: list[Index], channel: Index, sums: list[Value]) -> None:
        op, starts = self.op, range(0, self.width, self.lanes)
        pieces = [
            [Piece(0, min(self.lanes, self.channels - start), (row, start))]
            for row in range(self.tile.width)
            for start in starts
        ]
        clamp = functools.partial(
            self.k.isa.clamp_floats, low=op.arithmetic.low, high=op.arithmetic.high
        )
        write_registers(Tile(self.k, [*corner, channel]), op, zip(sums, pieces), clamp)
