"""Elementwise operators, as expressions that fuse."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from qrt import on_demand
from qrt.cker.arithmetic import functions, lookup, quantize
from qrt.cker.eltwise import EltwiseParams, eltwise
from qrt.compiler.ir import complex_numbers, costs, libm, requantize
from qrt.compiler.ir import functions as vector
from qrt.compiler.ir.complex_numbers import C64
from qrt.compiler.ir.kernel import Kernel
from qrt.compiler.ir.values import BOOL, F32, F64, I16, I32, I64, Value
from qrt.compiler.lowering.context import Lowering
from qrt.compiler.lowering.division import DIVISIONS, check_divisor, divide_integers
from qrt.compiler.lowering.rules import WIDE_UNSIGNED, constant, is_constant, lowers, require
from qrt.compiler.memory.views import View

if TYPE_CHECKING:
    from qrt.compiler.ir import formulas
else:
    formulas = on_demand.Module("qrt.compiler.ir.formulas")

# (x, alpha, beta) -> y, by the names of cker's eltwise algorithms.
ELTWISE: dict[str, Callable[[Value, float, float], Value]] = {
    "relu": lambda x, a, b: (x > 0).select(x, a * x) if a else vector.clamp(x, low=0),
    "linear": lambda x, a, b: x if (a, b) == (1, 0) else a * x + b,
    "clip": lambda x, a, b: vector.clamp(x, a, b),
    "elu": lambda x, a, b: (x > 0).select(x, a * vector.expm1(x.minimum(0))),
    "hardswish": lambda x, a, b: x * vector.clamp(x + 3, 0, 6) * (1 / 6),
    "logistic": lambda x, a, b: vector.logistic(x),
    "tanh": lambda x, a, b: vector.tanh(x),
    "gelu_erf": lambda x, a, b: vector.gelu_erf(x),
    "gelu_tanh": lambda x, a, b: vector.gelu_tanh(x),
    "exp": lambda x, a, b: vector.exp(x),
    "log": lambda x, a, b: vector.log(x),
    "sqrt": lambda x, a, b: x.apply("sqrt"),
    "square": lambda x, a, b: x * x,
    "round": lambda x, a, b: vector.round_half_even(x),
}
_CHEAP_ELTWISE = ("relu", "clip", "square", "round", "hardswish")


def activation(params: EltwiseParams) -> Callable[[Value], Value]:
    require(params.alg in ELTWISE)
    return lambda x: ELTWISE[params.alg](x, params.alpha, params.beta)


@lowers(eltwise)
def _eltwise(lower: Lowering, params: EltwiseParams, x: View) -> View:
    require(x.dtype == F32)
    function = activation(params)
    cost = costs.PIECEWISE_LINEAR if params.alg in _CHEAP_ELTWISE else costs.TRANSCENDENTAL
    return lower.map(lambda k, x: function(x), F32, x, cost=cost)


def _sign(x: Value) -> Value:
    """Zero and NaN stay as they are."""
    return (x > 0).select(1, (x < 0).select(-1, x))


def _left_shift(a: Value, b: Value) -> Value:
    """LLVM leaves a shift by the type's width or more undefined, where NumPy gives zero."""
    return ((b >= 0) & (b < 8 * a.dtype.itemsize)).select(a << b, 0)


