"""Softmax and log-softmax: in floats with their gradients, three ways on bytes, and on int16."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from qrt.cker.arguments import as_array, checked_axis, floats, require_choice, require_numbers
from qrt.cker.arithmetic import fixed_point_math, libm, lookup
from qrt.cker.arithmetic.fixed_point import (
    INT32_MAX,
    INT32_MIN,
    multiply_by_quantized_multiplier,
    quantize_multiplier,
    round_half_away,
    saturate,
    saturating_rounding_doubling_high_mul,
    shift_right_ties_away,
)
from qrt.cker.arithmetic.fixed_point_math import Word
from qrt.cker.arithmetic.rescale import Rescale
from qrt.errors import InputError

LOGIT_BITS, SUM_BITS = 5, 12
"""The integer bits of a fixed-point logit, and of a sum of exponentials."""

LOG_OUTPUT_BITS = 4
"""The integer bits of a fixed-point log-softmax result, which spans (-16, 0]."""

INT16_ONE = 2**15 - 1
"""In Q0.15. On the axis of the int16 table of exponentials, it stands for a logit of zero."""

_INT32 = Word(31)

Method = Literal["fixed_point", "table", "uint8_tables"]


@dataclass(frozen=True, eq=False)
class SoftmaxParams:
    """Floats need only `beta` and `axis`. For bytes, `quantized` fills in the rest.

    Every table is indexed by 255 + d, where d <= 0 is an input minus the largest of its row.
    Under a negative beta, d is the smallest of the row minus the input.
    """

    beta: float = 1.0
    axis: int = -1
    input_multiplier: int = 0  # with its shift, takes d to a logit in Q5.26
    input_left_shift: int = 0
    reverse_scaling_divisor: int = 0  # with its shift, takes such a logit back to d
    reverse_scaling_right_shift: int = 0
    diff_min: int = 0  # the lowest d whose logit fits
    zero_point: int = 0  # the output's. Fixed point implies it and the scale.
    scale: float = 0.0
    table: np.ndarray | None = None  # exponentials in float32
    uint8_table1: np.ndarray | None = None  # the high bytes of exponentials in 16 bits
    uint8_table2: np.ndarray | None = None  # and their low bytes
    # Beyond cker's struct:
    fixed_point_table: np.ndarray | None = None  # exponentials in Q0.31
    input_scale: float = 0.0
    dtype: np.dtype | None = None  # the output's, where it is quantized

    def __post_init__(self) -> None:
        require_numbers(beta=self.beta)

    def quantized(
        self,
        input_scale: float,
        scale: float,
        zero_point: int,
        dtype: DTypeLike,
        method: Method = "fixed_point",
    ) -> SoftmaxParams:
        """These params for uint8 or int8 logits, and an output with the given quantization.

        The methods are TFLite's reference kernel, onert's, and onert's on 64-bit Arm. Fixed point
        has one quantization only: the type spans [0, 1) for softmax, and (-16, 0] for log_softmax.
        """
        require_choice("method", method, get_args(Method))
        if np.dtype(dtype) not in (np.uint8, np.int8, np.int16):
            raise InputError(f"dtype must be uint8, int8 or int16, not {np.dtype(dtype)}")
        if not (0 < input_scale < np.inf and 0 < scale < np.inf and np.isfinite(self.beta)):
            raise InputError("softmax needs a finite beta and positive, finite scales")
        params = SoftmaxParams(
            self.beta,
            self.axis,
            zero_point=zero_point,
            scale=float(scale),
            input_scale=float(input_scale),
            dtype=np.dtype(dtype),
        )
        if method == "fixed_point":
            return _with_fixed_point(params)
        step = np.float32(min(input_scale * abs(self.beta), 128))  # e^-128 is 0 in float32
        table = libm.exp(step * np.arange(-255, 1, dtype=np.float32))
        if method == "table":
            return replace(params, table=table)
        high, low = np.divmod(round_half_away(table * np.float32(65535)), 256)
        return replace(
            params, uint8_table1=high.astype(np.uint8), uint8_table2=low.astype(np.uint8)
        )


def _with_fixed_point(params: SoftmaxParams) -> SoftmaxParams:
    unit = 2 ** (31 - LOGIT_BITS)
    # A step of one unit is as good as none, and a smaller one could not be reversed.
    step = min(max(abs(params.beta) * params.input_scale * unit, 1 + 2**-20), INT32_MAX)
    multiplier, shift = map(int, quantize_multiplier(step))
    divisor, reverse_shift = map(int, quantize_multiplier(2 ** (31 - shift) / multiplier))
    diff_min = -((2**LOGIT_BITS - 1) * unit >> shift)
    differences = np.arange(-255, 1)
    logits = multiply_by_quantized_multiplier(np.maximum(differences, diff_min), multiplier, shift)
    exponentials = fixed_point_math.exp_on_negative_values(logits, LOGIT_BITS)
    return replace(
        params,
        input_multiplier=multiplier,
        input_left_shift=shift,
        reverse_scaling_divisor=divisor,
        reverse_scaling_right_shift=-reverse_shift,
        diff_min=diff_min,
        fixed_point_table=np.where(differences >= diff_min, exponentials, 0),
    )


@dataclass(frozen=True, eq=False)
class Int16SoftmaxParams:
    """Both tables are for `lookup.interpolate`, and give Q0.15."""

    beta: float
    rescale: Rescale  # takes d to a logit, with -65535 for -10
    exp_table: np.ndarray  # on [-10, 0]
    reciprocal_table: np.ndarray  # 1 / (1 + x) on [0, 1]
    axis: int = -1

    @property
    def lowest_difference(self) -> int:
        """Far past -10 is as good as -10, and stopping there keeps the rescaling within 32 bits."""
        return -(2**30 >> max(int(self.rescale.shift), 0))

    @classmethod
    def of(
        cls,
        input_scale: float,
        beta: float,
        scale_precision: type[np.floating] = np.float32,
        table_precision: type[np.floating] = np.float64,
    ) -> Int16SoftmaxParams:
        unit = 1 / 65535
        step = float(scale_precision(input_scale) * np.float32(abs(beta))) / (10 * unit)
        return cls(
            beta,
            Rescale.by(min(step, 65535)),
            lookup.interpolation_table(np.exp, 10 * unit, 32767, 2 * unit, table_precision),
            lookup.interpolation_table(
                lambda x: 1 / (1 + x), unit, -32768, 2 * unit, table_precision
            ),
        )


def softmax(params: SoftmaxParams, src: ArrayLike) -> np.ndarray:
    """exp(beta * src), scaled to sum to one along the axis."""
    src = _source(params, src)
    if params.dtype is None:
        exponentials = np.exp(_logits(params, src))
        exponentials /= exponentials.sum(params.axis, keepdims=True)
        return exponentials.astype(src.dtype, copy=False)
    if params.fixed_point_table is not None:
        _require_span(params, "softmax", 1, np.iinfo(params.dtype).min)
        return fixed_point_softmax(params, src)
    return uint8_tables_softmax(params, src) if params.table is None else table_softmax(params, src)


def log_softmax(params: SoftmaxParams, src: ArrayLike) -> np.ndarray:
    """The logarithm of softmax, without its underflow."""
    src = _source(params, src)
    if params.dtype is None:
        logits = _logits(params, src)
        logits -= np.log(np.exp(logits).sum(params.axis, keepdims=True))
        return logits.astype(src.dtype, copy=False)
    if params.fixed_point_table is not None:
        _require_span(params, "log_softmax", 2**LOG_OUTPUT_BITS, np.iinfo(params.dtype).max)
        return fixed_point_log_softmax(params, src)
    if params.uint8_table1 is not None:
        raise InputError("log_softmax has no uint8_tables method: choose fixed_point or table")
    return table_log_softmax(params, src)


def softmax_backward(params: SoftmaxParams, dst: ArrayLike, diff_dst: ArrayLike) -> np.ndarray:
    """The gradient of the source, from the forward result and its gradient."""
    dst, diff_dst = _gradient_operands(params, dst, diff_dst)
    return float(params.beta) * dst * (diff_dst - (diff_dst * dst).sum(params.axis, keepdims=True))


def log_softmax_backward(params: SoftmaxParams, dst: ArrayLike, diff_dst: ArrayLike) -> np.ndarray:
    """The gradient of the source, from the forward result and its gradient."""
    dst, diff_dst = _gradient_operands(params, dst, diff_dst)
    return float(params.beta) * (diff_dst - np.exp(dst) * diff_dst.sum(params.axis, keepdims=True))


def fixed_point_softmax(params: SoftmaxParams, x: np.ndarray) -> np.ndarray:
    """[0, 1) spans the output's type. Sums are not limited to 32 bits, so rows can be long."""
    exponentials, total = _fixed_point_exponentials(params, _differences(params, x))
    fraction, exponent = fixed_point_math.reciprocal(total, SUM_BITS)
    limits = np.iinfo(params.dtype)
    shares = saturating_rounding_doubling_high_mul(fraction, exponentials)
    scaled = shift_right_ties_away(shares, exponent + 31 - limits.bits)
    return saturate(scaled + limits.min, limits.dtype)


