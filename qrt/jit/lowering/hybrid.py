"""cker's dynamic-range quantization of a product's input."""

from __future__ import annotations

from collections.abc import Callable

from qrt.cker.arithmetic.hybrid import INT8_MAX, RowQuantizer
from qrt.jit.ir import requantize
from qrt.jit.ir.builder import F32, I8, I32, Value
from qrt.jit.ir.kernel import Kernel
from qrt.jit.lowering.context import Lowering
from qrt.jit.lowering.reductions import fold, smallest
from qrt.jit.targets.portable import sign_offset
from qrt.plan.memory import View

# In vector instructions, with a division counted as about ten.
_ROW_FORMULA_COST, _QUANTIZE_COST = 30, 7


def quantize_rows(
    lower: Lowering, x: View, asymmetric: bool, zero_point_last: bool
) -> tuple[View, View, View]:
    """Of [row, depth, 1]: the int8 values, and each row's scale and stored zero point."""
    quantizer = RowQuantizer(asymmetric, zero_point_last, Value.select, requantize.round_half_away)
    # int8 holds no NaN, so a row's NaN reaches its products through `high` and the scale.
    low, high = fold(lower, x, smallest, 0), fold(lower, x, _largest_or_nan, 0)

    def for_each_row(formula: Callable[[Value, Value], Value]) -> View:
        return lower.map(lambda k, *ends: formula(*ends), F32, low, high, cost=_ROW_FORMULA_COST)

    def quantize(k: Kernel, x: Value, inverse_scale: Value, zero_point: Value) -> Value:
        whole = quantizer.quantize(x, inverse_scale, zero_point).astype(I32)
        return requantize.narrow(k, whole, 0, quantizer.lowest, INT8_MAX, I8)

    scales = for_each_row(quantizer.scale)
    inverse_scales = for_each_row(quantizer.inverse_scale)
    zero_points = for_each_row(quantizer.zero_point)
    offset = sign_offset(I8, lower.stored_type(I8))
    stored_zero_points = lower.map(lambda k, zero: zero.astype(I32) + offset, I32, zero_points)
    quantized = lower.map(quantize, I8, x, inverse_scales, zero_points, cost=_QUANTIZE_COST)
    return quantized, scales, stored_zero_points


def _largest_or_nan(a: Value, b: Value) -> Value:
    """`maximum` passes on a NaN in its first operand only."""
    return b.differs(b).select(b, a.maximum(b))
