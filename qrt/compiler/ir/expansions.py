"""Operations that some architectures have no exact instruction for, written out in others.

LLVM would call a library for most of them, and generated code may call none.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable

import numpy as np

from qrt.bundle.target import Architecture
from qrt.compiler.ir.builder import Builder, Expansion
from qrt.compiler.ir.values import (
    BOOL,
    F32,
    F64,
    I32,
    I64,
    U32,
    U64,
    Value,
    concatenate,
    next_power_of_two,
    type_name,
)

_WORD = 2.0**32
_FLOAT64_DIGITS = 53
_INFINITY_BITS = 0x7F80_0000  # of a float32
_CONVERSIONS = "sitofp", "uitofp", "fptosi"
_ORDERS = {"olt": operator.lt, "ole": operator.le, "ogt": operator.gt, "oge": operator.ge}


@functools.cache
def expansions_for(architecture: Architecture) -> dict[str, Expansion]:
    """By the name of LLVM's instruction or intrinsic."""
    found: dict[str, Expansion] = {}
    if architecture.division_bits < 64:
        found |= {"udiv": _unsigned_quotient, "sdiv": _signed_quotient}
    if architecture.index_bits < 64:
        found |= {"sitofp": _float_of_long, "uitofp": _float_of_long, "fptosi": _long_of_float}
    if architecture.has_helium_floats:
        found |= {name: functools.partial(_fenced, name, found[name]) for name in _CONVERSIONS}
    if architecture.float_bits < 64:
        found |= {"sqrt": _square_root}
    if not architecture.float_bits:
        relations = *_ORDERS, "oeq", "une"
        found |= {f"fcmp {name}": functools.partial(_lane_by_lane, name) for name in relations}
    if not architecture.rounds_floats:
        found |= {"trunc": _truncated, "floor": _floor, "ceil": lambda x: -_floor(-x)}
    if architecture.flushes_denormals:
        found |= {f"fcmp {name}": functools.partial(_in_order, name) for name in _ORDERS}
        found |= {"fcmp oeq": _equals, "fcmp une": _differs}
    return found


def _unsigned_quotient(a: Value, b: Value) -> Value | None:
    return _quotient("udiv", a, b, _long_division)


def _signed_quotient(a: Value, b: Value) -> Value | None:
    def by_magnitudes(a: Value, b: Value) -> Value:
        magnitude = _long_division(abs(a), abs(b))
        return ((a ^ b) < 0).select(-magnitude, magnitude)

    return _quotient("sdiv", a, b, by_magnitudes)


def _quotient(
    opcode: str, a: Value, b: Value, divide: Callable[[Value, Value], Value]
) -> Value | None:
    """LLVM itself shifts for a power of two, and multiplies for a constant that fits a register."""
    architecture, bits = a.code.architecture, 8 * a.dtype.itemsize
    if bits <= architecture.division_bits:
        return None
    if b.number is None:
        return concatenate([*map(divide, a.split(1), b.split(1))])
    if b.number == next_power_of_two(int(b.number)):
        return None
    divisor = a.code.constant(b.number, a.dtype)
    if bits > architecture.index_bits:
        return concatenate([divide(lane, divisor) for lane in a.split(1)])
    return concatenate([a.code.value(f"{opcode} {x}, {divisor.name}", a.dtype) for x in a.split(1)])


def _long_division(a: Value, b: Value) -> Value:
    """Of two scalars, read as unsigned."""
    return _call("divide", _shift_and_subtract, a, b)


def _call(name: str, function: Callable[..., Value], *operands: Value) -> Value:
    """Call a function of the operands' bits as unsigned scalars, which the module then holds."""
    first, code = operands[0], operands[0].code
    name, dtype = f"{name}_{first.suffix}", np.dtype(f"u{first.dtype.itemsize}")
    if name not in code.declarations:
        callee = Builder(code.architecture)
        parameters = [Value(callee, f"%{own}", dtype) for own, _ in zip("ab", operands)]
        body = callee.body(result := function(*parameters))
        listed = ", ".join(map(str, parameters))
        header = f"define internal {result.type} @{name}({listed}) nounwind"
        code.declarations |= {**callee.declarations, name: f"{header} {{\n{body}\n}}"}
    bits = [x.view(dtype) for x in operands]
    return code.call(name, bits[0], *bits).view(first.dtype)


def _shift_and_subtract(a: Value, b: Value) -> Value:
    """One turn for each bit that the quotient may have."""
    code = a.code
    result = [code.constant(0, a.dtype)]
    with code.when(a >= b, result):
        shift = b.leading_zeros() - a.leading_zeros()
        state = [a, b << shift, shift.astype(I32)]
        with code.repeat(state, result) as again:
            rest, divisor, turns_left = state
            fits = rest >= divisor
            result[0] = (result[0] << 1) | fits.astype(a.dtype)
            state[:] = fits.select(rest - divisor, rest), divisor >> 1, turns_left - 1
            again(turns_left > 0)
    return result[0]


def _square_root(x: Value) -> Value | None:
    if 8 * x.dtype.itemsize <= x.code.architecture.float_bits:
        return None
    return concatenate([_call("square_root", _root_bit_by_bit, lane) for lane in x.split(1)])


