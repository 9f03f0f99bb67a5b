"""Softmax on int16, whose exponential and reciprocal are interpolated in tables."""

from __future__ import annotations

import operator

from qrt.cker.softmax import INT16_ONE, Int16SoftmaxParams, int16_softmax, normalized_total
from qrt.compiler.ir import costs, requantize
from qrt.compiler.ir.functions import INT32_WORD, interpolate, shift_right_ties_away
from qrt.compiler.ir.kernel import Kernel
from qrt.compiler.ir.values import I16, I32, I64, Value
from qrt.compiler.lowering.context import Lowering
from qrt.compiler.lowering.reductions import around_axes, extreme, fold, widened
from qrt.compiler.lowering.rules import lowers
from qrt.compiler.memory.views import View
from qrt.graph.extents import capacity


@lowers(int16_softmax, live=True)
def _int16_softmax(lower: Lowering, params: Int16SoftmaxParams, x: View) -> View:
    def exponential(k: Kernel, x: Value, peak: Value) -> Value:
        difference = (-abs(x.astype(I32) - peak)).maximum(params.lowest_difference)
        logit = requantize.rescale(k, params.rescale, difference, bound=2**16)
        return interpolate(k, params.exp_table, logit + INT16_ONE)

    def inverse(k: Kernel, above_one: Value) -> Value:
        return interpolate(k, params.reciprocal_table, above_one)

    def probability(k: Kernel, exponential: Value, inverse: Value, shift: Value) -> Value:
        product = (exponential * inverse).astype(wide)
        return requantize.saturate(
            k, shift_right_ties_away(product, shift.astype(wide)).astype(I32), I16
        )

    x = around_axes(lower, x, (params.axis % len(x.shape),))
    wide = I32 if capacity(x.shape[-2]) * INT16_ONE < 2**31 else I64  # for a row's total
    peaks = extreme(lower, x, is_largest=params.beta >= 0)
    cost = costs.RESCALE + costs.LANE_BY_LANE_LOOKUP
    exponentials = lower.map(exponential, I32, x, peaks, cost=cost)
    totals = fold(lower, widened(exponentials, wide), operator.add, 0)
    above_one, shifts = lower.map_to_pair(
        lambda total: normalized_total(total.astype(I64), INT32_WORD), totals
    )
    inverses = lower.map(inverse, I32, above_one, cost=costs.LANE_BY_LANE_LOOKUP)
    return lower.map(probability, I16, exponentials, inverses, shifts, cost=costs.REQUANTIZE)
