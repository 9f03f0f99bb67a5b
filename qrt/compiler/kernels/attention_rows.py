"""Attention for a few rows, as in decoding."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from qrt.compiler.ir.kernel import Kernel
from qrt.compiler.ir.tile import Piece, Tile
from qrt.compiler.ir.values import (
    F32,
    I32,
    Index,
    Pointer,
    Value,
    next_power_of_two,
    reduce_each,
)
from qrt.compiler.kernels.attention_emitter import (
    LOWEST,
    MOST_BROADCASTS,
    AttentionEmitter,
    as_is,
)
from qrt.compiler.kernels.elementwise import write_registers
from qrt.compiler.kernels.prefetch import Prefetch
from qrt.compiler.memory.views import View, ceil_div
from qrt.graph.extents import capacities, is_live

if TYPE_CHECKING:
    from qrt.compiler.kernels.attention import Attention

# A single row accumulates so many registers of results at once, or so many floats if that is more.
_MOST_REGISTERS, _MOST_FLOATS = 4, 32
_MOST_SHARING_ROWS = 4
_OPERAND_REGISTERS = 4  # that single rows leave free of sums
_ROWS_AHEAD = 16  # of keys or values, that are prefetched


class _Product(NamedTuple):
    """A matrix of [height, terms] times a few vectors. Garbage follows each one's results."""

    vectors: Sequence[Pointer]
    terms: Index
    matrix: Pointer
    height: Index
    results: Sequence[Pointer]


class SingleRows(AttentionEmitter):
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
        most_keys = min(self.lanes, MOST_BROADCASTS, spare // self.bundle)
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
            write_registers(Tile(k, (*row, column)), self.op, [result], as_is)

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
        peaks = [k.constant(LOWEST, F32, lanes)]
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
                _prefetch_later_row(k, column, stride, registers * lanes)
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
                _prefetch_later_row(k, row + at, stride, lanes)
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


def _prefetch_later_row(k: Kernel, first: Pointer, stride: int, count: int) -> None:
    """The same elements of a later row. The processor's own prefetcher stops at each page."""
    Prefetch(first + _ROWS_AHEAD * stride, count).emit(k, 0, 1)
