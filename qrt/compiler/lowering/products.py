"""Convolutions and matrix products, each as strides for the Matmul kernel or one of its kin."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from qrt import on_demand
from qrt.cker.arithmetic.half import Half
from qrt.cker.arithmetic.products import (
    Arithmetic,
    FloatArithmetic,
    HybridArithmetic,
    IntegerArithmetic,
)
from qrt.cker.nn import convolution, matmul
from qrt.cker.nn.convolution import TransposeConvParams
from qrt.cker.nn.window import Window
from qrt.compiler.ir import assume
from qrt.compiler.ir.expression import Computed
from qrt.compiler.ir.loaded import Loaded
from qrt.compiler.ir.values import F32, I8, I16, I32
from qrt.compiler.kernels.matmul import Matmul, RowQuantization, Taps, takes_inner_products
from qrt.compiler.kernels.products import dot_for, weight_zero_point, zero_point_as_seen
from qrt.compiler.lowering.context import Lowering
from qrt.compiler.lowering.half import takes_half, within_range
from qrt.compiler.lowering.int16_matmul import int16_product
from qrt.compiler.lowering.reductions import fold, padded_extent, widened
from qrt.compiler.lowering.rules import lowers, require
from qrt.compiler.lowering.sparse import pruned_product
from qrt.compiler.memory.views import View, ceil_div
from qrt.graph import Shape
from qrt.graph.extents import capacity, is_live

if TYPE_CHECKING:
    from qrt.compiler.lowering import hybrid
else:
    hybrid = on_demand.Module("qrt.compiler.lowering.hybrid")

MOST_BYTE_TERMS = 2**15
"""Products of bytes that an int32 is sure to hold."""

_MOST_PHASES = 64  # of a transposed convolution's stride, each of which is a kernel


class Filters(NamedTuple):
    """A product's weights and bias. Either may be a constant, or computed during the run."""

    arithmetic: Arithmetic
    weights: View
    bias: View | None

    @classmethod
    def of(
        cls, lower: Lowering, arithmetic: Arithmetic, weights: View, bias: View | None
    ) -> Filters:
        require(weights.dtype.itemsize != 2)
        if isinstance(arithmetic, HybridArithmetic):
            require(not arithmetic.scaled_block_size)
            require(weights.dtype == I8 or weights.is_constant)
            if weights.dtype != I8:  # Early converters stored these signed bytes as uint8.
                weights = View.of(weights.values().view(I8))
        return cls(arithmetic, weights, bias and lower.dense(lower.reshape(bias, -1)))


def input_zero_point(arithmetic: Arithmetic) -> int:
    return arithmetic.input_zero_point if isinstance(arithmetic, IntegerArithmetic) else 0


def rearranged(lower: Lowering, view: View, *shape: int) -> View:
    """A reshape of weights, which is done while planning if they are constant."""
    if view.is_constant:
        return view.reshape(shape) or View.of(view.values().reshape(shape))
    return lower.reshape(view, *shape)


def _multiply(
    lower: Lowering,
    filters: Filters,
    source: View,
    runs: Sequence[int],
    rows: RowQuantization | None,
    result: View,
    window: Sequence[Taps] = (),
) -> None:
    """Add a Matmul. Weights broadcast to [*batch, channel, patch], a bias to [*batch, channel]."""
    arithmetic, weights, bias = filters
    batch, (channels, terms) = result.shape[:-3], weights.shape[-2:]
    is_int16 = source.dtype.itemsize == 2
    require(source.dtype.itemsize > 1 or capacity(terms) <= MOST_BYTE_TERMS)
    require(not is_live([terms]) or (len(runs) == 1 and not is_int16))
    if not weights.is_constant and not weights.is_contiguous_either_way:
        weights = lower.dense(weights)
    initial = None if weights.is_constant else _initial(lower, arithmetic, source, weights)
    require(weights.fits and source.fits)
    lower.add(
        Matmul(
            expression=Computed(result.dtype),
            destinations=[result],
            source=source,
            runs=runs,
            run=terms // len(runs),
            window=window,
            weights=weights.broadcast_to((*batch, channels, terms)),
            bias=bias and bias.broadcast_to((*batch, channels)),
            initial=initial and initial.broadcast_to((*batch, channels)),
            arithmetic=arithmetic,
            rows=rows and RowQuantization(*(view.broadcast_to(source.shape) for view in rows)),
        )
    )