def fixed_point_log_softmax(params: SoftmaxParams, x: np.ndarray) -> np.ndarray:
    """(-16, 0] spans the output's type."""
    d = _differences(params, x)
    log_total = fixed_point_math.log(_fixed_point_exponentials(params, d)[1], SUM_BITS, LOGIT_BITS)
    underflow = multiply_by_quantized_multiplier(
        log_total + INT32_MIN, params.reverse_scaling_divisor, -params.reverse_scaling_right_shift
    )
    logits = multiply_by_quantized_multiplier(d, params.input_multiplier, params.input_left_shift)
    limits = np.iinfo(params.dtype)
    shift = 31 - LOGIT_BITS - (limits.bits - LOG_OUTPUT_BITS)
    scaled = shift_right_ties_away(logits - log_total, shift)
    fits = (d >= params.diff_min) & (d > underflow)
    return saturate(np.where(fits, scaled + limits.max, limits.min), limits.dtype)


def table_softmax(params: SoftmaxParams, x: np.ndarray) -> np.ndarray:
    exponentials, total = _float_exponentials(params, x)
    scaled = exponentials * (1 / (total * np.float32(params.scale)))
    rounded = np.trunc(scaled + 0.5) if params.dtype == np.uint8 else round_half_away(scaled)
    return _stored(params, rounded)


