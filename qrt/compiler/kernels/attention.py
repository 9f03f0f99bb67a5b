"""Float attention: two products with a softmax between them, a few rows at a time.

Neither form packs the keys or the values, so a KV cache is read where it lies, in either layout.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from qrt.compiler.ir import assume, costs, functions
from qrt.compiler.ir import expression as expressions
from qrt.compiler.ir.expression import Expression
from qrt.compiler.ir.kernel import Kernel, start_within
from qrt.compiler.ir.tile import Destination, Piece, Tile
from qrt.compiler.ir.values import (
    F32,
    I32,
    I64,
    Index,
    Pointer,
    Value,
    concatenate,
    next_power_of_two,
    reduce_each,
)
from qrt.compiler.kernels.elementwise import Writer, write_registers
from qrt.compiler.memory.views import Buffer, View, ceil_div
from qrt.graph.extents import capacity

_LOWEST = float(np.finfo(F32).min)  # the first peak: finite, so that -inf less the peak is -inf
_SCORES_PER_CHUNK = 3072  # which share the L1 cache with a strip's queries and results
_MOST_BROADCASTS = 8  # in a tile, each of which needs a general register for its address
# A single row accumulates so many registers of results at once, or so many floats if that is more.
_MOST_REGISTERS, _MOST_FLOATS = 4, 32
_INSTRUCTIONS_PER_CYCLE = 2


class Spans(NamedTuple):
    """The first and the last key that each row can see: [*batch, row], in int32."""

    first: View
    last: View


@dataclass(eq=False, kw_only=True)
class Attention(Writer):
    """result[*batch, row, column] = softmax(beta * logits(queries . keys)) . values"""

    queries: View  # [*batch, row, depth]
    query_scale: float
    keys: View  # [*batch, key, depth]
    logits: Expression  # over [*batch, row, key]
    beta: float
    spans: Spans | None
    values: View  # [*batch, column, key]
    rows_in_lanes: bool  # which takes at least a register of rows

    def accepts(self, place: Destination) -> bool:
        return isinstance(place, View) and super().accepts(place)

    def reads(self) -> list[Buffer]:
        views = (self.queries, self.keys, self.values, *(self.spans or ()))
        return super().reads() + [x.buffer for x in (*views, *expressions.views(self.logits))]

    def emit(self, k: Kernel) -> None:
        others = expressions.views(self.logits)
        assume.contiguous(self.queries)
        assume.contiguous_either_way(self.keys, self.values)
        assume.contiguous_or_broadcast(*others, axis=-2 if self.rows_in_lanes else -1)
        assume.fit(self.queries, self.keys, self.values, *others, *self.views())
        (_Strips if self.rows_in_lanes else _SingleRows)(k, self).emit()


class _Emitter:
    def __init__(self, k: Kernel, op: Attention) -> None:
        self.k, self.op, self.lanes = k, op, k.isa.lanes
        *self.batch, self.rows, self.columns = op.shape
        self.count, self.depth = op.keys.shape[-2:]

    @property
    def cycles_per_register(self) -> float:
        """For a register of scores with each key."""
        instructions = self.depth + self.columns + expressions.cost(self.op.logits) + costs.EXP
        return capacity(self.count) * instructions / _INSTRUCTIONS_PER_CYCLE

    def span(self, batch: Sequence[Index], row: Index, rows: int) -> tuple[Value, Value]:
        """The first and the last key that any of the rows can see."""
        k, spans = self.k, self.op.spans
        first, last = k.alike(0, self.count - 1)
        if spans is None:
            return first, last
        ends = [last, first]
        for at in k.range(0, rows if spans.first.strides[-1] else 1, 1, ends):
            low, high = (k.at(view, (*batch, row + at)).load().astype(I64) for view in spans)
            ends[:] = ends[0].minimum(low), ends[1].maximum(high)
        # Past a live extent, the spans are garbage.
        return ends[0].maximum(0), ends[1].minimum(last)

    def logits(self, scores: Value, corner: Sequence[Index], axis: int) -> Value:
        """The lanes of `scores` run along `axis`, from `corner` on."""

        def load(view: View) -> Value:
            lanes = scores.lanes if view.strides[axis] else 1
            return self.k.at(view, corner).load(lanes).splat(scores.lanes)

        return expressions.evaluate(self.k, self.op.logits, load, scores)

    def exponential(self, logits: Value, peak: Value) -> Value:
        return functions.attention_weight(logits - peak, self.op.beta)

    def load_query(self, pointer: Pointer) -> Value:
        query = pointer.load(self.lanes)
        return query if self.op.query_scale == 1 else query * self.op.query_scale

    def zeros(self, count: int) -> list[Value]:
        return [self.k.constant(0, F32, self.lanes)] * count

    def padded(self, size: int) -> int:
        return ceil_div(capacity(size), self.lanes) * self.lanes


class _Strips(_Emitter):
    """Each lane holds a row, so the softmax needs no horizontal operation.

    A strip of rows meets the keys chunk by chunk, and rescales its sums whenever their peak has
    risen (Milakov and Gimelshein's online softmax). Its scratch is transposed: [any, row].
    """

    def __init__(self, k: Kernel, op: Attention) -> None:
        super().__init__(k, op)
        self.most_registers = k.isa.registers // _MOST_BROADCASTS
        self.keys_per_chunk = _SCORES_PER_CHUNK // (self.most_registers * self.lanes)
        self.registers = self._choose_registers()
        self.height = self.registers * self.lanes
        self.offsets = range(0, self.height, self.lanes)
        # One register holds the broadcast value, and others the strip's own operand.
        spare = k.isa.registers - 1 - self.registers
        self.broadcasts = min(spare // self.registers, _MOST_BROADCASTS)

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
            for at in k.range(0, self.depth, lanes):
                source = k.at(queries, (*batch, row + lane, at))
                square = [self.load_query(source + n * queries.strides[-2]) for n in range(lanes)]
                target = self.queries + (at * self.height + lane)
                for n, line in enumerate(k.isa.transpose(square)):
                    (target + n * self.height).store(line)
        for column in k.range(0, self.columns):
            self._store(self.sums, column, self.zeros(self.registers))
        self._store(self.totals, 0, self.zeros(self.registers))
        for peaks in self.earlier_peaks, self.peaks:
            self._store(peaks, 0, [k.constant(_LOWEST, F32, lanes)] * self.registers)

    def _multiply(
        self, sums: list[Value], lines: Pointer, count: Index, rows: list[Pointer], stride: int
    ) -> list[list[Value]]:
        """For each of `rows`, its elements times the first `count` lines, added to its sums."""
        k, n = self.k, self.registers
        for at in k.range(0, count, 1, sums):
            line, offset = self._load(lines, at), at * stride
            for first, row in zip(range(0, len(sums), n), rows):
                factor = self.k.isa.broadcast_float(row + offset)
                own = sums[first : first + n]
                sums[first : first + n] = [x.multiply_add(factor, y) for x, y in zip(line, own)]
        return [sums[first : first + n] for first in range(0, len(sums), n)]

    def _score(self, batch: Sequence[Index], row: Index, start: Value, count: Value) -> None:
        """A tile that overhangs the chunk repeats its last key."""
        k, keys = self.k, self.op.keys
        for at in k.range(0, count, self.broadcasts):
            numbers = [start + (count - 1).minimum(at + n) for n in range(self.broadcasts)]
            rows = [k.at(keys, (*batch, key)) for key in numbers]
            zeros = self.zeros(self.registers * self.broadcasts)
            tile = self._multiply(zeros, self.queries, self.depth, rows, keys.strides[-1])
            peaks = self._load(self.peaks)
            for n, (key, scores) in enumerate(zip(numbers, tile)):
                logits = [
                    self.logits(x, (*batch, row + lane, key), axis=-2)
                    for lane, x in zip(self.offsets, scores)
                ]
                self._store(self.scores, at + n, logits)
                peaks = list(map(k.isa.larger_floats, peaks, logits))
            self._store(self.peaks, 0, peaks)

    def _exponentials(self, logits: list[Value], peaks: list[Value]) -> list[Value]:
        """As one wide vector, so that its registers take each step together."""
        spare = next_power_of_two(self.registers) - self.registers
        wide = self.exponential(*(concatenate(x + x[:spare]) for x in (logits, peaks)))
        return wide.split(self.lanes)[: self.registers]

    def _exponentiate(self, count: Value) -> None:
        peaks = self._load(self.peaks)
        corrections = self._exponentials(self._load(self.earlier_peaks), peaks)
        self._store(self.earlier_peaks, 0, peaks)
        self._store(self.corrections, 0, corrections)
        totals = self.zeros(self.registers)
        for at in self.k.range(0, count, 1, totals):
            exponentials = self._exponentials(self._load(self.scores, at), peaks)
            self._store(self.scores, at, exponentials)
            totals[:] = map(operator.add, totals, exponentials)
        earlier = self._load(self.totals)
        self._store(self.totals, 0, list(map(Value.multiply_add, earlier, corrections, totals)))

    def _accumulate(self, batch: Sequence[Index], start: Value, count: Value) -> None:
        k, values = self.k, self.op.values
        for column, width in _pieces(k, self.columns, self.broadcasts):
            first = k.at(values, (*batch, column, start))
            rows = [first + n * values.strides[-2] for n in range(width)]
            zeros = self.zeros(self.registers * width)
            tile = self._multiply(zeros, self.scores, count, rows, values.strides[-1])
            corrections = self._load(self.corrections)
            for n, sums in enumerate(tile):
                earlier = self._load(self.sums, column + n)
                updated = list(map(Value.multiply_add, earlier, corrections, sums))
                self._store(self.sums, column + n, updated)

    def _finish(self, batch: Sequence[Index], row: Index) -> None:
        k, lanes, width = self.k, self.lanes, min(self.lanes, self.columns)
        for lane in k.range(0, self.height, lanes):
            inverse = 1 / (self.totals + lane).load(lanes)
            for column in k.cover(self.columns, width):
                first = self.sums + (column * self.height + lane)
                square = [(first + n * self.height).load(lanes) * inverse for n in range(lanes)]
                results = [
                    (x, [Piece(0, width, (n, 0))]) for n, x in enumerate(k.isa.transpose(square))
                ]
                write_registers(Tile(k, (*batch, row + lane, column)), self.op, results, _as_is)


class _Product(NamedTuple):
    """A matrix of [height, terms] times a vector. Garbage follows the results."""

    vector: Pointer
    terms: Index
    matrix: Pointer
    height: Index
    results: Pointer


class _SingleRows(_Emitter):
    """For decoding: one row at a time, with the lanes along whichever axis is contiguous."""

    def __init__(self, k: Kernel, op: Attention) -> None:
        super().__init__(k, op)
        self.most_registers = max(_MOST_REGISTERS, _MOST_FLOATS // self.lanes)

    def emit(self) -> None:
        k, op, lanes = self.k, self.op, self.lanes
        query, sums = (k.scratch(F32, self.padded(n)) for n in (self.depth, self.columns))
        scores = k.scratch(F32, self.padded(self.count) + self.most_registers * lanes)
        for *batch, row in k.share(*self.batch, self.rows, cycles=self.cycles_per_register / lanes):
            for at in k.range(0, self.depth, lanes):
                (query + at).store(self.load_query(k.at(op.queries, (*batch, row, at))))
            first, last = self.span(batch, row, 1)
            count = last + 1 - first
            keys = k.at(op.keys, (*batch, first))
            self._multiply(op.keys, _Product(query, self.depth, keys, count, scores))
            inverse = 1 / self._exponentiate(scores, count, (*batch, row), first)
            values = k.at(op.values, (*batch, 0, first))
            self._multiply(op.values, _Product(scores, count, values, self.columns, sums))
            width = min(lanes, self.columns)
            for column in k.cover(self.columns, width):
                result = (sums + column).load(lanes) * inverse, [Piece(0, width, (0,))]
                write_registers(Tile(k, (*batch, row, column)), op, [result], _as_is)

    def _inside(self, at: Index, count: Index) -> Value:
        """Which lanes of the register that starts at `at` lie below `count`."""
        (left,) = self.k.alike(count - at)
        return self.k.constant(np.arange(self.lanes), I32) < left.astype(I32)

    def _across_lanes(self, x: Value, combine: Callable[[Value, Value], Value]) -> Value:
        return reduce_each([x], combine).lane(0).splat(self.lanes)

    def _exponentiate(
        self, scores: Pointer, count: Value, row: Sequence[Index], first: Value
    ) -> Value:
        """Turn the scores into exponentials, and give their total."""
        k, lanes = self.k, self.lanes
        peaks = [k.constant(_LOWEST, F32, lanes)]
        for at in k.range(0, count, lanes, peaks):
            logits = self.logits((scores + at).load(lanes), (*row, first + at), axis=-1)
            logits = self._inside(at, count).select(logits, -math.inf)
            (scores + at).store(logits)
            peaks[0] = peaks[0].maximum(logits)
        peak, totals = self._across_lanes(peaks[0], Value.maximum), self.zeros(1)
        for at in k.range(0, count, lanes, totals):
            exponentials = self.exponential((scores + at).load(lanes), peak)
            (scores + at).store(exponentials)
            totals[0] += exponentials
        return self._across_lanes(totals[0], operator.add)

    def _multiply(self, matrices: View, product: _Product) -> None:
        """`matrices` is the view that the product's matrix lies in."""
        if matrices.is_contiguous_along(-1):
            self._dot_rows(product, matrices.strides[-2])
        else:
            self._add_columns(product, matrices.strides[-1])

    def _add_columns(self, product: _Product, stride: int) -> None:
        """A load may overhang by `most_registers`, which is within a buffer's slack."""
        k, lanes, registers = self.k, self.lanes, self.most_registers
        vector, terms, matrix, count, results = product
        if isinstance(count, int):
            registers = math.gcd(registers, ceil_div(count, lanes))
        for first in k.range(0, count, registers * lanes):
            sums = self.zeros(registers)
            for term in k.range(0, terms, 1, sums):
                factor, column = (vector + term).load(), matrix + (first + term * stride)
                for n in range(registers):
                    sums[n] = (column + n * lanes).load(lanes).multiply_add(factor, sums[n])
            for n, total in enumerate(sums):
                (results + (first + n * lanes)).store(total)

    def _dot_rows(self, product: _Product, stride: int) -> None:
        """A group that overhangs the matrix repeats its last row."""
        k, lanes, group = self.k, self.lanes, min(self.lanes, _MOST_BROADCASTS)
        vector, terms, matrix, count, results = product
        (last,), is_whole = k.alike(count - 1), isinstance(terms, int) and terms % lanes == 0
        # The last register may be partly garbage, and only that one pays for a mask.
        end = terms if is_whole else (k.alike(terms)[0] - 1).maximum(0) & -lanes

        def added(sums: list[Value], rows: list[Pointer], at: Index) -> list[Value]:
            factor = (vector + at).load(lanes)
            return [(row + at).load(lanes).multiply_add(factor, x) for row, x in zip(rows, sums)]

        for first in k.range(0, count, group):
            rows = [matrix + last.minimum(first + n) * stride for n in range(group)]
            sums = self.zeros(group)
            with k.when(k.alike(end)[0] > 0, sums):
                for at in k.range(0, end, lanes, sums):
                    sums[:] = added(sums, rows, at)
            if not is_whole:
                sums = list(map(self._inside(end, terms).select, added(sums, rows, end), sums))
            (results + first).store(reduce_each(sums, operator.add), group)


def _pieces(k: Kernel, size: int, most: int) -> Iterator[tuple[Index, int]]:
    """A loop over a range in pieces of two nearly equal widths, which do not overlap."""
    count = ceil_div(size, most)
    width, wider = divmod(size, count)
    middle = wider * (width + 1)
    yield from ((start, width + 1) for start in k.range(0, middle, width + 1))
    yield from ((start, width) for start in k.range(middle, size, width))


def _as_is(x: Value) -> Value:
    return x
