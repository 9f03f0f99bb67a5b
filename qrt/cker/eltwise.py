"""oneDNN's eltwise primitive, forward and backward. It also defines the float activations."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral, Real
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from qrt.cker.arguments import as_array, floats, require_choice, require_numbers
from qrt.cker.arithmetic.libm import erfc, exp, expm1, log, log1p, power, sqrt, tanh
from qrt.cker.arithmetic.lookup import LookupParams, lookup, sampled_table
from qrt.cker.arithmetic.quantize import QuantizeParams
from qrt.errors import InputError

Formula = Callable[[np.ndarray, float, float], np.ndarray]
"""Takes the source s or the destination d, then alpha and beta."""

_TWIN = "_use_dst_for_bwd"
_ROOT_HALF, _ROOT_2_OVER_PI, _GELU_CUBIC = math.sqrt(0.5), math.sqrt(2 / math.pi), 0.044715


class Kind(NamedTuple):
    forward: Formula
    slope: Formula | None  # from the source
    slope_from_dst: Formula | None = None  # gives the kind a twin


def _logistic(s: np.ndarray) -> np.ndarray:
    return 1 / (1 + exp(-s))


def _soft_relu(s: np.ndarray) -> np.ndarray:
    return np.maximum(s, 0) + log1p(exp(-np.abs(s)))


def _gelu_gate(s: np.ndarray) -> np.ndarray:
    return tanh(_ROOT_2_OVER_PI * (s + _GELU_CUBIC * s * s * s))


def _gelu_tanh_slope(s: np.ndarray, a: float, b: float) -> np.ndarray:
    gate, inner_slope = _gelu_gate(s), _ROOT_2_OVER_PI * (1 + 3 * _GELU_CUBIC * s * s)
    return 0.5 * (1 + gate) * (1 + s * (1 - gate) * inner_slope)


def _mish_slope(s: np.ndarray, a: float, b: float) -> np.ndarray:
    gate = tanh(_soft_relu(s))
    return gate + s * _logistic(s) * (1 - gate * gate)


def _relu_slope(x: np.ndarray, a: float, b: float) -> np.ndarray:
    return np.where(x > 0, 1, a)


def _strictly_between(x: np.ndarray, a: float, b: float) -> np.ndarray:
    return (a < x) & (x < b)


# The order of the operations is the reference kernels', whose quantized tables depend on it.
KINDS = {
    "relu": Kind(
        lambda s, a, b: np.where(s > 0, s, a * s) if a else np.maximum(s, 0),
        _relu_slope,
        _relu_slope,
    ),
    "tanh": Kind(
        lambda s, a, b: tanh(s), lambda s, a, b: 1 - tanh(s) ** 2, lambda d, a, b: 1 - d * d
    ),
    "elu": Kind(
        lambda s, a, b: np.where(s > 0, s, a * expm1(s)),
        lambda s, a, b: np.where(s > 0, 1, a * exp(s)),
        lambda d, a, b: np.where(d > 0, 1, d + a),
    ),
    "square": Kind(lambda s, a, b: s * s, lambda s, a, b: 2 * s),
    "abs": Kind(lambda s, a, b: np.abs(s), lambda s, a, b: np.sign(s)),
    "sqrt": Kind(lambda s, a, b: sqrt(s), lambda s, a, b: 0.5 / sqrt(s), lambda d, a, b: 0.5 / d),
    "linear": Kind(lambda s, a, b: a * s + b, lambda s, a, b: np.full_like(s, a)),
    "bounded_relu": Kind(lambda s, a, b: np.clip(s, 0, a), lambda s, a, b: (s > 0) & (s <= a)),
    "soft_relu": Kind(lambda s, a, b: _soft_relu(s), lambda s, a, b: _logistic(s)),
    "logistic": Kind(
        lambda s, a, b: _logistic(s),
        lambda s, a, b: _logistic(s) * _logistic(-s),
        lambda d, a, b: d * (1 - d),
    ),
    "exp": Kind(lambda s, a, b: exp(s), lambda s, a, b: exp(s), lambda d, a, b: d),
    "gelu_tanh": Kind(lambda s, a, b: 0.5 * s * (1 + _gelu_gate(s)), _gelu_tanh_slope),
    "swish": Kind(
        lambda s, a, b: s * _logistic(a * s),
        lambda s, a, b: _logistic(a * s) * (1 + a * s * _logistic(-a * s)),
    ),
    "log": Kind(lambda s, a, b: log(s), lambda s, a, b: 1 / s),
    "clip": Kind(lambda s, a, b: np.clip(s, a, b), lambda s, a, b: (a < s) & (s <= b)),
    "clip_v2": Kind(lambda s, a, b: np.clip(s, a, b), _strictly_between, _strictly_between),
    "pow": Kind(
        lambda s, a, b: a * power(s, b),
        lambda s, a, b: a * b * power(s, b - 1) if b else np.zeros_like(s),
    ),
    "gelu_erf": Kind(
        lambda s, a, b: 0.5 * s * erfc(s * -_ROOT_HALF),
        lambda s, a, b: 0.5 * (erfc(s * -_ROOT_HALF) + _ROOT_2_OVER_PI * s * exp(-0.5 * s * s)),
    ),
    "round": Kind(lambda s, a, b: np.rint(s), None),
    "logsigmoid": Kind(lambda s, a, b: -_soft_relu(-s), lambda s, a, b: _logistic(-s)),
    "mish": Kind(lambda s, a, b: s * tanh(_soft_relu(s)), _mish_slope),
    "hardswish": Kind(
        lambda s, a, b: s * np.clip(s + 3, 0, 6) / 6,
        lambda s, a, b: np.where(np.abs(s) < 3, (2 * s + 3) / 6, s > 0),
    ),
}
KINDS |= {
    name + _TWIN: Kind(kind.forward, kind.slope_from_dst)
    for name, kind in KINDS.items()
    if kind.slope_from_dst
}
KINDS["gelu"] = KINDS["gelu_tanh"]


@dataclass(frozen=True, eq=False)
class EltwiseParams:
    """`alg`, `alpha` and `beta` mean what they do in oneDNN 2.6.

    For a uint8 or int8 tensor, give its (scale, zero_point) as `src_quantization`, and the
    result's as `dst_quantization` if that differs.
    """

    alg: str
    alpha: float = 0.0
    beta: float = 0.0
    src_quantization: tuple[float, int] | None = None
    dst_quantization: tuple[float, int] | None = None

    def __post_init__(self) -> None:
        require_choice("alg", self.alg, KINDS)
        require_numbers(alpha=self.alpha, beta=self.beta)
        # With a negative alpha, the twins could not tell the source's sign from the destination.
        if self.alg in ("bounded_relu", "relu" + _TWIN, "elu" + _TWIN) and self.alpha < 0:
            raise InputError(f"{self.alg} needs alpha >= 0, not {self.alpha}")
        if self.alg.startswith("clip") and self.beta < self.alpha:
            raise InputError(f"{self.alg} needs alpha <= beta, not {self.alpha} > {self.beta}")

    @functools.cached_property
    def _tables(self) -> dict[np.dtype, LookupParams]:
        return {}

    def _table(self, dtype: np.dtype) -> LookupParams:
        if dtype not in self._tables:
            source = _quantization("src", self.src_quantization, dtype)
            target = _quantization("dst", self.dst_quantization or self.src_quantization, dtype)
            table = sampled_table(functools.partial(eltwise, self), source, target)
            self._tables[dtype] = LookupParams(table)
        return self._tables[dtype]


def eltwise(params: EltwiseParams, src: ArrayLike) -> np.ndarray:
    """The function of each value, with the source's shape and type: float, uint8 or int8."""
    src = as_array("src", src)
    with np.errstate(all="ignore"):
        if src.dtype in (np.uint8, np.int8):
            return np.asarray(lookup(params._table(src.dtype), src))
        dst = KINDS[params.alg].forward(_widened(floats("src", src)), *_alpha_and_beta(params))
        return dst.astype(src.dtype, copy=False).reshape(src.shape)