# By the names in cker's FUNCTIONS.
_FLOAT_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "ceil": lambda x: x.apply("ceil"),
    "floor": lambda x: x.apply("floor"),
    "rsqrt": lambda x: 1 / x.apply("sqrt"),
    "sin": libm.sin,
    "cos": libm.cos,
    "atan2": libm.atan2,
    "power": libm.power,
    "floor_mod": libm.floor_mod,
    "divide": operator.truediv,
    "floor_divide": lambda a, b: (a.astype(F64) / b.astype(F64)).apply("floor").astype(F32),
}
_COSTS = dict.fromkeys(("sin", "cos", "atan2", "power", "floor_mod"), costs.FLOAT64_FUNCTION)
_INTEGER_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "left_shift": _left_shift,
    "right_shift": lambda a, b: a >> b.clamp(0, 8 * a.dtype.itemsize - 1),
}
_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "abs": abs,
    "negative": operator.neg,
    "sign": _sign,
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "squared_difference": lambda a, b: (a - b) * (a - b),
    "prelu": lambda x, alpha: (x >= 0).select(x, x * alpha),
    "maximum": lambda a, b: (a > b).select(a, b),
    "minimum": lambda a, b: (a < b).select(a, b),
    "equal": Value.equals,
    "not_equal": Value.differs,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "less": operator.lt,
    "less_equal": operator.le,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
}
_BOOLEAN_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "logical_not": operator.invert,
    **dict.fromkeys(("add", "maximum"), operator.or_),
    **dict.fromkeys(("multiply", "minimum"), operator.and_),
    **{name: _FUNCTIONS[name] for name in ("equal", "not_equal", "bitwise_and", "bitwise_or")},
}
_FUNCTIONS_BY_TYPE = {
    BOOL: _BOOLEAN_FUNCTIONS,
    F32: _FUNCTIONS | _FLOAT_FUNCTIONS,
    C64: complex_numbers.FUNCTIONS,
}


def function_named(name: str, dtype: np.dtype) -> Callable[..., Value]:
    """The native form of one of cker's FUNCTIONS. Declines if it has none for this type."""
    known = _FUNCTIONS_BY_TYPE.get(dtype, _FUNCTIONS | _INTEGER_FUNCTIONS)
    require(name in known)
    return known[name]


@lowers(functions.unary)
def _unary(lower: Lowering, params: functions.UnaryParams, x: View) -> View:
    function = function_named(params.function, x.dtype)
    cost = _COSTS.get(params.function, costs.ARITHMETIC)
    return lower.map(lambda k, x: function(x), lower.output.dtype, x, cost=cost)


@lowers(functions.binary)
def _binary(lower: Lowering, params: functions.BinaryParams, a: View, b: View) -> View:
    by_constant = _by_constant(params.function, b)
    function = by_constant or _by_tensor(lower, params.function, b)
    cost = costs.ARITHMETIC if by_constant else _COSTS.get(params.function, costs.ARITHMETIC)

    def compute(k: Kernel, a: Value, b: Value) -> Value:
        result = function(a, b)
        return result if params.clamp is None else vector.clamp(result, *params.clamp.tolist())

    return lower.map(compute, lower.output.dtype, a, b, cost=cost)


def _by_tensor(lower: Lowering, name: str, b: View) -> Callable[..., Value]:
    if name in DIVISIONS and b.dtype.kind in "iu":
        check_divisor(lower, b)
        return functools.partial(divide_integers, name)
    return function_named(name, b.dtype)


def _by_constant(name: str, b: View) -> Callable[[Value, Value], Value] | None:
    """Functions that are native, or quicker, only where their second operand is one constant."""
    if not is_constant(b) or b.size != 1:
        return None
    number = constant(b).item()
    if b.dtype == F32:
        return (lambda a, _: vector.power(a, number)) if name == "power" else None
    if b.dtype not in (I32, I64) or number <= 0:  # Dividing by 0 or -1 can trap.
        return None

    def floor_quotient(a: Value) -> Value:
        """Division truncates, so a negative a takes ~(~a / number), where ~a is not negative."""
        sign = vector.sign_mask(a)
        return ((a ^ sign) / number) ^ sign

    divisions: dict[str, Callable[[Value, Value], Value]] = {
        "divide": lambda a, _: a / number,
        "floor_divide": lambda a, _: floor_quotient(a),
        "floor_mod": lambda a, _: a - floor_quotient(a) * number,
    }
    return divisions.get(name)


@lowers(functions.add_n)
def _add_n(lower: Lowering, _: None, *terms: View) -> View:
    return functools.reduce(lambda a, b: lower.map(lambda k, x, y: x + y, a.dtype, a, b), terms)


@lowers(np.where)
def _select(lower: Lowering, _: None, condition: View, a: View, b: View) -> View:
    return lower.map(lambda k, choice, x, y: choice.select(x, y), a.dtype, condition, a, b)


