"""Normalization by a row's length."""

from __future__ import annotations

import operator

from qrt.cker.arithmetic import fixed_point_math
from qrt.cker.nn import normalization
from qrt.jit.ir import functions, requantize
from qrt.jit.ir.builder import F32, I32, I64, U8, Value
from qrt.jit.ir.expression import apply
from qrt.jit.ir.kernel import Kernel
from qrt.jit.lowering.context import Lowering, lowers
from qrt.jit.lowering.reductions import around_axes, fold
from qrt.plan.memory import View


@lowers(normalization.l2_normalize)
def _l2_normalize(lower: Lowering, _: None, x: View) -> View:
    x = around_axes(lower, x, (len(x.shape) - 1,))
    squares = fold(lower, apply(lambda k, x: x * x, F32, x), operator.add, 0)
    return lower.map(lambda k, x, total: x / total.apply("sqrt").maximum(1e-6), F32, x, squares)


@lowers(normalization.fixed_point_l2_normalize)
def _fixed_point_l2_normalize(lower: Lowering, params: normalization.L2Params, x: View) -> View:
    x, before = around_axes(lower, x, (len(x.shape) - 1,)), 7 if x.dtype == U8 else 0

    def centred(x: Value) -> Value:
        return x.astype(I64) - params.source.zero_point

    def normalize(k: Kernel, x: Value, multiplier: Value, shift: Value) -> Value:
        scaled = centred(x) << before, multiplier, shift + (7 - before)
        steps = functions.multiply_by_quantized_multiplier(*scaled).astype(I32)
        return requantize.saturate(k, steps, x.dtype, int(params.target.zero_point))

    squares = fold(lower, apply(lambda k, x: centred(x) * centred(x), I64, x), operator.add, 0)
    factor = lower.map_to_pair(
        lambda total: fixed_point_math.inverse_sqrt_multiplier(total, functions.INT32_WORD), squares
    )
    return lower.map(normalize, x.dtype, x, *factor, cost=30)
