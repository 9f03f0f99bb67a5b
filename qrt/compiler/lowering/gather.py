"""Operators that read rows by index: gathers and embedding lookups."""

from __future__ import annotations

import functools
import math

import numpy as np

from qrt.bundle.spaces import Space
from qrt.cker.nn import embedding
from qrt.cker.tensor import gather
from qrt.compiler.ir.kernel import Kernel
from qrt.compiler.ir.values import F32, I32, Value
from qrt.compiler.kernels.gather import take
from qrt.compiler.lowering.context import Lowering
from qrt.compiler.lowering.rules import constant, lowers, require
from qrt.compiler.memory.views import Buffer, View
from qrt.errors import InputError
from qrt.graph.extents import is_live


def take_rows(lower: Lowering, source: View, indices: View) -> View:
    """Of [batch, outer, *indexed, row] by [batch, *n, coordinate]."""
    source = lower.dense(source)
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
    """In the given axes, and one more for all the rest."""
    return lower.reshape(x, *shape, -1)


@lowers(gather.gather, live=True)
def lower_gather(lower: Lowering, params: gather.GatherParams, x: View, indices: View) -> View:
    batch = math.prod(x.shape[: params.batch_dims])
    outer = math.prod(x.shape[params.batch_dims : params.axis])
    source = _rows(lower, x, batch, outer, x.shape[params.axis])
    indices = lower.reshape(indices, batch, *indices.shape[params.batch_dims :], 1)
    return take_rows(lower, source, indices)


@lowers(gather.gather_nd, live=True)
def _gather_nd(lower: Lowering, _: None, x: View, indices: View) -> View:
    depth = indices.shape[-1]
    source = _rows(lower, x, 1, 1, *x.shape[:depth])
    return take_rows(lower, source, lower.reshape(indices, 1, *indices.shape))


@lowers(embedding.dequantized_rows, live=True)
def _embed(lower: Lowering, params: embedding.EmbeddingParams, table: View, ids: View) -> View:
    require(params.dtype == F32)
    blocks, ids = params.scales.shape[1], lower.reshape(ids, 1, -1, 1)
    values = constant(table).view(params.stored)
    stored = values if params.packed is None else params.packed
    per_byte = values.size // stored.size

    def rows_of(array: np.ndarray) -> View:
        """[id, block, byte], and a last axis for the values in a byte if there are several."""
        taken = take_rows(lower, _rows(lower, View.of(array), 1, 1, len(array)), ids)
        return taken.regrouped(ids.size, blocks, taken.shape[-1] // blocks, *[1] * (per_byte > 1))

    quantized = rows_of(stored)
    if per_byte > 1:
        bits = 8 // per_byte
        to_top = View.of(np.arange(32 - bits, 24 - bits, -bits, dtype=I32))
        quantized = lower.map(
            lambda k, x, up: x.astype(I32) << up >> (32 - bits), I32, quantized, to_top
        )
    zero_points = View.of(np.zeros(1, F32))
    if params.zero_points.any():
        zero_points = rows_of(params.zero_points.astype(F32))

    def dequantize(k: Kernel, x: Value, zero_point: Value, scale: Value) -> Value:
        return (x.astype(F32) - zero_point) * scale

    return lower.map(dequantize, F32, quantized, zero_points, rows_of(params.scales))
