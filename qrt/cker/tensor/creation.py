"""Kernels that make an array from sizes and a few values."""

from __future__ import annotations

import numpy as np

from qrt.errors import InputError
from qrt.on_demand import dataclass


@dataclass(frozen=True, eq=False)
class ConstantParams:
    shape: tuple[int, ...]
    value: np.ndarray  # broadcasts to the shape


def constant(params: ConstantParams) -> np.ndarray:
    return np.full(params.shape, params.value)


@dataclass(frozen=True, eq=False)
class RangeParams:
    start: np.ndarray
    step: np.ndarray
    count: int


def running_range(params: RangeParams) -> np.ndarray:
    """Each value is the one before plus the step, so float rounding accumulates."""
    steps = np.full(params.count, params.step)
    steps[:1] = params.start
    return np.cumsum(steps, dtype=steps.dtype)


@dataclass(frozen=True, eq=False)
class OneHotParams:
    axis: int
    depth: int


def one_hot(
    params: OneHotParams, indices: np.ndarray, on: np.ndarray, off: np.ndarray
) -> np.ndarray:
    """An index outside the depth sets nothing."""
    depth = params.depth if indices.size else 0
    classes = np.arange(depth).reshape(depth, *(1,) * (indices.ndim - params.axis))
    chosen = np.expand_dims(indices, params.axis) == classes
    return np.where(chosen, on.reshape(()), off.reshape(()))


def broadcast_sizes(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The shape to which two shapes broadcast."""
    rank = max(len(a), len(b))
    left, right = (np.pad(sizes, (rank - len(sizes), 0), constant_values=1) for sizes in (a, b))
    if ((left != right) & (left != 1) & (right != 1)).any():
        raise InputError(f"shapes {a.tolist()} and {b.tolist()} do not broadcast")
    return np.where(left == 1, right, left)


@dataclass(frozen=True, eq=False)
class BitcastParams:
    dtype: np.dtype


def bitcast(params: BitcastParams, x: np.ndarray) -> np.ndarray:
    return x.flatten().view(params.dtype)
