"""cker's dynamic-range quantization of a product's input."""

from __future__ import annotations

from qrt.jit.ir import requantize
from qrt.jit.ir.builder import F32, F64, I8, I32, Value
from qrt.jit.ir.kernel import Kernel
from qrt.jit.ir.requantize import round_half_away
from qrt.jit.lowering.context import Lowering
from qrt.jit.lowering.reductions import fold, largest, smallest
from qrt.jit.targets.portable import sign_offset
from qrt.plan.memory import View


def quantize_rows(
    lower: Lowering, x: View, asymmetric: bool, zero_point_last: bool
) -> tuple[View, View, View]:
    """Of [row, depth, 1]: the int8 values, and each row's scale and stored zero point."""
    low, high = fold(lower, x, smallest, 0), fold(lower, x, largest, 0)
    offset = sign_offset(I8, lower.stored_type(I8))

    def extent(low: Value, high: Value) -> Value:
        return low.equals(high).select(127, high.maximum(-low))

    def exact_scale(low: Value, high: Value) -> Value:
        width = (high - low).astype(F64) if zero_point_last else high.astype(F64) - low.astype(F64)
        return low.equals(high).select(1, width / 255)

    def scale(k: Kernel, low: Value, high: Value) -> Value:
        return exact_scale(low, high).astype(F32) if asymmetric else extent(low, high) / 127

    def inverse(k: Kernel, low: Value, high: Value) -> Value:
        return 1 / scale(k, low, high) if asymmetric else 127 / extent(low, high)

    def zero_point(k: Kernel, low: Value, high: Value) -> Value:
        if not asymmetric:
            return k.constant(0, F32, low.lanes)
        step = exact_scale(low, high)
        below, above = -low.astype(F64) / step, high.astype(F64) / step
        nearer = (128 + below < 127 + above).select(below - 128, 127 - above)
        return round_half_away(nearer).astype(F32)

    def quantize(k: Kernel, x: Value, factor: Value, zero: Value) -> Value:
        if zero_point_last:
            stored = round_half_away(x * factor) + zero
        else:
            stored = round_half_away(x * factor + zero)
        return requantize.narrow(k, stored.astype(I32), 0, -128 if asymmetric else -127, 127, I8)

    scales, factors, zeros = (
        lower.map(f, F32, low, high, cost=30) for f in (scale, inverse, zero_point)
    )
    stored_zeros = lower.map(lambda k, zero: zero.astype(I32) + offset, I32, zeros)
    return lower.map(quantize, I8, x, factors, zeros, cost=7), scales, stored_zeros
