"""Operators that compute from positions, or write at indices that arrive at run time."""

from __future__ import annotations

import functools
import math
import operator

import numpy as np

from qrt.cker.arithmetic import functions
from qrt.cker.tensor import creation, gather, padding, reduce, scatter
from qrt.compiler.ir.kernel import Kernel
from qrt.compiler.ir.values import BOOL, I32, I64, Value
from qrt.compiler.kernels import accumulate
from qrt.compiler.lowering.context import Lowering
from qrt.compiler.lowering.gather import lower_gather
from qrt.compiler.lowering.reductions import COMBINE, Combine, positions_up_to
from qrt.compiler.lowering.rules import constant, lowers, require
from qrt.compiler.memory.views import View
from qrt.errors import ModelError
from qrt.graph.extents import capacity, is_live

_MOST_CROPPED = 16  # times the output's size, that a dilated tensor may have before it is cropped


def contiguous_rows(lower: Lowering, x: View) -> View:
    """As a matrix whose rows can be read with vector loads."""
    return lower.contiguous(lower.reshape(x, math.prod(x.shape[:-1]), x.shape[-1]))


def rows_at(lower: Lowering, x: View, indices: View) -> View:
    """x[indices] as a matrix. An index outside the first axis fails the run."""
    return lower.reshape(lower_gather(lower, gather.GatherParams(0), x, indices), indices.size, -1)


def _checked(lower: Lowering, indices: View, size: int) -> View:
    """The indices as int32 [n], each below `size` even in a run that fails because one was not."""
    require(capacity(size) < 2**31)
    return lower.reshape(rows_at(lower, positions_up_to(size), indices), -1)


def _row_numbers(lower: Lowering, coordinates: View, shape: tuple[int, ...]) -> View:
    """cker's `row_numbers`, of [n, len(shape)]."""
    require(shape)
    by_axis = [
        _checked(lower, coordinates.narrow(1, axis, 1), size) for axis, size in enumerate(shape)
    ]

    def row_major(k: Kernel, *indices: Value) -> Value:
        row = indices[0].astype(I64)
        for index, size in zip(indices[1:], shape[1:]):
            row = row * size + index.astype(I64)
        return row

    return lower.map(row_major, I64, *by_axis)


