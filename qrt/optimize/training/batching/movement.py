"""Data movement, reductions and resizing."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from qrt.cker.nn import resize
from qrt.cker.tensor import concatenation, gather, padding, reduce, views
from qrt.optimize.training.batching.rules import Call, batches, stacked
from qrt.optimize.training.trace import F32, Symbol, concatenate, split

_WHOLE = slice(None)


@batches(views.identity)
def _identity(call: Call, x: Symbol) -> Symbol:
    return x


def _transposed(params: views.TransposeParams, x: Symbol) -> Symbol:
    return x.reshape(-1, *params.shape).transpose(0, *(axis + 1 for axis in params.permutation))


@batches(views.transpose)
def _transpose(call: Call, x: Symbol) -> Symbol:
    return _transposed(call.params, x)


@batches(views.broadcast)
def _broadcast(call: Call, x: Symbol) -> Symbol:
    shape, target = call.params.shape, call.params.target
    x = x.reshape(-1, *[1] * (len(target) - len(shape)), *shape)
    return x.broadcast_to((x.shape[0], *target))


@batches(views.slices)
def _slices(call: Call, x: Symbol) -> Sequence[Symbol]:
    pieces = call.params.pieces
    if len(pieces) == 1:
        return [x[(_WHOLE, *(span.as_slice() for span in pieces[0]))]]
    return split(x, [piece[-1].length for piece in pieces], len(pieces[0]))


@batches(concatenation.concatenate)
def _concatenate(call: Call, *parts: Symbol) -> Symbol:
    batch = max(part.shape[0] for part in parts)
    shaped = [
        part.reshape(-1, *shape).broadcast_to((batch, *shape))
        for part, shape in zip(parts, call.params.shapes)
    ]
    return concatenate(shaped, call.params.axis + 1)


def _padded(params: padding.PadParams, x: Symbol) -> Symbol:
    widths = [(0, 0), *params.widths]
    if widths[1:2] == [(0, 0)]:  # A convolution that follows can then take the border as its own.
        x, widths = stacked(x), widths[1:]
    if params.value or x.dtype != F32:
        return x.apply("PADV2", np.array(widths, np.int32), params.value)
    return x.pad(widths)


@batches(padding.pad)
def _pad(call: Call, x: Symbol) -> Symbol:
    return _padded(call.params, x)


@batches(padding.mirror_pad)
def _mirror_pad(call: Call, x: Symbol) -> Symbol:
    skipped = 0 if call.params.repeat_edge else 1
    for axis, (before, after) in enumerate(call.params.widths, 1):
        size, mirrored = x.shape[axis], x.along(axis, slice(None, None, -1))
        parts = (
            [mirrored.along(axis, slice(size - skipped - before, size - skipped))] if before else []
        )
        parts += [x, mirrored.along(axis, slice(skipped, skipped + after))] if after else [x]
        x = concatenate(parts, axis)
    return x


@batches(padding.space_to_batch)
def _space_to_batch(call: Call, x: Symbol) -> Symbol:
    return _transposed(call.params.blocks, _padded(call.params.padding, x))


@batches(padding.batch_to_space)
def _batch_to_space(call: Call, x: Symbol) -> Symbol:
    whole = _transposed(call.params.blocks, x).reshape(-1, *call.params.uncropped)
    return whole[(_WHOLE, *call.params.crop)]


def _take(table: Symbol, indices: Symbol) -> Symbol:
    """From [table, outer, row, inner] by [list, n], to [list, outer, n, inner].

    There is one table for all the lists, or one for each.
    """
    tables, outer, rows, inner = table.shape
    if tables > 1:
        indices = indices + np.arange(0, tables * rows, rows, dtype=indices.dtype)[:, None]
    matrix = table.transpose(0, 2, 1, 3).reshape(tables * rows, outer * inner)
    taken = matrix.apply("GATHER", indices.reshape(-1), axis=0)
    return taken.reshape(*indices.shape, outer, inner).transpose(0, 2, 1, 3)


@batches(gather.gather)
def _gather(call: Call, x: Symbol, indices: Symbol) -> Symbol:
    axis, common = call.params.axis + 1, call.params.batch_dims + 1
    if common > 1:
        batch = max(x.shape[0], indices.shape[0])
        x, indices = (part.broadcast_to((batch, *part.shape[1:])) for part in (x, indices))
    shape = math.prod(x.shape[:common]), math.prod(x.shape[common:axis]), x.shape[axis], -1
    return _take(x.reshape(*shape), indices.reshape(math.prod(indices.shape[:common]), -1))


@batches(gather.gather_nd)
def _gather_nd(call: Call, x: Symbol, indices: Symbol) -> Symbol:
    indexed = x.shape[1 : 1 + indices.shape[-1]]
    strides = [math.prod(indexed[axis + 1 :]) for axis in range(len(indexed))]
    rows = (indices * np.array(strides, indices.dtype)).sum(len(indices.shape) - 1)
    return _take(x.reshape(x.shape[0], 1, math.prod(indexed), -1), rows.reshape(rows.shape[0], -1))


@batches(reduce.reduce, reduce.mean)
def _reduce(call: Call, x: Symbol) -> Symbol:
    return x.apply(call.operator.name, [axis + 1 for axis in call.params.axes], keep_dims=True)


@batches(reduce.cumsum)
def _cumsum(call: Call, x: Symbol) -> Symbol:
    return x.apply("CUMSUM", [call.params.axis + 1], **call.operator.options)


@batches(reduce.arg_extreme)
def _arg_extreme(call: Call, x: Symbol) -> Symbol:
    name, axis = call.operator.name, [call.params.axis + 1]
    return x.trace.apply(name, x, axis, dtype=call.params.dtype, **call.operator.options)


@batches(resize.resize_bilinear, resize.resize_nearest)
def _resize(call: Call, x: Symbol) -> Symbol:
    """Along each axis, resizing is a product with a constant matrix."""

    def matrix(sampling: resize.Sampling) -> np.ndarray:
        identity = np.eye(sampling.source, dtype=F32)
        if call.operator.name == "RESIZE_NEAREST_NEIGHBOR":
            return identity[sampling.nearest]
        taps = sampling.float_taps
        weight = taps.weight[:, None]
        return identity[taps.low] * (1 - weight) + identity[taps.high] * weight

    *_, height, width, channels = x.shape
    rows, columns = matrix(call.params.rows), matrix(call.params.columns)
    x = x.trace.apply("BATCH_MATMUL", rows, x.reshape(-1, height, width * channels))
    return x.trace.apply("BATCH_MATMUL", columns, x.reshape(-1, width, channels))
