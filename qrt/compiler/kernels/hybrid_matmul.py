"""Quantized rows times constant weights of 8, 4 or 2 bits: the product of a language model.

With few rows, memory sets the pace, so the kernel reads the weights as one prefetched stream. With
many, it is tiled as Matmul is, and fetches each tile's weights while it works with the last's.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from qrt.cker.arithmetic.hybrid import INT8_SPAN
from qrt.cker.arithmetic.products import HybridArithmetic
from qrt.cker.nn.narrow import NarrowWeights
from qrt.compiler.ir import assume
from qrt.compiler.ir import expression as expressions
from qrt.compiler.ir.kernel import Kernel, Op, start_within
from qrt.compiler.ir.tile import Destination, Piece, Tile
from qrt.compiler.ir.values import F32, I8, I16, I32, Index, Pointer, Value, concatenate, minimum
from qrt.compiler.kernels.elementwise import Writer, write_registers
from qrt.compiler.kernels.hybrid_packing import PackPanels, PanelLayout, hybrid_dot
from qrt.compiler.kernels.hybrid_tiles import CHAINS, choose_tile
from qrt.compiler.kernels.late_epilogue import SPARE_REGISTERS, LateEpilogue
from qrt.compiler.kernels.microkernel import moved
from qrt.compiler.kernels.prefetch import Prefetch, prefetch_tile
from qrt.compiler.memory.views import Buffer, View, ceil_div
from qrt.compiler.targets import Isa
from qrt.compiler.targets.portable import Dot
from qrt.graph.extents import capacity

_LONGEST_OVERLAPPING_RUN = 64  # terms
_MOST_UNROLLED_TERMS = 32
_MOST_UNROLLED_DOTS = 96  # Beyond that, unrolling only makes more code to compile.
_TASKS_PER_THREAD = 4  # so that uneven shares matter little

# For a late epilogue. A shorter loop has too few iterations, and beside a longer one it is cheap.
_LATE_DEPTHS, _LEAST_LATE_ROWS = range(128, 513), 32

# The processor's own prefetcher stops at each page, so a stream needs hints this many bytes ahead.
_PREFETCH_DISTANCE = 2048
_MEMORY_BYTES_PER_CYCLE = 8

# Adding a small integer to this float's bits adds it to the float. So a sum that starts from those
# bits is converted by one subtraction.
_BIAS, _LARGEST_BIASED = 1.5 * 2**23, 2**22
_BIAS_BITS = int(np.float32(_BIAS).view(I32))

_SideWork = Callable[[Index], None]
"""Emits one iteration's share of what a tile's loop does for other tiles."""


class QuantizedRows(NamedTuple):
    """A hybrid product's input. The axes of each view follow [*batch, row]."""

    levels: View  # [depth], in the type that the dot product takes
    scales: View  # [1], or [block] if the arithmetic has an `input_block_size`
    zero_points: View | None  # [1] of int32, if it is asymmetric or the levels are unsigned
    corrections: View | None  # [block]: minus its levels' total, times the weights' offset


@dataclass(eq=False, kw_only=True)
class HybridMatmul(Writer):
    """result[*batch, row, channel] = sum((levels - zero_point) * scale * weights * their scales)"""

    source: QuantizedRows
    weights: NarrowWeights  # of which only the levels count
    bias: View | None
    arithmetic: HybridArithmetic
    panels: View | None = None  # once it is tiled
    layout: PanelLayout | None = None
    dot: Dot | None = None

    def accepts(self, place: Destination) -> bool:
        return isinstance(place, View) and super().accepts(place)

    def reads(self) -> list[Buffer]:
        views = *self.source, self.panels, self.bias
        return super().reads() + [view.buffer for view in views if view]

    def tiled(self, isa: Isa) -> list[Op]:
        layout = PanelLayout.of(isa, self.arithmetic, *self.weights.shape)
        pack = PackPanels(self.weights, self.arithmetic.weight_scales, layout)
        # Fields are stored with an offset, so only a byte can be the lowest one.
        as_bytes = self.weights.stored if layout.dots_per_load == 1 else np.zeros(1, I8)
        dot = hybrid_dot(isa, self.arithmetic).for_weights(as_bytes)
        return [pack, replace(self, panels=pack.target, layout=layout, dot=dot)]

    def emit(self, k: Kernel) -> None:
        assert self.panels and self.layout and self.dot
        sources = [view for view in self.source if view]
        assume.contiguous(*sources, *filter(None, [self.bias]))
        assume.dense(self.panels)  # One tile's panels follow the last's.
        assume.fit(*sources, *self.views())
        _Emitter(k, self, self.panels, self.layout, self.dot).emit()


