"""Reductions of an elementwise expression along one axis."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from qrt.compiler.ir import assume
from qrt.compiler.ir import expression as expressions
from qrt.compiler.ir.expression import Apply, Expression
from qrt.compiler.ir.kernel import Kernel
from qrt.compiler.ir.tile import Destination, Piece, Tile
from qrt.compiler.ir.values import (
    BOOL,
    F32,
    I16,
    I32,
    Index,
    Value,
    concatenate,
    next_power_of_two,
    reduce_each,
)
from qrt.compiler.kernels.elementwise import Writer
from qrt.compiler.kernels.prefetch import prefetch_ahead
from qrt.compiler.memory.views import Buffer, View
from qrt.compiler.targets import Isa
from qrt.compiler.targets.portable import with_sign
from qrt.graph.extents import capacity, is_live

_CHAINS = 4  # independent registers of accumulators, to cover an addition's latency
_MOST_UNROLLED_COST = 16  # of the terms in one turn of a loop
_TERMS_PER_TURN_OF_DOTS = 8
_INSTRUCTIONS_PER_CYCLE, _CYCLES_PER_ROW = 2, 3


def chains(isa: Isa) -> int:
    """How many registers it accumulates side by side. Each has its own copy of the epilogue."""
    return 1 if isa.prefers_size else _CHAINS


def largest_or_nan(a: Value, b: Value) -> Value:
    """A NaN in either wins, as in np.maximum."""
    return ((a > b) | a.differs(a)).select(a, b)


def widened_product(k: Kernel, a: Value, b: Value) -> Value:
    """Of floats, or of integers up to int16, whose sum along rows has a quicker form."""
    return a * b if a.dtype == F32 else a.astype(I32) * b.astype(I32)


def rounded_mean(total: Value, count: Index) -> Value:
    """Of integers, with ties away from zero."""
    if total.dtype == F32:
        return total / (count.astype(F32) if isinstance(count, Value) else count)
    sign = total >> (8 * total.dtype.itemsize - 1)
    return (total + ((count >> 1 ^ sign) - sign)) / count


@dataclass(eq=False, kw_only=True)
class Reduce(Writer):
    """result[*outer, inner] = combine(terms[*outer, :, inner]), in 32 or 64 bits."""

    terms: Expression
    count: int
    combine: Callable[[Value, Value], Value]
    identity: float
    in_order: bool = False  # from the first term to the last, where rounding depends on that

    def accepts(self, place: Destination) -> bool:
        return isinstance(place, View) and super().accepts(place)

    def reads(self) -> list[Buffer]:
        return super().reads() + [view.buffer for view in expressions.views(self.terms)]

    def emit(self, k: Kernel) -> None:
        assume.fit(*expressions.views(self.terms), *self.views())
        if k.isa.prefers_size and (factors := self._factors(k.isa)):
            self._by_dots(k, factors)
        elif self.shape[-1] == 1 and k.isa.lanes > 1 and not self.in_order:
            self._along_rows(k)
        else:
            self._down_columns(k)

    def _load(self, tile: Tile, terms: Expression, count: int, lanes: int) -> Value:
        pieces = [Piece(0, count, (0,))]
        return expressions.evaluate(tile.k, terms, lambda view: tile.load(view, pieces, lanes))

    def _down_columns(self, k: Kernel) -> None:
        """Each lane accumulates one result."""
        columns = min(capacity(self.shape[-1]), chains(k.isa) * k.isa.lanes)
        lanes = next_power_of_two(columns)
        cycles = capacity(self.count) * (1 + self._cycles_per_register * lanes / k.isa.lanes)
        tile, unrolled = (*[1] * (len(self.shape) - 1), columns), self._terms_per_turn(k.isa)
        for *outer, inner in k.tiles(self.shape, tile, cycles):
            total = [k.constant(self.identity, self.terms.dtype, lanes)]
            for first in k.range(0, self.count, unrolled, total):
                for at in (first, *(first + n for n in range(1, unrolled))):
                    term = self._load(Tile(k, (*outer, at, inner)), self.terms, columns, lanes)
                    total[0] = self.combine(total[0], term)
            pieces = [Piece(0, columns, (0,))]
            Tile(k, (*outer, inner)).write(
                self.expression, self.destinations, pieces, lanes, *total
            )

    def _terms_per_turn(self, isa: Isa) -> int:
        """With one register of results, a loop over short terms would do little but count."""
        if chains(isa) > 1 or is_live([self.count]):
            return 1
        most = _MOST_UNROLLED_COST // expressions.cost(self.terms)
        return next((n for n in range(min(most, self.count), 1, -1) if self.count % n == 0), 1)

    @property
    def _cycles_per_register(self) -> float:
        return expressions.cost(self.terms) / _INSTRUCTIONS_PER_CYCLE

    def _factors(self, isa: Isa) -> list[View]:
        """The two views, if it sums their products along rows of whole registers of int16."""
        terms = self.terms
        if not (isinstance(terms, Apply) and terms.function is widened_product):
            return []
        is_integer_sum = self.combine is operator.add and terms.dtype == I32
        is_whole = not is_live([self.count]) and self.count % (2 * isa.lanes) == 0
        rows = [x for x in terms.operands if isinstance(x, View) and x.strides[-2] == 1]
        has_two_rows = self.shape[-1] == 1 and len(rows) == 2
        return rows if is_integer_sum and is_whole and has_two_rows else []

    def _by_dots(self, k: Kernel, factors: Sequence[View]) -> None:
        """Each row of a tile is summed in a core register."""
        isa = k.isa
        words, rows = 2 * isa.lanes, min(capacity(self.shape[-2]), isa.lanes)
        turn = math.gcd(self.count, max(_TERMS_PER_TURN_OF_DOTS, words))
        tile, cycles = (*[1] * (len(self.shape) - 2), rows, 1), rows * self.count / isa.lanes
        for *outer, first, _ in k.tiles(self.shape, tile, cycles):
            sums = [k.constant(self.identity, I32)] * rows
            for start in k.range(0, self.count, turn, sums):
                corners = [k.at(x, (*outer, first, start)) for x in factors]
                for row, at in itertools.product(range(rows), range(0, turn, words)):
                    operands = (
                        with_sign((corner + row * x.strides[-3] + at).load(words), x.dtype)
                        for corner, x in zip(corners, factors)
                    )
                    sums[row] = isa.add_word_products(sums[row], *(x.astype(I16) for x in operands))
            pieces, results = [Piece(row, 1, (row, 0)) for row in range(rows)], concatenate(sums)
            Tile(k, (*outer, first, 0)).write(
                self.expression, self.destinations, pieces, results.lanes, results
            )

    def _along_rows(self, k: Kernel) -> None:
        """Each row shrinks to a register, and then a tile of those to one result in each lane."""
        width = k.isa.lanes
        terms = expressions.substitute(self.terms, View.first_column)
        assert terms is not None
        rows = min(capacity(self.shape[-2]), width)
        partial = k.scratch(terms.dtype, width * width)
        cycles = rows * (_CYCLES_PER_ROW + self._cycles_per_register * capacity(self.count) / width)
        for *outer, first, _ in k.tiles(
            self.shape, (*[1] * (len(self.shape) - 2), rows, 1), cycles
        ):
            for row in k.range(0, rows):
                register = self._row_to_register(k, terms, (*outer, first + row))
                (partial + row * width).store(register)
            registers = [(partial + row * width).load(width) for row in range(rows)]
            results = reduce_each(registers, self.combine)
            pieces = [Piece(row, 1, (row, 0)) for row in range(rows)]
            tile = Tile(k, (*outer, first, 0))
            tile.write(self.expression, self.destinations, pieces, width, results)

    def _row_to_register(self, k: Kernel, terms: Expression, row: Sequence[Index]) -> Value:
        accumulate = self._live_row if is_live([self.count]) else self._fixed_row
        result = accumulate(k, terms, row)
        while result.lanes > k.isa.lanes:
            result = self.combine(*result.split(result.lanes // 2))
        return result

    def _fixed_row(self, k: Kernel, terms: Expression, row: Sequence[Index]) -> Value:
        """A term must not count twice, so the last vector cannot step back: it is masked."""
        lanes = max(min(chains(k.isa) * k.isa.lanes, next_power_of_two(self.count)), k.isa.lanes)
        whole, rest = self.count // lanes * lanes, self.count % lanes
        identity = k.constant(self.identity, terms.dtype, lanes)
        total = [identity]
        if rest:
            inside = k.constant(np.arange(lanes) < rest, BOOL)
            last = self._load(Tile(k, (*row, whole)), terms, rest, lanes)
            total[0] = self.combine(identity, inside.select(last, identity))
        for at in k.range(0, whole, lanes, total):
            prefetch_ahead(k, expressions.views(terms), (*row, at), lanes)
            total[0] = self.combine(total[0], self._load(Tile(k, (*row, at)), terms, lanes, lanes))
        return total[0]

    def _live_row(self, k: Kernel, terms: Expression, row: Sequence[Index]) -> Value:
        """Every vector is masked. Two registers of 64-bit terms are as much as the slack holds."""
        lanes = 2 * k.isa.lanes
        identity, numbers = (
            k.constant(self.identity, terms.dtype, lanes),
            k.constant(np.arange(lanes), I32),
        )
        total = [identity]
        for at in k.range(0, self.count, lanes, total):
            inside = numbers < (k.alike(self.count)[0] - at).astype(I32)
            term = self._load(Tile(k, (*row, at)), terms, lanes, lanes)
            total[0] = self.combine(total[0], inside.select(term, identity))
        return total[0]
