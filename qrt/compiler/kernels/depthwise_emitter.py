"""The code of a depthwise convolution: its loops, and each way to sum the taps of a tile."""

from __future__ import annotations

import abc
import functools
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from qrt.cker.nn.window import Window
from qrt.compiler.ir import expression as expressions
from qrt.compiler.ir.kernel import Kernel
from qrt.compiler.ir.loaded import Loaded
from qrt.compiler.ir.tile import Piece, Tile
from qrt.compiler.ir.values import F32, I8, I16, I32, I64, Index, Pointer, Value
from qrt.compiler.kernels.elementwise import write_registers
from qrt.compiler.kernels.products import Accumulation, ChannelTable, dot_for, weight_zero_point
from qrt.compiler.memory.views import ceil_div
from qrt.compiler.targets import Isa
from qrt.compiler.targets.portable import Dot, with_sign
from qrt.graph.extents import capacities, capacity, is_live

if TYPE_CHECKING:
    from qrt.compiler.kernels.depthwise import Depthwise

_MOST_ROWS, _MOST_ROWS_IN_LOOP = 8, 32
_MOST_DOTS_ACROSS = 2  # in that loop. With more, loading their weights anew costs what it saves.
_LONG_PIXEL, _BLOCKS_PER_STRIPE = 512, 4  # The first is in bytes.
_SHUFFLING_REGISTERS = 4  # for an input row's taps, while they are transposed
_RELOADING_REGISTERS = 8  # for weights that do not stay in registers, since LLVM loads them early

# Costs, fitted to timings of MobileNet's layers.
_SETUP_IN_ROWS, _INPUT_ROW_IN_ROWS = 0.5, 0.25  # as shares of the work for one output row
_NARROWING = 4  # instructions
_STALLS = 1.4  # how much longer a tile takes than its instructions alone


class _Constants(NamedTuple):
    """Of one block of channels."""

    starts: Sequence[Callable[[], Value]]  # of each register's sums
    places: Mapping[tuple[int, int, int], Sequence[Pointer]]  # of the weights
    load: Callable[[Pointer], Value]  # weights


