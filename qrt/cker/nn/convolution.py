"""Convolutions over any number of spatial axes, on arrays laid out [batch, *space, channels]."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from qrt.cker.arithmetic.hybrid import row_range
from qrt.cker.arithmetic.products import Arithmetic, HybridArithmetic, Product, Sums
from qrt.cker.bands import Band, in_bands
from qrt.cker.nn.window import Window, extents
from qrt.on_demand import dataclass

# Taps are gathered into patches of about this many values: enough for BLAS to run well, while the
# memory that a large window takes stays bounded.
PATCH_DEPTH = 256


@dataclass(frozen=True, eq=False)
class ConvParams:
    window: Window
    groups: int  # for a depthwise convolution, the input's channels
    arithmetic: Arithmetic
    scales_each_pixel: bool = False  # of a hybrid input, where each result reads only its own pixel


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
    depth = weights.shape[-1]
    patch = min(math.prod(params.window.size) * depth, PATCH_DEPTH) * params.groups
    sums = partial(_gather, params.groups)
    return _forward(params, sums, depth, max(patch, len(weights)), x, weights, bias)


def depthwise_conv(
    params: ConvParams, x: np.ndarray, weights: np.ndarray, bias: np.ndarray | None
) -> np.ndarray:
    """Weights are [1, *size, output channels]. Each input channel feeds neighbouring outputs."""
    return _forward(params, _gather_by_channel, 1, weights.shape[-1], x, weights, bias)


def transpose_conv(
    params: TransposeConvParams, x: np.ndarray, weights: np.ndarray, bias: np.ndarray | None
) -> np.ndarray:
    """Weights are [output channels, *size, input channels]."""
    window = params.window
    multiply = _band_product(params, weights.shape[-1], x, weights, bias)

    def compute(band: Band) -> np.ndarray:
        images, written = band[0], band[1:]
        read = window.outputs_of(written)
        sums = partial(_scatter, window.between(written, read), extents(written))
        return multiply(sums, (images, *read))

    values_each = max(len(weights), x.shape[-1] // math.prod(window.stride))
    return in_bands(compute, (len(x), *params.space), values_each)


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


def _forward(
    params: ConvParams,
    gather: Callable[[Window, np.ndarray, np.ndarray], np.ndarray],
    channels: int,
    values_each: int,
    x: np.ndarray,
    weights: np.ndarray,
    bias: np.ndarray | None,
) -> np.ndarray:
    """Each filter reads `channels`, and `gather` holds `values_each` for an output pixel."""
    window = params.window
    multiply = _band_product(params, channels, x, weights, bias, params.scales_each_pixel)

    def compute(band: Band) -> np.ndarray:
        images, written = band[0], band[1:]
        read = window.inputs_of(written, x.shape[1:-1])
        return multiply(partial(gather, window.between(read, written)), (images, *read))

    inputs_each = x.shape[-1] * math.prod(map(min, window.stride, x.shape[1:-1]))
    return in_bands(compute, (len(x), *window.output), max(values_each, inputs_each))


def _band_product(
    params: ConvParams | TransposeConvParams,
    channels: int,
    x: np.ndarray,
    weights: np.ndarray,
    bias: np.ndarray | None,
    scales_each_pixel: bool = False,
) -> Callable[[Sums, Band], np.ndarray]:
    """The arithmetic on a band of x. A hybrid one's scale is for a pixel or for a whole image."""
    arithmetic, depth = params.arithmetic, math.prod(params.window.size) * channels
    span = None
    if isinstance(arithmetic, HybridArithmetic) and not scales_each_pixel:
        span = row_range(x, tuple(range(1, x.ndim)))

    def multiply(sums: Sums, band: Band) -> np.ndarray:
        images = band[0]
        own_span = span and (span[0][images], span[1][images])
        return arithmetic(Product(sums, depth, own_span), x[band], weights, bias)

    return multiply


def _gather(groups: int, window: Window, x: np.ndarray, weights: np.ndarray) -> np.ndarray:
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
