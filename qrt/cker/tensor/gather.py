"""Kernels that read an array at indices which arrive at run time."""

from __future__ import annotations

import math

import numpy as np

from qrt.cker.tensor.views import part
from qrt.errors import InputError
from qrt.on_demand import dataclass


def checked_indices(indices: np.ndarray, size: int) -> np.ndarray:
    """NumPy would count a negative index from the end, where the format refuses it."""
    if indices.size and not 0 <= int(indices.min()) <= int(indices.max()) < size:
        wrong = indices.min() if indices.min() < 0 else indices.max()
        raise InputError(f"index {wrong} is outside an axis of size {size}")
    return indices.astype(np.intp, copy=False)


def row_numbers(indices: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """For each coordinate along the last axis of `indices`, its row-major position in `shape`."""
    rows = np.zeros(indices.shape[:-1], np.intp)
    for axis, size in enumerate(shape):
        rows = rows * size + checked_indices(indices[..., axis], size)
    return np.ravel(rows)


def as_rows(x: np.ndarray, axes: int) -> np.ndarray:
    """A matrix with a row for each position in the first few axes."""
    return x.reshape(math.prod(x.shape[:axes]), math.prod(x.shape[axes:]))


@dataclass(frozen=True, eq=False)
class GatherParams:
    axis: int
    batch_dims: int = 0  # leading axes that the input and the indices share


def gather(params: GatherParams, x: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """The result is laid out as [batch, outer, index, inner]."""
    axis, batch_dims = params.axis, params.batch_dims
    batch, outer = math.prod(x.shape[:batch_dims]), math.prod(x.shape[batch_dims:axis])
    rows = as_rows(checked_indices(indices, x.shape[axis]), batch_dims)
    x = x.reshape(batch, outer, x.shape[axis], math.prod(x.shape[axis + 1 :]))
    if batch == 1:
        return x.take(rows[0], axis=2)
    return x[np.arange(batch)[:, None], :, rows].transpose(0, 2, 1, 3)


def gather_nd(x: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """The last axis of `indices` holds coordinates in the first axes of x."""
    depth = indices.shape[-1]
    return as_rows(x, depth).take(row_numbers(indices, x.shape[:depth]), axis=0)


@dataclass(frozen=True, eq=False)
class WindowParams:
    shape: tuple[int, ...]


def window(params: WindowParams, x: np.ndarray, start: np.ndarray) -> np.ndarray:
    piece = [slice(begin, begin + size) for begin, size in zip(start.tolist(), params.shape)]
    for span, extent in zip(piece, x.shape):
        if span.start < 0 or span.stop > extent:
            raise InputError(f"{span.start}:{span.stop} is outside an axis of size {extent}")
    return part(x, piece).copy()


@dataclass(frozen=True, eq=False)
class ReverseSequenceParams:
    batch_axis: int
    time_axis: int


def reverse_sequence(
    params: ReverseSequenceParams, x: np.ndarray, lengths: np.ndarray
) -> np.ndarray:
    axes = (params.batch_axis, params.time_axis)
    steps = np.arange(x.shape[params.time_axis])
    ends = checked_indices(lengths, len(steps) + 1)[:, None]
    sources = np.where(steps < ends, ends - 1 - steps, steps)
    reversed_ = np.moveaxis(x, axes, (0, 1))[np.arange(len(ends))[:, None], sources]
    return np.moveaxis(reversed_, (0, 1), axes)
