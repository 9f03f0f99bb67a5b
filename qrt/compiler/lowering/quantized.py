"""Elementwise operators of two quantized tensors."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from qrt.cker.arithmetic import quantized_arithmetic as cker
from qrt.cker.arithmetic.rescale import OutputStage, Rounding
from qrt.compiler.ir import costs, requantize
from qrt.compiler.ir.byte_affine import ByteAffine
from qrt.compiler.ir.expression import apply, values_of
from qrt.compiler.ir.kernel import Kernel
from qrt.compiler.ir.loaded import Loaded
from qrt.compiler.ir.values import BOOL, F32, I8, I32, U8, Value
from qrt.compiler.lowering.context import Lowering
from qrt.compiler.lowering.elementwise import dequantized, function_named, quantized
from qrt.compiler.lowering.rules import RULES, lowers
from qrt.compiler.memory.views import View
from qrt.compiler.targets.portable import with_sign
from qrt.graph.extents import capacity

_LEAST_SIZE_TO_FIT = 1024  # elements; below this, `fit_affine` takes longer than it can save
_LEAST_FRACTION_BITS = 18  # with fewer, the slopes are too coarse to give every result
_MOST_SLOPE_CHANGE = 3  # how far from its rounded value `fit_affine` looks for each slope
_LAST_BYTE = 255


def _span(x: View | Value) -> int:
    """The most by which a value and a zero point of its type can differ."""
    return 256**x.dtype.itemsize - 1


def _input_stage(k: Kernel, stage: cker.InputStage, x: Value) -> Value:
    shifted = (x.astype(I32) - Loaded(stage.zero_point)) << stage.left_shift
    bound = 256**x.dtype.itemsize << stage.left_shift
    return requantize.rescale(k, stage.rescale, shifted, bound)


def _on_common_scale(
    combine: Callable[[Value, Value], Value],
    lower: Lowering,
    params: cker.AddParams,
    a: View,
    b: View,
) -> View:
    compute = functools.partial(_combined, combine, params)
    return lower.map(compute, params.output.dtype, a, b, cost=2 * costs.RESCALE + costs.REQUANTIZE)


def _combined(
    combine: Callable[[Value, Value], Value], params: cker.AddParams, k: Kernel, a: Value, b: Value
) -> Value:
    """The reference's way: rescale both operands to one scale, combine them, and requantize."""
    # The input stages multiply by at most one half, apart from their shift and their rounding.
    operand_bound = _span(a) << params.a.left_shift
    is_linear = combine in (operator.add, operator.sub)
    bound = 2 * operand_bound if is_linear else (operand_bound + 2) ** 2
    total = combine(_input_stage(k, params.a, a), _input_stage(k, params.b, b))
    return requantize.requantize(k, params.output, total, bound)


def _add_or_sub(sign: int, lower: Lowering, params: cker.AddParams, a: View, b: View) -> View:
    """`sign` is that of b. On bytes, one affine function usually replaces the three rescales."""
    combine, stage = operator.add if sign > 0 else operator.sub, params.output
    is_worth_fitting = lower.isa.prefers_size or capacity(lower.output.size) >= _LEAST_SIZE_TO_FIT
    if a.dtype.itemsize > 1 or not is_worth_fitting:
        return _on_common_scale(combine, lower, params, a, b)
    # It is fitted while kernels are emitted, when the other cores have work too.
    affine = functools.cache(functools.partial(_affine_for, sign, params, a.dtype))

    def compute(k: Kernel, a: Value, b: Value) -> Value:
        if fitted := affine():
            return _evaluate_affine(fitted, stage, k, a, b)
        return _combined(combine, params, k, a, b)

    cost = 2 * costs.ARITHMETIC + costs.NARROW
    total = apply(compute, stage.dtype, *lower.broadcast(a, b), cost=cost)
    is_integer = Rounding.FLOAT64 not in (x.rescale.rounding for x in (params.a, params.b, stage))
    return lower.compute(replace(total, is_integer=is_integer))


def _affine_for(sign: int, params: cker.AddParams, dtype: np.dtype) -> Affine | None:
    stage, values = params.output, values_of(dtype)
    results = stage(np.add.outer(params.a(values), sign * params.b(values)).astype(I32))
    a_slope, b_slope = (
        float(operand.rescale.real * stage.rescale.real * 2**operand.left_shift)
        for operand in (params.a, params.b)
    )
    return fit_affine(results, (a_slope, sign * b_slope), stage)


class Affine(NamedTuple):
    """((i * a + j * b + c) >> shift) + offset, where i and j count from a byte's lowest value."""

    a: int
    b: int
    c: int
    shift: int
    offset: int  # taken out of c, which centres the sum on zero so that it fits in 32 bits