def _scattered(lower: Lowering, combine: Combine, initial: View, rows: View, updates: View) -> View:
    """The operator's output, as rows as wide as those of `updates`."""
    width = updates.shape[1]
    require(not is_live([width]))
    updates = contiguous_rows(lower, updates)
    result = lower.new(updates.dtype, (lower.output.size // width, width))
    kernel = functools.partial(accumulate.scatter, combine)
    lower.routine(kernel, [initial, rows, updates], [result])
    return result


@lowers(scatter.scatter_nd, live=True)
def _scatter_nd(lower: Lowering, params: scatter.ScatterParams, indices: View, x: View) -> View:
    depth = indices.shape[-1]
    rows = _row_numbers(lower, lower.reshape(indices, -1, depth), params.shape[:depth])
    add = operator.or_ if x.dtype == BOOL else operator.add
    updates = lower.reshape(x, -1, math.prod(params.shape[depth:]))
    return _scattered(lower, add, View.of(np.zeros((), x.dtype)), rows, updates)


@lowers(scatter.sparse_to_dense, live=True)
def _sparse_to_dense(
    lower: Lowering, params: scatter.ScatterParams, indices: View, values: View, default: View
) -> View:
    require(params.shape)
    rows = _row_numbers(lower, lower.reshape(indices, -1, len(params.shape)), params.shape)
    updates = lower.reshape(values, -1, 1).broadcast_to((rows.size, 1))
    return _scattered(lower, lambda old, new: new, default, rows, updates)


@lowers(scatter.reduce_segments, live=True)
def _segments(lower: Lowering, params: scatter.SegmentParams, x: View, segments: View) -> View:
    segments = lower.reshape(segments, -1)
    not_negative = lower.map(lambda k, at: at.maximum(0), segments.dtype, segments)
    checked = _checked(lower, not_negative, params.count)
    rows = lower.map(lambda k, at, row: (at < 0).select(-1, row), I32, segments, checked)
    updates = lower.reshape(x, segments.size, -1)
    return _scattered(lower, COMBINE[params.combine], View.of(params.empty), rows, updates)


@lowers(scatter.reduce_sorted_segments, live=True)
def _sorted_segments(lower: Lowering, params: scatter.SegmentParams, x: View, ids: View) -> View:
    """The last id gave the count, so ids that ascend from 0 are all below it."""
    fault = lower.fault(ModelError, scatter.UNSORTED)
    rows = lower.new(I32, ids.shape)
    kernel = functools.partial(accumulate.ascending_rows, fault)
    lower.routine(kernel, [lower.plain(ids)], [rows, fault.status])
    updates = lower.reshape(x, ids.size, math.prod(x.shape[1:]))
    return _scattered(lower, COMBINE[params.combine], View.of(params.empty), rows, updates)


def running_sums(lower: Lowering, x: View, exclusive: bool = False, reverse: bool = False) -> View:
    """Along the middle axis of [outer, count, inner]."""
    x = lower.contiguous(x)
    result, count = lower.new(x.dtype, x.shape), x.shape[1]
    source, target = (
        view.narrow(1, count - 1, count, -1) if reverse else view for view in (x, result)
    )
    lower.routine(functools.partial(accumulate.running_sum, exclusive), [source], [target])
    return result


@lowers(reduce.cumsum, live=True)
def _cumsum(lower: Lowering, params: reduce.CumsumParams, x: View) -> View:
    x = lower.reshape(
        x,
        math.prod(x.shape[: params.axis]),
        x.shape[params.axis],
        math.prod(x.shape[params.axis + 1 :]),
    )
    return running_sums(lower, x, params.exclusive, params.reverse)


@lowers(creation.one_hot, live=True)
def _one_hot(
    lower: Lowering, params: creation.OneHotParams, indices: View, on: View, off: View
) -> View:
    def choose(k: Kernel, index: Value, label: Value, on: Value, off: Value) -> Value:
        return index.equals(label).select(on, off)

    require(capacity(params.depth) <= np.iinfo(indices.dtype).max)
    before, after = indices.shape[: params.axis], indices.shape[params.axis :]
    indices = lower.reshape(indices, *before, 1, *after)
    labels = positions_up_to(params.depth, indices.dtype).regrouped(params.depth, *[1] * len(after))
    return lower.map(choose, on.dtype, indices, labels, on.regrouped(), off.regrouped())


@lowers(gather.reverse_sequence, live=True)
def _reverse_sequence(
    lower: Lowering, params: gather.ReverseSequenceParams, x: View, lengths: View
) -> View:
    """A gather along time, with its own indices for each sequence."""

    def source_time(k: Kernel, length: Value, time: Value) -> Value:
        return (time < length).select(length - 1 - time, time)

    leading = [params.batch_axis, params.time_axis]
    axes = leading + [axis for axis in range(len(x.shape)) if axis not in leading]
    x = x.transpose(axes)
    batch, duration = x.shape[:2]
    lengths = _checked(lower, lengths, duration + 1).regrouped(batch, 1)
    times = lower.map(source_time, I32, lengths, positions_up_to(duration))
    result = lower_gather(lower, gather.GatherParams(axis=1, batch_dims=1), x, times)
    return lower.reshape(result, *x.shape).transpose(np.argsort(axes).tolist())


@lowers(functions.select_rows, live=True)
def _select_rows(lower: Lowering, _: None, condition: View, a: View, b: View) -> View:
    operands = (lower.reshape(x, condition.size, -1) for x in (condition, a, b))
    return lower.map(lambda k, choice, x, y: choice.select(x, y), a.dtype, *operands)


@lowers(scatter.set_diagonal, live=True)
def _set_diagonal(lower: Lowering, _: None, x: View, diagonal: View) -> View:
    """The diagonal is broadcast along the matrices' longer axis."""
    height, width = x.shape[-2:]
    spread = (height, 1) if height <= width else (1, width)
    diagonal = lower.reshape(diagonal, *diagonal.shape[:-1], *spread)
    rows, columns = positions_up_to(height).regrouped(height, 1), positions_up_to(width)

    def choose(k: Kernel, row: Value, column: Value, new: Value, old: Value) -> Value:
        return row.equals(column).select(new, old)

    return lower.map(choose, x.dtype, rows, columns, diagonal, x)


@lowers(scatter.diagonal_matrix, live=True)
def _diagonal_matrix(lower: Lowering, _: None, diagonal: View) -> View:
    zeros = View.of(np.zeros((), diagonal.dtype)).broadcast_to(lower.output.shape)
    return _set_diagonal(lower, None, zeros, diagonal)


@lowers(padding.spread)
def _spread(lower: Lowering, params: padding.SpreadParams, x: View, value: View) -> View:
    """On each axis, the gaps are the padding of a new axis after it. Then come the edges."""
    filler = constant(value).item()
    require(math.prod(params.dilations) * x.size <= _MOST_CROPPED * lower.output.size)
    for axis, (dilation, (before, after)) in enumerate(zip(params.dilations, params.widths)):
        outer, size, inner = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
        rows = lower.reshape(x, math.prod(outer), size, 1, math.prod(inner))
        rows = lower.pad(rows, [(0, 0), (0, 0), (0, dilation - 1), (0, 0)], filler)
        kept = (size - 1) * dilation + 1 + min(before, 0) + min(after, 0)
        require(kept > 0)
        x = lower.reshape(rows, *outer, -1, *inner).narrow(axis, max(-before, 0), kept)
    return lower.pad(
        x, [(max(before, 0), max(after, 0)) for before, after in params.widths], filler
    )
