"""Operators that find where values are."""

from __future__ import annotations

import functools

import numpy as np

from qrt.cker.nn import embedding
from qrt.cker.tensor import search
from qrt.compiler.ir.values import F32, I32, I64, U8
from qrt.compiler.kernels.sorting import search_sorted, top_k
from qrt.compiler.kernels.unique import unique
from qrt.compiler.lowering.context import Lowering
from qrt.compiler.lowering.indexing import contiguous_rows, rows_at
from qrt.compiler.lowering.rules import lowers, require
from qrt.compiler.memory.views import View


@lowers(search.top_k, live=True)
def _top_k(lower: Lowering, params: search.TopKParams, x: View) -> list[View]:
    require(x.dtype != I64)  # A sort key has 32 bits.
    rows = contiguous_rows(lower, x)
    shape = (rows.shape[0], params.k)
    results = [lower.new(x.dtype, shape), lower.new(params.index_dtype, shape)]
    lower.routine(top_k, [rows], results)
    return results


@lowers(search.unique, live=True)
def _unique(lower: Lowering, params: search.UniqueParams, x: View) -> list[View]:
    results = [lower.new(tensor.dtype, tensor.shape) for tensor in lower.outputs]
    require(results[0].is_live)
    lower.counting(unique, [x], results)
    return results


def places_in(
    lower: Lowering, tables: View, wanted: View, *, after_equals: bool, dtype: np.dtype = I32
) -> View:
    """Where each of wanted[row] belongs in the ascending tables[row]."""
    places = lower.new(dtype, wanted.shape)
    lower.routine(functools.partial(search_sorted, after_equals), [tables, wanted], [places])
    return places


@lowers(search.bucketize)
def _bucketize(lower: Lowering, params: search.BucketizeParams, x: View) -> View:
    require(params.boundaries.size)
    reals = lower.map(lambda k, x: x.astype(F32), F32, lower.reshape(x, 1, -1))
    return places_in(lower, View.of(params.boundaries[None]), reals, after_equals=True)


@lowers(embedding.lookup_sorted)
def _lookup_sorted(lower: Lowering, _: None, wanted: View, keys: View, values: View) -> list[View]:
    last, dtype = keys.size - 1, values.dtype
    table, wanted = lower.reshape(keys, 1, -1), lower.reshape(wanted, 1, -1)
    places = places_in(lower, table, wanted, after_equals=False)
    places = lower.map(lambda k, place: place.minimum(last), I32, places.regrouped(wanted.size))
    nearest, rows = rows_at(lower, keys, places), rows_at(lower, values, places)
    wanted = wanted.regrouped(*nearest.shape)
    hits = lower.map(lambda k, a, b: a.equals(b).astype(U8), U8, nearest, wanted)
    return [lower.map(lambda k, hit, x: hit.differs(0).select(x, 0), dtype, hits, rows), hits]
