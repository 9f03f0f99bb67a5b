"""Operators that move data. Most only change a View's strides."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from qrt.cker.nn import embedding, resize
from qrt.cker.tensor import concatenation, gather, padding, scatter, views
from qrt.errors import InputError
from qrt.graph.extents import is_live
from qrt.jit.ir.builder import F32, I32, U8
from qrt.jit.ir.expression import look_up, values_of
from qrt.jit.kernels.copy import Copy, write_window
from qrt.jit.kernels.gather import take
from qrt.jit.kernels.resize import bilinear
from qrt.jit.lowering.context import Lowering
from qrt.jit.lowering.rules import constant, lowers, require
from qrt.plan.memory import Buffer, View
from qrt.plan.spaces import Space


@lowers(views.identity, live=True)
def _identity(lower: Lowering, _: None, x: View) -> View:
    return x


@lowers(views.transpose, live=True)
def _transposed(lower: Lowering, params: views.TransposeParams, x: View) -> View:
    return lower.reshape(x, *params.shape).transpose(params.permutation)


@lowers(views.slices, live=True)
def _slices(lower: Lowering, params: views.SliceParams, x: View) -> list[View]:
    def sliced(piece: Sequence[views.Span]) -> View:
        part = x
        for axis, span in enumerate(piece):
            part = part.narrow(axis, *span)
        return lower.fitted(part)

    return list(map(sliced, params.pieces))


@lowers(views.broadcast, live=True)
def _broadcast(lower: Lowering, params: views.BroadcastParams, x: View) -> View:
    return lower.fitted(lower.reshape(x, *params.shape).broadcast_to(params.target))


@lowers(concatenation.concatenate, live=True)
def _concatenate(lower: Lowering, params: concatenation.ConcatenateParams, *parts: View) -> View:
    def rescaled(x: View, table: np.ndarray | None) -> View:
        if table is None:
            return x
        return lower.compute(look_up(table[values_of(x.dtype).view(U8)], x))

    joined = [
        rescaled(lower.reshape(x, *shape), table)
        for x, shape, table in zip(parts, params.shapes, params.tables)
        if x.capacity
    ]
    return _as_update(lower, joined, params.axis) or lower.concatenate(joined, params.axis)


def _as_update(lower: Lowering, parts: Sequence[View], axis: int) -> View | None:
    """x[:i], a row and x[i + 1:] are how a converter stores a row in x. That can be in place."""
    if not is_live(part.shape[axis] for part in parts) or is_live(lower.output.shape):
        return None
    slices = [lower.reusable.originals.get(part, part) for part in parts]
    whole = replace(View.whole(slices[0].buffer, lower.output.shape), dtype=parts[0].dtype)
    if not whole.is_whole:
        return None
    result, start = lower.like(whole, whole), 0
    for part, original in zip(parts, slices):
        unchanged = whole.narrow(axis, start, part.shape[axis])
        if original != unchanged:
            target = result.narrow(axis, start, part.shape[axis])
            lower.add(Copy(replace(part, shape=target.shape), target))
        start += part.shape[axis]
    return result


@lowers(scatter.update_slice, live=True)
def _update_slice(lower: Lowering, _: None, x: View, update: View, start: View) -> View:
    """The copy of x costs nothing if nothing reads the old value afterwards."""
    result = lower.like(x, x if x.is_whole else lower.new(x.dtype, x.shape))
    lower.routine(write_window, [update, lower.plain(start)], [result])
    return result


@lowers(padding.pad, live=True)
def _pad(lower: Lowering, params: padding.PadParams, x: View) -> View:
    return lower.pad(x, params.widths, params.value.item())


@lowers(padding.mirror_pad)
def _mirror_pad(lower: Lowering, params: padding.MirrorPadParams, x: View) -> View:
    for axis, widths in enumerate(params.widths):
        if any(widths):
            own = padding.MirrorPadParams((widths,), params.repeat_edge)
            x = _take_along(lower, x, axis, padding.mirror_pad(own, np.arange(x.shape[axis])))
    return x


@lowers(padding.space_to_batch)
def _space_to_batch(lower: Lowering, params: padding.SpaceToBatchParams, x: View) -> View:
    return _transposed(lower, params.blocks, _pad(lower, params.padding, x))


@lowers(padding.batch_to_space)
def _batch_to_space(lower: Lowering, params: padding.BatchToSpaceParams, x: View) -> View:
    x = lower.reshape(_transposed(lower, params.blocks, x), *params.uncropped)
    for axis, crop in enumerate(params.crop):
        kept = range(x.shape[axis])[crop]
        x = x.narrow(axis, kept.start, len(kept))
    return x


def _take(lower: Lowering, source: View, indices: View) -> View:
    """Of [batch, outer, *indexed, row] by [batch, *n, coordinate]."""
    if source.is_constant:  # An embedding table stays in the mapped file.
        table = np.ascontiguousarray(source.values())
        source = View.whole(Buffer(table.dtype, table.size, Space.MODEL, table), table.shape)
    result = lower.new(source.dtype, (*source.shape[:2], *indices.shape[1:-1], source.shape[-1]))
    indices, sizes = lower.plain(indices), source.shape[2:-1]
    if indices.is_constant and not is_live(sizes):
        require(((indices.values() >= 0) & (indices.values() < sizes)).all())
        lower.routine(functools.partial(take, None), [source, indices], [result])
    else:
        fault = lower.fault(InputError, "index {} is outside an axis of size {}")
        lower.routine(functools.partial(take, fault), [source, indices], [result, fault.status])
    return result


def _rows(lower: Lowering, x: View, *shape: int) -> View:
    """Dense, in the given axes and one more for all the rest."""
    return lower.dense(lower.reshape(x, *shape, -1))


def _take_along(lower: Lowering, x: View, axis: int, indices: np.ndarray) -> View:
    source = _rows(lower, x, 1, math.prod(x.shape[:axis]), x.shape[axis])
    taken = _take(lower, source, View.of(indices.astype(np.int32).reshape(1, -1, 1)))
    return taken.regrouped(*x.shape[:axis], indices.size, *x.shape[axis + 1 :])


@lowers(gather.gather, live=True)
def _gather(lower: Lowering, params: gather.GatherParams, x: View, indices: View) -> View:
    batch = math.prod(x.shape[: params.batch_dims])
    outer = math.prod(x.shape[params.batch_dims : params.axis])
    source = _rows(lower, x, batch, outer, x.shape[params.axis])
    return _take(
        lower, source, lower.reshape(indices, batch, *indices.shape[params.batch_dims :], 1)
    )


@lowers(gather.gather_nd, live=True)
def _gather_nd(lower: Lowering, _: None, x: View, indices: View) -> View:
    depth = indices.shape[-1]
    source = _rows(lower, x, 1, 1, *x.shape[:depth])
    return _take(lower, source, lower.reshape(indices, 1, *indices.shape))


@lowers(embedding.dequantized_rows, live=True)
def _embed(lower: Lowering, params: embedding.EmbeddingParams, table: View, ids: View) -> View:
    require(params.dtype == F32)
    blocks, ids = params.scales.shape[1], lower.reshape(ids, 1, -1, 1)
    values = constant(table).view(params.stored)
    stored = values if params.packed is None else params.packed
    per_byte = values.size // stored.size

    def rows_of(array: np.ndarray) -> View:
        """[id, block, byte], and a last axis for the values in a byte if there are several."""
        taken = _take(lower, _rows(lower, View.of(array), 1, 1, len(array)), ids)
        return taken.regrouped(ids.size, blocks, taken.shape[-1] // blocks, *[1] * (per_byte > 1))

    steps = rows_of(stored)
    if per_byte > 1:
        bits = 8 // per_byte
        to_top = View.of(np.arange(32 - bits, 24 - bits, -bits, dtype=I32))
        steps = lower.map(lambda k, x, up: x.astype(I32) << up >> (32 - bits), I32, steps, to_top)
    has_zero_points = params.zero_points.any()
    zero_points = (
        rows_of(params.zero_points.astype(F32)) if has_zero_points else View.of(np.zeros(1, F32))
    )
    scales = rows_of(params.scales)
    return lower.map(
        lambda k, x, zero, scale: (x.astype(F32) - zero) * scale, F32, steps, zero_points, scales
    )


@lowers(resize.resize_nearest)
def _resize_nearest(lower: Lowering, params: resize.NearestParams, x: View) -> View:
    return _take_along(lower, _take_along(lower, x, 2, params.columns), 1, params.rows)


@lowers(resize.resize_bilinear, resize.fixed_point_resize_bilinear)
def _resize_bilinear(lower: Lowering, params: resize.BilinearParams, x: View) -> View:
    result = lower.new(x.dtype, lower.output.shape)
    lower.routine(functools.partial(bilinear, params), [lower.dense(x)], [result])
    return result
