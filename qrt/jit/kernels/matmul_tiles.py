"""The shape of a matrix product's tile, and the order in which it walks through its patches."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from qrt.graph import Shape
from qrt.jit.ir.builder import F32, I64
from qrt.jit.ir.kernel import ceil_div
from qrt.jit.targets import Isa
from qrt.jit.targets.portable import Dot

MOST_SHARED_ROWS = 5
_MOST_PIXELS = 16
_L1_BYTES, _L2_BYTES_PER_CYCLE = 32 * 1024, 20
_INT16_TERMS = 256  # products of int16 and int8 that an int32 is sure to hold


class TileShape(NamedTuple):
    height: int
    width: int
    registers: int  # of channels
    shared_rows: int  # rows of the window that one turn takes, so that pixels share their inputs
    cycles: float
    is_tight: bool  # it needs every register


@functools.lru_cache(maxsize=256)
def choose_tile(isa: Isa, dot: Dot, output: Shape, depth_steps: int, shared_rows: int) -> TileShape:
    """The tile that covers [height, width, channel] in the fewest cycles.

    The model is a core that starts two multiply-adds and two loads in a cycle, and needs
    ten independent sums to keep that up.
    """
    height, width, channels = output
    vectors, candidates = ceil_div(channels, isa.lanes), []
    fits_l1 = vectors * depth_steps * isa.vector_bytes <= _L1_BYTES
    streaming = 0 if fits_l1 else isa.vector_bytes / _L2_BYTES_PER_CYCLE  # a register of weights
    for registers in range(1, min(vectors, 8) + 1):
        spare = isa.registers - 1 - dot.temporaries - registers * shared_rows
        most = min(max(spare // registers, 1), _MOST_PIXELS)
        for rows, columns in itertools.product(
            *(range(1, min(n, most) + 1) for n in (height, width))
        ):
            if (pixels := rows * columns) > most:
                continue
            sums = pixels * registers
            loads = (rows + shared_rows - 1) * columns / shared_rows + registers
            step = max(sums / 2, loads / 2, registers * streaming, 5) + (loads + registers) / 16
            cycles = depth_steps * step + 8 * ceil_div(sums, 4) + 4 * registers + 16
            count = ceil_div(height, rows) * ceil_div(width, columns) * ceil_div(vectors, registers)
            compiling = 1 + sums / 120  # Larger tiles are more code, for next to no speed.
            tile = TileShape(rows, columns, registers, shared_rows, cycles, sums >= spare)
            candidates.append((count * cycles * compiling, tile))
    return min(candidates)[1]


@dataclass(frozen=True, eq=False)
class Walk:
    """A loop of turns. Each takes a step of the dot at its offset plus every one of `deltas`."""

    offsets: np.ndarray
    deltas: Sequence[int]
    entries: np.ndarray  # for each term in turn, its place in the patch; past the end if it is idle
    chunks: int  # of equally many turns, each short enough for its sum to fit 32 bits

    @classmethod
    def over(cls, runs: Sequence[int], run: int, dot: Dot, tile: TileShape, is_int16: bool) -> Walk:
        """Through runs of `run` elements, a step of the dot at a time."""
        depth = dot.depth
        within, idle = np.arange(ceil_div(run, depth) * depth).reshape(-1, depth), len(runs) * run
        entries = np.where(within < run, np.arange(0, idle, run)[:, None, None] + within, idle)
        offsets = np.add.outer(runs, within[:, 0]).astype(I64)
        if tile.shared_rows > 1:
            return cls(offsets[0] - runs[0], runs, entries.swapaxes(0, 1).ravel(), 1)
        if is_int16:
            chunks = ceil_div(entries.size, _INT16_TERMS)
            extra = -offsets.size % chunks
            padded = np.pad(entries.ravel(), (0, extra * depth), constant_values=idle)
            return cls(np.pad(offsets.ravel(), (0, extra)), [0], padded, chunks)
        sums = tile.height * tile.width * tile.registers
        # A loop's own instructions count most where a second thread shares the core's decoder.
        is_short = dot.weight_type == F32 and tile.registers > 1 and sums <= 12
        fitting = [n for n in (1, 2, 3, 4) if is_short or (n - 1) * sums <= 6]
        unroll = max(n for n in fitting if len(within) % n == 0)
        return cls(offsets[:, ::unroll].ravel(), within[:unroll, 0].tolist(), entries.ravel(), 1)

    @property
    def steps(self) -> int:
        return len(self.offsets) * len(self.deltas)

    @property
    def spacing(self) -> int:
        return int(self.offsets[1]) if len(self.offsets) > 1 else 0

    @property
    def is_even(self) -> bool:
        """Whether turn n lies at n * spacing, and needs no table."""
        return np.array_equal(self.offsets, np.arange(len(self.offsets)) * self.spacing)
