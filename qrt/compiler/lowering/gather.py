"""Operators that read rows by index: gathers and embedding lookups."""

from __future__ import annotations

import functools
import math

import numpy as np

from qrt.bundle.spaces import Space
from qrt.cker.nn import embedding
from qrt.cker.tensor import gather
from qrt.compiler.ir import costs
from qrt.compiler.ir.kernel import Kernel
from qrt.compiler.ir.narrow import as_float, real, stored_view
from qrt.compiler.ir.values import F32, I32, Value
from qrt.compiler.kernels.gather import take
from qrt.compiler.lowering.context import Lowering
from qrt.compiler.lowering.rules import lowers, require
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
def _embed(
    lower: Lowering, params: embedding.EmbeddingParams, ids: View, computed: View | None = None
) -> View:
    table, per_word = params.table, params.table.per_word
    require(params.dtype == F32 and computed is None and table.stored.size)
    ids = lower.reshape(ids, 1, *ids.shape, 1)

    def rows_of(array: np.ndarray) -> View:
        """[*ids, block, word], and a last axis for the levels in a word if there are several."""
        taken = take_rows(lower, _rows(lower, stored_view(array), 1, 1, len(array)), ids)
        by_block = table.blocks, taken.shape[-1] // table.blocks
        return taken.regrouped(*ids.shape[1:-1], *by_block, *[1] * (per_word > 1))

    def of_blocks(values: np.ndarray | None, default: float) -> View:
        return View.of(np.full(1, default, F32)) if values is None else rows_of(values)

    def dequantize(k: Kernel, word: Value, field: Value, scale: Value, zero_point: Value) -> Value:
        return real(k, word, field, per_word, as_float(k, scale), zero_point.astype(F32))

    words, fields = rows_of(table.stored), View.of(np.arange(per_word, dtype=I32))
    scales, zero_points = of_blocks(table.scales, 1), of_blocks(table.zero_points, 0)
    return lower.map(dequantize, F32, words, fields, scales, zero_points, cost=costs.DEQUANTIZE)
