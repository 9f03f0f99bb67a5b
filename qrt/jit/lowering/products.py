"""Convolutions and matrix products, each as strides for the Matmul or the Depthwise kernel."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from qrt.cker.arithmetic.products import (
    Arithmetic,
    FloatArithmetic,
    HybridArithmetic,
    IntegerArithmetic,
)
from qrt.cker.nn import convolution, matmul
from qrt.cker.nn.convolution import ConvParams, TransposeConvParams
from qrt.cker.nn.window import Window
from qrt.jit.ir.builder import F32, I8, I32, Value
from qrt.jit.ir.expression import Computed, apply
from qrt.jit.ir.kernel import Kernel
from qrt.jit.kernels import winograd
from qrt.jit.kernels.depthwise import MOST_TAPS, Depthwise
from qrt.jit.kernels.matmul import LiveWeights, Matmul, RowQuantization
from qrt.jit.kernels.products import dot_for, weight_zero_point, zero_point_as_seen
from qrt.jit.lowering.context import Lowering, constant, is_constant, lowers, require
from qrt.jit.lowering.hybrid import quantize_rows
from qrt.jit.lowering.reductions import fold, padded_extent, widened
from qrt.jit.targets.portable import sign_offset
from qrt.plan.memory import View

_MOST_BYTE_TERMS = 2**15  # products of bytes that an int32 is sure to hold


def _operands(arithmetic: Arithmetic, weights: View, bias: View | None) -> dict[str, Any]:
    """The Ops' fields that come from constants."""
    values = constant(weights)
    require(values.itemsize != 2)
    if isinstance(arithmetic, HybridArithmetic):
        require(not arithmetic.block_size)
        values = values.view(I8)
    return {"arithmetic": arithmetic, "weights": values, "bias": bias and constant(bias).ravel()}


def _zero(arithmetic: Arithmetic) -> int:
    return arithmetic.input_zero_point if isinstance(arithmetic, IntegerArithmetic) else 0


def _multiply(lower: Lowering, result: View, source: View, **fields: Any) -> None:
    op = Matmul(expression=Computed(result.dtype), destinations=[result], source=source, **fields)
    require(source.dtype.itemsize > 1 or len(op.runs) * op.run <= _MOST_BYTE_TERMS)
    lower.add(op)


def _quantized(
    lower: Lowering, arithmetic: Arithmetic, x: View, samples: int
) -> tuple[View, RowQuantization | None]:
    """A hybrid product's input as int8, with the scales of its first `samples` axes."""
    if not isinstance(arithmetic, HybridArithmetic):
        return x, None
    rows = lower.streamable(lower.reshape(x, math.prod(x.shape[:samples]), -1, 1))
    key = (rows, arithmetic.asymmetric, arithmetic.zero_point_last)
    steps, *per_row = lower.once(key, lambda: quantize_rows(lower, *key))
    shape = (*x.shape[:samples], *[1] * (len(x.shape) - 1 - samples))
    return steps.regrouped(*x.shape), RowQuantization(*(view.regrouped(*shape) for view in per_row))


def _spread(rows: RowQuantization | None, pixels: Sequence[int]) -> RowQuantization | None:
    return rows and RowQuantization(*(view.broadcast_to(tuple(pixels)) for view in rows))


def _images(
    lower: Lowering, arithmetic: Arithmetic, x: View, window: Window
) -> tuple[View, RowQuantization | None]:
    """x with its padding, as [batch, y, x, channel]. Hybrid padding is quantized with the rest."""
    planes = lower.framed(x, window.padding, padded_extent(window), _zero(arithmetic))
    batch, rows, _, columns, channels = planes.shape
    return _quantized(lower, arithmetic, planes.regrouped(batch, rows, columns, channels), 1)


