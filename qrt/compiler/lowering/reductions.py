"""Reductions and pools. A reduction sees its input as [outer, count, inner], and folds `count`."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence

import numpy as np

from qrt.cker.nn import pool
from qrt.cker.nn.window import Window
from qrt.cker.tensor import reduce
from qrt.compiler.ir import costs, functions, requantize
from qrt.compiler.ir import expression as expressions
from qrt.compiler.ir.expression import Computed, Expression, apply
from qrt.compiler.ir.kernel import Kernel
from qrt.compiler.ir.values import F32, F64, I8, I16, I32, I64, U8, Value
from qrt.compiler.kernels.reduce import Reduce, chains, largest_or_nan, rounded_mean
from qrt.compiler.lowering.context import Lowering
from qrt.compiler.lowering.rules import lowers, require
from qrt.compiler.memory.views import View
from qrt.graph.extents import capacities, capacity, is_live, maximum

Combine = Callable[[Value, Value], Value]

_MOST_POOL_TAPS = 32  # along one axis, since the code is unrolled over them
_LEAST_COUNT_TO_SPLIT = 64  # a shorter reduction gains less than a second pass costs
_FLOAT32_EXACT_BELOW = 2**24  # for integers
_POSITION_MASK = 0xFFFF  # the low half of a key for ARG_MAX


def largest(a: Value, b: Value) -> Value:
    """A NaN in b is ignored, as by np.fmax."""
    return a.maximum(b)


def smallest(a: Value, b: Value) -> Value:
    return a.minimum(b)


def fold(
    lower: Lowering, terms: Expression, combine: Combine, identity: float, in_order: bool = False
) -> View:
    """Reduce [outer, count, inner] to [outer, 1, inner].

    `in_order` combines the terms from first to last, where a float result must round as cker's.
    """
    *outer, count, inner = expressions.views(terms)[0].shape
    result = lower.new(terms.dtype, (*outer, inner))
    lower.add(
        Reduce(
            terms=terms,
            count=count,
            combine=combine,
            identity=identity,
            in_order=in_order,
            expression=Computed(terms.dtype),
            destinations=[result],
        )
    )
    return result.regrouped(*outer, 1, inner)


def positions_up_to(count: int, dtype: np.dtype = I32) -> View:
    return View.of(np.arange(capacity(count), dtype=dtype)).narrow(0, 0, count)


def widened(x: View, dtype: np.dtype = I32) -> Expression:
    """Integers that are narrower than `dtype`, cast to it. Reduce works in 32 or 64 bits."""
    if x.dtype == F32 or x.dtype.itemsize >= dtype.itemsize:
        return x
    return apply(lambda k, x: x.astype(dtype), dtype, x, cost=costs.CAST)


def extreme(lower: Lowering, x: View, is_largest: bool) -> View:
    """The maximum or minimum along the middle axis."""
    terms = widened(x)
    lowest, highest = -math.inf, math.inf
    if x.dtype != F32:
        lowest, highest = np.iinfo(terms.dtype).min, np.iinfo(terms.dtype).max
    if is_largest:
        return fold(lower, terms, largest, lowest)
    return fold(lower, terms, smallest, highest)


def around_axes(lower: Lowering, x: View, axes: tuple[int, ...]) -> View:
    """x as [outer, count, inner], with `axes` merged into `count`.

    Other axes that lie between them are moved in front, which may take a copy.
    """
    axes = tuple(axis for axis in axes if x.shape[axis] != 1)
    last = axes[-1] if axes else -1
    before = [axis for axis in range(last) if axis not in axes]
    moved = x.transpose([*before, *axes, *range(last + 1, len(x.shape))])
    outer, count = (math.prod(x.shape[axis] for axis in part) for part in (before, axes))
    inner = math.prod(x.shape[last + 1 :])
    if x.is_live and len(before) > 1 and moved.reshape((outer, count, inner)) is None:
        unmerged = (x.shape[axis] for axis in before)  # Live extents leave gaps between them.
        return lower.streamable(lower.reshape(moved, *unmerged, count, inner))
    return lower.streamable(lower.reshape(moved, outer, count, inner))


def _reduced(
    lower: Lowering, x: View, combine: Combine, identity: float, dtype: np.dtype = I32
) -> View:
    """Fold a view, in `dtype` if it holds narrower integers.

    Reduce vectorizes along `inner`. Where that is short, as for the three channels of an image, a
    first pass takes x as [outer, count / factor, factor * inner], which fills the lanes.
    """
    *outer, count, inner = x.shape
    largest_factor = 1
    if not is_live((count, inner)) and inner > 1 and count >= _LEAST_COUNT_TO_SPLIT:
        largest_factor = chains(lower.isa) * lower.isa.lanes // inner
    factor = next((n for n in range(largest_factor, 1, -1) if count % n == 0), 1)
    if factor > 1:
        wide = widened(lower.reshape(x, *outer, count // factor, factor * inner), dtype)
        x = fold(lower, wide, combine, identity).regrouped(*outer, factor, inner)
    return fold(lower, widened(x, dtype), combine, identity)


def _sum(lower: Lowering, x: View) -> View:
    """Integers are summed exactly: in 32 bits if no input can overflow them, or else in 64."""
    fits_int32 = 256**x.dtype.itemsize * capacity(x.shape[-2]) < 2**31
    return _reduced(lower, x, operator.add, 0, I32 if fits_int32 else I64)


COMBINE: dict[np.ufunc, Combine] = {
    np.add: operator.add,
    np.multiply: operator.mul,
    np.fmax: largest,
    np.fmin: smallest,
}


@lowers(reduce.reduce, live=True)
def _reduce(lower: Lowering, params: reduce.ReduceParams, x: View) -> View:
    terms = around_axes(lower, x, params.axes)
    result = _reduced(lower, terms, COMBINE[params.combine], params.initial.item())
    dtype = x.dtype
    if result.dtype == dtype:
        return result
    return lower.map(lambda k, x: x.astype(dtype), dtype, result)


@lowers(reduce.mean, live=True)
def _mean(lower: Lowering, params: reduce.MeanParams, x: View) -> View:
    total, dtype = _sum(lower, around_axes(lower, x, params.axes)), x.dtype
    count = params.count if dtype == F32 else maximum(params.count, 1)  # which cannot trap
    return lower.map(lambda k, total: (total / count).astype(dtype), dtype, total)


@lowers(reduce.quantized_sum, live=True)
def _quantized_sum(lower: Lowering, params: reduce.QuantizedReduceParams, x: View) -> View:
    bound = 256**x.dtype.itemsize * capacity(params.count)

    def finish(k: Kernel, total: Value) -> Value:
        centered = total - params.count * params.input_zero_point
        return requantize.requantize(k, params.output, centered, bound)

    total = _sum(lower, around_axes(lower, x, params.axes))
    return lower.map(finish, params.output.dtype, total, cost=costs.REQUANTIZE)


@lowers(reduce.quantized_mean, live=True)
def _quantized_mean(lower: Lowering, params: reduce.QuantizedReduceParams, x: View) -> View:
    """`mean_rescale`, during the run."""
    multiplier, shift = int(params.output.rescale.multiplier), int(params.output.rescale.shift)

    def finish(k: Kernel, total: Value) -> Value:
        (count,) = k.alike(maximum(params.count, 1))
        headroom = (functions.INT32_WORD.bit_length(count) - 1).minimum(reduce.most_headroom(shift))
        centered = total - params.count * params.input_zero_point
        factor = k.alike((multiplier << headroom) / count, shift - headroom, lanes=total.lanes)
        rescaled = functions.multiply_by_quantized_multiplier(centered, *factor)
        return requantize.narrow_for(k, params.output, rescaled.astype(I32))

    total = _sum(lower, around_axes(lower, x, params.axes))
    return lower.map(finish, params.output.dtype, total, cost=costs.REQUANTIZE)


@lowers(reduce.arg_extreme, live=True)
def _arg_extreme(lower: Lowering, params: reduce.ArgParams, x: View) -> View:
    """In general two reductions: the extreme value, then the lowest position that holds it."""
    x = around_axes(lower, x, (params.axis,))
    count = capacity(x.shape[-2])
    positions = positions_up_to(x.shape[-2]).regrouped(x.shape[-2], 1)
    if x.dtype in (U8, I8, I16) and 0 < count <= _POSITION_MASK and not x.is_live:
        return _arg_extreme_by_keys(lower, params, x, positions)

    def position_if_best(k: Kernel, x: Value, best: Value, position: Value) -> Value:
        return x.astype(best.dtype).equals(best).select(position, count)

    def as_result(k: Kernel, position: Value) -> Value:
        """In a row of NaNs nothing equals the extreme, and the result is 0."""
        return (position < count).select(position, 0).astype(params.dtype)

    operands = lower.broadcast(x, extreme(lower, x, params.largest), positions)
    first = fold(lower, apply(position_if_best, I32, *operands), smallest, count)
    return lower.map(as_result, params.dtype, first)


def _arg_extreme_by_keys(
    lower: Lowering, params: reduce.ArgParams, x: View, positions: View
) -> View:
    """One reduction, of keys that have a short integer in their high half and a position below."""
    # Among equal values, the lowest position must have the extreme key.
    flip, limits = _POSITION_MASK if params.largest else 0, np.iinfo(I32)

    def key(k: Kernel, x: Value, position: Value) -> Value:
        return x.astype(I32) << _POSITION_MASK.bit_length() | position ^ flip

    keys = apply(key, I32, *lower.broadcast(x, positions))
    combine, identity = (largest, limits.min) if params.largest else (smallest, limits.max)
    best = fold(lower, keys, combine, identity)
    return lower.map(
        lambda k, key: (key & _POSITION_MASK ^ flip).astype(params.dtype), params.dtype, best
    )


def padded_extent(window: Window) -> tuple[int, ...]:
    """For each axis, the size of the padded input that the windows cover."""
    axes = zip(window.output, window.stride, window.size, window.dilation)
    return tuple(
        (count - 1) * stride + (size - 1) * dilation + 1 for count, stride, size, dilation in axes
    )


def _is_global(window: Window, x: View) -> bool:
    covers_image = all(
        (size - before >= length) is True
        for size, before, length in zip(window.size, window.padding, x.shape[1:3])
    )
    return window.output == (1, 1) and covers_image


def _sums_in_int32(window: Window, x: View) -> bool:
    return x.dtype == F32 or 256**x.dtype.itemsize * math.prod(window.size) < 2**31


def _clamped(lower: Lowering, params: pool.PoolParams, x: View) -> View:
    dtype = lower.output.dtype
    return lower.map(lambda k, x: x.clamp(params.low, params.high).astype(dtype), dtype, x)


def _in_one_pass(lower: Lowering, window: Window, x: View, *, is_average: bool) -> View:
    """It is slower than two passes with vectors, but takes no memory beside its result."""
    from qrt.compiler.kernels.pooling import Pooling

    result = lower.new(x.dtype, lower.output.shape)
    lower.add(
        Pooling(
            expression=Computed(x.dtype),
            destinations=[result],
            source=lower.contiguous(x),
            window=window,
            is_average=is_average,
        )
    )
    return result


def _pooled(lower: Lowering, window: Window, x: View, combine: Combine, identity: float) -> View:
    """Combine each window's values. Integer sums are widened.

    A global pool is a reduction. Any other is separable: one pass down, then one across,
    unless windows overlap so little that this would save no loads.
    """
    batch, *_, channels = x.shape
    is_sum = combine is operator.add
    if _is_global(window, x):
        pixels = lower.streamable(lower.reshape(x, batch, -1, channels))
        total = _sum(lower, pixels) if is_sum else _reduced(lower, pixels, combine, identity)
        return total.regrouped(batch, 1, 1, channels)

    require(max(window.size) <= _MOST_POOL_TAPS)
    dtype = I32 if is_sum and x.dtype != F32 else x.dtype
    planes = lower.framed(x, window.padding, padded_extent(window), identity)
    x = planes.regrouped(batch, planes.shape[1], planes.shape[3], channels)

    def combined(k: Kernel, *taps: Value) -> Value:
        return functools.reduce(combine, (tap.astype(dtype) for tap in taps))

    def along(axis: int, x: View) -> list[View]:
        count, stride = window.output[axis], window.stride[axis]
        return [x.narrow(axis + 1, tap, count, stride) for tap in range(window.size[axis])]

    def of(taps: Sequence[Expression]) -> Expression:
        return apply(combined, dtype, *taps, cost=len(taps))

    height, width = window.size
    if height * width <= min(height * window.stride[1] + width, _MOST_POOL_TAPS):
        return lower.compute(of([of(along(0, column)) for column in along(1, x)]))
    return lower.compute(of(along(1, lower.compute(of(along(0, x))))))


@lowers(pool.max_pool, live=True)
def _max_pool(lower: Lowering, params: pool.PoolParams, x: View) -> View:
    if lower.isa.prefers_size and not x.is_live:
        return _clamped(lower, params, _in_one_pass(lower, params.window, x, is_average=False))
    combine = largest_or_nan if x.dtype == F32 else largest
    return _clamped(lower, params, _pooled(lower, params.window, x, combine, params.low))


def _average_for_size(lower: Lowering, params: pool.PoolParams, x: View) -> View:
    """It divides integers as integers, since the core may have no floats."""
    if not _is_global(params.window, x):
        return _clamped(lower, params, _in_one_pass(lower, params.window, x, is_average=True))
    totals, count = _pooled(lower, params.window, x, operator.add, 0), math.prod(x.shape[1:3])
    means = lower.map(lambda k, x: rounded_mean(x, count), totals.dtype, totals, cost=costs.DIVIDE)
    return _clamped(lower, params, means)


@lowers(pool.average_pool, live=True)
def _average_pool(lower: Lowering, params: pool.PoolParams, x: View) -> View:
    window, dtype = params.window, x.dtype
    if lower.isa.prefers_size and not x.is_live and _sums_in_int32(window, x):
        return _average_for_size(lower, params, x)
    totals = _pooled(lower, window, x, operator.add, 0)
    most = math.prod(map(min, window.size, capacities(x.shape[1:3])))
    # Integers are divided as floats, which have a vector instruction. That is exact while the float
    # holds the total with a bit to spare: the quotient then never rounds up to the next integer.
    fits_float32 = 2 * 256**dtype.itemsize * most < _FLOAT32_EXACT_BELOW
    float_type = F32 if dtype == F32 or fits_float32 else F64

    def mean(k: Kernel, total: Value, count: Value) -> Value:
        if dtype == F32:
            return (total / count).clamp(params.low, params.high)
        real = total.astype(float_type)
        half = (count * 0.5).apply("floor").apply("copysign", real)  # for ties away from zero
        quotient = ((real + half) / count).astype(I32)
        return requantize.narrow(k, quotient, 0, int(params.low), int(params.high), dtype)

    if is_live(x.shape[1:3]):
        counts = _live_window_counts(lower, window, x, float_type)
    else:
        counts = View.of(_window_counts(window, x).astype(float_type))
    return lower.map(mean, dtype, totals, counts, cost=costs.QUANTIZE)


def _live_window_counts(lower: Lowering, window: Window, x: View, dtype: np.dtype) -> View:
    def count(k: Kernel, *outputs: Value) -> Value:
        inside = []
        for axis, output in enumerate(outputs):
            start = output * window.stride[axis] - window.padding[axis]
            inside.append((start + window.size[axis]).minimum(x.shape[axis + 1]) - start.maximum(0))
        return (inside[0] * inside[1]).maximum(1).astype(dtype)

    rows, columns = (positions_up_to(size) for size in window.output)
    counts = lower.map(count, dtype, rows.regrouped(rows.size, 1), columns)
    return counts.regrouped(*counts.shape, 1)


@lowers(pool.l2_pool)
def _l2_pool(lower: Lowering, params: pool.PoolParams, x: View) -> View:
    def root_mean(k: Kernel, total: Value, count: Value) -> Value:
        return (total / count).apply("sqrt").clamp(params.low, params.high)

    totals = _pooled(lower, params.window, lower.map(lambda k, x: x * x, F32, x), operator.add, 0)
    counts = View.of(_window_counts(params.window, x).astype(F32))
    return lower.map(root_mean, F32, totals, counts, cost=2 * costs.DIVIDE)


def _window_counts(window: Window, x: View) -> np.ndarray:
    """How many pixels of each window are not padding: [height, width, 1], or one for all."""
    by_axis = [np.zeros(count) for count in window.output]
    for axis, counts in enumerate(by_axis):
        for _, outputs, _ in window.overlaps(axis, x.shape[axis + 1]):
            counts[outputs] += 1
    counts = np.multiply.outer(*by_axis)[..., None]
    return counts[:1, :1] if np.ptp(counts) == 0 else counts
