"""The code of a tiled matrix product: the loops around its microkernel, and the epilogue."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from qrt.compiler.ir import expression as expressions
from qrt.compiler.ir.kernel import Kernel, start_within
from qrt.compiler.ir.tile import Piece, Tile
from qrt.compiler.ir.values import (
    I8,
    I32,
    I64,
    Index,
    Pointer,
    Value,
    minimum,
    next_power_of_two,
    offset_of,
    reduce_each,
)
from qrt.compiler.kernels.elementwise import write_registers
from qrt.compiler.kernels.microkernel import Microkernel, Panels, moved
from qrt.compiler.kernels.packing import WeightLayout
from qrt.compiler.kernels.prefetch import Prefetch, outgrows_cache, prefetch_tile
from qrt.compiler.kernels.products import Accumulation, ChannelTable, scale_count
from qrt.compiler.memory.views import Frame, View, ceil_div, dense_strides
from qrt.compiler.targets.portable import in_groups, with_sign
from qrt.graph.extents import capacities, capacity, is_live

if TYPE_CHECKING:
    from qrt.compiler.kernels.matmul import Matmul

_PREFETCHED_FROM = 16 << 10  # bytes of weights; a model of smaller layers may stay in cache
_CYCLES_PER_MISS = 500


class Tiling(NamedTuple):
    microkernel: Microkernel
    weights: View  # packed, or the Matmul's own where they need no packing
    layout: WeightLayout | None
    excess: int  # by which the true weights exceed those that the dot product sees
    frames: Sequence[Frame]  # whose borders the step draws


class MatmulEmitter:
    def __init__(self, k: Kernel, op: Matmul, tiling: Tiling) -> None:
        self.k, self.op, self.tiling, self.lanes = k, op, tiling, k.isa.lanes
        self.microkernel = microkernel = tiling.microkernel
        self.dot, self.tile, self.block = microkernel.dot, microkernel.tile, microkernel.block
        *self.batch, self.height, self.width, self.channels = op.shape
        self.widens = self.dot.input_type.itemsize > op.source.dtype.itemsize
        self.pixels = [(y, x) for y in range(self.tile.height) for x in range(self.tile.width)]
        self._gather_constants()

    def _gather_constants(self) -> None:
        """Per-channel numbers are listed group by group, or for each constant matrix."""
        op, channels = self.op, capacity(self.channels)
        # The groups of a convolution are the last batch axis, and each has its own scales.
        groups = max(scale_count(op.arithmetic) // channels, 1)
        weights, matrices = None, (*[1] * (len(self.batch) - 1), groups)
        if op.weights.is_constant:
            matrices = op.weights.without_repeats().shape[:-2]
            weights = op.weights.without_repeats().values()
            weights = weights.reshape(-1, weights.shape[-1])
        # A bias joins the table only if it is constant, and varies with the same axes.
        bias = op.bias and op.bias.without_repeats()
        is_tabled = bias is not None and bias.is_constant and bias.shape[:-1] == matrices
        self.loaded_bias = None if is_tabled else op.bias
        self.accumulation = Accumulation.of(
            op.arithmetic,
            op.source,
            self.dot,
            weights,
            bias.values().ravel() if bias and is_tabled else None,
            terms=len(op.runs) * capacity(op.run),
            adds_later=self.loaded_bias is not None,
        )
        by_block = self.microkernel.channels_by_block(channels)
        starts = np.arange(math.prod(matrices))[:, None, None, None] * channels
        self.table_channels = (starts + by_block).reshape(-1, *by_block.shape[1:])
        strides = dense_strides((*matrices, len(by_block)))
        self.table_strides = [0 if size == 1 else n for size, n in zip(matrices, strides)]

    def emit(self) -> None:
        with self.accumulation.with_shortcut(self.k, self.op) as accumulation:
            self._emit_tiles(accumulation)

    def _emit_tiles(self, accumulation: Accumulation) -> None:
        k, tile, blocks = self.k, self.tile, ceil_div(self.channels, self.block)
        grid = (*self.batch, ceil_div(self.height, tile.height), ceil_div(self.width, tile.width))
        tiles = math.prod(capacities(grid))
        per_part = self._blocks_per_part(tiles)
        cycles = per_part * (tile.cycles + expressions.cost(self.op.expression) * len(self.pixels))
        for part, *batch, y, x in k.share(ceil_div(blocks, per_part), *grid, cycles=cycles):
            turn = offset_of([*batch, y, x], dense_strides(capacities(grid))) * per_part
            y = start_within(y * tile.height, tile.height, self.height)
            x = start_within(x * tile.width, tile.width, self.width)
            corner = [*batch, y, x]
            patches = self._patches(corner)
            corrections = self._corrections(corner, patches) if self.tiling.excess else None
            first = part * per_part
            last = minimum(first + per_part, k.index(blocks))
            for block in k.range(first, last) if per_part > 1 else [part]:
                prefetches = [
                    *self._next_weights(last, per_part, turn + block - first, tiles * per_part),
                    *self._next_inputs(corner, block - first, per_part),
                ]
                self._emit_tile(accumulation, corner, block, patches, corrections, prefetches)

    def _next_weights(self, block: Index, blocks: int, turn: Index, turns: int) -> list[Prefetch]:
        """A part's tiles take turns to fetch the blocks that follow it.

        After the last part those are the next layer's, since constants lie in their order of use.
        """
        weights, layout = self.tiling.weights, self.tiling.layout
        if not (layout and self.op.weights.is_constant and self.op.has_one_matrix):
            return []
        is_streamed = turns == blocks  # by one tile, so hints would only compete with its loads
        if is_streamed or weights.buffer.nbytes < _PREFETCHED_FROM:
            return []
        size = self.tile.registers * math.prod(layout.shape[1:])
        return [Prefetch.share(self.k.at(weights) + block * size, blocks * size, turn, turns)]

    def _next_inputs(self, corner: list[Index], turn: Index, turns: int) -> list[Prefetch]:
        """Those of the next tile, if its patches are one stretch of memory."""
        source, pitch = self.op.source, self.op.source.strides[-1]
        is_one_stretch = len(self.op.runs) == 1 and 0 < pitch <= capacity(self.op.run)
        if not (self._hides_misses and is_one_stretch and outgrows_cache(self.k, source)):
            return []
        size = self.tile.width * pitch
        return [Prefetch.share(self.k.at(source, corner) + size, size, turn, turns)]

    @property
    def _hides_misses(self) -> bool:
        """Whether a tile is one row of pixels, and takes longer than a load from memory."""
        return self.tile.height == 1 and self.tile.cycles >= _CYCLES_PER_MISS

    def _blocks_per_part(self, tiles: int) -> int:
        if tiles == 1 and not (self.widens or self.tiling.excess):
            return 1  # Blocks have no work in common, so each can go to any thread.
        layout = self.tiling.layout or self.microkernel.layout(self.channels, 1, self.op.run)
        return self.microkernel.blocks_per_part(layout, tiles * len(self.pixels), self.k.threads)

    def _at_pixels(self, view: View, corner: Sequence[Index]) -> list[Pointer]:
        origin = self.k.at(view, corner)
        return [origin + (y * view.strides[-2] + x * view.strides[-1]) for y, x in self.pixels]

    def _patches(self, corner: Sequence[Index]) -> list[Pointer]:
        """Where each pixel's patch starts. Widened once, it serves all the part's channels."""
        k, op = self.k, self.op
        patches = self._at_pixels(op.source, corner)
        if not self.widens:
            return patches
        lanes = min(k.isa.vector_bytes // 2, next_power_of_two(capacity(op.run)))
        pitch = ceil_div(len(op.runs) * capacity(op.run) + lanes, lanes) * lanes
        scratch = k.scratch(self.dot.input_type, pitch * len(patches))
        widened = [scratch + at * pitch for at in range(len(patches))]
        for run, at, sources in self._through_patches(patches, lanes):
            for source, target in zip(sources, moved(widened, run * op.run + at)):
                target.store(source.load(lanes).astype(target.dtype))
        return widened

    def _through_patches(
        self, patches: list[Pointer], lanes: int, carry: list[Value] | None = None
    ) -> Iterator[tuple[Index, Index, list[Pointer]]]:
        """A loop through the patches, `lanes` at a time: the run, the place in it, the pointers."""
        for run, offset in self._through_runs(carry):
            for at in self.k.range(0, self.op.run, lanes, carry):
                yield run, at, moved(patches, offset + at)

    def _through_runs(self, carry: list[Value] | None) -> Iterator[tuple[Index, Index]]:
        """A loop through a patch's runs: the number of each, and its offset."""
        k, runs = self.k, self.op.runs
        offsets = k.table(np.array(runs, I64)) if len(runs) > 1 else None
        for run in k.range(0, len(runs), 1, carry):
            yield run, (offsets + run).load() if offsets else runs[0]

    def _corrections(self, corner: Sequence[Index], patches: list[Pointer]) -> list[Pointer]:
        """Each patch's sum times the weights' excess."""
        k, op = self.k, self.op
        share = max(next_power_of_two(capacity(op.run)), I32.itemsize)
        # Pixels can share a register only if each lane sums the bytes that lie in it.
        dot = k.isa.byte_dot
        may_share = dot.depth == I32.itemsize and dot.halves == 1 and not is_live([op.run])
        per_register = max(k.isa.vector_bytes // share, 1) if may_share else 1
        sums = self._short_sums(corner, share) if per_register > 1 else self._long_sums(patches)
        scratch = k.scratch(I32, len(patches) + self.lanes)
        for at, group in enumerate(in_groups(sums, self.lanes // per_register)):
            totals = reduce_each(group, operator.add, per_register)
            (scratch + at * self.lanes).store(totals * self.tiling.excess)
        return [scratch + at for at in range(len(patches))]

    def _long_sums(self, patches: list[Pointer]) -> list[Value]:
        """A register of partial sums for each patch."""
        k, run = self.k, capacity(self.op.run)
        dot = k.isa.byte_dot
        width = self.lanes * dot.depth
        ones = k.table((np.arange(run + width) < run).astype(I8))
        ones += run - self.op.run  # so that they end where a live run does
        sums = [k.constant(0, I32, self.lanes)] * len(patches)
        for _, at, sources in self._through_patches(patches, width, sums):
            inputs = (with_sign(source.load(width), dot.input_type) for source in sources)
            weights = (ones + at).load(width)
            sums[:] = [dot.accumulate(total, x, weights) for total, x in zip(sums, inputs)]
        return sums

    def _short_sums(self, corner: Sequence[Index], share: int) -> list[Value]:
        """Where each of a patch's runs fits in `share` bytes, several pixels take one register."""
        k, op, dot, width = self.k, self.op, self.k.isa.byte_dot, self.k.isa.vector_bytes
        runs = replace(op.source, shape=(*op.source.shape, op.run), strides=(*op.source.strides, 1))
        ones = k.constant(np.arange(width) % share < op.run, I8)
        groups = [
            [Piece(at * share, op.run, (y, x, 0)) for at, (y, x) in enumerate(pixels)]
            for pixels in in_groups(self.pixels, width // share)
        ]
        sums = [k.constant(0, I32, self.lanes)] * len(groups)
        for _, offset in self._through_runs(sums):
            tile = Tile(k, [*corner, offset])
            inputs = (with_sign(tile.load(runs, own, width), dot.input_type) for own in groups)
            sums[:] = [dot.accumulate(total, x, ones) for total, x in zip(sums, inputs)]
        return sums

    def _panels(self, batch: Sequence[Index], channel: Index) -> Panels:
        weights, layout = self.tiling.weights, self.tiling.layout
        if layout is None:
            return Panels(self.k.at(weights, (*batch, channel)), self.lanes, weights.strides[-1])
        return self.microkernel.panels(self.k.at(weights, batch), layout, channel)

    def _per_channel(self, view: View, batch: Sequence[Index], channel: Index) -> list[Value]:
        first = self.k.at(view, (*batch, channel))
        return [(first + at).load(self.lanes) for at in range(0, self.block, self.lanes)]

    def _initial_sums(
        self,
        accumulation: Accumulation,
        table: ChannelTable,
        corner: list[Index],
        channel: Index,
    ) -> list[Value]:
        """By pixel, then by register."""
        op, registers = self.op, [table.register(at) for at in range(self.tile.registers)]
        if not (op.initial or op.rows):
            starts = [register.copies(accumulation.initial) for register in registers]
            return [start() for _ in self.pixels for start in starts]
        initial = [register[accumulation.initial] for register in registers]
        if op.initial:
            computed = self._per_channel(op.initial, corner[:-2], channel)
            initial = list(map(operator.add, initial, computed))
        if op.rows:
            zero_points = [at.load() for at in self._at_pixels(op.rows.zero_points, corner)]
            return [value * zero_point for zero_point in zero_points for value in initial]
        return initial * len(self.pixels)

    def _emit_tile(
        self,
        accumulation: Accumulation,
        corner: list[Index],
        block: Index,
        patches: list[Pointer],
        corrections: list[Pointer] | None,
        prefetches: list[Prefetch],
    ) -> None:
        k, op, batch = self.k, self.op, corner[:-2]
        channel = start_within(block * self.block, self.block, self.channels)
        if self._hides_misses:
            prefetch_tile(k, op.views(), [*corner, channel], self.tile.width, self.block)
        row = offset_of(batch, self.table_strides) + block
        is_one_row = capacities((self.height, self.width)) == (1, 1)
        table = ChannelTable(k, self.table_channels, row, is_read_once=is_one_row)
        sums = self._initial_sums(accumulation, table, corner, channel)
        panels = self._panels(batch, channel)
        sums = self.microkernel.accumulate(k, sums, patches, panels, prefetches)
        if corrections:  # They come last, so that the tile need not wait for them.
            terms = [correction.load().splat(self.lanes) for correction in corrections]
            sums = [total + terms[at // self.tile.registers] for at, total in enumerate(sums)]

        scales = self._at_pixels(op.rows.scales, corner) if op.rows else None
        biases = self._per_channel(self.loaded_bias, batch, channel) if self.loaded_bias else None
        results = accumulation.finish_tile(table, sums, biases, scales)
        pieces = [
            [Piece(0, min(self.lanes, capacity(self.channels) - first), (y, x, first))]
            for y, x in self.pixels
            for first in range(0, self.block, self.lanes)
        ]
        narrow = functools.partial(accumulation.narrow, k)
        write_registers(Tile(k, [*corner, channel]), op, zip(results, pieces), narrow)
