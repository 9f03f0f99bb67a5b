"""3-D convolutions, as 2-D ones over planes whose neighbours in depth are stacked as channels."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from qrt.cker.nn import convolution
from qrt.cker.nn.convolution import ConvParams, TransposeConvParams
from qrt.cker.nn.window import Window
from qrt.compiler.lowering.context import Lowering
from qrt.compiler.lowering.rules import RULES, constant, lowers, require
from qrt.compiler.memory.views import View
from qrt.graph.extents import capacity, maximum

_MOST_WEIGHT_GROWTH = 64  # from the zeros that fill a transposed convolution's filters


@lowers(convolution.conv_3d, live=True)
def _conv_3d(
    lower: Lowering, params: ConvParams, x: View, weights: View, bias: View | None
) -> View:
    """The stacked copy costs one pass for each tap in depth, and lets Winograd's kernel apply."""
    require(params.groups == 1)
    window, (batch, depth, height, width, channels) = params.window, x.shape
    taps, before, planes = window.size[0], window.padding[0], window.output[0]
    after = maximum((planes - 1) * window.stride[0] + window.reach[0] - before - depth, 0)
    # Otherwise a huge dilation makes it nearly all padding.
    require(capacity(before + after) <= taps * capacity(depth))
    x = lower.pad(x, [(0, 0), (before, after), (0, 0), (0, 0), (0, 0)], 0)
    image, plane, row, pixel, channel = x.strides
    stacked = replace(
        x,
        shape=(batch, planes, height, width, taps, channels),
        strides=(image, plane * window.stride[0], row, pixel, plane * window.dilation[0], channel),
    )
    images = lower.reshape(lower.fitted(stacked), batch * planes, height, width, taps * channels)

    filters = weights.shape[-1]
    by_filter = constant(weights).transpose(4, 1, 2, 0, 3).reshape(filters, *window.size[1:], -1)
    in_plane = Window(
        window.size[1:],
        window.stride[1:],
        window.dilation[1:],
        window.padding[1:],
        window.output[1:],
    )
    planar = replace(params, window=in_plane)
    with lower.making(replace(lower.output, shape=(batch * planes, *in_plane.output, filters))):
        result = RULES[convolution.conv](lower, planar, images, View.of(by_filter), bias)
    assert isinstance(result, View)
    return result


@lowers(convolution.transpose_conv_3d)
def _transpose_conv_3d(
    lower: Lowering, params: TransposeConvParams, x: View, weights: View, bias: View | None
) -> View:
    """A plain convolution with filters for each phase of the strides, then depth to space."""
    window, batch, filters = params.window, x.shape[0], weights.shape[3]
    strides, phases = window.stride, math.prod(window.stride)
    by_phase = _filters_by_phase(window, constant(weights))
    taps, ones = by_phase.shape[:3], (1, 1, 1)
    counts = tuple(
        (size + before - 1) // stride + 1
        for size, before, stride in zip(params.space, window.padding, strides)
    )
    plain = Window(taps, ones, ones, tuple(count - 1 for count in taps), counts)
    bias = bias and View.of(np.tile(constant(bias).ravel(), phases))
    result = _conv_3d(lower, ConvParams(plain, 1, params.arithmetic), x, View.of(by_phase), bias)

    interleaved = lower.reshape(result, batch, *counts, *strides, filters)
    interleaved = interleaved.transpose((0, 1, 4, 2, 5, 3, 6, 7))
    uncropped = (count * stride for count, stride in zip(counts, strides))
    result = lower.reshape(interleaved, batch, *uncropped, filters)
    for axis, (before, size) in enumerate(zip(window.padding, params.space), 1):
        result = result.narrow(axis, before, size)
    return result


def _filters_by_phase(window: Window, weights: np.ndarray) -> np.ndarray:
    """From [*size, filter, channel] to [*taps, channel, phase * filter].

    On each axis, output q * stride + phase is the sum of input q - tap times the weight at
    tap * stride + phase. Dilation, and the rest of a last stride, are filled with zeros.
    """
    taps = [math.ceil(reach / stride) for reach, stride in zip(window.reach, window.stride)]
    require(math.prod([*taps, *window.stride]) <= _MOST_WEIGHT_GROWTH * math.prod(window.size))
    filters, channels = weights.shape[3:]
    spread = np.zeros((*np.multiply(taps, window.stride), filters, channels), weights.dtype)
    spread[tuple(map(slice, (0, 0, 0), window.reach, window.dilation))] = weights
    split = spread.reshape(
        *(n for pair in zip(taps, window.stride) for n in pair), filters, channels
    )
    return split.transpose(0, 2, 4, 7, 1, 3, 5, 6)[::-1, ::-1, ::-1].reshape(*taps, channels, -1)
