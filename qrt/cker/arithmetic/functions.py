"""Elementwise functions of floats and plain integers. Integers wrap."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from qrt.cker.arithmetic import libm
from qrt.cker.arithmetic.fixed_point import saturate
from qrt.errors import InputError
from qrt.on_demand import dataclass

ZERO_DIVISOR = "an integer or quantized divisor is zero"


def nonzero_divisor(b: np.ndarray) -> np.ndarray:
    if b.dtype.kind != "f" and not b.all():
        raise InputError(ZERO_DIVISOR)
    return b


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Integer quotients go towards zero."""
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, nonzero_divisor(b))) // b


def _floor_divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if a.dtype.kind == "f":
        return np.floor(np.divide(a, b, dtype=np.float64)).astype(a.dtype)
    return saturate(np.floor_divide(a, nonzero_divisor(b), dtype=np.int64), a.dtype)


def _power(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if a.dtype.kind == "f":
        # NumPy 2 takes a square root for one half, which is not C's result for -inf.
        return libm.power(np.where((a == -np.inf) & (b == 0.5), -a, a), b)
    if (b < 0).any():
        raise InputError("an integer exponent is negative: cast the operands to float32")
    return np.power(a, b)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "abs": np.abs,
    "ceil": np.ceil,
    "cos": libm.cos,
    "floor": np.floor,
    "imag": lambda x: x.imag.copy(),
    "logical_not": np.logical_not,
    "negative": np.negative,
    "real": lambda x: x.real.copy(),
    "rsqrt": lambda x: np.reciprocal(libm.sqrt(x)),
    "sign": np.sign,
    "sin": libm.sin,
    "add": np.add,
    "atan2": libm.atan2,
    "bitwise_and": np.bitwise_and,
    "bitwise_or": np.bitwise_or,
    "bitwise_xor": np.bitwise_xor,
    "divide": _divide,
    "equal": np.equal,
    "floor_divide": _floor_divide,
    "floor_mod": lambda a, b: np.mod(a, nonzero_divisor(b)),
    "greater": np.greater,
    "greater_equal": np.greater_equal,
    # On 32 bits, NumPy would look at only the low half of an int64 count.
    "left_shift": lambda a, b: (a << b) * (b == b.clip(0, 63)),
    "less": np.less,
    "less_equal": np.less_equal,
    "maximum": lambda a, b: np.where(a > b, a, b),  # b if either is NaN
    "minimum": lambda a, b: np.where(a < b, a, b),
    "multiply": np.multiply,
    "not_equal": np.not_equal,
    "power": _power,
    "prelu": lambda x, alpha: np.where(x >= 0, x, x * alpha),
    "right_shift": lambda a, b: a >> np.clip(b, 0, 8 * a.itemsize - 1).astype(a.dtype),
    "squared_difference": lambda a, b: np.square(a - b),
    "subtract": np.subtract,
}


@dataclass(frozen=True, eq=False)
class UnaryParams:
    function: str  # a key of FUNCTIONS


def unary(params: UnaryParams, x: np.ndarray) -> np.ndarray:
    return FUNCTIONS[params.function](x)


@dataclass(frozen=True, eq=False)
class BinaryParams:
    function: str  # a key of FUNCTIONS
    clamp: np.ndarray | None = None  # the lowest and highest result, in the operands' type


def binary(params: BinaryParams, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    result = FUNCTIONS[params.function](a, b)
    return result if params.clamp is None else np.clip(result, *params.clamp)


def in_bfloat16(kernel: Callable[..., np.ndarray], *arguments: Any) -> np.ndarray:
    return round_to_bfloat16(np.asarray(kernel(*arguments)))


def round_to_bfloat16(x: np.ndarray) -> np.ndarray:
    """float32, rounded to its upper 16 bits with ties to even."""
    bits = np.atleast_1d(x).view(np.uint32)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) & np.uint32(0xFFFF0000)
    return np.where(np.isnan(x), x, rounded.view(np.float32).reshape(x.shape))


def add_n(*terms: np.ndarray) -> np.ndarray:
    return functools.reduce(np.add, terms)


def select_rows(condition: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The condition has one value for each entry of the first axis."""
    return np.where(condition, a.T, b.T).T


@dataclass(frozen=True, eq=False)
class CastParams:
    dtype: np.dtype
    limits: tuple[int, int] | None = None  # at which floats saturate, if integers do not wrap


def cast(params: CastParams, x: np.ndarray) -> np.ndarray:
    """Floats go towards zero. NaN becomes the highest integer where they saturate."""
    dtype = params.dtype
    if x.dtype.kind == "c" and dtype.kind != "c":
        x = x.real
    if x.dtype.kind != "f" or dtype.kind not in "iu":
        return x.astype(dtype)
    x = x.astype(np.float64)
    if params.limits:
        low, high = params.limits
        fitting = np.maximum(x, float(low)).astype(dtype)
        return np.where(x < float(high), fitting, np.array(high, dtype))
    # As on x86: by way of int32 or int64, whose lowest value stands for all that does not fit.
    carrier = np.int32 if np.can_cast(dtype, np.int32) else np.int64
    lowest = float(np.iinfo(carrier).min)
    return np.where(np.abs(x) < -lowest, x, lowest).astype(carrier).astype(dtype)
