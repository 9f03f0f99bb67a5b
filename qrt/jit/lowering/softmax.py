"""Softmax and log-softmax, as reductions and maps over [outer, axis, inner]."""

from __future__ import annotations

import operator

import numpy as np

from qrt.cker.arithmetic import fixed_point_math
from qrt.cker.arithmetic.fixed_point import multiply_by_quantized_multiplier, shift_right_ties_away
from qrt.cker.softmax import (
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
from qrt.jit.ir import functions, requantize
from qrt.jit.ir.builder import F32, F64, I32, I64, U8, Value
from qrt.jit.ir.expression import Expression, apply, look_up
from qrt.jit.ir.functions import INT32_WORD
from qrt.jit.ir.kernel import Kernel
from qrt.jit.ir.requantize import saturate
from qrt.jit.lowering.context import Lowering, lowers, require
from qrt.jit.lowering.reductions import around_axes, extreme, fold
from qrt.plan.memory import View


def _rows(lower: Lowering, params: SoftmaxParams, x: View) -> tuple[View, View]:
    """x and the largest of each of its rows."""
    require(params.beta >= 0)
    x = around_axes(lower, x, (params.axis % len(x.shape),))
    return x, lower.once(("peaks", x), lambda: extreme(lower, x, is_largest=True))


def _float_logits(lower: Lowering, params: SoftmaxParams, x: View) -> Expression:
    def logit(k: Kernel, x: Value, peak: Value) -> Value:
        return x - peak if params.beta == 1 else (x - peak) * params.beta

    return apply(logit, F32, *lower.broadcast(*_rows(lower, params, x)))


def _exponentials(logits: Expression) -> Expression:
    return apply(lambda k, logit: functions.exp_of_negative(logit), F32, logits, cost=16)


def _table_indices(lower: Lowering, params: SoftmaxParams, x: View) -> tuple[View, Expression]:
    """x in rows, and 255 + d for each of its values."""
    x, peak = _rows(lower, params, x)
    dtype = x.dtype
    peak = lower.map(lambda k, peak: peak.astype(dtype), dtype, peak)
    return x, apply(lambda k, x, peak: (~(peak - x)).view(U8), U8, *lower.broadcast(x, peak))


def _fixed_point_totals(lower: Lowering, params: SoftmaxParams, x: View, at: Expression) -> View:
    terms = shift_right_ties_away(np.asarray(params.fixed_point_table), SUM_BITS).astype(I32)
    found: Expression = look_up(terms, at)
    if x.shape[1] >= 2**SUM_BITS:
        found = apply(lambda k, term: term.astype(I64), I64, found)
    return fold(lower, found, operator.add, 0)


@lowers(softmax)
def _softmax(lower: Lowering, params: SoftmaxParams, x: View) -> View:
    exponentials = lower.compute(_exponentials(_float_logits(lower, params, x)))
    inverse = lower.map(lambda k, total: 1 / total, F32, fold(lower, exponentials, operator.add, 0))
    return lower.map(lambda k, a, b: a * b, F32, exponentials, inverse)


@lowers(log_softmax)
def _log_softmax(lower: Lowering, params: SoftmaxParams, x: View) -> View:
    logits = lower.compute(_float_logits(lower, params, x))
    totals = fold(lower, _exponentials(logits), operator.add, 0)
    logs = lower.map(lambda k, total: functions.log(total), F32, totals)
    return lower.map(lambda k, a, b: a - b, F32, logits, logs)


@lowers(fixed_point_softmax)
def _fixed_point_softmax(lower: Lowering, params: SoftmaxParams, x: View) -> View:
    x, indices = _table_indices(lower, params, x)
    totals, limits = _fixed_point_totals(lower, params, x, indices), np.iinfo(lower.output.dtype)

    def reciprocal(total: Value) -> tuple[Value, Value]:
        fraction, exponent = fixed_point_math.reciprocal(total, SUM_BITS, INT32_WORD)
        return fraction, exponent + (31 - limits.bits)

    def share(k: Kernel, exponential: Value, fraction: Value, shift: Value) -> Value:
        product = (exponential.astype(I64) * fraction.astype(I64) + 2**30) >> 31
        doubled = (shift <= 31).select(product.astype(I32) >> (shift - 1).minimum(31), 0)
        return saturate(k, (doubled + 1) >> 1, limits.dtype, limits.min)

    exponentials = look_up(np.asarray(params.fixed_point_table, I32), indices)
    _, *per_row = lower.broadcast(x, *lower.map_to_pair(reciprocal, totals))
    return lower.compute(apply(share, limits.dtype, exponentials, *per_row, cost=16))


@lowers(fixed_point_log_softmax)
def _fixed_point_log_softmax(lower: Lowering, params: SoftmaxParams, x: View) -> View:
    x, indices = _table_indices(lower, params, x)
    totals, limits = _fixed_point_totals(lower, params, x, indices), np.iinfo(lower.output.dtype)
    d = np.arange(-255, 1)
    logits = multiply_by_quantized_multiplier(d, params.input_multiplier, params.input_left_shift)

    def log(k: Kernel, total: Value) -> Value:
        return fixed_point_math.log(total, SUM_BITS, LOGIT_BITS, INT32_WORD)

    def lowest_index(k: Kernel, log_total: Value) -> Value:
        reverse = (params.reverse_scaling_divisor, -params.reverse_scaling_right_shift)
        underflow = functions.multiply_by_quantized_multiplier(
            *k.alike(log_total - 2**31, *reverse)
        )
        return (underflow + 1).maximum(params.diff_min) + 255

    def result(k: Kernel, at: Value, logit: Value, log_total: Value, lowest: Value) -> Value:
        shift = 31 - LOGIT_BITS - (limits.bits - 4)
        steps = functions.shift_right_ties_away(logit.astype(I64) - log_total, shift)
        fitting = (at.astype(I64) >= lowest).select(steps, limits.min - limits.max).astype(I32)
        return saturate(k, fitting, limits.dtype, limits.max)

    logs = lower.map(log, I64, totals, cost=200)
    _, *per_row = lower.broadcast(x, logs, lower.map(lowest_index, I64, logs, cost=20))
    operands = (indices, look_up(logits.astype(I32), indices), *per_row)
    return lower.compute(apply(result, limits.dtype, *operands, cost=24))


@lowers(table_softmax)
def _table_softmax(lower: Lowering, params: SoftmaxParams, x: View) -> View:
    x, indices = _table_indices(lower, params, x)
    exponentials, limits = look_up(np.asarray(params.table), indices), np.iinfo(lower.output.dtype)
    totals = fold(lower, exponentials, operator.add, 0, in_order=True)

    def share(k: Kernel, exponential: Value, factor: Value) -> Value:
        steps = (exponential * factor).minimum(2**20)
        rounded = steps + 0.5 if limits.dtype == U8 else requantize.round_half_away(steps)
        whole = rounded.astype(I32)
        return saturate(k, whole, limits.dtype, params.zero_point)

    _, factors = lower.broadcast(x, lower.map(lambda k, x: 1 / (x * params.scale), F32, totals))
    return lower.compute(apply(share, limits.dtype, exponentials, factors, cost=8))


@lowers(table_log_softmax)
def _table_log_softmax(lower: Lowering, params: SoftmaxParams, x: View) -> View:
    (_, peak), (x, indices) = _rows(lower, params, x), _table_indices(lower, params, x)
    totals = fold(lower, look_up(np.asarray(params.table), indices), operator.add, 0, in_order=True)
    input_scale, beta, scale = np.array([params.input_scale, params.beta, params.scale], F32)
    limits = np.iinfo(lower.output.dtype)

    def offset(k: Kernel, peak: Value, total: Value) -> Value:
        log_total = functions.log(total, F64)
        return (peak.astype(F32) * input_scale * beta + log_total) / scale

    def result(k: Kernel, x: Value, offset: Value) -> Value:
        steps = (x.astype(F32) * (input_scale / scale) * beta - offset).clamp(-(2**20), 2**20)
        return saturate(
            k, functions.round_half_even(steps).astype(I32), limits.dtype, params.zero_point
        )

    return lower.map(result, limits.dtype, x, lower.map(offset, F32, peak, totals, cost=200))
