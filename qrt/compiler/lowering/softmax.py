"""Softmax and log-softmax, as reductions and maps over [outer, axis, inner].

As in cker, d is an input minus the maximum of its row, and 255 + d indexes the 8-bit tables.
"""

from __future__ import annotations

import functools
import operator

import numpy as np

from qrt.cker.arithmetic import fixed_point_math
from qrt.cker.arithmetic.fixed_point import multiply_by_quantized_multiplier
from qrt.cker.softmax import (
    LOG_OUTPUT_BITS,
    LOGIT_BITS,
    SUM_BITS,
    SoftmaxParams,
    fixed_point_log_softmax,
    fixed_point_softmax,
    log_softmax,
    softmax,
    table_log_softmax,
    table_softmax,
)
from qrt.compiler.ir import costs, functions, requantize
from qrt.compiler.ir.expression import Expression, apply, look_up
from qrt.compiler.ir.functions import INT32_WORD
from qrt.compiler.ir.kernel import Kernel
from qrt.compiler.ir.requantize import saturate
from qrt.compiler.ir.values import F32, F64, I32, I64, U8, Value
from qrt.compiler.kernels.softmax import (
    probability_steps,
    reciprocal,
    softmax_by_rows,
    term_of_total,
    total_type,
)
from qrt.compiler.lowering.context import Lowering
from qrt.compiler.lowering.reductions import around_axes, extreme, fold
from qrt.compiler.lowering.rules import lowers, require
from qrt.compiler.memory.views import View

_LAST_INDEX = 255  # of a table: the entry for d = 0
_SATURATED = 2**20  # past every output type's range, and safe to cast to int32


def _along_axis(lower: Lowering, params: SoftmaxParams, x: View) -> View:
    require(params.beta >= 0)  # or the largest logit is the smallest input's
    return around_axes(lower, x, (params.axis % len(x.shape),))


def _rows(lower: Lowering, params: SoftmaxParams, x: View) -> tuple[View, View]:
    """x as [outer, axis, inner], and the maximum of each of its rows."""
    x = _along_axis(lower, params, x)
    return x, lower.once(("peaks", x), lambda: extreme(lower, x, is_largest=True))


def _float_logits(lower: Lowering, params: SoftmaxParams, x: View) -> Expression:
    def logit(k: Kernel, x: Value, peak: Value) -> Value:
        return x - peak if params.beta == 1 else (x - peak) * params.beta

    return apply(logit, F32, *lower.broadcast(*_rows(lower, params, x)))


def _exponentials(logits: Expression) -> Expression:
    return apply(lambda k, logit: functions.exp_of_negative(logit), F32, logits, cost=costs.EXP)


def _table_indices(lower: Lowering, params: SoftmaxParams, x: View) -> tuple[View, Expression]:
    """x in rows, and 255 + d for each value. In a byte, that is the complement of -d."""
    x, peak = _rows(lower, params, x)
    dtype = x.dtype
    peak = lower.map(lambda k, peak: peak.astype(dtype), dtype, peak)
    return x, apply(lambda k, x, peak: (~(peak - x)).view(U8), U8, *lower.broadcast(x, peak))


def _fixed_point_exponentials(params: SoftmaxParams, indices: Expression) -> Expression:
    return look_up(np.asarray(params.fixed_point_table, I32), indices)


def _fixed_point_totals(lower: Lowering, x: View, exponentials: Expression) -> View:
    """Each row's sum of exponentials, with SUM_BITS integer bits."""
    dtype = total_type(x.shape[-2])

    def term(k: Kernel, exponential: Value) -> Value:
        return term_of_total(exponential).astype(dtype)

    return fold(lower, apply(term, dtype, exponentials), operator.add, 0)


@lowers(softmax, live=True)
def _softmax(lower: Lowering, params: SoftmaxParams, x: View) -> View:
    exponentials = lower.compute(_exponentials(_float_logits(lower, params, x)))
    inverse = lower.map(lambda k, total: 1 / total, F32, fold(lower, exponentials, operator.add, 0))
    return lower.map(lambda k, a, b: a * b, F32, exponentials, inverse)


@lowers(log_softmax, live=True)
def _log_softmax(lower: Lowering, params: SoftmaxParams, x: View) -> View:
    logits = lower.compute(_float_logits(lower, params, x))
    totals = fold(lower, _exponentials(logits), operator.add, 0)
    logs = lower.map(lambda k, total: functions.log(total), F32, totals)
    return lower.map(lambda k, a, b: a - b, F32, logits, logs)


