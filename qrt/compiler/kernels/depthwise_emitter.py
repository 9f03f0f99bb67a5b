"""The code of a depthwise convolution: its loops, and each way to sum the taps of a tile."""

from __future__ import annotations

import abc
import functools
import itertools
import operator
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from qrt.compiler.ir import expression as expressions
from qrt.compiler.ir.kernel import Kernel
from qrt.compiler.ir.loaded import Loaded
from qrt.compiler.ir.tile import Piece, Tile
from qrt.compiler.ir.values import F32, I8, I16, I32, I64, Pointer, Value
from qrt.compiler.kernels.elementwise import write_registers
from qrt.compiler.kernels.products import Accumulation, ChannelTable, dot_for, weight_zero_point
from qrt.compiler.memory.views import ceil_div
from qrt.compiler.targets import Isa
from qrt.compiler.targets.portable import Dot, with_sign
from qrt.graph.extents import capacities

if TYPE_CHECKING:
    from qrt.compiler.kernels.depthwise import Depthwise

_MOST_ROWS = 8
_SHUFFLING_REGISTERS = 4  # for an input row's taps, while they are transposed
_RELOADING_REGISTERS = 8  # for weights that do not stay in registers, since LLVM loads them early

# Costs, fitted to timings of MobileNet's layers.
_SETUP_IN_ROWS, _INPUT_ROW_IN_ROWS = 0.5, 0.25  # as shares of the work for one output row
_NARROWING = 4  # instructions
_STALLS = 1.4  # how much longer a tile takes than its instructions alone


def emitter_for(isa: Isa, dot: Dot) -> type[DepthwiseEmitter]:
    if dot.halves > 1:  # It is no one instruction, so interleaving the taps would gain nothing.
        return _ByPairs
    return _ByTransposedDots if isa.transposes_neighbours and dot.depth == 4 else _ByDots


def _addends(weights: np.ndarray, dtype: np.dtype, lowest: int) -> list[np.ndarray]:
    """Weights less their zero point can take nine bits. They become a sum of weights that fit."""
    term = np.clip(weights, lowest, np.iinfo(dtype).max)
    rest = weights - term
    return [term.astype(dtype), *(_addends(rest, dtype, lowest) if rest.any() else ())]


