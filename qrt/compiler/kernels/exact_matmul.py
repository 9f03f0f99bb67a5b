"""A matrix product in float64, which holds the sums of int16 by int16 products exactly.

Two such products can overflow an int32, so the dot product instructions do not serve.
"""

from __future__ import annotations

import itertools

from qrt.compiler.ir import assume
from qrt.compiler.ir.kernel import Kernel
from qrt.compiler.ir.values import F64, next_power_of_two
from qrt.compiler.memory.views import View

_TILE_ROWS, _TILE_REGISTERS = 4, 2  # Eight accumulators keep two multiply-add units busy.


def float64_matmul(k: Kernel, x: View, y: View, sums: View) -> None:
    """[*batch, row, depth] times [*batch, depth, column]."""
    assume.contiguous(y, sums)
    *batch, height, width = sums.shape
    depth, rows = x.shape[-1], min(height, _TILE_ROWS)
    columns = min(width, _TILE_REGISTERS * k.isa.vector_bytes // F64.itemsize)
    lanes = next_power_of_two(columns)
    tile = (*itertools.repeat(1, len(batch)), rows, columns)
    for *matrix, top, left in k.tiles(sums.shape, tile, cycles=depth * rows):
        totals = [k.constant(0, F64, lanes)] * rows
        for at in k.range(0, depth, 1, totals):
            y_row = k.at(y, (*matrix, at, left)).load(lanes)
            for row, total in enumerate(totals):
                totals[row] = y_row.multiply_add(k.at(x, (*matrix, top + row, at)).load(), total)
        for row, total in enumerate(totals):
            k.at(sums, (*matrix, top + row, left)).store(total, columns)