@lowers(fixed_point_softmax, live=True)
def _fixed_point_softmax(lower: Lowering, params: SoftmaxParams, x: View) -> View:
    if lower.isa.prefers_size:
        x = _along_axis(lower, params, x)
        result = lower.new(lower.output.dtype, x.shape)
        by_depth = np.asarray(params.fixed_point_table)[::-1]
        lower.routine(functools.partial(softmax_by_rows, by_depth), [x], [result])
        return result
    x, indices = _table_indices(lower, params, x)
    exponentials = lower.compute(_fixed_point_exponentials(params, indices))
    totals, limits = _fixed_point_totals(lower, x, exponentials), np.iinfo(lower.output.dtype)

    def probability(k: Kernel, *operands: Value) -> Value:
        return saturate(k, probability_steps(*operands), limits.dtype, limits.min)

    factors = lower.map_to_pair(functools.partial(reciprocal, limits.bits), totals)
    _, *per_row = lower.broadcast(x, *factors)
    return lower.compute(
        apply(probability, limits.dtype, exponentials, *per_row, cost=costs.REQUANTIZE)
    )


@lowers(fixed_point_log_softmax, live=True)
def _fixed_point_log_softmax(lower: Lowering, params: SoftmaxParams, x: View) -> View:
    x, indices = _table_indices(lower, params, x)
    totals = _fixed_point_totals(lower, x, _fixed_point_exponentials(params, indices))
    limits = np.iinfo(lower.output.dtype)
    d = np.arange(-_LAST_INDEX, 1)
    logits = multiply_by_quantized_multiplier(d, params.input_multiplier, params.input_left_shift)

    def log(k: Kernel, total: Value) -> Value:
        return fixed_point_math.log(total, SUM_BITS, LOGIT_BITS, INT32_WORD)

    def lowest_index(k: Kernel, log_total: Value) -> Value:
        """The first table index whose logit, less log_total, does not underflow int32."""
        reverse = (params.reverse_scaling_divisor, -params.reverse_scaling_right_shift)
        underflow = functions.multiply_by_quantized_multiplier(
            *k.alike(log_total - 2**31, *reverse)
        )
        return (underflow + 1).maximum(params.diff_min) + _LAST_INDEX

    def result(k: Kernel, index: Value, logit: Value, log_total: Value, lowest: Value) -> Value:
        shift = 31 - LOGIT_BITS - (limits.bits - LOG_OUTPUT_BITS)
        scaled = functions.shift_right_ties_away(logit.astype(I64) - log_total, shift)
        scaled = (index.astype(I64) >= lowest).select(scaled, limits.min - limits.max)
        return saturate(k, scaled.astype(I32), limits.dtype, zero_point=limits.max)

    logs = lower.map(log, I64, totals, cost=costs.FIXED_POINT_FUNCTION)
    lowest = lower.map(lowest_index, I64, logs, cost=costs.WIDE_RESCALE)
    _, *per_row = lower.broadcast(x, logs, lowest)
    operands = (indices, look_up(logits.astype(I32), indices), *per_row)
    cost = costs.WIDE_RESCALE + costs.NARROW
    return lower.compute(apply(result, limits.dtype, *operands, cost=cost))


@lowers(table_softmax, live=True)
def _table_softmax(lower: Lowering, params: SoftmaxParams, x: View) -> View:
    x, indices = _table_indices(lower, params, x)
    exponentials, limits = look_up(np.asarray(params.table), indices), np.iinfo(lower.output.dtype)
    totals = fold(lower, exponentials, operator.add, 0, in_order=True)

    def probability(k: Kernel, exponential: Value, factor: Value) -> Value:
        scaled = (exponential * factor).minimum(_SATURATED)
        # onert rounds uint8 by adding a half and truncating, and the other types by round().
        rounded = scaled + 0.5 if limits.dtype == U8 else requantize.round_half_away(scaled)
        return saturate(k, rounded.astype(I32), limits.dtype, params.zero_point)

    _, factors = lower.broadcast(x, lower.map(lambda k, x: 1 / (x * params.scale), F32, totals))
    cost = costs.ARITHMETIC + costs.NARROW
    return lower.compute(apply(probability, limits.dtype, exponentials, factors, cost=cost))


@lowers(table_log_softmax, live=True)
def _table_log_softmax(lower: Lowering, params: SoftmaxParams, x: View) -> View:
    (_, peak), (x, indices) = _rows(lower, params, x), _table_indices(lower, params, x)
    totals = fold(lower, look_up(np.asarray(params.table), indices), operator.add, 0, in_order=True)
    input_scale, beta, scale = np.array([params.input_scale, params.beta, params.scale], F32)
    limits = np.iinfo(lower.output.dtype)

    def offset(k: Kernel, peak: Value, total: Value) -> Value:
        log_total = functions.log(total, F64)
        return (peak.astype(F32) * input_scale * beta + log_total) / scale

    def result(k: Kernel, x: Value, offset: Value) -> Value:
        scaled = x.astype(F32) * (input_scale / scale) * beta - offset
        rounded = functions.round_half_even(scaled.clamp(-_SATURATED, _SATURATED))
        return saturate(k, rounded.astype(I32), limits.dtype, params.zero_point)

    offsets = lower.map(offset, F32, peak, totals, cost=costs.FLOAT64_FUNCTION)
    return lower.map(result, limits.dtype, x, offsets)
