"""Convolutions over any number of spatial axes, on arrays laid out [batch, *space, channels]."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from qrt.cker.arithmetic.products import Arithmetic, Product
from qrt.cker.nn.window import Window

# Taps are gathered into patches of about this many values: enough for BLAS to run well, while the
# memory that a large window takes stays bounded.
PATCH_DEPTH = 256


@dataclass(frozen=True, eq=False)
class ConvParams:
    window: Window
    groups: int  # for a depthwise convolution, the input's channels
    arithmetic: Arithmetic


@dataclass(frozen=True, eq=False)
class TransposeConvParams:
    """The adjoint of the convolution that slides `window` over `space`."""

    window: Window  # so its `output` is this operator's input size
    space: tuple[int, ...]  # and this is this operator's output size
    arithmetic: Arithmetic


def conv(
    params: ConvParams, x: np.ndarray, weights: np.ndarray, bias: np.ndarray | None
) -> np.ndarray:
    """Weights are [output channels, *size, input channels of one group]."""
    sums = partial(_gather, params.window, params.groups)
    return params.arithmetic(_product(sums, params.window, weights.shape[-1]), x, weights, bias)


def depthwise_conv(
    params: ConvParams, x: np.ndarray, weights: np.ndarray, bias: np.ndarray | None
) -> np.ndarray:
    """Weights are [1, *size, output channels]. Each input channel feeds neighbouring outputs."""
    sums = partial(_gather_by_channel, params.window)
    return params.arithmetic(_product(sums, params.window, 1), x, weights, bias)


def transpose_conv(
    params: TransposeConvParams, x: np.ndarray, weights: np.ndarray, bias: np.ndarray | None
) -> np.ndarray:
    """Weights are [output channels, *size, input channels]."""
    sums = partial(_scatter, params.window, params.space)
    return params.arithmetic(_product(sums, params.window, weights.shape[-1]), x, weights, bias)


def conv_3d(
    params: ConvParams, x: np.ndarray, weights: np.ndarray, bias: np.ndarray | None
) -> np.ndarray:
    """Weights are [*size, input channels, output channels]."""
    return conv(params, x, np.moveaxis(weights, -1, 0), bias)


def transpose_conv_3d(
    params: TransposeConvParams, x: np.ndarray, weights: np.ndarray, bias: np.ndarray | None
) -> np.ndarray:
    """Weights are [*size, output channels, input channels]."""
    return transpose_conv(params, x, np.moveaxis(weights, -2, 0), bias)


def _product(
    sums: Callable[[np.ndarray, np.ndarray], np.ndarray], window: Window, channels: int
) -> Product:
    whole_image = tuple(range(1, len(window.size) + 2))
    return Product(sums, math.prod(window.size) * channels, whole_image)


def _gather(window: Window, groups: int, x: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """For each group, a matrix product of the windows' patches with the weights."""
    filters, channels = len(weights), weights.shape[-1]
    pixels = (len(x), *window.output)
    if groups == 1 and set(window.size + window.stride) == {1}:
        return (x.reshape(-1, channels) @ weights.reshape(-1, channels).T).reshape(*pixels, filters)
    by_cell = np.moveaxis(weights, 0, -2)
    taps = list(window.taps(x.shape[1:-1]))
    x = np.moveaxis(x.reshape(*x.shape[:-1], groups, channels), -2, 0)
    sums = np.zeros((groups, math.prod(pixels), filters // groups), x.dtype)
    taps_per_patch = max(PATCH_DEPTH // channels, 1)
    for start in range(0, len(taps), taps_per_patch):
        some = taps[start : start + taps_per_patch]
        patches = np.zeros((len(some), groups, *pixels, channels), x.dtype)
        for patch, tap in zip(patches, some):
            patch[(slice(None), *tap.outputs)] = x[(slice(None), *tap.inputs)]
        depth = len(some) * channels
        rows = np.moveaxis(patches, 0, -2).reshape(groups, -1, depth)
        columns = np.stack([by_cell[tap.cell] for tap in some], 1)
        sums += rows @ columns.reshape(groups, -1, depth).swapaxes(1, 2)
    return sums.swapaxes(0, 1).reshape(*pixels, filters)


def _gather_by_channel(window: Window, x: np.ndarray, weights: np.ndarray) -> np.ndarray:
    channels = weights.shape[-1]
    if channels != x.shape[-1]:
        x = x.repeat(channels // x.shape[-1], -1)
    sums = np.zeros((len(x), *window.output, channels), x.dtype)
    for tap in window.taps(x.shape[1:-1]):
        sums[tap.outputs] += x[tap.inputs] * weights[0][tap.cell]
    return sums


def _scatter(
    window: Window, space: tuple[int, ...], x: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    sums = np.zeros((len(x), *space, len(weights)), x.dtype)
    by_cell = np.moveaxis(weights, 0, -1)
    for tap in window.taps(space):
        sums[tap.inputs] += np.tensordot(x[tap.outputs], by_cell[tap.cell], 1)
    return sums
