"""A tile's long epilogue, such as GELU, spread over the loop that sums the next tile.

Dot products keep only some of the vector units busy, and such an epilogue mostly needs the others.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from qrt.compiler.ir.kernel import Kernel
from qrt.compiler.ir.tile import Piece, Tile
from qrt.compiler.ir.values import F32, Index, Value
from qrt.compiler.kernels.elementwise import Writer

SPARE_REGISTERS = 10
"""What the epilogue needs beside a tile's own."""

_REGISTERS_PER_TURN = 2  # More would stall the dot products behind them.


class LateEpilogue:
    """It holds one tile of float32 results in scratch, and writes them in so many `turns`."""

    def __init__(self, k: Kernel, op: Writer, rows: int, panels: int) -> None:
        self._k, self._op = k, op
        registers = math.gcd(panels, _REGISTERS_PER_TURN)
        self._lanes, self._turns_per_row = registers * k.isa.lanes, panels // registers
        self.turns = rows * self._turns_per_row
        self._held = k.scratch(F32, self.turns * self._lanes)

    def hold(self, registers: Iterable[Value]) -> None:
        """By row, then by panel."""
        for at, register in enumerate(registers):
            (self._held + at * register.lanes).store(register)

    def write(self, corner: Sequence[Index], turn: Index) -> None:
        """One turn's part of the held tile, which belongs at `corner`."""
        op, lanes, (*batch, top, left) = self._op, self._lanes, corner
        row, part = divmod(turn, self._turns_per_row)
        held = (self._held + turn * lanes).load(lanes)
        tile = Tile(self._k, (*batch, top + row, left + part * lanes))
        tile.write(op.expression, op.destinations, [Piece(0, lanes, (0, 0))], lanes, held)
