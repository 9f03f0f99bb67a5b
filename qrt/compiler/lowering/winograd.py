"""Which of Winograd's transforms a convolution takes, if any beats the direct sum."""

from __future__ import annotations

import itertools
import math

import numpy as np

from qrt.cker.arithmetic.half import Half
from qrt.cker.nn.window import Window
from qrt.compiler.ir.values import F32, HALF
from qrt.compiler.kernels.products import dot_for, weight_zero_point
from qrt.compiler.kernels.winograd import FilterBounds, dot_for_points
from qrt.compiler.kernels.winograd_transforms import Transform, transform
from qrt.compiler.lowering.products import Filters
from qrt.compiler.memory.views import View, ceil_div
from qrt.compiler.targets import Isa
from qrt.compiler.targets.cost_model import CostModel
from qrt.compiler.targets.portable import Dot
from qrt.graph import Shape
from qrt.graph.extents import capacities, is_live

_LARGEST_TILE, _MOST_TAPS, _MOST_STRIDE = 4, 7, 2

# Beside the instruction set's cost model. They were fitted to ResNets' layers.
_INSTRUCTIONS_PER_COEFFICIENT = 1.5  # of a transform's matrix, with its loads and stores
_INSTRUCTIONS_PER_PRODUCT = 4  # to start and store one register of a point's sums
_EXPOSED = 0.3  # the share of arithmetic or memory time, whichever is less, that is not hidden
_LEAST_GAIN = 1.1  # since the filters take more memory, and the code longer to compile

# Under half precision, a layer may lose 10 dB beside a direct sum. F(4, 3) on both axes loses 14.
_MOST_NOISE = 10


def choose_transforms(
    isa: Isa,
    window: Window,
    filters: Filters,
    images: View,
    output: Shape,
    half: Half | None = None,
) -> tuple[Transform, Transform] | None:
    """Those for down and across. The choice does not depend on threads, so neither do results."""
    if isa.prefers_size:  # Transformed filters are several times as large.
        return None
    weights, is_integer = filters.weights, images.dtype != F32
    is_plain = window.dilation == (1, 1) and max(window.stride) <= _MOST_STRIDE
    if not is_plain or not 1 < max(window.size) <= _MOST_TAPS or is_live(weights.shape):
        return None
    if weights.shape[0] < isa.lanes or weights.shape[-1] != images.shape[-1]:
        return None
    if is_integer and not (images.dtype.itemsize == 1 and weights.is_constant):
        return None
    output = capacities(output)
    down, across = (
        _candidates(*axis, is_integer) for axis in zip(output[1:3], window.size, window.stride)
    )
    cycles = {}
    for pair in itertools.product(down, across):
        dot = dot_for_points(isa, HALF if half_of_points(half, weights, *pair) else images.dtype)
        cycles[pair] = _winograd_cycles(isa, dot, weights, output, *pair)
    direct = dot_for(isa, HALF if half else images.dtype)
    limit = _direct_cycles(isa, direct, weights, output) / _LEAST_GAIN
    paying = sorted((pair for pair in cycles if cycles[pair] < limit), key=cycles.__getitem__)
    if is_integer and paying:
        bounds = FilterBounds.of(weights.values(), weight_zero_point(filters.arithmetic))
        paying = [pair for pair in paying if bounds.allow(*pair)]
    return paying[0] if paying else None


def half_of_points(
    half: Half | None, weights: View, down: Transform, across: Transform
) -> Half | None:
    """What the transformed inputs and filters may be rounded to. They outgrow float16's range."""
    is_accurate = half is Half.BFLOAT16 and _noise(down) * _noise(across) <= _MOST_NOISE
    return half if is_accurate and weights.is_constant else None


def _noise(axis: Transform) -> float:
    """The power of the error from rounding each point's factors, beside that of a direct sum."""
    points = np.square(axis.inputs).sum(1) * np.square(axis.filters).sum(1)
    return float((np.square(axis.outputs) * points).sum(1).mean()) / axis.taps


def _candidates(outputs: int, taps: int, stride: int, is_integer: bool) -> list[Transform]:
    sizes = range(1, min(outputs, _LARGEST_TILE) + 1)
    return [found for size in sizes if (found := transform(size, taps, stride, is_integer))]


def _direct_cycles(isa: Isa, dot: Dot, weights: View, output: Shape) -> float:
    channels, rows, columns, depth = weights.shape
    registers = ceil_div(channels, isa.lanes) * rows * ceil_div(columns * depth, dot.depth)
    arithmetic = math.prod(output[:3]) * registers * _dot_cycles(isa.costs, dot)
    return _with_weights(isa.costs, arithmetic, registers * isa.vector_bytes, weights.is_constant)


def _winograd_cycles(
    isa: Isa, dot: Dot, weights: View, output: Shape, down: Transform, across: Transform
) -> float:
    (batch, height, width, channels), depth = output, weights.shape[-1]
    tiles = batch * ceil_div(height, down.size) * ceil_div(width, across.size)
    points, panels = down.points * across.points, ceil_div(channels, isa.lanes)
    dots, count = ceil_div(depth, dot.depth), np.count_nonzero
    for_inputs = across.span * count(down.inputs) + down.points * count(across.inputs)
    for_outputs = across.points * count(down.outputs) + down.size * count(across.outputs)
    coefficients = ceil_div(dots, isa.lanes) * for_inputs + panels * for_outputs
    transforms = coefficients * _INSTRUCTIONS_PER_COEFFICIENT * isa.costs.instruction
    per_product = _INSTRUCTIONS_PER_PRODUCT * isa.costs.instruction
    products = points * panels * (dots * _dot_cycles(isa.costs, dot) + per_product)
    size = points * panels * dots * isa.vector_bytes
    return tiles * transforms + _with_weights(
        isa.costs, tiles * products, size, weights.is_constant
    )


def _dot_cycles(costs: CostModel, dot: Dot) -> float:
    return dot.cycles(costs) * (costs.separate_add if dot.temporaries else 1)


def _with_weights(costs: CostModel, arithmetic: float, size: int, are_constant: bool) -> float:
    """Cycles of arithmetic, with those for reading `size` bytes of weights, or writing them too."""
    reading = max(size - costs.cached_bytes, 0) / costs.memory_bytes_per_cycle
    writing = 0 if are_constant else size / costs.memory_bytes_per_cycle
    return max(arithmetic, reading) + _EXPOSED * min(arithmetic, reading) + writing