class _Emitter:
    """A run is a stretch of the depth that is summed in registers.

    It ends where a scale changes, or where 16-bit sums could overflow. If there are several, their
    totals gather in scratch, which leaves the registers to a larger tile. Sums and totals are
    listed by row, then by panel.
    """

    def __init__(
        self, k: Kernel, op: HybridMatmul, panels: View, layout: PanelLayout, dot: Dot
    ) -> None:
        self.k, self.op, self.layout, self.lanes = k, op, layout, layout.lanes
        self.panels, self.dot = panels, dot
        *self.batch, self.rows, _ = op.shape
        self.scales_blocks = bool(op.arithmetic.scaled_block_size)
        spare = SPARE_REGISTERS if self._gains_by_late_epilogue() else 0
        self.tile = tile = choose_tile(k.isa, dot, layout, capacity(self.rows), spare)
        self.width, self.tile_bytes = tile.panels * self.lanes, tile.panels * layout.panel_bytes
        self.band = self._tiles_per_band()

        self.block_size = op.arithmetic.scaled_block_size or layout.padded_depth
        self.run = math.gcd(self.block_size, dot.word_terms)
        self.unroll = math.gcd(self.run, _MOST_UNROLLED_TERMS) // layout.terms_per_load  # loads
        dots_per_load = tile.rows * tile.panels * layout.dots_per_load
        while self.unroll > 1 and self.unroll * dots_per_load > _MOST_UNROLLED_DOTS:
            self.unroll //= 2
        self.iterations = layout.padded_depth // (self.unroll * layout.terms_per_load)
        largest_sum = self.block_size * INT8_SPAN * 2 ** (op.arithmetic.weight_bits - 1)
        is_biased = k.isa.converts_slowly and largest_sum < _LARGEST_BIASED
        self.zero = _BIAS_BITS if is_biased else 0  # what the sums start from
        self.totals = k.scratch(F32 if self.scales_blocks else I32, tile.rows * self.width)
        self.late = None
        if spare and layout.channels % self.width == 0:
            late = LateEpilogue(k, op, tile.rows, tile.panels)
            self.late = late if late.turns <= self.iterations else None

    def _gains_by_late_epilogue(self) -> bool:
        """Only plain dot products, on x86 with 32 registers, leave units and registers free."""
        isa, layout, op = self.k.isa, self.layout, self.op
        has_room = isa.blends_beside_dots and isa.registers > 2 * SPARE_REGISTERS
        is_plain = not (self.dot.temporaries or layout.has_fields or self.scales_blocks)
        is_long = expressions.chains(isa, op.expression) > 1
        is_suited = layout.depth in _LATE_DEPTHS and capacity(self.rows) >= _LEAST_LATE_ROWS
        return has_room and is_plain and is_long and is_suited

    def _tiles_per_band(self) -> int:
        """A band of rows stays in cache while all the weights pass. Threads each need a task.

        Where the weights stay in cache too and the results outweigh them, bands are low. Whole rows
        are then written in order, and each thread keeps those that it has quantized.
        """
        k, rows, depth = self.k, capacity(self.rows), self.layout.depth
        are_cached = self.panels.buffer.nbytes <= 2 * k.isa.weight_cache_bytes
        goes_by_rows = are_cached and rows * F32.itemsize >= depth
        room = k.isa.costs.l1_bytes if goes_by_rows else k.isa.weight_cache_bytes
        bands = ceil_div(rows * depth * self.dot.input_type.itemsize, room)
        columns = ceil_div(self.layout.channels, self.width)
        if goes_by_rows or (columns % k.threads and columns < _TASKS_PER_THREAD * k.threads):
            bands = ceil_div(bands, k.threads) * k.threads
        return ceil_div(ceil_div(rows, self.tile.rows), bands)

    def emit(self) -> None:
        k, layout, tile = self.k, self.layout, self.tile
        tiles, (whole, rest) = ceil_div(self.rows, tile.rows), divmod(layout.channels, self.width)
        epilogue = expressions.cost(self.op.expression) * tile.rows * tile.panels
        cycles = max(
            self.band * (tile.cycles * layout.depth / layout.terms + epilogue),
            self.tile_bytes / _MEMORY_BYTES_PER_CYCLE,
        )
        grid = *self.batch, ceil_div(tiles, self.band), whole + bool(rest)
        for *batch, band, column in k.share(*grid, cycles=cycles):
            first = band * self.band
            last = minimum(first + self.band, k.index(tiles))
            if self.late:
                self._emit_overlapped(self.late, batch, first, last, column)
                continue
            for at in k.range(first, last) if self.band > 1 else [first]:
                corner = self._corner(batch, at)
                turn = at - first if self.band > 1 else 0
                if not (whole and rest):
                    self._emit_tile(corner, column, rest or self.width, turn)
                    continue
                is_whole = k.alike(column)[0] < whole
                for condition, channels in (is_whole, self.width), (~is_whole, rest):
                    with k.when(condition):
                        self._emit_tile(corner, column, channels, turn)

    def _corner(self, batch: list[Index], tile: Index) -> list[Index]:
        return [*batch, start_within(tile * self.tile.rows, self.tile.rows, self.rows)]

    def _emit_tile(self, corner: list[Index], column: Index, channels: int, turn: Index) -> None:
        results = self._results(corner, column, channels, self._prefetching(column, turn))
        pieces = (
            [Piece(0, min(self.lanes, channels - start), (row, start))]
            for row in range(self.tile.rows)
            for start in range(0, channels, self.lanes)
        )
        tile = Tile(self.k, [*corner, column * self.width])
        write_registers(tile, self.op, zip(results, pieces), self._clamp)

    def _emit_overlapped(
        self, late: LateEpilogue, batch: list[Index], first: Index, last: Index, column: Index
    ) -> None:
        """A band's tiles, each of which is written while the next one is summed."""
        k, left = self.k, column * self.width

        def side_work(at: Index, iteration: Index) -> None:
            self._prefetching(column, at - first)(iteration)
            earlier_tiles, turn = k.alike(at - first, iteration)
            with k.when((earlier_tiles > 0) & (turn < late.turns)):
                late.write([*self._corner(batch, at - 1), left], iteration)

        for at in k.range(first, last):
            beside = functools.partial(side_work, at)
            results = self._results(self._corner(batch, at), column, self.width, beside)
            late.hold(map(self._clamp, results))
        for turn in k.range(0, late.turns):
            late.write([*self._corner(batch, last - 1), left], turn)

    def _prefetching(self, column: Index, turn: Index) -> _SideWork:
        """`turn` is a tile's place in the band, which decides its part of the next weights."""
        first = self.k.at(self.panels, [column * self.tile.panels])
        is_one_stream = self.band == 1 and self.tile.panels == 1
        ahead = first + (_PREFETCH_DISTANCE if is_one_stream else self.tile_bytes)
        prefetch = Prefetch.share(ahead, self.tile_bytes, turn, self.band)
        return lambda iteration: prefetch.emit(self.k, iteration, self.iterations)

    def _results(
        self, corner: list[Index], column: Index, channels: int, beside: _SideWork
    ) -> list[Value]:
        """Of a tile, yet to be clamped."""
        k, op, layout, lanes = self.k, self.op, self.layout, self.lanes
        first, starts = k.at(self.panels, [column * self.tile.panels]), range(0, channels, lanes)
        panels = [first + at * layout.panel_bytes for at in range(len(starts))]
        prefetch_tile(k, op.views(), [*corner, column * self.width], self.tile.rows, channels)
        sums = self._accumulate(corner, panels, beside)

        # The scales that did not change along the depth have been left for now.
        row_scales = [] if op.arithmetic.input_block_size else self._rows(op.source.scales, corner)
        channel, results = column * self.width, []
        for (row, (panel, start)), total in zip(
            itertools.product(range(self.tile.rows), zip(panels, starts)), sums
        ):
            scales = [] if layout.block_size else [self._scales(panel, 0)]
            scales += [at.load() for at in row_scales[row : row + 1]]
            bias = k.at(op.bias, [channel + start]).load(lanes) if op.bias else None
            results.append(_scaled(self._as_floats(total), scales, bias))
        return results

    def _clamp(self, x: Value) -> Value:
        return self.k.isa.clamp_floats(x, self.op.arithmetic.low, self.op.arithmetic.high)

    def _rows(self, view: View, corner: list[Index]) -> list[Pointer]:
        first = self.k.at(view, corner)
        return [first + row * view.strides[len(corner) - 1] for row in range(self.tile.rows)]

    def _scales(self, panel: Pointer, block: Index) -> Value:
        scales = (panel + self.layout.scales_at).view(self.layout.scale_type)
        return (scales + block * self.lanes).load(self.lanes).astype(F32)

    def _initial(self, corner: list[Index], panels: list[Pointer]) -> list[Value]:
        """The totals before the first run: what the zero points take away."""
        zero_points, dtype = self.op.source.zero_points, self.totals.dtype
        zero = 0 if self.scales_blocks else self.zero
        if zero_points is None:
            return [self.k.constant(zero, dtype, self.lanes)] * (self.tile.rows * len(panels))
        totals = [panel.view(dtype).load(self.lanes) for panel in panels]
        if zero:
            return self._biased_products(self._rows(zero_points, corner), totals)
        factors = [at.load().astype(dtype) for at in self._rows(zero_points, corner)]
        return [total * factor for factor in factors for total in totals]

    def _biased_products(self, zero_points: list[Pointer], totals: list[Value]) -> list[Value]:
        """Where sums are biased, the totals fit 16 bits, which Arm multiplies twice as fast."""
        k, lanes, dot = self.k, self.lanes, self.k.isa.word_dot
        factors = [dot.broadcast(at.view(I16).load(lanes), 0, lanes) for at in zero_points]
        pairs = list(itertools.product(factors, [total.astype(I16) for total in totals]))
        # Each sum loads its own bias, which is cheaper than to copy one.
        size = len(pairs) * lanes
        biases = k.table_for((_BIAS, size), lambda: np.full(size, _BIAS_BITS, I32))
        return [dot.accumulate((biases + n * lanes).load(lanes), *x) for n, x in enumerate(pairs)]

    def _as_floats(self, sums: Value) -> Value:
        return sums.view(F32) - _BIAS if self.zero and sums.dtype == I32 else sums.astype(F32)

    def _corrected(self, sums: list[Value], corner: list[Index], block: Index) -> list[Value]:
        """Less what the weights' offset adds to a block."""
        if (corrections := self.op.source.corrections) is None:
            return sums
        terms = [at.load() for at in moved(self._rows(corrections, corner), block)]
        return [total + terms[at * len(terms) // len(sums)] for at, total in enumerate(sums)]

    def _accumulate(
        self, corner: list[Index], panels: list[Pointer], beside: _SideWork
    ) -> list[Value]:
        k, dot, lanes, depth = self.k, self.dot, self.lanes, self.layout.padded_depth
        rows, initial = self._rows(self.op.source.levels, corner), self._initial(corner, panels)
        if not self.scales_blocks:
            initial = self._corrected(initial, corner, 0)
            if not dot.word_terms:
                return self._sum_run(initial, 0, rows, panels, beside)
        totals = [self.totals + at * lanes for at in range(len(initial))]
        for place, total in zip(totals, initial):
            place.store(total)
        for run in k.range(0, depth // self.run):
            block, part = divmod(run, self.block_size // self.run)
            sums = [k.constant(self.zero, I32, lanes)] * len(totals)
            if not dot.word_terms:
                sums = self._corrected(sums, corner, block)
            sums = self._sum_run(sums, run, rows, panels, beside)
            if not self.scales_blocks:
                for place, words in zip(totals, sums):
                    place.store(place.load(lanes) + k.isa.add_words(words))
                continue
            if dot.word_terms:
                sums = [*map(k.isa.add_words, sums)]
                corrected = self._corrected(sums, corner, block)
                if isinstance(part, Value):  # A block is corrected once.
                    corrected = [*map(part.equals(0).splat(lanes).select, corrected, sums)]
                sums = corrected
            self._add_scaled(totals, sums, corner, panels, block)
        return [place.load(lanes) for place in totals]

    def _add_scaled(
        self,
        totals: list[Pointer],
        sums: list[Value],
        corner: list[Index],
        panels: list[Pointer],
        block: Index,
    ) -> None:
        of_weights = [[self._scales(x, block)] if self.layout.block_size else [] for x in panels]
        of_rows = moved(self._rows(self.op.source.scales, corner), block)
        for at, (place, total) in enumerate(zip(totals, sums)):
            row, panel = divmod(at, len(panels))
            of_row = [of_rows[row].load()] if self.op.arithmetic.input_block_size else []
            scales = of_weights[panel] + of_row
            place.store(_scaled(self._as_floats(total), scales, place.load(self.lanes)))

    def _sum_run(
        self,
        initial: list[Value],
        run: Index,
        rows: list[Pointer],
        panels: list[Pointer],
        beside: _SideWork,
    ) -> list[Value]:
        """Short runs overlap in the processor. A long one takes turns among several sums."""
        k, layout, dot = self.k, self.layout, self.dot
        sums = dot.joined(initial, len(panels))
        count = len(sums)
        terms = self.unroll * layout.terms_per_load
        iterations = self.run // terms
        chains = ceil_div(CHAINS, count) if self.run > _LONGEST_OVERLAPPING_RUN else 1
        sums += [k.constant(0, I32, sums[0].lanes)] * (count * (chains - 1))
        for iteration in k.range(0, iterations, 1, sums):
            number = run * iterations + iteration
            beside(number)
            groups = dot.together(moved(rows, number * terms))
            inputs = [_broadcasts(k.isa, dot, group, terms) for group in groups]
            weights = moved(panels, number * (self.unroll * layout.load_bytes) + layout.weights_at)
            for load in range(self.unroll):
                loaded = [(x + load * layout.load_bytes).load(layout.load_bytes) for x in weights]
                unpacked = zip(*(layout.unpack(x, dot.weight_type) for x in loaded))
                for step, factors in enumerate(unpacked, load * layout.dots_per_load):
                    for group, own in enumerate(inputs):
                        x = next(own)
                        first = step % chains * count + group * len(panels)
                        for at, factor in enumerate(factors, first):
                            sums[at] = dot.accumulate(sums[at], x, factor)
                        # LLVM would load early, and spill sums to make room.
                        if count > CHAINS or k.isa.spills_small_tiles:
                            updated = sums[first : first + len(panels)]
                            k.isa.settle([x for total in updated for x in total.split(self.lanes)])
        totals = [functools.reduce(operator.add, sums[at::count]) for at in range(count)]
        return dot.apart(totals, len(panels))[: len(initial)]


def _broadcasts(isa: Isa, dot: Dot, rows: Sequence[Pointer], count: int) -> Iterator[Value]:
    """The inputs of each dot product in turn, from `count` terms of the rows that it takes."""
    if not dot.by_element:
        for at in range(0, count, dot.depth):
            terms = rows[0] + at if dot.depth == 1 else (rows[0] + at).view(I32)
            yield terms.load().splat(isa.lanes).view(dot.input_type)
        return
    register = isa.vector_bytes // dot.input_type.itemsize
    for at in range(0, count, register):
        loaded = {row: (row + at).load(register) for row in rows}
        for element in range(register // dot.depth):
            # Unless they are pinned, LLVM broadcasts early, and spills.
            loaded = {row: isa.pinned(x) for row, x in loaded.items()}
            yield dot.broadcast(concatenate([loaded[row] for row in rows]), element, isa.lanes)


def _scaled(x: Value, scales: list[Value], addend: Value | None) -> Value:
    if not scales:
        return x if addend is None else x + addend
    scale = functools.reduce(operator.mul, scales)
    return x * scale if addend is None else x.multiply_add(scale, addend)
