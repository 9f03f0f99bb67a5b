"""Operators that move data. Most only change a View's strides."""

from __future__ import annotations

import functools
import math
from dataclasses import replace

import numpy as np

from qrt.backend_cpu.layer import Layer
from qrt.cker.nn import embedding, resize
from qrt.cker.tensor import concatenation, gather, padding, views
from qrt.jit.ir.builder import F32, U8
from qrt.jit.ir.expression import look_up, values_of
from qrt.jit.kernels.gather import take
from qrt.jit.kernels.resize import bilinear
from qrt.jit.lowering.context import Declined, Lowering, constant, is_constant, lowers, require
from qrt.plan.memory import Buffer, View


def views_of(lower: Lowering, layer: Layer, x: View) -> list[View]:
    """Let the NumPy kernel take its views of a stand-in, and read their strides off."""
    for must_copy in (False, True):
        source = lower.dense(x) if must_copy else x
        memory = np.empty(source.buffer.size, source.dtype)
        size = memory.itemsize
        strides = [stride * size for stride in source.strides]
        stand_in = np.ndarray(source.shape, memory.dtype, memory, source.offset * size, strides)
        taken = layer.kernel(*([] if layer.params is None else [layer.params]), stand_in)
        arrays = taken if isinstance(taken, (list, tuple)) else [taken]
        if all(np.may_share_memory(array, memory) for array in arrays):
            return [
                replace(
                    source,
                    shape=array.shape,
                    strides=tuple(stride // size for stride in array.strides),
                    offset=(array.ctypes.data - memory.ctypes.data) // size,
                )
                for array in arrays
            ]
    raise Declined


def _transposed(lower: Lowering, params: views.TransposeParams, x: View) -> View:
    return lower.reshape(x, *params.shape).transpose(params.permutation)


@lowers(concatenation.concatenate)
def _concatenate(lower: Lowering, params: concatenation.ConcatenateParams, *parts: View) -> View:
    def rescaled(x: View, table: np.ndarray | None) -> View:
        if table is None:
            return x
        return lower.compute(look_up(table[values_of(x.dtype).view(U8)], x))

    shaped = (lower.reshape(x, *shape) for x, shape in zip(parts, params.shapes))
    return lower.concatenate(list(map(rescaled, shaped, params.tables)), params.axis)


@lowers(padding.pad)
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
    """Of [batch, outer, *indexed, row] by [batch, n, coordinate]."""
    if is_constant(source):  # An embedding table stays in the mapped file.
        table = np.ascontiguousarray(constant(source))
        source = View.whole(Buffer(table.dtype, table.size, table, in_place=True), table.shape)
    result = lower.new(source.dtype, (*source.shape[:2], indices.shape[1], source.shape[-1]))
    indices, outputs = lower.plain(indices), [result]
    if is_constant(indices):
        require(((constant(indices) >= 0) & (constant(indices) < source.shape[2:-1])).all())
    else:
        outputs.append(View.whole(Buffer.state(lower.status), lower.status.shape))
    lower.routine(functools.partial(take, lower.operator + 1), [source, indices], outputs)
    return result


def _rows(lower: Lowering, x: View, *shape: int) -> View:
    """Dense, in the given axes and one more for all the rest."""
    return lower.dense(x).regrouped(*shape, x.size // math.prod(shape))


def _take_along(lower: Lowering, x: View, axis: int, indices: np.ndarray) -> View:
    source = _rows(lower, x, 1, math.prod(x.shape[:axis]), x.shape[axis])
    taken = _take(lower, source, View.of(indices.astype(np.int32).reshape(1, -1, 1)))
    return taken.regrouped(*x.shape[:axis], indices.size, *x.shape[axis + 1 :])


@lowers(gather.gather)
def _gather(lower: Lowering, params: gather.GatherParams, x: View, indices: View) -> View:
    batch = math.prod(x.shape[: params.batch_dims])
    outer = math.prod(x.shape[params.batch_dims : params.axis])
    source = _rows(lower, x, batch, outer, x.shape[params.axis])
    return _take(lower, source, lower.reshape(indices, batch, -1, 1))


@lowers(gather.gather_nd)
def _gather_nd(lower: Lowering, _: None, x: View, indices: View) -> View:
    depth = indices.shape[-1]
    source = _rows(lower, x, 1, 1, *x.shape[:depth])
    return _take(lower, source, lower.reshape(indices, 1, -1, depth))


@lowers(embedding.dequantized_rows)
def _embed(lower: Lowering, params: embedding.EmbeddingParams, table: View, ids: View) -> View:
    require(params.dtype == F32)
    blocks, ids = params.scales.shape[1], lower.reshape(ids, 1, -1, 1)
    tables = constant(table).view(params.stored), params.zero_points.astype(F32), params.scales
    taken = (_take(lower, _rows(lower, View.of(x), 1, 1, len(x)), ids) for x in tables)
    steps, zero_points, scales = (
        x.regrouped(ids.size, blocks, x.shape[-1] // blocks) for x in taken
    )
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