def _initial(lower: Lowering, arithmetic: Arithmetic, source: View, weights: View) -> View | None:
    """`Accumulation.initial` of computed weights: minus their total times the input's zero."""
    if isinstance(arithmetic, FloatArithmetic):
        return None
    factor = 1  # A hybrid input's zero point comes later, row by row.
    if isinstance(arithmetic, IntegerArithmetic):
        factor = zero_point_as_seen(
            source, dot_for(lower.isa, source.dtype), arithmetic.input_zero_point
        )
        require(source.dtype.itemsize == 1 or factor == 0)
    if factor == 0:
        return None
    *batch, channels, terms = weights.shape
    if weights.strides[-1] == 1:
        by_term = weights.regrouped(*batch, channels, terms, 1)
    else:
        by_term = weights.swap_last_axes().regrouped(*batch or [1], terms, channels)
    totals, zeros = (
        fold(lower, widened(by_term), operator.add, 0),
        terms * weight_zero_point(arithmetic),
    )
    return lower.map(
        lambda k, total: (total - zeros) * Loaded(-factor), I32, totals.regrouped(*batch, channels)
    )


def quantized_input(
    lower: Lowering, arithmetic: Arithmetic, x: View, samples: int
) -> tuple[View, RowQuantization | None]:
    """A hybrid product's input as int8, with a scale for each place in its first `samples` axes."""
    if not isinstance(arithmetic, HybridArithmetic):
        return x, None
    rows = lower.streamable(lower.reshape(x, *x.shape[:samples], -1, 1))
    key = (rows, arithmetic.asymmetric, arithmetic.zero_point_last)
    stored, *per_row = lower.once(key, lambda: hybrid.quantize_rows(lower, *key))
    shape = (*x.shape[:samples], *[1] * (len(x.shape) - 1 - samples))
    return lower.reshape(stored, *x.shape), RowQuantization(
        *(view.regrouped(*shape) for view in per_row)
    )


def padded_images(
    lower: Lowering, arithmetic: Arithmetic, x: View, window: Window, *, halves: bool = False
) -> tuple[View, RowQuantization | None]:
    """x with its padding, as [batch, y, x, channel]. Hybrid padding is quantized with the rest."""
    extent, fill = padded_extent(window), input_zero_point(arithmetic)
    planes = lower.framed(x, window.padding, extent, fill, halves=halves)
    batch, rows, _, columns, channels = planes.shape
    return quantized_input(lower, arithmetic, planes.regrouped(batch, rows, columns, channels), 1)


