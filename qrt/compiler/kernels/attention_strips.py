"""Attention for many rows: strips of them lie in the lanes, in float32 or bfloat16."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from qrt.cker.arithmetic.half import Half
from qrt.compiler.ir.kernel import Kernel, start_within
from qrt.compiler.ir.tile import Piece, Tile
from qrt.compiler.ir.values import (
    F32,
    HALF,
    Index,
    Pointer,
    Value,
    concatenate,
    next_power_of_two,
)
from qrt.compiler.kernels.attention_emitter import (
    LOWEST,
    MOST_BROADCASTS,
    AttentionEmitter,
    as_is,
)
from qrt.compiler.kernels.elementwise import write_registers
from qrt.compiler.kernels.prefetch import Prefetch, outgrows_cache
from qrt.compiler.memory.views import View, ceil_div
from qrt.graph.extents import capacity

if TYPE_CHECKING:
    from qrt.compiler.kernels.attention import Attention

_SCORES_PER_CHUNK = 3072  # which share the L1 cache with a strip's queries and results


class _Rows(NamedTuple):
    """Of keys or values, whose elements a tile broadcasts."""

    starts: list[Pointer]
    stride: int


class Strips(AttentionEmitter):
    """Each lane holds a row, so the softmax needs no horizontal operation.

    A strip of rows meets the keys chunk by chunk, and rescales its sums whenever their peak has
    risen (Milakov and Gimelshein's online softmax). Its scratch is transposed: [any, row].
    """

    terms = 1  # of a sum, that a lane takes at once

    def __init__(self, k: Kernel, op: Attention) -> None:
        super().__init__(k, op)
        self.most_registers = k.isa.registers // MOST_BROADCASTS
        self.keys_per_chunk = _SCORES_PER_CHUNK // (self.most_registers * self.lanes)
        self.registers = self._choose_registers()
        self.height = self.registers * self.lanes
        self.offsets = range(0, self.height, self.lanes)
        # One register holds the broadcast value, and others the strip's own operand.
        spare = k.isa.registers - 1 - self.registers
        self.broadcasts = min(spare // self.registers, MOST_BROADCASTS)

        def lines(count: int) -> Pointer:
            return k.scratch(F32, count * self.height)

        self.queries, self.sums = lines(self.padded(self.depth)), lines(self.padded(self.columns))
        self.scores = lines(self.keys_per_chunk + self.broadcasts)
        self.earlier_peaks, self.peaks = lines(1), lines(1)  # before this chunk, and with it
        self.totals, self.corrections = lines(1), lines(1)

    def _choose_registers(self) -> int:
        """A taller strip loads less for each product, but its last one may repeat more rows."""
        rows = capacity(self.rows)
        most = min(self.most_registers, rows // self.lanes)
        return min(range(most, 0, -1), key=lambda n: ceil_div(rows, n * self.lanes) * (n + 1))

    def emit(self) -> None:
        k, strips = self.k, ceil_div(self.rows, self.height)
        cycles = self.registers * self.cycles_per_register
        for *batch, strip in k.share(*self.batch, strips, cycles=cycles):
            row = start_within(strip * self.height, self.height, self.rows)
            self._begin(batch, row)
            first, last = self.span(batch, row, self.height)
            # Chunks lie on one grid, so a row that two strips share gets the same bits from both.
            on_grid = first - divmod(first, self.keys_per_chunk)[1]
            for chunk in k.range(on_grid, last + 1, self.keys_per_chunk):
                start = first.maximum(chunk)
                count = (last + 1).minimum(chunk + self.keys_per_chunk) - start
                self._score(batch, row, start, count)
                self._exponentiate(count)
                self._accumulate(batch, start, count)
            self._finish(batch, row)

    def _load(self, scratch: Pointer, line: Index = 0) -> list[Value]:
        first = scratch + line * self.height
        return [(first + at).load(self.lanes) for at in self.offsets]

    def _store(self, scratch: Pointer, line: Index, values: Sequence[Value]) -> None:
        first = scratch + line * self.height
        for at, value in zip(self.offsets, values):
            (first + at).store(value)

    def _begin(self, batch: Sequence[Index], row: Index) -> None:
        k, queries, lanes = self.k, self.op.queries, self.lanes
        for lane in k.range(0, self.height, lanes):
            for at in k.range(0, self.depth // self.terms, lanes):
                source = k.at(queries, (*batch, row + lane, at * self.terms))
                square = [self.load_query(source + n * queries.strides[-2]) for n in range(lanes)]
                target = self.queries + (at * self.height + lane)
                for n, line in enumerate(k.isa.transpose(square)):
                    (target + n * self.height).store(line)
        for column in k.range(0, self.columns):
            self._store(self.sums, column, self.zeros(self.registers))
        self._store(self.totals, 0, self.zeros(self.registers))
        for peaks in self.earlier_peaks, self.peaks:
            self._store(peaks, 0, [k.constant(LOWEST, F32, lanes)] * self.registers)

    def _multiply(
        self, sums: list[Value], lines: Pointer, count: Index, rows: _Rows
    ) -> list[list[Value]]:
        """For each of `rows`, its elements times the first `count` lines, added to its sums."""
        k, n = self.k, self.registers
        for at in k.range(0, count, 1, sums):
            line, offset = self._load(lines, at), at * rows.stride
            for first, row in zip(range(0, len(sums), n), rows.starts):
                factor = self.k.isa.broadcast_float(row + offset)
                own = sums[first : first + n]
                sums[first : first + n] = [self._added(y, factor, x) for x, y in zip(line, own)]
        return [sums[first : first + n] for first in range(0, len(sums), n)]

    def _added(self, total: Value, factor: Value, line: Value) -> Value:
        return line.multiply_add(factor, total)

    def _keys(self, batch: Sequence[Index], numbers: Sequence[Index]) -> _Rows:
        keys = self.op.keys
        return _Rows([self.k.at(keys, (*batch, key)) for key in numbers], keys.strides[-1])

    def _values(self, batch: Sequence[Index], column: Index, width: int, start: Value) -> _Rows:
        values = self.op.values
        first = self.k.at(values, (*batch, column, start))
        return _Rows([first + n * values.strides[-2] for n in range(width)], values.strides[-1])

    def _prefetch(self, batch: Sequence[Index], key: Index) -> None:
        """A tile's values, and the next one's keys. Each may be far away, or in another core."""
        k, keys, values = self.k, self.op.keys, self.op.values.swap_last_axes()
        if k.threads == 1 and not outgrows_cache(k, keys):
            return
        for at in k.range(0, self.broadcasts):
            for view, row in (keys, key + self.broadcasts), (values, key):
                if view.is_contiguous_along(-1):
                    Prefetch(k.at(view, (*batch, row + at)), capacity(view.shape[-1])).emit(k, 0, 1)

    def _score(self, batch: Sequence[Index], row: Index, start: Value, count: Value) -> None:
        """A tile that overhangs the chunk repeats its last key."""
        k, lines = self.k, self.depth // self.terms
        for at in k.range(0, count, self.broadcasts):
            numbers = [start + (count - 1).minimum(at + n) for n in range(self.broadcasts)]
            self._prefetch(batch, start + at)
            zeros = self.zeros(self.registers * self.broadcasts)
            tile = self._multiply(zeros, self.queries, lines, self._keys(batch, numbers))
            peaks = self._load(self.peaks)
            for n, (key, scores) in enumerate(zip(numbers, tile)):
                logits = [
                    self.logits(x, (*batch, row + lane, key), axis=-2)
                    for lane, x in zip(self.offsets, scores)
                ]
                self._store(self.scores, at + n, logits)
                peaks = list(map(k.isa.larger_floats, peaks, logits))
            self._store(self.peaks, 0, peaks)

    def _exponentials(
        self, logits: list[Value], peaks: list[Value], *, coarse: bool = False
    ) -> list[Value]:
        """As one wide vector, so that its registers take each step together."""
        spare = next_power_of_two(self.registers) - self.registers
        wide = self.exponential(
            *(concatenate(x + x[:spare]) for x in (logits, peaks)), coarse=coarse
        )
        return wide.split(self.lanes)[: self.registers]

    def _exponentiate(self, count: Value) -> None:
        peaks = self._load(self.peaks)
        corrections = self._exponentials(self._load(self.earlier_peaks), peaks)
        self._store(self.earlier_peaks, 0, peaks)
        self._store(self.corrections, 0, corrections)
        totals, earlier = self._weigh(count, peaks), self._load(self.totals)
        self._store(self.totals, 0, list(map(Value.multiply_add, earlier, corrections, totals)))

    def _weigh(self, count: Value, peaks: list[Value]) -> list[Value]:
        """Turn the scores into the values' weights, and give their totals."""
        totals = self.zeros(self.registers)
        for at in self.k.range(0, count, 1, totals):
            exponentials = self._exponentials(self._load(self.scores, at), peaks)
            self._store(self.scores, at, exponentials)
            totals[:] = map(operator.add, totals, exponentials)
        return totals

    def _accumulate(self, batch: Sequence[Index], start: Value, count: Value) -> None:
        lines = divmod(count + (self.terms - 1), self.terms)[0]
        for column, width in _even_pieces(self.k, self.columns, self.broadcasts):
            zeros = self.zeros(self.registers * width)
            tile = self._multiply(
                zeros, self.scores, lines, self._values(batch, column, width, start)
            )
            corrections = self._load(self.corrections)
            for n, sums in enumerate(tile):
                earlier = self._load(self.sums, column + n)
                updated = list(map(Value.multiply_add, earlier, corrections, sums))
                self._store(self.sums, column + n, updated)

    def _finish(self, batch: Sequence[Index], row: Index) -> None:
        k, lanes, width = self.k, self.lanes, min(self.lanes, self.columns)
        for lane in k.range(0, self.height, lanes):
            inverse = self.normalizer((self.totals + lane).load(lanes))
            for column in k.cover(self.columns, width):
                first = self.sums + (column * self.height + lane)
                square = [(first + n * self.height).load(lanes) * inverse for n in range(lanes)]
                results = [
                    (x, [Piece(0, width, (n, 0))]) for n, x in enumerate(k.isa.transpose(square))
                ]
                write_registers(Tile(k, (*batch, row + lane, column)), self.op, results, as_is)


class HalfStrips(Strips):
    """Each lane of a line holds two neighbouring terms in bfloat16, as the bits of one float32."""

    terms = 2

    def __init__(self, k: Kernel, op: Attention) -> None:
        super().__init__(k, op)
        assert op.packed and k.isa.half_dot
        (self.packed_keys, self.packed_values), self.dot = op.packed, k.isa.half_dot
        k.half = self.dot.half

    def span(self, batch: Sequence[Index], row: Index, rows: int) -> tuple[Value, Value]:
        """From the start of a pair."""
        first, last = super().span(batch, row, rows)
        return first & -self.terms, last

    def load_query(self, pointer: Pointer) -> Value:
        both = [Strips.load_query(self, pointer + at) for at in (0, self.lanes)]
        return self.k.isa.to_half(concatenate(both)).view(F32)

    def _added(self, total: Value, factor: Value, line: Value) -> Value:
        return self.dot.accumulate(total, factor.view(HALF), line.view(HALF))

    def _in_panels(
        self, packed: View, batch: Sequence[Index], rows: Sequence[Index], pair: Index
    ) -> _Rows:
        places = (divmod(row, self.lanes) for row in rows)
        starts = [self.k.at(packed, (*batch, panel, pair)).view(F32) + n for panel, n in places]
        return _Rows(starts, self.lanes)

    def _prefetch(self, batch: Sequence[Index], key: Index) -> None:
        """The panels are read in order, so they need no hints."""

    def _keys(self, batch: Sequence[Index], numbers: Sequence[Index]) -> _Rows:
        return self._in_panels(self.packed_keys, batch, numbers, 0)

    def _values(self, batch: Sequence[Index], column: Index, width: int, start: Value) -> _Rows:
        columns = [column + n for n in range(width)]
        return self._in_panels(self.packed_values, batch, columns, start >> 1)

    def _weigh(self, count: Value, peaks: list[Value]) -> list[Value]:
        """The weights are cut off, not rounded. Their totals have the same bias, which cancels."""
        k, lanes, totals = self.k, self.lanes, self.zeros(self.registers)
        self._store(self.scores, count, [k.constant(-math.inf, F32, lanes)] * self.registers)
        ones = k.constant(Half.BFLOAT16.bits(np.ones(1, F32)), HALF, 2 * lanes).view(F32)
        upper_halves = [at + side for at in range(1, 2 * lanes, 2) for side in (0, 2 * lanes)]
        for pair in k.range(0, (count + 1) >> 1, 1, totals):
            even, odd = (
                self._exponentials(self._load(self.scores, pair * 2 + n), peaks, coarse=True)
                for n in (0, 1)
            )
            line = [
                a.view(HALF).shuffle(upper_halves, b.view(HALF)).view(F32)
                for a, b in zip(even, odd)
            ]
            self._store(self.scores, pair, line)
            totals[:] = [self._added(total, ones, x) for total, x in zip(totals, line)]
        return totals


def _even_pieces(k: Kernel, size: int, most: int) -> Iterator[tuple[Index, int]]:
    """A loop over a range in pieces of two nearly equal widths, which do not overlap."""
    count = ceil_div(size, most)
    width, wider = divmod(size, count)
    middle = wider * (width + 1)
    yield from ((start, width + 1) for start in k.range(0, middle, width + 1))
    yield from ((start, width) for start in k.range(middle, size, width))
