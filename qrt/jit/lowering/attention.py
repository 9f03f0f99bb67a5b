"""Attention as one step, whose scores never leave the cache.

The operators before the second product have been lowered as usual by then. Their steps are dropped
as dead code, unless something else reads an inner tensor.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from qrt.cker.arithmetic.products import FloatArithmetic
from qrt.cker.nn.matmul import BatchMatMulParams
from qrt.cker.softmax import softmax
from qrt.graph.extents import bounds, capacity, is_live
from qrt.jit.ir import expression as expressions
from qrt.jit.ir.builder import F32, I32, Value
from qrt.jit.ir.expression import Computed, apply
from qrt.jit.ir.kernel import Kernel
from qrt.jit.kernels.attention import Attention, Spans
from qrt.jit.lowering.attention_pattern import Mask, Pattern, factors, match
from qrt.jit.lowering.context import Lowering, require
from qrt.jit.lowering.reductions import fold, largest, smallest
from qrt.plan.memory import View

HIDING_GAP = 1e8
"""A key is skipped where its mask is this far below the highest of its row. Its probability is
zero, unless scores differ by as much."""

_LOWEST = float(np.finfo(F32).min)


def fused(lower: Lowering, params: BatchMatMulParams, x: View, y: View) -> View | None:
    """The result of a BATCH_MATMUL that ends an attention, or None for any other."""
    is_float = isinstance(params.arithmetic, FloatArithmetic)
    result = lower.new(lower.output.dtype, lower.output.shape)
    x, y = (v.broadcast_to((*result.shape[:-2], *v.shape[-2:])) for v in factors(params, x, y))
    for operands in (x, y, result), (y, x, result.swap_last_axes()):
        with lower.attempt():
            require(is_float)
            _add_float_attention(lower, match(lower, *operands))
            return result
    return None


def _add_float_attention(lower: Lowering, pattern: Pattern) -> None:
    require(isinstance(pattern.arithmetic, FloatArithmetic) and pattern.softmax.kernel is softmax)
    require(not is_live(pattern.result.shape[-1:]) and bounds(pattern.keys.shape[-2])[0] > 0)
    rows_in_lanes = capacity(pattern.result.shape[-2]) >= lower.isa.lanes
    lane_axis = -2 if rows_in_lanes else -1
    logits = expressions.substitute(pattern.logits, lambda x: _along(lower, x, lane_axis))
    assert logits is not None
    keys, values = (
        x if 1 in x.strides[-2:] else _along(lower, x, -1, may_repeat=False)
        for x in (pattern.keys, pattern.values)
    )
    queries = _along(lower, pattern.queries, -1, may_repeat=False)
    require(all(x.fits for x in (queries, keys, values, *expressions.views(logits))))
    beta, result = float(pattern.softmax.params.beta), pattern.result
    if result.strides[-1] != 1:
        result = lower.new(F32, result.shape)
    lower.add(
        Attention(
            queries=queries,
            query_scale=pattern.key_scale,
            keys=keys,
            logits=logits,
            beta=beta,
            spans=pattern.mask and _spans(lower, pattern.mask, HIDING_GAP / min(beta, 1)),
            values=values,
            rows_in_lanes=rows_in_lanes,
            expression=Computed(F32),
            destinations=[result],
        )
    )
    lower.steps[-1].operators = sorted({*pattern.operators, lower.operator})
    if result is not pattern.result:
        lower.copy(result.swap_last_axes(), pattern.result.swap_last_axes())


def _along(lower: Lowering, view: View, axis: int, may_repeat: bool = True) -> View:
    """The view, or a copy that is contiguous along one of its last two axes."""
    stride = view.strides[axis]
    if stride == 1 or capacity(view.shape[axis]) == 1 or (may_repeat and stride == 0):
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
