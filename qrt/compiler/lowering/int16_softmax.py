"""Softmax on int16, whose exponential and reciprocal are interpolated in tables."""

from __future__ import annotations

import operator

import numpy as np

from qrt.cker.arithmetic.lookup import SEGMENT_BITS
from qrt.cker.softmax import INT16_ONE, Int16SoftmaxParams, int16_softmax, normalized_total
from qrt.compiler.ir import costs, requantize
from qrt.compiler.ir.functions import INT32_WORD, shift_right_ties_away
from qrt.compiler.ir.kernel import Kernel
from qrt.compiler.ir.values import I16, I32, I64, Value, concatenate
from qrt.compiler.lowering.context import Lowering
from qrt.compiler.lowering.reductions import around_axes, extreme, fold, widened
from qrt.compiler.lowering.rules import lowers
from qrt.compiler.memory.views import View
from qrt.graph.extents import capacity


def _interpolate(k: Kernel, table: np.ndarray, x: Value) -> Value:
    """cker's `interpolate`, of int32 lanes that are saturated to int16 first.

    A segment's start and its slope are the two halves of an int32, so each lane takes one load.
    """

    def segments() -> np.ndarray:
        return np.stack([table[:-1], np.diff(table)], axis=1).view(I32)

    pointer = k.table_for(table.tobytes(), segments)
    from_lowest = x.clamp(-(2**15), 2**15 - 1) + 2**15
    # As 16 bits, even a lane that holds garbage stays within the table.
    indices = from_lowest.astype(I16).as_indices() >> SEGMENT_BITS
    found = concatenate([(pointer + indices.lane(at)).load() for at in range(x.lanes)])
    slope, within = found >> 16, from_lowest & (2**SEGMENT_BITS - 1)
    rise = (slope * within + 2 ** (SEGMENT_BITS - 1)) >> SEGMENT_BITS
    return (found + rise).astype(I16).astype(I32)


@lowers(int16_softmax, live=True)
def _int16_softmax(lower: Lowering, params: Int16SoftmaxParams, x: View) -> View:
    def exponential(k: Kernel, x: Value, peak: Value) -> Value:
        difference = (-abs(x.astype(I32) - peak)).maximum(params.lowest_difference)
        logit = requantize.rescale(k, params.rescale, difference, bound=2**16)
        return _interpolate(k, params.exp_table, logit + INT16_ONE)

    def inverse(k: Kernel, above_one: Value) -> Value:
        return _interpolate(k, params.reciprocal_table, above_one)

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
