"""Reductions of an elementwise expression along one axis."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from qrt.jit.ir import expression as expressions
from qrt.jit.ir.builder import BOOL, Index, Value, next_power_of_two, reduce_each
from qrt.jit.ir.expression import Expression
from qrt.jit.ir.kernel import Kernel
from qrt.jit.ir.tile import Destination, Piece, Tile
from qrt.jit.kernels.elementwise import Writer
from qrt.plan.memory import Buffer, View

_CHAINS = 4  # independent registers of running results, to cover an addition's latency


@dataclass(eq=False, kw_only=True)
class Reduce(Writer):
    """result[outer, inner] = combine(terms[outer, :, inner]), in 32 or 64 bits."""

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
        if self.shape[1] == 1 and not self.in_order:
            self._along_rows(k)
        else:
            self._down_columns(k)

    def _load(self, tile: Tile, terms: Expression, count: int, lanes: int) -> Value:
        pieces = [Piece(0, count, (0,))]
        return expressions.evaluate(tile.k, terms, lambda view: tile.load(view, pieces, lanes))

    def _down_columns(self, k: Kernel) -> None:
        columns = min(self.shape[1], _CHAINS * k.isa.lanes)
        lanes = next_power_of_two(columns)
        cycles = self.count * (1 + expressions.cost(self.terms) * lanes / k.isa.lanes / 2)
        for outer, inner in k.tiles(self.shape, (1, columns), cycles):
            total = [k.constant(self.identity, self.terms.dtype, lanes)]
            for at in k.range(0, self.count, 1, total):
                term = self._load(Tile(k, (outer, at, inner)), self.terms, columns, lanes)
                total[0] = self.combine(total[0], term)
            pieces = [Piece(0, columns, (0,))]
            Tile(k, (outer, inner)).write(self.expression, self.destinations, pieces, lanes, *total)

    def _along_rows(self, k: Kernel) -> None:
        """Each row shrinks to a register, and then a tile of those to one result in each lane."""
        outer, width = self.shape[0], k.isa.lanes
        terms = expressions.substitute(self.terms, lambda view: view.regrouped(outer, self.count))
        assert terms is not None
        rows = min(outer, width)
        partial = k.scratch(terms.dtype, width * width)
        cycles = rows * (3 + expressions.cost(terms) * self.count / width / 2)
        for first, _ in k.tiles(self.shape, (rows, 1), cycles):
            for row in k.range(0, rows):
                (partial + row * width).store(self._row_to_register(k, terms, first + row))
            registers = [(partial + row * width).load(width) for row in range(rows)]
            results = reduce_each(registers, self.combine)
            pieces = [Piece(row, 1, (row, 0)) for row in range(rows)]
            Tile(k, (first, 0)).write(self.expression, self.destinations, pieces, width, results)

    def _row_to_register(self, k: Kernel, terms: Expression, row: Index) -> Value:
        lanes = max(min(_CHAINS * k.isa.lanes, next_power_of_two(self.count)), k.isa.lanes)
        whole, rest = self.count // lanes * lanes, self.count % lanes
        identity = k.constant(self.identity, terms.dtype, lanes)
        total = [identity]
        if rest:
            inside = k.constant(np.arange(lanes) < rest, BOOL)
            last = self._load(Tile(k, (row, whole)), terms, rest, lanes)
            total[0] = self.combine(identity, inside.select(last, identity))
        for at in k.range(0, whole, lanes, total):
            total[0] = self.combine(total[0], self._load(Tile(k, (row, at)), terms, lanes, lanes))
        (result,) = total
        while result.lanes > k.isa.lanes:
            result = self.combine(*result.split(result.lanes // 2))
        return result
