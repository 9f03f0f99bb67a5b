"""A convolution's filters, transformed for Winograd's algorithm and packed for the microkernel."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace

import numpy as np

from qrt.compiler.ir.kernel import Foldable, Kernel
from qrt.compiler.ir.values import F32
from qrt.compiler.kernels.packing import Pack, WeightLayout
from qrt.compiler.kernels.winograd_transforms import Transform, multiply
from qrt.compiler.memory.views import View

_CYCLES_PER_REGISTER = 3  # to transform and store it
_FILTERS_IN_CACHE = 4096


@dataclass(eq=False)
class TransformFilters(Foldable):
    """[y, x, channel, depth] to [point, *panels.shape], with the points in row-major order.

    The transform is linear, so it can follow the packing, and work on whole registers.
    """

    layout: tuple[WeightLayout, Transform, Transform]  # the panels; down; and across
    source: View
    target: View

    @classmethod
    def of(
        cls, source: View, panels: WeightLayout, down: Transform, across: Transform
    ) -> TransformFilters:
        target = View.new(panels.dtype, (down.points * across.points, *panels.shape))
        return cls((panels, down, across), source, target)

    def fold(self, source: np.ndarray) -> np.ndarray:
        """Integers stay below 2^15, so float32 holds them exactly."""
        panels, down, across = self.layout
        unrounded = replace(panels, dtype=F32, half=None) if panels.half else panels
        taps = Pack.of(self.source, unrounded).fold(source).reshape(down.taps, across.taps, -1)
        points = np.empty((down.points, across.points, taps.shape[-1]), panels.dtype)
        for start in range(0, taps.shape[-1], _FILTERS_IN_CACHE):
            some = np.s_[..., start : start + _FILTERS_IN_CACHE]
            columns = _combined(down.filters, taps[some].astype(F32, copy=False))
            both = _combined(across.filters, columns.swapaxes(0, 1)).swapaxes(0, 1)
            points[some] = panels.half.bits(both) if panels.half else both
        return points

    def emit(self, k: Kernel) -> None:
        panels, down, across = self.layout
        count, dots, width = panels.shape
        pack, size = Pack.of(self.source, panels), dots * width
        taps = k.scratch(panels.dtype, down.taps * across.taps * size)
        cycles = math.prod(self.target.shape[::2]) * _CYCLES_PER_REGISTER
        for (panel,) in k.share(count, cycles=cycles):
            for tap in k.range(0, down.taps * across.taps):
                source = k.at(self.source, divmod(tap, across.taps))
                pack.emit_panel(k, source, panel, taps + tap * size)
            for at in k.range(0, size, width):
                first, target = taps + at, k.at(self.target, (0, panel)) + at
                columns = [
                    multiply(
                        down.filters,
                        [
                            (first + (y * across.taps + x) * size).load(width)
                            for y in range(down.taps)
                        ],
                    )
                    for x in range(across.taps)
                ]
                rows = (multiply(across.filters, row) for row in zip(*columns))
                for point, value in enumerate(itertools.chain.from_iterable(rows)):
                    (target + point * self.target.strides[0]).store(value)


def _combined(matrix: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """matrix @ rows, term by term. BLAS would round differently on each processor."""
    results = np.zeros((len(matrix), *rows.shape[1:]), F32)
    for point, tap in zip(*np.nonzero(matrix)):
        results[point] += F32.type(matrix[point, tap]) * rows[tap]
    return results
