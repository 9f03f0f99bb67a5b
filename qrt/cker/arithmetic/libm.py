"""Transcendental functions, computed in float64 and rounded once to the argument's type.

NumPy's own float32 loops are a few last bits off, differently on each CPU, which is enough to
move an entry of a quantized table.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

Function = Callable[..., np.ndarray]

_ERFC_VANISHES = 26.5  # where erfc is about to leave float64's normal range


def _rounded_once(function: Function) -> Function:
    def rounded(*arguments: np.ndarray) -> np.ndarray:
        wide = function(*(np.asarray(argument, np.float64) for argument in arguments))
        return wide.astype(arguments[0].dtype, copy=False)

    return rounded


@functools.cache
def _erfc_polynomial() -> np.ndarray:
    """A fit of erfc(z) exp(z^2) / t, which is smooth in u = 2 t - 1, with t = 3 / (3 + z)."""

    def smooth(u: np.ndarray) -> np.ndarray:
        t = (u + 1) / 2
        return np.array([math.erfc(z) * math.exp(z * z) for z in 3 / t - 3]) / t

    domain = (6 / (3 + _ERFC_VANISHES) - 1, 1)
    series = np.polynomial.Chebyshev.interpolate(smooth, 20, domain)
    return series.convert(kind=np.polynomial.Polynomial).coef[::-1]


def _erfc(x: np.ndarray) -> np.ndarray:
    t = 3 / (3 + np.abs(x))
    tail = t * np.exp(-x * x) * np.polyval(_erfc_polynomial(), 2 * t - 1)
    return np.where(x < 0, 2 - tail, tail)


atan2 = _rounded_once(np.arctan2)
cos = _rounded_once(np.cos)
erfc = _rounded_once(_erfc)
exp = _rounded_once(np.exp)
expm1 = _rounded_once(np.expm1)
log = _rounded_once(np.log)
log1p = _rounded_once(np.log1p)
power = _rounded_once(np.power)
sin = _rounded_once(np.sin)
sqrt = _rounded_once(np.sqrt)  # On 32-bit Arm, NumPy's float32 one only refines an estimate.
tanh = _rounded_once(np.tanh)
