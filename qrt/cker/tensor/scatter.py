"""Kernels that write values at indices which arrive at run time."""

from __future__ import annotations

import math

import numpy as np

from qrt.cker.tensor.gather import as_rows, checked_indices, row_numbers
from qrt.cker.tensor.views import part
from qrt.errors import ModelError
from qrt.on_demand import dataclass

UNSORTED = "the segment ids must be sorted, and none may be negative"


@dataclass(frozen=True, eq=False)
class ScatterParams:
    shape: tuple[int, ...]


def scatter_nd(params: ScatterParams, indices: np.ndarray, updates: np.ndarray) -> np.ndarray:
    """Add each update to zeros, at a coordinate from the last axis of `indices`."""
    depth = indices.shape[-1]
    result = as_rows(np.zeros(params.shape, updates.dtype), depth)
    rows = row_numbers(indices, params.shape[:depth])
    np.add.at(result, rows, as_rows(updates, indices.ndim - 1))
    return result


def sparse_to_dense(
    params: ScatterParams, indices: np.ndarray, values: np.ndarray, default: np.ndarray
) -> np.ndarray:
    result = np.full(math.prod(params.shape), default.reshape(()))
    coordinates = indices if indices.ndim == 2 else indices.reshape(-1, 1)
    result[row_numbers(coordinates, params.shape)] = values
    return result


def update_slice(x: np.ndarray, update: np.ndarray, start: np.ndarray) -> np.ndarray:
    """A start that would leave part of the update outside is moved back inside."""
    piece = []
    for wanted, size, extent in zip(start.tolist(), update.shape, x.shape):
        begin = min(max(wanted, 0), extent - size)
        piece.append(slice(begin, begin + size))
    result = x.copy()
    part(result, piece)[...] = update
    return result


def set_diagonal(x: np.ndarray, diagonal: np.ndarray) -> np.ndarray:
    result, steps = x.copy(), np.arange(diagonal.shape[-1])
    result[..., steps, steps] = diagonal
    return result


def diagonal_matrix(diagonal: np.ndarray) -> np.ndarray:
    return set_diagonal(np.zeros(diagonal.shape + diagonal.shape[-1:], diagonal.dtype), diagonal)


@dataclass(frozen=True, eq=False)
class SegmentParams:
    combine: np.ufunc
    empty: np.ndarray  # the value of a segment without members
    count: int


def reduce_segments(params: SegmentParams, x: np.ndarray, segments: np.ndarray) -> np.ndarray:
    """Combine the rows of each segment in order. A negative segment leaves its row out."""
    rows, segments = as_rows(x, segments.ndim), segments.ravel()
    result, kept = np.full((params.count, rows.shape[1]), params.empty), segments >= 0
    params.combine.at(result, checked_indices(segments[kept], params.count), rows[kept])
    return result


def require_sorted(segments: np.ndarray) -> None:
    if (segments < 0).any() or (segments[1:] < segments[:-1]).any():
        raise ModelError(UNSORTED)


def reduce_sorted_segments(
    params: SegmentParams, x: np.ndarray, segments: np.ndarray
) -> np.ndarray:
    require_sorted(segments)
    return reduce_segments(params, x, segments)