def _root_bit_by_bit(x: Value) -> Value:
    """From and to the bits of a float, correctly rounded."""
    code, real = x.code, np.dtype(f"f{x.dtype.itemsize}")
    info = np.finfo(real)
    one, bias = 1 << info.nmant, info.maxexp - 1
    infinity, nan = (int(np.array(number, real).view(x.dtype)) for number in (np.inf, np.nan))

    denormal_shift = x.leading_zeros().maximum(info.nexp) - info.nexp
    twice_exponent = (x >> info.nmant).maximum(1) - denormal_shift + bias  # the root's, biased
    significand = ((x << denormal_shift) & (one - 1)) | one
    rest = significand << ((twice_exponent & 1) + 1)
    state = [rest, code.constant(0, x.dtype), code.constant(2 * one, x.dtype)]
    with code.repeat(state) as again:
        rest, root, bit = state
        fits = rest >= (step := root + root + bit)
        state[:] = fits.select(rest - step, rest) << 1, fits.select(root + bit, root), bit >> 1
        again(bit > 1)
    # The root has a bit more to round by, and is never halfway. Its leading 1 joins the exponent.
    rounded = (((twice_exponent >> 1) - 1) << info.nmant) + ((state[1] + 1) >> 1)
    is_own_root = (x << 1).equals(0) | x.equals(infinity)
    return is_own_root.select(x, (x < infinity).select(rounded, nan))


def _float_of_long(x: Value, dtype: np.dtype) -> Value | None:
    """From its two words, which add up in float64 with one rounding."""
    if x.dtype.itemsize < 8:
        return None
    if dtype != F64:
        # Two roundings could differ from one. So bits that float64 would lose become a sticky bit.
        lost = (1 << 64 - _FLOAT64_DIGITS) - 1
        is_long = ((x >> _FLOAT64_DIGITS) + 1).view(U64) > 1
        sticky = (x & lost) + lost  # which carries into the next bit if any of them is set
        x = is_long.select((x | sticky) & ~lost, x)
    high, low = (x >> 32).astype(I32 if x.dtype == I64 else U32), x.astype(U32)
    return (high.astype(F64) * _WORD + low.astype(F64)).astype(dtype)


def _long_of_float(x: Value, dtype: np.dtype) -> Value | None:
    if dtype.itemsize < 8:
        return None
    whole = x.apply("trunc").astype(F64)
    high = (whole * (1 / _WORD)).apply("floor")
    # Adding this leaves an integer in the lowest bits.
    low = (whole - high * _WORD + 2.0 ** (_FLOAT64_DIGITS - 1)).view(U64).astype(U32)
    return (high.astype(I32).astype(dtype) << 32) | low.astype(dtype)


def _fenced(opcode: str, otherwise: Expansion, x: Value, dtype: np.dtype) -> Value | None:
    """A conversion that LLVM cannot join with a product by a power of two.

    It would make Helium's fixed-point vcvt of them, and may abort on that instruction's operand.
    """
    if x.lanes == 1 or max(x.dtype.itemsize, dtype.itemsize) > F32.itemsize:
        return otherwise(x, dtype)

    def fence(value: Value) -> Value:
        return value.apply("arithmetic.fence") if value.dtype == F32 else value

    converted = f"{opcode} {fence(x)} to {type_name(dtype, x.lanes)}"
    return fence(x.code.value(converted, dtype, x.lanes))


def _truncated(x: Value) -> Value:
    magnitude, all_integers_from = abs(x), 2.0 ** np.finfo(x.dtype).nmant
    if x.dtype == F32:
        whole = x.astype(I32).astype(F32)
    else:
        nearest = magnitude + all_integers_from - all_integers_from
        whole = (nearest > magnitude).select(nearest - 1, nearest)
    return (magnitude < all_integers_from).select(whole.apply("copysign", x), x)


def _floor(x: Value) -> Value:
    whole = x.apply("trunc")
    return (whole > x).select(whole - 1, whole)


def _may_flush(a: Value, b: Value) -> bool:
    """Whether taking denormals for zeros may change how these compare. Scalars are exact."""
    smallest = np.finfo(F32).smallest_normal
    has_normal = any(abs(x.number or 0) >= smallest for x in (a, b))
    return a.dtype == F32 and a.lanes > 1 and a is not b and not has_normal


def _plain_compare(relation: str, a: Value, b: Value) -> Value:
    return a.code.value(f"fcmp {relation} {a}, {b.name}", BOOL, a.lanes)


def _lane_by_lane(relation: str, a: Value, b: Value) -> Value:
    """For Helium without floats, LLVM cannot select by the mask of a whole vector's comparison."""
    return concatenate([_plain_compare(relation, *pair) for pair in zip(a.split(1), b.split(1))])


def _rank(x: Value) -> Value:
    """An int32 that orders as x does, unless that is a NaN. Both zeros give 0."""
    sign = x.view(I32) >> 31
    return (abs(x).view(I32) ^ sign) - sign


def _in_order(relation: str, a: Value, b: Value) -> Value | None:
    """The ranks decide, and the floats' own comparison rules out NaN."""
    if a.code.architecture.has_helium_floats and a.dtype == F32 and a.lanes > 1:
        return _in_order_and_numbers(relation, a, b)
    if not _may_flush(a, b):
        return None
    return _plain_compare("ord", a, b) & _ORDERS[relation](_rank(a), _rank(b))


def _in_order_and_numbers(relation: str, a: Value, b: Value) -> Value:
    """Helium's `<` holds for a NaN, yet LLVM uses it beside a scalar. So the bits rule out NaN."""
    if _may_flush(a, b):
        holds = _ORDERS[relation](_rank(a), _rank(b))
    else:
        holds = _plain_compare(relation, a, b)
    for x in (x for x in (a, b) if x.number is None or math.isnan(x.number)):
        holds &= abs(x).view(I32) <= _INFINITY_BITS
    return holds


def _equals(a: Value, b: Value) -> Value | None:
    if not _may_flush(a, b):
        return None
    return _plain_compare("oeq", a, b) & _rank(a).equals(_rank(b))


def _differs(a: Value, b: Value) -> Value | None:
    return ~a.equals(b) if _may_flush(a, b) else None
