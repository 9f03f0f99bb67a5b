"""The pools."""

from __future__ import annotations

import math

import numpy as np

from qrt.backend_cpu.arithmetic.output_stage import activation_range, quantized_range
from qrt.backend_cpu.checks import moved_input
from qrt.backend_cpu.layer import Layer, Node
from qrt.backend_cpu.nn.window import sliding_window
from qrt.backend_cpu.registry import FLOAT, QUANTIZED, Trait, operator
from qrt.cker.nn import pool
from qrt.graph.extents import minimum

_KERNELS = {"AVERAGE": pool.average_pool, "MAX": pool.max_pool, "L2": pool.l2_pool}


@operator("AVERAGE_POOL_2D", FLOAT + QUANTIZED, Trait.RESAMPLES)
@operator("MAX_POOL_2D", FLOAT + QUANTIZED, Trait.RESAMPLES)
@operator("L2_POOL_2D", FLOAT)
def configure_pool(node: Node) -> Layer:
    x, kernel = moved_input(node, rank=4), _KERNELS[node.name.removesuffix("_POOL_2D")]
    size = node.options.get("filter_height", 0), node.options.get("filter_width", 0)
    window = sliding_window(node, x.shape[1:3], size)
    shape = (x.shape[0], *window.output, x.shape[3])
    # The kernels reduce one axis after the other, and skip the padding.
    rows, columns = map(minimum, size, x.shape[1:3])
    reads = math.prod(shape[:2]) * shape[3] * (x.shape[2] * rows + shape[2] * columns)
    return Layer(kernel, [shape], pool.PoolParams(window, *_bounds(node)), window_reads=reads)


def _bounds(node: Node) -> tuple[float, float]:
    if node.output.type == "float32":
        return activation_range(node)
    if node.output.quantization is None and np.isinf(activation_range(node)).all():
        limits = np.iinfo(node.output.dtype)
        return limits.min, limits.max
    return quantized_range(node)
