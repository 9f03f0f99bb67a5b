"""Pools. Padding takes no part in them, and integers keep their input's quantization."""

from __future__ import annotations

import numpy as np

from qrt.cker.bands import Band, in_bands
from qrt.cker.nn.backward import BackwardParams
from qrt.cker.nn.window import Tap, Window
from qrt.on_demand import dataclass

CELL_OFFSET = np.float32(0.1)
"""MediaPipe stores a window's cell as a float: its number in row-major order, plus this."""


@dataclass(frozen=True, eq=False)
class PoolParams:
    window: Window
    low: float  # the bounds are ints for an integer tensor
    high: float


def max_pool(params: PoolParams, x: np.ndarray) -> np.ndarray:
    low, high = x.dtype.type(params.low), x.dtype.type(params.high)
    return np.minimum(_reduce(np.maximum, low, params.window, x), high)


def average_pool(params: PoolParams, x: np.ndarray) -> np.ndarray:
    """Integer means have their ties away from zero."""
    window = params.window

    def compute(band: Band) -> np.ndarray:
        images, written = band[0], band[1:]
        read = window.inputs_of(written, x.shape[1:-1])
        sums, counts = _sums_and_counts(window.between(read, written), x[(images, *read)])
        if x.dtype.kind == "f":
            means = sums / counts
        else:
            means = np.sign(sums) * ((np.abs(sums) + counts // 2) // counts)
        return np.clip(means, params.low, params.high).astype(x.dtype)

    return in_bands(compute, (len(x), *window.output), x.shape[-1])


def l2_pool(params: PoolParams, x: np.ndarray) -> np.ndarray:
    """The root of the mean square."""
    sums, counts = _sums_and_counts(params.window, x * x)
    return np.clip(np.sqrt(sums / counts), params.low, params.high)


def max_pool_with_argmax(params: PoolParams, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each window's largest value, and the first cell that holds it. A NaN is passed over."""
    window = params.window
    shape = (len(x), *window.output, x.shape[-1])
    largest, cells = np.full(shape, np.finfo(x.dtype).min), np.zeros(shape, x.dtype)
    for tap in window.taps(x.shape[1:-1]):
        is_larger = x[tap.inputs] > largest[tap.outputs]
        np.copyto(largest[tap.outputs], x[tap.inputs], where=is_larger)
        np.copyto(cells[tap.outputs], _cell_number(window, tap), where=is_larger)
    return np.clip(largest, params.low, params.high), cells + CELL_OFFSET


def max_unpool(params: BackwardParams, x: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """Zeros, with each value of x at its cell of its window. Of two in one place, the later."""
    result = np.zeros((len(x), *params.space, x.shape[-1]), x.dtype)
    cells = np.trunc(cells)
    # A later window reaches the same place with an earlier cell.
    for tap in reversed(list(params.window.taps(params.space))):
        is_here = cells[tap.outputs] == _cell_number(params.window, tap)
        np.copyto(result[tap.inputs], x[tap.outputs], where=is_here)
    return result


def _cell_number(window: Window, tap: Tap) -> np.float32:
    row, column = tap.cell
    return np.float32(row * window.size[1] + column)


def _sums_and_counts(window: Window, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    zero = x.dtype.type(0) if x.dtype.kind == "f" else np.int64(0)
    ones = np.ones((1, *x.shape[1:-1], 1), zero.dtype)
    return _reduce(np.add, zero, window, x), _reduce(np.add, zero, window, ones)


def _reduce(combine: np.ufunc, initial: np.generic, window: Window, x: np.ndarray) -> np.ndarray:
    """In the type of `initial`. A window is a box, so it is reduced one axis after another."""
    for axis, count in enumerate(window.output):
        lines = x.swapaxes(0, axis + 1)
        reduced = np.full_like(lines, initial, initial.dtype, shape=(count, *lines.shape[1:]))
        for _, outputs, inputs in window.overlaps(axis, len(lines)):
            combine(reduced[outputs], lines[inputs], out=reduced[outputs])
        x = reduced.swapaxes(0, axis + 1)
    return x
