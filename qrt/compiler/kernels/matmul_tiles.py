"""The shape of a matrix product's tile, and the order in which it walks through its patches."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from qrt.compiler.ir.values import F32, I64
from qrt.compiler.kernels.packing import MOST_PANELS_PER_TILE
from qrt.compiler.memory.views import ceil_div
from qrt.compiler.targets import Isa
from qrt.compiler.targets.portable import Dot
from qrt.graph import Shape
from qrt.graph.extents import capacity, is_live

MOST_SHARED_ROWS = 5
_MOST_PIXELS = 16
_PAIRING_REGISTERS = 2  # for a second pixel's input, and the blend
INT16_TERMS = 256  # products of int16 and int8 that an int32 is sure to hold

_MOST_UNROLLED = 4
_SMALL_FLOAT_TILE, _MOST_ADDED_DOTS = 12, 6  # in accumulators, and in dot products


class TileShape(NamedTuple):
    height: int
    width: int
    registers: int  # of channels
    shared_rows: int  # rows of the window that one iteration takes, so that pixels share inputs
    cycles: float
    is_tight: bool  # LLVM would spill, since it needs every register or takes inputs by element
    is_paired: bool = False  # whether each two pixels share their last register

    @property
    def accumulators(self) -> int:
        return self.height * self.width * self.registers


@functools.lru_cache(maxsize=256)
def choose_tile(
    isa: Isa, dot: Dot, output: Shape, dots: int, shared_rows: int, may_pair: bool = False
) -> TileShape:
    """The tile that covers [height, width, channel] in the fewest cycles, for sums of `dots`."""
    height, width, channels = output
    panels, costs, candidates = ceil_div(channels, isa.lanes), isa.costs, []
    is_half_empty = panels > 1 and 0 < channels % isa.lanes <= isa.lanes // 2
    may_pair &= is_half_empty and isa.blends_beside_dots
    weight_bytes = panels * dots * dot.pixels * isa.vector_bytes
    fits_l1 = weight_bytes <= costs.l1_bytes
    # One pixel's tile is little code at any width, and needs many sums to keep up with the cache.
    is_width_free = height * width == 1 and weight_bytes <= costs.cached_bytes
    is_width_free &= not isa.prefers_size
    cycles_per_weight_register = 0 if fits_l1 else isa.vector_bytes / costs.l2_bytes_per_cycle
    for registers in range(1, min(panels, MOST_PANELS_PER_TILE) + 1):
        # One register holds the broadcast input, and others the weights.
        weights = registers * dot.pixels
        spare = isa.registers - 1 - dot.temporaries - weights * shared_rows
        # Each pixel has its accumulators, and keeps its inputs if it takes them by element.
        per_pixel = registers + (dot.by_element and shared_rows == 1)
        groups = spare // (per_pixel * dot.pixels)
        most = min(max(groups * dot.pixels, 1), _MOST_PIXELS)
        for rows, columns in itertools.product(
            *(range(1, min(n, most) + 1) for n in (height, width))
        ):
            if rows * columns > most:
                continue
            accumulators = ceil_div(rows * columns, dot.pixels) * dot.pixels * registers
            is_paired = may_pair and registers == panels and rows * columns % 2 == 0
            is_paired &= accumulators - rows * columns // 2 + _PAIRING_REGISTERS <= spare
            products = accumulators - is_paired * rows * columns // 2
            inputs = (rows + shared_rows - 1) * columns / shared_rows
            hidden = inputs * costs.hidden_input + weights * costs.hidden_weights
            cycles_per_dot = hidden + max(
                products * dot.cycles(costs),
                (inputs + weights) * costs.load,
                weights * cycles_per_weight_register,
                costs.dot_latency,
            )
            setup = costs.setup + costs.setup_per_register * registers
            epilogue = costs.epilogue_per_four * ceil_div(accumulators, 4)
            cycles = dots * cycles_per_dot + epilogue + setup
            count = ceil_div(height, rows) * ceil_div(width, columns) * ceil_div(panels, registers)
            code_penalty = 1 if is_width_free else 1 + accumulators / costs.costly_accumulators
            is_tight = dot.by_element or accumulators >= spare
            tile = TileShape(rows, columns, registers, shared_rows, cycles, is_tight, is_paired)
            candidates.append((count * cycles * code_penalty, tile))
    return min(candidates)[1]


@dataclass(frozen=True, eq=False)
class Walk:
    """The reduction loop. Iteration n takes a dot product at offsets[n] plus each of `deltas`."""

    offsets: np.ndarray
    deltas: Sequence[int]
    iterations: int  # fewer than there are offsets, where the patch's length is live
    chunks: int = 1  # of equally many iterations, each short enough for the dot product's sum

    @classmethod
    def over(cls, runs: Sequence[int], run: int, dot: Dot, tile: TileShape, is_int16: bool) -> Walk:
        """Through a patch that is `run` elements at each of the offsets in `runs`."""
        within = np.arange(0, capacity(run), dot.depth, dtype=I64)
        if is_live([run]):
            assert len(runs) == 1 and not is_int16
            return cls(within, runs, ceil_div(run, dot.depth))
        if tile.shared_rows > 1:
            return cls(within, runs, len(within))
        offsets = np.add.outer(runs, within).astype(I64)
        if most_terms := INT16_TERMS if is_int16 else dot.word_terms:
            chunks = ceil_div(offsets.size * dot.depth, most_terms)
            padded = np.pad(offsets.ravel(), (0, -offsets.size % chunks))
            return cls(padded, [0], len(padded), chunks)
        unroll = max(n for n in _unroll_factors(dot, tile) if len(within) % n == 0)
        return cls(offsets[:, ::unroll].ravel(), within[:unroll].tolist(), offsets.size // unroll)

    @property
    def dots(self) -> int:
        return self.iterations * len(self.deltas)

    @property
    def spacing(self) -> int:
        return int(self.offsets[1]) if len(self.offsets) > 1 else 0

    @property
    def is_even(self) -> bool:
        """Whether iteration n lies at n * spacing, and needs no table."""
        return np.array_equal(self.offsets, np.arange(len(self.offsets)) * self.spacing)


def _unroll_factors(dot: Dot, tile: TileShape) -> list[int]:
    """A loop's own instructions count most in a small tile, and where hyperthreads share a core."""
    factors = range(1, _MOST_UNROLLED + 1)
    if dot.by_element:
        return list(factors[: dot.most_unrolled])
    is_small_float = (
        dot.accumulator_type == F32
        and tile.registers > 1
        and tile.accumulators <= _SMALL_FLOAT_TILE
    )
    return [n for n in factors if is_small_float or (n - 1) * tile.accumulators <= _MOST_ADDED_DOTS]
