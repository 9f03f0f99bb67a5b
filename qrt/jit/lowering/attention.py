"""Attention as one step, whose scores never leave the cache.

The operators before the second product have been lowered as usual by then. Their steps are dropped
as dead code, unless something else reads an inner tensor.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from qrt.cker.arithmetic.products import FloatArithmetic, IntegerArithmetic
from qrt.cker.nn.matmul import BatchMatMulParams
from qrt.cker.softmax import softmax
from qrt.graph.extents import bounds, capacity, is_live
from qrt.jit.ir import expression as expressions
from qrt.jit.ir.builder import F32, I8, I32, Value
from qrt.jit.ir.expression import Computed, apply
from qrt.jit.ir.kernel import Kernel, Op
from qrt.jit.kernels.attention import Attention, Spans
from qrt.jit.kernels.bands import Bands, Windows
from qrt.jit.lowering.attention_pattern import Mask, Pattern, factors, match
from qrt.jit.lowering.context import RULES, Lowering, require
from qrt.jit.lowering.products import dense
from qrt.jit.lowering.reductions import fold, largest, smallest
from qrt.jit.passes.fusion import fuse
from qrt.plan.memory import View

HIDING_GAP = 1e8
"""A key is skipped where its mask is this far below the highest of its row. Its probability is
zero, unless scores differ by as much."""

_ROWS_TO_PAY_FOR_A_COPY = 512
_SCORES_PER_BAND = 16 << 10  # bytes
_LEAST_BANDED_SCORES = 2 * _SCORES_PER_BAND
_LOWEST = float(np.finfo(F32).min)


def fused(lower: Lowering, params: BatchMatMulParams, x: View, y: View) -> View | None:
    """The result of a BATCH_MATMUL that ends an attention, or None for any other."""
    result = lower.new(lower.output.dtype, lower.output.shape)
    x, y = (v.broadcast_to((*result.shape[:-2], *v.shape[-2:])) for v in factors(params, x, y))
    if isinstance(params.arithmetic, IntegerArithmetic):
        with lower.attempt():
            _add_integer_attention(lower, match(lower, x, y, result), params.arithmetic)
            return result
    if isinstance(params.arithmetic, FloatArithmetic):
        for operands in (x, y, result), (y, x, result.swap_last_axes()):
            with lower.attempt():
                _add_float_attention(lower, match(lower, *operands))
                return result
    return None


def _add_integer_attention(lower: Lowering, pattern: Pattern, second: IntegerArithmetic) -> None:
    """Each rounding is the reference's, so these are the operators' own Ops, on bands of rows."""
    *batch, rows, count = pattern.scores.shape
    operands = pattern.queries, pattern.keys, pattern.values
    require(isinstance(pattern.arithmetic, IntegerArithmetic))
    require(all(x.dtype == I8 for x in (*operands, pattern.scores, pattern.result)))
    require(pattern.probability_type == I8)  # The softmax's rule takes it from `lower.output`.
    require(not any(x.is_live for x in (*operands, *expressions.views(pattern.logits))))
    require(pattern.scores.size >= _LEAST_BANDED_SCORES)
    lanes = lower.isa.lanes
    height = min(max(_SCORES_PER_BAND // (count * lanes), 1) * lanes, rows)
    windows = Windows(height)
    queries = windows.band(_along(lower, pattern.queries, -1, may_repeat=False), len(batch))
    keys, values = (windows.matrix(_matrices(lower, x, False)) for x in operands[1:])
    others = {
        x: windows.band(_along(lower, x, -1), len(batch))
        for x in expressions.views(pattern.logits)
        if x != pattern.scores
    }
    result = windows.band(pattern.result, len(batch))
    with lower.apart() as steps:
        scores = dense(lower, pattern.arithmetic, queries, keys, None, I8)
        logits = expressions.substitute(pattern.logits, lambda x: others.get(x, scores))
        assert logits is not None
        params = replace(pattern.softmax.params, axis=-1)
        inputs = logits if isinstance(logits, View) else lower.compute(logits)
        probabilities = RULES[pattern.softmax.kernel](lower, params, inputs)
        assert isinstance(probabilities, View)
        probabilities = probabilities.regrouped(height, count)
        lower.write(dense(lower, second, probabilities, values, None, result.dtype), result)
    body = [op for op in fuse(steps, [result.buffer]) if isinstance(op, Op)]
    _add(lower, Bands((*batch, rows), height, body, windows), pattern)


def _add(lower: Lowering, step: Op, pattern: Pattern) -> None:
    lower.add(step)
    step.operators = sorted({*pattern.operators, lower.operator})


def _add_float_attention(lower: Lowering, pattern: Pattern) -> None:
    require(isinstance(pattern.arithmetic, FloatArithmetic) and pattern.softmax.kernel is softmax)
    require(not is_live(pattern.result.shape[-1:]) and bounds(pattern.keys.shape[-2])[0] > 0)
    rows_in_lanes = capacity(pattern.result.shape[-2]) >= lower.isa.lanes
    lane_axis = -2 if rows_in_lanes else -1
    logits = expressions.substitute(
        pattern.logits,
        lambda x: Computed(F32) if x == pattern.scores else _along(lower, x, lane_axis),
    )
    assert logits is not None
    beta, result = float(pattern.softmax.params.beta), pattern.result
    spans = pattern.mask and _spans(lower, pattern.mask, HIDING_GAP / min(beta, 1))
    is_read_often = spans is None and capacity(result.shape[-2]) >= _ROWS_TO_PAY_FOR_A_COPY
    keys, values = (_matrices(lower, x, is_read_often) for x in (pattern.keys, pattern.values))
    queries = _along(lower, pattern.queries, -1, may_repeat=False)
    require(all(x.fits for x in (queries, keys, values, *expressions.views(logits))))
    if result.strides[-1] != 1:
        result = lower.new(F32, result.shape)
    attention = Attention(
        queries=queries,
        query_scale=pattern.key_scale,
        keys=keys,
        logits=logits,
        beta=beta,
        spans=spans,
        values=values,
        rows_in_lanes=rows_in_lanes,
        expression=Computed(F32),
        destinations=[result],
    )
    _add(lower, attention, pattern)
    if result is not pattern.result:
        lower.copy(result.swap_last_axes(), pattern.result.swap_last_axes())


def _matrices(lower: Lowering, view: View, is_read_often: bool) -> View:
    """Keys or values as the kernel needs them. Rows far apart make poor use of a cache's sets."""
    if 1 not in view.strides[-2:]:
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
