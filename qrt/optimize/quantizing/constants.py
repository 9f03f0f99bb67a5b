"""Integer constants that are plainly rounded."""

from __future__ import annotations

import numpy as np

from qrt.graph import Quantization, Tensor
from qrt.graph.builder import constant
from qrt.optimize.quantizing import rounding
from qrt.optimize.quantizing.weights import BIAS_LIMITS


def on_grid(tensor: Tensor, type: str, grid: Quantization) -> Tensor:
    """Values past the grid's ends saturate."""
    assert tensor.data is not None
    ends = np.iinfo(type)
    stored = np.rint(tensor.data.astype(float) / grid.scale) + grid.zero_point
    return constant(tensor.name, np.asarray(stored.clip(ends.min, ends.max), type), grid)


def symmetric(tensor: Tensor, *, by_row: bool = False, least_scale: float = 0) -> Tensor:
    """In int8, with a zero point of 0."""
    assert tensor.data is not None
    rows = tensor.data.reshape(len(tensor.data) if by_row else 1, -1)
    scales = np.maximum(rounding.best_scales(rows, "int8"), np.float32(least_scale))
    stored = rounding.nearest(rows, scales, "int8").astype(np.int8).reshape(tensor.shape)
    return constant(
        tensor.name, stored, Quantization(scales.ravel(), np.zeros(len(rows), np.int64))
    )


def integer_bias(name: str, values: np.ndarray, x: Tensor, weights: Tensor) -> Tensor:
    """Its scale is that of the products of `x` and `weights`."""
    assert x.quantization and weights.quantization
    scales = weights.quantization.scales * x.quantization.scales
    largest = 2 * BIAS_LIMITS[x.type] - 1
    stored = np.rint(values / scales.astype(float)).clip(-largest, largest)
    data = stored.astype(np.int32 if x.type == "int8" else np.int64)
    return constant(name, data, Quantization(scales, weights.quantization.zero_points))