def table_log_softmax(params: SoftmaxParams, x: np.ndarray) -> np.ndarray:
    input_scale, beta, scale = map(np.float32, (params.input_scale, params.beta, params.scale))
    log_total = libm.log(_float_exponentials(params, x)[1])
    offset = (input_scale * _peak(params, x).astype(np.float32) * beta + log_total) / scale
    scaled = input_scale / scale * x.astype(np.float32) * beta - offset
    return _stored(params, np.rint(scaled))


def uint8_tables_softmax(params: SoftmaxParams, x: np.ndarray) -> np.ndarray:
    d = _differences(params, x)
    high, low = _look_up(params.uint8_table1, d), _look_up(params.uint8_table2, d)
    exponentials = high.astype(np.int64) << 8 | low
    total = exponentials.sum(params.axis, keepdims=True).astype(np.float32)
    multiplier, shift = quantize_multiplier(1 / (total * np.float32(params.scale)))
    scaled = multiply_by_quantized_multiplier(exponentials, multiplier, shift)
    return _stored(params, scaled)


def int16_softmax(params: Int16SoftmaxParams, x: np.ndarray) -> np.ndarray:
    """The output is in Q0.15."""
    logits = params.rescale(np.maximum(_differences(params, x), params.lowest_difference))
    exponentials = lookup.interpolate(params.exp_table, saturate(logits + INT16_ONE, np.int16))
    above_one, shift = normalized_total(exponentials.sum(params.axis, np.int64, keepdims=True))
    inverse = lookup.interpolate(params.reciprocal_table, saturate(above_one, np.int16))
    return saturate(shift_right_ties_away(exponentials * inverse.astype(np.int64), shift), np.int16)