def fit_affine(results: np.ndarray, slopes: Sequence[float], stage: OutputStage) -> Affine | None:
    """An Affine that, after the stage's clamp, equals results[i, j] for all 65,536 pairs of bytes.

    The reference rounds five times, but so finely that one usually exists. Given a and b, each
    result confines c to an interval. This tries the integers near the real `slopes` until all the
    intervals overlap, which is also the proof. It gives None if they never do.
    """
    largest_centred_sum = 128 * sum(map(abs, slopes)) + 2
    shift = min(int(31 - np.log2(largest_centred_sum)), 31)
    # Where a result is at the clamp's limit, the sum may lie anywhere beyond it.
    has_lower_bound, has_upper_bound = results > stage.low, results < stage.high
    if shift < _LEAST_FRACTION_BITS or not (has_lower_bound.any() and has_upper_bound.any()):
        return None
    a, b = (round(slope * 2**shift) for slope in slopes)
    positions = np.arange(_LAST_BYTE + 1, dtype=np.int64)
    least_c = (results.astype(np.int64) << shift) - np.add.outer(positions * a, positions * b)

    # Changing the slopes moves a bound by at most half this margin, so only the bounds within it
    # of the tightest one can become the tightest.
    margin = 4 * _LAST_BYTE * _MOST_SLOPE_CHANGE
    low_i, low_j = np.nonzero(
        has_lower_bound & (least_c >= least_c[has_lower_bound].max() - margin)
    )
    high_i, high_j = np.nonzero(
        has_upper_bound & (least_c <= least_c[has_upper_bound].min() + margin)
    )
    lower_bounds, upper_bounds = least_c[low_i, low_j], least_c[high_i, high_j] + (1 << shift)

    changes = range(-_MOST_SLOPE_CHANGE, _MOST_SLOPE_CHANGE + 1)
    for da, db in itertools.product(changes, repeat=2):
        c = int((lower_bounds - low_i * da - low_j * db).max())
        if c < (upper_bounds - high_i * da - high_j * db).min():
            return _centred(a + da, b + db, c, shift)
    return None


def _centred(a: int, b: int, c: int, shift: int) -> Affine | None:
    """None if the sum leaves int32 even when it is centred. Its extremes are at the corners."""
    corners = [i * a + j * b + c for i in (0, _LAST_BYTE) for j in (0, _LAST_BYTE)]
    offset = (sum(corners) // len(corners)) >> shift
    fits = all(abs(corner - (offset << shift)) < 2**31 for corner in corners)
    return Affine(a, b, c - (offset << shift), shift, offset) if fits else None


def _evaluate_affine(affine: Affine, stage: OutputStage, k: Kernel, a: Value, b: Value) -> Value:
    if k.isa.rescales_to_top_byte:
        c = affine.c + (affine.offset << affine.shift)
        if by_dots := ByteAffine.of(affine.a, affine.b, c, affine.shift, stage):
            return by_dots.evaluate(k, a, b)
    if k.isa.prefers_size:  # Bytes are stored signed, and c can make up for that.
        i, j = (with_sign(x, I8).astype(I32) for x in (a, b))
        c = affine.c + 128 * (affine.a + affine.b)
        centred = (i * Loaded(affine.a) + Loaded(c) + j * Loaded(affine.b)) >> Loaded(affine.shift)
        return requantize.narrow(k, centred, affine.offset, stage.low, stage.high, stage.dtype)
    i, j = (with_sign(x, U8).astype(I32) for x in (a, b))
    centred = (i * Loaded(affine.a) + j * Loaded(affine.b) + Loaded(affine.c)) >> affine.shift
    return requantize.narrow(k, centred, affine.offset, stage.low, stage.high, stage.dtype)


RULES[cker.quantized_add] = functools.partial(_add_or_sub, 1)
RULES[cker.quantized_sub] = functools.partial(_add_or_sub, -1)
RULES[cker.quantized_squared_difference] = functools.partial(
    _on_common_scale, function_named("squared_difference", I32)
)


@lowers(cker.quantized_compare)
def _compare(lower: Lowering, params: cker.CompareParams, a: View, b: View) -> View:
    compare = function_named(params.function, I32)

    def compute(k: Kernel, a: Value, b: Value) -> Value:
        return compare(_input_stage(k, params.a, a), _input_stage(k, params.b, b))

    return lower.map(compute, BOOL, a, b, cost=2 * costs.RESCALE + costs.ARITHMETIC)


@lowers(cker.through_float)
def _through_float(lower: Lowering, params: cker.ThroughFloatParams, a: View, b: View) -> View:
    function = function_named(params.function, F32)

    def compute(k: Kernel, a: Value, b: Value) -> Value:
        result = function(dequantized(params.a, a), dequantized(params.b, b))
        return result if params.output is None else quantized(k, params.output, result)

    return lower.map(compute, lower.output.dtype, a, b, cost=2 * costs.DEQUANTIZE + costs.QUANTIZE)


@lowers(cker.quantized_mul)
def _mul(lower: Lowering, params: cker.MulParams, a: View, b: View) -> View:
    bound = _span(a) * _span(b)

    def compute(k: Kernel, a: Value, b: Value) -> Value:
        a_zero, b_zero = Loaded(params.a_zero_point), Loaded(params.b_zero_point)
        product = (a.astype(I32) - a_zero) * (b.astype(I32) - b_zero)
        return requantize.requantize(k, params.output, product, bound)

    return lower.map(compute, params.output.dtype, a, b, cost=costs.REQUANTIZE)


@lowers(cker.quantized_prelu)
def _prelu(lower: Lowering, params: cker.PreluParams, x: View, alpha: View) -> View:
    bound, stage = _span(x) * _span(alpha), params.positive

    def compute(k: Kernel, x: Value, alpha: Value) -> Value:
        centered = x.astype(I32) - params.zero_point
        product = centered * (alpha.astype(I32) - params.alpha_zero_point)
        positive = requantize.rescale(k, stage.rescale, centered, bound, negatives_matter=False)
        negative = requantize.rescale(k, params.negative.rescale, product, bound)
        return requantize.narrow_for(k, stage, (centered >= 0).select(positive, negative))

    return lower.map(compute, stage.dtype, x, alpha, cost=costs.RESCALE + costs.REQUANTIZE)