class DepthwiseEmitter(abc.ABC):
    """The loops and the epilogue. A tile's sums are listed by row, then by register."""

    order: np.ndarray  # of a block's elements in the lanes of its registers
    products: float  # instructions for one register of sums

    def __init__(self, k: Kernel, op: Depthwise) -> None:
        self.k, self.op, self.lanes = k, op, k.isa.lanes
        self.dot = dot = dot_for(k.isa, op.source.dtype)
        self.block = self.lanes * dot.depth
        _, self.height, self.run = capacities(op.shape)
        self.channels = op.weights.shape[-1]
        by_channel = op.weights.reshape(-1, self.channels).T
        self.accumulation = Accumulation.of(
            op.arithmetic, op.source, dot, by_channel, op.bias, terms=by_channel.shape[1]
        )
        exact = op.weights if op.weights.dtype.kind == "f" else op.weights.astype(np.int16)
        self.weights = exact - weight_zero_point(op.arithmetic)
        self.rows = self._rows_per_tile()

    @abc.abstractmethod
    def _sum(self, table: ChannelTable, corner: Pointer) -> list[list[Value]]: ...

    def _registers_for_sums(self) -> int:
        return self.k.isa.registers // 2

    def _rows_per_tile(self) -> int:
        """More rows share more of their inputs, as long as their sums stay in registers."""
        most = min(self._registers_for_sums() // self.dot.depth, _MOST_ROWS, self.height)
        overlap = max(self.op.window.size[0] - self.op.window.stride[0], 0)

        def cost(rows: int) -> float:
            """A tile also interleaves the input rows that it has in common with the next."""
            per_tile = rows + _SETUP_IN_ROWS + _INPUT_ROW_IN_ROWS * overlap
            return ceil_div(self.height, rows) * per_tile

        return min(range(1, most + 1), key=cost)

    def emit(self) -> None:
        with self.accumulation.with_shortcut(self.k, self.op) as self.accumulation:
            self._emit_tiles()

    def _emit_tiles(self) -> None:
        k, op, dot, accumulation = self.k, self.op, self.dot, self.accumulation
        starts = np.minimum(np.arange(0, self.run, self.block), max(self.run - self.block, 0))
        # Blocks that start at the same channel are of one kind, and share their weights.
        first_channels = np.array(sorted(set((starts % self.channels).tolist())))
        kinds = first_channels.searchsorted(starts % self.channels)
        channels = (first_channels[:, None] + self.order) % self.channels
        kind_of_block = k.table(kinds.astype(I64))
        has_kinds = len(first_channels) > 1 or isinstance(self.run, Loaded)
        per_register = self.products + expressions.cost(op.expression) + _NARROWING
        cycles = self.rows * dot.depth * per_register * (_STALLS * k.isa.costs.instruction)

        for image, y, start in k.tiles(op.shape, (1, self.rows, self.block), cycles):
            block, _ = divmod(start + (self.block - 1), self.block)
            kind = (kind_of_block + block).load() if has_kinds else 0
            table = ChannelTable(k, channels.reshape(-1, dot.depth, self.lanes), kind)
            corner = k.at(op.source, (image, y * op.window.stride[0])) + start
            sums = [total for row in self._sum(table, corner) for total in row]
            results = accumulation.finish_tile(table, sums)
            self._write(accumulation, Tile(k, (image, y, start)), results)

    def _tap(self, row: Pointer, cell: int) -> Value:
        """A block of an input row, as this column of the window sees it."""
        window, dot = self.op.window, self.dot
        pixel, phase = divmod(cell * window.dilation[1], window.stride[1])
        place = row + (phase * self.op.source.strides[2] + pixel * self.op.source.strides[3])
        stored = place.load(self.block)
        widens = dot.input_type.itemsize > stored.dtype.itemsize
        return stored.astype(dot.input_type) if widens else with_sign(stored, dot.input_type)

    def _write(self, accumulation: Accumulation, tile: Tile, results: Iterable[Value]) -> None:
        """Registers go out in their dealt order, and one shuffle after narrowing undoes that."""
        k, depth = self.k, self.dot.depth
        natural = np.empty_like(self.order)
        natural[self.order] = np.arange(self.block)

        def narrow(wide: Value) -> Value:
            narrowed = accumulation.narrow(k, wide)
            rows = np.arange(0, narrowed.lanes, self.block)
            return narrowed.shuffle((rows[:, None] + natural).ravel().tolist())

        count = min(self.block, self.run)
        pieces = [
            [Piece(0, count, (y, 0))] if at == 0 else []
            for y in range(self.rows)
            for at in range(depth)
        ]
        write_registers(tile, self.op, zip(results, pieces), narrow)


class _ByDots(DepthwiseEmitter):
    """An input row's taps are interleaved once, and serve every output row that they reach."""

    def __init__(self, k: Kernel, op: Depthwise) -> None:
        super().__init__(k, op)
        depth, dtype = self.dot.depth, self.dot.weight_type
        padded = np.pad(self.weights, ((0, 0), (0, -op.window.size[1] % depth), (0, 0)))
        grouped = padded.reshape(len(padded), -1, depth, self.channels).swapaxes(2, 3)
        # Each is [y, group of taps, channel, tap].
        self.addends = [grouped] if dtype == F32 else _addends(grouped, dtype, np.iinfo(dtype).min)
        self.products = len(self.addends) * grouped[..., 0, 0].size
        # Unpack instructions interleave within 128 bits, which deals the run out in this order.
        lanes = min(self.lanes, 4)  # A microcontroller's register may be narrower still.
        self.order = np.arange(self.block).reshape(-1, depth, lanes).swapaxes(0, 1).ravel()

    def _sum(self, table: ChannelTable, corner: Pointer) -> list[list[Value]]:
        window, dot = self.op.window, self.dot
        registers = range(dot.depth)
        starts = [table.register(at).copies(self.accumulation.initial) for at in registers]
        sums: list[list[Value]] = []
        reach: dict[int, list[tuple[int, int]]] = {}
        for row in range(self.rows):
            for cell in range(window.size[0]):
                source_row = row * window.stride[0] + cell * window.dilation[0]
                reach.setdefault(source_row, []).append((row, cell))

        @functools.cache
        def place(group: int, addend: int, cell: int, register: int) -> Pointer | None:
            """Of weights. None where a further addend is all zeros, as most are."""
            arranged = self.addends[addend][cell, group][table.channels[:, register]]
            if addend and not arranged.any():
                return None
            by_term = arranged[..., self._taps_in_lane(group, register)]
            return table.place(by_term.reshape(len(arranged), -1))

        load = operator.methodcaller("load", self.block)
        weights = functools.cache(load) if self._keeps_weights() else load
        for group in range(self.addends[0].shape[1]):
            for source_row, uses in sorted(reach.items()):
                first = corner + source_row * self.op.source.strides[1]
                inputs = self._interleave([self._tap(first, cell) for cell in self._cells(group)])
                if uses[-1][0] == len(sums):  # A row's sums start as late as they can.
                    sums.append([start() for start in starts])
                for register, x in enumerate(inputs):
                    for (row, cell), addend in itertools.product(uses, range(len(self.addends))):
                        if at := place(group, addend, cell, register):
                            total = sums[row][register]
                            sums[row][register] = dot.accumulate(total, x, weights(at))
                # LLVM would reorder the additions or load early, and spill to make room.
                if dot.temporaries or dot.depth == 4:
                    self.k.isa.settle([total for row, _ in uses for total in sums[row]])
        return sums

    def _keeps_weights(self) -> bool:
        """Whether they stay in registers, or are loaded again for each input row."""
        return True

    def _cells(self, group: int) -> range:
        """The columns of the window that one dot product takes."""
        return range(self.op.window.size[1])[group * self.dot.depth :][: self.dot.depth]

    def _taps_in_lane(self, group: int, register: int) -> list[int]:
        """Which of the group's taps each term of a lane is. Those past its last weigh nothing."""
        return list(range(self.dot.depth))

    def _interleave(self, taps: list[Value]) -> list[Value]:
        """Registers in which each lane has its own taps."""
        dot = self.dot
        taps += taps[-1:] * (dot.depth - len(taps))  # these meet zero weights
        if dot.depth == 4:
            pairs = zip(_unpack(taps[0], taps[1], 1), _unpack(taps[2], taps[3], 1))
            return [quads for low, high in pairs for quads in _unpack(low, high, 2)]
        return _unpack(taps[0], taps[1], 1) if dot.depth == 2 else taps


class _ByTransposedDots(_ByDots):
    """Register n gets byte n of every four. So a missing tap saves its share of the shuffles.

    Its place in a lane goes to another register's byte, which meets a zero weight.
    """

    def __init__(self, k: Kernel, op: Depthwise) -> None:
        super().__init__(k, op)
        self.order = np.arange(self.block).reshape(self.lanes, 4).T.ravel()

    def _registers_for_sums(self) -> int:
        return self.k.isa.registers - _SHUFFLING_REGISTERS - _RELOADING_REGISTERS

    def _keeps_weights(self) -> bool:
        needed = (self.rows + self.op.window.size[0] * len(self.addends)) * self.dot.depth
        return needed + _SHUFFLING_REGISTERS <= self.k.isa.registers

    def _taps_in_lane(self, group: int, register: int) -> list[int]:
        count = len(self._cells(group))
        taps = [3] * 4  # Unless there are four, the last is padding.
        for tap in range(count):
            # A tap takes the place that its number says, on each level where it has a partner.
            byte = tap if tap ^ 1 < count else register
            half = tap if count > 2 else register
            taps[(half & 2) + (byte & 1)] = tap
        return taps

    def _interleave(self, taps: list[Value]) -> list[Value]:
        pairs = [_transpose(taps[at : at + 2], 1) for at in range(0, len(taps), 2)]
        even, odd = (_transpose(list(own), 2) for own in zip(*pairs))
        return [even[0], odd[0], even[1], odd[1]]


class _ByPairs(DepthwiseEmitter):
    """Bytes are multiplied lane by lane, and two taps add up in 16 bits before they are widened.

    That holds for weights within 127 of zero, so a tap with any other is taken more than once.
    """

    def __init__(self, k: Kernel, op: Depthwise) -> None:
        super().__init__(k, op)
        self.taps = [
            (y * op.window.dilation[0], x, addend)
            for y, x in np.ndindex(op.window.size)
            for addend in _addends(self.weights[y, x], I8, -127)
        ]
        self.products, self.order = len(self.taps), np.arange(self.block)

    def _sum(self, table: ChannelTable, corner: Pointer) -> list[list[Value]]:
        pitch, channels = self.op.source.strides[1], table.channels.reshape(-1, self.block)
        starts = [table.register(at)[self.accumulation.initial] for at in range(self.dot.depth)]
        sums = [starts] * self.rows
        for first in range(0, len(self.taps), 2):
            pair = [(y, x, table.add(w[channels]).astype(I16)) for y, x, w in self.taps[first:][:2]]
            for row, totals in enumerate(sums):
                top = corner + row * self.op.window.stride[0] * pitch
                products = (self._tap(top + y * pitch, x).astype(I16) * w for y, x, w in pair)
                widened = functools.reduce(operator.add, products).astype(I32)
                sums[row] = list(map(operator.add, totals, widened.split(self.lanes)))
                self.k.isa.settle(sums[row])
        return sums


def _unpack(a: Value, b: Value, unit: int) -> list[Value]:
    """Zip units of a and b: those in the low half of each 128 bits, then those in the high."""
    dtype = np.dtype(f"u{a.dtype.itemsize * unit}")
    x, y = a.view(dtype), b.view(dtype)
    return [x.shuffle(picks, y).view(a.dtype) for picks in _zips(x.lanes, dtype.itemsize)]


@functools.cache
def _zips(lanes: int, itemsize: int) -> list[tuple[int, ...]]:
    halves = np.arange(lanes).reshape(-1, 2, min(8 // itemsize, lanes // 2))
    zips = (np.stack([halves[:, at], halves[:, at] + lanes], axis=-1) for at in (0, 1))
    return [tuple(picks.ravel().tolist()) for picks in zips]


def _transpose(pair: list[Value], unit: int) -> list[Value]:
    """Zip the even units of two registers, and the odd ones. One alone already holds both."""
    if len(pair) == 1:
        return pair * 2
    x, y = (value.view(np.dtype(f"u{unit}")) for value in pair)
    evens = np.add.outer(np.arange(0, x.lanes, 2), (0, x.lanes)).ravel()
    return [x.shuffle((evens + odd).tolist(), y).view(pair[0].dtype) for odd in (0, 1)]
