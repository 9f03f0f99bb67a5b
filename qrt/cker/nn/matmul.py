"""Matrix products."""

from __future__ import annotations

import math

import numpy as np

from qrt.cker.arithmetic.products import Arithmetic, Product
from qrt.cker.bands import BAND_VALUES, in_bands
from qrt.on_demand import dataclass

# Integer weights are converted again for each band of rows, which this many rows pay for.
LEAST_BAND_ROWS = 256


@dataclass(frozen=True, eq=False)
class FullyConnectedParams:
    arithmetic: Arithmetic


@dataclass(frozen=True, eq=False)
class BatchMatMulParams:
    adj_x: bool  # the last two axes of x are swapped
    adj_y: bool
    arithmetic: Arithmetic


def fully_connected(
    params: FullyConnectedParams, x: np.ndarray, weights: np.ndarray, bias: np.ndarray | None
) -> np.ndarray:
    """[rows, units], from weights [units, depth] and an x of any shape read as rows of `depth`."""
    depth = weights.shape[1]
    rows = x.reshape(row_count(x.shape, depth), depth)
    product = Product(np.inner, depth)
    return in_bands(
        lambda band: params.arithmetic(product, rows[band], weights, bias),
        rows.shape[:1],
        min(max(weights.shape), BAND_VALUES // LEAST_BAND_ROWS),
    )


def row_count(shape: tuple[int, ...], depth: int) -> int:
    return math.prod(shape) // depth if depth else math.prod(shape[:-1])


def shuffled_fully_connected(
    params: FullyConnectedParams, x: np.ndarray, weights: np.ndarray, bias: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """uint8 weights stored in tiles of 4 by 16, with their top bits flipped.

    The format asks for a second output, which is scratch space: it gets x, flipped likewise.
    """
    units, depth = weights.shape
    tiles = weights.reshape(units // 4, depth // 16, 4, 16)
    plain = tiles.swapaxes(1, 2).reshape(units, depth) ^ 0x80
    return fully_connected(params, x, plain, bias), x ^ 0x80


def batch_matmul(params: BatchMatMulParams, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """x @ y on the last two axes. The others broadcast."""
    x = x.swapaxes(-1, -2) if params.adj_x else x
    y = y.swapaxes(-1, -2) if params.adj_y else y
    return params.arithmetic(Product(np.matmul, x.shape[-1]), x, y, None)
