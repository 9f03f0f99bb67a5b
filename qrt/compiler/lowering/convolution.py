"""Which kernel a convolution takes: the matrix product's, Winograd's, or the depthwise one."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from qrt.cker.arithmetic.products import FloatArithmetic, HybridArithmetic, IntegerArithmetic
from qrt.cker.arithmetic.rescale import Rounding
from qrt.cker.nn import convolution
from qrt.cker.nn.convolution import ConvParams
from qrt.cker.nn.window import Window
from qrt.compiler.ir import costs, functions, requantize
from qrt.compiler.ir.expression import Computed
from qrt.compiler.ir.kernel import Kernel
from qrt.compiler.ir.values import F32, I8, I32, Value
from qrt.compiler.kernels.depthwise import MOST_TAPS, Depthwise
from qrt.compiler.kernels.winograd import Winograd
from qrt.compiler.lowering.context import Lowering
from qrt.compiler.lowering.half import takes_half, within_range
from qrt.compiler.lowering.products import (
    Filters,
    convolve,
    convolve_unpadded,
    input_zero_point,
    padded_images,
    quantized_input,
)
from qrt.compiler.lowering.reductions import padded_extent
from qrt.compiler.lowering.rules import lowers, require
from qrt.compiler.lowering.winograd import choose_transforms, half_of_points
from qrt.compiler.memory.views import View, ceil_div
from qrt.compiler.targets.portable import sign_offset
from qrt.graph.extents import capacities

if TYPE_CHECKING:
    from qrt.compiler.kernels.depthwise_blocks import BlockDepthwise

_MOST_PIXELS_PER_PIECE = 128  # of a long row, so that a band holds one or more
_MOST_PHASES = 8  # The horizontal stride, for which the frame has a plane each.
_SWAP_ENDS = (3, 1, 2, 0)  # between [channel, y, x, 1] and [1, y, x, channel]


@lowers(convolution.conv, live=True)
def _conv(lower: Lowering, params: ConvParams, x: View, weights: View, bias: View | None) -> View:
    if weights.shape[-1] == 1 and (params.groups > 1 or _keeps_float_input(params)):
        return _depthwise(lower, params, x, weights.transpose(_SWAP_ENDS), bias)
    return _plain_conv(lower, params, x, Filters.of(lower, params.arithmetic, weights, bias))


def _keeps_float_input(params: ConvParams) -> bool:
    return isinstance(params.arithmetic, HybridArithmetic) and params.arithmetic.keeps_float_input


def _plain_conv(lower: Lowering, params: ConvParams, x: View, filters: Filters) -> View:
    window, (arithmetic, weights, bias) = params.window, filters
    (channels, *_, depth), shape = weights.shape, lower.output.shape
    halves = takes_half(lower, filters, math.prod(weights.shape[1:]), channels, depth)
    if halves and not choose_transforms(lower.isa, window, filters, x, shape, lower.half):
        return within_range(lower, filters, x, 1, functools.partial(_half_conv, lower, window))
    half = lower.half if halves else None
    result = lower.new(lower.output.dtype, shape)
    if convolve_unpadded(lower, window, filters, x, result):
        return result
    if params.scales_each_pixel:
        images, rows = quantized_input(lower, arithmetic, x, 3)
    else:
        images, rows = padded_images(lower, arithmetic, x, window)
    transforms = choose_transforms(lower.isa, window, filters, images, shape, half)
    if not transforms:
        convolve(lower, window, filters, images, rows, result)
        return result
    reach, available = capacities(padded_extent(window)), capacities(images.shape[1:3])
    require(images.fits and all(map(operator.le, reach, available)))
    lower.add(
        Winograd(
            expression=Computed(result.dtype),
            destinations=[result],
            source=images,
            weights=weights if weights.is_constant else lower.dense(weights),
            bias=bias,
            arithmetic=arithmetic,
            rows=rows,
            down=transforms[0],
            across=transforms[1],
            half=half_of_points(half, weights, *transforms),
        )
    )
    return result


def _half_conv(lower: Lowering, window: Window, filters: Filters, x: View) -> View:
    result = lower.new(F32, lower.output.shape)
    images, _ = padded_images(lower, filters.arithmetic, x, window, halves=True)
    convolve(lower, window, filters, images, None, result)
    return result


@lowers(convolution.depthwise_conv, live=True)
def _depthwise(
    lower: Lowering, params: ConvParams, x: View, weights: View, bias: View | None
) -> View:
    window, filters = params.window, Filters.of(lower, params.arithmetic, weights, bias)
    if x.shape[-1] == 1 and weights.shape[-1] > 1 and not _keeps_float_input(params):
        return _plain_conv(
            lower, params, x, filters._replace(weights=filters.weights.transpose(_SWAP_ENDS))
        )
    if isinstance(filters.arithmetic, HybridArithmetic):
        x, filters = _in_floats(lower, x, filters, filters.arithmetic)
    if weights.shape[-1] != x.shape[-1]:  # Each input channel feeds several filters.
        repeats = weights.shape[-1] // x.shape[-1]
        repeated = lower.reshape(x, *x.shape, 1).broadcast_to((*x.shape, repeats))
        x = lower.reshape(repeated, *x.shape[:-1], weights.shape[-1])
    arithmetic, weights, bias = filters
    is_computed = not weights.is_constant or (bias and not bias.is_constant)
    if lower.isa.prefers_size and not (is_computed or x.is_live):
        return _by_blocks(lower, window, x, filters)
    require(math.prod(window.size) <= MOST_TAPS and window.stride[1] <= _MOST_PHASES)
    if is_computed:
        return _sum_of_taps(lower, window, x, filters)
    reach = padded_extent(window)
    source = lower.framed(x, window.padding, reach, input_zero_point(arithmetic), window.stride[1])
    _, rows, phases, pixels, _ = capacities(source.shape)
    require(source.fits and all(map(operator.le, capacities(reach), (rows, phases * pixels))))
    result = lower.new(lower.output.dtype, lower.output.shape)
    lower.add(
        Depthwise(
            expression=Computed(result.dtype),
            destinations=[result],
            source=source,
            window=window,
            weights=weights.values()[0],
            bias=bias.values() if bias else None,
            arithmetic=arithmetic,
        )
    )
    return result


def _by_blocks(lower: Lowering, window: Window, x: View, filters: Filters) -> View:
    from qrt.compiler.kernels.depthwise_blocks import BlockDepthwise

    arithmetic, weights, bias = filters
    x, before = lower.reusable.unpadded(x, window.padding, input_zero_point(arithmetic))
    result = lower.new(lower.output.dtype, lower.output.shape)
    op = BlockDepthwise(
        expression=Computed(result.dtype),
        destinations=[result],
        source=lower.contiguous(x),
        window=replace(window, padding=before),
        weights=weights.values()[0],
        bias=bias.values() if bias else None,
        arithmetic=arithmetic,
    )
    if line := op.as_overlong_row(lower.isa):
        return _in_pieces(lower, line)
    lower.add(op)
    return result


def _in_pieces(lower: Lowering, op: BlockDepthwise) -> View:
    """One row of results as several short ones, whose inputs are overlapping views of its own."""
    window, (batch, _, width, channels) = op.window, op.shape
    count = ceil_div(width, _MOST_PIXELS_PER_PIECE)
    length, step, before = ceil_div(width, count), window.stride[1], window.padding[1]
    reach = (length - 1) * step + window.reach[1]
    after = max((count - 1) * length * step + reach - before - op.source.shape[2], 0)
    row = lower.pad(
        op.source, [(0, 0), (0, 0), (before, after), (0, 0)], input_zero_point(op.arithmetic)
    )
    per_image, _, *per_pixel = row.strides
    strides = (per_image, length * step * per_pixel[0], *per_pixel)
    result = lower.new(lower.output.dtype, (batch, count, length, channels))
    lower.add(
        replace(
            op,
            destinations=[result],
            source=replace(row, shape=(batch, count, reach, channels), strides=strides),
            window=replace(window, stride=(1, step), padding=(0, 0), output=(count, length)),
        )
    )
    return result.regrouped(batch, count * length, channels).narrow(1, 0, width)


def _in_floats(
    lower: Lowering, x: View, filters: Filters, hybrid: HybridArithmetic
) -> tuple[View, Filters]:
    """With so few terms to a sum, floats of the quantized input are as quick as its bytes."""
    if not hybrid.keeps_float_input:
        x = _through_int8(lower, x, hybrid)
    if filters.weights.is_constant:
        weights = View.of(filters.weights.values() * hybrid.weight_scales)
    else:
        scales = View.of(hybrid.weight_scales)
        weights = lower.map(lambda k, w, scale: w.astype(F32) * scale, F32, filters.weights, scales)
    return x, Filters(FloatArithmetic(hybrid.low, hybrid.high), weights, filters.bias)


def _through_int8(lower: Lowering, x: View, hybrid: HybridArithmetic) -> View:
    stored, rows = quantized_input(lower, hybrid, x, 1)
    assert rows
    offset = sign_offset(I8, lower.stored_type(I8))

    def dequantize(k: Kernel, stored: Value, scale: Value, zero_point: Value) -> Value:
        return (stored.astype(I32) + offset - zero_point).astype(F32) * scale

    by_image = [view.regrouped(x.shape[0], 1, 1, 1) for view in rows]
    return lower.map(dequantize, F32, stored, *by_image)


def _sum_of_taps(lower: Lowering, window: Window, x: View, filters: Filters) -> View:
    """For computed filters, which the kernels cannot lay out while planning: one Map."""
    arithmetic, weights, bias = filters
    planes = lower.framed(x, window.padding, padded_extent(window), input_zero_point(arithmetic))
    images, weights = planes.regrouped(*planes.shape[:2], *planes.shape[3:]), lower.dense(weights)
    operands = []
    for cell in itertools.product(*map(range, window.size)):
        tap = images
        for axis, (at, gap, count, stride) in enumerate(
            zip(cell, window.dilation, window.output, window.stride), 1
        ):
            tap = tap.narrow(axis, at * gap, count, stride)
        operands += [tap, weights.narrow(1, cell[0], 1).narrow(2, cell[1], 1)]
    bias = bias or View.of(np.zeros(1, F32 if x.dtype == F32 else I32))
    if isinstance(arithmetic, IntegerArithmetic):
        return _integer_sum(lower, arithmetic, bias, operands)

    def convolve(k: Kernel, total: Value, *pairs: Value) -> Value:
        for tap, weight in zip(pairs[::2], pairs[1::2]):
            total = tap.multiply_add(weight, total)
        return total.clamp(arithmetic.low, arithmetic.high)

    return lower.map(convolve, F32, bias, *operands, cost=len(operands))


def _integer_sum(
    lower: Lowering, arithmetic: IntegerArithmetic, bias: View, operands: list[View]
) -> View:
    stage = arithmetic.stage
    require(stage.rescale.rounding is Rounding.DOUBLE)
    zero_points = arithmetic.input_zero_point, arithmetic.weight_zero_point

    def convolve(k: Kernel, multiplier: Value, shift: Value, bias: Value, *pairs: Value) -> Value:
        centred = [x.astype(I32) - zero for x, zero in zip(pairs, itertools.cycle(zero_points))]
        total = functools.reduce(operator.add, map(operator.mul, centred[::2], centred[1::2]), bias)
        rescaled = functions.multiply_by_quantized_multiplier(total, multiplier, shift)
        return requantize.narrow_for(k, stage, rescaled.astype(I32))

    factors = (View.of(np.asarray(x, I32)) for x in (stage.rescale.multiplier, stage.rescale.shift))
    cost = 2 * len(operands) + costs.REQUANTIZE
    return lower.map(convolve, stage.dtype, *factors, bias, *operands, cost=cost)
