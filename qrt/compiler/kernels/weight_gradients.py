"""The gradients of convolutions' weights: sums over all pixels of a patch times its gradient.

The pixels are split into parts, each with sums of its own, so that threads can share the work.
The split follows from the shapes alone, so the result does not depend on the number of threads.
A line is one row of one image.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from qrt.compiler.ir import assume
from qrt.compiler.ir.kernel import Kernel
from qrt.compiler.ir.values import F32, I64, Index, Pointer, Value, unravel
from qrt.compiler.memory.views import View, ceil_div
from qrt.compiler.targets import Isa

_TASKS = 4  # enough for the threads that pay
_PIXELS_PER_PART = 2048  # with fewer, adding up the parts is no longer negligible
_PIXELS_PER_CHUNK = 128  # a tile's columns of so many patches stay in L1 while the filters pass
_MOST_REGISTERS = 6  # of a patch in one tile: each needs a pointer of its own
_FMA_CHAINS = 8  # independent sums that keep two multiply-add units with a latency of four busy


def part_count(diff: View) -> int:
    batch, height, width, _ = diff.shape
    return max(min(batch * height * width // _PIXELS_PER_PART, _TASKS, batch * height), 1)


def _lines_of(part: Index, parts: int, diff: View) -> tuple[Index, Index]:
    lines = diff.shape[0] * diff.shape[1]
    return divmod(part * lines, parts)[0], divmod((part + 1) * lines, parts)[0]


def _pixels(
    k: Kernel,
    first: Index,
    last: Index,
    views: Sequence[View],
    origins: Sequence[Pointer],
    carry: list[Value],
) -> Iterator[list[Pointer]]:
    """A loop over the pixels of some lines. Each origin moves as it would in its view."""
    batch, height, width = views[0].shape[:3]
    for line in k.range(first, last, 1, carry):
        image, y = unravel(line, (batch, height))
        starts = [
            origin + (image * view.strides[0] + y * view.strides[1])
            for origin, view in zip(origins, views)
        ]
        for x in k.range(0, width, 1, carry):
            yield [start + x * view.strides[2] for start, view in zip(starts, views)]


@dataclass(frozen=True)
class DenseTile:
    """Some filters, whose gradients are broadcast, by some registers of the patch."""

    filters: int
    registers: int

    @classmethod
    def best(cls, isa: Isa, filters: int, vectors: int) -> DenseTile:
        """The one that covers all filters and vectors in the fewest cycles."""
        tiles = [
            cls(rows, registers)
            for registers in range(1, min(vectors, _MOST_REGISTERS) + 1)
            for rows in range(1, min(filters, (isa.registers - 2) // registers - 1) + 1)
        ]
        return min(
            tiles,
            key=lambda t: ceil_div(filters, t.filters) * ceil_div(vectors, t.registers) * t.cycles,
        )

    @property
    def cycles(self) -> float:
        """For one pixel, on a core that starts two multiply-adds and two loads in a cycle.

        A patch's vector is seldom aligned, and then counts twice. Loads also take issue slots.
        """
        loads = self.filters + 2 * self.registers
        return max(self.filters * self.registers, loads, _FMA_CHAINS) / 2 + loads / 8


def dense_sums(
    tile: DenseTile, offsets: Sequence[int], k: Kernel, patches: View, diff: View, sums: View
) -> None:
    """sums[part, filter, vector] = the sum over pixels of diff[filter] * patch[offsets[vector]].

    `patches` is [image, y, x], where each patch starts. `offsets` and `sums` are padded to whole
    tiles, and what lands in the padding means nothing.
    """
    assume.contiguous(diff)
    assume.dense(sums)
    parts, lanes = sums.shape[0], k.isa.lanes
    rows, columns = sums.shape[1] // tile.filters, len(offsets) // tile.registers
    slices = min(ceil_div(_TASKS, parts), rows)
    chunk = max(_PIXELS_PER_CHUNK // diff.shape[2], 1)
    table = k.table(np.array(offsets, I64))
    cycles = patches.size * rows * columns * tile.cycles / (parts * slices)
    for part, own in k.share(parts, slices, cycles=cycles):
        first, last = _lines_of(part, parts, diff)
        own_rows = divmod(own * rows, slices)[0], divmod((own + 1) * rows, slices)[0]
        for start in k.range(first, last, chunk):
            stop = k.alike(start + chunk)[0].minimum(last)
            is_first = k.alike(start)[0].equals(first)
            for column in k.range(0, columns):
                entries = table + column * tile.registers
                vectors = [k.at(patches) + (entries + at).load() for at in range(tile.registers)]
                for row in k.range(*own_rows):
                    totals = [k.constant(0, F32, lanes)] * (tile.filters * tile.registers)
                    views = [diff, *[patches] * tile.registers]
                    origins = [k.at(diff) + row * tile.filters, *vectors]
                    for factors, *places in _pixels(k, start, stop, views, origins, totals):
                        values = [place.load(lanes) for place in places]
                        for at in range(tile.filters):
                            factor = (factors + at).load().splat(lanes)
                            own_totals = slice(at * tile.registers, (at + 1) * tile.registers)
                            totals[own_totals] = [
                                value.multiply_add(factor, total)
                                for value, total in zip(values, totals[own_totals])
                            ]
                            k.isa.settle(totals[own_totals])  # or LLVM loads early, and spills
                    corner = k.at(sums, (part, row * tile.filters, column * tile.registers))
                    cells = itertools.product(range(tile.filters), range(tile.registers))
                    for (at, register), total in zip(cells, totals):
                        target = corner + (at * sums.strides[1] + register * lanes)
                        target.store(is_first.select(0.0, target.load(lanes)) + total)


def depthwise_sums(
    offsets: Sequence[int], k: Kernel, patches: View, diff: View, sums: View
) -> None:
    """sums[part, tap, channel] = the sum over pixels of diff[channel] * patch[offsets[tap]].

    The channels of `sums` are padded to whole registers.
    """
    assume.contiguous(diff, sums)
    parts, taps, channels = sums.shape
    lanes = k.isa.lanes
    together = ceil_div(taps, ceil_div(taps, k.isa.registers - 2))
    cycles = patches.size * (taps + 1) / parts
    for part, block in k.share(parts, channels // lanes, cycles=cycles):
        first, last = _lines_of(part, parts, diff)
        origins = [k.at(view) + block * lanes for view in (diff, patches)]
        for first_tap in range(0, taps, together):
            own = offsets[first_tap : first_tap + together]
            totals = [k.constant(0, F32, lanes)] * len(own)
            for factors, patch in _pixels(k, first, last, (diff, patches), origins, totals):
                factor = factors.load(lanes)
                totals[:] = [
                    (patch + offset).load(lanes).multiply_add(factor, total)
                    for offset, total in zip(own, totals)
                ]
            for tap, total in enumerate(totals, first_tap):
                k.at(sums, (part, tap, block * lanes)).store(total)