def eltwise_backward(params: EltwiseParams, data: ArrayLike, diff_dst: ArrayLike) -> np.ndarray:
    """diff_src. `data` is the source, or the destination for a `*_use_dst_for_bwd` kind."""
    data, slope = floats("data", data), KINDS[params.alg].slope
    if slope is None:
        raise InputError(f"{params.alg} has no backward pass")
    diff_dst = floats("diff_dst", diff_dst, data.shape)
    with np.errstate(all="ignore"):
        slopes = slope(_widened(data), *_alpha_and_beta(params))
        diff_src = _widened(diff_dst) * slopes
        return diff_src.astype(data.dtype, copy=False).reshape(data.shape)


def _alpha_and_beta(params: EltwiseParams) -> tuple[float, float]:
    """As Python floats, which take on the precision of the array that they meet."""
    return float(params.alpha), float(params.beta)


def _widened(array: np.ndarray) -> np.ndarray:
    """At least float32, and at least rank 1, below which NumPy 1 would widen to float64."""
    return np.atleast_1d(array).astype(np.promote_types(array.dtype, np.float32), copy=False)


def _quantization(name: str, given: object, dtype: np.dtype) -> QuantizeParams:
    match given:
        case (Real() as scale, Integral() as zero_point):
            params = QuantizeParams.over(dtype, float(scale), int(zero_point))
        case _:
            raise InputError(f"a {dtype} {name} needs {name}_quantization=(scale, zero_point)")
    if not (0 < params.scale < math.inf and params.low <= params.zero_point <= params.high):
        raise InputError(
            f"{name}_quantization needs a positive scale and a zero point that {dtype} can hold, "
            f"not {given}"
        )
    return params
