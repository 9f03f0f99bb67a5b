"""Pools. Padding takes no part in them, and integers keep their input's quantization."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from qrt.cker.nn.window import Window


@dataclass(frozen=True, eq=False)
class PoolParams:
    window: Window
    low: float  # the bounds are ints for an integer tensor
    high: float


def max_pool(params: PoolParams, x: np.ndarray) -> np.ndarray:
    return np.minimum(_reduce(np.maximum, params.low, params.window, x), x.dtype.type(params.high))


def average_pool(params: PoolParams, x: np.ndarray) -> np.ndarray:
    """Integer means have their ties away from zero."""
    if x.dtype.kind == "f":
        sums, counts = _sums_and_counts(params.window, x)
        means = sums / counts
    else:
        sums, counts = _sums_and_counts(params.window, x.astype(np.int64))
        means = np.sign(sums) * ((np.abs(sums) + counts // 2) // counts)
    return np.clip(means, params.low, params.high).astype(x.dtype)


def l2_pool(params: PoolParams, x: np.ndarray) -> np.ndarray:
    """The root of the mean square."""
    sums, counts = _sums_and_counts(params.window, x * x)
    return np.clip(np.sqrt(sums / counts), params.low, params.high)


def _sums_and_counts(window: Window, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    ones = np.ones((1, *x.shape[1:-1], 1), x.dtype)
    return _reduce(np.add, 0, window, x), _reduce(np.add, 0, window, ones)


def _reduce(combine: np.ufunc, initial: float, window: Window, x: np.ndarray) -> np.ndarray:
    """A window is a box, so it is reduced along one axis after another."""
    for axis, count in enumerate(window.output):
        lines = x.swapaxes(0, axis + 1)
        reduced = np.full_like(lines, initial, shape=(count, *lines.shape[1:]))
        for _, outputs, inputs in window.overlaps(axis, len(lines)):
            combine(reduced[outputs], lines[inputs], out=reduced[outputs])
        x = reduced.swapaxes(0, axis + 1)
    return x
