"""Attention as one step, whose scores never leave the cache.

The operators before the second product have been lowered as usual by then. Their steps are dropped
as dead code, unless something else reads an inner tensor.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from qrt.cker.arithmetic.half import Half
from qrt.cker.arithmetic.products import Arithmetic, FloatArithmetic, HybridArithmetic
from qrt.cker.nn.matmul import BatchMatMulParams
from qrt.cker.softmax import softmax
from qrt.compiler.ir import expression as expressions
from qrt.compiler.ir.expression import Computed, apply
from qrt.compiler.ir.kernel import Kernel, Op
from qrt.compiler.ir.values import F32, I32, Value
from qrt.compiler.kernels.attention import Attention, Spans
from qrt.compiler.kernels.bands import Bands, Windows
from qrt.compiler.lowering.attention_pattern import (
    Chain,
    Mask,
    Pattern,
    factors,
    match,
    undequantized,
)
from qrt.compiler.lowering.context import Lowering
from qrt.compiler.lowering.products import dense
from qrt.compiler.lowering.reductions import fold, largest, smallest
from qrt.compiler.lowering.rules import RULES, require
from qrt.compiler.memory.views import View
from qrt.compiler.passes.fusion import fuse
from qrt.graph.extents import bounds, capacity, is_live

HIDING_GAP = 1e8
"""A key is skipped where its mask is this far below the highest of its row. Its probability is
zero, unless scores differ by as much."""

_ROWS_TO_PAY_FOR_A_COPY = 512
_ROWS_TO_PAY_FOR_PACKING = 32
_SCORES_PER_BAND = 16 << 10
_LEAST_BANDED_SCORES = 2 * _SCORES_PER_BAND  # Fewer stay in cache anyway.
_LOWEST = float(np.finfo(F32).min)


def fused(lower: Lowering, params: BatchMatMulParams, x: View, y: View) -> View | None:
    """The result of a BATCH_MATMUL that ends an attention, or None for any other."""
    result = lower.new(lower.output.dtype, lower.output.shape)
    x, y = (v.broadcast_to((*result.shape[:-2], *v.shape[-2:])) for v in factors(params, x, y))
    attempts = [(_add_bands, x, y, result)]
    if isinstance(params.arithmetic, FloatArithmetic):  # Its operands can change places.
        attempts[:0] = [(_add_kernel, x, y, result), (_add_kernel, y, x, result.swap_last_axes())]
    for add, *operands in attempts:
        with lower.attempt():
            add(lower, match(lower, *operands), params.arithmetic)
            return result
    return None


def _add(lower: Lowering, step: Op, pattern: Pattern) -> None:
    lower.add(step)
    step.operators = sorted({*pattern.operators, lower.operator})


def _add_bands(lower: Lowering, pattern: Pattern, second: Arithmetic) -> None:
    """The operators' own Ops on bands of rows, so that each rounding of integers stays as it is."""
    logits, weights = pattern.logits, pattern.weights
    first, softmax_layer = logits.origin.layer.params.arithmetic, weights.origin.layer
    *batch, rows, count = logits.leaf.shape
    others = [*logits.others(), *weights.others()]
    require(not any(x.is_live for x in (pattern.queries, pattern.keys, pattern.values, *others)))
    require(not isinstance(first, HybridArithmetic) and not isinstance(second, HybridArithmetic))
    require(pattern.scale == 1 and logits.leaf.size >= _LEAST_BANDED_SCORES)
    lanes = lower.isa.lanes
    height = min(max(_SCORES_PER_BAND // (count * lanes), 1) * lanes, rows)
    windows = Windows(height)
    queries = windows.band(_along(lower, pattern.queries, -1, may_repeat=False), len(batch))
    keys, values = (windows.matrix(_matrices(lower, x)) for x in (pattern.keys, pattern.values))
    bands = {x: windows.band(_along(lower, x, -1), len(batch)) for x in others}
    result = windows.band(pattern.result, len(batch))

    def computed(chain: Chain, leaf: View) -> View:
        expression = chain.of(leaf.regrouped(height, count), bands.__getitem__)
        return expression if isinstance(expression, View) else lower.compute(expression)

    with lower.apart() as steps:
        scores = dense(lower, first, queries, keys, None, logits.leaf.dtype)
        with lower.making(replace(lower.output, dtype=weights.leaf.dtype, shape=scores.shape)):
            params = replace(softmax_layer.params, axis=-1)
            probabilities = RULES[softmax_layer.kernel](lower, params, computed(logits, scores))
        assert isinstance(probabilities, View)
        x = computed(weights, probabilities)
        lower.write(dense(lower, second, x, values, None, result.dtype), result)
    body = [op for op in fuse(steps, [result.buffer]) if isinstance(op, Op)]
    _add(lower, Bands((*batch, rows), height, body, windows), pattern)


def _add_kernel(lower: Lowering, pattern: Pattern, second: Arithmetic) -> None:
    """Where all is float32, and the softmax's result goes straight into the second product."""
    product, softmax_layer = pattern.logits.origin.layer, pattern.weights.origin.layer
    require(isinstance(product.params.arithmetic, FloatArithmetic))
    require(softmax_layer.kernel is softmax and isinstance(pattern.weights.expression, View))
    require(not is_live(pattern.result.shape[-1:]) and bounds(pattern.keys.shape[-2])[0] > 0)
    rows_in_lanes = capacity(pattern.result.shape[-2]) >= lower.isa.lanes
    lane_axis = -2 if rows_in_lanes else -1
    logits = pattern.logits.of(Computed(F32), lambda x: _along(lower, x, lane_axis))
    beta, result = float(softmax_layer.params.beta), pattern.result
    spans = pattern.mask and _spans(lower, pattern.mask, HIDING_GAP / min(beta, 1))
    rows, depth = capacity(result.shape[-2]), pattern.queries.shape[-1]
    in_bfloat16 = (
        lower.half is Half.BFLOAT16 and rows >= _ROWS_TO_PAY_FOR_PACKING and depth % 2 == 0
    )
    is_read_often = spans is None and rows >= _ROWS_TO_PAY_FOR_A_COPY and not in_bfloat16
    # A strip of rows repays a dequantized copy, which single rows would make for each token.
    (keys, key_scale), (values, value_scale) = (
        (x, 1.0) if rows_in_lanes else undequantized(lower, x)
        for x in (pattern.keys, pattern.values)
    )
    keys, values = (_matrices(lower, x, is_read_often) for x in (keys, values))
    queries = _along(lower, pattern.queries, -1, may_repeat=False)
    require(all(x.fits for x in (queries, keys, values, *expressions.views(logits))))
    if result.strides[-1] != 1:
        result = lower.new(F32, result.shape)
    attention = Attention(
        queries=queries,
        query_scale=pattern.scale * key_scale,
        keys=keys,
        logits=logits,
        beta=beta,
        spans=spans,
        values=values,
        value_scale=value_scale,
        rows_in_lanes=rows_in_lanes,
        in_bfloat16=in_bfloat16,
        expression=Computed(F32),
        destinations=[result],
    )
    _add(lower, attention, pattern)
    if result is not pattern.result:
        lower.copy(result.swap_last_axes(), pattern.result.swap_last_axes())


def _matrices(lower: Lowering, view: View, is_read_often: bool = False) -> View:
    """Keys or values as the kernel needs them. Rows far apart make poor use of a cache's sets."""
    if not view.is_contiguous_either_way:
        return _along(lower, view, -1, may_repeat=False)
    turn = View.swap_last_axes if view.strides[-2] == 1 else lambda x: x
    once = turn(view).without_repeats()
    reach = capacity(once.shape[-2]) * once.strides[-2] * view.dtype.itemsize
    has_gaps = once.strides[-2] > capacity(once.shape[-1])
    if is_read_often and has_gaps and reach > lower.isa.weight_cache_bytes:
        return turn(lower.dense(once)).broadcast_to(view.shape)
    return view


def _along(lower: Lowering, view: View, axis: int, may_repeat: bool = True) -> View:
    """The view, or a copy that is contiguous along one of its last two axes."""
    if view.is_contiguous_along(axis) or (may_repeat and view.strides[axis] == 0):
        return view
    turn = View.swap_last_axes if axis == -2 else lambda x: x
    once = turn(view).without_repeats()
    once = replace(once, shape=(*once.shape[:-1], view.shape[axis]))
    copy = View.of(np.ascontiguousarray(once.values())) if once.is_constant else lower.dense(once)
    return turn(copy).broadcast_to(view.shape)


def _spans(lower: Lowering, mask: Mask, gap: float) -> Spans | None:
    """They are found once for all the layers that share the mask."""
    if mask.view.strides[-1] == 0 or (mask.fill and not abs(mask.fill[0] - mask.fill[1]) > gap):
        return None
    once = _along(lower, mask.view, -1).without_repeats()
    *rows, count = once.shape
    by_row = mask._replace(view=replace(once, shape=(*rows, count, 1), strides=(*once.strides, 0)))
    if by_row.view.is_constant and not _hides_any(by_row, gap):
        return None
    spans = lower.once((by_row, gap), lambda: _visible_spans(lower, by_row, gap))
    return Spans(*(x.regrouped(*rows).broadcast_to(mask.view.shape[:-1]) for x in spans))


def _hides_any(mask: Mask, gap: float) -> bool:
    values = mask.view.values()
    return bool(values.min() != values.max() if mask.fill else np.ptp(values) > gap)


def _visible_spans(lower: Lowering, mask: Mask, gap: float) -> Spans:
    """Of a mask as [..., key, 1]. A row that is masked evenly hides nothing, and nor does a NaN."""
    addend, shape = mask.as_addend(), mask.view.shape
    count = capacity(shape[-2])
    peaks = fold(lower, addend, largest, -math.inf).broadcast_to(shape)
    positions = View.of(np.arange(count, dtype=I32).reshape(count, 1)).broadcast_to(shape)

    def visible(otherwise: int) -> expressions.Expression:
        def position(k: Kernel, x: Value, peak: Value, at: Value) -> Value:
            # ADD turns minus infinity into the lowest finite value, so those two are equal.
            return (x.maximum(_LOWEST) < peak - gap).select(otherwise, at)

        return apply(position, I32, addend, peaks, positions)

    return Spans(fold(lower, visible(count), smallest, count), fold(lower, visible(0), largest, 0))
