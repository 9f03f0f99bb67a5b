"""The max pool that also says where each maximum was, and the unpooling that puts it back."""

from __future__ import annotations

import itertools
import math

import numpy as np

from qrt.cker.nn import pool
from qrt.cker.nn.backward import BackwardParams
from qrt.cker.nn.window import Window
from qrt.compiler.ir.kernel import Kernel
from qrt.compiler.ir.values import F32, Value
from qrt.compiler.lowering.context import Lowering
from qrt.compiler.lowering.rules import lowers, require
from qrt.compiler.memory.views import View

_MOST_CELLS = 16  # of a window, since all are unrolled
_LOWEST = float(np.finfo(F32).min)


@lowers(pool.max_pool_with_argmax)
def _max_pool_with_argmax(lower: Lowering, params: pool.PoolParams, x: View) -> list[View]:
    require(math.prod(params.window.size) <= _MOST_CELLS)
    cells = _cell_views(lower, params.window, x)

    def search(k: Kernel, *values: Value) -> tuple[Value, Value]:
        largest, where = (k.constant(start, F32, values[0].lanes) for start in (_LOWEST, 0))
        for number, value in enumerate(values):
            is_larger = value > largest
            largest, where = is_larger.select(value, largest), is_larger.select(number, where)
        return largest.clamp(params.low, params.high), where + pool.CELL_OFFSET

    cost = 2 * len(cells)
    return [
        lower.map(lambda k, *values: search(k, *values)[0], F32, *cells, cost=cost),
        lower.map(lambda k, *values: search(k, *values)[1], F32, *cells, cost=cost),
    ]


def _cell_views(lower: Lowering, window: Window, x: View) -> list[View]:
    """For each cell in row-major order, what every window holds there. Padding never wins."""
    widths = [
        (before, max((count - 1) * step + cells - before - length, 0))
        for before, count, step, cells, length in zip(
            window.padding, window.output, window.stride, window.size, x.shape[1:3]
        )
    ]
    padded = lower.pad(x, [(0, 0), *widths, (0, 0)], _LOWEST)
    (height, width), (down, across) = window.output, window.stride
    return [
        padded.narrow(1, row, height, down).narrow(2, column, width, across)
        for row, column in itertools.product(*map(range, window.size))
    ]


@lowers(pool.max_unpool)
def _max_unpool(lower: Lowering, params: BackwardParams, x: View, cells: View) -> View:
    """Where the windows tile it, the output is [batch, y, cell's y, x, cell's x, channel]."""
    window = params.window
    require(window.size == window.stride)
    batch, height, width, channels = x.shape
    spread = (lower.reshape(view, batch, height, 1, width, 1, channels) for view in (x, cells))
    numbers = np.arange(math.prod(window.size), dtype=F32).reshape(window.size[0], 1, -1, 1)

    def place(k: Kernel, value: Value, cell: Value, number: Value) -> Value:
        return cell.apply("trunc").equals(number).select(value, 0)

    return lower.map(place, F32, *spread, View.of(numbers), cost=3)
