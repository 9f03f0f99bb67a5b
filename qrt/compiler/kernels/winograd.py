"""Convolutions in a fraction of their multiplications, by Winograd's transforms on both axes.

The output is cut into tiles of a few pixels each way. For a group of tiles, the kernel transforms
the inputs, runs one matrix product for each point, and transforms the products into outputs.

Integer results are exact. The transformed inputs and filters fit int16, and everything after them
wraps at 32 bits, which gives a known multiple of the true sum modulo 2^32.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from qrt.cker.arithmetic.half import Half
from qrt.cker.arithmetic.products import Arithmetic
from qrt.compiler.ir import assume
from qrt.compiler.ir import expression as expressions
from qrt.compiler.ir.kernel import Kernel, Op, start_within
from qrt.compiler.ir.tile import Piece, Tile, as_stored
from qrt.compiler.ir.values import (
    F32,
    HALF,
    Index,
    Pointer,
    Value,
    minimum,
    next_power_of_two,
    unravel,
)
from qrt.compiler.kernels.elementwise import Writer, write_registers
from qrt.compiler.kernels.matmul import RowQuantization
from qrt.compiler.kernels.matmul_tiles import Walk, choose_tile
from qrt.compiler.kernels.microkernel import Microkernel, Panels
from qrt.compiler.kernels.packing import WeightLayout
from qrt.compiler.kernels.prefetch import CACHE_LINE, Prefetch
from qrt.compiler.kernels.products import Accumulation, ChannelTable, dot_for, weight_zero_point
from qrt.compiler.kernels.winograd_filters import TransformFilters
from qrt.compiler.kernels.winograd_transforms import Transform, gain, multiply
from qrt.compiler.memory.views import Buffer, View, ceil_div
from qrt.compiler.targets import Isa
from qrt.compiler.targets.portable import Dot
from qrt.graph.extents import capacities, capacity, is_live

_BYTE_RANGE, _INT16_MAX = 256, 2**15 - 1
_TILES_PER_STREAMED_WEIGHT = 32  # enough arithmetic to hide the reading of a weight from memory


def dot_for_points(isa: Isa, dtype: np.dtype) -> Dot:
    return dot_for(isa, dtype) if dtype in (F32, HALF) else isa.word_dot


class FilterBounds(NamedTuple):
    """Of integer filters, less their zero point."""

    weight: int  # the largest magnitude
    one_sign: int  # the largest magnitude of the total of a filter's weights of one sign

    @classmethod
    def of(cls, weights: np.ndarray, zero_point: int) -> FilterBounds:
        centred = weights.reshape(len(weights), -1).astype(np.int16) - np.int16(zero_point)
        magnitudes = np.abs(centred)
        doubled = magnitudes.sum(1, dtype=np.int64) + np.abs(centred.sum(1, dtype=np.int64))
        return cls(int(magnitudes.max()), int(doubled.max()) // 2)

    def allow(self, down: Transform, across: Transform) -> bool:
        """Whether the transforms give the exact sum for any bytes, signed or not."""
        inputs = (_BYTE_RANGE - 1) * gain(down.inputs) * gain(across.inputs)
        filters = self.weight * gain(down.filters) * gain(across.filters)
        _, shift = _odd_and_shift(down.scale * across.scale)
        return max(inputs, filters) <= _INT16_MAX and _BYTE_RANGE * self.one_sign << shift < 2**31


def _odd_and_shift(scale: int) -> tuple[int, int]:
    """scale = odd << shift"""
    shift = (scale & -scale).bit_length() - 1
    return scale >> shift, shift


class Tiling(NamedTuple):
    microkernel: Microkernel  # Its pixels are this kernel's tiles.
    weights: View  # [point, *layout.shape]
    layout: WeightLayout


@dataclass(eq=False, kw_only=True)
class Winograd(Writer):
    """The output is at least one tile and one register of channels large."""

    source: View  # [batch, y, x, depth], with its padding
    weights: View  # [channel, y, x, depth]; only float ones may be computed
    bias: View | None
    arithmetic: Arithmetic
    rows: RowQuantization | None  # one for each image
    down: Transform
    across: Transform
    half: Half | None = None  # what the transformed inputs and filters are rounded to
    tiling: Tiling | None = None  # once it is tiled

    @property
    def grid(self) -> tuple[int, int, int]:
        """Of the tiles."""
        batch, height, width, _ = self.shape
        return batch, ceil_div(height, self.down.size), ceil_div(width, self.across.size)

    def reads(self) -> list[Buffer]:
        weights = self.tiling.weights if self.tiling else self.weights
        views = (self.source, weights, self.bias, *(self.rows or ()))
        return super().reads() + [view.buffer for view in views if view]

    def tiled(self, isa: Isa) -> list[Op]:
        channels, *_, depth = self.weights.shape
        dot = dot_for_points(isa, HALF if self.half else self.source.dtype)
        tiles = math.prod(capacities(self.grid))
        tile = choose_tile(isa, dot, (1, tiles, channels), ceil_div(depth, dot.depth), 1)
        walk = Walk.over((0,), depth, dot, tile, is_int16=False)
        microkernel = Microkernel(isa, dot, tile, walk, weight_zero_point(self.arithmetic))
        layout, by_tap = (
            microkernel.layout(channels, 1, depth),
            self.weights.transpose((1, 2, 0, 3)),
        )
        filters = TransformFilters.of(by_tap, layout, self.down, self.across)
        return [filters, replace(self, tiling=Tiling(microkernel, filters.target, layout))]

    def emit(self, k: Kernel) -> None:
        assert self.tiling
        assume.contiguous(self.source, *filter(None, [self.bias]))
        assume.fit(self.source, *self.views())
        self.fill_borders(k)
        _Emitter(k, self, self.tiling).emit()


def _pitch(count: int, dtype: np.dtype) -> int:
    """An odd number of cache lines, so that successive rows fall into different cache sets."""
    line = CACHE_LINE // dtype.itemsize
    return (ceil_div(count, line) | 1) * line


class _Emitter:
    def __init__(self, k: Kernel, op: Winograd, tiling: Tiling) -> None:
        self.k, self.op, self.tiling, self.lanes = k, op, tiling, k.isa.lanes
        self.microkernel = microkernel = tiling.microkernel
        self.channels, *_, self.depth = op.weights.shape
        self.points = op.down.points * op.across.points
        self.blocks = ceil_div(self.channels, microkernel.block)
        self.tiles = math.prod(capacities(op.grid))
        self.weights_stay_cached = tiling.weights.buffer.nbytes <= k.isa.weight_cache_bytes

        input_type, sum_type = microkernel.dot.input_type, microkernel.dot.accumulator_type
        self.transform_type = F32 if op.half else input_type
        register = k.isa.vector_bytes // self.transform_type.itemsize
        self.input_lanes = min(register, next_power_of_two(self.depth))
        self.input_pitch = ceil_div(self.depth, self.input_lanes) * self.input_lanes
        if self.input_pitch * input_type.itemsize >= 8 * CACHE_LINE:
            self.input_pitch = _pitch(self.input_pitch, input_type)
        self.group = self._tiles_per_group()
        # [point, tile, depth] and [tile, point, channel of a block]
        self.point_pitch = _pitch(self.group * self.input_pitch, input_type)
        self.inputs = k.scratch(input_type, self.points * self.point_pitch)
        self.product_pitch = _pitch(self.points * microkernel.block, sum_type)
        self.products = k.scratch(sum_type, self.group * self.product_pitch)
        # One register of a tile, when it has been transformed along its first axis.
        most = max(op.down.points * op.across.span, op.down.size * op.across.points)
        self.halfway = k.scratch(F32, most * self.lanes)

    def _tiles_per_group(self) -> int:
        """Each group reads all the weights, so only weights that stay in cache allow small ones."""
        width, most = self.microkernel.tile.width, _TILES_PER_STREAMED_WEIGHT
        if self.weights_stay_cached:
            return width
        groups = max(round(self.tiles / most), 1)
        if groups > 1 or self.blocks < self.k.threads:
            groups = ceil_div(groups, self.k.threads) * self.k.threads
        return ceil_div(self.tiles, groups * width) * width

    def emit(self) -> None:
        with self.accumulation.with_shortcut(self.k, self.op) as accumulation:
            self._emit_groups(accumulation)

    def _emit_groups(self, accumulation: Accumulation) -> None:
        k, op, tile = self.k, self.op, self.microkernel.tile
        tiles = math.prod(op.grid)
        # Threads that share a group's channels each transform its inputs.
        parts = min(ceil_div(k.threads, ceil_div(self.tiles, self.group)), self.blocks)
        per_part = ceil_div(self.blocks, parts)
        epilogue = op.down.size * op.across.size * expressions.cost(op.expression)
        per_tile = self.points * tile.cycles / tile.width + tile.registers * epilogue
        tasks = ceil_div(self.blocks, per_part), ceil_div(tiles, self.group)
        for part, group in k.share(*tasks, cycles=per_part * self.group * per_tile):
            first = group * self.group
            count = minimum(k.index(tiles) - first, self.group)
            # The last tile repeats up to the microkernel's width, since garbage may be denormal.
            passes = divmod(count + (tile.width - 1), tile.width)[0]
            for at in k.range(0, passes * tile.width):
                corner, _ = self._locate(first + minimum(at, count - 1))
                self._transform_inputs(corner, self.inputs + at * self.input_pitch)
            for block in k.range(part * per_part, minimum((part + 1) * per_part, self.blocks)):
                self._multiply(block, passes)
                for at in k.range(0, count):
                    products = self.products + at * self.product_pitch
                    self._finish(accumulation, first + at, block, products)

    def _locate(self, tile: Index) -> tuple[list[Index], list[Index]]:
        """A tile's first output pixel, and how far it has stepped back on each axis."""
        image, *place = unravel(tile, [self.k.index(size) for size in self.op.grid])
        sizes = self.op.down.size, self.op.across.size
        starts = [at * size for at, size in zip(place, sizes)]
        moved = list(map(start_within, starts, sizes, self.op.shape[1:3]))
        return [image, *moved], [start - at for start, at in zip(starts, moved)]

    def _first_channel(self, block: Index) -> Index:
        return start_within(block * self.microkernel.block, self.microkernel.block, self.channels)

    def _source_offset(self, axis: int, start: Index, step: Index) -> Index:
        """From a tile's first input. Garbage past a live extent would spread over the tile."""
        size = self.op.source.shape[axis]
        if is_live([size]):
            step = minimum(step, self.k.index(size - 1) - start)
        return step * self.op.source.strides[axis]

    def _transform_inputs(self, corner: list[Index], target: Pointer) -> None:
        k, down, across, lanes = self.k, self.op.down, self.op.across, self.input_lanes
        image, y, x = corner[0], corner[1] * down.stride, corner[2] * across.stride
        first, halfway = k.at(self.op.source, (image, y, x)), self.halfway.view(self.transform_type)
        rows = [self._source_offset(1, y, row) for row in range(down.span)]
        for channel in k.range(0, self.depth, lanes):
            for column in k.range(0, across.span):
                top = first + channel + self._source_offset(2, x, column)
                values = [(top + row).load(lanes).astype(halfway.dtype) for row in rows]
                results = multiply(down.inputs, values)
                _store(halfway + column * lanes, across.span * lanes, results)
            for row in k.range(0, down.points):
                values = _load(halfway + row * (across.span * lanes), lanes, across.span, lanes)
                start = target + channel + row * (across.points * self.point_pitch)
                points = [as_stored(k, x, target.dtype) for x in multiply(across.inputs, values)]
                _store(start, self.point_pitch, points)

    def _multiply(self, block: Index, passes: Index) -> None:
        """The group's products for one block of channels."""
        k, microkernel, tile = self.k, self.microkernel, self.microkernel.tile
        zeros = [k.constant(0, microkernel.dot.accumulator_type, self.lanes)] * tile.accumulators

        def panels(point: Index, block: Index) -> Panels:
            packed = k.at(self.tiling.weights, (point,))
            return microkernel.panels(packed, self.tiling.layout, self._first_channel(block))

        for point in k.range(0, self.points):
            weights = panels(point, block)
            carry, next_point = divmod(point + 1, self.points)
            upcoming = panels(next_point, block + carry).first
            for number in k.range(0, passes):
                prefetches = []
                if not self.weights_stay_cached:
                    size = tile.registers * weights.panel_stride
                    prefetches = [Prefetch.share(upcoming, size, number, self.group // tile.width)]
                first = number * tile.width
                inputs = self.inputs + point * self.point_pitch + first * self.input_pitch
                patches = [inputs + at * self.input_pitch for at in range(tile.width)]
                sums = microkernel.accumulate(k, zeros, patches, weights, prefetches)
                target = self.products + point * microkernel.block + first * self.product_pitch
                for at in range(tile.width):
                    own = sums[at * tile.registers :][: tile.registers]
                    _store(target + at * self.product_pitch, self.lanes, own)

    @functools.cached_property
    def accumulation(self) -> Accumulation:
        op = self.op
        weights = op.weights.values().reshape(self.channels, -1) if op.weights.is_constant else None
        return Accumulation.of(
            op.arithmetic,
            op.source,
            self.microkernel.dot,
            weights,
            op.bias.values() if op.bias and op.bias.is_constant else None,
            terms=math.prod(op.weights.shape[1:]),
            adds_later=op.bias is not None and not op.bias.is_constant,
        )

    def _finish(
        self, accumulation: Accumulation, tile: Index, block: Index, products: Pointer
    ) -> None:
        """From a tile's products to its outputs, a register of channels at a time."""
        k, op, lanes, size = self.k, self.op, self.lanes, self.microkernel.block
        down, across, halfway = op.down, op.across, self.halfway.view(products.dtype)
        (image, y, x), (rows_done, columns_done) = self._locate(tile)
        registers, used = self.microkernel.tile.registers, min(size, self.channels)
        by_block = self.microkernel.channels_by_block(self.channels)[:, 0, 0]
        starts = np.add.outer(by_block, np.minimum(np.arange(0, size, lanes), used - lanes))
        table_channels = starts.reshape(-1, 1, 1) + np.arange(lanes)

        for register in k.range(0, registers):
            within = start_within(register * lanes, lanes, used)
            channel = self._first_channel(block) + within
            for column in k.range(0, across.points):
                top = products + within + column * size
                values = _load(top, across.points * size, down.points, lanes)
                results = multiply(down.outputs, values)
                _store(halfway + column * lanes, across.points * lanes, results)
            table = ChannelTable(k, table_channels, block * registers + register)
            epilogue = self._epilogue(accumulation, table, image, channel)
            for row in k.range(rows_done, down.size):
                values = _load(halfway + row * (across.points * lanes), lanes, across.points, lanes)
                results = list(map(epilogue, multiply(across.outputs, values)))
                self._write(accumulation, (image, y + row, x, channel), results, columns_done)

    def _epilogue(
        self, accumulation: Accumulation, table: ChannelTable, image: Index, channel: Index
    ) -> Callable[[Value], Value]:
        k, op, columns = self.k, self.op, table.register(0)
        initial, input_scale, bias = columns[accumulation.initial], None, None
        if op.rows:
            input_scale, zero_point = (k.at(view, (image,)).load() for view in op.rows)
            initial *= zero_point
        if op.bias and not op.bias.is_constant:
            bias = k.at(op.bias, (channel,)).load(self.lanes)
        finish = accumulation.epilogue(columns, bias)
        odd, shift = _odd_and_shift(op.down.scale * op.across.scale)

        def epilogue(sums: Value) -> Value:
            if odd > 1:  # An exact division is a multiplication by the inverse.
                sums *= pow(odd, -1, 2**32)
            return finish((sums >> shift if shift else sums) + initial, input_scale)

        return epilogue

    def _write(
        self,
        accumulation: Accumulation,
        corner: Sequence[Index],
        results: list[Value],
        columns_done: Index,
    ) -> None:
        """A float tile skips its neighbour's pixels, which it would round another way."""
        k, op = self.k, self.op
        registers = [(value, [Piece(0, self.lanes, (0, x, 0))]) for x, value in enumerate(results)]
        narrow = functools.partial(accumulation.narrow, k)
        shared = 0 if op.across.is_integer else -capacity(op.shape[2]) % op.across.size
        for x in range(shared):
            with k.when(k.alike(columns_done)[0] <= x):
                write_registers(Tile(k, corner), op, registers[x : x + 1], narrow)
        write_registers(Tile(k, corner), op, registers[shared:], narrow)


def _load(first: Pointer, stride: int, count: int, lanes: int) -> list[Value]:
    return [(first + at * stride).load(lanes) for at in range(count)]


def _store(first: Pointer, stride: int, values: list[Value]) -> None:
    for at, value in enumerate(values):
        (first + at * stride).store(value)
