"""The internal operators of training graphs."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable
from dataclasses import replace

from qrt.cker.eltwise import EltwiseParams, eltwise_backward
from qrt.cker.lrn import LRNParams, lrn_backward
from qrt.cker.nn import backward
from qrt.cker.nn.backward import BackwardParams
from qrt.cker.nn.window import Window
from qrt.cker.softmax import SoftmaxParams, log_softmax_backward, softmax_backward
from qrt.compiler.ir import assume, costs
from qrt.compiler.ir import functions as vector
from qrt.compiler.ir.expression import apply
from qrt.compiler.ir.kernel import Kernel
from qrt.compiler.ir.values import F32, Value
from qrt.compiler.kernels import scatter, weight_gradients
from qrt.compiler.kernels.weight_gradients import DenseTile
from qrt.compiler.lowering.context import Lowering
from qrt.compiler.lowering.reductions import around_axes, fold, padded_extent
from qrt.compiler.lowering.rules import lowers, require
from qrt.compiler.memory.views import View, ceil_div

_MOST_UNROLLED = 128  # the taps of a window that become one expression or one loop body
_LONGEST_LINE = 128  # of pixels, where a pointwise convolution is free to choose
_ROOT_2_OVER_PI, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


def _gelu_tanh_slope(x: Value) -> Value:
    gate = vector.logistic(x * (x * x * _GELU_CUBIC + 1) * (2 * _ROOT_2_OVER_PI))
    return gate * (1 + x * (1 - gate) * (x * x * (3 * _GELU_CUBIC) + 1) * (2 * _ROOT_2_OVER_PI))


def _gelu_erf_slope(x: Value) -> Value:
    """P(X < x) plus x times the density. That probability is gelu(x) / x, or a half near zero."""
    below = (abs(x) < 1e-8).select(0.5, vector.gelu_erf(x) / x)
    return below + x * vector.exp_of_negative(x * x * -0.5) * (_ROOT_2_OVER_PI / 2)


def _relu(x: Value, diff: Value, alpha: float, beta: float) -> Value:
    return (x > 0).select(diff, diff * alpha if alpha else 0)


# (source or destination, gradient, alpha, beta) -> the source's gradient
ELTWISE_BACKWARD: dict[str, Callable[[Value, Value, float, float], Value]] = {
    "relu": _relu,
    "relu_use_dst_for_bwd": _relu,
    "clip_v2_use_dst_for_bwd": lambda y, diff, a, b: ((y > a) & (y < b)).select(diff, 0),
    "elu_use_dst_for_bwd": lambda y, diff, a, b: (y > 0).select(diff, diff * (y + a)),
    "logistic_use_dst_for_bwd": lambda y, diff, a, b: diff * (y * (1 - y)),
    "tanh_use_dst_for_bwd": lambda y, diff, a, b: diff * (1 - y * y),
    "abs": lambda x, diff, a, b: (x > 0).select(diff, (x < 0).select(-diff, 0)),
    "hardswish": lambda x, diff, a, b: (abs(x) < 3).select(
        diff * (x * (1 / 3) + 0.5), (x > 0).select(diff, 0)
    ),
    "gelu_erf": lambda x, diff, a, b: diff * _gelu_erf_slope(x),
    "gelu_tanh": lambda x, diff, a, b: diff * _gelu_tanh_slope(x),
}


@lowers(eltwise_backward)
def _eltwise_backward(lower: Lowering, params: EltwiseParams, data: View, diff: View) -> View:
    require(params.alg in ELTWISE_BACKWARD)
    function, is_gelu = ELTWISE_BACKWARD[params.alg], params.alg.startswith("gelu")
    cost = costs.TRANSCENDENTAL + costs.EXP if is_gelu else costs.PIECEWISE_LINEAR
    return lower.map(
        lambda k, x, diff: function(x, diff, params.alpha, params.beta), F32, data, diff, cost=cost
    )


def _rows(lower: Lowering, axis: int, *views: View) -> list[View]:
    return [around_axes(lower, view, (axis % len(view.shape),)) for view in views]


@lowers(softmax_backward)
def _softmax_backward(lower: Lowering, params: SoftmaxParams, dst: View, diff: View) -> View:
    dst, diff = _rows(lower, params.axis, dst, diff)
    means = fold(lower, apply(lambda k, a, b: a * b, F32, dst, diff), operator.add, 0)
    return lower.map(lambda k, y, d, mean: y * params.beta * (d - mean), F32, dst, diff, means)


@lowers(log_softmax_backward)
def _log_softmax_backward(lower: Lowering, params: SoftmaxParams, dst: View, diff: View) -> View:
    def compute(k: Kernel, y: Value, diff: Value, total: Value) -> Value:
        return (diff - vector.exp_of_negative(y) * total) * params.beta

    dst, diff = _rows(lower, params.axis, dst, diff)
    return lower.map(compute, F32, dst, diff, fold(lower, diff, operator.add, 0), cost=costs.EXP)


@lowers(lrn_backward)
def _lrn_backward(lower: Lowering, params: LRNParams, src: View, diff: View) -> View:
    require(params.alg == "across_channels")
    src, diff = _rows(lower, params.axis, src, diff)
    channels = src.shape[1]
    radius = min((params.local_size - 1) // 2, channels - 1)
    require(2 * radius < _MOST_UNROLLED)

    def window_sums(x: View) -> View:
        padded = lower.pad(x, [(0, 0), (radius, radius), (0, 0)], 0)
        return _total(lower, [padded.narrow(1, at, channels) for at in range(2 * radius + 1)])

    def scaled(k: Kernel, diff: Value, base: Value) -> Value:
        return diff * vector.exp(vector.log(base) * -params.beta)

    alpha = params.alpha / params.local_size
    squares = window_sums(lower.map(lambda k, x: x * x, F32, src))
    base = lower.map(lambda k, total: total * alpha + params.k, F32, squares)
    direct = lower.map(scaled, F32, diff, base, cost=costs.TRANSCENDENTAL + costs.EXP)
    shared = window_sums(lower.map(lambda k, d, x, base: d * x / base, F32, direct, src, base))
    factor = 2 * alpha * params.beta
    return lower.map(lambda k, d, x, total: d - x * factor * total, F32, direct, src, shared)


def _total(lower: Lowering, terms: list[View]) -> View:
    return lower.map(
        lambda k, *xs: functools.reduce(operator.add, xs), F32, *terms, cost=len(terms)
    )


def _sum_of_parts(lower: Lowering, sums: View) -> View:
    return _total(lower, [sums.narrow(0, part, 1) for part in range(sums.shape[0])])


def _patches(planes: View, window: Window) -> tuple[View, list[int]]:
    """Where each patch starts in a frame's planes, and how far from there each of its taps lies."""
    assume.dense(planes, first_axis=3)
    batch, _, phases, _, _ = planes.shape
    image, row, plane, pixel, _ = planes.strides
    strides = (image, row * window.stride[0], pixel * (window.stride[1] // phases))
    rows, columns = (range(0, n * gap, gap) for n, gap in zip(window.size, window.dilation))
    taps = [y * row + x % phases * plane + x // phases * pixel for y in rows for x in columns]
    return replace(planes, shape=(batch, *window.output), strides=strides), taps


def _in_long_lines(patches: View, diff: View) -> tuple[View, View]:
    """Where pixels are evenly spaced through all images, lines can be as long as suits the loop."""
    count = patches.size
    width = max(n for n in range(1, _LONGEST_LINE + 1) if count % n == 0)
    lines = (1, count // width, width)
    joined = patches.reshape(lines), diff.reshape((*lines, diff.shape[-1]))
    return (joined[0], joined[1]) if joined[0] and joined[1] else (patches, diff)


@lowers(backward.conv_backward_weights)
def _conv_backward_weights(lower: Lowering, params: BackwardParams, src: View, diff: View) -> View:
    window, lanes, filters = params.window, lower.isa.lanes, diff.shape[-1]
    patches, runs = _patches(lower.framed(src, window.padding, padded_extent(window), 0), window)
    patches, diff = _in_long_lines(patches, lower.dense(diff, first_axis=2))
    run = src.shape[-1]
    if window.dilation[1] == 1:  # The taps of a row adjoin.
        runs, run = runs[:: window.size[1]], run * window.size[1]
    offsets = [start + at for start in runs for at in range(0, run, lanes)]
    tile = DenseTile.best(lower.isa, filters, len(offsets))
    offsets += offsets[-1:] * (-len(offsets) % tile.registers)
    parts, rows = weight_gradients.part_count(diff), filters + -filters % tile.filters
    sums = lower.new(F32, (parts, rows, len(offsets), lanes))
    kernel = functools.partial(weight_gradients.dense_sums, tile, offsets)
    lower.routine(kernel, [patches, diff], [sums])
    strides = (*sums.strides[:2], ceil_div(run, lanes) * lanes, 1)
    return _sum_of_parts(
        lower, replace(sums, shape=(parts, filters, len(runs), run), strides=strides)
    )


@lowers(backward.depthwise_backward_weights)
def _depthwise_backward_weights(
    lower: Lowering, params: BackwardParams, src: View, diff: View
) -> View:
    window, lanes = params.window, lower.isa.lanes
    require(math.prod(window.size) <= _MOST_UNROLLED)
    # This is the frame that the forward convolution has made.
    planes = lower.framed(src, window.padding, padded_extent(window), 0, window.stride[1])
    (patches, taps), diff = _patches(planes, window), lower.dense(diff, first_axis=2)
    batch, height, width, channels = diff.shape
    # Where the channels would not fill their registers, neighbouring pixels become one.
    counts = [n for n in range(1, lanes + 1) if width % n == 0]
    joined = min(counts, key=lambda n: ceil_div(n * channels, lanes) / n)
    patches = patches.narrow(2, 0, width // joined, joined)
    diff = diff.regrouped(batch, height, width // joined, joined * channels)
    parts = weight_gradients.part_count(diff)
    sums = lower.new(F32, (parts, len(taps), ceil_div(joined * channels, lanes) * lanes))
    lower.routine(functools.partial(weight_gradients.depthwise_sums, taps), [patches, diff], [sums])
    by_pixel = [sums.narrow(2, pixel * channels, channels) for pixel in range(joined)]
    return _total(lower, [x.narrow(0, part, 1) for x in by_pixel for part in range(parts)])


@lowers(backward.depthwise_backward_data)
def _depthwise_backward_data(
    lower: Lowering, params: BackwardParams, weights: View, diff: View
) -> View:
    """One Map over [image, y, its phase, x, its phase, channel], which fuses with what follows.

    Along an axis, position i * stride + phase gets diff[i - shift] times the weight in cell
    padding + phase + shift * stride, for a few shifts. The weights are padded with zeros to fit.
    """
    window, (batch, *_, channels) = params.window, diff.shape
    require(window.dilation == (1, 1))
    axes = list(zip(window.size, window.stride, window.padding))
    shifts = [
        range(-ceil_div(before, step), (size - 1 - before) // step + 1)
        for size, step, before in axes
    ]
    require(math.prod(map(len, shifts)) <= _MOST_UNROLLED)
    widths = [
        (-before - own.start * step, own.stop * step + before - size)
        for own, (size, step, before) in zip(shifts, axes)
    ]
    (rows, columns), (down, across) = map(ceil_div, params.space, window.stride), window.stride
    weights = lower.dense(lower.pad(weights, [(0, 0), *widths, (0, 0)], 0))
    extent = (rows + len(shifts[0]) - 1, columns + len(shifts[1]) - 1)
    planes = lower.framed(diff, (shifts[0][-1], shifts[1][-1]), extent, 0)
    operands = []
    for y, x in itertools.product(*(range(len(own)) for own in shifts)):
        moved = planes.narrow(1, len(shifts[0]) - 1 - y, rows)
        moved = moved.narrow(3, len(shifts[1]) - 1 - x, columns)
        cells = weights.narrow(1, y * down, down).narrow(2, x * across, across)
        operands.append(moved.regrouped(batch, rows, 1, columns, 1, channels))
        operands.append(cells.regrouped(1, 1, down, 1, across, channels))

    def dot(k: Kernel, *values: Value) -> Value:
        total = values[0] * values[1]
        for value, weight in zip(values[2::2], values[3::2]):
            total = value.multiply_add(weight, total)
        return total

    whole = lower.map(dot, F32, *operands, cost=len(operands))
    whole = whole.regrouped(batch, rows * down, columns * across, channels)
    return whole.narrow(1, 0, params.space[0]).narrow(2, 0, params.space[1])


@lowers(backward.max_pool_backward)
def _max_pool_backward(lower: Lowering, params: BackwardParams, src: View, diff: View) -> View:
    window = params.window
    planes = lower.framed(src, window.padding, padded_extent(window), -math.inf)
    batch, rows, _, columns, channels = planes.shape
    images = planes.regrouped(batch, rows, columns, channels)
    (top, left), (height, width) = window.padding, params.space
    result = lower.new(F32, (batch, max(rows, top + height), max(columns, left + width), channels))
    kernel = functools.partial(scatter.max_pool_backward, window)
    lower.routine(kernel, [images, lower.dense(diff, first_axis=2)], [result])
    return result.narrow(1, top, height).narrow(2, left, width)
