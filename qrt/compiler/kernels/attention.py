"""Float attention: two products with a softmax between them, a few rows at a time.

In float32 neither form packs the keys or the values, so a KV cache is read where it lies, in either
layout.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from qrt.cker.arithmetic.half import Half
from qrt.compiler.ir import assume, costs, functions
from qrt.compiler.ir import expression as expressions
from qrt.compiler.ir.expression import Expression
from qrt.compiler.ir.kernel import Kernel, Op, start_within
from qrt.compiler.ir.tile import Destination, Piece, Tile
from qrt.compiler.ir.values import (
    F32,
    HALF,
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
from qrt.compiler.kernels.packing import Pack, WeightLayout
from qrt.compiler.kernels.prefetch import Prefetch, outgrows_cache
from qrt.compiler.memory.views import Buffer, View, ceil_div
from qrt.compiler.targets import Isa
from qrt.graph.extents import capacities, capacity, is_live

_LOWEST = float(np.finfo(F32).min)  # the first peak: finite, so that -inf less the peak is -inf
_SCORES_PER_CHUNK = 3072  # which share the L1 cache with a strip's queries and results
_MOST_BROADCASTS = 8  # in a tile, each of which needs a general register for its address
# A single row accumulates so many registers of results at once, or so many floats if that is more.
_MOST_REGISTERS, _MOST_FLOATS = 4, 32
_MOST_SHARING_ROWS = 4
_OPERAND_REGISTERS = 4  # that single rows leave free of sums
_INSTRUCTIONS_PER_CYCLE = 2
_ROWS_AHEAD = 16  # of keys or values, that single rows prefetch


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
    value_scale: float
    rows_in_lanes: bool  # which takes at least a register of rows, and float keys and values
    in_bfloat16: bool = False  # which takes rows in lanes, and an even depth
    packed: tuple[View, View] | None = None  # the keys and the values, once that form is tiled

    def accepts(self, place: Destination) -> bool:
        return isinstance(place, View) and super().accepts(place)

    def reads(self) -> list[Buffer]:
        views = (self.queries, *(self.packed or (self.keys, self.values)), *(self.spans or ()))
        return super().reads() + [x.buffer for x in (*views, *expressions.views(self.logits))]

    def tiled(self, isa: Isa) -> list[Op]:
        if not self.in_bfloat16:
            return [self]
        packs = [Pack.of(x, _in_pairs(x, isa.lanes)) for x in (self.keys, self.values)]
        keys, values = (x.target.broadcast_to((*self.shape[:-2], *x.layout.shape)) for x in packs)
        return [*packs, replace(self, packed=(keys, values))]

    def emit(self, k: Kernel) -> None:
        others = expressions.views(self.logits)
        assume.contiguous(self.queries)
        assume.contiguous_either_way(self.keys, self.values)
        assume.contiguous_or_broadcast(*others, axis=-2 if self.rows_in_lanes else -1)
        assume.fit(self.queries, self.keys, self.values, *others, *self.views())
        strips = _HalfStrips if self.in_bfloat16 else _Strips
        (strips if self.rows_in_lanes else _SingleRows)(k, self).emit()


def _in_pairs(matrices: View, lanes: int) -> WeightLayout:
    rows, terms = matrices.shape[-2:]
    return WeightLayout(
        channels=rows,
        lanes=lanes,
        terms=2,
        halves=1,
        runs=1,
        run=terms,
        dots=ceil_div(terms, 2),
        runs_interleave=False,
        dtype=HALF,
        offset=0,
        padding=0,
        half=Half.BFLOAT16,
    )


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

    def exponential(self, logits: Value, peak: Value, *, coarse: bool = False) -> Value:
        return functions.attention_weight(logits - peak, self.op.beta, coarse=coarse)

    def load_query(self, pointer: Pointer) -> Value:
        query = pointer.load(self.lanes)
        return query if self.op.query_scale == 1 else query * self.op.query_scale

    def normalizer(self, totals: Value) -> Value:
        """What the weighted sums of the values are multiplied by."""
        return self.op.value_scale / totals

    def zeros(self, count: int) -> list[Value]:
        return [self.k.constant(0, F32, self.lanes)] * count

    def padded(self, size: int) -> int:
        return ceil_div(capacity(size), self.lanes) * self.lanes


class _Rows(NamedTuple):
    """Of keys or values, whose elements a tile broadcasts."""

    starts: list[Pointer]
    stride: int


class _Strips(_Emitter):
    """Each lane holds a row, so the softmax needs no horizontal operation.

    A strip of rows meets the keys chunk by chunk, and rescales its sums whenever their peak has
    risen (Milakov and Gimelshein's online softmax). Its scratch is transposed: [any, row].
    """

    terms = 1  # of a sum, that a lane takes at once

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
            self._store(peaks, 0, [k.constant(_LOWEST, F32, lanes)] * self.registers)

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
        for column, width in _pieces(self.k, self.columns, self.broadcasts):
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
                write_registers(Tile(k, (*batch, row + lane, column)), self.op, results, _as_is)


class _HalfStrips(_Strips):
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
        both = [_Strips.load_query(self, pointer + at) for at in (0, self.lanes)]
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


class _Product(NamedTuple):
    """A matrix of [height, terms] times a few vectors. Garbage follows each one's results."""

    vectors: Sequence[Pointer]
    terms: Index
    matrix: Pointer
    height: Index
    results: Sequence[Pointer]


class _SingleRows(_Emitter):
    """For decoding: the lanes run along whichever axis is contiguous.

    A few rows, such as the heads of a group, share each load of a key or a value.
    """

    def __init__(self, k: Kernel, op: Attention) -> None:
        super().__init__(k, op)
        self.most_registers = max(_MOST_REGISTERS, _MOST_FLOATS // self.lanes)
        spare = k.isa.registers - _OPERAND_REGISTERS
        fitting = range(1, min(max(spare // self.most_registers, 1), _MOST_SHARING_ROWS) + 1)
        # These two decide the order of the sums, so they do not depend on the threads.
        self.bundle = 1 if is_live([self.rows]) else max(n for n in fitting if self.rows % n == 0)
        most_keys = min(self.lanes, _MOST_BROADCASTS, spare // self.bundle)
        self.keys_at_once = next_power_of_two(most_keys + 1) // 2
        bundles = math.prod(capacities((*self.batch, self.rows))) // self.bundle
        self.sharing = self.bundle if bundles >= k.threads else 1

    def emit(self) -> None:
        k, op, lanes, sharing = self.k, self.op, self.lanes, self.sharing
        sizes = [self.padded(n) for n in (self.depth, self.count, self.columns)]
        sizes[1] += self.most_registers * lanes
        queries, scores, sums = ([k.scratch(F32, n) for _ in range(sharing)] for n in sizes)
        cycles = sharing * self.cycles_per_register / lanes
        for *batch, task in k.share(*self.batch, self.rows // sharing, cycles=cycles):
            rows = [(*batch, task * sharing + n) for n in range(sharing)]
            for at in k.range(0, self.depth, lanes):
                for query, row in zip(queries, rows):
                    (query + at).store(self.load_query(k.at(op.queries, (*row, at))))
            bundle = divmod(task, self.bundle // sharing)[0]
            first, last = self.span(batch, bundle * self.bundle, self.bundle)
            count = last + 1 - first
            keys = k.at(op.keys, (*batch, first))
            self._multiply(op.keys, _Product(queries, self.depth, keys, count, scores))
            totals = [self._exponentiate(own, count, row, first) for own, row in zip(scores, rows)]
            values = k.at(op.values, (*batch, 0, first))
            self._multiply(op.values, _Product(scores, count, values, self.columns, sums))
            for own, total, row in zip(sums, totals, rows):
                self._finish(own, self.normalizer(total), row)

    def _finish(self, sums: Pointer, factor: Value, row: Sequence[Index]) -> None:
        k, width = self.k, min(self.lanes, self.columns)
        for column in k.cover(self.columns, width):
            result = (sums + column).load(self.lanes) * factor, [Piece(0, width, (0,))]
            write_registers(Tile(k, (*row, column)), self.op, [result], _as_is)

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
        vectors, terms, matrix, count, results = product
        if isinstance(count, int):
            registers = math.gcd(registers, ceil_div(count, lanes))
        offsets = range(0, registers * lanes, lanes)
        for first in k.range(0, count, registers * lanes):
            sums = self.zeros(registers * len(vectors))
            for term in k.range(0, terms, 1, sums):
                column = matrix + (first + term * stride)
                _prefetch(k, column, stride, registers * lanes)
                factors = [(vector + term).load() for vector in vectors]
                sums[:] = self._added(sums, [column + at for at in offsets], factors)
            for total, (at, own) in zip(sums, itertools.product(offsets, results)):
                (own + (first + at)).store(total)

    def _dot_rows(self, product: _Product, stride: int) -> None:
        """A group that overhangs the matrix repeats its last row."""
        k, lanes, group = self.k, self.lanes, self.keys_at_once
        vectors, terms, matrix, count, results = product
        (last,), is_whole = k.alike(count - 1), isinstance(terms, int) and terms % lanes == 0
        # The last register may be partly garbage, and only that one pays for a mask.
        end = terms if is_whole else (k.alike(terms)[0] - 1).maximum(0) & -lanes

        def added(sums: list[Value], rows: list[Pointer], at: Index) -> list[Value]:
            factors = [(vector + at).load(lanes) for vector in vectors]
            for row in rows:
                _prefetch(k, row + at, stride, lanes)
            return self._added(sums, [row + at for row in rows], factors)

        for first in k.range(0, count, group):
            rows = [matrix + last.minimum(first + n) * stride for n in range(group)]
            sums = self.zeros(group * len(vectors))
            with k.when(k.alike(end)[0] > 0, sums):
                for at in k.range(0, end, lanes, sums):
                    sums[:] = added(sums, rows, at)
            if not is_whole:
                sums = list(map(self._inside(end, terms).select, added(sums, rows, end), sums))
            for n, own in enumerate(results):
                (own + first).store(reduce_each(sums[n :: len(results)], operator.add), group)

    def _added(self, sums: list[Value], places: list[Pointer], factors: list[Value]) -> list[Value]:
        """Plus a register from each place, which may hold int8, times each factor."""
        added: list[Value] = []
        for place in places:
            x, own = place.load(self.lanes).astype(F32), sums[len(added) :]
            added += [x.multiply_add(factor, total) for factor, total in zip(factors, own)]
        return added


def _prefetch(k: Kernel, first: Pointer, stride: int, count: int) -> None:
    """The same elements of a later row. The processor's own prefetcher stops at each page."""
    Prefetch(first + _ROWS_AHEAD * stride, count).emit(k, 0, 1)


def _pieces(k: Kernel, size: int, most: int) -> Iterator[tuple[Index, int]]:
    """A loop over a range in pieces of two nearly equal widths, which do not overlap."""
    count = ceil_div(size, most)
    width, wider = divmod(size, count)
    middle = wider * (width + 1)
    yield from ((start, width + 1) for start in k.range(0, middle, width + 1))
    yield from ((start, width) for start in k.range(middle, size, width))


def _as_is(x: Value) -> Value:
    return x
