"""Normalizations by moments, over a whole axis or over a window of channels."""

from __future__ import annotations

import functools
import math
import operator

import numpy as np

from qrt.cker.lrn import LRNParams, lrn
from qrt.cker.nn import normalization
from qrt.compiler.ir import costs, functions
from qrt.compiler.ir.expression import apply
from qrt.compiler.ir.kernel import Kernel
from qrt.compiler.ir.values import F32, F64, Value
from qrt.compiler.lowering.context import Lowering
from qrt.compiler.lowering.reductions import around_axes, fold
from qrt.compiler.lowering.rules import lowers, require
from qrt.compiler.memory.views import View

_MOST_WINDOW_CHANNELS = 33  # since the code is unrolled over them


def _centred(x: Value, mean: Value) -> Value:
    return x.astype(F64) - mean


def _inverse_deviation(lower: Lowering, x: View, mean: View, epsilon: float) -> View:
    """Along `count` in [*outer, count, inner]. Like cker, it works in float64."""

    def square(k: Kernel, x: Value, mean: Value) -> Value:
        centred = _centred(x, mean)
        return centred * centred

    def inverse(k: Kernel, squares: Value) -> Value:
        return 1 / (squares / x.shape[-2] + epsilon).apply("sqrt")

    squares = fold(lower, apply(square, F64, *lower.broadcast(x, mean)), operator.add, 0)
    return lower.map(inverse, F64, squares, cost=2 * costs.DIVIDE)


@lowers(normalization.rms_norm, live=True)
def _rms_norm(lower: Lowering, params: normalization.NormParams, x: View, gamma: View) -> View:
    def normalize(k: Kernel, x: Value, factor: Value, gamma: Value) -> Value:
        return x * factor.astype(F32) * gamma

    x = around_axes(lower, x, (len(x.shape) - 1,))
    factors = _inverse_deviation(lower, x, View.of(np.zeros((), F64)), params.epsilon)
    return lower.map(normalize, F32, x, factors, lower.reshape(gamma, -1, 1))


@lowers(normalization.instance_norm, live=True)
def _instance_norm(
    lower: Lowering, params: normalization.NormParams, x: View, gamma: View, beta: View
) -> View:
    def normalize(
        k: Kernel, x: Value, mean: Value, factor: Value, gamma: Value, beta: Value
    ) -> Value:
        normal = (_centred(x, mean) * factor).astype(F32)
        return normal.multiply_add(gamma, beta).clamp(params.low, params.high)

    batch, channels = x.shape[0], x.shape[params.channel_axis]
    per_channel: tuple[int, ...]
    if params.channel_axis % len(x.shape) == len(x.shape) - 1:
        pixels = lower.streamable(lower.reshape(x, batch, -1, channels))
        per_channel, layout = (-1,), (batch, -1, channels)
    else:
        pixels = lower.streamable(lower.reshape(x, batch * channels, -1, 1))
        per_channel, layout = (-1, 1), (batch, channels, -1)
    totals = fold(lower, apply(lambda k, x: x.astype(F64), F64, pixels), operator.add, 0)
    mean = lower.map(lambda k, total: total / pixels.shape[1], F64, totals)
    factors = _inverse_deviation(lower, pixels, mean, params.epsilon)
    operands = [lower.reshape(view, *layout) for view in (pixels, mean, factors)]
    operands += [lower.reshape(view, *per_channel) for view in (gamma, beta)]
    return lower.map(normalize, F32, *operands, cost=costs.QUANTIZE)


@lowers(lrn, live=True)
def _lrn(lower: Lowering, params: LRNParams, x: View) -> View:
    """The sum over a window of channels is that of shifted views of the padded squares."""
    axis = params.axis % len(x.shape)
    channels = int(x.shape[axis])
    radius = min((params.local_size - 1) // 2, channels - 1)
    size = 2 * radius + 1
    require(params.alg == "across_channels" and size <= _MOST_WINDOW_CHANNELS)
    require(math.isfinite(params.beta))

    def normalize(k: Kernel, x: Value, *squares: Value) -> Value:
        mean = functools.reduce(operator.add, squares) / params.local_size
        return x * functions.power(mean * params.alpha + params.k, -params.beta)

    widths = [(radius, radius) if at == axis else (0, 0) for at in range(len(x.shape))]
    squares = lower.pad(lower.map(lambda k, x: x * x, F32, x), widths, 0)
    window = (squares.narrow(axis, start, channels) for start in range(size))
    return lower.map(normalize, F32, x, *window, cost=size + 2 * costs.TRANSCENDENTAL)
