"""StableHLO's general gather, scatter and windowed reduction."""

from __future__ import annotations

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from qrt.cker.tensor.padding import SpreadParams, spread
from qrt.on_demand import dataclass


@dataclass(frozen=True, eq=False)
class WindowsParams:
    """Windows of an array, each starting at a vector of indices.

    Their values are laid out with a window's axes at `window_axes`, and with the other axes of
    the indices in the remaining places.
    """

    vector_axis: int  # of the indices; one past their last axis if each vector is a lone number
    indexed_axes: tuple[int, ...]  # of the array, one for each entry of a vector
    sizes: tuple[int, ...]  # of a window, for each axis of the array
    dropped_axes: tuple[int, ...]  # of the array, where a window has size 1 and no axis
    window_axes: tuple[int, ...]
    combine: np.ufunc | None = None  # how a scatter merges values; None overwrites


def _coordinates(
    params: WindowsParams, indices: np.ndarray, lowest: list[int], highest: list[int]
) -> list[np.ndarray]:
    """For each axis of the array, the coordinate of every value, from starts kept within bounds."""
    if params.vector_axis == indices.ndim:
        indices = indices[..., None]
    vectors = np.moveaxis(indices, params.vector_axis, 0).astype(np.int64)
    starts = dict(zip(params.indexed_axes, vectors))
    kept = [axis for axis in range(len(params.sizes)) if axis not in params.dropped_axes]
    rank = vectors.ndim - 1 + len(kept)
    coordinates = []
    for axis, size in enumerate(params.sizes):
        start = np.broadcast_to(starts.get(axis, 0), vectors.shape[1:])
        coordinate = np.expand_dims(np.clip(start, lowest[axis], highest[axis]), params.window_axes)
        if axis in kept:
            after = rank - 1 - params.window_axes[kept.index(axis)]
            coordinate = coordinate + np.arange(size).reshape(size, *(1,) * after)
        coordinates.append(coordinate)
    return coordinates


def gather_windows(params: WindowsParams, x: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """A window that would reach outside is moved back inside."""
    last_starts = [extent - size for extent, size in zip(x.shape, params.sizes)]
    return np.asarray(x[tuple(_coordinates(params, indices, [0] * x.ndim, last_starts))], x.dtype)


def scatter_windows(
    params: WindowsParams, x: np.ndarray, indices: np.ndarray, updates: np.ndarray
) -> np.ndarray:
    """An update that falls outside is dropped."""
    coordinates = _coordinates(params, indices, [-size for size in params.sizes], list(x.shape))
    inside, positions = np.ones(updates.shape, bool), np.zeros(updates.shape, np.int64)
    for coordinate, extent in zip(coordinates, x.shape):
        inside &= (coordinate >= 0) & (coordinate < extent)
        positions = np.asarray(positions * extent + coordinate)
    result = x.flatten()
    if params.combine is None:
        result[positions[inside]] = updates[inside]
    else:
        params.combine.at(result, positions[inside], updates[inside])
    return result


@dataclass(frozen=True, eq=False)
class ReduceWindowParams:
    combine: np.ufunc
    padding: SpreadParams  # with the initial value
    spans: tuple[int, ...]  # from a window's first value to its last
    strides: tuple[int, ...]
    dilations: tuple[int, ...]


def reduce_window(params: ReduceWindowParams, x: np.ndarray, initial: np.ndarray) -> np.ndarray:
    padded = spread(params.padding, x, initial)
    if any(span > size for span, size in zip(params.spans, padded.shape)):
        return np.empty(0, x.dtype)
    steps = tuple(slice(None, None, step) for step in params.strides + params.dilations)
    windows = sliding_window_view(padded, params.spans)[steps]
    reduced = params.combine.reduce(windows, tuple(range(x.ndim, 2 * x.ndim)))
    return params.combine(reduced, initial.reshape(())).astype(x.dtype)