def convolve(
    lower: Lowering,
    window: Window,
    filters: Filters,
    images: View,
    rows: RowQuantization | None,
    result: View,
    padding: Shape = (0, 0),
) -> None:
    """Weights are [channel, y, x, input channel of its group].

    `images` has its padding, unless `convolve_unpadded` leaves that to the kernel. `padding` is
    then what they lack above and to their left.
    """
    assume.contiguous(images)  # A pixel's channels are one run of a patch.
    batch, height, width, channels = result.shape
    image, row, pixel, _ = images.strides
    depth = filters.weights.shape[-1]
    groups = images.shape[-1] // depth
    taps = [
        np.arange(size, dtype=np.int64) * gap for size, gap in zip(window.size, window.dilation)
    ]
    runs, run = np.add.outer(taps[0] * row, taps[1] * pixel).ravel(), depth
    for joined in (window.size[1], window.size[0]):  # taps that adjoin make one run
        if (np.diff(runs.reshape(-1, joined)) != run).any():
            break
        runs, run = runs[::joined], run * joined
    strides = (image, depth, row * window.stride[0], pixel * window.stride[1])
    offset = images.offset - padding[0] * row - padding[1] * pixel
    source = replace(images, shape=(batch, groups, height, width), strides=strides, offset=offset)
    last_patch = replace(source, shape=(*source.shape, int(runs[-1]) + run), strides=(*strides, 1))
    require(last_patch.fits)
    by_group = (groups,) if groups > 1 else ()
    if groups == 1:
        source = source.regrouped(batch, height, width)
    else:
        result = result.regrouped(batch, height, width, groups, channels // groups)
        result = result.transpose((0, 3, 1, 2, 4))
        rows = rows and RowQuantization(*(view.regrouped(batch, 1, 1, 1) for view in rows))
    weights = rearranged(lower, filters.weights, *by_group, channels // groups, len(runs) * run)
    bias = filters.bias and filters.bias.regrouped(*by_group, channels // groups)
    axes = window.size, window.stride, window.dilation, padding, images.shape[1:3], (row, pixel)
    filters = Filters(filters.arithmetic, weights, bias)
    _multiply(lower, filters, source, runs.tolist(), rows, result, [*map(Taps, *axes)])


def convolve_unpadded(
    lower: Lowering, window: Window, filters: Filters, x: View, result: View
) -> bool:
    """With no padded copy of the images. False, with no step added, if the kernel needs one."""
    arithmetic, weights, bias = filters
    images, padding = lower.reusable.unpadded(x, window.padding, input_zero_point(arithmetic))
    if x.is_live or not takes_inner_products(lower.isa, arithmetic, images, weights, bias):
        return False
    convolve(lower, window, filters, lower.dense(images, first_axis=2), None, result, padding)
    return True


@lowers(convolution.transpose_conv, live=True)
def _transpose_conv(
    lower: Lowering, params: TransposeConvParams, x: View, weights: View, bias: View | None
) -> View:
    """The outputs of each phase of the stride are a plain convolution with some of the taps."""
    window, filters = params.window, Filters.of(lower, params.arithmetic, weights, bias)
    require(math.prod(window.stride) <= _MOST_PHASES)
    result = lower.new(lower.output.dtype, lower.output.shape)
    # A kernel smaller than its stride is padded to it, so that every phase has a tap.
    widths = [
        (0, 0),
        *((0, max(step - size, 0)) for step, size in zip(window.stride, window.size)),
        (0, 0),
    ]
    zero = weight_zero_point(params.arithmetic)
    if weights.is_constant:
        kernel = View.of(np.pad(filters.weights.values(), widths, constant_values=zero))
    else:
        kernel = lower.pad(filters.weights, widths, zero)
    reach = tuple(ceil_div(size, step) for size, step in zip(window.size, window.stride))
    counts = tuple(
        ceil_div(size + before, step)
        for size, before, step in zip(params.space, window.padding, window.stride)
    )
    widest = Window(reach, (1, 1), (1, 1), (reach[0] - 1, reach[1] - 1), counts)
    channels, *_, depth = weights.shape
    halves = lower.half is Half.BFLOAT16 and takes_half(lower, filters, depth, channels, depth)
    images, rows = padded_images(lower, params.arithmetic, x, widest, halves=halves)
    for phase in itertools.product(*map(range, window.stride)):
        source, target, taps = images, result, kernel
        for axis, (first, step, before) in enumerate(zip(phase, window.stride, window.padding), 1):
            skipped, cell = divmod(first + int(before), step)
            cells = range(cell, taps.shape[axis], step)
            taps = taps.narrow(axis, cells[-1], len(cells), -step)
            skipped += reach[axis - 1] - len(cells)
            source = source.narrow(axis, skipped, source.shape[axis] - skipped)
            target = target.narrow(axis, first, ceil_div(result.shape[axis] - first, step), step)
        if target.capacity:
            own = replace(widest, size=taps.shape[1:3])
            convolve(lower, own, filters._replace(weights=taps), source, rows, target)
    return result


def _matrix_product(lower: Lowering, filters: Filters, x: View, dtype: np.dtype) -> View:
    """[*batch, row, depth] times weights of [*batch, column, depth]. The batches broadcast."""
    x, rows = quantized_input(lower, filters.arithmetic, lower.contiguous(x), len(x.shape) - 1)
    assume.contiguous(x)  # Each row is a patch.
    *batch, count, _ = lower.common_shape(x.shape[:-2], filters.weights.shape[:-2]) + x.shape[-2:]
    columns, pixels = filters.weights.shape[-2], (*(batch or [1]), 1, count)

    def as_pixels(view: View) -> View:
        return view.regrouped(*view.shape[:-1], 1, count).broadcast_to(pixels)

    result = lower.new(dtype, (*pixels, columns))
    weights = filters.weights
    if is_live([x.shape[-1], weights.shape[-1]]):  # Guards have made the two equal.
        (depth,) = lower.common_shape(x.shape[-1:], weights.shape[-1:])
        weights = replace(weights, shape=(*weights.shape[:-1], depth))
    rows = rows and RowQuantization(*map(as_pixels, rows))
    _multiply(
        lower, filters._replace(weights=weights), as_pixels(x.first_column()), (0,), rows, result
    )
    return result.regrouped(*batch, count, columns)


def dense(
    lower: Lowering,
    arithmetic: Arithmetic,
    x: View,
    weights: View,
    bias: View | None,
    dtype: np.dtype,
) -> View:
    """[..., depth] times [unit, depth]."""
    if isinstance(arithmetic, IntegerArithmetic) and weights.dtype == I16:
        return int16_product(lower, arithmetic, x, weights.swap_last_axes(), bias)
    if pruned := pruned_product(lower, arithmetic, x, weights, bias):
        return pruned
    return _matrix_product(lower, Filters.of(lower, arithmetic, weights, bias), x, dtype)


def _layer(
    lower: Lowering, arithmetic: Arithmetic, x: View, weights: View, bias: View | None
) -> View:
    """`dense` for an operator that is a product, whose factors may be rounded to 16 bits."""
    channels, depth = weights.shape[-2:]
    if not takes_half(lower, Filters(arithmetic, weights, bias), depth, channels, depth):
        return dense(lower, arithmetic, x, weights, bias, lower.output.dtype)

    def product(filters: Filters, x: View) -> View:
        return _matrix_product(lower, filters, lower.halved(x), F32)

    return pruned_product(lower, arithmetic, x, weights, bias) or within_range(
        lower, Filters.of(lower, arithmetic, weights, bias), x, len(x.shape) - 1, product
    )


def as_rows(lower: Lowering, x: View, depth: int) -> View:
    """[row, depth], or the axes that it has, where live extents keep them from merging."""
    if x.is_live and len(x.shape) > 1 and x.shape[-1] == depth:
        return x.reshape((math.prod(x.shape[:-1]), depth)) or x
    return lower.reshape(x, -1, depth)


def _whole_matrices(lower: Lowering, weights: View) -> View:
    """Constants may repeat along the batch, but packing takes each matrix as it is stored."""
    return lower.dense(weights) if weights.repeats_from(-2) else weights


@lowers(matmul.fully_connected, live=True)
def _fully_connected(
    lower: Lowering, params: matmul.FullyConnectedParams, x: View, weights: View, bias: View | None
) -> View:
    rows, weights = as_rows(lower, x, weights.shape[1]), _whole_matrices(lower, weights)
    if isinstance(params.arithmetic, HybridArithmetic) and weights.is_constant:
        return hybrid.streamed_product(lower, params.arithmetic, rows, weights, bias)
    return _layer(lower, params.arithmetic, rows, weights, bias)


@lowers(matmul.batch_matmul, live=True)
def _batch_matmul(lower: Lowering, params: matmul.BatchMatMulParams, x: View, y: View) -> View:
    x = x.swap_last_axes() if params.adj_x else x
    weights = _whole_matrices(lower, y if params.adj_y else y.swap_last_axes())
    if all(size == 1 for size in y.shape[:-2]):
        x, weights = as_rows(lower, x, x.shape[-1]), weights.regrouped(*weights.shape[-2:])
        if isinstance(params.arithmetic, HybridArithmetic) and weights.is_constant:
            return hybrid.streamed_product(lower, params.arithmetic, x, weights, None)
    return _layer(lower, params.arithmetic, x, weights, None)
