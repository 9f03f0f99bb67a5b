"""Elementwise functions of floats and plain integers. Integers wrap."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from qrt.cker import libm
from qrt.errors import InputError


def nonzero_divisor(b: np.ndarray) -> np.ndarray:
    if b.dtype.kind != "f" and not b.all():
        raise InputError("an integer or quantized divisor is zero")
    return b


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Integer quotients go towards zero."""
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, nonzero_divisor(b))) // b


def _floor_divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if a.dtype.kind == "f":
        return np.floor(np.divide(a, b, dtype=np.float64)).astype(a.dtype)
    return a // nonzero_divisor(b)


def _power(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if a.dtype.kind == "f":
        return libm.power(a, b)
    if (b < 0).any():
        raise InputError("an integer exponent is negative: cast the operands to float32")
    return np.power(a, b)


FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    "abs": np.abs,
    "ceil": np.ceil,
    "cos": libm.cos,
    "floor": np.floor,
    "imag": lambda x: x.imag.copy(),
    "logical_not": np.logical_not,
    "negative": np.negative,
    "real": lambda x: x.real.copy(),
    "rsqrt": lambda x: np.reciprocal(np.sqrt(x)),
    "sign": lambda x: np.subtract(x > 0, x < 0, dtype=x.dtype),  # 0 for NaN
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
    "left_shift": np.left_shift,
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


def add_n(*terms: np.ndarray) -> np.ndarray:
    return functools.reduce(np.add, terms)


def select_rows(condition: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The condition has one value for each entry of the first axis."""
    return np.where(condition, a.T, b.T).T


@dataclass(frozen=True, eq=False)
class CastParams:
    dtype: np.dtype
    limits: tuple[int, int] | None  # of an integer type, which may be narrower than its dtype


def cast(params: CastParams, x: np.ndarray) -> np.ndarray:
    """Integers wrap. Floats go towards zero and saturate, and NaN becomes the highest integer."""
    if x.dtype.kind == "c" and params.dtype.kind != "c":
        x = x.real
    if x.dtype.kind != "f" or params.limits is None:
        return x.astype(params.dtype)
    low, high = params.limits
    wide = np.maximum(x, float(low), dtype=np.float64)
    return np.where(wide < float(high), wide.astype(params.dtype), np.array(high, params.dtype))
