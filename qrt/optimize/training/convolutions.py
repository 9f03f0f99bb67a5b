"""Convolutions with any window, and their adjoints, in the format's own operators.

Weights are [filter, y, x, input channel of its group], or [1, y, x, channel] where depthwise.
"""

from __future__ import annotations

from typing import Any

from qrt.cker.nn.backward import BackwardParams
from qrt.cker.nn.window import Window
from qrt.graph import Shape
from qrt.optimize.training.trace import Symbol

_WHOLE, _REVERSED = slice(None), slice(None, None, -1)


def convolve(
    name: str,
    x: Symbol,
    weights: Symbol,
    window: Window,
    bias: Symbol | None = None,
    **options: Any,
) -> Symbol:
    """`name` is CONV_2D or DEPTHWISE_CONV_2D."""
    padding = _padding_name(window, x.shape[1:3])
    if padding is None:
        x = x.pad([(0, 0), *_borders(window, x.shape[1:3]), (0, 0)])
    options |= _strides(window) | {"padding": padding or "VALID"}
    options["dilation_h_factor"], options["dilation_w_factor"] = window.dilation
    return x.apply(name, weights, bias, **options)


def convolve_transposed(
    y: Symbol, weights: Symbol, window: Window, space: Shape, groups: int = 1
) -> Symbol:
    """The adjoint of the CONV_2D that slides `window` over `space`."""
    filters, *size, depth = weights.shape
    by_group = weights.reshape(groups, filters // groups, *size, depth)
    swapped = by_group.transpose(0, 4, 2, 3, 1).reshape(groups * depth, *size, -1)
    if window.stride == (1, 1) or window.dilation != (1, 1) or groups > 1:
        return _by_flipped_weights("CONV_2D", y, swapped, window, space)
    if window.size == (1, 1):  # which reaches one pixel of each stride
        dense = Window((1, 1), (1, 1), (1, 1), (0, 0), window.output)
        piece = (_WHOLE, *(slice(0, None, step) for step in window.stride))
        return convolve("CONV_2D", y, swapped, dense).spread(piece, (y.shape[0], *space, depth))
    padding = _padding_name(window, space)
    shape = (y.shape[0], *(space if padding else _extent(window)), depth)
    options = _strides(window) | {"padding": padding or "VALID"}
    x = y.trace.apply("TRANSPOSE_CONV", shape, swapped, y, **options)
    crops = [(-before, -after) for before, after in _borders(window, space)]
    return x if padding else x.pad([(0, 0), *crops, (0, 0)])


def depthwise_transposed(y: Symbol, weights: Symbol, window: Window, space: Shape) -> Symbol:
    """The adjoint of a DEPTHWISE_CONV_2D whose depth multiplier is one."""
    if window.stride == (1, 1) or window.dilation != (1, 1):
        return _by_flipped_weights("DEPTHWISE_CONV_2D", y, weights, window, space)
    return y.trace.internal("depthwise_backward_data", BackwardParams(window, space), weights, y)


def _by_flipped_weights(
    name: str, y: Symbol, weights: Symbol, window: Window, space: Shape
) -> Symbol:
    """With zeros between y's pixels where there is a stride, an adjoint is a convolution too."""
    sizes = [(count - 1) * step + 1 for count, step in zip(window.output, window.stride)]
    piece = (_WHOLE, *(slice(0, None, step) for step in window.stride))
    y = y.spread(piece, (y.shape[0], *sizes, y.shape[3]))
    padding = tuple(reach - 1 - before for reach, before in zip(_reach(window), window.padding))
    flipped = Window(window.size, (1, 1), window.dilation, padding, space)
    return convolve(name, y, weights[_WHOLE, _REVERSED, _REVERSED], flipped)


def _padding_name(window: Window, space: Shape) -> str | None:
    """None if neither of the format's two paddings gives this window."""
    for name in ("VALID", "SAME"):
        fits = name == "SAME" or all(reach <= size for reach, size in zip(_reach(window), space))
        named = Window.over(space, window.size, window.stride, window.dilation, same=name == "SAME")
        if fits and named == window:
            return name
    return None


def _strides(window: Window) -> dict[str, Any]:
    return {"stride_h": window.stride[0], "stride_w": window.stride[1]}


def _reach(window: Window) -> list[int]:
    return [(size - 1) * gap + 1 for size, gap in zip(window.size, window.dilation)]


def _extent(window: Window) -> list[int]:
    """What all the windows cover, with the padding."""
    axes = zip(window.output, window.stride, _reach(window))
    return [(count - 1) * step + reach for count, step, reach in axes]


def _borders(window: Window, space: Shape) -> list[tuple[int, int]]:
    """The padding before and after each axis. It is negative where no window reaches the end."""
    axes = zip(window.padding, _extent(window), space)
    return [(before, extent - before - size) for before, extent, size in axes]
