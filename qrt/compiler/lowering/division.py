"""Integer and quantized division, whose divisors are checked for zeros during the run."""

from __future__ import annotations

import functools

import numpy as np

from qrt.cker.arithmetic import quantized_arithmetic
from qrt.cker.arithmetic.fixed_point_math import reciprocal
from qrt.cker.arithmetic.functions import ZERO_DIVISOR
from qrt.compiler.ir import costs, requantize
from qrt.compiler.ir.expression import Expression, apply, look_up, values_of
from qrt.compiler.ir.functions import INT32_WORD, shift_right_ties_away
from qrt.compiler.ir.kernel import Kernel
from qrt.compiler.ir.values import F32, I32, I64, Value
from qrt.compiler.kernels.checks import Fault
from qrt.compiler.lowering.context import Lowering
from qrt.compiler.lowering.reductions import fold, largest
from qrt.compiler.lowering.rules import lowers, require
from qrt.compiler.memory.views import View
from qrt.errors import InputError

DIVISIONS = ("divide", "floor_divide", "floor_mod")


def check_divisor(lower: Lowering, divisor: View, zero: int = 0) -> None:
    """Fail the run if any of its values is `zero`."""
    if divisor.is_constant:
        require((divisor.values() != zero).all())
        return
    flat = lower.streamable(lower.reshape(divisor, 1, -1, 1))
    zeros = apply(lambda k, x: x.equals(zero).astype(I32), I32, flat)
    fault = lower.fault(InputError, ZERO_DIVISOR)
    lower.routine(
        functools.partial(_fail_if, fault), [fold(lower, zeros, largest, 0)], [fault.status]
    )


def _fail_if(fault: Fault, k: Kernel, flag: View, status: View) -> None:
    for _ in k.share(1, cycles=1):
        fault.report(k, k.at(flag).load().differs(0))


def divide_integers(name: str, a: Value, b: Value) -> Value:
    """One of DIVISIONS. No divisor traps, not even in a lane that holds garbage."""
    dtype, a, b = a.dtype, a.astype(I64), b.astype(I64).as_indices()
    negates = b.equals(-1)  # which overflows for the lowest int64
    quotient = negates.select(-a, a / (negates | b.equals(0)).select(1, b))
    if name == "divide":
        return quotient.astype(dtype)
    remainder = a - quotient * b
    was_rounded_up = remainder.differs(0) & ((remainder ^ b) < 0)
    if name == "floor_mod":
        return was_rounded_up.select(remainder + b, remainder).astype(dtype)
    limits = np.iinfo(dtype)
    return (quotient - was_rounded_up.astype(I64)).clamp(limits.min, limits.max).astype(dtype)


@lowers(quantized_arithmetic.quantized_div)
def _quantized_div(
    lower: Lowering, params: quantized_arithmetic.MulParams, a: View, b: View
) -> View:
    """The reciprocals of an 8-bit divisor are tables. Those of an int16 one are computed."""
    stage = params.output
    multiplier, output_shift = int(stage.rescale.multiplier), int(stage.rescale.shift)

    def divide(k: Kernel, a: Value, b: Value, inverse: Value, exponent: Value) -> Value:
        centred = a.astype(I32) - params.a_zero_point
        dividend = (b.astype(I32) < params.b_zero_point).select(-centred, centred)
        headroom = 31 - _bit_length(dividend.maximum(~dividend))
        quotient = INT32_WORD.multiply(dividend << headroom, inverse.astype(I64))
        scaled = INT32_WORD.multiply(quotient, multiplier)
        # Outside 0 to 31 the reference's shift wraps, as cker's `_output_by_right_shift` says.
        shift = (exponent + headroom - output_shift).astype(I64)
        wrapped = shift & 31
        unrounded = (scaled >> wrapped) + (scaled >= 0).astype(I64)
        result = shift.equals(wrapped).select(shift_right_ties_away(scaled, wrapped), unrounded)
        return requantize.narrow_for(k, stage, result.minimum(2**31 - 1).astype(I32))

    def reciprocal_of(b: Value) -> tuple[Value, Value]:
        return reciprocal(abs(b.astype(I64) - params.b_zero_point).maximum(1), 31, INT32_WORD)

    check_divisor(lower, b, params.b_zero_point)
    reciprocals: list[Expression]
    if b.dtype.itemsize == 1:
        magnitudes = np.abs(values_of(b.dtype).astype(I64) - params.b_zero_point).clip(min=1)
        a, b = lower.broadcast(a, b)
        reciprocals = [look_up(table.astype(I32), b) for table in reciprocal(magnitudes, 31)]
    else:
        a, b, *parts = lower.broadcast(a, b, *lower.map_to_pair(reciprocal_of, b))
        reciprocals = [*parts]
    return lower.compute(
        apply(divide, stage.dtype, a, b, *reciprocals, cost=3 * costs.WIDE_RESCALE)
    )


def _bit_length(x: Value) -> Value:
    """Of int32 values from 0 to 2^24, from the exponent of their float."""
    return ((x.astype(F32).view(I32) >> 23) - 126).maximum(0)