def normalized_total(total: Any, word: Word = _INT32) -> tuple[Any, Any]:
    """With total = (1 + x) 2^shift: x on the reciprocal table's int16 axis, and the shift."""
    length = word.bit_length(total)
    one_to_two = word.shift_right_ties_away(total << 17, length)  # with 16 bits of fraction
    return one_to_two - 2**16 - 2**15, word.maximum(length - 1, 0)


def _source(params: SoftmaxParams, src: ArrayLike) -> np.ndarray:
    src = floats("src", src) if params.dtype is None else as_array("src", src)
    if params.dtype is not None and src.dtype not in (np.uint8, np.int8):
        raise InputError(f"src must hold uint8 or int8 for quantized params, not {src.dtype}")
    checked_axis("src", src, params.axis)
    return src


def _require_span(params: SoftmaxParams, function: str, span: int, zero_point: int) -> None:
    """A fixed-point result has this quantization, whichever the params ask for."""
    steps = 2 ** np.iinfo(params.dtype).bits // span
    if (params.scale, params.zero_point) != (1 / steps, zero_point):
        raise InputError(
            f"a fixed-point {function} to {params.dtype} has scale 1/{steps} and zero point "
            f'{zero_point}: pass those to `quantized`, or method="table" for any others'
        )


def _gradient_operands(
    params: SoftmaxParams, dst: ArrayLike, diff_dst: ArrayLike
) -> tuple[np.ndarray, np.ndarray]:
    dst = floats("dst", dst)
    checked_axis("dst", dst, params.axis)
    return dst, floats("diff_dst", diff_dst, dst.shape)


def _differences(params: SoftmaxParams | Int16SoftmaxParams, x: np.ndarray) -> np.ndarray:
    """The d of each integer logit."""
    return -np.abs(x.astype(np.int64) - _peak(params, x))


def _peak(params: SoftmaxParams | Int16SoftmaxParams, x: np.ndarray) -> np.ndarray:
    """The input of each row that has the largest logit."""
    extreme = np.max if params.beta >= 0 else np.min
    return extreme(x, params.axis, keepdims=True) if x.size else x


def _look_up(table: np.ndarray | None, d: np.ndarray) -> np.ndarray:
    if table is None:
        raise InputError("the params lack this method's table: make them with `quantized`")
    return table.take(255 + d)


def _stored(params: SoftmaxParams, scaled: np.ndarray) -> np.ndarray:
    return saturate(scaled + params.zero_point, np.dtype(params.dtype))


def _logits(params: SoftmaxParams, x: np.ndarray) -> np.ndarray:
    wide = x.astype(np.promote_types(x.dtype, np.float32), copy=False)
    return (wide - _peak(params, wide)) * float(params.beta)


def _fixed_point_exponentials(params: SoftmaxParams, d: np.ndarray) -> tuple[np.ndarray, ...]:
    exponentials = _look_up(params.fixed_point_table, d)
    terms = shift_right_ties_away(exponentials, SUM_BITS)
    return exponentials, terms.sum(params.axis, keepdims=True)


def _float_exponentials(params: SoftmaxParams, x: np.ndarray) -> tuple[np.ndarray, ...]:
    exponentials = _look_up(params.table, _differences(params, x))
    # A running sum adds from left to right, as onert does. Its last entry is its largest.
    running = np.cumsum(exponentials, params.axis)
    return exponentials, running.max(params.axis, keepdims=True, initial=0)
