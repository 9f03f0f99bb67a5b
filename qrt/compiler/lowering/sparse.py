"""Float FULLY_CONNECTED with pruned weights, where skipping the zeros beats the dense kernel.

Pruned int8 weights stay dense: the dot product instructions take them four times as fast.
"""

from __future__ import annotations

import functools
import math

import numpy as np

from qrt.cker.arithmetic.products import Arithmetic, FloatArithmetic
from qrt.compiler.ir.kernel import Kernel
from qrt.compiler.ir.values import F32, Value, next_power_of_two
from qrt.compiler.kernels.sparse import (
    MOST_BLOCK_COLUMNS,
    SparseMatrix,
    cycles_per_block,
    sparse_product,
)
from qrt.compiler.lowering.context import Lowering
from qrt.compiler.memory.views import View

_BLOCK_WIDTHS = (1, 4)  # that TFLite's pruning gives float weights
_TILE_REGISTERS = 2  # for each unit of a group
_LEAST_WEIGHTS = 2**14  # A smaller matrix is quick either way.
_SAMPLE_STRIDE = 61  # A prime, so that a sample of the weights meets every column.
_MOST_DENSITY = 0.5

# What the dense kernel reaches: it retires two multiply-adds a cycle, if its weights come in time.
_DENSE_REGISTERS_PER_CYCLE = 2
_CACHED_BYTES_PER_CYCLE, _UNCACHED_BYTES_PER_CYCLE, _CACHE_BYTES = 32, 10, 2**20


def pruned_product(
    lower: Lowering, arithmetic: Arithmetic, x: View, weights: View, bias: View | None
) -> View | None:
    """[row, depth] times [unit, depth]. None if the dense kernel is the better one."""
    are_matrices = len(x.shape) == len(weights.shape) == 2 and not x.is_live
    if not (isinstance(arithmetic, FloatArithmetic) and are_matrices and weights.is_constant):
        return None
    rows, depth = x.shape
    matrix, lanes = weights.values(), lower.isa.lanes
    if (width := _best_width(matrix, rows, lanes)) is None:
        return None

    tile_rows = _tile_rows(rows, width, lanes)
    tiles, units = math.ceil(rows / tile_rows), len(matrix)
    padded = lower.pad(x, [(0, tiles * tile_rows - rows), (0, 0)], 0)
    tiled = lower.reshape(padded, tiles, tile_rows, depth // width, width).transpose((0, 2, 1, 3))
    sums = lower.new(F32, (tiles, units, tile_rows))
    kernel = functools.partial(sparse_product, SparseMatrix.of(matrix, width))
    lower.routine(kernel, [lower.dense(tiled)], [sums])
    sums = lower.reshape(sums.transpose((0, 2, 1)), -1, units).narrow(0, 0, rows)

    def finish(k: Kernel, total: Value, bias: Value) -> Value:
        return (total + bias).clamp(arithmetic.low, arithmetic.high)

    addend = lower.reshape(bias, -1) if bias else View.of(np.zeros((), F32))
    return lower.map(finish, F32, sums, addend)


def _tile_rows(rows: int, width: int, lanes: int) -> int:
    return min(next_power_of_two(rows), max(_TILE_REGISTERS * lanes // width, 1))


def _best_width(matrix: np.ndarray, rows: int, lanes: int) -> int | None:
    """The block width that takes the fewest cycles. None if the dense kernel takes fewer."""
    depth = matrix.shape[1]
    if matrix.size < _LEAST_WEIGHTS or np.mean(matrix.flat[::_SAMPLE_STRIDE] != 0) > _MOST_DENSITY:
        return None
    is_cached = matrix.nbytes <= _CACHE_BYTES
    loading = matrix.nbytes / (_CACHED_BYTES_PER_CYCLE if is_cached else _UNCACHED_BYTES_PER_CYCLE)
    multiplying = rows * matrix.size / lanes / _DENSE_REGISTERS_PER_CYCLE
    cycles: dict[int | None, float] = {None: max(loading, multiplying)}
    for width in _BLOCK_WIDTHS:
        if depth % width == 0 and depth // width <= MOST_BLOCK_COLUMNS:
            blocks = np.count_nonzero(matrix.reshape(-1, width).any(axis=1))
            tile_rows = _tile_rows(rows, width, lanes)
            tiles = math.ceil(rows / tile_rows)
            fetching = width * F32.itemsize / _CACHED_BYTES_PER_CYCLE
            cycles[width] = int(blocks) * (
                fetching + tiles * cycles_per_block(tile_rows, width, lanes)
            )
    return min(cycles, key=cycles.__getitem__)
