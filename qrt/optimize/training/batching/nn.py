"""Products, pools and normalizations."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator
from dataclasses import astuple

from qrt.backend_cpu.arithmetic.output_stage import ACTIVATION_RANGES
from qrt.cker.lrn import lrn
from qrt.cker.nn import convolution, matmul, normalization, pool
from qrt.cker.nn.window import Window
from qrt.cker.softmax import log_softmax, softmax
from qrt.optimize.training.batching.rules import Call, batches, shared, stacked, with_rank
from qrt.optimize.training.convolutions import convolve, convolve_transposed
from qrt.optimize.training.trace import Symbol

_WHOLE = slice(None)
_LEAST_SQUARED_NORM = 1e-12  # the square of L2_NORMALIZATION's least norm


def _vector(bias: Symbol | None) -> Symbol | None:
    return bias and shared(bias).reshape(-1)


def _finished(call: Call, y: Symbol, bias: Symbol | None) -> Symbol:
    """With the bias and the fused activation."""
    (activation,) = call.fused.values()
    y = y + _vector(bias) if bias else y
    return y.apply(activation) if activation in ACTIVATION_RANGES else y


def _depthwise(call: Call, x: Symbol, weights: Symbol, bias: Symbol | None) -> Symbol:
    """A depth multiplier repeats the input's channels."""
    *pixels, channels = x.shape
    repeated = x.reshape(*x.shape, 1).broadcast_to((*x.shape, weights.shape[3] // channels))
    x, window = repeated.reshape(*pixels, -1), call.params.window
    return convolve("DEPTHWISE_CONV_2D", x, weights, window, _vector(bias), **call.fused)


@batches(convolution.depthwise_conv)
def _depthwise_conv(call: Call, x: Symbol, weights: Symbol, bias: Symbol | None) -> Symbol:
    return _depthwise(call, stacked(x), shared(weights), bias)


@batches(convolution.conv)
def _conv(call: Call, x: Symbol, weights: Symbol, bias: Symbol | None) -> Symbol:
    x, weights = stacked(x), shared(weights)
    if call.params.groups == x.shape[3] > 1:
        return _depthwise(call, x, weights.transpose(3, 1, 2, 0), bias)
    return convolve("CONV_2D", x, weights, call.params.window, _vector(bias), **call.fused)


@batches(convolution.transpose_conv)
def _transpose_conv(call: Call, x: Symbol, weights: Symbol, bias: Symbol | None) -> Symbol:
    forward = shared(weights).transpose(3, 1, 2, 0)
    y = convolve_transposed(stacked(x), forward, call.params.window, call.params.space)
    return _finished(call, y, bias)


def _planes(window: Window, weights: Symbol, depth: int) -> Iterator[tuple[Symbol, slice, slice]]:
    """A window in three dimensions is a sum of flat ones, one for each cell of its depth.

    Gives each one's weights as [their last axis, y, x, the one before], its outputs and its inputs.
    """
    for cell, outputs, inputs in window.overlaps(0, depth):
        plane = weights[cell : cell + 1].reshape(*weights.shape[1:])
        yield plane.transpose(3, 0, 1, 2), outputs, inputs


def _flat(window: Window) -> Window:
    return Window(*(sizes[1:] for sizes in astuple(window)))


@batches(convolution.conv_3d)
def _conv_3d(call: Call, x: Symbol, weights: Symbol, bias: Symbol | None) -> Symbol:
    x, window = stacked(x), call.params.window
    shape = (x.shape[0], *call.shape[1:])
    terms = [
        convolve("CONV_2D", stacked(x[_WHOLE, inputs]), plane, _flat(window)).spread(
            (_WHOLE, outputs), shape
        )
        for plane, outputs, inputs in _planes(window, shared(weights), x.shape[1])
    ]
    return _finished(call, functools.reduce(operator.add, terms), bias)


@batches(convolution.transpose_conv_3d)
def _transpose_conv_3d(call: Call, x: Symbol, weights: Symbol, bias: Symbol | None) -> Symbol:
    x, window, (depth, *space) = stacked(x), call.params.window, call.params.space
    shape, terms = (x.shape[0], *call.shape[1:]), []
    for plane, outputs, inputs in _planes(window, shared(weights), depth):
        y = convolve_transposed(stacked(x[_WHOLE, outputs]), plane, _flat(window), tuple(space))
        terms.append(y.spread((_WHOLE, inputs), shape))
    return _finished(call, functools.reduce(operator.add, terms), bias)


def dense(x: Symbol, weights: Symbol, bias: Symbol | None = None, **options: str) -> Symbol:
    """The rows of x times [unit, depth]."""
    return x.reshape(-1, weights.shape[1]).apply("FULLY_CONNECTED", weights, bias, **options)


@batches(matmul.fully_connected)
def _fully_connected(call: Call, x: Symbol, weights: Symbol, bias: Symbol | None) -> Symbol:
    if weights.shape[0] == 1:
        return dense(x, shared(weights), _vector(bias), **call.fused)
    rows = x.reshape(x.shape[0], -1, weights.shape[-1])
    return _finished(call, rows.apply("BATCH_MATMUL", weights, adj_y=True), bias)


@batches(matmul.batch_matmul)
def _batch_matmul(call: Call, x: Symbol, y: Symbol) -> Symbol:
    adj_x, adj_y = call.params.adj_x, call.params.adj_y
    if y.size == y.shape[-2] * y.shape[-1] and not adj_x:
        matrix = y.reshape(*y.shape[-2:])
        return dense(x, matrix if adj_y else matrix.transpose(1, 0))
    x, y = (with_rank(operand, len(call.shape)) for operand in (x, y))
    return x.apply("BATCH_MATMUL", y, adj_x=adj_x, adj_y=adj_y)


@batches(pool.max_pool, pool.average_pool)
def _pool(call: Call, x: Symbol) -> Symbol:
    x, window = stacked(x), call.params.window
    is_global = (window.size, window.padding, window.output) == (x.shape[1:3], (0, 0), (1, 1))
    if is_global and call.operator.name == "AVERAGE_POOL_2D":
        return _finished(call, x.apply("MEAN", [1, 2], keep_dims=True), None)
    return x.apply(call.operator.name, **call.operator.options)


@batches(pool.l2_pool)
def _l2_pool(call: Call, x: Symbol) -> Symbol:
    options = {**call.operator.options, "fused_activation_function": "NONE"}
    means = stacked(x).apply("SQUARE").apply("AVERAGE_POOL_2D", **options)
    return _finished(call, means.maximum(_LEAST_SQUARED_NORM).apply("SQRT"), None)


@batches(softmax, log_softmax, lrn)
def _along_the_last_axis(call: Call, x: Symbol) -> Symbol:
    return x.apply(call.operator.name, **call.operator.options)


@batches(normalization.l2_normalize)
def _l2_normalize(call: Call, x: Symbol) -> Symbol:
    squares = x.apply("SQUARE").sum(len(x.shape) - 1)
    return x * squares.maximum(_LEAST_SQUARED_NORM).apply("RSQRT")
