"""L2 normalization: a sum of squares for each row, then a map. And rotary position embedding."""

from __future__ import annotations

import operator

import numpy as np

from qrt.cker.arithmetic import fixed_point_math
from qrt.cker.nn import normalization
from qrt.compiler.ir import costs, functions, requantize
from qrt.compiler.ir.expression import apply
from qrt.compiler.ir.kernel import Kernel
from qrt.compiler.ir.values import F32, I32, I64, Value
from qrt.compiler.lowering.context import Lowering
from qrt.compiler.lowering.reductions import around_axes, fold
from qrt.compiler.lowering.rules import lowers
from qrt.compiler.memory.views import View


@lowers(normalization.l2_normalize, live=True)
def _l2_normalize(lower: Lowering, _: None, x: View) -> View:
    x = around_axes(lower, x, (len(x.shape) - 1,))
    squares = fold(lower, apply(lambda k, x: x * x, F32, x), operator.add, 0)

    def normalize(k: Kernel, x: Value, squares: Value) -> Value:
        return x / squares.apply("sqrt").maximum(normalization.L2_EPSILON)

    return lower.map(normalize, F32, x, squares)


@lowers(normalization.fixed_point_l2_normalize, live=True)
def _fixed_point_l2_normalize(lower: Lowering, params: normalization.L2Params, x: View) -> View:
    x = around_axes(lower, x, (len(x.shape) - 1,))
    early = normalization.l2_shift_before_rounding(x.dtype)

    def centred(x: Value) -> Value:
        return x.astype(I64) - params.source.zero_point

    def normalize(k: Kernel, x: Value, multiplier: Value, shift: Value) -> Value:
        shift = shift + (normalization.L2_OUTPUT_BITS - early)
        scaled = functions.multiply_by_quantized_multiplier(centred(x) << early, multiplier, shift)
        return requantize.saturate(k, scaled.astype(I32), x.dtype, int(params.target.zero_point))

    squares = fold(lower, apply(lambda k, x: centred(x) * centred(x), I64, x), operator.add, 0)
    inverse_norm = lower.map_to_pair(
        lambda total: fixed_point_math.inverse_sqrt_multiplier(total, functions.INT32_WORD), squares
    )
    return lower.map(normalize, x.dtype, x, *inverse_norm, cost=costs.WIDE_RESCALE + costs.NARROW)


@lowers(normalization.rope, live=True)
def _rope(lower: Lowering, params: normalization.RopeParams, x: View, sin: View, cos: View) -> View:
    """Each pair of values gets an axis of its own. Reversed, that axis gives each one's partner."""

    def turn(k: Kernel, x: Value, partner: Value, sign: Value, sin: Value, cos: Value) -> Value:
        return x * cos + partner * sign * sin

    half = int(x.shape[-1]) // 2
    split, axis = ((half, 2), -1) if params.interleaved else ((2, half), -2)
    x, sin, cos = (lower.reshape(view, *view.shape[:-1], *split) for view in (x, sin, cos))
    signs = View.of(np.array([-1, 1], F32)).regrouped(2, *[1] * (-1 - axis))
    return lower.map(turn, F32, x, x.narrow(axis, 1, 2, -1), signs, sin, cos)
