"""Reductions and pools."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable

import numpy as np

from qrt.cker.nn import pool
from qrt.cker.nn.window import Window
from qrt.cker.tensor import reduce
from qrt.jit.ir import expression as expressions
from qrt.jit.ir import requantize
from qrt.jit.ir.builder import F32, F64, I32, I64, Value
from qrt.jit.ir.expression import Computed, Expression, apply
from qrt.jit.ir.kernel import Kernel
from qrt.jit.kernels.reduce import Reduce
from qrt.jit.lowering.context import Lowering, lowers, require
from qrt.plan.memory import View

Combine = Callable[[Value, Value], Value]

_MOST_POOL_TAPS = 32  # along one axis; all are unrolled


def largest(a: Value, b: Value) -> Value:
    """It passes over a NaN in b."""
    return a.maximum(b)


def smallest(a: Value, b: Value) -> Value:
    return a.minimum(b)


def fold(
    lower: Lowering, terms: Expression, combine: Combine, identity: float, in_order: bool = False
) -> View:
    """From [outer, count, inner] to [outer, 1, inner]."""
    outer, count, inner = expressions.views(terms)[0].shape
    result = lower.new(terms.dtype, (outer, inner))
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
    return result.regrouped(outer, 1, inner)


def widened(x: View, dtype: np.dtype = I32) -> Expression:
    """As at least 32 bits."""
    if x.dtype == F32 or x.dtype.itemsize >= dtype.itemsize:
        return x
    return apply(lambda k, x: x.astype(dtype), dtype, x, cost=1)


def extreme(lower: Lowering, x: View, is_largest: bool) -> View:
    terms = widened(x)
    limits = (
        (-math.inf, math.inf)
        if x.dtype == F32
        else (np.iinfo(terms.dtype).min, np.iinfo(terms.dtype).max)
    )
    return fold(lower, terms, largest if is_largest else smallest, limits[not is_largest])


def around_axes(lower: Lowering, x: View, axes: tuple[int, ...]) -> View:
    """As [outer, count, inner]. Axes that are apart are brought together first."""
    axes = tuple(axis for axis in axes if x.shape[axis] > 1)
    last = axes[-1] if axes else -1
    before = [axis for axis in range(last) if axis not in axes]
    moved = x.transpose([*before, *axes, *range(last + 1, len(x.shape))])
    outer, count = (math.prod(x.shape[axis] for axis in part) for part in (before, axes))
    return lower.streamable(lower.reshape(moved, outer, count, -1))


def _reduced(
    lower: Lowering, x: View, combine: Combine, identity: float, dtype: np.dtype = I32
) -> View:
    """Of [outer, count, inner]. Where `inner` would not fill the lanes, neighbours join it."""
    outer, count, inner = x.shape
    most = 4 * lower.isa.lanes // inner if inner > 1 and count >= 64 else 1
    factor = next((n for n in range(most, 1, -1) if count % n == 0), 1)
    if factor > 1:
        wide = widened(lower.reshape(x, outer, -1, factor * inner), dtype)
        x = fold(lower, wide, combine, identity).regrouped(outer, factor, inner)
    return fold(lower, widened(x, dtype), combine, identity)


def _sum(lower: Lowering, x: View) -> View:
    """Integers are summed exactly, in 32 bits where that is sure to do."""
    fits = 256**x.dtype.itemsize * x.shape[1] < 2**31
    return _reduced(lower, x, operator.add, 0, I32 if fits else I64)


_COMBINE: dict[np.ufunc, Combine] = {
    np.add: operator.add,
    np.multiply: operator.mul,
    np.fmax: largest,
    np.fmin: smallest,
}


@lowers(reduce.reduce)
def _reduce(lower: Lowering, params: reduce.ReduceParams, x: View) -> View:
    terms = around_axes(lower, x, params.axes)
    result = _reduced(lower, terms, _COMBINE[params.combine], params.initial.item())
    dtype = x.dtype
    return (
        result if result.dtype == dtype else lower.map(lambda k, x: x.astype(dtype), dtype, result)
    )


@lowers(reduce.mean)
def _mean(lower: Lowering, params: reduce.MeanParams, x: View) -> View:
    total, dtype = _sum(lower, around_axes(lower, x, params.axes)), x.dtype
    return lower.map(lambda k, total: (total / params.count).astype(dtype), dtype, total)


@lowers(reduce.quantized_sum)
def _quantized_sum(lower: Lowering, params: reduce.QuantizedReduceParams, x: View) -> View:
    bound = 256**x.dtype.itemsize * params.count

    def finish(k: Kernel, total: Value) -> Value:
        centered = total - params.count * params.input_zero_point
        return requantize.requantize(k, params.output, centered, bound)

    total = _sum(lower, around_axes(lower, x, params.axes))
    return lower.map(finish, params.output.dtype, total, cost=12)


@lowers(reduce.arg_extreme)
def _arg_extreme(lower: Lowering, params: reduce.ArgParams, x: View) -> View:
    """First the extreme, then the first place that has it."""
    x = around_axes(lower, x, (params.axis,))
    count = x.shape[1]

    def place(k: Kernel, x: Value, best: Value, position: Value) -> Value:
        return x.astype(best.dtype).equals(best).select(position, count)

    positions = View.of(np.arange(count, dtype=I32).reshape(count, 1))
    places = apply(place, I32, *lower.broadcast(x, extreme(lower, x, params.largest), positions))
    first = fold(lower, places, smallest, count)
    return lower.map(
        lambda k, at: (at < count).select(at, 0).astype(params.dtype), params.dtype, first
    )


def padded_extent(window: Window) -> tuple[int, ...]:
    """How far the windows reach, from the start of the padding."""
    axes = zip(window.output, window.stride, window.size, window.dilation)
    return tuple((count - 1) * step + (size - 1) * gap + 1 for count, step, size, gap in axes)


def _pooled(lower: Lowering, window: Window, x: View, combine: Combine, identity: float) -> View:
    """A window is a box: its rows are combined, and then its columns. Sums widen, maxima not."""
    batch, height, width, channels = x.shape
    is_sum = combine is operator.add
    covers = all(
        size - before >= length
        for size, before, length in zip(window.size, window.padding, (height, width))
    )
    if window.output == (1, 1) and covers:
        pixels = lower.streamable(lower.reshape(x, batch, -1, channels))
        total = _sum(lower, pixels) if is_sum else _reduced(lower, pixels, combine, identity)
        return total.regrouped(batch, 1, 1, channels)

    require(max(window.size) <= _MOST_POOL_TAPS)
    dtype = I32 if is_sum and x.dtype != F32 else x.dtype
    planes = lower.framed(x, window.padding, padded_extent(window), identity)
    x = planes.regrouped(batch, planes.shape[1], planes.shape[3], channels)

    def combined(k: Kernel, *taps: Value) -> Value:
        return functools.reduce(combine, (tap.astype(dtype) for tap in taps))

    for axis, (count, size, step) in enumerate(zip(window.output, window.size, window.stride), 1):
        taps = [x.narrow(axis, cell, count, step) for cell in range(size)]
        x = lower.compute(apply(combined, dtype, *taps, cost=size))
    return x


@lowers(pool.max_pool)
def _max_pool(lower: Lowering, params: pool.PoolParams, x: View) -> View:
    def propagating(a: Value, b: Value) -> Value:
        return ((a > b) | a.differs(a)).select(a, b)

    dtype = x.dtype
    peaks = _pooled(lower, params.window, x, propagating if dtype == F32 else largest, params.low)
    return lower.map(lambda k, x: x.clamp(params.low, params.high).astype(dtype), dtype, peaks)


@lowers(pool.average_pool)
def _average_pool(lower: Lowering, params: pool.PoolParams, x: View) -> View:
    window, dtype = params.window, x.dtype
    totals = _pooled(lower, window, x, operator.add, 0)
    cells = [np.zeros(count) for count in window.output]
    for axis, along in enumerate(cells):
        for _, outputs, _ in window.overlaps(axis, x.shape[axis + 1]):
            along[outputs] += 1
    counts = np.multiply.outer(*cells)[..., None]
    counts = counts[:1, :1] if np.ptp(counts) == 0 else counts
    # The quotient of two whole floats is never rounded up to the next whole one.
    exact = F32 if dtype == F32 or 256**dtype.itemsize * 2 * counts.max() < 2**24 else F64

    def mean(k: Kernel, total: Value, count: Value) -> Value:
        if dtype == F32:
            return (total / count).clamp(params.low, params.high)
        real = total.astype(exact)
        quotient = (real + (count * 0.5).apply("floor").apply("copysign", real)) / count
        return requantize.narrow(
            k, quotient.astype(I32), 0, int(params.low), int(params.high), dtype
        )

    return lower.map(mean, dtype, totals, View.of(counts.astype(exact)), cost=10)