@lowers(functions.cast, unsigned=True)
def _cast(lower: Lowering, params: functions.CastParams, x: View) -> View:
    dtype = params.dtype
    if dtype in WIDE_UNSIGNED or x.dtype in WIDE_UNSIGNED:
        require(dtype.kind in "iu" and x.dtype.kind in "iu")
    if dtype == C64 != x.dtype:
        return lower.map(lambda k, x: complex_numbers.from_real(x.astype(F32)), C64, x)
    if x.dtype == C64 != dtype:
        x = lower.map(lambda k, z: complex_numbers.real(z), F32, x)
    if x.dtype != F32 or dtype.kind not in "iu":
        return lower.map(lambda k, x: x.astype(dtype), dtype, x)
    # In LLVM, casting a float that does not fit is undefined, so such floats are replaced first.
    wide = I64 if dtype == I64 else I32
    lowest = int(np.iinfo(wide).min)

    def truncate(k: Kernel, x: Value) -> Value:
        if params.limits is None:  # As on x86, all that does not fit becomes the lowest integer.
            return (abs(x) < -lowest).select(x, lowest).astype(wide).astype(dtype)
        low, high = params.limits
        return (x < high).select(x.maximum(low).astype(wide), high).astype(dtype)

    return lower.map(truncate, dtype, x)


@lowers(quantize.quantize)
def _quantize(lower: Lowering, params: quantize.QuantizeParams, x: View) -> View:
    require(params.dtype.itemsize <= 2)  # so that the bounds are exact in float32
    return lower.map(lambda k, x: quantized(k, params, x), params.dtype, x, cost=costs.QUANTIZE)


def quantized(k: Kernel, params: quantize.QuantizeParams, x: Value) -> Value:
    zero_point = int(params.zero_point)
    lowest, highest = params.low - zero_point, params.high - zero_point
    rounded = requantize.round_half_away(x / params.scale)
    # The comparison is false for NaN, which becomes the lowest value, as in cker.
    clamped = (rounded > lowest).select(rounded, lowest).minimum(highest).astype(I32)
    return requantize.narrow(k, clamped, zero_point, params.low, params.high, params.dtype)


@lowers(quantize.dequantize)
def _dequantize(lower: Lowering, params: quantize.QuantizeParams, x: View) -> View:
    return lower.map(lambda k, x: dequantized(params, x), F32, x, cost=costs.DEQUANTIZE)


def dequantized(params: quantize.QuantizeParams, x: Value) -> Value:
    return (x.astype(F32) - params.zero_point) * params.scale


@lowers(quantize.fake_quant)
def _fake_quant(lower: Lowering, params: quantize.FakeQuantParams, x: View) -> View:
    def compute(k: Kernel, x: Value) -> Value:
        above_low = x.clamp(float(params.low), float(params.high)) - params.low
        level = requantize.round_half_away(above_low * (np.float32(1) / params.scale))
        return level * params.scale + params.low

    return lower.map(compute, F32, x, cost=costs.QUANTIZE)


@lowers(quantize.requantize)
def _requantize(lower: Lowering, params: quantize.RequantizeParams, x: View) -> View:
    def compute(k: Kernel, x: Value) -> Value:
        return requantize.requantize(k, params.output, x.astype(I32) - params.zero_point)

    return lower.map(compute, params.output.dtype, x, cost=costs.REQUANTIZE)


def look_up_words(k: Kernel, params: lookup.LookupParams, x: Value) -> Value:
    """Look 16-bit values up in a table of 65,536 entries, or compute what it has."""
    if k.isa.prefers_size:
        return formulas.evaluate(k, params, x.view(I16))
    return k.isa.gather(k.table_for(params, lambda: params.table), x.as_indices())


@lowers(lookup.lookup)
def _lookup(lower: Lowering, params: lookup.LookupParams, x: View) -> View:
    require(x.dtype.itemsize == 2 and params.table.dtype != BOOL)
    return lower.map(
        lambda k, x: look_up_words(k, params, x),
        params.table.dtype,
        x,
        cost=costs.LANE_BY_LANE_LOOKUP,
    )