def _convolve(
    lower: Lowering,
    window: Window,
    images: View,
    rows: RowQuantization | None,
    result: View,
    weights: np.ndarray,
    **fields: Any,
) -> None:
    """Weights are [channel, y, x, input channel of its group], and `images` has its padding."""
    batch, height, width, filters = result.shape
    image, row, pixel, _ = images.strides
    depth = weights.shape[-1]
    groups = images.shape[-1] // depth
    taps = [np.arange(size) * gap for size, gap in zip(window.size, window.dilation)]
    starts, run = np.add.outer(taps[0] * row, taps[1] * pixel).ravel(), depth
    for joined in (window.size[1], window.size[0]):  # taps that adjoin make one run
        if (np.diff(starts.reshape(-1, joined)) != run).any():
            break
        starts, run = starts[::joined], run * joined
    strides = (image, depth, row * window.stride[0], pixel * window.stride[1])
    source = replace(images, shape=(batch, groups, height, width), strides=strides)
    target = result.regrouped(batch, height, width, groups, filters // groups)
    target = target.transpose((0, 3, 1, 2, 4))
    if groups == 1:
        source, target = source.regrouped(batch, height, width), result
    elif rows:
        rows = RowQuantization(*(view.regrouped(batch, 1, 1, 1) for view in rows))
    fields |= {"weights": weights.reshape(groups, filters // groups, -1), "run": run}
    _multiply(
        lower, target, source, runs=starts.tolist(), rows=_spread(rows, source.shape), **fields
    )


@lowers(convolution.conv)
def _conv(lower: Lowering, params: ConvParams, x: View, weights: View, bias: View | None) -> View:
    fields = _operands(params.arithmetic, weights, bias)
    if weights.shape[-1] == 1 and params.groups > 1:
        by_channel = View.of(np.moveaxis(fields["weights"], (0, 3), (3, 0)))
        return _depthwise(lower, params, x, by_channel, bias)
    result = lower.new(lower.output.dtype, lower.output.shape)
    images, rows = _images(lower, params.arithmetic, x, params.window)
    is_plain_float = isinstance(params.arithmetic, FloatArithmetic) and params.groups == 1
    if is_plain_float and winograd.pays(params.window, x.shape[-1], result.shape, lower.isa.lanes):
        fields |= {"expression": Computed(F32), "destinations": [result], "source": images}
        lower.add(winograd.Winograd(**fields))
    else:
        _convolve(lower, params.window, images, rows, result, **fields)
    return result


@lowers(convolution.depthwise_conv)
def _depthwise(
    lower: Lowering, params: ConvParams, x: View, weights: View, bias: View | None
) -> View:
    arithmetic, window = params.arithmetic, params.window
    if x.shape[-1] == 1 and weights.shape[-1] > 1:
        by_filter = View.of(np.moveaxis(constant(weights), (0, 3), (3, 0)))
        return _conv(lower, params, x, by_filter, bias)
    fields = _operands(arithmetic, weights, bias)
    require(math.prod(window.size) <= MOST_TAPS and window.stride[1] <= 8)
    if isinstance(arithmetic, HybridArithmetic):
        # With so few terms to a sum, floats of the quantized input are as quick as its bytes.
        steps, rows = _quantized(lower, arithmetic, x, 1)
        assert rows
        offset = sign_offset(I8, lower.stored_type(I8))

        def dequantize(k: Kernel, steps: Value, scale: Value, zero_point: Value) -> Value:
            return (steps.astype(I32) + offset - zero_point).astype(F32) * scale

        x = lower.map(
            dequantize, F32, steps, *(view.regrouped(x.shape[0], 1, 1, 1) for view in rows)
        )
        fields["weights"] = fields["weights"] * arithmetic.weight_scales
        fields["arithmetic"] = FloatArithmetic(arithmetic.low, arithmetic.high)
    if weights.shape[-1] != x.shape[-1]:
        repeats = weights.shape[-1] // x.shape[-1]
        repeated = lower.reshape(x, *x.shape, 1).broadcast_to((*x.shape, repeats))
        x = lower.reshape(repeated, *x.shape[:-1], -1)
    source = lower.framed(
        x, window.padding, padded_extent(window), _zero(arithmetic), window.stride[1]
    )
    result = lower.new(lower.output.dtype, lower.output.shape)
    fields |= {"weights": fields["weights"][0], "source": source, "window": window}
    lower.add(Depthwise(expression=Computed(result.dtype), destinations=[result], **fields))
    return result


@lowers(convolution.transpose_conv)
def _transpose_conv(
    lower: Lowering, params: TransposeConvParams, x: View, weights: View, bias: View | None
) -> View:
    """The outputs of each phase of the stride are a plain convolution with some of the taps."""
    window, fields = params.window, _operands(params.arithmetic, weights, bias)
    require(math.prod(window.stride) <= 64)
    kernel, result = fields.pop("weights"), lower.new(lower.output.dtype, lower.output.shape)
    # A kernel smaller than its stride is padded to it, so that every phase has a tap.
    widths = [(0, max(step - size, 0)) for step, size in zip(window.stride, window.size)]
    zero = weight_zero_point(params.arithmetic)
    kernel = np.pad(kernel, [(0, 0), *widths, (0, 0)], constant_values=zero)
    reach = tuple(-(-size // step) for size, step in zip(window.size, window.stride))
    counts = tuple(
        (size + before - 1) // step + 1
        for size, before, step in zip(params.space, window.padding, window.stride)
    )
    widest = Window(reach, (1, 1), (1, 1), (reach[0] - 1, reach[1] - 1), counts)
    images, rows = _images(lower, params.arithmetic, x, widest)
    for phase in itertools.product(*map(range, window.stride)):
        source, target, taps = images, result, kernel
        for axis, (first, step, before) in enumerate(zip(phase, window.stride, window.padding), 1):
            skipped, cell = divmod(first + before, step)
            taps = taps.take(np.arange(cell, taps.shape[axis], step)[::-1], axis)
            skipped += reach[axis - 1] - taps.shape[axis]
            source = source.narrow(axis, skipped, source.shape[axis] - skipped)
            target = target.narrow(axis, first, len(range(first, result.shape[axis], step)), step)
        if target.size:
            own = replace(widest, size=taps.shape[1:3])
            _convolve(lower, own, source, rows, target, taps, **fields)
    return result


def _rows_of(lower: Lowering, x: View) -> View:
    return x if x.shape[-1] == 1 or x.strides[-1] == 1 else lower.dense(x)


def _first_column(x: View, pixels: Sequence[int]) -> View:
    """Where the rows of [*batch, row, column] start, as [*batch, 1, row]."""
    starts = replace(x, shape=x.shape[:-1], strides=x.strides[:-1])
    return starts.regrouped(*starts.shape[:-1], 1, starts.shape[-1]).broadcast_to(tuple(pixels))


def dense(
    lower: Lowering,
    arithmetic: Arithmetic,
    x: View,
    weights: View,
    bias: View | None,
    dtype: np.dtype,
) -> View:
    """[row, depth] times constant [unit, depth]."""
    fields = _operands(arithmetic, weights, bias)
    (count, depth), units = x.shape, weights.shape[0]
    x, rows = _quantized(lower, arithmetic, _rows_of(lower, x), 1)
    result, pixels = lower.new(dtype, (1, 1, count, units)), (1, 1, count)
    fields |= {"weights": fields["weights"][None], "run": depth, "rows": _spread(rows, pixels)}
    _multiply(lower, result, _first_column(x, pixels), **fields)
    return result.regrouped(count, units)


@lowers(matmul.fully_connected)
def _fully_connected(
    lower: Lowering, params: matmul.FullyConnectedParams, x: View, weights: View, bias: View | None
) -> View:
    x = lower.reshape(x, -1, weights.shape[1])
    if is_constant(weights):
        return dense(lower, params.arithmetic, x, weights, bias, lower.output.dtype)
    require(bias is None or not constant(bias).any())
    return _live(lower, params.arithmetic, x, weights.transpose((1, 0)))


@lowers(matmul.batch_matmul)
def _batch_matmul(lower: Lowering, params: matmul.BatchMatMulParams, x: View, y: View) -> View:
    def swapped(view: View) -> View:
        rank = len(view.shape)
        return view.transpose((*range(rank - 2), rank - 1, rank - 2))

    x = swapped(x) if params.adj_x else x
    if is_constant(y) and y.size == math.prod(y.shape[-2:]):
        matrix = constant(y).reshape(y.shape[-2:])
        weights = View.of(matrix if params.adj_y else matrix.T)
        x = lower.reshape(x, -1, x.shape[-1])
        return dense(lower, params.arithmetic, x, weights, None, lower.output.dtype)
    return _live(lower, params.arithmetic, x, swapped(y) if params.adj_y else y)


def _live(lower: Lowering, arithmetic: Arithmetic, x: View, y: View) -> View:
    """[*batch, row, depth] times [*batch, depth, column], where y is packed in each run."""
    require(not isinstance(arithmetic, HybridArithmetic) and y.dtype.itemsize != 2)
    require(x.dtype.itemsize != 2)
    batch = tuple(np.broadcast_shapes(x.shape[:-2], y.shape[:-2]))
    x, pixels, columns = _rows_of(lower, x), (*batch, 1, x.shape[-2]), y.shape[-1]
    if isinstance(arithmetic, IntegerArithmetic):
        steps, start, excess = _packed(lower, arithmetic, x, y)
    else:
        y = _rows_of(lower, y)
        steps, start, excess = y.regrouped(*y.shape, 1), None, 0
    steps = steps.broadcast_to((*batch, *steps.shape[-3:]))
    weights = LiveWeights(steps, start and start.broadcast_to((*batch, columns)), excess)
    result = lower.new(lower.output.dtype, (*pixels, columns))
    source = _first_column(x, pixels)
    _multiply(lower, result, source, run=x.shape[-1], weights=weights, arithmetic=arithmetic)
    return result


def _packed(lower: Lowering, arithmetic: IntegerArithmetic, x: View, y: View) -> LiveWeights:
    """y with each step's rows interleaved, and the terms that the zero points add."""
    dot, (*batch, depth, columns) = dot_for(lower.isa, x.dtype), y.shape
    input_zero = zero_point_as_seen(x, dot, arithmetic.input_zero_point)
    # A byte dot takes the weights about the middle of their range, a wider one about zero.
    centre = sign_offset(I8, y.dtype) if dot.weight_type == I8 else arithmetic.weight_zero_point
    totals = fold(
        lower, widened(lower.reshape(_rows_of(lower, y), -1, depth, columns)), operator.add, 0
    )
    zeros = depth * arithmetic.weight_zero_point
    start = lower.map(lambda k, total: (zeros - total) * input_zero, I32, totals)

    y = lower.pad(y, [*[(0, 0)] * len(batch), (0, -depth % dot.depth), (0, 0)], centre)
    last = len(batch) + 1
    steps = y.regrouped(*batch, y.shape[-2] // dot.depth, dot.depth, columns)
    steps = steps.transpose((*range(last), last + 1, last))
    packed = View.new(dot.weight_type, steps.shape)
    lower.write(apply(lambda k, w: w.astype(packed.dtype) - centre, packed.dtype, steps), packed)
    excess = centre - arithmetic.weight_zero_point
    return LiveWeights(packed, start.regrouped(*batch, columns), excess)