def emitter_for(isa: Isa, dot: Dot, op: Depthwise) -> type[DepthwiseEmitter]:
    if dot.halves > 1:  # It is no one instruction, so interleaving the taps would gain nothing.
        return _ByPairs
    if isa.transposes_neighbours and dot.depth == 4:
        return _ByTransposedDots
    return _DownColumns if _DownColumns.pays(isa, dot, op) else _ByDots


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
        self.block, self.registers = self.lanes * dot.depth, range(dot.depth)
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
        k, op, dot = self.k, self.op, self.dot
        starts = self._block_starts()
        # Blocks that start at the same channel are of one kind, and share their weights.
        first_channels = np.array(sorted(set((starts % self.channels).tolist())))
        kinds = first_channels.searchsorted(starts % self.channels)
        channels = (first_channels[:, None] + self.order) % self.channels
        blocks = k.table(np.stack([starts, kinds], 1).astype(I64))
        has_kinds = len(first_channels) > 1 or isinstance(self.run, Loaded)
        per_register = self.products + expressions.cost(op.expression) + _NARROWING
        cycles = self.rows * dot.depth * per_register * (_STALLS * k.isa.costs.instruction)

        grid = (*op.shape[:2], ceil_div(op.shape[2], self.block))
        for image, y, block in k.tiles(grid, (1, self.rows, 1), cycles):
            entry = blocks + block * 2
            start, kind = k.index(entry.load()), (entry + 1).load() if has_kinds else 0
            table = ChannelTable(k, channels.reshape(-1, dot.depth, self.lanes), kind)
            corner = k.at(op.source, (image, y * op.window.stride[0])) + start
            self._emit_tile(table, corner, (image, y, start))

    def _block_starts(self) -> np.ndarray:
        """In the order of the tiles. The last block of the run steps back.

        Where pixels are long, a few blocks of channels go along the whole row before the next few.
        Their weights then stay in the L1 cache, and so do the inputs that neighbours share.
        """
        starts = np.minimum(np.arange(0, self.run, self.block), max(self.run - self.block, 0))
        if self.channels * self.op.source.dtype.itemsize < _LONG_PIXEL or is_live(self.op.shape):
            return starts
        stripes = starts % self.channels // (_BLOCKS_PER_STRIPE * self.block)
        return starts[np.lexsort((starts, stripes))]

    def _emit_tile(self, table: ChannelTable, corner: Pointer, place: Sequence[Index]) -> None:
        self._write(table, Tile(self.k, place), self._sum(table, corner))

    def _tap(self, row: Pointer, cell: int) -> Value:
        """A block of an input row, as this column of the window sees it."""
        window, dot = self.op.window, self.dot
        pixel, phase = divmod(cell * window.dilation[1], window.stride[1])
        place = row + (phase * self.op.source.strides[2] + pixel * self.op.source.strides[3])
        stored = place.load(self.block)
        widens = dot.input_type.itemsize > stored.dtype.itemsize
        return stored.astype(dot.input_type) if widens else with_sign(stored, dot.input_type)

    def _write(self, table: ChannelTable, tile: Tile, sums: list[list[Value]]) -> None:
        """Registers go out in their dealt order, and one shuffle after narrowing undoes that."""
        k, accumulation = self.k, self.accumulation
        results = accumulation.finish_tile(table, [total for row in sums for total in row])
        natural = np.empty_like(self.order)
        natural[self.order] = np.arange(self.block)

        def narrow(wide: Value) -> Value:
            narrowed = accumulation.narrow(k, wide)
            rows = np.arange(0, narrowed.lanes, self.block)
            return narrowed.shuffle((rows[:, None] + natural).ravel().tolist())

        count = min(self.block, self.run)
        pieces = [
            [Piece(0, count, (y, 0))] if at == 0 else []
            for y in range(len(sums))
            for at in self.registers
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
        sums: list[list[Value]] = []
        load = operator.methodcaller("load", self.block)
        weights = functools.cache(load) if self._keeps_weights() else load
        starts = [table.register(at).copies(self.accumulation.initial) for at in self.registers]
        constants = _Constants(starts, self._places(table), weights)
        self._add_rows(sums, corner, self._uses(self.rows), constants)
        return sums

    def _uses(self, rows: int) -> dict[int, list[tuple[int, int]]]:
        """For each input row of so many output rows: those that it reaches, each with its cell."""
        window, uses = self.op.window, dict[int, list[tuple[int, int]]]()
        for row, cell in np.ndindex(rows, window.size[0]):
            source_row = row * window.stride[0] + cell * window.dilation[0]
            uses.setdefault(source_row, []).append((row, cell))
        return dict(sorted(uses.items()))

    def _places(self, table: ChannelTable) -> dict[tuple[int, int, int], list[Pointer]]:
        """Of weights, by group, cell and register. Most further addends are zeros, and left out."""
        cells, groups = self.addends[0].shape[:2]
        places = {}
        for group, cell, register in np.ndindex(groups, cells, self.dot.depth):
            first, *further = (x[cell, group][table.channels[:, register]] for x in self.addends)
            taps = self._taps_in_lane(group, register)
            places[group, cell, register] = [
                table.place(x[..., taps].reshape(len(x), -1))
                for x in (first, *filter(np.any, further))
            ]
        return places

    def _add_rows(
        self,
        sums: list[list[Value]],
        corner: Pointer,
        uses: Mapping[int, list[tuple[int, int]]],
        constants: _Constants,
    ) -> None:
        """Add these input rows to the sums of the rows that they reach, which may be new ones."""
        for group in range(self.addends[0].shape[1]):
            for source_row, reached in uses.items():
                first = corner + source_row * self.op.source.strides[1]
                inputs = self._interleave([self._tap(first, cell) for cell in self._cells(group)])
                if reached[-1][0] == len(sums):  # A row's sums start as late as they can.
                    sums.append([start() for start in constants.starts])
                for (register, x), (row, cell) in itertools.product(enumerate(inputs), reached):
                    for place in constants.places[group, cell, register]:
                        total = sums[row][register]
                        sums[row][register] = self.dot.accumulate(total, x, constants.load(place))
                # LLVM would reorder the additions or load early, and spill to make room.
                if self.dot.temporaries or self.dot.depth == 4:
                    self.k.isa.settle([total for row, _ in reached for total in sums[row]])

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


class _DownColumns(_ByDots):
    """A tile is a loop down a tall column. Each turn takes the input rows that finish one row.

    The sums of the next rows, which those reach too, pass on to the next turn. So a tile's height
    takes no registers and no code, and few input rows are interleaved twice.
    """

    @classmethod
    def pays(cls, isa: Isa, dot: Dot, op: Depthwise) -> bool:
        """Floats have nothing to interleave, and a short column is mostly its start."""
        first_rows = op.window.size[0] - op.window.stride[0]
        is_tall = capacity(op.shape[1]) > 2 * first_rows and op.window.dilation[0] == 1
        is_hidden = isa.hides_index_arithmetic and dot.depth > 1
        is_narrow = op.window.size[1] <= _MOST_DOTS_ACROSS * dot.depth
        has_room = cls._spare_registers(isa, dot, op.window) >= 0
        return is_tall and is_hidden and is_narrow and has_room

    @classmethod
    def _spare_registers(cls, isa: Isa, dot: Dot, window: Window) -> int:
        """Beside the sums, an input row's taps, and those taps interleaved."""
        return isa.registers - (cls._open_rows(window) + 3) * dot.depth - dot.temporaries

    @staticmethod
    def _open_rows(window: Window) -> int:
        """How many rows have sums that are begun, between two turns."""
        return (window.size[0] - 1) // window.stride[0]

    def _rows_per_tile(self) -> int:
        tiles = max(ceil_div(self.height, _MOST_ROWS_IN_LOOP), self.k.threads)
        rows = ceil_div(int(self.height), int(tiles))
        return Loaded(rows) if isinstance(self.height, Loaded) else rows

    def _emit_tile(self, table: ChannelTable, corner: Pointer, place: Sequence[Index]) -> None:
        k, window, depth, (image, y, start) = self.k, self.op.window, self.dot.depth, place
        open_rows, cells = self._open_rows(window), window.size[0]
        uses, first_new = self._uses(open_rows + 1), cells - window.stride[0]
        constants = self._constants(table)
        sums: list[list[Value]] = []
        self._add_rows(sums, corner, {at: uses[at] for at in uses if at < first_new}, constants)
        carry = [total for row in sums for total in row]
        for row in k.range(0, self.rows, 1, carry):
            sums = [carry[at : at + depth] for at in range(0, len(carry), depth)]
            top = corner + row * (window.stride[0] * self.op.source.strides[1])
            new = {at: uses[at] for at in uses if first_new <= at < cells}
            self._add_rows(sums, top, new, constants)
            self._write(table, Tile(k, (image, y + row, start)), sums[:1])
            carry[:] = [total for later in sums[1:] for total in later]

    def _constants(self, table: ChannelTable) -> _Constants:
        """As many weights stay in registers as the sums and the inputs leave room for."""
        places = self._places(table)
        spare = self._spare_registers(self.k.isa, self.dot, self.op.window)
        everywhere = [place for own in places.values() for place in own]
        kept = {place: place.load(self.block) for place in everywhere[:spare]}
        initial = [table.register(at).arrange(self.accumulation.initial) for at in self.registers]
        starts = [functools.partial(table.place(x).load, self.lanes) for x in initial]
        return _Constants(starts, places, lambda at: kept.get(at) or at.load(self.block))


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
