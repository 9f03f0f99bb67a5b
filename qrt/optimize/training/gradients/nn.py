"""Products, pools, softmax, LRN and recurrences."""

from __future__ import annotations

import numpy as np

from qrt.backend_cpu.registry import INTERNAL
from qrt.cker.nn.backward import BackwardParams
from qrt.cker.nn.window import Window
from qrt.optimize.training.convolutions import convolve, convolve_transposed, depthwise_transposed
from qrt.optimize.training.gradients.rules import Gradients, gradient
from qrt.optimize.training.trace import F32, Applied, Symbol, concatenate, split


def _by_channel(dy: Symbol) -> Symbol:
    """The gradient of a bias."""
    return dy.sum_to(dy.shape[-1:])


def _filters(x: Symbol, dy: Symbol, window: Window) -> Symbol:
    """The gradient of a convolution's weights, for one group."""
    return x.trace.internal("conv_backward_weights", BackwardParams(window, x.shape[1:3]), x, dy)


@gradient("CONV_2D")
def _conv(op: Applied, dy: Symbol) -> Gradients:
    x, window, groups = op.input(), op.params.window, op.params.groups
    sources, diffs = (split(whole, [whole.shape[3] // groups] * groups, 3) for whole in (x, dy))
    return [
        convolve_transposed(dy, op.input(1), window, x.shape[1:3], groups),
        concatenate([_filters(source, diff, window) for source, diff in zip(sources, diffs)]),
        _by_channel(dy),
    ]


@gradient("DEPTHWISE_CONV_2D")
def _depthwise_conv(op: Applied, dy: Symbol) -> Gradients:
    x, window = op.input(), op.params.window
    return [
        depthwise_transposed(dy, op.input(1), window, x.shape[1:3]),
        x.trace.internal("depthwise_backward_weights", BackwardParams(window, x.shape[1:3]), x, dy),
        _by_channel(dy),
    ]


@gradient("TRANSPOSE_CONV")
def _transpose_conv(op: Applied, dy: Symbol) -> Gradients:
    weights, x, window = op.input(1), op.input(2), op.params.window
    return [
        None,
        _filters(dy, x, window).transpose(3, 1, 2, 0),
        convolve("CONV_2D", dy, weights.transpose(3, 1, 2, 0), window),
    ]


@gradient("FULLY_CONNECTED")
def _fully_connected(op: Applied, dy: Symbol) -> Gradients:
    """Of [row, depth]. The weights' gradient is that of a pointwise convolution of one line."""
    x, weights = op.input(0), op.input(1)
    pointwise = Window((1, 1), (1, 1), (1, 1), (0, 0), (1, x.shape[0]))
    line, diff_line = (rows.reshape(1, 1, *rows.shape) for rows in (x, dy))
    return [
        dy.apply("FULLY_CONNECTED", weights.transpose(1, 0), None),
        _filters(line, diff_line, pointwise).reshape(*weights.shape),
        _by_channel(dy),
    ]


@gradient("BATCH_MATMUL")
def _batch_matmul(op: Applied, dy: Symbol) -> Gradients:
    def product(a: Symbol, adj_a: bool, b: Symbol, adj_b: bool, *, adjoint: bool) -> Symbol:
        if adjoint:  # (ab)' = b'a'
            a, adj_a, b, adj_b = b, not adj_b, a, not adj_a
        return a.apply("BATCH_MATMUL", b, adj_x=adj_a, adj_y=adj_b)

    x, y, adj_x, adj_y = op.input(0), op.input(1), op.params.adj_x, op.params.adj_y
    return [
        product(dy, False, y, not adj_y, adjoint=adj_x).sum_to(x.shape),
        product(x, not adj_x, dy, False, adjoint=adj_y).sum_to(y.shape),
    ]


@gradient("AVERAGE_POOL_2D")
def _average_pool(op: Applied, dy: Symbol) -> Gradients:
    """The adjoint of a depthwise sum, and of a division by the cells that lie inside the image."""
    x, window = op.input(), op.params.window
    counts = np.zeros((1, *window.output, 1), F32)
    for tap in window.taps(x.shape[1:3]):
        counts[tap.outputs] += 1
    ones = x.trace.constant(np.ones((1, *window.size, x.shape[3]), F32))
    return [depthwise_transposed(dy / counts, ones, window, x.shape[1:3])]


@gradient("MAX_POOL_2D")
def _max_pool(op: Applied, dy: Symbol) -> Gradients:
    params = BackwardParams(op.params.window, op.input().shape[1:3])
    return [dy.trace.internal("max_pool_backward", params, op.input(), dy)]


@gradient("SOFTMAX", "LOG_SOFTMAX")
def _softmax(op: Applied, dy: Symbol) -> Gradients:
    return [dy.trace.internal(f"{op.name.lower()}_backward", op.params, op.output, dy)]


@gradient("LOCAL_RESPONSE_NORMALIZATION")
def _lrn(op: Applied, dy: Symbol) -> Gradients:
    return [dy.trace.internal("lrn_backward", op.params, op.input(), dy)]


@gradient(INTERNAL + "recurrence")
def _recurrence(op: Applied, dy: Symbol) -> Gradients:
    dtypes = [F32 for operand in op.inputs if operand]
    name = INTERNAL + "recurrence_backward"
    diffs = iter(dy.trace.apply_many(name, [*op.inputs, dy], dtypes, params=op.params))
    return [operand and next(diffs) for operand in op.inputs]
