"""Kernels that find where values are."""

from __future__ import annotations

import numpy as np

from qrt.limits import limits
from qrt.on_demand import dataclass


def nonzero_coordinates(x: np.ndarray) -> np.ndarray:
    limits.check("tensor_bytes", 8 * x.ndim * int(np.count_nonzero(x)), "the list of coordinates")
    return np.argwhere(x).astype(np.int64, order="C")


@dataclass(frozen=True, eq=False)
class UniqueParams:
    index_dtype: np.dtype


def unique(params: UniqueParams, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct values in order of first appearance, and each value's place among them."""
    _, firsts, places = np.unique(x, return_index=True, return_inverse=True, equal_nan=False)
    order = np.argsort(firsts)
    return x[firsts[order]], np.argsort(order)[places].astype(params.index_dtype)


@dataclass(frozen=True, eq=False)
class TopKParams:
    k: int
    index_dtype: np.dtype


def top_k(params: TopKParams, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The largest values of each row. Among equals the first wins, and NaN comes last."""
    descending = -x if x.dtype.kind == "f" else ~x
    indices = np.argsort(descending, kind="stable")[..., : params.k]
    return np.take_along_axis(x, indices, -1), indices.astype(params.index_dtype)


@dataclass(frozen=True, eq=False)
class BucketizeParams:
    boundaries: np.ndarray  # ascending, in the float type that comparisons use


def bucketize(params: BucketizeParams, x: np.ndarray) -> np.ndarray:
    compared = x.astype(params.boundaries.dtype)
    return np.searchsorted(params.boundaries, compared, side="right").astype(np.int32)
