"""The backward passes of sliding windows that no forward kernel computes quickly.

As in oneDNN, `diff_dst` is the gradient of a forward result. Arrays are [batch, y, x, channel].
"""

from __future__ import annotations

import numpy as np

from qrt.cker.nn.window import Window
from qrt.on_demand import dataclass


@dataclass(frozen=True, eq=False)
class BackwardParams:
    """Of the forward operator, which slides `window` over `space`."""

    window: Window
    space: tuple[int, ...]


def conv_backward_weights(
    params: BackwardParams, src: np.ndarray, diff_dst: np.ndarray
) -> np.ndarray:
    """[output channel, y, x, input channel], for a convolution with one group."""
    result = np.zeros((diff_dst.shape[-1], *params.window.size, src.shape[-1]), src.dtype)
    pixel_axes = (0, 1, 2)
    for tap in params.window.taps(params.space):
        sums = np.tensordot(diff_dst[tap.outputs], src[tap.inputs], (pixel_axes, pixel_axes))
        result[:, tap.cell[0], tap.cell[1]] = sums
    return result


def depthwise_backward_weights(
    params: BackwardParams, src: np.ndarray, diff_dst: np.ndarray
) -> np.ndarray:
    """[1, y, x, channel], for a depth multiplier of one."""
    result = np.zeros((1, *params.window.size, src.shape[-1]), src.dtype)
    for tap in params.window.taps(params.space):
        result[0][tap.cell] = np.einsum("nyxc,nyxc->c", diff_dst[tap.outputs], src[tap.inputs])
    return result


def depthwise_backward_data(
    params: BackwardParams, weights: np.ndarray, diff_dst: np.ndarray
) -> np.ndarray:
    """The gradient of the source, for a depth multiplier of one."""
    result = np.zeros((len(diff_dst), *params.space, weights.shape[-1]), weights.dtype)
    for tap in params.window.taps(params.space):
        result[tap.inputs] += diff_dst[tap.outputs] * weights[0][tap.cell]
    return result


def max_pool_backward(params: BackwardParams, src: np.ndarray, diff_dst: np.ndarray) -> np.ndarray:
    """Each window's gradient goes to the first of its largest values, in row-major order."""
    taps = list(params.window.taps(params.space))
    peaks, winners = np.full_like(diff_dst, -np.inf), np.full(diff_dst.shape, -1, np.int32)
    for number, tap in enumerate(taps):
        is_larger = src[tap.inputs] > peaks[tap.outputs]
        np.copyto(peaks[tap.outputs], src[tap.inputs], where=is_larger)
        np.copyto(winners[tap.outputs], number, where=is_larger)
    result = np.zeros_like(src)
    for number, tap in enumerate(taps):
        result[tap.inputs] += np.where(winners[tap.outputs] == number, diff_dst[tap.outputs], 0)
    return result
